"""Keeps a call that is refused from changing the caller's `outputs=`.

Either a small kernel makes the checks first, or the outputs are saved and put back.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tcsched.codegen.arguments import Array
from tcsched.codegen.faults import REFUSALS
from tcsched.codegen.sizes import index_value, shape_of
from tcsched.expr.nodes import Buffer, Expr, Var
from tcsched.runtime.arrays import Shape, span_of
from tcsched.runtime.entry import Arguments, Run

if TYPE_CHECKING:
    from tcsched.codegen.cuda.target import Gpu
    from tcsched.expr.stage import Program
    from tcsched.loopnest.nest import LoopNest
    from tcsched.runtime.machine import Machine

_QUICK_COPY = 64 << 10  # bytes, which take no longer than a second kernel's call
_MEMORY: Any = ctypes.c_char * (1 << 62)


@dataclass(frozen=True)
class Precheck:
    """The `program` that makes a kernel's checks, with the `extents` of each of its stages.

    It `is_final` unless the kernel's schedule may skip a check, along with an unused temporary.
    """

    program: Callable[[], Program]
    extents: Sequence[Sequence[Expr]]
    is_final: bool

    @staticmethod
    def of(program: Program) -> Precheck | None:
        from tcsched.codegen.precheck import has_checks, precheck_of

        checking = list(filter(has_checks, program.stages))
        if not checking or (found := precheck_of(program)) is None:
            return None
        extents = [[axis.extent for axis in stage.axes] for stage in found.stages]
        return Precheck(lambda: found, extents, all(x.target in program.outputs for x in checking))

    def beats_a_copy(self, outputs: Sequence[Buffer], sizes: Mapping[Var, int]) -> bool:
        size = sum(math.prod(shape_of(b, sizes)) * b.dtype.size for b in outputs)
        steps = sum(math.prod(index_value(x, sizes) for x in stage) for stage in self.extents)
        return size > _QUICK_COPY and size >= steps

    def nest(self, hardware: Machine | Gpu) -> LoopNest:
        from tcsched.loopnest.nest import LoopNest
        from tcsched.tune.default import default_nest

        return default_nest(LoopNest(self.program()), hardware)


def prechecked(run: Run, check: Run, otherwise: Run | None) -> Run:
    """`run`, if `check` passes. If it fails, `otherwise` has the last word."""

    def checked_first(inputs: Arguments, outputs: Arguments, spans: bytes = b"") -> bool:
        try:
            may_run = check(inputs, (np.empty((), np.int32),))
        except REFUSALS:
            if otherwise is None:
                raise
        else:
            return may_run and run(inputs, outputs, spans)
        return otherwise(inputs, outputs, spans)

    return checked_first


def restoring(run: Run, layouts: Sequence[tuple[Shape, Shape, int]]) -> Run:
    """`run`, undone if it raises. Each output has a shape, strides and an item size, in bytes."""
    viewers = [_viewer(*layout) for layout in layouts]

    def restored(inputs: Arguments, outputs: Arguments, spans: bytes = b"") -> bool:
        saved = []
        for number, output in enumerate(outputs):
            if type(output) is int and not output:
                return False
            array = viewers[number](output) if type(output) is int else output
            saved.append((array, array.copy("K")))
        try:
            return run(inputs, outputs, spans)
        except BaseException:
            while saved:  # which leaves no copy for the traceback to hold
                np.copyto(*saved.pop())
            raise

    return restored


def _viewer(shape: Shape, strides: Shape, itemsize: int) -> Callable[[int], Array]:
    """From the address of an array to a view of its bits."""
    start, bits = span_of(shape, strides, itemsize)[0], np.dtype(f"u{itemsize}")

    def view(address: int) -> Array:
        return np.ndarray(shape, bits, _MEMORY.from_address(address + start), -start, strides)

    return view

"""Keeps a call that is refused or interrupted from changing the caller's `outputs=`.

Either a small kernel makes the checks first, or the outputs are saved and put back.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tcsched.codegen.faults import REFUSALS
from tcsched.expr.nodes import Buffer, Expr, Var
from tcsched.expr.sizes import index_value, shape_of
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.layout import Shape, span_of
from tcsched.runtime.call import Run, Values

if TYPE_CHECKING:
    from tcsched.expr.stage import Program

_QUICK_COPY = 64 << 10  # bytes; copying so few takes no longer than calling a second kernel
# With fewer points, a kernel ends before it looks for signals.
_LONG_KERNEL = 1 << 24
# With this many points for each byte of output and each thread, a copy of the outputs takes only a
# few percent of the fastest kernel's time.
_CHEAP_COPY = 1024
_MEMORY: Any = ctypes.c_char * (1 << 62)

Extents = Sequence[Sequence[Expr]]  # those of the axes of each stage


class Precheck(NamedTuple):
    """What a call must know of the program that makes a kernel's checks: its stages' `extents`.

    If it `is_final`, its failure means that the kernel fails too. That need not be so for a check
    in a temporary, whose unused elements a schedule may skip.
    """

    extents: Extents
    is_final: bool

    @staticmethod
    def of(program: Program) -> Precheck | None:
        from tcsched.runtime.precheck import has_checks, precheck_of

        checking = list(filter(has_checks, program.stages))
        if not checking or (found := precheck_of(program)) is None:
            return None
        is_final = all(stage.target in program.outputs for stage in checking)
        return Precheck(extents_of(found), is_final)

    def beats_a_copy(self, outputs: Sequence[Buffer], sizes: Mapping[Var, int]) -> bool:
        size = _bytes(outputs, sizes)
        return size > _QUICK_COPY and size >= _points(self.extents, sizes)


def extents_of(program: Program) -> Extents:
    return [[axis.extent for axis in stage.axes] for stage in program.stages]


def dwarfs_a_copy(
    extents: Extents, outputs: Sequence[Buffer], sizes: Mapping[Var, int], threads: int
) -> bool:
    """Whether a kernel may be interrupted, and takes far longer than a copy of its outputs."""
    least = max(_LONG_KERNEL, _CHEAP_COPY * threads * _bytes(outputs, sizes))
    return _points(extents, sizes) >= least


def _points(extents: Extents, sizes: Mapping[Var, int]) -> int:
    return sum(math.prod(index_value(x, sizes) for x in stage) for stage in extents)


def _bytes(buffers: Sequence[Buffer], sizes: Mapping[Var, int]) -> int:
    return sum(math.prod(shape_of(b, sizes)) * b.dtype.size for b in buffers)


def prechecked(run: Run, check: Run, otherwise: Run | None) -> Run:
    """Runs `check` and then `run`. If `check` fails, `otherwise` runs, or with none it raises."""

    def checked_first(inputs: Values, outputs: Values, spans: bytes = b"") -> bool:
        try:
            may_run = check(inputs, (np.empty((), np.int32),))
        except REFUSALS:
            if otherwise is None:
                raise
        else:
            return may_run and run(inputs, outputs, spans)
        return otherwise(inputs, outputs, spans)

    return checked_first


def restoring(
    run: Run, outputs: Sequence[Buffer], sizes: Mapping[Var, int], strides: Sequence[Shape]
) -> Run:
    """`run`, undone if it raises. `strides` are those of the outputs, in bytes."""
    pairs = zip(outputs, strides, strict=True)
    viewers = [_viewer(shape_of(b, sizes), steps, b.dtype.size) for b, steps in pairs]

    def restored(inputs: Values, outputs: Values, spans: bytes = b"") -> bool:
        saved = []
        for number, output in enumerate(outputs):
            if type(output) is int and not output:  # a null address
                return False
            array = viewers[number](output) if type(output) is int else output
            saved.append((array, array.copy("K")))
        try:
            return run(inputs, outputs, spans)
        except BaseException:
            while saved:  # popping frees the copies, which the traceback would keep alive
                np.copyto(*saved.pop())
            raise

    return restored


def _viewer(shape: Shape, strides: Shape, itemsize: int) -> Callable[[int], Array]:
    """From the address of an array to a view of its bits."""
    start, bits = span_of(shape, strides, itemsize)[0], np.dtype(f"u{itemsize}")

    def view(address: int) -> Array:
        return np.ndarray(shape, bits, _MEMORY.from_address(address + start), -start, strides)

    return view

"""Checks a schedule by running it: `tc.testing.check`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from tcsched.codegen.faults import BAD_DATA
from tcsched.codegen.reference.evaluator import evaluate
from tcsched.compat.options import chosen
from tcsched.driver.compile import scheduled
from tcsched.driver.kernel import kernel_for
from tcsched.errors import ArgumentError, BackendError
from tcsched.expr.lookup import bound_loops
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stage import Program
from tcsched.expr.traverse import walk
from tcsched.expr.types import FLOAT16, FLOAT32
from tcsched.loopnest.nest import LoopNest, state_of
from tcsched.loopnest.schedule import Schedule
from tcsched.loopnest.state import ScheduledProgram
from tcsched.lower.passes import lower
from tcsched.op import Op
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.layout import addressable, stand_in
from tcsched.runtime.arrays.signature import Signature
from tcsched.targets import target_named
from tcsched.tune.measure.inputs import input_sets, random_array, subscript_limits

__all__ = ["check"]

_GUARD = 4096  # elements on each side of an array
_SHAKES = 4


def __dir__() -> list[str]:
    return __all__


def check(
    nest_or_op: LoopNest | Op,
    /,
    *inputs: Any,
    schedule: Schedule | None = None,
    target: str | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float = 0.0,
    **named: Any,
) -> None:
    """Raises AssertionError unless a schedule gives the results of the unscheduled evaluator.

    The schedule is the one that `tc.build` would take. It runs on the evaluator and on `target`,
    with guard zones around every array. That is "cpu", or "cuda-sim" if loops are bound to GPU
    axes. The evaluator is slow, so keep the sizes small.

    Inputs go by position or by name, and symbolic sizes by name. A tuple stands for a random array
    of that shape, and so does an input of a nest that is left out. Random subscripts are in range.

    Integers must be equal. A float may be off by `atol`, plus `rtol` of itself, plus as much as it
    moves when the inputs change by `rtol`, which allows for reordered sums whose terms cancel.
    `rtol` is 1e-4, or 1e-10 if every float is a double. A 16-bit result may also be one step off.
    """
    __tracebackhide__ = True
    if not isinstance(seed, Integral) or seed < 0:
        raise ArgumentError(f"seed= takes a whole number from 0 up, not {seed!r}")
    for name, tolerance in (("rtol", 0 if rtol is None else rtol), ("atol", atol)):
        if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < np.inf:
            raise ArgumentError(f"{name}= takes a finite number from 0 up, not {tolerance!r}")
    if isinstance(nest_or_op, Op):
        nest = nest_or_op.loop_nest(*inputs, **named)
    elif isinstance(nest_or_op, LoopNest):
        nest = nest_or_op
    else:
        raise ArgumentError(f"check takes a LoopNest or an Op, not {type(nest_or_op).__name__}")
    state, choice = state_of(nest), chosen(schedule, None)
    if target is None:
        given = scheduled(state, target_named("reference"), choice)
        target = "cuda-sim" if bound_loops(given.tree) else "cpu"
    tried = scheduled(state, target_named(target), choice)
    if rtol is None:
        single = any(
            isinstance(x, Expr) and x.dtype.widened is FLOAT32 for x in walk(state.program)
        )
        rtol = 1e-4 if single else 1e-10
    case = _Case(tried, inputs, named, int(seed), rtol, atol)
    for each in dict.fromkeys(["reference", target]):
        if (fault := next(case.faults(each), None)) is not None:
            sizes = "".join(f", {var.name}={value}" for var, value in case.sizes.items())
            raise AssertionError(f"{fault} (target={each!r}{sizes}, seed={seed})")


class _Case:
    """The arguments of one check, and the results that they should give."""

    def __init__(
        self,
        state: ScheduledProgram,
        given: Sequence[Any],
        named: Mapping[str, Any],
        seed: int,
        rtol: float,
        atol: float,
    ) -> None:
        self.state, self.program = state, state.program
        self.rng, self.rtol, self.atol = np.random.default_rng(seed), rtol, atol
        known, self.sizes = _bind(self.program, given, named)
        state.check_sizes(self.sizes)
        self._unscheduled = lower(ScheduledProgram.of(self.program).tree)
        self._starts = [random_array(x, self.sizes, self.rng) for x in self.program.outputs]
        drawn = [x.name for x in subscript_limits(self.program, self.sizes) if x.name not in known]
        for inputs in input_sets(self.program, self.sizes, known, seed=seed + 1):
            pairs = zip(self.program.inputs, inputs, strict=True)
            self.inputs = [known.get(buffer.name, array) for buffer, array in pairs]
            try:
                self.expected = self._truth(self.inputs)
                return
            except BAD_DATA:
                if not drawn:
                    raise
        names = ", ".join(map(repr, drawn))
        raise ArgumentError(f"no random values of {names} keep subscripts in range; pass arrays")

    def _truth(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = [start.copy() for start in self._starts]
        accumulated = self.program.accumulated
        evaluate(self._unscheduled, inputs, outputs, self.sizes, accumulated=accumulated)
        return outputs

    @cached_property
    def _movement(self) -> list[Array]:
        """How far each result moves when the float inputs change by up to `rtol`."""
        most: list[Array] = [np.zeros(array.shape) for array in self.expected]
        for _ in range(_SHAKES):
            shaken = [
                np.asarray(x * (1 + self.rng.uniform(-self.rtol, self.rtol, x.shape)), x.dtype)
                if buffer.dtype.is_float
                else x
                for x, buffer in zip(self.inputs, self.program.inputs, strict=True)
            ]
            try:
                moved = self._truth(shaken)
            except BAD_DATA:  # a subscript that is computed from a float
                continue
            for bound, new, old in zip(most, moved, self.expected, strict=True):
                distance = np.abs(new.astype(float) - old.astype(float))
                np.maximum(bound, np.nan_to_num(distance, posinf=0), out=bound)
        return most

    def faults(self, target: str) -> Iterator[str]:
        program = self.program
        inputs = [_Guarded(array, keep=True) for array in self.inputs]
        outputs = [
            _Guarded(start, keep=buffer in program.accumulated)
            for buffer, start in zip(program.outputs, self._starts, strict=True)
        ]
        kernel = kernel_for(self.state, target_named(target))
        sizes = {var.name: value for var, value in self.sizes.items()}
        try:
            kernel(*[x.array for x in inputs], outputs=[x.array for x in outputs], **sizes)
        except (BackendError, *BAD_DATA) as error:
            yield str(error)
        for buffer, guarded in zip(program.inputs, inputs, strict=True):
            if guarded.changes().size:
                yield f"the input {buffer.name!r}, or its guard zone, was written to"
        for position, (buffer, guarded) in enumerate(zip(program.outputs, outputs, strict=True)):
            changes = guarded.changes()
            if (outside := changes[(changes < 0) | (changes >= guarded.array.size)]).size:
                yield f"{buffer.name!r} was written outside its bounds, at offset {outside[0]}"
            found, expected = guarded.array, self.expected[position]
            if (wrong := self._differences(found, position)).any():
                point = tuple(np.argwhere(wrong)[0].tolist())
                yield (
                    f"{buffer.name}{list(point) or ''} is {found[point]!s} but should be "
                    f"{expected[point]!s}; {wrong.sum()} of {wrong.size} elements differ"
                )

    def _differences(self, found: Array, position: int) -> Array:
        expected, dtype = self.expected[position], self.program.outputs[position].dtype
        if not dtype.is_float:
            return np.asarray(found != expected)
        rtol, atol = self.rtol, self.atol + float(np.finfo(dtype.widened.numpy).tiny)
        if dtype.is_short_float:
            found, expected = found.astype(float), expected.astype(float)
            rtol, atol = (
                (rtol + 2**-10, atol + 2**-24) if dtype is FLOAT16 else (rtol + 2**-7, atol)
            )
        with np.errstate(all="ignore"):
            close = np.isclose(found, expected, rtol, atol, equal_nan=True)
            if not close.all():
                wider = atol + self._movement[position]
                close = np.isclose(found, expected, rtol, wider, equal_nan=True)
        return np.asarray(~close)


def _bind(
    program: Program, given: Sequence[Any], named: Mapping[str, Any]
) -> tuple[dict[str, Array], dict[Var, int]]:
    """The inputs that have values, by name, and every size."""
    values = dict(program.fixed) | Signature.of(program).by_name(given, named)
    buffers = tuple(buffer for buffer in program.inputs if buffer.name in values)
    stand_ins = {b.name: stand_in(values[b.name], b.name, b.dtype) for b in buffers}
    signature = replace(Signature.of(program), inputs=buffers)
    arrays, sizes = signature.bind((), values | stand_ins)
    signature.check_fixed(arrays)
    pairs = zip(buffers, map(addressable, arrays), strict=True)
    return {b.name: array for b, array in pairs if not isinstance(values[b.name], tuple)}, sizes


class _Guarded:
    """An array with the layout of `model`, inside a block of values that spoil any result."""

    def __init__(self, model: Array, *, keep: bool) -> None:
        steps = zip(model.shape, model.strides, strict=True)
        reach = [max(extent - 1, 0) * (stride // model.itemsize) for extent, stride in steps]
        self._start = _GUARD - sum(min(0, distance) for distance in reach)
        length = 2 * _GUARD + sum(map(abs, reach)) + 1
        self._block = np.full(length * model.itemsize, 0x6B, np.uint8).view(model.dtype)
        if model.dtype.kind not in "iu":
            self._block[:] = np.nan
        offset = self._start * model.itemsize
        self.array = np.ndarray(model.shape, model.dtype, self._block, offset, model.strides)
        if keep:
            self.array[...] = model
        self._before = self._block.copy()

    def changes(self) -> Array:
        """The offsets from the first element at which the bits have changed."""
        bits = f"u{self._block.itemsize}"
        return np.flatnonzero(self._block.view(bits) != self._before.view(bits)) - self._start

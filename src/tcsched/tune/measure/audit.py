"""Judges a schedule's results by those of the unscheduled loops on the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from tcsched.autoschedule.summation import MAX_CHAIN
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Cast, Expr, Node, Var
from tcsched.expr.reducers import ARITHMETIC
from tcsched.expr.stage import Program, Stage
from tcsched.expr.traverse import rewrite, substitute
from tcsched.expr.types import FLOAT32, FLOAT64
from tcsched.loopnest.nest import nest_of, state_of
from tcsched.loopnest.state import ScheduledProgram
from tcsched.runtime.arrays.arguments import Array, as_array
from tcsched.targets import target_named
from tcsched.tune.measure.expected import ExpectedOutputs, blank_outputs
from tcsched.tune.measure.inputs import count_points, perturbed
from tcsched.tune.measure.jobs import Verdict
from tcsched.tune.measure.workspace import Workspace

_PERTURBATIONS = 2
_SLOW_POINTS = 1e8  # unscheduled loops take about a second for this many
_MARGIN = 8  # over the differences that rounding is seen to make


class Audit:
    """Each run of the loops is made only when a verdict needs it, and only once.

    With `vectorized`, large sums run across vectors and threads, each still in its own order.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Array],
        sizes: Mapping[Var, int],
        *,
        vectorized: bool = False,
    ) -> None:
        self._program, self._sizes = program, sizes
        self._inputs = [
            as_array(x, b.name, b.dtype) for x, b in zip(inputs, program.inputs, strict=True)
        ]
        self.points = sum(count_points(stage.axes, sizes) for stage in program.stages)
        self._is_vectorized = vectorized and self.points > _SLOW_POINTS
        sums = [x for x in program.stages if x.target.dtype is FLOAT32 and x.reducer in ARITHMETIC]
        terms = [count_points(x.axes if x.is_scatter else x.reduction_axes, sizes) for x in sums]
        # The loops as written lose the accuracy of a long sum, unless they add in doubles.
        self._is_long = max(terms, default=0) > MAX_CHAIN

    def verdict(self, results: Sequence[Array]) -> tuple[Verdict, str]:
        """The verdict, and what is wrong if the results differ from those of the loops."""
        if not (fault := self.expected.fault(results)):
            return Verdict.RIGHT, ""
        if not ExpectedOutputs(self._program, self._other).fault(
            results
        ):  # as when only floats overflow
            return Verdict.RIGHT, ""
        is_rounding = all(self.expected.errors(results) <= _MARGIN * self._noise)
        return Verdict.UNSTABLE if is_rounding else Verdict.WRONG, fault

    @cached_property
    def _first(self) -> Program:
        return _in_doubles(self._program) if self._is_long else self._program

    @cached_property
    def expected(self) -> ExpectedOutputs:
        return ExpectedOutputs(self._program, self._run(self._first, self._inputs))

    @cached_property
    def _other(self) -> list[Array]:
        """The results in the other precision."""
        program = self._program if self._is_long else _in_doubles(self._program)
        return self._run(program, self._inputs)

    @cached_property
    def _noise(self) -> Array:
        """Each output's rounding error, as seen by changing the precision, order or last bits."""
        rng, moved = np.random.default_rng(0), [] if self._is_long else [self._other]
        moved.append(self._run(_backwards(self._first), self._inputs))
        for _ in range(_PERTURBATIONS):
            inputs = perturbed(self._program, self._sizes, self._inputs, rng)
            moved.append(self._run(self._first, inputs))
        errors: Array = np.max([*map(self.expected.errors, moved)], axis=0)
        is_float = [buffer.dtype.is_float for buffer in self._program.outputs]
        return np.maximum(errors, np.multiply(is_float, self.expected.tolerance))

    def _run(self, program: Program, inputs: Sequence[Array]) -> list[Array]:
        cpu, state = target_named("cpu"), ScheduledProgram.of(program)
        if self._is_vectorized:
            state = _vectorized(state)
        workspace = Workspace(cpu, state, inputs, self._sizes)
        kernel = workspace.load(cpu.compile(state))
        found = workspace.results(kernel, blank_outputs(program, self._sizes))
        pairs = zip(found, self._program.outputs, strict=True)
        return [array.astype(buffer.dtype.numpy, copy=False) for array, buffer in pairs]


def _vectorized(state: ScheduledProgram) -> ScheduledProgram:
    nest = nest_of(state)
    for stage in state.program.stages:
        summed = [axis.var.name for axis in stage.reduction_axes]
        kept = [axis.var.name for axis in stage.axes if axis.var.name not in summed]
        if kept and summed and not stage.is_scatter:
            with suppress(ScheduleError):
                nest.reorder(*summed, kept[-1]).vectorize(kept[-1])
                nest.parallel(kept[0])
    return state_of(nest)


def _backwards(program: Program) -> Program:
    """The program with the terms of each reduction in the opposite order."""

    def reverse(stage: Stage) -> Stage:
        ends = {
            x.var: arith.sub(arith.add(x.start, x.stop, -1), x.var) for x in stage.reduction_axes
        }
        condition = tuple(substitute(test, ends) for test in stage.condition)
        return replace(stage, value=substitute(stage.value, ends), condition=condition)

    return replace(program, stages=tuple(map(reverse, program.stages)))


def _in_doubles(program: Program) -> Program:
    """The program with a double for each float but its inputs. It still rounds to 16 bits."""

    def rule(item: Node) -> Node:
        if isinstance(item, Buffer) and item.dtype is FLOAT32 and item not in program.inputs:
            return replace(item, dtype=FLOAT64)
        if isinstance(item, Expr) and item.dtype is FLOAT32:
            is_narrowed = isinstance(item, Cast) and item.value.dtype is FLOAT64
            return item.children()[0] if is_narrowed else arith.cast(FLOAT64, item)
        return item

    return rewrite(program, rule)

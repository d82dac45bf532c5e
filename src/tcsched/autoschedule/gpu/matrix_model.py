"""Staged kernels whose products of bytes or 16-bit floats run on dot or matrix instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from tcsched.autoschedule.accesses import AccessSummary, Dimension, LoopAxis, Operand
from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.autoschedule.dataflow import Phase
from tcsched.autoschedule.gpu import timing
from tcsched.autoschedule.gpu.knobs import Point
from tcsched.autoschedule.gpu.parts import is_coarse
from tcsched.autoschedule.gpu.staged_model import StagedModel, moved_by
from tcsched.expr.nodes import Load
from tcsched.expr.stage import Stage
from tcsched.hardware.gpu import DOT_TERMS, MMA_COLUMNS, MMA_ROWS, WARP, Gpu
from tcsched.loopnest.gpu.tensorize import factors
from tcsched.loopnest.padding import find_padding
from tcsched.loopnest.refusal import Refusal

_TERM_BYTES = 32  # of an operand's row, in one instruction
_SLOTS = 7  # issue slots that an instruction keeps its tensor core busy for
_WINDOW = 27  # terms of a stencil that a chunk holds whole


def narrow_size(builder: ScheduleBuilder, stage: Stage, summary: AccessSummary) -> int | None:
    """The bytes of each factor, if a statement sums products of two narrow operands."""
    for operand in summary.operands:
        if operand.unpadded and (padding := find_padding(builder.tree, [stage], operand.unpadded)):
            stage = padding.apply(stage, operand.buffer)
    with suppress(Refusal):
        a, b = factors(stage)
        if isinstance(a, Load) and isinstance(b, Load) and len(summary.operands) == 3:
            return a.dtype.size if a.dtype.size <= 2 else None
    return None


def _term_axis(summary: AccessSummary) -> int | None:
    """A long reduction axis that goes through both operands element by element."""

    def is_plain(axis: int) -> bool:
        dims = [moved_by(operand, axis) for operand in summary.operands[1:]]
        return all(dim and dict(dim.steps)[axis] == 1 for dim in dims)

    axes = [n for n in summary.reducing if is_plain(n)]
    return _longest(summary, axes) if axes else None


def _longest(summary: AccessSummary, axes: Sequence[int]) -> int:
    return max(reversed(axes), key=lambda n: min(summary.axes[n].extent, 16))


def matrix_axes(summary: AccessSummary) -> tuple[int, int, int] | None:
    """The axes of a matrix instruction's rows, columns and terms."""
    _, a, b = summary.operands
    axes = [n for n in summary.spatial if summary.axes[n].extent > 1 and not is_coarse(summary, n)]
    sides = [
        [n for n in axes if n in x.strides and n not in y.strides] for x, y in ((a, b), (b, a))
    ]
    if (terms := _term_axis(summary)) is None or not all(sides):
        return None
    rows, columns = sorted((_longest(summary, side) for side in sides), key=summary.spatial.index)
    return rows, columns, terms


def dot_axis(summary: AccessSummary) -> int | None:
    """The axis whose bytes a dot instruction can take four at a time."""
    if (number := _term_axis(summary)) is None:
        return None
    axis, dims = (
        summary.axes[number],
        [moved_by(operand, number) for operand in summary.operands[1:]],
    )
    starts = [step for dim in dims if dim for n, step in dim.steps if n != number]
    return number if axis.exact and math.gcd(axis.extent, *starts) % DOT_TERMS == 0 else None


class _NarrowModel(StagedModel):
    """Its instruction covers `units` of some axes, the last of which has the terms."""

    def __init__(
        self, gpu: Gpu, phase: Phase, summary: AccessSummary, may_split: bool, axes: tuple[int, ...]
    ) -> None:
        self.covered = axes
        self.bytes = summary.operands[1].buffer.dtype.size
        super().__init__(gpu, phase, summary, may_split)

    def _terms(self) -> tuple[list[int], int]:
        whole: list[int] = []
        for n in reversed(self.summary.reducing):
            fits = self.summary.axes[n].exact and self.summary.points([n, *whole]) <= _WINDOW
            if n != self.covered[-1] and fits:
                whole.insert(0, n)
        return whole, self.covered[-1]

    def _counts(self, number: int, most: int = 8) -> list[int]:
        """The numbers of units along an axis that divide it, or are powers of two."""
        count = ceil_div(self.summary.axes[number].extent, self.units.get(number, 1))
        return [n for n in range(1, min(most, count) + 1) if n.bit_count() == 1 or count % n == 0]

    def stored_size(self, operand: Operand) -> int:
        return self.bytes


class DotModel(_NarrowModel):
    """Each thread multiplies bytes four at a time, for where there are no tensor cores."""

    def _units(self) -> dict[int, int]:
        return {self.covered[0]: DOT_TERMS}

    def _chunks(self, axis: LoopAxis) -> list[int]:
        return [DOT_TERMS * n for n in self._counts(self.chunked, 32)]

    def stored_last(self, operand: Operand, point: Point) -> Dimension:
        return moved_by(operand, self.chunked) or operand.dimensions[0]

    def run_of(self, axis: int, point: Point) -> int:
        is_interleaved = axis == self.axes[-1] and point[self.threads(axis)] > 1
        return 1 if is_interleaved else point[self.tile(axis)]

    def _step(self, point: Point, step: list[int]) -> tuple[float, float, float, float]:
        words = sum(timing.distinct(operand, step) for operand in self.operands) / DOT_TERMS
        results = math.prod(step[n] for n in self.axes)
        return (
            math.prod(step) / 2 + words,
            words,
            2 * words / self.summary.points(self.whole),
            results,
        )


class MatrixModel(_NarrowModel):
    """A warp takes the place of a thread, and its tile counts the fragments of tensor cores."""

    threads_knob, lanes = "warps", WARP

    def tile(self, axis: int) -> str:
        return f"fragments.{self.summary.axes[axis].label}"

    def _units(self) -> dict[int, int]:
        return dict(
            zip(self.covered, (MMA_ROWS, MMA_COLUMNS, _TERM_BYTES // self.bytes), strict=True)
        )

    def _tiles(self, number: int) -> list[int]:
        is_batch = all(number in operand.strides for operand in self.operands)
        return [1] if is_batch else self._counts(number)

    def _threads(self, number: int) -> list[int]:
        return self._counts(number)

    def _chunks(self, axis: LoopAxis) -> list[int]:
        return [self.units[self.chunked] * n for n in self._counts(self.chunked)]

    def _shapes(self) -> list[tuple[int, int, int]]:
        return [(4, 2, 64), (4, 3, 64), (2, 2, 64), (1, 2, 64), (1, 1, 32)]

    def stored_last(self, operand: Operand, point: Point) -> Dimension:
        """Fragments load from rows of terms, or if they have 16 bits, from aligned rows across."""
        row = operand.dimensions[0]
        across = len(row.steps) == 1 and row.steps[0][0] in self.covered and row.steps[0][1] == 1
        if across and self.bytes == 2:
            return row
        return moved_by(operand, self.chunked) or row

    def _step(self, point: Point, step: list[int]) -> tuple[float, float, float, float]:
        products = math.prod(step) / math.prod(self.units.values())
        moved = 0.0
        for operand in self.operands:
            moved += math.prod(step[n] for n in {*operand.strides, *self.whole}) * self.bytes
        results = math.prod(step[n] for n in self.axes) / WARP
        return (
            _SLOTS * products,
            moved / 128,
            1.5 * moved / 128 / self.summary.points(self.whole),
            results,
        )

"""Tilings, and the cycles and registers that their innermost loops take.

The constants describe a typical core that starts two vector operations and two loads a cycle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product

from tcsched.autoschedule.accesses import AccessSummary, Operand
from tcsched.autoschedule.builder import ceil_div
from tcsched.autoschedule.footprint import WAYS, footprint
from tcsched.expr.types import DType
from tcsched.hardware.cpu import PAGE, Processor
from tcsched.hardware.host import Machine

TRANSPOSED = 2.0  # cycles for each vector that is transposed in registers
_LATENCY, _LOOP = 4.5, 12.0  # cycles of a multiply-add, and of entering and leaving a loop
_ISSUE = 4.5  # instructions that start in a cycle
_LOAD, _BROADCAST = 0.14, 0.05  # cycles that each costs even when arithmetic overlaps it
_LANE_SUM = 5.0  # cycles to add up a vector's lanes
_EVICTED = 2.0  # a factor for a tile whose own rows crowd one set of L1
_OVERLAPPED = 32  # steps within which a core starts on the next tile before this one has ended
_CODE_SIZE = 0.0008  # the share of run time that one more accumulator's code must save


@dataclass(frozen=True)
class Tiling:
    """Loops from the outside in: `parts` of the reduction and blocks, in parallel; passes over the
    reduction's blocks; tiles in `order`; the terms of one pass; the register tile.

    `tile` and `block` give a size for each axis of the summary.
    """

    vector: int | None
    tile: tuple[int, ...]
    block: tuple[int, ...]
    order: tuple[int, ...]
    packed: frozenset[int] = frozenset()
    parts: int = 1

    @property
    def unrolled(self) -> list[int]:
        """The axes of the register tile, outermost first, without the vector axis."""
        found = [n for n, size in enumerate(self.tile) if size > 1 and n != self.vector]
        return sorted(found, key=lambda n: -self.tile[n])


def _distinct(operand: Operand, sizes: list[int], vector: int | None) -> int:
    """The vectors of an operand that one step of a tile reads. `X(y + u)` has fewer than y * u."""
    count = math.prod([sizes[axis] for axis in operand.strides])
    for dim in operand.dimensions:
        if dim.linear and len(steps := [x for x in dim.steps if x[0] != vector]) > 1:
            pairs = math.prod([sizes[axis] for axis, _ in steps])
            reach = 1 + sum([abs(step) * (sizes[axis] - 1) for axis, step in steps])
            count = max(count * min(reach, pairs) // pairs, 1)
    return count


def _group(summary: AccessSummary, target: Processor) -> int:
    """Bytes go four at a time where the CPU can, and else two at a time as int16."""
    lanes = target.vector_bytes // 4
    if not summary.factors or DType.UINT16 in summary.factors:
        return 1
    a, b = summary.factors
    if a.size == b.size == 1 and target.dot_instruction(a.label, b.label, lanes):
        return 4
    return 2 if target.dot_instruction("int16", "int16", lanes) else 1


class TileCosts:
    def __init__(self, summary: AccessSummary, machine: Machine) -> None:
        self.summary, self.machine = summary, machine
        self.lanes = machine.target.vector_bytes // summary.element
        self.group = _group(summary, machine.target)
        self._known: dict[object, tuple[float, float]] = {}

    def is_across(self, tiling: Tiling) -> bool:
        """Whether the lanes hold terms of one result."""
        return tiling.vector is not None and self.summary.axes[tiling.vector].reduces

    def grouped(self, tiling: Tiling) -> int:
        """How many steps at a time become one instruction on small integers."""
        return self.group if tiling.packed == {1, 2} and not self.is_across(tiling) else 1

    def _vectors(self, tiling: Tiling, tile: tuple[int, ...]) -> list[int]:
        return [ceil_div(s, self.lanes) if n == tiling.vector else s for n, s in enumerate(tile)]

    def registers(self, tiling: Tiling) -> int:
        """The accumulators, and the operands that stay live to be reused."""
        sizes = self._vectors(tiling, tiling.tile)
        nest = [*tiling.unrolled, *([] if tiling.vector is None else [tiling.vector])]
        live = 0
        for operand in self.summary.operands[1:]:
            idle = [n for n, a in enumerate(nest) if a not in operand.strides and sizes[a] > 1]
            if idle:
                live += math.prod(sizes[a] for a in nest[idle[0] :] if a in operand.strides)
            elif (shared := _distinct(operand, sizes, tiling.vector)) < math.prod(sizes):
                live += shared // 2
        accumulators = math.prod(sizes) if self.summary.reducing else 0
        return accumulators + max(live + self.summary.temporaries, 1)

    def instructions(self, tiling: Tiling) -> float:
        """The arithmetic that is written out for the tile, and for its ragged versions."""
        summary, sizes = self.summary, self._vectors(tiling, tiling.tile)
        tiled = [
            (axis, size) for axis, size in zip(summary.axes, tiling.tile, strict=True) if size > 1
        ]
        versions = 1 << sum(not axis.exact or axis.extent % size > 0 for axis, size in tiled)
        if not all(axis.exact for axis, _ in tiled):  # rows that each have a guard share nothing
            return versions * math.prod(sizes) * summary.work
        return versions * sum(
            n * math.prod(sizes[a] for a in along) for n, along in summary.operations
        )

    def _access(self, operand: Operand, tiling: Tiling, packed: bool) -> tuple[float, float]:
        """Loads and other instructions to fetch (or store) one vector."""
        if tiling.vector not in operand.strides:
            return 1.0, 0.0 if packed or operand.buffer.dtype.size == self.summary.element else 2.0
        assert tiling.vector is not None
        stride, size = operand.strides[tiling.vector], operand.buffer.dtype.size
        widening = float(size < self.summary.element and not packed)
        others = [s for axis, s in operand.strides.items() if axis != tiling.vector]
        if packed:  # packing reorders dimensions, but leaves a strided or sliding one as it is
            steps = next(s for dim in operand.dimensions if tiling.vector in (s := dict(dim.steps)))
            stride = steps.pop(tiling.vector)
            others = [*steps.values()]
        if stride == 1:
            shifted = operand.taps > 1 or any(s is None or s % self.lanes for s in others)
            shifted = shifted or not (packed or operand.local)  # NumPy aligns to 16 bytes only
            return 1.0 + shifted * self.lanes * size / self.machine.line, widening
        if operand is self.summary.operands[0] and not self.summary.reducing:
            return self.lanes, 1.5 * self.lanes  # only an accumulator is transposed on its way out
        if stride is not None and abs(stride) <= 4:
            return max(abs(stride), 1), abs(stride) + widening
        rows = [tiling.tile[a] for a in tiling.unrolled if operand.strides.get(a) == 1]
        if stride and rows and rows[0] * size >= 16:
            return 2.0, 2 * TRANSPOSED
        return self.lanes, 1.5 * self.lanes

    def cycles(self, tiling: Tiling) -> tuple[float, float]:
        """For all steps of all register tiles, and for starting and ending each tile once."""
        key = tiling.vector, tiling.tile, tiling.packed
        if key not in self._known:
            self._known[key] = self._cycles(tiling)
        return self._known[key]

    def _cycles(self, tiling: Tiling) -> tuple[float, float]:
        summary, axes = self.summary, self.summary.axes
        costs = [
            self._access(op, tiling, n in tiling.packed) for n, op in enumerate(summary.operands)
        ]
        store = _LANE_SUM if self.is_across(tiling) else costs[0][0] + costs[0][1] / 2
        terms = math.prod(ceil_div(axes[n].extent, tiling.tile[n]) for n in summary.reducing)
        latency = _LATENCY * min(terms / _OVERLAPPED, 1) if summary.reducing else 0
        # Each axis has full tiles, and perhaps one that is ragged.
        kinds = [
            [
                (size, axis.extent // size),
                *([(axis.extent % size, 1)] if axis.extent % size else []),
            ]
            for size, axis in zip(tiling.tile, axes, strict=True)
        ]
        steps = edges = code = 0.0
        for kind in product(*kinds):
            sizes = self._vectors(tiling, tuple([size for size, _ in kind]))
            count, vectors = math.prod([count for _, count in kind]), math.prod(sizes)
            loads = drag = 0.0
            work = sum(
                [n * math.prod([sizes[a] for a in along]) for n, along in summary.operations]
            )
            for operand, (load, extra) in zip(summary.operands[1:], costs[1:], strict=True):
                fetched = operand.taps * _distinct(operand, sizes, tiling.vector)
                loads, work = loads + fetched * load, work + fetched * extra
                drag += fetched * load * (_LOAD if tiling.vector in operand.strides else _BROADCAST)
            busy = max(work / 2, loads / 2, (work + loads + 2) / _ISSUE) + drag
            steps += count * max(busy, latency)
            results = math.prod([sizes[n] for n in summary.spatial])
            edges += count / terms * (results * store + _LOOP * (terms > 9))
            code += vectors
        factor = (1 + _CODE_SIZE * code) * (_EVICTED if self._evicts_itself(tiling) else 1)
        factor *= self._penalty(tiling)
        return factor * steps / self.grouped(tiling), edges

    def _penalty(self, tiling: Tiling) -> float:
        """A factor for what counting instructions misses in transposed and in guarded tiles."""
        summary, vector, factor = self.summary, tiling.vector, 1.0
        if vector is None:
            return factor
        width, extent = tiling.tile[vector], summary.axes[vector].extent
        if summary.chained and (
            tiling.unrolled or (summary.reducing and not self.is_across(tiling))
        ):
            factor *= 1.3  # only a long vector loop runs several chains in step
        transposed = any(abs(op.strides.get(vector) or 0) > 4 for op in summary.operands)
        if not summary.reducing and (tiling.unrolled or transposed):
            # The rows of a transposed tile are far apart, so each should fill its cache line.
            line = self.machine.line // summary.operands[0].buffer.dtype.size
            fills = tiling.unrolled and width >= min(line, 2 * self.lanes, extent)
            factor *= 1 if fills else 1.3
        if guarded := [
            dict(d.steps) for op in summary.operands if op.guarded for d in op.dimensions
        ]:
            # The two ends of a row are written out, with masks, so a short row is best one tile.
            count = ceil_div(extent, width)
            factor *= 1 + 0.3 / count if 1 < count <= 4 else 1
            # Under a tall window, neighbouring rows share most loads and choices of address.
            tall = [n for n in summary.reducing if summary.axes[n].extent > 3]
            shares = any(a in d and b in d for d in guarded for a in tall for b in tiling.unrolled)
            factor *= 0.97 if shares else 1
        return factor

    def _evicts_itself(self, tiling: Tiling) -> bool:
        """Whether one step reads more rows than the L1 set that they share can hold."""
        rows = (
            footprint(operand, tiling.tile, self.machine.line)
            for n, operand in enumerate(self.summary.operands)
            if n and n not in tiling.packed
        )
        return sum(row.runs for row in rows if row.gap and row.gap % PAGE == 0) > WAYS

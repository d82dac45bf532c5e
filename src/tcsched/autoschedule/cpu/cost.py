"""An analytic estimate, in cycles, of a tiled statement: arithmetic, caches and threads.

Only the ranking of tilings matters. Sizes of caches and the count of threads come from the machine.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tcsched.autoschedule.accesses import AccessSummary
from tcsched.autoschedule.builder import ceil_div
from tcsched.autoschedule.cpu.register_tile import TRANSPOSED, TileCosts, Tiling
from tcsched.autoschedule.footprint import Footprint, footprint
from tcsched.hardware.host import Machine

FORK_CYCLES = 5000  # to start a parallel loop and wait for its end
_TASK_CYCLES = 60  # to start one block
_STRAGGLER = 0.1  # cores differ in speed, so the others wait this share of a task for the last

_L3_BYTES, MEMORY_BYTES = 12.0, 5.0  # that one core gets in a cycle
_L1_SHARE, _L2_SHARE = 0.85, 0.7  # the share of a cache that data can count on
_EXPOSED = 0.12  # arithmetic and traffic overlap, but for this share of the shorter one
_REORDERED = 1.03  # a penalty for tiles that are not in the order of the target's memory

# A run of memory starts slowly. These are the bytes that could have moved in that time.
_NEAR_START, _FAR_START, _TASK_START = 20.0, 192.0, 512.0  # from L2, from beyond, in a new task
_MOST_STALLED, _MOST_RESTARTS = 1.5, 0.15  # caps on the last two, as shares of the time to move
_COLUMN_START = 160  # the same delay for a column, in rows
_COLUMN_STEPS, _FAR_ROWS = 48, 512  # a column this long, of rows so many bytes apart, is prefetched

_STREAMS, PAGES = 10, 1024  # that the hardware prefetches well at once, and that the TLB holds
_ONE_STREAM, _CROWDED, _UNMAPPED = 0.4, 0.4, 1.0  # extra time for few streams, many, and TLB misses

_PASS = 4.0  # how much more a tile's start and end cost if the reduction takes several passes
_COPY = 1.5  # cycles to pack a vector
_PART_TRIPS = 3.0  # each part of a sum is set, updated and read
_SCRATCH_BYTES = 24 << 20  # of packed copies and partial results, past which a tiling is charged

Spans = tuple[int, ...]


class _Nest(NamedTuple):
    """The loops of a tiling. `spans[d]` is what each axis runs through inside `d` of them."""

    axes: list[int]
    spans: list[Spans]
    runs: list[float]  # how often that happens
    shared: int  # loops that can be parallel
    outer: int  # loops around the tiles


def _starts(piece: Footprint) -> float:
    """The time that starting each run takes, as a share of the time to move it."""
    return min(_FAR_START / piece.run, _MOST_STALLED)


class TilingModel:
    """The costs of one statement on `threads` of the machine.

    `serves` says for how many runs of the statement one packed copy of an operand would do.
    """

    def __init__(
        self, summary: AccessSummary, machine: Machine, threads: int, serves: Mapping[int, int]
    ):
        self.summary, self.machine, self.threads, self.serves = summary, machine, threads, serves
        self.tiles = TileCosts(summary, machine)
        self.extents = summary.extents
        self._costs: dict[Tiling, float] = {}
        self._footprints: dict[tuple[int, bool, Spans], Footprint] = {}
        sizes = [
            self._footprint(n, False, self.extents).bytes for n in range(len(summary.operands))
        ]
        self._near_bytes = 8 + machine.target.vector_bytes / 2  # L2 keeps up with vectors
        self._far_bytes = _L3_BYTES if sum(sizes) <= machine.l3 * 0.6 else MEMORY_BYTES
        self._large = [
            n
            for n, size in enumerate(sizes)
            if size > machine.l2 / 2 and not summary.operands[n].local
        ]

    def _footprint(self, number: int, packed: bool, spans: Spans) -> Footprint:
        key = number, packed, spans
        if key not in self._footprints:
            operand = self.summary.operands[number]
            size = operand.buffer.dtype.size
            if operand.buffer.dtype.is_integer and size < self.summary.element:
                size = 4 // self.tiles.group
            size = max(size, operand.buffer.dtype.widened.size)
            line = self.machine.line
            self._footprints[key] = footprint(operand, spans, line, size if packed else None)
        return self._footprints[key]

    def _nest(self, tiling: Tiling) -> _Nest:
        summary, block, tile, extents = self.summary, tiling.block, tiling.tile, self.extents
        loops = []
        if tiling.parts > 1:
            first = summary.reducing[0]
            share = ceil_div(ceil_div(extents[first], block[first]), tiling.parts)
            loops.append((first, share * block[first]))
        loops += [(n, block[n]) for n in summary.spatial if block[n] < extents[n]]
        shared = len(loops)
        loops += [(n, block[n]) for n in summary.reducing if block[n] < extents[n]]
        outer = len(loops)
        loops += [(n, tile[n]) for n in (*tiling.order, *summary.reducing) if tile[n] < block[n]]
        spans, runs = [extents], [1.0]
        for axis, span in loops:
            runs.append(runs[-1] * ceil_div(spans[-1][axis], span))
            spans.append((*spans[-1][:axis], span, *spans[-1][axis + 1 :]))
        return _Nest([axis for axis, _ in loops], spans, runs, shared, outer)

    def _pack_depth(self, number: int, nest: _Nest) -> int:
        """How many loops surround an operand's packing, which cannot go between parallel ones."""
        strides = self.summary.operands[number].strides
        depth = max(
            (d for d, a in enumerate(nest.axes[: nest.outer], 1) if a in strides), default=0
        )
        return nest.shared if 0 < depth < nest.shared and self.threads > 1 else depth

    def columns(self, tiling: Tiling) -> list[int]:
        """The large operands of which each step of a tile reads another, distant row, in place."""
        summary = self.summary
        steps = [n for n in summary.reducing if tiling.tile[n] < tiling.block[n]]
        if not steps or tiling.block[steps[-1]] < _COLUMN_STEPS or self.tiles.is_across(tiling):
            return []
        return [
            n
            for n, operand in enumerate(summary.operands)
            if n in self._large and n not in tiling.packed and operand.taps == 1
            if abs(operand.strides.get(steps[-1]) or 0) * operand.buffer.dtype.size >= _FAR_ROWS
            if (row := self._footprint(n, False, tiling.tile)).runs == 1
            if row.run <= 2.5 * self.machine.line  # the hardware follows a longer one
            # Along a fused axis, each lane's address would be worked out alone.
            if all(len(summary.axes[a].loops) == 1 for a in operand.strides)
        ]

    def _times(self, spans: Spans) -> float:
        return math.prod(self.extents) / math.prod(spans)

    def cost(self, tiling: Tiling) -> float:
        if tiling not in self._costs:
            self._costs[tiling] = self.estimate(tiling)[0]
        return self._costs[tiling]

    def estimate(self, tiling: Tiling) -> tuple[float, bool]:
        """Cycles, and whether they are those of running in parallel."""
        nest = self._nest(tiling)
        steps, edges = self.tiles.cycles(tiling)
        passes = nest.runs[nest.outer] / nest.runs[nest.shared] * tiling.parts
        compute = steps + edges * (1 if passes == 1 else _PASS * passes)
        moving, stalled = self._memory(tiling, nest)
        total = max(compute, moving) + _EXPOSED * min(compute, moving) + stalled
        total += _TASK_CYCLES * nest.runs[nest.outer]
        if list(tiling.order) != self.summary.spatial:
            total *= _REORDERED
        before = scratch = 0.0
        for n in tiling.packed:
            depth = self._pack_depth(n, nest)
            copies = self.threads if depth else 1
            scratch += self._footprint(n, True, nest.spans[depth]).bytes * copies
            cycles = self.packing(n, tiling, nest.spans[depth]) * self._times(nest.spans[depth])
            if depth:
                total += cycles
            else:
                before += cycles / self.serves.get(n, 1)
        after = 0.0
        if tiling.parts > 1:
            moved = _PART_TRIPS * self._footprint(0, False, self.extents).bytes / self._far_bytes
            after = (edges + moved) * tiling.parts + FORK_CYCLES
            scratch += self._footprint(0, True, self.extents).bytes * tiling.parts
        allowed = max(_SCRATCH_BYTES, self.threads * self.machine.l2)
        after += (before + total) * max(scratch / allowed - 1, 0)
        if self.threads == 1 or nest.runs[nest.shared] == 1:
            return before + total + after, False
        tasks = self._times(nest.spans[nest.shared])
        rounds = max(tasks / self.threads, ceil_div(max(round(tasks), 1), self.threads))
        shared = total / tasks * (rounds + _STRAGGLER) + FORK_CYCLES * (
            1 + min(tasks, self.threads) / 16
        )
        shared += min(before, before / self.threads + FORK_CYCLES)
        return min((shared + after, True), (before + total + after, False))

    def _memory(self, tiling: Tiling, nest: _Nest) -> tuple[float, float]:
        """Cycles of moving data into L1 and L2 beside the arithmetic, and of waiting for it."""
        numbers = range(len(self.summary.operands))
        prints = [[self._footprint(n, n in tiling.packed, s) for n in numbers] for s in nest.spans]
        totals = [sum([piece.bytes for piece in row]) for row in prints]

        def reloaded(capacity: float) -> Iterator[tuple[int, int, Footprint]]:
            """For each operand, the depth at which it is loaded again, and its footprint there.

            That is the outermost loop whose iterations each fit the cache. An operand whose rows
            share a few cache sets evicts itself sooner, and does not disturb the others.
            """
            fit = next((d for d, total in enumerate(totals) if total <= capacity), len(totals))
            for n in numbers:
                depth = fit
                while depth < len(prints) and prints[depth][n].room > capacity:
                    depth += 1
                depth = max(depth - 1, 0)
                yield n, depth, prints[depth][n]

        moving = stalled = 0.0
        columns = self.columns(tiling)
        for n, depth, piece in reloaded(self.machine.l1 * _L1_SHARE):
            cycles = (
                piece.bytes * self._times(nest.spans[depth]) * (1 + (n == 0)) / self._near_bytes
            )
            moving += cycles
            stalled += cycles * _NEAR_START / piece.run

        reducing = self.summary.reducing
        one_tile = tuple(
            [tiling.block[n] if n in reducing else s for n, s in enumerate(tiling.tile)]
        )
        direct = [n for n in self._large if n not in tiling.packed]
        runs = {n: self._footprint(n, False, one_tile).streams for n in direct}
        streams, reads = sum(runs.values()), sum(runs.values()) - runs.get(0, 0)
        for n, depth, piece in reloaded(self.machine.l2 * _L2_SHARE):
            kept = n in tiling.packed and self._pack_depth(n, nest) > depth
            if kept or self.summary.operands[n].local:
                continue
            cycles = piece.bytes * self._times(nest.spans[depth]) * (1 + (n == 0)) / self._far_bytes
            # One stream cannot fill the bus.
            moving += cycles * (1 + _ONE_STREAM / min(max(reads, 1), 4))
            # The hardware does not prefetch short runs, or many at once.
            crowded = min(max(streams - _STREAMS, 0) / 24, 1) if n in direct else 0
            restarts = min(_TASK_START / prints[nest.shared][n].run, _MOST_RESTARTS)
            unmapped = _UNMAPPED * (runs.get(n, 0) > PAGES)
            if n in columns:  # nothing has asked for the first rows of a pass
                restarts += _COLUMN_START / tiling.block[reducing[-1]]
            stalled += cycles * (_starts(piece) + restarts + _CROWDED * crowded + unmapped)
        return moving, stalled

    def packing(self, number: int, tiling: Tiling, spans: Spans) -> float:
        """Cycles for one packed copy of what `spans` touch of an operand."""
        operand, lanes = self.summary.operands[number], self.tiles.lanes
        source, copy = (self._footprint(number, packed, spans) for packed in (False, True))
        vectors = copy.bytes / self.machine.target.vector_bytes
        inner = [a for a in (*tiling.unrolled, tiling.vector) if a in operand.strides]
        as_it_lies = operand.unpadded and tiling.vector not in operand.strides
        if inner and inner[-1] is not None and not as_it_lies:
            width, rows = tiling.tile[inner[-1]], operand.dimensions[0]
            vectors *= ceil_div(width, lanes) * lanes / width * (2 if width % lanes else 1)
            if operand.strides[inner[-1]] != 1:
                vectors *= 1 + TRANSPOSED if rows.extent >= 4 and rows.stride == 1 else lanes
        speed = self._near_bytes if operand.local else self._far_bytes
        return 100 + _COPY * vectors + source.bytes / speed * (1 + _starts(source))

"""Estimates the cycles of a kernel that reads its operands where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tcsched.autoschedule.accesses import Operand
from tcsched.autoschedule.builder import ceil_div
from tcsched.autoschedule.footprint import footprint
from tcsched.autoschedule.gpu import splitting, timing
from tcsched.autoschedule.gpu.parts import KernelStage, KernelStages
from tcsched.autoschedule.gpu.steps import unrolled_depth
from tcsched.autoschedule.gpu.timing import LATENCY, LINE, SECTOR, BlockUsage
from tcsched.expr.nodes import Buffer
from tcsched.hardware.gpu import REGISTER_FILE, WARP, Gpu

HELD = 64  # elements of one tensor that a thread may keep in registers
_BASE_REGISTERS = 20
_IN_FLIGHT = 24  # registers for the loads that a thread has under way
_LIGHT = 40  # instructions for a point, past which unrolling gains nothing
_L1_SHARE = 32 << 10  # bytes that a block can count on finding again

_Lanes = list[tuple[int, int, int]]  # (axis, a warp's lanes along it, points between them)


@dataclass(frozen=True)
class ThreadLayout:
    """A block has `rows` tiles, each with `lanes` threads."""

    tile: Sequence[int]
    rows: int
    lanes: int
    across: bool
    vector: int
    unroll: int

    def room(self, part: KernelStage, points: int) -> float:
        """How many steps of so many points may be written out."""
        return self.unroll * 2 / (min(part.work + part.hosted_work, _LIGHT) + 1) / points

    def holds(self, part: KernelStage) -> bool:
        """Whether a thread's share of a statement's rows is small enough for its registers."""
        if not all(part.summary.axes[n].exact for n in part.columns):
            return False
        rows = math.prod(self.tile[r.dim] * r.scale + r.halo for r in part.rows.values())
        turns = ceil_div(part.summary.points(part.columns), self.lanes * self.vector)
        return rows * turns * (self.vector if part.columns else 1) <= HELD

    def writes_out(self, part: KernelStage) -> bool:
        """Whether a statement's columns are unrolled, because they index registers."""
        return part.indexes_rows and self.holds(part)


@dataclass
class _ThreadLoops:
    """How a thread runs a statement. Each list has a number of points for each axis."""

    extents: list[int]
    body: list[int]  # all that is written out
    step: list[int]  # the consecutive points of that
    block: list[int]  # all that a block runs
    lanes: _Lanes
    tile: int = 1  # its rows
    turns: int = 1  # in which it goes through its columns
    trips: int = 1  # of the loops that are left
    moving: frozenset[int] = frozenset()  # their axes


class DirectEstimate:
    def __init__(self, gpu: Gpu, parts: KernelStages, layout: ThreadLayout, splits: int) -> None:
        self.gpu, self.parts, self.layout, self.splits = gpu, parts, layout, splits
        self.counts = [ceil_div(a.extent, n) for a, n in zip(parts.rows, layout.tile, strict=True)]
        in_warp = min(layout.rows, WARP) if layout.across else max(WARP // layout.lanes, 1)
        self.warp, self.block = _deal(in_warp, self.counts), _deal(layout.rows, self.counts)
        self.warp_lanes = min(WARP // in_warp, layout.lanes)
        # These count for one thread, except `traffic`, which counts for the block.
        self.instructions = 12 + 6 * len(layout.tile) + parts.finish * math.prod(layout.tile)
        self.wavefronts = self.waiting = self.held = self.busiest = self.shared = 0.0
        self.trips = 1
        self.traffic: dict[Buffer, float] = {}

    def cycles(self) -> float:
        layout, root = self.layout, self.parts.root
        for part in self.parts.all:
            if part.is_stored and not part.combines and not layout.holds(part):
                return math.inf
            self._add(part, self._loops(part))
        rows = zip(self.parts.rows, layout.tile, strict=True)
        masks = 1.25 if any(n > 1 and (a.extent % n or not a.exact) for a, n in rows) else 1
        usage = BlockUsage(
            layout.lanes * layout.rows,
            _BASE_REGISTERS + self.held + self.busiest,
            0,
            self.instructions * masks,
            self.wavefronts * masks,
            sum(self.traffic.values()),
            self.waiting,
            self.instructions / self.trips,
        )
        if usage.registers * 1.2 > min(REGISTER_FILE / usage.threads, 200):
            return math.inf
        if self.shared * layout.rows > 0.4 * self.gpu.shared_per_block:  # it may be padded
            return math.inf
        terms = [root.summary.axes[n].extent for n in root.columns]
        shares, splits = splitting.shares(terms, self.splits)
        blocks = ceil_div(math.prod(self.counts) * splits, layout.rows)
        ragged = 1.1 if any(map(int.__mod__, terms, shares)) else 1
        total = timing.cycles(self.gpu, blocks, usage) * ragged
        return total + splitting.cycles(self.gpu, root.summary, splits)

    def _loops(self, part: KernelStage) -> _ThreadLoops:
        layout, extents = self.layout, list(part.summary.extents)
        if self.splits > 1 and (part is self.parts.root or part.host):
            shares, _ = splitting.shares([extents[n] for n in part.columns], self.splits)
            for n, share in zip(part.columns, shares, strict=True):
                extents[n] = share
        body, block, lanes = [1] * len(extents), list(extents), []
        for n, reach in part.rows.items():
            gap = layout.tile[reach.dim] * reach.scale
            body[n], block[n] = gap + reach.halo, gap * self.block[reach.dim] + reach.halo
            lanes.append((n, self.warp[reach.dim], gap))
        tile = math.prod(body)
        columns: list[tuple[list[int], int]] = []
        if part.columns:
            body[part.columns[-1]] = min(layout.vector, extents[part.columns[-1]])
            counts = [ceil_div(extents[n], body[n]) for n in part.columns]
            along = zip(part.columns, _deal(self.warp_lanes, counts), strict=True)
            lanes += [(n, count, body[n]) for n, count in along]
            columns = [([n], count) for n, count in zip(part.columns, counts, strict=True)]
            if layout.lanes > 1:
                columns = [(part.columns, ceil_div(math.prod(counts), layout.lanes))]
        step, turns = list(body), math.prod(count for _, count in columns)
        serial = [([n], extents[n]) for n in part.private]
        unrolled, serial = (columns, serial) if layout.writes_out(part) else ([], columns + serial)
        room = layout.room(part, math.prod(body) * (turns if unrolled else 1))
        depth, factor = unrolled_depth([count for _, count in serial], room)
        rolled = serial[: len(serial) - depth]
        unrolled = [*unrolled, *serial[len(rolled) :], *((axes, factor) for axes, _ in rolled[-1:])]
        for axes, count in unrolled:
            body[axes[-1]] *= count
            step[axes[-1]] *= count if layout.lanes == 1 or axes[-1] in part.private else 1
        trips = math.prod(count for _, count in rolled) // factor
        moving = frozenset(n for axes, _ in rolled for n in axes)
        return _ThreadLoops(extents, body, step, block, lanes, tile, turns, trips, moving)

    def _add(self, part: KernelStage, loops: _ThreadLoops) -> None:
        layout, summary = self.layout, part.summary
        each, once = self._access(part, loops)
        self.trips = max(self.trips, loops.trips)
        self.instructions += loops.trips * (math.prod(loops.body) * part.work + 4)
        self.instructions += 8 * len(part.columns[1:]) * loops.turns * (layout.lanes > 1)
        if each or once:
            rounds = max(once / _IN_FLIGHT, 1)
            if loops.moving:
                rounds = loops.trips * max(each / _IN_FLIGHT, 1)
            if part.branches and (loops.moving or layout.lanes > 1):  # no load moves up past one
                rounds = max(rounds, loops.turns)
            elif part.branches:
                rounds = 1 if once <= HELD else once / 4
            self.waiting += LATENCY * rounds * (0.5 if part.host else 1)
        size = max(summary.element / 4, 1)
        row = loops.tile if part.combines else math.prod(loops.body[n] for n in summary.spatial)
        if part.is_stored:
            self.held += row * size
            self.shared += row * summary.element * (1 if part.combines else layout.lanes)
        results: float = row if part.private or part.combines else math.prod(loops.step)
        results *= size * (not part.is_stored)
        busy = results + min(each, 2 * _IN_FLIGHT) + once
        if part.host:
            self.held += busy
        else:
            self.busiest = max(self.busiest, busy)
        if part.combines and layout.lanes > 1 and not part.host:
            shuffles = math.log2(layout.lanes) + 3 * (layout.lanes > WARP)
            steps = layout.lanes / 2 if layout.across else shuffles
            self.instructions += loops.tile * (3 * steps + 4)
            self.wavefronts += loops.tile * steps
            self.waiting += 25 * steps * loops.tile**0.5 + 60
            self.shared += loops.tile * summary.element * layout.lanes * layout.across

    def _access(self, part: KernelStage, loops: _ThreadLoops) -> tuple[float, float]:
        """Counts a statement's loads and stores. Gives the registers for what it loads in each
        trip, and for what it loads only once."""
        each = once = 0.0
        for operand in part.stored:
            buffer, is_target = operand.buffer, operand is part.summary.operands[0]
            count = timing.distinct(operand, loops.body)
            is_held = buffer in self.parts.rereads and not loops.moving
            if is_held and buffer in self.traffic:
                continue
            moved = footprint(operand, loops.block, SECTOR).bytes
            if is_target:
                width: float = timing.vector_width(operand, loops.step)
                moved *= _store_waste(operand, loops.lanes, width)
            else:
                width = timing.load_width(operand, loops.step, loops.extents)
            again = self.traffic.get(buffer, 0)
            self.traffic[buffer] = again + moved if moved > _L1_SHARE else max(again, moved)
            varies = not loops.moving.isdisjoint(operand.strides)
            accesses = count / width * (loops.trips if varies else 1)
            gathers = None in operand.strides.values()
            self.instructions += accesses * (8 if gathers else 1.2)
            self.wavefronts += accesses * _lines(operand, loops.lanes, width) * (1 + is_target)
            self.waiting += LATENCY * loops.trips * gathers
            registers = count * max(buffer.dtype.size / 4, 1 / width) * (not is_target)
            if is_held:
                self.held += registers
                self.waiting += LATENCY
            elif varies:
                each += registers
            else:
                once += registers
        return each, once


def _deal(threads: int, counts: Sequence[int]) -> list[int]:
    """How far consecutive threads reach along each of some fused axes."""
    reached = []
    for count in reversed(counts):
        reached.append(min(threads, count))
        threads = ceil_div(threads, count)
    return reached[::-1]


def _run(operand: Operand, lanes: _Lanes, width: float) -> tuple[float, float, int]:
    """For one access of a warp: the elements between neighbouring lanes, the length of each run of
    memory that it touches, and how many runs there are."""
    size, strides = operand.buffer.dtype.size, operand.strides
    run, runs, gaps = width, 1, []
    for axis, count, step in lanes:
        stride = strides.get(axis, 0)
        if stride is None:
            runs *= count
        elif stride and count > 1:
            gaps.append((abs(stride) * step, count))
    for gap, count in sorted(gaps):
        if (gap - run) * size < LINE:
            run += gap * (count - 1)
        else:
            runs *= count
    return min(gaps, default=(width,))[0], run, runs


def _store_waste(operand: Operand, lanes: _Lanes, width: float) -> float:
    gap, run, _ = _run(operand, lanes, width)
    return timing.store_waste(operand, width, gap, run)


def _lines(operand: Operand, lanes: _Lanes, width: float) -> float:
    """How many cache lines a warp touches in one access."""
    size = operand.buffer.dtype.size
    _, run, runs = _run(operand, lanes, width)
    lines = run * size / LINE if run * size % LINE == 0 else 1 + (run - width) * size / LINE
    return max(min(runs * lines, WARP), width * size / 8)

"""The settings of a kernel that stages its operands in shared memory, and what each point costs.

Along each axis of the result, a block has `threads` threads with a `tile` of points each. It
copies the operands for a `chunk` of terms at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tcsched.autoschedule.accesses import AccessSummary, Dimension, LoopAxis, Operand
from tcsched.autoschedule.builder import ceil_div
from tcsched.autoschedule.dataflow import Phase
from tcsched.autoschedule.footprint import footprint
from tcsched.autoschedule.gpu import splitting, timing
from tcsched.autoschedule.gpu.knobs import Knobs, Point
from tcsched.autoschedule.gpu.parts import is_coarse
from tcsched.autoschedule.gpu.steps import VECTOR_BYTES, thread_box
from tcsched.autoschedule.gpu.timing import LATENCY, LINE, SECTOR, BlockUsage
from tcsched.autoschedule.summation import MAX_ROW
from tcsched.hardware.gpu import MAX_THREADS, REGISTER_FILE, WARP, Gpu

_REUSE = 4  # points for each element that a statement touches, below which staging cannot pay
_SHORT = 64  # terms of the inner axes that a chunk always holds whole
_MAX_CHUNK, _MAX_TILE, _MAX_TURNS = 256, 128, 32
_BASE_REGISTERS, _FEWEST_THREADS = 28, 16


def can_stage(summary: AccessSummary) -> bool:
    operands = summary.operands[1:]
    if summary.scatter or not summary.reducing or not summary.spatial:
        return False
    extents = summary.extents
    touched = sum(timing.distinct(x, extents) for x in operands)
    staged = [x for x in operands if x.dimensions]
    plain = bool(staged) and all(x.packable for x in staged)
    return plain and math.prod(extents) >= _REUSE * touched


def moved_by(operand: Operand, axis: int) -> Dimension | None:
    return next((dim for dim in operand.dimensions if axis in dict(dim.steps)), None)


class _Copy(NamedTuple):
    """The cost of staging a chunk: four counts for a thread, then three of bytes for a block."""

    turns: float
    instructions: float
    wavefronts: float
    registers: float
    shared: float
    most_shared: float
    traffic: float


class StagedModel:
    """`units` has the points that one instruction covers along an axis, where that is not 1."""

    threads_knob, lanes = "threads", 1

    def __init__(self, gpu: Gpu, phase: Phase, summary: AccessSummary, may_split: bool) -> None:
        self.gpu, self.summary = gpu, summary
        self.operands = [operand for operand in summary.operands[1:] if operand.dimensions]
        tiled = [
            n for n in summary.spatial if summary.axes[n].extent > 1 and not is_coarse(summary, n)
        ]
        self.axes = tiled or summary.spatial[-1:]
        self.units: dict[int, int] = self._units()
        self.whole, self.chunked = self._terms()
        self.work = timing.work_of(gpu, phase.stage)
        options = {"parts": splitting.options(summary) if may_split else [1]}
        for n in reversed(self.axes):
            options[self.tile(n)] = self._tiles(n)
        for n in reversed(self.axes):
            options[self.threads(n)] = self._threads(n)
        options["chunk"] = self._chunks(summary.axes[self.chunked])
        options["double_buffer"] = [False, True]
        coupled = ["parts", *map(self.tile, self.axes), *map(self.threads, self.axes)]
        self.knobs = Knobs(options, self._cost, self._seeds(), coupled)

    def tile(self, axis: int) -> str:
        return f"tile.{self.summary.axes[axis].label}"

    def threads(self, axis: int) -> str:
        return f"{self.threads_knob}.{self.summary.axes[axis].label}"

    def _units(self) -> dict[int, int]:
        return {}

    def _terms(self) -> tuple[list[int], int]:
        """The reduction's axes that a chunk holds whole, and the one that it cuts."""
        *outer, chunked = self.summary.reducing
        whole: list[int] = []
        while (
            outer
            and self.summary.axes[chunked].exact
            and self.summary.points([*whole, chunked]) <= _SHORT
        ):
            whole, chunked = [chunked, *whole], outer.pop()
        return whole, chunked

    def is_stencil(self, axis: int) -> bool:
        dims = (moved_by(operand, axis) for operand in self.operands)
        return any(dim and (len(dim.steps) > 1 or dim.spread) for dim in dims)

    def _tiles(self, number: int) -> list[int]:
        axis = self.summary.axes[number]
        shares = self.is_stencil(number) or not all(number in x.strides for x in self.operands)
        most = 16 if shares else 4 if number == self.axes[-1] else 1
        sizes = [n for n in (1, 2, 4, 8, 16) if n <= axis.extent]
        sizes += [n for n in range(3, 10) if axis.exact and axis.extent % n == 0]
        return sorted({n for n in sizes if n <= most})

    def _threads(self, number: int) -> list[int]:
        axis = self.summary.axes[number]
        counts = [1 << n for n in range(9) if 1 << n < 2 * axis.extent]
        counts += [n for n in range(3, 33) if axis.exact and axis.extent % n == 0]
        return sorted(set(counts))

    def _chunks(self, axis: LoopAxis) -> list[int]:
        inner = self.summary.points(self.whole)
        sizes = {1 << n for n in range(8) if 1 << n < axis.extent}
        sizes |= {n for n in range(1, 129) if axis.extent % n == 0 and (n % 4 == 0 or n < 8)}
        fitting = [n for n in sorted({*sizes, axis.extent}) if n * inner <= _MAX_CHUNK]
        return [n for n in fitting if n * inner >= 8] or fitting[-1:]

    def _shapes(self) -> list[tuple[int, int, int]]:
        """Seeds: the tile and the threads of the axes that share each operand, and a chunk."""
        return [(8, 16, 16), (8, 8, 16), (4, 16, 32), (4, 8, 32), (2, 16, 32), (2, 8, 32)]

    def _seeds(self) -> Iterator[Point]:
        sides = [[n for n in self.axes if n not in x.strides] for x in self.operands]
        sides.append([n for n in self.axes if all(n not in side for side in sides)])
        sides = [side for side in sides if side][:2]
        for tile, threads, chunk in self._shapes():
            # A side with several axes can have its tile along one of them, or along two.
            for second in (1, 4) if max(map(len, sides)) > 1 else (1,):
                point = {
                    "double_buffer": 1,
                    "chunk": max(chunk // self.summary.points(self.whole), 1),
                }
                blocks = self._seed(
                    point, sides, [max(2 * tile // (second + 1), 2), second], threads
                )
                yield point | {"parts": 1}
                if blocks < self.gpu.multiprocessors:
                    yield point | {"parts": self.gpu.multiprocessors // max(blocks, 1)}

    def _seed(self, point: Point, sides: list[list[int]], tiles: list[int], threads: int) -> int:
        """Gives each side `tiles` and about so many threads. Returns the number of blocks."""
        blocks, room = self.summary.points(self.summary.spatial), threads**2
        for side in sides:
            left = room if side is sides[-1] else threads
            order = sorted(side, key=lambda n: (n not in self.units, -side.index(n)))
            for n, tile in zip(order, [*tiles, *[1] * len(side)], strict=False):
                units = ceil_div(self.summary.axes[n].extent, self.units.get(n, 1))
                size = point[self.tile(n)] = min(tile, units)
                count = point[self.threads(n)] = max(min(left, units // size), 1)
                left, room = left // count, room // count
                blocks //= size * count * self.units.get(n, 1)
        return blocks

    def stored_last(self, operand: Operand, point: Point) -> Dimension:
        """The dimension that a copy keeps contiguous: the one along which a thread reads most."""
        last = self.axes[-1]
        moving = [n for n in self.axes if n in operand.strides]
        if last in moving and point[self.threads(last)] * point[self.tile(last)] > 1:
            moving = [last]
        else:
            moving = [n for n in moving if point[self.tile(n)] > 1]
        best = max(reversed(moving), key=lambda n: point[self.tile(n)], default=None)
        return (None if best is None else moved_by(operand, best)) or operand.dimensions[0]

    def run_of(self, axis: int, point: Point) -> int:
        """How many of a thread's points along an axis are consecutive. Neighbouring threads read
        neighbouring vectors, so along the last axis a longer tile comes in several runs."""
        tile, width = point[self.tile(axis)], VECTOR_BYTES // max(self.summary.element, 4)
        in_runs = axis == self.axes[-1] and point[self.threads(axis)] > 1 and tile % width == 0
        return width if in_runs and self.lanes == 1 and not self.is_stencil(axis) else tile

    def stored_size(self, operand: Operand) -> int:
        return max(operand.buffer.dtype.size, 4)

    def copy_width(self, operand: Operand, block: Sequence[int]) -> int:
        """How many elements of an operand's tile one load can fetch."""
        row, *others = operand.dimensions
        if row.stride != 1 or operand.unpadded:
            return 1
        starts = [
            step * block[n] for n, step in row.steps if block[n] < self.summary.axes[n].extent
        ]
        strides = [dim.stride for dim in others if dim.extent > 1]
        widest = VECTOR_BYTES // operand.buffer.dtype.size
        return math.gcd(widest, row.reach(block), *starts, *strides)

    def row_threads(self, operand: Operand, point: Point, width: int) -> int:
        """How many threads may copy one row. If it is stored as a column, more would conflict."""
        is_crossed = self.stored_last(operand, point) is not operand.dimensions[0]
        return 1024 if not is_crossed or operand.buffer.dtype.size < 4 else 4 if width > 1 else 8

    def spans(self, point: Point) -> tuple[list[int], list[int]]:
        """The points along each axis of a thread's step, and of a block's chunk."""
        step, block = [1] * len(self.summary.axes), [1] * len(self.summary.axes)
        for n in self.axes:
            step[n] = point[self.tile(n)] * self.units.get(n, 1)
            block[n] = step[n] * point[self.threads(n)]
        for n in self.whole:
            step[n] = block[n] = self.summary.axes[n].extent
        step[self.chunked], block[self.chunked] = self.units.get(self.chunked, 1), point["chunk"]
        return step, block

    def _step(self, point: Point, step: list[int]) -> tuple[float, float, float, float]:
        """For one step: a warp's instructions and wavefronts, and a thread's registers for its
        operands and for its results."""
        results = math.prod(step[n] for n in self.axes)
        instructions, wavefronts, registers = math.prod(step) * self.work, 0.0, 0.0
        warp, room = {}, WARP
        for n in reversed(self.axes):
            warp[n] = min(point[self.threads(n)], room)
            room = ceil_div(room, warp[n])
        row = [x if n in self.axes or [n] == self.whole[-1:] else 1 for n, x in enumerate(step)]
        for operand in self.operands:
            size, last = self.stored_size(operand), self.stored_last(operand, point)
            run = max((step[n] * abs(x) for n, x in last.steps if n in self.axes), default=1)
            width = math.gcd(run, VECTOR_BYTES // size)
            gap = width
            if any(self.is_stencil(n) for n, _ in last.steps):
                gap = math.gcd(run, WARP)
                width = min(width, 2) if len(last.steps) > 1 else 1
            loads = timing.distinct(operand, step) / width
            different = min(math.prod(x for n, x in warp.items() if n in operand.strides), WARP)
            instructions += loads
            wavefronts += loads * max(different * gap * size / LINE, width * size / 8, 1)
            registers += timing.distinct(operand, row) * size / 4
        return instructions, wavefronts, 1.5 * registers, results * max(self.summary.element / 4, 1)

    def _copy(self, operand: Operand, point: Point, block: list[int], threads: int) -> _Copy:
        reaches = {dim: dim.reach(block) for dim in operand.dimensions}
        run, *rows = reaches.values()
        last, size = self.stored_last(operand, point), self.stored_size(operand)
        width, crossed = self.copy_width(operand, block), last is not operand.dimensions[0]
        most = self.row_threads(operand, point, width)
        turns = thread_box((*rows[::-1], run // width), threads, most)[0]
        touched, piece = footprint(operand, block, SECTOR), width * operand.buffer.dtype.size
        lines = max(WARP * piece / min(touched.run, most * piece, LINE), 1)
        row = reaches.pop(last) * size
        return _Copy(
            turns,
            turns * (4 + width * crossed),
            turns * (lines + width * (2 if crossed else size / 4)),
            3 + turns * width * size / 4 * (crossed or not point["double_buffer"]),
            (row + min(VECTOR_BYTES, row / 4)) * math.prod(reaches.values()),
            timing.padded_bytes(row, list(reaches.values())),
            touched.bytes - touched.runs * SECTOR / 2 * (touched.run % SECTOR == SECTOR / 2),
        )

    def _write_out(self, point: Point, step: list[int], block: list[int]) -> tuple[float, ...]:
        """A warp's instructions and wavefronts, and a block's bytes."""
        target, last = self.summary.operands[0], self.axes[-1]
        if self.lanes > 1:  # four lanes have a pair each of a fragment's row
            gap, run = 2, 8
        else:
            gap, run = self.run_of(last, point), min(block[last], self.summary.axes[last].extent)
        width, size = math.gcd(timing.vector_width(target, step), gap), target.buffer.dtype.size
        stores = math.prod(step[n] for n in self.axes) / self.lanes / width
        lines = max(WARP * gap * size / min(run * size, LINE), width)
        waste = timing.store_waste(target, width, gap, run)
        return 3 * stores, stores * lines, footprint(target, block, SECTOR).bytes * waste

    def _cost(self, point: Point) -> float:
        summary, (step, block) = self.summary, self.spans(point)
        extents = summary.extents
        threads = self.lanes * math.prod(point[self.threads(n)] for n in self.axes)
        is_large = math.prod(step[n] for n in self.axes) > _MAX_TILE * self.lanes
        overhangs = any(block[n] >= 2 * max(extents[n], self.units.get(n, 1)) for n in self.axes)
        if is_large or overhangs or not _FEWEST_THREADS <= threads <= MAX_THREADS:
            return math.inf
        terms, parts = splitting.shares([extents[n] for n in summary.reducing], point["parts"])
        chunks = math.prod(
            ceil_div(x, block[n]) for n, x in zip(summary.reducing, terms, strict=True)
        )
        doubled = bool(point["double_buffer"])
        copies = [self._copy(operand, point, block, threads) for operand in self.operands]
        copy = _Copy(*map(sum, zip(*copies, strict=True)))
        if any(x.turns > _MAX_TURNS for x in copies):
            return math.inf
        if copy.most_shared * (1 + doubled) + 1024 > self.gpu.shared_per_block:
            return math.inf
        steps = point["chunk"] // step[self.chunked]
        instructions, wavefronts, fragments, results = self._step(point, step)
        instructions = instructions * steps + 12
        if terms[summary.reducing.index(self.chunked)] % point["chunk"]:
            instructions *= 1 + 1 / chunks  # the last chunk has masks
        instructions += copy.instructions
        is_long = math.prod(terms) > MAX_ROW or not all(
            summary.axes[n].exact for n in summary.reducing
        )
        sums = 2 if summary.needs_blocking and is_long else 1
        stores, store_wavefronts, written = self._write_out(point, step, block)
        fetch = LATENCY + copy.traffic / 32
        wait = 40 + (max(LATENCY - instructions, 0) if doubled else fetch)
        usage = BlockUsage(
            threads,
            _BASE_REGISTERS + copy.registers + fragments + results * sums,
            copy.shared * (1 + (doubled and chunks > 1)),
            chunks * instructions + 40 + results + stores,
            chunks * (wavefronts * steps + copy.wavefronts) + store_wavefronts,
            chunks * copy.traffic + written,
            chunks * wait + fetch * doubled,
            results=written,
        )
        if usage.registers * 1.15 > min(REGISTER_FILE / threads, timing.MAX_REGISTERS):
            return math.inf
        blocks = parts * math.prod(ceil_div(extents[n], block[n]) for n in summary.spatial)
        return timing.cycles(self.gpu, blocks, usage) + splitting.cycles(self.gpu, summary, parts)

"""An analytic estimate, in cycles, of a band under a tiling.

The constants describe a typical core that starts two vector operations and two loads a cycle.
Only the ranking of tilings matters. Sizes of caches and registers come from the machine.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from tcsched.runtime.machine import Machine
from tcsched.tune.band import Band, Operand

FORK_CYCLES = 5000
MAX_CHAIN = 2048  # additions in a row; this keeps a float32 sum of like signs within 1e-4
_LATENCY, _ISSUE, _LOOP = 4.0, 4.5, 12.0
_TRANSPOSED = 2.0  # cycles for each vector that is transposed in registers
_L2_BYTES, _L3_BYTES, _MEMORY_BYTES = 24.0, 10.0, 5.0  # a cycle, for one core
_PAGE = 4096


@dataclass(frozen=True)
class Tiling:
    """Loops from the outside in: parts of the reduction and blocks, in parallel; the reduction
    outside its cut; tiles in `order`; the rest of the reduction; the register tile.

    `tile` and `block` give a size for each axis of the band.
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


class Footprint(NamedTuple):
    bytes: float  # in whole cache lines
    run: float  # how many of them are consecutive
    room: float  # of a cache that they take, as large power-of-two strides leave most sets unused


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Model:
    """Costs of one band, on `threads` of the machine, when it is run `repeats` times."""

    def __init__(self, band: Band, machine: Machine, threads: int, shared: dict[int, int]) -> None:
        """`shared` says for how many runs of the band an operand's packed copy would serve."""
        self.band, self.machine, self.threads, self.shared = band, machine, threads, shared
        self.lanes = machine.target.vector_bytes // band.element
        self.extents = tuple(axis.extent for axis in band.axes)
        self.pairs = band.paired and machine.target.is_x86
        self._footprints: dict[tuple[int, bool, tuple[int, ...]], Footprint] = {}
        self._kernels: dict[tuple[object, ...], tuple[float, float]] = {}
        whole = sum(self.footprint(n, False, self.extents).bytes for n in range(len(band.operands)))
        self._far_bytes = _L3_BYTES if whole <= machine.l3 / 2 else _MEMORY_BYTES

    def registers(self, tiling: Tiling) -> int:
        """The accumulators, and the operands that stay live to be reused."""
        sizes = self._vectors(tiling, tiling.tile)
        nest = [*tiling.unrolled, *([] if tiling.vector is None else [tiling.vector])]
        total = self.band.temporaries + math.prod(sizes) * (self.band.reducer is not None)
        for operand in self.band.operands[1:]:
            idle = [
                n for n, axis in enumerate(nest) if axis not in operand.strides and sizes[axis] > 1
            ]
            if idle:
                total += math.prod(sizes[a] for a in nest[idle[0] :] if a in operand.strides)
            else:
                total += self.band.temporaries == 0 and total == math.prod(sizes)
        return total

    def _vectors(self, tiling: Tiling, tile: tuple[int, ...]) -> list[int]:
        return [ceil_div(s, self.lanes) if n == tiling.vector else s for n, s in enumerate(tile)]

    def _access(self, operand: Operand, tiling: Tiling, packed: bool) -> tuple[float, float]:
        """Loads and other instructions to fetch (or store) one vector."""
        stride = 0 if tiling.vector is None else operand.strides.get(tiling.vector, 0)
        if packed:
            return 1.0, 0.0
        narrow = float(operand.buffer.dtype.size < self.band.element)
        if stride == 0:
            return 1.0, 2 * narrow
        if stride == 1:
            size = operand.buffer.dtype.size
            others = (s for axis, s in operand.strides.items() if axis != tiling.vector)
            ragged = operand.taps > 1 or any(s is None or s % self.lanes for s in others)
            return 1.0 + ragged * self.lanes * size / self.machine.line, narrow
        if stride is not None and abs(stride) <= 4:
            return abs(stride), abs(stride) + narrow
        group = 16 // operand.buffer.dtype.size
        if stride and any(
            operand.strides.get(a) == 1 and tiling.tile[a] >= group for a in tiling.unrolled
        ):
            return 2.0, 2 * _TRANSPOSED
        return self.lanes, 1.5 * self.lanes

    def kernel(self, tiling: Tiling) -> tuple[float, float]:
        """Cycles for all steps of all register tiles, and for starting and ending each tile once."""
        key = tiling.vector, tiling.tile, tiling.packed
        if key not in self._kernels:
            self._kernels[key] = self._kernel(tiling)
        return self._kernels[key]

    def _kernel(self, tiling: Tiling) -> tuple[float, float]:
        band = self.band
        costs = [self._access(op, tiling, n in tiling.packed) for n, op in enumerate(band.operands)]
        across = tiling.vector is not None and band.axes[tiling.vector].reduces
        paired = self.pairs and not across and len(tiling.packed) == 2
        pieces = [
            [(size, extent // size)] + [(extent % size, 1)] * (extent % size > 0)
            for size, extent in zip(tiling.tile, self.extents, strict=True)
        ]
        steps = edges = 0.0
        for piece in product(*pieces):
            sizes = self._vectors(tiling, tuple([size for size, _ in piece]))
            count, vectors = math.prod([count for _, count in piece]), math.prod(sizes)
            loads, work = 0.0, vectors * band.work
            for operand, (load, extra) in zip(band.operands[1:], costs[1:], strict=True):
                fetched = operand.taps * math.prod([sizes[axis] for axis in operand.strides])
                loads, work = loads + fetched * load, work + fetched * extra
            cycles = max(work / 2, loads / 2, (work + loads + 2) / _ISSUE) + 0.06 * loads
            if band.reducing:
                cycles = max(cycles, _LATENCY + 0.5)
            steps += count * cycles / (1 + paired)
            tiles = math.prod(
                [c for axis, (_, c) in zip(band.axes, piece, strict=True) if not axis.reduces]
            )
            stored = math.prod(
                [s for axis, s in zip(band.axes, sizes, strict=True) if not axis.reduces]
            )
            store = 5.0 if across else costs[0][0] + costs[0][1] / 2
            first = all(
                p == ps[0]
                for axis, p, ps in zip(band.axes, piece, pieces, strict=True)
                if axis.reduces
            )
            edges += first * tiles * (stored * store + _LOOP * bool(band.reducing))
        return steps, edges

    def footprint(self, number: int, packed: bool, spans: tuple[int, ...]) -> Footprint:
        key = number, packed, spans
        if key not in self._footprints:
            self._footprints[key] = self._footprint(self.band.operands[number], packed, spans)
        return self._footprints[key]

    def _footprint(self, operand: Operand, packed: bool, spans: tuple[int, ...]) -> Footprint:
        size = operand.buffer.dtype.size
        if packed and size < self.band.element and operand.buffer.dtype.is_integer:
            size = 2 if self.pairs else self.band.element
        run, runs, gap = 1, 1, 0
        for dim in operand.dimensions:
            if dim.linear:
                count = 1 + dim.spread + sum([abs(step) * (spans[a] - 1) for a, step in dim.steps])
            else:
                count = math.prod([spans[axis] for axis, _ in dim.steps])
            count, stride = min(count, dim.extent), abs(dim.stride)
            if count == 1 or stride == 0:
                continue
            if packed:
                run *= count
            elif runs == 1 and dim.linear and (stride - run) * size < self.machine.line:
                run += stride * (count - 1)
            else:
                runs, gap = runs * count, gap or stride * size
        length = float(max(run * size + self.machine.line / 2 * (runs > 1), self.machine.line))
        clash = math.gcd(gap, _PAGE) if runs > 8 else 0
        return Footprint(length * runs, length, max(length, clash) * runs)

    def loops(self, tiling: Tiling) -> tuple[list[tuple[int, int]], int, int]:
        """Each loop as (axis, its span inside), and where the parallel and the outer loops end."""
        band, block, tile = self.band, tiling.block, tiling.tile
        nest = []
        if tiling.parts > 1:
            first = band.reducing[0]
            share = ceil_div(ceil_div(self.extents[first], block[first]), tiling.parts)
            nest.append((first, share * block[first]))
        nest += [(n, block[n]) for n in band.spatial if block[n] < self.extents[n]]
        shared = len(nest)
        nest += [(n, block[n]) for n in band.reducing if block[n] < self.extents[n]]
        outer = len(nest)
        nest += [(n, tile[n]) for n in (*tiling.order, *band.reducing) if tile[n] < block[n]]
        return nest, shared, outer

    def pack_depth(
        self, operand: Operand, nest: list[tuple[int, int]], shared: int, outer: int
    ) -> int:
        """How many loops surround an operand's packing. Parallel loops cannot be parted."""
        depth = max(
            (d for d, (axis, _) in enumerate(nest[:outer], 1) if axis in operand.strides), default=0
        )
        return shared if 0 < depth < shared and self.threads > 1 else depth

    def estimate(self, tiling: Tiling) -> tuple[float, bool]:
        """Cycles, and whether they are those of running in parallel."""
        band, machine = self.band, self.machine
        nest, shared, outer = self.loops(tiling)
        spans, runs = [self.extents], [1.0]
        for axis, span in nest:
            runs.append(runs[-1] * ceil_div(spans[-1][axis], span))
            spans.append((*spans[-1][:axis], span, *spans[-1][axis + 1 :]))
        full = [math.prod(self.extents) / math.prod(span) for span in spans]
        steps, edges = self.kernel(tiling)
        passes = runs[outer] / runs[shared] * tiling.parts
        compute = steps + edges * (passes if passes == 1 else 1.6 * passes + 1) + 20 * runs[outer]

        numbers = range(len(band.operands))
        prints = [[self.footprint(n, n in tiling.packed, span) for n in numbers] for span in spans]
        moving = stalled = serial = 0.0
        for level, capacity in enumerate((machine.l1 * 0.85, machine.l2 * 0.7)):
            fits = (d for d, row in enumerate(prints) if sum([p.room for p in row]) <= capacity)
            depth = max(next(fits, len(nest)) - 1, 0)
            for n, operand in enumerate(band.operands):
                if level and operand.local:
                    continue
                piece, times = prints[depth][n], full[depth]
                if (
                    level
                    and n in tiling.packed
                    and self.pack_depth(operand, nest, shared, outer) > depth
                ):
                    continue
                cycles = (
                    piece.bytes * times / (self._far_bytes if level else _L2_BYTES) * (1 + (n == 0))
                )
                moving += cycles
                # Short runs defeat the hardware's prefetching.
                stalled += cycles * min((256 if level else 24) / piece.run, 2)
        for n in tiling.packed:
            operand, depth = (
                band.operands[n],
                self.pack_depth(band.operands[n], nest, shared, outer),
            )
            cycles = self.packing(n, tiling, spans[depth]) * runs[depth]
            if depth == 0:
                serial += cycles / self.shared.get(n, 1)
            else:
                compute += cycles
        total = max(compute, moving) + 0.12 * min(compute, moving) + stalled
        tasks = runs[shared]
        if self.threads == 1 or tasks == 1:
            return total + serial, False
        # The last task ends late, by more if tasks are few and uneven.
        task = total / full[shared]
        longest = max(
            total / self.threads, task * ceil_div(max(round(full[shared]), 1), self.threads)
        )
        combine = 0.0 if tiling.parts == 1 else edges * tiling.parts * 2
        forks = FORK_CYCLES * (1 + (tiling.parts > 1))
        parallel = (
            longest
            + 0.08 * task
            + forks
            + combine
            + min(serial, serial / self.threads + FORK_CYCLES)
        )
        return min((parallel, True), (total + serial + combine, False))

    def packing(self, number: int, tiling: Tiling, spans: tuple[int, ...]) -> float:
        operand = self.band.operands[number]
        source, copy = (self.footprint(number, packed, spans) for packed in (False, True))
        inner = [a for a in (*tiling.unrolled, tiling.vector) if a in operand.strides]
        vectors = copy.bytes / self.machine.target.vector_bytes
        if inner:
            width = tiling.tile[inner[-1]]
            vectors *= (
                ceil_div(width, self.lanes) * self.lanes / width * (1 + (width % self.lanes > 0))
            )
            contiguous = operand.strides[inner[-1]] == 1
            rows = operand.dimensions[0].extent >= 4 and operand.dimensions[0].stride == 1
            vectors *= 1 if contiguous else 1 + _TRANSPOSED if rows else self.lanes
        speed = _L2_BYTES if operand.local else self._far_bytes
        return 30 + vectors + source.bytes / speed * (1 + min(256 / source.run, 2))

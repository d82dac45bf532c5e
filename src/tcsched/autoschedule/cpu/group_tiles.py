"""Sizes the tiles of a fused group, so that what its statements share stays in cache."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.autoschedule.cpu.cost import FORK_CYCLES
from tcsched.autoschedule.cpu.groups import cycles_of, runs_along, tile_unit
from tcsched.autoschedule.dataflow import reads_of, reuses
from tcsched.autoschedule.fusion import Group, TileFootprint, tile_footprint
from tcsched.expr.nodes import Buffer

_ROWS = 12  # a multiple of the usual heights of a register tile
_HALOS = 8  # a tile is at least this many times as long as the part that it recomputes


@dataclass
class GroupTiles:
    sizes: dict[int, int] = field(default_factory=dict)  # by the root's dimension, outermost first
    parallel: int = 0  # how many of those dimensions are shared among threads
    strip: int = 0  # if not 0, the members slide over this many iterations of the last one

    def extents(
        self, builder: ScheduleBuilder, buffer: Buffer, footprints: Mapping[int, TileFootprint]
    ) -> list[int]:
        """The shape of what one tile touches of a tensor."""
        extents = [max(builder.estimate(extent), 1) for extent in buffer.shape]
        for dim, size in self.sizes.items():
            along = footprints[dim]
            extents[along.dim] = min(extents[along.dim], along.scale * size + along.halo)
        return extents


def _shared(builder: ScheduleBuilder, group: Group) -> dict[Buffer, dict[int, TileFootprint]]:
    """The members, and the other tensors that several statements read tile by tile."""
    found = {buffer: group.footprints[buffer] for buffer in group.members}
    dims = group.footprints[group.root.stage.target]
    for buffer in dict.fromkeys(load.buffer for stage in group.stages for load in reads_of(stage)):
        users = [s for s in group.stages if any(load.buffer == buffer for load in reads_of(s))]
        if buffer not in group.footprints and len(users) > 1:
            users = [
                s
                for s in users
                if all(tile_footprint(builder, group, d, buffer, [s]) for d in dims)
            ]
            footprints = {
                d: r for d in dims if (r := tile_footprint(builder, group, d, buffer, users))
            }
            found |= {buffer: footprints} if len(footprints) == len(dims) and len(users) > 1 else {}
    return found


def group_tiles(builder: ScheduleBuilder, group: Group, *, is_far: bool) -> GroupTiles:
    """Cuts the root's dimensions, outermost first, until a tile fits and every thread has work."""
    machine, root = builder.machine, group.root.stage.target
    threads = machine.threads if cycles_of(builder, group.stages) > 3 * FORK_CYCLES else 1
    # A statement that reuses its operands needs tiles large enough to spread its packing over.
    dense = any(reuses(builder, stage) for stage in group.stages)
    shared, tiles = _shared(builder, group), GroupTiles()

    def fits(dim: int, size: int) -> bool:
        tiles.sizes[dim] = size
        shapes = {
            buffer: tiles.extents(builder, buffer, footprints)
            for buffer, footprints in shared.items()
        }
        # A tile that reads large weights again should be about as large as they are.
        weights = min(_weights(builder, group, tiles.sizes), 8 * machine.l2)
        budget = max(machine.l2 / 2, weights) if dense else machine.l1 / 2
        return sum(math.prod(shape) * b.dtype.size for b, shape in shapes.items()) <= budget

    tasks, dims = 1, sorted(group.footprints[root])
    for dim in dims:
        extent = builder.estimate(root.shape[dim])
        halo = max(
            ceil_div(footprints[dim].halo, footprints[dim].scale)
            for footprints in group.footprints.values()
        )
        contiguous = runs_along(builder, group, dim)
        unit = tile_unit(builder, root) if contiguous else _ROWS if dense else 1
        options = sorted({min(unit << n, extent) for n in range(32)})
        is_rows = dim == dims[-1] and dim >= len(root.shape) - 2  # of a register tile, not a batch
        options = options if contiguous or halo or is_rows else sorted({1, *options})
        wanted = 1 if threads == 1 else ceil_div(threads * (1 if dense else 4), tasks)
        good = [size for size in options if fits(dim, size) and ceil_div(extent, size) >= wanted]
        size = max(good, default=options[0])
        if contiguous and is_far and not dense:  # memory gives short runs slowly
            size = max(size, min(4 * unit, extent // wanted // unit * unit))
        if size < _HALOS * halo and unit == 1:
            size, strip = 1, max(2 * _HALOS * halo, ceil_div(extent, 2 * wanted))
            strips = [option for option in options if option > 2 * halo]
            tiles.strip = builder.decisions.pick(f"{group.root.stage.name}.strip", strips, strip)
        else:
            size = _evened(extent, max(size, _HALOS * halo), unit, threads if wanted > 1 else 1)
            size = builder.decisions.pick(
                f"{group.root.stage.name}.fused_tile.{dim}", options, size
            )
        done = fits(dim, size)
        tiles.parallel += threads > 1 and tasks < 8 * threads and tasks % threads != 0
        tasks *= ceil_div(extent, tiles.strip or size)
        if tiles.strip or (done and tasks >= threads):
            break
    return tiles


def _weights(builder: ScheduleBuilder, group: Group, sizes: Mapping[int, int]) -> int:
    """The bytes that products read in every tile along the last of the dimensions in `sizes`."""
    total = 0
    for stage in (stage for stage in group.stages if reuses(builder, stage)):
        cut = [stage.indices[group.footprints[stage.target][dim].dim] for dim in sizes]
        for read in (read for read in reads_of(stage) if cut[-1] not in read.variables):
            spans = zip(read.indices, read.buffer.shape, strict=True)
            whole = [builder.estimate(n) for index, n in spans if index.variables.isdisjoint(cut)]
            total += math.prod(whole) * read.dtype.size
    return total


def _evened(extent: int, size: int, unit: int, threads: int) -> int:
    """About `size`, such that a few tiles come out equal, and as many for each thread."""
    count = ceil_div(extent, size)
    if size <= (1 if unit == _ROWS else unit) or count >= 8 * threads:
        return min(size, extent)
    if count >= threads or size > unit:
        count = ceil_div(count, threads) * threads
    step = 2 if unit == _ROWS else unit
    return min(ceil_div(ceil_div(extent, count), step) * step, extent)

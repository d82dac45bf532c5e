"""Decides which temporaries the CPU computes tile by tile with their consumers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tcsched.autoschedule.accesses import work_of
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu.cost import FORK_CYCLES
from tcsched.autoschedule.dataflow import (
    Phase,
    movable,
    needed_tensors,
    phases_of,
    points,
    reads_of,
    reuses,
)
from tcsched.autoschedule.fusion import Group, TileFootprint, greedy_groups, tile_footprint
from tcsched.expr import arith
from tcsched.expr.lookup import stages_of
from tcsched.expr.nodes import Buffer, Load
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads


def groups(builder: ScheduleBuilder, *, fuse: bool) -> Iterator[tuple[Group, list[Phase]]]:
    """Each group with the phases of its members, from the end of the program backwards."""
    stages = stages_of(builder.tree)
    needed = needed_tensors(stages, builder.tree.outputs)
    free = movable(stages, builder.tree.outputs) if fuse else {}
    phases = phases_of(stages, needed)
    for phase in phases:
        if len(targets := {stage.target for stage in phase.stages}) > 1:
            free = {buffer: uses for buffer, uses in free.items() if buffer not in targets}

    def start(left: list[Phase]) -> Group:
        root = left.pop()
        dims = [
            d for d, extent in enumerate(root.stage.target.shape) if builder.estimate(extent) > 1
        ]
        whole = {} if root.stage.is_scatter else {d: TileFootprint(d) for d in dims}
        return Group(root, [], {stage.target: whole for stage in root.stages}, list(root.stages))

    def grow(group: Group, buffer: Buffer) -> Group:
        if buffer not in free or group.root.stage.target not in needed:
            return group
        users = free[buffer][1]
        if not all(user in group.stages for user in users):
            return group
        return _join(builder, group, users, _upstream(buffer, free))

    return greedy_groups(phases, start, grow)


def cycles_of(builder: ScheduleBuilder, stages: Sequence[Stage]) -> float:
    """About how long one core takes over their arithmetic."""
    slots = sum(
        points(builder, s) * (work_of(s.value, s.reducer) + 1) * s.target.dtype.widened.size
        for s in stages
    )
    return slots / builder.machine.target.vector_bytes / 2


def _upstream(
    buffer: Buffer, free: Mapping[Buffer, tuple[list[Stage], list[Stage]]]
) -> list[Stage]:
    """A temporary's statements, and then those of the temporaries that they read."""
    own = free[buffer][0]
    sources = dict.fromkeys(x.buffer for stage in own for x in reads_of(stage))
    return [*own, *(s for b in sources if b in free and b != buffer for s in free[b][0])]


def _join(
    builder: ScheduleBuilder, group: Group, users: Sequence[Stage], upstream: Sequence[Stage]
) -> Group:
    """Adds a producer if the root can still be tiled so that little of it is computed twice."""
    root, buffer, machine = group.root.stage.target, upstream[0].target, builder.machine
    own = [stage for stage in upstream if stage.target == buffer]
    footprints = {
        d: r
        for d in group.footprints[root]
        if (r := tile_footprint(builder, group, d, buffer, users))
    }
    kept = {b: {d: known[d] for d in footprints} for b, known in group.footprints.items()}
    joined = Group(
        group.root, [*group.members, buffer], kept | {buffer: footprints}, [*group.stages, *own]
    )
    size = builder.bytes_of(buffer)
    # A producer that touches little memory is not worth the dimensions that the root would lose.
    touched = max([size, *(builder.bytes_of(x.buffer) for s in upstream for x in reads_of(s))])
    worth = len(footprints) == len(group.footprints[root]) or touched > machine.l1 / 4
    worth = worth and _has_tiles(builder, joined, touched)
    # Nor is it worth reading large weights again for every tile.
    weights = [
        x.buffer for stage in (*own, *users) if reuses(builder, stage) for x in reads_of(stage)
    ]
    heaviest = max((builder.bytes_of(b) for b in weights if b not in (buffer, root)), default=0)
    worth = worth and heaviest <= max(builder.machine.l2 / 2, size / 2)
    joins = footprints and builder.decisions.wants(f"{buffer.name}.fuse", worth)
    return joined if joins else group


def _has_tiles(builder: ScheduleBuilder, group: Group, touched: int) -> bool:
    """Whether the group can be cut finely enough, for its threads and for its caches."""
    machine, root = builder.machine, group.root.stage.target
    across = [dim for dim in group.footprints[root] if runs_along(builder, group, dim)]
    tiles = math.prod(
        math.ceil(
            builder.estimate(root.shape[dim]) / (tile_unit(builder, root) if dim in across else 1)
        )
        for dim in group.footprints[root]
    )
    # Tiles are the only tasks, so there must be one for every thread that is worth waking.
    busy = min(machine.threads, cycles_of(builder, group.stages) / (2 * FORK_CYCLES))
    # Narrow columns that overflow L2 are read again all the same, and more slowly than rows.
    return tiles >= busy and not (across and touched / max(tiles, 1) > machine.l2)


def tile_unit(builder: ScheduleBuilder, root: Buffer) -> int:
    """The least size of a tile along a dimension in which memory runs."""
    return 4 * builder.machine.target.vector_bytes // root.dtype.size


def runs_along(builder: ScheduleBuilder, group: Group, root_dim: int) -> bool:
    """Whether cutting this dimension cuts the rows of the group's tensors of the highest rank."""
    found = []
    for stage in group.stages:
        var = stage.indices[group.footprints[stage.target][root_dim].dim]
        for access in (Load(stage.target, stage.indices), *reads_of(stage)):
            # A product packs what it reads, in whatever order that lies.
            packed = access.buffer not in group.footprints and reuses(builder, stage)
            if var in access.variables and not packed and len(loads(access)) == 1:
                row = access.indices[_innermost(builder, access.buffer)]
                found.append((len(access.indices), var in row.variables))
    return max(found, default=(0, False))[1]


def _innermost(builder: ScheduleBuilder, buffer: Buffer) -> int:
    """The dimension along which memory runs."""
    if buffer.strides is None:
        return -1
    steps = [abs(builder.estimate(stride)) for stride in buffer.strides]
    moving = [d for d, step in enumerate(steps) if step and buffer.shape[d] != arith.ONE]
    return min(moving, key=steps.__getitem__, default=-1)

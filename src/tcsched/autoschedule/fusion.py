"""Decides which temporaries are computed tile by tile with their consumers."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from tcsched.autoschedule.accesses import work_of
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu.cost import FORK_CYCLES
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Cast, Load, Var
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads
from tcsched.loopnest.edit import stages_of

_MAX_MEMBERS = 16


@dataclass(frozen=True)
class Phase:
    """A statement, and the pointwise updates or roundings of its elements that directly follow."""

    stage: Stage
    epilogues: tuple[Stage, ...] = ()

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (self.stage, *self.epilogues)


@dataclass(frozen=True)
class TileFootprint:
    """A tile of `size` along a root dimension needs `scale * size + halo` along `dim`."""

    dim: int
    scale: int = 1
    halo: int = 0


@dataclass
class Group:
    """A phase whose tiles each compute what they need of `members`, consumers first."""

    root: Phase
    members: list[Buffer] = field(default_factory=list)
    reach: dict[Buffer, dict[int, TileFootprint]] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)


@lru_cache(maxsize=1024)
def reads_of(stage: Stage) -> tuple[Load, ...]:
    return tuple(loads(stage))


def points(draft: ScheduleBuilder, stage: Stage) -> int:
    return draft.count(axis.extent for axis in stage.axes)


def cycles_of(draft: ScheduleBuilder, stages: Sequence[Stage]) -> float:
    """About how long one core takes over their arithmetic."""
    slots = sum(
        points(draft, s) * (work_of(s.value, s.reducer) + 1) * s.target.dtype.widened.size
        for s in stages
    )
    return slots / draft.machine.target.vector_bytes / 2


def reuses(draft: ScheduleBuilder, stage: Stage) -> bool:
    """Whether a statement is like a matrix product: long sums, with every operand used often."""
    terms = draft.count(axis.extent for axis in stage.reduction_axes)
    left = [a for a in stage.axes if a not in stage.reduction_axes and draft.estimate(a.extent) > 1]
    reads = loads(stage.value)
    shared = all(any(axis.var not in load.variables for axis in left) for load in reads)
    return terms >= 8 and len(reads) > 1 and shared


def phases_of(stages: Sequence[Stage], needed: Collection[Buffer]) -> list[Phase]:
    """The program's statements, without the starting values that share their reduction's loops."""
    phases: list[Phase] = []
    by_name = {stage.name: stage for stage in stages}
    for stage in stages:
        started = by_name.get(stage.name.removesuffix("#init"), stage)
        if started is not stage and stage.box == started.box:
            continue
        # Fusing would drop the statements of a tensor that nothing needs, in mid-schedule.
        alone = f"{stage.name}#init" in by_name or stage.target not in needed
        if phases and not alone and _follows(phases[-1], stage):
            phases[-1] = Phase(phases[-1].stage, (*phases[-1].epilogues, stage))
        else:
            phases.append(Phase(stage))
    return [part for phase in phases for part in _parted(phase, stages)]


def _parted(phase: Phase, stages: Sequence[Stage]) -> list[Phase]:
    """Fusing a tensor's first statement fuses its others too, so they must be in the phase."""
    for n, stage in enumerate(phase.epilogues):
        others = (other for other in stages if other.target == stage.target)
        if stage.name == stage.target.name and any(x not in phase.stages for x in others):
            return [Phase(phase.stage, phase.epilogues[:n]), Phase(stage, phase.epilogues[n + 1 :])]
    return [phase]


def _follows(phase: Phase, stage: Stage) -> bool:
    last = phase.stages[-1].target
    reads = stage.reducer is not None or any(x.buffer == last for x in loads(stage.value))
    rounds = stage.target.dtype.is_short_float and stage.value == Cast(
        stage.target.dtype, Load(last, stage.indices)
    )
    same = (stage.target == last or rounds) and stage.box == phase.stage.box
    return same and reads and stage.box is not None and not stage.reduction_axes


def groups(draft: ScheduleBuilder, *, fuse: bool) -> Iterator[tuple[Group, list[Phase]]]:
    """Each group with the phases of its members, from the end of the program backwards."""
    stages = stages_of(draft.tree)
    needed = needed_tensors(stages, draft.tree.outputs)
    free = movable(stages, draft.tree.outputs) if fuse else {}
    left = phases_of(stages, needed)
    for phase in left:
        if len(targets := {stage.target for stage in phase.stages}) > 1:
            free = {buffer: uses for buffer, uses in free.items() if buffer not in targets}
    while left:
        root = left.pop()
        group, target = Group(root, stages=list(root.stages)), root.stage.target
        dims = [d for d, extent in enumerate(target.shape) if draft.estimate(extent) > 1]
        whole = {} if root.stage.is_scatter else {d: TileFootprint(d) for d in dims}
        group.reach = {stage.target: whole for stage in root.stages}
        for buffer in dict.fromkeys(phase.stage.target for phase in reversed(left)):
            has_room = target in needed and len(group.members) < _MAX_MEMBERS
            if buffer in free and buffer not in group.reach and has_room:
                users = free[buffer][1]
                if all(user in group.stages for user in users):
                    _join(draft, group, users, _upstream(buffer, free))
        yield group, [phase for phase in left if phase.stage.target in group.members]
        left = [phase for phase in left if phase.stage.target not in group.members]


def needed_tensors(stages: Sequence[Stage], outputs: Sequence[Buffer]) -> set[Buffer]:
    needed = set(outputs)
    for stage in reversed(stages):
        if stage.target in needed:
            needed.update(load.buffer for load in reads_of(stage))
    return needed


def movable(
    stages: Sequence[Stage], outputs: Sequence[Buffer]
) -> dict[Buffer, tuple[list[Stage], list[Stage]]]:
    """The writers and readers of each temporary that can be computed later, and piece by piece."""
    writers: dict[Buffer, list[Stage]] = {}
    readers: dict[Buffer, list[Stage]] = {}
    pinned = set(outputs)
    for stage in stages:
        writers.setdefault(stage.target, []).append(stage)
        if stage.is_scatter:
            pinned.add(stage.target)
        # Updating a tensor pins it, and all that has read its earlier values, in their order.
        if earlier := readers.get(stage.target):
            pinned |= {stage.target, *(reader.target for reader in earlier)}
        for buffer in dict.fromkeys(x.buffer for x in reads_of(stage) if x.buffer != stage.target):
            readers.setdefault(buffer, []).append(stage)
    return {b: (own, readers[b]) for b, own in writers.items() if b in readers and b not in pinned}


def _upstream(
    buffer: Buffer, free: Mapping[Buffer, tuple[list[Stage], list[Stage]]]
) -> list[Stage]:
    """A temporary's statements, and then those of the temporaries that they read."""
    own = free[buffer][0]
    sources = dict.fromkeys(x.buffer for stage in own for x in reads_of(stage))
    return [*own, *(s for b in sources if b in free and b != buffer for s in free[b][0])]


def _join(
    draft: ScheduleBuilder, group: Group, users: Sequence[Stage], upstream: Sequence[Stage]
) -> None:
    """Adds a producer if the root can still be tiled so that little of it is computed twice."""
    root, buffer, machine = group.root.stage.target, upstream[0].target, draft.machine
    own = [stage for stage in upstream if stage.target == buffer]
    reach = {d: r for d in group.reach[root] if (r := reach_of(draft, group, d, buffer, users))}
    kept = {b: {d: known[d] for d in reach} for b, known in group.reach.items()}
    joined = Group(
        group.root, [*group.members, buffer], kept | {buffer: reach}, [*group.stages, *own]
    )
    size = draft.bytes_of(buffer)
    # A producer that touches little memory is not worth the dimensions that the root would lose.
    touched = max([size, *(draft.bytes_of(x.buffer) for s in upstream for x in reads_of(s))])
    worth = len(reach) == len(group.reach[root]) or touched > machine.l1 / 4
    worth = worth and _has_tiles(draft, joined, touched)
    # Nor is it worth reading large weights again for every tile.
    weights = [
        x.buffer for stage in (*own, *users) if reuses(draft, stage) for x in reads_of(stage)
    ]
    heaviest = max((draft.bytes_of(b) for b in weights if b not in (buffer, root)), default=0)
    worth = worth and heaviest <= max(draft.machine.l2 / 2, size / 2)
    if not reach or not draft.decisions.pick(f"{buffer.name}.fuse", (False, True), worth):
        return
    group.members, group.reach, group.stages = joined.members, joined.reach, joined.stages


def _has_tiles(draft: ScheduleBuilder, group: Group, touched: int) -> bool:
    """Whether the group can be cut finely enough, for its threads and for its caches."""
    machine, root = draft.machine, group.root.stage.target
    across = [dim for dim in group.reach[root] if runs_along(draft, group, dim)]
    tiles = math.prod(
        math.ceil(
            draft.estimate(root.shape[dim]) / (tile_unit(draft, root) if dim in across else 1)
        )
        for dim in group.reach[root]
    )
    # Tiles are the only tasks, so there must be one for every thread that is worth waking.
    busy = min(machine.threads, cycles_of(draft, group.stages) / (2 * FORK_CYCLES))
    # Narrow columns that overflow L2 are read again all the same, and more slowly than rows.
    return tiles >= busy and not (across and touched / max(tiles, 1) > machine.l2)


def tile_unit(draft: ScheduleBuilder, root: Buffer) -> int:
    """The least size of a tile along a dimension in which memory runs."""
    return 4 * draft.machine.target.vector_bytes // root.dtype.size


def runs_along(draft: ScheduleBuilder, group: Group, root_dim: int) -> bool:
    """Whether cutting this dimension cuts the rows of the group's tensors of the highest rank."""
    found = []
    for stage in group.stages:
        var = stage.indices[group.reach[stage.target][root_dim].dim]
        for access in (Load(stage.target, stage.indices), *reads_of(stage)):
            # A product packs what it reads, in whatever order that lies.
            packed = access.buffer not in group.reach and reuses(draft, stage)
            if var in access.variables and not packed and len(loads(access)) == 1:
                row = access.indices[_innermost(draft, access.buffer)]
                found.append((len(access.indices), var in row.variables))
    return max(found, default=(0, False))[1]


def _innermost(draft: ScheduleBuilder, buffer: Buffer) -> int:
    """The dimension along which memory runs."""
    if buffer.strides is None:
        return -1
    steps = [abs(draft.estimate(stride)) for stride in buffer.strides]
    moving = [d for d, step in enumerate(steps) if step and buffer.shape[d] != arith.ONE]
    return min(moving, key=steps.__getitem__, default=-1)


def reach_of(
    draft: ScheduleBuilder, group: Group, root_dim: int, buffer: Buffer, users: Sequence[Stage]
) -> TileFootprint | None:
    shapes, lows, highs = set(), [], []
    for user in users:
        known = group.reach[user.target][root_dim]
        var = user.indices[known.dim]
        spans = {axis.var: axis for axis in user.axes}
        for load in (x for x in reads_of(user) if x.buffer == buffer):
            dims = [dim for dim, index in enumerate(load.indices) if var in index.variables]
            if len(dims) != 1:
                return None
            terms, low = arith.terms_of(arith.unchecked(load.indices[dims[0]]))
            step, high = terms.pop(var, 0), low
            for atom, coef in terms.items():
                if not isinstance(atom, Var) or atom not in spans or atom in user.indices:
                    return None
                first, stop = map(draft.estimate, (spans[atom].start, spans[atom].stop))
                ends = sorted((coef * first, coef * (stop - 1)))
                low, high = low + ends[0], high + ends[1]
            if step <= 0:
                return None
            shapes.add((dims[0], step * known.scale))
            lows.append(low)
            highs.append(high + step * (known.halo + known.scale - 1))
    if len(shapes) != 1:
        return None
    ((dim, scale),) = shapes
    halo = max(max(highs) - min(lows) + 1 - scale, 0)
    return (
        TileFootprint(dim, scale, halo) if 8 * halo <= draft.estimate(buffer.shape[dim]) else None
    )

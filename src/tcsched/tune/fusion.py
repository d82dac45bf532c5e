"""Decides which temporaries are inlined, and which are computed tile by tile with a consumer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Checked, Expr, Var
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads, walk
from tcsched.loopnest.edit import Refusal, stages_of
from tcsched.tune.band import work_of
from tcsched.tune.draft import Draft

_MAX_MEMBERS = 16
_REPEATED_WORK = 3  # instructions an element that are cheaper to repeat than to store and load


@dataclass(frozen=True)
class Phase:
    """A statement, and the pointwise updates of the same elements that directly follow it."""

    stage: Stage
    epilogues: tuple[Stage, ...] = ()

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (self.stage, *self.epilogues)


@dataclass(frozen=True)
class Reach:
    """A tile of `size` along a root dimension needs `scale * size + halo` along `dim`."""

    dim: int
    scale: int = 1
    halo: int = 0


@dataclass
class Group:
    """A phase whose tiles each compute what they need of `members`, consumers first."""

    root: Phase
    members: list[Buffer] = field(default_factory=list)
    reach: dict[Buffer, dict[int, Reach]] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)


def points(draft: Draft, stage: Stage) -> int:
    return math.prod(draft.estimate(axis.extent) for axis in stage.axes)


def bytes_of(draft: Draft, buffer: Buffer) -> int:
    return draft.estimate(arith.product(buffer.shape)) * buffer.dtype.size


def reuses(draft: Draft, stage: Stage) -> bool:
    """Whether a statement is like a matrix product: long sums, with every operand used often."""
    terms = math.prod(draft.estimate(axis.extent) for axis in stage.reduction_axes)
    left = [a for a in stage.axes if a not in stage.reduction_axes and draft.estimate(a.extent) > 1]
    reads = loads(stage.value)
    shared = all(any(axis.var not in load.variables for axis in left) for load in reads)
    return terms >= 8 and len(reads) > 1 and shared


def inline(draft: Draft) -> None:
    for name in reversed(draft.tree.order):
        stages = stages_of(draft.tree)
        stage = next(stage for stage in stages if stage.name == name)
        buffer = stage.target
        if (
            stage.reducer
            or buffer in draft.tree.outputs
            or sum(s.target == buffer for s in stages) > 1
        ):
            continue
        uses = {
            s.name: sum(x.buffer == buffer for x in loads(s)) * points(draft, s) for s in stages
        }
        readers = [count for count in uses.values() if count]
        repeats = sum(readers) / max(points(draft, stage), 1)
        work = work_of(stage.value) + 4 * any(isinstance(x, Checked) for x in walk(stage.value))
        # Two copies of a formula may round differently, and argmin compares one with the other.
        worth = work == 0 or (len(readers) <= 1 and work * (repeats - 1) <= _REPEATED_WORK)
        if draft.decisions.pick(f"{name}.inline", (False, True), worth):
            try:
                draft.do("compute_inline", buffer.name)
            except Refusal:
                continue  # its inputs change before it is read, or the formula grows too large


def phases_of(stages: Sequence[Stage]) -> list[Phase]:
    """The program's statements, without the starting values that share their reduction's loops."""
    phases: list[Phase] = []
    for n, stage in enumerate(stages):
        following = stages[n + 1] if n + 1 < len(stages) else None
        if (
            following
            and stage.name == f"{following.name}#init"
            and _ranges(stage) == _ranges(following)
        ):
            continue
        if phases and _follows(phases[-1], stage):
            phases[-1] = Phase(phases[-1].stage, (*phases[-1].epilogues, stage))
        else:
            phases.append(Phase(stage))
    return phases


def _ranges(stage: Stage) -> list[tuple[Expr, Expr]] | None:
    spans = {axis.var: (axis.start, axis.stop) for axis in stage.axes}
    return None if stage.is_scatter else [spans[i] for i in stage.indices if isinstance(i, Var)]


def _follows(phase: Phase, stage: Stage) -> bool:
    reads = stage.reducer is not None or any(x.buffer == stage.target for x in loads(stage.value))
    same = stage.target == phase.stage.target and _ranges(stage) == _ranges(phase.stage)
    return same and reads and _ranges(stage) is not None and not stage.reduction_axes


def groups(draft: Draft, *, fuse: bool) -> Iterator[tuple[Group, list[Phase]]]:
    """Each group with the phases of its members, from the end of the program backwards."""
    stages = stages_of(draft.tree)
    readers: dict[Buffer, list[Stage]] = {}
    writers: dict[Buffer, list[Stage]] = {}
    for stage in stages:
        writers.setdefault(stage.target, []).append(stage)
        for buffer in dict.fromkeys(x.buffer for x in loads(stage) if x.buffer != stage.target):
            readers.setdefault(buffer, []).append(stage)
    position = {stage.name: n for n, stage in enumerate(stages)}
    left = phases_of(stages)
    while left:
        group = Group(left.pop())
        target = group.root.stage.target
        dims = [d for d, extent in enumerate(target.shape) if draft.estimate(extent) > 1]
        group.reach[target] = {} if group.root.stage.is_scatter else {d: Reach(d) for d in dims}
        inside = group.stages = list(group.root.stages)
        for buffer in dict.fromkeys(phase.stage.target for phase in reversed(left) if fuse):
            own, users = writers[buffer], readers.get(buffer, [])
            if (
                buffer in (target, *draft.tree.outputs)
                or not users
                or len(group.members) == _MAX_MEMBERS
            ):
                continue
            # Moved down to the root, it must still find what it reads unchanged.
            sources = {x.buffer for s in own for x in loads(s)} - {buffer}
            last = max((position[w.name] for b in sources for w in writers.get(b, ())), default=-1)
            settled = last < position[own[0].name] or all(
                position[w.name] < position[s.name]
                for s in own
                for x in loads(s)
                if x.buffer != buffer
                for w in writers.get(x.buffer, ())
            )
            whole = position[own[-1].name] < min(position[user.name] for user in users)
            if not (settled and whole and all(user in inside for user in users)):
                continue
            if not any(s.is_scatter for s in own) and _join(draft, group, own, users):
                inside += own
        yield group, [phase for phase in left if phase.stage.target in group.members]
        left = [phase for phase in left if phase.stage.target not in group.members]


def _join(draft: Draft, group: Group, own: Sequence[Stage], users: Sequence[Stage]) -> bool:
    """Adds a producer if the root can still be tiled so that little of it is computed twice."""
    root, buffer = group.root.stage.target, own[0].target
    reach = {d: r for d in group.reach[root] if (r := reach_of(draft, group, d, buffer, users))}
    tiles = math.prod(draft.estimate(root.shape[d]) for d in reach)
    before = math.prod(draft.estimate(root.shape[d]) for d in group.reach[root])
    size = bytes_of(draft, buffer)
    # A small producer is not worth the dimensions that it would take from the root.
    worth = len(reach) == len(group.reach[root]) or (
        tiles >= min(draft.machine.threads, before) and size > draft.machine.l1 / 4
    )
    # Nor is it worth reading large weights again for every tile.
    weights = [x.buffer for stage in (*own, *users) if reuses(draft, stage) for x in loads(stage)]
    heaviest = max((bytes_of(draft, b) for b in weights if b not in (buffer, root)), default=0)
    worth = worth and heaviest <= max(draft.machine.l2 / 2, size / 2)
    if not reach or not draft.decisions.pick(f"{buffer.name}.fuse", (False, True), worth):
        return False
    group.members.append(buffer)
    group.reach[buffer] = reach
    group.reach = {b: {d: known[d] for d in reach} for b, known in group.reach.items()}
    return True


def reach_of(
    draft: Draft, group: Group, root_dim: int, buffer: Buffer, users: Sequence[Stage]
) -> Reach | None:
    shapes, lows, highs = set(), [], []
    for user in users:
        known = group.reach[user.target][root_dim]
        var = user.indices[known.dim]
        spans = {axis.var: axis for axis in user.axes}
        for load in (x for x in loads(user) if x.buffer == buffer):
            dims = [dim for dim, index in enumerate(load.indices) if var in index.variables]
            if len(dims) != 1:
                return None
            index = load.indices[dims[0]]
            terms, low = arith.terms_of(index.index if isinstance(index, Checked) else index)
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
    return Reach(dim, scale, halo) if 8 * halo <= draft.estimate(buffer.shape[dim]) else None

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
from tcsched.tune.cost import FORK_CYCLES, ceil_div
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
    tile: dict[int, int] = field(default_factory=dict)  # by dimension of the root, outermost first
    parallel: int = 0  # how many of those dimensions are shared among threads
    strip: int = 0  # iterations of the last dimension over which the members slide


def points(draft: Draft, stage: Stage) -> int:
    return math.prod(draft.estimate(axis.extent) for axis in stage.axes)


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
        inside = list(group.root.stages)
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
            if not any(s.is_scatter for s in own) and _join(draft, group, buffer, users):
                inside += own
        if group.members:
            _size_tiles(draft, group, inside)
        yield group, [phase for phase in left if phase.stage.target in group.members]
        left = [phase for phase in left if phase.stage.target not in group.members]


def _join(draft: Draft, group: Group, buffer: Buffer, users: Sequence[Stage]) -> bool:
    """Adds a producer if the root can still be tiled so that little of it is computed twice."""
    root = group.root.stage.target
    reach = {d: r for d in group.reach[root] if (r := _reach(draft, group, d, buffer, users))}
    tiles = math.prod(draft.estimate(root.shape[d]) for d in reach)
    before = math.prod(draft.estimate(root.shape[d]) for d in group.reach[root])
    size = draft.estimate(arith.product(buffer.shape)) * buffer.dtype.size
    keeps_all = len(reach) == len(group.reach[root])
    # A small producer is not worth the dimensions that it would take from the root.
    worth = keeps_all or (
        tiles >= min(draft.machine.threads, before) and size > draft.machine.l1 / 4
    )
    if not reach or not draft.decisions.pick(f"{buffer.name}.fuse", (False, True), worth):
        return False
    group.members.append(buffer)
    group.reach[buffer] = reach
    group.reach = {b: {d: known[d] for d in reach} for b, known in group.reach.items()}
    return True


def _reach(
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


def extents_of(draft: Draft, group: Group, buffer: Buffer) -> list[int]:
    """The shape of what one tile touches of the root or a member."""
    extents = [max(draft.estimate(extent), 1) for extent in buffer.shape]
    for root_dim, size in group.tile.items():
        reach = group.reach[buffer][root_dim]
        extents[reach.dim] = min(extents[reach.dim], reach.scale * size + reach.halo)
    return extents


def _size_tiles(draft: Draft, group: Group, stages: Sequence[Stage]) -> None:
    """Cuts the root's dimensions, outermost first, until a tile's temporaries fit in cache."""
    machine, root = draft.machine, group.root.stage.target
    lanes = machine.target.vector_bytes // root.dtype.size
    cycles = sum(points(draft, s) * (work_of(s.value, s.reducer) + 1) for s in stages) / lanes / 2
    threads = machine.threads if cycles > 3 * FORK_CYCLES else 1
    # A statement that reuses its operands needs tiles large enough to spread its packing over.
    reuses = any(
        s.reducer
        and points(draft, s) > 8 * max(_elements(draft, x.buffer) for x in [*loads(s), s_target])
        for s in stages
        for s_target in [s.target[s.indices]]
    )
    budget = machine.l2 / 2 if reuses else machine.l1 / 2

    def footprint() -> int:
        return sum(math.prod(extents_of(draft, group, b)) * b.dtype.size for b in group.members)

    tasks = 1
    for dim in sorted(group.reach[root]):
        extent = draft.estimate(root.shape[dim])
        halo = max(ceil_div(r[dim].halo, r[dim].scale) for r in group.reach.values())
        last = dim == max(group.reach[root])
        innermost = any(
            r[dim].dim == len(b.shape) - 1 and len(b.shape) > 1 for b, r in group.reach.items()
        )
        unit = 4 * lanes if innermost or (len(root.shape) == 1 and halo) else 12 if reuses else 1
        wanted = 1 if threads == 1 else ceil_div(threads * (1 if reuses else 4), tasks)
        sizes = sorted(
            {min(unit << n, extent) for n in range(32)} | {1}
            if not (last or halo)
            else {min(unit << n, extent) for n in range(32)}
        )
        size = sizes[0]
        for option in sizes:
            group.tile[dim] = option
            if footprint() <= budget and ceil_div(extent, option) >= wanted:
                size = option
        slides = halo and not reuses and size < 8 * halo and unit == 1
        if halo and not slides:
            size = min(max(size, 8 * halo), extent)
        if (
            size > unit and ceil_div(extent, size) < 8 * threads
        ):  # equal tiles, as many for each thread
            count = ceil_div(ceil_div(extent, size), threads if wanted > 1 else 1) * (
                threads if wanted > 1 else 1
            )
            step = 2 if unit == 12 else unit
            size = ceil_div(ceil_div(extent, count), step) * step
        name = f"{group.root.stage.name}.fused_tile.{dim}"
        group.tile[dim] = size = 1 if slides else draft.decisions.pick(name, sizes, size)
        if slides:
            group.strip = max(16 * halo, ceil_div(extent, 2 * wanted)) if wanted > 1 else extent
        balanced = tasks >= 8 * threads or tasks % threads == 0
        if threads > 1 and not balanced:
            group.parallel += 1
        tasks *= ceil_div(extent, group.strip or size)
        if slides or (footprint() <= budget and (tasks >= threads or last)):
            break


def _elements(draft: Draft, buffer: Buffer) -> int:
    return draft.estimate(arith.product(buffer.shape))

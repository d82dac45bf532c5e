"""Decides which statements share a kernel.

A kernel's threads share out *rows*: values of some dimensions of its root statement. Each row
computes what it needs of the members, so no block ever waits for another.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tcsched.autoschedule.accesses import work_of
from tcsched.autoschedule.builder import ScheduleBuilder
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
from tcsched.autoschedule.gpu.timing import LAUNCH
from tcsched.expr import arith
from tcsched.expr.lookup import stages_of
from tcsched.expr.nodes import Buffer, Expr, Load, Var
from tcsched.expr.stage import Stage

_LANES = 128  # of a multiprocessor
_ACCESS = 12  # instructions that take as long as moving an element to or from L2
# A product needs tiles of its own past so many points, in all and for each element of an operand.
_LARGE_PRODUCT, _REUSE = 2e6, 8
_SHORT = 32  # terms of a reduction that one thread adds for each point of its reader
_REPEATED_WORK = 64  # instructions that are cheaper to repeat than to store and load
_REPEATS = 4  # times that any member may be computed
_ROW_BYTES, _L1_BYTES = 48 << 10, 64 << 10


@dataclass
class KernelGroup(Group):
    """`rows` are dimensions of the root's target. A member that lacks one is computed again."""

    rows: list[int] = field(default_factory=list)
    own: dict[Buffer, list[Stage]] = field(default_factory=dict)  # the members' statements
    users: dict[Buffer, list[Stage]] = field(default_factory=dict)
    kept: frozenset[Buffer] = frozenset()  # members that are needed afterwards too, so are stored

    def row_axes(self, stage: Stage) -> dict[Var, int]:
        """The root's dimension for each of a statement's axes that follows one."""
        along = {stage.indices[r.dim]: d for d, r in self.footprints[stage.target].items()}
        return {a.var: along[a.var] for a in stage.axes if along.get(a.var) in self.rows}


def kernels_of(builder: ScheduleBuilder, partials: Collection[str]) -> list[KernelGroup]:
    """From the end of the program backwards. The `partials` of split sums are stored whole."""
    stages = stages_of(builder.tree)
    needed = needed_tensors(stages, builder.tree.outputs)
    free = movable(stages, ())

    def start(left: list[Phase]) -> KernelGroup:
        root = left.pop()
        while left and root.stage.target in needed and _finishes(root, left[-1], stages):
            earlier = left.pop()
            root = Phase(earlier.stage, (*earlier.epilogues, *root.stages))
        box = () if root.stage.is_scatter else _spans(root.stage)
        rows = [dim for dim, (first, stop) in enumerate(box) if arith.sub(stop, first) != arith.ONE]
        footprints = {s.target: {d: TileFootprint(d) for d in rows} for s in root.stages}
        return KernelGroup(root, [], footprints, list(root.stages), rows)

    def grow(kernel: KernelGroup, buffer: Buffer) -> KernelGroup:
        root = kernel.root.stage
        if buffer not in free or buffer.name in partials or root.target not in needed:
            return kernel
        if root.is_scatter or is_large_product(builder, root):
            return kernel
        return _join(builder, kernel, *free[buffer], partials)

    phases = [run for phase in phases_of(stages, needed) for run in _runs(phase)]
    return [kernel for kernel, _ in greedy_groups(phases, start, grow)]


def _runs(phase: Phase) -> list[Phase]:
    """Cuts a phase before each statement that does not update the last one's elements in place."""
    runs = [Phase(phase.stage)]
    for stage in phase.epilogues:
        last = runs[-1]
        in_place = stage.reducer or Load(stage.target, stage.indices) in reads_of(stage)
        if in_place and stage.target == last.stage.target:
            runs[-1] = Phase(last.stage, (*last.epilogues, stage))
        else:
            runs.append(Phase(stage))
    return runs


def _finishes(phase: Phase, earlier: Phase, stages: Sequence[Stage]) -> bool:
    """Whether `phase` can run on each element of `earlier` as soon as that is complete."""
    first, before = phase.stage, earlier.stage
    if first.reducer or before.is_scatter or before.is_init:
        return False
    made, making = ({stage.target for stage in x.stages} for x in (earlier, phase))
    names = {stage.name for stage in phase.stages}
    reads = [(s, load) for s in phase.stages for load in reads_of(s) if load.buffer in made]
    return (
        _spans(first) == _spans(before)
        and any(stage is first for stage, _ in reads)
        and all(load.indices == stage.indices for stage, load in reads)
        and all(stage.name in names for stage in stages if stage.target in making)
        and not any(load.buffer in making for s in earlier.stages for load in reads_of(s))
    )


def _spans(stage: Stage) -> list[tuple[Expr, Expr]]:
    by_var = {axis.var: (axis.start, axis.stop) for axis in stage.axes}
    return [by_var[index] for index in stage.indices if isinstance(index, Var)]


def is_large_product(builder: ScheduleBuilder, stage: Stage) -> bool:
    sizes = (builder.count(load.buffer.shape) for load in reads_of(stage))
    least = max(_LARGE_PRODUCT, _REUSE * max(sizes, default=0))
    return reuses(builder, stage) and points(builder, stage) > least


def _terms(builder: ScheduleBuilder, stage: Stage) -> int:
    return builder.count(axis.extent for axis in stage.reduction_axes)


def host_of(builder: ScheduleBuilder, kernel: KernelGroup, buffer: Buffer) -> Stage | None:
    """The statement that computes a member for each of its own points, if there is one."""
    if buffer not in kernel.users:
        return None
    user, *others = kernel.users[buffer]
    reads = {load for load in reads_of(user) if load.buffer == buffer}
    if buffer in kernel.kept or others or len(reads) > 1 or user in kernel.root.epilogues:
        return None
    (read,) = reads
    rows = kernel.row_axes(user)
    inner = [a for a in user.axes if a.var not in rows and a.extent != arith.ONE]
    apart = [a for a in user.axes if a.var in rows and a.var not in read.variables]
    repeats = points(builder, user) / math.prod(max(builder.estimate(a.extent), 1) for a in apart)
    repeats /= max(builder.count(buffer.shape), 1)
    short = all(
        all(arith.constant(axis.extent) for axis in stage.reduction_axes)
        and _terms(builder, stage) <= _SHORT
        for stage in kernel.own[buffer]
    )
    moves = any(axis.var in read.variables for axis in inner)
    linear = all(isinstance(x, Var) for index in read.indices for x in arith.terms_of(index)[0])
    return user if linear and moves and short and repeats <= _REPEATS else None


def _join(
    builder: ScheduleBuilder,
    kernel: KernelGroup,
    own: list[Stage],
    readers: list[Stage],
    partials: Collection[str],
) -> KernelGroup:
    """Adds a producer if that saves more than it costs in threads and in repeated work."""
    buffer, order = own[0].target, builder.tree.order
    users = [reader for reader in readers if reader in kernel.stages]
    end = order.index(kernel.root.stages[-1].name)
    if not users or own[0].reducer:
        return kernel
    if any(order.index(reader.name) < end for reader in readers if reader not in users):
        return kernel
    is_kept = buffer in builder.tree.outputs or len(users) < len(readers)
    known = [d for d in kernel.rows if all(d in kernel.footprints[user.target] for user in users)]
    footprints = {d: r for d in known if (r := tile_footprint(builder, kernel, d, buffer, users))}
    if len({along.dim for along in footprints.values()}) < len(footprints):
        return kernel

    def with_rows(rows: list[int]) -> KernelGroup:
        return KernelGroup(
            kernel.root,
            [*kernel.members, buffer],
            kernel.footprints | {buffer: footprints},
            [*kernel.stages, *own],
            rows,
            kernel.own | {buffer: own},
            kernel.users | {buffer: users},
            kernel.kept | {buffer} if is_kept else kernel.kept,
        )

    options = [with_rows(kernel.rows), with_rows(list(footprints))]
    lost = _count(builder, kernel, kernel.rows) / _count(builder, kernel, footprints)
    if any(stage.reduction_axes for stage in own) and lost > _REPEATS:
        options.reverse()
    # With too few rows left, each of some more computes the member again.
    spare = [dim for dim in kernel.rows if dim not in footprints]
    options += [with_rows(sorted([*footprints, *spare[:count]])) for count in range(1, len(spare))]
    possible = [option for option in options if _fits(builder, option)]
    good = [option for option in possible if _pays(builder, option, buffer)]
    if not possible:
        return kernel
    # Kernels are formed again after a split, and each question must keep its answer.
    combines = any(load.buffer.name in partials for stage in own for load in reads_of(stage))
    name = f"{kernel.root.stage.name}.{'combine' if combines else 'fuse'}.{buffer.name}"
    if name not in builder.decisions.taken:
        builder.decisions.wants(name, bool(good))
    return (good or possible)[0] if builder.decisions.taken[name] else kernel


def _count(builder: ScheduleBuilder, kernel: KernelGroup, dims: Collection[int]) -> int:
    return max(math.prod(builder.estimate(kernel.root.stage.target.shape[d]) for d in dims), 1)


def _elements(builder: ScheduleBuilder, kernel: KernelGroup) -> int:
    return _count(builder, kernel, kernel.footprints[kernel.root.stage.target])


def _stored_elements(kernel: KernelGroup, buffer: Buffer) -> int | None:
    """How many elements of a member one row needs, if that is a constant."""
    along = {
        r.dim: r.scale + r.halo for d, r in kernel.footprints[buffer].items() if d in kernel.rows
    }
    return arith.constant(arith.product(along.get(n, x) for n, x in enumerate(buffer.shape)))


def _fits(builder: ScheduleBuilder, kernel: KernelGroup) -> bool:
    """Whether a block can hold a row, and the work that is repeated has some bound."""
    total = 0
    for buffer in kernel.members:
        if buffer in kernel.kept:
            if not _is_partitioned(builder, kernel, buffer):
                return False
        elif host_of(builder, kernel, buffer) is None:
            if (storage := _stored_elements(kernel, buffer)) is None:
                return False
            total += storage * buffer.dtype.size
    buffer = kernel.members[-1]
    once, repeated = _work(builder, kernel.own[buffer]), _repeated(builder, kernel, buffer)
    small = _repeated_work(builder, kernel, buffer) <= 8 * _REPEATED_WORK
    # What is repeated must not grow with a symbolic size.
    fixed = all(arith.constant(a.extent) for s in kernel.own[buffer] for a in s.reduction_axes)
    small = small and fixed
    slow = _idle_cycles(builder, kernel) > 30 * LAUNCH
    return (
        total <= min(_ROW_BYTES, builder.gpu.shared_per_block / 3)
        and (small or repeated <= _REPEATS or not once)
        and not slow
    )


def _is_partitioned(builder: ScheduleBuilder, kernel: KernelGroup, buffer: Buffer) -> bool:
    """Whether each element of a tensor belongs to exactly one row."""
    if any(kernel.footprints[buffer].get(d, TileFootprint(0, 0)).scale != 1 for d in kernel.rows):
        return False
    if buffer not in kernel.members:
        return True

    def is_whole(user: Stage, read: Load) -> bool:
        spans = {axis.var: (axis.start, axis.stop) for axis in user.axes}
        ranges = [spans.pop(x, None) if isinstance(x, Var) else None for x in read.indices]
        is_hosted = host_of(builder, kernel, user.target) is not None
        return not is_hosted and ranges == [(arith.ZERO, extent) for extent in buffer.shape]

    return all(
        is_whole(user, read) and _is_partitioned(builder, kernel, user.target)
        for user in kernel.users[buffer]
        for read in reads_of(user)
        if read.buffer == buffer
    )


def _work(builder: ScheduleBuilder, stages: Sequence[Stage]) -> float:
    def access(load: Load) -> int:
        return _ACCESS if builder.bytes_of(load.buffer) > _L1_BYTES else 1

    each = (work_of(s.value, s.reducer) + max(map(access, reads_of(s)), default=0) for s in stages)
    return sum(points(builder, stage) * work for stage, work in zip(stages, each, strict=True))


def _repeated(builder: ScheduleBuilder, kernel: KernelGroup, buffer: Buffer) -> float:
    """How often each element of a member is computed, if a thread has 4 rows along a stencil."""
    footprints: Mapping[int, TileFootprint] = kernel.footprints[buffer]
    halos = math.prod(
        1 + footprints[d].halo / (4 * footprints[d].scale) for d in kernel.rows if d in footprints
    )
    return halos * _count(builder, kernel, [d for d in kernel.rows if d not in footprints])


def _repeated_work(builder: ScheduleBuilder, kernel: KernelGroup, buffer: Buffer) -> float:
    """The instructions that recomputing a member adds, for each element of the root."""
    extra = _work(builder, kernel.own[buffer]) * (_repeated(builder, kernel, buffer) - 1)
    return extra / _elements(builder, kernel)


def _idle_cycles(builder: ScheduleBuilder, kernel: KernelGroup) -> float:
    """The cycles that are lost because there are too few rows to go round."""
    rows: float = _count(builder, kernel, kernel.rows)
    total = 0.0
    for stage in kernel.stages:
        axes, reads = kernel.row_axes(stage), [*reads_of(stage), Load(stage.target, stage.indices)]
        stored = [x for x in reads if x.indices and x.buffer not in kernel.members]
        largest = max(stored or reads, key=lambda load: builder.bytes_of(load.buffer))
        # Neighbours in memory have to stay in one block.
        blocks = max(rows / 8, 1) if stored and largest.indices[-1] in axes else rows
        work = work_of(stage.value, stage.reducer) + _ACCESS * bool(stored)
        idle = max(1 / blocks - 1 / builder.gpu.multiprocessors, 0)
        total += points(builder, stage) * work / _LANES * idle
    return total


def _pays(builder: ScheduleBuilder, kernel: KernelGroup, buffer: Buffer) -> bool:
    own, lanes = kernel.own[buffer], _LANES * builder.gpu.multiprocessors
    hosted = host_of(builder, kernel, buffer) is not None
    if not hosted and any(is_large_product(builder, stage) for stage in own):
        return False
    saved = LAUNCH + 2 * builder.bytes_of(buffer) / 4 * _ACCESS / lanes
    repeated = _repeated_work(builder, kernel, buffer)
    lost = repeated * _elements(builder, kernel) / lanes / 2
    # A member that is computed point by point leaves the root free to be split among blocks.
    whole = len(kernel.rows) == len(kernel.footprints[kernel.root.stage.target])
    rows = _count(builder, kernel, kernel.footprints[buffer])
    light = hosted or _work(builder, own) <= _REPEATED_WORK * rows
    if not (whole and light):
        lost += _idle_cycles(builder, kernel) / 2
    return lost <= saved and (hosted or repeated <= 2 * _REPEATED_WORK)

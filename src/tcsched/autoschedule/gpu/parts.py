"""Each statement of a kernel that stages nothing, as its model and its schedule see it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tcsched.autoschedule.accesses import AccessSummary, Operand, merged, summary_of
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.dataflow import reads_of
from tcsched.autoschedule.fusion import TileFootprint
from tcsched.autoschedule.gpu import timing
from tcsched.autoschedule.gpu.groups import KernelGroup, host_of
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stage import Stage

_WHOLE_VECTORS = 8  # an extent that is a multiple of this needs no help from the next axis
_COARSE = 4


@dataclass(eq=False)
class KernelStage:
    """A statement's axes, by their numbers in `summary`, each list outermost first.

    `rows` gives those that follow one of the kernel's rows, with that row's number as its `dim`.
    The threads of one row share the `columns`, and each runs the `private` axes by itself.
    """

    stage: Stage
    summary: AccessSummary
    rows: dict[int, TileFootprint]
    host: Stage | None = None  # the reader that computes it anew at each of its own steps
    columns: list[int] = field(init=False)
    private: list[int] = field(init=False)
    work: float = 0  # instructions for a point
    hosted_work: float = 0  # and for what it computes there as a host
    branches: bool = False
    is_stored: bool = False  # it starts a member, of which a thread keeps its share
    indexes_rows: bool = False  # its columns go through what a thread may keep in registers
    stored: list[Operand] = field(default_factory=list)  # its operands in global memory

    def __post_init__(self) -> None:
        axes = self.summary.axes
        others = [n for n in self.summary.spatial if n not in self.rows]
        self.columns = [n for n in others if axes[n].extent > 1 or not axes[n].exact]
        self.private = self.summary.reducing
        if not self.columns:
            self.columns, self.private = self.private, []

    @property
    def combines(self) -> bool:
        """Whether the threads of a row each have a share of one result."""
        return bool(self.columns) and self.summary.axes[self.columns[0]].reduces


class KernelStages:
    """A kernel's statements: the root, and then those of its members, consumers first."""

    def __init__(self, builder: ScheduleBuilder, kernel: KernelGroup) -> None:
        self.kernel, self.all = kernel, _parts_of(builder, kernel)
        self.root = self.all[0]
        self.rows = [self.root.summary.axes[n] for n in self.root.rows]
        self.rereads = _rereads(kernel, self.all)
        self.finish = sum(timing.work_of(builder.gpu, stage) + 1 for stage in kernel.root.epilogues)
        firsts = {part.stage.target: part for part in self.all[1:] if not part.host}
        in_rows = {buffer for buffer, part in firsts.items() if part.columns and not part.combines}
        for part in reversed(self.all):
            stage, (target, *reads) = part.stage, part.summary.operands
            part.work, part.branches = timing.work_of(builder.gpu, stage), timing.branches(stage)
            guests = (guest for guest in self.all if guest.host == stage)
            part.hosted_work = sum(
                guest.work * guest.summary.points(guest.private) for guest in guests
            )
            part.is_stored = part in firsts.values() and stage.target not in kernel.kept
            held = {*self.rereads, *(() if part.private else in_rows)}
            writes = stage.target in firsts and not part.combines
            part.indexes_rows = writes or any(operand.buffer in held for operand in reads)
            part.stored = [operand for operand in reads if operand.buffer not in kernel.footprints]
            part.stored += [target] * (part is self.root or stage.target in kernel.kept)


def is_coarse(summary: AccessSummary, axis: int) -> bool:
    """Whether an axis counts long runs of terms, as a split sum's does. No tile spans two."""
    for dim in (dim for operand in summary.operands for dim in operand.dimensions):
        steps = dict(dim.steps)
        runs = [summary.axes[n].extent for n in steps if summary.axes[n].reduces]
        if runs and steps.get(axis, 0) >= max(*runs, _COARSE):
            return True
    return False


def _parts_of(builder: ScheduleBuilder, kernel: KernelGroup) -> list[KernelStage]:
    stage = kernel.root.stage
    summary, dims = summary_of(builder, stage), kernel.row_axes(stage)
    if len(kernel.stages) == 1 and not stage.reducer:  # local storage cannot follow joined axes
        summary = _with_long_rows(summary, {var.name for var in dims})
    rows = [n for n in summary.spatial if Var(summary.axes[n].loops[0]) in dims]
    # Threads go along the memory of the operand that has the most of it.
    whole = [x for x in summary.operands if x.buffer not in kernel.members]
    whole = [x for x in whole if all(x.strides.get(n) for n in rows)]
    largest = max(whole, key=lambda x: builder.bytes_of(x.buffer), default=summary.operands[0])
    if builder.bytes_of(largest.buffer) > 2 * builder.bytes_of(stage.target):
        rows.sort(key=lambda n: -abs(largest.strides[n] or 0))
    numbers = {dims[Var(summary.axes[n].loops[0])]: number for number, n in enumerate(rows)}
    parts = [
        KernelStage(stage, summary, {n: TileFootprint(number) for number, n in enumerate(rows)})
    ]
    for buffer in kernel.members:
        host, own = host_of(builder, kernel, buffer), kernel.own[buffer]
        for member in reversed(own):
            if len(own) == 1 or not _starts_another(builder, member):
                summary, follows = summary_of(builder, member), {}
                for var, dim in kernel.row_axes(member).items():
                    footprint = kernel.footprints[buffer][dim]
                    axis = next(n for n, a in enumerate(summary.axes) if a.loops == (var.name,))
                    if host and _moves_within_a_row(kernel, host, buffer, footprint.dim):
                        axes = list(summary.axes)
                        axes[axis] = replace(axes[axis], extent=footprint.scale + footprint.halo)
                        summary = replace(summary, axes=tuple(axes))
                    else:
                        follows[axis] = TileFootprint(numbers[dim], footprint.scale, footprint.halo)
                parts.append(KernelStage(member, summary, follows, host))
    return parts


def _moves_within_a_row(kernel: KernelGroup, host: Stage, buffer: Buffer, dim: int) -> bool:
    read = next(load for load in reads_of(host) if load.buffer == buffer)
    return not read.indices[dim].variables <= kernel.row_axes(host).keys()


def _starts_another(builder: ScheduleBuilder, stage: Stage) -> bool:
    """Whether it is a starting value that shares its reduction's loops."""
    return stage.is_init and all(x.owner != stage.name for x in builder.place(stage.name)[0])


def _with_long_rows(summary: AccessSummary, rows: set[str]) -> AccessSummary:
    """Joins the innermost axes that are one run of memory, until vectors divide them."""
    while len(order := summary.spatial) > 1 and summary.axes[order[-1]].extent % _WHOLE_VECTORS:
        outer, inner = order[-2:]
        joins = outer + 1 == inner and {summary.axes[n].loops[0] for n in (outer, inner)} <= rows
        if not joins or (longer := merged(summary, outer, inner)) is None:
            break
        summary = longer
    return summary


def _rereads(kernel: KernelGroup, parts: list[KernelStage]) -> dict[Buffer, KernelStage]:
    """The stored tensors whose row several statements read alike, each with one of its readers."""
    patterns: dict[Buffer, list[tuple[KernelStage, tuple[object, ...]]]] = {}
    for part in parts:
        roles: dict[object, object] = {
            Var(part.summary.axes[n].loops[0]): footprint for n, footprint in part.rows.items()
        }
        if len(part.columns) == 1 and not part.private and not part.host:
            axis = part.summary.axes[part.columns[0]]
            roles[Var(axis.loops[0])] = axis.extent if axis.exact else None
        for load in dict.fromkeys(reads_of(part.stage)):
            pattern = tuple(roles.get(index) for index in load.indices)
            patterns.setdefault(load.buffer, []).append((part, pattern))
    others = {load.buffer for stage in kernel.root.epilogues for load in reads_of(stage)}
    found = {}
    for buffer, ((part, pattern), *rest) in patterns.items():
        alike = rest and all(other == pattern for _, other in rest) and None not in pattern
        is_row = sum(isinstance(role, int) for role in pattern) == 1
        if alike and is_row and buffer not in others and buffer not in kernel.footprints:
            found[buffer] = part
    return found

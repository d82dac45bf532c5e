"""What the model and the builder see of each statement in a kernel that stages nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from tcsched.autoschedule.accesses import AccessSummary, Operand, describe, merged
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.fusion import TileFootprint, reads_of
from tcsched.autoschedule.gpu import timing
from tcsched.autoschedule.gpu.groups import Kernel, host_of
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stage import Stage

_WHOLE_VECTORS = 8  # an extent that is a multiple of this needs no help from the next axis
_COARSE = 4


@dataclass(eq=False)
class Part:
    """A statement's axes, by their numbers in `band`, each list outermost first.

    `rows` gives those that follow one of the kernel's rows, with that row's number as `Reach.dim`.
    The threads of one row share the `columns`, and each runs the `private` axes by itself.
    """

    stage: Stage
    band: AccessSummary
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
        axes = self.band.axes
        others = [n for n in self.band.spatial if n not in self.rows]
        self.columns = [n for n in others if axes[n].extent > 1 or not axes[n].exact]
        self.private = self.band.reducing
        if not self.columns:
            self.columns, self.private = self.private, []

    @property
    def combines(self) -> bool:
        """Whether the threads of a row each have a share of one result."""
        return bool(self.columns) and self.band.axes[self.columns[0]].reduces

    def size(self, axes: list[int]) -> int:
        return math.prod(self.band.axes[n].extent for n in axes)


class Parts:
    """A kernel's statements: the root, and then those of its members, consumers first."""

    def __init__(self, draft: ScheduleBuilder, kernel: Kernel) -> None:
        self.kernel, self.all = kernel, _parts_of(draft, kernel)
        self.root = self.all[0]
        self.rows = [self.root.band.axes[n] for n in self.root.rows]
        self.rereads = _rereads(kernel, self.all)
        self.finish = sum(timing.work_of(draft.gpu, stage) + 1 for stage in kernel.root.epilogues)
        firsts = {part.stage.target: part for part in self.all[1:] if not part.host}
        in_rows = {buffer for buffer, part in firsts.items() if part.columns and not part.combines}
        for part in reversed(self.all):
            stage, (target, *reads) = part.stage, part.band.operands
            part.work, part.branches = timing.work_of(draft.gpu, stage), timing.branches(stage)
            guests = (guest for guest in self.all if guest.host == stage)
            part.hosted_work = sum(guest.work * guest.size(guest.private) for guest in guests)
            part.is_stored = part in firsts.values() and stage.target not in kernel.kept
            held = {*self.rereads, *(() if part.private else in_rows)}
            writes = stage.target in firsts and not part.combines
            part.indexes_rows = writes or any(operand.buffer in held for operand in reads)
            part.stored = [operand for operand in reads if operand.buffer not in kernel.reach]
            part.stored += [target] * (part is self.root or stage.target in kernel.kept)


def is_coarse(band: AccessSummary, axis: int) -> bool:
    """Whether an axis counts long runs of terms, as a split sum's does. No tile spans two."""
    for dim in (dim for operand in band.operands for dim in operand.dimensions):
        steps = dict(dim.steps)
        runs = [band.axes[n].extent for n in steps if band.axes[n].reduces]
        if runs and steps.get(axis, 0) >= max(*runs, _COARSE):
            return True
    return False


def band_of(draft: ScheduleBuilder, stage: Stage) -> AccessSummary:
    path, leaf = draft.place(stage.name)
    return describe(draft, leaf, path, {})


def _parts_of(draft: ScheduleBuilder, kernel: Kernel) -> list[Part]:
    stage = kernel.root.stage
    band, dims = band_of(draft, stage), kernel.row_axes(stage)
    if len(kernel.stages) == 1 and not stage.reducer:  # a window cannot follow joined axes
        band = _with_long_rows(band, {var.name for var in dims})
    rows = [n for n in band.spatial if Var(band.axes[n].loops[0]) in dims]
    # Threads go along the memory of the operand that has the most of it.
    whole = [x for x in band.operands if x.buffer not in kernel.members]
    whole = [x for x in whole if all(x.strides.get(n) for n in rows)]
    largest = max(whole, key=lambda x: draft.bytes_of(x.buffer), default=band.operands[0])
    if draft.bytes_of(largest.buffer) > 2 * draft.bytes_of(stage.target):
        rows.sort(key=lambda n: -abs(largest.strides[n] or 0))
    numbers = {dims[Var(band.axes[n].loops[0])]: number for number, n in enumerate(rows)}
    parts = [Part(stage, band, {n: TileFootprint(number) for number, n in enumerate(rows)})]
    for buffer in kernel.members:
        host, own = host_of(draft, kernel, buffer), kernel.own[buffer]
        for member in reversed(own):
            if len(own) == 1 or not _starts_another(draft, member):
                band, follows = band_of(draft, member), {}
                for var, dim in kernel.row_axes(member).items():
                    reach = kernel.reach[buffer][dim]
                    axis = next(n for n, a in enumerate(band.axes) if a.loops == (var.name,))
                    if host and _moves_within_a_row(kernel, host, buffer, reach.dim):
                        axes = list(band.axes)
                        axes[axis] = replace(axes[axis], extent=reach.scale + reach.halo)
                        band = replace(band, axes=tuple(axes))
                    else:
                        follows[axis] = TileFootprint(numbers[dim], reach.scale, reach.halo)
                parts.append(Part(member, band, follows, host))
    return parts


def _moves_within_a_row(kernel: Kernel, host: Stage, buffer: Buffer, dim: int) -> bool:
    read = next(load for load in reads_of(host) if load.buffer == buffer)
    return not read.indices[dim].variables <= kernel.row_axes(host).keys()


def _starts_another(draft: ScheduleBuilder, stage: Stage) -> bool:
    """Whether it is a starting value that shares its reduction's loops."""
    own = [loop.name.startswith(f"{stage.name}.") for loop in draft.place(stage.name)[0]]
    return stage.name.endswith("#init") and not any(own)


def _with_long_rows(band: AccessSummary, rows: set[str]) -> AccessSummary:
    """Joins the innermost axes that are one run of memory, until vectors divide them."""
    while len(order := band.spatial) > 1 and band.axes[order[-1]].extent % _WHOLE_VECTORS:
        outer, inner = order[-2:]
        joins = outer + 1 == inner and {band.axes[n].loops[0] for n in (outer, inner)} <= rows
        if not joins or (longer := merged(band, outer, inner)) is None:
            break
        band = longer
    return band


def _rereads(kernel: Kernel, parts: list[Part]) -> dict[Buffer, Part]:
    """The stored tensors whose row several statements read alike, each with one of its readers."""
    patterns: dict[Buffer, list[tuple[Part, tuple[object, ...]]]] = {}
    for part in parts:
        roles: dict[object, object] = {
            Var(part.band.axes[n].loops[0]): reach for n, reach in part.rows.items()
        }
        if len(part.columns) == 1 and not part.private and not part.host:
            axis = part.band.axes[part.columns[0]]
            roles[Var(axis.loops[0])] = axis.extent if axis.exact else None
        for load in dict.fromkeys(reads_of(part.stage)):
            pattern = tuple(roles.get(index) for index in load.indices)
            patterns.setdefault(load.buffer, []).append((part, pattern))
    others = {load.buffer for stage in kernel.root.epilogues for load in reads_of(stage)}
    found = {}
    for buffer, ((part, pattern), *rest) in patterns.items():
        alike = rest and all(other == pattern for _, other in rest) and None not in pattern
        is_row = sum(isinstance(role, int) for role in pattern) == 1
        if alike and is_row and buffer not in others and buffer not in kernel.reach:
            found[buffer] = part
    return found

"""How the statements of a program depend on each other, as both schedulers see it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.expr.nodes import Buffer, Cast, Load
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads
from tcsched.support.memo import bounded_cache


@dataclass(frozen=True)
class Phase:
    """A statement, and the pointwise updates or roundings of its elements that directly follow."""

    stage: Stage
    epilogues: tuple[Stage, ...] = ()

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (self.stage, *self.epilogues)


@bounded_cache(1024)
def reads_of(stage: Stage) -> tuple[Load, ...]:
    return tuple(loads(stage))


def points(builder: ScheduleBuilder, stage: Stage) -> int:
    return builder.count(axis.extent for axis in stage.axes)


def reuses(builder: ScheduleBuilder, stage: Stage) -> bool:
    """Whether a statement is like a matrix product: long sums, with every operand used often."""
    terms = builder.count(axis.extent for axis in stage.reduction_axes)
    left = [
        a for a in stage.axes if a not in stage.reduction_axes and builder.estimate(a.extent) > 1
    ]
    reads = loads(stage.value)
    shared = all(any(axis.var not in load.variables for axis in left) for load in reads)
    return terms >= 8 and len(reads) > 1 and shared


def phases_of(stages: Sequence[Stage], needed: Collection[Buffer]) -> list[Phase]:
    """The program's statements, without the starting values that share their reduction's loops."""
    phases: list[Phase] = []
    by_name = {stage.name: stage for stage in stages}
    reset = {stage.parent for stage in stages if stage.is_init}
    for stage in stages:
        started = by_name.get(stage.parent, stage) if stage.is_init else stage
        if started is not stage and stage.box == started.box:
            continue
        # Fusing would drop the statements of a tensor that nothing needs, in mid-schedule.
        alone = stage.name in reset or stage.target not in needed
        if phases and not alone and _follows(phases[-1], stage):
            phases[-1] = Phase(phases[-1].stage, (*phases[-1].epilogues, stage))
        else:
            phases.append(Phase(stage))
    return [part for phase in phases for part in _parted(phase, stages)]


def _parted(phase: Phase, stages: Sequence[Stage]) -> list[Phase]:
    """Cuts a phase before a tensor's first statement, unless the phase has all of the others.

    `fuse_consumer` takes a tensor's name to mean all of its statements.
    """
    for n, stage in enumerate(phase.epilogues):
        others = (other for other in stages if other.target == stage.target)
        if stage.name == stage.target.name and any(x not in phase.stages for x in others):
            return [Phase(phase.stage, phase.epilogues[:n]), Phase(stage, phase.epilogues[n + 1 :])]
    return [phase]


def _follows(phase: Phase, stage: Stage) -> bool:
    """Whether a stage only updates or rounds each element that the phase has just made."""
    last = phase.stages[-1].target
    reads = stage.reducer is not None or any(x.buffer == last for x in loads(stage.value))
    rounds = stage.target.dtype.is_short_float and stage.value == Cast(
        stage.target.dtype, Load(last, stage.indices)
    )
    same = (stage.target == last or rounds) and stage.box == phase.stage.box
    return same and reads and stage.box is not None and not stage.reduction_axes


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

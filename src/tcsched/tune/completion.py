"""The space of the schedules that start with a user's steps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tcsched.autoschedule.builder import Decisions, ScheduleBuilder
from tcsched.autoschedule.cpu.statements import schedule_statement
from tcsched.autoschedule.cpu.tiled import Enclosure
from tcsched.errors import ScheduleError
from tcsched.expr.lookup import stages_of
from tcsched.expr.stage import Stage
from tcsched.expr.tree import Loop, Path, leaves
from tcsched.hardware.gpu import Gpu
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.state import ScheduledProgram
from tcsched.tune.db.identity import Hardware
from tcsched.tune.replay import widened


def completed(
    begun: ScheduledProgram, hardware: Hardware, decisions: Decisions
) -> ScheduledProgram:
    """Each addition is proved by itself, and left out if the user's steps stand in its way."""
    state = begun

    def attempt(write: Callable[[ScheduleBuilder], None]) -> bool:
        nonlocal state
        builder = ScheduleBuilder(state.tree, hardware, decisions)
        with suppress(Refusal, ScheduleError):
            write(builder)
            state = state.apply(step for step, _ in builder.history)
            return bool(builder.history)
        return False

    if isinstance(hardware, Gpu):
        from tcsched.autoschedule.gpu.plain import schedule_plainly

        attempt(schedule_plainly)
        with suppress(ScheduleError):
            return widened(state, hardware)
        return state
    for stage in reversed(stages_of(begun.tree)):
        if stage.is_init or not _path(state, stage):
            continue
        attempt(partial(_inner_loops, stage))
        if not any(loop.kind == "vector" for loop in _path(state, stage)):
            attempt(partial(_vectors, stage))
        if hardware.threads > 1 and not any(x.kind == "parallel" for x in _path(state, stage)):
            attempt(partial(_threads, stage))
    return widened(state, hardware)


def _path(state: ScheduledProgram, stage: Stage) -> Path:
    return next((p for p, leaf in leaves(state.tree.body) if leaf.stage.name == stage.name), ())


def _is_claimed(loop: Loop, stage: Stage) -> bool:
    """Whether the user's steps use the loop: for its kind, for storage, or for another stage."""
    inside = {x.stage.parent if x.stage.is_init else x.stage.name for _, x in leaves(loop.body)}
    return loop.kind != "serial" or bool(loop.storages or loop.prefetches) or inside != {stage.name}


def _inner_loops(stage: Stage, builder: ScheduleBuilder) -> None:
    """The scheduler's own tiling, for the loops inside the last one that is claimed."""
    path, leaf = builder.place(stage.name)
    if sum(other.stage.name == stage.name for _, other in leaves(builder.tree.body)) > 1:
        return  # it has a tail
    claimed = max((n for n, loop in enumerate(path, 1) if _is_claimed(loop, stage)), default=0)
    kept = builder.decisions.pick(
        f"{stage.name}.kept_loops", range(claimed, len(path) + 1), claimed
    )
    around = path[:kept]
    parallel = max((n for n, loop in enumerate(around, 1) if loop.kind == "parallel"), default=0)
    schedule_statement(builder, leaf.stage, (), Enclosure(tuple(x.name for x in around), parallel))


def _vectors(stage: Stage, builder: ScheduleBuilder) -> None:
    loop = builder.place(stage.name)[0][-1]
    if loop.kind == "serial" and builder.decisions.pick(
        f"{stage.name}.vectors", (False, True), True
    ):
        builder.do("vectorize", loop.name)


def _threads(stage: Stage, builder: ScheduleBuilder) -> None:
    path, leaf = builder.place(stage.name)
    free = [x for x in path if x.kind == "serial" and x.var in leaf.write.variables]
    names = [loop.name for loop in free if builder.estimate(loop.extent) > 1][:3]
    points = builder.count(loop.extent for loop in path)
    preferred = names[0] if names and points >= 1 << 16 else None
    if name := builder.decisions.pick(f"{stage.name}.shared_loop", [None, *names], preferred):
        builder.do("parallel", name)

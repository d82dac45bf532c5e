"""Sets a tuning run up, and takes it down however it ends."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from tcsched.autoschedule.nearest import Choices, NearestDecisions
from tcsched.errors import ArgumentError, ScheduleError, suggestion, warn_user
from tcsched.loopnest.schedule import Schedule, origin_of, with_origin
from tcsched.loopnest.state import ScheduledProgram
from tcsched.lower.long_sums import long_scatters
from tcsched.support.lock import COMPILING
from tcsched.targets import TARGETS, Target, target_named
from tcsched.tune.db.identity import Hardware, ProblemKey, problem_of
from tcsched.tune.measure.inputs import bind, count_points
from tcsched.tune.measure.jobs import ClusterLost, Measurer, Task
from tcsched.tune.measure.local import LocalMeasurer
from tcsched.tune.points import Space
from tcsched.tune.progress import Progress
from tcsched.tune.replay import apply_given, remainder, widened
from tcsched.tune.run import Restart, TuningRun
from tcsched.tune.settings import TuningSettings
from tcsched.tune.strategies import strategy_for


def tuning_target(name: Any, gpus: Sequence[int] = ()) -> Target:
    known = [name for name, kind in TARGETS.items() if kind.is_tunable]
    if not isinstance(name, str) or name not in known:
        raise ArgumentError(
            f"tuning runs kernels, so its targets are {', '.join(map(repr, known))}, "
            f"not {name!r}{suggestion(str(name), known)}"
        )
    return target_named(name, gpus[0] if gpus and not TARGETS[name].is_simulated else None)


def tune(
    state: ScheduledProgram,
    target_name: Any,
    arrays: Any,
    seed: Schedule | None,
    settings: TuningSettings,
    start: float,
    progress: Progress | None = None,
) -> tuple[Schedule, bool]:
    """The fastest schedule that a run finds, and whether Ctrl-C ended the run.

    The budget counts from `start`, a reading of `time.monotonic`.
    """
    target = tuning_target(target_name, settings.gpus)
    sizes, kept = bind(state.program, arrays)
    with COMPILING:
        state.check_sizes({var: sizes[var] for var in state.program.sizes})
    interrupted = False
    with ExitStack() as stack:
        progress = stack.enter_context(closing(progress or Progress(settings)))
        if settings.cluster is None:
            hardware = target.hardware
            assert hardware is not None
        else:
            from tcsched.tune.measure.cluster import Cluster, ClusterMeasurer

            cluster = stack.enter_context(closing(Cluster(settings.cluster, target)))
            hardware = cluster.hardware
            progress.say(cluster.summary)
        if seed is not None:
            with COMPILING:
                apply_given(state, seed, hardware)  # refuses a schedule for another program
        problem = problem_of(state.program, hardware, sizes, state.schedule, target.is_simulated)
        work = {stage.name: count_points(stage.axes, sizes) for stage in state.program.stages}
        run = TuningRun(problem, settings, strategy_for(settings, work), progress, start)
        if run.stored and long_scatters(state.tree):
            with COMPILING:
                run.amend(_accurate(run.stored.schedule, state, hardware))
        space, seeds = _seeded(problem, seed, run.stored.schedule if run.stored else None)

        def new_measurer() -> Measurer:
            task = Task(state, space, target, settings.gpus, sizes, kept, run.default)
            if settings.cluster is None:
                return LocalMeasurer(task, settings.threads)
            return ClusterMeasurer(cluster, task, settings.threads)

        try:
            while True:
                with suppress(Restart), closing(new_measurer()) as measurer:
                    run.search(measurer, seeds)
                    break
        except KeyboardInterrupt:
            interrupted = True
            progress.say("interrupted")
        except ClusterLost as error:
            if not progress.times:
                raise
            warn_user(f"tuning stopped early: {error}", RuntimeWarning)
        best = run.conclude()
        if best is None:
            waited = time.monotonic() - start
            progress.say(f"nothing was measured in {waited:.2g} s, so this is the default schedule")
            with COMPILING:
                best = space(state, hardware, NearestDecisions({})).schedule
    if settings.plot is not None:
        try:
            progress.plot(settings.plot, problem.description)
        except OSError as error:  # a picture is not worth the run's result
            warn_user(f"the plot was not written: {error}", RuntimeWarning)
    return best, interrupted


def _accurate(stored: Schedule, state: ScheduledProgram, hardware: Hardware) -> Schedule | None:
    """A stored schedule with its scatters widened, so that it cannot win by being inexact."""
    try:
        steps = widened(state.apply(remainder(state, stored)), hardware).schedule
    except ScheduleError:
        return None
    return with_origin(steps, origin_of(stored))


def _seeded(problem: ProblemKey, *schedules: Schedule | None) -> tuple[Space, list[Choices]]:
    """A tuned schedule is a point of the space. Another one adds its variations to the space."""
    space, seeds = Space(), []
    for schedule in schedules:
        if schedule is None:
            continue
        if (origin := origin_of(schedule)) and origin.family == problem.family:
            seeds.append(dict(origin.decisions))
        elif space.seed is None:
            space = Space(schedule)
            seeds.append({space.seed_decision: True})
    return space, seeds

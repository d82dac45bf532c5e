"""The choice of schedule: `--kernel`, or else the database, its predictions or the default."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass

from tcsched.autoschedule.default import apply_decisions
from tcsched.autoschedule.nearest import Choices, NearestDecisions
from tcsched.cli import params
from tcsched.cli.devices import target_of
from tcsched.cli.files import read_bytes
from tcsched.cli.params import Params
from tcsched.cli.problem import Problem
from tcsched.driver.compile import scheduled
from tcsched.driver.kernel import Kernel, kernel_for
from tcsched.errors import ArgumentError, ScheduleError
from tcsched.loopnest import schedule as saved
from tcsched.loopnest.schedule import Origin, Schedule, origin_of, with_origin
from tcsched.loopnest.state import ScheduledProgram
from tcsched.targets import Target
from tcsched.tune.db.identity import Hardware, family_key, program_key
from tcsched.tune.db.location import database_path
from tcsched.tune.db.lookup import look_up
from tcsched.tune.replay import portable


@dataclass(frozen=True)
class Chooser:
    """Schedules and compiles problems as the flags ask."""

    target: Target
    given: Schedule | Params | None
    cache: bool | str

    @staticmethod
    def of(flags: Namespace, default_device: str = "cpu") -> Chooser:
        path = database_path(flags.cache)
        # Only a search makes a database, so elsewhere a missing one is a typo.
        if isinstance(flags.cache, str) and "budget" not in flags and not os.path.exists(str(path)):
            raise ArgumentError(f"there is no tuning database {str(path)!r}")
        given = None if flags.kernel is None else _read(flags.kernel)
        return Chooser(target_of(flags, default_device), given, flags.cache)

    @property
    def hardware(self) -> Hardware:
        assert self.target.hardware is not None
        return self.target.hardware

    def scheduled(self, problem: Problem) -> ScheduledProgram:
        if isinstance(self.given, Params):
            return self.given.applied(problem.unscheduled, self.hardware)[0]
        return scheduled(problem.unscheduled, self.target, self.given, self.cache)

    def kernel(self, problem: Problem) -> Kernel:
        return kernel_for(self.scheduled(problem), self.target)

    def schedule(self, problem: Problem) -> Schedule:
        """The steps, with their decisions if they have any, so that they fit other shapes."""
        steps, decisions = self._explained(problem)
        if decisions is None:
            return steps
        program = problem.program
        keys = program_key(program), family_key(program, self.hardware)
        return with_origin(steps, Origin(*keys, (*decisions.changed.items(),)))

    def params(self, problem: Problem) -> Params:
        _, decisions = self._explained(problem)
        if decisions is None:
            raise ScheduleError(
                "this schedule has no params, since it was written or edited by hand, or comes "
                "from another release; use --format schedule"
            )
        return Params.printed(decisions.taken, problem.unscheduled, self.hardware)

    def _explained(self, problem: Problem) -> tuple[Schedule, NearestDecisions | None]:
        """The steps, and decisions that give exactly those when they are replayed."""
        state, hardware = problem.unscheduled, self.hardware
        if isinstance(self.given, Params):
            state, decisions = self.given.applied(state, hardware)
            return state.schedule, decisions
        steps = self.scheduled(problem).schedule
        source: Schedule | Choices | None = self.given
        if source is None:
            simulated = self.target.is_simulated
            source = look_up(state.program, hardware, self.cache, simulated=simulated)
        guesses: list[Choices] = [source] if isinstance(source, dict) else []
        if isinstance(source, Schedule) and (origin := origin_of(source)):
            guesses = [dict(origin.decisions), portable(origin.decisions)]
        for decisions in map(NearestDecisions, [*guesses, {}]):
            with suppress(ScheduleError):
                if apply_decisions(state, hardware, decisions).schedule == steps:
                    return steps, decisions
        return steps, None


def _read(kernel: str) -> Schedule | Params:
    """`kernel` is JSON, or the name of a file of it. Nothing in it is executed."""
    is_text = kernel.lstrip("\ufeff \t\r\n").startswith(("{", "nest."))
    is_text = is_text and not os.path.exists(kernel)
    content = os.fsencode(kernel) if is_text else read_bytes(kernel)
    subject = "--kernel" if is_text else f"--kernel {kernel!r}"
    takes = "it takes what 'tcsched dump' prints with --format schedule or --format params"
    try:
        match data := json.loads(content, object_pairs_hook=_without_repeats):
            case {"format": saved.FORMAT}:
                return Schedule.from_json(content)
            case {"format": params.FORMAT}:
                return Params.of(data)
    except ScheduleError as error:
        raise ScheduleError(f"{subject}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"{subject} is not JSON ({error}); {takes}") from None
    raise ScheduleError(f'{subject} has no known "format"; {takes}')


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ScheduleError(f"{key!r} is given twice")
        found[key] = value
    return found

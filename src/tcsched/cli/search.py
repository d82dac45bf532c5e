"""`tcsched search`: tunes a problem, and prints each candidate as it is timed."""

from __future__ import annotations

import json
import math
import time
from argparse import Namespace
from functools import partial

from tcsched.cli.parser import UNITS, in_metric
from tcsched.cli.problem import Problem
from tcsched.cli.problems import problem_of
from tcsched.cli.schedules import Chooser
from tcsched.errors import BackendError
from tcsched.tune.db.records import Best
from tcsched.tune.measure.jobs import Result
from tcsched.tune.progress import Progress
from tcsched.tune.search import tune
from tcsched.tune.settings import TuningSettings, checked

# Of the arrays that the timing process holds, with the right results and a poisoned set.
_COPIES = 4


def search(flags: Namespace) -> None:
    start = time.monotonic()
    chooser, problem = Chooser.of(flags), problem_of(flags)
    problem.require_memory(_COPIES)
    settings = checked(
        {
            "budget": flags.budget or (math.inf if flags.exhaustive else None),
            "strategy": "exhaustive" if flags.exhaustive else None,
            "seed": flags.seed,
            "cache": flags.cache,
            "progress": False,
        }
    )
    seed = None if chooser.given is None else chooser.schedule(problem)
    names = [buffer.name for buffer in problem.program.inputs]
    arrays = dict(zip(names, problem.shapes, strict=True))
    table = _Table(settings, problem, flags.metric)
    print(problem.label, flush=True)
    target = chooser.target.name
    _, interrupted = tune(problem.unscheduled, target, arrays, seed, settings, start, table)
    if table.closed:
        raise table.closed
    if interrupted:
        raise KeyboardInterrupt
    if not table.times:
        raise BackendError(f"nothing could be timed in {settings.budget:g} s; raise --budget")


class _Table(Progress):
    """A row for each candidate. Times are scaled by the default schedule's, which cancels drift."""

    def __init__(self, settings: TuningSettings, problem: Problem, metric: str) -> None:
        super().__init__(settings)
        self._problem, self._metric = problem, metric
        self._unit = UNITS[metric]
        self._default, self._least = math.nan, math.inf
        self.closed: OSError | None = None

    def add(self, result: Result) -> None:
        super().add(result)
        if (timing := result.timing) is None:
            return
        if math.isnan(self._default):
            self._default = timing.seconds
            self.say(f"{'trial':>5} {self._unit:>10} {'best':>10}  departures from the default")
        self._least = min(self._least, timing.ratio)
        rate = "failed" if timing.fault else self._rate(timing.ratio * self._default)
        compact = partial(json.dumps, separators=(",", ":"))
        notes = [f"{name}={compact(value)}" for name, value in result.changed.items()]
        notes += [f"({timing.fault.splitlines()[0]})"] if timing.fault else []
        number, best = len(self.ratios) + self.failed, self._rate(self._least * self._default)
        self.say(f"{number:5} {rate:>10} {best:>10}  {' '.join(notes) or 'none'}")
        if self.closed:
            raise KeyboardInterrupt  # nobody is reading, so end and keep what was found

    def conclude(self, best: Best, *, is_stored: bool) -> None:
        rate = self._rate(best.ratio * self._default)
        self.say(f"best: {rate} {self._unit}, {self.verdict(best)}")
        if is_stored:
            self.say(f"stored in {self.settings.cache}")
        else:
            self.say("not stored; save this for --kernel:")
            self.say(best.schedule.to_json().rstrip())

    def say(self, message: str) -> None:
        try:
            print(message, flush=True)
        except OSError as error:
            self.closed = error

    def end_generation(self) -> None:
        pass

    def _rate(self, seconds: float) -> str:
        return f"{in_metric(self._metric, self._problem.flops, seconds):#.4g}".removesuffix(".")

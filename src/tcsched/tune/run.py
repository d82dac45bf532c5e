"""One tuning run: the default schedule, generations of candidates, and a race of the best."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tcsched.autoschedule.nearest import Choices, is_from_seed
from tcsched.errors import ArgumentError, BackendError, warn_user
from tcsched.loopnest.schedule import Origin, Schedule, with_origin
from tcsched.tune.db.identity import ProblemKey
from tcsched.tune.db.location import database_path
from tcsched.tune.db.predict import predictions
from tcsched.tune.db.records import Best, Trial
from tcsched.tune.db.store import opened
from tcsched.tune.measure.jobs import Measurer, Result, Timing, Verdict
from tcsched.tune.progress import Progress
from tcsched.tune.settings import TuningSettings
from tcsched.tune.strategies import Strategy

_FINALISTS, _ROUNDS = 6, 8
_RACE_SHARE, _LEAST_RACE, _MOST_RACE = 0.1, 0.8, 8.0  # of the budget, and in seconds
_CLEAR_GAIN = 0.985  # a smaller gain over the default may be noise
_UNRACED_GAIN = 0.95  # the same, for the best of many short timings
_UNLUCKY = 1.05  # a candidate this close to the default may yet be faster
_EARLIER_BEST, _PREDICTED = 3, 4  # seeds: the best stored trials, and guesses from other sizes
_OVERTIME = 30.0  # seconds that settling which schedule is right may take, whatever the budget


class Restart(Exception):
    """The verdict on the default schedule has changed, so the run needs a new measurer."""


def wins_only_under_load(schedule: Schedule, default: Schedule, timing: Timing) -> bool:
    """Whether a schedule with no threads wins only because the default got less than two cores."""
    own, other = (any(step.name == "parallel" for step in x) for x in (schedule, default))
    return other and not own and timing.ratio > max(timing.cores, 1) / 2


class TuningRun:
    def __init__(
        self,
        problem: ProblemKey,
        settings: TuningSettings,
        strategy: Strategy,
        progress: Progress,
        start: float,
    ) -> None:
        self._problem, self._settings, self._progress = problem, settings, progress
        self._deadline = start + settings.budget
        self._strategy = strategy
        self._results: dict[str, Result] = {}  # those that were timed, the default first
        self._unsaved: list[Trial] = []
        self._raced: dict[Schedule, Timing] = {}
        self._earlier_best: list[Choices] = []
        self._guesses: list[Choices] = []
        self._wrong: set[Schedule] = set()
        self._failed: set[str] = set()  # the defaults that failed in earlier runs
        self.default = Verdict.UNKNOWN  # what the next measurer is told
        self._audit = Verdict.UNKNOWN  # what this measurer says of its baseline
        self._fault = ""  # the default's
        self._stored: Best | None = None
        self._stale: list[Schedule] = []
        self._has_warned = self._is_checked = False
        if settings.cache is not None:
            self._open(settings.cache)

    @property
    def stored(self) -> Best | None:
        return self._stored if self._stored and self._stored.schedule not in self._wrong else None

    def amend(self, schedule: Schedule | None) -> None:
        """Puts a schedule, or none, in the place of the stored one, whose record is then stale."""
        if self._stored and schedule != self._stored.schedule:
            self._stale = [self._stored.schedule]
            self._stored = None if schedule is None else replace(self._stored, schedule=schedule)

    def _open(self, path: Path) -> None:
        """A fault in a database that the user named is an error, before any time is spent."""
        try:
            self._resume(path)
            with opened(path, write=True) as tables:
                tables.add(self._problem, [])
            self._is_checked = True  # for damage, which hurried writes do not look for
        except ArgumentError as error:
            if path != database_path(True):
                raise
            self._warn(error)

    def _resume(self, path: Path) -> None:
        problem = self._problem
        with opened(path) as tables:
            trials, self._stored = tables.trials(problem), tables.best(problem)
            if not problem.variant:
                guesses = predictions(tables, problem.family, problem.hardware, problem.extents)
                self._guesses = guesses[:_PREDICTED]
        self._strategy.resume(trials)
        self._earlier_best = [t.changed for t in trials[:_EARLIER_BEST] if t.ratio < 1]
        self._failed = {t.steps for t in trials if not t.changed and t.ratio == math.inf}
        self.default = Verdict.DISPUTED if self._failed else Verdict.UNKNOWN
        if trials:
            self._progress.say(f"resuming after {len(trials)} trials")

    def search(self, measurer: Measurer, seeds: list[Choices]) -> None:
        settings, strategy = self._settings, self._strategy
        size = settings.pop_size or max(12, 2 * measurer.width)
        # The model's library takes a second to import, and a core is idle until there is a default.
        loading = threading.Thread(target=strategy.prepare, args=[size], daemon=True)
        loading.start()
        if (default := self._baseline(measurer)) is None:
            return
        if loading.is_alive():  # it took a core from that timing, so time the default again
            loading.join()
            default = measurer.baseline(self._deadline) or default
            self._handle_wrong(default)
        self._observe(default)
        assert default.timing is not None
        racing = min(_RACE_SHARE * settings.budget, _MOST_RACE) if self._deadline < math.inf else 0
        racing = min(max(racing, _LEAST_RACE + 30 * default.timing.seconds), 0.3 * settings.budget)
        stop = self._deadline - racing
        # Earlier winners are timed again: they may have been lucky, and a winner must be checked.
        if first := [seed for seed in (*seeds, *self._earlier_best) if seed]:
            self._measure(measurer, first, set(self._results), stop)
        guesses = [guess for guess in self._guesses if strategy.is_new(guess)]
        seconds_each = 0.0
        for number in itertools.count(1):
            left = stop - time.monotonic()
            if number > (settings.generations or number) or left <= min(seconds_each, _LEAST_RACE):
                break
            count = max(int(min(size, left / seconds_each)), 1) if seconds_each else size
            batch, guesses = guesses[:count], guesses[count:]
            if not (batch := batch + strategy.propose(count - len(batch))):
                self._progress.say("there is nothing left to try")
                break
            self._progress.generation, start = number, time.monotonic()
            if not self._measure(measurer, batch, set(strategy.trials), stop):
                break
            seconds_each = (time.monotonic() - start) / len(batch)
            self._progress.end_generation()
        self._race(measurer, 1.5 * racing)

    def _baseline(self, measurer: Measurer) -> Result | None:
        """The default schedule, or a right one in its place."""
        is_urgent = self._wrong or (self._failed and time.monotonic() < self._deadline)
        default = measurer.baseline(self._overtime() if is_urgent else self._deadline)
        if default is None:
            return None
        self._handle_wrong(default)
        self._audit = default.audit
        if default.audit is Verdict.UNKNOWN and default.steps in self._failed and self.stored:
            return None  # an earlier run found it wrong, and this one cannot tell
        if self._fault:
            self._progress.has_stand_in = True
            warn_user(
                f"the default schedule {self._fault}, which is a fault in tcsched. From here on a "
                "right schedule takes its place",
                RuntimeWarning,
            )
        elif default.audit is Verdict.UNSTABLE:
            warn_user(
                "this program magnifies rounding errors, so only schedules that round as the "
                "default does can win",
                RuntimeWarning,
            )
        return default

    def _overtime(self) -> float:
        return max(self._deadline, time.monotonic() + _OVERTIME)

    def _handle_wrong(self, result: Result) -> None:
        """Bars a schedule with wrong results, and starts again if the default is in doubt."""
        if not (result.timing and result.timing.is_wrong):
            return
        assert result.schedule is not None
        if result.audit is Verdict.WRONG:
            # Every result so far was checked against the wrong default.
            self._wrong, self._results = {result.schedule}, {}
            self.default, self._fault = Verdict.WRONG, result.timing.fault
            self._strategy.observe(result)
            self._unsaved.append(result.trial())
            raise Restart
        self._wrong.add(result.schedule)
        if self._audit is Verdict.UNKNOWN and self.default is Verdict.UNKNOWN:
            self._progress.say("two schedules disagree, so the unscheduled loops must decide")
            self.default = Verdict.DISPUTED
            raise Restart

    def _measure(
        self, measurer: Measurer, batch: list[Choices], known: set[str], stop: float
    ) -> bool:
        """Measures a batch, and says whether there was time for any of it."""
        best, result = min(result.ratio for result in self._results.values()), None
        for result in measurer.measure(batch, known, best, stop):
            self._handle_wrong(result)
            self._observe(result)
        self._save()
        return result is not None

    def _observe(self, result: Result) -> None:
        self._strategy.observe(result)
        if result.timing:
            self._results.setdefault(result.steps, result)
            self._unsaved.append(result.trial())
        self._progress.add(result)  # last, so that what was shown survives an interruption

    def _save(self) -> None:
        """What cannot be stored now is tried again after the next generation, and at the end."""
        if self._settings.cache is None or not self._unsaved or not self._is_checked:
            return
        try:
            with opened(self._settings.cache, write=True, hurried=True) as tables:
                tables.add(self._problem, self._unsaved)
            self._unsaved = []
        except ArgumentError as error:
            self._warn(error)

    def _warn(self, error: ArgumentError) -> None:
        if not self._has_warned:
            warn_user(f"tuning goes on unsaved for now: {error}", RuntimeWarning)
        self._has_warned = True

    def _race(self, measurer: Measurer, seconds: float) -> None:
        default, *rest = self._results.values()
        fast = sorted((r for r in rest if r.ratio < _UNLUCKY), key=lambda result: result.ratio)
        assert default.timing is not None
        # Fewer finalists in enough rounds say more than many in one or two.
        affordable = seconds / (_ROUNDS * default.timing.seconds) - 1
        count = int(max(min(_FINALISTS, 1 + 2 * seconds, affordable), 1))
        entrants = [self.stored.schedule] if self.stored else []
        entrants += map(self._schedule, fast[:count])
        if entrants := [each for each in dict.fromkeys(entrants) if each != default.schedule]:
            # The stored schedule may share the default's fault, so there must be time to check it.
            deadline = self._overtime() if self._fault else self._deadline
            timings = measurer.race(entrants, seconds, deadline)
            for schedule, timing in zip(entrants, timings, strict=False):
                self._handle_wrong(Result(schedule=schedule, timing=timing))
            self._raced = dict(zip(entrants, timings, strict=False))

    def _schedule(self, result: Result) -> Schedule:
        assert result.schedule is not None
        problem = self._problem
        is_unscheduled = self._fault and not result.changed
        if is_from_seed(result.changed) or problem.has_first_steps or is_unscheduled:
            return result.schedule
        return with_origin(
            result.schedule, Origin(problem.program, problem.family, (*result.changed.items(),))
        )

    def conclude(self) -> Schedule | None:
        """Stores the best schedule that has been checked, and gives it. None if there is none."""
        if not self._results and self._fault:
            self._save()
            raise BackendError(
                f"the default schedule {self._fault}, which is a fault in tcsched, and "
                "tuning found no right one; target='reference' runs the program without it"
            )
        if not self._results:
            return self.stored.schedule if self.stored else None
        if self._fault and self.stored and not self._raced and not self._failed:
            self._wrong.add(self.stored.schedule)  # only the wrong default has vouched for it
        default, *rest = self._results.values()
        assert default.timing is not None
        timings: Iterable[tuple[Schedule, Timing]] = self._raced.items() or [
            (self._schedule(r), r.timing) for r in rest if r.timing and r.timing.checked
        ]
        needed = _CLEAR_GAIN if self._raced else _UNRACED_GAIN
        seconds = default.timing.seconds
        contenders = [Best(self._schedule(default), seconds, 1.0)]
        contenders += [
            Best(schedule, timing.seconds, timing.ratio)
            for schedule, timing in timings
            if timing.checked and timing.ratio < needed and schedule not in self._wrong
            if not wins_only_under_load(schedule, contenders[0].schedule, timing)
        ]
        if self.stored and not self._raced:
            contenders.append(self.stored)
        elif self.stored and len(contenders) == 1:
            # A noisy race proves no gain, but the record goes only if the default was faster.
            timing = self._raced.get(self.stored.schedule, Timing())
            contenders += [self.stored] if timing.ratio < 1 else []
        best = min(contenders, key=lambda each: each.ratio)
        # The race's longer timings replace the first ones, which favour lucky candidates.
        raced = [(r, self._raced[r.schedule]) for r in rest if r.schedule in self._raced]
        self._unsaved += [Trial(r.steps, r.changed, r.taken, timing.ratio) for r, timing in raced]
        beaten = [*self._raced, *self._wrong, *self._stale, contenders[0].schedule]
        is_stored = self._record(best, beaten)
        self._progress.conclude(best, is_stored=is_stored)
        return best.schedule

    def _record(self, best: Best, beaten: list[Schedule]) -> bool:
        """Says whether it was stored. A disk that fills up must not cost the run its result."""
        if self._settings.cache is None:
            return False
        try:
            with opened(self._settings.cache, write=True) as tables:
                tables.add(self._problem, self._unsaved)
                tables.conclude(self._problem, best, beaten)
        except ArgumentError as error:
            warn_user(f"the tuned schedule is returned, but not stored: {error}", RuntimeWarning)
            return False
        return True

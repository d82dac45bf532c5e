"""Tells the user how a run is going, on standard error, and draws it afterwards."""

from __future__ import annotations

import logging
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from tcsched.tune.db.records import Best
from tcsched.tune.measure.jobs import Result
from tcsched.tune.settings import TuningSettings

_LOG = logging.getLogger("tcsched.tune")


def shown(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


class Progress:
    """A live bar on a terminal, and elsewhere a line for each generation."""

    def __init__(self, settings: TuningSettings) -> None:
        self.settings, self._start = settings, time.monotonic()
        self.generation = self.compiled = self.failed = 0
        self.ratios: list[float] = []
        self._defaults: list[float] = []  # the default schedule's seconds, at each trial
        self.has_stand_in = False  # for a default schedule that is wrong
        self._bar: Any = None
        if settings.progress and sys.stderr is not None and sys.stderr.isatty():
            self._bar = _bar()

    @property
    def times(self) -> list[float]:
        """By the ratios, so that times from different moments and machines are comparable."""
        default = statistics.median(self._defaults or [0.0])
        return [ratio * default for ratio in self.ratios]

    def add(self, result: Result) -> None:
        self.compiled += result.compiled
        if timing := result.timing:
            _LOG.debug(
                "%s: %s", result.changed, timing.fault or f"{timing.ratio:.3f} of the default"
            )
        if result.timing and result.timing.fault:
            self.failed += 1
        elif result.timing:
            self.ratios.append(result.ratio)
            self._defaults.append(result.timing.seconds / result.ratio)
        if self._bar is not None:
            settings = self.settings
            done = max(
                (time.monotonic() - self._start) / settings.budget,
                (self.generation - 1) / (settings.generations or math.inf),
            )
            self._bar.update(self._bar.task_ids[0], completed=done, description=self._status())
            self._bar.refresh()

    def end_generation(self) -> None:
        if self._bar is None:
            self.say(self._status())

    def verdict(self, best: Best) -> str:
        gain = f"{1 / best.ratio:.2f} times the"
        if self.has_stand_in:
            return f"{gain} speed of the default's stand-in"
        return f"{gain} default's speed" if best.ratio < 1 else "the default schedule"

    def conclude(self, best: Best, *, is_stored: bool) -> None:
        self.say(f"best: {shown(best.seconds)}, {self.verdict(best)}")

    def say(self, message: str) -> None:
        if self._bar is not None:
            self._bar.console.print(message, markup=False, highlight=False)
        elif self.settings.progress:
            print(
                f"[{time.monotonic() - self._start:5.1f} s] {message}", file=sys.stderr, flush=True
            )

    def _status(self) -> str:
        times = self.times or [math.nan]
        spread = "/".join(map(shown, (min(times), statistics.median(times), max(times))))
        return (
            f"generation {self.generation}: {self.compiled} compiled, {len(self.times)} run, "
            f"{self.failed} failed; best/median/worst {spread}"
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def plot(self, path: Path, title: str) -> None:
        from matplotlib.figure import Figure  # not pyplot, which would pick a back end for the user

        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        numbers, times = range(1, len(self.times) + 1), [1e3 * time for time in self.times]
        axes.plot(numbers, times, ".", color="tab:gray", label="candidate")
        axes.step(numbers, [min(times[:n]) for n in numbers], where="post", label="best so far")
        axes.plot(numbers, times[:1] * len(times), "--", color="tab:red", label="default schedule")
        axes.set(xlabel="trial", ylabel="time, ms", yscale="log" if times else "linear")
        axes.set_title(title, parse_math=False, fontsize="medium", wrap=True)
        axes.legend()
        figure.savefig(path)


def _bar() -> Any:
    from rich import progress
    from rich.console import Console

    # With no thread of its own, it draws only between timings.
    bar = progress.Progress(
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("timing the default schedule", total=1.0)
    bar.start()
    return bar

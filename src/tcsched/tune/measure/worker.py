"""A worker process: it runs the methods of a `Compiler` or a `Timer` until its channel closes."""

from __future__ import annotations

import gc
import math
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Sequence, Set
from dataclasses import replace
from importlib import import_module
from multiprocessing.connection import Connection

import numpy as np

from tcsched.autoschedule.nearest import NearestDecisions, is_from_seed
from tcsched.codegen.faults import BAD_DATA
from tcsched.errors import ArgumentError, ScheduleError
from tcsched.hardware.host import Machine
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.artifact import Artifact
from tcsched.tune.db.identity import digest, steps_key
from tcsched.tune.measure.audit import Audit
from tcsched.tune.measure.expected import ExpectedOutputs, blank_outputs
from tcsched.tune.measure.inputs import input_sets
from tcsched.tune.measure.jobs import Candidate, Result, Task, Timing, Verdict
from tcsched.tune.measure.limits import (
    CORES,
    clean_up_and_exit,
    limit_resources,
    locked,
    time_limit,
    watch_parent,
)
from tcsched.tune.measure.race import rounds, winners
from tcsched.tune.measure.summation import check_blocked_summation
from tcsched.tune.measure.workspace import LoadedKernel, Workspace, stripped
from tcsched.tune.replay import remainder

_SAMPLE_SECONDS, _RACE_SAMPLE_SECONDS = 0.003, 0.01  # seconds of calls that make one sample
# A candidate gets another round while it is within these factors of the best so far.
_HOPELESS, _MARGINS = 2.0, (1.25, 1.12, 1.06, 1.03)
_CHEAP = 0.015  # seconds for a sample
_STEADY = 1.015  # rounds that agree this well need no more
_DRIFT = 1.1  # the most that the machine slows down between two samples
_LONG = 0.5  # seconds, past which a cold cache no longer matters
_HUNG = 20  # times the default's time
_AUDIT_RATE = 1e7  # points for each second of the budget
_SPILL_BYTES = 64  # a few words spilled outside the inner loop cost nothing
_ALWAYS_CHECKED = 6  # the first candidates, whose results are checked even if they are slow


def _limit_memory(task: Task) -> None:
    if not isinstance(hardware := task.target.hardware, Machine):
        return limit_resources(None)  # CUDA reserves address space far beyond what it uses
    needed = (2 << 30) + (32 << 20) * hardware.threads + 16 * task.tensor_bytes
    return limit_resources(min(needed, sys.maxsize))


class Compiler:
    """The task's target has its hardware given, so this process starts no GPU's driver."""

    def __init__(self, task: Task) -> None:
        self._task = task
        _limit_memory(task)

    def compile(self, candidate: Candidate, known: Set[str], limit: float) -> tuple[Result, float]:
        """The result so far, and the seconds that it took."""
        with locked(CORES, alone=False), time_limit(limit):
            start = time.monotonic()
            return self._compile(candidate, known), time.monotonic() - start

    def _compile(self, candidate: Candidate, known: Set[str]) -> Result:
        task, is_literal = self._task, isinstance(candidate, Schedule)
        decisions = NearestDecisions({} if isinstance(candidate, Schedule) else candidate)
        result = Result(changed=decisions.changed, taken=decisions.taken, options=decisions.options)
        try:
            if isinstance(candidate, Schedule):
                state = task.state.apply(remainder(task.state, candidate))
            else:
                assert task.target.hardware is not None
                state = task.space(task.state, task.target.hardware, decisions)
            result = replace(result, steps=steps_key(state.schedule), schedule=state.schedule)
            if result.steps in known:
                return result
            state.check_sizes({var: task.sizes[var] for var in state.program.sizes})
            is_foreign = is_from_seed(decisions.changed) or (is_literal and not candidate)
            if is_foreign and not task.state.schedule:  # the schedulers keep their own sums short
                check_blocked_summation(state.tree, task.sizes)
            task.target.precompile(code := task.target.compile(state))
            if decisions.changed and task.target.is_gpu and not task.target.is_simulated:
                spilled = max([x.spill_stores for x in task.target.report(code)], default=0)
                if spilled > _SPILL_BYTES:
                    raise ScheduleError(f"it spills {spilled} bytes of registers")
        except ScheduleError as error:
            steps = result.steps or digest(repr(sorted(decisions.changed.items())))
            return replace(result, steps=steps, timing=Timing(fault=f"was refused: {error}"))
        return replace(result, code=stripped(code), compiled=True)


class Timer:
    """Times each candidate in turns with the default schedule, so that drift cancels."""

    def __init__(self, task: Task, device: str, default: Artifact) -> None:
        self._task, self._device, self._patience = task, device, task.target.patience
        _limit_memory(task)
        with locked(device, alone=device != CORES):
            found = _prepared(task, default, signed=True)
            if not found[2].is_finite:  # NaN, as from a logarithm, would check nothing
                other = _prepared(task, default, signed=False)
                found = other if other[2].finite > found[2].finite else found
        self._workspace, self._default, self._expected, self._audit = found
        self._timed = 0
        self._recent: deque[float] = deque(maxlen=7)
        self.restart()

    def restart(self) -> float:
        """Times the default schedule afresh."""
        self._recent.clear()
        with locked(self._device, alone=True):
            while len(self._recent) < 3 and sum(self._recent) < _LONG:
                self._sample_default(_SAMPLE_SECONDS)
        return self.baseline()

    def baseline(self) -> float:
        return statistics.median_low(self._recent)

    def audit(self, seconds: float, code: Artifact | None = None) -> tuple[Verdict, str]:
        """Judges the default, or `code`, by the loops as written, if they fit in `seconds`."""
        if self._audit.points > _AUDIT_RATE * seconds:
            return Verdict.UNKNOWN, ""
        results = self._expected.outputs
        if code is not None:
            kernel = self._load(code)
            with locked(self._device, alone=self._device != CORES):
                results = self._results(kernel)
        try:
            with locked(CORES, alone=False):
                return self._audit.verdict(results)
        except (*BAD_DATA, MemoryError):
            return Verdict.UNKNOWN, ""  # those loops compute and keep what the default skips

    def time(self, code: Artifact, best: float, deadline: float) -> Timing:
        kernel = self._load(code)
        with locked(self._device, alone=True):
            start = time.monotonic()
            ratio = self._sample(kernel, _SAMPLE_SECONDS) / self.baseline()
            # A cheap sample is always repeated, in case the machine was disturbed.
            hopeless = _HOPELESS if time.monotonic() - start > _CHEAP else math.inf
            ratios: list[float] = []
            for margin in (hopeless, *_MARGINS):
                is_steady = len(ratios) > 1 and max(ratios) < _STEADY * min(ratios)
                is_late = ratios and time.monotonic() + 3 * self.baseline() > deadline
                if ratio > margin * best or is_steady or is_late:
                    break
                # A disturbed sample of the default would make this ratio unbeatably low.
                default_seconds = min(
                    self._sample_default(_SAMPLE_SECONDS), _DRIFT * self.baseline()
                )
                ratios.append(self._sample(kernel, _SAMPLE_SECONDS) / default_seconds)
                ratio = statistics.median(ratios)
            self._timed += 1
            if (ratio < best or self._timed <= _ALWAYS_CHECKED) and (
                failure := self._failure(kernel)
            ):
                return failure
        return Timing(ratio, ratio * self.baseline(), checked=ratio < best)

    def race(self, codes: Sequence[Artifact], seconds: float, deadline: float) -> list[Timing]:
        """Only the fastest that clearly beats the default and gives right results is `checked`.

        The first code is the stored schedule's. It may be kept without a win, so it is checked too.
        """
        kernels = [*map(self._load, codes)]
        checking = self._expected.seconds + self.baseline()

        busy = elapsed = 0.0

        def sample(n: int | None) -> float:
            nonlocal busy, elapsed
            if n is not None:
                return self._sample(kernels[n], _RACE_SAMPLE_SECONDS)
            used, start = time.process_time(), time.monotonic()
            default_seconds = self._sample_default(_RACE_SAMPLE_SECONDS)
            busy, elapsed = busy + time.process_time() - used, elapsed + time.monotonic() - start
            return default_seconds

        with locked(self._device, alone=True):
            records = rounds(sample, len(kernels), seconds, deadline - checking)
            default_seconds, cores = self.baseline(), busy / elapsed
            timings = [Timing(x.ratio, x.ratio * default_seconds, cores=cores) for x in records]
            for n in winners(records):
                timings[n] = self._failure(kernels[n]) or replace(timings[n], checked=True)
                if timings[n].checked:
                    break
            if timings[0].ratio < 1 and not timings[0].checked:
                timings[0] = self._failure(kernels[0]) or timings[0]
        return timings

    def _load(self, code: Artifact) -> LoadedKernel:
        with locked(CORES, alone=False), time_limit(30 * self._patience):
            return self._workspace.load(code)

    def _sample_default(self, seconds: float) -> float:
        self._recent.append(self._sample(self._default, seconds, math.inf))
        return self._recent[-1]

    def _sample(self, kernel: LoadedKernel, seconds: float, limit: float | None = None) -> float:
        with time_limit(limit or self._patience + _HUNG * self.baseline()):
            return max(kernel.sample(seconds), 1e-9)

    def _results(self, kernel: LoadedKernel) -> list[Array]:
        starts = self._expected.poison()
        with time_limit(self._patience + _HUNG * self.baseline() + _HUNG * self._expected.seconds):
            return self._workspace.results(kernel, starts)

    def _failure(self, kernel: LoadedKernel) -> Timing | None:
        fault = self._expected.fault(self._results(kernel))
        return Timing(fault=fault, is_wrong=True) if fault else None


def _prepared(
    task: Task, default: Artifact, *, signed: bool
) -> tuple[Workspace, LoadedKernel, ExpectedOutputs, Audit]:
    """The arrays, the default schedule's kernel, its results, and an audit of those."""
    program = task.state.program
    for inputs in input_sets(program, task.sizes, task.kept, signed=signed):
        workspace = Workspace(task.target, task.state, inputs, task.sizes)
        kernel = workspace.load(default)
        try:
            results = workspace.results(kernel, blank_outputs(program, task.sizes))
            audit = Audit(program, inputs, task.sizes)
            return workspace, kernel, ExpectedOutputs(program, results), audit
        except BAD_DATA as error:
            fault = error
    raise ArgumentError(f"{fault}; to tune this program, pass arrays that it accepts")


def main() -> None:
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    handle, parent, folder, *modules = sys.argv[1:]
    tempfile.tempdir = folder  # even once it is gone, or the disk is full
    threading.Thread(target=watch_parent, args=[int(parent), folder], daemon=True).start()
    for name in modules:  # while the search has no job for this process yet
        import_module(name)
    gc.freeze()
    try:
        _serve(Connection(int(handle)))
    except (EOFError, ConnectionError):
        clean_up_and_exit(folder)
    os._exit(0)


def _serve(channel: Connection) -> None:
    role = None
    while True:
        action, arguments = channel.recv()
        try:
            if isinstance(action, str):
                answer = getattr(role, action)(*arguments)
            else:
                role, answer = action(*arguments), None
        except Exception as error:
            # The device or the heap may be spoilt, so a worker does not outlive an error.
            return channel.send((False, (type(error).__name__, str(error))))
        channel.send((True, answer))

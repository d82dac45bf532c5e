"""Measures on this machine: several processes compile, and others time on each device."""

from __future__ import annotations

import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile, zip_longest
from pathlib import Path
from queue import LifoQueue
from typing import Any

from tcsched.autoschedule.nearest import Choices, is_from_seed
from tcsched.errors import ArgumentError, BackendError
from tcsched.hardware.host import Machine, host
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.artifact import Artifact
from tcsched.targets import Target
from tcsched.tune.db.identity import Hardware, digest
from tcsched.tune.db.locks import can_lock, warn_of_no_locks
from tcsched.tune.measure.jobs import Candidate, Result, Task, Timing, Verdict
from tcsched.tune.measure.limits import CORES, lock_file
from tcsched.tune.measure.process import DeadlinePassed, Worker, WorkerLost
from tcsched.tune.measure.worker import Compiler, Timer

_MAX_COMPILERS, _KEPT = 32, 16
_SLOW_COMPILE, _LEAST_COMPILE_SECONDS = 8, 4.0  # times the default's, and whatever that is
_BACKSTOP = 120.0  # seconds past a job's own limit, for a process that was stopped by a signal
_LARGE = 1 << 30  # bytes, of which a device may not hold several copies
_AUDIT_SECONDS = 60.0  # the most of a budget that counts towards the size of an audit
_STAND_INS = 12
_TIMERS_PER_GPU = 3  # one can load its next candidate while another times
_TIMER_MODULES = "numpy.random", "llvmlite.binding", "tcsched.codegen.llvm.emit"  # slow to import
_GRACE = 0.25  # seconds for a timing to finish, which is less than a new worker costs


def hardware_of(target: Target, threads: int) -> Hardware:
    hardware = target.hardware
    assert hardware is not None
    return replace(hardware, threads=threads) if isinstance(hardware, Machine) else hardware


def _devices(task: Task) -> dict[str, dict[str, str]]:
    """Where timings run, one at a time on each, and the environment of a worker there."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    numbers = task.target.gpus_alike(task.gpus)
    names = [visible.split(",")[n].strip() if visible else str(n) for n in numbers]
    return {f"gpu{name}": {"CUDA_VISIBLE_DEVICES": name} for name in names} or {CORES: {}}


def _time_at(share: float, deadline: float) -> float:
    """The moment at which `share` of the remaining time will have passed."""
    now = time.monotonic()
    return now + share * (deadline - now)


class _WorkerPool:
    """Workers, each driven by a thread."""

    def __init__(self, workers: list[Worker]) -> None:
        self.workers, self.threads = workers, ThreadPoolExecutor(len(workers))
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in workers:
            self._idle.put(worker)

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)


class LocalMeasurer:
    def __init__(
        self,
        task: Task,
        compilers: int | None = None,
        unset: Sequence[str] = (),
        threads: int | None = None,
    ) -> None:
        threads = threads or host().threads
        task = replace(task, target=task.target.on(hardware_of(task.target, threads)))
        devices = _devices(task)
        self._shares_cores = CORES in devices
        self.width = max(min(compilers or _MAX_COMPILERS, threads), 1)
        self._default: Result | None = None
        self._verdict: Verdict | None = None
        self._known, self._fault = task.default, ""
        self._compile_limit, self._run_limit = math.inf, math.inf
        self._compile_seconds, self._run_seconds = 0.0, 0.0  # the default schedule's seconds
        self._best = 1.0
        self._finalists: dict[str, Result] = {}  # the fastest so far, with their code
        # Candidates go through a cache of their own, so that they evict none of the user's kernels.
        try:
            self._folder = tempfile.TemporaryDirectory(None, "tcsched-", ignore_cleanup_errors=True)
        except OSError as error:
            raise BackendError(f"tuning needs a temporary folder; set TMPDIR: {error}") from None
        shared = Path(self._folder.name).parent
        if not (has_locks := can_lock(lock_file(shared, CORES))):
            warn_of_no_locks(shared)
        environment = {
            **{name: value for name, value in os.environ.items() if name not in unset},
            "TCSCHED_NUM_THREADS": str(threads),
            "OPENBLAS_NUM_THREADS": "1",
        }

        def timer(device: str) -> tuple[type, tuple[Any, ...]]:
            assert self._default is not None
            return Timer, (task, device, self._default.code)

        def compiler() -> tuple[type, tuple[Any, ...]]:
            return Compiler, (task,)

        folder, modules = self._folder.name, task.target.compiler_modules
        self._compilers = _WorkerPool(
            [Worker(compiler, environment, folder, modules) for _ in range(self.width)]
        )
        is_shared = not self._shares_cores and task.tensor_bytes < _LARGE and has_locks
        places = list(devices.items()) * (_TIMERS_PER_GPU if is_shared else 1)
        self._timers = _WorkerPool(
            [
                Worker(partial(timer, x), environment | own, folder, _TIMER_MODULES)
                for x, own in places
            ]
        )

    def baseline(self, deadline: float) -> Result | None:
        return self._timers.threads.submit(self._baseline, deadline).result()

    def _baseline(self, deadline: float, attempts: int = 2) -> Result | None:
        try:
            with self._compilers.borrow() as compiler, self._timers.borrow() as timer:
                action = "restart" if self._default else "baseline"
                self._default = self._default or self._begin(compiler, deadline)
                if self._verdict is None and self._known is Verdict.WRONG:
                    self._default = self._stand_in(self._default, compiler, timer, deadline)
                    self._verdict = self._default.audit
                    timer.stop()  # it holds the wrong results
                seconds = timer.ask(action, deadline=deadline)
                self._run_seconds, self._run_limit = seconds, 100 * seconds
                timing = Timing(1.0, seconds, checked=True)
                if self._verdict is None:
                    self._verdict, self._fault = self._audit(timer, deadline)
                if self._verdict is Verdict.WRONG:
                    timing = Timing(fault=self._fault, is_wrong=True)
                return replace(self._default, code=None, timing=timing, audit=self._verdict)
        except DeadlinePassed:
            return None
        except WorkerLost as lost:
            if lost.kind == "ArgumentError":
                raise ArgumentError(str(lost)) from None
            if attempts > 1 and not lost.kind:
                return self._baseline(deadline, attempts - 1)
            cause = f"{lost.kind}: {lost}".strip(": ")
            raise BackendError(f"the default schedule could not be timed: {cause}") from None

    def _audit(self, timer: Worker, deadline: float) -> tuple[Verdict, str]:
        """Checks the default against the unscheduled loops, in at most half of the time left."""
        left = min(deadline - time.monotonic(), _AUDIT_SECONDS)
        seconds = math.inf if self._known is Verdict.DISPUTED else left
        with suppress(DeadlinePassed, WorkerLost):
            limit = self._job_deadline(_time_at(0.5, deadline), 0.0)
            answer: tuple[Verdict, str] = timer.ask("audit", seconds, deadline=limit)
            return answer
        return Verdict.UNKNOWN, ""

    def _stand_in(self, wrong: Result, compiler: Worker, timer: Worker, deadline: float) -> Result:
        """Replaces a wrong default by its first right neighbour, or else the unscheduled loops.

        The order is fixed, so that all workers and all runs take their ratios to one schedule.
        """
        changes = [[{name: x} for x in known[1:]] for name, known in wrong.options.items()]
        near = [x for row in zip_longest(*changes) for x in row if x and not is_from_seed(x)]
        seen, cutoff = {wrong.steps}, _time_at(0.5, deadline)
        for candidate in (*near[:_STAND_INS], Schedule()):
            limit = deadline if isinstance(candidate, Schedule) else cutoff
            with suppress(DeadlinePassed, WorkerLost):
                job = candidate, seen, self._compile_limit
                result: Result = compiler.ask("compile", *job, deadline=limit)[0]
                seen.add(result.steps)
                if result.compiled:
                    verdict = timer.ask("audit", math.inf, result.code, deadline=limit)[0]
                    if verdict in (Verdict.RIGHT, Verdict.UNSTABLE):
                        options = result.options or wrong.options
                        return replace(result, audit=verdict, options=options)
        raise DeadlinePassed

    def _begin(self, compiler: Worker, deadline: float) -> Result:
        for worker in (compiler, *self._timers.workers, *self._compilers.workers):
            worker.start()
        answer: tuple[Result, float] = compiler.ask(
            "compile", {}, set(), math.inf, deadline=deadline
        )
        result, seconds = answer
        if result.timing:
            raise BackendError(f"the default schedule {result.timing.fault}")
        self._compile_seconds = seconds
        self._compile_limit = max(_LEAST_COMPILE_SECONDS, _SLOW_COMPILE * seconds)
        return result

    def measure(
        self, candidates: Sequence[Choices], known: Set[str], best: float, deadline: float
    ) -> Iterator[Result]:
        self._best, seen, known = best, set(known), frozenset(known)
        # A compilation that starts after this would finish too late to be timed.
        cutoff = _time_at(0.8, deadline) - 0.7 * self._compile_seconds
        submit = self._compilers.threads.submit
        compiling = {submit(self._compile, x, known, cutoff, deadline) for x in candidates}
        timing: set[Future[Result | None]] = set()
        waiting: list[Result] = []
        while compiling or timing:
            for future in wait(compiling | timing, return_when=FIRST_COMPLETED).done:
                (compiling if future in compiling else timing).remove(future)
                if (result := future.result()) is None:
                    continue
                if result.code is not None and result.timing:
                    self._keep(result)
                if result.code is None or result.steps in seen:
                    yield replace(result, code=None)
                else:
                    seen.add(result.steps)
                    waiting.append(result)
            if not (compiling and self._shares_cores):
                timing |= {self._timers.threads.submit(self._time, r, deadline) for r in waiting}
                waiting.clear()

    def _keep(self, result: Result) -> None:
        self._finalists[result.steps] = result
        if len(self._finalists) > _KEPT:
            del self._finalists[max(self._finalists.values(), key=lambda x: x.ratio).steps]

    def race(self, schedules: Sequence[Schedule], seconds: float, deadline: float) -> list[Timing]:
        # A finalist that was timed here keeps its code, but each of its steps is now proved.
        known = frozenset(self._finalists)
        limits = _time_at(0.35, deadline), _time_at(0.7, deadline)

        def job(schedule: Schedule) -> Result | None:
            """Tries twice, since a stored schedule that fails here loses its record."""
            result = self._compile(schedule, known, *limits)
            if result and result.timing:
                result = self._compile(schedule, known, *limits)
            if result and result.steps in known and not result.timing:
                return replace(result, code=self._finalists[result.steps].code, compiled=True)
            return result

        results = list(self._compilers.threads.map(job, schedules))
        ready = list(filter(None, takewhile(bool, results)))
        codes = [result.code for result in ready if result.code]
        timings = self._timers.threads.submit(self._race, codes, seconds, deadline).result()
        if len(timings) < len(codes):
            return []
        return [timings.pop(0) if result.compiled else Timing() for result in ready]

    def _race(self, codes: list[Artifact], seconds: float, deadline: float) -> list[Timing]:
        if not codes:
            return []
        with self._timers.borrow() as timer, suppress(DeadlinePassed, WorkerLost):
            limit = self._job_deadline(deadline + _GRACE, seconds + len(codes) * self._run_limit)
            return list(timer.ask("race", codes, seconds, deadline, deadline=limit))
        return []

    def _compile(
        self, candidate: Candidate, known: Set[str], cutoff: float, deadline: float
    ) -> Result | None:
        """Starts nothing after `cutoff`, since stopping a job at `deadline` costs a worker."""
        if time.monotonic() >= cutoff:
            return None
        limit = self._compile_limit
        with self._compilers.borrow() as compiler:
            try:
                result: Result = compiler.ask(
                    "compile", candidate, known, limit, deadline=self._job_deadline(deadline, limit)
                )[0]
            except DeadlinePassed:
                return None
            except WorkerLost as lost:
                wanted = {} if isinstance(candidate, Schedule) else candidate
                failed = Timing(fault=f"did not compile: {lost}")
                return Result(digest(repr(candidate)), None, wanted, wanted, timing=failed)
        return result

    def _time(self, result: Result, deadline: float) -> Result | None:
        if time.monotonic() + 3 * self._run_seconds >= deadline:
            return None
        with self._timers.borrow() as timer:
            try:
                limit = self._job_deadline(deadline + _GRACE, self._run_limit)
                timing = timer.ask("time", result.code, self._best, deadline, deadline=limit)
            except DeadlinePassed:
                return None
            except WorkerLost as lost:
                timing = Timing(fault=f"raised {lost.kind}: {lost}" if lost.kind else str(lost))
        self._best = min(self._best, timing.ratio)
        return replace(result, timing=timing)

    @staticmethod
    def _job_deadline(deadline: float, limit: float) -> float:
        return min(deadline, time.monotonic() + limit + _BACKSTOP)

    def close(self) -> None:
        workers = [*self._compilers.workers, *self._timers.workers]
        for worker in workers:
            worker.close()
        for pool in (self._compilers, self._timers):
            pool.threads.shutdown()
        for worker in workers:
            worker.stop()
        self._folder.cleanup()

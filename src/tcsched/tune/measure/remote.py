"""What runs on a Dask worker: a measurer for each run, so that no candidate can crash Dask."""

from __future__ import annotations

import threading
import time
from collections import deque
from functools import cache
from importlib.metadata import version
from typing import Any

from tcsched.errors import BackendError
from tcsched.hardware.host import MAX_THREADS, threads_up_to
from tcsched.targets import Target
from tcsched.tune.db.identity import Hardware
from tcsched.tune.measure.jobs import Result, Task, Verdict
from tcsched.tune.measure.local import LocalMeasurer, hardware_of

_IDLE_SECONDS = 600.0  # after which the run's client is taken to be gone
# Dask sets this for its own heap. It would make each call fault its temporaries in afresh.
_DASK_VARIABLES = ("MALLOC_TRIM_THRESHOLD_",)

Key = tuple[str, str]  # the name of a run, and the address of a worker


class Expired(BackendError):
    """The worker has no measurer for this run: it was idle for long, or was restarted."""


class _Session:
    def __init__(self, key: Key, task: Task, compilers: int) -> None:
        self.key, self.measurer = key, LocalMeasurer(task, compilers, _DASK_VARIABLES, _threads())
        self.default: Result | None = None
        self.expiry: threading.Timer | None = None

    def expire_in(self, seconds: float | None) -> None:
        if self.expiry is not None:
            self.expiry.cancel()
        if seconds is not None:
            self.expiry = threading.Timer(seconds, _close, [self.key])
            self.expiry.daemon = True
            self.expiry.start()


_sessions: dict[Key, _Session] = {}
_ended: deque[str] = deque(maxlen=1000)  # `end` can overtake a task that is still queued


@cache
def _threads() -> int:
    """Dask sets OMP_NUM_THREADS=1 for its many small tasks, but a timing has the whole machine."""
    return threads_up_to(MAX_THREADS)


def describe(target: Target) -> tuple[str, Hardware]:
    return version("tcsched"), hardware_of(target, _threads())


def perform(
    key: Key, setup: tuple[Task, int] | None, action: str, arguments: Any, seconds: float
) -> Any:
    """Runs a method of the run's measurer. Clocks differ, so the deadline is in `seconds`."""
    deadline = time.monotonic() + seconds
    if setup is not None and key not in _sessions and key[0] not in _ended:  # Dask may rerun a task
        _sessions[key] = _Session(key, *setup)
    if (session := _sessions.get(key)) is None:
        raise Expired("the run's measurer has expired")
    session.expire_in(None)
    try:
        session.default = session.default or session.measurer.baseline(deadline)
        if action == "baseline" or session.default is None:
            return session.default
        if session.default.audit is Verdict.WRONG:  # another worker had no time to see it
            return [session.default] if action == "measure" else []
        return list(getattr(session.measurer, action)(*arguments, deadline))
    finally:
        session.expire_in(_IDLE_SECONDS if key in _sessions else None)


def end(name: str) -> None:
    """Closes a run's measurers. There are several if Dask's workers share a process."""
    _ended.append(name)
    for key in [key for key in list(_sessions) if key[0] == name]:
        _close(key)


def _close(key: Key) -> None:
    if (session := _sessions.pop(key, None)) is not None:
        session.expire_in(None)
        session.measurer.close()

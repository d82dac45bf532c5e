"""A worker's limits: on time, on memory, on sharing a device, and on outliving the search."""

from __future__ import annotations

import fcntl
import math
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tcsched.tune.db.identity import digest
from tcsched.tune.db.locks import can_lock

CORES = "cpu"  # the name of the CPU among the devices, which compiling uses too
_WATCH_SECONDS = 0.25


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Ends the process when time is up. With no handler, the signal stops machine code too."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds if seconds < math.inf else 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def limit_resources(memory: int | None) -> None:
    """Leaves no core file, and runs out of memory before the user's process does."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may not have the file
            Path("/proc/self/oom_score_adj").write_text("1000")
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if memory is not None and (soft == resource.RLIM_INFINITY or memory < soft):
            resource.setrlimit(resource.RLIMIT_DATA, (memory, hard))


def lock_file(folder: Path, device: str) -> Path:
    return folder / f"tcsched-{os.geteuid()}-{digest(device)[:8]}.lock"


@contextmanager
def locked(device: str, *, alone: bool) -> Iterator[None]:
    """Holds the cores or a GPU against all of this user's tuners on the machine."""
    shared = Path(tempfile.gettempdir()).parent  # a worker's temporary folder is its run's own
    if not can_lock(path := lock_file(shared, device)):
        yield
        return
    handle = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
    finally:
        os.close(handle)


def watch_parent(parent: int, folder: str) -> None:
    """Waits for the search's process to die, and then exits, even in the middle of a job."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    clean_up_and_exit(folder)


def clean_up_and_exit(folder: str) -> None:
    """For when the search's process was killed, and so could not remove its folder."""
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # a worker leads a group, with the compilers it starts

"""Starts and drives a worker process. It is not forked, and never imports the user's script."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tcsched.hardware.host import allowed_cpus

# A worker outlasts a SIGTERM to a whole service or job, so as to tidy up when the search has gone.
_MAIN = """
import signal; signal.signal(signal.SIGTERM, lambda *_: None)
from tcsched.tune.measure.worker import main; main()
"""
_POLL_SECONDS = 3600.0  # poll takes no infinite time-out


class WorkerLost(Exception):
    """A job ended its worker. `kind` names the exception, if there was one."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class DeadlinePassed(Exception):
    """The deadline passed, or the measurer was closed."""


class Worker:
    """Starts a process when it has none. One thread at a time may `ask`, and any may `close`.

    The process imports `modules` at once, and keeps its kernel cache and other files in `folder`.
    """

    def __init__(
        self,
        role: Callable[[], tuple[type, tuple[Any, ...]]],
        environment: Mapping[str, str],
        folder: str,
        modules: Sequence[str],
    ) -> None:
        self._role, self._arguments = role, [str(os.getpid()), folder, *modules]
        self._environment = {**environment, "TCSCHED_CACHE_DIR": folder, "TMPDIR": folder}
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = self._ready = False

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise DeadlinePassed
            if self._process is not None:
                return
            paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
            environment = {**self._environment, "PYTHONPATH": os.pathsep.join(paths)}
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            ours, theirs = socket.socketpair()
            with ours, theirs:
                for end in (ours, theirs):
                    end.setblocking(True)  # whatever socket.setdefaulttimeout says
                # A session of its own keeps Ctrl-C from it, and lets us end what it starts.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), *self._arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    start_new_session=True,
                )
                self._channel, self._ready = Connection(ours.detach()), False
                if sys.platform == "linux":  # it has this thread's mask, which OpenMP may have cut
                    with suppress(OSError):  # it has already ended
                        os.sched_setaffinity(self._process.pid, allowed_cpus())

    def ask(self, action: str, *arguments: Any, deadline: float) -> Any:
        if self._process is not None and self._channel.poll():
            self.stop()  # it ended while idle, and that is no candidate's fault
        if time.monotonic() >= deadline:
            raise DeadlinePassed
        self.start()
        if not self._ready:
            self._exchange(self._role(), deadline)
            self._ready = True
        return self._exchange((action, arguments), deadline)

    def _exchange(self, message: Any, deadline: float) -> Any:
        try:
            self._channel.send(message)
            while not self._channel.poll(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)):
                if time.monotonic() >= deadline:
                    self.stop()
                    raise DeadlinePassed
            succeeded, answer = self._channel.recv()
        except (EOFError, OSError):
            reason = self.stop()
            raise (DeadlinePassed() if self._closed else WorkerLost(reason)) from None
        if not succeeded:
            self.stop()
            raise WorkerLost(answer[1], answer[0])
        return answer

    def stop(self) -> str:
        """Ends the process, and says what had happened to it."""
        with self._lock:
            if self._process is None:
                return ""
            self._kill()
            status, self._process = self._process.wait(), None
            self._channel.close()
            with self._log:
                self._log.seek(max(self._log.seek(0, os.SEEK_END) - 500, 0))
                said = self._log.read().decode(errors="replace").strip()
        if status == -signal.SIGALRM:
            return "took too long"
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"ended its process ({cause}) {said}".strip()

    def close(self) -> None:
        """Makes a thread that waits in `ask` give up. Follow it with `stop`."""
        with self._lock:
            self._closed = True
            self._kill()

    def _kill(self) -> None:
        # The process has not been waited for, so its number cannot have gone to another.
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):  # macOS: only a zombie is left
                os.killpg(self._process.pid, signal.SIGKILL)

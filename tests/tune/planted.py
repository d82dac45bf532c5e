"""A CPU target whose first candidates misbehave. Workers import this, so it stays light."""

import ctypes
import os
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tcsched.runtime.artifact import AS_DECLARED
from tcsched.support.timing import samples
from tcsched.targets.cpu import Cpu


@dataclass(frozen=True, kw_only=True)
class Planted(Cpu):
    """Each of `faults` goes to one candidate, and leaves a file in `folder` when it strikes."""

    name: str = "cpu"
    folder: Path
    faults: tuple[str, ...] = ()
    slow_default: bool = False
    patience: float = 0.5

    def compile(self, state, variant=AS_DECLARED):
        (self.folder / f"pid {os.getpid()}").touch()
        with self.logged("compile"):
            artifact = super().compile(state, variant)
        return replace(artifact, code=(artifact.code, self._fault_for(str(state.schedule))))

    def _fault_for(self, schedule):
        # The first schedule is the default. One that is compiled again is as it was.
        for fault in ("default", *FAULTS):
            if self.schedule_of(fault) == schedule:
                return FAULTS.get(fault) and fault
        for fault in ("default", *self.faults):
            try:
                with open(self.folder / f"planted {fault}", "x") as file:
                    file.write(schedule)
            except FileExistsError:
                continue
            victims = {"crash in the compiler": os.getpid(), "lose the Dask worker": os.getppid()}
            if fault in victims:
                (self.folder / f"struck {fault}").touch()
                os.kill(victims[fault], signal.SIGKILL)
            return FAULTS.get(fault) and fault
        return None

    def schedule_of(self, fault):
        path = self.folder / f"planted {fault}"
        return path.read_text() if path.exists() else None

    @contextmanager
    def logged(self, kind):
        start = time.monotonic()
        yield
        with open(self.folder / "log", "a") as log:
            print(kind, os.getppid(), start, time.monotonic(), file=log)

    def log(self):
        """Each compilation and timing: its kind, its worker's parent, its start and its end."""
        lines = map(str.split, (self.folder / "log").read_text().splitlines())
        return [(kind, int(parent), float(start), float(end)) for kind, parent, start, end in lines]

    def struck(self):
        return {path.name.removeprefix("struck ") for path in self.folder.glob("struck *")}

    def living(self):
        pids = [int(path.name.removeprefix("pid ")) for path in self.folder.glob("pid *")]
        assert pids
        return [pid for pid in pids if _lives(pid)]

    def load(self, artifact, recompile):
        (self.folder / f"pid {os.getpid()}").touch()
        code, fault = artifact.code
        _loaded.append(artifact.schedule)
        is_slow = self.slow_default and artifact.schedule == _loaded[0]
        seconds = 1e-6 if fault else 2e-3 if is_slow else 1e-3
        return PlantedExecutable(
            self, super().load(replace(artifact, code=code), recompile), fault, seconds
        )


@dataclass(frozen=True, kw_only=True)
class Miscompiling(Planted):
    """Schedules that print as one of `wrong` are fast and wrong, or with `invert` all others."""

    wrong: tuple[str, ...] = ()
    invert: bool = False

    def _fault_for(self, schedule):
        return "write half" if (schedule in self.wrong) != self.invert else None


def _lives(pid):
    """An orphan that has ended stays a zombie where nothing reaps it, as in some containers."""
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


_loaded = []  # the schedules that this process has loaded, the default first


class PlantedExecutable:
    def __init__(self, target, right, fault, seconds):
        self.target, self.right, self.fault, self.seconds = target, right, fault, seconds

    def call(self, inputs, named, outputs):
        def right(inputs, outputs):
            self.right.call(inputs, named, outputs)

        if self.fault is None:
            return right(inputs, outputs)
        (self.target.folder / f"struck {self.fault}").touch()
        return FAULTS[self.fault](right, inputs, outputs)

    def timer(self, inputs, named, scratch):
        """Times are made up, so that who should win does not depend on the machine's load."""

        def timed(_):
            with self.target.logged("time"):
                samples(lambda: self.call(inputs, named, scratch), 0.002)
            return [self.seconds]

        return timed


def hang(right, inputs, outputs):
    while True:
        ctypes.PyDLL(None).sleep(60)  # in C and with the GIL, which is the worst case


def spin(right, inputs, outputs):
    while True:
        ctypes.CDLL(None).sleep(60)  # without the GIL, as kernels run


def crash(right, inputs, outputs):
    ctypes.string_at(0)


def blow_up(right, inputs, outputs):
    np.empty(1 << 33, np.uint8)  # untouched, so it costs nothing if the limit is missing
    right(inputs, outputs)


def write_half(right, inputs, outputs):
    spare = (outputs[0].copy(),)
    right(inputs, spare)
    outputs[0][: len(spare[0]) // 2] = spare[0][: len(spare[0]) // 2]


FAULTS = {"hang": hang, "spin": spin, "crash": crash, "blow up": blow_up, "write half": write_half}

"""A CPU harness whose first candidates misbehave. Workers import this, so it stays light."""

import ctypes
import os
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tcsched.tune.measure.harness import Cpu, CpuRig


@dataclass(frozen=True)
class Planted(Cpu):
    """Each of `faults` goes to one candidate, and leaves a file in `folder` when it strikes."""

    folder: Path
    faults: tuple[str, ...] = ()
    slow_default: bool = False
    patience = 0.5

    def compile(self, nest, hardware, *, strict):
        (self.folder / f"pid {os.getpid()}").touch()
        with self.logged("compile"):
            code = super().compile(nest, hardware, strict=strict)
        if not strict:
            return code, self._earlier_fault(nest)
        for fault in self.faults:
            try:
                with open(self.folder / f"planted {fault}", "x") as file:
                    file.write(str(nest.schedule))
            except FileExistsError:
                continue
            victims = {"crash in the compiler": os.getpid(), "lose the Dask worker": os.getppid()}
            if fault in victims:
                (self.folder / f"struck {fault}").touch()
                os.kill(victims[fault], signal.SIGKILL)
            return code, fault
        return code, None

    def _earlier_fault(self, nest):
        """A finalist is compiled again, and is as bad as it was."""
        return next((f for f in FAULTS if self.schedule_of(f) == str(nest.schedule)), None)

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

    def rig(self, program, inputs, sizes):
        (self.folder / f"pid {os.getpid()}").touch()
        return PlantedRig(self, program, inputs, sizes)


@dataclass(frozen=True)
class Miscompiling(Planted):
    """Schedules that print as one of `wrong` are fast and wrong, or with `invert` all others."""

    wrong: tuple[str, ...] = ()
    invert: bool = False

    def compile(self, nest, hardware, *, strict):
        is_wrong = (str(nest.schedule) in self.wrong) != self.invert
        return Cpu().compile(nest, hardware, strict=strict), "write half" if is_wrong else None


def _lives(pid):
    """An orphan that has ended stays a zombie where nothing reaps it, as in some containers."""
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


class PlantedRig(CpuRig):
    def __init__(self, harness, *arguments):
        super().__init__(*arguments)
        self.harness, self.default = harness, None

    def load(self, code):
        module, fault = code
        right = super().load(module)

        def kernel(inputs, outputs):
            if fault is None:
                return right(inputs, outputs)
            (self.harness.folder / f"struck {fault}").touch()
            return FAULTS[fault](right, inputs, outputs)

        kernel.fault = fault
        self.default = self.default or kernel
        return kernel

    def sample(self, kernel, window):
        """Times are made up, so that who should win does not depend on the machine's load."""
        with self.harness.logged("time"):
            super().sample(kernel, 0.002)
        if kernel.fault:
            return 1e-6
        return 2e-3 if kernel is self.default and self.harness.slow_default else 1e-3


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

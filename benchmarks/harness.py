"""Times calls in processes that take turns, so that no idle thread pool spins beside another."""

import multiprocessing
import os
import platform
import signal
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from tcsched.hardware.host import host
from tcsched.support.timing import samples

ROUNDS, ROUND_SECONDS = 5, 0.08

SETTINGS = {
    # glibc's heap serves every size and keeps its pages, so page faults favour nobody.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(8 << 30),
    # Otherwise torch.compile starts processes of its own, which would not be stopped.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# These override OpenBLAS's choice of kernels for the CPU.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")

# In a worker: the call that is being measured, with its arguments bound.
current = None


def median_seconds(call):
    (first,) = samples(call)  # wakes the threads and refills the caches
    return first if first > 2 * ROUND_SECONDS else statistics.median(samples(call, ROUND_SECONDS))


def one_round():
    return median_seconds(current)


def take_turns(workers, rounds=ROUNDS):
    """The best round's median of each worker's current call. `workers` goes by name."""
    times = [{name: workers[name].run(one_round) for name in workers} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in workers}


class Worker(ProcessPoolExecutor):
    """One process with these environment variables, which runs only during `run`."""

    def __init__(self, **variables):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.pid = self.submit(os.getpid).result()
        self.run(set_variables, variables)

    def send_signal(self, number):
        with suppress(ProcessLookupError):  # the executor reports a death itself
            os.kill(self.pid, number)

    def run(self, function, *arguments):
        self.send_signal(signal.SIGCONT)
        try:
            return self.submit(function, *arguments).result()
        finally:
            self.send_signal(signal.SIGSTOP)

    def __exit__(self, *exception):
        self.send_signal(signal.SIGCONT)
        return super().__exit__(*exception)


def set_variables(variables):
    os.environ.update(variables)


@contextmanager
def fair_conditions():
    """Workers that start inside get the same allocator settings and an empty kernel cache."""
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.update(SETTINGS, TCSCHED_CACHE_DIR=empty_cache)
        for name in UNSET:
            os.environ.pop(name, None)
        yield


def run_main(main):
    # Unwinds the stack, so that no stopped process is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())


def describe_system(*packages):
    info, machine = Path("/proc/cpuinfo"), host()
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(models, platform.machine())} ({machine.target.cpu}), {machine.threads} threads, "
        f"{machine.l2 >> 10} KiB of L2 a core, {machine.l3 >> 20} MiB of L3, "
        f"{platform.system()}, Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in ("tcsched", "llvmlite", *packages))
    )


def choose(parser, operators, names):
    """The operators that have one of these names or groups; all of them, if there is no name."""
    known = dict.fromkeys([each.group for each in operators] + [each.name for each in operators])
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}")
    return [each for each in operators if not names or {each.name, each.group} & set(names)]

"""Times tcsched's default schedules beside NumPy and, if installed, PyTorch and torch.compile.

Each contender has a process of its own, which is stopped while another works, because idle
thread pools spin. They take turns for several rounds, and a time is the best round's median.
Every call allocates its result, and every result is checked against the reference.
A ratio is the fastest peer's time over tcsched's: above 1, tcsched is faster.
"""

import argparse
import multiprocessing
import os
import platform
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.operators import OPERATORS, Operator
from benchmarks.peers import mismatch, numpy_spellings, torch_spellings

OURS, NUMPY, EAGER, COMPILED = "tcsched", "NumPy", "PyTorch", "torch.compile"
ROUNDS, ROUND_SECONDS = 5, 0.08

# Next to no work, so its time is that of the call itself.
TINY = Operator(
    "add_4x4",
    "overhead",
    "def add(float(M,N) A, float(M,N) B) -> (C) { C(m,n) = A(m,n) + B(m,n) }",
    lambda a, b: a + b,
    lambda *shape: [shape, shape],
    ((4, 4),) * 3,
)
BY_NAME = {operator.name: operator for operator in (*OPERATORS, TINY)}

SETTINGS = {
    # glibc's heap serves every size and keeps its pages, so page faults favour nobody.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(8 << 30),
    # Otherwise torch.compile starts processes of its own, which would not be stopped.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# These override OpenBLAS's choice of kernels for the CPU.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")

# In a contender's process: the call that is being measured, with its arguments bound.
current = None


def bind(contender, operator, inputs):
    """A call that takes no arguments, or None if the contender has no spelling."""
    if contender == OURS:
        import tcsched

        return partial(tcsched.define(operator.source), *inputs)
    spellings = numpy_spellings() if contender == NUMPY else torch_spellings()
    function = TINY.reference if operator is TINY else spellings.get(operator.name)
    if contender == NUMPY:
        return function and partial(function, *inputs)
    import torch

    if contender == COMPILED:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return partial(function, *map(torch.from_numpy, inputs))


def first_call(contender, name, expected):
    """Makes that operator the current one, and returns its seconds and any mismatch.

    Returns None if the contender has no spelling for it.
    """
    global current
    inputs = BY_NAME[name].inputs("full")
    current = bind(contender, BY_NAME[name], inputs)
    if current is None:
        return None
    start = time.perf_counter()
    result = current()
    return time.perf_counter() - start, mismatch(np.asarray(result), inputs, expected)


def reference(name):
    operator = BY_NAME[name]
    return operator.expected(operator.inputs("full"))


def one_round(batch):
    """The median time of a call, from samples of `batch` calls each."""
    call, calls, samples = current, range(batch), []
    call()  # wakes the threads and refills the caches
    deadline = time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline or not samples:
        for _ in calls:
            call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) / batch


class Worker(ProcessPoolExecutor):
    """One process, which runs only during `run`."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.pid = self.submit(os.getpid).result()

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


@dataclass
class Row:
    """One operator's figures, by contender. A contender that failed has no time."""

    operator: Operator
    seconds: dict = field(default_factory=dict)
    first_calls: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)

    @property
    def ratio(self):
        peers = [seconds for contender, seconds in self.seconds.items() if contender != OURS]
        return min(peers) / self.seconds[OURS] if peers and OURS in self.seconds else None

    def cell(self, contender, unit, decimals=3):
        if contender in self.failures:
            return "FAILED"
        seconds = self.seconds.get(contender)
        return figure(seconds and seconds / unit, decimals)


def measure(operator, workers, referee, batch=1):
    row, expected = Row(operator), referee.run(reference, operator.name)
    for contender, worker in workers.items():
        try:
            outcome = worker.run(first_call, contender, operator.name, expected)
        except BrokenExecutor:
            sys.exit(f"{operator.name}: the process of {contender} died")
        except Exception as error:
            row.failures[contender] = f"raised {error!r}"
            continue
        match outcome:
            case seconds, None:
                row.first_calls[contender] = seconds
            case _, problem:
                row.failures[contender] = problem
    rounds = [
        {contender: workers[contender].run(one_round, batch) for contender in row.first_calls}
        for _ in range(ROUNDS)
    ]
    row.seconds = {who: min(times[who] for times in rounds) for who in row.first_calls}
    return row


def figure(number, decimals=2):
    return "-" if number is None else f"{number:.{decimals}f}"


def print_cells(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*titles):
    print_cells(*titles)
    print_cells("---", *["---:"] * (len(titles) - 1))


def print_groups(rows):
    print_heading("group", "operators", "geometric mean of ratios", "worst ratio")
    rated = [row for row in rows if row.ratio is not None]
    for group in dict.fromkeys(row.operator.group for row in rated):
        ratios = {row.operator.name: row.ratio for row in rated if row.operator.group == group}
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print_cells(group, str(len(ratios)), figure(mean), f"{figure(ratios[worst])} ({worst})")


def describe_system(contenders):
    from tcsched.runtime.machine import host

    info, machine = Path("/proc/cpuinfo"), host()
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    packages = ["tcsched", "llvmlite", "numpy"] + ["torch"] * (EAGER in contenders)
    return (
        f"{next(models, platform.machine())} ({machine.target.cpu}), {machine.threads} threads, "
        f"{platform.system()}, Python {platform.python_version()}, "
        + ", ".join(f"{package} {version(package)}" for package in packages)
    )


def report(operators, workers, referee):
    """Prints the figures as they come. Returns every row."""
    # This goes first, so that no operator's first call pays for loading LLVM.
    tiny, rows = measure(TINY, workers, referee, batch=100), []
    print_heading("operator", *[f"{name}, ms" for name in workers], "ratio", "first call, s")
    for operator in operators:
        rows.append(row := measure(operator, workers, referee))
        times = [row.cell(contender, 1e-3) for contender in workers]
        print_cells(operator.name, *times, figure(row.ratio), figure(row.first_calls.get(OURS)))
    print()
    print_groups(rows)
    times = ", ".join(f"{contender} {tiny.cell(contender, 1e-6, 1)}" for contender in workers)
    print(f"\nA repeated call that adds two 4x4 arrays, in microseconds: {times}.")
    print(f"Its first call, which also loads LLVM: {figure(tiny.first_calls.get(OURS))} s.")
    print(f"\n{describe_system(workers)}.")
    return [tiny, *rows]


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("names", nargs="*", help="operators or groups (default: all)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args(arguments)

    known = dict.fromkeys([each.group for each in OPERATORS] + [each.name for each in OPERATORS])
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}")
    wanted = set(options.names or known)
    operators = [each for each in OPERATORS if wanted & {each.name, each.group}]
    contenders = [OURS, NUMPY]
    if find_spec("torch"):
        contenders += [EAGER] if options.no_compile else [EAGER, COMPILED]

    with ExitStack() as stack:
        empty_cache = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(SETTINGS, TCSCHED_CACHE_DIR=empty_cache)
        for name in UNSET:
            os.environ.pop(name, None)
        workers = {contender: stack.enter_context(Worker()) for contender in contenders}
        rows = report(operators, workers, referee=stack.enter_context(Worker()))

    for row in rows:
        for contender, problem in row.failures.items():
            print(f"{row.operator.name}: {contender} {problem}", file=sys.stderr)
    return int(any(row.failures for row in rows))


if __name__ == "__main__":
    # Unwinds the stack, so that no stopped process is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())

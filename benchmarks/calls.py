"""What a call costs beside its kernel: `python -m benchmarks.calls [PART ...]`.

first        import, define and the first call of each operator, in new processes
tiny         repeated calls on tiny arrays; this and the next need PyTorch
alternation  calls that take turns with PyTorch's
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.support.timing import samples

ADD = "def add(float(M,N) A, float(M,N) B) -> (Y) { Y(i,j) = A(i,j) + B(i,j) }"
PRODUCT = "def mm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"


class Processes:
    """Runs first_call.py, with the bytecode that an installed package would have."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.warm_up = self.job("warm up", PRODUCT, [np.ones((200, 200), np.float32)] * 2)
        self.run("warm up", self.warm_up)

    def job(self, name, source, inputs):
        files = [str(self.folder / f"{name}{number}.npy") for number in range(len(inputs))]
        for file, array in zip(files, inputs, strict=True):
            np.save(file, array)
        return source, files

    def run(self, cache, *jobs):
        environment = os.environ | {
            "TCSCHED_CACHE_DIR": str(self.folder / cache),
            "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        script = Path(__file__).with_name("first_call.py")
        command = [sys.executable, "-P", script, json.dumps(jobs)]
        return json.loads(subprocess.check_output(command, env=environment))


def first_calls(operators=OPERATORS, scale="full"):
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(folder)
        jobs = {x.name: processes.job(x.name, x.source, x.inputs(scale)) for x in operators}
        running = processes.run("running", processes.warm_up, *jobs.values())[1:]
        cold = [processes.run(name, job)[0] for name, job in jobs.items()]
        warm = [processes.run(name, job)[0] for name, job in jobs.items()]

    def show(label, rows, *parts):
        times = [1e3 * sum(row[part] for part in parts) for row in rows]
        worst = list(jobs)[np.argmax(times)] if "define" in parts or "first" in parts else ""
        print(f"{label:<42}{np.median(times):10.1f}{max(times):10.1f}  {worst}".rstrip())

    print(f"{'First calls, in milliseconds':<42}{'median':>10}{'worst':>10}")
    show("import numpy", warm, "numpy")
    show("import tcsched, after that", warm, "import")
    for title, rows in [
        ("Empty cache, compiler already loaded", running),
        ("Empty cache, new process", cold),
        ("Warm cache, new process", warm),
    ]:
        print(title)
        show("  define", rows, "define")
        show("  first call", rows, "first")
        show("  both", rows, "define", "first")
    beside = [{"first": row["define"] + row["first"] - row["again"]} for row in warm]
    show("  both, less the second call", beside, "first")


def report(calls, number, rounds=100):
    """Prints the best of several interleaved rounds, in microseconds."""
    best = dict.fromkeys(calls, np.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            best[name] = min(best[name], timeit.timeit(call, number=number) / number)
    for name, seconds in best.items():
        print(f"{name:<42}{seconds * 1e6:10.1f}")


def tiny_calls():
    import torch

    print(f"{'Repeated calls':<40}microseconds")
    add, a, out = tc.define(ADD), np.ones((4, 4), np.float32), np.empty((4, 4), np.float32)
    t, into = torch.ones(4, 4), torch.empty(4, 4)
    varying, rows = tc.define(ADD, dynamic=("M",)), np.ones((10_000, 4), np.float32)
    sizes = iter(range(2, 10_000))
    calls = {
        "4x4 add, NumPy arrays": lambda: add(a, a),
        "  with outputs=": lambda: add(a, a, outputs=out),
        "  np.add": lambda: np.add(a, a),
        "4x4 add, tensors": lambda: add(t, t),
        "  with outputs= too": lambda: add(t, t, outputs=into),
        "  torch.add": lambda: torch.add(t, t),
        "4x4 tc.einsum": lambda: tc.einsum("ij,ij->ij", a, a),
    }
    report(calls, 200, rounds=200)
    report({"a dynamic size's first call": lambda: varying(x := rows[: next(sizes)], x)}, 10)


def alternation():
    """Each library's threads may still be spinning when the other's start."""
    import torch

    product, a, t = tc.define(PRODUCT), torch.ones(256, 256), torch.rand(1 << 20)
    result, sines = product(a, a), torch.sin(t)
    calls = {
        "256x256 product": lambda: product(a, a, outputs=result),
        "torch.sin": lambda: torch.sin(t, out=sines),
    }
    times = {(name, how): [] for name in calls for how in ("alone", "alternating")}
    for _ in range(5):
        for names in [*([name] for name in calls), [*calls]]:
            time.sleep(0.05)
            for name in names * 100:
                how = "alone" if len(names) == 1 else "alternating"
                times[name, how] += samples(calls[name])
    for (name, how), seconds in times.items():
        median, tail = np.percentile(seconds, [50, 95]) * 1e6
        print(f"{f'{name}, {how}':<42}{median:10.1f}   95th percentile {tail:.1f}")


def main():
    parts = {"first": first_calls, "tiny": tiny_calls, "alternation": alternation}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()

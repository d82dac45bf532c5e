"""Measures the autotuner. Each command prints its figures, and uses a database of its own.

rate     candidates compiled and run a second, and how well budgets are kept
sizes    a tuned tensordot schedule at other sizes
predict  predicted schedules for 12 matrix products, after tuning 12 others
model    the learned search, with a third of the trials, against random search
gain     each operator's tuned schedule against its default

Schedules are compared here, in turns, and not by the tuner's own timings.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import count

import numpy as np

import tcsched as tc
from benchmarks.operators import OPERATORS, normal
from benchmarks.peers import mismatch
from tcsched.support.timing import samples

BY_NAME = {operator.name: operator for operator in OPERATORS}
MATMUL = "def mm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"
ROUNDS, ROUND_SECONDS = 15, 0.03

# M, K, N. The unseen ones were drawn up with the others, before any was run.
TUNED = [
    *[(48, 48, 48), (128, 128, 128), (256, 256, 256), (512, 512, 512), (1000, 1000, 1000)],
    *[(16, 1024, 1024), (1024, 1024, 16), (1024, 32, 1024), (64, 4096, 64)],
    *[(2048, 256, 128), (100, 300, 2000), (333, 777, 111)],
]
UNSEEN = [
    *[(72, 72, 72), (160, 160, 160), (384, 384, 384), (768, 768, 768), (250, 130, 190)],
    *[(24, 768, 1500), (1500, 700, 24), (800, 48, 1200), (96, 3000, 48)],
    *[(1500, 200, 200), (70, 500, 1400), (555, 444, 222)],
]
TENSORDOT = [
    [(32, 8, 16, 17, 25), (32, 16, 2, 17, 25)],
    [(4, 9, 7, 16, 14), (4, 7, 3, 16, 14)],
    [(8, 5, 11, 10, 10), (8, 11, 16, 10, 10)],
]
_databases = count()


def new_database():
    return os.path.join(os.environ["TCSCHED_CACHE_DIR"], f"run{next(_databases)}")


def tune(op, inputs, **settings):
    """A schedule tuned from nothing, and the number of trials."""
    cache = new_database()
    best = op.autotune(*inputs, cache=cache, progress=False, **settings)
    return best, sum(entry.trials for entry in tc.Database(cache).entries())


def compare(op, inputs, *schedules):
    """The seconds of a call with each schedule, None being the default. Equal ones time alike."""
    kernels = [op.compile(*inputs, schedule=schedule, cache=False) for schedule in schedules]
    calls = {kernel.schedule: partial(kernel, *inputs) for kernel in kernels}
    times = {schedule: [] for schedule in calls}
    for _ in range(ROUNDS):
        for schedule, call in calls.items():
            call()
            times[schedule].append(statistics.median(samples(call, ROUND_SECONDS)))
    return [statistics.median(times[kernel.schedule]) for kernel in kernels]


def table(*columns):
    print(f"| {' | '.join(columns)} |\n| --- |{' ---: |' * (len(columns) - 1)}", flush=True)


def row(*cells):
    shown = [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(shown)} |", flush=True)


def draw(*shapes):
    return normal(np.random.default_rng(0), shapes)


def rate(arguments):
    op, inputs = tc.define(MATMUL), draw((256, 256), (256, 256))
    table("budget, s", "taken, s", "candidates", "a second")
    for budget in [arguments.budget] if arguments.budget else [10, 3, 30]:
        start = time.perf_counter()
        _, trials = tune(op, inputs, budget=budget)
        taken = time.perf_counter() - start
        row(budget, taken, trials, trials / taken)


def sizes(arguments):
    operator, budget = BY_NAME["tensordot"], arguments.budget or 15
    op = tc.define(operator.source)
    moved, _ = tune(op, TENSORDOT[0], budget=budget)
    table("shapes", "result", "default, us", "moved, us", "tuned here, us")
    for shapes in TENSORDOT:
        inputs = draw(*shapes)
        fault = mismatch(op(*inputs, schedule=moved), inputs, operator.expected(inputs))
        own = moved if shapes is TENSORDOT[0] else tune(op, inputs, budget=budget)[0]
        times = compare(op, inputs, None, moved, own)
        row(" x ".join(map(str, shapes)), fault or "right", *(1e6 * each for each in times))


def predict(arguments):
    op, cache, budget = tc.define(MATMUL), new_database(), arguments.budget or 15
    for m, k, n in TUNED:
        op.autotune((m, k), (k, n), cache=cache, budget=budget, progress=False)
    op, shares = tc.define(MATMUL), []
    table("M, K, N", "tuned, ms", "predicted, share of its speed", "default, share of its speed")
    for m, k, n in UNSEEN:
        inputs = draw((m, k), (k, n))
        predicted = op.compile(*inputs, cache=cache).schedule
        own, _ = tune(tc.define(MATMUL), inputs, budget=budget)
        tuned, *others = compare(tc.define(MATMUL), inputs, own, predicted, None)
        shares.append([tuned / other for other in others])
        row(f"{m}, {k}, {n}", 1e3 * tuned, *shares[-1])
    row("geometric mean", "", *map(statistics.geometric_mean, zip(*shares, strict=True)))


def model(arguments):
    names = arguments.operators or ["gemm_skinny", "conv_bias", "attention", "local_conv"]
    table("operator", "random: trials", "speedup", "learned: trials", "speedup", "learned / random")
    ratios = []
    for name in names:
        op, inputs = partial(tc.define, BY_NAME[name].source), BY_NAME[name].inputs("full")
        blind, trials = tune(op(), inputs, strategy="random", budget=arguments.budget or 60)
        generations = max(round(trials / 3 / 12), 1)
        size = max((trials // 3 - 1) // generations, 1)  # the default schedule is a trial too
        learned, fewer = tune(op(), inputs, generations=generations, pop_size=size)
        default, slow, fast = compare(op(), inputs, None, blind, learned)
        ratios.append(slow / fast)
        row(name, trials, default / slow, fewer, default / fast, ratios[-1])
    row("geometric mean", "", "", "", "", statistics.geometric_mean(ratios))


def gain(arguments):
    table("operator", "trials", "default, ms", "tuned, ms", "speedup")
    gains = []
    for name in arguments.operators or BY_NAME:
        op, inputs = partial(tc.define, BY_NAME[name].source), BY_NAME[name].inputs("full")
        best, trials = tune(op(), inputs, budget=arguments.budget or 30)
        default, tuned = compare(op(), inputs, None, best)
        gains.append(default / tuned)
        row(name, trials, 1e3 * default, 1e3 * tuned, gains[-1])
    row("geometric mean", "", "", "", statistics.geometric_mean(gains))
    row("worst", "", "", "", min(gains))


def main(argv=None):
    commands = {command.__name__: command for command in (rate, sizes, predict, model, gain)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("operators", nargs="*", help="for model and gain")
    parser.add_argument("--budget", type=float, help="seconds for each tuning run")
    arguments = parser.parse_intermixed_args(argv)
    if unknown := [name for name in arguments.operators if name not in BY_NAME]:
        parser.error(f"unknown: {', '.join(unknown)}. The operators are {', '.join(BY_NAME)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TCSCHED_CACHE_DIR"] = folder
        commands[arguments.command](arguments)


if __name__ == "__main__":
    main()

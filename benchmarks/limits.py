"""What the limits cost, each case in a new process: `python -m benchmarks.limits [PART ...]`.

refusals  processor time and peak memory of the refusal just past each limit
below     the same for compiling what is just inside a limit
long      processor time for programs of 20 and of 200 statements

The exit status is 1 if a refusal takes over 2 s or 1 GiB, or a ratio is over 15.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import tcsched as tc
from tcsched.frontend.tc import limits as source_limits
from tcsched.loopnest import limits

SECONDS, MEBIBYTES, RATIO = 2, 1024, 15
CHAINS = {
    "pointwise": ("{new}(i,j) = 1.01 * {old}(i,j) + 1", 512),
    "stencils": ("{new}(i,j) = {old}(i,j) + {old}(i + 1,j) + {old}(i,j + 1)", 1024),
    "reductions": ("{new}(i) +=! T0(i,j) * {old_vector}", 512),
    "products": ("{new}(i,j) +=! {old}(i,k) * T0(k,j)", 128),
}


def formula(text):
    return f"def f(float(N) X) -> (Y) {{ Y(i) = {text} }}"


def chain(statement, count):
    lines = [
        statement.format(old=f"T{n}", new=f"T{n + 1}", old_vector=f"T{n}(j)" if n else "2")
        for n in range(count)
    ]
    return f"def chain(float(N,N) T0) -> (T{count}) {{ {' '.join(lines)} }}"


def of_rank(rank):
    indices = ",".join(f"i{n}" for n in range(rank))
    return f"def f(float({indices.upper()}) X) -> (Y) {{ Y({indices}) = 2 * X({indices}) }}"


def nest_of(*shape):
    return tc.define(of_rank(len(shape))).loop_nest(shape)


def document(steps):
    return json.dumps({"format": "tcsched.schedule", "version": 1, "steps": steps})


def repeating(step, *shape, most=1000):
    """A job that takes a step again and again. The timer restarts, so only the last counts."""

    def job(restart):
        nest = nest_of(*shape)
        for number in range(most):
            restart()
            step(nest, number)
        return nest

    return job


def given(make, use):
    def job(restart):
        made = make()
        restart()
        return use(made)

    return job


def deeper(nest, _):
    nest.split(nest.loops[0], 1)


def masked(nest, number):
    nest.split(nest.loops[-1], 900 - 13 * number)


def tailed(nest, number):
    nest.split_with_tail(f"Y.i{number}", 2)


def shuffled(nest, number):
    nest.split(nest.loops[0], (3, 5, 7, 11)[number % 4])
    nest.reorder(*nest.loops[::-1]).fuse(*nest.loops)


def rejoined(nest, _):
    nest.split(nest.loops[0], 2).fuse(*nest.loops)


def unrolled(nest, number):
    nest.unroll(nest.loops[number])


def stored(make):
    return given(make, tc.Schedule.from_json)


def source(make):
    return given(make, tc.define)


UNROLL = {"primitive": "unroll", "args": ["Y.i0"], "options": {}}
REFUSALS = {
    "source: size": source(lambda: formula(" + ".join(["X(i)"] * 3_000_000))),
    "source: statements": source(
        lambda: chain(CHAINS["pointwise"][0], source_limits.STATEMENTS + 1)
    ),
    "source: nesting": source(lambda: formula("exp(" * 15_000 + "X(i)" + ")" * 15_000)),
    "source: rank": source(lambda: of_rank(source_limits.RANK + 1)),
    "JSON: size": stored(lambda: " " * (limits.MAX_JSON_CHARACTERS + 1)),
    "JSON: nesting": stored(lambda: "[" * limits.MAX_JSON_CHARACTERS),
    "JSON: many lists": stored(lambda: document([[]] * (limits.MAX_JSON_CHARACTERS // 4 - 99))),
    "JSON: steps": stored(lambda: document([UNROLL] * (limits.MAX_STEPS + 1))),
    "factor": given(partial(nest_of, 9), lambda nest: nest.split("Y.i0", limits.MAX_FACTOR + 1)),
    "unrolling": repeating(unrolled, 64, 65),
    "unrolling, for the CPU": given(lambda: nest_of(1025).unroll("Y.i0"), tc.build),
    "depth": repeating(deeper, 1),
    "masks": repeating(masked, 1000),
    "names": repeating(rejoined, 1000),
    "local buffer": given(
        partial(nest_of, 2**21, 2**20),
        lambda nest: nest.cache_read("X", layout=[(0, 2**21), (1, 2**20), 0, 1]),
    ),
    "tails": repeating(tailed, *[3] * 12),
    "solver effort": repeating(shuffled, 1000),
}


def compiled(job):
    def whole(restart):
        nest = job(restart)
        restart()
        tc.build(nest)

    return whole


BELOW = {
    "1,024 unrolled statements": compiled(repeating(unrolled, 32, 32, most=2)),
    "64 loops deep": compiled(repeating(deeper, 1, most=limits.MAX_DEPTH - 1)),
    "8 masks": compiled(repeating(masked, 1000, most=limits.MAX_MASKS)),
    "6 tails": compiled(repeating(tailed, *[3] * 6, most=6)),
    "20,000 steps, loaded and taken": given(
        lambda: document([UNROLL] * limits.MAX_STEPS),
        lambda text: tc.build(nest_of(4).apply(tc.Schedule.from_json(text))),
    ),
}


def long_program(name, count):
    statement, size = CHAINS[name]
    array = np.zeros((size, size), np.float32)
    return given(lambda: chain(statement, count), lambda text: tc.define(text).compile(array))


def measure(find_job, *arguments):
    """Processor seconds, peak MiB, and the refusal's reason if there is one."""
    product = tc.define(chain(CHAINS["products"][0], 1))
    product.compile((99, 99))  # loads the compiler
    starts, reason = [], None
    try:
        find_job(*arguments)(lambda: starts.append(time.process_time()))
    except tc.Error as error:
        lines = str(error).splitlines()
        reason = next((x.partition(":")[2].strip() for x in lines if "reason:" in x), lines[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        time.process_time() - starts[-1],
        peak / (2**20 if sys.platform == "darwin" else 2**10),
        reason,
    )


def job_named(name):
    return (REFUSALS | BELOW)[name]


def in_new_process(find_job, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TCSCHED_CACHE_DIR"] = folder
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, find_job, *arguments).result()


def table(title, jobs, is_met):
    print(f"{title:<32}{'seconds':>8}{'MiB':>6}")
    met = True
    for name in jobs:
        seconds, peak, reason = in_new_process(job_named, name)
        met &= is_met(seconds, peak, reason)
        print(f"{name:<32}{seconds:8.2f}{peak:6.0f}  {(reason or '')[:70]}".rstrip(), flush=True)
    return met


def refusals():
    return table(
        "Refusals", REFUSALS, lambda s, peak, why: bool(why) and s <= SECONDS and peak <= MEBIBYTES
    )


def below():
    return table("Compiled", BELOW, lambda _, __, reason: reason is None)


def long_programs():
    print(f"{'Define and compile, in seconds':<32}{'20':>8}{'200':>8}{'ratio':>8}")
    ratios = []
    for name in CHAINS:
        rows = [in_new_process(long_program, name, count) for count in (20, 200)]
        if reason := rows[0][2] or rows[1][2]:
            sys.exit(reason)
        (short, *_), (long, *_) = rows
        ratios.append(long / short)
        print(f"{name:<32}{short:8.2f}{long:8.2f}{ratios[-1]:8.1f}", flush=True)
    return max(ratios) <= RATIO


def main():
    parts = {"refusals": refusals, "below": below, "long": long_programs}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    results = [parts[name]() for name in names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()

"""Measures the relative error of long float32 sums, over the CPU schedule space.

    python -m benchmarks.sums [--terms N] [--points N] [--threads N ...] [NAME ...]
    python -m benchmarks.sums --scatters [NAME ...]

The second form gives the error and the time of scatters, with and without their `widen` step.
Every term is the same number, which is the hard case: its roundings do not cancel. The tests use
the functions of this file too.
"""

import argparse
import math
import random
import re
import sys
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import tcsched as tc
from tcsched.autoschedule.builder import Decisions
from tcsched.autoschedule.default import apply_decisions
from tcsched.hardware.host import host
from tcsched.loopnest.nest import state_of
from tcsched.support.timing import samples

BOUND = 1e-4
TERM = 0.123  # with 0.1, sums of 2,000 terms would be whole numbers, which add exactly


class Case(NamedTuple):
    """Each result is the sum of so many `terms`, each the product of `factors` times TERM."""

    source: str
    inputs: list
    terms: int
    factors: int = 1


@cache
def _pool(count, dtype):
    return np.full(count, TERM, dtype)


def cases(n):
    """Sums that read about `n` elements."""

    def full(*shape, dtype=np.float32):
        return _pool(n, dtype)[: math.prod(shape)].reshape(shape)

    def repeated(*shape):
        return np.broadcast_to(np.float32(TERM), shape)

    def total(*shape):
        sizes, axes = ",".join("ABCD"[: len(shape)]), ",".join("abcd"[: len(shape)])
        return Case(f"(float({sizes}) X) -> s {{ s +=! X({axes}) }}", [full(*shape)], n)

    line, side = "(float(N) X) -> s { s +=! X(i) }", 10 ** (len(str(n)) // 2)
    rows = "(float(M,K) X) -> Y { Y(m) +=! X(m,k) }"
    columns = "(float(K,N) X) -> Y { Y(n) +=! X(k,n) }"
    product = "(float(M,K) A, float(K,N) B) -> C { C(m,n) +=! A(m,k) * B(k,n) }"
    k = n // 20
    return {
        "line": total(n),
        "strided": Case(line, [full(n)[::2]], n // 2),
        "reversed": Case(line, [full(n)[::-1]], n),
        "broadcast": Case(line, [repeated(n)], n),
        "half": Case("(half(N) X) -> s { s +=! float(X(i)) }", [full(n, dtype=np.float16)], n),
        "onto": Case("(float(N) X) -> s { s = X(0)  s += X(i) }", [full(n)], n + 1),
        "rows": Case(rows, [full(2, n // 2)], n // 2),
        "turned_rows": Case(rows, [full(n // 4, 4).T], n // 4),
        "column": Case(columns, [full(n, 1)], n),
        "columns": Case(columns, [full(k, 20)], k),
        "square": total(side, n // side),
        "wide": total(1, n),
        "tall": total(n // 2, 2),
        "middle": total(2, n // 4, 2),
        "four_axes": total(2, 5, 2, n // 20),
        "crossed": Case(
            "(float(M,K) A, float(K,M) B) -> s { s +=! A(m,k) * B(k,m) }",
            [full(side, n // side), full(n // side, side)],
            n,
            2,
        ),
        "channels": Case(
            "(float(N,C,T) X) -> Y { Y(c) +=! X(n,c,t) }", [full(2, 2, n // 4)], n // 2
        ),
        "dot": Case("(float(N) A, float(N) B) -> s { s +=! A(i) * B(i) }", [full(n)] * 2, n, 2),
        "product": Case(product, [full(5, k), full(k, 20)], k, 2),
        "turned_product": Case(product, [full(k, 5).T, full(20, k).T], k, 2),
        "thin_product": Case(product, [repeated(2, n), repeated(n, 2)], n, 2),
        "filter": Case(
            "(float(N) X, float(K) W) -> Y { Y(i) +=! X(i + k) * W(k) }",
            [full(k + 9), full(k)],
            k,
            2,
        ),
        "fused": Case(
            "(float(M,K) X) -> Y { T(m) max=! X(m,k)  S(m) +=! exp(X(m,k) - T(m)) * X(m,k)"
            "  Y(m) = exp(log(S(m))) }",
            [full(4, n // 4)],
            n // 4,
        ),
        "gathered": Case(
            "(float(V) T, uint8(N) G) -> s { s +=! T(G(n)) }", [full(7), np.zeros(n, np.uint8)], n
        ),
        "histogram": Case(
            "(float(N) X, uint8(N) G) -> S { S(g) = 0.0 where g in 0:7  S(G(n)) += X(n) }",
            [full(n), np.zeros(n, np.uint8)],
            n,
        ),
        "segments": Case(
            "(float(N,D) X, uint8(N) G) -> S { S(g,d) = 0.0 where g in 0:7, d in 0:D"
            "  S(G(n),d) += X(n,d) }",
            [full(k, 20), np.zeros(k, np.uint8)],
            k,
        ),
    }


class _Departures(Decisions):
    """Takes a random option in about half of the decisions."""

    def __init__(self, seed):
        super().__init__()
        self._rng = random.Random(seed)

    def pick(self, name, options, preferred):
        options = [*options, preferred]
        departs = self._rng.random() < 0.5
        return super().pick(name, options, self._rng.choice(options) if departs else preferred)


def error(case, threads, *, dynamic=False, seed=None):
    """Under the default schedule for so many threads, or with a `seed` at a random point."""
    sizes = set(re.findall(r"\b[A-Z](?=[,)])", re.sub(r"\) \w+", ")", case.source.split("->")[0])))
    op = tc.define(f"def f{case.source}", dynamic=sorted(sizes) if dynamic else ())
    decisions = Decisions() if seed is None else _Departures(seed)
    state, machine = state_of(op.loop_nest(*case.inputs)), replace(host(), threads=threads)
    schedule = apply_decisions(state, machine, decisions).schedule
    result = np.asarray(op(*case.inputs, schedule=schedule), float)
    result = result[0] if "S(G" in case.source else result
    exact = case.terms * float(case.inputs[0].flat[0]) ** case.factors
    return abs(result / exact - 1).max()


class Scatter(NamedTuple):
    """So many `terms`, each a `row` of elements, added into a target of `size` such rows."""

    size: int
    terms: int
    spread: str
    row: tuple = ()
    resets: bool = True

    def subscripts(self):
        uniform = np.random.default_rng(0).random((2, self.terms), np.float32)
        places = {
            "even": lambda: uniform[0] * (self.size - 1),
            "skewed": lambda: uniform[0] * (self.size - 1) * (uniform[1] > 0.9),
            "words": lambda: self.size ** uniform[0] - 1,  # Zipf's law
        }
        return places[self.spread]().astype(np.int32)


SCATTERS = {
    "groups": Scatter(3 * 10**6, 2 * 10**7, "even"),
    "skewed_groups": Scatter(3 * 10**6, 2 * 10**7, "skewed"),
    "few_groups": Scatter(10**4, 2 * 10**6, "even"),
    "few_skewed_groups": Scatter(10**4, 2 * 10**6, "skewed"),
    "histogram": Scatter(256, 2 * 10**6, "even"),
    "sparse_update": Scatter(5 * 10**7, 2 * 10**4, "even", resets=False),
    "skewed_update": Scatter(5 * 10**7, 2 * 10**4, "skewed", resets=False),
    "embedding": Scatter(50_000, 4096, "words", (768,)),
    "embedding_update": Scatter(50_000, 4096, "words", (768,), resets=False),
    "long_embedding": Scatter(50_000, 10**5, "words", (768,)),
    "skewed_embedding": Scatter(50_000, 10**5, "skewed", (768,)),
}


def with_and_without_widening(case, rounds=9):
    """The error and the least seconds of the default schedule, and of its other steps alone."""
    extent, index = (",D", ",d") if case.row else ("", "")
    op = tc.define(f"""def f(float(N{extent}) X, int(N) G) -> (float({case.size}{extent}) S) {{
        S(G(n){index}) +={"!" * case.resets} X(n{index}) }}""")
    x, groups = np.full((case.terms, *case.row), TERM, np.float32), case.subscripts()
    nest = op.loop_nest(x, groups)
    steps = apply_decisions(state_of(nest), host(), Decisions()).schedule
    schedules = steps, tc.Schedule(step for step in steps if step.name != "widen")
    kernels = [tc.build(nest, schedule=schedule) for schedule in schedules]
    counts = np.bincount(groups, minlength=case.size)
    used, errors, times = counts > 0, [], ([], [])
    for kernel in kernels:
        kernel(x, groups, outputs=(sums := np.full((case.size, *case.row), 0, np.float32)))
        found = sums.reshape(case.size, -1)[used, -1]
        errors.append(abs(found / (counts[used] * float(x.flat[0])) - 1).max())
    for _ in range(rounds):
        for kernel, seconds in zip(kernels, times, strict=True):
            seconds += samples(partial(kernel, x, groups, outputs=sums))
    return errors, [min(seconds) for seconds in times]


def report_scatters(names):
    """Gives the greatest error of a default schedule."""
    print("| scatter | error | without widen | ms | without widen | ratio |")
    print("| --- |" + " ---: |" * 5)
    worst = 0.0
    for name in names or SCATTERS:
        (error, in_a_row), (seconds, plain) = with_and_without_widening(SCATTERS[name])
        figures = f"{seconds * 1e3:.3g} | {plain * 1e3:.3g} | {seconds / plain:.2f}"
        print(f"| {name} | {error:.1e} | {in_a_row:.1e} | {figures} |", flush=True)
        worst = max(worst, error)
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every case")
    parser.add_argument("--terms", type=int, default=10**8, help="a power of ten")
    parser.add_argument("--points", type=int, default=4, help="random schedules for each column")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 48])
    parser.add_argument("--scatters", action="store_true", help="measure what widen does")
    options = parser.parse_args()
    if options.scatters:
        sys.exit(bool(report_scatters(options.names) > BOUND))
    known, worst = cases(options.terms), 0.0
    print("| sum | default | dynamic | random points | dynamic |\n| --- |" + " ---: |" * 4)
    for name in options.names or known:
        errors = [
            max(
                (error(known[name], n, dynamic=dynamic, seed=seed) for n, seed in points),
                default=0.0,
            )
            for points in (
                [(n, None) for n in options.threads],
                [(options.threads[s % len(options.threads)], s) for s in range(options.points)],
            )
            for dynamic in (False, True)
        ]
        print(f"| {name} | " + " | ".join(f"{x:.1e}" for x in errors) + " |", flush=True)
        worst = max(worst, *errors)
    sys.exit(bool(worst > BOUND))


if __name__ == "__main__":
    main()

"""What a refusal proposes is accepted."""

import re

import numpy as np
import pytest

import tcsched as tc
from tests.helpers import assert_gives, numbers, refusal, replay

HISTOGRAM = "def f(float(N,D) X, int(N) G) -> (float(4,D) S) { S(G(n),d) +=! X(n,d) }"
X, G = numbers(40, 3), np.arange(40, dtype=np.int32) % 4
SUMS = X.reshape(10, 4, 3).sum(0)


def fix(nest, step):
    found = re.search(r"fix: +(.*)", refusal(nest, step))
    return found[1] if found else ""


def test_hazard_49_rfactor_of_a_scatter_says_to_separate():
    nest = tc.define(HISTOGRAM).loop_nest(X, G)
    assert fix(nest, 'rfactor("S.n")') == "pass separate=True."
    assert_gives(nest.copy().rfactor("S.n", separate=True).parallel("S_partial.n"), [X, G], SUMS)
    assert fix(nest, 'rfactor("S.d")') == "it can be parallel as it is."
    assert_gives(nest.parallel("S.d"), [X, G], SUMS)


def test_hazard_49_parallel_of_a_scatter_names_steps_that_work():
    nest = tc.define(HISTOGRAM).loop_nest(X, G)
    _, steps = fix(nest, 'parallel("S.n")').split("copies of the target: ")
    replay(nest, "nest." + steps.removesuffix(".").replace(", then ", "."))
    assert "parallel for" in str(nest)
    assert_gives(nest, [X, G], SUMS)


LAGGED = "(float(N) X) -> Y { T(i) = exp(X(i))  Y(j) = T(j) + T(j + 2) }"
CHAIN = """(float(N) X) -> Y {
    T(i) = X(i)  U(u) = 0.0 where u in 0:4  U(i % 4) += T(i)  Y(j) = U(j) }"""
# The program, the steps before, a refused step, and advice that would be refused in its turn.
# fmt: off
DEAD_ENDS = [
    (LAGGED, 'compute_at("T", "Y.j").store_at("T")', 'rfactor("Y.j")', "parallel"),
    (LAGGED, "", 'rfactor("Y.j", dtype="double")', "separate=True"),
    (LAGGED, "", 'compute_inline("Y")', "compute_at"),
    (LAGGED, 'unroll("Y.j")', 'parallel("Y.j")', "split it"),
    ("(float(N) X) -> Y { S +=! X(i)  Y = 2 * S }", "", 'compute_inline("S")', "compute_at"),
    (CHAIN, "", 'compute_at("T", "Y.j")', "first call"),
    (CHAIN, 'unroll("U#2.i")', 'rfactor("U#2.i")', "as it is"),
]
# fmt: on


@pytest.mark.parametrize(("source", "before", "step", "advice"), DEAD_ENDS)
def test_hazard_49_advice_that_would_be_refused_is_left_out(source, before, step, advice):
    nest = tc.define(f"def f{source}").loop_nest((40,))
    assert advice not in fix(replay(nest, before and f"nest.{before}"), step)

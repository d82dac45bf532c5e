"""Right steps that are hard to prove. The verifier must accept each."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Load, Var
from tcsched.expr.stage import Axis, Program, Stage
from tcsched.loopnest.construct import unscheduled
from tcsched.loopnest.primitives.caching import cache_read
from tcsched.verify.verifier import verify
from tests.helpers import run

N, M = tc.Var("N"), tc.Var("M")
X, W = np.float32([3, -1, 4, 0, -5, 9, 2, -6]), np.float32([7, 1, -8, 2, 8, 0, 3, 5, -2])
SHIFTED = "(i >= 1 ? X(i - 1) : 0)"
PADDED = np.r_[0, X]


def padded(body, *inlined):
    nest = tc.define(f"def f(float(8) X, float(9) W) -> (Y) {{ {body} }}").loop_nest(X, W)
    for name in inlined:
        nest.compute_inline(name)
    return run(nest.cache_read("X", padded=True), "reference", X, W)


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_a_padded_read_may_decide_whether_another_is_made(dtype):
    """No solver can bound either subscript."""
    x, w = tc.Buffer("X", dtype, (N,)), tc.Buffer("W", "float32", (M,))

    def element(i):
        read = x[(i + 1) % N]
        return tc.where(read if dtype == "bool" else read != 0, w[(i + 1) % M], 0.0)

    nest = tc.LoopNest(tc.Compute("Y", (N,), element)).cache_read("X", padded=True)
    found = run(nest, "reference", X.astype(dtype), W[:3])
    np.testing.assert_array_equal(found, np.where(np.roll(X, -1), W[np.arange(1, 9) % 3], 0))


def test_a_guard_may_fold_an_index_to_a_float():
    found = padded("T(j) = X(j) + float(j / 4)  Y(i) = i < 4 ? T(i) : 0 where i in 0:12", "T")
    np.testing.assert_array_equal(found, np.r_[X[:4], [0] * 8])


def test_many_disjunctions_in_one_condition():
    test = " && ".join(f"(W(i) > {n} || W(i) < {n})" for n in range(3, 23))
    found = padded(f"Y(i) = {test} ? {SHIFTED} : 1 where i in 0:9")
    np.testing.assert_array_equal(found, np.where(W < 3, PADDED, 1))


def test_many_conditions_on_one_read():
    terms = " + ".join(f"(W(i) > {n} && W(i) < {n + 3} ? {SHIFTED} : 1)" for n in range(20))
    expected = sum(np.where((n < W) & (n + 3 > W), PADDED, 1) for n in range(20))
    np.testing.assert_array_equal(padded(f"Y(i) = {terms} where i in 0:9"), expected)


def test_many_cases_before_a_read():
    cases = "".join(f"W(i) > {n} && {SHIFTED} > {n} ? {n} : " for n in range(20, 0, -1))
    least = np.minimum(W, PADDED)
    found = padded(f"Y(i) = {cases}{SHIFTED} where i in 0:9")
    np.testing.assert_array_equal(found, np.where(least > 1, least - 1, PADDED))


def test_a_guard_may_simplify_a_product_of_sizes():
    """The copy knows `i < N`, so it has `N - 1` for `max(N - 1, 0)`. Gradients have such reads."""
    n, m, k, i, j = map(Var, ["N", "M", "K", "Y.i", "Y.j"])
    columns = arith.sub(k, arith.mul(m, arith.maximum(arith.sub(n, 1), 0)))
    x, y = Buffer("X", "float", (n, columns)), Buffer("Y", "float", (m, columns))
    value = arith.select(arith.less(i, n), Load(x, (i, j)), arith.const(0, x.dtype))
    stage = Stage("Y", y, (Axis(i, arith.ZERO, m), Axis(j, arith.ZERO, columns)), (i, j), value)
    assert verify(cache_read(unscheduled(Program((x,), (y,), (stage,))), "X", padded=True)) is None


def test_a_test_for_equality_may_become_an_inequality():
    source = """def f(float(N) X, float(M) W) -> (Y) {
        Y(i) = i % M == 0 ? 5 : (i < N ? X(i) : 5) where i in 0:M + N }"""
    nest = tc.define(source, dynamic=["M", "N"]).loop_nest(X, W).cache_read("X", padded=True)
    expected = np.where(np.arange(17) % 9, np.r_[X, [5] * 9], 5)
    np.testing.assert_array_equal(run(nest, "reference", X, W), expected)

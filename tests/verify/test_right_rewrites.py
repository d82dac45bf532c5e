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


@pytest.mark.parametrize(
    "value",
    [
        "i % M == 0 ? 5 : (i < N ? X(i) : 5)",  # becomes `i % M >= 1`
        "2 * i % M == 0 && 2 * i < N ? X(2 * i) : 0",  # the copy scales the remainder by 2
        "(N - i) % N == 0 ? W(i % M) * (i >= 1 && i <= N ? X(i - 1) : 1) : 0",
        "!(W(0) > 0 && i < N) ? ((i < 1 || i > N ? 3 : X(i - 1)) > 0 || i > 9 ? W(i % M) : 1) : 0",
    ],
)
@pytest.mark.parametrize("count", ["N", "M + N"])
def test_a_condition_that_is_not_affine_may_change_its_form(value, count):
    source = f"def f(int(N) X, int(M) W) -> (Y) {{ Y(i) = {value} where i in 0:{count} }}"
    inputs = X.astype(np.int32), W.astype(np.int32)
    nest = tc.define(source, dynamic=["M", "N"]).loop_nest(*inputs)
    expected = run(nest, "reference", *inputs)
    found = run(nest.cache_read("X", padded=True), "reference", *inputs)
    np.testing.assert_array_equal(found, expected)


def test_inlining_may_change_the_form_of_a_condition():
    """The two quotients become one object, and the condition that is rebuilt is then `i >= 3`."""
    source = """def f(float(8) X) -> (Y) {
        T(j) = X(j / 2) where j in 0:9
        Y(i) = T(i + 1) + (2 * ((i + 1) / 2) >= 4 ? 1 : 0) where i in 0:8 }"""
    nest, i = tc.define(source).loop_nest(X).compute_inline("T"), np.arange(8)
    np.testing.assert_array_equal(run(nest, "reference", X), X[(i + 1) // 2] + (i >= 3))

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tcsched as tc
from tcsched.runtime.cpu import variants
from tests.helpers import numbers

MATMUL = "def f(float(N,K) A, float(K,M) B) -> (C) { C(n,m) +=! A(n,k) * B(k,m) }"
CONVOLVE = "def f(float(N) X, float(K) W) -> (Y) { Y(i) +=! X(2 * i + k) * W(k) }"


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that are loaded as machine code."""
    loaded, real = [], variants.NativeCode
    monkeypatch.setattr(variants, "NativeCode", lambda code: loaded.append(code) or real(code))
    return loaded


def test_one_compilation_serves_every_size(compiled):
    op, b = tc.define(MATMUL, dynamic=("N",)), numbers(20, 17)
    for n in 5, 0, 1, 2, 64, 333:
        assert_array_equal(op(numbers(n, 20), b), numbers(n, 20) @ b, strict=True)
    assert len(compiled) == 1
    assert op.compile((9, 20), (20, 17)) is op.compile((90, 20), (20, 17))
    op(numbers(5, 3), b[:3])  # the other sizes are still constants
    assert len(compiled) == 2


@pytest.mark.parametrize(
    "view",
    [
        lambda n: numbers(6, n).T,
        lambda n: numbers(6, 2 * n + 1)[::-1, 1::2].T,
        lambda n: numbers(2 * n, 9)[::2, 3:],
    ],
)
def test_one_compilation_serves_a_layout_at_every_size(view, compiled):
    op = tc.define("def f(float(N,K) X) -> (Y) { Y(n,k) = X(n,k) + N }", dynamic="N")
    for n in 5, 2, 6, 40:
        assert_array_equal(op(view(n), outputs=np.empty((6, n), np.float32).T), view(n) + n)
    assert len(compiled) == 1


@pytest.mark.parametrize(
    ("source", "shapes", "message"),
    [
        (CONVOLVE, [(2,), (9,)], "the range of 'i' is 0:-3"),
        (
            "def f(float(N) X, float(K) W) -> (Y) { Y(i,k) = X(i) * W(k) * X(i + k - k / 3) }",
            [(5,), (3,)],
            "'X' is read at 6 but dimension 0 has extent 5",
        ),
        ("def f(float(N) X, float(K) W) -> (Y) { Y argmax=! X(i) }", [(0,), (1,)], "not empty"),
        ("def f(float(N) X, float(K) W) -> (Y) { Y = X(N - K) }", [(2,), (3,)], "read at -1"),
        (
            "def f(float(N) X, float(K) W) -> (float(N) Y) { Y(i) +=! X(i + k) * W(k) }",
            [(5,), (2,)],
            r"'Y' is declared \(5\) but computed as \(4\)",
        ),
    ],
)
def test_every_call_gets_the_errors_of_range_inference(source, shapes, message):
    op, good = tc.define(source, dynamic=("N", "K")), [numbers(9), numbers(1)]
    op(*good)
    kernel, nest = op.compile(*good), op.loop_nest(*good)
    copy = pickle.loads(pickle.dumps(kernel))
    for run in op, kernel, copy, tc.SimpleIREvaluator(nest), tc.define(source):
        with pytest.raises(tc.ArgumentError, match=message):
            run(*[numbers(*shape) for shape in shapes])


def test_subscripts_that_are_always_in_bounds_are_not_checked():
    for source, shapes in (MATMUL, [(4, 4), (4, 4)]), (CONVOLVE, [(9,), (3,)]):
        assert "check" not in str(tc.define(source, dynamic=("N", "K")).loop_nest(*shapes))
    gather = tc.define("def f(float(N) X, int32(M) I) -> (Y) { Y(i) = X(I(i)) }", dynamic=["N"])
    assert "check" in str(gather.loop_nest((3,), (1,)))
    assert gather([5, 6, 7], [2]) == 7
    with pytest.raises(IndexError, match="'X'"):
        gather([5, 6], [2])


STATEMENTS = [
    "Y(i) = X({s})",
    "Y(i) = X({s}) - W({t}) / (N + 1.0)",
    "Y(i) +=! X({s} + k) * W(k)",
    "Y(i) max=! X({s} - 2 * k) where k in 1:K",
    "Y(i) +=! W(k) * (i + k >= 1 && i + k <= N ? X(i + k - 1) : 0) where i in 0:N",
    "Y(i) = i < N ? X(i) : W(i - N) where i in 0:N + K",
    "Y(i,k) = X(K * i + k) * W(k)",
    "Y(i + 2 * k) +=! X(i) * W(k)",
    "Y(i) = X(i)  Y(i) += W({t})",
    "Y(i) = X(i)  Y(i) += W(k) where i in 0:K + 2",
    "Y(i) logsumexp=! X({s}) + W(k)",
    "T(i) = X({s})  Y(i) argmin=! T(i + k) * W(k) + T.0",
]
SUBSCRIPTS = ["i", "i + 1", "i - 2", "2 * i", "N - 1 - i", "i / 2", "(3 * i + 1) / 2", "K - i"]


def outcome(op, *inputs):
    try:
        return op(*inputs, target="reference")
    except (tc.ArgumentError, IndexError) as error:
        return str(error)


@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(
    st.sampled_from(STATEMENTS),
    st.tuples(st.sampled_from(SUBSCRIPTS), st.sampled_from(SUBSCRIPTS)),
    st.sampled_from([("N",), ("K",), ("N", "K")]),
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), min_size=3, max_size=3),
)
def test_dynamic_sizes_change_no_result_and_no_error(statement, subscripts, names, sizes):
    body = statement.format(s=subscripts[0], t=subscripts[1])
    source = f"def f(float(N) X, float(K) W) -> (Y) {{ {body} }}"
    try:
        dynamic, constant = tc.define(source, dynamic=names), tc.define(source)
    except tc.SourceError as error:
        assert "never computed" in str(error)
        return
    for n, k in sizes:
        found, expected = (outcome(op, numbers(n), numbers(k)) for op in (dynamic, constant))
        if isinstance(expected, str):
            assert found == expected
        else:
            assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_a_size_at_which_the_formulas_fail_gets_its_own_kernel():
    op = tc.define("def f(float(N) X, float(K) W) -> (Y) { Y(i + k) +=! X(i) * W(k) }", dynamic="K")
    kernel = op.compile((4,), (2,))
    assert_array_equal(kernel(numbers(4), numbers(3)), np.convolve(numbers(4), numbers(3)))
    assert op(numbers(4), numbers(0)).shape == (0,)
    with pytest.raises(tc.ArgumentError, match="do not cover K=0; call the Op"):
        kernel(numbers(4), numbers(0))


def test_a_range_with_no_formula_warns():
    source = "def f(float(N) X) -> (Y) { Y(i) = X(i * i) where i in 0:int32(sqrt(N)) }"
    with pytest.warns(UserWarning, match="compiled for each size.*no formula in N"):
        assert_array_equal(tc.define(source, dynamic=("N",))(numbers(10)), numbers(10)[[0, 1, 4]])


def test_a_condition_on_a_scalar_is_left_to_the_kernel():
    source = "def f(float(N) X, int s) -> Y { Y(i) = s > 0 ? X(i + 1) : X(i) where i in 0:N }"
    op = tc.define(source, dynamic="N")
    assert_array_equal(op(numbers(4), 0, target="reference"), numbers(4))
    with pytest.raises(IndexError, match="'X'"):
        op(numbers(4), 1, target="reference")


@pytest.mark.parametrize("factor", ["N", "(N + K + 1)"])
def test_a_product_too_large_to_multiply_out_has_no_formula(factor):
    body = f"Y(i) = i + W(0) where i in 0:1 + ({' * '.join([factor] * 1500)}) % 2"
    op = tc.define(f"def f(float(N) X, float(K) W) -> Y {{ {body} }}", dynamic=("N", "K"))
    with pytest.warns(UserWarning, match="no formula in N, K"):
        assert op([1], [5], target="reference").tolist() == [5, 6]


@pytest.mark.parametrize(
    ("names", "message"),
    [(("n",), "not 'n'; those are 'N', 'K', 'M'; did you mean 'N'"), (5, "names of sizes")],
)
def test_bad_names(names, message):
    with pytest.raises(tc.SourceError, match=message):
        tc.define(MATMUL, dynamic=names)


def test_schedules_checks_and_pickles():
    op = pickle.loads(pickle.dumps(tc.define(MATMUL, dynamic=("N",))))
    nest = op.loop_nest((5, 3), (3, 4)).split("C.n", 4).parallel("C.n_outer")
    assert "n_outer < (N + 3) / 4" in str(nest)
    tc.testing.check(op, (7, 3), (3, 4), schedule=nest.schedule)
    a, b = numbers(9, 3), numbers(3, 4)
    assert_array_equal(op(a, b, schedule=nest.schedule), a @ b)


def test_the_taps_of_a_strided_window_give_one_formula():
    source = "def f(float(N) X) -> Y { Y(i) = X(2 * i) + X(2 * i + 1) + X(2 * i + 2) }"
    op = tc.define(source, dynamic=("N",))
    assert "min" not in str(op.loop_nest((9,)))
    for n in range(3, 9):
        x = np.arange(n, dtype=np.float32)
        np.testing.assert_array_equal(op(x), x[:-2:2] + x[1:-1:2] + x[2::2])

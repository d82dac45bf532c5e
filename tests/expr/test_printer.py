import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tcsched as tc
from tests.helpers import assert_prints

N, i, j = map(tc.Var, "Nij")
X, Y = tc.Buffer("X", "float32", (N,)), tc.Buffer("Y", "float32", (N,))
D, J = tc.Buffer("D", "float64", (N, 3)), tc.Buffer("J", "int32", ())


@pytest.mark.parametrize(
    ("node", "text"),
    [
        (1 + j + 4 * i - 3, "i * 4 + j - 2"),
        (N - 1 - i, "N - i - 1"),
        (-i, "-i"),
        ((i + 1) / 2 % 3, "(i + 1) / 2 % 3"),
        (X[i] - (X[j] - 1), "X[i] - (X[j] - 1.0f)"),
        ((X[i] + 0.1) * -X[j], "(X[i] + 0.1f) * -X[j]"),
        (D[i, 2] * 0.1 + X[i], "D[i, 2] * 0.1 + double(X[i])"),
        (X[J[()]] + np.inf, "X[J] + INFINITY"),
        (tc.where((i < N) & ~(X[i] > 0), X[i], 0), "i < N && !(X[i] > 0.0f) ? X[i] : 0.0f"),
        (tc.maximum(tc.math.exp(X[i]), abs(X[j])), "max(exp(X[i]), abs(X[j]))"),
        (D, "double D[N, 3]"),
        (tc.Store(Y, i, 1, "+"), "Y[i] += 1.0f;"),
        (tc.Store(Y, i, X[j], "max"), "Y[i] = max(Y[i], X[j]);"),
    ],
    ids=str,
)
def test_expressions_and_stores(node, text):
    assert str(node) == text


def combined(parts):
    pairs = st.tuples(parts, st.sampled_from(["+", "-", "*", "//", "%"]), parts)
    return pairs.map(lambda pair: "({} {} {})".format(*pair))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.recursive(st.sampled_from(["i", "j", "-i", "2", "3", "-5"]), combined, max_leaves=8))
def test_a_printed_index_means_what_was_written(formula):
    """Python gives these operators C's precedence and TC's rounding."""
    try:
        truth = [eval(formula, {"i": a, "j": b}) for a, b in [(7, 11), (-13, 4), (5, -17)]]
    except ZeroDivisionError:
        return
    printed = str(eval(formula, {"i": i, "j": j})).replace("/", "//")
    assert [eval(printed, {"i": a, "j": b}) for a, b in [(7, 11), (-13, 4), (5, -17)]] == truth


def test_loops_show_their_kind():
    inner = tc.For(j, i, i + 2, [tc.Store(Y, j, 0), tc.Store(Y, j, X[i], "+")], "vector")
    text = """
        parallel for (int i = 1; i < N - 1; i++) {
          vector for (int j = i; j < i + 2; j++) {
            Y[j] = 0.0f;
            Y[j] += X[i];
          }
        }
    """
    assert_prints(tc.For(i, 1, N - 1, inner, "parallel"), text)


def test_nested_loops_of_one_short_name_are_told_apart():
    t = tc.Compute("T", (N,), lambda i: X[i] + 1)
    nest = tc.LoopNest(tc.Compute("Y", (N - 1,), lambda i: t[i] + t[i + 1])).compute_at(t, "Y.i")
    assert re.findall(r"int (\S+) =", str(nest)) == ["i", "T_i"]
    assert "T_i++) {  // T.i" in str(nest)


def test_a_notebook_gets_highlighted_and_escaped_text():
    nest = tc.LoopNest(tc.Compute("Y", (N,), lambda i: X[i]))
    html = nest._repr_html_()
    assert re.search(r'<span style="[^"]*color[^"]*">for</span>', html)
    assert re.sub("<[^>]*>", "", html).strip() == str(nest).replace("<", "&lt;")

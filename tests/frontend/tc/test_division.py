"""The operator `//`, and the refusal of an integer `/` that hides in a float formula."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcsched as tc
from tests.frontend.tc.support import source_error

X = np.arange(1, 7, dtype="f4")
AT, N = np.arange(6), 6


def source(body, results="Y"):
    return f"def f(float(N) X, int(N) I, int p) -> ({results}) {{ {body} }}"


def result(body, results="Y"):
    return tc.define(source(body, results))(X, X.astype("i4"), 4, target="reference")


@pytest.mark.parametrize(
    ("body", "division", "formula"),
    [
        ("Y +=! {} * X(n)", "1 / N", lambda div: (div(1, N) * X).sum()),
        ("Y(n) = pow(10000, {}) * X(n)", "-2 * n / N", lambda div: 1e4 ** div(-2 * AT, N) * X),
        ("Y(n) = X(n) * ({})", "1 / 2", lambda div: X * div(1, 2)),
        ("Y(n) = X(n) / (1 + {})", "(n + 1) / p", lambda div: X / (1 + div(AT + 1, 4))),
        ("Y(n) = X(n) + min({}, 9)", "X.0 / (2 * p)", lambda div: X + div(N, 8)),
        ("Y(n) = X(n) > 3 ? {} : X(n)", "n / 2", lambda div: np.where(X > 3, div(AT, 2), X)),
        ("Y(n) = {} * I(n) * 0.5", "1 / N", lambda div: div(1, N) * X / 2),
        ("Y(n) = float(t * X(n)) where t = {}", "n / N", lambda div: div(AT, N) * X),
        ("c = {}  Y(n) = c * X(n)", "1 / N", lambda div: div(1, N) * X),
        ("Y(n) = X(n)  Y(n) += {}", "(n // 2) / 2", lambda div: X + div(AT // 2, 2)),
        ("Y logsumexp=! {} where n in 0:2", "n / 2", lambda div: np.logaddexp(0, div(1, 2))),
    ],
)
def test_hazard_33_a_hidden_division_is_refused_and_both_ways_out_work(body, division, formula):
    message = source_error(source(body.format(division)))
    refused, fraction, floor = re.findall("'(.*?)'", message.partition("\n")[0])
    assert refused == division
    assert_allclose(result(body.format(fraction)), formula(np.divide), rtol=1e-5)
    assert_allclose(result(body.format(floor)), formula(np.floor_divide), rtol=1e-5)


def test_hazard_33_a_float_result_does_not_take_an_integer_quotient():
    assert "'n / N' divides integers" in source_error(source("Y(n) = n / N", "half(N) Y"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Y(n) = X(n / 2) where n in 0:N", X[AT // 2]),
        ("Y(n) = X(int32(floor(n / 2))) where n in 0:N", X[AT // 2]),
        ("Y(n) = X(n) where n in 0:int32(sqrt(N / 4)) + N / 4", X[:2]),
        ("Y(n) = n < N / 4 ? X(n) : 0", X * (AT < 1)),
        ("Y(n) = X(n) > N / 4", X > 1),
        ("Y(n) = X(n) * float(n / 2)", X * (AT // 2)),
        ("Y(n) = X(n) * int64(n / 2)", X * (AT // 2)),
        ("Y(n) = X(n) * (-2 * 6 / 3 / 2)", -2 * X),
        ("Y(n) = I(n) / 2 * X(n)", X // 2 * X),
        ("Y(n) = I(n) + n / 2", X + AT // 2),
        ("Q(n) = (I(n) + p / 2) / p  Y(n) = Q(n) * 0.5", (X + 2) // 4 / 2),
        ("Y(n) = X(n) * 1 / N", X / N),
        ("Y(n) = fdivide(1, N) * X(n)", X / N),
    ],
)
def test_other_divisions_stay_as_they_are(body, expected):
    assert_allclose(result(body), expected, rtol=1e-6)


@pytest.mark.parametrize("size", [6, tc.Var("N")], ids=str)
def test_hazard_33_in_the_builder(size):
    x = tc.Buffer("x", "float", (size,))
    (n,), p = x.shape, tc.Buffer("p", "int32", ())

    def built(body, **options):
        nest = tc.LoopNest(tc.Compute("y", (n,), body, **options))
        return tc.build(nest, "reference")(X)

    held = tc.Compute("held", (), lambda: 1 / n)
    for body in (
        lambda i: 1 / n * x[i],
        lambda i: 10000.0 ** (-2 * i / n) * x[i],
        lambda i: (2 * i + 1) / 2 * x[i],  # which simplifies to a bare index
        lambda i: tc.cast("half", tc.where(x[i] > 0, -(i / p[()]), 1) * x[i]),
        lambda i: tc.where(x[i] * (i / 2) > 1, 1, 0),
        lambda i: held[()] * x[i],
    ):
        with pytest.raises(tc.SourceError, match=r"for the fraction, or '.* // .*' to round down"):
            built(body)
    with pytest.raises(tc.SourceError, match=r"write '1.0 \* i / 2' for the fraction, or 'i // 2'"):
        built(lambda i: i / 2, dtype="double")
    assert_array_equal(built(lambda i: 1.0 * i / 2 * x[i]), AT / 2 * X)
    assert_array_equal(built(lambda i: i // 2 * x[i]), AT // 2 * X)
    assert_array_equal(built(lambda i: tc.cast("float", i / 2) * x[(2 * i + 1) / 2]), AT // 2 * X)
    assert_array_equal(built(lambda i: tc.where(i < n / 4, x[i / 2], 0)), X * (AT < 1))
    assert_array_equal(built(lambda i: x[tc.cast("int", tc.math.floor(i / 2))]), X[AT // 2])


@pytest.mark.parametrize("target", ["reference", "cpu", "cuda-sim"])
def test_floor_division_rounds_down(target):
    op = tc.define("""def f(int(N) A, int(N) B, float(N) X) -> (Q, R, S) {
        Q(i) = A(i) // B(i)  R(i) = X(i) // B(i)  S(i) = 1 + 7 // 2 * 2 + (i - 3) // 2 + 0 * A(i)
    }""")
    a, b = np.int32([7, -7, 7, -7, 6, 5]), np.int32([2, 2, -2, -2, 3, 0])
    q, r, s = op(a, b, (a + 0.5).astype("f4"), target=target)
    assert_array_equal(q, np.int32([3, -4, -4, 3, 2, 0]), strict=True)
    assert_array_equal(r, np.float32([3, -4, -4, 3, 2, np.inf]), strict=True)
    assert_array_equal(s, 7 + (AT - 3) // 2)


@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_floor_division_gives_ranges(dynamic):
    op = tc.define("def f(float(N) X) -> Y { Y(i) = X((i + 1) // 3) }", dynamic=dynamic)
    assert_array_equal(op(X, target="reference"), np.repeat(X, 3)[1:])


def test_floor_division_has_no_slope():
    torch = pytest.importorskip("torch")
    x = torch.tensor([2.5, -3.5], requires_grad=True)
    tc.define("def f(float(N) X) -> y { y +=! X(i) // 2 * X(i) }")(x).backward()
    assert x.grad.tolist() == [1, -2]


def test_a_comment_in_the_style_of_c_is_explained():
    assert "comments start with '#'" in source_error(source("Y(n) = X(n) // copy the input"))

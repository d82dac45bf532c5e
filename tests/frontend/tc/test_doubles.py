"""A def whose signature has only doubles computes in doubles."""

import numpy as np
import pytest

import tcsched as tc
from tests.frontend.tc.support import assert_same, run

TIME = 1700000000123


@pytest.mark.parametrize("target", ["reference", "cpu", "cuda-sim"])
def test_hazard_31_examples(target):
    scale = tc.define("def f(double(N) X) -> (Y) { c = 0.1  Y(i) = X(i) * c }")
    assert scale(np.ones(1), target=target).tolist() == [0.1]
    seconds = tc.define("def f(int64(N) T) -> (double(N) Y) { Y(i) = T(i) * 0.001 }")
    assert seconds(np.array([TIME]), target=target).tolist() == [TIME * 0.001]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Y = sqrt(t)", np.sqrt(TIME)),
        ("Y = fdivide(t, 7)", TIME / 7),
        ("V(i) = 0.1 * i where i in 0:3  Y +=! V(i)", 0.1 + 0.2),
        ("Y logsumexp=! i * 0 where i in 0:3", np.log(3)),
        ("Y = x * (T() * 0.001 < 1700000000.2 && T() * 0.001 > 1700000000.1)", 1),
        ("Y = x * int64(T() * 0.001 * 8)", 13600000000),
        ("Y = x > 0 ? 0.1 : 1", 0.1),
        ("Y = 0  Y += 0.1 * T()", 0.1 * TIME),
    ],
)
def test_hazard_31_every_float_is_a_double(body, expected):
    source = f"def f(double x, int64 t, int64(1) U) -> (Y) {{ T = U(0) {body} }}"
    assert_same(run(source, 1, TIME, [TIME]), expected, "f8")


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        ("double x, float unused", "Y = 0.1", 0.1),
        ("double x, half unused", "Y = 0.1", 0.1),
        ("double x, int unused", "Y = float(x) * 0.1", 0.1),
        ("double x, int unused", "c = 0.1  Y = float(x)  Y = Y * c", 0.1),
        ("double x, int unused", "Y = float(x)  Y = 0.1 * unused", 0.1),
    ],
)
def test_a_narrower_float_in_the_signature_or_a_cast_still_gives_a_float(signature, body, expected):
    assert_same(run(f"def f({signature}) -> (Y) {{ {body} }}", 1, 1), expected, "f4")


def test_hazard_31_in_the_builder():
    times = tc.Buffer("times", "int64", (1,))
    seconds = tc.Compute("seconds", (1,), lambda i: times[i] * 0.001, dtype="double")
    assert tc.build(tc.LoopNest(seconds), "reference")(np.array([TIME])) == [TIME * 0.001]

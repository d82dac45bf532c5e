import numpy as np
import pytest
from scipy import special

from tests.autodiff.support import check_text, gradients
from tests.builtin_truths import ARITY, TRUTHS

INF, NAN = np.inf, np.nan


def pointwise(formula, count):
    names = "abcd"[:count]
    parameters = ", ".join(f"double(N) {name.upper()}" for name in names)
    lets = ", ".join(f"{name} = {name.upper()}(i)" for name in names)
    return f"def f({parameters}) -> (Y) {{ Y(i) = {formula} where {lets} }}"


@pytest.mark.parametrize("name", sorted(ARITY))
def test_each_builtin_to_second_order(name):
    inputs = np.random.default_rng(1).uniform(0.1, 0.9, (ARITY[name], 5))
    inputs += max(TRUTHS[name].domain[0], 0)
    formula = f"{name}({', '.join('abcd'[: ARITY[name]])})"
    check_text(pointwise(formula, ARITY[name]), *inputs)


@pytest.mark.parametrize(
    "formula",
    [
        "a / b - b * b + -a",
        "a % b + fmod(a, b) + remainder(a, b)",
        "min(a, b) * max(a, 0.1) + abs(b) * fmin(0.2, a)",
        "copysign(a, b) + atan2(a, b) + cbrt(a) + rcbrt(b)",
        "pow(a, 2) + pow(b, 3) + pow(a, 0) + pow(b, 1) + pow(2, a)",
        "lgamma(3 * a) + tgamma(3 * b)",
        "a > 0 ? (b > 0 ? a * b : exp(a)) : a * b * b",
        "double(int32(a)) * b + i * a",
    ],
)
def test_operators_at_both_signs(formula):
    check_text(pointwise(formula, 2), (9,), (9,))


def test_digamma_is_accurate():
    x = np.array([-40.3, -2.5, -0.01, 1e-9, 0.3, 0.5, 1, 2.25, 17, 1e6, 1e300])
    (found,) = gradients(pointwise("lgamma(a)", 1), x, target="cpu")
    np.testing.assert_allclose(found, special.digamma(x), rtol=1e-13)


@pytest.mark.parametrize(
    ("formula", "a", "b", "expected"),
    [
        ("abs(a) + fabs(b)", 0, -0.0, (0, 0)),
        ("max(a, b)", 1, 1, (0.5, 0.5)),
        ("min(a, b)", 1, 1, (0.5, 0.5)),
        ("fmax(a, b)", 1, 1, (1, 0)),
        ("fmin(a, b)", NAN, 1, (0, 1)),
        ("fmax(a, 0) + fmax(0, b)", 0, NAN, (0, 0)),
        ("pow(a, b)", 0, 0, (0, 0)),
        ("pow(a, b)", 0, 2, (0, 0)),
        ("hypot(a, b) + atan2(a, b)", 0, 0, (0, 0)),
        ("j1(a) + cyl_bessel_i1(b)", 0, 0, (0.5, 0.5)),
        ("sqrt(a) + log(b)", 0, 0, (INF, INF)),
        ("(a > 0 ? sqrt(a) : a) + (b == 0 ? 1 : 1 / b)", -1, 0, (1, 0)),
        ("sqrt(max(a, 0)) + max(sqrt(b), 1)", -1, 0, (0, 0)),
    ],
)
def test_kinks_and_poles(formula, a, b, expected):
    inputs = np.array([[a], [b]], np.float64)
    assert np.concatenate(gradients(pointwise(formula, 2), *inputs)).tolist() == list(expected)

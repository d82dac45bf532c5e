"""Gradients where a value overflows, a slope is infinite or a whole row is masked."""

import numpy as np
import pytest
from scipy import special

from tcsched.autodiff import differentiate
from tcsched.expr.speculation import fast_path, has_rare_arm
from tests.autodiff.support import floats, gradients, program_of, runner

INF, NAN = np.inf, np.nan
TYPES = {"float": np.float32, "double": np.float64}
sigmoid = special.expit


def softplus(x):
    return np.logaddexp(0, x)


def sech2(x):
    return 4 * sigmoid(2 * x) * sigmoid(-2 * x)


def bell(x):
    return sigmoid(x) * sigmoid(-x)


def gelu_slope(x):
    inner = 0.8 * (x + 0.05 * x**3)
    return 0.5 * (1 + np.tanh(inner)) + 0.5 * x * sech2(inner) * 0.8 * (1 + 0.15 * x * x)


def mish_slope(x):
    return np.tanh(softplus(x)) + x * sech2(softplus(x)) * sigmoid(x)


# Each has its slope, in a form that does not overflow. A list is several statements.
SATURATING = [
    ("1 / (1 + exp(-x))", bell),
    (["exp(-x)", "1 + t", "1 / t"], bell),
    ("pow(1 + exp2(-x * 1.4426950408889634), -1)", bell),
    ("1 - 1 / (2 + expm1(x))", bell),
    ("x / (1 + exp(-x))", lambda x: sigmoid(x) + x * bell(x)),
    ("x * tanh(log1p(exp(x)))", mish_slope),
    (["exp(x)", "log(1 + t)", "x * tanh(t)"], mish_slope),
    ("1 - 2 / (exp(2 * x) + 1)", sech2),
    (["exp(x)", "1 - 2 / (t * t + 1)"], sech2),
    ("x * (1 - 1 / (1 + exp(1.6 * (x + 0.05 * x * x * x))))", gelu_slope),
    ("x / (1 + exp(-1.6 * (x + 0.05 * x * x * x)))", gelu_slope),
    ("1 / cosh(x)", lambda x: -np.tanh(x) * np.sqrt(sech2(x))),
    ("exp(-exp(x))", lambda x: -np.exp(x - np.exp(np.minimum(x, 700)))),
    ("sqrt(1 / (1 + exp(-x)))", lambda x: 0.5 * np.sqrt(sigmoid(x)) * sigmoid(-x)),
    ("atan2(exp(x), 1)", lambda x: 0.5 * np.sqrt(sech2(x))),
    ("1 / hypot(exp(x), 1)", lambda x: -np.sqrt(sigmoid(-2 * x)) * sigmoid(2 * x)),
]
FAR = [-1e6, -800, -95, -90, -60, -3, 0.5, 60, 90, 95, 800, 1e6]


def chain(steps, kind):
    """A def in which `x` is the input and `t` the result of the statement before."""
    steps = [steps] if isinstance(steps, str) else steps
    lines = [
        f"T{n}(i) = {step} where x = X(i)" + f", t = T{n - 1}(i)" * bool(n)
        for n, step in enumerate(steps)
    ]
    return f"def f({kind}(N) X) -> (T{len(steps) - 1}) {{ {'  '.join(lines)} }}"


def second(source, x, direction, target="reference"):
    """The Hessian of the sum of the result, times `direction`, as autograd assembles it."""
    program = program_of(source, x)
    known = [x, y := runner(program, target)([x])[0], np.ones_like(y)]
    first = differentiate(program, [0])
    arguments = [known[source] for source in first.sources]
    offered = [*arguments, *runner(first.program, target)(arguments), direction]
    again = differentiate(first.program, floats(first.program.inputs))
    found = runner(again.program, target)([offered[source] for source in again.sources])
    owed = dict(zip(first.sources, found, strict=True))
    through_result = gradients(source, x, seeds=[owed[1]], target=target)[0] if 1 in owed else 0
    return owed.get(0, 0) + through_result


@pytest.mark.parametrize(("kind", "target"), [("float", "cpu"), ("double", "reference")])
@pytest.mark.parametrize(("steps", "slope"), SATURATING)
def test_hazard_35_a_function_that_saturates(steps, slope, kind, target):
    x = np.array([*FAR, NAN], TYPES[kind])
    (found,) = gradients(chain(steps, kind), x, target=target)
    with np.errstate(invalid="ignore"):
        expected = slope(x.astype(float))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("steps", "slope"), SATURATING)
def test_hazard_35_its_second_derivative(steps, slope, kind):
    x, step = np.array(FAR, TYPES[kind]), 1e-5
    expected = (slope(np.add(FAR, step)) - slope(np.subtract(FAR, step))) / (2 * step)
    found = second(chain(steps, kind), x, np.ones_like(x))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


POLES = [
    ("x * sqrt(x)", 0, 0),
    ("pow(sqrt(x), 3)", 0, 0),
    ("sqrt(x * x * x * x) + pow(x * x, 0.75)", 0, 0),
    ("sqrt(x) * sqrt(4 * x)", 0, 2),
    ("cos(sqrt(x))", 0, -0.5),
    (["sqrt(x)", "3 * t", "exp(-t * t)"], 0, -9),
    (["sqrt(x)", "t > 0 ? 1 / t : 0"], 0, 0),
    ("exp(log(x))", 0, 1),
    ("exp(2 * log(x)) + exp(-1 / x)", 0, 0),
    (["1 / x", "1 / (t + 0.5)"], 0, 1),
    ("cos(3 * acos(x))", 1, 9),
    ("log(1 / (1 + exp(-x)))", -80, 1),
    ("x * log(x)", 2.0**-140, 1 - 140 * np.log(2)),
    ("0.5 * x * (1 + tanh(0.8 * (x + 0.05 * x * x * x)))", 1e25, 1),
    ("min(log1p(exp(x)), 30)", 800, 0),
    ("acos(max(min(x, 1), -1))", 1, 0),
    ("sqrt(1 + max(x, 0))", 0, 0.25),
    ("sqrt(min(x, 4))", 4, 0.125),
    ("sqrt(x)", 0, INF),
    ("1e-30 * pow(x, 0.5)", 0, INF),
    ("-sqrt(x) * cbrt(x)", 0, -INF),
    ("exp(0.5 * log(x))", 0, INF),
    ("exp(x)", 800, INF),
    ("cos(sqrt(x))", NAN, NAN),
    (["exp(x)", "0 * t"], NAN, NAN),
]


@pytest.mark.parametrize(("kind", "target"), [("float", "cpu"), ("double", "reference")])
def test_hazard_35_the_limit_at_a_pole(kind, target):
    found = [
        gradients(chain(steps, kind), np.full(19, x, TYPES[kind]), target=target)[0][-1]
        for steps, x, _ in POLES
    ]
    np.testing.assert_allclose(found, [slope for *_, slope in POLES], rtol=1e-5)


MASKED = "def f(float(K) Bias, float(N,K) Mask, float a) -> (Y) {{ {} }}"
SOFTMAX = """V(n,k) = a * (Bias(k) + Mask(n,k))  M(n) max=! V(n,k)
    E(n,k) = exp(V(n,k) - M(n))  S(n) +=! E(n,k)"""
P = np.array([sigmoid(-1), sigmoid(1), 0])


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Y(n) logsumexp=! a * (Bias(k) + Mask(n,k))", P),
        ("S(n) +=! exp(a * (Bias(k) + Mask(n,k)))  Y(n) = log(S(n))", P),
        (f"{SOFTMAX}  Y(n) = log(S(n)) + M(n)", P),
        (f"{SOFTMAX}  Y(n) = E(n,1) / S(n)", P[0] * P[1] * np.array([-1, 1, 0])),
    ],
)
def test_hazard_35_a_row_that_is_wholly_masked(body, expected, target):
    bias, mask = np.float32([0, 1, 2]), np.float32([[0, 0, -INF], [-INF] * 3])
    seeds = [np.float32([1, 0])]
    found = gradients(MASKED.format(body), bias, mask, np.float32(1), seeds=seeds, target=target)
    for gradient, truth in zip(found, (expected, [expected, [0] * 3], expected[1]), strict=True):
        np.testing.assert_allclose(gradient, truth, atol=1e-6)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_hazard_35_a_mixture_with_a_weight_of_zero(target):
    source = "def f(float(K) W, float(N,K) P) -> (L) { L(n) logsumexp=! log(W(k)) + P(n,k) }"
    w, p = np.float32([0, 0.25, 0.75]), np.float32([[1, 2, 3], [0, -1, 1]])
    expected = (np.exp(p) / (np.exp(p) @ w)[:, None]).sum(0)
    np.testing.assert_allclose(gradients(source, w, p, target=target)[0], expected, rtol=1e-5)


SQUARES = "S(i,j) +=! (X(i,d) - X(j,d)) * (X(i,d) - X(j,d))"
GRAM = "G(i,j) +=! X(i,d) * X(j,d)"
DISTANCES = f"def f(float(N,D) X) -> (Y) {{ {SQUARES}  Y +=! sqrt(S(i,j)) }}"


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(
    "body",
    [
        f"{SQUARES}  Y +=! sqrt(S(i,j))",
        f"{SQUARES}  Y(i,j) = pow(S(i,j), 0.5)",
        "S(i,j) +=! pow(fabs(X(i,d) - X(j,d)), 2)  Y(i,j) = sqrt(S(i,j))",
        "T(i,j,d) = X(i,d) - X(j,d)  S(i,j) +=! T(i,j,d) * T(i,j,d)  Y(i,j) = sqrt(S(i,j))",
        "Y(i,j) = sqrt(a * a + b * b) where a = X(i,0) - X(j,0), b = X(i,1) - X(j,1)",
        f"{GRAM}  Y +=! sqrt(max(G(i,i) + G(j,j) - 2 * G(i,j), 0))",
        f"{GRAM}  S(i,j) = max(0, G(i,i) + G(j,j) - 2 * G(i,j))  Y(i,j) = pow(S(i,j), 0.5)",
    ],
)
def test_hazard_35_the_distance_of_a_point_from_itself(body, target):
    source, x = f"def f(float(N,D) X) -> (Y) {{ {body} }}", np.float32([[0, 0], [3, 4]])
    (found,) = gradients(source, x, target=target)
    np.testing.assert_allclose(found, [[-1.2, -1.6], [1.2, 1.6]], rtol=1e-6)


def test_hazard_35_distances_in_register_tiles():
    x = np.random.default_rng(0).standard_normal((61, 19)).astype(np.float32)
    x[5] = x[60]
    gaps = x[:, None].astype(float) - x
    expected = 2 * (gaps / np.maximum(np.linalg.norm(gaps, axis=2, keepdims=True), 1e-99)).sum(1)
    np.testing.assert_allclose(gradients(DISTANCES, x, target="cpu")[0], expected, atol=1e-4)
    x[3, 0] = NAN
    assert np.isnan(gradients(DISTANCES, x, target="cpu")[0]).all()


def test_hazard_35_a_smooth_kernel_of_distances_has_its_hessian_where_points_meet():
    source = f"""def f(double(N,D) X) -> (Y) {{
        {SQUARES}  R(i,j) = sqrt(S(i,j))  Y +=! exp(-R(i,j) * R(i,j))
    }}"""
    found = second(source, np.zeros((2, 1)), np.array([[1.0], [0]]))
    np.testing.assert_allclose(found, [[-4], [4]])  # of 2 * exp(-(a - b)^2)


def test_hazard_35_on_a_gpu(gpu_target):
    source = f"""def f(float(N,D) X, float(M) Z) -> (Y, A, B) {{
        {SQUARES}  Y +=! sqrt(S(i,j))
        A(m) = Z(m) * tanh(log1p(exp(Z(m)))) + 1 / (1 + exp(-Z(m)))
        B = cos(sqrt(Z(0)))
    }}"""
    z = np.array([0, -90, 95, NAN])
    dx, dz = gradients(source, np.float32([[0, 0], [3, 4]]), np.float32(z), target=gpu_target)
    np.testing.assert_allclose(dx, [[-1.2, -1.6], [1.2, 1.6]], rtol=1e-6)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(dz, mish_slope(z) + bell(z) - [0.5, 0, 0, 0], atol=1e-6)


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("bad", [INF, NAN])
def test_hazard_35_a_tap_reaches_only_the_elements_that_it_read(bad, stride, target):
    source = f"""def f(float(C,H) X, float(F,C,R) K) -> (Y) {{
        Y(f,y) +=! X(c, {stride} * y + r) * K(f,c,r)
    }}"""
    x, k = np.ones((5, 40), np.float32), np.ones((3, 5, 4), np.float32)
    k[1, 2, 0] = bad
    expected = np.zeros_like(x)
    for start in range(0, 37, stride):
        expected[:, start : start + 4] += k.sum(0)
    np.testing.assert_array_equal(gradients(source, x, k, target=target)[0], expected)


@pytest.mark.parametrize(
    ("body", "is_careful"),
    [
        ("S(m,n) +=! A(m,k) * B(n,k)  Y(m,n) = sqrt(S(m,n))", False),
        ("S(m,n) +=! fabs(A(m,k) - B(n,k))  Y(m,n) = exp(-S(m,n))", False),
        ("S(m,n) +=! (A(m,k) - B(n,k)) * (A(m,k) - B(n,k))  Y(m,n) = sqrt(S(m,n))", True),
    ],
)
def test_a_sum_of_products_pays_for_care_only_where_it_must(body, is_careful):
    source = f"def f(float(M,K) A, float(N,K) B) -> (Y) {{ {body} }}"
    stages = differentiate(program_of(source, (64, 64), (64, 64)), [0]).program.stages
    (term,) = [stage.value for stage in stages if stage.name == "A_grad"]
    assert has_rare_arm(term) == is_careful
    assert "strong" not in str(fast_path(term))

"""One record makes a builtin: for both front ends, on every target, and with its gradient."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import tcsched as tc
from benchmarks import accuracy
from tcsched.codegen.cuda.library import function
from tcsched.expr.builtins import BUILTINS, STRONG, Builtin, Trait
from tcsched.expr.formula import Formula, call, where
from tcsched.expr.types import FLOAT32
from tests.autodiff.support import check_text, gradients
from tests.builtin_truths import ARITY, TRUTHS, Truth

X = np.array([-np.inf, -800, -90, -20, -1.5, -0.0, 1e-3, 2, 30, 800, np.inf, np.nan])
SOURCE = "def f({}(N) X) -> (Y) {{ Y(i) = logistic(X(i)) }}"


def _logistic(x):
    small = call("exp", -abs(x))
    return where(x >= 0, 1, small) / (1 + small)


LOGISTIC = Builtin(
    "logistic", 1, special.expit, lambda y, x: y * call("logistic", -x), formula=_logistic
)


@pytest.fixture
def add(monkeypatch):
    """Adds a record, for one test."""
    yield lambda record: monkeypatch.setitem(BUILTINS, record.name, record)
    vars(tc.math).pop(LOGISTIC.name, None)


@pytest.fixture(params=["reference", "cpu", "cuda-sim"])
def target(request):
    return request.param


def run(source, target, *inputs):
    return tc.build(tc.define(source).loop_nest(*inputs), target)(*inputs)


def assert_close(found, expected):
    info = np.finfo(found.dtype)
    np.testing.assert_allclose(found, expected, rtol=4 * info.eps, atol=info.tiny)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_new_record_works_in_tc_with_its_gradient(add, target, dtype):
    add(LOGISTIC)
    x = X.astype(dtype)
    assert_close(run(SOURCE.format(dtype), target, x), special.expit(X))
    (gradient,) = gradients(SOURCE.format(dtype), x, target=target)
    assert_close(gradient, special.expit(X) * special.expit(-X))


def test_a_new_record_works_in_the_builder(add, target):
    add(LOGISTIC)
    given = tc.Buffer("X", "float64", X.shape)
    result = tc.Compute("Y", X.shape, lambda i: tc.math.logistic(given[i]))
    assert_close(tc.build(tc.LoopNest([result]), target)(X), special.expit(X))


def test_a_new_record_has_a_second_derivative(add):
    add(LOGISTIC)
    check_text(SOURCE.format("double"), (9,))


def test_a_formula_may_call_another_and_use_every_operator(add, target):
    def formula(a, b):
        return where(~(a < b) | ((a == 2) & (b != 0)), a * call("logistic", b), -abs(a) - b / 2)

    def value(a, b):
        return np.where(~np.less(a, b) | (a == 2) & (b != 0), a * special.expit(b), -abs(a) - b / 2)

    add(LOGISTIC)
    add(Builtin("mixed", 2, value, lambda y, a, b: (None, None), formula=formula))
    a, b = np.array([[3.0, 2, -1, 1], [1, 5, 4, 1]])
    source = "def f(double(N) A, double(N) B) -> (Y) { Y(i) = mixed(A(i), B(i)) }"
    assert_close(run(source, target, a, b), value(a, b))


def test_a_formula_may_be_long_and_nested_and_stand_in_a_subscript(add, target):
    def eighth_power(x):
        for _ in range(3):
            x = where(x < np.inf, x * x, x)
        return x

    add(Builtin("eighth", 1, lambda x: x**8, lambda y, x: None, formula=eighth_power))
    source = "def f(double(N) X) -> (Y) { Y(i) = X(int(eighth(eighth(X(i))))) }"
    x = np.array([1.0, 1.02, 0.5, -1.015])
    assert run(source, target, x).tolist() == x[(x**64).astype(int)].tolist()


@pytest.mark.parametrize("dtype", accuracy.SCALARS)
def test_one_truth_gives_a_new_record_its_accuracy_tests(add, monkeypatch, dtype):
    add(LOGISTIC)
    truth = Truth(lambda x: 1 / (1 + mp.exp(-x)), special.expit, (0.5, 0.5, 1.0, 0.0))
    monkeypatch.setitem(TRUTHS, "logistic", truth)
    assert 0 < accuracy.sampled_error("logistic", dtype, 250, accuracy.HOST) <= truth.ulps
    assert accuracy.special_error("logistic", dtype, accuracy.HOST) <= truth.ulps


@pytest.mark.parametrize(
    "source",
    [
        "def f(double(N) logistic) -> (Y) { Y(i) = 2 * logistic(i) }",
        "def f(double(N) X) -> (logistic) { logistic(i) = 2 * X(i) }",
        "def f(double(N) X) -> Y { logistic(i, j) = X(j) where i in 0:2 Y(j) +=! logistic(i, j) }",
        "def f(double(N) X) -> (Y) { Y(logistic) = 2 * X(logistic) }",
        "def f(double(logistic) X) -> (Y) { Y(i) = 2 * X(i) where i in 0:logistic }",
        "def f(double(N) X) -> (Y) { Y(i) = 2 * logistic where logistic = X(i) }",
    ],
)
def test_a_new_record_breaks_no_source_that_has_its_name(add, source):
    add(LOGISTIC)
    assert run(source, "reference", np.arange(3.0)).tolist() == [0, 2, 4]


def test_a_tensor_hides_a_new_record_in_all_of_its_def(add):
    add(LOGISTIC)
    with pytest.raises(tc.SourceError, match="only after its first statement"):
        tc.define("def f(float(N) X) -> (Y) { Y(i) = logistic(X(i))  logistic(i) = X(i) }")


def test_only_the_builtins_of_the_first_release_reserve_their_names():
    assert sum(Trait.RESERVED in record.traits for record in BUILTINS.values()) == 64


def test_every_record_has_a_truth_and_code_for_every_target():
    assert {name: record.arity for name, record in BUILTINS.items()} == ARITY
    records = [*BUILTINS.values(), *STRONG.values()]
    assert [x.name for x in records if not (x.formula or function(x.name, FLOAT32))] == []


def test_a_formula_refuses_pythons_if():
    with pytest.raises(TypeError, match="use where"):
        max(Formula(LOGISTIC.expansion(FLOAT32)[1]), 0)

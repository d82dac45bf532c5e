import itertools

import numpy as np
import pytest

import tcsched as tc
from tcsched.autodiff import differentiate
from tcsched.expr.types import as_dtype
from tcsched.loopnest.nest import state_of
from tests.autodiff.support import check, check_text, draw, gradients, program_of

IDS = np.array([2, 0, 2, 3, 0], np.int32)


def of_vectors(body, results="Y"):
    return f"def f(double(N) X, double(N) Z) -> ({results}) {{ {body} }}"


@pytest.mark.parametrize(
    "body",
    [
        "Y(i) = X(i)",
        "Y(i) = X(i)  Y(i) = Y(i) * Z(i)  Y(i) = sin(Y(i))  Y(i) += Y(i) * X(i)",
        "T(i) = X(i) * X(i)  U(i) = T(i) * Z(i)  T(i) = exp(Z(i))  Y(i) = T(i) * U(i)",
        "Y(i) = X(i) * Z(i)  Y(i) = Z(i) * Z(i) where i in 1:3",
        "Y(i) = X(i) * Z(i)  Y(i) = Y(i) * Y(i) where i in 2:4  Y(i) = 7 where i in 0:1",
        "Y(i) = X(i - 2) * Z(i + 1)",
        "Y(i) = X(i)  Y(i) *= Z(i)  Y(i) max= X(i)  Y(i) min= Z(i) + 1",
        "Y(i) = X(i)  Y(i) max= Z(i + k) - 1 where k in 0:2",
        "Y(i) = X(i)  Y(i) *= Z(i + k) where k in 0:3  Y(i) += X(k)",
        "Y(i) = X(i)  T(i) = Y(i) * 2  Y(i) +=! T(k) * Z(i)",
        "Y(i) min=! X(i) * Z(k) + X(k)  Y(i) = Y(i) * Y(i)",
        "Y *=! X(i) * Z(j) + 1",
        "Y(i) logsumexp=! X(i) * Z(k)",
        "I argmax=! X(i)  Y(j) = Z(j) * X(I)",
        "Y(i) = X(i) + X(0) * Z(N - 1)",
        "Y(i) = X((i + 2) % N) * Z(min(i + 1, N - 1)) where i in 0:N",
        "Y(i) = i < N ? X(i) : Z(i - N) * X(2 * N - 1 - i) where i in 0:2 * N",
        "Y(i + j) +=! X(i) * Z(j)",
        "Y(i, i) +=! X(i) * Z(i)",
        "Y(i) +=! X(i + k) * Z(k) where k in 0:0",
        "Y(i) = X(i) * Z(i) where i in 0:0",
        "Y(i) = 1.5 where i in 0:N",
    ],
)
def test_statements_to_second_order(body):
    source = of_vectors(body, "double(6) Y" if "1.5" in body else "Y")
    check_text(source, (6,), (6,))


def test_results_that_feed_each_other():
    body = "A(i) = exp(X(i))  I(i) = int32(X(i))  B +=! A(i) * Z(i)  A(i) = A(i) * B"
    check_text(of_vectors(body, "A, I, B"), (4,), (4,), order=3)


@pytest.mark.parametrize("operator", ["+=", "*=", "min=", "max="])
@pytest.mark.parametrize("start", ["Y(v,d) = T(v,d)  Y(Ids(n), d) {}", "Y(Ids(n), d) {}!"])
def test_scatters(operator, start):
    source = f"""def f(double(V,D) T, double(N,D) X, int32(N) Ids) -> (double(V,D) Y) {{
        {start.format(operator)} X(n,d) * T(Ids(n), d)
    }}"""
    check_text(source, (5, 2), (5, 2), IDS)


def test_a_guarded_gather_ignores_subscripts_that_it_never_used():
    source = """def f(double(V) T, int32(N) Ids) -> (Y) {
        Y(n) = n > 0 && Ids(n - 1) >= 0 ? T(Ids(n - 1)) : 0 where n in 0:N + 1
    }"""
    ids = np.array([2, -100, 2, 1], np.int32)
    assert gradients(source, np.zeros(3), ids, target="cpu")[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_ties_share_evenly_and_nan_spreads(target):
    x = np.array([[1, 3, 3, 3], [5, 0, 5, 1], [0, np.nan, 1, 2], [-np.inf] * 4])
    source = "def f(double(N,K) X) -> (Y) { Y(n) max=! X(n,k) }"
    expected = [[0, 1 / 3, 1 / 3, 1 / 3], [0.5, 0, 0.5, 0], [np.nan] * 4, [0.25] * 4]
    np.testing.assert_array_equal(gradients(source, x, target=target)[0], expected)


def test_every_maximum_finds_its_winner_when_multiply_adds_fuse():
    source = """def f(float(M,K) A, float(K,N) B, float(K) C) -> (Y) {
        Y(m,n) max=! A(m,k) * B(k,n) + C(k)
    }"""
    a, b, c = (x.astype(np.float32) for x in draw((19, 23), (23, 21), (23,)))
    wins = np.bincount((a[:, :, None] * b + c[:, None]).argmax(1).ravel(), minlength=23)
    np.testing.assert_array_equal(gradients(source, a, b, c, target="cpu")[2], wins)


def test_products_with_zeros_to_second_order():
    x = np.array(list(itertools.product([0.0, 2.0, -3.0], repeat=3)))
    source = "def f(double(N,K) X) -> (Y) { Y(n) *=! X(n,k) }"
    others = np.roll(x, 1, axis=1) * np.roll(x, 2, axis=1)
    np.testing.assert_array_equal(gradients(source, x)[0], others)
    check_text(source, x)


@pytest.mark.parametrize(
    "body",
    [
        "T(i) = sqrt(X(i))  Y(i) = X(i) > 0 ? T(i) : 0",
        "T(i) = X(i)  T(i) = sqrt(T(i))  U(i) = 1 * T(i)  Y(i) = U(i) where i in 2:3",
        "Y(i) = sqrt(X(i))  Y(i) = 0 where i in 0:2",
        "T(i) +=! sqrt(X(i)) where k in 0:1, exists X(k)  Y(i) = X(i) > 0 ? T(i) : 0",
    ],
)
def test_an_unused_element_leaks_no_nan(body):
    source = f"def f(double(N) X) -> (Y) {{ {body} }}"
    assert gradients(source, np.array([-1.0, 0, 4]))[0].tolist() == [0, 0, 0.25]


def test_an_unreset_result_starts_from_the_neutral_element():
    with pytest.warns(UserWarning, match="has no value before"):
        found = gradients(of_vectors("Y *= X(i) + Z(i)"), np.array([2.0, 3]), np.zeros(2))
    assert found[0].tolist() == [3, 2]


def test_mixed_widths():
    source = "def f(float(N) X, double(N) Z) -> (Y) { Y(i) = float(X(i) * Z(i)) }"
    dx, dz = gradients(source, np.float32([2, 3]), np.float64([5, 7]))
    assert (dx.dtype, dx.tolist(), dz.dtype, dz.tolist()) == ("f4", [5, 7], "f8", [2, 3])


@pytest.mark.parametrize("target", ["reference", "cpu", "cuda-sim"])
@pytest.mark.parametrize("dtype", ["half", "bfloat16"])
def test_a_nan_in_a_short_input_shows_in_its_gradient(target, dtype):
    source = f"def f({dtype}(N) X) -> (Y) {{ Y(i) = sin(X(i)) }}"
    x, seed = np.array([0, np.nan, 1]).astype(as_dtype(dtype).numpy), np.float32([2, 0, 0])
    (found,) = gradients(source, x, seeds=[seed], target=target)
    np.testing.assert_array_equal(found.astype(np.float32), [2, np.nan, 0])


def test_half_gradients_are_summed_in_float():
    source = "def f(half(K) X, half(N,K) A) -> (half(N) Y) { Y(n) +=! X(k) * A(n,k) }"
    dx, da = gradients(source, np.float16([2, 3]), np.ones((4096, 2), np.float16), target="cpu")
    assert dx.dtype == da.dtype == np.float16
    assert dx.tolist() == [4096, 4096]  # a sum in half stalls at 2048
    assert (da == [2, 3]).all()


def test_only_what_is_needed_is_taken_and_computed():
    source = of_vectors("T(i) = sin(Z(i))  A(i) = exp(X(i))  B(i) = X(i) * T(i)", "A, B")
    backward = differentiate(program_of(source, (3,), (3,)), wanted=[0], seeded=[0])
    assert backward.sources == (2, 4)
    assert [buffer.name for buffer in backward.program.inputs] == ["A", "A_grad"]
    assert [stage.name for stage in backward.program.stages] == ["X_grad"]


def test_names_that_look_derived():
    source = "def f(double(N) X, double(N) X_grad) -> (Y_grad, Y) {{ {} }}"
    body = "Y_grad(i) = X(i) * X_grad(i)  Y(i) = Y_grad(i) * X(i)  Y(i) = Y(i) * Y(i)"
    check_text(source.format(body), (3,), (3,))


def test_an_integer_input_has_no_gradient():
    program = program_of("def f(int32(N) Ids) -> (Y) { Y(i) = 0.5 * Ids(i) }", (3,))
    with pytest.raises(tc.ArgumentError, match="'Ids' has no gradient, since it is int32"):
        differentiate(program, [0])


def test_a_derivative_past_the_limits_names_its_statement():
    body = f"Y(i) = X(i)  Y(i) = {'lgamma(' * 90}Y(i){')' * 90}"
    with pytest.raises(tc.ArgumentError, match=r"statement 'Y#2' in line 1:.*pass backward="):
        differentiate(program_of(of_vectors(body), (3,), (3,)), [0])


def test_symbolic_sizes():
    n, r = tc.Var("N"), tc.Var("R")
    x, k = tc.Buffer("X", "float64", (2 * n + r,)), tc.Buffer("K", "float64", (r,))
    conv = tc.Reduce("C", (n,), tc.Sum, lambda i, j: x[2 * i + j] * k[j] * x[i + j], over=(r,))
    program = state_of(
        tc.LoopNest(tc.Compute("Y", (2 * n,), lambda i: conv[i // 2] * x[i]))
    ).program
    for size, taps in ((5, 3), (1, 4), (0, 2), (3, 0)):
        inputs = draw((2 * size + taps,), (taps,))
        check(program, inputs, order=2, N=size, R=taps)

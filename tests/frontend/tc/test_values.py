import numpy as np
import pytest
from scipy.special import logsumexp

from tcsched.expr.types import INDEX
from tests.builtin_truths import ARITY
from tests.frontend.tc.support import assert_same, program, run

NAN, INF = np.nan, np.inf
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("a", "b", "text", "dtype"),
    [
        ("int64", "float", "a + b", "f4"),
        ("float", "double", "a + b", "f8"),
        ("byte", "byte", "a + b", "i4"),
        ("byte", "byte", "max(a, b)", "u1"),
        ("byte", "int8", "min(a, b)", "i2"),
        ("bool", "int8", "a ? a : b", "i1"),
        ("bool", "bool", "a + b", "i4"),
        ("bool", "bool", "max(a, b)", "?"),
        ("uint32", "int32", "a * b", "i8"),
        ("uint32", "uint64", "a + 1", "u4"),
        ("uint32", "uint64", "2 * b + a", "u8"),
        ("uint32", "int32", "a + -1", "i8"),
        ("int32", "int32", "a + 3000000000", "i8"),
        ("int8", "int8", "abs(a)", "i1"),
        ("int8", "int8", "-a", "i4"),
        ("int64", "int64", "a * 0.5", "f4"),
        ("int64", "float", "sqrt(a)", "f4"),
        ("int64", "double", "sqrt(a)", "f8"),
        ("int64", "double", "pow(a, b)", "f8"),
        ("int32", "int32", "fdivide(a, b)", "f4"),
        ("float", "double", "a < b", "?"),
        ("double", "float", "1.0 / 3", "f4"),
        ("double", "double", "1.0 / 3", "f8"),
        ("double", "double", "-2147483648", "i4"),
    ],
)
@pytest.mark.parametrize(
    "form",
    ["{} a, {} b) -> y {{ y = {}", "{}(1) A, {}(1) B) -> y {{ y = {} where a = A(0), b = B(0)"],
)
def test_promotion(a, b, text, dtype, form):
    shape = (1,) if "A" in form else ()
    made = program(f"def f({form.format(a, b, text)} }}", shape, shape)
    assert made.outputs[0].dtype.numpy == np.dtype(dtype)
    assert made.stages[0].value.dtype is made.outputs[0].dtype


@pytest.mark.parametrize(
    ("kind", "x", "text", "expected", "dtype"),
    [
        ("double", [1, 3], "0.1 * X(i)", [0.1, 0.1 * 3], "f8"),
        ("double", [1, 1, 1], "X(i) * (1.0 / N)", [1 / 3] * 3, "f8"),
        ("double", [1, 1], "X(i) * sqrt(i + 2)", np.sqrt([2, 3]), "f8"),
        ("double", [1, -1], "X(i) * (X(i) > 0 ? 0.1 : 0.2)", [0.1, -0.2], "f8"),
        ("double", [1], "X(i) * float(0.1)", [np.float32(0.1)], "f8"),
        ("double", [0.1], "X(i) == 0.1", [True], "?"),
        ("float", [0.1], "X(i) == 0.1", [True], "?"),
        ("float", [0], "X(i) + double(0.1)", [0.1], "f8"),
        ("int", [-7, 7], "X(i) / 2", [-4, 3], "i4"),
        ("int", [-7, 7], "X(i) % -2", [-1, -1], "i4"),
        ("int", [0], "X(i) + 10 * (-7 / 2) + -7 % 2 + 5 / 0 + 5 % 0", [-39], "i4"),
        ("int", [2**31 - 1], "X(i) + 1", [-(2**31)], "i4"),
        ("float", [-7, 7], "X(i) % 2 + -7.5 % 2", [1.5, 1.5], "f4"),
        ("float", [-2.7, 2.7], "int(X(i)) + int(-2.7)", [-4, 0], "i4"),
        ("float", [0, 0.5, NAN], "bool(X(i))", [False, True, True], "?"),
        ("float", [NAN, 1], "max(X(i), 2)", [NAN, 2], "f4"),
        ("float", [NAN, 3], "fmax(X(i), 2)", [2, 3], "f4"),
        ("float", [0], "X(i) + round(2.5) + round(-0.5)", [2], "f4"),
        ("float", [-1, 4], "X(i) > 0 ? sqrt(X(i)) : 0", [0, 2], "f4"),
        ("uint32", [0], "X(i) - 1", [2**32 - 1], "u4"),
        ("uint64", [1], "18446744073709551615 - X(i)", [2**64 - 2], "u8"),
        ("byte", [3, 200], "abs(X(i))", [3, 200], "u1"),
        ("int", [0, 0], "byte(i + 255)", [255, 0], "u1"),
        ("int", [0, 0], "(i > 0) + i", [0, 2], "i4"),
        ("int", [0, 0], "i * 2000000000 * 2", [0, 4 * 10**9 - 2**32], "i4"),
        ("int", [0, 0], "i * 2000000000 * 2 > 0", [False, True], "?"),
        ("int", [0, 0], "float(N * 2000000000)", [4e9, 4e9], "f4"),
        ("int", [0, 0, 0], "uint32(i) * 4000000000 % 7", [0, 3, (8 * 10**9 % 2**32) % 7], "u4"),
        ("int", [0, 0, 0], "i * 4611686018427387904 < 0", [False, False, True], "?"),
    ],
)
def test_expressions(kind, x, text, expected, dtype):
    source = f"def f({kind}(N) X) -> Y {{ Y(i) = {text} where i in 0:N }}"
    assert_same(run(source, x), expected, dtype)


def test_every_builtin_is_callable():
    for name, count in ARITY.items():
        source = f"def f(double a) -> y {{ y = {name}(a{', 1' * (count - 1)}) }}"
        assert program(source, ()).outputs[0].dtype.numpy == np.float64


@pytest.mark.parametrize(
    ("result", "body", "expected", "dtype"),
    [
        ("Y", "Y +=! U(i)", 600, "i4"),
        ("Y", "Y() max=! U(i)", 250, "u1"),
        ("uint32 Y", "Y +=! U(i)", 600, "u4"),
        ("byte Y", "t +=! U(i) Y = byte(t)", 600 % 256, "u1"),
        ("Y", "s +=! X(i) Y(i) = X(i) / s()", [1 / 7, 2 / 7, 4 / 7], "f8"),
        ("Y", "Y(i) = X(i - 1) + X(i + 1)", [0, 5], "f8"),
        ("Y", "Y(i) *=! X(i + k) where k in -1:1", [1, 2, 8], "f8"),
        ("Y", "Y(i) = 1 where i in 2:2", [0, 0], "i4"),
        ("Y", "Y min=! X(k) where k in 0:0", INF, "f8"),
        ("Y", "Y max=! U(k) - 1 where k in 0:0", -(2**31), "i4"),
        ("Y", "Y(i) = X(i) Y(i) += Y(i)", [2, 4, 8], "f8"),
        ("Y", "Y(i) = X(i) Y(i) = 0.1 where i in 1:2", [1, 0.1, 4], "f8"),
        ("Y", "Y(i) = X(i) Y(i) +=! X(i + 2)", [4, 0, 0], "f8"),
        ("double(N) Y", "Y(i) = 0.1 * i", [0, 0.1, 0.2], "f8"),
        ("Y", "Y(i) = 0.1 where i in 0:2", [0.1, 0.1], "f8"),
        ("Y", "Y(i) = 0.1 where i in 0:2 Y(i) += X(i)", [1.1, 2.1], "f8"),
        ("Y", "Y(i) = 0 where i in 0:2 Y(i) max= U(i)", [150, 200], "u1"),
        ("Y", "Y(i) = 3 where i in 0:2 Y(i) = Y(i) / X(i)", [3, 1.5], "f8"),
        ("Y", "Y(i) = 3 where i in 0:1 Y(i) = Y(i) + uint64(U(i))", [153], "u8"),
        ("Y", "t = 3 Y = t / 2 t += X(i)", 1.5, "f8"),
        ("Y", "t = 0.1 Y = t * X(0)", 0.1, "f8"),
        ("Y", "Y(i) = c * X(i) where c = 0.1", [0.1, 0.2, 0.4], "f8"),
        ("Y", "Y(i) = 5 where exists X(i), exists X(int(X(i)) + 9)", [5, 5, 5], "i4"),
        ("Y", "Y(i) = i < N ? X(i) : U(i - N) where i in 0:N+2", [1, 2, 4, 150, 200], "f8"),
        ("Y", "Y(i) = i >= N || X(i) > 1 where i in 0:4", [False, True, True, True], "?"),
        ("Y", "Y(i, i) +=! X(i)", np.diag([1, 2, 4]), "f8"),
        ("Y", "Y(t) +=! X(i) * X(k) where t = i + k", np.convolve([1, 2, 4], [1, 2, 4]), "f8"),
        ("double(4) Y", "Y(U(i) / 100) max=! X(i)", [-INF, 1, 4, -INF], "f8"),
        ("Y", "Y(i) = X(i) Y(U(i) / 100) *= X(i)", [1, 2, 32], "f8"),
    ],
)
def test_statements(result, body, expected, dtype):
    source = f"def f(double(N) X, byte(N) U) -> ({result}) {{ {body} }}"
    assert_same(run(source, [1, 2, 4], [150, 200, 250]), expected, dtype)


@pytest.mark.parametrize(("s", "w"), [(1, 1), (2, 3), (4, 2)])
def test_pooling_with_integer_parameters(s, w):
    source = "def f(float(N) X, int32 s, int32 w) -> (Y) { Y(i) max=! X(s * i + k) where k in 0:w }"
    x = RNG.normal(size=11)
    expected = np.lib.stride_tricks.sliding_window_view(x, w)[::s].max(1)
    assert_same(run(source, x, s, w), expected, "f4")


def test_scalars_that_are_read_at_run_time():
    source = """def f(float(N) X, float a, int n, uint64 seed) -> (Y, z) {
        Y(i) = n > 0 ? a * X(i + 1) : n * N where i in 0:N
        z = seed / 2
    }"""
    y, z = run(source, [1, 2], 0.5, -3, 2**64 - 2)
    assert_same(y, [-6, -6], "f4")
    assert_same(z, 2**63 - 1, "u8")
    with pytest.raises(IndexError, match="'X'"):
        run(source, [1, 2], 0.5, 1, 0)


@pytest.mark.parametrize(
    ("kind", "s"), [("int64", -(2**63)), ("int64", 2**63 - 1), ("uint64", 2**64 - 1), ("uint64", 1)]
)
def test_an_index_compares_with_any_scalar(kind, s):
    source = f"def f({kind} s) -> Y {{ Y(i) = i < s where i in 0:3 }}"
    assert_same(run(source, s), [i < s for i in range(3)], "?")
    assert program(source, ()).stages[0].value.left.dtype is not INDEX  # no difference to overflow


def test_a_padded_convolution():
    source = """def f(int(N,H) X, int(R) K) -> Y {
        Y(n, h) +=! K(r) * (h + r >= 1 && h + r <= H ? X(n, h + r - 1) : 0) where h in 0:H
    }"""
    x, k = RNG.integers(-9, 9, (2, 5)), [1, 2, 3]
    assert_same(run(source, x, k), [np.correlate(row, k, "same") for row in x], "i4")


def test_a_triangle_takes_the_shape_of_its_matrix():
    a = RNG.normal(size=(3, 4))
    assert_same(
        run("def f(double(M,N) A) -> L { L(i, j) = i >= j ? A(i, j) : 0 }", a), np.tril(a), "f8"
    )


GATHER = "def f(double(V,D) Table, int32(N) Ids) -> Y { Y(n, d) = Table(Ids(n), d) }"
HISTOGRAM = "def f(int32(N) Ids, int32 B) -> (int32(B) Hist) { Hist(Ids(n)) +=! 1 }"


def test_gather_and_scatter():
    table, ids = RNG.normal(size=(4, 2)), [3, 0, 3, 1]
    assert_same(run(GATHER, table, ids), table[ids], "f8")
    assert_same(run(HISTOGRAM, ids, 6), np.bincount(ids, minlength=6), "i4")


@pytest.mark.parametrize("bad", [-1, 4])
def test_bad_subscripts_raise(bad):
    with pytest.raises(IndexError, match="'Table'"):
        run(GATHER, np.ones((4, 2)), [0, bad])
    with pytest.raises(IndexError, match="'Hist'"):
        run(HISTOGRAM, [0, bad], 4)
    with pytest.raises(IndexError, match="'X'"):
        run(f"def f(int(N) X) -> Y {{ Y(i) = i > 0 ? X(i * {bad}) : 0 where i in 0:2 }}", [0] * 4)


ROWS = np.array(
    [
        [1, 3, 3, 1],
        [1, NAN, INF, NAN],
        [-INF, -INF, -INF, -INF],
        [INF, INF, INF, INF],
        [-INF, INF, 0, 1],
        [0.0, -0.0, 0.0, -0.0],
        [1e300, 1e300, -1e300, -INF],
        [-1000, -1001, -1002, -INF],
    ]
)


@pytest.mark.parametrize("name", ["argmin", "argmax"])
def test_argmin_and_argmax(name):
    def positions(kind, right, x):
        return run(f"def f({kind}(M,N) X) -> Y {{ Y(i) {name}=! {right} }}", x)

    truth, whole = getattr(np, name), RNG.integers(0, 3, (6, 4))
    assert_same(positions("double", "X(i, k)", ROWS), truth(ROWS, 1), "i8")
    assert_same(positions("double", "2 * X(i, k)", ROWS), truth(ROWS, 1), "i8")
    assert_same(positions("byte", "X(i, k)", whole), truth(whole, 1), "i8")
    assert_same(positions("bool", "X(i, k)", whole), truth(whole > 0, 1), "i8")
    shifted = positions("double", "2 * X(i - 1, k + 2) where k in -2:2", ROWS)
    assert_same(shifted, [0, *truth(ROWS, 1) - 2], "i8")


@pytest.mark.parametrize("right", ["X(i, k)", "X(i, k + 1) * 1 where k in -1:3"])
def test_logsumexp(right):
    found = run(f"def f(double(M,N) X) -> Y {{ Y(i) logsumexp=! {right} }}", ROWS)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, logsumexp(ROWS, 1), rtol=1e-14)


def test_logsumexp_over_any_number_of_indices():
    source = """def f(int(M,N) X) -> (a, B, C) {
        a logsumexp=! X(i, j)
        B(i) logsumexp=! X(i, j) where j in 0:0
        C(i) = 1.5 * X(i, 0)
        C(i) logsumexp=! X(i, 1) where i in 1:2
    }"""
    x = RNG.integers(100, 105, (3, 2))
    a, b, c = run(source, x)
    np.testing.assert_allclose(a, np.float32(logsumexp(x)), rtol=1e-6, strict=True)
    assert_same(b, [-INF] * 3, "f4")
    assert_same(c, [-INF, x[1, 1], -INF], "f4")


@pytest.mark.parametrize("span", ["0:N + 5", "1:2", "N + 1:N + 2"])
def test_a_later_logsumexp_of_nothing_stays_inside_its_target(span):
    body = f"Y(i) = X(i)  Y(i) logsumexp=! X(k) where i in {span}, k in 0:0"
    assert_same(run(f"def f(float(N) X) -> Y {{ {body} }}", [1, 2, 3]), [-INF] * 3, "f4")


def test_a_folded_power_has_the_special_values_of_c():
    source = "def f() -> (a, b) { a = pow(-1e999, 0.5)  b = 1 / pow(-0.0, 0.5) }"
    assert_same(np.array(run(source)), [INF, INF], "f4")


@pytest.mark.parametrize("formula", ["min({a}, {b})", "max({b}, {a})"])
def test_folded_zeros_have_the_sign_of_computed_ones(formula):
    folded, computed = formula.format(a="0.0", b="-0.0"), formula.format(a="a", b="b")
    y, z = run(f"def f(float a, float b) -> (Y, Z) {{ Y = {folded}  Z = {computed} }}", 0.0, -0.0)
    assert np.signbit(y) == np.signbit(z)

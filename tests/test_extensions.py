"""The language's extensions, from text to machine code, large enough for tiles and threads."""

import ml_dtypes
import numpy as np
import pytest
import scipy.signal
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import tcsched as tc
from tests.autoschedule.machines import MACHINES, RandomDecisions
from tests.helpers import nest_for, numbers

CONVOLUTION = """def f({0}(C,H,W) X, {0}(F,C,R,S) K, int32 p) -> Y {{
    Y(f,y,x) +=! (y + r >= p && y + r < H + p && x + s >= p && x + s < W + p
                  ? X(c, y + r - p, x + s - p) : 0) * K(f,c,r,s)
    where y in 0:H + 2 * p - R + 1, x in 0:W + 2 * p - S + 1 }}"""


def convolved(x, k, pad):
    wide = np.pad(x.astype(np.float64), [(0, 0), (pad, pad), (pad, pad)])
    return [scipy.signal.correlate(wide, one.astype(float), "valid", "direct")[0] for one in k]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_convolution_whose_padding_is_a_parameter(dtype):
    x, k = numbers(5, 13, 21, dtype=dtype), numbers(12, 5, 3, 3, dtype=dtype)
    op = tc.define(CONVOLUTION.format(dtype))
    assert_array_equal(op(x, k, 2), convolved(x, k, 2))
    assert "padded=True" in str(op.compile(x, k, 2).schedule)


def test_a_padded_convolution_of_views_whose_sizes_vary():
    op, k = tc.define(CONVOLUTION.format("float"), dynamic=("H", "W")), numbers(4, 3, 3, 3)
    for shape in [(1, 1, 3), (9, 30, 3)]:
        x = numbers(*shape).transpose(2, 0, 1)
        assert_array_equal(op(x, k, 1), convolved(x, k, 1))


def test_pooling_by_integer_parameters():
    op = tc.define("""def f(float(N) X, int32 s, int32 w) -> Y {
        Y(i) max=! X(s * i + k) where k in 0:w }""")
    x = numbers(5001)
    for stride, width in [(2, 3), (7, 5)]:
        assert_array_equal(op(x, stride, width), sliding_window_view(x, width)[::stride].max(1))


@pytest.mark.parametrize(
    ("reducer", "fold", "start"), [("+", np.add, 0), ("max", np.maximum, -np.inf)]
)
def test_a_scatter_folds_its_collisions(reducer, fold, start):
    op = tc.define(f"""def f(float(N,D) X, int64(N) I, int32 B) -> (float(B,D) Y) {{
        Y(I(n), d) {reducer}=! X(n,d) }}""")
    x, rows = numbers(3000, 37), abs(numbers(3000, dtype="int64"))
    expected = np.full((12, 37), start, np.float32)
    fold.at(expected, rows, x)
    assert_array_equal(op(x, rows, 12), expected)
    rows[-1] = 12
    with pytest.raises(IndexError, match="'Y'"):
        op(x, rows, 12)


@pytest.mark.parametrize("name", ["argmin", "argmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_extreme_wins_and_a_nan_beats_all(name, axis):
    x = numbers(300, 211)
    x[7, [100, 30]] = x[[200, 90], 5] = np.nan
    op = tc.define(f"def f(float(M,N) X) -> Y {{ Y({'nm'[axis]}) {name}=! X(m,n) }}")
    assert_array_equal(op(x), getattr(x, name)(axis))


def test_logsumexp_neither_overflows_nor_makes_nan():
    x = 300 * numbers(200, 301)
    x[3], x[4, 17] = -np.inf, np.inf
    found = tc.define("def f(float(M,N) X) -> Y { Y(m) logsumexp=! X(m,n) }")(x)
    assert_allclose(found, scipy.special.logsumexp(x.astype(np.float64), 1), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_long_16_bit_sums_do_not_stall(dtype):
    op = tc.define(f"def f({dtype.__name__}(N) X) -> ({dtype.__name__} s) {{ s +=! X(i) }}")
    assert op(np.full(1 << 20, 2.0**-6, dtype)) == 1 << 14


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_views_and_nan(dtype):
    x = numbers(40, 38).astype(dtype)
    x[5, 7], x[9] = np.nan, -np.inf
    name, view = dtype.__name__, x.T[::2, ::-1].T
    op = tc.define(f"def f({name}(M,N) X) -> ({name}(M) Y) {{ Y(m) max=! X(m,n) }}")
    for array in (x, view):
        assert_array_equal(op(array).astype("f4"), array.astype("f4").max(1))


LAYERS = tc.define("""
def f(half(M,K) X, bfloat16(N,K) U, half(N) V) -> (half(M,N) H, bfloat16(M) Y) {
    T(m,k) = X(m,k) + 1
    H(m,n) +=! T(m,k) * U(n,k)
    H(m,n) = fmax(H(m,n), V(n))
    Y(m) +=! H(m,n) }""")


def check_layers(seed):
    rng = np.random.default_rng(seed)
    m, k, n = rng.choice([1, 7, 24, 65, 300], 3)
    x, v = numbers(m, k, dtype="f2"), numbers(n, dtype="f2")
    u = numbers(n, k).astype(ml_dtypes.bfloat16)
    machine = list(MACHINES.values())[seed % len(MACHINES)]
    nest = nest_for(LAYERS.loop_nest(x, u, v), machine, RandomDecisions(seed))
    hidden, total = tc.build(nest, schedule=tc.Schedule())(x, u, v)
    assert_array_equal(hidden, np.fmax(((x.astype("f4") + 1) @ u.astype("f4").T).astype("f2"), v))
    assert_array_equal(total, hidden.astype("f4").sum(1).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("seed", range(4))
def test_16_bit_results_at_random_points_of_the_space(seed):
    check_layers(seed)

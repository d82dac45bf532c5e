"""Mistakes that a loop compiler easily makes. docs/contributing.md numbers them."""

import contextlib
import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tests.helpers import on_each_target, refusal, replay, run

NAN, INF = np.nan, np.inf


def floats(values):
    return np.array(values, np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def define(text):
    return tc.define(f"def f{text}")


def result(target, text, inputs, steps=None, **named):
    """The operator's result after a chain of steps; with None, by the default schedule."""
    op = define(text)
    schedule = steps and replay(op.loop_nest(*inputs), f"nest.{steps}").schedule
    return op(*inputs, schedule=schedule, target=target, **named)


@pytest.mark.parametrize("factor", [8, 16, 64])
@on_each_target
def test_hazard_01_masked_lanes_hold_the_neutral_element(target, factor):
    steps = f'split_with_mask("Y.k", {factor}).vectorize("Y.k_inner")'
    signed = (np.arange(11) - np.arange(2)[:, None] - 100).astype("int8")
    unsigned = np.tile(np.arange(200, 211, dtype="uint8"), (2, 1))
    greatest = result(target, "(int8(M,K) X) -> Y { Y(m) max=! X(m,k) }", [signed], steps)
    least = result(target, "(uint8(M,K) X) -> Y { Y(m) min=! X(m,k) }", [unsigned], steps)
    assert (greatest.tolist(), least.tolist()) == ([-90, -91], [200, 200])


@on_each_target
def test_hazard_02_rfactor_twice_under_masks(target):
    steps = (
        'split_with_mask("s.i", 8).rfactor("s.i_inner")'
        '.split_with_mask("s.i_outer", 2).rfactor("s.i_outer_inner")'
    )
    x = np.arange(1, 38, dtype="int32")
    assert result(target, "(int32(N) X) -> s { s +=! X(i) }", [x], steps) == 703


@on_each_target
def test_hazard_03_masked_lanes_read_nothing_around_a_view(target):
    view = np.full((9, 13), NAN, np.float32)[2:7, 3:10]
    view[...] = 1
    steps = (
        'split_with_mask("s.i", 2).split_with_mask("s.j", 4)'
        '.rfactor("s.i_inner").rfactor("s.j_inner")'
    )
    for chain in steps, steps + '.vectorize("s.j_inner")':
        assert result(target, "(float(M,N) X) -> s { s +=! X(i,j) }", [view], chain) == 35


@on_each_target
def test_hazard_04_masked_lanes_of_a_gather_raise_nothing(target):
    inputs = [floats([10, 20, 30]), np.int32([2, 0, 1, 1, 2, 99, 99, 99])[:5]]
    steps = 'split_with_mask("Y.i", 8).vectorize("Y.i_inner")'
    y = result(target, "(float(V) T, int32(N) I) -> Y { Y(i) = T(I(i)) }", inputs, steps)
    assert y.tolist() == [30, 10, 20, 20, 30]


@on_each_target
def test_hazard_05_a_range_satisfies_every_read(target):
    y = result(target, "(float(N) A) -> Y { Y(i) = A(i) + A(2 * i + 3) }", [floats(range(10))])
    assert y.tolist() == [3, 6, 9, 12]


@pytest.mark.parametrize("steps", [None, 'vectorize("Y.i")'])
@on_each_target
def test_hazard_06_the_branch_not_taken_is_not_read(target, steps):
    text = "(float(N) A, float(M) B) -> Y { Y(i) = i < N ? A(i) : B(i - N) where i in 0:N+M }"
    y = result(target, text, [floats([1, 2, 3]), floats([7, 8])], steps)
    assert y.tolist() == [1, 2, 3, 7, 8]


@pytest.mark.parametrize("axis", "ikj")
@pytest.mark.parametrize(
    "step", ['fuse_consumer("Y", {!r})', 'cache_write("T", {!r})', 'store_at("T", {!r})']
)
@on_each_target
def test_hazard_07_a_local_buffer_outlives_its_reduction_loops(target, axis, step):
    op = define("(float(I,K,J) X) -> Y { T(i,j) +=! X(i,k,j)  Y(i,j) = 2 * T(i,j) }")
    nest = op.loop_nest((6, 10, 6)).split("T.i", 4).split("T.j", 4).split("T.k", 4)
    nest.reorder(*[f"T.{name}_{half}" for half in ("outer", "inner") for name in "ikj"])
    with contextlib.suppress(tc.ScheduleError):
        replay(nest, "nest." + step.format(f"T.{axis}_outer"))
    assert_array_equal(run(nest, target, ones(6, 10, 6)), 20 * ones(6, 6))


@on_each_target
def test_hazard_08_a_vectorized_reduction_adds_all_its_lanes(target):
    text = "(float(M,K) X) -> Y { Y(m) +=! X(m,k) }"
    assert result(target, text, [ones(3, 24)], 'vectorize("Y.k")').tolist() == [24] * 3


@on_each_target
def test_hazard_09_a_nest_still_runs_after_refusals(target):
    nest = define("(float(N) X) -> Y { T(i) = X(i) + 1  Y(i) = 3 * T(i) }").loop_nest((3,))
    for step in 'compute_at("Y", "T.i")', 'split("Y.i", 0)', 'split("Y.i", -2)':
        assert "refused" in refusal(nest, step)
    assert run(nest, target, floats([0, 1, 2])).tolist() == [3, 6, 9]


@on_each_target
def test_hazard_10_more_than_2_to_the_31_elements(target):
    # Private anonymous pages that are only read all share one page of zeros.
    x = np.frombuffer(mmap.mmap(-1, 2**31 + 9, access=mmap.ACCESS_COPY), np.uint8)
    x[0], x[-1] = 1, 5
    ends = "(uint8(N) X) -> Y { Y(i) +=! int64(X(n * (N - 1))) where i in 0:1, n in 0:2 }"
    assert result(target, ends, [x]).tolist() == [6]
    if target == "cpu":  # the evaluator would take an hour
        total = "(uint8(N) X) -> Y { Y(i) +=! int64(X(n)) where i in 0:1 }"
        assert result(target, total, [x]).tolist() == [6]


@pytest.mark.parametrize("steps", [None, 'unroll("Q.i")', 'vectorize("Q.i")'])
@on_each_target
def test_hazard_11_integer_division_floors_and_never_traps(target, steps):
    inputs = [np.int32([-9, 9, -9, 4, -(2**31)]), np.int32([4, -4, -4, 0, -1])]
    quotients, remainders = [-3, -3, 2, 0, -(2**31)], [3, -3, -1, 0, 0]
    head = "(int32(N) A, int32(N) B) -> "
    for symbol, expected in ("/", quotients), ("%", remainders):
        text = head + f"Q {{ Q(i) = A(i) {symbol} B(i) }}"
        assert result(target, text, inputs, steps).tolist() == expected
    text = head + "(Q, R) { Q(i) = A(i) / B(i)  R(i) = A(i) % B(i) }"
    both = result(target, text, inputs, steps and f"{steps}.{steps.replace('Q', 'R')}")
    assert_array_equal(both, [quotients, remainders])


@on_each_target
def test_hazard_11_integer_division_floors_in_subscripts_and_constants(target):
    text = """(int32(N) X) -> Y {
        Y(i) = 100 * X((i - 3) / 2 + 2) + 10 * X((i - 3) % 4) + -7 / 2 + -7 % 2 + 5 / 0
        where i in 0:6
    }"""
    expected = [100 * ((i - 3) // 2 + 2) + 10 * ((i - 3) % 4) - 3 for i in range(6)]
    for steps in None, 'vectorize("Y.i")':
        assert result(target, text, [np.arange(4, dtype="int32")], steps).tolist() == expected


@pytest.mark.parametrize("steps", [None, 'unroll("s.i")', 'vectorize("s.i")'])
@pytest.mark.parametrize(("reducer", "neutral"), [("max", -INF), ("min", INF)])
@on_each_target
def test_hazard_12_a_reduction_keeps_nan_and_infinity(target, steps, reducer, neutral):
    op = define(f"(float(N) X) -> s {{ s {reducer}=! X(i) }}")
    schedule = steps and replay(op.loop_nest((19,)), f"nest.{steps}").schedule
    kernel = op.compile((19,), schedule=schedule, target=target)
    for position in range(19):
        assert np.isnan(kernel(floats([NAN if i == position else i for i in range(19)])))
    assert kernel(neutral * ones(19)) == neutral


@pytest.mark.parametrize("steps", [None, 'unroll("Y.i")', 'vectorize("Y.i")'])
@pytest.mark.parametrize(
    ("name", "expected"), [("max", NAN), ("min", NAN), ("fmax", 2), ("fmin", 2)]
)
@on_each_target
def test_hazard_12_max_keeps_nan_and_fmax_drops_it(target, steps, name, expected):
    text = f"(float(N) A, float(N) B) -> Y {{ Y(i) = {name}(A(i), B(i)) }}"
    y = result(target, text, [floats([NAN, 2]), floats([2, NAN])], steps)
    assert_array_equal(y, [expected] * 2)


@pytest.mark.parametrize("steps", [None, 'unroll("Y.i")', 'vectorize("Y.i")'])
@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
@on_each_target
def test_hazard_12_math_at_nan_infinity_and_overflow(target, steps, name):
    x = floats([NAN, INF, -INF, 0, -0.0, 89, -104, -1, 3e38])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    y = result(target, f"(float(N) X) -> Y {{ Y(i) = {name}(X(i)) }}", [x], steps)
    np.testing.assert_allclose(y, expected, rtol=1e-6, atol=1e-44)


@pytest.mark.parametrize(("count", "term"), [(2**25, 1.0), (20_000_000, 0.1)])
def test_hazard_13_long_sums_do_not_stall(count, term):
    """This is a promise of the default schedule; the evaluator adds in the order of the loops."""
    x, total = np.full(count, term, np.float32), count * float(np.float32(term))
    assert result("cpu", "(float(N) X) -> s { s +=! X(i) }", [x]) == pytest.approx(total, rel=1e-4)
    columns = result("cpu", "(float(K,N) X) -> Y { Y(n) +=! X(k,n) }", [x.reshape(-1, 8)])
    np.testing.assert_allclose(columns, total / 8, rtol=1e-4)


@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
@pytest.mark.parametrize(("reducer", "neutral"), [("+", 0), ("*", 1), ("max", -INF)])
@on_each_target
def test_hazard_14_empty_dimensions(target, shape, reducer, neutral):
    text, y = f"(float(M,K) X) -> Y {{ Y(m) {reducer}=! X(m,k) }}", 7 * ones(shape[0])
    assert result(target, text, [ones(*shape)], outputs=y).tolist() == [neutral] * shape[0]
    with pytest.warns(UserWarning, match="'Y'"):
        y = result(target, text.replace("!", ""), [ones(*shape)])
    assert y.tolist() == [neutral] * shape[0]


@on_each_target
def test_hazard_14_one_element_split_by_eight(target):
    text, steps = "(float(M,K) X) -> Y { Y(m) +=! X(m,k) }", 'split("Y.m", 8).split("Y.k", 8)'
    odd_strides = np.lib.stride_tricks.as_strided(floats([5]), (1, 1), (-12, 7))
    for x in floats([[5]]), odd_strides:
        assert result(target, text, [x], steps).tolist() == [5]


@on_each_target
def test_hazard_23_names_that_mean_something_in_generated_code(target):
    op = tc.define("""def main(float(N) register, float(N) threadIdx) -> (expf) {
        expf(i) +=! register(i) * threadIdx(i_inner)
    }""")
    inputs = floats([1, 2]), floats([3, 4])
    assert op(*inputs, target=target).tolist() == [7, 14]
    nest = op.loop_nest(*inputs).split("expf.i", 2)
    assert len(set(nest.loops)) == 3
    assert run(nest, target, *inputs).tolist() == [7, 14]

"""Mistakes that a loop compiler easily makes, on the GPU targets."""

import contextlib
import mmap
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tcsched as tc
from tcsched.codegen.cuda.emit import emit
from tcsched.hardware.gpu import named_gpu
from tcsched.loopnest.nest import state_of
from tests.helpers import numbers, refusal, replay, run
from tests.runtime.cuda.launching import launch
from tests.test_hazards import define, floats, ones, result

SM90 = named_gpu("sm_90")
NAN, INF = np.nan, np.inf
ROW_SUMS = "(float(M,K) X) -> Y { Y(m) +=! X(m,k) }"


def spreads(loop):
    """The default schedule, a vector loop and a thread loop."""
    steps = [None, f'vectorize("{loop}")', f'bind("{loop}", "threadIdx.x")']
    return pytest.mark.parametrize("steps", steps, ids=["default", "vector", "threads"])


@pytest.mark.parametrize("factor", [8, 16, 64])
@pytest.mark.parametrize("step", ['vectorize("Y.k_inner")', 'bind("Y.k_inner", "threadIdx.x")'])
def test_masked_lanes_hold_the_neutral_element(gpu_target, factor, step):
    steps = f'split_with_mask("Y.k", {factor}).bind("Y.m", "blockIdx.x").{step}'
    signed = (np.arange(11) - np.arange(2)[:, None] - 100).astype("int8")
    unsigned = np.tile(np.arange(200, 211, dtype="uint8"), (2, 1))
    greatest = result(gpu_target, "(int8(M,K) X) -> Y { Y(m) max=! X(m,k) }", [signed], steps)
    least = result(gpu_target, "(uint8(M,K) X) -> Y { Y(m) min=! X(m,k) }", [unsigned], steps)
    assert (greatest.tolist(), least.tolist()) == ([-90, -91], [200, 200])


@pytest.mark.parametrize("last", ["", '.bind("s.i_inner", "threadIdx.x")'])
def test_rfactor_twice_under_masks(gpu_target, last):
    steps = (
        'split_with_mask("s.i", 8).rfactor("s.i_inner")'
        '.split_with_mask("s.i_outer", 2).rfactor("s.i_outer_inner")'
    )
    x = np.arange(1, 38, dtype="int32")
    assert result(gpu_target, "(int32(N) X) -> s { s +=! X(i) }", [x], steps + last) == 703


@pytest.mark.parametrize(
    "last",
    [
        'rfactor("s.i_inner").rfactor("s.j_inner")',
        'bind("s.i_inner", "threadIdx.y").bind("s.j_inner", "threadIdx.x")',
    ],
)
def test_masked_lanes_read_nothing_around_a_view(gpu_target, last):
    view = np.full((9, 13), NAN, np.float32)[2:7, 3:10]
    view[...] = 1
    steps = f'split_with_mask("s.i", 2).split_with_mask("s.j", 4).{last}'
    assert result(gpu_target, "(float(M,N) X) -> s { s +=! X(i,j) }", [view], steps) == 35


@spreads("Y.i_inner")
def test_masked_lanes_of_a_gather_raise_nothing(gpu_target, steps):
    text = "(float(V) T, int32(N) I) -> Y { Y(i) = T(I(i)) }"
    table, indices = floats([10, 20, 30]), np.int32([2, 0, 1, 1, 2, 99, 99, 99])
    steps = steps and f'split_with_mask("Y.i", 8).{steps}'
    assert result(gpu_target, text, [table, indices[:5]], steps).tolist() == [30, 10, 20, 20, 30]
    with pytest.raises(IndexError, match="'T'"):
        result(gpu_target, text, [table, indices[1:6]], steps)


def test_a_range_satisfies_every_read(gpu_target):
    text = "(float(N) A) -> Y { Y(i) = A(i) + A(2 * i + 3) }"
    assert result(gpu_target, text, [floats(range(10))]).tolist() == [3, 6, 9, 12]


@spreads("Y.i")
def test_the_branch_not_taken_is_not_read(gpu_target, steps):
    text = "(float(N) A, float(M) B) -> Y { Y(i) = i < N ? A(i) : B(i - N) where i in 0:N+M }"
    y = result(gpu_target, text, [floats([1, 2, 3]), floats([7, 8])], steps)
    assert y.tolist() == [1, 2, 3, 7, 8]


@pytest.mark.parametrize("axis", "ikj")
@pytest.mark.parametrize(
    "step", ['fuse_consumer("Y", {!r})', 'cache_write("T", {!r})', 'store_at("T", {!r})']
)
def test_a_local_buffer_outlives_its_reduction_loops(gpu_target, axis, step):
    op = define("(float(I,K,J) X) -> Y { T(i,j) +=! X(i,k,j)  Y(i,j) = 2 * T(i,j) }")
    nest = op.loop_nest((6, 10, 6)).split("T.i", 4).split("T.j", 4).split("T.k", 4)
    nest.reorder(*[f"T.{name}_{half}" for half in ("outer", "inner") for name in "ikj"])
    nest.bind("T.i_outer", "blockIdx.x").bind("T.j_inner", "threadIdx.x")
    with contextlib.suppress(tc.ScheduleError):
        replay(nest, "nest." + step.format(f"T.{axis}_outer"))
    assert_array_equal(run(nest, gpu_target, ones(6, 10, 6)), 20 * ones(6, 6))


@spreads("Y.k")
def test_a_spread_reduction_adds_all_its_lanes(gpu_target, steps):
    assert result(gpu_target, ROW_SUMS, [ones(3, 24)], steps).tolist() == [24] * 3


def test_a_nest_still_runs_after_refusals(gpu_target):
    nest = define("(float(N) X) -> Y { T(i) = X(i) + 1  Y(i) = 3 * T(i) }").loop_nest((3,))
    nest.bind("T.i", "threadIdx.x")
    for step in 'compute_at("Y", "T.i")', 'split("Y.i", 0)', 'split("Y.i", -2)':
        assert "refused" in refusal(nest, step)
    assert run(nest, gpu_target, floats([0, 1, 2])).tolist() == [3, 6, 9]


def test_index_arithmetic_beyond_2_to_the_31(gpu_target):
    text = "(int64(N) X) -> Y { Y(i) = X(i) + int64(i * 1000000007 / 5 > 2147483647) }"
    assert result(gpu_target, text, [np.zeros(13, "int64")]).tolist() == [0] * 11 + [1, 1]


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(real_gpu):
    x = np.frombuffer(mmap.mmap(-1, 2**31 + 9, access=mmap.ACCESS_COPY), np.uint8)
    x[0], x[-1] = 1, 5
    total = "(uint8(N) X) -> Y { Y(i) +=! int64(X(n)) where i in 0:1 }"
    assert result("cuda", total, [x]).tolist() == [6]


@spreads("Q.i")
def test_integer_division_floors_and_never_traps(gpu_target, steps):
    inputs = [np.int32([-9, 9, -9, 4, -(2**31)]), np.int32([4, -4, -4, 0, -1])]
    text = "(int32(N) A, int32(N) B) -> (Q, R) { Q(i) = A(i) / B(i)  R(i) = A(i) % B(i) }"
    both = result(gpu_target, text, inputs, steps and f"{steps}.{steps.replace('Q', 'R')}")
    assert_array_equal(both, [[-3, -3, 2, 0, -(2**31)], [3, -3, -1, 0, 0]])


@spreads("Y.i")
def test_integer_division_floors_in_subscripts_and_constants(gpu_target, steps):
    text = """(int32(N) X) -> Y {
        Y(i) = 100 * X((i - 3) / 2 + 2) + 10 * X((i - 3) % 4) + -7 / 2 + -7 % 2 + 5 / 0
        where i in 0:6
    }"""
    expected = [100 * ((i - 3) // 2 + 2) + 10 * ((i - 3) % 4) - 3 for i in range(6)]
    assert result(gpu_target, text, [np.arange(4, dtype="int32")], steps).tolist() == expected


@pytest.mark.parametrize("axis", [None, "threadIdx.x", "blockIdx.x"])
@pytest.mark.parametrize(("reducer", "neutral"), [("max", -INF), ("min", INF)])
def test_a_reduction_keeps_nan_and_infinity(gpu_target, axis, reducer, neutral):
    x = np.where(np.eye(20, 19), NAN, np.arange(19)).astype(np.float32)
    x[-1] = neutral
    text = f"(float(M,N) X) -> Y {{ Y(m) {reducer}=! X(m,i) }}"
    y = result(gpu_target, text, [x], axis and f'bind("Y.i", "{axis}")')
    assert_array_equal(y, [NAN] * 19 + [neutral])


def test_max_keeps_nan_and_fmax_drops_it(gpu_target):
    text = "(float(N) A, float(N) B) -> (Y, Z) { Y(i) = max(A(i), B(i))  Z(i) = fmax(A(i), B(i)) }"
    both = result(gpu_target, text, [floats([NAN, 2]), floats([2, NAN])])
    assert_array_equal(both, [[NAN, NAN], [2, 2]])


@pytest.mark.parametrize(("count", "term"), [(2**25, 1.0), (20_000_000, 0.1)])
def test_long_sums_do_not_stall(gpu_target, count, term):
    x, total = np.full(count, term, np.float32), count * float(np.float32(term))
    assert_allclose(result(gpu_target, "(float(N) X) -> s { s +=! X(i) }", [x]), total, rtol=1e-4)


@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
@pytest.mark.parametrize(("reducer", "neutral"), [("+", 0), ("*", 1), ("max", -INF)])
def test_empty_dimensions(gpu_target, shape, reducer, neutral):
    text, y = ROW_SUMS.replace("+", reducer), 7 * ones(shape[0])
    assert result(gpu_target, text, [ones(*shape)], outputs=y).tolist() == [neutral] * shape[0]


def test_one_element_split_by_eight(gpu_target):
    steps = 'split("Y.m", 8).split("Y.k", 8).bind("Y.m_inner", "threadIdx.x")'
    odd_strides = np.lib.stride_tricks.as_strided(floats([5]), (1, 1), (-12, 7))
    for x in floats([[5]]), odd_strides:
        assert result(gpu_target, ROW_SUMS, [x], steps).tolist() == [5]


def test_one_operator_on_views_of_every_stride(gpu_target):
    op, x = define(ROW_SUMS), floats(range(9)).reshape(3, 3)
    views = [x, x.T, x[::-1, ::-1], np.broadcast_to(floats([1, 2, 3]), (3, 3))]
    views.append(np.lib.stride_tricks.sliding_window_view(floats(range(5)), 3))
    sums = [op(view, target=gpu_target).tolist() for view in views]
    assert sums == [[3, 12, 21], [9, 12, 15], [21, 12, 3], [6, 6, 6], [3, 6, 9]]


@pytest.mark.parametrize(("shift", "stride"), [(4, 4), (1, 4), (1, 5)])
def test_wide_accesses_to_unaligned_arrays(gpu_target, shift, stride):
    def placed():
        space = np.zeros(400, np.uint8)
        return np.ndarray(40, np.float32, space, -space.ctypes.data % 64 + shift, (stride,))

    x, y = placed(), placed()
    x[:] = range(40)
    steps = 'split("Y.i", 4).vectorize("Y.i_inner").bind("Y.i_outer", "threadIdx.x")'
    result(gpu_target, "(float(N) X) -> Y { Y(i) = 2 * X(i) }", [x], steps, outputs=y)
    assert y.tolist() == list(range(0, 80, 2))


def test_names_that_mean_something_in_generated_code(gpu_target):
    op = tc.define("""def main(float(N) register, float(N) threadIdx) -> (expf) {
        expf(i) +=! register(i) * threadIdx(i_inner)
    }""")
    inputs = floats([1, 2]), floats([3, 4])
    assert op(*inputs, target=gpu_target).tolist() == [7, 14]
    nest = op.loop_nest(*inputs).split("expf.i", 2).bind("expf.i_outer", "blockIdx.x")
    assert run(nest, gpu_target, *inputs).tolist() == [7, 14]


def test_a_loop_named_like_an_axis(gpu_target):
    text, x = "(float(M,N) X) -> threadIdx { threadIdx(x,y) = X(x,y) }", numbers(3, 4)
    assert_array_equal(result(gpu_target, text, [x], 'bind("threadIdx.y", "threadIdx.x")'), x)


BYTE_PRODUCT = "(int8(M,K) A, int8(K,N) B) -> C {{ C(m,n) +=! int32({}) * int32(B(k,n)) }}"


@pytest.mark.parametrize("sizes", [(13, 16), (32, 5), (1, 16), (2, 1)])
def test_the_lanes_of_a_ragged_tile_reach_one_matrix_instruction(gpu_target, sizes):
    a, b = numbers(sizes[0], 64, dtype="int8"), numbers(64, sizes[1], dtype="int8")
    steps = (
        'tile("C.m", "C.n", 16, 8).split("C.k", 32)'
        '.reorder("C.k_outer", "C.m_outer", "C.n_outer", "C.m_inner", "C.n_inner", "C.k_inner")'
        '.unroll("C.m_outer").unroll("C.n_outer").tensorize("C.m_inner", "C.n_inner", "C.k_inner")'
    )
    found = result(gpu_target, BYTE_PRODUCT.format("A(m,k)"), [a, b], steps)
    assert_array_equal(found, a.astype(int) @ b)


def test_an_operand_of_a_dot_product_that_is_a_constant_in_the_tail(gpu_target):
    a, b = numbers(6, 8, dtype="int8"), numbers(8, 3, dtype="int8")
    steps = 'split_with_tail("C.m", 4).split("C.k", 4).tensorize("C.k_inner")'
    found = result(gpu_target, BYTE_PRODUCT.format("m < 4 ? A(m,k) : int8(3)"), [a, b], steps)
    assert_array_equal(found, np.r_[a[:4], np.full((2, 8), 3)] @ b)


def test_no_prefetch_names_an_address_outside_its_tensor():
    op = define("(float(V) T, int32(N) I) -> Y { Y(i) = T(I(i)) }")
    table, indices = floats([10, 20, 30]), np.int32([2, 99, -5, 1])
    (step,) = (
        module := emit(state_of(op.loop_nest(table, indices).prefetch("T", "Y.i")).tree, SM90)
    ).steps
    reading = module.text.replace("tc::prefetch(", "failed.value += *(volatile const float*)(")
    assert reading != module.text and step.buffers == ("T", "I", "Y")
    arrays = table, indices, ones(4), np.int64([0, 0])
    assert launch("cuda-sim", reading, *arrays, block=1, name=step.name)[2][3] == 20


def test_the_simulator_catches_each_barrier_removed_from_an_emitted_kernel():
    a, b = numbers(16, 24), numbers(24, 16)
    op = define("(float(M,K) A, float(K,N) B) -> C { C(m,n) +=! A(m,k) * B(k,n) }")
    nest = op.loop_nest(a, b).tile("C.m", "C.n", 8, 8).split("C.k", 8)
    nest.reorder("C.k_outer", "C.m_inner", "C.n_inner", "C.k_inner")
    nest.bind("C.m_outer", "blockIdx.y").bind("C.n_outer", "blockIdx.x")
    nest.bind("C.m_inner", "threadIdx.y").bind("C.n_inner", "threadIdx.x")
    nest.cache_write("C", "C.n_outer").cache_read("A", "C.k_outer")
    nest.bind("A_cache.m", "threadIdx.y").bind("A_cache.k", "threadIdx.x")
    module = emit(state_of(nest).tree, SM90)
    (step,) = module.steps
    arrays = [{"A": a, "B": b, "C": ones(16, 16)}[name] for name in step.buffers]

    def product(text):
        found = launch("cuda-sim", text, *arrays, grid=(2, 2), block=step.block, name=step.name)
        return found[step.buffers.index("C")]

    assert_array_equal(product(module.text), a @ b)
    barriers = list(re.finditer(r"__syncthreads\(\);", module.text))
    assert len(barriers) == 2
    for barrier in barriers:
        with pytest.raises(tc.BackendError, match=r"a barrier is missing.*A_cache"):
            product(module.text[: barrier.start()] + module.text[barrier.end() :])

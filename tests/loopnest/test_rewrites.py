"""The verifier trusts the steps that rewrite statements, so these check what they compute."""

import numpy as np
import pytest

import tcsched as tc
from tests.helpers import assert_gives, numbers, on_each_target, refusal, run
from tests.loopnest.programs import COUNTS, ROWS


def test_a_padded_copy_keeps_a_cast_that_rounds():
    x = np.array([2**24 + 1, 3, 5], np.int32)
    op = tc.define(
        "def f(int32(N) X) -> Y { Y(i) = i >= 1 ? double(float(X(i - 1))) : 0 where i in 0:N }"
    )
    assert_gives(op.loop_nest(x).cache_read("X", padded=True), [x], [0, 2**24, 3])


@on_each_target
def test_a_padded_copy_reads_no_fill_that_the_program_does_not(target):
    n, m = tc.Var("N"), tc.Var("M")
    x, fill = tc.Buffer("x", "float32", (n,)), tc.Buffer("fill", "float32", (m,))
    y = tc.Compute("y", (n,), lambda i: tc.where(m > 0, tc.where(i >= 1, x[i - 1], fill[m - 1]), 7))
    nest = tc.LoopNest(y).cache_read("x", padded=True)
    assert run(nest, target, x=numbers(3), fill=numbers(0)).tolist() == [7, 7, 7]


@on_each_target
def test_an_inlined_sum_starts_from_positive_zero(target):
    op = tc.define("def f(float(M,K) X) -> Y { S(m) +=! X(m,k)  Y(m) = 1 / S(m) }")
    x = np.full((3, 2), -0.0, np.float32)
    assert run(op.loop_nest(x).compute_inline("S"), target, x).tolist() == [np.inf] * 3


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
@pytest.mark.parametrize(
    ("sign", "fold"), [("+", np.add), ("*", np.multiply), ("min", np.minimum), ("max", np.maximum)]
)
def test_partial_and_inlined_reductions_wrap_alike(dtype, sign, fold):
    x = (numbers(3, 5, dtype="int64") * 0x1234567 + 1).astype(dtype)
    op = tc.define(
        f"def f({dtype}(M,K) X) -> Y {{ S(m) = X(m,0)  S(m) {sign}= X(m,k)  Y(m) = double(S(m)) }}"
    )
    expected = fold(x[:, 0], fold.reduce(x, 1, dtype=dtype)).astype(np.float64)
    inlined = op.loop_nest(x).compute_inline("S").vectorize("Y.m")
    factored = op.loop_nest(x).split("S#2.k", 8).rfactor("S#2.k_inner", separate=True)
    for nest in (inlined, factored):
        np.testing.assert_array_equal(run(nest, "cpu", x), expected)


def test_wider_partial_results():
    x = np.array([[2**24, 1, 1, 1, 1]], np.float32)
    nest = tc.define(f"def f{ROWS.source}").loop_nest(x).split("Y.k", 8)
    assert "pass separate=True" in refusal(nest, 'rfactor("Y.k_outer", dtype="double")')
    assert "not a wider" in refusal(nest, 'rfactor("Y.k_outer", separate=True, dtype="half")')
    assert "exact" in refusal(COUNTS.nest(), 'rfactor("H#2.n", separate=True, dtype="int64")')
    nest.rfactor("Y.k_outer", separate=True, dtype="double")
    assert run(nest, "cpu", x).tolist() == [2**24 + 4]


@pytest.mark.parametrize("size", [2, 7])
def test_partial_results_keep_a_mask_that_their_terms_made_needless(size):
    n = tc.Var("N")
    x = tc.Buffer("x", "float32", (n,))
    shape, over = (tc.minimum(n, 3),), (2, n // 3)
    nest = tc.LoopNest(tc.Reduce("y", shape, tc.Sum, lambda i, r, k: x[i] * r, over=over))
    nest.split("y.i", 3).reorder("y.r", "y.k", "y.i_inner").rfactor("y.r")
    assert_gives(nest, [numbers(size)], numbers(size)[:3] * (size // 3))


def test_partial_results_of_a_sum_that_has_no_terms_at_any_size():
    text = "def f(float(N) X, float(2) W) -> Y { Y(i) +=! X(i) * W(k) where i in 1:N, k in 0:2-N }"
    nest = tc.define(text, dynamic="N").loop_nest((1,), (2,))
    nest.split("Y.i", 8).cache_write("Y", "Y.i_outer")
    assert_gives(nest, [numbers(2), numbers(2)], np.zeros(2, np.float32))


def test_separate_partial_results_of_a_range_that_does_not_start_at_zero():
    op, x = tc.define("def f(float(K,8) X) -> Y { Y(i) +=! X(k,i) where i in 2:8 }"), numbers(9, 8)
    nest = op.loop_nest(x).split("Y.k", 4).rfactor("Y.k_outer", separate=True)
    assert_gives(nest, [x], x.sum(0) * (np.arange(8) >= 2))


@pytest.mark.parametrize("dynamic", [(), ("M", "N")])
@pytest.mark.parametrize("block", [2048, 2**31])
def test_a_long_block_of_a_layout_stores_no_more_than_the_tensor(dynamic, block):
    op = tc.define("def f(float(M,N) X) -> Y { Y(n) +=! X(m,n) }", dynamic=dynamic)
    for x in numbers(3, 5), numbers(2, 2100):
        nest = op.loop_nest(x).cache_read("X", layout=[(0, block), (1, block), 0, 1])
        assert_gives(nest, [x], x.sum(0))


def test_a_symbolic_range_may_fill_a_declared_shape():
    op = tc.define("def f(float(K,N) X) -> (float(8) Y) { Y(i) +=! X(k,i) }", dynamic="N")
    x = numbers(5, 8)
    nest = op.loop_nest(x).split("Y.i", 48).reorder("Y.k", "Y.i_inner").cache_write("Y", "Y.k")
    np.testing.assert_array_equal(op(x, schedule=nest.schedule), x.sum(0))


@on_each_target
def test_a_fusion_that_is_right_only_at_some_sizes_is_refused_by_the_call(target):
    m, k = tc.Var("M"), tc.Var("K")
    x = tc.Buffer("x", "float32", (m, k))
    nest = tc.LoopNest(tc.Reduce("s", (m,), tc.Sum, lambda i, j: x[i, j], over=(k,)))
    nest.fuse("s.i", "s.j").split("s.i_j", 2 * 37).parallel("s.i_j_outer")
    np.testing.assert_array_equal(run(nest, target, numbers(5, 37)), numbers(5, 37).sum(1))
    with pytest.raises(tc.ScheduleError, match="threads would race"):
        run(nest, target, numbers(30, 3))


def test_a_prefetch_along_a_fused_axis_asks_once_for_each_line():
    op = tc.define("def f(float(K,H,W) X) -> Y { Y(h,w) +=! X(k,h,w) }")
    x = numbers(3, 5, 7)
    nest = op.loop_nest(x).fuse("Y.h", "Y.w").split("Y.h_w", 32).reorder("Y.k", "Y.h_w_inner")
    assert "h_w_inner < 2;" in str(nest.prefetch("X", "Y.k"))
    assert_gives(nest, [x], x.sum(0))

"""Each kind of kernel is chosen where it should be, and is right on ragged edges."""

import ml_dtypes
import numpy as np
import pytest

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.autoschedule.builder import Decisions
from tcsched.codegen.cuda.emit import emit
from tcsched.hardware.gpu import named_gpu
from tcsched.loopnest.nest import state_of
from tests.autoschedule.gpu.points import H100
from tests.devices import gpu_for
from tests.helpers import nest_for

MATMUL = "def f({0}(M,K) A, {0}(K,N) B) -> C {{ C(m,n) +=! A(m,k) * B(k,n) }}"
SOFTMAX = """def f(float(N,D) X) -> Y {
    Top(n) max=! X(n,d)  E(n,d) = exp(X(n,d) - Top(n))  Sum(n) +=! E(n,d)  Y(n,d) = E(n,d) / Sum(n)
}"""
NORM = """def f(float(N,D) X) -> (Y, Mean, Scale) {
    Mean(n) +=! X(n,d)  Mean(n) = Mean(n) / D
    Var(n) +=! (X(n,d) - Mean(n)) * (X(n,d) - Mean(n))  Scale(n) = rsqrt(Var(n) / D)
    Y(n,d) = (X(n,d) - Mean(n)) * Scale(n)
}"""
TOTAL = "def f(float(N) X) -> S { S +=! X(i) }"
PADDED = """def f({0}(C,H,W) X, {0}(F,C,R,S) K) -> (float(F,H,W) Y) {{
    Y(f,y,x) +=! K(f,c,r,s) * (y+r >= 1 && y+r <= H && x+s >= 1 && x+s <= W ? X(c,y+r-1,x+s-1) : 0)
        where y in 0:H, x in 0:W
}}"""


class Insisting(Decisions):
    """Gives these answers, whether or not the model finds them sensible."""

    def pick(self, name, options, preferred):
        return super().pick(name, [*options, self._given.get(name, preferred)], preferred)


def numbers(*shape, dtype="f4"):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def run(source, inputs, target, given=None, gpu=None):
    """The results, and the names of the steps that gave them."""
    decisions, plain = Insisting(given), tc.define(source).loop_nest(*inputs)
    nest = nest_for(plain, gpu or gpu_for(target), decisions)
    assert decisions.taken.items() >= (given or {}).items()
    return tc.build(nest, target)(*inputs), str(nest.schedule)


def launches(source, *shapes):
    nest = nest_for(tc.define(source).loop_nest(*shapes), H100, Decisions())
    return emit(state_of(nest).tree, H100).steps


@pytest.mark.parametrize(
    ("source", "shapes", "count"),
    [
        (SOFTMAX, [(4096, 1000)], 1),
        (SOFTMAX, [(100_000, 10)], 1),
        (SOFTMAX, [(512, 100_000)], 1),
        (NORM, [(4096, 768)], 1),
        (TOTAL, [(1000,)], 1),
        (TOTAL, [(10_000_000,)], 2),
        (MATMUL.format("half"), [(2048, 2048)] * 2, 1),
        (MATMUL.format("float"), [(64, 50_000), (50_000, 64)], 2),
    ],
)
def test_how_many_kernels(source, shapes, count):
    steps = launches(source, *shapes)
    assert len(steps) == count
    if np.prod(shapes[0]) > 1000:
        assert int(steps[0].grid[0]) >= H100.multiprocessors * 0.9


def test_a_large_product_gets_staged_register_tiles():
    decisions = Decisions()
    nest_for(tc.define(MATMUL.format("float")).loop_nest(*[(2048, 2048)] * 2), H100, decisions)
    assert decisions.taken["C.tile.m"] * decisions.taken["C.tile.n"] >= 64
    assert "C.chunk" in decisions.taken


@pytest.mark.parametrize("parts", [1, 3])
def test_register_tiles_with_ragged_edges(parts, gpu_target):
    a, b = numbers(140, 51), numbers(51, 76)
    name = "C" if parts == 1 else "C_partial"
    knobs = {"kind": "staged", "tile.n": 8, "tile.m": 8, "chunk": 8, "double_buffer": True}
    given = {"C.parts": parts} | {f"{name}.{knob}": value for knob, value in knobs.items()}
    found, steps = run(MATMUL.format("float"), (a, b), gpu_target, given)
    np.testing.assert_array_equal(found, a @ b)
    assert "double_buffer" in steps


@pytest.mark.parametrize("kind", ["half", "bfloat16", "int8"])
def test_tensor_cores(kind, gpu_target):
    dtype = {"half": "f2", "bfloat16": ml_dtypes.bfloat16, "int8": "i1"}[kind]
    a, b = numbers(70, 100, dtype=dtype), numbers(100, 52, dtype=dtype)
    source = MATMUL.format(kind)
    if kind == "int8":
        source = source.replace("A(m,k) * B(k,n)", "int32(A(m,k)) * int32(B(k,n))")
    found, steps = run(source, (a, b), gpu_target, {"C.parts": 1, "C.kind": "matrix"})
    np.testing.assert_array_equal(found, (a.astype("f8") @ b.astype("f8")).astype(found.dtype))
    assert "tensorize" in steps


def test_bytes_where_there_are_no_tensor_cores(gpu_target):
    source = "def f(int8(M,K) A, uint8(K,N) B) -> C { C(m,n) +=! int32(A(m,k)) * int32(B(k,n)) }"
    a, b = numbers(70, 100, dtype="i1"), numbers(100, 52, dtype="u1")
    given = {"C.parts": 1, "C.kind": "dot"}
    found, steps = run(source, (a, b), gpu_target, given, named_gpu("sm_75"))
    np.testing.assert_array_equal(found, a.astype("i4") @ b)
    assert "tensorize" in steps


@pytest.mark.parametrize(("kind", "dtype"), [("staged", "f4"), ("matrix", "f2")])
def test_a_padded_convolution(kind, dtype, gpu_target):
    x, k = numbers(20, 9, 13, dtype=dtype), numbers(24, 20, 3, 3, dtype=dtype)
    source = PADDED.format("float" if dtype == "f4" else "half")
    given = {"Y.parts": 1, "Y.pad.X": True, "Y.kind": kind}
    found, _ = run(source, (x, k), gpu_target, given)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0,), (1,), (1,)]), (3, 3), (1, 2)
    )
    np.testing.assert_array_equal(found, np.einsum("cyxrs,fcrs->fyx", windows.astype("f8"), k))


def test_two_reads_of_one_tensor_are_staged_apart(gpu_target):
    source = "def f(float(M,K) A) -> C { C(m,n) +=! fabs(A(m,k) - A(n,k)) }"
    a = numbers(90, 21)
    found, steps = run(source, (a,), gpu_target, {"C.kind": "staged"})
    np.testing.assert_array_equal(found, abs(a[:, None] - a).sum(-1))
    assert steps.count("cache_read") == 2


@pytest.mark.parametrize(("lanes", "across"), [(1, False), (8, False), (64, False), (8, True)])
def test_rows_that_keep_several_results(lanes, across, gpu_target):
    x = numbers(37, 44)
    given = {"Y.lanes": lanes, "Y.across": across}
    (y, mean, scale), steps = run(NORM, (x,), gpu_target, given)
    np.testing.assert_allclose(mean, x.mean(1), atol=1e-6)
    np.testing.assert_allclose(scale, 1 / x.std(1), 1e-5)
    np.testing.assert_allclose(y, (x - mean[:, None]) * scale[:, None], atol=1e-5)
    assert steps.count("keep=True") == 2


def test_a_matrix_plus_its_transpose(gpu_target):
    a = numbers(70, 70)
    found, steps = run("def f(float(N,N) A) -> Y { Y(i,j) = A(i,j) - A(j,i) }", (a,), gpu_target)
    np.testing.assert_array_equal(found, a - a.T)
    assert "read=1" in steps


def test_a_crowded_scatter_gets_copies_of_its_target(gpu_target):
    source = "def f(float(N,D) X, int32(N) G) -> (float(9,D) S) { S(G(n), d) +=! X(n,d) }"
    x, groups = numbers(20_001, 3), numbers(20_001, dtype="i4") + 4
    found, steps = run(source, (x, groups), gpu_target)
    np.testing.assert_array_equal(found, [x[groups == group].sum(0) for group in range(9)])
    assert "separate=True" in steps
    groups[777] = 9
    with pytest.raises(IndexError, match="'S'"):
        run(source, (x, groups), gpu_target)


def test_a_transpose_with_a_second_operand(gpu_target):
    source = "def f(float(N,H,W) A, float(N,W,H) B) -> Y { Y(n,x,y) = A(n,y,x) + B(n,x,y) }"
    a, b = numbers(3, 70, 132), numbers(3, 132, 70)
    found, steps = run(source, (a, b), gpu_target)
    np.testing.assert_array_equal(found, a.swapaxes(1, 2) + b)
    assert steps.count("cache_read") == 1


@pytest.mark.parametrize("given", [{}, {"S.parts": 1, "S.lanes": 1}], ids=["default", "one thread"])
def test_a_long_sum_stays_accurate(given, gpu_target):
    x = np.full(3_000_001, 0.1, "f4")
    assert run(TOTAL, (x,), gpu_target, given)[0] == pytest.approx(x.sum(dtype="f8"), rel=1e-4)


def test_a_long_staged_sum_stays_accurate(gpu_target):
    a, b = np.full((8, 60_000), 0.1, "f4"), np.ones((60_000, 8), "f4")
    found, _ = run(MATMUL.format("float"), (a, b), gpu_target, {"C.parts": 1, "C.kind": "staged"})
    np.testing.assert_allclose(found, a.astype("f8") @ b, 1e-4)


def test_symbolic_sizes(gpu_target):
    m, n, k = map(tc.Var, "MNK")
    a, b = tc.Buffer("a", "float32", (m, k)), tc.Buffer("b", "float32", (k, n))
    c = tc.Reduce("c", (m, n), tc.Sum, lambda i, j, r: a[i, r] * b[r, j], over=(k,))
    top = tc.Reduce("top", (m,), tc.Max, lambda i, j: c[i, j], over=(n,))
    kernel = tc.build(
        tc.LoopNest([tc.Compute("y", (m, n), lambda i, j: c[i, j] - top[i])]), gpu_target
    )
    for rows, terms, columns in [(1, 1, 1), (130, 17, 35), (0, 4, 3), (3, 0, 2)]:
        x, w = numbers(rows, terms), numbers(terms, columns)
        np.testing.assert_array_equal(kernel(x, w), x @ w - (x @ w).max(1, keepdims=True))


def test_a_softmax_of_any_width_is_one_kernel(gpu_target):
    source = """def f(float(M,N) X) -> Y {
        Top(i) max=! X(i,j)  Sum(i) +=! exp(X(i,j) - Top(i))  Y(i,j) = exp(X(i,j) - Top(i)) / Sum(i)
    }"""
    plain, gpu = tc.define(source, dynamic=("M", "N")).loop_nest((64, 1000)), named_gpu("sm_75")
    nest = nest_for(plain, gpu, Decisions())
    assert len(state_of(nest).tree.body) == 1
    kernel = tc.build(nest, gpu_target)
    for width in (0, 1, 259):
        x = numbers(3, width)
        np.testing.assert_allclose(kernel(x), np.exp(x) / np.exp(x).sum(1)[:, None], rtol=1e-5)


def test_the_plainest_schedule(gpu_target):
    x = numbers(9, 5000)
    nest = nest_for(tc.define(SOFTMAX).loop_nest(x), gpu_for(gpu_target), Decisions(), fuse=False)
    expected = np.exp(x.astype("f8"))
    np.testing.assert_allclose(
        tc.build(nest, gpu_target)(x), expected / expected.sum(1)[:, None], 1e-4
    )
    assert len(emit(state_of(nest).tree, H100).steps) == 4


def test_decisions_rebuild_a_schedule_and_move_to_another_size(gpu_target):
    op, gpu, first = tc.define(MATMUL.format("float")), gpu_for(gpu_target), Decisions()
    nest = op.loop_nest((1024, 512), (512, 1024))
    schedule = nest_for(nest, gpu, first).schedule
    assert nest_for(nest, gpu, Decisions(first.taken)).schedule == schedule
    assert nest.copy().apply(schedule).schedule == schedule
    for name in ("C.tile.m", "C.threads.n", "C.chunk", "C.parts"):
        other = Decisions({name: first.options[name][1]})
        assert nest_for(nest, gpu, other).schedule != schedule
    a, b = numbers(137, 67), numbers(67, 91)
    moved = nest_for(op.loop_nest(a, b), gpu, Decisions(first.taken))
    np.testing.assert_array_equal(tc.build(moved, gpu_target)(a, b), a @ b)


def test_a_result_whose_extent_shrinks_with_a_symbolic_window(gpu_target):
    text = "def f(float(N,H) X, float(R) K) -> Y { Y(n,y) +=! X(n,y+r) * K(r) }"
    x, k = numbers(3, 40), numbers(5)
    windows = np.lib.stride_tricks.sliding_window_view(x, 5, 1)
    y = tc.define(text, dynamic=["N", "H", "R"])(x, k, target=gpu_target)
    np.testing.assert_array_equal(y, windows @ k)
    text = "def f(float(N,M) X) -> Y { T(i,j) +=! X(i+k,j) where k in 0:N-1  Y(i,j) = 2 * T(i,j) }"
    x = numbers(128, 3).T
    y = tc.define(text, dynamic=["N"])(x, target=gpu_target)
    np.testing.assert_array_equal(y, 2 * (x[:2] + x[1:]))


@pytest.mark.parametrize("lanes", [1, 8])
def test_a_convolution_whose_window_may_be_empty(lanes):
    text = """def f(float(N,C,H,W) X, float(C,R,S) K) -> Y {
        Y(n,y,x) +=! X(n, c, 2 * y + r, 2 * x + 2 * s) * K(c,r,s)
    }"""
    x, k = numbers(2, 4, 30, 9), numbers(4, 3, 2)
    plain = tc.define(text, dynamic=[*"NWRS"]).loop_nest(x, k)
    given = {"Y.kind": "direct", "Y.lanes": lanes, "Y.tile.y": 1}
    kernel = tc.build(nest_for(plain, named_gpu("sm_90"), Decisions(given)), "cuda-sim")
    for window in (k, k[:, :0]):
        expected = tc.define(text)(x, window, target="reference")
        np.testing.assert_array_equal(kernel(x, window), expected)


def test_an_update_whose_symbolic_subscript_is_checked():
    x, k, bias = numbers(2, 3, 11), numbers(4, 3, 3), numbers(4)
    binding = tc.ops.conv.bind(x, k, bias, stride=2, padding=1, dilation=2, activation="relu")
    y = tc.define(binding.source, dynamic=["W", "S"])(*binding.inputs, target="cuda-sim")
    np.testing.assert_array_equal(y, binding.op(*binding.inputs, target="reference"))


def test_rows_of_a_symbolic_length_are_not_written_out():
    (attention,) = (x for x in OPERATORS if x.name == "attention")
    inputs = attention.inputs("small")
    y = tc.define(attention.source, dynamic=[*"HNDM"])(*inputs, target="cuda-sim")
    np.testing.assert_allclose(y, attention.expected(inputs), atol=1e-5)


def test_a_sum_whose_symbolic_extent_has_a_small_bound(gpu_target):
    text = "def f(float(A,B,C) X, float(1) W) -> Y { Y(i,j) +=! X(i,j,k) * W(k) }"
    x, w = numbers(15, 3, 1), np.float32([3])
    y = tc.define(text, dynamic=["A", "B", "C"])(x, w, target=gpu_target)
    np.testing.assert_array_equal(y, x @ w)


@pytest.mark.parametrize("update", ["", "S = S + 2"])
def test_a_kept_scalar_whose_reduction_has_no_terms(update, gpu_target):
    text = f"def f(float(N) X) -> (Y, S) {{ S *=! X(k) where k in 2:2  {update}  Y(i) = S + X(i) }}"
    x, scalar = numbers(5), 3 if update else 1
    y, s = tc.define(text)(x, target=gpu_target)
    assert (y.tolist(), s) == ((x + scalar).tolist(), scalar)


def test_a_constant_extent_that_a_symbolic_range_must_equal():
    text = """def f(float(N,M,N) X, float(K,L,L) W) -> (float(A,B,3) Y) {
        Y(n,i,j) +=! (t >= 0 && t < N ? X(n,c,t) : 0) * W(c,j,k)
            where k in -1:M + 1, c in 0:K - 1, i in 0:L, t = i + (M + 1) * k
    }"""
    x, w = numbers(5, 1, 5), numbers(1, 3, 3)
    plain = tc.define(text, dynamic=[*"NMKL"]).loop_nest(x, w)
    kernel = tc.build(nest_for(plain, named_gpu("sm_90"), Decisions()), "reference")
    np.testing.assert_array_equal(kernel(x, w), np.zeros((5, 3, 3)))


def test_a_later_statement_turns_one_of_its_two_reads(gpu_target):
    text = """def f(float(M,N) X) -> (Y, Z) {
        Y(n,m) = X(m,n)  Z(n) +=! Y(n,m)  Y(n,m) = X(m,n) - X(m,m) }"""
    x = numbers(40, 70)
    (y, z), _ = run(text, [x], gpu_target, {"Y#2.turn": True})
    np.testing.assert_array_equal(y, x.T - x.diagonal())
    np.testing.assert_array_equal(z, x.sum(0))

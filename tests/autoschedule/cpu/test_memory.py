"""What the default schedule does for operators that memory limits."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tcsched as tc
from tcsched.autoschedule.builder import Decisions, ScheduleBuilder
from tcsched.autoschedule.cpu.copies import finish_pack
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.expr.stmt import For
from tcsched.expr.traverse import walk
from tcsched.expr.tree import leaves, loops
from tcsched.loopnest.nest import nest_of, state_of
from tcsched.lower.traverse import buffers_allocated
from tests.autoschedule.machines import MACHINES, NEON
from tests.helpers import nest_for, numbers

SMALL = replace(MACHINES["avx2"], threads=2, l1=8 << 10, l2=256 << 10, l3=1 << 20)
SCALE = "def f(float(M,N) X) -> Y { Y(m,n) = 2 * X(m,n) }"
CENTRE = "def f(float(M,N) X) -> Y { T(m) max=! X(m,n)  Y(m,n) = X(m,n) - T(m) }"
POOL = "Y(c,y,x) max=! X(c,2 * y + r,2 * x + s) where r in 0:2, s in 0:2"
NORM = """def f(float(N,C,P) X) -> Y {
    Sum(c) +=! X(n,c,p)  Var(c) +=! fabs(X(n,c,p) - Sum(c))  Scale(c) = rsqrt(Var(c) + 1)
    Y(n,c,p) = (X(n,c,p) - Sum(c)) * Scale(c) }"""


def pooled(x):
    return x.reshape(len(x), 21, 2, 15, 2).max((2, 4))


def scheduled(source, *shapes, machine=SMALL):
    return nest_for(tc.define(source).loop_nest(*shapes), machine, Decisions())


def steps(nest):
    return [step.name for step in nest.schedule.steps]


@pytest.mark.parametrize(
    ("source", "shape", "truth", "staged"),
    [
        (SCALE, (301, 777), lambda x: 2 * x, False),
        (CENTRE, (301, 777), lambda x: x - x.max(1, keepdims=True), False),
        (CENTRE, (9001, 27), lambda x: x - x.max(1, keepdims=True), True),
        ("def f(float(M,N) X) -> Y { Y(n,m) = X(m,n) }", (509, 603), np.transpose, True),
        (f"def f(float(C,H,W) X) -> Y {{ {POOL} }}", (307, 42, 30), pooled, True),
        (
            f"def f(float(C,H,W) X) -> Y {{ {POOL}  Y(c,y,x) = Y(c,y,x) + c }}",
            (307, 42, 30),
            lambda x: pooled(x) + np.arange(307)[:, None, None],
            True,
        ),
    ],
)
def test_a_result_past_the_caches_is_streamed(source, shape, truth, staged):
    nest, x = scheduled(source, shape), numbers(*shape)
    assert "stream" in steps(nest)
    assert ("cache_write" in steps(nest)) == staged
    kernel = tc.build(nest)
    assert "!nontemporal" in kernel.source
    np.testing.assert_array_equal(kernel(x), truth(x))


def test_streaming_follows_the_machine():
    for machine in (replace(SMALL, l3=32 << 20), replace(SMALL, target=NEON)):
        assert "stream" not in steps(scheduled(SCALE, (301, 777), machine=machine))


def test_a_sum_in_several_passes_is_not_streamed():
    nest = tc.define("def f(float(K,M) X) -> Y { Y(m) +=! X(k,m) }").loop_nest((64, 1 << 17))
    given = {"Y.stream": True, "Y.blocks": False, "Y.cut": 8}
    decisions = Decisions(given)
    assert "stream" not in steps(nest_for(nest, SMALL, decisions))
    assert (decisions.taken["Y.stream"], decisions.taken["Y.cut"]) == (True, 8)


def test_a_group_asks_for_its_next_tile_only_if_that_is_far():
    hints = [
        hint
        for _, x in loops(state_of(scheduled(CENTRE, (401, 777))).tree.body)
        for hint in x.prefetches
    ]
    assert [hint.tensor for hint in hints if hint.within] == ["X"]
    assert "prefetch" not in steps(scheduled(CENTRE, (16, 777)))


def tasks(nest, stage):
    path = next(path for path, leaf in leaves(state_of(nest).tree.body) if leaf.stage.name == stage)
    return math.prod(loop.extent.value for loop in path if loop.kind == "parallel")


def test_few_channels_are_fused_only_for_few_threads():
    few, many = (replace(MACHINES["avx512"], threads=count) for count in (2, 64))
    nest = scheduled(NORM, (256, 4, 3136), machine=few)
    assert steps(nest).count("compute_at") == 3
    assert tasks(nest, "Var") == 4
    nest = scheduled(NORM, (256, 4, 3136), machine=many)
    assert min(tasks(nest, stage) for stage in ("Sum", "Var", "Y")) >= 32


def test_a_histogram_is_shared_among_threads():
    source = "def f(int32(N) I, float(N) W) -> H { H(b) = 1 where b in 0:37  H(I(n)) += W(n) }"
    bins, weights = np.arange(300_001, dtype="i4") % 37, numbers(300_001)
    nest = scheduled(source, bins, weights)
    assert tasks(nest, "H_partial") >= 2
    np.testing.assert_array_equal(tc.build(nest)(bins, weights), 1 + np.bincount(bins, weights))
    bins[-1] = 37
    with pytest.raises(IndexError, match="H"):
        tc.build(nest)(bins, weights)


def test_a_sliding_producer_unrolls_no_rows():
    source = """def f(float(H,W) X, float(5) K) -> Y {
        R(y,x) +=! X(y,x + s) * K(s)  Y(y,x) +=! R(y + r,x) * K(r) }"""
    nest = scheduled(source, (2000, 3000), (5,), machine=MACHINES["avx2"])
    assert "store_at" in steps(nest)
    assert [x.kind for _, x in loops(state_of(nest).tree.body) if x.name.startswith("R.y")] == [
        "serial"
    ]


def test_the_guard_of_a_fused_loop_becomes_its_bound():
    nest = tc.define(SCALE).loop_nest(x := numbers(10, 7)).split("Y.m", 4).fuse("Y.m_inner", "Y.n")
    assert "if (" not in str(nest.prepare_for_codegen())
    np.testing.assert_array_equal(tc.build(nest)(x), 2 * x)


def test_ragged_tiles_of_a_fused_loop_have_constant_sizes():
    nest = tc.define(SCALE).loop_nest(x := numbers(14, 14)).split("Y.m", 8).parallel("Y.m_outer")
    nest.fuse("Y.m_inner", "Y.n").split("Y.m_inner_n", 24).vectorize("Y.m_inner_n_inner")
    vectors = [
        x for x in walk(nest.prepare_for_codegen()) if isinstance(x, For) and x.kind == "vector"
    ]
    assert {str(loop.stop) for loop in vectors} == {"24", "16", "12"}
    np.testing.assert_array_equal(tc.build(nest)(x), 2 * x)


@pytest.mark.parametrize(
    "middle", ["+=! T(i,j) + T(i - 4,j)", "= i >= 5 ? T(i - 5,j) + T(i - 4,j) : 1 where i in 0:A"]
)
def test_a_producer_that_is_first_needed_in_a_later_row(middle):
    op = tc.define(f"""def f(float(A,B) X) -> Y {{ T(i,j) = X(i,j) + 1  T(i,j) = T(i,j) * 2
        U(i,j) {middle}
        Y(i,j) = U(i,j) * (i >= 1 ? U(i - 1,j) : 1) + (i + 1 < A ? U(i + 1,j) : 2)
            where i in 0:A }}""")
    x = numbers(480, 400)
    nest = nest_for(op.loop_nest(x), MACHINES["tiny"], Decisions())
    assert "store_at" in str(nest.schedule)
    np.testing.assert_array_equal(tc.build(nest)(x), op(x, schedule=tc.Schedule()))


@pytest.mark.parametrize(
    ("source", "dynamic", "shapes"),
    [
        (
            """def f(float(N,D) X, int(N) G) -> (float(10,D,D) Y) {
                Y(G(n),d,e) +=! X(n,d) * X(n,e) }""",
            "N",
            [(50, 16), (50,)],
        ),
        (
            """def f(float(C,H,W) X) -> Y {
                P(c,h,w) = exp(X(c,h,w))  Z(c) +=! P(c,h,w)  Y(c,h,w) = P(c,h,w) / Z(c) }""",
            "HW",
            [(16, 8, 8)],
        ),
    ],
    ids=["scatter", "softmax"],
)
def test_the_temporaries_of_small_dynamic_sizes_are_small(source, dynamic, shapes):
    op = tc.define(source, dynamic=[*dynamic])
    nest = nest_for(op.loop_nest(*shapes), MACHINES["avx2"], Decisions())
    sizes = {Var("N"): 50, Var("H"): 8, Var("W"): 8}
    stored = buffers_allocated(nest.root_stmt.node)
    assert 0 < max(math.prod(shape_of(buffer, sizes)) for buffer in stored) < 100_000
    inputs = [numbers(*shapes[0]) / 4, np.arange(50, dtype=np.int32) % 10][: len(shapes)]
    expected = op(*inputs, target="reference")
    np.testing.assert_allclose(tc.build(nest)(*inputs), expected, rtol=1e-4, atol=1e-4)


def test_a_packed_copy_unrolls_no_symbolic_loop():
    text = """def f(float(M,K,2) X, float(J) W) -> Y {
        T(m,k,j) = X(m,k,j) * W(j)  Y(m,j) +=! T(m,k,j) }"""
    nest = tc.define(text, dynamic="J").loop_nest((6, 40, 2), (2,)).cache_read("T")
    draft = ScheduleBuilder(state_of(nest).tree, SMALL, Decisions())
    finish_pack(draft, "T_cache", threads=False, group=1)
    x, w = numbers(6, 40, 2), numbers(2)
    np.testing.assert_array_equal(
        tc.build(nest_of(state_of(nest).adopt(draft.history)))(x, w), x.sum(1) * w
    )

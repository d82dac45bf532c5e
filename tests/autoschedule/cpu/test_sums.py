"""Long float32 sums stay within 1e-4, by default and at other points of the schedule space."""

from dataclasses import replace

import numpy as np
import pytest

import tcsched as tc
from benchmarks.sums import BOUND, TERM, cases, error
from tcsched.autoschedule.builder import Decisions
from tcsched.autoschedule.summation import MAX_ROW
from tcsched.hardware.gpu import named_gpu
from tcsched.loopnest.nest import state_of
from tcsched.lower import long_sums
from tcsched.tune.measure.summation import longest_serial_sum
from tests.autoschedule.machines import MACHINES
from tests.devices import gpu_for
from tests.helpers import nest_for, numbers

CASES = cases(10**7)


def test_a_hundred_million_terms():
    x = np.broadcast_to(np.float32(TERM), 10**8)
    total = tc.define("def f(float(N) X) -> s { s +=! X(i) }")(x)
    assert total == pytest.approx(10**8 * TERM, rel=BOUND)


@pytest.mark.parametrize("name", CASES)
def test_the_default_schedule(name):
    assert error(CASES[name], threads=48 if len(name) % 2 else 1) <= BOUND


@pytest.mark.parametrize("name", ["wide", "tall", "middle", "column", "histogram", "segments"])
def test_dynamic_sizes_far_from_the_estimate(name):
    assert error(CASES[name], threads=48, dynamic=True) <= BOUND


@pytest.mark.parametrize("seed", range(4))
def test_other_points_of_the_space(seed):
    assert error(CASES["crossed"], threads=4, seed=seed) <= BOUND


def test_lanes_along_an_outer_axis_still_add_few_terms():
    op = tc.define("def f(float(M,K) A, float(K,M) B) -> s { s +=! A(m,k) * B(k,m) }")
    a = np.full((64, 16384), TERM, np.float32)
    b, decisions = np.ones((16384, 64), np.float32), Decisions()
    nest_for(op.loop_nest(a, b), MACHINES["neon"], decisions)
    assert len(decisions.options["s.tile"]) > 1
    for tile in decisions.options["s.tile"]:
        nest_for(op.loop_nest(a, b), MACHINES["neon"], cuts := Decisions({"s.tile": tile}))
        longest = Decisions({"s.tile": tile, "s.cut": max(filter(None, cuts.options["s.cut"]))})
        nest = nest_for(op.loop_nest(a, b), MACHINES["neon"], longest)
        assert tc.build(nest)(a, b) == pytest.approx(a.size * TERM, rel=BOUND / 4)


def test_the_gradient_of_a_gather():
    op = tc.define("def f(float(V) T, uint8(N) G) -> Y { Y(n) = T(G(n)) }")
    table, groups = np.ones(3, np.float32), np.zeros(2**24 + 2**20, np.uint8)
    ones = np.broadcast_to(np.float32(1), groups.shape)
    backward = tc.build(op.backward_nest(table, groups))
    assert backward(groups, ones).tolist() == [groups.size, 0, 0]


def test_a_sparse_scatter_has_no_copy():
    op = tc.define("def f(float(N,D) X, int(N) I) -> (float(5000,D) S) { S(I(n),d) +=! X(n,d) }")
    nest = nest_for(op.loop_nest((8192, 64), (8192,)), MACHINES["avx2"], Decisions())
    assert "rfactor" not in str(nest.schedule)


def test_a_batched_scatter_has_vectors_along_its_rows():
    op = tc.define("""def f(float(B,N,D) X, int(B,N) I) -> (float(B,50,D) S) {
        S(b,I(b,n),d) +=! X(b,n,d) }""")
    nest = nest_for(op.loop_nest((8, 100, 64), (8, 100)), MACHINES["avx2"], Decisions())
    assert "vectorize('S.d" in str(nest.schedule)


@pytest.mark.parametrize("threads", [1, 48])
def test_hazard_30_the_inner_axis_of_a_dynamic_filter(threads):
    op = tc.define(
        "def f(float(C,N) X, float(C,K) W) -> Y { Y(i) +=! X(c,i + k) * W(c,k) }",
        dynamic=["C", "N", "K"],
    )
    count = 3 * 10**7
    x, w = np.full((1, count + 1), TERM, np.float32), np.ones((1, count), np.float32)
    machine = replace(MACHINES["avx2"], threads=threads)
    nest = nest_for(op.loop_nest(x, w), machine, Decisions())
    assert tc.build(nest)(x, w) == pytest.approx(count * TERM, rel=BOUND)


def test_hazard_30_a_gpu_product_of_dynamic_depth(gpu_target, monkeypatch):
    op = tc.define(
        "def f(float(M,K) A, float(K,N) B) -> C { C(m,n) +=! A(m,k) * B(k,n) }",
        dynamic=["M", "K", "N"],
    )
    nest = nest_for(op.loop_nest((9, 9), (9, 9)), named_gpu("sm_90"), Decisions())
    assert (
        longest_serial_sum(state_of(nest).tree, dict.fromkeys(state_of(nest).tree.sizes, 10**9))
        <= MAX_ROW
    )
    monkeypatch.setattr(long_sums, "FEW_SUMS", 1)  # a sum that is really long would take minutes
    a, b = numbers(3, 4100), numbers(4100, 5)
    nest = nest_for(op.loop_nest(a, b), gpu_for(gpu_target), Decisions())
    assert np.array_equal(tc.build(nest, gpu_target)(a, b), a @ b)

"""`widen`: accurate sums under a user's own loops."""

import numpy as np
import pytest

import tcsched as tc
from tests.helpers import TARGETS, refusal, run
from tests.loopnest.random_steps import Tally
from tests.lower.random_scatters import check_point, check_scatter

TERM = np.float32(0.1)
SCATTER = tc.define("def f(float(N) X, int(N) G) -> (float(5000) S) { S(G(n)) +=! X(n) }")


@pytest.mark.parametrize("exact", [False, True])
def test_hazard_30_the_evaluator_and_the_cpu_agree_bit_for_bit(exact):
    x, groups = np.full(20_000, TERM), np.full(20_000, 4999, np.int32)
    nest = SCATTER.loop_nest(x, groups).widen("S", exact=exact)
    reference, found = (run(nest, target, x, groups) for target in TARGETS)
    assert np.array_equal(found, reference)
    assert found[-1] == pytest.approx(len(x) * float(TERM), rel=2e-5)


def test_an_ordinary_sum_is_added_in_double():
    x = np.full((100_000, 3), TERM)
    nest = tc.define("def f(float(K,N) X) -> Y { Y(n) +=! X(k,n) }").loop_nest(x)
    nest.reorder("Y.k", "Y.n").vectorize("Y.n").widen("Y")
    assert np.array_equal(run(nest, "cpu", x), x.sum(0, float).astype(np.float32))


@pytest.mark.parametrize("count", [5, 30_000])
def test_an_ordinary_sum_on_a_gpu(gpu_target, count):
    x = np.full((count, 3), TERM)
    x[0, 2] = np.inf
    op = tc.define("def f(float(K,N) X) -> Y { Y(n) +=! X(k,n) }", dynamic=["K"])
    nest = op.loop_nest(x).bind("Y.n", "threadIdx.x").widen("Y")
    assert np.array_equal(run(nest, gpu_target, x), x.sum(0, float).astype(np.float32))


def test_a_scatter_that_is_short_at_every_size_gets_no_doubles():
    source = "def f(float(N) X, float(K) W) -> (float(900) S) { S(n + k) +=! X(n) * W(k) }"
    x, w = np.arange(700, dtype=np.float32), np.float32([1, -2, 3])
    nest = tc.define(source, dynamic=["N"]).loop_nest(x, w).widen("S")
    assert "double" not in str(nest.prepare_for_codegen())
    assert np.array_equal(run(nest, "cpu", x, w), np.pad(np.convolve(x, w), (0, 198)))


def test_the_forms_of_a_scatter_count_against_the_limit_on_versions():
    source = "def f(float(B,N,D) X) -> (float(B,31000) S) { S(b,n + d) +=! X(b,n,d) }"
    nest = tc.define(source, dynamic=["D"]).loop_nest((10, 2500, 37)).widen("S")
    nest.split("S.d", 16).vectorize("S.d_inner").split("S.b", 4).unroll("S.b_inner")
    # Plain, counted and in a double copy, each with a full and a ragged tile along d.
    assert str(nest.prepare_for_codegen()).count("X[") == 3 * 2


def test_a_bad_subscript_is_still_reported():
    x, groups = np.full(9000, TERM), np.zeros(9000, np.int32)
    groups[-1] = 5000
    with pytest.raises(IndexError):
        run(SCATTER.loop_nest(x, groups).widen("S"), "cpu", x, groups)


def test_only_a_sum_of_floats_is_widened():
    message = refusal(SCATTER.loop_nest((9,), (9,)), 'widen("S#init")')
    assert "is not a statement that adds into floats" in message
    assert "the sums of floats are S." in message


def test_random_scatters_keep_their_results():
    tally = Tally()
    texts = [check_scatter(seed, tally) for seed in range(25)]
    assert all(sum(word in text for text in texts) > 5 for word in ("#counts", "#double"))


def test_random_points_of_the_space_keep_their_results():
    tally = Tally()
    for seed in range(12):
        check_point(seed, tally)
    assert tally.accepted["widen"] > 6


def test_random_scatters_on_a_gpu(gpu_target):
    tally = Tally()
    for seed in range(8):
        check_scatter(seed, tally, gpu_target)
    for seed in range(3):
        check_point(seed, tally, gpu_target)
    assert tally.accepted["kernels"] > 4

"""A schedule that was made for a full batch serves an empty one."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.loopnest.nest import state_of
from tcsched.targets import target_named
from tests.helpers import numbers, on_each_target

HEAD = "def f(float(M,K) X, float(K,3) W) -> (Y)"
BODIES = {
    "Y(m,n) +=! X(m,k) * W(k,n)": lambda x, w: x @ w,
    "Y(m) logsumexp=! X(m,k) / 4": lambda x, w: np.logaddexp.reduce(x / 4, 1, initial=-np.inf),
    "T(m) max=! X(m,k)  Y(m,k) = X(m,k) - T(m)": lambda x, w: (
        x - x.max(1, keepdims=True, initial=-np.inf)
    ),
    "Y(m,n) = m * (W(0,n) - W(0,n-1)) where m in 0:M": None,
    "Y(m) +=! X(m,2*k+r) * W(r,0) where r in 0:min(K,2), k in 0:K/2": lambda x, w: (
        x * np.resize(w[:2, 0], len(w))
    ).sum(1),
}
EMPTY = [(0, 96), (200, 0)]


def empty_cases():
    for body, truth in BODIES.items():
        yield from ((body, *sizes) for sizes in EMPTY[: 2 if truth else 1])


@pytest.mark.parametrize(("body", "m", "k"), list(empty_cases()))
@pytest.mark.parametrize("target", ["cpu:znver5", "cuda:sm_90"])
def test_hazard_48_a_def_and_its_gradient_have_the_same_loops_when_empty(body, m, k, target):
    op = tc.define(f"{HEAD} {{ {body} }}")
    for nest_of in op.loop_nest, op.backward_nest:
        full, empty = nest_of((200, 96), (96, 3)), nest_of((m, k), (k, 3))
        assert empty.loops == full.loops
        steps = target_named(target).autoschedule(state_of(full)).schedule.steps
        assert empty.copy().apply(tc.Schedule(steps)).schedule.steps == steps
        assert target_named(target).autoschedule(state_of(empty)).schedule  # a refusal would warn


@pytest.mark.parametrize("body", [body for body, truth in BODIES.items() if truth])
@pytest.mark.parametrize(("m", "k"), EMPTY)
def test_hazard_48_a_saved_schedule_gives_the_empty_result(body, m, k):
    op = tc.define(f"{HEAD} {{ {body} }}")
    saved = tc.Schedule(op.compile((200, 96), (96, 3), target="cpu:haswell").schedule.steps)
    x, w = numbers(m, k), numbers(k, 3)
    np.testing.assert_array_equal(op(x, w, schedule=saved), BODIES[body](x, w))


@pytest.mark.parametrize(("named", "target"), [("cpu:haswell", "cpu"), ("cuda:sm_90", "cuda-sim")])
@pytest.mark.parametrize("body", ["Y(m) +=! X(m,k) * X(m,k)", "Y(m,n) +=! X(m,k) * X(n,k)"])
def test_hazard_48_a_schedule_for_a_sum_that_may_overflow_serves_one_that_cannot(
    body, named, target
):
    op = tc.define(f"def f(uint16(M,K) X) -> (Y) {{ {body} }}")
    saved = tc.Schedule(op.compile((256, 256), target=named).schedule.steps)
    assert "Y#check" in str(saved)
    assert not op(np.ones((40, 0), "u2"), schedule=saved, target=target).any()


def test_hazard_48_a_step_may_name_the_check_of_a_sum_that_needs_none():
    op = tc.define("""def f(uint8(M,K) X) -> (Y, Z) {
        Y(m) +=! X(m,k)  Z(m) +=! X(m,k) * Y(m)  Y(m) = Y(m) / 2
    }""")
    x = np.arange(40, dtype="u1").reshape(8, 5)
    nest = op.loop_nest(x).split("Y.k", 2).vectorize("Y#check.m").unroll("Z#check.m")
    y, z = op(x, schedule=nest.schedule)
    assert y.tolist() == (x.sum(1) // 2).tolist() and z.tolist() == (x.sum(1) ** 2).tolist()


@on_each_target
def test_hazard_48_an_empty_loop_can_be_split_fused_and_shared(target):
    op = tc.define("def f(float(N,J,K) X) -> (L) { L(n) +=! X(n,j,k) }")
    nest = op.loop_nest((5, 3, 7)).fuse("L.j", "L.k").split_with_tail("L.j_k", 4)
    nest.vectorize("L.j_k_tail").rfactor("L.j_k_outer")
    found = op(np.ones((5, 3, 0), "float32"), schedule=nest.schedule, target=target)
    assert found.tolist() == [0] * 5


def test_a_vector_loop_may_start_with_a_prefetch_that_reads_its_subscript():
    op = tc.define("def f(float(M,K) T, int32(N) I) -> (Y) { Y(n,k) = T(I(n),k) }")
    table, rows = numbers(9, 4), np.arange(40, dtype="int32") % 9
    nest = op.loop_nest(table, rows).reorder("Y.k", "Y.n").prefetch("T", "Y.n", 2).vectorize("Y.n")
    np.testing.assert_array_equal(op(table, rows, schedule=nest.schedule), table[rows])

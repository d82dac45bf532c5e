"""Every point of the schedule space is accepted by the verifier and gives the right values."""

import random

import numpy as np
import pytest

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.autoschedule.builder import Decisions
from tests.autoschedule.machines import MACHINES, RandomDecisions
from tests.helpers import nest_for
from tests.loopnest.random_programs import LARGE_SIZES, draw_case
from tests.loopnest.random_steps import assert_same, compiled


def check_random_program(seed):
    rng = random.Random(seed)
    case = draw_case(rng, [*LARGE_SIZES, 2100], 400_000) if seed % 4 else draw_case(rng)
    machine = rng.choice(list(MACHINES))
    decisions = RandomDecisions(seed) if seed % 3 == 0 else Decisions()
    try:
        nest = nest_for(case.nest, MACHINES[machine], decisions)
        kernel, plain = (tc.build(x, schedule=tc.Schedule()) for x in (nest, case.nest))
        for call in case.calls:
            assert_same(compiled(kernel, call), compiled(plain, call), "machine code")
    except Exception as error:
        error.add_note(f"seed {seed} on {machine}\n{case.text}\n{decisions.taken}")
        raise


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    check_random_program(seed)


def check_operator(operator, machine, decisions):
    inputs = operator.inputs("ragged")
    nest = nest_for(tc.define(operator.source).loop_nest(*inputs), machine, decisions)
    expected = operator.expected(inputs)
    found = tc.build(nest, schedule=tc.Schedule())(*inputs)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("number", range(len(OPERATORS)), ids=[x.name for x in OPERATORS])
def test_sampled_schedules_of_the_operators(number):
    machines = list(MACHINES.values())
    check_operator(OPERATORS[number], machines[number % len(machines)], RandomDecisions(number))


MATMUL = tc.define("def mm(float(M,K) A, float(K,N) B) -> C { C(m,n) +=! A(m,k) * B(k,n) }")


def test_decisions_rebuild_a_schedule_and_change_it():
    nest, machine, first = MATMUL.loop_nest((300, 200), (200, 500)), MACHINES["avx2"], Decisions()
    schedule = nest_for(nest, machine, first).schedule
    assert nest_for(nest, machine, Decisions(first.taken)).schedule == schedule
    for name in ("C.tile", "C.block.n", "C.pack.B", "C.cut"):
        other = Decisions(first.taken | {name: first.options[name][1]})
        assert nest_for(nest, machine, other).schedule != schedule
        assert other.taken[name] == first.options[name][1]


def test_decisions_move_to_another_size():
    machine, first = MACHINES["avx2"], Decisions()
    nest_for(MATMUL.loop_nest((300, 200), (200, 500)), machine, first)
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (37, 301)).astype("f4"), rng.integers(-9, 9, (301, 91)).astype("f4")
    nest = nest_for(MATMUL.loop_nest(a, b), machine, Decisions(first.taken))
    np.testing.assert_array_equal(tc.build(nest)(a, b), a @ b)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_reset_after_an_earlier_statement_is_no_epilogue(machine):
    op = tc.define("def f(float(M,N) X) -> Y { Y(m,n) = X(m,n) + 5  Y(m,n) +=! 2 * X(m,n) }")
    x = np.arange(300 * 131, dtype="f4").reshape(300, 131)
    nest = nest_for(op.loop_nest(x), MACHINES[machine], Decisions())
    np.testing.assert_array_equal(tc.build(nest)(x), 2 * x)


def test_several_symbolic_reduction_axes():
    c, h, w = map(tc.Var, "CHW")
    x = tc.Buffer("x", "float32", (c, h, w))
    total = tc.Reduce("total", (), tc.Sum, lambda k, y, z: x[k, y, z], over=(c, h, w))
    kernel = tc.build(tc.LoopNest([total]))
    for shape in [(0, 2, 3), (3, 5, 7), (2, 3, 3_000_000), (2, 1_000_000, 3), (3_000_000, 2, 1)]:
        values = np.full(shape, 0.1, "f4")
        assert kernel(values) == pytest.approx(values.sum(dtype="f8"), rel=1e-4)


def test_an_extent_that_is_a_product_of_sizes():
    n = tc.Var("N")
    x = tc.Buffer("x", "int32", (n,))
    kernel = tc.build(tc.LoopNest([tc.Compute("y", (n * n,), lambda i: x[i % n])]))
    np.testing.assert_array_equal(kernel(np.arange(300, dtype="i4")), np.tile(np.arange(300), 300))


def test_statements_that_no_result_needs():
    unused = "T(i) +=! X(i,j)  U(i) = T(i) * 2  U(i) = U(i) + 1"
    op = tc.define(f"def f(float(N,M) X) -> Y {{ {unused}  Y(i) = X(i,0) }}")
    x = np.arange(5000, dtype="f4").reshape(100, 50)
    np.testing.assert_array_equal(op(x), x[:, 0])


def test_a_scatter_over_a_symbolic_range():
    op = tc.define("def f(float(N) X, float(K) W) -> (Y) { Y(i + k) +=! X(i) * W(k) }", dynamic="K")
    x, w = np.arange(9, dtype="f4"), np.arange(4, dtype="f4")
    np.testing.assert_array_equal(op(x, w), np.convolve(x, w))


def test_both_reads_of_a_gram_matrix_can_be_packed():
    op = tc.define("def f(float(M,K) X) -> G { G(m,n) +=! X(m,k) * X(n,k) }")
    x = np.random.default_rng(0).integers(-9, 9, (70, 300)).astype("f4")
    decisions = Decisions({"G.pack.X_k_m": True, "G.pack.X_k_n": True})
    nest = nest_for(op.loop_nest(x), MACHINES["avx2"], decisions)
    assert str(nest.schedule).count("read=") == 2
    np.testing.assert_array_equal(tc.build(nest)(x), x @ x.T)


def test_a_view_is_scheduled_like_the_same_data_declared_transposed():
    body = "T(n) max=! X({0})  S(n) +=! exp(X({0}) - T(n))  Y(n,d) = exp(X({0}) - T(n)) / S(n)"
    view, declared = (
        tc.define(f"def f(float(A,B) X) -> Y {{ {body.format(at)} }}") for at in ("n,d", "d,n")
    )
    x = np.zeros((500, 700), "f4")
    nests = view.loop_nest(x.T), declared.loop_nest(x)
    first, second = Decisions(), Decisions()
    for nest, decisions in zip(nests, (first, second), strict=True):
        nest_for(nest, MACHINES["avx2"], decisions)
    assert first.taken == second.taken

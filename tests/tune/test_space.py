"""Every point of the schedule space is accepted by the verifier and gives the right values."""

import random

import numpy as np
import pytest

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.tune.default import nest_for
from tcsched.tune.draft import Decisions
from tests.loopnest import random_programs
from tests.loopnest.random_steps import assert_same, compiled
from tests.tune.machines import MACHINES, RandomDecisions


def check_random_program(seed):
    rng = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        if seed % 4:
            patch.setattr(random_programs, "SIZES", [1, 3, 4, 8, 17, 24, 33, 50, 64, 131, 300, 2100])
            patch.setattr(random_programs, "MAX_POINTS", 400_000)
        case = random_programs.draw_case(rng)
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

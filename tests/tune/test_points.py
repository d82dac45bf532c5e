"""The spaces around a user's own steps."""

import random
from contextlib import suppress

import pytest

import tcsched as tc
from tcsched.autoschedule.nearest import NearestDecisions
from tcsched.hardware.gpu import named_gpu
from tcsched.hardware.host import host
from tcsched.loopnest.nest import nest_of, state_of
from tcsched.tune.points import Space
from tests.loopnest.random_programs import draw_case
from tests.loopnest.random_steps import (
    Tally,
    allowed,
    assert_same,
    compiled,
    definition,
    draw_step,
    evaluated,
)
from tests.tune.tuning import product


def test_the_factors_of_a_seed_are_varied():
    nest = product(40, 50, 60)
    space = Space(nest.copy().split("C.n", 8).vectorize("C.n_inner").schedule)
    wanted = {space.seed_decision: True}
    decisions = NearestDecisions(wanted)
    assert space(state_of(nest), host(), decisions).schedule == space.seed
    (factor,) = decisions.options.keys() - wanted.keys()
    varied = space(state_of(nest), host(), NearestDecisions(wanted | {factor: 17}))
    assert varied.schedule == nest.copy().split("C.n", 16).vectorize("C.n_inner").schedule
    assert (
        space(state_of(nest), host(), NearestDecisions({})).schedule
        == tc.build(nest, cache=False).schedule
    )


def test_the_loops_inside_a_parallel_one_get_register_tiles():
    begun = product(256, 256, 256).copy().split("C.m", 32).parallel("C.m_outer")
    nest = nest_of(Space()(state_of(begun), host(), NearestDecisions({})))
    outer, *inner = nest.get_loop_stmts_for("C")
    assert (outer.name, outer.kind) == ("C.m_outer", "parallel")
    assert {loop.kind for loop in inner} == {"serial", "unrolled", "vector"}


def test_on_a_gpu_the_other_statements_are_bound():
    x = tc.Buffer("x", "float32", (4096,))
    y, z = (tc.Compute(name, (4096,), lambda i: x[i] + 1) for name in "yz")
    begun = tc.LoopNest([y, z]).bind("y.i", "blockIdx.x")
    added = Space()(state_of(begun), named_gpu("sm_90"), NearestDecisions({})).schedule.steps[1:]
    assert added and all(step.args[0].startswith("z.") for step in added)


def check_completions(seed):
    rng = random.Random(seed)
    case = draw_case(rng)
    begun, program = case.nest.copy(), state_of(case.nest).program
    for _ in range(rng.choice([2, 4, 8]) if begun.loops else 0):
        step = draw_step(rng, state_of(begun).tree)
        with suppress(tc.ScheduleError):
            getattr(begun, step.name)(*step.args, **dict(step.options))
    expected = [evaluated(program, definition(program), call) for call in case.calls]
    wanted = {}
    for _ in range(2):
        nest = nest_of(Space()(state_of(begun), host(), decisions := NearestDecisions(wanted)))
        assert nest.schedule.steps[: len(begun.schedule)] == begun.schedule.steps
        for call, right in allowed(nest, case.calls, expected, Tally()):
            assert_same(compiled(tc.build(nest), call), right, f"seed {seed}")
        wanted = {name: rng.choice(options) for name, options in decisions.options.items()}


@pytest.mark.parametrize("seed", range(8))
def test_random_beginnings_are_completed(seed):
    check_completions(seed)

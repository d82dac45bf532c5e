"""Points of the GPU schedule space, and the check that one computes what its program means."""

import random
from dataclasses import replace

import numpy as np

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.autoschedule.builder import Decisions
from tcsched.hardware.gpu import named_gpu
from tcsched.loopnest.nest import state_of
from tests.autoschedule.machines import RandomDecisions
from tests.devices import gpu_for
from tests.helpers import nest_for
from tests.loopnest.random_programs import LARGE_SIZES, draw_case
from tests.loopnest.random_steps import assert_same, compiled

H100 = named_gpu("sm_90")


def some_gpu(target, number):
    """With few multiprocessors to fill, small programs get the large tiles of large ones."""
    gpu = gpu_for(target)
    oldest = replace(named_gpu("sm_75"), multiprocessors=1)
    return [gpu, replace(gpu, multiprocessors=8), oldest][number % 3]


def check_operator(operator, scale, gpu, decisions, target):
    inputs = operator.inputs(scale)
    nest = nest_for(tc.define(operator.source).loop_nest(*inputs), gpu, decisions)
    expected, found = operator.expected(inputs), tc.build(nest, target)(*inputs)
    tolerance = 0 if expected.dtype.kind == "i" else 1e-4 * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=str(decisions.taken))
    return nest


def check_sampled_operator(seed, target):
    operator, scale = OPERATORS[seed % len(OPERATORS)], "small" if seed % 5 == 0 else "ragged"
    check_operator(operator, scale, some_gpu(target, seed), RandomDecisions(seed), target)


def check_random_program(seed, target):
    rng = random.Random(seed)
    case = draw_case(rng, [*LARGE_SIZES, 4500], 200_000) if seed % 4 else draw_case(rng)
    decisions = RandomDecisions(seed) if seed % 3 else Decisions()
    try:
        nest = nest_for(case.nest, some_gpu(target, rng.randrange(3)), decisions)
        kernel = tc.build(nest, target, schedule=tc.Schedule())
        plain = tc.build(case.nest, schedule=tc.Schedule())
        for call in case.calls:
            assert_same(compiled(kernel, call), compiled(plain, call), target)
        assert (
            state_of(case.nest.copy().apply(nest.schedule)).tree == state_of(nest).tree
        )  # each step proved alone
    except Exception as error:
        error.add_note(f"seed {seed}\n{case.text}\n{decisions.taken}")
        raise

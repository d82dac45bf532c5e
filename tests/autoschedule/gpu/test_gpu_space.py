"""Every point of the GPU space is accepted by the verifier, fits the device and is right."""

import pytest

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.autoschedule.builder import Decisions
from tcsched.hardware.gpu import named_gpu
from tests.autoschedule.gpu.points import check_operator, check_random_program, some_gpu
from tests.autoschedule.machines import RandomDecisions
from tests.helpers import nest_for

each_operator = pytest.mark.parametrize(
    "number", range(len(OPERATORS)), ids=[operator.name for operator in OPERATORS]
)
SLOW_TO_SIMULATE = {"gemm_ragged", "conv_unet3d"}


@each_operator
def test_the_default_schedule_and_a_sampled_one(number, gpu_target):
    operator = OPERATORS[number]
    scales = ["small", "small" if operator.name in SLOW_TO_SIMULATE else "ragged"]
    scales = scales if number % 2 else scales[::-1]
    check_operator(operator, scales[0], some_gpu(gpu_target, 0), Decisions(), gpu_target)
    gpu = some_gpu(gpu_target, number)
    check_operator(operator, scales[1], gpu, RandomDecisions(number), gpu_target)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed, gpu_target):
    check_random_program(seed, gpu_target)


@pytest.mark.parametrize("name", ["batchnorm", "gauss_sum", "mlp"])
@pytest.mark.parametrize("seed", [None, 1])
def test_the_answers_rebuild_a_schedule(name, seed):
    operator, gpu = next(x for x in OPERATORS if x.name == name), named_gpu("sm_90")
    nest = tc.define(operator.source).loop_nest(*operator.shapes(*operator.sizes[-1]))
    first = RandomDecisions(seed) if seed else Decisions()
    schedule = nest_for(nest, gpu, first).schedule
    assert nest_for(nest, gpu, Decisions(first.taken)).schedule == schedule


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@each_operator
def test_nothing_spills_at_full_size(number, architecture):
    pytest.importorskip("cuda.bindings")
    operator = OPERATORS[number]
    nest = tc.define(operator.source).loop_nest(*operator.shapes(*operator.sizes[-1]))
    nest = nest_for(nest, named_gpu(architecture), Decisions())
    report = tc.build(nest, f"cuda:{architecture}").report
    assert report
    assert [(x.spill_stores, x.spill_loads, x.stack_frame) for x in report] == [(0, 0, 0)] * len(
        report
    )

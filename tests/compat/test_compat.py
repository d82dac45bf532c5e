import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.compat.options import ANSWERS
from tcsched.driver.compile import scheduled
from tcsched.hardware.host import Machine
from tcsched.loopnest.nest import state_of
from tcsched.mapping_options import Options
from tcsched.targets import target_named
from tests.autoschedule.machines import AVX2
from tests.helpers import numbers

BY_NAME = {operator.name: operator for operator in OPERATORS}
DOUBLE = "def twice(float(N) X) -> (Y) { Y(i) = 2 * X(i) }"


@pytest.mark.parametrize("preset", ANSWERS)
@pytest.mark.parametrize("name", ["gemm_ragged", "softmax"])
def test_every_preset_gives_the_right_result(preset, name):
    operator = BY_NAME[name]
    inputs = operator.inputs("ragged")
    found = tc.define(operator.source)(*inputs, options=Options(preset))
    assert_allclose(found, operator.expected(inputs), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("preset", "name", "shapes", "primitive"),
    [
        ("single_thread", "softmax", [(512, 512)], "parallel"),
        ("pointwise", "gemm_1024", [(512, 512), (512, 512)], "cache_read"),
        ("mlp", "gemm_1024", [(16, 16), (16, 16)], "cache_read"),
        ("conv", "gemm_1024", [(4, 1 << 20), (1 << 20, 8)], "rfactor"),
        ("group_conv", "softmax", [(512, 512)], "compute_at"),
    ],
)
def test_a_preset_changes_the_schedule(preset, name, shapes, primitive, monkeypatch):
    target = target_named("cpu").on(Machine(AVX2, 4, 32 << 10, 512 << 10, 16 << 20, 64))
    nest = tc.define(BY_NAME[name].source).loop_nest(*shapes)

    def steps(options):
        return [step.name for step in scheduled(state_of(nest), target, options, False).schedule]

    assert steps(Options("naive")) == steps(None)
    assert (primitive in steps(Options(preset))) == (preset == "mlp") != (primitive in steps(None))


def test_options_take_schedules_and_pairs():
    op, x = tc.define(DOUBLE), numbers(16)
    split = op.loop_nest(x).split("Y.i", 4).schedule
    for options in split, [split, Options("conv")], (split, None):
        assert op.compile(x, options=options).schedule == split
        assert_allclose(op(x, options=options), 2 * x)
    assert tc.build(op.loop_nest(x), options=split).schedule == split
    assert tc.Options is Options and pickle.loads(pickle.dumps(Options("mlp"))) == Options("mlp")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"options": "mpl"}, "'mpl' is not a preset"),
        ({"schedule": "mlp"}, "schedule= takes a Schedule, not str"),
        ({"options": [Options()] * 3}, "not list"),
        ({"options": [Options(), {}]}, "not dict"),
        ({"options": Options(), "schedule": tc.Schedule()}, "not both"),
        ({"cache": []}, "cache= takes True, False or a path"),
        ({"grid": [1, 1, 1]}, "for an operator with inject_kernel="),
    ],
)
def test_bad_keywords(how, message):
    with pytest.raises(tc.ArgumentError, match=message):
        tc.define(DOUBLE)(np.ones(2, np.float32), **how)


def test_an_unknown_preset():
    with pytest.raises(tc.ArgumentError, match="did you mean 'group_conv'"):
        Options("groupconv")


def test_dumping_cuda(capsys, monkeypatch):
    monkeypatch.setattr("tcsched.compat.debug.dump_cuda", False)
    for flag, is_on in (
        ("--dump_cuda=true", True),
        ("--dump_cuda=false", False),
        ("-dump_cuda", True),
    ):
        tc.GlobalDebugInit(["tc", flag])
        source = tc.define(DOUBLE).compile((64,), target="cuda:sm_90").source
        assert (source in capsys.readouterr().out) == is_on
    with pytest.warns(UserWarning, match="'--debug_lang=true' is ignored"):
        tc.GlobalDebugInit(["tc", "--debug_lang=true"])
    for flags in "--dump_cuda", ["tc", "--dump_cuda=perhaps"]:
        with pytest.raises(tc.ArgumentError):
            tc.GlobalDebugInit(flags)


def test_a_preset_may_go_by_its_name():
    op = tc.define(DOUBLE)
    assert op.compile((8,), options=["conv", "mlp"]) is op.compile((8,), options=Options("conv"))
    assert op(np.float32([1, 2]), options="naive").tolist() == [2, 4]


def test_the_methods_of_options_chain_and_warn():
    with pytest.warns(UserWarning, match="has no effect") as caught:
        options = Options("naive").tile([4, 8]).mapToThreads(32, 4).scheduleFusionStrategy("Max")
    assert [str(warning.message).split()[0] for warning in caught] == [
        f"Options.{name}()" for name in ("tile", "mapToThreads", "scheduleFusionStrategy")
    ]
    assert tc.define(DOUBLE)(np.float32([1, 2]), options=options).tolist() == [2, 4]

import numpy as np
import pytest

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.loopnest.nest import state_of
from tests.helpers import replay

each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


def assert_agrees(found, expected):
    assert found.shape == expected.shape
    if expected.dtype.kind == "i":
        np.testing.assert_array_equal(found, expected)
    else:
        tolerance = 200 * np.finfo(found.dtype).eps
        np.testing.assert_allclose(found, expected, tolerance, tolerance * abs(expected).mean())


@each_operator
def test_the_evaluator_the_cpu_and_numpy_agree(operator):
    op, inputs = tc.define(operator.source), operator.inputs("small")
    expected = operator.expected(inputs)
    assert expected.any()
    assert_agrees(op(*inputs, target="reference"), expected)
    assert_agrees(op(*inputs), expected)
    tc.testing.check(op, *inputs)


@each_operator
def test_the_default_schedule_at_ragged_sizes(operator):
    op, inputs = tc.define(operator.source), operator.inputs("ragged")
    kernel = op.compile(*inputs)
    assert_agrees(kernel(*inputs), operator.expected(inputs))

    # Each printed line is a step that a user could take, proved by itself.
    nest = replay(op.loop_nest(*inputs), str(kernel.schedule))
    assert nest.schedule == kernel.schedule == tc.Schedule.from_json(kernel.schedule.to_json())
    assert tc.build(nest).source == kernel.source


def test_the_full_sizes_fit_the_operators():
    assert len({operator.name for operator in OPERATORS}) == 31
    for operator in OPERATORS:
        nest = tc.define(operator.source).loop_nest(*operator.shapes(*operator.sizes[-1]))
        assert all(int(extent) > 0 for extent in state_of(nest).program.outputs[0].shape)

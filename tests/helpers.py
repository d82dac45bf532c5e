"""What the tests of schedules have in common."""

import textwrap

import numpy as np
import pytest

import tcsched as tc
from tcsched.autoschedule.default import apply_decisions, apply_default
from tcsched.driver.kernel import compilation_of
from tcsched.loopnest.nest import nest_of, state_of

TARGETS = ["reference", "cpu"]
on_each_target = pytest.mark.parametrize("target", TARGETS)


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, so that float results are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def run(nest, target, *inputs, **named):
    """Runs the nest exactly as it is scheduled, even if it has no steps."""
    return tc.build(nest, target, tc.Schedule())(*inputs, **named)


def nest_for(nest, hardware, decisions, **options):
    """A new nest, at the point of the schedule space that `decisions` names."""
    return nest_of(apply_decisions(state_of(nest), hardware, decisions, **options))


def default_nest(nest, hardware):
    return nest_of(apply_default(state_of(nest), hardware))


def assert_gives(nest, inputs, expected):
    """The nest gives `expected` on each target, and stays inside its arrays."""
    for target in TARGETS:
        np.testing.assert_array_equal(run(nest, target, *inputs), expected, target)
    tc.testing.check(nest, *inputs, schedule=tc.Schedule())


def assert_prints(shown, text):
    assert str(shown) == textwrap.dedent(text).strip()


def replay(nest, text):
    """Runs Python lines, such as a printed schedule, on `nest`."""
    exec(text, {"nest": nest})
    return nest


def refusal(nest, step):
    """The message with which one step, such as `split("Y.i", 0)`, is refused."""
    before = str(nest), nest.schedule
    with pytest.raises(tc.ScheduleError) as caught:
        replay(nest, f"nest.{step}")
    assert (str(nest), nest.schedule) == before
    return str(caught.value)


def is_stored(kernel):
    """Whether it came from the kernel cache."""
    return compilation_of(kernel).was_stored

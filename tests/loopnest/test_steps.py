"""The table of primitives: the types of their arguments, and what a step reports that it made."""

import inspect
import pickle
import re

import pytest

import tcsched as tc
from tcsched.loopnest.nest import state_of
from tcsched.loopnest.schedule import STEP_NAMES, Step
from tcsched.loopnest.steps import PRIMITIVES, Primitives, perform
from tests.helpers import refusal
from tests.loopnest.programs import BLUR, MATMUL


def test_the_format_the_table_and_the_methods_have_the_same_primitives():
    methods = {name for name, value in vars(Primitives).items() if hasattr(value, "__signature__")}
    assert STEP_NAMES == PRIMITIVES.keys() == methods


@pytest.mark.parametrize("name", PRIMITIVES)
def test_every_parameter_refuses_a_value_of_the_wrong_type(name):
    primitive = PRIMITIVES[name]
    parameters = primitive.signature.parameters
    valid = {
        key: next(x for x in ("C.m", 2, True) if constraint.accepts(x))
        for key, constraint in primitive.constraints.items()
    }
    for wrong in parameters:
        given = valid | {wrong: 1.5}
        options = {k: given.pop(k) for k, x in parameters.items() if x.kind is x.KEYWORD_ONLY}
        with pytest.raises(tc.ScheduleError, match=rf"reason:  {wrong} must be .* 1\.5\."):
            getattr(MATMUL.nest(), name)(*given.values(), **options)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ('compute_at("C", None)', "loop must be given by name, not as None"),
        ('reorder("C.m", 3)', "loops must be given by name, not as 3"),
        ('rfactor("C.k", separate=None)', "separate must be True or False, not None"),
        ('cache_read("A", read=True)', "read must be a whole number, not True"),
        ('cache_read("A", layout=[True, 0])', "layout must be"),
        ('tile("C.m", "C.n", 2, 0)', "second_factor must be a whole number from 1"),
    ],
)
def test_a_refusal_names_the_parameter(step, words):
    assert words in refusal(MATMUL.nest(), step)


@pytest.mark.parametrize(
    ("nest", "step", "loops", "statements", "tensors"),
    [
        (MATMUL, ("split", "C.k", 2), ["C.k_outer", "C.k_inner"], [], []),
        (MATMUL, ("fuse", "C.m", "C.n"), ["C.m_n"], [], []),
        (MATMUL, ("unroll", "C.k"), [], [], []),
        (MATMUL, ("cache_read", "A"), ["A_cache.m", "A_cache.k"], ["A_cache"], ["A_cache"]),
        (MATMUL, ("cache_write", "C", "C.m"), ["C#2.n"], ["C#2"], ["C_acc"]),
        (MATMUL, ("rfactor", "C.k"), ["C#2.k"], ["C#2"], ["C_partial"]),
        (BLUR, ("compute_inline", "R"), [], [], []),
    ],
)
def test_a_step_reports_what_it_made(nest, step, loops, statements, tensors):
    made = perform(state_of(nest.nest()).tree, Step(step[0], step[1:]))
    assert (made.loops, made.statements, made.tensors) == (loops, statements, tensors)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_method_pickles_and_its_help_has_only_public_types(name):
    method = getattr(tc.LoopNest, name)
    assert pickle.loads(pickle.dumps(method)) is method
    assert not re.search("LoopName|Factor|Layout|Annotated|Tree", str(inspect.signature(method)))

"""A stage's role, parent and line agree with its name and its text, however it was made."""

import re
from dataclasses import replace

import pytest

import tcsched as tc
from tcsched.autodiff.reverse import differentiate
from tcsched.expr.lookup import stages_of
from tcsched.expr.stage import Role
from tcsched.loopnest.nest import state_of
from tcsched.tune.db.identity import program_key
from tests.helpers import refusal, replay

SOURCE = """def f(float(M,K) A) -> (C, Y) {
    C(m) +=! A(m,k)
    C(m) = C(m) + 1
    # a comment
    D(m) = C(m) - C(m - 1)
    Y(m) = 2 * C(m) + D(m) where m in 0:M
}"""
WIDE = "def f(uint8(N) X) -> (S, T) { S +=! X(i)  T += X(i) }"


def assert_roles_match_names(stages):
    for stage in stages:
        parent, _, suffix = stage.name.rpartition("#")
        if not parent:
            assert (stage.role, stage.parent) == (Role.DEFINITION, "")
        elif (word := re.sub(r"\d", "", suffix)) in {role.value for role in Role} - {""}:
            assert (stage.role, stage.parent) == (Role(word), parent)
        else:
            assert (stage.role, stage.parent) == (Role.UPDATE, stage.name.partition("#")[0])


@pytest.mark.parametrize(
    ("steps", "made"),
    [
        ('cache_read("A")', "D#pad0"),
        ('split_with_tail("C.k", 2).rfactor("C.k_inner")', "C#4"),
        ('rfactor("C.k", separate=True)', "C_partial#init"),
        ('cache_write("C", "C.m")', "C#3"),
        ('compute_at("C", "Y.m")', "C_local#init"),
        ('compute_at("C", "Y.m")', "C_local#2"),
    ],
)
def test_the_stages_that_steps_make(steps, made):
    tree = state_of(replay(tc.define(SOURCE).loop_nest((4, 5)), f"nest.{steps}")).tree
    assert made in tree.order
    assert_roles_match_names(stages_of(tree))


def test_the_stages_of_a_gradient_and_of_a_widened_sum():
    op = tc.define("def f(float(N) X, int32(N) I) -> Y { Y(i) = X(I(i)) * X(i) }")
    program = state_of(op.loop_nest((4,), (4,))).program
    gradient = differentiate(program, [0]).program.stages
    wide = state_of(tc.define(WIDE).loop_nest((2**30,))).program.stages
    assert {Role.INIT, Role.UPDATE, Role.CHECK} <= {stage.role for stage in (*gradient, *wide)}
    assert_roles_match_names((*gradient, *wide))


def test_a_local_tensor_is_named_after_its_own_source():
    """`S_int64` stands in for S, but `S_int64x` is the user's."""
    op = tc.define("def f(uint8(N) S_int64x) -> S { S +=! S_int64x(i) }")
    nest = op.loop_nest((2**30,)).cache_read("S_int64x", "S.i").cache_read("S_int64")
    assert {"S_int64x_cache", "S_cache"} <= set(state_of(nest).tree.order)


def test_lines_are_known_and_change_no_key():
    first, moved = (state_of(tc.define(x + SOURCE).loop_nest((4, 5))).program for x in ("", "\n"))
    lines = {"C#init": 2, "C": 2, "C#2": 3, "D#pad0": 5, "D": 5, "Y": 6}
    assert {stage.name: stage.line for stage in first.stages} == lines
    assert [stage.line - 1 for stage in moved.stages] == [*lines.values()]
    assert (first, hash(first), program_key(first)) == (moved, hash(moved), program_key(moved))
    assert first.stages[0] != replace(first.stages[0], role=Role.PAD)


def test_a_refusal_gives_the_line_in_its_own_text():
    for blank in range(2):
        nest = tc.define("\n" * blank + SOURCE).loop_nest((4, 5))
        assert f"\n  source:  C is in line {2 + blank}.\n" in refusal(nest, 'parallel("C.k")')

"""The formulas accept the very sizes at which range inference, run again, agrees."""

import pickle
from itertools import product

import pytest

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.nodes import Const
from tcsched.expr.traverse import substitute
from tcsched.loopnest.nest import state_of
from tests.frontend.tc.support import program

USUAL, EQUAL = [(8,), (3,)], [(6,), (6,)]


@pytest.mark.parametrize(
    ("results", "body", "shapes"),
    [
        ("Y", "Y(i) +=! A(i + k) * B(k)", USUAL),
        ("Y", "Y(i) +=! A(2 * i + 3 * k + 1) * B(k)", USUAL),
        ("Y", "Y(i) = A(i) + B(i / 2)", USUAL),
        ("Y", "Y(i) = A(N - 1 - i) + B(i)", USUAL),
        ("Y", "Y(i) = A(M * i)", USUAL),
        ("Y", "Y(i) = A(i / M)", USUAL),
        ("Y", "Y(i) = 1.0 where i in N - 5:M", USUAL),
        ("Y", "Y(i) +=! A(i) * k where k in M - 4:N", USUAL),
        ("Y", "Y(i) argmax=! A(i + k) * B(k)", USUAL),
        ("Y", "Y(i) = i > 0 ? A(i) : B(i)", EQUAL),
        ("Y", "Y(i) = B(i)  Y(i) = Y(i) + 1 where i in 0:N", EQUAL),
        ("Y", "Y(i + 2 * j) +=! A(i) * B(j)", USUAL),
        ("float(M) Y", "Y(i) = A(i)", EQUAL),
        ("float(M) Y", "Y(i) = A(i + 2)", [(5,), (3,)]),
    ],
)
def test_conditions_agree_with_the_guard(results, body, shapes):
    op = tc.define(f"def f(float(N) A, float(M) B) -> ({results}) {{ {body} }}", dynamic=["N", "M"])
    nest = op.loop_nest(*shapes)
    dynamic = state_of(nest).program
    wrong = []
    for values in product(range(9), repeat=2):
        sizes = dict(zip(dynamic.sizes, values, strict=True))
        known = {var: Const(value) for var, value in sizes.items()}
        try:
            expected = dynamic.guard.holds(sizes)
        except tc.ArgumentError:
            expected = False
        if all(substitute(x, known) == arith.TRUE for x in dynamic.guard.conditions) != expected:
            wrong.append((sizes, expected))
    assert wrong == []


def guard_of(body):
    source = f"def f(float(N) A, float(M) B) -> (Y) {{ {body} }}"
    return program(source, (8,), (3,), dynamic=["N", "M"]).guard


def test_conditions_that_always_hold_are_folded_away():
    guard = guard_of("Y(i) +=! A(2 * i + k) * j where k in 0:M, j in 1:3")
    assert [*map(str, guard.conditions)] == ["M >= 0", "max(M - 1, 0) < N + 2"]


def test_guards_are_equal_only_for_one_text():
    body = "Y(i) = A(i)"
    assert guard_of(body) == guard_of(body) == pickle.loads(pickle.dumps(guard_of(body)))
    assert guard_of(body) != guard_of(f"{body} where exists B(i)")

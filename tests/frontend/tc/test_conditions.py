"""The formulas accept the very sizes at which range inference, run again, agrees."""

from itertools import product

import pytest

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.nodes import Const
from tcsched.expr.traverse import substitute
from tcsched.loopnest.nest import state_of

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
    program, conditions = state_of(nest).program, state_of(nest).program.guard.conditions
    wrong = []
    for values in product(range(9), repeat=2):
        sizes = dict(zip(program.sizes, values, strict=True))
        known = {var: Const(value) for var, value in sizes.items()}
        try:
            expected = program.guard.holds(sizes)
        except tc.ArgumentError:
            expected = False
        if all(substitute(x, known) == arith.TRUE for x in conditions) != expected:
            wrong.append((sizes, expected))
    assert wrong == []

"""Index arithmetic and its simplifier, against Python's integers at every point of a small box."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Compare, Const, Select, Unary, Var
from tests.verify.brute import value

X, Y, N = VARIABLES = Var("t.x"), Var("t.y"), Var("N")
RANGE = range(-3, 8)
SETTINGS = settings(max_examples=150, derandomize=True, deadline=None, database=None)
randoms = st.randoms(use_true_random=True)


def index(rng, depth):
    """A random index twice: as it was written, and as `arith` builds it."""
    if depth == 0:
        leaf = rng.choice([*VARIABLES, *VARIABLES, Const(rng.randint(-4, 9))])
        return leaf, leaf
    kind = rng.choice(
        ["+", "+", "+", "-", "*", "*", "/", "/", "%", "%", "min", "max", "?", "1", "="]
    )
    a, b = index(rng, depth - 1), index(rng, rng.randrange(depth))
    if kind == "?":
        test = condition(rng, depth - 1)
        return Select(test[0], a[0], b[0]), arith.select(test[1], a[1], b[1])
    if kind == "1":
        op = rng.choice(["-", "abs"])
        return Unary(op, a[0]), arith.unary(op, a[1])
    if kind in "*/%=" and rng.random() < 0.75:
        b = (Const(rng.choice([2, 2, 3, 4, 4, 6, 8, 1, 0, -2, -3])),) * 2
    if kind == "=":  # what a fused loop gives: a / b * b + a % b
        return tuple(
            make("+", make("*", make("/", x, y), y), make("%", x, y))
            for make, x, y in ((Binary, a[0], b[0]), (arith.binary, a[1], b[1]))
        )
    return Binary(kind, a[0], b[0]), arith.binary(kind, a[1], b[1])


def condition(rng, depth):
    if depth and rng.random() < 0.3:
        op, a, b = (
            rng.choice(["&&", "||", "!"]),
            condition(rng, depth - 1),
            condition(rng, depth - 1),
        )
        if op == "!":
            return Unary(op, a[0]), arith.unary(op, a[1])
        return Binary(op, a[0], b[0]), arith.binary(op, a[1], b[1])
    op = rng.choice(["<", "<=", ">", ">=", *arith.COMPARISONS])
    a, b = index(rng, depth), index(rng, rng.randint(0, 1))
    return Compare(op, a[0], b[0]), arith.compare(op, a[1], b[1])


def facts_and_points(rng):
    """Loop-like ranges and other conditions, and some of the points that meet them all."""
    known = [arith.nonnegative(N)] * rng.randint(0, 1)
    for var in (X, Y):
        stop = rng.choice(
            [N, arith.add(N, 1), arith.div(N, 2), arith.minimum(N, 3), 1, 2, 3, 4, 4, 6]
        )
        known += [arith.at_least(var, rng.choice([0, 0, 0, -2, 1])), arith.less(var, stop)]
    known = rng.sample(known, len(known) - rng.randint(0, 1))
    known += [condition(rng, rng.randint(0, 2))[1] for _ in range(rng.randint(0, 2))]
    box = (dict(zip(VARIABLES, p, strict=True)) for p in itertools.product(RANGE, repeat=3))
    points = [point for point in box if all(value(test, point) for test in known)]
    return Facts(known[:2]).assume(*known[2:]), rng.sample(points, min(len(points), 40))


@SETTINGS
@given(randoms)
def test_constructors_keep_values(rng):
    points = [{var: rng.randint(-9, 20) for var in VARIABLES} for _ in range(20)]
    for _ in range(10):
        written, built = rng.choice([index, condition])(rng, rng.randint(1, 4))
        assert [value(built, p) for p in points] == [value(written, p) for p in points], written


@SETTINGS
@given(randoms)
def test_simplifying_keeps_values_where_the_facts_hold(rng):
    facts, points = facts_and_points(rng)
    for _ in range(10):
        _, expr = rng.choice([index, condition])(rng, rng.randint(1, 3))
        simple = facts.simplify(expr)
        assert [value(simple, p) for p in points] == [value(expr, p) for p in points], expr


@SETTINGS
@given(randoms)
def test_bounds_hold_where_the_facts_hold(rng):
    facts, points = facts_and_points(rng)
    for _ in range(10):
        _, expr = index(rng, rng.randint(1, 3))
        least, greatest, only = facts.lower(expr), facts.upper(expr), facts.value(expr)
        for point in points:
            assert least <= value(expr, point) == value(only, point) <= greatest, expr

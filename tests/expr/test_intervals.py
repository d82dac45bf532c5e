"""Interval arithmetic, against Python's integers at every point."""

import math
import random
from itertools import combinations_with_replacement, product

import pytest

from tcsched.expr import arith, intervals
from tcsched.expr.nodes import Binary, Const, Unary
from tests.expr.test_facts import N, X, Y, index
from tests.verify.brute import value

OPERATORS = ["+", "-", "*", "/", "%", "min", "max"]
SMALL = list(combinations_with_replacement(range(-4, 5), 2))
FAR = 1000  # stands for an infinite end


def results(op, xs, ys):
    return [value(Binary(op, Const(x), Const(y)), {}) for x, y in product(xs, ys)]


def points(interval):
    least, greatest = interval
    return [x for x in (-FAR, *range(-5, 6), FAR) if least <= x <= greatest]


@pytest.mark.parametrize("op", OPERATORS)
def test_rules_on_numbers_are_exact(op):
    table = {(x, y): results(op, [x], [y])[0] for x, y in product(range(-4, 5), repeat=2)}
    for a, b in product(SMALL, repeat=2):
        found = [table[pair] for pair in product(points(a), points(b))]
        least, greatest = intervals.binary(op, a, b)
        assert least <= min(found) and max(found) <= greatest, (a, b)
        if op != "%" or b[0] == b[1]:
            assert (least, greatest) == (min(found), max(found)) or wraps(op, a, b), (a, b)


def wraps(op, a, b):
    """Whether a remainder starts over within less than one period, and so skips values."""
    return op == "%" and a[0] // b[0] != a[1] // b[0] and a[1] - a[0] < abs(b[0]) - 1


@pytest.mark.parametrize("op", OPERATORS)
def test_rules_hold_with_infinite_ends(op):
    ends = [-math.inf, -3, 0, 2, math.inf]
    spans = [x for x in combinations_with_replacement(ends, 2) if points(x)]
    for a, b in product(spans, repeat=2):
        found, (least, greatest) = results(op, points(a), points(b)), intervals.binary(op, a, b)
        assert least <= min(found) and max(found) <= greatest, (a, b)
        assert all(type(end) is int or math.isinf(end) for end in (least, greatest))
        if op != "%":
            assert math.isinf(greatest) == (max(found) > 20), (a, b)


@pytest.mark.parametrize("op", ["-", "abs"])
def test_unary_rules_are_exact(op):
    for a in SMALL:
        found = [value(Unary(op, Const(x)), {}) for x in points(a)]
        assert intervals.unary(op, a) == (min(found), max(found))


def test_expressions_lie_within_their_numbers():
    rng = random.Random(0)
    for _ in range(300):
        expr, box = index(rng, rng.randint(1, 3))[1], {var: rng.choice(SMALL) for var in (X, Y, N)}
        least, greatest = intervals.enclose(expr, box, rng.choice([None, {}]))
        for point in product(*map(points, box.values())):
            at = dict(zip(box, point, strict=True))
            assert least <= value(expr, at) <= greatest, expr
        assert intervals.enclose(expr, {var: (x, x) for var, x in at.items()}) == (
            (value(expr, at),) * 2
        )


def test_expressions_lie_within_their_formulas():
    rng, bounded = random.Random(0), 0
    box = {X: (arith.ZERO, arith.sub(N, 1)), Y: (arith.mul(N, -1), 2)}
    for _ in range(300):
        expr = index(rng, rng.randint(1, 3))[1]
        ends = intervals.enclose_symbolic(
            expr, box, is_nonnegative=lambda x: all(value(x, {N: n}) >= 0 for n in range(4))
        )
        bounded += not any(map(intervals.is_infinite, ends))
        for n in range(4):
            least, greatest = (x if intervals.is_infinite(x) else value(x, {N: n}) for x in ends)
            for x, y in product(range(n), range(-n, 3)):
                assert least <= value(expr, {X: x, Y: y, N: n}) <= greatest, expr
    assert bounded > 250


def test_formulas_of_a_monotone_index_are_its_corners():
    box = {X: (arith.ZERO, arith.sub(N, 1))}
    halved = arith.div(arith.sub(Y, X), 2)
    ends = intervals.enclose_symbolic(halved, box)
    assert ends == (arith.div(arith.add(arith.sub(Y, N), 1), 2), arith.div(Y, 2))


def test_a_minimum_is_bounded_by_its_one_bounded_side():
    ends = intervals.enclose_symbolic(arith.minimum(arith.mul(X, X), N), {X: (arith.ZERO, N)})
    assert ends == (-math.inf, N)


def test_a_divisor_that_moves_gives_no_formula():
    """The verifier could not prove a storage that was sized by one."""
    box = {X: (arith.ZERO, N), Y: (arith.ONE, arith.ONE)}
    ends = intervals.enclose_symbolic(arith.div(X, Y), box, is_nonnegative=lambda _: True)
    assert ends == intervals.UNBOUNDED

"""The simplifier on known cases."""

import itertools
import math

from tcsched import Var
from tcsched.expr.facts import Facts
from tests.ir import arith, lifted, plain

X, Y, N = Var("t.x"), Var("t.y"), Var("N")


class Known:
    """`Facts` that take and give handles."""

    def __init__(self, facts):
        self.facts = facts if isinstance(facts, Facts) else Facts(plain(facts))

    def __getattr__(self, name):
        method = lifted(getattr(self.facts, name))
        return (lambda *args: Known(method(*args))) if name in ("assume", "within") else method


def test_a_split_or_a_fuse_is_undone():
    facts = Known([N >= 1]).within(X, 0, N).within(Y, 0, 4)
    assert facts.simplify((X * 4 + Y) // 4) == X
    assert facts.simplify((X * 4 + Y) % 4) == Y
    assert facts.simplify(Y // N * N + Y % N) == Y
    assert facts.simplify(arith.minimum(X + 1, N)) == X + 1
    assert facts.proves(X * 4 + Y < N * 4)
    assert not facts.proves(X * 4 + Y < N * 4 - 1)


def test_many_facts_take_bounded_work(monkeypatch):
    calls, real = itertools.count(), Facts._lower
    monkeypatch.setattr(Facts, "_lower", lambda *args: next(calls) * 0 + real(*args))
    lines = [(n + 2) * X - (2 * n + 3) * Y + (n % 5 - 2) * N < 5000 + n for n in range(40)]
    minima = sum(arith.minimum(X, Var(f"t.z{n}")) for n in range(40))
    facts = Known([*lines, minima > 5]).within(X, 0, 9).within(Y, 0, 9)
    assert facts.upper(X + Y) == 16
    assert next(calls) < 5000


def test_a_term_that_nothing_bounds_ends_the_search(monkeypatch):
    calls, real = itertools.count(), Facts._lower
    monkeypatch.setattr(Facts, "_lower", lambda *args: next(calls) * 0 + real(*args))
    facts = Known([X + (n + 1) * Y >= n for n in range(20)])
    assert facts.lower(X + Y + N) == -math.inf
    assert next(calls) == 1


def test_an_unbounded_term_still_cancels_inside_a_minimum():
    facts = Known([X >= 0])
    assert facts.lower(N - arith.minimum(N - 2, X)) == 2
    assert facts.assume(arith.minimum(N, N + X) <= Y).lower(Y - N) == 0


def test_a_remembered_bound_is_not_inherited():
    facts = Known([X >= 0])
    assert (facts.lower(X + 1), facts.upper(X + 1)) == (1, math.inf)
    assert facts.assume(X >= 3).lower(X + 1) == 4


def test_a_full_tile_of_a_halved_extent_has_a_constant_extent():
    rest = arith.sub(arith.div(N, 2), X)
    extent = arith.minimum(rest, 4)
    assert Known([arith.at_least(rest, 4)]).value(extent) == arith.add(4)
    assert Known([arith.at_least(rest, 3)]).value(extent) == extent

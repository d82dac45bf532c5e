"""Loop partitioning: gives a loop several versions, in each of which some conditions are decided.

A caller says which conditions it wants removed, and how far the code may grow. The form follows
from how a condition `c` depends on the loop's variable:

    not at all (unswitching)        if (c) { for i: A } else { for i: B }
    linearly (index set splitting)  for i < m: A;  for i >= m: B
    a few iterations fail (peeling) B(0);  for 1 <= i < n - 1: A;  B(n - 1)
    in any other way                for i: if (c) { A } else { B }
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stmt import For, If, Stmt, sequence
from tcsched.lower.likely import step_of
from tcsched.lower.traverse import when


class Growth(NamedTuple):
    """How far partitioning may enlarge a loop."""

    versions: int  # of its body
    splits: bool = False  # whether its range may be cut wherever a condition changes
    peeled: int = 0  # iterations at each end of a constant range, which become unrolled loops


@dataclass(frozen=True)
class LoopVersion:
    """A copy of the loop. `facts` hold around it, and `decided` holds in its body as well."""

    loop: For
    facts: Facts
    decided: tuple[Expr, ...] = ()

    @cached_property
    def inside(self) -> Facts:
        inside = self.facts.within(self.loop.var, self.loop.start, self.loop.stop)
        return inside.assume(*self.decided) if self.decided else inside

    def meets(self, condition: Expr) -> bool:
        return condition in self.decided or self.inside.proves(condition)


def partition(
    loop: For,
    facts: Facts,
    likely: Callable[[LoopVersion], Iterable[Expr]],
    growth: Growth,
    finish: Callable[[LoopVersion], Stmt] = lambda version: version.loop,
) -> tuple[Stmt, int]:
    """`loop` in versions, and how many there are.

    `likely` gives the conditions to remove from a version, the most valuable first. The side on
    which one holds has the first claim on the growth. `finish` makes a version's statement, which
    must be the same loop with another body if the condition had to be tested inside it.
    """

    def versions(version: LoopVersion, budget: int, *, in_body: bool = False) -> tuple[Stmt, int]:
        if budget < 2 or (found := _undecided(version, likely(version))) is None:
            return finish(version), 1
        (condition, test), loop, facts = found, version.loop, version.facts
        opposite = arith.unary("!", test)
        met = LoopVersion(loop, facts, (*version.decided, condition))
        unmet = LoopVersion(loop, facts, (*version.decided, arith.unary("!", condition)))
        is_invariant = not in_body and loop.var not in condition.variables
        step = step_of(test, loop.var) if growth.splits and not in_body else None
        if is_invariant:
            met = replace(met, facts=facts.assume(test))
            unmet = replace(unmet, facts=facts.assume(opposite))
        elif step:
            met = replace(met, loop=_clipped(loop, test))
            unmet = replace(unmet, loop=_clipped(loop, opposite))
        elif not in_body and (parts := _peeled(loop, test, growth.peeled)):
            sides = zip((unmet, met, unmet), parts, strict=True)
            return sequence(finish(replace(side, loop=part)) for side, part in sides), len(parts)
        else:
            in_body = True
        then, count = versions(met, budget - 1, in_body=in_body)
        otherwise, more = versions(unmet, budget - count, in_body=in_body)
        if is_invariant:
            return If(test, then, otherwise), count + more
        if step:
            return sequence([then, otherwise] if step < 0 else [otherwise, then]), count + more
        assert isinstance(then, For) and isinstance(otherwise, For)
        return replace(then, body=If(test, then.body, otherwise.body)), count + more

    return versions(LoopVersion(loop, facts), growth.versions)


def _undecided(version: LoopVersion, likely: Iterable[Expr]) -> tuple[Expr, Expr] | None:
    """The first condition that may go either way in a version, and its simplest form there."""
    for condition in likely:
        if condition not in version.decided and arith.unary("!", condition) not in version.decided:
            test = version.inside.simplify(condition)
            if test not in (arith.TRUE, arith.FALSE):
                return condition, test
    return None


def _peeled(loop: For, test: Expr, most: int) -> list[For] | None:
    """The iterations before, among and after those that meet `test`, if the ends are short."""
    tests = arith.operands("&&", test)
    middle, bounds = trimmed(loop, tests)
    ends = loop.start, middle.start, middle.stop, loop.stop
    if not most or any(end.variables for end in ends):
        return None
    first, low, high, last = map(int, ends)
    if arith.FALSE in tests or low >= high:  # no iteration meets it, so all belong to the ends
        low = high = (first + last) // 2
    elif bounds != tests:
        return None
    if max(low - first, last - high) > most:
        return None
    ranges = (first, low, "unrolled"), (low, high, loop.kind), (high, last, "unrolled")
    return [For(loop.var, start, stop, loop.body, kind) for start, stop, kind in ranges]


def _clipped(loop: For, condition: Expr) -> For:
    """The iterations of `loop` that meet a condition that is linear in its variable."""
    slack, step = arith.slack(condition), step_of(condition, loop.var)
    assert slack is not None and step
    rest = arith.sub(slack, arith.mul(loop.var, step))
    if step > 0:
        first = arith.ceil_div(arith.mul(rest, -1), step)
        return replace(loop, start=arith.maximum(loop.start, first))
    return replace(loop, stop=arith.minimum(loop.stop, arith.add(arith.div(rest, -step), 1)))


def trimmed(
    loop: For, guard: Sequence[Expr], lanes: Collection[Var] = ()
) -> tuple[For, list[Expr]]:
    """`loop` where `guard` holds, and the conditions that became its bounds.

    The others are tested in its body: those that are not linear, or differ between `lanes`.
    """
    bounds = [c for c in guard if step_of(c, loop.var) and c.variables.isdisjoint(lanes)]
    body = when([c for c in guard if c not in bounds], loop.body)
    return reduce(_clipped, bounds, replace(loop, body=body)), bounds

"""Moves guards as far out as they can go, and for the CPU turns them into the bounds of loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from tcsched.bounds import region
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Const, Expr, Var, node
from tcsched.expr.printer import Printer
from tcsched.expr.stmt import EMPTY, Block, For, If, Stmt, sequence
from tcsched.lower.likely import throughout
from tcsched.lower.partition import Growth, partition, trimmed
from tcsched.lower.traverse import inner_statements, map_statements

# Past this many versions of one statement, a tile's ragged edge is left to masks.
_MAX_VERSIONS = 8


@node
class Guard(Stmt):
    """A stage's statement, which may run only if all of `conditions` hold.

    What holds no guard, such as a prefetch, only serves those that do, and is skipped with them.
    """

    conditions: tuple[Expr, ...]
    body: Stmt

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        return Stmt.lines(self, out, indent) if self.conditions else self.body.lines(out, indent)


class _Hoisted(NamedTuple):
    """A statement that may run only if `guard` holds, and is faster where `likely` does."""

    stmt: Stmt
    guard: tuple[Expr, ...] | None  # None if it holds no `Guard`
    likely: tuple[Expr, ...] = ()
    versions: int = 1


def hoist_guards(stmt: Stmt) -> Stmt:
    """Loop-invariant code motion of guards. Each becomes an `if`, as far out as it can go.

    Before `hoist_guards`:
        for (int j = 0; j < 3; j++) {
          Guard(conditions=[i_outer * 4 + i_inner < 10]) {
    After:
        if (i_outer * 4 + i_inner < 10) {
          for (int j = 0; j < 3; j++) {
    """

    def visit(stmt: Stmt) -> _Hoisted:
        if not isinstance(stmt, For):
            return _joined(stmt, visit)
        if (inner := visit(stmt.body)).guard is None:
            return _Hoisted(stmt, None)
        own, outer = _parted(inner.guard, stmt.var)
        return _Hoisted(
            For(stmt.var, stmt.start, stmt.stop, _under(own, inner.stmt), stmt.kind), outer
        )

    hoisted = visit(stmt)
    return _under(hoisted.guard, hoisted.stmt)


def partition_loops(stmt: Stmt, facts: Facts) -> Stmt:
    """Loop trimming and partitioning. Guards are hoisted, and a linear one becomes a loop's bound.

    That a tile is full is a likely condition, so the loop around the tile is cut where it changes.

    Before `partition_loops`:
        for (int i_outer = 0; i_outer < 3; i_outer++) {
          vector for (int i_inner = 0; i_inner < 4; i_inner++) {
            Guard(conditions=[i_outer * 4 + i_inner < 10]) {
    After:
        for (int i_outer = 0; i_outer < 2; i_outer++) {
          vector for (int i_inner = 0; i_inner < min(10 - i_outer * 4, 4); i_inner++) {
        ...
        for (int i_outer = 2; i_outer < 3; i_outer++) {
    """
    hoisted = _partitioned(stmt, facts, frozenset())
    return _under(hoisted.guard, hoisted.stmt)


def _partitioned(loop: Stmt, facts: Facts, lanes: frozenset[Var]) -> _Hoisted:
    """`lanes` has the variables of the vector loops around."""
    if not isinstance(loop, For):
        return _joined(loop, partial(_partitioned, facts=facts, lanes=lanes))
    var, start, stop, kind = loop.var, loop.start, loop.stop, loop.kind
    inside = facts.within(var, start, stop)
    inner = _partitioned(loop.body, inside, lanes | {var} if kind == "vector" else lanes)
    if inner.guard is None:
        return _Hoisted(loop, None)
    own, outer = _parted(inner.guard, var)
    made, bounds = trimmed(For(var, start, stop, inner.stmt, kind), own, lanes)
    outer += unproved(facts, [region.for_some(c, var, stop, start=start) for c in bounds])

    # A tile keeps its shape, so it passes its likely conditions on to the loops around it.
    is_tile = kind in ("unrolled", "vector") and not stop.variables
    likely = [*inner.likely, *bounds] if is_tile else inner.likely
    here = [] if is_tile else [c for c in likely if var in c.variables]
    passed = [throughout(c, [loop]) for c in likely if c not in here or _is_staggered(c, var)]
    growth = Growth(_MAX_VERSIONS // inner.versions, splits=kind == "serial")
    stmt, count = partition(made, facts, lambda _: here, growth)
    return _Hoisted(
        stmt, tuple(dict.fromkeys(outer)), unproved(facts, passed), inner.versions * count
    )


def _joined(stmt: Stmt, visit: Callable[[Stmt], _Hoisted]) -> _Hoisted:
    """Takes the conditions that all its parts share out of a statement that is not a loop."""
    if isinstance(stmt, Guard):
        return _Hoisted(stmt.body, stmt.conditions)
    parts = list(map(visit, inner_statements(stmt)))
    if not (guards := [part.guard for part in parts if part.guard is not None]):
        return _Hoisted(stmt, None)
    shared = tuple(c for c in guards[0] if all(c in guard for guard in guards))

    def rest(part: _Hoisted) -> list[Expr]:
        return [c for c in part.guard or () if c not in shared]

    if isinstance(stmt, Block):
        runs = groupby(parts, rest)
        stmt = sequence([_under(own, sequence(x.stmt for x in run)) for own, run in runs])
    else:
        made = (_under(rest(part), part.stmt) for part in parts)
        stmt = map_statements(stmt, lambda _: next(made))
    likely = tuple(dict.fromkeys(c for part in parts for c in part.likely))
    # A widened scatter has its loops in several `if`s, which use up the limit together.
    forms = (x for x in parts if isinstance(x.stmt, If) and x.stmt.otherwise == EMPTY)
    copies = sum(form.versions for form in forms if form.guard is not None)
    return _Hoisted(stmt, shared, likely, max(copies, *(part.versions for part in parts)))


def _under(guard: Sequence[Expr] | None, stmt: Stmt) -> Stmt:
    """Even a false guard keeps its statement, so that a nest prints the same loops at any size."""
    return If(arith.all_of(guard), stmt) if guard else stmt


def _parted(guard: Sequence[Expr], var: Var) -> tuple[list[Expr], tuple[Expr, ...]]:
    """The conditions that depend on a loop's variable, and the others."""
    own = [_undivided(c, var) for c in guard if var in c.variables]
    return own, tuple(c for c in guard if var not in c.variables)


def _undivided(condition: Expr, var: Var) -> Expr:
    """`i / c < n`, the guard of a fused loop, as the linear `i < n * c`."""
    if (slack := arith.slack(condition)) is None:
        return condition
    terms, _ = arith.terms_of(slack)
    match [atom for atom in terms if var in atom.variables]:
        case [Binary("/", index, Const() as by) as quotient] if terms[quotient] == -1:
            count = arith.mul(arith.add(slack, quotient, 1), by)
            return arith.less(index, count) if by.value > 0 else condition
    return condition


def _is_staggered(condition: Expr, var: Var) -> bool:
    """Whether the size of the ragged tile depends on the loops further out."""
    slack = arith.slack(condition)
    terms = {} if slack is None else arith.terms_of(slack)[0]
    step = terms.get(var, 1)
    return any(coef % step and abs(coef) > abs(step) for coef in terms.values())


def unproved(facts: Facts, conditions: Iterable[Expr | None]) -> tuple[Expr, ...]:
    """The conditions that the facts do not prove."""
    simplified = (facts.simplify(c) for c in conditions if c is not None)
    return tuple(c for c in dict.fromkeys(simplified) if c != arith.TRUE)

"""Bounds inference: the box of elements that a statement reads or writes in each buffer.

for i < N: Y(i) = X(2 * i + 1)     gives     store Y[0..N - 1], load X[1..2 * N - 1]
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tcsched.bounds.accesses import guarded_loads
from tcsched.bounds.effort import TooHard, allowance
from tcsched.bounds.linear import (
    POINT,
    SECOND,
    SIZE,
    Form,
    Formula,
    NotAffine,
    Row,
    Scope,
    all_hold,
    combine,
    either,
    equal,
    form_of,
    formula_of,
    less,
    named,
    nonnegative,
    quotient,
    subscripts_of,
    variable,
    with_definitions,
)
from tcsched.bounds.piecewise import ExprWriter
from tcsched.bounds.project import project
from tcsched.bounds.solver import extremes
from tcsched.bounds.system import System, convex_cases
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, structure
from tcsched.expr.stmt import Allocate, Block, For, If, Stmt, Store
from tcsched.expr.traverse import walk

_SUBSCRIPT = f"{POINT}subscript"


# A buffer, "load" or "store", and the first and the last element of those accesses.
Bounds = tuple[Buffer, str, tuple[Expr, ...], tuple[Expr, ...]]


class _Context(NamedTuple):
    """The loops around a statement and when it runs. A loop may have a bound that is not known."""

    scope: Scope
    when: Formula = ()
    depth: int = 0
    bounded: bool = True


class _Reference(NamedTuple):
    when: Formula
    element: tuple[Form, ...]


def infer_bounds(stmt: Stmt) -> list[Bounds]:
    """What `tc.infer_bounds` gives, as IR."""
    extents = dict.fromkeys(e for item in walk(stmt) if type(item) is Buffer for e in item.shape)
    sizes = frozenset().union(*[extent.variables for extent in extents])
    tests = [arith.nonnegative(size) for size in (*extents, *sorted(sizes, key=structure))]
    facts = System().given(all_hold(tests, {}, loose=True))
    writer = ExprWriter({named(SIZE, var): var for var in stmt.variables | sizes}, facts)
    groups: dict[tuple[Buffer, str], dict[_Reference, None]] = {}
    for buffer, kind, reference in _references(stmt, _Context({})):
        if _may_run(facts.given(reference.when)):
            groups.setdefault((buffer, kind), {})[reference] = None
    accesses = []
    for (buffer, kind), references in groups.items():
        spans = [_span(references, dim, extent, writer) for dim, extent in enumerate(buffer.shape)]
        start, stop = (tuple(span[end] for span in spans) for end in (0, 1))
        accesses.append((buffer, kind, start, stop))
    return accesses


def _may_run(system: System) -> bool:
    try:
        return system.possible
    except TooHard:
        return True


def _references(stmt: Stmt, context: _Context) -> Iterator[tuple[Buffer, str, _Reference]]:
    match stmt:
        case Block(stmts):
            for inner in stmts:
                yield from _references(inner, context)
        case Allocate(_, body):
            yield from _references(body, context)
        case For(_, start, stop, body):
            yield from _loads([start, stop], context)
            yield from _references(body, _enter(stmt, context))
        case If(condition, then, otherwise):
            yield from _loads([condition], context)
            for branch, truth in ((then, True), (otherwise, False)):
                test = formula_of(condition, context.scope, truth, loose=True)
                yield from _references(branch, context._replace(when=context.when + test))
        case Store(buffer, indices, value, reducer):
            for kind in ("load", "store") if reducer else ("store",):
                yield buffer, kind, _reference(buffer, indices, context, ())
            yield from _loads([*indices, value], context)


def _enter(loop: For, context: _Context) -> _Context:
    name = f"{SECOND}{context.depth}"
    when, bounded = context.when, context.bounded
    for end in (0, 1):
        try:
            limit = form_of((loop.start, loop.stop)[end], context.scope)
        except NotAffine:
            bounded = False
        else:
            gap = combine([(variable(name), 1), (limit, -1)])
            when += less(gap, Form(())) if end else nonnegative(gap)
    return _Context({**context.scope, loop.var: name}, when, context.depth + 1, bounded)


def _loads(roots: Iterable[Expr], context: _Context) -> Iterator[tuple[Buffer, str, _Reference]]:
    for load, cases in guarded_loads(roots).items():
        taken = either(all_hold(case, context.scope, loose=True) for case in cases)
        yield load.buffer, "load", _reference(load.buffer, load.indices, context, taken)


def _reference(
    buffer: Buffer, indices: Sequence[Expr], context: _Context, taken: Formula
) -> _Reference:
    element, known = subscripts_of(
        indices, buffer.shape, context.scope, SECOND, not context.bounded
    )
    return _Reference(context.when + taken + known, element)


@allowance()
def _span(
    references: Iterable[_Reference], dim: int, extent: Expr, writer: ExprWriter
) -> Sequence[Expr]:
    try:
        union: list[list[Row]] = []
        for when, element in references:
            image = project(when + equal(variable(_SUBSCRIPT), element[dim])).formula
            union += convex_cases(with_definitions(image, POINT))
        names = {name for rows in union for item in rows for name, _ in item.terms}
        given = sorted(name for name in names if name[0] == SIZE)
        return [
            writer.function(
                [piece for piece in pieces if writer.facts.given(piece[0]).possible],
                [limit for rows in union for item in rows for limit in _limits(item, sign)],
            )
            for pieces, sign in zip(extremes(union, _SUBSCRIPT, given), (1, -1), strict=True)
        ]
    except TooHard:
        return arith.ZERO, arith.sub(extent, 1)


def _limits(clause: Row, sign: int) -> Iterator[Form]:
    """The lower bounds that a row puts on the subscript; with a `sign` of -1, the upper ones."""
    for side in (1, -1) if clause.equal else (1,):
        for plain in nonnegative(combine([(Form(clause.terms, clause.offset), side)])):
            if isinstance(plain, Row):
                rest = Form(tuple(t for t in plain.terms if t[0] != _SUBSCRIPT), plain.offset)
                coef = dict(plain.terms).get(_SUBSCRIPT, 0) * sign
                if coef > 0 and all(name[0] == SIZE for name, _ in rest.terms):
                    yield quotient(combine([(rest, -sign)], (coef - 1) * (sign > 0)), coef)

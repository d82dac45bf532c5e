"""Takes the guards out of a thread's loops, wherever they can be decided further out."""

from __future__ import annotations

from collections.abc import Sequence

from tcsched.bounds import region
from tcsched.codegen.cuda.nodes import map_statements, needs_whole_warps, when
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stmt import EMPTY, For, If, Stmt
from tcsched.lower.partition import clip

_TILE_KINDS = ("unrolled", "vector", "dot")
Ranges = Sequence[tuple[Var, int]]


def for_every(condition: Expr, ranges: Ranges) -> Expr | None:
    """The condition for every point of `ranges` to meet `condition`, if it is linear."""
    found: Expr | None = condition
    for var, extent in ranges:
        if found is not None:
            found = region.for_some(found, var, arith.add(extent), every=True)
    return found


def tile_extent(stmt: Stmt) -> int | None:
    is_tile = isinstance(stmt, For) and stmt.kind in _TILE_KINDS and stmt.start == arith.ZERO
    return arith.constant(stmt.stop) if isinstance(stmt, For) and is_tile else None


def unguarded(stmt: Stmt, facts: Facts, *, in_tile: bool = False) -> Stmt:
    """A serial loop gets shorter. A register tile keeps its extents, and gets a second version,
    with no guards, for when it is whole. A warp's instruction is never in two versions, since
    its lanes could choose differently."""
    if not isinstance(stmt, For):
        known = facts.assume(stmt.condition) if _is_guard(stmt) and isinstance(stmt, If) else facts
        return map_statements(stmt, lambda item: unguarded(item, known, in_tile=in_tile))
    extent = tile_extent(stmt)
    if extent is None:
        stmt = _shortened(stmt)
    elif (hoisted := _hoisted(stmt, extent, facts)) is not stmt:
        return unguarded(hoisted, facts, in_tile=in_tile)
    inside = facts.within(stmt.var, stmt.start, stmt.stop)
    is_tile = extent is not None and not needs_whole_warps(stmt)

    def rest(loop: Stmt) -> Stmt:
        return map_statements(loop, lambda body: unguarded(body, inside, in_tile=is_tile))

    if not is_tile or (in_tile and stmt.kind == "unrolled"):
        return rest(stmt)
    wishes: list[Expr] = []
    whole = _stripped(stmt, (), wishes)
    condition = facts.simplify(arith.all_of(dict.fromkeys(wishes)))
    if condition in (arith.TRUE, arith.FALSE):
        return rest(whole if condition == arith.TRUE else stmt)
    return If(condition, rest(whole), rest(stmt))


def _is_guard(stmt: Stmt) -> bool:
    return isinstance(stmt, If) and stmt.otherwise == EMPTY


def _guard_of(loop: For) -> tuple[list[Expr], Stmt]:
    body = loop.body
    if isinstance(body, If) and _is_guard(body):
        return arith.operands("&&", body.condition), body.then
    return [], body


def _shortened(loop: For) -> For:
    guard, body = _guard_of(loop)
    slacks = {condition: arith.slack(condition) for condition in guard}
    linear = [c for c, x in slacks.items() if x is not None and arith.coefficient(x, loop.var)]
    body = when([condition for condition in guard if condition not in linear], body)
    loop = For(loop.var, loop.start, loop.stop, body, loop.kind)
    for condition in linear:
        loop = clip(loop, condition)
    return loop


def _hoisted(loop: For, extent: int, facts: Facts) -> Stmt:
    """Moves out the guards that hold in all iterations or none, as at an edge of whole vectors."""
    guard, body = _guard_of(loop)
    outer, inner = [], []
    for condition in guard:
        every = for_every(condition, [(loop.var, extent)])
        if every is not None and every == region.for_some(condition, loop.var, loop.stop):
            outer.append(facts.simplify(every))
        else:
            inner.append(condition)
    return when(outer, For(loop.var, 0, extent, when(inner, body), loop.kind)) if outer else loop


def _stripped(stmt: Stmt, ranges: Ranges, wishes: list[Expr]) -> Stmt:
    """A tile without the guards that `wishes`, which it adds to, imply."""
    if isinstance(stmt, For):
        if (extent := tile_extent(stmt)) is None:
            return stmt
        ranges = (*ranges, (stmt.var, extent))
    elif isinstance(stmt, If) and _is_guard(stmt):
        kept = []
        for condition in arith.operands("&&", stmt.condition):
            if arith.slack(condition) is None or (every := for_every(condition, ranges)) is None:
                kept.append(condition)
            else:
                wishes.append(every)
        return when(kept, _stripped(stmt.then, ranges, wishes))
    return map_statements(stmt, lambda item: _stripped(item, ranges, wishes))

"""Cuts loops where a condition changes, and simplifies each piece with what holds in it."""

from __future__ import annotations

from collections.abc import Sequence

from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stmt import (
    EMPTY,
    Allocate,
    Block,
    For,
    If,
    Stmt,
    allocated,
    allocations,
    sequence,
)
from tcsched.expr.traverse import map_children, substitute


def guarded(stmt: Stmt, guard: Sequence[Expr]) -> Stmt:
    return If(arith.all_of(guard), stmt) if guard else stmt


def is_linear(condition: Expr, var: Var) -> bool:
    """Whether `clip` can turn the condition into a bound of the loop over `var`."""
    slack = arith.slack(condition)
    return slack is not None and bool(coefficient(slack, var))


def clip(loop: For, condition: Expr) -> For:
    """The iterations of `loop` that meet a condition that is linear in its variable."""
    slack = arith.slack(condition)
    assert slack is not None
    coef = coefficient(slack, loop.var) or 0
    rest = arith.sub(slack, arith.mul(loop.var, coef))
    start, stop = loop.start, loop.stop
    if coef > 0:
        start = arith.maximum(start, arith.ceil_div(arith.mul(rest, -1), coef))
    else:
        stop = arith.minimum(stop, arith.add(arith.div(rest, -coef), 1))
    return For(loop.var, start, stop, loop.body, loop.kind)


def partition(loop: For, wishes: Sequence[Expr], facts: Facts, budget: int) -> tuple[Stmt, int]:
    """`loop` with up to `budget` versions of its body, in each of which the wishes are decided."""
    inside = facts.within(loop.var, loop.start, loop.stop)
    undecided = [w for w in map(inside.simplify, wishes) if w not in (arith.TRUE, arith.FALSE)]
    if not undecided or budget < 2:
        return loop, 1
    slack = arith.slack(undecided[0])
    coef = None if slack is None else coefficient(slack, loop.var)
    if loop.kind != "serial" or not coef:
        body, versions = _branch(loop.body, undecided, inside, budget)
        return For(loop.var, loop.start, loop.stop, body, loop.kind), versions
    met, count = partition(clip(loop, undecided[0]), undecided[1:], facts, budget - 1)
    failed = clip(loop, arith.unary("!", undecided[0]))
    unmet, more = partition(failed, undecided[1:], facts, budget - count)
    return Block([met, unmet] if coef < 0 else [unmet, met]), count + more


def _branch(body: Stmt, wishes: Sequence[Expr], facts: Facts, budget: int) -> tuple[Stmt, int]:
    undecided = [w for w in map(facts.simplify, wishes) if w not in (arith.TRUE, arith.FALSE)]
    if not undecided or budget < 2:
        return body, 1
    wish, *rest = undecided
    met, count = _branch(body, rest, facts.assume(wish), budget - 1)
    unmet, more = _branch(body, rest, facts.assume(arith.unary("!", wish)), budget - count)
    return If(wish, met, unmet), count + more


def specialized(stmt: Stmt, facts: Facts) -> Stmt:
    """`stmt` simplified under `facts`, without dead branches or loops of under two iterations."""
    match stmt:
        case Block(stmts):
            return sequence([specialized(item, facts) for item in stmts])
        case Allocate():
            buffers, body = allocations(stmt)
            body = specialized(body, facts)
            return EMPTY if body == EMPTY else allocated(buffers, body)
        case If(condition, then, otherwise):
            condition = facts.simplify(condition)
            if condition in (arith.TRUE, arith.FALSE):
                return specialized(then if condition == arith.TRUE else otherwise, facts)
            then = specialized(then, facts.assume(condition))
            if otherwise != EMPTY:
                otherwise = specialized(otherwise, facts.assume(arith.unary("!", condition)))
            return EMPTY if then == otherwise == EMPTY else If(condition, then, otherwise)
        case For(var, start, stop, body, kind):
            start, stop = facts.value(start), facts.value(stop)
            count = facts.value(arith.sub(stop, start))
            if facts.upper(count) <= 0:
                return EMPTY
            if count == arith.ONE:
                return specialized(substitute(body, {var: start}), facts)
            body = specialized(body, facts.within(var, start, stop))
            if arith.constant(count) is not None:
                stop = arith.add(start, count)
            return EMPTY if body == EMPTY else For(var, start, stop, body, kind)
    return map_children(
        stmt, lambda x: specialized(x, facts) if isinstance(x, Stmt) else facts.simplify(x)
    )

"""Simplification: uses what each loop's range and each condition says about the code inside.

Before `simplify`:
    for (int i_outer = 2; i_outer < 3; i_outer++) {
      vector for (int i_inner = 0; i_inner < min(10 - i_outer * 4, 4); i_inner++) {
        Y[i_outer * 4 + i_inner] = X[i_outer * 4 + i_inner];
After:
    vector for (int i_inner = 0; i_inner < 2; i_inner++) {
      Y[i_inner + 8] = X[i_inner + 8];
"""

from __future__ import annotations

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.stmt import EMPTY, Allocate, Block, For, If, Stmt, sequence
from tcsched.expr.traverse import map_children, substitute


def simplify(stmt: Stmt, facts: Facts) -> Stmt:
    """`stmt` simplified under `facts`, without dead branches or loops of under two iterations."""
    match stmt:
        case Block(stmts):
            return sequence([simplify(item, facts) for item in stmts])
        case Allocate(buffers, body):
            body = simplify(body, facts)
            return EMPTY if body == EMPTY else Allocate(buffers, body)
        case If(condition, then, otherwise):
            condition = facts.simplify(condition)
            if condition in (arith.TRUE, arith.FALSE):
                return simplify(then if condition == arith.TRUE else otherwise, facts)
            then = simplify(then, facts.assume(condition))
            if otherwise != EMPTY:
                otherwise = simplify(otherwise, facts.assume(arith.unary("!", condition)))
            return EMPTY if then == otherwise == EMPTY else If(condition, then, otherwise)
        case For(var, start, stop, body, kind):
            start, stop = facts.value(start), facts.value(stop)
            count = facts.value(arith.sub(stop, start))
            if facts.upper(count) <= 0:
                return EMPTY
            if count == arith.ONE:
                return simplify(substitute(body, {var: start}), facts)
            body = simplify(body, facts.within(var, start, stop))
            if arith.constant(count) is not None:
                stop = arith.add(start, count)
            return EMPTY if body == EMPTY else For(var, start, stop, body, kind)
    return map_children(
        stmt, lambda x: simplify(x, facts) if isinstance(x, Stmt) else facts.simplify(x)
    )

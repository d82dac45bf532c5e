"""Terms of a reduction that need care only where they are NaN.

A NaN stays in a reduction to its end. So an emitter may fold the plain terms, and repeat the loop
with care only if the result is NaN.
"""

from __future__ import annotations

from collections.abc import Callable

from tcsched.expr.builtins import STRONG
from tcsched.expr.nodes import Binary, Call, Compare, Const, Expr, Load, Node, Select, Unary, memo


def unless_nan(term: Expr, careful: Callable[[Expr], Expr]) -> Expr:
    """`term`, or `careful(term)` where it is NaN."""
    return Select(Compare("==", term, term), term, careful(term)) if term.dtype.is_float else term


def hoped_for(value: Expr) -> Expr:
    """The term of a value that `unless_nan` made; any other value as it is."""
    match value:
        case Select(Compare("==", a, b), term, _) if a == b == term and term.dtype.is_float:
            return term
    return value


def skips_zeros(item: Node) -> bool:
    """Whether it is a derivative's `unless_nan` that only leaves out the terms of a zero border."""
    match item:
        case Select(_, term, Select(Compare("!=", Load(), Const(0)), same, Const(0))):
            return hoped_for(item) is term and same == term
    return False


def has_rare_arm(item: Node) -> bool:
    """Whether it is a derivative's `unless_nan`, whose careful arm seldom runs."""
    return isinstance(item, Select) and hoped_for(item) is not item and _is_strong(item.otherwise)


@memo
def _is_strong(item: Node) -> bool:
    is_call = isinstance(item, Call) and item.name in STRONG
    return is_call or any(map(_is_strong, item.children()))


@memo
def without_rare_arms(expr: Expr) -> Expr:
    """The same value, or else NaN. It looks only where a NaN would reach the result."""
    if not _is_strong(expr):
        return expr
    match expr:
        case Select(_, plain, _) if has_rare_arm(expr):
            return without_rare_arms(plain)
        case Select(condition, then, otherwise):
            return Select(condition, without_rare_arms(then), without_rare_arms(otherwise))
        case Binary("+" | "-" | "*" | "/" as op, a, b) if expr.dtype.is_float:
            return Binary(op, without_rare_arms(a), without_rare_arms(b))
        case Unary(op, value) if expr.dtype.is_float:
            return Unary(op, without_rare_arms(value))
    return expr


def usual_nodes(root: Node) -> list[Node]:
    """Every distinct node object that is outside the rare arms, and so sets the pace."""
    found, stack = dict[int, Node](), [root]
    while stack:
        if has_rare_arm(item := stack.pop()):
            stack.append(item.children()[1])
        elif id(item) not in found:
            found[id(item)] = item
            stack += item.children()
    return list(found.values())

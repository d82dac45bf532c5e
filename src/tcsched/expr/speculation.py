"""NaN speculation: a value whose fast path is right unless it gives NaN, with a fallback for that.

    fast == fast ? fast : fallback

A NaN stays in a reduction to its end. So an emitter may fold the fast paths alone, and repeat the
loop with the fallbacks only if the result is NaN.
"""

from __future__ import annotations

from collections.abc import Callable

from tcsched.expr.builtins import STRONG
from tcsched.expr.nodes import Binary, Call, Compare, Const, Expr, Load, Node, Select, Unary, memo


def unless_nan(term: Expr, fallback: Callable[[Expr], Expr]) -> Expr:
    """`term`, or `fallback(term)` where it is NaN."""
    return Select(Compare("==", term, term), term, fallback(term)) if term.dtype.is_float else term


def fast_path(value: Expr) -> Expr:
    """The `term` of a value that `unless_nan` made; any other value as it is."""
    match value:
        case Select(Compare("==", a, b), term, _) if a == b == term and term.dtype.is_float:
            return term
    return value


def skips_zeros(item: Node) -> bool:
    """Whether it is a derivative's `unless_nan` that only leaves out the terms of a zero border."""
    match item:
        case Select(_, term, Select(Compare("!=", Load(), Const(0)), same, Const(0))):
            return fast_path(item) is term and same == term
    return False


def has_rare_arm(item: Node) -> bool:
    """Whether it is a derivative's `unless_nan`, whose fallback seldom runs."""
    return isinstance(item, Select) and fast_path(item) is not item and _is_strong(item.otherwise)


@memo
def _is_strong(item: Node) -> bool:
    is_call = isinstance(item, Call) and item.name in STRONG
    return is_call or any(map(_is_strong, item.children()))


@memo
def without_rare_arms(expr: Expr) -> Expr:
    """Without the fallbacks whose NaN would reach the result: the same value, or else NaN."""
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

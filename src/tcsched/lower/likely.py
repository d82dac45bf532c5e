"""Likely conditions: those that hold in most iterations, and that partitioning can remove."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tcsched.bounds import region
from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Compare, Expr, Load, Node, Select, Unary, Var
from tcsched.expr.stmt import For
from tcsched.expr.traverse import walk
from tcsched.expr.types import INDEX
from tcsched.lower.traverse import depends_on_data


def select_conditions(root: Node) -> list[Expr]:
    """The comparisons of indices that decide which reads a `?:` makes, as at a padded border."""
    found = [
        test
        for item in walk(root)
        if isinstance(item, Select) and any(isinstance(x, Load) for x in walk(item))
        for test in _comparisons(item.condition)
        if not depends_on_data(test)
    ]
    return list(dict.fromkeys(found))


def _comparisons(condition: Expr) -> Iterator[Expr]:
    match condition:
        case Binary("&&" | "||", left, right):
            yield from _comparisons(left)
            yield from _comparisons(right)
        case Unary("!", inner):
            yield from _comparisons(inner)
        case Compare(_, left, _) if left.dtype is INDEX:
            yield condition


def step_of(condition: Expr, var: Var) -> int | None:
    """The c of an inequality `c * var + rest >= 0`; None for any other condition."""
    slack = arith.slack(condition)
    return None if slack is None else arith.coefficient(slack, var)


def throughout(condition: Expr, loops: Sequence[For]) -> Expr | None:
    """The condition for all iterations of nested `loops` to meet `condition`, if it is linear."""
    found: Expr | None = condition
    for loop in reversed(loops):
        if found is not None:
            found = region.for_some(found, loop.var, loop.stop, start=loop.start, every=True)
    return found

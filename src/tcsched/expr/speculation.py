"""Terms of a reduction that need care only where they are NaN.

A NaN stays in a reduction to its end. So an emitter may fold the plain terms, and repeat the loop
with care only if the result is NaN.
"""

from __future__ import annotations

from collections.abc import Callable

from tcsched.expr.nodes import Compare, Expr, Select


def unless_nan(term: Expr, careful: Callable[[Expr], Expr]) -> Expr:
    """`term`, or `careful(term)` where it is NaN."""
    return Select(Compare("==", term, term), term, careful(term)) if term.dtype.is_float else term


def hoped_for(value: Expr) -> Expr:
    """The term of a value that `unless_nan` made; any other value as it is."""
    match value:
        case Select(Compare("==", a, b), term, _) if a == b == term and term.dtype.is_float:
            return term
    return value

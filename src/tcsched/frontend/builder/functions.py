"""The operations of the builder that Python has no operator for."""

from __future__ import annotations

from typing import Any

from tcsched.expr import arith, sugar
from tcsched.expr.nodes import Expr, fresh
from tcsched.expr.types import as_dtype
from tcsched.frontend.builder import quotients
from tcsched.frontend.magnitudes import as_written_cast


def where(condition: Any, then: Any, otherwise: Any) -> Expr:
    """TC's `condition ? then : otherwise`. The branch that is not chosen reads nothing."""
    chosen = sugar.condition(condition)
    made = sugar.adaptable(lambda *arms: arith.select(chosen, *sugar.unify(*arms)), then, otherwise)
    return quotients.passed_on(made, [condition, made])


def minimum(a: Any, b: Any) -> Expr:
    """The smaller value; NaN if either is."""
    return sugar.operate("min", a, b)


def maximum(a: Any, b: Any) -> Expr:
    """The larger value; NaN if either is."""
    return sugar.operate("max", a, b)


def equal(a: Any, b: Any) -> Expr:
    """TC's `a == b`."""
    return sugar.operate("==", a, b)


def not_equal(a: Any, b: Any) -> Expr:
    """TC's `a != b`."""
    return sugar.operate("!=", a, b)


def cast(dtype: Any, value: Any) -> Expr:
    """`value` converted to an element type, given by its TC name or as a NumPy type.

    A cast to "half" or "bfloat16" rounds, and gives a float.
    """
    target = as_dtype(dtype)
    exact = as_dtype("float64") if isinstance(value, float) else target
    operand = sugar.as_expr(value, exact)
    converted = fresh(arith.widen(arith.cast(target, operand)))  # no longer adaptable
    return quotients.passed_on(as_written_cast(converted, operand.dtype), [value], is_cast=True)

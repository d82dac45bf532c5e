"""The operations of the builder that Python has no operator for."""

from __future__ import annotations

from typing import Any

from tcsched.expr import arith
from tcsched.expr.types import FLOAT64, INDEX, as_dtype
from tcsched.frontend import casts, typecheck
from tcsched.frontend.builder.expressions import ExprHandle, expression, operand, operate


def where(condition: Any, then: Any, otherwise: Any) -> ExprHandle:
    """TC's `condition ? then : otherwise`. The branch that is not chosen reads nothing."""
    return operate("?", condition, then, otherwise)


def minimum(a: Any, b: Any) -> ExprHandle:
    """The smaller value; NaN if either is."""
    return operate("min", a, b)


def maximum(a: Any, b: Any) -> ExprHandle:
    """The larger value; NaN if either is."""
    return operate("max", a, b)


def equal(a: Any, b: Any) -> ExprHandle:
    """TC's `a == b`."""
    return operate("==", a, b)


def not_equal(a: Any, b: Any) -> ExprHandle:
    """TC's `a != b`."""
    return operate("!=", a, b)


def cast(dtype: Any, value: Any) -> ExprHandle:
    """`value` converted to an element type, given by its TC name or as a NumPy type.

    A cast to "half" or "bfloat16" rounds, and gives a float.
    """
    target = as_dtype(dtype)
    given = operand(value, beside_float=target.is_float)
    is_double = isinstance(value, float) or target is FLOAT64  # so that it is rounded only once
    source = given.converted(FLOAT64) if is_double else given.node
    converted = casts.written(arith.widen(arith.cast(target, source)), given.dtype)
    return expression(converted, None if target is INDEX else typecheck.cast(target, given.type))

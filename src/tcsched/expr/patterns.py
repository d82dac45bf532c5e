"""Recognizes arithmetic that some hardware has special instructions or units for."""

from __future__ import annotations

from tcsched.expr.builtins import operator_of
from tcsched.expr.nodes import Binary, Cast, Expr, Load
from tcsched.expr.reducers import IDEMPOTENT
from tcsched.expr.types import FLOAT32, INT32


def small_integer_factors(expr: Expr) -> tuple[Load, Load] | None:
    """The reads of `int32(a) * int32(b)`, if both are of narrower integers."""
    match expr:
        case Binary("*", Cast(wide, Load() as a), Cast(_, Load() as b)) if wide is INT32:
            return (a, b) if all(x.dtype.is_integer and x.dtype.size < 4 for x in (a, b)) else None
    return None


def narrow_factors(product: Expr) -> tuple[Expr, Expr] | None:
    """The factors of a product, in the types that a GPU's dot or matrix instruction takes."""
    if not isinstance(product, Binary) or product.op != "*":
        return None
    a, b = (x.value if isinstance(x, Cast) else x for x in (product.left, product.right))
    if product.dtype is FLOAT32:
        is_narrow = a.dtype is b.dtype and a.dtype.is_short_float
        return (a, b) if is_narrow else (product.left, product.right)
    are_bytes = all(x.dtype.is_integer and x.dtype.bits == 8 for x in (a, b))
    return (a, b) if product.dtype is INT32 and are_bytes else None


def only_additions(reducer: str | None, term: Expr) -> list[Binary]:
    """The `+` and `-` in a term of a float reduction, if folding it needs no multiplication."""
    adds = (reducer == "+" or reducer in IDEMPOTENT) and term.dtype.is_float
    return (adds and _additions(term)) or []


def _additions(term: Expr) -> list[Binary] | None:
    """The `+` and `-` of a term, outermost first; None if anything in it needs a multiplier."""
    match operator_of(term), term.children():
        case "+" | "-" | "min" | "max", (Expr() as left, Expr() as right):
            parts = _additions(left), _additions(right)
            if parts[0] is None or parts[1] is None:
                return None
            own = [term] if isinstance(term, Binary) and term.op in "+-" else []
            return own + parts[0] + parts[1]
        case "-" | "abs", (Expr() as operand,):
            return _additions(operand)
    return [] if isinstance(term, Load) or not term.children() else None

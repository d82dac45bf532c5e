"""Follows an integer `/` of the builder through a formula, to refuse it if it becomes a float.

The note travels on a copy of each expression, which never enters the IR. The refusal waits until
the formula is stored, since a subscript may do with its quotients what it likes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tcsched.errors import SourceError
from tcsched.expr.nodes import Affine, Const, Expr, Load, Var, assign, fresh
from tcsched.expr.traverse import loads
from tcsched.expr.types import BOOL, DType


class Quotient(NamedTuple):
    """`plain` is the expression without the note, and `operands` are those of the division."""

    plain: Expr
    operands: tuple[Any, Any]
    is_in_float: bool = False


def advice(dividend: str, divisor: str) -> str:
    """The refusal, for operands that are spelt as they would be in a product."""
    return (
        f"'{dividend} / {divisor}' divides integers, so it is rounded down before it becomes a "
        f"float; write '{_as_float(dividend)} / {divisor}' for the fraction, "
        f"or '{dividend} // {divisor}' to round down"
    )


def _as_float(text: str) -> str:
    return f"{text}.0" if text.removeprefix("-").isdigit() else f"1.0 * {text}"


def of(value: Any) -> Quotient | None:
    return getattr(value, "_quotient", None)


def plain(value: Any) -> Any:
    return found.plain if (found := of(value)) else value


def marked(expr: Expr, quotient: Quotient | None) -> Expr:
    if quotient is None:
        return expr
    expr = plain(expr)
    copy = Affine((expr,), (1,), 0) if isinstance(expr, Var) else fresh(expr)  # a Var is unique
    assign(copy, _quotient=quotient._replace(plain=expr))
    return copy


def is_scalar(read: Load) -> bool:
    """Whether it reads an integer parameter."""
    return type(read) is Load and not read.indices and read.dtype.is_integer


def noted(result: Expr, dividend: Any, divisor: Any) -> Expr:
    """The result of a `/`, with a note if it divides integers that are not data."""
    operands = plain(dividend), plain(divisor)
    if result.dtype.is_float or of(result):
        return result
    formulas = [x for x in operands if isinstance(x, Expr) and not isinstance(x, Const)]
    if not all(is_scalar(read) for formula in formulas for read in loads(formula)):
        return result
    if not formulas and int(divisor) and not int(dividend) % int(divisor):
        return result
    return marked(result, Quotient(result, operands))


def passed_on(result: Expr, operands: Iterable[Any], *, is_cast: bool = False) -> Expr:
    """The result of any operation, with the note of an operand if that still matters."""
    found = [quotient for quotient in map(of, operands) if quotient]
    for quotient in found:
        if quotient.is_in_float:
            return marked(result, quotient)
    if not found or is_cast or result.dtype is BOOL:
        return result
    return marked(result, found[0]._replace(is_in_float=result.dtype.is_float))


def require_intended(value: Any, tensor: str, dtype: DType) -> None:
    """Refuses to store a value in which a quotient became a float, or would now."""
    if (found := of(value)) and (found.is_in_float or dtype.is_float):
        texts = [f"({x})" if " " in str(x) else str(x) for x in found.operands]
        raise SourceError(f"in {tensor!r}, {advice(*texts)}")

"""Python's operators on float expressions, for writing down formulas and derivatives.

    x = Formula(load)
    where(x > 0, call("sqrt", x) / 2, 0).expr

Nothing is promoted: the operands have one type, and a Python number takes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tcsched.expr import arith
from tcsched.expr.nodes import Call, Const, Expr
from tcsched.expr.types import DType


def _operator(op: str, *, swapped: bool = False) -> Callable[[Formula, Any], Formula]:
    make = arith.compare if op in arith.COMPARISONS else arith.binary

    def method(self: Formula, other: Formula | float) -> Formula:
        a, b = self.expr, self.operand(other)
        return Formula(make(op, b, a) if swapped else make(op, a, b), self.dtype)

    return method


class Formula:
    """`dtype` is the type of the numbers beside it. A condition has that of what it compares."""

    def __init__(self, expr: Expr, dtype: DType | None = None) -> None:
        self.expr, self.dtype = expr, dtype or expr.dtype

    def operand(self, value: Formula | float) -> Expr:
        return value.expr if isinstance(value, Formula) else arith.const(value, self.dtype)

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __lt__, __le__, __gt__, __ge__ = (_operator(op) for op in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    __and__, __or__ = _operator("&&"), _operator("||")

    def __neg__(self) -> Formula:
        return Formula(arith.unary("-", self.expr))

    def __abs__(self) -> Formula:
        return Formula(arith.unary("abs", self.expr))

    def __invert__(self) -> Formula:
        return Formula(arith.unary("!", self.expr), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth value; use where, & and |")


class Partial(NamedTuple):
    """A partial derivative in parts: `factor / divisor` where `guard` holds, and none elsewhere.

    The gradient itself is divided, since a reciprocal can overflow where the quotient does not.
    """

    factor: Formula | float = 1
    divisor: Formula | None = None
    guard: Formula | None = None


def where(condition: Formula, then: Formula | float, otherwise: Formula | float) -> Formula:
    return Formula(arith.select(condition.expr, *map(condition.operand, (then, otherwise))))


def call(name: str, *args: Formula | float) -> Formula:
    """A builtin. At least one argument is a Formula."""
    typed = next(arg for arg in args if isinstance(arg, Formula))
    return Formula(Call(name, tuple(map(typed.operand, args))))


def strong(op: str, a: Expr, b: Expr) -> Expr:
    """`a * b` or `a / b` with a strong zero: 0 * inf, 0 / 0 and inf / inf give 0, not NaN."""
    if isinstance(b, Const) and 0 < abs(b.value) < math.inf:
        return arith.binary(op, a, b)
    return Call("strong_mul" if op == "*" else "strong_div", (a, b))

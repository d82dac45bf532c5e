"""The vector-Jacobian product of each operation. A builtin's comes from its record."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tcsched.autodiff import zeros
from tcsched.autodiff.zeros import Risk
from tcsched.expr import arith
from tcsched.expr.arith import TRUE
from tcsched.expr.builtins import Trait, builtin
from tcsched.expr.formula import Formula, Partial, strong, where
from tcsched.expr.nodes import Binary, Call, Cast, Const, Expr, Select, Unary, memo

# These operators have the partial derivatives of a builtin.
_BUILTIN_LIKE = {"*": "strong_mul", "/": "fdivide", "%": "fmod", "abs": "fabs"}
_MAX_TESTED = 200  # operations in a cotangent that is written out again to test it

Product = Callable[[str, Expr, Expr], Expr]  # `arith.binary` or `strong`


class VjpEdge(NamedTuple):
    """Where `guard` holds, the cotangent of `operand` gains `vjp` of the operation's cotangent."""

    operand: Expr
    vjp: Callable[[Expr], Expr] = lambda cotangent: cotangent
    guard: Expr = TRUE


@memo
def differentiable_operands(expr: Expr) -> list[Expr]:
    """The operands that a gradient can pass to."""
    return [edge.operand for edge in vjp_edges(expr, expr, Risk.NONE)]


def vjp_edges(expr: Expr, result: Expr, risk: Risk) -> list[VjpEdge]:
    """One for each differentiable operand. `result` is `expr`, or a read of its stored value.

    `risk` is that of the cotangent of `expr`.
    """
    match expr:
        case _ if not expr.dtype.is_float:
            return []
        case Select() if (fallback := zeros.strong_arm(expr)) is not None:
            return [VjpEdge(fallback[0], guard=fallback[1])]
        case Select(test, then, otherwise):
            return [VjpEdge(then, guard=test), VjpEdge(otherwise, guard=arith.unary("!", test))]
        case Cast(_, value) if value.dtype.is_float:
            return [VjpEdge(value, partial(arith.cast, value.dtype.widened))]
        case Unary("-", value):
            return [VjpEdge(value, _negated)]
        case Binary("+" | "-" as op, a, b):
            return [VjpEdge(a), VjpEdge(b) if op == "+" else VjpEdge(b, _negated)]
        case Binary("*", a, b) if a == b:
            product = _product(expr, "strong_mul", risk)
            return [VjpEdge(a, lambda cotangent: product("*", (Formula(cotangent) * 2).expr, a))]
        case Binary("min" | "max" as op, a, b):
            share, x, y = partial(_shared, a, b, risk), Formula(a), Formula(b)
            loses = (x < y, y < x) if op == "max" else (y < x, x < y)
            return [VjpEdge(a, share, (~loses[0]).expr), VjpEdge(b, share, (~loses[1]).expr)]
        case Binary(op, a, b):
            return _from_record(_BUILTIN_LIKE[op], expr, (a, b), result, risk)
        case Unary(op, value):
            return _from_record(_BUILTIN_LIKE[op], expr, (value,), result, risk)
        case Call(name, args):
            return _from_record(name, expr, args, result, risk)
    return []


def _from_record(
    name: str, expr: Expr, args: tuple[Expr, ...], result: Expr, risk: Risk
) -> list[VjpEdge]:
    product = _product(expr, name, risk)
    return [
        VjpEdge(arg, partial(_scaled, product, by), TRUE if by.guard is None else by.guard.expr)
        for arg, by in zip(args, builtin(name).derivatives(result, *args), strict=True)
        if by is not None
    ]


def _product(expr: Expr, name: str, risk: Risk) -> Product:
    """The strong one if, of the cotangent and a derivative, one may be 0 and the other infinite."""
    if Trait.BOUNDED in builtin(name).traits:
        return strong if risk >= Risk.STEEP else arith.binary
    return strong if max(risk, zeros.risk_of(expr)) > Risk.NONE else arith.binary


def _scaled(product: Product, by: Partial, cotangent: Expr) -> Expr:
    factor = Formula(cotangent).operand(by.factor)
    if by.divisor is not None and not isinstance(factor, Const):
        # In this order, since `factor / divisor` can underflow where the product does not.
        return strong("*", strong("/", cotangent, by.divisor.expr), factor)
    if isinstance(factor, Const) and abs(factor.value) == 1:
        scaled = cotangent if factor.value == 1 else _negated(cotangent)
    else:
        scaled = product("*", cotangent, factor)
    return scaled if by.divisor is None else strong("/", scaled, by.divisor.expr)


def _negated(value: Expr) -> Expr:
    """The sign goes into a product, so that the product can still fuse with an addition."""
    match value:
        case Unary("-", inner):
            return inner
        case Binary("*", left, right):
            return Binary("*", arith.unary("-", left), right)
        case Call("strong_mul", (left, right)):
            return strong("*", arith.unary("-", left), right)
    return arith.unary("-", value)


def _shared(a: Expr, b: Expr, risk: Risk, cotangent: Expr) -> Expr:
    """Operands that tie get half each. A literal takes all of an infinite cotangent, so a clamp
    like that in `sqrt(max(x, 0))` is flat at its corner."""
    is_clamp, is_tie = isinstance(a, Const) or isinstance(b, Const), Formula(a) == Formula(b)
    if not (is_clamp and risk is Risk.POLE) or cotangent.bulk.operations > _MAX_TESTED:
        return arith.binary("*", cotangent, where(is_tie, 0.5, 1).expr)
    half = where(abs(Formula(zeros.weakened(cotangent))) < math.inf, 0.5, 0)
    return strong("*", cotangent, where(is_tie, half, 1).expr)

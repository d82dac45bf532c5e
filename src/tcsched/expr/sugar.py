"""Operations on operands of any types, Python numbers included, with TC's promotion."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tcsched.errors import SourceError, suggestion
from tcsched.expr import arith, limits
from tcsched.expr.builtins import BUILTINS
from tcsched.expr.nodes import Buffer, Call, Const, Expr, assign, fresh
from tcsched.expr.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT64,
    DType,
    arithmetic_type,
    as_dtype,
    promote,
)
from tcsched.frontend.builder import quotients


def as_expr(value: Any, beside: DType = INDEX) -> Expr:
    """A value as an expression. A Python number takes its type from the operand beside it."""
    if isinstance(value, Expr):
        expr: Expr = quotients.plain(value)
        return getattr(expr, "_double", expr) if beside is FLOAT64 else expr
    if isinstance(value, np.generic):
        return arith.const(value.item(), as_dtype(value.dtype).widened)
    if isinstance(value, bool):
        raise SourceError(
            f"got the Python bool {value}. Outside the function of a Compute or Reduce, == and != "
            "compare expressions as objects, so use tc.equal and tc.not_equal; "
            f"for a constant, write np.{value}_"
        )
    if isinstance(value, float):
        return arith.const(value, beside if beside.is_float else FLOAT32)
    if not isinstance(value, int):
        hint = "; give it subscripts" if hasattr(value, "name") and hasattr(value, "shape") else ""
        raise SourceError(f"expected a number or an expression, not {type(value).__name__}{hint}")
    if abs(value) > sys.float_info.max:
        raise SourceError(f"an integer of {value.bit_length()} bits does not fit in any type")
    if beside.is_float or (beside.kind == "u" and beside.bits >= 32 and beside.holds(value)):
        return arith.const(value, beside)
    if not INT64.holds(value):
        raise SourceError(f"{value} does not fit in int64")
    return Const(value) if beside is INDEX or DType.INT32.holds(value) else Const(value, INT64)


def unify(*values: Any, arithmetic: bool = False) -> list[Expr]:
    """The values, converted to the type in which they meet."""

    def meet(exprs: list[Expr]) -> DType:
        types = [arithmetic_type(e.dtype) if arithmetic else e.dtype for e in exprs] or [INDEX]
        common = types[0]
        for dtype in types:
            wider = promote(common, dtype)
            if wider is None:
                raise SourceError(f"{common} and {dtype} have no common type; add a cast")
            common = wider
        return common

    beside = meet([as_expr(value) for value in values if isinstance(value, Expr | np.generic)])
    exprs = [as_expr(value, beside) for value in values]
    common = meet(exprs)
    return [arith.cast(common, expr) for expr in exprs]


def adaptable(make: Callable[..., Expr], *values: Any) -> Expr:
    """`make(*values)`. A float made only of Python numbers and integers remembers its formula in
    doubles, which replaces it beside a double: `i * 0.1` must not round 0.1 to 32 bits there."""
    limits.require_operands(values)
    written, values = values, tuple(map(quotients.plain, values))
    made = make(*values)
    if made.dtype is FLOAT32 and all(
        type(value) in (int, float)
        or (isinstance(value, Expr) and (not value.dtype.is_float or hasattr(value, "_double")))
        for value in values
    ):
        made = fresh(made)  # the original may be an operand
        assign(made, _double=make(*(arith.cast(FLOAT64, as_expr(v, FLOAT64)) for v in values)))
    return quotients.passed_on(made, written)


def condition(value: Any) -> Expr:
    expr = as_expr(value)
    if expr.dtype is not BOOL:
        raise SourceError(f"condition must be bool, not {expr.dtype}")
    return expr


def operate(op: str, left: Any, right: Any) -> Expr:
    made = adaptable(partial(_operate, op), left, right)
    return quotients.noted(made, left, right) if op == "/" else made


def _operate(op: str, left: Any, right: Any) -> Expr:
    if op in ("&&", "||"):
        return arith.binary(op, condition(left), condition(right))
    if op in arith.COMPARISONS:
        return arith.compare(op, *unify(left, right))
    if op in ("min", "max"):
        return arith.binary(op, *unify(left, right))
    if op == "**":
        is_square = isinstance(right, int | float | np.number) and right == 2
        return _operate("*", left, left) if is_square else _call("pow", left, right)
    a, b = unify(left, right, arithmetic=True)
    if op == "*" and a.dtype is INDEX:
        limits.require_product(a, b)
    quotient = arith.binary("/" if op == "//" else op, a, b)
    return Call("floor", (quotient,)) if op == "//" and a.dtype.is_float else quotient


def operate_unary(op: str, value: Any) -> Expr:
    if op == "!":
        return quotients.passed_on(arith.unary(op, condition(value)), [value])
    if op == "+":
        return quotients.passed_on(as_expr(value), [value])
    return adaptable(lambda x: arith.unary(op, *unify(x, arithmetic=op == "-")), value)


def call(name: str, *args: Any) -> Expr:
    """The builtin `name` of the arguments, which are promoted together; integers become float."""
    if name not in BUILTINS:
        raise SourceError(f"{name!r} is not a builtin{suggestion(name, BUILTINS)}")
    if len(args) != BUILTINS[name].arity:
        raise SourceError(f"{name!r} takes {BUILTINS[name].arity} arguments, not {len(args)}")
    return adaptable(partial(_call, name), *args)


def _call(name: str, *args: Any) -> Expr:
    exprs = unify(*args)
    return Call(name, tuple(e if e.dtype.is_float else arith.cast(FLOAT32, e) for e in exprs))


def stored(value: Any, buffer: Buffer) -> Expr:
    """`value` in the type of `buffer`, which must hold it without a cast."""
    quotients.require_intended(value, buffer.name, buffer.dtype)
    expr = as_expr(value, buffer.dtype.widened)
    if expr.dtype is buffer.dtype:
        return expr
    literal = isinstance(expr, Const) and expr.dtype is INDEX and buffer.dtype.holds(expr.value)
    if not literal and promote(expr.dtype, buffer.dtype.widened) is not buffer.dtype.widened:
        raise SourceError(
            f"cannot store {expr.dtype} in {buffer.dtype} tensor {buffer.name!r} without a cast"
        )
    return arith.cast(buffer.dtype, expr)

"""Constructors that also fold typed constants, so that what depends on sizes alone is a Const."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcsched.expr import arith
from tcsched.expr.builtins import BUILTINS, Trait
from tcsched.expr.nodes import Call, Cast, Const, Expr
from tcsched.expr.types import BOOL, INDEX, DType

_FLOAT_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}


def _in_double(function: Callable[..., Any], args: Sequence[Any]) -> Const:
    with np.errstate(all="ignore"):
        return arith.const(function(*[np.float64(arg.value) for arg in args]), args[0].dtype)


def binary(op: str, left: Expr, right: Expr) -> Expr:
    if isinstance(left, Const) and isinstance(right, Const) and left.dtype is not INDEX:
        if left.dtype.is_float:
            return _in_double(_FLOAT_OPERATORS[op], (left, right))
        return arith.cast(left.dtype, arith.binary(op, cast(INDEX, left), cast(INDEX, right)))
    return arith.binary(op, left, right)


def call(name: str, args: Sequence[Expr]) -> Expr:
    if Trait.FOLDS in BUILTINS[name].traits and all(isinstance(arg, Const) for arg in args):
        return _in_double(BUILTINS[name].value, args)
    return Call(name, tuple(args))


def cast(dtype: DType, value: Expr) -> Expr:
    if isinstance(value, Const) and value.dtype.is_float and dtype.is_integer:
        least, greatest = dtype.limits
        number = 0 if math.isnan(value.value) else min(max(value.value, least), greatest)
        return arith.const(number, dtype)
    if value.dtype is BOOL and dtype is INDEX:
        return arith.select(value, arith.ONE, arith.ZERO)
    if isinstance(value, Cast) and value.dtype is INDEX and dtype is not INDEX:
        return arith.cast(dtype, value.value)  # it was only widened
    return arith.cast(dtype, value)

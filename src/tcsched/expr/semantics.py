"""What each operation means, on Python numbers. A float32 is a float that float32 holds exactly.

NumPy's floating-point warnings are the caller's to silence.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from math import inf, nan
from typing import Any

import numpy as np

from tcsched.expr import builtins
from tcsched.expr.mathlib import divide
from tcsched.expr.types import FLOAT32, DType, fitting

Operation = Callable[..., Any]


def _nearest(exact: int | Fraction, dtype: DType) -> float:
    """`exact`, rounded only once."""
    try:
        double = float(exact)
    except OverflowError:
        return inf if exact > 0 else -inf
    if dtype is not FLOAT32:
        return double
    if double != exact and double / math.ulp(double) % 2 == 0:
        double = math.nextafter(double, inf if exact > double else -inf)  # odd: it cannot be a tie
    return float(fitting(FLOAT32)(double))


_SHARED: dict[str, Operation] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "min": lambda a, b: a if a <= b or a != a else b,
    "max": lambda a, b: a if a >= b or a != a else b,
}
_FLOAT: dict[str, Operation] = {**_SHARED, "/": divide, "%": lambda a, b: a % b if b else nan}
_INTEGER: dict[str, Operation] = {
    **_SHARED,
    "/": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
}


def binary(op: str, dtype: DType) -> Operation:
    """`+ - * / % min max`."""
    exact, fit = (_FLOAT if dtype.is_float else _INTEGER)[op], fitting(dtype)
    return exact if fit in (int, float) else lambda a, b: fit(exact(a, b))


def unary(op: str, dtype: DType) -> Operation:
    operations: dict[str, Operation] = {"-": operator.neg, "abs": abs, "!": operator.not_}
    exact, fit = operations[op], fitting(dtype)
    return lambda value: fit(exact(value))


def cast(source: DType, target: DType) -> Operation:
    if source.is_float and target.is_integer:
        least, greatest = target.limits
        return lambda value: int(min(max(value, least), greatest)) if value == value else 0
    if source.is_integer and target.is_float:
        return lambda value: _nearest(value, target)
    return fitting(target)


def builtin(name: str, dtype: DType) -> Operation:
    """A builtin, computed in float64 and rounded."""
    if name == "nextafter" and dtype is FLOAT32:  # the one whose exact value depends on the type
        return lambda a, b: b if a == b else float(np.nextafter(np.float32(a), np.float32(b)))
    value, fit = builtins.builtin(name).value, fitting(dtype)
    return lambda *args: _nearest(y, dtype) if type(y := value(*args)) is Fraction else fit(y)

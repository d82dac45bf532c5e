"""What each operation means, on Python numbers. A float32 is a float that float32 holds exactly.

NumPy's floating-point warnings are the caller's to silence.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from ctypes import c_float
from fractions import Fraction
from functools import cache
from math import copysign, inf, isfinite, isinf, nan
from typing import Any

import numpy as np

from tcsched.expr.types import BOOL, FLOAT32, INDEX, DType

Operation = Callable[..., Any]


def _single(value: float) -> float:
    return c_float(value).value


@cache
def _fit(dtype: DType) -> Operation:
    """Rounds or wraps a result to `dtype`."""
    if dtype.is_float:
        return _single if dtype is FLOAT32 else float
    if dtype in (BOOL, INDEX):
        return bool if dtype is BOOL else int
    least, period = int(dtype.limits[0]), 1 << dtype.bits
    return lambda value: (value - least) % period + least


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
    return _single(double)


def _divide(a: float, b: float) -> float:
    return a / b if b else a * copysign(inf, b)


_SHARED: dict[str, Operation] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "min": lambda a, b: a if a <= b or a != a else b,
    "max": lambda a, b: a if a >= b or a != a else b,
}
_FLOAT: dict[str, Operation] = {**_SHARED, "/": _divide, "%": lambda a, b: a % b if b else nan}
_INTEGER: dict[str, Operation] = {
    **_SHARED,
    "/": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
}


def binary(op: str, dtype: DType) -> Operation:
    """`+ - * / % min max`."""
    exact, fit = (_FLOAT if dtype.is_float else _INTEGER)[op], _fit(dtype)
    return exact if fit in (int, float) else lambda a, b: fit(exact(a, b))


def unary(op: str, dtype: DType) -> Operation:
    operations: dict[str, Operation] = {"-": operator.neg, "abs": abs, "!": operator.not_}
    exact, fit = operations[op], _fit(dtype)
    return lambda value: fit(exact(value))


def cast(source: DType, target: DType) -> Operation:
    if source.is_float and target.is_integer:
        least, greatest = target.limits
        return lambda value: int(min(max(value, least), greatest)) if value == value else 0
    if source.is_integer and target.is_float:
        return lambda value: _nearest(value, target)
    return _fit(target)


def builtin(name: str, dtype: DType) -> Operation:
    """A function of `builtins.ARITY`, computed in float64 and rounded."""
    if name == "fma":
        return lambda a, b, c: _fma(a, b, c, dtype)
    if name == "nextafter":
        scalar = dtype.numpy.type
        return lambda a, b: b if a == b else float(np.nextafter(scalar(a), scalar(b)))
    if name in _FROM_SCIPY:
        import scipy.special

        origin, correction = _FROM_SCIPY[name]
        special, fit = getattr(scipy.special, origin), _fit(dtype)
        return lambda x: fit(correction(special, x))
    function, fit = _OWN.get(name) or getattr(np, name), _fit(dtype)
    return lambda *args: fit(function(*args))


def _fma(a: float, b: float, c: float, dtype: DType) -> float:
    if not (isfinite(a) and isfinite(b)):
        return a * b + c
    if not isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return _nearest(exact, dtype) if exact else a * b + c  # IEEE's sign of zero


def _sinpi(x: float) -> float:
    if not isfinite(x):
        return nan
    part = math.remainder(x, 1)
    if not part:
        return copysign(0, x)
    return math.sin(math.pi * part) * (-1 if (x - part) % 2 else 1)


def _cospi(x: float) -> float:
    if not isfinite(x):
        return nan
    return math.sin(math.pi * (0.5 - abs(math.remainder(x, 2))))


def _round(x: float) -> float:
    part, whole = math.modf(x)
    return whole + copysign(abs(part) >= 0.5, x)


def _logb(x: float) -> float:
    if not isfinite(x):
        return abs(x)
    return math.frexp(x)[1] - 1 if x else -inf


def _reciprocal_norm(*args: float) -> float:
    scale = 0.25 if any(abs(x) > 1 for x in args) else 4.0  # keeps the norm a normal number
    return _divide(scale, math.hypot(*(x * scale for x in args)))


_OWN: dict[str, Operation] = {
    "cospi": _cospi,
    "exp10": lambda x: np.power(10.0, x),
    "fdim": lambda a, b: 0.0 if a <= b else a - b,
    "fdivide": _divide,
    "logb": _logb,
    "norm3d": math.hypot,
    "norm4d": math.hypot,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": lambda a, b: math.remainder(a, b) if b and not isinf(a) else nan,
    "rhypot": _reciprocal_norm,
    "rnorm3d": _reciprocal_norm,
    "rnorm4d": _reciprocal_norm,
    "round": _round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sinpi": _sinpi,
}


def _unscaled(scaled: Operation, x: float) -> Any:
    """I0 or I1. SciPy's own overflow early, with exp(x)."""
    half = np.exp(abs(x) / 2)
    return copysign(inf, scaled(copysign(1, x))) if isinf(half) else scaled(x) * half * half


def _gamma(gamma: Operation, x: float) -> Any:
    if x < 0 and (isinf(x) or x == int(x)):
        return nan
    return gamma(x) if x else copysign(inf, x)


# SciPy's name, and how to call it so that special values come out as in C.
_FROM_SCIPY: dict[str, tuple[str, Operation]] = {
    **{name: (name, operator.call) for name in ("erf", "erfc", "erfcinv", "erfcx", "erfinv")},
    "normcdf": ("ndtr", operator.call),
    "normcdfinv": ("ndtri", operator.call),
    "cyl_bessel_i0": ("i0e", _unscaled),
    "cyl_bessel_i1": ("i1e", _unscaled),
    "j0": ("j0", lambda f, x: 0.0 if isinf(x) else f(x)),
    "j1": ("j1", lambda f, x: copysign(0, x) if isinf(x) else f(x)),
    "y0": ("y0", lambda f, x: 0.0 if x == inf else f(x)),
    "y1": ("y1", lambda f, x: 0.0 if x == inf else f(x)),
    "lgamma": (
        "gammaln",
        lambda f, x: -np.log(abs(x)) if abs(x) < 1e-20 else inf if isinf(x) else f(x),
    ),
    "tgamma": ("gamma", _gamma),
}

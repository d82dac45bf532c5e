"""What each operation means, on Python numbers. A float32 is a float that float32 holds exactly.

NumPy's floating-point warnings are the caller's to silence.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from ctypes import CDLL, CFUNCTYPE, c_double, c_float
from fractions import Fraction
from functools import cache, partial
from math import copysign, inf, isfinite, isinf, isnan, nan
from typing import Any

import numpy as np

from tcsched.expr.builtins import STRONG
from tcsched.expr.types import BOOL, FLOAT32, INDEX, DType, round_short

Operation = Callable[..., Any]


def _single(value: float) -> float:
    return c_float(value).value


@cache
def _fit(dtype: DType) -> Operation:
    """Rounds or wraps a result to `dtype`."""
    if dtype.is_short_float:
        return partial(round_short, dtype=dtype)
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
    if name in STRONG:
        plain = binary(STRONG[name], dtype)
        return lambda a, b: 0.0 if isnan(c := plain(a, b)) and not (isnan(a) or isnan(b)) else c
    function: Operation
    if name in _FROM_C:
        function = CFUNCTYPE(c_double, c_double)((name, CDLL(None)))
    elif name in _FROM_SCIPY:
        import scipy.special

        function = partial(_FROM_SCIPY[name], scipy.special)
    else:
        function = _OWN.get(name) or getattr(np, name)
    fit = _fit(dtype)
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
    "pow": np.float_power,  # np.power takes x ** 0.5 as sqrt, which differs at -0 and -inf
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
    """I0 or I1 of x >= 0. SciPy's own overflow early, with exp(x)."""
    half = np.exp(x / 2)
    return inf if isinf(half) else scaled(x) * half * half


def _erfcinv(special: Any, c: float) -> Any:
    if 0 < c < 1e-300:  # SciPy's halves its argument, which would round a subnormal
        return -special.ndtri_exp(math.log(c) - math.log(2)) / math.sqrt(2)
    return special.erfcinv(c) + 0.0  # never -0


# SciPy's lose their digits, and even their sign, at large arguments or beside a zero.
_FROM_C = ("erf", "erfc", "j0", "j1", "lgamma", "tgamma", "y0", "y1")
# Each takes the module scipy.special, and makes special values come out as in C.
_FROM_SCIPY: dict[str, Operation] = {
    "cyl_bessel_i0": lambda special, x: _unscaled(special.i0e, abs(x)),
    "cyl_bessel_i1": lambda special, x: copysign(_unscaled(special.i1e, abs(x)), x),
    "erfcinv": _erfcinv,
    "erfcx": lambda special, x: special.erfcx(x),
    "erfinv": lambda special, x: copysign(special.erfinv(x), x),
    "normcdf": lambda special, x: special.ndtr(x),
    "normcdfinv": lambda special, x: special.ndtri(x),
}

"""Reference values of the builtins that NumPy lacks, on doubles, with C's special values.

NumPy's floating-point warnings are the caller's to silence.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from ctypes import CDLL, CFUNCTYPE, c_double
from fractions import Fraction
from functools import cache
from math import copysign, inf, isfinite, isinf, nan
from typing import Any

import numpy as np


def libm(name: str) -> Callable[[float], float]:
    """C's own. SciPy's lose their digits, and even their sign, at large arguments or at a zero."""
    function = cache(lambda: CFUNCTYPE(c_double, c_double)((name, CDLL(None))))
    return lambda x: function()(x)


def scipy(name: str) -> Callable[[float], Any]:
    """A function of `scipy.special`, which is slow to import and so waits for its first use."""

    def function(x: float) -> Any:
        from scipy import special

        return getattr(special, name)(x)

    return function


def divide(a: float, b: float) -> float:
    return a / b if b else a * copysign(inf, b)


def strong(result: float, a: float, b: float) -> float:
    return 0.0 if result != result and a == a and b == b else result


def fma(a: float, b: float, c: float) -> float | Fraction:
    if not (isfinite(a) and isfinite(b)):
        return a * b + c
    if not isfinite(c):
        return c
    return Fraction(a) * Fraction(b) + Fraction(c) or a * b + c  # IEEE's sign of zero


def remainder(a: float, b: float) -> float:
    return math.remainder(a, b) if b and not isinf(a) else nan


def sinpi(x: float) -> float:
    if not isfinite(x):
        return nan
    part = math.remainder(x, 1)
    if not part:
        return copysign(0, x)
    return math.sin(math.pi * part) * (-1 if (x - part) % 2 else 1)


def cospi(x: float) -> float:
    return math.sin(math.pi * (0.5 - abs(remainder(x, 2))))


def rnorm(*args: float) -> float:
    scale = 0.25 if any(abs(x) > 1 for x in args) else 4.0  # keeps the norm a normal number
    return divide(scale, math.hypot(*(x * scale for x in args)))


def bessel_i(order: int, x: float) -> Any:
    """From the scaled function, since SciPy's own overflows early, with exp(x)."""
    half = np.exp(abs(x) / 2)
    size = inf if isinf(half) else scipy(f"i{order}e")(abs(x)) * half * half
    return copysign(size, x) if order else size


def erfcinv(c: float) -> Any:
    if 0 < c < 1e-300:  # SciPy's halves its argument, which would round a subnormal
        return -scipy("ndtri_exp")(math.log(c) - math.log(2)) / math.sqrt(2)
    return scipy("erfcinv")(c) + 0.0  # never -0


def erfinv(x: float) -> float:
    return copysign(scipy("erfinv")(x), x)

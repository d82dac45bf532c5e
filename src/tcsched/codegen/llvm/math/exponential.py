"""exp and the functions that are built on it."""

from __future__ import annotations

from fractions import Fraction

from tcsched.codegen.llvm.ir import Value
from tcsched.codegen.llvm.math.coefficients import ERF, ERF_WIDE, EXP_HALF, EXPM1
from tcsched.codegen.llvm.math.pieces import (
    LN2,
    LN10,
    at_most,
    by_width,
    clamp,
    fabs,
    fitted,
    format_of,
    madd,
    polynomial,
    split,
    steps,
)
from tcsched.hardware.cpu import Processor


def _remainder(x: Value, n: Value, step: Fraction) -> Value:
    """x - n * step. The first product is exact even when it is not fused."""
    head, tail = split(step, by_width(x, 15, 41))
    return madd(n, -tail, madd(n, -head, x))


def _small_expm1(r: Value) -> Value:
    return madd(r * r, fitted(r, EXPM1), r)


def exp(target: Processor, x: Value) -> Value:
    """The square of exp(x / 2), whose power of two is never out of range.

    The last multiplication then does the overflow and the gradual underflow. At the lower limit
    the power is exactly 0, so that -inf costs no slow subnormal arithmetic.
    """
    limit = float(2 * LN2 * format_of(x).bias)
    x = clamp(target, x, -limit, limit)
    n, power = steps(x, 2 * LN2)
    r = _remainder(x, n, 2 * LN2)
    root = madd(fitted(r, EXP_HALF), r, 1.0) * power
    return root * root


def _scaled_exp(r: Value, n: Value) -> Value:
    """exp(r) * 2 ** n, scaled in two steps. Unlike a square, it is exact when r is 0."""
    half, first = steps(n, Fraction(2))
    _, second = steps(n - half, Fraction(1))
    return madd(_small_expm1(r), first, first) * second


def exp2(target: Processor, x: Value) -> Value:
    limit = 1.5 * format_of(x).bias
    x = clamp(target, x, -limit, limit)
    n, _ = steps(x, Fraction(1))
    return _scaled_exp((x - n) * float(LN2), n)


def exp10(target: Processor, x: Value) -> Value:
    limit = 0.45 * format_of(x).bias
    x = clamp(target, x, -limit, limit)
    n, _ = steps(x, LN2 / LN10)
    return _scaled_exp(_remainder(x, n, LN2 / LN10) * float(LN10), n)


def _quarter_exp(x: Value, less: float) -> Value:
    """(exp(x) - less) / 4, which is finite a little beyond where sinh and cosh overflow."""
    n, power = steps(x, LN2, shift=-2)
    return madd(_small_expm1(_remainder(x, n, LN2)), power, power - less / 4)


def _past_overflow(x: Value) -> float:
    return by_width(x, 89.5, 710.6)


def _unless_tiny(x: Value, result: Value) -> Value:
    """x itself where it is the answer: a quarter of a subnormal would lose bits."""
    return (fabs(x) < 2.0**-60).select(x, result)


def expm1(target: Processor, x: Value) -> Value:
    return _unless_tiny(x, _quarter_exp(clamp(target, x, -40.0, _past_overflow(x)), 1) * 4.0)


def sinh(target: Processor, x: Value) -> Value:
    """(q + q / (q + 1)) / 2 with q = expm1(|x|), which does not cancel."""
    quarter = _quarter_exp(at_most(target, fabs(x), _past_overflow(x)), 1)
    magnitude = madd(quarter, 2.0, quarter / madd(quarter, 2.0, 0.5))
    return _unless_tiny(x, magnitude.intrinsic("copysign", x))


def cosh(target: Processor, x: Value) -> Value:
    quarter = _quarter_exp(at_most(target, fabs(x), _past_overflow(x)), 0)
    return madd(quarter, 2.0, 0.125 / quarter)


def tanh(target: Processor, x: Value) -> Value:
    """q / (q + 2) with q = expm1(2 x). Every step keeps the sign of a zero.

    One part of ln 2 is enough: its error grows with x, but tanh flattens faster.
    """
    x = clamp(target, x, -20.0, 20.0)
    n, power = steps(x, LN2 / 2)
    r = madd(n, -float(LN2 / 2), x)
    doubled = [c * 2.0**k for k, c in enumerate((1.0, *EXPM1[x.type.scalar]), 1)]
    q = madd(r * polynomial(r, doubled), power, -(1.0 - power))
    return q / (q + 2.0)


def erf(target: Processor, x: Value) -> Value:
    """-expm1(log(erfc(|x|))): one polynomial serves the whole range, with no selection."""
    a = at_most(target, fabs(x), by_width(x, 4.0, 6.0))
    exponent = madd(a, fitted(a, ERF | ERF_WIDE), -a)
    n, power = steps(exponent, LN2)
    r = madd(n, -float(LN2), exponent)
    return madd(_small_expm1(r), power, power - 1.0).intrinsic("copysign", x)

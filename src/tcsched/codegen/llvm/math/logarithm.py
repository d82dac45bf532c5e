"""Logarithms, and pow."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from tcsched.codegen.llvm.ir import Value
from tcsched.codegen.llvm.math import library
from tcsched.codegen.llvm.math.coefficients import ATANH, LOG1P, POW_EXP2, POW_LOG2
from tcsched.codegen.llvm.math.pieces import (
    LN2,
    LN10,
    bits,
    by_width,
    clamp,
    constant,
    fabs,
    fitted,
    format_of,
    from_bits,
    madd,
    split,
    steps,
)
from tcsched.hardware.cpu import Processor


def _decompose(x: Value, *, is_normal: bool = False) -> tuple[Value, Value]:
    """(e, f) for a positive, finite x = (1 + f) * 2 ** e, with sqrt(1/2) <= 1 + f < sqrt(2)."""
    layout = format_of(x)
    width, integers = layout.fraction_bits, 2.0**layout.fraction_bits
    offset = x.like(integers + layout.bias)
    if not is_normal:
        is_subnormal = x < 2.0 ** (1 - layout.bias)
        x = is_subnormal.select(x * integers, x)
        offset = is_subnormal.select(integers + layout.bias + width, offset)
    one = layout.bias << width
    gap = int((2 - math.sqrt(2)) * integers)  # from the bits of sqrt(1/2) to those of 1
    shifted = bits(x) + gap
    f = from_bits((shifted & (1 << width) - 1) + (one - gap)) - 1.0
    # As the low bits of a float, because AVX2 cannot convert 64-bit integers.
    e = from_bits(shifted.instruction("lshr", width) | one + (width << width)) - offset
    return e, f


def _small_log1p(f: Value) -> Value:
    if f.type.scalar == "float":
        return madd(f * f, fitted(f, LOG1P), f)
    s = f / (f + 2.0)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    return madd(s, madd(s * s, fitted(s * s, ATANH), -f), f)


def _with_edges(x: Value, result: Value) -> Value:
    """`result`, or the logarithm of an x that is not positive and finite."""
    result = x.compare("==", math.inf).select(x, x.compare("==", 0.0).select(-math.inf, result))
    is_invalid = x.compare("ult", 0.0).convert("sext", format_of(x).integer)
    return from_bits(bits(result) | is_invalid)  # all ones is a NaN


def log(target: Processor, x: Value) -> Value:
    e, f = _decompose(x)
    return _with_edges(x, madd(e, float(LN2), _small_log1p(f)))


def log2(target: Processor, x: Value) -> Value:
    e, f = _decompose(x)
    return _with_edges(x, madd(_small_log1p(f), float(1 / LN2), e))


def log10(target: Processor, x: Value) -> Value:
    """log10(2) comes in two parts, so that powers of ten give integers."""
    e, f = _decompose(x)
    head, tail = split(LN2 / LN10, by_width(x, 15, 41))
    return _with_edges(x, madd(e, head, madd(_small_log1p(f), float(1 / LN10), e * tail)))


def log1p(target: Processor, x: Value) -> Value:
    total = x + 1.0
    e, f = _decompose(total, is_normal=True)
    lost = (x - (total - 1.0)) / total
    return x.compare("==", 0.0).select(
        x, _with_edges(total, madd(e, float(LN2), _small_log1p(f) + lost))
    )


_POWERS: dict[float | None, Callable[[Value], Value]] = {
    -1: lambda x: 1.0 / x,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: lambda x: x.compare("==", -math.inf).select(math.inf, fabs(x.intrinsic("sqrt"))),
}


def power(target: Processor, x: Value, y: Value) -> Value:
    """pow. For floats it is exp2(y log2 |x|) in double, which has the bits to spare."""
    if shortcut := _POWERS.get(constant(y)):
        return shortcut(x)
    if x.type.scalar == "double":
        return library.call("pow", x, y)
    a = fabs(x)
    e, f = _decompose(a)
    e, f, exponent = (value.convert("fpext", "double") for value in (_with_edges(a, e), f, y))
    s = f / (f + 2.0)
    t = clamp(target, madd(s, fitted(s * s, POW_LOG2), e) * exponent, -200.0, 200.0)
    n, scale = steps(t, Fraction(1))
    result = madd(fitted(t - n, POW_EXP2), (t - n) * scale, scale).convert("fptrunc", "float")
    result = (a.compare("==", 1.0) | y.compare("==", 0.0)).select(1.0, result)
    whole = y.intrinsic("trunc")
    is_fraction = whole.compare("!=", y)
    is_odd = ~is_fraction & (whole * 0.5).intrinsic("trunc").compare("!=", whole * 0.5)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    return (is_fraction & (x < 0.0) & (a < math.inf)).select(math.nan, result)

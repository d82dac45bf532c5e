"""The functions of CUDA's math library that C lacks, and hypot. All of these take doubles."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import reduce
from operator import or_

from tcsched.codegen.llvm.ir import Value
from tcsched.codegen.llvm.math import library
from tcsched.codegen.llvm.math.coefficients import ERFINV_FAR, ERFINV_NEAR, I0_FAR, I1_FAR
from tcsched.codegen.llvm.math.logarithm import log
from tcsched.codegen.llvm.math.pieces import at_most, clamp, fabs, fitted, madd, polynomial, split
from tcsched.hardware.cpu import Processor

_SQRT_HALF = Fraction(math.isqrt(1 << 255), 1 << 128)


def rcbrt(target: Processor, x: Value) -> Value:
    """One Newton step follows, because glibc's cbrt can be several ulp off."""
    root = library.call("cbrt", x)
    guess = 1.0 / root
    step = (x * guess * guess).intrinsic("fma", guess, -1.0) * (guess * (1 / 3))
    return step.compare("uno", 0.0).select(guess, guess - step)


def _scaled_norm(args: tuple[Value, ...]) -> tuple[Value, Value]:
    """The norm times a power of two that keeps the squares in range, and that power."""
    sizes = [fabs(x) for x in args]
    total = sum(sizes[1:], sizes[0])
    scale = (total < 2.0**-400).select(2.0**600, total.like(1.0))
    scale = (total > 2.0**400).select(2.0**-600, scale)
    first, *others = [x * scale for x in args]
    root = reduce(lambda rest, x: madd(x, x, rest), others, first * first).intrinsic("sqrt")
    is_infinite = reduce(or_, [size.compare("==", math.inf) for size in sizes])  # even beside NaN
    return is_infinite.select(math.inf, root), scale


def norm(target: Processor, *args: Value) -> Value:
    root, scale = _scaled_norm(args)
    return root / scale


def reciprocal_norm(target: Processor, *args: Value) -> Value:
    root, scale = _scaled_norm(args)
    return scale / root


def normcdf(target: Processor, x: Value) -> Value:
    """erfc(t) / 2 with t = -x / sqrt(2). The tail magnifies t's rounding, so that is undone."""
    x = clamp(target, x, -40.0, 40.0)
    head, tail = split(_SQRT_HALF, 53)
    t = x * -head
    lost = madd(x, -tail, x.intrinsic("fma", -head, -t))
    slope = t + madd(t, t, 1.5).intrinsic("sqrt")  # of -log(erfc), to a tenth or so
    half = library.call("erfc", t) * 0.5
    return madd(half, -(slope * lost), half)


def erfcx(target: Processor, x: Value) -> Value:
    """exp(x ** 2) erfc(x) until erfc underflows, and from there the asymptotic series."""
    t = clamp(target, x, -27.0, 26.0)
    square = t * t
    near = library.call("exp", square) * library.call("erfc", t)
    near = near * (t.intrinsic("fma", t, -square) + 1.0)
    series = [math.prod(range(-1, -2 * k, -2)) / math.sqrt(math.pi) for k in range(8)]
    return (x > 26.0).select(polynomial(0.5 / (x * x), series) / x, near)


def _inverse_erf(target: Processor, y: Value, complement: Value) -> Value:
    """erfinv(y), given also 1 - y or 1 + y, which has the bits that y lacks in a tail."""
    other = 2.0 - complement
    tail = (other < complement).select(other, complement)
    is_near = tail > 0.01
    w = -log(target, is_near.select(complement * other, tail))
    far = w.intrinsic("sqrt") * fitted(log(target, w) - 4.0, ERFINV_FAR)
    far = w.compare("==", math.inf).select(w, far).intrinsic("copysign", y)
    return is_near.select(y * fitted(w - 2.0, ERFINV_NEAR), far)


def erfinv(target: Processor, y: Value) -> Value:
    return _inverse_erf(target, y, 1.0 - fabs(y))


def erfcinv(target: Processor, c: Value) -> Value:
    return _inverse_erf(target, 1.0 - c, c)


def normcdfinv(target: Processor, p: Value) -> Value:
    return _inverse_erf(target, p * 2.0 - 1.0, p * 2.0) * math.sqrt(2)


def bessel_i(order: int, target: Processor, x: Value) -> Value:
    """I0 or I1: the power series up to |x| = 8, and a fit in 1 / x beyond."""
    a = at_most(target, fabs(x), 720.0)
    series = [1 / (math.factorial(k) * math.factorial(k + order) * 4**k) for k in range(22)]
    near = polynomial(a * a, series)
    root = library.call("exp", a * 0.5)  # exp(a) overflows before the result does
    far = fitted(16.0 / a - 1.0, I1_FAR if order else I0_FAR) / a.intrinsic("sqrt") * root * root
    size = (a < 8.0).select(near * 0.5 * a if order else near, far)
    return size.intrinsic("copysign", x) if order else size

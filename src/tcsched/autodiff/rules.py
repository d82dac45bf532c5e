"""The derivative of each operation. At a kink or a pole it is the value that PyTorch gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tcsched.autodiff import zeros
from tcsched.autodiff.zeros import Risk
from tcsched.expr import arith, sugar
from tcsched.expr.arith import TRUE
from tcsched.expr.limits import operations_in
from tcsched.expr.nodes import Binary, Call, Cast, Const, Expr, Select, Unary
from tcsched.frontend.builder.functions import equal, not_equal, where

_ROOT_PI, _ROOT_2_PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)
_STEPS = ("ceil", "floor", "logb", "round", "trunc")
_LOGARITHMS = {"log": 1.0, "log2": 1 / math.log(2), "log10": 1 / math.log(10)}
_BOUNDED_SLOPE = (
    *("abs", "asinh", "atan", "copysign", "cos", "cospi", "erf", "erfc", "fabs", "hypot", "j0"),
    *("j1", "norm3d", "norm4d", "normcdf", "sin", "sinpi", "tanh"),
)
# B(2k) / 2k, for the asymptotic series of digamma.
_BERNOULLI = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10  # from here on, the first term left out is under 5e-17
_MAX_TESTED = 200  # operations in a gradient that is written out again to test it

_f = sugar.call
_plain = partial(arith.binary, "*")


@dataclass(frozen=True)
class Flow:
    """`operand` is owed `scale(gradient)` where `guard` holds, and nothing elsewhere."""

    operand: Expr
    scale: Callable[[Expr], Expr]
    guard: Expr = TRUE


def differentiable_operands(expr: Expr) -> tuple[Expr, ...]:
    """The operands that a gradient can pass to."""
    if not expr.dtype.is_float:
        return ()
    match expr:
        case Call(name) if name in _STEPS:
            return ()
        case Call("copysign" | "nextafter", (first, _)):
            return (first,)
        case Call(_, args):
            return args
        case Select() if (careful := zeros.careful_arm(expr)) is not None:
            return careful[:1]
        case Binary(_, left, right) | Select(_, left, right):
            return left, right
        case Unary(_, value) | Cast(_, value) if value.dtype.is_float:
            return (value,)
    return ()


def flows(expr: Expr, result: Expr, risk: Risk) -> list[Flow]:
    """One for each differentiable operand. `result` is `expr`, or a read of its stored value.

    `risk` is that of the gradient of `expr`.
    """
    operands = differentiable_operands(expr)
    product = zeros.times if _needs_strong_zeros(expr, risk) else _plain
    match expr:
        case Select() if (careful := zeros.careful_arm(expr)) is not None:
            return [Flow(careful[0], _same, careful[1])]
        case Select(condition, then, otherwise):
            return [Flow(then, _same, condition), Flow(otherwise, _same, ~condition)]
        case Cast(_, value):
            return [Flow(value, partial(arith.cast, value.dtype.widened))]
        case Binary("*", left, right) if left == right:
            return [Flow(left, lambda gradient: product(gradient * 2, left))]
        case Binary("/", a, b) | Call("fdivide" | "strong_div", (a, b)):
            # In this order, since `result / b` can underflow where the product does not.
            by_a = partial(_over, b)
            return [Flow(a, by_a), Flow(b, lambda g: zeros.times(by_a(g), -result))]
        case Call("log1p", (x,)):
            return [Flow(x, partial(_over, 1 + x))]
        case Call(name, (x,)) if name in _LOGARITHMS:  # `1 / x` can overflow
            factor = sugar.as_expr(_LOGARITHMS[name], x.dtype)
            return [Flow(x, lambda g: _over(x, _times(zeros.times, factor, g)))]
        case Binary("min" | "max" as op, a, b):
            share = partial(_shared, a, b, risk)
            loses = (a < b, b < a) if op == "max" else (b < a, a < b)
            return [Flow(a, share, ~loses[0]), Flow(b, share, ~loses[1])]
        case Call("fmin" | "fmax" as name, (a, b)):
            return _number_extreme(name, a, b, result)
        case Call("fdim", (a, b)):
            return [Flow(a, _same, a > b), Flow(b, _negated, a > b)]
        case Binary(name) | Unary(name) | Call(name) if operands:
            name = "negative" if isinstance(expr, Unary) and name == "-" else name
            slopes = _SLOPES[name](result, *expr.children())
            slopes = slopes if isinstance(slopes, tuple) else (slopes,)
            return [
                Flow(operand, partial(_times, product, sugar.as_expr(slope, expr.dtype)))
                for operand, slope in zip(operands, slopes, strict=True)
            ]
    return []


def _needs_strong_zeros(expr: Expr, risk: Risk) -> bool:
    """Whether, in the product with a slope, one factor may be zero and the other infinite."""
    name = getattr(expr, "name", None) or getattr(expr, "op", None)
    if name in _BOUNDED_SLOPE:
        return risk >= Risk.STEEP
    return max(risk, zeros.risk_of(expr)) > Risk.NONE


def _same(gradient: Expr) -> Expr:
    return gradient


def _negated(value: Expr) -> Expr:
    """The sign goes into a product, so that the product can still fuse with an addition."""
    match value:
        case Unary("-", inner):
            return inner
        case Binary("*", left, right):
            return Binary("*", arith.unary("-", left), right)
        case Call("strong_mul", (left, right)):
            return zeros.times(arith.unary("-", left), right)
    return arith.unary("-", value)


def _over(divisor: Expr, gradient: Expr) -> Expr:
    return zeros.over(gradient, divisor)


def _times(product: Callable[[Expr, Expr], Expr], slope: Expr, gradient: Expr) -> Expr:
    if isinstance(slope, Const) and abs(slope.value) == 1:
        return gradient if slope.value == 1 else _negated(gradient)
    return product(gradient, slope)


def _shared(a: Expr, b: Expr, risk: Risk, gradient: Expr) -> Expr:
    """Operands that tie get half each. A literal takes all of an infinite gradient, so a clamp
    like that in `sqrt(max(x, 0))` is flat at its corner."""
    is_clamp = isinstance(a, Const) or isinstance(b, Const)
    if not (is_clamp and risk is Risk.POLE) or operations_in(gradient) > _MAX_TESTED:
        return _plain(gradient, sugar.as_expr(where(equal(a, b), 0.5, 1.0), gradient.dtype))
    half = where(abs(zeros.weakened(gradient)) < math.inf, 0.5, 0.0)
    return zeros.times(gradient, sugar.as_expr(where(equal(a, b), half, 1.0), gradient.dtype))


def _number_extreme(name: str, a: Expr, b: Expr, result: Expr) -> list[Flow]:
    """The first operand wins a tie, but a literal wins over both: `fmax(x, 0)` is ReLU."""
    beats = partial(arith.compare, ">" if name == "fmax" else "<")
    for literal, other in ((b, a), (a, b)):
        if isinstance(literal, Const) and not math.isnan(literal.value):
            return [Flow(other, _same, beats(result, literal))]
    first = beats(a, b) | equal(a, b) | not_equal(b, b)
    return [Flow(a, _same, first), Flow(b, _same, ~first)]


def _sign(x: Expr) -> Expr:
    """Of a difference, without the subtraction."""
    a, b = (x.left, x.right) if isinstance(x, Binary) and x.op == "-" else (x, 0)
    return sugar.as_expr(where(a > b, 1.0, where(a < b, -1.0, 0.0)), x.dtype)


def _digamma(x: Expr) -> Expr:
    """No builtin has it. Reflect to x >= 1/2, step up, and sum the asymptotic series."""
    reflected = x < 0.5
    z = where(reflected, 1 - x, x)
    far = z + _DIGAMMA_SHIFT
    inverse_square = 1 / (far * far)
    series: Any = _BERNOULLI[-1]
    for coefficient in reversed(_BERNOULLI[:-1]):
        series = series * inverse_square + coefficient
    value: Expr = _f("log", far) - 0.5 / far - series * inverse_square
    for step in range(_DIGAMMA_SHIFT):
        value = value - 1 / (z + step)
    cotangent = where(reflected, math.pi * _f("cospi", x) / _f("sinpi", x), 0.0)
    return arith.binary("-", value, sugar.as_expr(cotangent, x.dtype))


def _power(y: Expr, base: Expr, exponent: Expr) -> tuple[Expr, Expr]:
    if isinstance(exponent, Const):
        less = exponent.value - 1
        by_base = exponent if less == -1 else exponent * _f("pow", base, less)
        by_base = exponent * base if less == 1 else by_base
    else:
        lower = _f("pow", base, exponent - 1)
        by_base = where(equal(exponent, 0), 0.0, zeros.times(exponent, lower))
    return by_base, where(equal(base, 0) & (exponent >= 0), 0.0, zeros.times(y, _f("log", base)))


def _atan2(_: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr]:
    length = _f("hypot", x, y)
    origin = equal(length, 0)
    cosine, sine = zeros.over(x, length), zeros.over(y, length)
    return where(origin, 0.0, cosine / length), where(origin, 0.0, -sine / length)


def _bessel_i1(y: Expr, x: Expr) -> Expr:
    slope = where(abs(y) < math.inf, _f("cyl_bessel_i0", x) - y / x, abs(y))
    return where(equal(x, 0), 0.5, slope)


def _remainder(y: Expr, a: Expr, b: Expr) -> tuple[int, Expr]:
    """Each kind of remainder is a - n * b for a whole n."""
    return 1, _f("round", (y - a) / b)


def _norm(y: Expr, *args: Expr) -> tuple[Expr, ...]:
    return tuple([where(equal(y, 0), 0.0, zeros.over(x, y)) for x in args])


def _reciprocal_norm(y: Expr, *args: Expr) -> tuple[Expr, ...]:
    return tuple([-zeros.times(x, y) * y * y for x in args])


# The slope along each differentiable operand, given the result and all the operands.
_SLOPES: dict[str, Callable[..., Any]] = {
    "+": lambda y, a, b: (1, 1),
    "-": lambda y, a, b: (1, -1),
    "*": lambda y, a, b: (b, a),
    "negative": lambda y, x: -1,
    "acos": lambda y, x: -_f("rsqrt", (1 - x) * (1 + x)),
    "acosh": lambda y, x: _f("rsqrt", x - 1) * _f("rsqrt", x + 1),
    "asin": lambda y, x: _f("rsqrt", (1 - x) * (1 + x)),
    "asinh": lambda y, x: _f("rhypot", x, 1),
    "atan": lambda y, x: 1 / (1 + x * x),
    "atan2": _atan2,
    "atanh": lambda y, x: 1 / ((1 - x) * (1 + x)),
    "cbrt": lambda y, x: 1 / (3 * y * y),
    "copysign": lambda y, a, b: _sign(a) * _f("copysign", 1, b),
    "cos": lambda y, x: -_f("sin", x),
    "cosh": lambda y, x: _f("sinh", x),
    "cospi": lambda y, x: -math.pi * _f("sinpi", x),
    "cyl_bessel_i0": lambda y, x: _f("cyl_bessel_i1", x),
    "cyl_bessel_i1": _bessel_i1,
    "erf": lambda y, x: 2 / _ROOT_PI * _f("exp", -x * x),
    "erfc": lambda y, x: -2 / _ROOT_PI * _f("exp", -x * x),
    "erfcinv": lambda y, x: -_ROOT_PI / 2 * _f("exp", y * y),
    "erfcx": lambda y, x: where(equal(y, 0), 0.0, 2 * x * y - 2 / _ROOT_PI),
    "erfinv": lambda y, x: _ROOT_PI / 2 * _f("exp", y * y),
    "exp": lambda y, x: y,
    "exp10": lambda y, x: y * math.log(10),
    "exp2": lambda y, x: y * math.log(2),
    "expm1": lambda y, x: _f("exp", x),
    "fma": lambda y, a, b, c: (b, a, 1),
    "j0": lambda y, x: -_f("j1", x),
    "j1": lambda y, x: where(equal(x, 0), 0.5, _f("j0", x) - y / x),
    "lgamma": lambda y, x: _digamma(x),
    "nextafter": lambda y, a, b: 1,
    "normcdf": lambda y, x: 1 / _ROOT_2_PI * _f("exp", -0.5 * x * x),
    "normcdfinv": lambda y, x: _ROOT_2_PI * _f("exp", 0.5 * y * y),
    "pow": _power,
    "rcbrt": lambda y, x: -(y * y) * (y * y) / 3,
    "rsqrt": lambda y, x: -0.5 * y * y * y,
    "sin": lambda y, x: _f("cos", x),
    "sinh": lambda y, x: _f("cosh", x),
    "sinpi": lambda y, x: math.pi * _f("cospi", x),
    "sqrt": lambda y, x: 0.5 / y,
    "strong_mul": lambda y, a, b: (b, a),
    "tan": lambda y, x: 1 + y * y,
    "tanh": lambda y, x: (1 - y) * (1 + y),
    "tgamma": lambda y, x: y * _digamma(x),
    "y0": lambda y, x: -_f("y1", x),
    "y1": lambda y, x: _f("y0", x) - y / x,
    **dict.fromkeys(("abs", "fabs"), lambda y, x: _sign(x)),
    **dict.fromkeys(("%", "fmod", "remainder"), _remainder),
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), _reciprocal_norm),
}

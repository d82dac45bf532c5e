"""The math functions that a `Call` can name: one record each, which every pass and target reads."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tcsched.expr import mathlib
from tcsched.expr.formula import Formula, Partial, call, strong, where
from tcsched.expr.mathlib import libm, scipy
from tcsched.expr.nodes import Binary, Buffer, Call, Const, Expr, Load, Node, Unary
from tcsched.expr.types import DType


class Trait(Flag):
    """What passes ask about a builtin."""

    IN_CUDA = auto()  # CUDA's math library has it under this name
    IN_C = auto()  # C's has it
    RESERVED = auto()  # no tensor may have its name; without this, such a tensor hides it
    FOLDS = auto()  # a call on constants is evaluated while compiling, so a range may use it
    EXACT = auto()  # the same bits under every schedule, and never fused with an addition
    TOTAL = auto()  # finite wherever its arguments are, short of overflow in a product
    POSITIVE = auto()  # random test inputs should be positive, or half the results are NaN
    PIECEWISE = auto()  # a piecewise polynomial, so its derivative overflows only if it does
    BOUNDED = auto()  # its partial derivatives are bounded
    POLE_AT_0 = auto()  # the derivative is infinite where the first argument is 0,
    POLE_UNDER_1 = auto()  # or where its magnitude rises to 1,
    POLE_OVER_1 = auto()  # or where that falls to 1
    ROOT = auto()  # the value at that pole is finite


class Cost(NamedTuple):
    """Instructions for one call. `gpu` is given only if the GPU's code has no branch."""

    cpu: float = 18
    gpu: float | None = None


LONG, CHEAP = Cost(), Cost(1, 1)


@dataclass(frozen=True)
class Builtin:
    """A function of `arity` floats of one type.

    `value` takes doubles, and its result, a double or an exact Fraction, is rounded once.

    `partials` takes the result and the arguments as Formulas. It gives the partial derivative by
    each argument in order: a number, a Formula, a `Partial`, or None if no gradient passes. At a
    kink or a pole it is the value that PyTorch gives.

    `formula` takes the arguments as Formulas. A target that has no code of its own for the builtin
    uses that or its math library, so a new record needs a formula or the traits `C`.

    `operator` is the IR's operator that it equals, apart from NaN.
    """

    name: str
    arity: int
    value: Callable[..., Any]
    partials: Callable[..., Any]
    traits: Trait = Trait(0)  # noqa: RUF009
    cost: Cost = LONG
    formula: Callable[..., Formula] | None = None
    operator: str = ""

    def expansion(self, dtype: DType) -> tuple[list[Expr], Expr]:
        """A placeholder for each argument, and the formula of those."""
        assert self.formula is not None, f"{self.name} has no formula"
        parameters: list[Expr] = [Load(Buffer(f"x{n}", dtype, ()), ()) for n in range(self.arity)]
        return parameters, self.formula(*map(Formula, parameters)).expr

    def derivatives(self, result: Expr, *args: Expr) -> list[Partial | None]:
        found = self.partials(Formula(result), *map(Formula, args))
        found = found if type(found) is tuple else (found,)
        return [x if x is None or isinstance(x, Partial) else Partial(x) for x in found]


def builtin(name: str) -> Builtin:
    return BUILTINS.get(name) or STRONG[name]


def has_trait(item: Node, traits: Trait) -> bool:
    """Whether it calls a builtin that has any of the traits."""
    return isinstance(item, Call) and bool(builtin(item.name).traits & traits)


def operator_of(item: Node) -> str:
    """The operator that a node applies, itself or as a builtin such as `fmax`; or else ""."""
    if isinstance(item, Call):
        return builtin(item.name).operator
    return item.op if isinstance(item, Binary | Unary) else ""


# Partial derivatives and formulas that are too long for the table, where `y` is the result.

_ROOT_PI, _ROOT_2_PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)
# B(2k) / 2k, for the asymptotic series of digamma.
_BERNOULLI = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10  # from here on, the first term left out is under 5e-17


def _strong(op: str, a: Formula, b: Formula) -> Formula:
    return Formula(strong(op, a.expr, b.expr))


def _step(y: Formula, x: Formula) -> None:
    """A step function passes no gradient."""


def _sign(y: Formula, x: Formula) -> Formula:
    """That of a difference is found without the subtraction."""
    match x.expr:
        case Binary("-", left, right):
            a, b = Formula(left), Formula(right)
            return where(a > b, 1, where(a < b, -1, 0))
    return where(x > 0, 1, where(x < 0, -1, 0))


def _copysign(y: Formula, a: Formula, b: Formula) -> tuple[Formula, None]:
    return _sign(y, a) * call("copysign", 1, b), None


def _extreme(
    beats: Callable[[Formula, Formula], Formula], y: Formula, a: Formula, b: Formula
) -> tuple[Partial | None, ...]:
    """The first operand wins a tie, but a literal wins over both: `fmax(x, 0)` is ReLU."""
    if isinstance(b.expr, Const) and not math.isnan(b.expr.value):
        return Partial(guard=beats(y, b)), None
    if isinstance(a.expr, Const) and not math.isnan(a.expr.value):
        return None, Partial(guard=beats(y, a))
    first = beats(a, b) | (a == b) | (b != b)
    return Partial(guard=first), Partial(guard=~first)


def _quotient(y: Formula, a: Formula, b: Formula) -> tuple[Partial, Partial]:
    return Partial(1, b), Partial(-y, b)


def _logarithm(base: float, y: Formula, x: Formula) -> Partial:
    return Partial(divisor=x, factor=1 / math.log(base))


def _digamma(y: Formula, x: Formula) -> Formula:
    """No builtin has it. Reflect to x >= 1/2, step up, and sum the asymptotic series."""
    reflected = x < 0.5
    z = where(reflected, 1 - x, x)
    far = z + _DIGAMMA_SHIFT
    inverse_square = 1 / (far * far)
    series: Any = _BERNOULLI[-1]
    for coefficient in reversed(_BERNOULLI[:-1]):
        series = series * inverse_square + coefficient
    value: Formula = call("log", far) - 0.5 / far - series * inverse_square
    for step in range(_DIGAMMA_SHIFT):
        value = value - 1 / (z + step)
    return value - where(reflected, math.pi * call("cospi", x) / call("sinpi", x), 0)


def _power(y: Formula, base: Formula, exponent: Formula) -> tuple[Formula, Formula]:
    if isinstance(exponent.expr, Const):
        less = exponent.expr.value - 1
        by_base = exponent if less == -1 else exponent * call("pow", base, less)
        by_base = exponent * base if less == 1 else by_base
    else:
        by_base = where(exponent == 0, 0, _strong("*", exponent, call("pow", base, exponent - 1)))
    return by_base, where((base == 0) & (exponent >= 0), 0, _strong("*", y, call("log", base)))


def _atan2(_: Formula, y: Formula, x: Formula) -> tuple[Formula, Formula]:
    length = call("hypot", x, y)
    cosine, sine = _strong("/", x, length), _strong("/", y, length)
    return where(length == 0, 0, cosine / length), where(length == 0, 0, -sine / length)


def _bessel_i1(y: Formula, x: Formula) -> Formula:
    return where(x == 0, 0.5, where(abs(y) < math.inf, call("cyl_bessel_i0", x) - y / x, abs(y)))


def _remainder(y: Formula, a: Formula, b: Formula) -> tuple[int, Formula]:
    """Each kind of remainder is a - n * b for a whole n."""
    return 1, call("round", (y - a) / b)


def _norm(y: Formula, *args: Formula) -> tuple[Formula, ...]:
    return tuple([where(y == 0, 0, _strong("/", x, y)) for x in args])


def _rnorm(y: Formula, *args: Formula) -> tuple[Formula, ...]:
    return tuple([-_strong("*", x, y) * y * y for x in args])


CUDA, C = Trait.IN_CUDA, Trait.IN_CUDA | Trait.IN_C
FOLDS, TOTAL, POSITIVE, PIECEWISE = Trait.FOLDS, Trait.TOTAL, Trait.POSITIVE, Trait.PIECEWISE
_SMOOTH, _KINKED = TOTAL | Trait.BOUNDED, TOTAL | PIECEWISE
_ROUNDING, _LOGARITHM = FOLDS | Trait.EXACT | TOTAL, FOLDS | POSITIVE | Trait.POLE_AT_0
_ROOT, _ARC = FOLDS | Trait.ROOT | Trait.POLE_AT_0, Trait.ROOT | Trait.POLE_UNDER_1

# fmt: off
_FIRST_RELEASE = [
    Builtin("acos", 1, np.acos, lambda y, x: -call("rsqrt", (1 - x) * (1 + x)), C | _ARC),
    Builtin("acosh", 1, np.acosh, lambda y, x: call("rsqrt", x - 1) * call("rsqrt", x + 1),
            C | Trait.ROOT | Trait.POLE_OVER_1),
    Builtin("asin", 1, np.asin, lambda y, x: call("rsqrt", (1 - x) * (1 + x)), C | _ARC),
    Builtin("asinh", 1, np.asinh, lambda y, x: call("rhypot", x, 1), C | Trait.BOUNDED),
    Builtin("atan", 1, np.atan, lambda y, x: 1 / (1 + x * x), C | _SMOOTH),
    Builtin("atan2", 2, np.atan2, _atan2, C),
    Builtin("atanh", 1, np.atanh, lambda y, x: 1 / ((1 - x) * (1 + x)), C),
    Builtin("cbrt", 1, np.cbrt, lambda y, x: 1 / (3 * y * y), C | _ROOT),
    Builtin("ceil", 1, np.ceil, _step, C | _ROUNDING, CHEAP),
    Builtin("copysign", 2, np.copysign, _copysign, C | _KINKED | Trait.BOUNDED, CHEAP),
    Builtin("cos", 1, np.cos, lambda y, x: -call("sin", x), C | _SMOOTH),
    Builtin("cosh", 1, np.cosh, lambda y, x: call("sinh", x), C),
    Builtin("cospi", 1, mathlib.cospi, lambda y, x: -math.pi * call("sinpi", x), CUDA | _SMOOTH),
    Builtin("cyl_bessel_i0", 1, partial(mathlib.bessel_i, 0),
            lambda y, x: call("cyl_bessel_i1", x), CUDA),
    Builtin("cyl_bessel_i1", 1, partial(mathlib.bessel_i, 1), _bessel_i1, CUDA),
    Builtin("erf", 1, libm("erf"), lambda y, x: 2 / _ROOT_PI * call("exp", -x * x), C | _SMOOTH),
    Builtin("erfc", 1, libm("erfc"), lambda y, x: -2 / _ROOT_PI * call("exp", -x * x), C | _SMOOTH),
    Builtin("erfcinv", 1, mathlib.erfcinv, lambda y, x: -_ROOT_PI / 2 * call("exp", y * y), CUDA),
    Builtin("erfcx", 1, scipy("erfcx"), lambda y, x: where(y == 0, 0, 2 * x * y - 2 / _ROOT_PI),
            CUDA),
    Builtin("erfinv", 1, mathlib.erfinv, lambda y, x: _ROOT_PI / 2 * call("exp", y * y), CUDA),
    Builtin("exp", 1, np.exp, lambda y, x: y, C | FOLDS, Cost(gpu=9)),
    Builtin("exp10", 1, partial(np.power, 10.0), lambda y, x: y * math.log(10), C),
    Builtin("exp2", 1, np.exp2, lambda y, x: y * math.log(2), C | FOLDS, Cost(gpu=5)),
    Builtin("expm1", 1, np.expm1, lambda y, x: call("exp", x), C),
    Builtin("fabs", 1, np.fabs, _sign, C | FOLDS | _KINKED | Trait.BOUNDED, Cost(1, 0),
            operator="abs"),
    Builtin("fdim", 2, lambda a, b: 0.0 if a <= b else a - b,
            lambda y, a, b: (Partial(1, guard=a > b), Partial(-1, guard=a > b)), C | _KINKED,
            formula=lambda a, b: where(a <= b, 0, a - b)),
    # CUDA's own fdividef is not rounded correctly.
    Builtin("fdivide", 2, mathlib.divide, _quotient, formula=lambda a, b: a / b, operator="/"),
    Builtin("floor", 1, np.floor, _step, C | _ROUNDING, CHEAP),
    Builtin("fma", 3, mathlib.fma, lambda y, a, b, c: (b, a, 1), C | _KINKED, CHEAP),
    Builtin("fmax", 2, np.fmax, partial(_extreme, lambda a, b: a > b), C | FOLDS | _KINKED, CHEAP,
            operator="max"),
    Builtin("fmin", 2, np.fmin, partial(_extreme, lambda a, b: a < b), C | FOLDS | _KINKED, CHEAP,
            operator="min"),
    Builtin("fmod", 2, np.fmod, _remainder, C | FOLDS),
    Builtin("hypot", 2, np.hypot, _norm, C | Trait.BOUNDED),
    Builtin("j0", 1, libm("j0"), lambda y, x: -call("j1", x), C | Trait.BOUNDED),
    Builtin("j1", 1, libm("j1"), lambda y, x: where(x == 0, 0.5, call("j0", x) - y / x),
            C | Trait.BOUNDED),
    Builtin("lgamma", 1, libm("lgamma"), _digamma, C),
    Builtin("log", 1, np.log, partial(_logarithm, math.e), C | _LOGARITHM),
    Builtin("log10", 1, np.log10, partial(_logarithm, 10), C | _LOGARITHM),
    Builtin("log1p", 1, np.log1p, lambda y, x: Partial(divisor=1 + x), C | POSITIVE),
    Builtin("log2", 1, np.log2, partial(_logarithm, 2), C | _LOGARITHM),
    Builtin("logb", 1, libm("logb"), _step, C),
    Builtin("nextafter", 2, math.nextafter, lambda y, a, b: (1, None), C | PIECEWISE),
    Builtin("norm3d", 3, math.hypot, _norm, CUDA | Trait.BOUNDED),
    Builtin("norm4d", 4, math.hypot, _norm, CUDA | Trait.BOUNDED),
    Builtin("normcdf", 1, scipy("ndtr"), lambda y, x: 1 / _ROOT_2_PI * call("exp", -0.5 * x * x),
            CUDA | _SMOOTH),
    Builtin("normcdfinv", 1, scipy("ndtri"), lambda y, x: _ROOT_2_PI * call("exp", 0.5 * y * y),
            CUDA),
    # np.power takes x ** 0.5 as sqrt(x), which differs at -0 and -inf.
    Builtin("pow", 2, np.float_power, _power, C | _ROOT | POSITIVE),
    Builtin("rcbrt", 1, lambda x: 1 / np.cbrt(x), lambda y, x: -(y * y) * (y * y) / 3,
            CUDA | Trait.POLE_AT_0),
    Builtin("remainder", 2, mathlib.remainder, _remainder, C),
    Builtin("rhypot", 2, mathlib.rnorm, _rnorm, CUDA),
    Builtin("rnorm3d", 3, mathlib.rnorm, _rnorm, CUDA),
    Builtin("rnorm4d", 4, mathlib.rnorm, _rnorm, CUDA),
    Builtin("round", 1, libm("round"), _step, C | _ROUNDING),
    Builtin("rsqrt", 1, lambda x: 1 / np.sqrt(x), lambda y, x: -0.5 * y * y * y,
            CUDA | POSITIVE | Trait.POLE_AT_0, Cost(17, 5), formula=lambda x: 1 / call("sqrt", x)),
    Builtin("sin", 1, np.sin, lambda y, x: call("cos", x), C | _SMOOTH),
    Builtin("sinh", 1, np.sinh, lambda y, x: call("cosh", x), C),
    Builtin("sinpi", 1, mathlib.sinpi, lambda y, x: math.pi * call("cospi", x), CUDA | _SMOOTH),
    Builtin("sqrt", 1, np.sqrt, lambda y, x: 0.5 / y, C | _ROOT | POSITIVE | Trait.EXACT, Cost(10)),
    Builtin("tan", 1, np.tan, lambda y, x: 1 + y * y, C),
    Builtin("tanh", 1, np.tanh, lambda y, x: (1 - y) * (1 + y), C | _SMOOTH),
    Builtin("tgamma", 1, libm("tgamma"), lambda y, x: y * _digamma(y, x), C),
    Builtin("trunc", 1, np.trunc, _step, C | _ROUNDING, CHEAP),
    Builtin("y0", 1, libm("y0"), lambda y, x: -call("y1", x), C | POSITIVE),
    Builtin("y1", 1, libm("y1"), lambda y, x: call("y0", x) - y / x, C | POSITIVE),
]
# A new builtin goes here, so that it reserves no name that a user's source may have.
_LATER: list[Builtin] = []

# What only derivatives call: see `formula.strong`. Each target has code of its own for them.
STRONG = {x.name: x for x in (
    Builtin("strong_div", 2, lambda a, b: mathlib.strong(mathlib.divide(a, b), a, b), _quotient,
            cost=Cost(10), operator="/"),
    Builtin("strong_mul", 2, lambda a, b: mathlib.strong(a * b, a, b), lambda y, a, b: (b, a),
            TOTAL, Cost(4), operator="*"),
)}
# fmt: on

# What TC and `tc.math` offer, by name.
BUILTINS = {x.name: replace(x, traits=x.traits | Trait.RESERVED) for x in _FIRST_RELEASE}
BUILTINS |= {x.name: x for x in _LATER}

"""What each builtin must give, from mpmath, NumPy and SciPy. Nothing here reads the compiler.

The accuracy tests and the fuzzers take every entry. Results at special arguments are those of C's
Annex F, and of CUDA's manual for the functions that C lacks.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from math import inf, nan
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy import special


class Truth(NamedTuple):
    exact: Callable  # of mpmath's numbers, where they are finite, not zero and in the domain
    array: Callable  # of arrays of doubles, for the fuzzers' interpreter
    # The results at +0, -0, +inf and -inf. For several arguments, a function that gives those at
    # any point with a zero, an infinity or a NaN, in long double; `array` by default.
    limits: tuple | Callable | None = None
    arity: int = 1
    domain: tuple = (-inf, inf)  # of the first argument; the result is NaN outside it
    poles: tuple = (None, None)  # the results at the domain's ends, where they are infinite
    # The interval to sample if not the domain, given a number a little past where exp overflows.
    span: Callable | None = None
    ulps: float = 4  # the greatest error allowed on the CPU
    # For the fuzzers: "smooth", "step", "exact", or "rough" if `array` is good only at moderate
    # arguments and to an absolute error.
    kind: str = "smooth"
    keeps_sign: bool = False  # an exact zero has the sign of the first argument, and else is +0


def _erfcinv(c):
    if c > 1:
        return -_erfcinv(2 - c)
    if c > 0.001:
        return mp.erfinv(1 - c)
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / c), mp.sqrt(-mp.log(c)))


def _erfcx(x):
    if x < -1e6:
        return mp.inf
    if x > 1e6:
        return (1 - 1 / (2 * x * x) + 3 / (4 * x**4)) / (x * mp.sqrt(mp.pi))
    return mp.exp(x * x) * mp.erfc(x)


def _saturating(function):
    """mpmath gives up far out, where the function is flat to any precision that matters."""
    return lambda x: function(max(-1e4, min(1e4, x)))


def _exact_remainder(a, b):
    with mp.workprec(2300):
        return a - b * mp.nint(a / b)


def _remainder(x, y):
    size = np.abs(y)
    rest = np.fmod(np.abs(x), 2 * size)
    once = rest - size
    folded = np.where(rest <= size - rest, rest, np.where(2 * once < size, once, once - size))
    return np.where(np.signbit(x), -folded, folded)


def _sinpi(x):
    near = np.rint(x)
    return np.sin(np.pi * (x - near)) * (1 - 2 * np.abs(np.fmod(near, 2)))


def _round(x):
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _logb(x):
    is_ordinary = np.isfinite(x) & (x != 0)
    return np.where(is_ordinary, np.frexp(x)[1] - 1.0, np.log(np.abs(x)))


def _pow(x, y):
    # For a scalar exponent of 0.5 NumPy takes a square root, which differs at -inf.
    return np.where((x == -np.inf) & (y == 0.5), np.inf, np.power(x, y))


def _special_fma(a, b, c):
    return c if np.isinf(c) and np.isfinite([a, b]).all() else a * b + c


def _norm(arity):
    return Truth(lambda *args: mp.norm(args), lambda *args: reduce(np.hypot, args), arity=arity)


def _rnorm(arity):
    exact, array, *_ = _norm(arity)
    return Truth(lambda *args: 1 / exact(*args), lambda *args: 1 / array(*args), arity=arity)


def _around(size):
    return -size, size


def _positive(_):
    return 0, inf


def _gaussian(reach):
    return _around(math.sqrt(2 * reach))


_RIGHT = math.pi / 2
_ODD, _ODD_UNBOUNDED = (0.0, -0.0, nan, nan), (0.0, -0.0, inf, -inf)
_EVEN, _EVEN_UNBOUNDED = (1.0, 1.0, nan, nan), (1.0, 1.0, inf, inf)
_SIGMOID, _GROWTH = (0.0, -0.0, 1.0, -1.0), (1.0, 1.0, inf, 0.0)

_rough = partial(Truth, kind="rough")
_exact = partial(Truth, arity=2, ulps=0, kind="exact")
_rounding = partial(Truth, limits=_ODD_UNBOUNDED, ulps=0, kind="step", keeps_sign=True)
_logarithm = partial(Truth, limits=(-inf, -inf, inf, nan), domain=(0, inf))
_bessel_y = partial(_rough, limits=(-inf, -inf, 0.0, nan), domain=(0, inf))

# fmt: off
TRUTHS = {
    "acos": Truth(mp.acos, np.acos, (_RIGHT, _RIGHT, nan, nan), domain=(-1, 1)),
    "acosh": Truth(mp.acosh, np.acosh, (nan, nan, inf, nan), domain=(1, inf)),
    "asin": Truth(mp.asin, np.asin, _ODD, domain=(-1, 1)),
    "asinh": Truth(mp.asinh, np.asinh, _ODD_UNBOUNDED),
    "atan": Truth(mp.atan, np.atan, (0.0, -0.0, _RIGHT, -_RIGHT)),
    "atan2": Truth(mp.atan2, np.atan2, arity=2),
    "atanh": Truth(mp.atanh, np.atanh, _ODD, domain=(-1, 1), poles=(-inf, inf)),
    "cbrt": Truth(lambda x: mp.sign(x) * mp.cbrt(abs(x)), np.cbrt, _ODD_UNBOUNDED),
    "ceil": _rounding(mp.ceil, np.ceil),
    "copysign": _exact(lambda a, b: abs(a) * mp.sign(b), np.copysign),
    "cos": Truth(mp.cos, np.cos, _EVEN),
    "cosh": Truth(mp.cosh, np.cosh, _EVEN_UNBOUNDED, span=_around),
    "cospi": _rough(mp.cospi, lambda x: _sinpi(0.5 - np.abs(np.fmod(x, 2))), _EVEN),
    "cyl_bessel_i0": _rough(partial(mp.besseli, 0), special.i0, _EVEN_UNBOUNDED, span=_around,
                            ulps=8),
    "cyl_bessel_i1": _rough(partial(mp.besseli, 1), special.i1, _ODD_UNBOUNDED, span=_around,
                            ulps=8),
    "erf": Truth(_saturating(mp.erf), special.erf, _SIGMOID),
    "erfc": _rough(_saturating(mp.erfc), special.erfc, (1.0, 1.0, 0.0, 2.0), span=_gaussian,
                   ulps=8),
    "erfcinv": _rough(_erfcinv, special.erfcinv, (inf, inf, nan, nan), domain=(0, 2),
                      poles=(inf, -inf)),
    "erfcx": _rough(_erfcx, special.erfcx, (1.0, 1.0, 0.0, inf),
                    span=lambda reach: (-math.sqrt(reach), inf), ulps=8),
    "erfinv": _rough(mp.erfinv, special.erfinv, _ODD, domain=(-1, 1), poles=(-inf, inf)),
    "exp": Truth(mp.exp, np.exp, _GROWTH, span=_around),
    "exp10": Truth(lambda x: 10**x, special.exp10, _GROWTH,
                   span=lambda reach: _around(reach / math.log(10))),
    "exp2": Truth(lambda x: 2**x, np.exp2, _GROWTH,
                  span=lambda reach: _around(reach / math.log(2))),
    "expm1": Truth(mp.expm1, np.expm1, (0.0, -0.0, inf, -1.0), span=_around),
    "fabs": _exact(mp.fabs, np.fabs, (0.0, 0.0, inf, inf), arity=1),
    "fdim": Truth(lambda a, b: max(a - b, 0), lambda a, b: np.where(a <= b, 0.0, a - b),
                  lambda a, b: 0.0 if a <= b else a - b, arity=2, ulps=0.5),
    "fdivide": Truth(mp.fdiv, np.divide, arity=2, ulps=0.5),
    "floor": _rounding(mp.floor, np.floor),
    "fma": Truth(lambda a, b, c: mp.fadd(mp.fmul(a, b, exact=True), c, exact=True),
                 lambda a, b, c: a * b + c, _special_fma, arity=3, ulps=0.5),
    "fmax": _exact(max, np.fmax),
    "fmin": _exact(min, np.fmin),
    "fmod": _exact(lambda a, b: mp.sign(a) * mp.fmod(abs(a), abs(b)), np.fmod, keeps_sign=True),
    "hypot": _norm(2),
    "j0": _rough(mp.j0, special.j0, (1.0, 1.0, 0.0, 0.0)),
    "j1": _rough(mp.j1, special.j1, (0.0, -0.0, 0.0, -0.0)),
    "lgamma": _rough(lambda x: mp.loggamma(x).real, special.gammaln, (inf, inf, inf, inf),
                     span=_positive, ulps=8),
    "log": _logarithm(mp.log, np.log),
    "log10": _logarithm(mp.log10, np.log10),
    "log1p": Truth(mp.log1p, np.log1p, (0.0, -0.0, inf, nan), domain=(-1, inf), poles=(-inf, None)),
    "log2": _logarithm(lambda x: mp.log(x, 2), np.log2),
    "logb": Truth(lambda x: mp.frexp(x)[1] - 1, _logb, (-inf, -inf, inf, inf), ulps=0, kind="step"),
    "nextafter": _exact(None, np.nextafter, keeps_sign=True),  # its value depends on the type
    "norm3d": _norm(3),
    "norm4d": _norm(4),
    "normcdf": _rough(_saturating(mp.ncdf), special.ndtr, (0.5, 0.5, 1.0, 0.0), span=_gaussian,
                      ulps=8),
    "normcdfinv": _rough(lambda p: -mp.sqrt(2) * _erfcinv(2 * p), special.ndtri,
                         (-inf, -inf, nan, nan), domain=(0, 1), poles=(-inf, inf)),
    "pow": Truth(mp.power, _pow, np.power, arity=2, span=_positive),
    "rcbrt": Truth(lambda x: mp.sign(x) / mp.cbrt(abs(x)), lambda x: 1 / np.cbrt(x),
                   (inf, -inf, 0.0, -0.0)),
    "remainder": _exact(_exact_remainder, _remainder, np.fmod, keeps_sign=True),
    "rhypot": _rnorm(2),
    "rnorm3d": _rnorm(3),
    "rnorm4d": _rnorm(4),
    "round": _rounding(lambda x: mp.sign(x) * mp.floor(mp.fadd(abs(x), 0.5, exact=True)), _round),
    "rsqrt": Truth(lambda x: 1 / mp.sqrt(x), lambda x: 1 / np.sqrt(x), (inf, -inf, 0.0, nan),
                   domain=(0, inf)),
    "sin": Truth(mp.sin, np.sin, _ODD),
    "sinh": Truth(mp.sinh, np.sinh, _ODD_UNBOUNDED, span=_around),
    "sinpi": Truth(mp.sinpi, _sinpi, _ODD, keeps_sign=True),
    "sqrt": Truth(mp.sqrt, np.sqrt, (0.0, -0.0, inf, nan), domain=(0, inf), ulps=0.5),
    "tan": Truth(mp.tan, np.tan, _ODD),
    "tanh": Truth(_saturating(mp.tanh), np.tanh, _SIGMOID),
    "tgamma": _rough(mp.gamma, special.gamma, (inf, -inf, inf, nan),
                     span=lambda reach: _around(reach / 4), ulps=8),
    "trunc": _rounding(lambda x: mp.sign(x) * mp.floor(abs(x)), np.trunc),
    "y0": _bessel_y(partial(mp.bessely, 0), special.y0),
    "y1": _bessel_y(partial(mp.bessely, 1), special.y1),
}
# fmt: on
ARITY = {name: truth.arity for name, truth in TRUTHS.items()}

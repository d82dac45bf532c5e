"""The builtins, from NumPy and SciPy, with the slack of their results."""

from functools import reduce

import numpy as np
from scipy import special

from tests.fuzz.values import LIMITS, Value, all_exact, nearest, rounded, stepped, ulp, unless

ULPS = 16  # above the errors in docs/performance.md and in CUDA's manual


def _sinpi(x):
    near = np.rint(x)
    return np.sin(np.pi * (x - near)) * (1 - 2 * np.abs(np.fmod(near, 2)))


def _cospi(x):
    return _sinpi(0.5 - np.abs(np.fmod(x, 2)))


def _round(x):
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _logb(x):
    is_ordinary = np.isfinite(x) & (x != 0)
    return np.where(is_ordinary, np.frexp(x)[1] - 1.0, np.log(np.abs(x)))


def _remainder(x, y):
    size = np.abs(y)
    rest = np.fmod(np.abs(x), 2 * size)
    once = rest - size
    folded = np.where(rest <= size - rest, rest, np.where(2 * once < size, once, once - size))
    return np.where(np.signbit(x), -folded, folded)


def _pow(x, y):
    # For a scalar exponent of 0.5 NumPy takes a square root, which differs at -inf.
    return np.where((x == -np.inf) & (y == 0.5), np.inf, np.power(x, y))


def _norm(*args):
    return reduce(np.hypot, args)


def _reciprocal(function):
    return lambda *args: 1 / function(*args)


def _named(module, names):
    return {name: getattr(module, name) for name in names.split()}


STEPS = _named(np, "floor ceil trunc") | {"round": _round, "logb": _logb}
EXACT = _named(np, "fmod copysign nextafter") | {"remainder": _remainder}
SMOOTH = _named(np, "acos acosh asin asinh atan atanh atan2 cbrt cos cosh exp exp2 expm1 hypot")
SMOOTH |= _named(np, "log log10 log1p log2 sin sinh sqrt tan tanh") | _named(special, "erf exp10")
SMOOTH |= {"pow": _pow, "rsqrt": _reciprocal(np.sqrt), "rcbrt": _reciprocal(np.cbrt)}
SMOOTH |= {"sinpi": _sinpi, "fdim": lambda x, y: np.where(x <= y, 0.0, x - y)}
SMOOTH |= dict.fromkeys(["norm3d", "norm4d"], _norm)
SMOOTH |= dict.fromkeys(["rhypot", "rnorm3d", "rnorm4d"], _reciprocal(_norm))
# These references are themselves good only at moderate arguments, and to an absolute error.
ROUGH = _named(special, "erfc erfcinv erfcx erfinv j0 j1 y0 y1") | {"cospi": _cospi}
ROUGH |= {"normcdf": special.ndtr, "normcdfinv": special.ndtri}
ROUGH |= {"lgamma": special.gammaln, "tgamma": special.gamma}
ROUGH |= {"cyl_bessel_i0": special.i0, "cyl_bessel_i1": special.i1}
_SEE_THE_SIGN_OF_ZERO = {"copysign", "atan2", "pow", "rsqrt", "rcbrt", "tgamma"}

ARITY = dict.fromkeys([*STEPS, *SMOOTH, *ROUGH, "fabs"], 1)
ARITY |= dict.fromkeys([*EXACT, "atan2", "hypot", "rhypot", "pow", "fdim"], 2)
ARITY |= {"fdivide": 2, "fmin": 2, "fmax": 2, "fma": 3}
ARITY |= {"norm3d": 3, "rnorm3d": 3, "norm4d": 4, "rnorm4d": 4}


def call(name, values, dtype):
    if name in STEPS:
        result = stepped(STEPS[name], values[0])
        crosses_zero = name == "logb" and values[0].slack > np.abs(values[0].data) / 2
        return Value(result.data, unless(~np.asarray(crosses_zero), result.slack))
    if name in EXACT:
        width = np.float32 if dtype == "float" else np.float64
        data = EXACT[name](*[np.asarray(x.data, width) for x in values])
        result = Value(nearest(data, dtype), unless(all_exact(values)))
    else:
        result = _approximate(name, values, dtype)
    for value in values if name in _SEE_THE_SIGN_OF_ZERO else ():
        is_clear = value.has_signs | (value.data != 0)
        result = Value(result.data, unless(is_clear, result.slack))
    return result


def _approximate(name, values, dtype):
    function, args = SMOOTH.get(name) or ROUGH[name], [value.data for value in values]
    data = function(*args)
    size = np.maximum(np.abs(data), 1)
    own = ULPS * ulp(data, dtype) + float(LIMITS[dtype].tiny) * (name not in ("sqrt", "fdim"))
    if name in ROUGH:
        own = size * (2e-5 if dtype == "float" else 1e-10)
    # The function's change across each argument's slack, if that is too narrow to hide a pole.
    spread = 0.0
    for n, value in enumerate(values):
        if np.any(value.slack):
            moved = (value.data - value.slack, value.data + value.slack)
            ends = (function(*args[:n], x, *args[n + 1 :]) for x in moved)
            change = np.maximum(*[np.abs(end - data) for end in ends])
            is_narrow = (value.slack < 0.01) & (change < 0.01 * size)
            spread = spread + np.where(value.slack == 0, 0, unless(is_narrow, 2 * change))
    is_special = ~np.isfinite(data) & all_exact(values)
    slack = np.where(is_special, 0.0, own + spread)
    if name in ROUGH:
        is_pole = name == "tgamma" and ~np.isfinite(data)
        is_far = (np.abs(args[0]) > 25) | (np.abs(args[0]) < 1e-300) & (args[0] != 0)
        slack = unless(~(is_far | is_pole), slack)
    if name == "pow":  # a negative base has a power only at whole exponents
        slack = unless((args[0] > values[0].slack) | (values[1].slack == 0), slack)
    return rounded(data, slack, dtype)

"""The arguments at which builtins go wrong, and the results there that no formula gives.

The results are those of C's Annex F, and of CUDA's manual for the functions that C lacks.
"""

import itertools
import math
from functools import reduce
from math import inf, nan

import numpy as np

from tests.fuzz.functions import ARITY

_RIGHT = math.pi / 2
# At +0, -0, +inf and -inf.
_LIMITS = {
    "acos": (_RIGHT, _RIGHT, nan, nan),
    "acosh": (nan, nan, inf, nan),
    "asin atanh erfinv sin sinpi tan": (0.0, -0.0, nan, nan),
    "asinh cbrt ceil cyl_bessel_i1 floor round sinh trunc": (0.0, -0.0, inf, -inf),
    "atan": (0.0, -0.0, _RIGHT, -_RIGHT),
    "cos cospi": (1.0, 1.0, nan, nan),
    "cosh cyl_bessel_i0": (1.0, 1.0, inf, inf),
    "erf tanh": (0.0, -0.0, 1.0, -1.0),
    "erfc": (1.0, 1.0, 0.0, 2.0),
    "erfcinv": (inf, inf, nan, nan),
    "erfcx": (1.0, 1.0, 0.0, inf),
    "exp exp10 exp2": (1.0, 1.0, inf, 0.0),
    "expm1": (0.0, -0.0, inf, -1.0),
    "fabs": (0.0, 0.0, inf, inf),
    "j0": (1.0, 1.0, 0.0, 0.0),
    "j1": (0.0, -0.0, 0.0, -0.0),
    "lgamma": (inf, inf, inf, inf),
    "log log10 log2": (-inf, -inf, inf, nan),
    "log1p sqrt": (0.0, -0.0, inf, nan),
    "logb": (-inf, -inf, inf, inf),
    "normcdf": (0.5, 0.5, 1.0, 0.0),
    "normcdfinv": (-inf, -inf, nan, nan),
    "rcbrt": (inf, -inf, 0.0, -0.0),
    "rsqrt": (inf, -inf, 0.0, nan),
    "tgamma": (inf, -inf, inf, nan),
    "y0 y1": (-inf, -inf, 0.0, nan),
}
LIMITS = {name: row for names, row in _LIMITS.items() for name in names.split()}
# The ends of a domain, outside which the result is NaN, and the results at them if they are poles.
_DOMAINS = {
    "acos asin": (-1, 1, None, None),
    "acosh": (1, inf, None, None),
    "atanh erfinv": (-1, 1, -inf, inf),
    "erfcinv": (0, 2, inf, -inf),
    "log log10 log2 rsqrt sqrt y0 y1": (0, inf, None, None),
    "log1p": (-1, inf, -inf, None),
    "normcdfinv": (0, 1, -inf, inf),
}
DOMAINS = {name: row for names, row in _DOMAINS.items() for name in names.split()}
# An exact zero from these has the sign of the first argument, and from the others is positive.
ODD = ("ceil", "floor", "fmod", "nextafter", "remainder", "round", "sinpi", "trunc")


def _norm(*args):
    return reduce(np.hypot, args)


# In long double, for points with a zero, an infinity or a NaN.
_OF_SEVERAL = {
    "atan2": np.arctan2,
    "copysign": np.copysign,
    "fdim": lambda a, b: 0.0 if a <= b else a - b,
    "fdivide": np.divide,
    "fma": lambda a, b, c: c if np.isinf(c) and np.isfinite([a, b]).all() else a * b + c,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "fmod": np.fmod,
    "pow": np.power,
    "remainder": np.fmod,  # at such points they agree
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *args: 1 / _norm(*args)),
}


def by_rule(name, point):
    """The result at a point of NumPy scalars, or None if the function's formula gives it."""
    x = point[0]
    if name == "nextafter":
        return point[1] if x == point[1] else np.nextafter(*point)
    if len(point) > 1:
        if name == "pow" and x < 0 and np.isfinite(point).all() and point[1] % 1:
            return nan
        if all(point) and np.isfinite(point).all():
            return None
        result = _OF_SEVERAL[name](*map(np.longdouble, point))
        exact = not (result and np.isfinite(result)) or not np.isfinite(point).all()
        return result if exact or name in ("atan2", "copysign") else None
    if np.isnan(x):
        return nan
    if x == 0 or np.isinf(x):
        return LIMITS[name][2 * bool(x) + int(np.signbit(x))]
    if name in ("lgamma", "tgamma") and x < 0 and x % 1 == 0:
        return inf if name == "lgamma" else nan
    low, high, *poles = DOMAINS.get(name, (-inf, inf, None, None))
    return poles[int(x == high)] if x in (low, high) else None if low < x < high else nan


def points(name, dtype, function):
    """One array for each argument. `function` is only asked where its range ends."""
    info, count = np.finfo(dtype), ARITY[name]
    sizes = [0, inf, 1, info.max]
    if count < 4:
        sizes += [info.smallest_subnormal]
    if count < 3:
        sizes += [info.tiny, 0.5, 2, 2.5, 3, 2.0**info.nmant + 1]
    if name == "pow":
        sizes += [info.maxexp, info.nmant - info.minexp, info.nmant - info.minexp + 1]
    if count == 1:
        sizes += [1.5, 2.0**info.nmant - 0.5, 2.0**16, 2.0**30, 1e30, 1e-30]
        sizes += [np.nextafter(dtype(x), to) for x in (info.tiny, 0.5, 1, 2) for to in (0, 3)]
    values = np.array([*sizes, *(-float(size) for size in sizes), nan], dtype)
    if count == 1:
        return [np.concatenate([values, _range_edges(np.array(sizes, dtype), function)])]
    return list(np.array(list(itertools.product(values, repeat=count)), dtype).T)


def _range_edges(sizes, function):
    """The arguments around those at which the result becomes zero, subnormal or infinite."""
    dtype, info = sizes.dtype, np.finfo(sizes.dtype)
    words = np.unique(sizes[(sizes > 0) & (sizes < inf)]).view(f"i{dtype.itemsize}")
    found = []
    for sign, limit in itertools.product((1, -1), (info.smallest_subnormal, info.tiny, inf)):

        def below(words, sign=sign, limit=limit):
            return abs(function(sign * words.view(dtype))) < limit

        changes = below(words[:-1]) != below(words[1:])
        low, high = words[:-1][changes], words[1:][changes]
        while (high - low > 1).any():
            middle = low + (high - low) // 2
            same = below(middle) == below(low)
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        near = np.maximum(low[:, None] + np.arange(-2, 4, dtype=low.dtype), 0)
        found.append(sign * np.minimum(near, words[-1]).view(dtype).ravel())
    return np.unique(np.concatenate(found))

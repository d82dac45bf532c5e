"""The arguments at which builtins go wrong, and the results there that no formula gives."""

import itertools
from math import inf, nan

import numpy as np

from tests.builtin_truths import TRUTHS


def by_rule(name, point):
    """The result at a point of NumPy scalars, or None if the function's formula gives it."""
    x, truth = point[0], TRUTHS[name]
    if name == "nextafter":
        return point[1] if x == point[1] else np.nextafter(*point)
    if len(point) > 1:
        if name == "pow" and x < 0 and np.isfinite(point).all() and point[1] % 1:
            return nan
        if all(point) and np.isfinite(point).all():
            return None
        result = (truth.limits or truth.array)(*map(np.longdouble, point))
        exact = not (result and np.isfinite(result)) or not np.isfinite(point).all()
        return result if exact or name in ("atan2", "copysign") else None
    if np.isnan(x):
        return nan
    if x == 0 or np.isinf(x):
        return truth.limits[2 * bool(x) + int(np.signbit(x))]
    if name in ("lgamma", "tgamma") and x < 0 and x % 1 == 0:
        return inf if name == "lgamma" else nan
    (low, high), poles = truth.domain, truth.poles
    return poles[int(x == high)] if x in (low, high) else None if low < x < high else nan


def points(name, dtype, function):
    """One array for each argument. `function` is only asked where its range ends."""
    info, count = np.finfo(dtype), TRUTHS[name].arity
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

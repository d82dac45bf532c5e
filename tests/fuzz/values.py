"""Arrays that carry a bound on how far a correct compiler's result may lie from each element.

A slack of 0 demands that very value, be it NaN or infinite. An infinite slack allows anything:
it marks, for instance, a comparison of two floats that rounding could decide either way.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.fuzz.dtypes import FLOATS, NUMPY, SHORT_FLOATS

LIMITS = {name: ml_dtypes.finfo(NUMPY[name]) for name in FLOATS}


class Value(NamedTuple):
    """Floats of every width are held as float64. `has_signs` says that -0.0 is told from 0.0."""

    data: np.ndarray
    slack: np.ndarray | float = 0.0
    has_signs: bool = False


def held(array):
    """The value of an input."""
    is_float = array.dtype.kind not in "biu"
    return Value(array.astype(np.float64) if is_float else array, 0.0, True)


def unless(is_sure, slack=0.0):
    return np.where(is_sure, slack, np.inf)


def all_exact(values):
    return sum(value.slack for value in values) == 0


def nearest(data, dtype):
    """One rounding, to nearest even. ml_dtypes would round a double twice."""
    if dtype == "bfloat16":
        step = np.ldexp(1.0, np.maximum(np.frexp(data)[1], -125) - 8)
        data = np.rint(data / step) * step
    return np.asarray(data).astype(NUMPY[dtype]).astype(np.float64)


def ulp(size, dtype):
    return np.abs(size) * float(LIMITS[dtype].eps) + float(LIMITS[dtype].smallest_subnormal)


def rounded(data, slack, dtype):
    """`data` as a `dtype`. Two roundings of close numbers may add an ulp, or overflow apart."""
    if not np.any(slack):
        return Value(nearest(data, dtype))
    size = np.abs(data) + slack
    loose = unless(size < float(LIMITS[dtype].max), slack + ulp(size, dtype))
    return Value(nearest(data, dtype), np.where(slack == 0, 0.0, loose))


def stepped(function, value):
    """A monotonic function with jumps is known wherever both ends of the slack agree."""
    if not np.any(value.slack):
        return Value(function(value.data))
    agree = function(value.data - value.slack) == function(value.data + value.slack)
    return Value(function(value.data), unless((value.slack == 0) | agree & (value.slack < np.inf)))


def _saturated(data, dtype):
    limits, whole = np.iinfo(dtype), np.trunc(np.where(np.isnan(data), 0, data))
    is_high = whole >= float(limits.max + 1)
    inside = np.where(is_high, 0, np.maximum(whole, float(limits.min))).astype(dtype)
    return np.where(is_high, dtype.type(limits.max), inside)


def convert(value, dtype):
    data = np.asarray(value.data)
    if data.dtype.kind != "f":
        if dtype in FLOATS:
            direct = data if dtype in SHORT_FLOATS else data.astype(NUMPY[dtype])
            return Value(nearest(direct.astype(np.float64), dtype), value.slack, True)
        return Value(data.astype(NUMPY[dtype]), value.slack)
    if dtype in FLOATS:
        return rounded(data, value.slack, dtype)._replace(has_signs=value.has_signs)
    if dtype == "bool":
        return compare("!=", value, Value(np.float64(0)))
    return stepped(lambda x: _saturated(x, NUMPY[dtype]), value)


_COMPARE = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_COMPARE |= {"==": np.equal, "!=": np.not_equal}


def compare(op, a, b):
    slack = a.slack + b.slack
    if a.data.dtype.kind == "f" and np.any(slack):
        is_close = np.abs(a.data - b.data) <= 2 * slack
        slack = unless((slack == 0) | (slack < np.inf) & ~is_close)
    return Value(_COMPARE[op](a.data, b.data), slack)


def choose(test, yes, no):
    slack = test.slack
    if np.any(yes.slack) or np.any(no.slack):
        slack = slack + np.where(test.data, yes.slack, no.slack)
    return Value(np.where(test.data, yes.data, no.data), slack)


_UFUNCS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.floor_divide, "%": np.mod}
_UFUNCS |= {"min": np.minimum, "max": np.maximum, "fmin": np.fmin, "fmax": np.fmax}
_UFUNCS |= {"//": np.floor_divide, "neg": np.negative, "abs": np.abs, "fabs": np.abs}
OPERATIONS = {*_UFUNCS, "fdivide"}


def operate(op, values, dtype):
    """An operation that is correctly rounded, on values that are all of `dtype`."""
    slack = sum(value.slack for value in values)
    if dtype in FLOATS and op in ("/", "fdivide"):
        return _quotient(*values, dtype)
    if dtype in FLOATS and op == "//":
        return stepped(np.floor, _quotient(*values, dtype))
    # NumPy's integers wrap, round down and give 0 for a zero divisor, as TC's do.
    data = _UFUNCS[op](*[value.data for value in values])
    if dtype not in FLOATS or op not in ("+", "-", "*", "%"):
        slack = np.where(np.isfinite(data) | (slack == np.inf), slack, 0) if np.any(slack) else 0.0
        return Value(data, slack, op == "neg" and values[0].has_signs)
    if op == "%":
        return Value(nearest(data, dtype), unless(slack == 0))
    return _product(*values, data, dtype) if op == "*" else rounded(data, slack, dtype)


def _product(a, b, data, dtype):
    """A product that is not exact may be fused into an addition, and so not be rounded."""
    is_short = (nearest(a.data, "float") == a.data) & (nearest(b.data, "float") == b.data)
    is_special = ~(np.isfinite(a.data) & np.isfinite(b.data))
    is_exact = is_short & (nearest(data, dtype) == data) | is_special
    slack = np.where(is_exact, 0.0, ulp(data, dtype))
    if np.any(a.slack) or np.any(b.slack):
        spread = np.abs(a.data) * b.slack + np.abs(b.data) * a.slack + a.slack * b.slack
        slack = np.where(all_exact([a, b]), slack, spread + ulp(data, dtype))
    return rounded(data, slack, dtype)


def _quotient(a, b, dtype):
    data, room = a.data / b.data, np.abs(b.data) - b.slack
    spread = unless(room > 0, (a.slack + np.abs(data) * b.slack) / room + ulp(data, dtype))
    is_exact = all_exact([a, b]) & (b.has_signs | (b.data != 0))
    return rounded(data, np.where(is_exact, 0.0, spread), dtype)


def wrong(found, expected):
    """Where an array is outside what `expected` allows."""
    data, slack = held(found).data, expected.slack
    is_right = (data == expected.data) | (slack == np.inf)
    if data.dtype.kind == "f":
        is_right |= np.isnan(data) & np.isnan(expected.data)
        is_right |= np.abs(data - expected.data) <= slack
    return ~is_right

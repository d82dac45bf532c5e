"""Reductions, with a slack that covers every order of their terms."""

import numpy as np

from tests.fuzz.dtypes import FLOATS, NUMPY
from tests.fuzz.values import LIMITS, Value, rounded, ulp, unless

_UFUNCS = {"+": np.add, "*": np.multiply, "min": np.minimum, "max": np.maximum}


def neutral(reducer, dtype):
    if reducer in ("min", "max", "logsumexp"):
        if dtype in FLOATS:
            return np.inf if reducer == "min" else -np.inf
        if dtype == "bool":
            return reducer == "min"
        return getattr(np.iinfo(NUMPY[dtype]), "max" if reducer == "min" else "min")
    return int(reducer == "*")


class Groups:
    """Term n belongs to element `places[n]` of a flat tensor of `count` elements."""

    def __init__(self, places, count):
        self.places, self.count = places, count

    def total(self, terms):
        return np.bincount(self.places, terms, self.count).astype(np.float64)

    def fold(self, ufunc, terms, start):
        result = np.full(self.count, start, terms.dtype)
        ufunc.at(result, self.places, terms)
        return result

    def worst(self, slack):
        return self.fold(np.maximum, slack, 0) if slack.any() else np.zeros(self.count)


def fold(reducer, groups, terms, dtype):
    """`terms` is flat, and includes each element's starting value."""
    if reducer == "logsumexp":
        return _logsumexp(groups, terms, dtype)
    data = groups.fold(_UFUNCS[reducer], terms.data, neutral(reducer, dtype))
    if dtype not in FLOATS or reducer in ("min", "max"):
        slack = groups.worst(terms.slack)
        return Value(data, np.where(np.isfinite(data) | (slack == np.inf), slack, 0))
    slack = (_slack_of_sum if reducer == "+" else _slack_of_product)(groups, terms, data, dtype)
    has_nan = groups.total(np.isnan(terms.data) & (terms.slack == 0)) > 0
    return rounded(data, np.where(has_nan, 0, slack), dtype)


def _slack_of_sum(groups, terms, data, dtype):
    finite = np.where(np.isfinite(terms.data), terms.data, 0)
    mass, slack = groups.total(np.abs(finite)), groups.total(terms.slack)
    # Every partial sum is exact if all terms are multiples of a unit that is large enough.
    unit = np.ldexp(float(LIMITS[dtype].eps), np.frexp(mass)[1])
    units = finite / unit[groups.places]
    is_off = (units != np.rint(units)) | (units == 0) & (finite != 0)
    is_exact = (groups.total(is_off) == 0) & (slack == 0)
    slack = np.where(is_exact, 0, slack + groups.total(finite != 0) * ulp(mass + slack, dtype))
    cannot_overflow = mass + slack < float(LIMITS[dtype].max) / 2
    return unless(cannot_overflow, np.where(np.isfinite(data), slack, 0))


def _slack_of_product(groups, terms, data, dtype):
    size = np.where(terms.data == 0, 1, np.abs(terms.data))
    stays_normal = groups.total(np.abs(np.log2(size))) < LIMITS[dtype].maxexp - 8
    shares = np.where(terms.slack == 0, 0, terms.slack / np.abs(terms.data))
    shares += np.where(np.frexp(size)[0] == 0.5, 0, float(LIMITS[dtype].eps))
    share = groups.total(shares)
    return unless(stays_normal & (share < 0.1), 2 * share * np.abs(data))


def _logsumexp(groups, terms, dtype):
    top, worst = groups.fold(np.maximum, terms.data, -np.inf), groups.worst(terms.slack)
    shift = np.where(np.isfinite(top), top, 0)
    data = shift + np.log(groups.total(np.exp(terms.data - shift[groups.places])))
    slack = worst + ulp(4 * np.abs(data) + 32 + groups.total(None), dtype)
    return rounded(data, np.where(np.isfinite(top), slack, unless(worst < np.inf)), dtype)


def position(reducer, groups, terms, indices):
    """The first index at each group's extreme. It is open if rounding could pick another."""
    data, slack, places = terms.data, terms.slack, groups.places
    dtype = "double" if data.dtype.kind == "f" else data.dtype.name
    best = groups.fold(_UFUNCS[reducer[3:]], data, neutral(reducer[3:], dtype))[places]
    last = np.iinfo(np.int64).max
    first = groups.fold(np.minimum, np.where((data == best) | (data != data), indices, last), last)
    worst = groups.worst(slack)
    is_sure = worst == 0
    if dtype == "double":
        rivals = groups.total(np.abs(data - best) <= 2 * worst[places])
        is_sure |= (rivals <= 1) & (worst < np.inf)
    return Value(np.where(first == last, 0, first), unless(is_sure))

"""The builtins, with the slack of their results."""

import numpy as np

from tests.builtin_truths import TRUTHS
from tests.fuzz.values import LIMITS, Value, all_exact, nearest, rounded, stepped, ulp, unless

ULPS = 16  # above the errors in docs/performance.md and in CUDA's manual
_SEE_THE_SIGN_OF_ZERO = {"copysign", "atan2", "pow", "rsqrt", "rcbrt", "tgamma"}


def call(name, values, dtype):
    truth = TRUTHS[name]
    if truth.kind == "step":
        result = stepped(truth.array, values[0])
        crosses_zero = name == "logb" and values[0].slack > np.abs(values[0].data) / 2
        return Value(result.data, unless(~np.asarray(crosses_zero), result.slack))
    if truth.kind == "exact":
        width = np.float32 if dtype == "float" else np.float64
        data = truth.array(*[np.asarray(x.data, width) for x in values])
        result = Value(nearest(data, dtype), unless(all_exact(values)))
    else:
        result = _approximate(name, values, dtype)
    for value in values if name in _SEE_THE_SIGN_OF_ZERO else ():
        is_clear = value.has_signs | (value.data != 0)
        result = Value(result.data, unless(is_clear, result.slack))
    return result


def _approximate(name, values, dtype):
    function, args = TRUTHS[name].array, [value.data for value in values]
    data = function(*args)
    size = np.maximum(np.abs(data), 1)
    own = ULPS * ulp(data, dtype) + float(LIMITS[dtype].tiny) * (name not in ("sqrt", "fdim"))
    if TRUTHS[name].kind == "rough":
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
    if TRUTHS[name].kind == "rough":
        is_pole = name == "tgamma" and ~np.isfinite(data)
        is_far = (np.abs(args[0]) > 25) | (np.abs(args[0]) < 1e-300) & (args[0] != 0)
        slack = unless(~(is_far | is_pole), slack)
    if name == "pow":  # a negative base has a power only at whole exponents
        slack = unless((args[0] > values[0].slack) | (values[1].slack == 0), slack)
    return rounded(data, slack, dtype)

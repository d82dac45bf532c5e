"""Element types and the rules that combine them, as docs/language.md states them."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
SHORT_FLOATS = ("half", "bfloat16")
FLOATS = ("float", "double", *SHORT_FLOATS)
NUMPY = {name: np.dtype(name) for name in ("bool", *INTEGERS, "half", "double")}
NUMPY |= {"float": np.dtype("float32"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


class Refused(Exception):
    """The documents say that the compiler refuses this."""


class Unclear(Exception):
    """The documents leave the outcome open, so the fuzzer draws something else."""


class Type(NamedTuple):
    """`is_free` marks what is made of literals, sizes and indices. `literal` is an integer's."""

    dtype: str
    is_free: bool = False
    literal: int | None = None


def fits(number, dtype):
    if dtype not in INTEGERS:
        return dtype != "bool" or number in (0, 1)
    return np.iinfo(NUMPY[dtype]).min <= number <= np.iinfo(NUMPY[dtype]).max


def as_read(dtype):
    return "float" if dtype in SHORT_FLOATS else dtype


def in_arithmetic(dtype):
    return "int32" if NUMPY[dtype].itemsize < 4 else dtype


def as_float(dtype, real):
    return dtype if dtype in FLOATS else real


def wider(a, b):
    if a == b or "bool" in (a, b):
        return b if a == "bool" else a
    if a in FLOATS or b in FLOATS:
        return "double" if "double" in (a, b) else "float"
    both = np.promote_types(NUMPY[a], NUMPY[b])
    if both.kind == "f":
        raise Refused("uint64 beside a signed type")
    return both.name


def common(types):
    """The dtype in which operands meet."""
    dtype = "bool"
    for each in sorted(types, key=lambda x: (x.dtype not in FLOATS, x.literal is not None)):
        adapts = dtype in ("uint32", "uint64") and each.literal is not None
        if not (adapts and fits(each.literal, dtype)):
            dtype = wider(dtype, each.dtype)
    return dtype


def can_store(value, dtype):
    if value.literal is not None and fits(value.literal, dtype):
        return True
    try:
        return wider(value.dtype, as_read(dtype)) == as_read(dtype)
    except Refused:
        return False

"""Conversions between float and the bits of a half or a bfloat16, with no library call."""

from __future__ import annotations

import struct

from tcsched.codegen.llvm.ir import Value
from tcsched.expr.types import BFLOAT16, DType
from tcsched.hardware.cpu import Processor

_REBIAS = 127 - 15 << 23  # from a half's exponent to a float's
_LEAST_NORMAL = 127 - 14 << 23  # of a half, as the bits of a float
_INFINITY = 0xFF << 23


def bits_of(value: float, dtype: DType) -> int:
    """The bits of a value that `dtype` holds exactly, as a signed integer."""
    packed = struct.pack("<f", value)[2:] if dtype is BFLOAT16 else struct.pack("<e", value)
    return int.from_bytes(packed, "little", signed=True)


def widen(bits: Value, dtype: DType, target: Processor) -> Value:
    if dtype is BFLOAT16:
        return (bits.convert("zext", "i32") << 16).convert("bitcast", "float")
    if target.converts_halves:
        return bits.convert("bitcast", "half").convert("fpext", "float")
    word = bits.convert("zext", "i32")
    size = word & 0x7FFF
    normal = (size << 13) + _REBIAS
    # Not by way of a subnormal float, which is slow, and zero if the process flushes those.
    small = (size.convert("sitofp", "float") * 2.0**-24).convert("bitcast", "i32")
    wide = (size < 0x400).select(small, (size < 0x7C00).select(normal, normal | _INFINITY))
    return (wide | (word ^ size) << 16).convert("bitcast", "float")


def narrow(value: Value, dtype: DType, target: Processor) -> Value:
    """A float or a double, rounded once to nearest even."""
    if value.type.scalar == "double":
        value = _to_odd_float(value)
    word = value.convert("bitcast", "i32")
    if dtype is BFLOAT16:
        quiet = word >> 16 | 0x40  # rounding could carry a NaN's payload into its sign
        short = value.compare("uno", value).select(quiet, _shifted_to_even(word, 16))
        return short.convert("trunc", "i16")
    if target.converts_halves:
        return value.convert("fptrunc", "half").convert("bitcast", "i16")
    size = word & 0x7FFFFFFF
    normal = _shifted_to_even(size - _REBIAS, 13).intrinsic("smin", 0x7C00)
    # Floats from 0.5 to 1 are as far apart as subnormal halves, so the addition rounds.
    small = (size.convert("bitcast", "float") + 0.5).convert("bitcast", "i32") & 0x7FF
    short = (size < _LEAST_NORMAL).select(small, (size > _INFINITY).select(0x7E00, normal))
    return (short | word >> 16 & 0x8000).convert("trunc", "i16")


def _shifted_to_even(word: Value, places: int) -> Value:
    return word + (word >> places & 1) + ((1 << places - 1) - 1) >> places


def _to_odd_float(value: Value) -> Value:
    """An inexact result gets an odd last bit, so that it cannot pass for a tie later."""
    near = value.convert("fptrunc", "float")
    back, word = near.convert("fpext", "double"), near.convert("bitcast", "i32")
    toward_zero = (back.intrinsic("fabs") > value.intrinsic("fabs")).select(word - 1, word)
    return back.compare("one", value).select(toward_zero | 1, word).convert("bitcast", "float")

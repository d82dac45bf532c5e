"""Element types and the rules that combine them."""

from __future__ import annotations

import math
from collections.abc import Callable
from ctypes import c_float
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from tcsched.errors import SourceError, suggestion


class DType(Enum):
    """An element type. Its `kind` is b, i, u or f, as in NumPy (whose bfloat16 has kind V)."""

    BOOL = ("bool", "b", 8)
    INT8 = ("int8", "i", 8)
    INT16 = ("int16", "i", 16)
    INT32 = ("int32", "i", 32)
    INT64 = ("int64", "i", 64)
    UINT8 = ("uint8", "u", 8)
    UINT16 = ("uint16", "u", 16)
    UINT32 = ("uint32", "u", 32)
    UINT64 = ("uint64", "u", 64)
    # For storage only: nothing is computed in them, and they convert only to and from floats.
    FLOAT16 = ("float16", "f", 16)
    BFLOAT16 = ("bfloat16", "f", 16)
    FLOAT32 = ("float32", "f", 32)
    FLOAT64 = ("float64", "f", 64)
    # Loop variables, sizes and subscripts: exact integers that never wrap and are never stored.
    INDEX = ("index", "i", 64)

    def __init__(self, label: str, kind: str, bits: int) -> None:
        self.label = label
        self.kind = kind
        self.bits = bits
        self.size = bits // 8
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        self.is_short_float = self.is_float and bits == 16
        half = 1 << bits - 1
        ends = {"b": (0, 1), "i": (-half, half - 1), "u": (0, 2 * half - 1)}
        self.limits: tuple[float, float] = ends.get(kind, (-math.inf, math.inf))

    __hash__ = object.__hash__  # Enum's own is written in Python, and every node hashes a type

    def __str__(self) -> str:
        names = {"float16": "half", "float32": "float", "float64": "double"}
        return names.get(self.label, self.label)

    def __repr__(self) -> str:
        return self.label

    @property
    @cache  # cached_property takes a lock, which a forked child may find held
    def numpy(self) -> np.dtype[Any]:
        if self is BFLOAT16:
            import ml_dtypes

            dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return dtype
        return np.dtype("int64" if self is INDEX else self.label)

    @property
    def widened(self) -> DType:
        """The type of an element once it is read."""
        return FLOAT32 if self.is_short_float else self

    def holds(self, value: float) -> bool:
        """Whether a number lies between the least value and the greatest."""
        least, greatest = self.limits
        return least <= value <= greatest


BOOL, INDEX = DType.BOOL, DType.INDEX
INT32, INT64 = DType.INT32, DType.INT64
FLOAT16, BFLOAT16 = DType.FLOAT16, DType.BFLOAT16
FLOAT32, FLOAT64 = DType.FLOAT32, DType.FLOAT64

ELEMENT_TYPES = {dtype.label: dtype for dtype in DType if dtype is not INDEX} | {
    "int": INT32,
    "byte": DType.UINT8,
    "half": FLOAT16,
    "float": FLOAT32,
    "double": FLOAT64,
}


def as_dtype(spec: Any) -> DType:
    """The type that a TC name or a NumPy type stands for."""
    if isinstance(spec, DType):
        return spec
    try:
        name = np.dtype(spec).name if isinstance(spec, np.dtype | type) else str(spec)
    except TypeError:  # an abstract type, such as np.floating
        name = spec.__name__
    if name not in ELEMENT_TYPES:
        raise SourceError(f"{name!r} is not an element type{suggestion(name, ELEMENT_TYPES)}")
    return ELEMENT_TYPES[name]


def promote(a: DType, b: DType) -> DType | None:
    """The type in which two operands meet, or None if there is none (uint64 and a signed type)."""
    if a is b:
        return a
    a, b = (INT32 if dtype is INDEX else dtype for dtype in (a, b))
    if BOOL in (a, b):
        return b if a is BOOL else a
    if a.is_short_float and b.is_short_float:
        return FLOAT32
    if a.kind == b.kind:
        return a if a.bits >= b.bits else b
    if a.is_float or b.is_float:
        return a if a.is_float else b
    signed, unsigned = (a, b) if a.kind == "i" else (b, a)
    return ELEMENT_TYPES.get(f"int{max(signed.bits, 2 * unsigned.bits)}")


def arithmetic_type(dtype: DType) -> DType:
    """C's integer promotion, and float32 for a 16-bit float."""
    return INT32 if dtype.bits < 32 and not dtype.is_float else dtype.widened


def is_lossless(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    if "bfloat16" in (source.name, target.name):  # it holds 8 bits, with the range of a float
        widens = target.kind == "f" and target.itemsize >= 4
        return source == target or source.itemsize == 1 or widens
    if source.kind in "iu" and target.kind == "f":
        return source.itemsize < target.itemsize  # NumPy calls int64 to float64 safe
    return bool(np.can_cast(source, target, "safe"))


def round_short(value: float, dtype: DType) -> float:
    """The 16-bit float nearest to `value`; a tie goes to the even one."""
    if not math.isfinite(value):
        return value
    digits, top = (11, 16) if dtype is FLOAT16 else (8, 128)
    unit = 2.0 ** (max(math.frexp(value)[1], 3 - top) - digits)
    size = round(abs(value) / unit) * unit
    return math.copysign(size if size < 2.0**top else math.inf, value)


@cache
def fitting(dtype: DType) -> Callable[[Any], Any]:
    """The function that rounds or wraps a number to `dtype`."""
    if dtype.is_short_float:
        return lambda value: round_short(float(value), dtype)
    if dtype.is_float:
        return (lambda value: c_float(value).value) if dtype is FLOAT32 else float
    if dtype in (BOOL, INDEX):
        return bool if dtype is BOOL else int
    least, period = int(dtype.limits[0]), 1 << dtype.bits
    return lambda value: (int(value) - least) % period + least

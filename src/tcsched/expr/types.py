"""Element types and the rules that combine them."""

from __future__ import annotations

import math
from enum import Enum
from typing import Any

import numpy as np

from tcsched.errors import SourceError, suggestion


class DType(Enum):
    """An element type. Its `kind` is NumPy's letter: b, i, u or f."""

    BOOL = ("bool", "b", 8)
    INT8 = ("int8", "i", 8)
    INT16 = ("int16", "i", 16)
    INT32 = ("int32", "i", 32)
    INT64 = ("int64", "i", 64)
    UINT8 = ("uint8", "u", 8)
    UINT16 = ("uint16", "u", 16)
    UINT32 = ("uint32", "u", 32)
    UINT64 = ("uint64", "u", 64)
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
        self.numpy: np.dtype[Any] = np.dtype("int64" if label == "index" else label)

    __hash__ = object.__hash__  # Enum's own is written in Python, and every node hashes a type

    def __str__(self) -> str:
        return {"float32": "float", "float64": "double"}.get(self.label, self.label)

    def __repr__(self) -> str:
        return self.label

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -math.inf, math.inf
        if self.kind == "i":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self is BOOL else (1 << self.bits) - 1


BOOL, INDEX = DType.BOOL, DType.INDEX
INT32, INT64 = DType.INT32, DType.INT64
FLOAT32, FLOAT64 = DType.FLOAT32, DType.FLOAT64

ELEMENT_TYPES = {dtype.label: dtype for dtype in DType if dtype is not INDEX} | {
    "int": INT32,
    "byte": DType.UINT8,
    "float": FLOAT32,
    "double": FLOAT64,
}


def as_dtype(spec: Any) -> DType:
    """The type that a TC name or a NumPy type stands for."""
    if isinstance(spec, DType):
        return spec
    name = np.dtype(spec).name if isinstance(spec, np.dtype | type) else str(spec)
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
    if a.kind == b.kind:
        return a if a.bits >= b.bits else b
    if a.is_float or b.is_float:
        return a if a.is_float else b
    signed, unsigned = (a, b) if a.kind == "i" else (b, a)
    return ELEMENT_TYPES.get(f"int{max(signed.bits, 2 * unsigned.bits)}")


def arithmetic_type(dtype: DType) -> DType:
    """As in C, bool and integers under 32 bits count as int32 in arithmetic."""
    return INT32 if dtype.bits < 32 else dtype

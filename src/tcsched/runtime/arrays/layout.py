"""The layouts of NumPy arrays, and the allocation of results."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from tcsched.errors import ArgumentError
from tcsched.expr.types import FLOAT16, DType
from tcsched.runtime.arrays.arguments import Array, as_array

Arrays = tuple[Array, ...]
Shape = tuple[int, ...]

# An array's data pointer follows the object header. PyArray_DATA, which every extension
# inlines, makes that a part of NumPy's ABI.
DATA_OFFSET = object.__basicsize__

_ALIGNMENT, _ALIGN_FROM = 64, 64 << 10
# Python numbers that convert with no overflow, and for floats with at most one rounding.
_QUIET_RANGES = {dtype: (-(2**53), 2**53) if dtype.is_float else dtype.limits for dtype in DType}
_QUIET_RANGES[FLOAT16] = (-65504, 65504)

# The types other than ndarray that have a layout. `cpu.tensors` adds PyTorch's at the first tensor.
LAYOUT_OF: dict[type, Callable[[Any], Hashable]] = {int: type, float: type}


def layouts(values: Sequence[Any]) -> tuple[Hashable, ...]:
    """Each value's shape, strides and type, as a key. None means that it is examined each time."""
    found: list[Hashable] = []
    for value in values:  # faster than a comprehension, before Python 3.12
        if type(value) is ndarray:
            found.append((value.shape, value.strides, value.dtype))
        else:
            layout = LAYOUT_OF.get(type(value))
            found.append(layout and layout(value))
    return tuple(found)


def row_major(shape: Shape) -> Shape:
    return tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


def span_of(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Where an array's bytes start and stop, from the address of its first element."""
    if 0 in shape:
        return 0, 0
    reach = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
    return sum(min(x, 0) for x in reach), sum(max(x, 0) for x in reach) + itemsize


def element_strides(array: Array) -> Shape:
    return tuple([stride // array.itemsize for stride in array.strides])


def same_addresses(shape: Shape, a: Shape, b: Shape) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in shape or all(
        x == y or extent == 1 for extent, x, y in zip(shape, a, b, strict=True)
    )


def whole_elements(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether strides in bytes step by whole elements. Those of a field of records may not."""
    steps = zip(shape, strides, strict=True)
    return 0 in shape or not any(stride % itemsize for extent, stride in steps if extent > 1)


def addressable(array: Array) -> Array:
    """The array, or a copy if its strides are not whole elements."""
    return array if whole_elements(array.shape, array.strides, array.itemsize) else array.copy()


def as_input(value: Any, name: str, dtype: DType) -> Array:
    """`value` as an array of `dtype`."""
    kind = type(value)
    if kind is float or kind is int:
        least, greatest = _QUIET_RANGES[dtype]
        if least <= value <= greatest and (kind is int or dtype.is_float):
            return np.array(value, dtype.numpy)  # several times quicker than the general way
    return as_array(value, name, dtype)


def stand_in(value: Any, name: str, dtype: DType) -> Any:
    """For a shape, an array of that shape that takes no memory. Anything else stays as it is."""
    if not isinstance(value, tuple):
        return value
    try:
        return np.broadcast_to(np.zeros((), dtype.numpy), value)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"the tuple for {name!r} is not a shape: {error}") from None


def allocator(name: str, shape: Shape, dtype: np.dtype[Any]) -> Callable[[], Array]:
    """A function that makes row-major arrays with any contents."""
    size = math.prod(shape) * dtype.itemsize
    if 0 < size < _ALIGN_FROM:
        return partial(np.empty, shape, dtype)

    def allocate() -> Array:
        try:
            if not size:
                return np.empty(shape, dtype)
            # A vector store that straddles two cache lines costs as much as two.
            block = np.empty(min(size + _ALIGNMENT, sys.maxsize), np.uint8)
        except (ValueError, MemoryError):
            raise MemoryError(f"cannot allocate {name!r}, {dtype} of shape {shape}") from None
        address = ctypes.c_size_t.from_address(id(block) + DATA_OFFSET).value
        return ndarray(shape, dtype, block, -address % _ALIGNMENT)

    return allocate

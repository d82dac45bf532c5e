"""Single arguments as NumPy arrays: converting inputs and checking outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError, warn_user
from tcsched.expr.nodes import Buffer
from tcsched.expr.types import DType, is_lossless
from tcsched.runtime.arrays.foreign import host_view, is_instance
from tcsched.runtime.arrays.overlap import addresses_meet, may_overlap

Array = np.ndarray[Any, np.dtype[Any]]


def output_view(value: Any, subject: str) -> Array:
    array = None if _is_masked(value) else host_view(value, subject, to_write=True)
    if array is None:
        kinds = "a NumPy array, a tensor, or an array with DLPack or the buffer protocol"
        raise ArgumentError(f"{subject} must be {kinds}, not {type(value).__name__}")
    return array


def checked_output(buffer: Buffer, value: Any, shape: tuple[int, ...]) -> Array:
    subject = f"output {buffer.name!r}"
    array = output_view(value, subject)
    if array.dtype != buffer.dtype.numpy:
        raise ArgumentError(f"{subject} must have dtype {buffer.dtype.numpy}, not {array.dtype}")
    if array.shape != shape:
        raise ArgumentError(f"{subject} must have shape {shape}, not {array.shape}")
    if not array.flags.forc and _overlaps_itself(array):
        raise ArgumentError(f"{subject} overlaps itself: its strides are {array.strides}")
    if not array.flags.writeable:
        raise ArgumentError(f"{subject} is read-only")
    return array


def _overlaps_itself(array: Array) -> bool:
    """Two elements first differ along some axis; by translation, one of them is at 0 there."""
    view = array
    while view.ndim and view.size:
        if addresses_meet(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False


def unaliased(inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    """The inputs, with a copy in place of each one that may overlap an output."""
    return [
        array.copy(order="K") if any(may_overlap(array, out) for out in outputs) else array
        for array in inputs
    ]


def _is_masked(value: Any) -> bool:
    return is_instance(value, "numpy.ma", "MaskedArray")


def as_array(value: Any, name: str, dtype: DType) -> Array:
    """`value` as an array of `dtype`: itself if it is one, with a warning if it may change."""
    wanted = dtype.numpy
    if type(value) is np.ndarray and value.dtype == wanted:
        return value
    if _is_masked(value):
        raise ArgumentError(f"{name!r} is a masked array; pass its .filled(value) instead")
    if isinstance(value, int) and value.bit_length() > 63:
        value = _huge(value, name, dtype)
    view = host_view(value, repr(name))
    try:
        array = np.asarray(value) if view is None else view
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name!r} cannot be read as an array: {error}") from None
    is_typed = isinstance(value, np.generic) or not isinstance(value, int | float | list | tuple)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        found = f"dtype {array.dtype}" if view is not None or array.ndim else type(value).__name__
        raise ArgumentError(f"{name!r} must be an array of real numbers, not {found}")
    with np.errstate(all="ignore"):
        converted = array.astype(wanted, copy=False)
    if is_typed and not is_lossless(array.dtype, wanted):
        warn_user(
            f"{name!r} is converted from {array.dtype.name} to {wanted}, which can lose information"
        )
    elif not is_typed and not dtype.is_float and not np.array_equal(array, converted):
        warn_user(f"{name!r} is converted to {wanted}, which cannot hold its value")
    return converted


def _huge(value: int, name: str, dtype: DType) -> int | float:
    """A Python integer beyond int64, as a number that NumPy takes."""
    if dtype.is_float and value.bit_length() < 1024:
        return float(value)
    if -(1 << 63) <= value < 1 << 64:
        return value
    raise ArgumentError(
        f"{name!r} is an integer of {value.bit_length()} bits, too large for {dtype}"
    )

"""`tc.einsum`: checks NumPy's arguments, and calls the def that frontend/einsum.py writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.frontend.einsum import Operand, TypeOptions, element_type, from_sublists, source_for
from tcsched.op import Op
from tcsched.ops.generated import checked_once, operator_for
from tcsched.runtime.arrays.foreign import device_name, host_view, is_tensor
from tcsched.runtime.arrays.tracing import is_compiling

_MAX_OPERANDS = 64
_ORDERS = ("K", "C", "F", "A")
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    casting: str = "safe",
    order: str | None = "K",
    optimize: Any = True,
    **choices: Any,
) -> Any:
    """`numpy.einsum` on any kind of array, as one compiled operator with gradients.

    Operands are contracted in pairs, in a cheap order, whatever `optimize` says. `choices` are
    keywords of an operator's call, such as `target`.
    """
    if isinstance(subscripts, bytes):
        subscripts = subscripts.decode(errors="replace")
    if not isinstance(subscripts, str):
        subscripts, operands = from_sublists((subscripts, *operands))
    if not 0 < len(operands) <= _MAX_OPERANDS:
        raise ArgumentError(f"einsum takes 1 to {_MAX_OPERANDS} operands, got {len(operands)}")
    if "outputs" in choices:
        raise ArgumentError("einsum writes into out=, not outputs=")
    if order is not None and (not isinstance(order, str) or order.upper() not in _ORDERS):
        raise ArgumentError(f"order= is one of {', '.join(map(repr, _ORDERS))}, not {order!r}")
    if not isinstance(casting, str) or casting not in _CASTINGS:
        raise ArgumentError(f"casting= is one of {', '.join(map(repr, _CASTINGS))}")
    # A column-major result is a row-major one with its dimensions reversed.
    transposed = order != "K" and out is None and _wants_columns(order, operands)
    if is_compiling():
        described = tuple([_traced(x, has_order=len(operands) > 2) for x in operands])
        wanted, stored = dtype, None if out is None else out.dtype
    else:
        described = ()
        for n, x in enumerate(operands):
            array = x if type(x) is np.ndarray else _array(x, f"operand {n}")
            described += ((array.shape, array.dtype),)
        wanted = None if dtype is None else element_type(dtype, "dtype=").label
        stored = None if out is None else _array(out, "out=").dtype
    op = _operator(subscripts, described, (wanted, stored, casting), transposed)
    result = op(*operands, outputs=out, **choices)
    if transposed and len(result.shape) > 1:
        return _transposed(result)
    return result[()] if out is None and type(result) is np.ndarray and not result.ndim else result


def _wants_columns(order: str | None, operands: Sequence[Any]) -> bool:
    if order in ("A", "a"):
        return all(_is_column_major(x, f"operand {n}") for n, x in enumerate(operands))
    return order in ("F", "f")


def _is_column_major(value: Any, subject: str) -> bool:
    if isinstance(value, int | float):
        return True
    if is_tensor(array := _array(value, subject)):
        return bool(_transposed(array).is_contiguous())
    return bool((array if isinstance(array, np.ndarray) else array.outline()).flags.f_contiguous)


def _transposed(array: Any) -> Any:
    if is_tensor(array):
        return array.permute(tuple(range(array.ndim))[::-1])
    if hasattr(array, "transpose"):
        return array.transpose()
    return replace(array, shape=array.shape[::-1], strides=array.strides[::-1])  # a DeviceArray


def _traced(value: Any, *, has_order: bool) -> Operand:
    """With no order to choose, only broadcasting matters, so the shapes can stay symbolic."""
    if isinstance(value, int | float):
        return (), "float64" if isinstance(value, float) else "int64"
    return tuple([index(n) if has_order else 1 if n == 1 else 2 for n in value.shape]), value.dtype


def _array(value: Any, subject: str) -> Any:
    """An array of NumPy's or PyTorch's, or a DeviceArray."""
    if type(value) is not np.ndarray and not is_tensor(value):
        if device_name(value) != "cpu":
            from tcsched.runtime.cuda.arrays import describe

            value = describe(value)
        else:
            view = host_view(value, subject)
            try:
                value = np.asarray(value) if view is None else view
            except (RuntimeError, TypeError, ValueError) as error:
                raise ArgumentError(f"{subject} is not an array: {error}") from None
    return value


@checked_once
def _operator(
    subscripts: str, operands: tuple[Operand, ...], types: TypeOptions, transposed: bool
) -> Op:
    return operator_for(source_for(subscripts, operands, types, transposed))

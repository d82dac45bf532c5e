"""NumPy views of other libraries' arrays: PyTorch tensors, DLPack and the buffer protocol."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.expr.types import ELEMENT_TYPES

SIMULATOR = -1  # the GPU simulator's number as a device

_DLPACK_HOST = (1, 3, 11)  # kDLCPU, and the pinned memory of kDLCUDAHost and kDLROCMHost
_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_instance(value: Any, module: str, name: str) -> bool:
    """Whoever has such a value has imported its module. Another thread may be halfway through."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def device_name(value: Any) -> str:
    """Where an array lives: "cpu", or a name such as "cuda:0"."""
    if isinstance(value, np.ndarray | int | float | type):
        return "cpu"
    if is_tensor(value):
        return str(value.device)
    if hasattr(type(value), "__dlpack_device__"):
        try:
            kind, number = map(int, value.__dlpack_device__())
        except _REFUSALS as error:
            raise ArgumentError(f"a {type(value).__name__} names no device: {error}") from None
        if kind in _DLPACK_CUDA:
            return "cuda-sim" if number == SIMULATOR else f"cuda:{number}"
        return "cpu" if kind in _DLPACK_HOST else f"DLPack device type {kind}"
    if is_instance(value, "torch.fx", "Proxy"):  # which has every attribute
        raise ArgumentError(
            "torch.fx.symbolic_trace cannot see into an operator; use torch.compile or "
            "torch.export, or call it in a function marked with torch.fx.wrap"
        )
    return "cuda" if hasattr(value, "__cuda_array_interface__") else "cpu"


def host_view(value: Any, subject: str, *, to_write: bool = False) -> np.ndarray | None:
    """A view of the memory of an array of any kind, or None if `value` shares none."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, int | float | list | tuple | str | np.generic):
        return None
    if (device := device_name(value)) != "cpu":
        raise ArgumentError(f"{subject} is on {device}, but this call runs on the CPU")
    if is_tensor(value):
        return _tensor_view(value, subject)
    if hasattr(type(value), "__dlpack__"):
        try:
            # Unless it is told not to, an exporter may give a copy, where a result would be lost.
            return np.from_dlpack(value, copy=False if to_write else None)
        except _REFUSALS as error:
            if to_write:
                message = f"{subject} cannot be written in place through DLPack 1.0: {error}"
                raise ArgumentError(message) from None
            if hasattr(value, "__array__"):  # the way of bfloat16, which NumPy's DLPack lacks
                return None
            raise ArgumentError(f"{subject} cannot be read through DLPack: {error}") from None
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return None
    except (BufferError, ValueError) as error:
        raise ArgumentError(f"{subject} cannot be read as a buffer: {error}") from None


class _Exported:
    """Keeps a tensor alive for its view. `Tensor.numpy` would forbid resizing it ever after."""

    def __init__(self, tensor: Any) -> None:
        size = tensor.element_size()
        self.base = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * size for stride in tensor.stride()]),
            "typestr": np.dtype(f"u{size}").str,
            "data": (tensor.data_ptr(), False),
        }


def _tensor_view(tensor: Any, subject: str) -> np.ndarray:
    if tensor.is_nested or tensor.layout is not sys.modules["torch"].strided:
        found = "nested" if tensor.is_nested else tensor.layout
        raise ArgumentError(f"{subject} must be a dense tensor, not {found}")
    label = str(tensor.dtype).removeprefix("torch.")
    if label not in ELEMENT_TYPES:
        raise ArgumentError(f"{subject} must be an array of real numbers, not dtype {label}")
    dtype = ELEMENT_TYPES[label].numpy
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    if tensor.is_neg():  # a lazy negation, which only a copy can undo
        view = _tensor_view(tensor.detach().resolve_neg(), subject)
        view.flags.writeable = False
        return view
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + 1 + sum((extent - 1) * stride for extent, stride in steps)
    try:
        held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    except RuntimeError:
        held = 0
    if held < end * dtype.itemsize:
        raise ArgumentError(f"{subject} is a {type(tensor).__name__} with no memory for its values")
    return np.asarray(_Exported(tensor)).view(dtype)

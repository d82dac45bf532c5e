"""Reads where and how the arrays of other libraries lie in device memory, with no copy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tcsched.codegen.cuda.abi import ALIGNMENT
from tcsched.errors import ArgumentError
from tcsched.expr.types import ELEMENT_TYPES
from tcsched.runtime.arrays.foreign import host_view
from tcsched.runtime.arrays.layout import Shape, row_major
from tcsched.runtime.cuda import dlpack
from tcsched.runtime.cuda.device_array import DeviceArray
from tcsched.runtime.cuda.devices import (
    current_device,
    device_at,
    device_name,
    pycuda_driver,
)

_Describer = Callable[[Any], DeviceArray | None]
_Inspector = Callable[[Any], tuple[object, int]]


def describe(value: Any) -> DeviceArray | None:
    """A view of a device array of any kind, or None for whatever is not on a CUDA device."""
    array = _readers(value.__class__)[0](value)
    if array is not None and 0 not in array.shape:
        if not array.address:
            raise ArgumentError(f"a {type(value).__name__} has no memory for its values")
        if array.address % array.dtype.itemsize:
            raise ArgumentError(f"a device array of {array.dtype} is not aligned to its elements")
    return array


def inspect(values: Sequence[Any]) -> tuple[Hashable, list[int]]:
    """All that a call's checks and its choice of code depend on, and each device address.

    This runs on every call, so it checks nothing itself.
    """
    keys, addresses = [], []
    for value in values:
        key, address = _readers(value.__class__)[1](value)
        keys.append(key)
        addresses.append(address)
    return tuple(keys), addresses


def device_of(values: Iterable[Any]) -> int | None:
    """The one device of those values that are on one."""
    devices = sorted({array.device for array in map(describe, values) if array is not None})
    if len(devices) > 1:
        found = " and ".join(map(device_name, devices))
        raise ArgumentError(f"the arrays of a call must be on one device, but are on {found}")
    return devices[0] if devices else None


@lru_cache(maxsize=256)
def _readers(kind: type) -> tuple[_Describer, _Inspector]:
    def is_a(module: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(module), name, ()))

    if issubclass(kind, int | float | np.generic):
        return _on_host, lambda value: (kind, 0)
    if issubclass(kind, np.ndarray):
        return _on_host, lambda value: ((kind, value.shape, value.strides, value.dtype), 0)
    if kind is DeviceArray:
        return lambda value: value, _inspect_any
    if is_a("torch", "Tensor"):
        return _describe_torch, _inspect_torch
    if is_a("cupy", "ndarray"):
        return _describe_cupy, _inspect_cupy
    if is_a("pycuda.gpuarray", "GPUArray"):
        return _describe_pycuda, _inspect_pycuda
    return _describe_by_protocol, _inspect_any


def _on_host(value: Any) -> None:
    return None


def _inspect_any(value: Any) -> tuple[object, int]:
    if (array := describe(value)) is not None:
        layout = (array.shape, array.strides, array.dtype, array.address % ALIGNMENT)
        return (type(value), array.library, array.device, array.writable, layout), array.address
    try:
        view = host_view(value, "an array")
        view = np.asarray(value) if view is None else view
    except (ArgumentError, ValueError, TypeError, RuntimeError):
        return type(value), 0  # the call will say what is wrong with it
    return (type(value), view.shape, view.strides, view.dtype), 0


def _inspect_torch(tensor: Any) -> tuple[object, int]:
    try:
        address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
    except RuntimeError:
        return _inspect_any(tensor)
    offset = address % ALIGNMENT if address else None
    return (tensor.device, shape, strides, tensor.dtype, offset, tensor.is_neg()), address


def _describe_torch(tensor: Any) -> DeviceArray | None:
    if not tensor.is_cuda:
        return None
    torch = sys.modules["torch"]
    if tensor.is_nested or tensor.layout is not torch.strided:
        found = "nested" if tensor.is_nested else tensor.layout
        raise ArgumentError(f"a tensor must be dense, not {found}")
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    dtype = _named_type(str(tensor.dtype).removeprefix("torch."))
    device = tensor.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)
    shape, strides, writable = tuple(tensor.shape), tensor.stride(), not tensor.is_neg()
    return DeviceArray(address, shape, strides, dtype, device, "torch", tensor, stream, writable)


def _inspect_cupy(array: Any) -> tuple[object, int]:
    data = array.data
    key = ("cupy", data.device_id, array.shape, array.strides, array.dtype, data.ptr % ALIGNMENT)
    return key, data.ptr


def _describe_cupy(array: Any) -> DeviceArray:
    dtype, device = _element_type(array.dtype), array.data.device_id
    stream = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    strides = _in_elements(array.shape, array.strides, dtype)
    return DeviceArray(array.data.ptr, array.shape, strides, dtype, device, "cupy", array, stream)


def _inspect_pycuda(array: Any) -> tuple[object, int]:
    address = int(array.gpudata) if array.size else 0
    layout = (array.shape, array.strides, array.dtype, address % ALIGNMENT)
    return (pycuda_driver(), array.allocator, layout), address


def _describe_pycuda(array: Any) -> DeviceArray:
    address, dtype = _inspect_pycuda(array)[1], _element_type(array.dtype)
    strides = _in_elements(array.shape, array.strides, dtype)
    return DeviceArray(address, array.shape, strides, dtype, pycuda_driver().index, "pycuda", array)


def _describe_by_protocol(value: Any) -> DeviceArray | None:
    """Version 3 of the interface comes first, since only it names the producer's stream."""
    has_dlpack = hasattr(type(value), "__dlpack_device__")
    if has_dlpack and int(value.__dlpack_device__()[0]) not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return None
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError, ValueError) as error:
        if not has_dlpack:
            raise ArgumentError(f"a device array cannot be read: {error}") from None
        interface = None
    if has_dlpack and not (isinstance(interface, dict) and "stream" in interface):
        match interface:  # JAX says only here that its arrays must not be written
            case {"data": (_, True)}:
                return replace(_describe_dlpack(value), writable=False)
        return _describe_dlpack(value)
    try:
        return None if interface is None else _describe_interface(value, interface)
    except (KeyError, TypeError, ValueError) as error:
        raise ArgumentError(f"a __cuda_array_interface__ is malformed: {error!r}") from None


def _describe_interface(value: Any, interface: dict[str, Any]) -> DeviceArray:
    if interface.get("mask") is not None:
        raise ArgumentError("a device array has a mask; fill in its missing values first")
    shape, (address, read_only) = tuple(map(int, interface["shape"])), interface["data"]
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape}")
    is_bfloat = interface["typestr"] in ("<V2", "|V2")  # as PyTorch and ml_dtypes write it
    dtype = _named_type("bfloat16") if is_bfloat else _element_type(np.dtype(interface["typestr"]))
    steps = interface.get("strides")
    strides = row_major(shape) if steps is None else _in_elements(shape, steps, dtype)
    address = int(address or 0)
    device = device_at(address) if address else current_device()
    if device is None:
        raise ArgumentError(f"a {type(value).__name__} points to memory that no GPU has")
    stream = int(interface.get("stream") or 0)
    stream = 0 if stream == dlpack.LEGACY_STREAM else stream
    return DeviceArray(
        address, shape, strides, dtype, device, "interface", value, stream, not read_only
    )


def _describe_dlpack(value: Any) -> DeviceArray:
    capsule = dlpack.request(value)
    tensor, writable = dlpack.read(capsule)
    shape = tuple([tensor.shape[dim] for dim in range(tensor.ndim)])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    address, device = tensor.data + tensor.byte_offset, tensor.device_id
    owner = (value, capsule)
    return DeviceArray(
        address, shape, strides, tensor.dtype(), device, "dlpack", owner, 0, writable
    )


def _element_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _named_type(dtype.name if dtype.isnative else dtype.str)


def _named_type(label: str) -> np.dtype[Any]:
    if label not in ELEMENT_TYPES:
        raise ArgumentError(f"a device array must hold real numbers, not dtype {label}")
    return ELEMENT_TYPES[label].numpy


def _in_elements(shape: Shape, strides: Sequence[int], dtype: np.dtype[Any]) -> Shape:
    pairs = zip(shape, strides, strict=True)
    if any(extent > 1 and stride % dtype.itemsize for extent, stride in pairs):
        raise ArgumentError(
            f"a device array's strides, {tuple(strides)}, are not whole elements of {dtype}; "
            "pass a copy"
        )
    return tuple([int(stride) // dtype.itemsize for stride in strides])

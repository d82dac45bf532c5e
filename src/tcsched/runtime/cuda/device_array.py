"""An array in the memory of a device."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.layout import (
    Shape,
    addressable,
    allocator,
    element_strides,
    row_major,
    same_addresses,
    span_of,
)
from tcsched.runtime.cuda import dlpack
from tcsched.runtime.cuda.devices import driver_for, pycuda_driver
from tcsched.runtime.cuda.driver import Driver, Stream

# A view goes to the device with its gaps, unless they make it this many times larger.
_MAX_GAPS, _SMALL = 4, 1 << 16


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A view of another library's array, or, if `library` is "tcsched", an array of our own.

    `address` is that of element (0, ..., 0), and `strides` count elements. Work on the array is
    queued on `stream`. `owner` keeps the memory alive.
    """

    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    device: int
    library: str
    owner: Any = field(repr=False)
    stream: Stream = 0
    writable: bool = True

    @property
    def driver(self) -> Driver:
        driver: Driver = pycuda_driver() if self.library == "pycuda" else driver_for(self.device)
        return driver

    @property
    def is_row_major(self) -> bool:
        return same_addresses(self.shape, self.strides, row_major(self.shape))

    @property
    def span(self) -> tuple[int, int]:
        """From `address`, where the bytes of the elements start and where they stop."""
        return _span(self.shape, self.strides, self.dtype.itemsize)

    def get(self) -> Array:
        """A copy on the host."""
        start, stop = self.span
        block = allocator("the copy on the host", (stop - start,), np.dtype(np.uint8))()
        if block.size:
            self.driver.download(block.ctypes.data, self.address + start, block.size, self.stream)
        return np.ndarray(self.shape, self.dtype, block, -start, self._byte_strides())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the values, and not an address that may be freed."""
        return upload, (self.get(), self.device)

    def outline(self) -> Array:
        """A NumPy array at the same addresses, for NumPy's tests of overlap. Never read it."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        interface = self.__cuda_array_interface__ | {"typestr": f"=u{self.dtype.itemsize}"}
        holder = SimpleNamespace(__array_interface__=interface, array=self)
        return np.asarray(holder).view(self.dtype)

    def _byte_strides(self) -> Shape:
        return tuple([stride * self.dtype.itemsize for stride in self.strides])

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if self.is_row_major else self._byte_strides(),
            "typestr": self.dtype.str,
            "data": (0 if 0 in self.shape else self.address, not self.writable),
            "stream": self.stream or dlpack.LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device == (dlpack.CPU, 0) and copy is not False:
            return self.get().__dlpack__(max_version=max_version)
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can be shared where it is, or copied to the host")
        if copy:
            return upload(self.get(), self.device).__dlpack__(stream=stream)
        consumer = 0 if stream is None or stream == dlpack.LEGACY_STREAM else stream
        if consumer not in (self.stream, -1):
            self.driver.order(self.stream, consumer)
        return dlpack.export(
            self.outline().view(f"u{self.dtype.itemsize}"), self.dtype, self.device
        )


def _span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    return span_of(shape, tuple([stride * itemsize for stride in strides]), itemsize)


def empty(
    shape: Shape, dtype: np.dtype[Any], device: int, strides: Shape | None = None
) -> DeviceArray:
    """A new array with any contents."""
    strides = row_major(shape) if strides is None else strides
    start, stop = _span(shape, strides, dtype.itemsize)
    if start == stop:
        return DeviceArray(0, shape, strides, dtype, device, "tcsched", None)
    # An atomic update of a narrow element rewrites the 4 bytes around it.
    memory = driver_for(device).allocate((stop - start + 3) // 4 * 4, 0)
    return DeviceArray(memory.address - start, shape, strides, dtype, device, "tcsched", memory)


def upload(array: Array, device: int, *, dense: bool = False) -> DeviceArray:
    """A copy on the device. It is row-major if `dense`, and else has the same strides if it can."""
    array = addressable(array)
    start, stop = _span(array.shape, element_strides(array), array.itemsize)
    if dense or stop - start > max(_MAX_GAPS * math.prod(array.shape) * array.itemsize, _SMALL):
        array = np.asarray(array, order="C")
    copy = empty(array.shape, array.dtype, device, element_strides(array))
    start, stop = copy.span
    if start < stop:
        copy.driver.upload(copy.address + start, array.ctypes.data + start, stop - start, 0)
    return copy

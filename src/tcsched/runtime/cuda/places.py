"""The library that a call's arrays belong to: it gives the call its stream and its memory."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tcsched.runtime.arrays.layout import Shape
from tcsched.runtime.cuda.device_array import DeviceArray, empty
from tcsched.runtime.cuda.driver import Driver, Stream

# Gives a new row-major array with any contents, and its address.
Allocator = Callable[[], tuple[Any, int]]


@dataclass(frozen=True)
class Place:
    """Our own arrays, on the default stream. `wrap` turns one into the caller's kind."""

    driver: Driver
    device: int
    wrap: Callable[[DeviceArray], Any] | None = None

    library = "tcsched"

    def stream_getter(self) -> Callable[[], Stream]:
        return int

    def allocator(self, shape: Shape, dtype: np.dtype[Any]) -> Allocator:
        def allocate() -> tuple[Any, int]:
            array = empty(shape, dtype, self.device)
            return array, array.address

        return allocate

    def converted(self, array: DeviceArray, dtype: np.dtype[Any]) -> Any:
        """A row-major copy of an array of this library, or None if it has no way to make one."""
        return None


class TorchPlace(Place):
    library = "torch"

    def stream_getter(self) -> Callable[[], Stream]:
        # The public current_stream() takes several microseconds to make a Stream.
        return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, self.device)

    def allocator(self, shape: Shape, dtype: np.dtype[Any]) -> Allocator:
        torch = sys.modules["torch"]
        new, kind, device = (
            torch.empty,
            getattr(torch, dtype.name),
            torch.device("cuda", self.device),
        )

        def allocate() -> tuple[Any, int]:
            try:
                tensor = new(shape, dtype=kind, device=device)
            except torch.cuda.OutOfMemoryError as error:
                raise _also_memory_error(error) from None
            return tensor, tensor.data_ptr()

        return allocate

    def converted(self, array: DeviceArray, dtype: np.dtype[Any]) -> Any:
        copy = self.allocator(array.shape, dtype)()[0]
        return copy.copy_(array.owner.detach())


def _also_memory_error(error: Exception) -> Exception:
    """A library's own error, which its users catch, made a MemoryError as ours are."""
    members = {"__module__": "tcsched", "__reduce__": lambda _: (MemoryError, error.args)}
    both: type[Exception] = type("OutOfMemoryError", (type(error), MemoryError), members)
    return both(*error.args)


class CuPyPlace(Place):
    library = "cupy"

    def stream_getter(self) -> Callable[[], Stream]:
        current, device = sys.modules["cupy"].cuda.get_current_stream, self.device
        return lambda: current(device).ptr

    def allocator(self, shape: Shape, dtype: np.dtype[Any]) -> Allocator:
        cupy = sys.modules["cupy"]

        def allocate() -> tuple[Any, int]:
            with cupy.cuda.Device(self.device):
                array = cupy.empty(shape, dtype)
            return array, array.data.ptr

        return allocate

    def converted(self, array: DeviceArray, dtype: np.dtype[Any]) -> Any:
        with sys.modules["cupy"].cuda.Device(self.device):
            return array.owner.astype(dtype, order="C")


@dataclass(frozen=True)
class PyCudaPlace(Place):
    pool: Any = None  # the `allocator` of the caller's array

    library = "pycuda"

    def allocator(self, shape: Shape, dtype: np.dtype[Any]) -> Allocator:
        def allocate() -> tuple[Any, int]:
            try:
                array = sys.modules["pycuda.gpuarray"].GPUArray(shape, dtype, self.pool)
            except sys.modules["pycuda.driver"].MemoryError as error:
                raise _also_memory_error(error) from None
            return array, int(array.gpudata) if array.size else 0

        return allocate

    def converted(self, array: DeviceArray, dtype: np.dtype[Any]) -> Any:
        """Through the host, since pycuda's `astype` takes no views and needs nvcc."""
        host = array.get().astype(dtype, order="C")
        return sys.modules["pycuda.gpuarray"].to_gpu(host, self.pool)


def place_of(array: DeviceArray) -> Place:
    driver, device = array.driver, array.device
    match array.library:
        case "torch":
            return TorchPlace(driver, device)
        case "cupy":
            return CuPyPlace(driver, device)
        case "pycuda":
            return PyCudaPlace(driver, device, pool=array.owner.allocator)
        case "tcsched":
            return Place(driver, device)
    value = array.owner[0] if array.library == "dlpack" else array.owner
    if hasattr(value, "__array_namespace__"):
        return Place(driver, device, value.__array_namespace__().from_dlpack)
    if hasattr(value, "__cuda_ndarray__"):
        return Place(driver, device, _as_numba)
    return Place(driver, device)


def _as_numba(array: DeviceArray) -> Any:
    return sys.modules["numba.cuda"].as_cuda_array(array, sync=False)


@contextmanager
def in_step(driver: Driver, stream: Stream, arrays: Sequence[DeviceArray]) -> Iterator[None]:
    """Puts the work that is queued on `stream` in order with the streams of all the arrays."""
    others = {array.stream for array in arrays} - {stream}
    for other in others:
        driver.order(other, stream)
    try:
        yield
    finally:
        for other in others:
            driver.order(stream, other)
        # DLPack cannot tell a producer when its memory is free to be used again.
        if any(array.library == "dlpack" for array in arrays):
            driver.wait(stream)

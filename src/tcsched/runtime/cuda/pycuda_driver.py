"""The driver on pycuda, which has no way to name another library's stream."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

from tcsched.errors import BackendError
from tcsched.runtime.cuda.driver import Dim3, Launcher, Stream, poll_until
from tcsched.runtime.cuda.hardware import NO_GPU, Allocation, Loaded, RealDriver, read_gpu
from tcsched.runtime.cuda.nvrtc import INSTALL
from tcsched.support.lock import compiled_property

try:
    cu: Any = import_module("pycuda.driver")
except ImportError as error:  # its extension links to libcuda
    raise BackendError(f"the NVIDIA driver is not installed; {NO_GPU}") from error

_PAUSE = """
extern "C" __global__ void pause_stream(long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
}
"""
_ONE = (1, 1, 1)


@cache
def device_count() -> int:
    try:
        cu.init()
        return int(cu.Device.count())
    except cu.Error as error:
        raise BackendError(f"{error}; {NO_GPU}") from None


def current_device() -> int:
    count = device_count()
    if cu.Context.get_current() is None:
        return 0
    return [cu.Device(index) for index in range(count)].index(cu.Context.get_device())


class PyCuda(RealDriver):
    """Works in `context`, which is how pycuda's users have their own, or in the primary one."""

    def __init__(self, index: int, context: Any = None) -> None:
        super().__init__()
        self.index, self._given, self._device = index, context, cu.Device(index)
        self.gpu = read_gpu(self._attribute, self._device.name())

    def _attribute(self, name: str) -> int:
        return int(self._device.get_attribute(getattr(cu.device_attribute, name)))

    @compiled_property
    def _context(self) -> Any:
        return self._device.retain_primary_context() if self._given is None else self._given

    @contextmanager
    def _current(self, *streams: Stream) -> Iterator[None]:
        if any(streams):
            raise BackendError(f"pycuda can use only the default stream; for others, {INSTALL}")
        try:
            if cu.Context.get_current() is not None and cu.Context.get_current() == self._context:
                yield
                return
            self._context.push()
            try:
                yield
            finally:
                cu.Context.pop()  # pycuda aborts the process at exit if a context is left pushed
        except cu.MemoryError as error:
            raise MemoryError(str(error)) from None
        except cu.Error as error:
            raise BackendError(str(error)) from None

    def load_image(self, image: bytes) -> Any:
        with self._current():
            return cu.module_from_buffer(image)

    def unload(self, modules: list[Any], stream: Stream) -> None:
        count = len(modules)
        self.wait(0)
        with self._current():
            del modules[:count]  # pycuda unloads a module with its last reference

    def launcher(
        self, code: Loaded, name: str, parameters: int, shared: int, most: int
    ) -> Launcher:
        with self._current():
            function = code.module.get_function(name)
            function.prepare("q" * parameters)
            if most:
                function.set_attribute(cu.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, most)

        def launch(
            _: Loaded, grid: Dim3, block: Dim3, stream: Stream, arguments: Sequence[int]
        ) -> None:
            with self._current(stream):
                function.prepared_async_call(grid, block, None, *arguments, shared_size=shared)

        return partial(launch, code)

    def allocate(self, size: int, stream: Stream) -> Allocation:
        with self._current(stream):
            owner = cu.mem_alloc(size)
        return Allocation(int(owner), self._free, owner)

    def _free(self, owner: Any) -> None:
        """pycuda frees in another thread only if the context is current there."""
        with suppress(BackendError), self._current():
            owner.free()

    def device_at(self, address: int) -> int | None:
        return self.index  # pycuda cannot ask

    def upload(self, target: int, host: int, size: int, stream: Stream) -> None:
        with self._current(stream):
            poll_until(cu.Event().record().query)
            cu.memcpy_htod(target, (ctypes.c_char * size).from_address(host))

    def download(self, host: int, source: int, size: int, stream: Stream) -> None:
        with self._current(stream):
            poll_until(cu.Event().record().query)
            cu.memcpy_dtoh((ctypes.c_char * size).from_address(host), source)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        with self._current(stream):
            cu.memcpy_dtod_async(target, source, size, None)

    def order(self, first: Stream, then: Stream) -> None:
        with self._current(first, then):
            pass  # they are the same stream

    def wait(self, stream: Stream) -> None:
        with self._current(stream):
            event = cu.Event().record()
            poll_until(event.query)
            event.synchronize()

    def is_capturing(self, stream: Stream) -> bool:
        return False  # the default stream cannot

    @compiled_property
    def _pause(self) -> Launcher:
        return self.load(_PAUSE).launcher("pause_stream", 1, 0)

    def time_batches(
        self, run: Callable[[Stream], None], stream: Stream, calls: int, count: int
    ) -> list[float]:
        """Queues each batch behind a pause, so that the device never waits for Python."""
        pause, times = self._pause, []
        with self._current(stream):
            began = time.perf_counter_ns()
            for _ in range(calls):
                run(stream)
            queueing = time.perf_counter_ns() - began
            for _ in range(count):
                start, end = cu.Event(), cu.Event()
                pause(_ONE, _ONE, stream, (queueing * 3 // 2 + 50_000,))
                start.record()
                for _ in range(calls):
                    run(stream)
                end.record()
                poll_until(end.query)
                end.synchronize()
                times.append(start.time_till(end) / 1e3)
        return times

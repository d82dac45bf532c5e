"""The driver on cuda-bindings. It works in a device's primary context, on any stream."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from tcsched.errors import BackendError
from tcsched.runtime.cuda.driver import Dim3, Launcher, Stream, poll_until
from tcsched.runtime.cuda.hardware import FORKED, NO_GPU, Allocation, Loaded, RealDriver, read_gpu
from tcsched.support.lock import compiled_property

cu: Any = import_module("cuda.bindings.driver")

_MAX_PARAMETERS = 4096  # a kernel has at most 32764 bytes of them
# CU_STREAM_LEGACY. A setting of cuda-bindings can make 0 mean a stream of the calling thread.
_DEFAULT = 1
# cuda.h says of each of these errors that all later work fails too.
_STICKY = (
    *("ASSERT", "CONTAINED", "EXTERNAL_DEVICE", "HARDWARE_STACK_ERROR", "ILLEGAL_ADDRESS"),
    *("ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE", "INVALID_PC", "LAUNCH_FAILED"),
    *("LAUNCH_TIMEOUT", "MISALIGNED_ADDRESS", "MPS_CLIENT_TERMINATED", "TENSOR_MEMORY_LEAK"),
)
_RUINED = "work on the GPU has failed, and CUDA is unusable until this process is started again"
_TOO_NEW = "update the NVIDIA driver, or install an NVRTC as old as it is"
_ADVICE = {
    "NOT_INITIALIZED": FORKED,
    "NO_DEVICE": f"check CUDA_VISIBLE_DEVICES; {NO_GPU}",
    "STUB_LIBRARY": f"install the NVIDIA driver; {NO_GPU}",
    "INVALID_IMAGE": _TOO_NEW,
    "UNSUPPORTED_PTX_VERSION": _TOO_NEW,
    "LAUNCH_OUT_OF_RESOURCES": "the block needs too many registers, so use fewer threads",
    **dict.fromkeys(_STICKY, _RUINED),
}


def _call(function: str, *arguments: Any) -> Any:
    """The one result of a function of the driver, if it has one."""
    status, *results = getattr(cu, function)(*arguments)
    if status:
        raise _failure(function, status)
    return results[0] if results else None


def _failure(action: str, status: Any) -> Exception:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return MemoryError(f"the GPU has too little memory for {action}")
    advice = _ADVICE.get(status.name.removeprefix("CUDA_ERROR_"))
    return BackendError(f"{action} failed with {status.name}" + (f"; {advice}" if advice else ""))


@cache
def device_count() -> int:
    try:
        _call("cuInit", 0)
    except (RuntimeError, OSError) as error:
        raise BackendError(f"the NVIDIA driver is not installed; {NO_GPU}") from error
    return int(_call("cuDeviceGetCount"))


def current_device() -> int:
    device_count()
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


class _Arguments(threading.local):
    """A thread's block of arguments, and the array of pointers into it that a launch takes."""

    def __init__(self) -> None:
        words = np.zeros(_MAX_PARAMETERS, np.int64)
        self._pointers = words.ctypes.data + 8 * np.arange(_MAX_PARAMETERS, dtype=np.int64)
        self.block = words.data, self._pointers.ctypes.data
        self.timed: Stream = 0  # where this thread records a graph that it will destroy itself


_arguments = _Arguments()


class Bindings(RealDriver):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._device = _call("cuDeviceGet", index)
        # Code that has been launched on a stream of the user's. A graph may have captured it, and
        # nothing can wait for that stream later: it may be destroyed, or be capturing.
        self._kept: set[Loaded] = set()
        self._dropped: list[tuple[int, Stream]] = []  # memory that is yet to be freed
        self._has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        name = _call("cuDeviceGetName", 256, self._device).partition(b"\0")[0]
        self.gpu = read_gpu(self._attribute, name.decode(errors="replace"))

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", attribute, self._device))

    @compiled_property
    def _context(self) -> Any:
        """Retained on first use, since it takes hundreds of megabytes of the device."""
        return _call("cuDevicePrimaryCtxRetain", self._device)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def _do(self, function: str, *arguments: Any) -> Any:
        with self._current():
            return _call(function, *arguments)

    def _beside_captures(self, function: str, *arguments: Any) -> Any:
        """For what no graph depends on. CUDA would otherwise fail any capture that is under way."""
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._current():
            mode = _call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                return _call(function, *arguments)
            finally:
                cu.cuThreadExchangeStreamCaptureMode(mode)

    def _would_spoil_a_graph(self, stream: Stream) -> bool:
        """Whether the stream is capturing. The default one fails while any blocking one is."""
        with self._current():
            status, capture = cu.cuStreamIsCapturing(stream or _DEFAULT)
        return bool(status or capture)

    def load_image(self, image: bytes) -> Any:
        return self._beside_captures("cuModuleLoadData", image)

    def unload(self, modules: list[Any], stream: Stream) -> None:
        count = len(modules)
        if any(map(self._would_spoil_a_graph, {0, stream})):
            return
        self._beside_captures("cuStreamSynchronize", _DEFAULT)
        for _ in range(count):
            self._beside_captures("cuModuleUnload", modules.pop(0))

    def launcher(
        self, code: Loaded, name: str, parameters: int, shared: int, most: int
    ) -> Launcher:
        function = self._beside_captures("cuModuleGetFunction", code.module, name.encode())
        if most:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._do("cuFuncSetAttribute", function, limit, most)
        pack = struct.Struct(f"{parameters}q").pack_into
        context, push, pop = self._context, cu.cuCtxPushCurrent, cu.cuCtxPopCurrent
        start, kept = cu.cuLaunchKernel, self._kept

        def launch(grid: Dim3, block: Dim3, stream: Stream, arguments: Sequence[int]) -> None:
            words, pointers = _arguments.block
            pack(words, 0, *arguments)
            (x, y, z), (u, v, w) = grid, block
            if not stream:
                stream = _DEFAULT
            elif code not in kept and stream != _arguments.timed:
                kept.add(code)
            (status,) = push(context)
            if not status:
                try:
                    (status,) = start(function, x, y, z, u, v, w, shared, stream, pointers, 0)
                finally:
                    pop()
            if status:
                raise _failure(f"launching {name!r}", status)

        return launch

    def allocate(self, size: int, stream: Stream) -> Allocation:
        with self._current():
            if self._has_pools:
                status, pointer = cu.cuMemAllocAsync(size, stream or _DEFAULT)
            else:
                status, pointer = cu.cuMemAlloc(size)
        if status:
            raise _failure(f"allocating {size} bytes", status)
        return Allocation(int(pointer), self._free, int(pointer), stream)

    def _free(self, address: int, stream: Stream) -> None:
        """The collector may call this at any time. In a capture, a later call does the work."""
        self._dropped.append((address, stream))
        # The context may be ruined or a parent process's, and another thread may empty the list.
        with suppress(BackendError, IndexError):
            while self._dropped:
                address, stream = self._dropped.pop()
                if self._would_spoil_a_graph(stream):
                    self._dropped.append((address, stream))
                    return
                if self._has_pools:
                    self._beside_captures("cuMemFreeAsync", address, stream or _DEFAULT)
                else:
                    self._beside_captures("cuStreamSynchronize", stream or _DEFAULT)
                    self._beside_captures("cuMemFree", address)

    def device_at(self, address: int) -> int | None:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        with self._current():
            status, index = cu.cuPointerGetAttribute(attribute, address)
        if status and status != cu.CUresult.CUDA_ERROR_INVALID_VALUE:
            raise _failure("cuPointerGetAttribute", status)
        return int(index) if not status and index < device_count() else None

    def upload(self, target: int, host: int, size: int, stream: Stream) -> None:
        self._transfer("cuMemcpyHtoDAsync", target, host, size, stream)

    def download(self, host: int, source: int, size: int, stream: Stream) -> None:
        self._transfer("cuMemcpyDtoHAsync", host, source, size, stream)

    def _transfer(self, function: str, target: int, source: int, size: int, stream: Stream) -> None:
        """Ctrl-C can end the wait for earlier work, but not a copy that uses the host's memory."""
        with self._current():
            _poll(stream)
            try:
                _call(function, target, source, size, stream or _DEFAULT)
            finally:  # page-locked memory is used only when the copy runs
                _call("cuStreamSynchronize", stream or _DEFAULT)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        self._do("cuMemcpyDtoDAsync", target, source, size, stream or _DEFAULT)

    def order(self, first: Stream, then: Stream) -> None:
        with self._current(), ExitStack() as made:
            event = _event(made, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            _call("cuEventRecord", event, first or _DEFAULT)
            _call("cuStreamWaitEvent", then or _DEFAULT, event, 0)

    def wait(self, stream: Stream) -> None:
        with self._current():
            _poll(stream)
            _call("cuStreamSynchronize", stream or _DEFAULT)

    def is_capturing(self, stream: Stream) -> bool:
        return bool(self._do("cuStreamIsCapturing", stream or _DEFAULT))

    def time_batches(
        self, run: Callable[[Stream], None], stream: Stream, calls: int, count: int
    ) -> list[float]:
        """Replays a graph back to back, so that the device never waits for Python."""
        with self._current(), ExitStack() as made:
            batch = _call("cuGraphInstantiate", _capture(made, run, calls), 0)
            made.callback(cu.cuGraphExecDestroy, batch)
            events = [_event(made, cu.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(count + 1)]
            for event in events:
                _call("cuGraphLaunch", batch, stream or _DEFAULT)
                _call("cuEventRecord", event, stream or _DEFAULT)
            _poll(stream)
            _call("cuEventSynchronize", events[-1])
            return [_call("cuEventElapsedTime", *pair) / 1e3 for pair in pairwise(events)]


def _poll(stream: Stream) -> None:
    def is_done() -> bool:
        (status,) = cu.cuStreamQuery(stream or _DEFAULT)
        if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise _failure("cuStreamQuery", status)
        return not status

    poll_until(is_done)


def _event(made: ExitStack, flags: int) -> Any:
    event = _call("cuEventCreate", int(flags))
    made.callback(cu.cuEventDestroy, event)
    return event


def _capture(made: ExitStack, run: Callable[[Stream], None], calls: int) -> Any:
    """A graph of `calls` runs. Recording it holds up no other stream and no other thread."""
    stream = _call("cuStreamCreate", int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    made.callback(cu.cuStreamDestroy, stream)
    _call("cuStreamBeginCapture", stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        _arguments.timed = int(stream)
        for _ in range(calls):
            run(int(stream))
    finally:
        _arguments.timed = 0
        status, graph = cu.cuStreamEndCapture(stream)
        if not status:
            made.callback(cu.cuGraphDestroy, graph)
    if status:
        raise _failure("cuStreamEndCapture", status)
    return graph

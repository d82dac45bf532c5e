"""What the two drivers of real GPUs share."""

from __future__ import annotations

import statistics
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tcsched.errors import BackendError
from tcsched.hardware.gpu import Gpu
from tcsched.runtime.cache import key
from tcsched.runtime.cuda.driver import Launcher, Stream
from tcsched.runtime.cuda.nvrtc import compile_cuda
from tcsched.support.lock import COMPILING

NO_GPU = "with no GPU, target='cuda-sim' simulates one and target='cuda:sm_90' only compiles"
FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA had started; "
    "start processes with multiprocessing's 'spawn' method"
)

_BATCH_SECONDS, _MAX_CALLS = 1e-3, 100
_MIN_SAMPLES, _MAX_SAMPLES = 3, 15
MAX_UNUSED = 64  # modules that are unloaded together, since that waits for the device

# The driver's own memset stops at 4-byte elements.
_FILL = """
extern "C" __global__ void fill(void* target, long long bits, long long size, long long count) {
  long long step = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
    if (size == 1) ((char*)target)[i] = (char)bits;
    else if (size == 2) ((short*)target)[i] = (short)bits;
    else if (size == 4) ((int*)target)[i] = (int)bits;
    else ((long long*)target)[i] = bits;
  }
}
"""
_FILL_THREADS, _FILL_BLOCKS = 256, 4096


def read_gpu(attribute: Callable[[str], int], name: str) -> Gpu:
    """`attribute` takes the part of a name after CU_DEVICE_ATTRIBUTE_."""
    return Gpu(
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        attribute("L2_CACHE_SIZE"),
        name,
    )


class Allocation:
    def __init__(self, address: int, free: Callable[..., None], *arguments: Any) -> None:
        self.address = address
        weakref.finalize(self, free, *arguments).atexit = False


class RealDriver(ABC):
    """Code that no launcher refers to is unloaded by a later `load`.

    The collector only lists it, since it may run at any time, such as in the middle of a capture.
    """

    gpu: Gpu

    def __init__(self) -> None:
        self._loaded = weakref.WeakValueDictionary[str, Loaded]()
        self._unused: list[Any] = []
        self._fill: Launcher | None = None

    def load(self, text: str, stream: Stream = 0) -> Loaded:
        name = key(text)
        with COMPILING:
            if (code := self._loaded.get(name)) is None:
                if len(self._unused) >= MAX_UNUSED:
                    self.unload(self._unused, stream)
                compiled = compile_cuda(text, self.gpu.architecture)
                module = self.load_image(compiled.image)
                code = self._loaded[name] = Loaded(self, module, compiled.parameters())
                weakref.finalize(code, self._unused.append, module).atexit = False
            return code

    def fill(self, target: int, element: bytes, count: int, stream: Stream) -> None:
        if self._fill is None:
            self._fill = self.load(_FILL, stream).launcher("fill", 4, 0)
        bits = int.from_bytes(element, "little", signed=True)
        grid = (min(-(-count // _FILL_THREADS), _FILL_BLOCKS), 1, 1)
        self._fill(grid, (_FILL_THREADS, 1, 1), stream, (target, bits, len(element), count))

    def time(self, run: Callable[[Stream], None], stream: Stream, seconds: float) -> float:
        (estimate,) = self.time_batches(run, stream, 1, 1)
        if estimate * _MIN_SAMPLES > seconds:
            return estimate
        estimate = max(estimate, _BATCH_SECONDS / _MAX_CALLS)
        calls = max(1, round(_BATCH_SECONDS / estimate))
        count = max(_MIN_SAMPLES, min(int(seconds / (calls * estimate)), _MAX_SAMPLES))
        return statistics.median(self.time_batches(run, stream, calls, count)) / calls

    @abstractmethod
    def device_at(self, address: int) -> int | None:
        """The number of the device whose memory is at the address."""

    @abstractmethod
    def load_image(self, image: bytes) -> Any:
        """The module of a cubin, or of PTX that ends in a zero byte."""

    @abstractmethod
    def unload(self, modules: list[Any], stream: Stream) -> None:
        """Takes out of the list, which may grow meanwhile, those that it can safely unload.

        `stream` is the caller's, which may be capturing a graph.
        """

    @abstractmethod
    def launcher(
        self, code: Loaded, name: str, parameters: int, shared: int, most: int
    ) -> Launcher:
        """Each launch gets `shared` bytes of dynamic shared memory, and the kernel up to `most`.

        The launcher must refer to `code`, which keeps it loaded.
        """

    @abstractmethod
    def time_batches(
        self, run: Callable[[Stream], None], stream: Stream, calls: int, count: int
    ) -> list[float]:
        """The seconds of `count` batches of `calls` runs each, after a warm-up."""


class Loaded:
    def __init__(self, driver: RealDriver, module: Any, parameters: dict[str, list[str]]) -> None:
        self._driver, self.module, self._parameters = driver, module, parameters
        self._most_shared = dict.fromkeys(parameters, 0)

    def launcher(self, name: str, parameters: int, dynamic_shared: int) -> Launcher:
        if name not in self._parameters:
            raise BackendError(
                f"the CUDA code has no kernel {name!r}, only {list(self._parameters)}; "
                'declare it as extern "C" __global__'
            )
        # The driver cannot tell, and a kernel that reads a wrong address ruins the context.
        types = self._parameters[name]
        if len(types) != parameters or set(types) - {"u64", "s64", "b64"}:
            raise BackendError(
                f"kernel {name!r} must take {parameters} pointers, to the outputs and then the "
                f"inputs, but its parameters are ({', '.join(types)})"
            )
        with COMPILING:
            most = max(dynamic_shared, self._most_shared[name])
            launch = self._driver.launcher(self, name, parameters, dynamic_shared, most)
            self._most_shared[name] = most
        return launch

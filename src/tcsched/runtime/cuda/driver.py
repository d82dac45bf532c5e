"""All that the launch path asks of a device. cuda-bindings, pycuda and the simulator give it."""

from __future__ import annotations

import errno
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from tcsched.errors import BackendError
from tcsched.expr.stmt import BLOCK_AXES, THREAD_AXES
from tcsched.hardware.gpu import MAX_EXTENTS, MAX_THREADS, Gpu

_SPIN_SECONDS = 0.01  # after which a sleep's lateness no longer counts

Dim3 = tuple[int, int, int]
Stream = int  # a CUstream; 0 is the default stream

# Queues one run of a kernel: (grid, block, stream, arguments). Each argument is an address or a
# `long long`. The caller has passed the grid and the block to `check_launch`.
Launcher = Callable[[Dim3, Dim3, Stream, Sequence[int]], None]


class DeviceMemory(Protocol):
    """Device memory. When this is dropped it is freed, after the work queued on its stream."""

    @property
    def address(self) -> int: ...


class LoadedCode(Protocol):
    """Loaded kernels. They stay loaded at least as long as any of their launchers is alive."""

    def launcher(self, name: str, parameters: int, dynamic_shared: int) -> Launcher:
        """Raises BackendError unless `name` is a kernel with that many 8-byte parameters."""


class Driver(Protocol):
    """One device. Any thread may call any method, and a failure is a BackendError,
    or a MemoryError.

    Work runs in the order in which it was queued on its stream. Sizes are bytes, and never 0.
    """

    @property
    def gpu(self) -> Gpu: ...

    def load(self, text: str, stream: Stream = 0) -> LoadedCode:
        """Compiles CUDA C++ for a call on `stream`. An error holds the compiler's log."""

    def allocate(self, size: int, stream: Stream) -> DeviceMemory:
        """Memory with any contents, aligned to 16 bytes or more; or else MemoryError."""

    def upload(self, target: int, host: int, size: int, stream: Stream) -> None:
        """Copies from a host address, which the caller may reuse as soon as this returns."""

    def download(self, host: int, source: int, size: int, stream: Stream) -> None:
        """Copies to a host address, and waits for that."""

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        """Copies between two ranges of the device that do not overlap."""

    def fill(self, target: int, element: bytes, count: int, stream: Stream) -> None:
        """Writes `count` copies of an element of 1, 2, 4 or 8 bytes."""

    def order(self, first: Stream, then: Stream) -> None:
        """Makes later work on `then` wait for what is now queued on `first`. The host goes on."""

    def wait(self, stream: Stream) -> None:
        """Returns when all that is queued on the stream is done."""

    def is_capturing(self, stream: Stream) -> bool:
        """Whether the stream is recording a graph, so that nothing may wait for it."""

    def time(self, run: Callable[[Stream], None], stream: Stream, seconds: float) -> float:
        """The median seconds of the work that `run` queues, after that queued on `stream`.

        `run` only launches, copies and fills. Measuring takes about `seconds`, or a few runs.
        """


@contextmanager
def needing_the_system(action: str) -> Iterator[None]:
    """Gives a full disk, or a program that cannot start, the errors that `Driver` promises."""
    try:
        yield
    except OSError as error:
        kind = MemoryError if error.errno == errno.ENOMEM else BackendError
        raise kind(f"cannot {action}: {error}") from None


def poll_until(is_done: Callable[[], bool]) -> None:
    """Waits so that Python can handle signals, which it cannot while the driver blocks.

    Call it before such a function of the driver. It returns at once on a thread without handlers.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 100, _SPIN_SECONDS))


def check_launch(name: str, grid: Dim3, block: Dim3) -> None:
    for what, counts, axes in (("blocks", grid, BLOCK_AXES), ("threads", block, THREAD_AXES)):
        for axis, count in zip(axes, counts, strict=True):
            if count > (limit := MAX_EXTENTS[axis]):
                raise BackendError(
                    f"kernel {name!r} would have {count} {what} along {axis[-1]}, but the limit "
                    f"is {limit}; move some to another axis, or give each more work"
                )
    if (threads := math.prod(block)) > MAX_THREADS:
        raise BackendError(
            f"kernel {name!r} would have {threads} threads in a block, but the limit is "
            f"{MAX_THREADS}; use more blocks with fewer threads"
        )

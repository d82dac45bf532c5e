"""The driver for target "cuda-sim". Memory lives here, and each launch runs in a new process."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import subprocess
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from tcsched.errors import BackendError, suggestion
from tcsched.hardware.gpu import named_gpu
from tcsched.runtime.cuda.driver import Dim3, Launcher, Stream, check_launch, needing_the_system
from tcsched.runtime.cuda.simulator import build
from tcsched.support.timing import samples

PATIENCE = 20.0  # processor seconds. A block that takes up to twice this is stopped.
_ALIGNMENT = 256
_POISON = 0xFF


class SimulatedMemory:
    """Starts as NaN in every float type, so that a read of what was never written shows."""

    def __init__(self, size: int) -> None:
        padded = np.full(size + _ALIGNMENT, _POISON, np.uint8)
        self.bytes = padded[-padded.ctypes.data % _ALIGNMENT :][:size]
        self.address: int = self.bytes.ctypes.data


class Simulator:
    """Runs all work at once, so streams need no order."""

    def __init__(self) -> None:
        self.gpu = named_gpu("sm_90")
        self._allocations = weakref.WeakValueDictionary[int, SimulatedMemory]()
        self._worker = b""

    def load(self, text: str, stream: Stream = 0) -> SimulatedCode:
        self._worker = self._worker or build.worker()
        return SimulatedCode(self, self._worker, build.program(text))

    def allocate(self, size: int, stream: Stream) -> SimulatedMemory:
        try:
            allocation = SimulatedMemory(size)
        except ValueError:  # NumPy's answer to a size beyond any address space
            raise MemoryError(f"the simulator cannot allocate {size} bytes") from None
        self._allocations[allocation.address] = allocation
        return allocation

    def allocation_at(self, address: int) -> SimulatedMemory | None:
        for reference in self._allocations.valuerefs():
            allocation = reference()
            if allocation and 0 <= address - allocation.address < allocation.bytes.size:
                return allocation
        return None

    def holds(self, address: int) -> bool:
        return self.allocation_at(address) is not None

    def upload(self, target: int, host: int, size: int, stream: Stream) -> None:
        ctypes.memmove(self._range(target, size).ctypes.data, host, size)

    def download(self, host: int, source: int, size: int, stream: Stream) -> None:
        ctypes.memmove(host, self._range(source, size).ctypes.data, size)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        self._range(target, size)[:] = self._range(source, size)

    def fill(self, target: int, element: bytes, count: int, stream: Stream) -> None:
        rows = self._range(target, len(element) * count).reshape(count, len(element))
        rows[:] = np.frombuffer(element, np.uint8)

    def order(self, first: Stream, then: Stream) -> None:
        pass

    def wait(self, stream: Stream) -> None:
        pass

    def is_capturing(self, stream: Stream) -> bool:
        return False

    def time(self, run: Callable[[Stream], None], stream: Stream, seconds: float) -> float:
        return samples(lambda: run(stream))[0]

    def _range(self, address: int, size: int) -> np.ndarray:
        if allocation := self.allocation_at(address):
            part = allocation.bytes[address - allocation.address :][:size]
            if part.size == size:
                return part
        raise BackendError(f"the {size} bytes at {address:#x} are not in the simulator's memory")


@dataclass(frozen=True)
class SimulatedCode:
    simulator: Simulator
    worker: bytes
    program: build.HostLibrary

    def launcher(self, name: str, parameters: int, dynamic_shared: int) -> Launcher:
        if name not in self.program.kernels:
            hint = suggestion(name, self.program.kernels)
            raise BackendError(f'the CUDA code has no extern "C" __global__ kernel {name!r}{hint}')
        if dynamic_shared > (limit := self.simulator.gpu.shared_per_block):
            raise BackendError(
                f"kernel {name!r} needs {dynamic_shared} bytes of shared memory, "
                f"and {limit} are allowed"
            )
        self._run(name, dynamic_shared, (0, 0, 0), (1, 1, 1), [0] * parameters)  # only checks
        return partial(self._launch, name, dynamic_shared)

    def _launch(
        self, name: str, shared: int, grid: Dim3, block: Dim3, _: Stream, arguments: Sequence[int]
    ) -> None:
        check_launch(name, grid, block)
        if min(*grid, *block) < 1:
            raise BackendError(f"kernel {name!r} cannot run on a grid of {grid} blocks of {block}")
        self._run(name, shared, grid, block, arguments)

    def _run(
        self, name: str, shared: int, grid: Dim3, block: Dim3, arguments: Sequence[int]
    ) -> None:
        """Runs the worker. worker.cpp describes its command line."""
        labels = iter(self.program.kernels[name])
        arrays: dict[SimulatedMemory, str] = {}
        values: list[int] = []
        for argument in arguments:
            label = next(labels, "")
            if allocation := self.simulator.allocation_at(argument):
                arrays.setdefault(allocation, f"the array {label!r}")
                values += list(arrays).index(allocation), argument - allocation.address
            else:
                values += -1, argument

        with (
            needing_the_system(f"run kernel {name!r} on the simulator"),
            _file(self.worker) as worker,
            _file(self.program.library) as code,
            _file(bytes(len(arrays))) as memory,
        ):
            command = [f"/proc/self/fd/{worker}", code, memory, name, *grid, *block, shared]
            command += self.simulator.gpu.shared_per_block, PATIENCE, len(arrays)
            offsets = [_append(memory, allocation.bytes.data) for allocation in arrays]
            for (allocation, label), offset in zip(arrays.items(), offsets, strict=True):
                command += label, offset, allocation.bytes.size
            result = subprocess.run(
                [str(word) for word in (*command, *values)],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(worker, code, memory),
                errors="replace",
            )
            if result.returncode:
                cause = _readable(result.stderr, code) or f"it ends with status {result.returncode}"
                raise BackendError(f"kernel {name!r} fails on the simulator: {cause}")
            written = os.pread(memory, len(arrays), 0)
            with open(memory, "rb", closefd=False) as file:
                for allocation, offset, changed in zip(arrays, offsets, written, strict=True):
                    if changed:
                        file.seek(offset)
                        file.readinto(allocation.bytes.data)


@contextmanager
def _file(content: bytes) -> Iterator[int]:
    descriptor = os.memfd_create("tcsched-simulator")
    try:
        _append(descriptor, content)
        yield descriptor
    finally:
        os.close(descriptor)


def _append(descriptor: int, content: bytes | memoryview) -> int:
    """Writes at the next whole page, and returns that offset."""
    with open(descriptor, "wb", closefd=False) as file:
        end = file.seek(0, os.SEEK_END)
        offset = file.seek(end + -end % mmap.PAGESIZE)
        file.write(content)
    return offset


def _readable(fault: str, code: int) -> str:
    """Turns the worker's code offsets into lines, and its symbols into names, with binutils."""

    def ask(*command: str) -> str:
        return subprocess.run(command, capture_output=True, text=True, pass_fds=(code,)).stdout

    def line(match: re.Match[str]) -> str:
        callers = ask("addr2line", "--inlines", "-e", f"/proc/self/fd/{code}", match[1])
        lines = re.findall(rf"{re.escape(build.SOURCE_NAME)}:(\d+)", callers)
        return f"line {lines[-1]}" if lines else "an unknown line"

    fault = re.sub(r"\b_Z\w+", lambda m: ask("c++filt", m[0]).strip().split("::")[-1], fault)
    return re.sub(r"@([0-9a-f]+)", line, fault)

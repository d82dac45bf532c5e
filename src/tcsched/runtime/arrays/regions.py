"""Asks the operating system which files lie behind a range of addresses."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import sys
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

# macOS's PROC_PIDREGIONPATHINFO, and these fields of its `struct proc_regionwithpathinfo`: the
# inheritance, offset, object, address and size of a region, and the device and inode of its file.
_REGION_PATH_INFO, _REGION = 8, struct.Struct("=8xI4xQ48xI4xQQI4xQ1160x")
_INHERIT_SHARE = 0


class MappedRegion(NamedTuple):
    """Addresses at which a file, or a piece of shared memory, is mapped.

    `origin` is where the file's first byte would be. Only writes to a shared region reach the file.
    """

    start: int
    stop: int
    file: Hashable
    origin: int
    is_shared: bool


def regions(start: int, stop: int) -> tuple[MappedRegion, ...]:
    """Those that meet the addresses from `start` up to `stop`."""
    if sys.platform == "darwin":
        return tuple(_on_darwin(start, stop))
    try:
        first, current_break = _heap()
        return () if first <= start and stop <= current_break() else tuple(_on_linux(start, stop))
    except (FileNotFoundError, PermissionError):  # a sandbox with no /proc
        return ()


@cache
def _heap() -> tuple[float, Callable[[], int]]:
    """Where the heap starts, and a function for where it ends. Most small arrays lie in it."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()  # from the third on
    sbrk = ctypes.PyDLL(None).sbrk
    sbrk.restype = ctypes.c_ssize_t
    return int(fields[47 - 3]) or math.inf, partial(sbrk, ctypes.c_ssize_t(0))


def _on_linux(start: int, stop: int) -> Iterator[MappedRegion]:
    # The lines are in order of address, and Linux writes each only when it is read.
    with open("/proc/self/maps", "rb", buffering=1024) as lines:
        for line in lines:
            low, _, rest = line.partition(b"-")
            if (last := int(rest[: rest.index(b" ")], 16)) <= start:
                continue
            _, rights, offset, device, inode, *named = rest.rstrip(b"\n").split(None, 5)
            first, path = int(low, 16), os.fsdecode(b"".join(named))
            # A device, such as a GPU, may give other memory to each map at one offset.
            is_device = path.startswith("/dev/") and Path(path).is_char_device()
            if first < stop and device != b"00:00" and not is_device:
                file = device, inode, path.startswith("/SYSV")  # whose inodes are numbered apart
                yield MappedRegion(
                    first, last, file, first - int(offset, 16), rights.endswith(b"s")
                )
            if last >= stop:
                return


@cache
def _pid_info() -> Any:
    function = ctypes.CDLL(None).proc_pidinfo
    function.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int
    return function


def _on_darwin(start: int, stop: int) -> Iterator[MappedRegion]:
    answer = ctypes.create_string_buffer(_REGION.size)
    while start < stop and _pid_info()(os.getpid(), _REGION_PATH_INFO, start, answer, len(answer)):
        inheritance, offset, memory, first, size, device, inode = _REGION.unpack(answer.raw)
        start, is_shared = first + size, inheritance == _INHERIT_SHARE
        if first < stop and (inode or (is_shared and memory)):
            yield MappedRegion(first, start, (device, inode or -memory), first - offset, is_shared)

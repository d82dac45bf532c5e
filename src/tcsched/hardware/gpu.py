"""What the scheduler and the emitter know of a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tcsched.errors import ArgumentError

_KIB = 1024

# Every CUDA device has these limits.
WARP, MAX_THREADS = 32, 1024
REGISTER_FILE = 1 << 16  # of a multiprocessor
MAX_EXTENTS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
MAX_EXTENTS |= {"threadIdx.x": 1024, "threadIdx.y": 1024, "threadIdx.z": 64}

DOT_TERMS = 4  # the products of bytes that `dp4a` sums
# A warp's `mma` computes a tile of this shape. Each row of an operand has so many bytes.
MMA_ROWS, MMA_COLUMNS, MMA_TERM_BYTES = 16, 8, 32


@dataclass(frozen=True)
class Gpu:
    """`architecture` is 90 for sm_90. Sizes are in bytes."""

    architecture: int
    multiprocessors: int
    shared_per_block: int  # the most that a kernel can ask for
    shared_per_multiprocessor: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    l2: int
    name: str = ""


# A typical device of each architecture, for code that is compiled with none at hand. Only the
# number of multiprocessors and the size of L2 vary among the devices of one architecture.
_TYPICAL = (
    Gpu(75, 40, 64 * _KIB, 64 * _KIB, 1024, 16, 4 * _KIB**2),
    Gpu(80, 108, 163 * _KIB, 164 * _KIB, 2048, 32, 40 * _KIB**2),
    Gpu(86, 82, 99 * _KIB, 100 * _KIB, 1536, 16, 6 * _KIB**2),
    Gpu(87, 16, 163 * _KIB, 164 * _KIB, 1536, 16, 4 * _KIB**2),
    Gpu(88, 12, 99 * _KIB, 100 * _KIB, 1536, 16, 1 * _KIB**2),
    Gpu(89, 128, 99 * _KIB, 100 * _KIB, 1536, 24, 72 * _KIB**2),
    Gpu(90, 132, 227 * _KIB, 228 * _KIB, 2048, 32, 50 * _KIB**2),
    Gpu(100, 148, 227 * _KIB, 228 * _KIB, 2048, 32, 126 * _KIB**2),
    Gpu(101, 20, 227 * _KIB, 228 * _KIB, 1536, 24, 32 * _KIB**2),  # CUDA 12's name for sm_110
    Gpu(103, 148, 227 * _KIB, 228 * _KIB, 2048, 32, 126 * _KIB**2),
    Gpu(110, 20, 227 * _KIB, 228 * _KIB, 1536, 24, 32 * _KIB**2),
    Gpu(120, 170, 99 * _KIB, 100 * _KIB, 1536, 24, 96 * _KIB**2),
    Gpu(121, 48, 99 * _KIB, 100 * _KIB, 1536, 24, 24 * _KIB**2),
)


def named_gpu(name: str) -> Gpu:
    """The typical device for a name such as "sm_90". An unlisted one gets the least of limits."""
    if not (match := re.fullmatch(r"sm_([1-9][0-9]{1,2})", name)):
        raise ArgumentError(f"{name!r} is not a GPU architecture; they are named like 'sm_90'")
    number = int(match[1])
    unlisted = Gpu(number, 80, 48 * _KIB, 64 * _KIB, 1024, 16, 4 * _KIB**2)
    return next((gpu for gpu in _TYPICAL if gpu.architecture == number), unlisted)

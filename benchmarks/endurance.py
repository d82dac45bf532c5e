"""Whether memory grows: `python -m benchmarks.endurance [--calls N] [--kernels N] [--kind K]`.

It repeats each kind of call, then compiles and drops different kernels. It needs glibc.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import itertools
import os
import resource
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tcsched as tc

ADD = "def add(float(M,N) A, float(M,N) B) -> (Y) { Y(i,j) = A(i,j) + B(i,j) }"
GATHER = "def f(float(N) T, int32(M) I) -> (Y) { S(i) = T(i) + 1 Y(i) = S(I(i)) }"


class Exporter:
    """An array that speaks only DLPack."""

    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_bytes():
    """What glibc's malloc has handed out: LLVM's memory, NumPy's, and Python's large blocks."""
    info = ctypes.CDLL(None).mallinfo2
    info.restype = MallocInfo
    gc.collect()
    counts = info().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


def small_objects():
    gc.collect()
    # Python's cache of attribute look-ups keeps a few thousand names alive.
    (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
    return sys.getallocatedblocks()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def failing(error, call):
    def attempt():
        with suppress(error):
            call()
            raise AssertionError("the call did not fail")

    return attempt


def kinds_of_call():
    add, a, out = tc.define(ADD), np.ones((4, 4), np.float32), np.empty((4, 4), np.float32)
    parallel = add.loop_nest(a, a).parallel("Y.i").schedule
    gather, table, far = tc.define(GATHER), np.ones(5000, np.float32), np.int32([5000])
    plain, varying = tc.Schedule(), tc.define(ADD, dynamic=("M",))
    rows = [np.ones((n, 4), np.float32) for n in range(2, 302)]
    known, new = itertools.cycle(rows[:100]), itertools.cycle(rows)
    calls = {
        "arrays": lambda: add(a, a),
        "outputs=": lambda: add(a, a, outputs=out),
        "a parallel loop": lambda: add(a, a, schedule=parallel),
        "IndexError": failing(IndexError, lambda: gather(table, far, schedule=plain)),
        "ArgumentError": failing(tc.ArgumentError, lambda: add(a, a, outputs=table)),
        "DLPack": lambda: add(Exporter(a), a),
        "100 dynamic sizes": lambda: varying(x := next(known), x),
        "sizes that were forgotten": lambda: varying(x := next(new), x),
    }
    if find_spec("torch"):
        import torch

        t, into = torch.ones(4, 4), torch.empty(4, 4)
        calls["tensors"] = lambda: add(t, t)
        calls["tensors, outputs="] = lambda: add(t, t, outputs=into)
    return calls


def repeat(call, count):
    for _ in range(count):
        call()


def calls(count):
    print(f"{'Growth':<28}{'calls':>10}{'objects':>10}{'heap KB':>10}{'resident KB':>14}")
    for name, call in kinds_of_call().items():
        number = count // 100 if "forgotten" in name else count  # each is a first call
        repeat(call, 2000)
        before = small_objects(), heap_bytes(), resident_bytes()
        repeat(call, number)
        after = small_objects(), heap_bytes(), resident_bytes()
        objects, heap, resident = np.subtract(after, before)
        print(f"{name:<28}{number:>10}{objects:>10}{heap / 1e3:>10.0f}{resident / 1e3:>14.0f}")


def kinds_of_kernel():
    """Functions that compile and call a new kernel for each number."""
    add = tc.define(ADD)

    def ones(*shape):
        return np.ones(shape, np.float32)

    def extents(n):
        """Three small numbers, spread so that early and late kernels are alike."""
        return [2 + x for x in np.unravel_index(n * 7919 % 27000, (30, 30, 30))]

    def einsum(n):
        m, k, n = extents(n)
        return tc.einsum("ij,jk", ones(m, k), ones(k, n))

    def pooling(n):
        channels, height, width = extents(n)
        return tc.ops.pool(ones(1, channels, height, width), 2, stride=(1 + n % 3, 1 + n % 5))

    def shapes(n):
        a, b, c = extents(n)
        return add(x := ones(a + 30 * (c % 6), b + 30 * (c // 6)), x)

    def defs(n):
        op = tc.define(f"def f(float(N{n}) X) -> (Y{n}) {{ Y{n}(i{n}) = X(i{n}) + {n} }}")
        return op(ones(extents(n)[0]))

    return {"einsum": einsum, "ops": pooling, "shapes": shapes, "defs": defs}


def kernels(count, kind):
    make = kinds_of_kernel()[kind]
    print(f"{kind:>10}{'objects':>10}{'heap MB':>10}{'resident MB':>14}")
    for n in range(count + 1):
        make(n)
        if n % max(count // 10, 1) == 0:
            heap, resident = heap_bytes() / 1e6, resident_bytes() / 1e6
            print(f"{n:>10}{small_objects():>10}{heap:>10.1f}{resident:>14.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--kernels", type=int, default=1600)
    parser.add_argument("--kind", choices=kinds_of_kernel(), default="einsum")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TCSCHED_CACHE_DIR"] = folder
        if arguments.kernels:
            kernels(arguments.kernels, arguments.kind)
        if arguments.calls:
            calls(arguments.calls)


if __name__ == "__main__":
    main()

"""One schedule gives the same bits, whoever calls it, wherever its arrays lie, in any process."""

import ctypes
import ctypes.util
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tcsched as tc
from tcsched.hardware.host import host
from tests.helpers import default_nest

PROGRAMS = {
    "(float(M,N) X) -> s { s +=! X(m,n) * X(m,n) }": 1,
    "(float(M,N) X) -> Y { Y(n) +=! tanh(X(m,n)) }": 1,
    "(float(M,N) A, float(M,N) B) -> C { C(i,j) +=! A(i,n) * B(j,n) }": 2,
    "(float(M,N) X) -> (float(9) H) { H(int(X(m,n) * 8)) +=! X(m,n) }": 1,
    """(float(M,N) X) -> Y { T(m) max=! X(m,n)  E(m,n) = exp(X(m,n) - T(m))
        S(m) +=! E(m,n)  Y(m,n) = E(m,n) / S(m) }""": 1,
}


def placed(array, offset):
    """A copy that starts `offset` bytes past a cache line."""
    block = np.empty(array.nbytes + 128, np.uint8)
    start = -block.ctypes.data % 64 + offset
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("source", PROGRAMS)
def test_neither_a_busy_pool_nor_an_address_changes_a_result(source):
    x, count = np.random.default_rng(0).random((70, 9001), np.float32), PROGRAMS[source]
    nest = tc.define(f"def f{source}").loop_nest(*[x] * count)
    kernel = tc.build(default_nest(nest, replace(host(), threads=6)))
    assert "parallel" in str(kernel.schedule)
    first = np.asarray(kernel(*[x] * count))

    def bits(offset):
        out = placed(np.zeros_like(first), offset)
        kernel(*[placed(x, 63 - offset)] * count, outputs=out)
        return out.tobytes()

    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(bits, [1, *range(0, 64, 4)])) == {first.tobytes()}


@pytest.mark.parametrize(
    "formula",
    ["float(max(i, 20)) * s + X(i)", "X(i) + float(i / 100 + 3) * s", "sin(X(i)) * s"],
)
def test_the_ends_of_a_streamed_loop_round_as_its_middle(formula):
    x, s = np.random.default_rng(0).random(300, np.float32), np.float32(0.123)
    nest = tc.define(f"def f(float(N) X, float s) -> Y {{ Y(i) = {formula} }}").loop_nest(x, s)
    kernel = tc.build(nest.vectorize("Y.i").stream("Y"))
    assert len({kernel(x, s, outputs=placed(x, n)).tobytes() for n in range(0, 64, 4)}) == 1


def test_hash_seeds_change_neither_schedule_nor_code():
    script = """
import tcsched as tc
from tcsched.codegen.llvm.emit import emit
from tests.helpers import default_nest
from tests.codegen.llvm.test_reproducible import PROGRAMS
from tests.autoschedule.machines import AVX2, MACHINES
for source, count in PROGRAMS.items():
    nest = tc.define(f"def f{source}").loop_nest(*[(70, 9001)] * count)
    nest = default_nest(nest, MACHINES["tiny"])
    print(nest.schedule, emit(nest.prepare_for_codegen(), AVX2).text)
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    )
    assert b"fmuladd" in first and first == second


@contextmanager
def float_mode(mxcsr):
    """Gives a function that reads the register. In glibc's fenv_t it is the last of 8 words."""
    libm, saved = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()

    def current():
        libm.fegetenv(now := (ctypes.c_uint32 * 8)())
        return now[7] & ~0x3F

    libm.fegetenv(saved)
    libm.fesetenv((ctypes.c_uint32 * 8)(*saved[:7], mxcsr))
    try:
        yield current
    finally:
        libm.fesetenv(saved)


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="sets x86's MXCSR"
)
@pytest.mark.parametrize(
    "mxcsr", [0x9FC0, 0x5F80, 0x1D00], ids=["flush to zero", "round up", "trap on NaN"]
)
def test_the_callers_floating_point_mode_is_set_aside(mxcsr):
    a = np.tile(np.array([1e-40, 1, 0, 1e-37, 25], np.float32), 99)
    b = np.tile(np.array([2, 3, 0, 1000, 3], np.float32), 99)
    nest = tc.define("def f(float(N) A, float(N) B) -> Y { Y(i) = A(i) / B(i) }").loop_nest(a, b)
    kernel = tc.build(nest.split("Y.i", 8).parallel("Y.i_outer").vectorize("Y.i_inner"))
    kernel(a, b)
    with float_mode(mxcsr) as current:
        found, after = kernel(a, b), current()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, a / b)
    assert after == mxcsr

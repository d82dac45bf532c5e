"""Long `min` and `max` loops use x86's quick instruction, and must still keep every NaN."""

import ctypes
import ctypes.util
import platform
from dataclasses import replace

import numpy as np
import pytest

import tcsched as tc
from tcsched.codegen.llvm import invalid_flag
from tcsched.codegen.llvm.emit import emit
from tcsched.hardware.host import host
from tcsched.runtime.cpu.jit import assembly
from tests.autoschedule.machines import AVX512, MACHINES
from tests.codegen.llvm.emitting import emit_for
from tests.helpers import default_nest

FE_INVALID = 1  # on x86
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86's flags")


def product(scalar, reducer):
    head = f"def f({scalar}(M,K) A, {scalar}(K,N) B) -> C"
    return tc.define(f"{head} {{ C(m,n) {reducer}=! A(m,k) + B(k,n) }}")


@pytest.mark.parametrize("cpu", ["haswell", "znver3"])  # which choose different instructions
@pytest.mark.parametrize(("scalar", "reducer"), [("float", "min"), ("double", "max")])
def test_a_tile_keeps_nan_from_any_step(scalar, reducer, cpu, monkeypatch):
    machine = emit_for(replace(host().target, cpu=cpu), monkeypatch)
    rng, dtype = np.random.default_rng(0), "f4" if scalar == "float" else "f8"
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in [(40, 203), (203, 77)])
    kernel = tc.build(default_nest(product(scalar, reducer).loop_nest(a, b), machine))
    assert ("stmxcsr" in kernel.source) == machine.target.is_x86
    for k in (None, 0, 1, 100, 202):
        x, y = a.copy(), b.copy()
        if k is not None:
            x[k % 40, k] = y[k, 76] = np.nan
            x[39, k], y[k, 3] = np.inf, -np.inf
        with np.errstate(invalid="ignore"):
            expected = getattr(x[:, :, None] + y, reducer)(axis=1)
        np.testing.assert_array_equal(kernel(x, y), expected)


@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_a_long_row_keeps_nan_at_any_place(dynamic):
    op = tc.define("def f(float(N) X) -> Y { Y max=! X(i) }", dynamic=dynamic)
    row = np.arange(4099, dtype=np.float32)
    assert op(row) == 4098
    for place in (*range(0, 4099, 131), *range(4060, 4099)):
        spoiled = row.copy()
        spoiled[place] = np.nan
        assert np.isnan(op(spoiled)), place


@x86
@pytest.mark.parametrize("threads", [1, 2])
def test_an_emulator_that_keeps_no_flags_loses_no_nan(threads, monkeypatch):
    read = invalid_flag.read_control
    monkeypatch.setattr(invalid_flag, "read_control", lambda *args: read(*args) & ~0x3F)
    x = np.arange(2 * 4099, dtype=np.float32).reshape(2, -1)
    x[1, 700] = np.nan
    nest = tc.define("def f(float(M,N) X) -> Y { Y(m) max=! X(m,n) }").loop_nest(x).vectorize("Y.n")
    kernel = tc.build(nest.parallel("Y.m") if threads > 1 else nest)
    assert "max.ps" in kernel.source
    np.testing.assert_array_equal(kernel(x), [4098, np.nan])


@x86
def test_the_callers_flag_stays_as_it_was():
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    op, row = tc.define("def f(float(N) X) -> Y { Y min=! X(i) }"), np.ones(4096, np.float32)
    op(row)
    for flags in (FE_INVALID, 0):
        libm.feclearexcept(FE_INVALID)
        libm.feraiseexcept(flags)
        op(row)
        assert libm.fetestexcept(FE_INVALID) == flags


def test_avx512_has_the_flagging_instruction_too():
    nest = default_nest(product("float", "min").loop_nest((96, 256), (256, 96)), MACHINES["avx512"])
    text = assembly(emit(nest.prepare_for_codegen(), AVX512).text, AVX512)
    assert "vminps" in text and "stmxcsr" in text and "{sae}" not in text


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_test_for_nan_on_integers(dtype):
    text = f"def f({dtype}(N,K) X) -> Y {{ Y(k) max=! X(n,k) == X(n,k) ? X(n,k) : X(0,k) }}"
    x = np.random.default_rng(0).integers(0, 200, (65, 32)).astype(dtype)
    np.testing.assert_array_equal(tc.define(text)(x), x.max(0))

"""Every 16-bit float and every rounding boundary, with and without conversion instructions."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tcsched as tc
from tcsched.codegen.llvm.emit import emit
from tcsched.expr.types import as_dtype, round_short
from tcsched.hardware.cpu import Processor
from tcsched.runtime.cpu.jit import assembly
from tests.autoschedule.machines import AVX2, AVX512, NEON
from tests.codegen.llvm.emitting import emit_for

TYPES = {"half": np.float16, "bfloat16": ml_dtypes.bfloat16}
SSE2 = Processor(AVX2.triple, "x86-64", "+sse2")
F16C = replace(AVX2, features=f"{AVX2.features},+f16c")
each_type = pytest.mark.parametrize("name", TYPES)


@pytest.fixture(params=["this processor", "integer instructions"])
def emitter(request, monkeypatch):
    if request.param != "this processor":
        emit_for(SSE2, monkeypatch)


def converting(source, target, size):
    body = f"Y(i) = {target}(X(i))"
    nest = tc.define(f"def f({source}(N) X) -> ({target}(N) Y) {{ {body} }}").loop_nest((size,))
    return nest.vectorize("Y.i")


def assert_same_bits(found, expected):
    with np.errstate(invalid="ignore"):
        found, expected = found.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(found, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


def boundaries(name, dtype):
    """Each tie and its two neighbours in `dtype`, and the 16-bit floats that they round to."""
    infinity = np.array(np.inf, TYPES[name]).view(np.uint16)
    codes = np.arange(infinity + 1, dtype=np.uint16)
    grid = codes.view(TYPES[name]).astype(np.float64)
    grid[-1] = 2 * grid[-2] - grid[-3]
    ties = ((grid[:-1] + grid[1:]) / 2).astype(dtype)
    values = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    rounded = np.concatenate([codes[:-1], codes[1:] & ~np.uint16(1), codes[1:]])
    special = [0, np.inf, np.nan, np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal]
    values = np.append(values, np.array(special, dtype))
    rounded = np.append(rounded.view(TYPES[name]).astype(dtype), [0, np.inf, np.nan, np.inf, 0])
    return np.append(values, -values), np.append(rounded, -rounded)


@each_type
def test_widening(emitter, name):
    x = np.arange(1 << 16, dtype=np.uint16).view(TYPES[name])
    assert_same_bits(tc.build(converting(name, "float", x.size))(x), x)


@each_type
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_rounding(emitter, name, source):
    x, expected = boundaries(name, source)
    assert_same_bits(tc.build(converting(source, name, x.size))(x), expected)


@each_type
def test_a_nan_with_any_payload_stays_a_nan(emitter, name):
    x = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001, 0x7F808000]).view(np.float32)
    assert np.isnan(tc.build(converting("float", name, x.size))(x).astype(np.float32)).all()


@each_type
def test_rounding_in_python(name):
    x, expected = (part[::7] for part in boundaries(name, np.float64))
    dtype = as_dtype(name)
    assert_same_bits(np.array([round_short(value, dtype) for value in x.tolist()]), expected)


@pytest.mark.parametrize("target", [SSE2, AVX2, F16C, AVX512, NEON], ids=lambda x: x.features)
def test_no_library_is_called(target):
    source = """def f(half(N) A, bfloat16(N) B, double(N) C) -> (half(N) X, bfloat16(N) Y) {
        X(i) = half(C(i)) + B(i)  Y(i) = bfloat16(C(i)) + A(i) }"""
    nest = tc.define(source).loop_nest((19,), (19,), (19,))
    for scheduled in (nest, nest.copy().vectorize("X.i").vectorize("Y.i")):
        text = assembly(emit(scheduled.prepare_for_codegen(), target).text, target)
        assert set(re.findall(r"^\s*(?:callq?|bl)\s+(\S+)", text, re.MULTILINE)) == {"body"}
        assert ("vcvtph2ps" in text) == (target is F16C)

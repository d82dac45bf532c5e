"""The inline math library, compiled and run."""

import ctypes
import itertools
import re

import numpy as np
import pytest

from benchmarks.accuracy import (
    HOST,
    SCALARS,
    SSE2,
    compiled,
    exact_values,
    prepare,
    sample,
    special_cases,
    special_errors,
    ulp_errors,
    write_loop,
)
from tcsched.codegen.llvm.ir import Type
from tcsched.expr import semantics
from tcsched.expr.types import as_dtype
from tcsched.hardware.cpu import Processor
from tests.builtin_truths import ARITY, TRUTHS

X86 = "x86_64-unknown-linux-gnu"
AVX2 = Processor(X86, "haswell", "+avx,+avx2,+fma")
AVX512 = Processor(X86, "skylake-avx512", "+avx,+avx2,+fma,+avx512f")
ARM = Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
RUNNABLE = [HOST, SSE2] if HOST.is_x86 else [HOST]

OSCILLATING = ("j0", "j1", "y0", "y1")  # C libraries bound only their absolute error

every_builtin = pytest.mark.parametrize("name", sorted(ARITY))
both_widths = pytest.mark.parametrize("dtype", SCALARS)


def evaluated(name, dtype, args):
    function = semantics.builtin(name, as_dtype(dtype))
    with np.errstate(all="ignore"):
        return np.array([function(*map(float, point)) for point in zip(*args, strict=True)], dtype)


def awkward(dtype, count):
    """Every combination of `count` special values, as one array for each argument."""
    info = np.finfo(dtype)
    sizes = [0, np.inf, 1, info.max]
    if count < 3:
        sizes += [0.5, 2, 3, 2.5, info.smallest_subnormal, info.tiny, 2.0**info.nmant + 1, 1e30]
    values = [np.nan, *sizes, *(-float(size) for size in sizes)]
    return list(np.array(list(itertools.product(values, repeat=count)), dtype).T)


def assert_agree(values, expected, args, *, signed_zeros=True):
    info = np.finfo(values.dtype)
    with np.errstate(all="ignore"):
        agree = np.isclose(values, expected, 16 * info.eps, info.smallest_subnormal, equal_nan=True)
    if signed_zeros:
        agree &= (np.signbit(values) == np.signbit(expected)) | np.isnan(expected)
    assert agree.all(), np.column_stack([*args, values, expected])[~agree]


@both_widths
@every_builtin
def test_error_against_mpmath(name, dtype):
    args = sample(name, dtype, 60 if name in OSCILLATING else 250)
    exact = exact_values(name, dtype, args)
    for target, lanes in itertools.product(RUNNABLE, (0, 8)):
        values = compiled(name, dtype, lanes, target)(*args)
        errors = ulp_errors(values, exact)
        if name in OSCILLATING:
            errors *= np.minimum(abs(values), 1)
        assert errors.max() <= TRUTHS[name].ulps, [arg[errors.argmax()] for arg in args]


@both_widths
@every_builtin
def test_special_values(name, dtype):
    args, exact = special_cases(name, dtype)
    for target, lanes in zip(RUNNABLE * 2, (4, 3, 0), strict=False):
        errors = special_errors(name, compiled(name, dtype, lanes, target)(*args), exact)
        assert errors.max() <= TRUTHS[name].ulps, [arg[errors.argmax()] for arg in args]
    # SciPy's functions lose some digits far out in a tail.
    errors = special_errors(name, evaluated(name, dtype, args), exact)
    loose = dtype is np.float64 and name in ("erfcx", "normcdf")
    assert errors.max() <= (1000 if loose else TRUTHS[name].ulps), [
        arg[errors.argmax()] for arg in args
    ]


IN_C = [name for name in sorted(ARITY) if hasattr(ctypes.CDLL(None), name)]


@pytest.mark.parametrize("name", [name for name in IN_C if name not in OSCILLATING])
def test_special_values_match_the_c_library(name):
    function = getattr(ctypes.CDLL(None), name)
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * ARITY[name]
    args = awkward(np.float64, ARITY[name])
    expected = np.array([function(*point) for point in zip(*args, strict=True)])
    values = compiled(name, np.float64)(*args)
    assert_agree(values, expected, args, signed_zeros=name not in ("fmax", "fmin"))


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.cpu)
@pytest.mark.parametrize(
    "name", ["exp", "log", "tanh", "exp2", "expm1", "log2", "log10", "log1p", "sinh", "cosh", "sin"]
)
def test_a_million_floats_spread_over_all_bit_patterns(name, target):
    x = np.arange(0, 1 << 32, 4099, dtype=np.uint32).view(np.float32)
    values = compiled(name, np.float32, target=target)(x)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(float))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        errors = abs(values - exact)[finite] / np.spacing(abs(rounded[finite]))
    np.testing.assert_array_equal(values[~finite], rounded[~finite])
    assert errors.max() <= 4


@both_widths
@pytest.mark.parametrize(
    ("name", "inverse"),
    [("exp", np.log), ("expm1", np.log), ("exp2", np.log2), ("exp10", np.log10)]
    + [(name, lambda most: np.log(most) + np.log(2)) for name in ("sinh", "cosh")],
)
def test_overflow_starts_at_the_right_argument(name, inverse, dtype):
    edge = dtype(inverse(float(np.finfo(dtype).max)))
    x = edge + np.arange(-3, 4, dtype=dtype) * np.spacing(edge)
    overflows = [value > float(np.finfo(dtype).max) for value in exact_values(name, dtype, [x])]
    assert any(overflows) and not all(overflows)
    assert np.isinf(compiled(name, dtype)(x)).tolist() == overflows


@both_widths
@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.cpu)
def test_results_that_programs_expect_to_be_exact(dtype, target):
    def run(name, *args):
        return compiled(name, dtype, target=target)(*args).tolist()

    info = np.finfo(dtype)
    exponents = list(range(info.minexp - info.nmant, info.maxexp))
    assert run("exp2", exponents) == [2.0**e for e in exponents]
    assert run("log2", [2.0**e for e in exponents]) == exponents
    assert run("log10", [10.0**e for e in range(11)]) == list(range(11))
    assert run("exp", [0]) == run("cos", [0]) == run("cosh", [0]) == [1]
    assert run("tanh", [20, -20]) == run("erf", [6, -6]) == [1, -1]
    bases, powers = np.mgrid[-15:16, 0:7].reshape(2, -1)
    assert run("pow", bases, powers) == (bases**powers).tolist()


@both_widths
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_never_pass_one(name, dtype):
    assert abs(compiled(name, dtype)(np.linspace(-25, 25, 500_001))).max() <= 1


@both_widths
def test_sin_beside_multiples_of_pi_and_huge_neighbours(dtype):
    limit = 2.0**16 if dtype is np.float32 else 2.0**30
    x = (np.geomspace(1, limit, 400).round() * (np.pi / 2)).astype(dtype)
    sin = compiled("sin", dtype)
    assert ulp_errors(sin(x), exact_values("sin", dtype, [x])).max() <= 4
    mixed = np.column_stack([x, np.full_like(x, 1e30)]).ravel()
    np.testing.assert_array_equal(sin(mixed)[::2], sin(x))


@both_widths
@pytest.mark.parametrize(
    ("name", "last"),
    [("pow", y) for y in (-1, 0, 0.5, 1, 2, 3, 4, -0.75)]
    + [(name, y) for name in ("fmax", "fmin") for y in (0, np.nan)],
)
def test_a_constant_last_argument(name, last, dtype):
    x = np.concatenate([*awkward(dtype, 1), np.linspace(-9, 9, 101, dtype=dtype)])
    args = [x, np.full_like(x, last)]
    values = compiled(name, dtype, last=last)(x)
    with np.errstate(all="ignore"):
        expected = getattr(np, "float_power" if name == "pow" else name)(*args).astype(dtype)
    assert_agree(values, expected, args, signed_zeros=name == "pow")


def assembly(name, type, target, last=None):
    machine, module = prepare(write_loop(name, type, target, last), target)
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    ("name", "last", "most"),
    [("exp", None, 15), ("tanh", None, 16), ("log", None, 27), ("fmax", 0, 1), ("fmin", 6, 1)],
)
def test_arithmetic_instructions_on_avx2(name, last, most):
    text = assembly(name, Type("float", 8), AVX2, last)
    arithmetic = re.findall(r"^\tv(?!mov|p?broadcast|zeroupper|p?xor)\w+", text, re.MULTILINE)
    assert "call" not in text
    assert 0 < len(arithmetic) <= most


@every_builtin
def test_compiles_for_other_processors(name):
    for target, (scalar, size) in itertools.product(
        [AVX512, SSE2, ARM], [("float", 4), ("double", 8)]
    ):
        text = assembly(name, Type(scalar, target.vector_bytes // size), target)
        called = re.findall(r"^\t(?:callq|bl)\t(\w+)", text, re.MULTILINE)
        assert all(hasattr(ctypes.CDLL(None), symbol) for symbol in called)
        assert not (called and name in ("exp", "log", "tanh", "erf"))

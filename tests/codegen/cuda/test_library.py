"""The device library. On a GPU these tests check its PTX, and on the simulator the twins."""

import bisect
import itertools
import re
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcsched.codegen.cuda import library
from tcsched.codegen.cuda.library import prelude
from tcsched.codegen.cuda.values import TYPES, function
from tcsched.expr import semantics
from tcsched.expr.types import FLOAT32, FLOAT64, as_dtype
from tcsched.runtime.cuda.nvrtc import compile_cuda
from tests.builtin_truths import ARITY
from tests.codegen.cuda.edges import PLAIN, SHORT, assert_same, edges
from tests.helpers import numbers
from tests.runtime.cuda.launching import kernel, launch

REDUCERS = {"Sum": np.add, "Product": np.multiply, "Min": np.minimum, "Max": np.maximum}


def arithmetic_case(name):
    calls = {"min": "min(a, b)", "max": "max(a, b)"}
    if name != "bool":
        calls |= {"+": "add(a, b)", "-": "sub(a, b)", "*": "mul(a, b)", "/": "div(a, b)"}
        calls |= {"%": "mod(a, b)", "neg": "neg(a)", "abs": "abs(a)"}
    body = "auto a = x[blockIdx.x], b = x[t]; y += blockIdx.x * blockDim.x + t;"
    body += "".join(f"*y = tc::{call}; y += gridDim.x * blockDim.x;" for call in calls.values())
    return kernel(f"{TYPES[name]}* y, const {TYPES[name]}* x", body), list(calls)


@pytest.mark.parametrize("name", PLAIN)
def test_arithmetic_matches_the_evaluator(gpu_target, name):
    (text, operators), x, dtype = arithmetic_case(name), edges(name), as_dtype(name)
    y = np.zeros((len(operators), x.size**2), name)
    y, _ = launch(gpu_target, text, y, x, grid=x.size, block=x.size)
    pairs = list(itertools.product(x.tolist(), repeat=2))
    for op, found in zip(operators, y, strict=True):
        if op in ("neg", "abs"):
            expected = [semantics.unary(op.replace("neg", "-"), dtype)(a) for a, _ in pairs]
        else:
            expected = [semantics.binary(op, dtype)(a, b) for a, b in pairs]
        assert_same(found, np.array(expected, name), op, zero_signs=op not in ("min", "max"))


def cast_case(name):
    parameters = ", ".join(f"{kind}* to_{target}" for target, kind in TYPES.items())
    body = "".join(f"to_{target}[t] = tc::cast<{kind}>(x[t]);" for target, kind in TYPES.items())
    return kernel(f"const {TYPES[name]}* x, {parameters}", body)


@cache
def short_sizes(name):
    """The type's values from 0 to infinity, and the points halfway between them."""
    top = np.array(np.inf, SHORT[name]).view(np.uint16)
    sizes = np.arange(top + 1, dtype=np.uint16).view(SHORT[name]).astype(float)
    steps = np.diff(sizes[:-1])
    return sizes, (sizes[:-1] + np.append(steps, steps[-1]) / 2).tolist()


def nearest_short(value, name):
    """By a search, in which Python compares integers with floats exactly."""
    if value != value:
        return value
    sizes, ties = short_sizes(name)
    below = bisect.bisect_left(ties, abs(value))
    is_tie = below < len(ties) and ties[below] == abs(value)
    return np.copysign(sizes[below + (is_tie and below % 2)], float(value))


@pytest.mark.parametrize("name", TYPES)
def test_casts_between_all_types(gpu_target, name):
    x = edges(name)
    outputs = [np.zeros(x.size, SHORT.get(target, target)) for target in TYPES]
    _, *outputs = launch(gpu_target, cast_case(name), x, *outputs, block=x.size)
    source = "float32" if name in SHORT else name
    values = x.astype(source).tolist()
    for target, found in zip(TYPES, outputs, strict=True):
        if target in SHORT:
            assert_same(found.astype(float), [nearest_short(v, target) for v in values], target)
        else:
            convert = semantics.cast(as_dtype(source), as_dtype(target))
            assert_same(found, np.array([convert(value) for value in values], target), target)


def short_case(name):
    kind = TYPES[name]
    body = f"""int i = blockIdx.x * 256 + t;
        {kind} x = {{(unsigned short)i}};
        y[i] = tc::cast<float>(x);
        y[i + 65536] = tc::cast<float>(tc::cast<{kind}>(y[i] * 0.75f));
        y[i + 131072] = tc::cast<float>(tc::max(tc::min(x, tc::infinity<{kind}>()), {kind}{{}}));
        if (i == 0) y[196608] = tc::cast<float>(tc::nan<{kind}>());"""
    return kernel("float* y", body)


@pytest.mark.parametrize("name", SHORT)
def test_every_16_bit_float(gpu_target, name):
    (y,) = launch(gpu_target, short_case(name), np.zeros(196609, "f"), grid=256, block=256)
    with np.errstate(invalid="ignore"):
        x = np.arange(65536, dtype=np.uint16).view(SHORT[name]).astype("f")
        scaled = (x * np.float32(0.75)).astype(SHORT[name]).astype("f")
        assert_array_equal(y, np.concatenate([x, scaled, np.maximum(x, 0), [np.nan]]))


def operands(name, *shape):
    """Values whose sums and products are exact, or wrap, in any order."""
    rng = np.random.default_rng(shape)
    if name == "bool":
        return rng.random(shape) < rng.choice([0, 0.5, 1], (*shape[:-1], 1))
    if name[0] == "f":
        return rng.choice([-1, 1, 2, -0.5], shape, p=[0.47, 0.47, 0.03, 0.03]).astype(name)
    info = np.iinfo(name)
    return rng.integers(info.min, info.max, shape, name) | 1


def atomic_case(name):
    body = f"""__shared__ {TYPES[name]} s[4 * 5];
        if (t < 20) s[t] = y[t];
        __syncthreads();"""
    for row, reducer in enumerate(REDUCERS):
        body += f"""tc::atomic<tc::{reducer}>(&s[{5 * row} + t % 5], x[t % 5 * 12 + t / 5]);
                    tc::atomic<tc::{reducer}>(&z[{5 * row} + t % 5], x[t % 5 * 12 + t / 5]);"""
    body += "__syncthreads(); if (t < 20) y[t] = s[t];"
    return kernel("T* y, T* z, const T* x", body, f"using T = {TYPES[name]};")


@pytest.mark.parametrize("name", PLAIN)
def test_atomics_on_shared_and_global_memory(gpu_target, name):
    start, x = operands(name, 4, 5), operands(name, 5, 12)
    if name[0] == "f":
        x[0, 3] = start[:, 1] = np.nan
    y, z, _ = launch(gpu_target, atomic_case(name), start, start, x, block=60)
    expected = [
        fold(first, fold.reduce(x, 1, name))
        for fold, first in zip(REDUCERS.values(), start, strict=True)
    ]
    assert_array_equal([y, z], [expected, expected])


def reduce_case(name, threads):
    """Every reducer at every width in a row, each with just the scratch that it is said to need."""
    widths = [width for width in range(1, threads + 1) if threads % width == 0]
    body = ""
    for width in widths:
        size = library.scratch_elements(width, threads)
        body += f"__shared__ T s{width}[{size}];" if size else f"auto s{width} = nullptr;"
        for reducer in REDUCERS:
            call = f"tc::reduce<tc::{reducer}, {width}, {threads}>(x[t], s{width})"
            body += f"y[t] = {call}; y += {threads};\n"
    return kernel("T* y, const T* x", body, f"using T = {TYPES[name]};"), widths


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("float32", (32, 32)),
        ("int32", (8, 3, 8)),
        ("float64", (44,)),
        ("int8", (160,)),
        ("bool", (64,)),
        ("uint64", (1021,)),
        ("int64", (1,)),
    ],
)
def test_reductions_of_every_width(gpu_target, name, block):
    threads = int(np.prod(block))
    (text, widths), x = reduce_case(name, threads), operands(name, threads, 1).ravel()
    y, _ = launch(gpu_target, text, np.zeros((len(widths), 4, threads), name), x, block=block)
    for width, found in zip(widths, y, strict=True):
        expected = [fold.reduce(x.reshape(-1, width), 1, name) for fold in REDUCERS.values()]
        assert_array_equal(found[:, ::width], expected, f"width {width}")


def move_case(size):
    body = f"""__shared__ __align__(16) short s[32 * 8];
        alignas(16) short r[8];
        tc::prefetch(x + t);
        tc::move<{size}>(r, x + {size // 2} * t);
        r[0] += 1;
        tc::move<{size}>(s + {size // 2} * t, r);
        __syncthreads();
        tc::move<{size}>(r, s + {size // 2} * (31 - t));
        r[0] *= 2;
        tc::move<{size}>(y + {size // 2} * t, r);"""
    return kernel("short* y, const short* x", body)


@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_wide_moves(gpu_target, size):
    x = numbers(32, size // 2, dtype="int16")
    y, _ = launch(gpu_target, move_case(size), 0 * x, x, block=32)
    x[:, 0] = 2 * (x[:, 0] + 1)
    assert_array_equal(y, x[::-1])


def copy_case(size):
    body = f"""__shared__ __align__(16) char s[2][32 * {size}];
        for (int group = 0; group < 2; ++group) {{
            tc::copy_async<{size}>(&s[group][{size} * t], x + {size} * (32 * group + t));
            tc::commit_copies();
        }}
        tc::wait_copies<1>();
        __syncthreads();
        tc::move<{size}>(y + {size} * t, &s[0][{size} * (31 - t)]);
        tc::wait_copies<0>();
        __syncthreads();
        tc::move<{size}>(y + {size} * (32 + t), &s[1][{size} * (31 - t)]);"""
    return kernel("char* y, const char* x", body)


@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_asynchronous_copies(gpu_target, size):
    x = numbers(2, 32, size, dtype="int8")
    assert_array_equal(launch(gpu_target, copy_case(size), 0 * x, x, block=32)[0], x[:, ::-1])


BYTES = list(itertools.product(["int8", "uint8"], repeat=2))


def dp4a_case(left, right):
    parameters = f"int* c, const {TYPES[left]}* a, const {TYPES[right]}* b"
    return kernel(parameters, "c[t] = tc::dp4a(a + 4 * t, b + 4 * t, c[t]);")


@pytest.mark.parametrize(("left", "right"), BYTES)
def test_dp4a(gpu_target, left, right):
    a, b, c = operands(left, 64, 4), operands(right, 64, 4)[::-1], operands("int32", 64)
    c[:8] = 2**31 - 1
    found = launch(gpu_target, dp4a_case(left, right), c, a, b, block=64)[0]
    assert_array_equal(found, c + (a.astype("i") * b).sum(1, "i"))


MMA = [*BYTES, *((name, name) for name in (*SHORT, "float32"))]


def mma_case(left, right):
    """`a` is 16 x K and `b` is 8 x K. The places are those of the PTX manual."""
    body = """constexpr int W = 4 / sizeof(*a), K = 8 * W;
        int g = t / 4, q = t % 4;
        alignas(16) A x[4 * W];
        alignas(16) B y[2 * W];
        for (int i = 0; i < 4 * W; ++i)
            x[i] = a[(g + i / W % 2 * 8) * K + q * W + i % W + (i >= 2 * W) * K / 2];
        for (int i = 0; i < 2 * W; ++i) y[i] = b[g * K + q * W + i % W + (i >= W) * K / 2];
        c += 8 * g + 2 * q;
        tc::mma(c[0], c[1], c[64], c[65], x, y);"""
    total = "int" if "int" in left else "float"
    aliases = f"using A = {TYPES[left]}; using B = {TYPES[right]};"
    return kernel(f"{total}* c, const A* a, const B* b", body, aliases)


@pytest.mark.parametrize(("left", "right"), MMA)
def test_mma(gpu_target, left, right):
    depth, total = 32 // as_dtype(left).size, "int32" if "int" in left else "float32"
    a = numbers(16, depth, dtype="int8").astype(SHORT.get(left, left))
    b = numbers(8, depth, dtype="int8").astype(SHORT.get(right, right))
    c = numbers(2, 64, dtype=total).reshape(16, 8)
    found = launch(gpu_target, mma_case(left, right), c, a, b, block=32)[0]
    assert_array_equal(found, c + a.astype(total) @ b.astype(total).T)


def test_mma_rounds_floats_to_tf32(gpu_target):
    a = np.resize(np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, 1 + 3 * 2**-12]), (16, 8))
    text = mma_case("float32", "float32")
    found = launch(gpu_target, text, 0 * a, a, np.eye(8, dtype="f"), block=32)[0]
    assert_array_equal(found, np.resize([1 + 2**-10, -1 - 2**-10, 1, 1 + 2**-10], (16, 8)))


MATRICES = list(itertools.product([1, 2, 4], ["false", "true"]))


def matrices_case(count, transposed):
    body = f"""__shared__ __align__(16) short s[32 * 24];
        alignas(16) short r[{2 * count}];
        tc::move<16>(s + 24 * t, x + 8 * t);
        __syncthreads();
        tc::load_matrices<{count}, {transposed}>(r, s + 24 * t);
        for (int i = 0; i < {2 * count}; ++i) y[i / 2 * 64 + 2 * t + i % 2] = r[i];"""
    return kernel("short* y, const short* x", body)


@pytest.mark.parametrize(("count", "transposed"), MATRICES)
def test_load_matrices(gpu_target, count, transposed):
    x = np.arange(256, dtype="int16").reshape(4, 8, 8)
    y, _ = launch(gpu_target, matrices_case(count, transposed), 0 * x[:count], x, block=32)
    assert_array_equal(y, (x.mT if transposed == "true" else x)[:count])


def compiled(text, architecture):
    pytest.importorskip("cuda.bindings")
    return compile_cuda(prelude(text) + text, architecture)


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_everything_compiles_for_a_gpu(architecture):
    cases = [arithmetic_case(name)[0] for name in PLAIN] + [cast_case(name) for name in TYPES]
    cases += [*map(short_case, SHORT), *map(atomic_case, PLAIN)]
    cases += [reduce_case(name, 96)[0] for name in ("float32", "int8")]
    cases += [case(size) for case in (move_case, copy_case) for size in (2, 4, 8, 16)]
    cases += [dp4a_case(*pair) for pair in BYTES] + [matrices_case(*pair) for pair in MATRICES]
    cases += [mma_case(*pair) for pair in MMA if architecture >= 80]
    text = "\n".join(
        f"namespace n{number} {{ {case.replace('void k(', f'void k{number}(')} }}"
        for number, case in enumerate(cases)
    )
    result = compiled(text, architecture)
    assert len(result.report) == len(cases)
    assert ("min.NaN.f32" in result.ptx) == ("cp.async" in result.ptx) == (architecture >= 80)


def test_every_builtin_has_its_exact_type_on_a_gpu():
    checks = [
        f"{{ auto y = {function(name, dtype)}({', '.join([one] * count)}); "
        f"static_assert(sizeof y == {dtype.size}); }}"
        for name, count in ARITY.items()
        for dtype, one in ((FLOAT32, "1.0f"), (FLOAT64, "1.0"))
    ]
    assert compiled(kernel("", "".join(checks)), 75).report


def test_wide_moves_are_single_instructions_on_registers():
    result = compiled(move_case(16), 80)
    accesses = re.findall(r"\b(?:ld|st)\.(?:global|shared|local)\S*", result.ptx)
    assert [re.sub(r"\.[a-z]32$", "", access) for access in accesses] == [
        "ld.global.v4",
        "st.shared.v4",
        "ld.shared.v4",
        "st.global.v4",
    ]
    assert result.report[0].stack_frame == 0


def test_the_prelude_holds_only_what_is_used():
    assert library.prelude("y = expf(x);") == ""
    defined = re.findall(r"TC_INLINE \w+ (\w+)\(", library.prelude("tc::abs(x)"))
    assert defined == ["wrapping", "neg", "abs"]
    assert "bf16" not in library.prelude("tc::half x; tc::mma()")


def test_each_part_brings_all_that_it_needs():
    names = sorted({name for part in library._parts() for name in part.defines})
    preludes = [library.prelude(f"tc::{name}") for name in names]
    text = "".join(
        prelude.replace("namespace tc {", f"namespace {name}_alone {{")
        for name, prelude in zip(names, preludes, strict=True)
    )
    assert compiled(text + kernel("", ""), 80).report

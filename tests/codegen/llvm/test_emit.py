"""The LLVM emitter against the evaluator and NumPy, at every vector width."""

import ctypes
import itertools
import mmap
import re

import numpy as np
import pytest

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.codegen.llvm.emit import emit
from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import host
from tcsched.runtime.cpu.jit import assembly
from tests.autoschedule.machines import AVX2, AVX512, MACHINES, NEON
from tests.codegen.llvm.emitting import emit_for
from tests.helpers import default_nest

TYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
TYPES += ["float32", "float64"]
# IR for these holds no instruction of one processor, so it runs on whichever is here.


class Wide(Processor):
    """Vectors as wide as AVX-512's, in this machine's instructions."""

    vector_bytes, vector_registers = 64, 32


WIDTHS = {
    16: NEON,
    32: host().target,
    64: Wide(host().target.triple, host().target.cpu, host().target.features),
}


@pytest.fixture(params=WIDTHS)
def width(request, monkeypatch):
    return emit_for(WIDTHS[request.param], monkeypatch)


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype.startswith("float"):
        return np.array([0, 1, -1, 2.5, -7.25, 1e30, -3e9, np.inf, -np.inf, np.nan], dtype)
    info = np.iinfo(dtype)
    return np.array([0, 1, 3, 9, info.max, info.min, *([-1, -4] if info.min else [])], dtype)


def assert_like_evaluator(nest, *inputs):
    found, expected = (
        tc.build(nest, schedule=tc.Schedule())(*inputs),
        tc.SimpleIREvaluator(nest)(*inputs),
    )
    for a, b in zip(*(x if isinstance(x, tuple) else [x] for x in (found, expected)), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_operators_and_casts_at_edge_values(dtype, vectorized):
    formulas = [f"A(i) {op} B(i)" for op in ("+", "-", "*", "/", "%", "<", ">=", "==", "!=")]
    formulas += ["min(A(i), B(i))", "max(A(i), B(i))", "max(A(i), 1)", "abs(A(i))", "-A(i)"]
    formulas += ["A(i) < B(i) ? A(i) : B(i)", "A(i) / 4", *(f"{other}(A(i))" for other in TYPES)]
    names = [f"Y{n}" for n in range(len(formulas))]
    body = " ".join(f"{name}(i) = {text}" for name, text in zip(names, formulas, strict=True))
    op = tc.define(f"def f({dtype}(N) A, {dtype}(N) B) -> ({', '.join(names)}) {{ {body} }}")
    a, b = map(np.array, zip(*itertools.product(edge_values(dtype), repeat=2), strict=True))
    nest = op.loop_nest(a, b)
    for name in names if vectorized else ():
        nest.vectorize(f"{name}.i")
    assert_like_evaluator(nest, a, b)


def fenced(values, *, at_end):
    """A copy of `values` that touches a page which cannot be read."""
    page = mmap.PAGESIZE
    pages = -(-values.nbytes // page)
    block = np.frombuffer(mmap.mmap(-1, (pages + 2) * page), np.uint8)
    for start in (0, (pages + 1) * page):
        address = ctypes.c_void_p(block.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    first = (pages + 1) * page - values.nbytes if at_end else page
    copy = block[first : first + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_strided_loads_stay_inside_their_array(dtype, width):
    patterns = [(1, 1, 13), (2, 1, 16), (2, 2, 11), (3, 2, 21), (3, 3, 2), (4, 4, 19), (7, 5, 17)]
    patterns += [(-1, 1, 37), (-2, 2, 9), (-3, 1, 16), (20, 18, 35)]
    for step, taps, count in patterns:
        first = max(0, -step * (count - 1))
        values = np.arange(abs(step) * (count - 1) + taps).astype(dtype)
        source = f"Y(t, i) = X({first} + {step} * i + t) where t in 0:{taps}, i in 0:{count}"
        nest = tc.define(f"def f({dtype}(N) X) -> Y {{ {source} }}").loop_nest(values)
        kernel = tc.build(nest.unroll("Y.t").vectorize("Y.i"))
        expected = values[first + step * np.arange(count) + np.arange(taps)[:, None]]
        for at_end in (False, True):
            out = fenced(np.zeros_like(expected), at_end=at_end)
            kernel(fenced(values, at_end=at_end), outputs=out)
            np.testing.assert_array_equal(out, expected)


def test_a_symbolic_vector_loop_runs_at_every_length(width):
    n = tc.Var("N")
    x = tc.Buffer("x", "float32", (n,))
    twice = tc.Compute("twice", (n,), lambda i: x[i] * 2 + i)
    total = tc.Reduce("total", (), tc.Sum, lambda i: x[i] + 1, over=(n,))
    kernel = tc.build(tc.LoopNest([twice, total]).vectorize("twice.i").vectorize("total.i"))
    for length in range(140):
        values = fenced(np.arange(length, dtype="f4"), at_end=True)
        doubled, summed = kernel(values)
        np.testing.assert_array_equal(doubled, 3 * values)
        assert summed == length * (length + 1) // 2


@pytest.mark.parametrize("number", range(len(OPERATORS)), ids=[x.name for x in OPERATORS])
def test_operators_at_other_vector_widths(number, monkeypatch):
    operator, machine = OPERATORS[number], emit_for(WIDTHS[(16, 64)[number % 2]], monkeypatch)
    inputs = operator.inputs("ragged")
    nest = default_nest(tc.define(operator.source).loop_nest(*inputs), machine)
    expected = operator.expected(inputs)
    np.testing.assert_allclose(tc.build(nest)(*inputs), expected, 0, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("types", [("int8", "int8"), ("uint8", "int8"), ("int16", "int16")])
def test_sums_of_small_products_wrap_like_int32(types):
    head = "def f({}(M,K) A, {}(N,K) B) -> C".format(*types)
    op = tc.define(head + "{ C(m,n) +=! A(m,k) * B(n,k) }")
    rng = np.random.default_rng(0)
    a, b = (
        rng.choice(edge_values(t), (rows, 131)) for t, rows in zip(types, (50, 77), strict=True)
    )
    np.testing.assert_array_equal(op(a, b), a.astype("i4") @ b.astype("i4").T)
    assert "pmadd" in op.compile(a, b, target="cpu:haswell").source
    with_vnni = "vpdpbusd" if types[0] == "uint8" else "pmadd"
    assert with_vnni in op.compile(a, b, target="cpu:cascadelake").source


def test_a_temporary_too_large_for_memory_is_a_memory_error():
    n = tc.Var("N")
    cube = tc.Compute("cube", (n, n, n), lambda i, j, k: i + j + k)
    corner = tc.Compute("corner", (1,), lambda i: tc.where(n > 0, cube[0, 0, 0], 0))
    kernel = tc.build(tc.LoopNest([corner]), schedule=tc.Schedule())
    assert kernel(N=3) == [0]
    for size in (2**19, 2**22):  # the bytes of the second are 0 modulo 2**64
        with pytest.raises(MemoryError):
            kernel(N=size)


def innermost_loops(text):
    """The instructions of each basic block that jumps back to its own label."""
    blocks = re.split(r"^(\.LBB\d+_\d+):", text, flags=re.MULTILINE)
    for label, body in zip(blocks[1::2], blocks[2::2], strict=True):
        if jump := re.search(rf"{re.escape(label)}$", body, flags=re.MULTILINE):
            yield body[: jump.end()].splitlines()


@pytest.mark.parametrize("name", ["gemm_1024", "gemm_1024_f64", "gemm_ragged", "gemm_int8"])
@pytest.mark.parametrize("machine", ["avx2", "avx512", "neon"])
def test_accumulators_stay_in_registers(machine, name):
    operator = next(x for x in OPERATORS if x.name == name)
    target = MACHINES[machine].target
    nest = tc.define(operator.source).loop_nest(*operator.shapes(*operator.sizes[-1]))
    text = assembly(
        emit(default_nest(nest, MACHINES[machine]).prepare_for_codegen(), target).text, target
    )
    register = {AVX2: "ymm", AVX512: "zmm", NEON: "v"}[target]

    def multiplies(lines):
        return sum(
            bool(re.search(rf"(fmadd|pmaddwd|mla|mlal2?)\w*\s.*{register}", x)) for x in lines
        )

    hottest = max(innermost_loops(text), key=multiplies)
    assert multiplies(hottest) >= 8
    assert not [line for line in hottest if re.search(r"Spill|Reload", line)]
    assert not [line for line in hottest if re.search(r"\bst[rp]\b|mm\d+, .*\)$", line)]


def test_a_window_in_empty_loops_takes_no_memory():
    x = tc.Buffer("x", "float32", (tc.Var("M"),))
    nest = tc.LoopNest([tc.Compute("y", x.shape, lambda i: x[i] * 2)])
    nest.split("y.i", 8).split_with_tail("y.i_outer", 8).split_with_tail("y.i_inner", 3)
    nest.reorder("y.i_inner_inner", "y.i_outer_inner", "y.i_outer_outer")
    nest.cache_read("x").compute_at("x_cache", "y.i_outer_inner")
    kernel = tc.build(nest)
    for length in (0, 5, 200):
        values = np.arange(length, dtype="f4")
        np.testing.assert_array_equal(kernel(values), 2 * values)

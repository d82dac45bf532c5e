"""Exported CUDA source: built by nvcc, and run against the mock runtime in mock/."""

import ctypes
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tcsched as tc
from tcsched.runtime.cuda import simulator
from tests.runtime.test_faults import TABLE, narrowing, picking
from tests.targets.export import programs as c
from tests.targets.export.programs import numbers

pytestmark = c.needs_gcc

MOCK, TARGET = Path(__file__).with_name("mock"), "cuda:sm_80"


class Stream(ctypes.Structure):
    NAMES = "allocations_left launches_left is_capturing blocks_held waits most_shared"
    _fields_ = [(name, ctypes.c_long) for name in NAMES.split()]


def kernels():
    """`run` and `kernel0` are also names inside the source, and `M_SQRT1_2` is a macro."""
    pick = tc.define(
        """def f(float(M, K) A, int32(N) I, float scale, int shift) -> (Y) {
            T(m, k) = scale * A(m, k + shift)
            Y(n, k) = T(I(n), k) + shift
        }""",
        dynamic=["M", "K", "N"],
    ).loop_nest((4, 9), (3,), 1.0, 2)
    pick.bind("T.m", "blockIdx.x").bind("Y.n", "blockIdx.y")
    yield "narrow", tc.build(narrowing(), TARGET)
    yield "run", tc.build(pick.bind("Y.k", "blockIdx.x"), TARGET)

    op = tc.define("def f(float(B, M, N) X) -> (Y) { Y(m, n) +=! X(b, m, n) }", dynamic=["B"])
    steps = op.loop_nest((2, 3, 5)).reorder("Y.b", "Y.m", "Y.n").bind("Y.m", "blockIdx.x")
    yield "kernel0", tc.build(steps, TARGET)

    flip = tc.define("def f(float(M, N) X) -> (Y) { T(m, n) = X(m, n)  Y(m, n) = T(m, N - 1 - n) }")
    wide = flip.loop_nest((2, 16384)).compute_at("T", "Y.m").bind("Y.m", "blockIdx.x")
    for loop in ("T.n", "Y.n"):
        wide.split(loop, 64).bind(f"{loop}_inner", "threadIdx.x")
    yield "flip", tc.build(wide, TARGET)

    op = tc.define("def f(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }")
    yield "product", op.compile((130, 24), (24, 200), target=TARGET)

    text = "def f(float(M, N) M_PI, float(N) M_SQRT1) -> (Y) { Y(m, n) = M_SQRT1(n) + M_PI(m, n) }"
    yield "add_row", tc.define(text, dynamic=["M", "N"]).compile((2, 3), (3,), target=TARGET)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    for name, kernel in kernels():
        assert kernel.export(folder / name) == (folder / f"{name}.h", folder / f"{name}.cu")
    return folder


@pytest.fixture(scope="module")
def exported(folder):
    """All the functions, linked into one library."""
    sources = sorted(folder.glob("*.cu"))
    flags = ["-std=gnu++17", "-w", "-shared", "-fPIC", "-Wl,--no-undefined"]
    flags += [
        "-Wl,--allow-multiple-definition",
        f"-I{MOCK}",
        f"-I{Path(simulator.__file__).parent}",
    ]
    c.run(folder, "g++", *flags, MOCK / "runtime.cpp", "-xc++", *sources, "-o", "all.so")
    library = ctypes.CDLL(folder / "all.so")
    return SimpleNamespace(**{path.stem: c.caller(library[path.stem]) for path in sources})


def pick(exported, stream, rows=(3, 0, 3), width=9):
    a, y = numbers(4, width), np.zeros((len(rows), width - 2), np.float32)
    scale, rows = ctypes.c_float(0.5), np.int32(rows)
    status = exported.run(a, rows, scale, y, 4, width, len(rows), ctypes.pointer(stream))
    assert stream.blocks_held == 0
    return status, y, a


def test_scalars_sizes_and_temporaries(exported):
    for rows, width in [([3, 0, 3], 9), ([1], 40), ([], 5), ([2], 2)]:
        status, y, a = pick(exported, Stream(-1, -1), rows, width)
        assert status == c.OK
        np.testing.assert_array_equal(y, 0.5 * a[rows, 2:] + 2)


def test_a_bad_subscript_is_reported_unless_a_graph_is_capturing(exported):
    assert pick(exported, Stream(-1, -1), [0, 4])[0] == c.BAD_SUBSCRIPT
    capturing = Stream(-1, -1, is_capturing=1)
    assert (pick(exported, capturing, [0, 4])[0], capturing.waits) == (c.OK, 0)


def test_an_overflow_has_its_own_status(exported):
    y, stream = np.zeros(40, np.int32), ctypes.pointer(Stream(-1, -1))
    statuses = [exported.narrow(TABLE, picking(n), y, stream) for n in (1, 2, 3)]
    assert statuses == [c.OK, c.OVERFLOW, c.BAD_SUBSCRIPT]


def test_a_failure_of_cuda_stops_the_call_and_frees_its_memory(exported):
    for good in range(3):
        status, y, _ = pick(exported, Stream(good, -1))
        assert (status, y.any()) == (c.NO_MEMORY, False)
    for good in range(4):
        status, y, _ = pick(exported, Stream(-1, good))
        assert (status, y.any()) == (c.CUDA_ERROR, False)


def test_bad_arguments_are_refused_before_any_call_of_cuda(exported):
    a, rows, scale, y = numbers(4, 9), np.int32([0]), ctypes.c_float(1), numbers(9)
    for sizes in [(-1, 9, 1), (4, 1, 1), (4, 9, 65536)]:  # the last has too many blocks along y
        assert exported.run(a, rows, scale, y, *sizes, None) == c.BAD_SIZE
    for output in (None, a, y[1:]):
        assert exported.run(a, rows, scale, output, 4, 9, 1, None) == c.BAD_POINTER


def test_a_loop_on_the_host(exported, folder):
    assert "for (long long" in (folder / "kernel0.cu").read_text().split("int run(")[1]
    for count in (0, 7):
        x, y, stream = numbers(count, 3, 5), numbers(3, 5), Stream(0, -1)
        assert (exported.kernel0(x, y, count, ctypes.pointer(stream)), stream.waits) == (c.OK, 0)
        np.testing.assert_array_equal(y, x.sum(0))


def test_more_shared_memory_than_a_kernel_has_unasked(exported):
    x, y, stream = numbers(2, 16384), np.zeros((2, 16384), np.float32), Stream(0, -1)
    assert (exported.flip(x, y, ctypes.pointer(stream)), stream.most_shared) == (c.OK, 65536)
    np.testing.assert_array_equal(y, x[:, ::-1])


def test_a_default_schedule(exported):
    a, b, result = numbers(130, 24), numbers(24, 200), numbers(130, 200)
    assert exported.product(a, b, result, ctypes.pointer(Stream(-1, -1))) == c.OK
    np.testing.assert_array_equal(result, a @ b)


def test_a_default_schedule_that_fuses_symbolic_extents(exported, folder):
    assert "proved at sample values" in (folder / "add_row.h").read_text()
    assert "M_SQRT1_2" not in (folder / "add_row.cu").read_text()
    for m, n in [(1, 1), (3, 701), (130, 5)]:
        x, row, y = numbers(m, n), numbers(n), np.zeros((m, n), np.float32)
        assert exported.add_row(x, row, y, m, n, ctypes.pointer(Stream(-1, -1))) == c.OK
        np.testing.assert_array_equal(y, x + row)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_it_and_its_header_takes_a_real_stream(folder):
    (folder / "user.c").write_text('#include "run.h"\n')
    c.run(folder, "gcc", "-std=c99", *c.STRICT, "-c", "user.c")
    use = "int use(cudaStream_t stream) { return run(0, 0, 1, 0, 0, 2, 0, stream); }\n"
    (folder / "whole.cc").write_text((folder / "run.cu").read_text() + use)
    strict = ["-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra"]
    c.run(folder, "nvcc", "-std=c++17", "-arch=sm_80", *strict, "-x", "cu", "-c", "whole.cc")
    symbols = c.run(folder, "nm", "--extern-only", "--defined-only", "whole.o").decode()
    assert [name for name in symbols.split()[2::3] if not name.startswith(("_Z", "DW."))] == ["run"]


def test_an_injected_kernel_is_not_exported(tmp_path):
    code = 'extern "C" __global__ void k(float* y, const float* x) {}'
    op = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }", inject_kernel="k", cuda_code=code)
    with pytest.raises(tc.ArgumentError, match="injected"):
        op.compile((4,), target=TARGET, grid=[1], block=[4]).export(tmp_path / "f")

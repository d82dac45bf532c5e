"""Exported CUDA source, built by nvcc and run on a GPU."""

import ctypes
import shutil
import subprocess

import pytest

import tcsched as tc
from tests.targets.export import programs as c
from tests.targets.export.test_cuda import kernels

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]

OUTER = "def f(float(N) X) -> (Y) { T(i,j) = X(i) * X(j)  Y(i) +=! T(i,j) * T(j,i) }"


def build(folder, architecture):
    outer = tc.define(OUTER, dynamic=["N"]).loop_nest((8,))
    outer.bind("T.i", "blockIdx.x").bind("Y.i", "blockIdx.x")
    for name, kernel in [*kernels(), ("outer", tc.build(outer, "cuda:sm_80"))]:
        kernel.export(folder / name)
    flags = ["-std=c++17", f"-arch=sm_{architecture}", "-shared", "-Xcompiler", "-fPIC"]
    subprocess.run(["nvcc", *flags, *folder.glob("*.cu"), "-o", folder / "all.so"], check=True)
    return ctypes.CDLL(folder / "all.so")


@pytest.fixture(scope="module")
def library(real_gpu, tmp_path_factory):
    if real_gpu.architecture < 80:
        pytest.skip("needs sm_80")
    return build(tmp_path_factory.mktemp("cuda"), real_gpu.architecture)


def test_exported_functions(library, torch):
    """One test, so that parallel workers do not each build the library."""

    def call(name, *values):
        words = [ctypes.c_void_p(v.data_ptr()) if torch.is_tensor(v) else v for v in values]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        return c.caller(library[name])(*words, stream)

    def numbers(*shape):
        return torch.tensor(c.numbers(*shape), device="cuda")

    a, b, y = numbers(130, 24), numbers(24, 200), numbers(130, 200)
    assert call("product", a, b, y) == c.OK
    assert torch.equal(y.cpu(), a.cpu() @ b.cpu())

    x, y = numbers(2, 16384), numbers(2, 16384) + 1
    assert call("flip", x, y) == c.OK  # with 64 KiB of shared memory
    assert torch.equal(y, x.flip(1))

    x, y = numbers(7, 3, 5), numbers(3, 5)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        assert call("kernel0", x.fill_(3), y, 7) == c.OK
    stream.synchronize()
    assert (y == 21).all()

    x, y = torch.ones(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    assert call("outer", x, y, 1 << 20) == c.NO_MEMORY
    assert call("outer", x, y, 100) == c.OK
    assert (y[:100] == 100).all() and not y[100:].any()

    a, y, half = numbers(4, 9), numbers(3, 7), ctypes.c_float(0.5)
    rows = torch.tensor([3, 0, 3], dtype=torch.int32, device="cuda")
    assert call("run", a, rows + 1, half, y, 4, 9, 3) == c.BAD_SUBSCRIPT
    assert call("run", a, rows, half, y, 4, 9, 3) == c.OK
    assert torch.equal(y, 0.5 * a[rows, 2:] + 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert call("run", a, rows, half, y, 4, 9, 3) == c.OK
    for _ in range(3):
        a += 1
        graph.replay()
        assert torch.equal(y, 0.5 * a[rows, 2:] + 2)

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcsched as tc
from tests.devices import to_device
from tests.runtime.cuda.views import DLPack, Interface

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

TWICE = tc.define("def twice(float(N) X) -> (Y) { Y(i) = 2 * X(i) }")
SHIFT = tc.define("def shift(float(M,N) X, float a) -> (Y) { Y(i,j) = X(i,j) + a }")
CENTRE = tc.define("""
def centre(float(N) X, int64(K) I, float a) -> (Y) {
  S() +=! X(i)
  Y(k) = a * X(I(k)) - S()
}""")
SLOW = 200_000_000  # cycles: about a tenth of a second


@pytest.fixture(autouse=True)
def _needs_torch_with_cuda(real_gpu):
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that was built for CUDA")


def numbers(*shape, dtype=torch.float32):
    return (torch.arange(int(np.prod(shape)), device="cuda") % 97).reshape(shape).to(dtype)


def test_the_device_is_described_as_pytorch_does(real_gpu):
    theirs = torch.cuda.get_device_properties(torch.cuda.current_device())
    assert real_gpu.name == theirs.name
    assert real_gpu.architecture == 10 * theirs.major + theirs.minor
    assert real_gpu.multiprocessors == theirs.multi_processor_count
    assert real_gpu.threads_per_multiprocessor == theirs.max_threads_per_multi_processor


def test_views_in_and_out():
    base = numbers(64, 48)
    parts = [base, base.T, base[3:, 1::2], base[0].expand(5, 48), base[:0]]
    for x in [*parts, base.reshape(-1)[1:257].reshape(16, 16)]:
        for a in (1.5, 2.5, torch.tensor(3.0), torch.tensor(4.0, device="cuda")):
            y = SHIFT(x, a)
            assert y.device == x.device
            assert torch.equal(y, x + a)
    wide = torch.zeros(48, 129, device="cuda")
    out = wide.T[1::2]
    assert SHIFT(base, 1.0, outputs=out) is out
    assert torch.equal(out, base + 1)
    assert not wide.T[::2].any()


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float64", "int8", "int64", "bool"])
def test_types(name):
    op = tc.define(f"def f({name}(N) X) -> ({name}(N) Y) {{ Y(i) = X(N - 1 - i) }}")
    x = numbers(1001, dtype=getattr(torch, name))
    expected = x.flip(0)
    assert op(x).dtype == x.dtype
    assert torch.equal(op(x), expected)
    assert torch.equal(op(x, outputs=x), expected)


def test_other_types_and_lazy_negations_are_converted():
    x = numbers(100)
    assert torch.equal(TWICE(x.half()), 2 * x)
    with pytest.warns(UserWarning, match="converted from float64 to float32"):
        assert torch.equal(TWICE(x.double()), 2 * x)
    assert torch.equal(TWICE(torch.complex(x, x).conj().imag), -2 * x)


def test_what_a_kernel_cannot_read_is_refused():
    x, freed = numbers(100), numbers(100)
    TWICE(x)
    freed.untyped_storage().resize_(0)
    for value, message in [(freed, "no memory"), (x.to_sparse(), "dense"), (x * 1j, "real")]:
        with pytest.raises(tc.ArgumentError, match=message):
            TWICE(value)
    with pytest.raises(tc.ArgumentError):
        TWICE(x, outputs=x.cpu())
    with pytest.raises(tc.ArgumentError):
        CENTRE(x, torch.arange(3), 1.0)


def test_threads_on_their_own_streams_share_an_operator():
    x, index = numbers(4096), numbers(500, dtype=torch.int64)
    torch.cuda.synchronize()

    def work(a):
        with torch.cuda.stream(torch.cuda.Stream()):
            expected = a * x[index] - x.sum()
            return all(torch.equal(CENTRE(x, index, a), expected) for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, map(float, range(16))))


def test_a_graph_captures_temporaries_numbers_and_checks():
    x, index = numbers(4096), numbers(500, dtype=torch.int64)
    CENTRE(x, index, 3.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = CENTRE(x, index, 3.0)
    for _ in range(3):
        x += 1
        graph.replay()
        assert torch.equal(y, 3 * x[index] - x.sum())
    with pytest.raises(IndexError, match="subscript of 'X'"):
        CENTRE(x, index - 1, 3.0)


def test_profile_agrees_with_pytorchs_events():
    x = numbers(1 << 26)
    kernel, y = TWICE.compile(x, target="cuda"), torch.empty_like(x)
    kernel(x, outputs=y)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(10):
        kernel(x, outputs=y)
    end.record()
    end.synchronize()
    # Only the unit is tested, since other processes may be using the device.
    assert 1 / 30 < kernel.profile(x) / (start.elapsed_time(end) / 1e4) < 30


def test_the_protocols_work_both_ways():
    x = numbers(100)
    for value in (Interface(x), to_device(x.cpu())):
        y = TWICE(value)
        assert torch.equal(torch.from_dlpack(y), 2 * x)
        assert torch.equal(torch.as_tensor(y, device="cuda"), 2 * x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        y = TWICE(DLPack(torch.full((100,), 3.0, device="cuda")))
        assert (torch.from_dlpack(y) == 6).all()


def test_an_injected_kernel_gets_row_major_copies():
    code = 'extern "C" __global__ void k(float* y, float* x) { y[threadIdx.x] = -x[threadIdx.x]; }'
    op = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }", inject_kernel="k", cuda_code=code)
    x = numbers(64)[::2]
    assert torch.equal(op(x, grid=[1, 1, 1], block=[32, 1, 1]), -x)


def test_a_call_runs_where_its_tensors_are():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = numbers(100).to("cuda:1")
    assert torch.equal(TWICE(x), 2 * x)
    assert torch.cuda.current_device() == 0
    with pytest.raises(tc.ArgumentError, match="one device"):
        TWICE(x, outputs=numbers(100))


@pytest.mark.parametrize(
    "start", ["op([1.0], target='cuda')", "import torch; torch.ones(1).cuda()"]
)
def test_a_forked_child_is_told_to_spawn(start):
    script = f"""
import os, tcsched as tc
op = tc.define("def f(float(N) X) -> (Y) {{ Y(i) = X(i) }}")
{start}
if not os.fork():
    try:
        op([1.0], target="cuda")
    except tc.BackendError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=90
    )
    assert "'spawn'" in done.stdout, done.stderr

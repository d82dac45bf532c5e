"""Threads, fork, memory and exit, on a real GPU."""

import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcsched as tc
from tests.devices import to_device
from tests.gpu.processes import run_script

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]

OUTER = tc.define("def f(float(N) X) -> (Y) { Y(i,j) = X(i) * X(j) }")
TOO_LONG = 1 << 20  # so that the result takes 4 TiB

# The pool's count is this process's own, whereas other processes change the device's free memory.
MEMORY = """
import gc
from cuda.bindings import driver as cu
from tcsched.runtime.cuda.devices import driver_for
def used():
    gc.collect()
    driver_for(0).wait(0)  # memory is freed in the order of the stream
    pool = cu.cuDeviceGetDefaultMemPool(0)[1]
    device = cu.cuMemPoolGetAttribute(pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
    with open("/proc/self/statm") as file:
        return np.array([int(device[1]), int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")])
"""


def succeeds(script):
    done = run_script(script)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("library", ["numpy", "torch", "cupy"])
def test_a_failed_allocation_is_a_memory_error_and_the_next_call_works(library, request):
    move = np.asarray
    if library == "torch":
        move = lambda x: request.getfixturevalue("torch").tensor(x, device="cuda")  # noqa: E731
    elif library == "cupy":
        move = request.getfixturevalue("cupy").asarray
    with pytest.raises(MemoryError):
        OUTER(move(np.ones(TOO_LONG, np.float32)), target="cuda")
    assert OUTER(move(np.float32([1, 2])), target="cuda").tolist() == [[1, 2], [2, 4]]


def test_code_that_catches_pytorchs_own_error_still_does(torch):
    with pytest.raises(torch.OutOfMemoryError):
        OUTER(torch.ones(TOO_LONG, device="cuda"))


def test_many_threads_start_cuda_compile_and_call_at_once():
    succeeds("""
    import threading
    from concurrent.futures import ThreadPoolExecutor
    start = threading.Barrier(12)
    def work(n):
        start.wait()
        own = tc.define("def f(float(M,N) X) -> (Y) { Y(i) +=! X(i,j) + %d }" % n)
        for a in range(20):
            assert_array_equal(op(host, float(a + n), target="cuda"), host + a + n)
            assert_array_equal(own(host, target="cuda"), (host + n).sum(1))
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))
    """)


def test_unloading_spares_graphs_captures_and_work_in_flight(torch, monkeypatch):
    monkeypatch.setattr("tcsched.runtime.cuda.hardware.MAX_UNUSED", 1)
    x = torch.arange(64.0, device="cuda")

    def plus(n):
        return tc.define(f"def f(float(N) X) -> (Y) {{ Y(i) = X(i) + {n} }}")

    first, dropped, results = plus(0.5), to_device(np.ones(9)), []
    first(x)
    for n in range(4):
        torch.cuda._sleep(500_000_000)
        results.append(plus(n)(x))
        gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = first(x)
        del dropped
        z = plus(0.25)(y)  # which must not unload the last of the others
    del first
    for n in range(4, 7):
        gc.collect()
        results.append(plus(n)(x))
    graph.replay()
    assert torch.equal(z, x + 0.75)
    assert all(torch.equal(result, x + n) for n, result in enumerate(results))


def test_threads_compile_while_another_captures_a_graph(torch):
    x, compiled = torch.arange(64.0, device="cuda"), threading.Event()
    OUTER(x)
    other = tc.define("def f(float(N) X) -> (Y) { Y(i) = 7 * X(i) - 3 }")
    stream, out = torch.cuda.Stream(), torch.empty_like(x)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream):
            try:
                other(x, outputs=out)
            finally:
                compiled.set()

    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            y = OUTER(x)
            done = pool.submit(work)
            compiled.wait()
        done.result()
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(y, torch.outer(x, x)) and torch.equal(out, 7 * x - 3)


def test_a_forked_child_is_refused_the_gpu_and_keeps_the_cpu():
    succeeds("""
    import gc
    from tcsched.targets import target_named
    to_device = target_named("cuda").place
    kernel, held = op.compile(host, 1.0, target="cuda"), to_device(host)
    assert_array_equal(kernel(host, 1.0), kernel(held, 1.0).get())
    if not os.fork():
        for call in (kernel, lambda *inputs: op(*inputs, target="cuda")):
            for x in (host, held):
                with pytest.raises(tc.BackendError, match="forked.*'spawn'"):
                    call(x, 1.0)
        del kernel, held, call, x
        gc.collect()
        assert_array_equal(op(host, 2.0), host + 2)
        sys.exit(0)
    assert os.wait()[1] == 0
    assert_array_equal(kernel(held, 3.0).get(), host + 3)
    """)


def test_memory_does_not_grow_over_many_calls():
    succeeds(f"""{MEMORY}
from tcsched.targets import target_named
to_device = target_named("cuda").place
text = "def f(float(M,N) X, float a) -> (Y) {{ S() +=! X(i,j)  Y(i) = a * X(i,0) - S() }}"
centre = tc.define(text)
x = to_device(host)
def calls(count):
    for n in range(count):
        y = centre(x, float(n))
        if n % 20 == 0:
            centre(host, 1.0, target="cuda")
    y.get()
    del y
    return used()
before = calls(2000)
device, main = calls(50_000) - before
assert device <= 0 and main < 4 << 20, (device, main)
""")


def test_pytorchs_memory_does_not_grow_over_many_calls(torch):
    op = tc.define("def f(float(N) X, float a) -> (Y) { S() +=! X(i)  Y(i) = a * X(i) - S() }")
    x = torch.ones(1 << 16, device="cuda")
    op(x, 1.0)
    before = torch.cuda.memory_allocated()
    for n in range(20_000):
        op(x, float(n))
    assert torch.cuda.memory_allocated() <= before


def test_memory_is_bounded_over_many_kernels():
    succeeds(f"""{MEMORY}
def kernels(numbers):
    for n in numbers:
        op = tc.define("def f(float(M,N) X) -> (Y) {{ Y(i,j) = X(i,j) + %d }}" % n)
        assert_array_equal(op(host, target="cuda"), host + n)
    return used()
before = kernels(range(300))
device, main = kernels(range(300, 500)) - before
assert device <= 0 and main < 32 << 20, (device, main)
""")


@pytest.mark.parametrize("library", ["tcsched", "torch"])
def test_exit_is_clean_with_work_in_flight(library, request):
    if library == "torch":
        request.getfixturevalue("torch")
    move = "import torch; x = torch.tensor(host).cuda()" if library == "torch" else ""
    done = succeeds(f"""
    import threading
    from tcsched.targets import target_named
    to_device = target_named("cuda").place
    x = to_device(host)
    {move}
    results = [op(x, float(n)) for n in range(2000)]
    thread = threading.Thread(target=lambda: results.append(op(x, 1.0)))
    thread.start()
    """)
    assert done.stderr == ""


@pytest.mark.parametrize(
    "problem",
    [
        "gemm --shape 256,192,128",
        "conv --shape 1,28,28,16,8,32,1,3,3,0,1,1,1,1,1",
        "pool --shape 1,28,28,8,32,1,3,3,0,0,0,1,2,2",
    ],
)
@pytest.mark.usefixtures("torch")
def test_bench_has_a_column_for_the_vendor(problem):
    flags = [*problem.split(), "--device", "0", "--no-cache", "--json"]
    command = [sys.executable, "-m", "tcsched", "bench", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    assert row["correct"] and not row["note"]
    assert set(row["seconds"]) == {"tcsched", "PyTorch"}

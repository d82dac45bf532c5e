"""The two real drivers, through their real libraries, against a fake libcuda."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("cuda.bindings")

PRELUDE = """
import gc, os, pickle, sys, threading
import numpy as np
import pytest
import tcsched as tc
from tcsched.runtime.cuda import devices
from tcsched.runtime.cuda.arrays import describe
from tcsched.runtime.cuda.device_array import upload
from tcsched.targets import target_named

if sys.argv[1] == "pycuda":
    devices.has_bindings = lambda: False

def injected(name="twice", text="def f(float(N) X) -> (Y) { Y(i) = 2 * X(i) }", target="cuda"):
    code = 'extern "C" __global__ void %s(float* y, float* x) {}' % name
    op = tc.define(text, inject_kernel=name, cuda_code=code)
    return op.compile((24,), target=target, grid=[2, 3], block=[4])

to_device = target_named("cuda").place
x = np.arange(24, dtype=np.float32)
"""


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++")
    folder = tmp_path_factory.mktemp("libcuda")
    # pycuda's extension loads only if every function that it names exists.
    names = set()
    if spec := find_spec("pycuda"):
        (extension,) = Path(spec.origin).parent.glob("_driver*.so")
        names = set(re.findall(r"\0(cu[A-Z]\w+)(?=\0)", extension.read_bytes().decode("latin-1")))
    rest = [f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}' for name in names]
    (folder / "rest.cpp").write_text("\n".join(rest))
    sources = [Path(__file__).with_name("fake_libcuda.cpp"), "rest.cpp"]
    command = ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([*command, *sources, "-ldl"], cwd=folder, check=True)
    return folder


@pytest.fixture
def run(libcuda):
    def run(script, library="bindings"):
        if library == "pycuda" and not find_spec("pycuda"):
            pytest.skip("needs pycuda")
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script), library]
        environment = os.environ | {"LD_LIBRARY_PATH": str(libcuda)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


def section(log, name):
    """The driver's calls between a line `name` and the next line `end`."""
    start = log.index(name) + 1
    return log[start : log.index("end", start)]


@pytest.mark.parametrize("library", ["bindings", "pycuda"])
def test_a_driver_runs_times_and_fails(run, library):
    script = """
    from tcsched.hardware.gpu import Gpu
    assert devices.device_count() == 2
    gpu = target_named("cuda", 1).hardware
    assert gpu == Gpu(80, 132, 232448, 233472, 2048, 32, 1000, "Fake 1")
    with pytest.raises(tc.BackendError, match="no GPU 2"):
        target_named("cuda", 2).hardware
    kernel = injected()
    print("made")
    assert (kernel(x) == 2 * x).all()

    print("other")
    y = kernel(upload(x, 1))
    print("end")
    assert y.device == 1 and (y.get() == 2 * x).all()
    kernel(y, outputs=y)
    assert (y.get() == 4 * x).all()
    with pytest.raises(tc.ArgumentError, match="'Y' is on GPU 1, but this call runs on GPU 0"):
        kernel(to_device(x), outputs=y)

    def work(n):
        assert all((kernel(x + n) == 2 * (x + n)).all() for _ in range(20))
    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()

    assert kernel.profile(x) == pytest.approx(50e-6, rel=1e-2)

    driver, wide = devices.driver_for(0), to_device(np.zeros(3))
    driver.fill(wide.address, np.float64(-np.inf).tobytes(), 2, 0)
    assert wide.get().tolist() == [-np.inf, -np.inf, 0]
    z = to_device(x)
    launch = driver.load(kernel.source).launcher("twice", 2, 100_000)
    launch((1, 1, 1), (1, 1, 1), 0, [z.address, z.address])
    assert driver.is_capturing(0) is False
    with pytest.raises(MemoryError):
        driver.allocate(1 << 40, 0)
    with pytest.raises(tc.BackendError, match="no kernel 'thrice', only .'twice'."):
        driver.load(kernel.source).launcher("thrice", 2, 0)
    with pytest.raises(tc.BackendError, match=r"take 3 pointers.*are \\(u64, u64\\)"):
        driver.load(kernel.source).launcher("twice", 3, 0)
    del y, z, wide
    gc.collect()
    print("freed")

    import warnings
    warnings.simplefilter("ignore")  # of forking with threads, and of cleaning up after a fault
    if not os.fork():
        with pytest.raises(tc.BackendError, match="forked.*'spawn'"):
            kernel(x)
        os._exit(0)
    assert os.wait()[1] == 0

    with pytest.raises(tc.BackendError, match="ILLEGAL_ADDRESS"):
        injected("crash")(x)
    os._exit(0)
    """
    log = run(script, library)
    assert not any(line.startswith("retain") for line in log[: log.index("made")])
    stream = f"stream={int(library == 'bindings')}"  # two names of the default stream
    assert f"launch twice 2,3,1 4,1,1 shared=0 {stream} context=101" in section(log, "other")
    assert f"launch twice 1,1,1 1,1,1 shared=100000 {stream} context=100" in log
    before = log[: log.index("freed")]
    assert before.count("allocate") == before.count("free")


def test_bindings_follow_the_callers_device_and_streams(run):
    script = """
    from types import SimpleNamespace
    from cuda.bindings import driver as cu
    kernel = injected()
    cu.cuCtxPushCurrent(cu.cuDevicePrimaryCtxRetain(1)[1])
    own = to_device(x)
    assert own.device == 1
    assert kernel(upload(x, 0)).device == 0 and int(cu.cuCtxGetCurrent()[1]) == 101

    foreign = SimpleNamespace(__cuda_array_interface__=own.__cuda_array_interface__ | {"stream": 5})
    kernel(foreign)
    print("foreign")
    y = kernel(foreign)
    print("end")
    assert y.device == 1 and (y.get() == 2 * x).all()
    with pytest.raises(tc.ArgumentError, match="memory that no GPU has"):
        kernel(SimpleNamespace(__cuda_array_interface__=x.__array_interface__))
    with pytest.raises(tc.BackendError, match="is for 'cuda:sm_90', but GPU 1 is sm_80"):
        injected(target="cuda:sm_90")(own)
    """
    launch = "launch twice 2,3,1 4,1,1 shared=0 stream=1 context=101"
    calls = ["allocate", "record 5", "follow 1", launch, "record 1", "follow 5"]
    assert section(run(script), "foreign") == calls


def test_a_new_process_makes_the_same_launches_with_no_compiler(run, tmp_path):
    script = f"""
    from tcsched.driver import cache
    cache.is_unedited = lambda: True
    os.environ["TCSCHED_CACHE_DIR"] = {str(tmp_path)!r}
    op = tc.define("def f(float(N) X) -> (Y) {{ Y(i) = 2 * X(i) }}")
    op(to_device(x), options="single_thread")
    print(bool({{"lark", "islpy", "tcsched.codegen.cuda.emit"}} & {{*sys.modules}}))
    """
    cold, warm = (
        [line for line in run(script) if line.startswith(("launch", "True", "False"))]
        for _ in range(2)
    )
    assert cold[0].startswith("launch kernel0")
    assert cold[1:] == ["True"] and warm == [cold[0], "False"]


UNLOADING = """
    from tcsched.runtime.cuda import hardware
    hardware.MAX_UNUSED = 2
    y, driver = to_device(x), devices.driver_for(0)
    def used_once(name):
        kernel = injected(name)
        assert (kernel(y).get() == 2 * x).all() and kernel.profile(y)
        kernel(y)  # which is still running when it is dropped
        del kernel
        gc.collect()
"""


@pytest.mark.parametrize("library", ["bindings", "pycuda"])
def test_code_is_unloaded_once_it_is_neither_used_nor_running(run, library):
    script = """
    held = injected("held")
    held(y)
    for name in "abcab":
        used_once(name)
    assert (held(y).get() == 2 * x).all()
    os._exit(0)
    """
    log = run(UNLOADING + script, library)
    assert [line for line in log if "unload" in line] == ["unload"] * 4


def test_graphs_keep_their_code_and_no_capture_is_spoilt(run):
    script = """
    from cuda.bindings import driver as cu
    cu.cuCtxPushCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
    def load(name, stream=0):
        return driver.load(injected(name).source, int(stream)).launcher(name, 2, 0)
    for flags in (0, 1):  # a blocking stream, and then one that leaves the default stream usable
        stream, dropped = cu.cuStreamCreate(flags)[1], to_device(x)
        cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        print("capture", flags)
        load("held", stream)((1, 1, 1), (1, 1, 1), int(stream), [y.address, y.address])
        for name in "abc":
            load(name, stream)
        del dropped
        print("end")
        cu.cuStreamEndCapture(stream)
    print("after")
    load("a")
    print("end")
    """
    log = run(UNLOADING + script)
    assert section(log, "capture 0") == []
    assert section(log, "capture 1") == ["free", "free"]
    assert section(log, "after") == ["wait 1", *["unload"] * 6]


def test_compiling_does_not_start_the_driver(run):
    script = """
    from tcsched.runtime.cuda.nvrtc import compile_cuda
    print(compile_cuda('extern "C" __global__ void unseen() {}', 90).report[0].name)
    """
    assert run(script) == ["unseen"]


def test_gpuarrays_run_in_pycudas_own_context(run):
    script = """
    import pycuda.driver as cu
    from pycuda import gpuarray
    devices.has_bindings = lambda: True
    cu.init()
    context = cu.Device(1).make_context()
    try:
        kernel, array = injected(), gpuarray.to_gpu(x)
        print("call")
        y = kernel(array)
        print("end")
        assert type(y) is gpuarray.GPUArray and (y.get() == 2 * x).all()
        assert kernel(y, outputs=y) is y and (y.get() == 4 * x).all()
        assert (kernel(gpuarray.to_gpu(np.arange(48, dtype=np.int8))[::2]).get() == 4 * x).all()
        with pytest.raises(tc.ArgumentError, match="its own context"):
            kernel(array, outputs=upload(x, 1))
        text = "def f(float(N) X) -> (Y) { Y(i, j) = X(i) where j in 0:100000000 }"
        with pytest.raises(MemoryError) as caught:
            injected(text=text)(array)
        assert isinstance(caught.value, cu.MemoryError)
        assert type(pickle.loads(pickle.dumps(caught.value))) is MemoryError
    finally:
        context.pop()
    with pytest.raises(tc.BackendError, match="no context in this thread"):
        kernel(array)
    with pytest.raises(tc.BackendError, match="only the default stream"):
        devices._drivers["pycuda", hash(context)].wait(5)
    """
    launch = "launch twice 2,3,1 4,1,1 shared=0 stream=0 context=201"
    assert section(run(script, "pycuda"), "call")[-2:] == ["allocate", launch]


def test_hazard_46_limits_are_those_of_the_device_that_holds_the_arrays(run, monkeypatch):
    """The current device is an sm_75, and the other a later one than any that has a name here."""
    monkeypatch.setenv("FAKE_GPU_0", "75=7 76=5 97=65536 81=65536 39=1024 106=16")
    monkeypatch.setenv("FAKE_GPU_1", "75=13 106=20")
    script = """
    from tcsched.driver import tuning
    from tcsched.autoschedule.gpu.timing import resident_blocks
    assert [resident_blocks(target_named("cuda", n).hardware, 32, 8, 0) for n in (0, 1)] == [16, 20]
    op = tc.define("def mm(half(M,K) A, half(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }")
    a = upload(np.zeros((1024, 1024), np.float16), 1)
    schedule = op.compile(a, a).schedule
    with pytest.raises(tc.ScheduleError, match="sm_75"):
        tc.build(op.loop_nest(a, a), "cuda", schedule)
    tuning.tune = lambda *arguments: (print("timed on", list(arguments[4].gpus)), False)
    op.autotune(a, a)
    """
    assert "timed on [1]" in run(script)


@pytest.mark.parametrize("library", ["bindings", "pycuda"])
def test_hazard_40_ctrl_c_ends_a_wait_for_the_gpu(run, library):
    script = """
    import ctypes, signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    kernel, driver, fake = injected(), devices.driver_for(0), ctypes.CDLL("libcuda.so.1")
    y = kernel(to_device(x))
    for wait in (y.get, lambda: kernel(x), lambda: driver.wait(0)):
        fake.set_endless(1)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            wait()
        fake.set_endless(0)
        assert (kernel(x) == 2 * x).all()
    """
    run(script, library)

import shutil
import subprocess
import sys

import numpy as np
import pytest

import tcsched as tc
from tcsched.runtime import cache
from tcsched.runtime.cuda import devices, nvrtc
from tcsched.runtime.cuda.nvrtc import compile_cuda
from tcsched.targets import target_named

pytest.importorskip("cuda.bindings")

TEXT = """
extern "C" __global__ void plain(float* y, const float* x, long long n) { *y = x[n] / x[0]; }
extern "C" __global__ void __launch_bounds__(1024, 2) spilling(float* y, int n, double) {
  __shared__ float tile[256];
  float sums[48];
  #pragma unroll
  for (int i = 0; i < 48; i++) sums[i] = y[i * 1024 + threadIdx.x];
  tile[threadIdx.x] = sums[0];
  __syncthreads();
  #pragma unroll
  for (int i = 0; i < 48; i++) y[i * 1024 + threadIdx.x] = sums[i] * tile[n];
}
"""
TWICE = tc.define("def twice(float(N) X) -> (Y) { Y(i) = 2 * X(i) }")


@pytest.mark.parametrize("compiler", [nvrtc.Nvrtc, nvrtc.Nvcc])
def test_a_compiler_reports_on_each_kernel(compiler, monkeypatch):
    if compiler is nvrtc.Nvcc and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    monkeypatch.setattr(nvrtc, "cuda_compiler", compiler)
    compiled = compile_cuda(TEXT, 80)
    assert compiled.image.startswith(b"\x7fELF")
    assert ".target sm_80" in compiled.ptx
    assert "div.rn.f32" in compiled.ptx  # neither approximate nor flushing subnormals
    types = compiled.parameters()
    assert [t[1:] for t in types["plain"] + types["spilling"]] == ["64"] * 4 + ["32", "64"]
    plain, spilling = sorted(compiled.report, key=lambda usage: usage.name)
    assert (plain.spill_stores, plain.spill_loads, plain.stack_frame, plain.shared) == (0, 0, 0, 0)
    assert (spilling.registers, spilling.shared) == (32, 1024)  # 65536 registers for 2048 threads
    assert min(spilling.spill_stores, spilling.spill_loads, spilling.stack_frame) >= 16 * 4


def test_the_second_compilation_comes_from_the_disk(monkeypatch):
    first = compile_cuda(TEXT, 90)
    monkeypatch.delattr(nvrtc.Nvrtc, "compile")
    assert compile_cuda(TEXT, 90) == first
    with pytest.raises(AttributeError):
        compile_cuda(TEXT, 89)


@pytest.mark.parametrize(
    ("text", "architecture", "message"),
    [
        ("\nint f() { return missing; }", 90, r'kernel.cu\(2\): error: identifier "missing"'),
        (TEXT, 35, "has dropped sm_35, and compiles for .*sm_90"),
    ],
)
def test_failures_say_why(text, architecture, message):
    with pytest.raises(tc.BackendError, match=message):
        compile_cuda(text, architecture)


def test_a_gpu_that_nvrtc_does_not_know_gets_the_ptx_of_an_earlier_one():
    for architecture, earlier in (999, max(nvrtc.cuda_compiler().architectures)), (76, 75):
        image = compile_cuda(TEXT, architecture).image
        assert f".target sm_{earlier}\n".encode() in image
        assert image.index(0) == len(image) - 1


def test_nvrtcs_lack_of_memory_is_a_memory_error(monkeypatch):
    api = nvrtc.cuda_compiler()._api
    status = api.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY
    monkeypatch.setattr(api, "nvrtcCompileProgram", lambda *_: (status,))
    with pytest.raises(MemoryError):
        compile_cuda("// never cached", 90)


@pytest.mark.parametrize("kept", [0, 0.01, 0.99])
def test_a_truncated_entry_is_compiled_again(kept, tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    whole = compile_cuda(TEXT, 90)
    (entry,) = cache.files()
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: int(size * kept)])
    assert compile_cuda(TEXT, 90).image == whole.image
    assert entry.stat().st_mode & 0o077 == 0


def test_a_named_architecture_needs_no_gpu():
    kernel = TWICE.compile((1000,), target="cuda:sm_90")
    assert isinstance(kernel, tc.Kernel)
    (usage,) = kernel.report
    assert usage.name in kernel.source
    assert f".entry {usage.name}(" in kernel.ptx
    assert ".target sm_90" in kernel.ptx


def test_a_missing_extra_is_named(monkeypatch):
    for module in (nvrtc, devices):
        monkeypatch.setattr(module, "find_spec", lambda name: None)
    for uncached in (nvrtc.cuda_compiler.__wrapped__, devices._started.__wrapped__):
        with pytest.raises(tc.BackendError, match=r"pip install cuda-bindings"):
            uncached()


def test_the_cache_tells_builds_of_the_compiler_and_architectures_apart(monkeypatch):
    pytest.importorskip("cuda.bindings")
    compiler, compiled = nvrtc.cuda_compiler(), []
    monkeypatch.setattr(compiler, "compile", lambda *job: compiled.append(job) or (b"",) * 3)
    for build, architecture, count in [("a", 80, 1), ("a", 80, 1), ("b", 80, 2), ("b", 90, 3)]:
        monkeypatch.setattr(compiler, "build", build)
        nvrtc.compile_cuda("", architecture)
        assert len(compiled) == count


def test_no_gpu_is_an_error_and_not_a_run_on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    text = "def f(float(N) X) -> (Y) { Y(i) = X(i) }"
    script = f"import tcsched as tc; tc.define({text!r})([1.0], target='cuda')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    message = done.stderr.splitlines()[-1]
    assert "BackendError" in message
    assert "target='cuda-sim'" in message


@pytest.mark.parametrize("target", ["cuda:0", "cuda:sm_", "cuda-simulator"])
def test_a_bad_target_is_refused(target):
    with pytest.raises(tc.ArgumentError, match=r"sm_90|sm_NN"):
        target_named(target)
    with pytest.raises(tc.ArgumentError):
        TWICE(np.ones(3, np.float32), target=target)

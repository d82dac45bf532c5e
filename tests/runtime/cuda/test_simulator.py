"""The simulator runs sound CUDA as a GPU does, and names the fault in unsound CUDA."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tcsched.errors import BackendError
from tcsched.runtime import cache
from tcsched.runtime.cuda.simulator import Simulator, build, driver
from tests.runtime.cuda.launching import kernel, launch

SIM = "cuda-sim"
PARAMETERS = "float* y, const float* x, long long one"
SHARED = "__shared__ __align__(16) float s[64];"
X = np.arange(1, 129, dtype=np.float32)


def run(body, target=SIM, before="", **sizes):
    text = kernel(PARAMETERS, body, before)
    return launch(target, text, np.zeros(128, np.float32), X, 1, **{"block": 64} | sizes)[0]


def test_every_thread_of_a_grid_runs_once(gpu_target):
    body = """int b = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
              atomicAdd(y + 30 * b + t, 30 * b + t + add);"""
    text, zeros = kernel("int* y, long long add", body), np.zeros(720, np.int32)
    (y,) = launch(gpu_target, text, zeros, -7, grid=(2, 3, 4), block=(5, 3, 2))
    assert_array_equal(y, np.arange(720) - 7)


def test_static_and_dynamic_shared_memory(gpu_target):
    body = """extern __shared__ __align__(16) unsigned char bytes[];
        static __shared__ float first;
        float* far = (float*)bytes + 15000;
        far[t] = x[64 * blockIdx.x + t];
        if (t == 0) first = x[64 * blockIdx.x];
        __syncthreads();
        y[64 * blockIdx.x + t] = first * flipped<float, 64>(far[63 - t] + far[t] * 1000);"""
    before = """template <class T, int N> __device__ T flipped(T value) {
        __shared__ T s[N];
        s[threadIdx.x] = value;
        __syncthreads();
        return s[N - 1 - threadIdx.x];
    }\n"""
    rows = X.reshape(2, 64)
    y = run(body, gpu_target, before, grid=2, shared=60256)
    assert_array_equal(y.reshape(2, 64), rows[:, :1] * (rows + rows[:, ::-1] * 1000))


def test_shuffles_and_votes(gpu_target):
    t = np.arange(64)
    lane, odd = t % 32, t % 2 == 1
    cases = {
        "__shfl_sync(~0u, t, 11, 8)": t - t % 8 + 3,
        "__shfl_up_sync(~0u, t, 3, 16)": np.where(t % 16 >= 3, t - 3, t),
        "__shfl_down_sync(~0u, double(t), 5)": np.where(lane < 27, t + 5, t),
        "__shfl_xor_sync(~0u, (long long)t << 40, 9) >> 40": t ^ 9,
        "__shfl_xor_sync(~0u, t, 8, 8)": t & ~8,
        "t % 2 ? __shfl_xor_sync(0xaaaaaaaa, t, 2) : -1": np.where(odd, t ^ 2, -1),
        "__ballot_sync(t % 32 < 16 ? 0xffff : 0xffff0000, t % 2)": 0xAAAA << (lane & 16),
        "__any_sync(~0u, t == 40)": t >= 32,
        "__all_sync(~0u, t != 40)": t < 32,
        "__syncthreads_count(t % 3 == 0)": 0 * t + 22,
        "__syncthreads_or(t == 9) + 2 * __syncthreads_and(t != 9)": 0 * t + 1,
    }
    body = "".join(f"y[{64 * n} + t] = {text};" for n, text in enumerate(cases))
    (y,) = launch(gpu_target, kernel("long long* y", body), np.zeros((11, 64), "i8"), block=64)
    assert_array_equal(y, list(cases.values()))


def test_common_intrinsics(gpu_target):
    cases = {
        "__popc(255 * one) + __clz(one) + __ffs(8 * one)": 8 + 31 + 4,
        "__brev(one) >> 28": 8,
        "__umulhi(0x80000000u, 6 * one)": 3,
        "__dp4a(int(0xff020304 * one), 0x01010101, 1)": 9,
        "min(3, int(one)) + max(2.5f, x[0]) + abs(-x[1])": 5.5,
        "__float2int_rn(2.5f * one) + __float2int_rz(-1.9f * one)": 1,
        "__int_as_float(__float_as_int(x[2]) + (1 << 23))": 6,
        "__expf(x[0]) + __fdividef(x[0], 4) + __saturatef(x[5])": np.e + 1.25,
        "sqrt(x[3]) + pow(x[1], 3.0f) + rsqrt(4.0 * one) + isnan(x[0])": 10.5,
        "__ldg((const float4*)x + 1).w + make_int2(1, 2).y": 10,
        "(atomicExch(y + 99, 5), atomicAdd(y + 99, 2), atomicAdd(y + 99, 0))": 7,
        "table[one]": 20,
    }
    body = "".join(f"y[{n}] = {text};" for n, text in enumerate(cases))
    y = run(body, gpu_target, "__constant__ float table[] = {10, 20};\n", block=1)
    assert_allclose(y[: len(cases)], list(cases.values()), 1e-6)


SOUND = {
    "a warp that synchronises itself": (
        SHARED + "s[t] = x[t]; __syncwarp(); y[t] = s[t ^ 1];",
        X[np.arange(64) ^ 1],
    ),
    "one value from many threads": ("y[0] = 5;", [5]),
    "neighbouring bytes": (
        """__shared__ __align__(4) unsigned char s[64]; if (t < 16) ((int*)s)[t] = 0;
           __syncthreads(); s[t] = t; __syncthreads(); y[t] = s[63 - t];""",
        np.arange(64)[::-1],
    ),
    "a vote after some lanes return": (
        "if (t >= 5) return; y[t] = __ballot_sync(31, t != 1);",
        [29] * 5,
    ),
    "a lock": (
        """for (bool done = false; !done;) if (atomicCAS((int*)y + 1, 0, 1) == 0) {
               __threadfence(); *(volatile float*)y = *(volatile float*)y + 1; __threadfence();
               atomicExch((int*)y + 1, 0); done = true; }""",
        [64],
    ),
    "poison that is not used": (SHARED + "float v = 2 * s[t]; y[t] = one ? 3 : v;", [3] * 64),
}


@pytest.mark.parametrize("case", SOUND)
def test_sound_kernels_are_not_refused(gpu_target, case):
    body, expected = SOUND[case]
    assert_array_equal(run(body, gpu_target)[: len(expected)], expected)


COPY = SHARED + "tc::copy_async<4>(s + t, x + t); tc::commit_copies();"
MMA = "alignas(16) float f[4] = {}; tc::mma(f[0], f[1], f[2], f[3], x, x);"
FAULTS = [
    (SHARED + "s[t] = x[t]; y[t] = s[63 - t];", "a barrier is missing.*shared array 's'"),
    (SHARED + "if (t == 0) s[0] = 1; y[t] = s[0];", "a barrier is missing"),
    (SHARED + "s[t] = 1; __syncthreads(); y[t] = s[0]; if (t == 9) s[0] = 2;", "barrier is miss"),
    (SHARED + "s[t] = 1; __syncwarp(); y[t] = s[t ^ 32];", "a barrier is missing"),
    (SHARED + "s[t] = __shfl_sync(~0u, 1, 0); __any_sync(~0u, 1); y[t] = s[t ^ 1];", "is missing"),
    (SHARED + "s[t] = 0; __syncthreads(); atomicAdd(s, 1); if (t == 5) *y = *s;", "is missing"),
    ("y[0] += x[t];", "a race.*offset 0 of the array 'y'"),
    ("if (t < 32) __syncthreads();", "barrier is under divergence: 32 of the block's 64"),
    ("if (t < 32) __syncthreads(); else __syncthreads();", "other threads wait in"),
    ("if (t < 16) y[t] = __shfl_down_sync(~0u, 1, 1);", "reads lane 16, which has returned"),
    ("if (t < 16) y[t] = __shfl_sync(~0u, 1, 0); __syncthreads();", "not all the lanes"),
    ("y[t] = __shfl_sync(1, 1, 0);", "leaves out the lane"),
    ("y[t] = __shfl_sync(~0u, 1, 0, 3);", "power of two"),
    ("if (t == 3) return;" + MMA, "mma is under divergence"),
    (f"if (t < 20) {{ {MMA} y[t] = *f; }} else {{ {MMA} }}", "mma is under divergence"),
    ("y[t + 65] = 1;", "writes 4 bytes at offset 512 of the array 'y', which has 512 bytes"),
    ("y[t] = x[t - 1];", "reads 4 bytes at offset -4 of the array 'x'"),
    ("y[t] = *(float*)(8 * one);", "in no array"),
    ("memcpy(y + 127, x, 8 * one);", "writes 8 bytes at offset 508"),
    (SHARED + "float* p = s; p[t + 1] = 1;", "offset 256 of the shared array 's'"),
    ("extern __shared__ float s[]; s[t] = 1;", "dynamic shared memory, which has 0 bytes"),
    ("float r[4] = {}; y[t] = r[3 + one];", r"subscript 4 of .*float \[4\]"),
    ("float r[4] = {}; r[-int(one)] = 1; y[t] = r[0];", "subscript -1"),
    ("alignas(16) float r[6]; tc::move<16>(&r[4], x);", "overruns a local array"),
    ("float r[1 << 20]; r[one] = 1; y[t] = r[t];", "overflows its stack"),
    ("y[t] = ((const float4*)(x + 2))->x + __ldg((const float4*)(x + 2)).y;", "misaligned"),
    ("alignas(16) float r[4]; tc::move<16>(r, x + 2);", "misaligned.*offset 8 of the array 'x'"),
    ("alignas(16) float r[8]; tc::move<16>(r + 1, x);", "misaligned.*local array"),
    (COPY + "y[t] = s[t];", "before the wait for an asynchronous copy"),
    (COPY + "tc::wait_copies<1>(); __syncthreads(); y[t] = s[0];", "before the wait"),
    (COPY + "tc::wait_copies<0>(); y[t] = s[63 - t];", "a barrier is missing"),
    ("tc::copy_async<4>(y + t, x);", "from global to shared"),
    ("unsigned f; tc::load_matrices<1, false>(&f, x);", "address in shared memory"),
    ("((float*)x)[t] = 0;", "writes to the array 'x', which is const"),
    ("__shared__ float s[12289]; s[t] = 1;", "49156 bytes of static shared memory"),
    ("assert(t < 63);", r"assert\(t < 63\) fails\n  in thread \(63, 0, 0\) of block \(0, 0, 0\)"),
    ("__builtin_trap();", "it crashes"),
    ("y[t] = undeclared;", "kernel.cu:3.*undeclared"),
    ('asm("mov.u32 %0, %%laneid;" : "=r"(t)); y[t] = 1;', "cannot run inline PTX"),
]


@pytest.mark.parametrize(("body", "cause"), FAULTS)
def test_a_fault_is_named(body, cause):
    with pytest.raises(BackendError, match=f"(?s){cause}"):
        run(body)


@pytest.mark.parametrize("body", ["y[t] = blockIdx.x;", "y[64 * blockIdx.x + t] = y[t] + 1;"])
def test_a_race_between_blocks(body):
    with pytest.raises(BackendError, match="a race between blocks"):
        run(body, grid=2)


def test_a_fault_gives_the_line_in_the_kernel():
    before = "__device__ __forceinline__ void set(float* p) { *p = 1; }\n"
    with pytest.raises(BackendError, match=r"at line 6$"):
        run("extern __shared__ float\ns[];\nset(y + 128);", before=before)


def test_memory_that_was_not_written_is_poison():
    body = SHARED + "if (blockIdx.x % 2) s[t] = 1; y[32 * blockIdx.x + t] = s[t];"
    assert_array_equal(run(body, grid=4, block=32), np.repeat([np.nan, 1, np.nan, 1], 32))


def test_threads_and_blocks_run_in_varied_orders():
    text = kernel("int* y", "y[1 + atomicAdd(y, 1)] = 8 * blockIdx.x + t;")
    order = launch(SIM, text, np.zeros(129, np.int32), grid=16, block=8)[0][1:]
    assert sorted(order) == list(range(128))
    assert len({tuple(threads) for threads in order.reshape(16, 8) % 8}) > 2
    assert (order[::8] // 8).tolist() != list(range(16))


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(driver, "PATIENCE", 0.05)
    with pytest.raises(BackendError, match="endless loop"):
        run("while (one) y[t] += 1;")


PLAIN = 'extern "C" __global__ void __launch_bounds__(2 * (32), 1) k(long long n) {}'


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (PLAIN, {"block": 65}, "__launch_bounds__ allow 64"),
        (PLAIN, {"block": (32, 33)}, "1024"),
        (PLAIN, {"block": (1, 1, 65)}, "64"),
        (PLAIN, {"grid": (1, 70000)}, "65535"),
        (PLAIN, {"grid": 0}, "cannot run on a grid"),
        (PLAIN, {"shared": 1 << 20}, "1048576 bytes of shared memory, and 232448"),
        (PLAIN, {"name": "K"}, "did you mean 'k'"),
        (PLAIN.replace("long long n", ""), {}, "has 0 parameters, but is given 1"),
        (PLAIN.replace("long long", "int"), {}, "parameter 1 of 'k' must be"),
        (PLAIN.replace('extern "C"', ""), {}, 'extern "C"'),
    ],
)
def test_a_bad_launch_is_refused(text, settings, cause):
    with pytest.raises(BackendError, match=cause):
        launch(SIM, text, 0, **settings)


def test_kernels_are_found_after_preprocessing():
    text = """// __global__ void remark()
        #if 0
        __global__ void absent() {}
        #endif
        template <int N> __global__ void generic(int* y) {}
        #define MAKE(name, n) __launch_bounds__(32) __global__ void name(int y[]) { *y = n; }
        extern "C" { MAKE(one, 1) MAKE(two, 2) }"""
    assert launch(SIM, text, np.int32([0]), name="two")[0] == 2


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match=r"no g\+\+ on PATH"):
        Simulator().load(PLAIN)


def test_an_unusable_cache_is_passed_over_and_a_lack_of_scratch_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert build.program(PLAIN).kernels == {"k": ["n"]}
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(BackendError, match=r"cannot compile for the simulator.*missing"):
        build.program(PLAIN)


def test_memory_is_bounded_and_freed():
    simulator = Simulator()
    memory, host = simulator.allocate(16, 0), np.zeros(4, np.int32)
    address = memory.address
    simulator.fill(address, np.int32(7).tobytes(), 2, 0)
    simulator.copy(address + 12, address, 4, 0)
    simulator.download(host.ctypes.data, address, 16, 0)
    assert host.tolist() == [7, 7, -1, 7]
    with pytest.raises(BackendError, match="not in the simulator's memory"):
        simulator.upload(address + 4, host.ctypes.data, 16, 0)
    assert simulator.holds(address + 15) and not simulator.holds(address + 16)
    del memory
    assert not simulator.holds(address)
    with pytest.raises(MemoryError):
        simulator.allocate(1 << 70, 0)


def test_launches_from_several_threads():
    text = kernel("long long* y, long long n", "y[t] = n;")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: launch(SIM, text, np.int64([0]), n)[0][0], range(12))
        assert list(results) == list(range(12))


def test_a_truncated_build_is_made_again_and_kept_private(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    text = 'extern "C" __global__ void k(float* y) { *y = 1; }'
    whole = build.program(text)
    (entry,) = cache.files()
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: size // 2])
    again = build.program(text)
    assert (again.kernels, len(again.library)) == ({"k": ["y"]}, len(whole.library))
    assert (entry.stat().st_size, entry.stat().st_mode & 0o077) == (size, 0)

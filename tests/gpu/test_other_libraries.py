from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tests.gpu.processes import run_script

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]

SHIFT = tc.define("def shift(float(M,N) X, float a) -> (Y) { Y(i,j) = X(i,j) + a }")
X = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)
SLOW_FILL = """
extern "C" __global__ void slow(float* x) {
  for (long long start = clock64(); clock64() - start < 200000000;) {}
  x[blockIdx.x * 48 + threadIdx.x] = 3;
}"""


def run_alone(library, script):
    """In a process of its own, since these libraries take over the context or the memory."""
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    done = run_script(script)
    if done.returncode == 77:
        pytest.skip(f"{library} was built without CUDA")
    assert done.returncode == 0, done.stderr


def test_cupy_views_types_and_outputs(cupy):
    x = cupy.asarray(X)
    for pick in (np.s_[:], np.s_[::-1, 1::2], np.s_[:0]):
        y = SHIFT(x[pick], 1.0)
        assert type(y) is cupy.ndarray
        assert_array_equal(y.get(), X[pick] + 1)
    assert_array_equal(SHIFT(x.astype(np.int16), 1.0).get(), X + 1)
    assert SHIFT(x[::-1], 2.0, outputs=x) is x
    assert_array_equal(x.get(), X[::-1] + 2)


def test_cupy_streams_and_graphs(cupy):
    x = cupy.zeros((64, 48), np.float32)
    y = SHIFT(x, 1.0)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.RawKernel(SLOW_FILL, "slow")((64,), (48,), (x,))
        assert (SHIFT(x, 1.0).get() == 4).all()
        stream.begin_capture()
        SHIFT(x, 5.0, outputs=y)
        stream.end_capture().launch(stream)
        assert (y.get() == 8).all()


def test_two_libraries_streams_are_put_in_order(cupy, torch):
    x, y = torch.zeros(64, 48, device="cuda"), cupy.zeros((64, 48), np.float32)
    SHIFT(x, 1.0, outputs=y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(200_000_000)
        SHIFT(x.fill_(3), 1.0, outputs=y)
        assert (y.get() == 4).all()


@pytest.mark.parametrize("context", ["autoinit", "autoprimaryctx"])
def test_pycuda_arrays(context):
    script = f"""
    import pycuda.{context}
    from pycuda import gpuarray
    x = gpuarray.to_gpu(host)
    y = op(x, 1.0)
    assert type(y) is gpuarray.GPUArray
    assert_array_equal(y.get(), host + 1)
    assert_array_equal(op(x[3:, 1::2], 2.0).get(), host[3:, 1::2] + 2)
    assert_array_equal(op(gpuarray.to_gpu(host.astype(np.int16)), 1.0).get(), host + 1)
    assert_array_equal(op(host, 1.0, target="cuda"), host + 1)
    op(y, 1.0, outputs=y)
    assert_array_equal(y.get(), host + 2)
    assert 1e-7 < op.compile(x, 1.0, target="cuda").profile(x, 1.0) < 0.1
    """
    run_alone("pycuda", script)


def test_pycuda_with_no_cuda_bindings():
    script = """
    import shutil, sys
    from concurrent.futures import ThreadPoolExecutor
    if not shutil.which("nvcc"):
        sys.exit(77)
    sys.modules["cuda"] = None
    assert_array_equal(op(host, 1.0, target="cuda"), host + 1)
    with ThreadPoolExecutor(1) as pool:
        assert_array_equal(pool.submit(op, host, 2.0, target="cuda").result(), host + 2)
    assert 1e-7 < op.compile(host, 1.0, target="cuda").profile(host, 1.0) < 0.1
    assert "pycuda.driver" in sys.modules
    """
    run_alone("pycuda", script)


def test_jax_arrays():
    script = """
    import sys, jax, jax.numpy as jnp
    if jax.default_backend() != "gpu":
        sys.exit(77)
    y = op(jnp.asarray(host) * 2, 1.0)
    assert isinstance(y, jax.Array)
    assert_array_equal(np.asarray(y * 2), host * 4 + 2)
    """
    run_alone("jax", script)


def test_numba_arrays():
    script = """
    import sys
    from numba import cuda
    if not cuda.is_available():
        sys.exit(77)
    x = cuda.to_device(host, stream=cuda.stream())
    y = op(x, 1.0)
    assert type(y) is type(x)
    assert_array_equal(y.copy_to_host(), host + 1)
    """
    run_alone("numba", script)


def test_a_kernel_that_faults_is_reported_as_such():
    script = """
    import pytest
    code = 'extern "C" __global__ void k(float* y, float* x) { __trap(); }'
    op = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }", inject_kernel="k", cuda_code=code)
    with pytest.raises(tc.BackendError, match="until this process is started again"):
        op(host[0], target="cuda", grid=[1], block=[1])
    """
    run_alone("cuda", script)

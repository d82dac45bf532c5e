"""The way from a call to its launches, which the simulator and the GPU share."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.codegen.cuda.abi import CudaModule, Launch, Repeat
from tcsched.compat import debug
from tcsched.expr.nodes import Const, Var
from tcsched.runtime.cuda import plan
from tcsched.runtime.cuda.device_array import DeviceArray
from tcsched.runtime.cuda.devices import driver_for
from tests.devices import default_device, to_device
from tests.runtime.cuda.views import DLPack, Interface, view

FLIP = tc.define("""
def flip(float(M,N) X, float a) -> (Y, Z) {
  T(i,j) = a * X(i,j)
  Y(i,j) = T(M - 1 - i, j) where i in 0:M
  Z(i,j) = X(i, N - 1 - j) + T(0, 0) where j in 0:N
}""")
X = np.arange(1, 25, dtype=np.float32).reshape(4, 6)
BLOCK = np.arange(200, dtype=np.float32)


def flipped(x, a):
    return a * x[::-1], x[:, ::-1] + a * x[0, 0]


def check(results, expected):
    for result, truth in zip(results, expected, strict=True):
        found = result.get() if isinstance(result, DeviceArray) else result
        assert_array_equal(found, truth, strict=True)


@pytest.fixture
def flip(gpu_target):
    return FLIP.compile(X, 2.0, target=gpu_target)


@pytest.fixture
def put(gpu_target):
    return lambda array: to_device(array, gpu_target)


def test_host_arrays_go_over_and_come_back(flip):
    results = flip(X, 2.0)
    assert [type(result) for result in results] == [np.ndarray] * 2
    check(results, flipped(X, 2))
    check(flip(a=np.float32(3), X=X.tolist()), flipped(X, 3))
    check(pickle.loads(pickle.dumps(flip))(X, -1), flipped(X, -1))


def test_host_outputs_may_be_views_and_inputs(flip):
    x, wide = X.copy(), np.zeros((4, 12), np.float32)
    y, z = flip(x, 2.0, outputs=[x, wide[:, ::2]])
    assert y is x
    check((y, z), flipped(X, 2))
    assert not wide[:, 1::2].any()


def test_cpu_tensors_come_back_as_tensors(flip):
    torch = pytest.importorskip("torch")
    results = flip(torch.from_numpy(X), torch.tensor(2.0))
    check([result.numpy() for result in results], flipped(X, 2))
    with pytest.raises(tc.ArgumentError, match="requires a gradient"):
        flip(torch.ones(4, 6, requires_grad=True), 2.0)


def test_device_arrays_stay_there(flip, put):
    for a in (2.0, 3.0, 4, put(np.float32(5)), put(np.float32(6))):
        results = flip(put(X), a)
        assert all(isinstance(result, DeviceArray) for result in results)
        check(results, flipped(X, a.get() if isinstance(a, DeviceArray) else a))
    outputs = flip.prepare_outputs(put(X), 0.0)
    for a in (1.0, 2.0):
        assert flip(put(X), a, outputs=outputs) == outputs
        check(outputs, flipped(X, a))


def test_results_are_of_the_kind_that_came_in(flip, put):
    check(flip(Interface(put(X)), 2.0), flipped(X, 2))
    results = flip(DLPack(put(X)), 2.0)
    assert [type(result) for result in results] == [DLPack] * 2
    check([result.array for result in results], flipped(X, 2))
    assert flip(put(X), 3.0, outputs=results) == results
    check([result.array for result in results], flipped(X, 3))


def test_any_strides_and_offsets(flip, put):
    def parts(block):
        x = block[1:49].reshape(6, 8).T[::2, ::-1]
        return x, block[51:75].reshape(4, 6), block[101:197].reshape(8, 12)[::-2, ::2]

    whole, expected = put(BLOCK), BLOCK.copy()
    x, *outputs = [view(whole, BLOCK, part) for part in parts(BLOCK)]
    flip(x, 2.0, outputs=outputs)
    x, y, z = parts(expected)
    y[...], z[...] = flipped(x, 2)
    assert_array_equal(whole.get(), expected)


def test_an_output_may_overlap_an_input(flip, put):
    z = put(X)
    for start in (40, 0, 4, 20):  # the first, which is apart, must not decide for the others
        whole, parts = put(BLOCK), [BLOCK[n : n + 24].reshape(4, 6) for n in (0, start)]
        x, y = [view(whole, BLOCK, part) for part in parts]
        check(flip(x, 2.0, outputs=[y, z]), flipped(parts[0], 2))


def test_bad_outputs_are_refused(flip, put):
    x, y = put(X), put(X)
    flip(x, 2.0, outputs=[y, put(X)])
    for outputs, message in [
        ([y, y], "outputs 'Y' and 'Z' overlap"),
        ([y], "needs 2 arrays"),
        ([y, put(X.T)], r"'Z' must have shape \(4, 6\)"),
        ([y, put(X.astype(np.int32))], "'Z' must have dtype float32"),
        ([y, replace(x, strides=(0, 1))], "'Z' overlaps itself"),
        ([y, Interface(x, data=(x.address, True))], "'Z' is read-only"),
        ([y, X], "'Z' is on the host, but this call runs on"),
    ]:
        with pytest.raises(tc.ArgumentError, match=message):
            flip(x, 2.0, outputs=outputs)


def test_bad_inputs_are_refused(flip, put):
    for inputs, outputs, message in [
        ((put(X),), None, "missing 1 input: 'a'"),
        ((put(X[:3]), 1.0), None, "dimension 0 of 'X' must be 4"),
        ((put(X), "1"), None, "'a' must be an array of real numbers"),
        ((X, put(np.float32(1))), None, "'X' is on the host"),
        ((X, 1.0), [put(X), put(X)], "'X' is on the host"),
        ((put(X.astype(np.int8)), 1.0), None, "'X' must have dtype float32, not int8"),
    ]:
        with pytest.raises(tc.ArgumentError, match=message):
            flip(*inputs, outputs=outputs)


def test_the_simulators_arrays_do_not_go_to_a_gpu():
    kernel = FLIP.compile(X, 2.0, target="cuda:sm_90")
    with pytest.raises(tc.ArgumentError, match=r"on the simulator.*target='cuda-sim'"):
        kernel(to_device(X, "cuda-sim"), 2.0)


def test_many_threads_share_a_kernel(flip, put):
    def work(n):
        x = put(X + n)
        for a in range(10):
            check(flip(x, a), flipped(X + n, a))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_profile_gives_seconds(flip, put):
    assert 0 < flip.profile(X, 2.0) < 1
    assert 0 < flip.profile(put(X), a=2.0) < 1


def test_outputs_start_from_the_neutral_element_or_the_callers_values(gpu_target, put):
    op = tc.define("def top(double(M,N) X) -> (Y) { Y(i) max= X(i,j) }")
    x = -X.astype(np.float64)
    kernel = op.compile(x, target=gpu_target)
    with pytest.warns(UserWarning, match="starts from the neutral element"):
        assert_array_equal(kernel(x), x.max(1))
    assert_array_equal(kernel.prepare_outputs(put(x)).get(), [-np.inf] * 4)
    start = np.full(4, -10.0)
    check([kernel(put(x), outputs=put(start))], [np.maximum(x.max(1), -10)])
    check([kernel(x, outputs=start)], [np.maximum(x.max(1), -10)])


def test_a_subscript_out_of_range_is_an_index_error(gpu_target):
    op = tc.define("def take(float(N) X, int32(K) I) -> (Y) { Y(k) = X(I(k)) }")
    for bad in (200, -1):
        with pytest.raises(IndexError, match="subscript of 'X'"):
            op(BLOCK, np.int32([3, bad]), target=gpu_target)
        assert_array_equal(op(BLOCK, np.int32([3, 199]), target=gpu_target), [3, 199])


def test_sizes_by_name_and_no_input_arrays(gpu_target, put):
    n, a = tc.Var("N"), tc.Buffer("a", "int64", ())
    nest = tc.LoopNest([tc.Compute("Y", (n,), lambda i: a[()] + i)])
    kernel = tc.build(nest.split_with_mask("Y.i", 2).bind("Y.i_outer", "blockIdx.y"), gpu_target)
    for size in (5, 0, 8):
        assert_array_equal(kernel(1 << 40, N=size), (1 << 40) + np.arange(size))
    assert_array_equal(kernel(7, N=3, outputs=put(np.zeros(3, np.int64))).get(), [7, 8, 9])
    with pytest.raises(tc.ArgumentError, match="'N' must be an integer"):
        kernel(7, N=3.0)
    with pytest.raises(tc.Error, match="65535"):
        kernel(7, N=140_000)
    kernel = tc.build(nest.undo(), gpu_target)
    for size in (1 << 50, 1 << 62):
        with pytest.raises(MemoryError):
            kernel(7, N=size)


def test_a_compiled_in_size_is_checked_on_every_call(gpu_target, put):
    op = tc.define("def every(float(N) X, int32 s) -> (Y) { Y(i) = X(s * i) }")
    kernel, x = op.compile(BLOCK, 50, target=gpu_target), put(BLOCK)
    assert_array_equal(kernel(x, 50).get(), BLOCK[::50])
    assert_array_equal(kernel(x, put(np.int32(50))).get(), BLOCK[::50])
    for step in (60, put(np.int32(60))):
        with pytest.raises(tc.ArgumentError, match="compiled for s=50, not 60"):
            kernel(x, step)


@pytest.mark.parametrize("listed", [100, 2])
def test_host_loops_launch_in_order_and_skip_empty_grids(gpu_target, put, listed, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_LISTED", listed)
    text = """extern "C" __global__ void digit(long long* y, long long t) {
        y[blockIdx.x] = 10 * y[blockIdx.x] + t; }"""
    t, n, one = Var("t"), Var("n"), Const(1)
    launch = Launch("digit", (t, one, one), (1, 1, 1), 0, ("Y",), (t,), False)
    module = CudaModule(text, (Repeat(t, Const(0), n, (launch,)),), (), ())
    y = put(np.zeros(4, np.int64))
    code = driver_for(default_device(gpu_target)).load(text)
    plan.LaunchPlan(module, code, ["Y"], {n: 5}).run([y.address], 0)
    assert y.get().tolist() == [1234, 234, 34, 4]


def test_dump_prints_each_kernel(monkeypatch, capsys):
    monkeypatch.setattr(debug, "dump_cuda", True)
    kernel = FLIP.compile((3, 3), 1.0, target="cuda:sm_80")
    assert capsys.readouterr().out == kernel.source + "\n"

"""Names, the limits of a device, and barriers. These run on the simulator too."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tests.devices import gpu_for

ADD = tc.define("def add(float(A,B,C) X) -> (Y) { Y(a,b,c) = X(a,b,c) + 1 }")
TURN = tc.define("def f(float(N,N) X) -> (Y) { Y(i,j) = X(j,i) }")
MATMUL = tc.define("def mm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }")


def tiled(a, b, depth):
    nest = MATMUL.loop_nest(a, b).split_with_mask("C.m", 16).split_with_mask("C.n", 16)
    nest.split_with_mask("C.k", depth)
    nest.reorder("C.m_outer", "C.n_outer", "C.k_outer", "C.m_inner", "C.n_inner", "C.k_inner")
    nest.bind("C.m_outer", "blockIdx.y").bind("C.n_outer", "blockIdx.x")
    nest.bind("C.m_inner", "threadIdx.y").bind("C.n_inner", "threadIdx.x")
    nest.cache_read("A", "C.k_outer").cache_read("B", "C.k_outer")
    return nest.bind("A_cache.m", "threadIdx.y").bind("B_cache.n", "threadIdx.x")


def test_hazard_23_names_that_mean_something_in_cuda(gpu_target):
    op = tc.define("""
    def main(float(N) register, float(N) threadIdx) -> (expf) {
      expf(i) +=! register(i) * threadIdx(i_inner)
    }""")
    for target in ("cpu", gpu_target):
        assert_array_equal(op([1, 2], [3, 4], target=target), [7, 14])
        nest = op.loop_nest((2,), (2,))
        with suppress(tc.ScheduleError):
            nest.split("expf.i", 2)
        assert_array_equal(tc.build(nest, target)([1, 2], [3, 4]), [7, 14])


@pytest.mark.parametrize("shape", [(70000, 2, 2), (2, 70000, 2), (2, 2, 70000)])
def test_hazard_24_an_axis_longer_than_a_grid_may_be(gpu_target, shape):
    assert (ADD(np.zeros(shape, np.float32), target=gpu_target) == 1).all()


@pytest.mark.parametrize(
    ("extent", "axis", "limit"), [(70000, "blockIdx.y", "65535"), (2048, "threadIdx.x", "1024")]
)
def test_hazard_24_too_many_blocks_or_threads_are_refused(gpu_target, extent, axis, limit):
    x = np.zeros((extent, 2, 2), np.float32)
    with pytest.raises(tc.Error, match=limit):
        tc.build(ADD.loop_nest(x).bind("Y.a", axis), gpu_target)(x)


def staged_tile():
    """A transpose through a tile of 512 x 512 floats in shared memory."""
    nest = TURN.loop_nest((512, 512)).tile("Y.i", "Y.j", 512, 512)
    nest.bind("Y.i_outer", "blockIdx.y").bind("Y.j_outer", "blockIdx.x")
    nest.bind("Y.j_inner", "threadIdx.x").cache_read("X", "Y.j_outer")
    return nest.bind("X_cache.i", "threadIdx.x")


def test_hazard_25_too_much_shared_memory_is_refused_and_the_next_call_works(gpu_target):
    with pytest.raises(tc.Error) as caught:
        tc.build(staged_tile(), gpu_target)(np.ones((512, 512), np.float32))
    figures = list(map(int, re.findall(r"\d+", str(caught.value).replace(",", ""))))
    assert gpu_for(gpu_target).shared_per_block in figures
    assert any(2**20 <= figure < 1.1 * 2**20 for figure in figures)  # with its padding
    a, b = np.ones((32, 512), np.float32), np.ones((512, 32), np.float32)
    assert (tc.build(tiled(a, b, 448), gpu_target)(a, b) == 512).all()  # more than 48 KiB


def test_hazard_25_the_tuner_skips_such_a_candidate(gpu_target, capsys):
    x, seed = np.arange(2.0**18, dtype=np.float32).reshape(512, 512), staged_tile().schedule
    once = {"generations": 1, "pop_size": 2, "threads": 1, "cache": False}
    best = tc.autotune(TURN.loop_nest(x), target=gpu_target, schedule=seed, **once)
    assert best != seed and re.search("[1-9] failed", capsys.readouterr().err)
    assert_array_equal(TURN(x, target=gpu_target, schedule=best), x.T)


def test_hazard_26_partial_tiles_reach_every_barrier(gpu_target):
    a, b = np.ones((33, 19), np.float32), np.ones((19, 35), np.float32)
    kernel = tc.build(tiled(a, b, 16), gpu_target)
    assert "__syncthreads" in kernel.source
    for _ in range(100):
        assert (kernel(a, b) == 19).all()


@pytest.mark.gpu
def test_hazard_27_a_call_follows_the_stream_of_a_new_thread_and_does_not_wait(torch):
    """A launch on any other stream would read the zeros."""
    twice = tc.define("def twice(float(N) X) -> (Y) { Y(i) = 2 * X(i) }")
    x = torch.zeros(1 << 16, device="cuda")
    twice(x)
    torch.cuda.synchronize()

    def work():
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            twice(x.fill_(0))  # loads PyTorch's kernel, and gives the stream a block of memory
            torch.cuda._sleep(1_000_000_000)  # cycles
            y = twice(x.fill_(3))
            return stream.query(), y.cpu()

    with ThreadPoolExecutor(1) as pool:
        finished, y = pool.submit(work).result()
    assert (y == 6).all()
    assert not finished

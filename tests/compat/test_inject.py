import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tests.devices import to_device

TEXT = "def f(float(M,N) A, float s) -> (B, C) { B(i,j) = A(i,j)  C(i) +=! s * A(i,j) }"
CODE = """
extern "C" __global__ void mine(float* B, float* C, const float* __restrict__ A, const float* s) {
  int i = blockIdx.y, j = threadIdx.x;
  B[i * blockDim.x + j] = A[i * blockDim.x + j] - *s;
  if (j == 0 && i > 0) C[i] = gridDim.y;
}
"""
A = np.arange(12, dtype=np.float32).reshape(4, 3).T
SHAPE = {"grid": [1, 3, 1], "block": [4]}


def define(name="mine", code=CODE):
    return tc.define(TEXT, inject_kernel=name, cuda_code=code)


def compiled(name, code, grid, block):
    return define(name, code).compile(A, 1.0, target="cuda:sm_90", grid=grid, block=block)


def test_it_gets_row_major_outputs_and_then_inputs(gpu_target):
    op = define()
    b, c = op(A, 2.0, target=gpu_target, **SHAPE)
    assert_array_equal(b, A - 2)
    assert_array_equal(c[1:], [3, 3])
    c[0] = 9
    op(A, 5.0, outputs=[b, c], target=gpu_target, **SHAPE)
    assert_array_equal(b, A - 5)
    assert_array_equal(c, [9, 3, 3])


def test_device_views_that_it_would_misread_are_refused(gpu_target):
    op, strided, dense = define(), to_device(A, gpu_target), to_device(A.copy(), gpu_target)
    b, c = op(dense, 1.0, target=gpu_target, **SHAPE)
    assert_array_equal(b.get(), A - 1)
    with pytest.raises(tc.ArgumentError, match="'A' must be row-major"):
        op(strided, 1.0, target=gpu_target, **SHAPE)
    with pytest.raises(tc.ArgumentError, match=r"'B'.* must be row-major"):
        op(dense, 1.0, outputs=[strided, c], target=gpu_target, **SHAPE)


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("mine", CODE.replace("*s;", "*undeclared;"), "undeclared"),
        ("yours", CODE, "yours"),
        ("mine", CODE.replace("float* s)", "float* s, float* extra)"), "mine"),
    ],
    ids=["syntax", "name", "parameters"],
)
def test_a_mistake_in_the_code_is_a_backend_error(gpu_target, name, code, message):
    with pytest.raises(tc.BackendError, match=message):
        define(name, code)(A, 1.0, target=gpu_target, **SHAPE)


@pytest.mark.parametrize(
    ("grid", "block", "message"),
    [
        ([1, 70000], [1], "70000 blocks along y, but the limit is 65535"),
        ([1], [2048], "2048 threads along x, but the limit is 1024"),
        ([1], [1, 1, 65], "65 threads along z, but the limit is 64"),
        ([1], [64, 32], "2048 threads in a block, but the limit is 1024"),
    ],
)
def test_limits_are_checked_before_the_launch(grid, block, message):
    with pytest.raises(tc.BackendError, match=message):
        compiled("mine", CODE, grid, block)


@pytest.mark.parametrize("grid", [(), 4, [], [0], [1.0], [True], [1, 1, 1, 1], "111"])
def test_a_bad_grid_is_refused(grid):
    with pytest.raises(tc.ArgumentError, match="grid= must be a list of 1 to 3"):
        compiled("mine", CODE, grid, [1])


@pytest.mark.parametrize(("name", "code"), [("a b", CODE), ("", CODE), ("mine", CODE + "\0")])
def test_a_bad_name_or_text_is_refused(name, code):
    with pytest.raises(tc.ArgumentError, match="must be"):
        compiled(name, code, [1], [1])

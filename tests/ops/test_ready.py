"""The ready operators with NumPy alone: edge values, `bind`, and refusals."""

import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tcsched as tc
from tcsched.loopnest.nest import state_of
from tcsched.ops import conv, gemm, pool


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def ramp(*shape, dtype="float32"):
    return (np.arange(np.prod(shape)) % 7 - 3).reshape(shape).astype(dtype)


def test_c_is_not_read_if_beta_is_zero():
    c = np.full((2, 4), np.nan, "float32")
    assert gemm(ones(2, 3), ones(3, 4), c, alpha=2, beta=0, outputs=c) is c
    assert (c == 6).all()


def test_c_can_be_updated_in_place_with_one_kernel_for_all_factors():
    a, b, c = ramp(5, 3), ramp(5, 4), ramp(3, 4)
    for alpha, beta in (2, 0.5), (np.float32(-1), 3):
        expected = alpha * a.T @ b + beta * c
        gemm(a, b, c, layout="TN", alpha=alpha, beta=beta, outputs=c)
        assert np.array_equal(c, expected)
    assert gemm.bind(a.T, b, c, alpha=2).op is gemm.bind(a.T, b, c, alpha=3, beta=7).op


def test_int8_sums_in_int32(gpu_target):
    a, c = np.full((3, 300), -128, "int8"), ones(3, 3, dtype="int32")
    for target in "cpu", gpu_target:
        found = gemm(a, a, c, layout="NT", beta=-2.0, target=target)
        assert found.dtype == np.int32 and (found == 300 * 128 * 128 - 2).all()


def test_empty_operands():
    assert gemm(ones(2, 0), ones(0, 1), ones(2, 1)).tolist() == [[1], [1]]
    assert conv(ones(0, 2, 5), ones(3, 2, 2)).shape == (0, 3, 4)


def test_a_convolution_of_views():
    x, weight = ramp(2, 9, 8, 3).transpose(0, 3, 1, 2), ramp(4, 3, 3, 2)[::-1]
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])
    windows = sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2, ::2]
    expected = np.maximum(np.einsum("ncyxrs,kcrs->nkyx", windows, weight), 0)
    found = conv(x, weight, stride=np.int64(2), padding=[1, 0], activation="relu")
    assert np.array_equal(found, expected)


def test_padding_never_wins_a_maximum_and_nan_always_does():
    x = np.array([[[-np.inf, -5, np.nan, -1, -2, -3]]], "float32")
    found = pool(x, 3, 1, 2)
    assert np.array_equal(found[0, 0], [-np.inf, -5, *[np.nan] * 3, -1, -2, -3], equal_nan=True)


def test_relu_keeps_nan():
    x = np.array([[[np.nan, -1, 2]]], "float32")
    found = conv(x, ones(1, 1, 1), activation="relu", target="reference")
    assert np.array_equal(found[0, 0], [np.nan, 0, 2], equal_nan=True)


def test_a_binding_of_shapes_schedules_the_call_on_arrays():
    binding = gemm.bind((4, 3), (3, 8), dtype=np.float64, alpha=2)
    op, inputs = binding
    assert inputs == ((4, 3), (3, 8), 2)
    assert (
        state_of(tc.define(binding.source).loop_nest(*inputs)).program
        == state_of(op.loop_nest(*inputs)).program
    )
    a, b = ramp(4, 3, dtype="float64"), ramp(3, 8, dtype="float64")
    schedule = op.loop_nest(*inputs).split("Y.n", 4).schedule
    assert np.array_equal(gemm(a, b, alpha=2, schedule=schedule), 2 * a @ b)
    with pytest.raises(tc.ScheduleError, match=r"Y\.n"):
        pool(ones(1, 1, 4), 2, schedule=op.loop_nest(*inputs).reorder("Y.k", "Y.n").schedule)


def test_a_ready_operator_pickles_by_name():
    assert pickle.loads(pickle.dumps(conv)) is conv


X, F, M = ones(1, 4, 5, 5), ones(6, 4, 3, 3), ones(3, 3)
X8, F8, M8 = (x.astype("int8") for x in (X, F, M))
REFUSALS = [
    (lambda: gemm(M), "missing a required argument: 'b'"),
    (lambda: gemm(M, M, layuot="NT"), "did you mean 'layout'"),
    (lambda: gemm(M, [[1.0]]), "'b' must be an array, not list"),
    (lambda: gemm(None, M), "'a' must be an array, not NoneType"),
    (lambda: gemm(M, M, layout="NX"), "layout= is one of"),
    (lambda: gemm(M, ones(3)), "'b' must be a matrix"),
    (lambda: gemm(M, ones(3, 2), layout="NT"), "3 elements of one and 2 of the other"),
    (lambda: gemm(M, M.astype(float)), "'b' must be float32"),
    (lambda: gemm(M.astype("int64"), M), "'a' is int64"),
    (lambda: gemm(M, M, ones(3, 1)), r"'c' needs the shape \(3, 3\)"),
    (lambda: gemm(M, M, beta=1), "beta= multiplies c"),
    (lambda: gemm(M, M, alpha=1j), "alpha= takes a real number"),
    (lambda: gemm(M8, M8, alpha=0.5), "alpha= must be an integer"),
    (lambda: gemm(M8, M8, alpha=float("nan")), "alpha= must be an integer"),
    (lambda: gemm(M8, M8, M8), "'c' must be int32"),
    (lambda: gemm.bind(M, M, dtype="int8"), "dtype= is for shapes"),
    (lambda: gemm.bind(M, M, target="cpu"), "target= goes to the Op"),
    (lambda: gemm.bind((3, -1), M), "not a shape"),
    (lambda: conv(M, M), "1 to 3 more dimensions"),
    (lambda: conv(X, F[0]), "'weight' needs 4 dimensions"),
    (lambda: conv(X, F, groups=2), "4 channels, but 'weight' has 4 in each of 2 groups"),
    (lambda: conv(X, F[:, :1], groups=4), "6 filters do not divide into 4 groups"),
    (lambda: conv(X, F, groups=0), "groups= takes an integer from 1"),
    (lambda: conv(X, F, ones(5)), r"'bias' needs the shape \(6,\)"),
    (lambda: conv(X, F, stride=(1, 2, 3)), "or 2 of them"),
    (lambda: conv(X, F, stride=1.5), "stride= takes an integer"),
    (lambda: conv(X, F, stride={}), "stride= cannot be"),
    (lambda: conv(X, F, padding=-1), "padding= takes an integer from 0"),
    (lambda: conv(X, F, stride=2, padding="same"), "needs a stride of 1"),
    (lambda: conv(X, F, dilation=3), "the filter, 7x7 when dilated, is larger than the image, 5x5"),
    (lambda: conv(X, F[..., :0]), "empty"),
    (lambda: conv(X, F, activation="tanh"), "activation= is one of"),
    (lambda: conv(X8, F8, activation="elu"), "needs floats"),
    (lambda: conv(X, F, residual=X), "batch and channels"),
    (lambda: conv(X, F, residual=X[..., :2], merge="cat"), "5x2, too small for a crop of 3x3"),
    (lambda: conv(X, F, residual=X, merge="cat", crop=3), "too small"),
    (lambda: conv(X, F, crop=1), "crop= is for a residual"),
    (lambda: pool(X, 6), "the window, 6x6, is larger than the image, 5x5"),
    (lambda: pool(X, 2, padding=2), "must be less than the window"),
    (lambda: pool(X, 2, mode="min"), "mode= is one of"),
    (lambda: pool(X8, 2, mode="avg"), "needs floats"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[x for _, x in REFUSALS])
def test_a_bad_argument_is_refused_in_one_line(call, message):
    with pytest.raises(tc.ArgumentError, match=message) as caught:
        call()
    assert "\n" not in str(caught.value)

"""Code for dynamic sizes stays short, and is right at every remainder."""

import re

import numpy as np
import pytest

import tcsched as tc
from tests.codegen.llvm.test_emit import width  # noqa: F401
from tests.fuzz.views import fenced
from tests.helpers import numbers


def at_a_fence(array):
    """A copy that ends where reading faults."""
    copy = fenced(array.nbytes)[-array.nbytes :].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.usefixtures("width")
@pytest.mark.parametrize(
    ("dtype", "stride"), [("float32", 2), ("float64", 3), ("int8", 4), ("int32", 7)]
)
def test_a_ragged_strided_read_stops_at_the_last_element(dtype, stride):
    source = f"""def f({dtype}(N) X) -> Y {{
        Y(i) = i != 2 ? X({stride} * i) : {dtype}(1) where i in 0:(N - 1) / {stride} + 1 }}"""
    nest = tc.define(source, dynamic=("N",)).loop_nest((100,))
    kernel = tc.build(nest.split("Y.i", 8).vectorize("Y.i_inner"))
    for count in range(1, 19):
        x = at_a_fence(numbers((count - 1) * stride + 1, dtype=dtype))
        np.testing.assert_array_equal(kernel(x), np.where(np.arange(count) == 2, 1, x[::stride]))


@pytest.mark.usefixtures("width")
@pytest.mark.parametrize("read", ["n,m", "m,n"])
def test_a_ragged_tile_that_holds_nothing_in_registers_is_a_loop(read):
    op = tc.define(f"def f(float(M,N) X) -> Y {{ Y(n,m) = X({read}) }}", dynamic=("M", "N"))
    nest = op.loop_nest((50, 50)).tile("Y.n", "Y.m", 16, 4)
    kernel = tc.build(nest.unroll("Y.n_inner").vectorize("Y.m_inner"))
    assert (
        kernel.source.count("call void @llvm.masked.store") == 2
    )  # with all its rows, and with fewer
    for shape in (1, 1), (3, 15), (4, 16), (7, 35):
        x = at_a_fence(numbers(*shape))
        np.testing.assert_array_equal(kernel(x), x.T if read == "m,n" else x)


def shrinking():
    source = """def f(float(A,B,C,D) X) -> Y {
        T(a,b,c,d) = X(a,b,c,d) + X(a,b+1,c+2,d+1)
        Y(a,b,c,d) = T(a,b,c,d) * T(a,b+1,c+1,d+1) }"""
    return tc.define(source, dynamic=("A", "B", "C", "D")).loop_nest((5, 6, 7, 8))


def shrunk(x):
    t = x[:, :-1, :-2, :-1] + x[:, 1:, 2:, 1:]
    return t[:, :-1, :-1, :-1] * t[:, 1:, 1:, 1:]


def test_a_polynomial_stride_is_computed_once():
    nest = shrinking().split("Y.a", 2).split("Y.b", 2).parallel("Y.a_outer")
    kernel = tc.build(nest)
    task = kernel.source.partition("void @task0")[2]
    assert 0 < task.count(" = mul ") < 30
    for shape in (1, 3, 4, 3), (3, 6, 5, 9):
        np.testing.assert_array_equal(kernel(numbers(*shape)), shrunk(numbers(*shape)))


def test_a_fused_loop_over_polynomial_strides_needs_no_division():
    source = "def f(float(B,C,D) X) -> (Y, Z) { Y(b,c,d) = X(b,c+1,d+1) Z(b,c,d) = Y(b,c,d) * 2 }"
    nest = tc.define(source, dynamic=("B", "C", "D")).loop_nest((5, 6, 7))
    nest.fuse("Z.b", "Z.c", "Z.d")
    kernel, x = tc.build(nest), numbers(3, 4, 6)
    assert not re.search(r"\b[su](div|rem) ", kernel.source)
    np.testing.assert_array_equal(kernel(x)[1], x[:, 1:, 1:] * 2)


@pytest.mark.parametrize("target", ["cpu:haswell", "cpu:znver5", "cpu:neoverse-v1"])
def test_every_version_of_a_tile_sums_in_registers(target):
    source = "def f(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"
    kernel = tc.define(source, dynamic=("M", "K", "N")).compile((5, 9), (9, 7), target=target)
    innermost = re.findall(r"^(for\d+):\n((?:(?!for\d+:).*\n)*?)\1\.latch:", kernel.source, re.M)
    sums = [body for _, body in innermost if "fmuladd" in body]
    assert len(sums) >= 4  # whole or ragged, along two axes
    assert not any(re.search(r"store .*align 1$|masked\.store", body, re.M) for body in sums)

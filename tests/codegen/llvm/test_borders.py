"""Guarded reads that are made in place: right at every border, and unmasked away from them."""

import numpy as np
import pytest

import tcsched as tc
from benchmarks.padding import Case
from tcsched.codegen.llvm.emit import emit
from tests.autoschedule.machines import NEON
from tests.codegen.llvm.test_emit import width  # noqa: F401
from tests.helpers import numbers

CASES = {
    "depthwise": Case((1, 2), (5, 67)),
    "strided": Case((1, 2), (6, 70), stride=2),
    "pooling": Case((1, 1), (7, 75), stride=2, form="pool"),
    "dilated": Case((1, 1), (300,), taps=5, dilation=9),
    "product": Case((1, 8), (4, 19), filters=12, form="product"),
    "channels last": Case((1, 4), (5, 7), filters=16, form="nhwc"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_guarded_read_gives_what_a_padded_input_gives(name):
    case = CASES[name]
    x, wide, k = (np.round(3 * array) for array in case.arrays())
    expected = tc.define(case.source(padded=False))(wide, k, schedule=tc.Schedule())
    np.testing.assert_array_equal(tc.define(case.source(padded=True))(x, k), expected)


def test_the_rows_of_a_stencil_need_no_masks():
    case = CASES["depthwise"]
    x, _, k = case.arrays()
    nest = tc.define(case.source(padded=True)).loop_nest(x, k).split("Y.x", 8)
    nest.reorder("Y.r", "Y.s", "Y.x_inner").unroll("Y.s").vectorize("Y.x_inner")
    assert "llvm.masked" not in emit(nest.prepare_for_codegen(), NEON).text


@pytest.mark.usefixtures("width")
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_concatenation_is_cut_where_its_condition_changes(dtype):
    source = f"""def f({dtype}(D,N) A, {dtype}(D,M) B) -> Y {{
        Y(d,i) = d == 1 ? {dtype}(7) : i < N ? A(d,i) : B(d,i - N)
        where d in 0:D, i in 0:N + M }}"""
    a, b = abs(numbers(3, 301)).astype(dtype), abs(numbers(3, 200)).astype(dtype)
    nest = tc.define(source).loop_nest(a, b).vectorize("Y.i")
    expected = np.concatenate([a, b], 1)
    expected[1] = 7
    np.testing.assert_array_equal(tc.build(nest)(a, b), expected)
    assert "llvm.masked" not in emit(nest.prepare_for_codegen(), NEON).text


@pytest.mark.usefixtures("width")
def test_repeated_and_interleaved_elements_are_not_gathered():
    source = "def f(float(2,N) X) -> Y { Y(i) = X(i % 2, i / 2) + X(0, i / 4) where i in 0:2 * N }"
    x = numbers(2, 83)
    nest = tc.define(source).loop_nest(x).vectorize("Y.i")
    np.testing.assert_array_equal(tc.build(nest)(x), x.T.ravel() + x[0].repeat(4)[:166])
    assert "gather" not in emit(nest.prepare_for_codegen(), NEON).text


def test_a_triangle():
    nest = tc.define("def f(float(H,W) X) -> Y { Y(y,x) = y >= x ? X(y,x) : 0 }").loop_nest(
        (150, 131)
    )
    x = numbers(150, 131)
    np.testing.assert_array_equal(tc.build(nest.vectorize("Y.x"))(x), np.tril(x))

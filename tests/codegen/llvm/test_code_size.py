"""One statement compiles quickly. LLVM's time follows the length of the code, which is counted."""

from dataclasses import replace

import numpy as np
import pytest

import tcsched as tc
from tests.devices import machine_for
from tests.fuzz.large.runs import way_to_run
from tests.helpers import default_nest, numbers, run

MOST_LINES = 20_000  # of assembly, which take about a second


def check(op, inputs, processor, expected):
    target = f"cpu:{processor}"
    nest = default_nest(op.loop_nest(*inputs), replace(machine_for(target), threads=2))
    kernel = tc.build(nest, target)
    assert kernel.assembly.count("\n") < MOST_LINES
    kernel = kernel if way_to_run(target) == "natively" else tc.build(nest)
    np.testing.assert_allclose(kernel(*inputs), expected, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(
    ("processor", "size", "stride", "order"),
    [
        ("znver5", 2, 2, "F"),
        ("x86-64-v4", 4, 4, "C"),
        ("x86-64-v4", 8, 1, "F"),
        ("neoverse-v1", 3, 3, "F"),
    ],
)
def test_hazard_41_pooling_of_bytes_with_dynamic_sizes(processor, size, stride, order):
    term = f"X({stride} * y + r, {stride} * x + s) where r in 0:{size}, s in 0:{size}"
    op = tc.define(f"def f(uint8(H,W) X) -> (Y) {{ Y(y,x) max=! {term} }}", dynamic=("H", "W"))
    image = np.random.default_rng(0).integers(0, 256, (480, 650)).astype("uint8", order)
    windows = np.lib.stride_tricks.sliding_window_view(image, (size, size))
    check(op, [image], processor, windows[::stride, ::stride].max((2, 3)))


@pytest.mark.parametrize(("first", "dynamic"), [("int8", ()), ("uint8", ("K",))])
def test_hazard_41_a_product_of_bytes_that_is_packed_with_ragged_tiles(first, dynamic):
    source = f"def f({first}(M,K) A, int8(N,K) B) -> (C) {{ C(m,n) +=! A(m,k) * B(n,k) }}"
    a, b = numbers(197, 78, dtype=first), numbers(177, 78, dtype="int8")
    check(tc.define(source, dynamic=dynamic), [a, b], "znver5", a.astype("i8") @ b.T)


@pytest.mark.parametrize(("terms", "dynamic"), [(3, ("M", "N")), (10, ()), (40, ())])
def test_hazard_41_a_long_formula_gets_a_tile_that_it_can_afford(terms, dynamic):
    formula = " + ".join(f"sin(A(m,k) * {n}.5) * cos(B(k,n) * {n}.25)" for n in range(terms))
    source = f"def f(float(M,K) A, float(K,N) B) -> (C) {{ C(m,n) +=! {formula} }}"
    a, b = numbers(301, 23), numbers(23, 411)
    expected = sum(np.sin(a * (n + 0.5)) @ np.cos(b * (n + 0.25)) for n in range(terms))
    check(tc.define(source, dynamic=dynamic), [a, b], "znver5", expected)


def test_the_full_tiles_of_a_strided_window_have_no_mask():
    op = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(2 * i) + X(2 * i + 1) }", dynamic=("N",))
    nest = op.loop_nest((100,)).split("Y.i", 8).vectorize("Y.i_inner")
    assert "i_inner < 8;" in str(nest.prepare_for_codegen().body)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize(("rows", "columns"), [(2, 64), (3, 37), (4, 70), (5, 3), (14, 45)])
def test_small_transposes_in_registers(dtype, rows, columns):
    op = tc.define(f"def f({dtype}(M,N) X) -> (Y) {{ Y(n,m) = X(m,n) }}")
    x = numbers(rows, columns, dtype=dtype)
    woven = op.loop_nest(x).unroll("Y.m").vectorize("Y.n")
    np.testing.assert_array_equal(run(woven, "cpu", x), x.T)
    tc.testing.check(woven, x)
    turned = op.loop_nest(x.T.copy()).split("Y.m", 32).reorder("Y.m_outer", "Y.n", "Y.m_inner")
    tc.testing.check(turned.unroll("Y.n").vectorize("Y.m_inner"), x.T.copy())

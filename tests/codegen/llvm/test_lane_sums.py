"""Sums across a vector's lanes, which LLVM would give to dot instructions that lose terms."""

import numpy as np
import pytest

import tcsched as tc
from tests.fuzz.large.runs import unasked, way_to_run

TERMS = {
    "uint8 int8 A(m,k) * x(k)": lambda a, x: a * x,
    "int8 int8 A(m,k) * x(k)": lambda a, x: a * x,
    "uint8 uint8 A(m,k) * x(k)": lambda a, x: a * x,
    "uint8 uint8 abs(A(m,k) - x(k))": lambda a, x: abs(a - x),
    "uint8 uint8 int64(abs(A(m,k) - x(k)))": lambda a, x: abs(a - x),
}
PROCESSORS = ["x86-64", "alderlake", "cascadelake", "znver5", "neoverse-v1", "apple-m1"]


def example(term, rows, columns):
    first, second, formula = term.split(maxsplit=2)
    op = tc.define(f"def f({first}(M,K) A, {second}(K) x) -> (y) {{ y(m) +=! {formula} }}")
    rng = np.random.default_rng(columns)
    a = rng.integers(0, 256, (rows, columns)).astype(first)
    x = rng.integers(0, 256, columns).astype(second)
    return op, a, x, TERMS[term](a.astype("int64"), x.astype("int64")).sum(1)


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("shape", [(768, 768), (306, 824)])
def test_hazard_28_sums_of_bytes_are_right_by_default(term, shape):
    op, a, x, expected = example(term, *shape)
    np.testing.assert_array_equal(op(a, x), expected)


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("processor", PROCESSORS)
def test_hazard_28_llvm_adds_no_dot_instruction_of_its_own(term, processor):
    op, a, x, expected = example(term, 24, 768)
    for lanes in 2, 8, 16:
        nest = op.loop_nest(a, x).split("y.m", 24).split("y.k", lanes)
        nest.reorder("y.m_outer", "y.k_outer", "y.m_inner", "y.k_inner")
        kernel = tc.build(nest.unroll("y.m_inner").vectorize("y.k_inner"), f"cpu:{processor}")
        assert not unasked(kernel.assembly, kernel.source)
        if way_to_run(f"cpu:{processor}") == "natively":
            np.testing.assert_array_equal(kernel(a, x), expected)

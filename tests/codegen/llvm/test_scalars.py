"""The quick forms of division by a literal, float conversion and folds of truth values."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.hardware.host import host


def vectorized(dtype, formulas, values):
    names = [f"Y{n}" for n in range(len(formulas))]
    body = " ".join(f"{name}(i) = {text}" for name, text in zip(names, formulas, strict=True))
    nest = tc.define(f"def f({dtype}(N) X) -> ({', '.join(names)}) {{ {body} }}").loop_nest(values)
    for name in names:
        nest.vectorize(f"{name}.i")
    return tc.build(nest)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_division_by_a_literal_rounds_down(dtype):
    info = np.iinfo(dtype)
    values = np.array([info.min, info.min + 1, info.max, *range(max(info.min, -15), 16)], dtype)
    divisors = [2, 3, 7, 1 << 30, (1 << 31) - 1]
    kernel = vectorized(dtype, [f"X(i) {op} {d}" for d in divisors for op in "/%"], values)
    expected = [part for d in divisors for part in np.divmod(values, d)]
    assert_array_equal(kernel(values), expected)
    assert "sdiv" not in kernel.source


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_saturate_at_the_ends_of_small_integers(dtype):
    targets = ["int8", "uint8", "int16", "uint16", "int32"]
    ends = [end for target in targets for end in (np.iinfo(target).min, np.iinfo(target).max)]
    near = np.add.outer(ends, [-129, -1, -0.5, 0, 0.5, 1]).ravel()
    values = np.array([*near, np.inf, -np.inf, np.nan], dtype)
    kernel = vectorized(dtype, [f"{target}(X(i))" for target in targets], values)
    for target, found in zip(targets, kernel(values), strict=True):
        info = np.iinfo(target)
        assert_array_equal(
            found, np.nan_to_num(values.astype("f8")).clip(info.min, info.max).astype(target)
        )
    assert ".sat." not in kernel.source


def test_truth_values_are_folded_one_register_at_a_time():
    op = tc.define("def f(bool(N) X) -> (some, all) { some max=! X(i)  all min=! X(i) }")
    kernel = tc.build(op.loop_nest((2001,)).vectorize("some.i").vectorize("all.i"))
    for place in (0, 1000, 2000, -1):
        for values in (np.arange(2001) == place, np.arange(2001) != place):
            assert kernel(values) == (values.any(), values.all())
    lanes = re.findall(r"alloca <(\d+) x i1>", kernel.source)
    assert max(map(int, lanes)) <= host().target.vector_bytes

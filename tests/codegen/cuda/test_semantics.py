"""Builtins, operators and casts in emitted kernels, beside the evaluator at special values."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.expr import semantics
from tcsched.expr.types import as_dtype
from tests.builtin_truths import ARITY, TRUTHS
from tests.codegen.cuda.edges import PLAIN, SHORT, assert_same, edges

OSCILLATING = ("j0", "j1", "y0", "y1")
OPEN_SIGN = ("fmax", "fmin", "erfcinv", "normcdfinv", "j1", "cospi")  # of a zero result


def results(target, dtype, formulas, *arrays):
    """Each formula of a, b, c and d at each element, one thread an element."""
    inputs = [letter.upper() for letter in "abcd"[: len(arrays)]]
    outputs = [f"Y{n}" for n in range(len(formulas))]
    elements = {name.lower(): f"{name}(i)" for name in inputs}
    body = "\n".join(
        f"{name}(i) = {formula.format(**elements)} where i in 0:N"
        for name, formula in zip(outputs, formulas, strict=True)
    )
    head = ", ".join(f"{dtype}(N) {name}" for name in inputs)
    nest = tc.define(f"def f({head}) -> ({', '.join(outputs)}) {{ {body} }}").loop_nest(*arrays)
    if target != "reference":
        for name in outputs:
            nest.split(f"{name}.i", 64)
            nest.bind(f"{name}.i_outer", "blockIdx.x").bind(f"{name}.i_inner", "threadIdx.x")
    found = tc.build(nest, target, tc.Schedule())(*arrays)
    return found if len(formulas) > 1 else [found]


def points(dtype, count):
    """Every combination of special values, then some ordinary ones: an array for each argument."""
    info = np.finfo(dtype)
    sizes = [0, np.inf, 1] + [info.max] * (count < 4)
    if count < 3:
        sizes += [0.5, 2, 3, 2.5, info.smallest_subnormal, info.tiny, 2.0**info.nmant + 1, 1e30]
    special = itertools.product([np.nan, *sizes, *(-float(size) for size in sizes)], repeat=count)
    rng = np.random.default_rng(count)
    ordinary = rng.uniform(-1, 1, (120, count)) * rng.choice([1e-3, 1, 1, 2, 9, 30], (120, 1))
    return list(np.array([*special, *ordinary], dtype).T.copy())


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_builtins(gpu_target, dtype, count):
    names = [name for name in ARITY if ARITY[name] == count]
    arguments, info = points(dtype, count), np.finfo(dtype)
    listed = ", ".join(f"{{{letter}}}" for letter in "abcd"[:count])
    found = results(gpu_target, dtype, [f"{name}({listed})" for name in names], *arguments)
    wrong = {}
    for name, values in zip(names, found, strict=True):
        function, x = semantics.builtin(name, as_dtype(dtype)), arguments[0]
        # SciPy's error grows with the argument; near their zeros only an absolute error is small.
        ulps = 0 if TRUTHS[name].ulps < 1 else 16 if dtype == "float32" else 1000
        slack = 32 * info.eps if name in (*OSCILLATING, "lgamma") else info.tiny * (ulps > 0)
        if name in OSCILLATING:  # the absolute error that CUDA documents from 8 on
            slack = np.where(abs(x) < 8, slack, max(slack, 5e-12))
        with np.errstate(all="ignore"):
            expected = np.array([function(*p) for p in np.transpose(arguments).tolist()], dtype)
            agree = np.isclose(values, expected, ulps * info.eps, slack, equal_nan=True)
        if name not in OPEN_SIGN:
            agree &= (np.signbit(values) == np.signbit(expected)) | (expected != 0)
        if name in OSCILLATING:
            agree |= np.isfinite(x) & (x != 0) & ((abs(x) > 30) | (abs(x) <= info.tiny))
        if not agree.all():
            wrong[name] = np.column_stack([*arguments, values, expected])[~agree][:4].tolist()
    assert not wrong, str(wrong)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_that_are_promised_exact(gpu_target, dtype):
    n = np.arange(11, dtype=dtype)
    formulas = ["exp2({a})", "log2({b})", "log10({c})", "exp({a} * 0) + log(cos({a} * 0))"]
    powers = (10 ** np.arange(11)).astype(dtype)
    found = results(gpu_target, dtype, formulas, n, 2**n, powers)
    assert_array_equal(found, [2**n, n, n, n * 0 + 1])
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(np.ones(1, dtype), n)
    found = results(gpu_target, dtype, ["log2({a})"], powers)
    assert_array_equal(found, [n])


@pytest.mark.parametrize("name", ["int8", "int32", "uint64", "bfloat16", "float32", "float64"])
def test_operators(gpu_target, name):
    formulas = [f"{{a}} {op} {{b}}" for op in ("+", "-", "*", "/", "%", "<", ">=", "==", "!=")]
    formulas += ["-{a}", "abs({a})", "{a} / 4", "{a} % 3", "!({a} <= {b}) || {a} > {b} ? {a} : {b}"]
    formulas += ["min({a}, {b})", "max({a}, {b})"]
    x = edges(name)
    x = np.concatenate([x[:3], x[3:][:: 1 + x.size // 20]])
    a, b = np.repeat(x, x.size), np.tile(x, x.size)
    found, expected = (
        results(target, name, formulas, a, b) for target in (gpu_target, "reference")
    )
    for formula, *pair in zip(formulas, found, expected, strict=True):
        assert_same(*pair, formula, zero_signs=formula[0] != "m")


@pytest.mark.parametrize("name", ["bool", "int64", "uint32", "float16", "float32", "float64"])
def test_casts(gpu_target, name):
    formulas, x = [f"{target}({{a}})" for target in (*PLAIN, *SHORT)], edges(name)
    found, expected = (results(target, name, formulas, x) for target in (gpu_target, "reference"))
    for formula, *pair in zip(formulas, found, expected, strict=True):
        assert_same(*pair, formula)

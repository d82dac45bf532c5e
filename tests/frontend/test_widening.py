"""Sums of small integers never wrap, and a 64-bit target gets 64-bit arithmetic."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.driver.kernel import compilation_of
from tcsched.loopnest.nest import state_of
from tcsched.tune.db.identity import program_key
from tests.frontend.tc.support import assert_same, run

on_each_target = pytest.mark.parametrize("target", ["reference", "cpu", "cuda-sim"])
PRODUCT = "def f(int8(M,K) A, int8(N,K) B) -> (C) { C(m,n) +=! A(m,k) * B(n,k) }"
COLUMNS = "def f(byte(H,W) X) -> (Y) { Y(j) +=! X(i,j) }"
# Few enough for the evaluator, and three of their squares leave int32.
LOUD = np.full(5, 65535, "u2")
ENERGY = 5 * 65535**2


@pytest.mark.parametrize("dynamic", [(), ("H", "W")])
def test_hazard_32_the_mean_of_an_image(dynamic):
    source = "def f(uint8(H,W) X) -> (m) { s +=! X(i,j)  m = float(s) / (H*W) }"
    assert tc.define(source, dynamic=dynamic)(np.full((3000, 4000), 200, "u1")) == 200


@on_each_target
def test_hazard_32_a_64_bit_target(target):
    op = tc.define("def f(int32(N) X) -> (int64 s) { s +=! X(i) * X(i) }")
    assert op(np.full(3, 100000, "i4"), target=target) == 3 * 10**10


@pytest.mark.parametrize(
    ("result", "right", "expected"),
    [
        ("int64", "X(0) * X(0) / 7 - X(0)", 10**10 // 7 - 10**5),
        ("int64", "X(0) > 0 ? X(0) + N * 2147483647 * 3 : 0", 10**5 + 3 * (2**31 - 1)),
        ("int64", "-U(0)", -(4 * 10**9)),
        ("uint64", "U(0) * U(0) / 3", 16 * 10**18 // 3),
        ("double", "sqrt(X(0) * X(0))", 10**5),
    ],
)
def test_hazard_32_all_arithmetic_for_a_64_bit_target(result, right, expected):
    source = f"def f(int(N) X, uint32(N) U) -> ({result} y) {{ y = {right} }}"
    assert_same(run(source, [10**5], [4 * 10**9]), expected, result)


@on_each_target
@pytest.mark.parametrize("result", ["int64", "uint64", "double"])
@pytest.mark.parametrize("seed", ["i", "X(i)"])
def test_a_hash_on_a_cast_to_uint32_wraps_for_any_target(target, result, seed):
    source = f"def f(int(N) X) -> ({result}(N) Y) {{ Y(i) = (uint32({seed}) * 2654435761 + 7) // 3 "
    found = tc.define(source + "where i in 0:N }")(np.arange(9, dtype="i4"), target=target)
    assert found.tolist() == [(i * 2654435761 + 7) % 2**32 // 3 for i in range(9)]


@on_each_target
@pytest.mark.parametrize("dynamic", [(), ("N",)])
def test_hazard_32_what_is_made_of_a_sum_does_not_wrap(target, dynamic):
    source = """def f(uint16(N) X, int n) -> (mean, Share, least, low, at, spread) {
        e +=! X(i) * X(i)  mean = e / (3 * n)
        H(g) = 0 where g in 0:2  H(X(i) % 2) += X(i) * 30000  Share(g) = H(g) / 30000
        S(g) +=! X(i) * X(i) - g where g in 0:2  m min=! S(g)  least = m - e  at argmin=! S(g)
        low = int32(e)
        s +=! X(i)  spread = (N * e - s * s) / (N * N)
    }"""
    found = tc.define(source, dynamic=dynamic)(LOUD, 5, target=target)
    wrapped = np.array(ENERGY).astype("i4")
    assert [x.tolist() for x in found] == [ENERGY // 15, [0, 5 * 65535], -5, wrapped, 1, 0]
    assert [x.dtype.name for x in found] == ["int32"] * 4 + ["int64", "int32"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s +=! (X(i) > 0) * 2147483647", 5 * (2**31 - 1)),
        ("s +=! int32(X(i)) * int32(X(i))", ENERGY),
        ("D(i) = X(i) - 1  s +=! D(i) * D(i)", 5 * 65534**2),
        ("R(j) +=! X(i) * 6000 where j in 0:4  s +=! R(j)", 20 * 65535 * 6000),
        ("s +=! X(i) * 6000  s += X(i) * 6000", 10 * 65535 * 6000),
        ("s = X(0)  s += 9", 65544),
        ("s +=! i * 1000000000 where i in 0:N", 10**10),
        ("s +=! X(i) * X(i)  s += n", ENERGY + 1),
        ("t +=! X(i)  s = t * (N * N * N * 1000000000 / 1000)", 5 * 65535 * 125 * 10**6),
    ],
)
def test_hazard_32_kinds_of_sum(body, expected):
    assert run(f"def f(uint16(N) X, int n) -> (int64 y) {{ {body}  y = s }}", LOUD, 1) == expected


@on_each_target
@pytest.mark.parametrize(
    ("results", "body", "expected"),
    [
        ("Y", "Y +=! X(i) * X(i)", ENERGY),
        ("Y", "s +=! X(i)  Y(j) = -s * X(j)", [-ENERGY] * 5),
        ("uint8(2) Y", "Y(X(i) % 2) +=! 100", [0, 500]),
    ],
)
def test_hazard_32_a_result_that_is_too_small_names_the_declaration(
    results, body, expected, target
):
    source = "def f(uint16(N) X) -> ({}) {{ {} }}"
    with pytest.raises(OverflowError, match=r"the result 'Y' is \w+, which cannot hold") as caught:
        tc.define(source.format(results, body))(LOUD, target=target)
    (declaration,) = re.findall("declare it as '(.*)'", str(caught.value))
    assert tc.define(source.format(declaration, body))(LOUD, target=target).tolist() == expected


def test_hazard_32_an_extreme_of_no_sums_is_the_limit_of_its_own_type():
    source = """def f(uint16(N) X) -> (Y) {
        S(g) +=! X(i) * X(i) where g in 0:2  M(j) min=! S(g) where j in 1:2  Y(j) = M(j) / 100
    }"""
    assert_same(run(source, LOUD), [(2**31 - 1) // 100, ENERGY // 100], "i4")


def test_hazard_32_only_the_final_value_must_fit():
    source = "def f(uint16(N) X) -> (s) { s +=! X(i) * X(i)  s = s / 100 }"
    assert_same(run(source, LOUD), ENERGY // 100, "i4")


@on_each_target
def test_hazard_32_a_count_that_goes_on_from_outputs(target):
    op = tc.define("def f(bool(N) X) -> (n) { n += X(i) }")
    count, truths = np.array(2**31 - 4, "i4"), np.ones(3, bool)
    assert op(truths, outputs=count, target=target) == 2**31 - 1
    with pytest.raises(OverflowError, match="int64 n"):
        op(truths, outputs=count, target=target)


def test_hazard_32_a_float_sum_takes_exact_terms():
    assert run("def f(uint16(N) X) -> (float s) { s +=! X(i) * X(i) }", LOUD) == np.float32(ENERGY)


@pytest.mark.parametrize(
    ("result", "right", "expected"),
    [
        ("y", "int32(X(i) * X(i))", np.array(ENERGY).astype("i4")),
        ("y", "uint32(X(i)) * 65535", ENERGY % 2**32),
        ("y", "X(i) * n", np.array(5 * 65535**2).astype("i4")),
        ("int64 y", "uint32(X(i) * n * n) / 2", 5 * (65535**3 % 2**32 // 2)),
    ],
)
def test_a_cast_or_a_32_bit_operand_still_wraps(result, right, expected):
    source = f"def f(uint16(N) X, int n) -> ({result}) {{ y +=! {right} }}"
    assert run(source, LOUD, 65535) == expected


def test_einsum_still_wraps():
    assert tc.einsum("i,i", LOUD, LOUD, dtype="int32") == np.einsum("i,i", LOUD, LOUD, dtype="i4")


@pytest.mark.parametrize(
    ("source", "shapes", "dynamic", "key"),
    [
        (PRODUCT, [(8, 4096), (8, 4096)], (), "3d34c4ba53e216c76672685cf5f638ae"),
        (PRODUCT, [(8, 64), (8, 64)], ("M", "K"), "00ae912007a0cffcfe5cb976566b4652"),
        (COLUMNS, [(3000, 4000)], ("W",), "44f68608be5823077e411b550ae682ea"),
        (
            "def f(int8(N) X, int8(K) W, int b) -> (Y) { Y(2*i + k) +=! X(i) * W(k)  Y(i) += b }",
            [(10**6,), (5,), ()],
            (),
            "514c251bf8b022d78df9a0bff9d5d060",
        ),
    ],
)
def test_a_sum_that_fits_keeps_its_tuning_key(source, shapes, dynamic, key):
    assert (
        program_key(state_of(tc.define(source, dynamic=dynamic).loop_nest(*shapes)).program) == key
    )


def test_hazard_32_a_product_with_a_dynamic_depth_keeps_its_dot_instructions():
    op = tc.define(PRODUCT.replace("int8(M", "uint8(M"), dynamic="K")
    assert "vpdpbusd" in op.compile((64, 64), (64, 64), target="cpu:cascadelake").source
    most = (2**31 - 1) // (255 * 128)
    a, b = np.full((1, most + 1), 255, "u1"), np.full((1, most + 1), -128, "i1")
    kernel = op.compile((1, 8), (1, 8))
    assert kernel(a[:, 1:], b[:, 1:]) == most * 255 * -128
    assert f"K < {most + 1}" in map(str, compilation_of(kernel).lazy.program.guard.conditions)
    with pytest.raises(tc.ArgumentError, match="call the Op"):
        kernel(a, b)
    with pytest.raises(OverflowError):
        op(a, b)
    assert op(a, np.sign(b)) == (most + 1) * -255


@pytest.mark.parametrize("dynamic", [(), ("H",)])
def test_a_schedule_has_the_same_names_whether_a_sum_needs_64_bits_or_not(dynamic):
    x = np.random.default_rng(0).integers(0, 256, (9, 8), "u1")
    for source in (COLUMNS, COLUMNS.replace("+=!", "+=")):
        nest = tc.define(source, dynamic=dynamic).loop_nest(x).split("Y.j", 4)
        nest.cache_read("X", "Y.j_outer", consumer="Y").cache_write("Y", "Y.j_outer")
        nest.split("Y.i", 3).rfactor("Y.i_inner")
        assert "Y_acc_partial" in str(nest) and "Y#2.j_inner" in nest.loops
        assert_array_equal(tc.build(nest, "reference")(x, outputs=np.zeros(8, "i4")), x.sum(0))


@pytest.mark.parametrize("size", [5, tc.Var("N")], ids=str)
def test_hazard_32_in_the_builder(size):
    x, wide = tc.Buffer("x", "uint16", (size,)), tc.Buffer("x", "int32", (size,))

    def energy(x, **options):
        return tc.Reduce("e", (), tc.Sum, lambda i: x[i] * x[i], over=(size,), **options)

    def built(tensor):
        return tc.build(tc.LoopNest(tensor))(LOUD)

    total = energy(x)
    assert built(tc.Compute("mean", (), lambda: total[()] // 15)) == ENERGY // 15
    with pytest.raises(OverflowError, match="give it dtype='int64'"):
        built(total)
    assert built(energy(x, dtype="int64")) == built(energy(wide, dtype="int64")) == ENERGY


def test_hazard_32_a_product_of_the_builder_refuses_a_depth_that_could_overflow(tmp_path):
    k = tc.Var("K")
    a, x = tc.Buffer("a", "int8", (2, k)), tc.Buffer("x", "int8", (k,))
    y = tc.Reduce("y", (2,), tc.Sum, lambda m, j: a[m, j] * x[j], over=(k,))
    kernel, low = tc.build(tc.LoopNest(y)), np.full((2, 2**17), -128, "i1")
    assert kernel(low[:, 1:], low[0, 1:]).tolist() == [2**31 - 2**14] * 2
    with pytest.raises(tc.ArgumentError, match="'y' sums more than 131071 products"):
        kernel(low, low[0])
    kernel.export(tmp_path / "f")
    assert "K < 131072" in (tmp_path / "f.h").read_text()

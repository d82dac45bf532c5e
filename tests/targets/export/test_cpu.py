"""What an exported function computes, and what it refuses."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest

import tcsched as tc
from tcsched.hardware.host import host
from tests.devices import machine_for
from tests.targets.export import programs as c
from tests.targets.export.programs import loaded, numbers

pytestmark = c.needs_gcc

MATMUL = "def f(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }"
DOUBLE = "def f(float(N) X) -> (Y) { Y(i) = 2 * X(i) }"


def test_the_example_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[3] / "docs/export.md").read_text()
    blocks = dict(reversed(re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S)))
    exec(blocks["python"], {})
    (tmp_path / "main.c").write_text(blocks["c"])
    command, *printed = blocks["console"].splitlines()
    output = c.run(tmp_path, "sh", "-c", command.removeprefix("$ "))
    assert output.decode().splitlines() == printed


def test_sizes_come_last_in_the_order_of_the_shapes(tmp_path):
    nest = tc.define(MATMUL, dynamic=["M", "K", "N"]).loop_nest((9, 9), (9, 9))
    f = loaded(tc.build(nest.reorder("C.k", "C.n").vectorize("C.n")), tmp_path)
    for m, k, n in [(5, 7, 33), (1, 1, 1), (4, 0, 3), (0, 2, 2), (70, 65, 19)]:
        a, b, result = numbers(m, k), numbers(k, n), np.full((m, n), np.nan, np.float32)
        assert f(a, b, result, m, k, n) == c.OK
        np.testing.assert_array_equal(result, a @ b)


def test_scalars_go_by_value_and_a_size_is_compiled_in(tmp_path):
    op = tc.define(
        """def f(double(N) X, int step, int8 a, uint16 b, bool c, half h, float x, double y,
                 int64 z, uint8 u, int16 v) -> (Y, S) {
            Y(i) = X(step * i) + a + b + (c ? 1000 : 0) + h + x + y + double(z) + u + v + step
            S +=! X(i)
        }"""
    )
    scalars = [-3, 60000, True, 1.5, 0.25, 0.125, 1 << 40, 200, -7]
    f = loaded(op.compile((9,), 2, *scalars), tmp_path)
    kinds = "int8 uint16 bool uint16 float double int64 uint8 int16"
    bits = [*scalars[:3], int(np.float16(1.5).view(np.uint16)), *scalars[4:]]
    passed = [getattr(ctypes, f"c_{kind}")(x) for kind, x in zip(kinds.split(), bits, strict=True)]
    x, y, total = np.arange(9.0), np.zeros(5), np.zeros(())
    assert f(x, *passed, y, total) == c.OK
    np.testing.assert_array_equal(y, x[::2] + sum(scalars) + 999 + 2)
    assert total == 36


def test_strides_are_those_of_the_arrays_it_was_compiled_for(tmp_path):
    op = tc.define("def f(float(M, N) X) -> (Y) { Y(m) +=! X(m, n) }", dynamic=["M", "N"])
    f = loaded(op.compile(numbers(8, 20)[:, :9]), tmp_path)
    assert "strides (X:stride0, 1)" in (tmp_path / "f.h").read_text()
    x, y = numbers(6, 50)[::-1, 3:40], np.zeros(6, np.float32)
    assert f(x, y, 6, 37, -50) == c.OK
    np.testing.assert_array_equal(y, x.sum(1))


def test_a_reduction_without_its_reset_adds_to_the_output(tmp_path):
    op = tc.define("def f(float(M, N) X) -> (Y) { Y(m) += X(m, n) }")
    x, y = numbers(3, 4), np.ones(3, np.float32)
    assert loaded(op.compile(x), tmp_path)(x, y) == c.OK
    np.testing.assert_array_equal(y, 1 + x.sum(1))
    assert "folded into what Y holds" in (tmp_path / "f.h").read_text()


def test_bad_sizes_are_refused_before_anything_runs(tmp_path):
    source = "def f(float(B, N) X, float(R) W) -> (Y) { Y(b, i) +=! X(b, i + r) * W(r) }"
    op = tc.define(source, dynamic=["B", "N"])
    f = loaded(op.compile((2, 9), (3,), schedule=tc.Schedule()), tmp_path)
    x, w, y = numbers(1, 5), numbers(3), np.full(3, 99, np.float32)
    for b, n in [(1, 1), (-1, 5), (1, 2**31), (2**31 - 1, 2**31 - 1), (1, -(2**63))]:
        assert f(x, w, y, b, n) == c.BAD_SIZE
    assert f(x, w, y, 1, 2) == c.OK  # an empty result
    assert (y == 99).all()
    assert f(x, w, y, 1, 5) == c.OK
    np.testing.assert_array_equal(y, np.correlate(x[0], w))
    assert "N >= 2" in (tmp_path / "f.h").read_text()


def test_a_formula_of_sizes_cannot_overflow(tmp_path):
    n = tc.Var("N")
    x = tc.Buffer("x", "float32", (1,))
    f = loaded(tc.build(tc.LoopNest([tc.Compute("y", (n * n * n,), lambda i: x[0])])), tmp_path)
    y = np.zeros(9, np.float32)
    assert f(np.float32([7]), y, 2**22) == c.BAD_SIZE  # whose cube wraps to 0
    assert (f(np.float32([7]), y, 2), y.tolist()) == (c.OK, [7] * 8 + [0])


def test_null_and_overlapping_arrays_are_refused(tmp_path):
    f = loaded(tc.define(DOUBLE, dynamic=["N"]).compile((4,)), tmp_path)
    x = np.arange(8, dtype=np.float32)
    for arrays in [(None, x), (x, None), (x, x), (x[3:], x), (x, x[3:])]:
        assert f(*arrays, 4) == c.BAD_POINTER
    assert f(None, None, 0) == f(x, x, 0) == f(x, x[4:], 4) == c.OK
    assert x.tolist() == [0, 1, 2, 3, 0, 2, 4, 6]


def test_a_transposed_array_cannot_be_overwritten_either(tmp_path):
    op = tc.define("def f(float(N, N) X) -> (Y) { Y(i, j) = X(i, j) }")
    x = numbers(3, 3)
    assert loaded(op.compile(x.T), tmp_path)(x, x) == c.BAD_POINTER


def test_a_bad_subscript_has_its_status(tmp_path):
    op = tc.define("def f(float(M) T, int32(N) I) -> (Y) { Y(i) = T(I(i)) }")
    f, table, y = loaded(op.compile((5,), (2,)), tmp_path), numbers(5), numbers(2)
    assert f(table, np.int32([4, 5]), y) == f(table, np.int32([-1, 0]), y) == c.BAD_SUBSCRIPT
    assert f(table, np.int32([4, 1]), y) == c.OK
    np.testing.assert_array_equal(y, table[[4, 1]])


def test_no_memory_has_its_status(tmp_path):
    n = tc.Var("N")
    huge = tc.Compute("huge", (n,), lambda i: tc.Buffer("x", "float32", (1,))[0])
    nest = tc.LoopNest([tc.Reduce("y", (), tc.Sum, lambda i: huge[i], over=(n,))])
    f, y = loaded(tc.build(nest, schedule=tc.Schedule()), tmp_path), np.zeros((), np.float32)
    assert f(np.float32([2]), y, 2**55) == c.NO_MEMORY
    assert (f(np.float32([2]), y, 21), y) == (c.OK, 42)


@pytest.mark.skipif(not host().target.is_x86, reason="needs an x86-64")
@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v2", "x86-64-v3", "alderlake", "znver4"])
def test_code_for_a_named_processor_runs_or_says_that_it_cannot(cpu, tmp_path):
    # On the plainest processor, these are the likeliest to call the compiler's own library.
    op = tc.define(
        """def f(half(N) X, double(N) D) -> (half(N) Y, bfloat16(N) Z) {
            Y(i) = floor(X(i)) + tanh(X(i)) + fma(X(i), X(i), 1)
            Z(i) = bfloat16(pow(D(i), 2.5))
        }"""
    )
    f = loaded(op.compile((37,), (37,), target=f"cpu:{cpu}"), tmp_path)
    x, d = np.linspace(-3, 3, 37, dtype=np.float16), np.linspace(0, 9, 37)
    y, z = np.zeros_like(x), np.zeros(37, np.uint16)
    if not machine_for(f"cpu:{cpu}").target.enabled <= host().target.enabled:
        assert f(x, d, y, z) == c.WRONG_PROCESSOR
        return
    assert f(x, d, y, z) == c.OK
    x = x.astype(float)
    np.testing.assert_allclose(y, np.floor(x) + np.tanh(x) + x * x + 1, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose((z.astype(np.uint32) << 16).view(np.float32), d**2.5, rtol=4e-3)

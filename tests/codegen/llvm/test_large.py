"""Offsets past 2**32, in memory of which only a few pages exist; small stacks; long programs."""

import mmap
import subprocess
import sys

import numpy as np
import pytest

import tcsched as tc

FAR = 2**32 + 77
each_way = pytest.mark.parametrize("dynamic", [(), ("N",)])


def sparse(count, dtype):
    size = count * np.dtype(dtype).itemsize
    reserve_nothing = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | reserve_nothing), dtype)


@each_way
@pytest.mark.parametrize("direction", [1, -1])
def test_rows_that_are_far_apart(direction, dynamic):
    x, y = (sparse(5 * 2**30, "f4").reshape(5, -1)[::direction, -37:] for _ in "xy")
    x[...] = np.arange(5 * 37).reshape(5, 37)
    op = tc.define(
        """def f(float(M,N) X) -> (Y, S, C) {
        Y(m,n) = 2 * X(m,n)  S(m) +=! X(m,n)  C(i,j) +=! X(m,i) * X(m,j) }""",
        dynamic=dynamic,
    )
    s, c = np.empty(5, "f4"), np.empty((37, 37), "f4")
    dense = x.copy()
    across = op.loop_nest(x).reorder("Y.n", "Y.m").vectorize("Y.m").schedule
    for schedule in (None, across):
        y[...] = 0
        op(x, outputs=(y, s, c), schedule=schedule)
        np.testing.assert_equal((y, s, c), (2 * dense, dense.sum(1), dense.T @ dense))


@each_way
@pytest.mark.parametrize(("scalar", "rows"), [("int64", 1), ("uint32", 2), ("int32", 4)])
def test_gathers_and_scatters(scalar, rows, dynamic):
    table, count = sparse(FAR * 2 // rows * rows, "f4").reshape(-1, rows), FAR * 2 // rows
    places = (min(count, np.iinfo(scalar).max) - 1 - 10**8 * np.arange(19)).astype(scalar)
    table[places] = values = np.arange(1, 1 + 19 * rows, dtype="f4").reshape(19, rows)
    head = f"def f(float(V,D) T, {scalar}(N) I)"
    take = tc.define(f"{head} -> Y {{ Y(n,d) = T(I(n),d) }}", dynamic=dynamic)
    lanes = take.loop_nest(table, places).reorder("Y.d", "Y.n").vectorize("Y.n").schedule
    for schedule in (None, lanes):
        np.testing.assert_array_equal(take(table, places, schedule=schedule), values)
    add = f"{head} -> (float({count},D) Y) {{ Y(I(n),d) += T(n,d) }}"
    tc.define(add, dynamic=dynamic)(values, places, outputs=table)
    np.testing.assert_array_equal(table[places], 2 * values)


@each_way
def test_the_end_of_a_long_tensor(dynamic):
    x = sparse(FAR, "u1")
    x[-100:] = np.arange(100)
    source = """def f(uint8(N) X) -> (Y, Z) {
        Y(i) = X(N - 1 - i) where i in 0:100
        Z(i) = i + N - 50 < N ? int64(X(i + N - 50)) : -1 where i in 0:100 }"""
    y, z = tc.define(source, dynamic=dynamic)(x)
    assert (y.tolist(), z.tolist()) == ([*range(99, -1, -1)], [*range(50, 100), *[-1] * 50])


def test_a_call_fits_the_smallest_stack():
    script = """
import os, threading, numpy as np, tcsched as tc
x = np.ones((4, 7000), "f4")
op = tc.define('''def f(float(M,N) X) -> Y {
    U(n) = X(0,n) + 1  T(m,n) = X(m,n) + U(n)  Y(m) +=! T(m,n) }''')
kernels = [
    (tc.build(op.loop_nest(part).compute_at("T", "Y.m").parallel("Y.m")), part)
    for part in (x, x[:, :2048].copy())
]
def call():
    print([kernel(part).tolist() for kernel, part in kernels])
call()
threading.stack_size(max(32768, os.sysconf("SC_THREAD_STACK_MIN")))
threading.Thread(target=call).start()
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == [str([[21000.0] * 4, [6144.0] * 4])] * 2


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_hundreds_of_temporaries(target):
    body = " ".join(f"T{k + 1}(i) = T{k}(i) + 1" for k in range(500))
    op = tc.define(f"def f(float(N) T0) -> T500 {{ {body} }}")
    assert op(np.zeros(2, "f4"), schedule=tc.Schedule(), target=target).tolist() == [500, 500]

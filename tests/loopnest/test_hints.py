"""`prefetch` asks for the right lines, and `stream` writes the right bytes wherever they start."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.codegen.llvm.emit import emit
from tcsched.expr import arith
from tcsched.expr.stmt import Allocate, Block, For, If, Prefetch
from tcsched.expr.traverse import substitute
from tcsched.loopnest.nest import state_of
from tcsched.lower.flatten import flatten_indexes
from tcsched.runtime.cpu.jit import assembly
from tests.autoschedule.machines import AVX2, AVX512, NEON
from tests.helpers import assert_gives, numbers, refusal, replay

TWICE = tc.define("def f(float(M,N) X) -> Y { Y(i,j) = 2 * X(i,j) }")
BAG = tc.define("def f(float(V,D) T, int32(N,L) I) -> Y { Y(n,d) +=! T(I(n,l),d) }")
BLUR = tc.define("""def f(float(H,W) X) -> Y {
    R(y,x) = X(y,x) + X(y,x + 1)  Y(y,x) = R(y,x) + R(y + 1,x) + R(y + 2,x) }""")


def requests(stmt, values):
    """The offsets that a flattened statement asks for."""

    def known(expr):
        return substitute(expr, values)

    match stmt:
        case Block(stmts):
            return [found for item in stmts for found in requests(item, values)]
        case Allocate(_, body):
            return requests(body, values)
        case If(condition, then, otherwise):
            return requests(then if known(condition) == arith.TRUE else otherwise, values)
        case For(var, start, stop, body):
            turns = range(known(start).value, known(stop).value)
            return [x for n in turns for x in requests(body, values | {var: arith.add(n)})]
        case Prefetch(_, (index,)):
            return [known(index)]
    return []


def lines(nest):
    return {index.value // 16 for index in requests(flatten_indexes(nest.root_stmt.node), {})}


@pytest.mark.parametrize("rows", [1, 3, 48])
def test_a_spread_asks_for_every_line_of_the_next_tile(rows):
    nest = TWICE.loop_nest((rows, 96)).split("Y.j", 48).split("Y.j_inner", 24)
    nest.reorder("Y.j_outer", "Y.i").prefetch("X", "Y.j_outer", within="Y.j_inner_outer")
    offsets = np.arange(rows)[:, None] * 96 + np.arange(48, 144)
    assert lines(nest) == set(offsets.ravel() // 16)
    assert_gives(nest, [x := numbers(rows, 96)], 2 * x)


def test_a_sliding_window_asks_only_for_the_new_row():
    nest = BLUR.loop_nest((4, 64)).compute_at("R", "Y.y").store_at("R")
    nest.prefetch("X", "Y.y", within="Y.x")
    assert lines(nest) == set(range(3 * 4, 5 * 4))


def test_a_tensor_that_is_only_written():
    assert lines(TWICE.loop_nest((2, 32)).prefetch("Y", "Y.i")) == {2, 3, 4, 5}


def test_a_gather_runs_on_into_the_next_bag():
    table, ids = numbers(9, 16), np.arange(12, dtype="i4").reshape(4, 3) % 9
    nest = BAG.loop_nest(table, ids).reorder("Y.l", "Y.d").prefetch("T", "Y.l", 2)
    asked = requests(flatten_indexes(nest.root_stmt.node), {})
    assert [str(index) for index in asked] == [f"I[{n}] * 16" for n in range(2, 12)]
    assert_gives(nest, [table, ids], table[ids].sum(1))


def test_a_vector_loop_asks_once_for_each_line():
    nest = TWICE.loop_nest((8, 4096)).vectorize("Y.j").prefetch("X", "Y.i", within="Y.j")
    text = emit(nest.prepare_for_codegen(), AVX2).text
    assert text.count("call void @llvm.prefetch") == 2
    assert "store <32 x float>" in text


def test_a_spread_outlives_its_loop():
    nest = TWICE.loop_nest((2, 32)).prefetch("X", "Y.i", within="Y.j").split("Y.j", 8)
    assert lines(nest) >= {2, 3, 4, 5}


@pytest.mark.parametrize(
    ("op", "before", "step", "words"),
    [
        (TWICE, "", 'prefetch("X", "Y.j", within="Y.i")', "'Y.i' is not inside 'Y.j'"),
        (TWICE, "", 'prefetch("X", "Y.i", within="Y.k")', "there is no loop 'Y.k'"),
        (TWICE, "", 'prefetch("X", "Y.i", within=3)', "must be given by name"),
        (BAG, "", 'prefetch("T", "Y.n", within="Y.l")', "picked by data"),
        (TWICE, "", 'stream("X")', "is an input"),
        (TWICE, 'nest.stream("Y")', 'stream("Y")', "already streamed"),
        (BLUR, 'nest.compute_at("R", "Y.y")', 'stream("R")', "exists only inside 'Y.y'"),
    ],
)
def test_refusals(op, before, step, words):
    shapes = [(8, 8)] * (2 if op is BAG else 1)
    assert words in refusal(replay(op.loop_nest(*shapes), before), step)


def placed(shape, dtype, shift):
    """An array that starts `shift` bytes past a cache line, and the bytes around it."""
    size = np.prod(shape) * np.dtype(dtype).itemsize
    block = np.full(size + 320, 0x5A, np.uint8)
    start = 64 + -block.ctypes.data % 64 + shift
    return (
        block[start : start + size].view(dtype).reshape(shape),
        block[:start],
        block[start + size :],
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int16"])
def test_streamed_rows_may_start_anywhere(dtype):
    rows, columns = tc.Var("M"), tc.Var("N")
    x = tc.Buffer("x", dtype, (rows, columns))
    nest = tc.LoopNest([tc.Compute("y", (rows, columns), lambda i, j: x[rows - 1 - i, j])])
    kernel = tc.build(nest.parallel("y.i").vectorize("y.j").stream("y"))
    for width in (0, 1, 15, 64, 67, 301):
        values = numbers(5, width, dtype=dtype)
        for shift in (0, 1, 8, 24, 32, 56):
            out, before, after = placed(values.shape, dtype, shift)
            kernel(values, outputs=out)
            np.testing.assert_array_equal(out, values[::-1])
            assert (before == 0x5A).all() and (after == 0x5A).all()


def test_a_streamed_register_tile():
    op = tc.define("def f(float(M,K) A, float(K,N) B) -> C { C(m,n) +=! A(m,k) * B(k,n) }")
    a, b = numbers(6, 7), numbers(7, 48)
    nest = op.loop_nest(a, b).split("C.n", 16).reorder("C.k", "C.n_inner")
    kernel = tc.build(nest.vectorize("C.n_inner").stream("C"))
    assert "!nontemporal" in kernel.source
    for shift in (0, 4, 32):
        np.testing.assert_array_equal(kernel(a, b, outputs=placed((6, 48), "f4", shift)[0]), a @ b)


def test_other_threads_read_a_streamed_temporary():
    x = numbers(40, 301)
    nest = BLUR.loop_nest(x).vectorize("R.x").stream("R").parallel("Y.y")
    rows = x[:, 1:] + x[:, :-1]
    assert_gives(nest, [x], rows[:-2] + rows[1:-1] + rows[2:])
    text = emit(nest.prepare_for_codegen(), AVX2).text
    assert text.index("!nontemporal") < text.index("sfence()") < text.index("@tcsched_parallel(")


@pytest.mark.parametrize(
    ("target", "words"),
    [(AVX2, ["vmovntps\t%ymm", "sfence"]), (AVX512, ["vmovntps\t%zmm"]), (NEON, ["stnp"])],
)
def test_the_instructions(target, words):
    nest = TWICE.loop_nest((8, 1000)).parallel("Y.i").vectorize("Y.j").stream("Y")
    text = assembly(emit(nest.prepare_for_codegen(), target).text, target)
    assert all(word in text for word in words)


def test_the_steps_print_and_survive_json():
    nest = TWICE.loop_nest((4, 64)).prefetch("X", "Y.i", 2, within="Y.j").stream("Y")
    assert str(nest.schedule) == "nest.prefetch('X', 'Y.i', 2, within='Y.j')\nnest.stream('Y')"
    restored = tc.Schedule.from_json(nest.schedule.to_json())
    assert state_of(TWICE.loop_nest((4, 64)).apply(restored)).tree == state_of(nest).tree

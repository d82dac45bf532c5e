"""What users of PyTorch's NNC expect of a LoopNest."""

from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.expr.stmt import For
from tcsched.expr.traverse import walk
from tests.helpers import assert_gives, numbers, on_each_target, run


def paraboloid(rows):
    return tc.Compute("f", (rows, 5), lambda x, y: tc.cast("float32", 1 + x * x + y * y))


def heights(rows):
    return 1 + np.arange(rows)[:, None] ** 2 + np.arange(5) ** 2


def extents(nest):
    return {x.name: int(x.stop) for x in walk(nest.root_stmt.node) if isinstance(x, For)}


def spans(stmt):
    return {
        (access.buffer.name, access.kind): ", ".join(
            f"{start}..{stop}" for start, stop in zip(access.start, access.stop, strict=True)
        )
        for access in tc.infer_bounds(stmt)
    }


def test_split_with_tail_prints_like_the_loops_built_by_hand():
    f = paraboloid(26)
    nest = tc.LoopNest([f])
    nest.split_with_tail(nest.get_loop_stmts_for(f)[0], 4)
    assert extents(nest) == {"f.x_outer": 6, "f.x_inner": 4, "f.x_tail": 2, "f.y": 5}

    outer, inner, tail, y = map(tc.Var, ["x_outer", "x_inner", "x_tail", "y"])

    def row(x):
        return tc.For(y, 0, 5, tc.Store(f, (x, y), tc.cast("float32", 1 + x * x + y * y)))

    whole = tc.For(outer, 0, 6, tc.For(inner, 0, 4, row(outer * 4 + inner)))
    by_hand = tc.Block([whole, tc.For(tail, 0, 2, row(tail + 24))])
    assert str(nest) == str(by_hand)
    assert_array_equal(tc.SimpleIREvaluator(by_hand)(), heights(26))
    assert_gives(nest, [], heights(26))


def test_a_split_that_divides_has_no_tail_and_can_be_split_again():
    nest = tc.LoopNest([paraboloid(24)]).split_with_tail("f.x", 4)
    assert extents(nest) == {"f.x_outer": 6, "f.x_inner": 4, "f.y": 5}
    nest.split_with_tail("f.x_outer", 2)
    assert extents(nest) == {"f.x_outer_outer": 3, "f.x_outer_inner": 2, "f.x_inner": 4, "f.y": 5}
    assert_gives(nest, [], heights(24))


@on_each_target
def test_split_with_mask_writes_nothing_outside_the_buffer(target):
    nest = tc.LoopNest([paraboloid(26)]).split_with_mask("f.y", 4).vectorize("f.y_inner")
    block = np.full((28, 9), -1, np.float32)
    run(nest, target, outputs=block[1:-1, 1:6])
    assert_array_equal(block, np.pad(heights(26), [(1, 1), (1, 3)], constant_values=-1))


@pytest.mark.parametrize("inlined", [(), "x", "y", *permutations("xy")])
def test_inlining(inlined):
    shapes = [(4, 5), (5, 6), (4, 5), (5, 6)]
    a, b, c, d = map(tc.Buffer, "abcd", ["float32"] * 4, shapes)
    x = tc.Compute("x", (4, 5, 6), lambda m, n, k: a[m, n] * b[n, k])
    y = tc.Compute("y", (4, 5, 6), lambda m, n, k: c[m, n] * d[n, k] + x[m, n, k])
    z = tc.Compute("z", (4, 5, 6), lambda m, n, k: x[m, n, k] + y[m, n, k])
    nest = tc.LoopNest([z])
    for name in inlined:
        nest.compute_inline({"x": x, "y": y}[name])
        assert f"{name}[" not in str(nest)
    p, q, r, s = inputs = [numbers(*shape) + n for n, shape in enumerate(shapes)]
    assert_gives(nest, inputs, 2 * p[..., None] * q + r[..., None] * s)

    def written_out(m, n, k):
        return a[m, n] * b[n, k] + (c[m, n] * d[n, k] + a[m, n] * b[n, k])

    by_hand = tc.LoopNest([tc.Compute("z", (4, 5, 6), written_out)])
    assert (str(nest) == str(by_hand)) == (len(inlined) == 2)


@on_each_target
def test_two_outputs_one_feeding_the_other(target):
    a = tc.Buffer("a", "float32", (3, 7))
    first = tc.Compute("first", (3, 7), lambda i, j: a[i, j] + 1)
    second = tc.Compute("second", (3, 7), lambda i, j: first[i, j] * 2)
    nest, x = tc.LoopNest([second, first]), numbers(3, 7)
    for variant in nest, nest.copy().compute_at(first, "second.i"):
        assert_array_equal(run(variant, target, x), [2 * x + 2, x + 1])


@on_each_target
def test_one_nest_runs_at_several_sizes(target):
    m, n = tc.Var("m"), tc.Var("n")
    a, b = tc.Buffer("a", "float32", (m, n)), tc.Buffer("b", "float32", (m, n))
    nest = tc.LoopNest([tc.Compute("c", (m, n), lambda i, j: a[i, j] + b[i, j])])
    for variant in nest, nest.copy().split_with_tail("c.j", 8).vectorize("c.j_inner"):
        kernel = tc.build(variant, target)
        for shape in (1, 8), (16, 32), (37, 11):
            x, y = numbers(2, *shape)
            assert_array_equal(kernel(a=x, b=y), x + y)


@pytest.mark.parametrize(("depth", "storage"), [(0, "prod[2, W + 1]"), (1, "prod[2, 2]")])
def test_compute_at_of_a_stencil(depth, storage):
    h, w = tc.Var("H"), tc.Var("W")
    p = tc.Compute("prod", (h + 1, w + 1), lambda py, px: py * px)

    def stencil(cy, cx):
        return p[cy, cx] + p[cy + 1, cx] + p[cy, cx + 1] + p[cy + 1, cx + 1]

    consumer = tc.Compute("cons", (h, w), stencil)
    nest = tc.LoopNest([consumer])
    nest.compute_at(nest.get_loop_body_for(p), nest.get_loop_stmts_for(consumer)[depth])

    around = [loop.name for loop in nest.get_loop_stmts_for(p)]
    assert around == [*["cons.cy", "cons.cx"][: depth + 1], "prod.py", "prod.px"]
    assert str(nest).startswith("for (int cy = 0; cy < H; cy++) {")
    reads = tc.infer_bounds(nest.get_loop_body_for(consumer))
    assert [str(read.buffer) for read in reads if read.kind == "load"] == [f"int32 {storage}"]
    expected = np.outer(2 * np.arange(7) + 1, 2 * np.arange(9) + 1)
    for target in "reference", "cpu":
        assert_array_equal(run(nest, target, H=7, W=9), expected)


@pytest.mark.parametrize("loop", ["D.y", "D.x"])
def test_compute_at_in_a_diamond_leaves_the_original(loop):
    image = tc.Buffer("image", "float32", (7, 8))
    a = tc.Compute("A", (7, 8), lambda y, x: image[y, x] * 2)
    b = tc.Compute("B", (7, 8), lambda y, x: a[y, x] + 1)
    c = tc.Compute("C", (6, 7), lambda y, x: b[y, x + 1] * 3)
    d = tc.Compute("D", (6, 7), lambda y, x: a[y + 1, x] + c[y, x])
    nest = tc.LoopNest([d]).compute_at(a, loop)
    assert str(nest.get_loop_body_for(b)) == "B[y, x] = A[y, x] + 1.0f;"
    assert "A_local" in str(nest.get_loop_body_for(d))
    assert "A[" not in str(nest.get_loop_body_for(d))
    x = numbers(7, 8)
    assert_gives(nest, [x], 2 * x[1:, :-1] + 3 * (2 * x[:-1, 1:] + 1))


def lagged(n):
    a = tc.Buffer("a", "float32", (n + 10,))
    return tc.LoopNest([tc.Compute("b", (n,), lambda i: a[i] * a[i + 10])])


def test_bounds_of_a_loop():
    assert spans(lagged(100).root_stmt) == {("b", "store"): "0..99", ("a", "load"): "0..109"}
    symbolic = spans(lagged(tc.Var("n")).root_stmt)
    assert symbolic == {("b", "store"): "0..n - 1", ("a", "load"): "0..n + 9"}
    assert [int(access.stop[0]) for access in tc.infer_bounds(lagged(100).root_stmt)] == [99, 109]


def test_bounds_of_a_split_loop_and_its_tail():
    whole, tail = lagged(100).split_with_tail("b.i", 16).root_stmt.stmts
    assert (spans(whole)["b", "store"], spans(tail)["b", "store"]) == ("0..95", "96..99")
    assert spans(lagged(100).split_with_mask("b.i", 16).root_stmt)["b", "store"] == "0..99"


def test_bounds_at_each_depth():
    a, b = tc.Buffer("a", "float32", (200, 200)), tc.Buffer("b", "float32", (200, 200))
    c = tc.Compute("c", (20, 32), lambda y, x: a[y + 100, x + 100] * b[2 * y, 5 * x])
    nest = tc.LoopNest([c])
    rows, columns = nest.get_loop_stmts_for(c)
    keys = ("a", "load"), ("b", "load"), ("c", "store")
    for stmt, expected in [
        (rows, ["100..119, 100..131", "0..38, 0..155", "0..19, 0..31"]),
        (columns, ["y + 100..y + 100, 100..131", "y * 2..y * 2, 0..155", "y..y, 0..31"]),
    ]:
        assert spans(stmt) == dict(zip(keys, expected, strict=True))

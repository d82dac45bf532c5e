"""Faults that random schedules or review found, and steps that must compose in any order."""

import inspect

import numpy as np
import pytest

import tcsched as tc
from tcsched.loopnest.nest import state_of
from tcsched.lower.traverse import buffers_allocated

H, W = tc.Var("H"), tc.Var("W")
SIZES = pytest.mark.parametrize("sizes", [(10, 11), (H, W)], ids=["constant", "symbolic"])
IMAGE = (np.arange(14 * 13, dtype=np.int32).reshape(14, 13) ** 2) % 31
LEFT, RIGHT = IMAGE[:10, :9].copy(), IMAGE[:9, :11].copy()


def chain(height=10, width=11):
    image = tc.Buffer("X", "int32", (height + 4, width + 2))
    a = tc.Compute("A", (height + 4, width), lambda y, x: image[y, x] + image[y, x + 2])
    b = tc.Compute("B", (height + 2, width), lambda y, x: a[y, x] + a[y + 2, x])
    return tc.LoopNest(tc.Compute("C", (height, width), lambda y, x: b[y, x] + b[y + 2, x]))


def check_chain(nest):
    a = IMAGE[:, :-2] + IMAGE[:, 2:]
    check(nest, [IMAGE], a[:-4] + 2 * a[2:-2] + a[4:])


def product(rows=10, columns=11):
    x, y = tc.Buffer("X", "int32", (rows, 9)), tc.Buffer("Y", "int32", (9, columns))
    c = tc.Reduce("C", (rows, columns), tc.Sum, lambda m, n, k: x[m, k] * y[k, n], over=(9,))
    return tc.LoopNest(tc.Compute("D", (rows, columns), lambda m, n: c[m, n] + 1))


def check_product(nest):
    check(nest, [LEFT, RIGHT], LEFT @ RIGHT + 1)


def check(nest, inputs, expected):
    for run in (tc.SimpleIREvaluator(nest), tc.build(nest)):
        np.testing.assert_array_equal(run(*inputs), expected)


def stored(nest):
    buffers = buffers_allocated(nest.root_stmt.node)
    return {buffer.name: ", ".join(map(str, buffer.shape)) for buffer in buffers}


def nest_of(signature, *inputs):
    return tc.define(f"def f{signature}").loop_nest(*inputs)


def run(nest, steps):
    return eval(f"nest.{steps}", {"nest": nest})


@SIZES
@pytest.mark.parametrize(
    ("placing", "reshaping", "placed_later"),
    [
        ('compute_at("B", "C.y")', 'reorder("C.x", "C.y")', None),
        ('compute_at("B", "C.x")', 'reorder("C.x", "C.y")', None),
        ('compute_at("B", "C.y")', 'fuse("C.y", "C.x")', 'compute_at("B", "C.y_x")'),
        ('compute_at("B", "C.y")', 'tile("C.y", "C.x", 4, 4)', 'compute_at("B", "C.y_inner")'),
        ('cache_read("B", "C.y")', 'reorder("C.x", "C.y")', None),
        ('cache_write("C", "C.y")', 'reorder("C.x", "C.y")', None),
    ],
)
def test_a_placement_follows_its_loop(sizes, placing, reshaping, placed_later):
    nest = run(run(chain(*sizes), placing), reshaping)
    assert str(nest) == str(run(run(chain(*sizes), reshaping), placed_later or placing))
    assert state_of(chain(*sizes).apply(nest.schedule)).tree == state_of(nest).tree
    check_chain(nest)
    assert str(nest.undo()) == str(run(chain(*sizes), placing))


@SIZES
def test_steps_on_a_placed_producer_survive_a_reorder(sizes):
    nest = chain(*sizes).compute_at("B", "C.y").vectorize("B.x").compute_at("A", "C.y")
    nest.split("C.x", 4).reorder("C.x_outer", "C.y")
    assert stored(nest) == {"A": "5, 4", "B": "3, 4"}
    assert "vector for" in str(nest)
    check_chain(nest)


@SIZES
def test_a_fused_consumer_follows_its_loop(sizes):
    nest = product(*sizes).fuse_consumer("D", "C.m").reorder("C.n", "C.m")
    assert stored(nest) == {"C": ""}
    check_product(nest)


def test_a_second_compute_at_moves_the_producer_either_way():
    for first, second in (("C.x", "C.y"), ("C.y", "C.x")):
        nest = chain().compute_at("B", first).compute_at("B", second)
        assert stored(nest) == stored(chain().compute_at("B", second))
        check_chain(nest)


@SIZES
def test_a_sliding_producer_moves_with_its_consumer(sizes):
    nest = chain(*sizes).compute_at("A", "B.y").store_at("A")
    nest.split("C.y", 4).compute_at("B", "C.y_outer")
    assert stored(nest)["A"] == f"4, {sizes[1]}"
    check_chain(nest)


def test_a_tile_of_a_fused_loop_needs_only_a_few_rows():
    nest = chain().fuse("C.y", "C.x").split("C.y_x", 4).compute_at("B", "C.y_x_outer")
    assert stored(nest)["B"] == "4, 11"
    check_chain(nest)


@SIZES
@pytest.mark.parametrize(
    "steps",
    [
        'reorder("C.k", "C.n_inner").cache_write("C", "C.n_outer")',
        'split("C.k", 4).reorder("C.k_outer", "C.m", "C.n_outer").cache_write("C", "C.n_outer")',
        'fuse_consumer("D", "C.n_outer")',
        'fuse_consumer("D", "C.n_inner")',
    ],
)
def test_steps_reach_the_tail(sizes, steps):
    check_product(run(product(*sizes).split_with_tail("C.n", 4), steps))


def test_a_second_accumulator_leaves_the_first_where_it_is():
    nest = chain().cache_write("C", "C.y").cache_write("C_acc", "C.x")
    assert stored(nest)["C_acc"] == "11"
    check_chain(nest)


def test_rfactor_of_a_loop_that_is_longer_than_the_reduction():
    check_product(product().split("C.k", 16).rfactor("C.k_inner"))


def test_a_copy_cannot_be_made_outside_the_storage_of_its_source():
    nest = chain().cache_write("C", "C.x").split_with_tail("C.y", 16)
    with pytest.raises(tc.ScheduleError, match=r"exists only inside 'C\.x'"):
        nest.cache_read("C_acc", "C.y_outer")


def test_an_output_that_starts_from_the_callers_values_is_not_recomputed():
    nest = nest_of("(float(N,K) X) -> (S, Y) { S(i) += X(i,k)  Y(i) = 2 * S(i) }", (4, 3))
    with pytest.raises(tc.ScheduleError, match="caller's values"):
        nest.compute_at("S", "Y.i")


def test_an_empty_output_does_not_block_steps():
    source = "(int32(N) X, int32(M) Z) -> (Y, E) { Y(i) = X(i) + 1  E(i) = Z(i) }"
    inputs = [np.arange(5, dtype=np.int32), np.zeros(0, np.int32)]
    y, empty = tc.SimpleIREvaluator(nest_of(source, *inputs).split("Y.i", 2))(*inputs)
    assert y.tolist() == [1, 2, 3, 4, 5]
    assert empty.shape == (0,)


@pytest.mark.parametrize("formula", ["X(i / 16)", "int32(i)", "i > 1 ? X(i) : 0"])
def test_inlining_keeps_the_check_of_a_gather(formula):
    source = f"(int32(8) X, int32(N) I) -> Y {{ T(i) = {formula} where i in 0:8  Y(n) = T(I(n)) }}"
    with pytest.raises(tc.ScheduleError, match="no longer be checked"):
        nest_of(source, (8,), (3,)).compute_inline("T")


def test_a_local_copy_keeps_the_check_of_a_guarded_read():
    source = "(int32(N) X) -> Y { Y(i) = i > 0 ? X(i + 1) : 0 where i in 0:N }"
    x = np.arange(4, dtype=np.int32)
    with pytest.raises(IndexError, match="'X'"):
        tc.SimpleIREvaluator(nest_of(source, x).cache_read("X", "Y.i"))(x)


def test_a_prefetch_reads_no_subscript_that_the_program_skips():
    source = (
        "(int32(M) T, int32(N,K) I) -> Y { Y(n) +=! k > 0 ? T(I(n, k - 1)) : 0 where k in 0:K }"
    )
    table, ids = np.arange(5, dtype=np.int32) * 3, IMAGE[:4, :3] % 5
    nest = nest_of(source, table, ids).prefetch("T", "Y.n")
    assert "prefetch(T[I[n + 1, k - 1]])" in str(nest)
    check(nest, [table, ids], table[ids[:, :-1]].sum(1))


def test_a_temporary_is_prefetched_in_its_own_storage():
    nest = product().cache_read("Y", "C.n").prefetch("Y_cache", "C.k", 2)
    assert "prefetch(Y_cache[k + 2])" in str(nest)
    check_product(nest)


def test_splits_cannot_outgrow_64_bits():
    nest = chain(H, W).split("C.y", 2**31).split("C.y_outer", 2**31)
    with pytest.raises(tc.ScheduleError, match=r"2\*\*62"):
        nest.split("C.y_outer_outer", 2**31)


def test_any_wrong_argument_is_a_refusal():
    deep = []
    for _ in range(5000):
        deep = [deep]
    nest = chain()
    for call in (
        lambda: nest.split("C.y"),
        lambda: nest.split("C.y", 2, size=3),
        lambda: nest.cache_read("X", layout=deep),
        lambda: nest.cache_read("X", layout=[(True, 2), 0, 1]),
        lambda: nest.cache_read("X", layout={0: 1}),
        lambda: tc.Schedule("split"),
    ):
        with pytest.raises(tc.ScheduleError):
            call()
    assert not nest.schedule.steps


def test_a_stencil_is_pointed_to_compute_at():
    with pytest.raises(tc.ScheduleError, match=r"fix: +use compute_at\('B', 'C\.y'\)"):
        nest_of(
            "(float(N) X) -> C { B(y) = X(y) + 1  C(y) = B(y) * B(y + 2) }", (10,)
        ).fuse_consumer("C", "B.y")


def test_a_method_shows_the_signature_and_the_text_of_its_primitive():
    signature = inspect.signature(chain().store_at)
    assert list(signature.parameters) == ["tensor", "loop"]
    assert signature.return_annotation == "LoopNest"
    assert "sliding window" in tc.LoopNest.store_at.__doc__


def test_a_prefetch_of_a_temporary_that_lives_in_registers():
    nest = chain().vectorize("C.y").cache_write("C", "C.y").compute_at("C_acc", "C#2.x")
    check_chain(nest.store_at("C_acc", "C.y").prefetch("C_acc", "C#2.x", 2))


def test_an_accumulator_whose_starting_value_is_in_another_copy_of_the_loop():
    nest = product().split("C.m", 4).split("C.n", 4).split("C.k", 5)
    nest.reorder("C.k_outer", "C.m_outer", "C.n_outer", "C.k_inner", "C.n_inner", "C.m_inner")
    nest.cache_read("X", "C.m_outer", layout="packed").rfactor("C.k_outer")
    check_product(nest.cache_write("C_partial", "C.n_outer"))


def test_the_order_of_options_does_not_matter():
    one = chain().cache_read("X", layout="packed", dtype="int64").schedule
    other = chain().cache_read("X", dtype="int64", layout="packed").schedule
    assert len({one, other}) == 1


def test_flatten_indexes_names_what_it_takes():
    with pytest.raises(tc.ArgumentError, match="root_stmt"):
        tc.flatten_indexes(chain())

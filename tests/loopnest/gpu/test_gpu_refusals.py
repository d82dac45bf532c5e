"""What bind, double_buffer and tensorize refuse, and that a refusal says why."""

import pytest

import tcsched as tc
from tcsched.loopnest.nest import state_of

CHAIN = "def f(float(N,M) X) -> (Y) { T(i,j) = X(i,j) + 1  Y(i,j) = T(i,j) + T(i,j + 1) }"


def chain():
    return tc.define(CHAIN).loop_nest((8, 17))


def product(kind="half", formula="A(m,k) * B(k,n)", reducer="+", terms=16):
    source = f"def f({kind}(M,K) A, {kind}(K,N) B) -> (C) {{ C(m,n) {reducer}=! {formula} }}"
    return tc.define(source).loop_nest((16, terms), (terms, 8))


def refusal(nest, name, *args, **options):
    before = state_of(nest).tree
    with pytest.raises(tc.ScheduleError) as caught:
        getattr(nest, name)(*args, **options)
    assert state_of(nest).tree == before
    return str(caught.value)


def test_an_unknown_axis():
    assert "did you mean 'threadIdx.x'" in refusal(chain(), "bind", "Y.i", "threadidx.x")


def test_the_order_of_axes():
    nest = chain().bind("Y.i", "threadIdx.x")
    assert "both on threadIdx.x" in refusal(nest, "bind", "Y.j", "threadIdx.x")
    assert "blocks go outside threads" in refusal(nest, "bind", "Y.j", "blockIdx.x")
    assert "inside the vector loop" in refusal(
        chain().vectorize("Y.i"), "bind", "Y.j", "blockIdx.x"
    )


def test_a_later_step_cannot_break_the_order():
    nest = chain().bind("Y.i", "blockIdx.x").bind("Y.j", "threadIdx.x")
    assert "blocks go outside threads" in refusal(nest, "reorder", "Y.j", "Y.i")


def test_the_threads_of_all_axes_count_together():
    nest = tc.define(CHAIN).loop_nest((64, 33)).bind("Y.i", "threadIdx.y")
    assert "2048 threads; the limit is 1024" in refusal(nest, "bind", "Y.j", "threadIdx.x")


def test_a_block_has_a_constant_size():
    x = tc.Buffer("x", "float32", (tc.Var("N"),))
    nest = tc.LoopNest(tc.Compute("y", x.shape, lambda i: x[i]))
    assert "must be a constant" in refusal(nest, "bind", "y.i", "threadIdx.x")


@pytest.mark.parametrize("axis", ["blockIdx.x", "threadIdx.y"])
def test_a_sliding_window_would_race(axis):
    nest = chain().compute_at("T", "Y.j").store_at("T", "Y.i")
    assert "'Y.j'" in refusal(nest, "bind", "Y.j", axis)


def test_a_blocks_storage_cannot_span_blocks():
    nest = chain().bind("Y.i", "blockIdx.y").compute_at("T", "Y.i")
    assert "belongs to one block" in refusal(nest, "bind", "Y.j", "blockIdx.x")


def test_only_a_copy_around_threads_is_doubled():
    assert "not stored at a loop" in refusal(chain(), "double_buffer", "T")
    nest = chain().compute_at("T", "Y.i")
    assert "around thread loops" in refusal(nest, "double_buffer", "T")
    nest.bind("Y.j", "threadIdx.x").cache_read("T", "Y.i")
    assert "ready before 'Y.i' starts" in refusal(nest, "double_buffer", "T_cache")


@pytest.mark.parametrize(
    ("nest", "loops", "options", "message"),
    [
        (product("float", terms=8), "mnk", {}, "precision='tf32'"),
        (product(), "mnk", {"precision": "tf32"}, "only for a matrix product of floats"),
        (product("float", terms=8), "mnk", {"precision": "low"}, "must be 'tf32'"),
        (product("double"), "mnk", {}, "no instruction sums products of double"),
        (product("int16"), "k", {}, "no instruction sums products of int16"),
        (product(reducer="max"), "mnk", {}, "not a sum of products"),
        (product(formula="A(m,k) + B(k,n)"), "mnk", {}, "not a sum of products"),
        (product(formula="A(m,k) * B((k + m) % 16,n)"), "mnk", {}, "same in every column"),
        (product(terms=32), "mnk", {}, "sums 16 terms"),
        (product(), "nmk", {}, "serial loop of 16 iterations"),
        (product(terms=4), "k", {}, "only bytes"),
        (product(), "mk", {}, "three loops"),
    ],
)
def test_what_no_instruction_computes(nest, loops, options, message):
    assert message in refusal(nest, "tensorize", *(f"C.{x}" for x in loops), **options)


def test_a_tensorized_tile_keeps_its_form():
    nest = product().tensorize("C.m", "C.n", "C.k")
    assert "before tensorize" in refusal(nest, "split", "C.k", 4)
    assert "before tensorize" in refusal(nest, "cache_read", "A", "C.lane")

"""A refused step says why, changes nothing, and suggests a way out that works."""

from dataclasses import replace

import pytest

import tcsched as tc
from tests.helpers import assert_gives, numbers, refusal
from tests.loopnest.programs import (
    BLUR,
    COUNTS,
    GATHER,
    MATMUL,
    ROWS,
    SQUARES,
    STENCIL,
    TWICE,
    Example,
)

LONG_SUMS = replace(SQUARES, inputs=[numbers(3, 33)])

LONG = Example(TWICE.source, [numbers(5000)], TWICE.reference)
SUM = Example("(float(M,K) X) -> Y { Y +=! X(m,k) }", ROWS.inputs, lambda x: x.sum())
OVERWRITTEN = Example(
    "(float(N) X) -> Y { U(i) = X(i)  T(i) = U(i) + 1  U(i) = 0  Y(i) = T(i) + U(i) }",
    TWICE.inputs,
    lambda x: x + 1,
)


def test_the_whole_message():
    assert refusal(MATMUL.nest('split("C.m", 2)'), 'parallel("C.k")').splitlines() == [
        "step 2, parallel('C.k'): refused.",
        "  reason:  its iterations update the same element of C, so threads would race.",
        "  example: iterations k=0 and k=1 both update C[0, 0].",
        "  fix:     use parallel('C.n'), "
        "or call rfactor('C.k') first to get private partial results.",
    ]


def test_an_example_gives_symbolic_sizes_values():
    k = tc.Var("K")
    x = tc.Buffer("x", "float32", (k,))
    nest = tc.LoopNest(tc.Reduce("s", (), tc.Sum, lambda i: x[i], over=(k,)))
    assert "with K=2, iterations i=0 and i=1 both update s" in refusal(nest, 'parallel("s.i")')
    assert "split it, and unroll 's.i_inner'" in refusal(nest, 'unroll("s.i")')
    assert_gives(nest.split("s.i", 4).unroll("s.i_inner"), [numbers(9)], numbers(9).sum())


# The program, the steps before, the refused step, words of the message, and the way out it names.
# fmt: off
WAYS_OUT = [
    (MATMUL, "", 'parallel("C.k")', "use parallel('C.n')", 'parallel("C.n")'),
    (MATMUL, "", 'parallel("C.k")', "call rfactor('C.k')", 'rfactor("C.k").parallel("C.k")'),
    (MATMUL, "", 'split("C.kk", 2)', "did you mean 'C.k'?", 'split("C.k", 2)'),
    (MATMUL, "", 'cache_read("b")', "did you mean 'B'?", 'cache_read("B")'),
    (MATMUL, "", 'fuse("C.n", "C.m")', "reorder them first",
     'reorder("C.n", "C.m").fuse("C.n", "C.m")'),
    (MATMUL, 'vectorize("C.m")', 'vectorize("C.n")', "or fuse them first",
     'fuse("C.m", "C.n").vectorize("C.m_n")'),
    (MATMUL, 'parallel("C.m").vectorize("C.n")', 'fuse("C.m", "C.n")', "fuse them first",
     'fuse("C.m", "C.n").parallel("C.m_n")'),
    (MATMUL, "", 'compute_at("A", "C.m")', "use cache_read", 'cache_read("A", "C.m")'),
    (MATMUL, "", 'cache_read("A", layout="rows")', 'use "packed"',
     'cache_read("A", layout="packed")'),
    (TWICE, 'parallel("Y.i")', 'vectorize("Y.i")', "split it, and use one half each",
     'parallel("Y.i").split("Y.i", 4).vectorize("Y.i_inner")'),
    (LONG, "", 'unroll("Y.i")', "split it, and unroll 'Y.i_inner'",
     'split("Y.i", 4).unroll("Y.i_inner")'),
    (LONG_SUMS, "", 'compute_inline("S")', "use compute_at", 'compute_at("S", "Y.m")'),
    (SQUARES, "", 'compute_at("Y", "S.m")', "fuse_consumer moves a consumer",
     'fuse_consumer("Y", "S.m")'),
    (SQUARES, "", 'compute_at("S", "S.k")', "name a loop that holds a reader of 'S'",
     'compute_at("S", "Y.m")'),
    (SQUARES, "", 'fuse_consumer("Y", "S.k")', "use fuse_consumer('Y', 'S.m')",
     'fuse_consumer("Y", "S.m")'),
    (SQUARES, 'split("Y.m", 2)', 'fuse_consumer("Y", "S.m")', "take this step first",
     'fuse_consumer("Y", "S.m").split("S.m", 2)'),
    (SQUARES, "", 'rfactor("Y.m")', "parallel as it is", 'parallel("Y.m")'),
    (STENCIL, "", 'store_at("T")', "a tensor that compute_at",
     'compute_at("T", "Y.j").store_at("T")'),
    (STENCIL, "", 'reorder("Y.j", "T.i")', "compute_at and fuse_consumer bring two nests together",
     'compute_at("T", "Y.j")'),
    (BLUR, 'split_with_tail("Y.y", 4).compute_at("R", "Y.x")', 'store_at("R")',
     "use split in place of split_with_tail",
     'split("Y.y", 4).compute_at("R", "Y.x").store_at("R")'),
    (ROWS, 'fuse("Y.m", "Y.k")', 'rfactor("Y.m_k")', "before fusing", 'rfactor("Y.k")'),
]

REASONS = [
    (MATMUL, "", 'vectorize("m")', "the loops are C.m, C.n, C.k."),
    (MATMUL, "", 'cache_write("D", "C.m")', "the tensors are A, B, C."),
    (MATMUL, "", 'split("C.m", 2.0)', "whole number from 1"),
    (MATMUL, "", 'split("C.m", True)', "whole number from 1"),
    (MATMUL, "", 'split_with_tail("C.m", 2**40)', "whole number from 1"),
    (MATMUL, "", 'tile("C.m", "C.n", 2, 0)', "whole number from 1"),
    (MATMUL, "", "split(0, 2)", "must be given by name"),
    (MATMUL, "", 'reorder("C.m", "C.m")', "two or more different loops"),
    (MATMUL, "", 'fuse("C.m")', "two or more different loops"),
    (MATMUL, "", 'fuse("C.m", "C.k")', "the nest is C.m, C.n, C.k"),
    (MATMUL, "", 'cache_write("A", "C.m")', "nothing inside 'C.m' writes 'A'"),
    (MATMUL, "", 'cache_read("A", layout=[0])', "leaves out dimension 1"),
    (MATMUL, "", 'cache_read("A", layout=[(0, 4), (0, 3), 0, 1])', "must divide"),
    (MATMUL, "", 'cache_read("A", dtype="int32")', "not a wider type"),
    (GATHER, "", 'prefetch("T", "Y.n", 0)', "distance must be a whole number from 1"),
    (STENCIL, "", 'prefetch("X", "Y.j")', "nothing in this loop reads 'X'"),
    (SQUARES, "", 'compute_inline("Y")', "'Y' is an output"),
    (STENCIL, "", 'cache_read("X", "Y.j")', "nothing in this loop reads 'X'"),
    (STENCIL, "", 'fuse_consumer("Y", "T.i")', "T[2]"),
    (STENCIL, 'compute_at("T", "Y.j").store_at("T")', 'parallel("Y.j")',
     "T writes T[1] at j=0, and Y reads it at j=1"),
    (COUNTS, "", 'compute_inline("H")', "not one formula"),
    (OVERWRITTEN, "", 'compute_inline("T")', "'U', which is overwritten"),
    (COUNTS, "", 'parallel("H#2.n")', "threads would race"),
    (COUNTS, "", 'compute_at("H", "Y.b")', "is a scatter"),
    (COUNTS, "", 'cache_write("H", "H#2.n")', "is a scatter"),
    (SUM, 'rfactor("Y.m")', 'parallel("Y.k")', "both update Y_partial[0]"),
]
# fmt: on


@pytest.mark.parametrize(("example", "before", "step", "words", "way_out"), WAYS_OUT)
def test_the_way_out_works(example, before, step, words, way_out):
    assert words in refusal(example.nest(before), step)
    example.check(way_out)


@pytest.mark.parametrize(("example", "before", "step", "words"), REASONS)
def test_the_reason_is_given(example, before, step, words):
    assert words in refusal(example.nest(before), step)

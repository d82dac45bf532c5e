"""The primitives that reshape loops or change how they run."""

from itertools import permutations

import pytest

from tests.helpers import assert_prints
from tests.loopnest.programs import (
    COUNTS,
    GATHER,
    MATMUL,
    OUTER,
    ROWS,
    TWICE,
)


def test_split_masks_the_remainder():
    text = """
        for (int i_outer = 0; i_outer < 3; i_outer++) {
          for (int i_inner = 0; i_inner < 4; i_inner++) {
            if (i_outer * 4 + i_inner < 10) {
              Y[i_outer * 4 + i_inner] = 2.0f * X[i_outer * 4 + i_inner];
            }
          }
        }
    """
    assert_prints(TWICE.check('split("Y.i", 4)'), text)


def test_a_split_that_divides_needs_no_mask():
    text = """
        for (int i_outer = 0; i_outer < 2; i_outer++) {
          for (int i_inner = 0; i_inner < 5; i_inner++) {
            Y[i_outer * 5 + i_inner] = 2.0f * X[i_outer * 5 + i_inner];
          }
        }
    """
    assert_prints(TWICE.check('split_with_mask("Y.i", 5)'), text)


def test_split_with_tail():
    text = """
        for (int i_outer = 0; i_outer < 2; i_outer++) {
          for (int i_inner = 0; i_inner < 4; i_inner++) {
            Y[i_outer * 4 + i_inner] = 2.0f * X[i_outer * 4 + i_inner];
          }
        }
        for (int i_tail = 0; i_tail < 2; i_tail++) {
          Y[i_tail + 8] = 2.0f * X[i_tail + 8];
        }
    """
    assert_prints(TWICE.check('split_with_tail("Y.i", 4)'), text)


def test_reorder_moves_the_starting_value_out():
    text = """
        for (int m = 0; m < 3; m++) {
          Y[m] = 0.0f;
        }
        for (int k = 0; k < 10; k++) {
          for (int m = 0; m < 3; m++) {
            Y[m] += X[m, k];
          }
        }
    """
    assert_prints(ROWS.check('reorder("Y.k", "Y.m")'), text)


def test_fuse():
    text = """
        for (int i_j = 0; i_j < 25; i_j++) {
          Y[i_j / 5, i_j % 5] = X[i_j / 5] * X[i_j % 5];
        }
    """
    assert_prints(OUTER.check('fuse("Y.i", "Y.j")'), text)


def test_kinds_of_loop():
    text = """
        parallel for (int m = 0; m < 7; m++) {
          vector for (int n = 0; n < 11; n++) {
            C[m, n] = 0.0f;
            unrolled for (int k = 0; k < 5; k++) {
              C[m, n] += A[m, k] * B[k, n];
            }
          }
        }
    """
    assert_prints(MATMUL.check('parallel("C.m").vectorize("C.n").unroll("C.k")'), text)


def test_prefetch_of_gathered_rows_stays_inside_the_subscripts():
    text = """
        for (int n = 0; n < 6; n++) {
          if (n < 4) {
            prefetch(T[I[n + 2], 0]);
          }
          for (int d = 0; d < 16; d++) {
            Y[n, d] = T[checked(I[n]), d];
          }
        }
    """
    assert_prints(GATHER.check('prefetch("T", "Y.n", 2)'), text)


@pytest.mark.parametrize("split", ["split", "split_with_mask", "split_with_tail"])
@pytest.mark.parametrize("factor", [1, 3, 5, 64])
def test_every_loop_can_be_split_by_any_factor(split, factor):
    MATMUL.check(".".join(f"{split}('C.{axis}', {factor})" for axis in "mnk"))


@pytest.mark.parametrize("order", list(permutations(["C.m", "C.n", "C.k"])))
def test_every_order_of_a_matmul(order):
    nest = MATMUL.check(f"reorder{order}.vectorize({order[-1]!r})")
    assert tuple(loop.name for loop in nest.get_loop_stmts_for("C")) == order


def test_reorder_leaves_the_other_loops_in_their_places():
    nest = MATMUL.check('reorder("C.k", "C.m")')
    assert [loop.name for loop in nest.get_loop_stmts_for("C")] == ["C.k", "C.n", "C.m"]


def test_tile_is_two_splits_and_a_reorder():
    nest = MATMUL.check('tile("C.m", "C.n", 3, 4)')
    assert nest.loops == ["C.m_outer", "C.n_outer", "C.m_inner", "C.n_inner", "C.k"]
    assert [int(loop.stop) for loop in nest.get_loop_stmts_for("C")] == [3, 3, 3, 4, 5]


@pytest.mark.parametrize(
    ("example", "steps"),
    [
        (OUTER, 'fuse("Y.i", "Y.j").split("Y.i_j", 8).vectorize("Y.i_j_inner")'),
        (MATMUL, 'fuse("C.m", "C.n", "C.k")'),
        (MATMUL, 'fuse("C.m", "C.n").parallel("C.m_n")'),
        (MATMUL, 'parallel("C.m").parallel("C.n")'),
        (MATMUL, 'vectorize("C.m").unroll("C.n")'),
        (MATMUL, 'split("C.n", 4).unroll("C.n_inner").prefetch("B", "C.k", 3)'),
        (TWICE, 'split_with_tail("Y.i", 4).vectorize("Y.i_inner").unroll("Y.i_tail")'),
        (GATHER, 'vectorize("Y.n")'),
        (COUNTS, 'vectorize("H#2.n")'),
    ],
)
def test_combinations(example, steps):
    example.check(steps)

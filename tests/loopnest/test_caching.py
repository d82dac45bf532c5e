"""The primitives that add a local buffer."""

import numpy as np
import pytest

import tcsched as tc
from tests.helpers import assert_gives, assert_prints, numbers, refusal
from tests.loopnest.programs import (
    LAYER,
    MATMUL,
    ROWS,
    Example,
)


def test_cache_read_with_a_new_layout():
    text = """
        float X_cache[10, 3];
        for (int k = 0; k < 10; k++) {
          for (int m = 0; m < 3; m++) {
            X_cache[k, m] = X[m, k];
          }
        }
        for (int m = 0; m < 3; m++) {
          Y[m] = 0.0f;
          for (int k = 0; k < 10; k++) {
            Y[m] += X_cache[k, m];
          }
        }
    """
    assert_prints(ROWS.check('cache_read("X", layout=[1, 0])'), text)


def test_cache_read_in_panels():
    text = """
        float X_cache[2, 3, 5];
        for (int k_outer = 0; k_outer < 2; k_outer++) {
          for (int m = 0; m < 3; m++) {
            for (int k_inner = 0; k_inner < 5; k_inner++) {
              X_cache[k_outer, m, k_inner] = X[m, k_outer * 5 + k_inner];
            }
          }
        }
        for (int m = 0; m < 3; m++) {
          Y[m] = 0.0f;
          for (int k_outer = 0; k_outer < 2; k_outer++) {
            for (int k_inner = 0; k_inner < 5; k_inner++) {
              Y[m] += X_cache[k_outer, m, k_inner];
            }
          }
        }
    """
    assert_prints(ROWS.check('split("Y.k", 5).cache_read("X", layout=[(1, 5), 0, 1])'), text)


def test_cache_write():
    text = """
        for (int m = 0; m < 3; m++) {
          float Y_acc;
          Y_acc = 0.0f;
          for (int k = 0; k < 10; k++) {
            Y_acc += X[m, k];
          }
          Y[m] = Y_acc;
        }
    """
    assert_prints(ROWS.check('cache_write("Y", "Y.m")'), text)


def test_cache_write_inside_a_reduction_holds_a_partial_result():
    text = """
        for (int m = 0; m < 3; m++) {
          Y[m] = 0.0f;
          for (int k_outer = 0; k_outer < 2; k_outer++) {
            float Y_acc;
            Y_acc = 0.0f;
            for (int k_inner = 0; k_inner < 5; k_inner++) {
              Y_acc += X[m, k_outer * 5 + k_inner];
            }
            Y[m] += Y_acc;
          }
        }
    """
    assert_prints(ROWS.check('split("Y.k", 5).cache_write("Y", "Y.k_outer")'), text)


def test_rfactor():
    text = """
        for (int m = 0; m < 3; m++) {
          float Y_partial[2];
          Y[m] = 0.0f;
          parallel for (int k_outer = 0; k_outer < 2; k_outer++) {
            Y_partial[k_outer] = 0.0f;
            for (int k_inner = 0; k_inner < 5; k_inner++) {
              Y_partial[k_outer] += X[m, k_outer * 5 + k_inner];
            }
          }
          for (int k_outer = 0; k_outer < 2; k_outer++) {  // Y#2.k_outer
            Y[m] += Y_partial[k_outer];
          }
        }
    """
    assert_prints(ROWS.check('split("Y.k", 5).rfactor("Y.k_outer").parallel("Y.k_outer")'), text)


TILED = 'tile("C.m", "C.n", 3, 4).reorder("C.k", "C.m_inner", "C.n_inner")'


@pytest.mark.parametrize(
    ("steps", "storage"),
    [
        ('cache_read("B")', "float B_cache[5, 11];"),
        ('cache_read("B", "C.n_outer")', "float B_cache[5, 4];"),
        ('cache_read("B", layout="packed")', "float B_cache[3, 5, 4];"),
        ('cache_read("A", "C.m_outer", layout="packed")', "float A_cache[5, 3];"),
        ('cache_read("A", "C.m_outer", dtype="double")', "double A_cache[3, 5];"),
        ('cache_write("C", "C.n_outer").vectorize("C.n_inner")', "float C_acc[3, 4];"),
        ('rfactor("C.k").parallel("C.k")', "float C_partial[5, 3, 4];"),
    ],
)
def test_local_buffers_of_a_ragged_matmul(steps, storage):
    assert storage in str(MATMUL.check(f"{TILED}.{steps}"))


def test_cache_read_for_one_consumer():
    source = "(float(N) X) -> Y { T(i) = X(i) + 1  Y(i) = T(i) * X(i) }"
    example = Example(source, [numbers(9)], lambda x: (x + 1) * x)
    nest = example.check('cache_read("X", consumer="Y")')
    assert str(nest.get_loop_body_for("T")) == "T[i] = X[i] + 1.0f;"
    assert str(nest.get_loop_body_for("Y")) == "Y[i] = T[i] * X_cache[i];"


def test_an_epilogue_stays_in_the_accumulator():
    nest = LAYER.check(f'{TILED}.fuse_consumer("C", "C.n_outer").cache_write("C", "C.n_outer")')
    assert nest.get_loop_body_for("C#2").buffer.name == "C_acc"


@pytest.mark.parametrize("split", ["split", "split_with_tail"])
@pytest.mark.parametrize("half", ["outer", "inner"])
@pytest.mark.parametrize(("operator", "truth"), [("+", np.sum), ("*", np.prod), ("max", np.max)])
def test_rfactor_of_each_reducer(split, half, operator, truth):
    source = f"(int64(M,K) X) -> Y {{ Y(m) {operator}=! X(m,k) }}"
    example = Example(source, [-1 - abs(numbers(3, 11, dtype="int64"))], lambda x: truth(x, 1))
    example.check(f'{split}("Y.k", 4).rfactor("Y.k_{half}").vectorize("Y.k_{half}")')


GRAM = Example(
    "(float(M,K) X) -> G { G(m,n) +=! X(m,k) * X(n,k) }", [numbers(5, 3)], lambda x: x @ x.T
)


def test_each_read_of_a_tensor_can_have_its_own_copy():
    nest = GRAM.check('cache_read("X", "G.n", read=1).cache_read("X", "G.m", consumer="G", read=0)')
    assert "X_cache_[k] * X_cache[k]" in str(nest)
    assert "1 is X[n, k]" in refusal(GRAM.nest(), 'cache_read("X", read=2)')


def test_a_copy_of_halves_is_widened_only_on_request():
    example = Example(
        "(half(N) X) -> Y { Y(i) = 2 * X(i) }", [numbers(9, dtype="f2")], lambda x: 2 * x
    )
    assert "half X_cache[9]" in str(example.check('cache_read("X")'))
    assert "2.0f * X_cache[i]" in str(example.check('cache_read("X", dtype="float")'))


@pytest.mark.parametrize(
    ("consumer", "line"), [("Y", "Y[i] = X_cache"), ("Y#2", "Y[i] += X_cache")]
)
def test_a_copy_for_one_of_a_tensors_statements(consumer, line):
    op = tc.define("def f(float(N,N) X) -> Y { Y(i) = X(i,0) * X(0,i)  Y(i) += X(i,k) * X(k,k) }")
    nest = op.loop_nest(x := numbers(5, 5)).cache_read("X", consumer=consumer, read=0)
    assert line in str(nest)
    assert str(nest).count("= X_cache") == 1
    assert_gives(nest, [x], x[:, 0] * x[0] + x @ x.diagonal())

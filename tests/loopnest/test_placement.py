"""The primitives that say where a tensor is computed and stored."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.codegen.reference.evaluator import evaluate
from tests.helpers import assert_gives, assert_prints, numbers
from tests.loopnest.programs import BLUR, LAYER, SHIFTED, SQUARES, STENCIL


def test_compute_inline():
    text = """
        for (int j = 0; j < 8; j++) {
          Y[j] = (X[j] + 1.0f) * (X[j + 2] + 1.0f);
        }
    """
    assert_prints(STENCIL.check('compute_inline("T")'), text)


def test_compute_at():
    text = """
        for (int j = 0; j < 8; j++) {
          float T[3];
          for (int i = 0; i < 3; i++) {
            T[i] = X[i + j] + 1.0f;
          }
          Y[j] = T[0] * T[2];
        }
    """
    assert_prints(STENCIL.check('compute_at("T", "Y.j")'), text)


def test_compute_at_moves_a_reduction_and_its_later_statements():
    text = """
        for (int m = 0; m < 5; m++) {
          float S[2];
          for (int S_m = 0; S_m < 2; S_m++) {  // S.m
            S[S_m] = 0.0f;
            for (int k = 0; k < 4; k++) {
              S[S_m] += X[S_m + m, k];
            }
          }
          for (int S_2_m = 0; S_2_m < 2; S_2_m++) {  // S#2.m
            S[S_2_m] = S[S_2_m] + 1.0f;
          }
          Y[m] = S[0] * S[1];
        }
    """
    assert_prints(SHIFTED.check('compute_at("S", "Y.m")'), text)


def test_store_at_computes_only_what_is_new():
    text = """
        float T[3];
        for (int j = 0; j < 8; j++) {
          for (int i = 0; i < 3; i++) {
            if (j < 1 || i >= 2) {
              T[(i + j) % 3] = X[i + j] + 1.0f;
            }
          }
          Y[j] = T[j % 3] * T[(j + 2) % 3];
        }
    """
    assert_prints(STENCIL.check('compute_at("T", "Y.j").store_at("T")'), text)


def test_fuse_consumer_shrinks_the_producer():
    text = """
        for (int m = 0; m < 3; m++) {
          float S;
          S = 0.0f;
          for (int k = 0; k < 10; k++) {
            S += X[m, k];
          }
          Y[m] = S * S;
        }
    """
    assert_prints(SQUARES.check('fuse_consumer("Y", "S.m")'), text)


@pytest.mark.parametrize(
    ("steps", "storage"),
    [
        ('compute_at("R", "Y.x")', "float R[2];"),
        ('compute_at("R", "Y.y").reorder("Y.x", "Y.y")', "float R[2];"),
        ('compute_at("R", "Y.y").vectorize("R.c").parallel("Y.y")', "float R[2, 10];"),
        ('tile("Y.y", "Y.x", 4, 3).compute_at("R", "Y.x_outer")', "float R[5, 3];"),
        ('split_with_tail("Y.y", 4).compute_at("R", "Y.y_outer")', "float R_local[5, 10];"),
        ('split("R.c", 4).vectorize("R.c_inner").compute_at("R", "Y.y")', "float R[2, 10];"),
        ('compute_at("R", "Y.y").store_at("R")', "float R[2, 10];"),
        ('compute_at("R", "Y.x").store_at("R")', "float R[2, 10];"),
        (
            'split("Y.y", 4).compute_at("R", "Y.y_inner").store_at("R", "Y.y_outer")'
            '.parallel("Y.y_outer")',
            "float R[2, 10];",
        ),
    ],
)
def test_the_temporary_of_a_blur_is_no_larger_than_it_must_be(steps, storage):
    assert storage in str(BLUR.check(steps))


def test_a_sliding_window_computes_each_element_once():
    def stores(steps):
        seen, y = [], np.empty((6, 10), np.float32)
        function = BLUR.nest(steps).prepare_for_codegen()
        evaluate(function, BLUR.inputs, [y], {}, trace=lambda *access: seen.append(access))
        return sum(kind == "store" and buffer.name == "R" for kind, buffer, _ in seen)

    assert stores('compute_at("R", "Y.y")') == 6 * 2 * 10
    assert stores('compute_at("R", "Y.y").store_at("R")') == 7 * 10


def test_a_reduction_slides_too():
    assert "float S[2];" in str(SHIFTED.check('compute_at("S", "Y.m").store_at("S")'))


def test_an_epilogue_runs_in_its_producers_tile():
    nest = LAYER.check('tile("C.m", "C.n", 4, 8).fuse_consumer("C", "C.n_outer")')
    around = [loop.name for loop in nest.get_loop_stmts_for("C#2")]
    assert around == ["C.m_outer", "C.n_outer", "C#2.m_inner", "C#2.n_inner"]


@pytest.mark.parametrize("width", [0, 1, 11])
def test_a_moved_sum_over_a_symbolic_size_can_be_factored(width):
    source = "def f(float(M,N) X) -> Y { S(i) +=! X(i,j)  Y(i,j) = X(i,j) - S(i) }"
    nest = tc.define(source, dynamic=("N",)).loop_nest((3, 8)).split("Y.j", 4)
    nest.compute_at("S", "Y.i").split("S.j", 4).rfactor("S.j_inner")
    x = numbers(3, width)
    assert_gives(nest, [x], x - x.sum(1, keepdims=True))

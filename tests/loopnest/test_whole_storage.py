"""The options that leave a result in memory of its own: `separate` and `keep`."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.loopnest.nest import state_of
from tests.helpers import assert_prints, numbers, refusal
from tests.loopnest.programs import Example

SUMS = Example(
    "(float(M,K) X) -> Y { Y(m) +=! X(m,k)  Y(m) = 2 * Y(m) }",
    [numbers(3, 10)],
    lambda x: 2 * x.sum(1),
)
CENTRED = "(float(M,K) X) -> (Y, Top) {{ Top(m) max=! X(m,k)  Y(m,k) = X(m,k) - Top({}) }}"


def test_separate_partial_results():
    text = """
        float Y_partial[3, 3];
        for (int k_outer = 0; k_outer < 3; k_outer++) {
          for (int m = 0; m < 3; m++) {
            Y_partial[k_outer, m] = 0.0f;
            for (int k_inner = 0; k_inner < 4; k_inner++) {
              if (k_outer * 4 + k_inner < 10) {
                Y_partial[k_outer, m] += X[m, k_outer * 4 + k_inner];
              }
            }
          }
        }
        for (int m = 0; m < 3; m++) {
          Y[m] = 0.0f;
          for (int k_outer = 0; k_outer < 3; k_outer++) {
            Y[m] += Y_partial[k_outer, m];
          }
        }
        for (int m = 0; m < 3; m++) {  // Y#2.m
          Y[m] = 2.0f * Y[m];
        }
    """
    assert_prints(SUMS.check('split("Y.k", 4).rfactor("Y.k_outer", separate=True)'), text)


@pytest.mark.parametrize("separate", [False, True])
def test_partial_results_over_several_loops(separate):
    example = Example(
        "(int64(A,B,C) X) -> S { S max=! X(a,b,c) }", [numbers(2, 5, 3, dtype="int64")], np.max
    )
    nest = example.check(f'split("S.b", 2).rfactor("S.a", "S.b_outer", separate={separate})')
    assert "S_partial[2, 3];" in str(nest)


def test_separating_comes_before_other_steps():
    nest = SUMS.check('split("Y.m", 2)')
    assert "have been scheduled" in refusal(nest, 'rfactor("Y.k", separate=True)')


def test_a_result_moves_and_stays_a_result():
    x = numbers(3, 4)
    example = Example(CENTRED.format("m"), [x], None)
    nest = example.nest('compute_at("Top", "Y.m", keep=True)')
    assert len(state_of(nest).tree.body) == 1
    y, top = tc.build(nest)(x)
    np.testing.assert_array_equal(top, x.max(1))
    np.testing.assert_array_equal(y, x - top[:, None])
    assert "would run twice" in refusal(example.nest(), 'compute_at("Top", "Y.k", keep=True)')


def test_a_kept_result_must_be_computed_whole():
    example = Example(CENTRED.format("m / 2"), [numbers(4, 4)], None)
    nest = example.nest().split("Y.m", 2)
    assert "Top" in refusal(nest, 'compute_at("Top", "Y.m_outer", keep=True)')


def test_copies_of_a_scatter():
    source = "(int32(N) G) -> (int32(3) H) { H(G(n)) +=! n }"
    example = Example(source, [np.array([2, 0, 2, 2, 0], "int32")], lambda _: [5, 0, 5])
    nest = example.check('split("H.n", 2).rfactor("H.n_inner", separate=True)')
    assert "H_partial[2, 3];" in str(nest)

"""`compute_inline` of a tensor with several statements, or with a short reduction."""

import numpy as np
import pytest

import tcsched as tc
from tests.helpers import assert_gives, numbers, refusal

X, P = numbers(5, 3), numbers(7, 3)
GAPS = ((X[:, None] - P) ** 2).sum(-1)


def nest_of(body, *inputs):
    op = tc.define(f"def f(float(M,D) X, float(N,D) P) -> Y {{ {body} }}")
    return op.loop_nest(*(inputs or (X, P)))


DISTANCE = "T(m,n) +=! (X(m,d) - P(n,d)) * (X(m,d) - P(n,d))"
CASES = [
    (f"{DISTANCE}  Y(m) min=! T(m,n)", GAPS.min(1)),
    (f"{DISTANCE}  T(a,b) = T(a,b) * T(a,b) + 1  Y(n,m) = T(m,n)", (GAPS**2 + 1).T),
    ("T(m) = X(m,0)  T(m) max= 2 * X(m,d) where d in 1:3  Y(m) = T(m) + P(0,0)",
     np.maximum(X[:, 0], 2 * X[:, 1:].max(1)) + P[0, 0]),
    ("T(m) *=! X(m,d) + P(n,d) where n in 2:4, d in 0:2  Y(m) = T(m)",
     (X[:, None, :2] + P[2:4, :2]).prod((1, 2))),
    ("T(m) max=! X(m,d) > P(3,d)  Y(m) = T(m) ? 1.0 : 2.0", np.where((P[3] < X).any(1), 1, 2)),
]  # fmt: skip


@pytest.mark.parametrize(("body", "expected"), CASES)
def test_the_statements_become_one_formula(body, expected):
    nest = nest_of(body).compute_inline("T")
    assert "T[" not in str(nest)
    assert_gives(nest, (X, P), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("T(m) +=! X(m,d) * P(n,e) * P(k,0)  Y(m) = T(m)", "more than 32 terms"),
        ("T(m) = X(m,0)  T(m) = P(0,0) where m in 0:2  Y(m) = T(m)", "different elements"),
        ("T(m) = X(m,0)  Y(m) = T(m)  T(m) += P(0,0)  Y(m) += T(m)", "before its last statement"),
    ],
)
def test_what_is_not_one_formula_is_refused(body, words):
    assert words in refusal(nest_of(body), 'compute_inline("T")')


def test_by_default_distances_in_few_dimensions_are_never_stored():
    op = tc.define(f"def f(float(M,D) X, float(N,D) P) -> Y {{ {DISTANCE}  Y(m) min=! T(m,n) }}")
    assert "compute_inline('T')" in str(op.compile((300, 3), (400, 3)).schedule)
    assert "compute_inline" not in str(op.compile((300, 24), (400, 24)).schedule)

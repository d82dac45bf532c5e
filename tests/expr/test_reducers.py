"""Each reducer's record agrees with NumPy, and both front ends know its spellings."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.reducers import IDEMPOTENT, POSITIONS, REDUCERS
from tcsched.expr.types import as_dtype

UFUNCS = {"+": np.add, "*": np.multiply, "min": np.minimum, "max": np.maximum}
X = np.array([3.0, -2, 5, 4])


def reduced(operator):
    return tc.define(f"def f(double(N) X) -> (y) {{ y {operator}=! X(i) }}")(X, target="reference")


@pytest.mark.parametrize("op", REDUCERS)
def test_a_record_describes_its_reducer(op):
    combine, given = UFUNCS[op], tc.Buffer("X", "float64", X.shape)
    built = tc.Reduce("y", (), getattr(tc, REDUCERS[op].name), lambda i: given[i], X.shape)
    assert tc.build(tc.LoopNest([built]), "reference")(X) == reduced(op) == combine.reduce(X)
    assert (op in IDEMPOTENT) == (combine(X, X) == X).all()
    for terms in np.array([-np.inf, 1, np.inf]), np.int8([-128, 127]), np.uint64([0, 2**64 - 1]):
        neutral = terms.dtype.type(arith.neutral(op, as_dtype(terms.dtype)).value)
        assert (combine(neutral, terms) == terms).all()


@pytest.mark.parametrize("operator", POSITIONS)
def test_a_position_is_that_of_its_reducers_result(operator):
    assert X[reduced(operator)] == UFUNCS[POSITIONS[operator]].reduce(X)

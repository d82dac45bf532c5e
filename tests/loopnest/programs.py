"""Small operators to schedule, each with inputs and the result that NumPy gives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tcsched as tc
from tests.helpers import assert_gives, numbers, replay


@dataclass(frozen=True)
class Example:
    source: str
    inputs: list
    reference: Callable

    def nest(self, steps=""):
        """The nest after a chain of steps, such as `split("Y.i", 4).unroll("Y.i_inner")`."""
        nest = tc.define(f"def f{self.source}").loop_nest(*self.inputs)
        return replay(nest, f"nest.{steps}") if steps else nest

    def check(self, steps):
        nest = self.nest(steps)
        assert_gives(nest, self.inputs, self.reference(*self.inputs))
        return nest


TWICE = Example("(float(N) X) -> Y { Y(i) = 2 * X(i) }", [numbers(10)], lambda x: 2 * x)
OUTER = Example(
    "(float(N) X) -> Y { Y(i,j) = X(i) * X(j) }", [numbers(5)], lambda x: np.outer(x, x)
)
ROWS = Example("(float(M,K) X) -> Y { Y(m) +=! X(m,k) }", [numbers(3, 10)], lambda x: x.sum(1))
MATMUL = Example(
    "(float(M,K) A, float(K,N) B) -> C { C(m,n) +=! A(m,k) * B(k,n) }",
    [numbers(7, 5), numbers(5, 11)],
    np.matmul,
)
LAYER = Example(
    "(float(M,K) A, float(K,N) B) -> C { C(m,n) +=! A(m,k) * B(k,n)  C(m,n) = fmax(C(m,n), 0) }",
    MATMUL.inputs,
    lambda a, b: np.maximum(a @ b, 0),
)
SQUARES = Example(
    "(float(M,K) X) -> Y { S(m) +=! X(m,k)  Y(m) = S(m) * S(m) }",
    ROWS.inputs,
    lambda x: x.sum(1) ** 2,
)
SHIFTED = Example(
    "(float(M,K) X) -> Y { S(m) +=! X(m,k)  S(m) = S(m) + 1  Y(m) = S(m) * S(m + 1) }",
    [numbers(6, 4)],
    lambda x: (x[:-1].sum(1) + 1) * (x[1:].sum(1) + 1),
)
STENCIL = Example(
    "(float(N) X) -> Y { T(i) = X(i) + 1  Y(j) = T(j) * T(j + 2) }",
    [numbers(10)],
    lambda x: (x[:-2] + 1) * (x[2:] + 1),
)
BLUR = Example(
    "(float(H,W) X) -> Y { R(r,c) = X(r,c) + X(r,c + 1)  Y(y,x) = R(y,x) + R(y + 1,x) }",
    [numbers(7, 11)],
    lambda x: x[:-1, :-1] + x[:-1, 1:] + x[1:, :-1] + x[1:, 1:],
)
GATHER = Example(
    "(float(V,D) T, int32(N) I) -> Y { Y(n,d) = T(I(n),d) }",
    [numbers(10, 16), abs(numbers(6, dtype="int32"))],
    lambda table, rows: table[rows],
)
COUNTS = Example(
    "(int32(N) I) -> Y { H(b) = 0 where b in 0:10  H(I(n)) += 1  Y(b) = 2 * H(b) }",
    [abs(numbers(21, dtype="int32"))],
    lambda values: 2 * np.bincount(values, minlength=10),
)

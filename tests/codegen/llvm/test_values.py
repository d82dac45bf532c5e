"""Expressions whose operands are shared, as they are after inlining."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tcsched as tc
from tcsched.codegen.llvm import values


def test_a_shared_operand_is_emitted_once(monkeypatch):
    calls, builtin = [], values.builtin
    monkeypatch.setattr(values, "builtin", lambda *args: calls.append(args) or builtin(*args))
    source = tc.Buffer("X", "float32", (4,))

    def chain(x, tanh, where):
        for _ in range(4):
            x = x + tanh(x)
            x = where(x > 0, x, x / 4)
        return x

    y = tc.Compute("Y", (4,), lambda i: chain(source[i], tc.math.tanh, tc.where))
    x = np.array([-3, -0.5, 0.25, 2], "float32")
    found = tc.build(tc.LoopNest(y).vectorize("Y.i"))(x)
    assert_allclose(found, chain(x, np.tanh, np.where), rtol=1e-5)
    assert len(calls) == 4


def test_a_result_from_a_branch_is_not_reused_outside_it():
    op = tc.define("""def f(float(N) X, bool(N) C) -> Y {
        Y(i) = (C(i) ? X(i) / 2 : 1) + (C(i) ? 3 : X(i) / 2) + X(i) / 2 }""")
    x, chosen = np.arange(19, dtype="float32"), np.arange(19) % 3 == 0
    found = tc.build(op.loop_nest(x, chosen).vectorize("Y.i"))(x, chosen)
    assert_array_equal(found, x + np.where(chosen, 3, 1))

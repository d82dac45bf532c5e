"""With a warm cache, a new process computes gradients with no part of the compiler."""

import pytest

from tests.driver.starts import cold_and_warm

pytest.importorskip("torch")

JOB = """
from torch.autograd import grad
from torch.testing import assert_close

SOURCE = '''def f(double(M,K) X, double(K) W) -> (Y) { Y(m) +=! X(m,k) * X(m,k) * W(k) }
def g(double(M,K) X, double(K) W, double(M) G) -> (A, B) {
    A(m,k) = 2 * X(m,k) * W(k) * G(m)
    B(k) +=! X(m,k) * X(m,k) * G(m)
}'''
derived = tc.define(SOURCE, "f", dynamic="M")
written = tc.define(SOURCE, "f", training=True, backward="g")

def gradients(function, rows, order):
    torch.manual_seed(rows)
    leaves = [torch.randn(shape).double().requires_grad_() for shape in [(rows, 3), (3,)]]
    found = grad(function(*leaves).square().sum(), leaves, create_graph=order > 1)
    return found if order == 1 else grad(found[0].square().sum(), leaves)

compiled = torch.compile(lambda x, w: derived(x, w), fullgraph=True, backend="aot_eager")
for function, rows, order in (derived, 4, 1), (derived, 6, 2), (written, 4, 1), (compiled, 4, 1):
    assert_close(gradients(function, rows, order), gradients(lambda x, w: x * x @ w, rows, order))
"""


def test_derived_second_hand_written_and_compiled_gradients(tmp_path):
    cold, warm = cold_and_warm(JOB, tmp_path, "import torch, torch._dynamo")
    assert cold == {"parse", "differentiate", "schedule", "prove", "emit LLVM"} and not warm

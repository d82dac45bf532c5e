import numpy as np
import pytest

import tcsched as tc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

SOURCE = """
def f(float(N) X, float(N) B) -> (T, Y) { T(i) = 3 * X(i)  Y(i) = T(i) + B(i) }
def last(float(N) X, float(N) B, float(N) GY) -> (GX, GB) { GX(i) = 3 * GY(i)  GB(i) = GY(i) }
def swapped(float(N) X, float(N) B, float(N) GY, float(N) GT) -> (GX, GB) {
    GX(i) = 3 * (GY(i) + GT(i))  GB(i) = GY(i)
}"""


@pytest.mark.parametrize("place", ["define", "call", "traced call"])
@pytest.mark.parametrize(
    ("backward", "reorder"),
    [
        ("last", lambda gradients: [gradients[1]]),
        ("swapped", lambda gradients: gradients[::-1]),
        ("last", lambda whole: [whole[0], whole[1], whole[3]]),
    ],
)
def test_a_reorder_function_picks_gradients_or_else_all_arguments(backward, reorder, place):
    given = {"reorder_function": reorder}
    early, late = (given, {}) if place == "define" else ({}, given)
    op = tc.define(SOURCE, name="f", training=True, backward=backward, **early)

    def layer(x, b):
        return op(x, b, **late)[1]

    if place == "traced call":
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    layer(x, b).backward(torch.tensor([1.0, 2.0]))
    assert (x.grad.tolist(), b.grad.tolist()) == ([3, 6], [1, 2])


def test_a_reorder_function_that_fits_nothing():
    with pytest.raises(tc.SourceError, match="its 3 arguments: list index out of range"):
        tc.define(SOURCE, "f", training=True, backward="last", reorder_function=lambda x: [x[9]])


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **how):
        return self.array.__dlpack__(**how)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("kind", [np.asarray, memoryview, OnlyDLPack, tuple])
def test_another_kind_of_array_may_change_before_the_backward_pass(kind):
    op = tc.define("def f(float(N) X, float(N) W) -> (Y) { Y(i) = W(i) * X(i) }")
    x, w = torch.ones(2, requires_grad=True), np.float32([2, 3])
    y = op(x, kind(w))
    w[:] = 7
    y.sum().backward()
    assert x.grad.tolist() == [2, 3]

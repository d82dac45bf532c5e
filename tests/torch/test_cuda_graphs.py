"""Which calls Inductor may keep in a CUDA graph, by its own test, on fake CUDA tensors."""

import pytest

import tcsched as tc

torch = pytest.importorskip("torch")

from torch._inductor.utils import get_first_incompatible_cudagraph_node  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SCALE = tc.define("def f(float(N) X, float a) -> (Y) { Y(i) = a * X(i) * X(i) }")
GATHER = tc.define("def f(float(N) X, int64(M) Ids) -> (Y) { Y(i) = X(Ids(i)) }")
PAD = tc.define("""def f(float(N) X, int32 s) -> (Y) {
    Y(i) = i >= s ? X(i - s) : 0 where i in 0:N
}""")


def on_gpu(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize(
    ("op", "other", "is_captured"),
    [
        (SCALE, lambda: 0.5, False),
        (SCALE, lambda: torch.empty(()), False),
        (GATHER, lambda: on_gpu(3, dtype=torch.int64), False),
        (SCALE, on_gpu, True),
        (PAD, lambda: 2, True),
    ],
    ids=["number", "scalar on the host", "checked", "scalar on the device", "size"],
)
def test_hazard_37_only_calls_that_need_no_host_are_captured(op, other, is_captured):
    with FakeTensorMode():
        x, second = on_gpu(8), other()
        graph = make_fx(lambda x: op(x, second))(x)
    (node,) = [node for node in graph.graph.nodes if "tcsched" in str(node.target)]
    assert node.meta["val"][0].is_cuda
    assert get_first_incompatible_cudagraph_node(graph) is (None if is_captured else node)
    backward = getattr(torch.ops.tcsched, node.target._opname.replace("forward", "backward"))
    assert (torch.Tag.cudagraph_unsafe not in backward.default.tags) == is_captured


def test_hazard_37_the_operators_that_are_captured_compute_the_same():
    x, a = torch.tensor([1.0, 2], requires_grad=True), torch.tensor(3.0)
    graph = make_fx(lambda x, a: SCALE(x, a, target="reference"))(x, a).graph
    key = next(node.args[0] for node in graph.nodes if "tcsched" in str(node.target))

    def step(x, a):
        (y,) = torch.ops.tcsched.queue_forward(key, [x, a])
        return y, *torch.autograd.grad(y.sum(), x)

    traced = make_fx(step)(x, a)
    assert [value.tolist() for value in traced(x, a)] == [[3, 12], [6, 12]]
    assert "queue_backward" in traced.code
    # A graph that was exported on a GPU may be moved to the CPU.
    assert torch.ops.tcsched.gpu_forward(key, [x, a])[0].tolist() == [3, 12]


def test_hazard_37_dynamo_leaves_the_choice_to_the_operator():
    class Scale(torch.nn.Module):
        def forward(self, x, a):
            return SCALE(x, a)

    with FakeTensorMode():
        arguments = on_gpu(8), on_gpu()
    exported = torch.export.export(Scale(), arguments, strict=True)
    assert "gpu_forward" in exported.graph_module.code
    assert "queue_forward" in exported.run_decompositions().graph_module.code

"""Autograd hands over gradients in many forms, and each is taken."""

import pytest

import tcsched as tc

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn.functional import l1_loss  # noqa: E402

from tests.torch.test_autograd import leaves  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore::DeprecationWarning")

SOURCE = """
def f(float(M,N) X, float(N) W) -> (Y, Z) { Y(m,n) = X(m,n) * X(m,n) * W(n)  Z(n) = 2 * W(n) }
def g(float(M,N) X, float(N) W, float(M,N) GY, float(N) GZ) -> (GX, GW) {
    GX(m,n) = 2 * GY(m,n) * X(m,n) * W(n)
    GW(n) = 2 * GZ(n)
    GW(n) += GY(m,n) * X(m,n) * X(m,n)
}"""
FORMS = {
    "zero": lambda g: torch._efficientzerotensor(g.shape),
    "coo": lambda g: g.to_sparse(),
    "hybrid": lambda g: g.to_sparse(1),
    "uncoalesced": lambda g: torch.sparse_coo_tensor([[1, 1], [2, 2]], [3.0, 4], g.shape),
    "negated": lambda g: torch.complex(g, g).conj().imag,
    "negated and expanded": lambda g: torch._neg_view(g[0].expand(g.shape)),
    "expanded": lambda g: g[0, 0].expand(g.shape),
    "double": lambda g: g.double(),
}
# The engine itself refuses these for a strided result, but a graph may pass them.
COMPRESSED = [
    lambda g: g.to_sparse_csr(),
    lambda g: g.to_sparse_csc(),
    lambda g: g.to_sparse_bsr((2, 2)),
    lambda g: g.to_sparse_bsc((2, 2)),
]


def plain(x, w):
    return x * x * w, 2 * w


def inputs():
    return leaves((2, 4), (4,), dtype=torch.float32)


@pytest.fixture(scope="module", params=["eager", "graph", "eager def", "graph def"])
def function(request):
    op = tc.define(SOURCE, "f", training=True, backward="g" if "def" in request.param else None)

    def call(x, w):
        return op(x, w, target="reference")

    return make_fx(call)(*inputs()) if "graph" in request.param else call


class Handing(torch.autograd.Function):
    """Hands over a gradient as it is."""

    @staticmethod
    def forward(ctx, y, gradient):
        ctx.gradient = gradient
        return y.sum()

    @staticmethod
    def backward(ctx, _):
        return ctx.gradient, None


def test_hazard_36_every_form_of_gradient(function):
    x, w = inputs()
    for name, form in FORMS.items():
        seed = form(torch.arange(8.0).view(2, 4))
        expected = torch.autograd.grad(plain(x, w)[0], (x, w), seed.to_dense().clone().float())
        found = torch.autograd.grad(Handing.apply(function(x, w)[0], seed), (x, w))
        torch.testing.assert_close(found, expected, msg=name)
    absent = Handing.apply(function(x, w)[0], None) + w.sum()
    assert torch.autograd.grad(absent, w)[0].tolist() == [1] * 4


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, sparse: l1_loss(y, torch.ones_like(y)),
        lambda y, sparse: y.gather(1, torch.tensor([[0, 0], [3, 1]]), sparse_grad=sparse).sum(),
    ],
    ids=["zero", "sparse"],
)
def test_hazard_36_two_derivatives_of_a_loss(function, loss):
    def derivatives(f):
        x, w = inputs()
        first = torch.autograd.grad(loss(f(x, w)[0], f is function), (x, w), create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), (x, w))

    torch.testing.assert_close(derivatives(function), derivatives(plain))


def test_hazard_36_batched_gradients(function):
    from torch.autograd.functional import hessian, jacobian

    x, w = inputs()

    def derivatives(f):
        second = hessian(lambda x, w: f(x, w)[0].square().sum(), (x, w), vectorize=True)
        return jacobian(f, (x, w), vectorize=True), second

    torch.testing.assert_close(derivatives(function), derivatives(plain))


def test_hazard_36_the_backward_operator_takes_them_too():
    op, (x, w) = tc.define(SOURCE, "f"), [value.detach() for value in inputs()]
    graph = make_fx(lambda x, w: op(x, w, target="reference"))(x, w).graph
    key = next(node.args[0] for node in graph.nodes if "tcsched" in str(node.target))
    for seed in (form(x) for form in (*FORMS.values(), *COMPRESSED)):
        known = [x, w, None, None, seed, torch.zeros(4)]
        (found,) = torch.ops.tcsched.backward(key, [0], known, [2, 4, 4])
        torch.testing.assert_close(found, 2 * x * w * seed.to_dense().clone().float())


def test_hazard_36_batched_gradients_of_a_compiled_function():
    op, (x, w) = tc.define(SOURCE, "f"), inputs()
    compiled = torch.compile(lambda x, w: op(x, w)[0], backend="aot_eager", fullgraph=True)
    seeds = torch.arange(24.0).view(3, 2, 4)
    found, expected = (
        torch.autograd.grad(y, (x, w), seeds, is_grads_batched=True)
        for y in (compiled(x, w), plain(x, w)[0])
    )
    torch.testing.assert_close(found, expected)

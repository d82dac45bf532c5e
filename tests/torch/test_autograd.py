import copy
import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tcsched as tc

torch = pytest.importorskip("torch")

MM = "def mm(double(M,K) A, double(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"
EXP = "def f(double(N) X) -> (Y) { Y(i) = exp(X(i)) }"
# Twice the true gradient, so that a test can tell which one ran.
SCALE = """
def scale(double(N) X, double a) -> (Y, Z) { Y(i) = a * X(i) * X(i)  Z(i) = X(i) }
def twice(double(N) X, double a, double(N) GY, double(N) GZ) -> (GX, Ga) {
    GX(i) = 2 * (2 * a * X(i) * GY(i) + GZ(i))
    Ga +=! 2 * X(i) * X(i) * GY(i)
}
def short(double(N) GY, double(N) X) -> (GX, Ga) { GX(i) = X(i) * GY(i)  Ga +=! GY(i) }
def wrong(double(N) X, double a, double(N) GY, double(N) GZ) -> (GX, Ga) {
    GX(i) = GY(i + 1)
    Ga = a
}
"""


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, dtype=dtype, generator=generator).requires_grad_() for s in shapes]


def assert_same_gradients(found, expected, inputs):
    seed = torch.linspace(-1, 2, expected.numel()).to(expected).view(expected.shape)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*[torch.autograd.grad(y, inputs, seed) for y in (found, expected)])


@pytest.fixture(scope="module")
def mm():
    return tc.define(MM)


def test_a_product_and_each_subset_of_its_gradients(mm):
    a, b = leaves((3, 4), (4, 5))
    assert_same_gradients(mm(a, b), a @ b, [a, b])
    assert_same_gradients(mm(a.detach(), B=b), a @ b, [b])
    assert_same_gradients(mm(a, b.detach().numpy()), a @ b, [a])


def test_a_tuple_is_data(mm):
    (a,) = leaves((1, 2))
    assert torch.autograd.grad(mm(a, ((2.0,), (3.0,))), a)[0].tolist() == [[2, 3]]


def test_views_and_broadcast_gradients(mm):
    a, b = leaves((4, 6), (1, 5))
    views = a.T[::2], b.expand(4, 5)
    assert_same_gradients(mm(*views).sum(), torch.mm(*views).sum(), [a, b])


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("Y(n) max=! X(n,k)", lambda x: x.amax(1)),
        ("Y(k) min=! X(n,k)", lambda x: x.amin(0)),
        ("Y(n) *=! X(n,k)", lambda x: x.prod(1)),
        ("Y(n) logsumexp=! 1000 * X(n,k)", lambda x: (1000 * x).logsumexp(1)),
        ("Y(n,k) = fmax(X(n,k), 0) + abs(X(n,k))", lambda x: x.relu() + x.abs()),
        ("Y(n,k) = max(X(n,k), X(k,n))", lambda x: x.maximum(x.T)),
    ],
)
def test_ties_and_zeros_as_in_pytorch(body, reference):
    x = torch.tensor([[0.0, 2, 2], [2, 0, 0], [-1, 0, 3]], dtype=torch.float64, requires_grad=True)
    op = tc.define(f"def f(double(N,K) X) -> (Y) {{ {body} }}")
    assert_same_gradients(op(x, target="reference"), reference(x), [x])


@pytest.mark.parametrize(
    "body",
    [
        "Y(n) max=! X(n,k) * Z(k)",
        "Y(n,k) = tanh(X(n,k) * Z(k))",
        "Y(k) = Z(k)  Y((n + k) % 2) min= X(n,k) * Z(k)",
    ],
)
def test_second_order_through_saved_results(body):
    op = tc.define(f"def f(double(N,K) X, double(K) Z) -> (Y) {{ {body} }}")
    inputs = leaves((2, 3), (3,))
    assert torch.autograd.gradgradcheck(lambda *xs: op(*xs, target="reference"), inputs)


def test_third_order():
    (x,) = leaves((4,))
    y = tc.define("def f(double(N) X) -> (Y) { Y(i) = sin(X(i)) }")(x)
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(y, -x.cos())


def test_scalars_sizes_and_integer_results():
    op = tc.define("""def f(double(N) X, double a, int32 s) -> (Y, I, Z) {
        Y(i) max=! a * X(s * i + k) where k in 0:s
        I argmax=! X(i)
        Z(i) = floor(X(i))
    }""")
    x, a = leaves((6,), ())
    for step, factor in ((2, a), (3, 0.5)):
        y, position, z = op(x, factor, step)
        assert position == x.argmax()
        assert not position.requires_grad
        wanted = [x, a] if factor is a else [x]
        assert_same_gradients(y, (factor * x).view(-1, step).amax(1), wanted)
    assert_same_gradients(op(x, 0.5, 3)[2], x.floor(), [x])
    assert z.requires_grad


def test_a_dynamic_size_compiles_once(monkeypatch):
    op = tc.define(
        "def f(double(N) X, double(R) K) -> (Y) { Y(i) +=! X(2 * i + r) * K(r) }", dynamic="N"
    )
    for size in (9, 12, 3):
        x, k = leaves((size,), (3,))
        assert_same_gradients(op(x, k), x.unfold(0, 3, 2) @ k, [x, k])
        monkeypatch.setattr("tcsched.driver.dispatch.Compilation", None)


@pytest.mark.parametrize("name", ["half", "bfloat16"])
def test_16_bit_storage(name):
    op = tc.define(
        f"def f({name}(N,K) X, {name}(K) Z) -> ({name}(N) Y) {{ Y(n) +=! X(n,k) * Z(k) }}"
    )
    x, z = leaves((300, 3), (3,), dtype=getattr(torch, name))
    op(x, z).sum().backward()
    torch.testing.assert_close(z.grad, x.float().sum(0).to(z.dtype))
    torch.testing.assert_close(x.grad, z.expand(300, 3))


def test_a_converted_input_gets_a_gradient_of_its_own_type(mm):
    a, b = leaves((3, 4), (4, 5), dtype=torch.float32)
    assert_same_gradients(mm(a, b).float(), a @ b, [a, b])


def test_only_what_the_gradient_reads_is_saved():
    (x,) = leaves((3,))
    op, hidden = tc.define(EXP), x + 0
    y = op(hidden)
    hidden += 1
    assert_same_gradients(y, x.exp(), [x])
    y = op(x)
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_nothing_keeps_a_result_or_an_op_alive():
    op = tc.define(EXP)
    y = op(*leaves((3,)))
    watched = weakref.ref(y), weakref.ref(op)
    del y, op
    assert watched[0]() is None
    gc.collect()
    assert watched[1]() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_grad(mm, mode):
    a, b = leaves((3, 4), (4, 5))
    with mode():
        c = mm(a, b)
        torch.testing.assert_close(mm(a, b, outputs=torch.empty_like(c)), a @ b)
    assert not c.requires_grad
    torch.testing.assert_close(c, a @ b)


class Layer(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.factor = op, torch.nn.Parameter(torch.tensor(3.0, dtype=torch.float64))

    def forward(self, x):
        return self.op(x, self.factor)[0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_is_copied_with_its_reorder_function(clone):
    op = tc.define(
        SCALE, "scale", training=True, backward="short", reorder_function=lambda xs: [xs[2], xs[0]]
    )
    layer, (x,) = clone(Layer(op)), leaves((4,))
    layer(x).sum().backward()
    assert layer.factor.grad == 4
    torch.testing.assert_close(x.grad, x)


def test_a_backward_def_is_used_and_differentiated():
    op = tc.define(SCALE, "scale", training=True, backward="twice")
    (x,) = leaves((4,))
    (slope,) = torch.autograd.grad(op(x, 3.0)[0].sum(), x, create_graph=True)
    torch.testing.assert_close(slope, 12 * x)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [12] * 4


def test_a_reorder_function_on_the_call():
    op, (x,) = tc.define(SCALE, "scale", training=True, backward="short"), leaves((4,))
    op(x, 3.0, reorder_function=lambda xs: [xs[3], xs[0]])[1].sum().backward()
    torch.testing.assert_close(x.grad, x)
    with pytest.raises(tc.ArgumentError, match=r"'short' takes \(GY, X\).*reorder_function="):
        op(x, 3.0)


def test_a_backward_def_of_the_wrong_shape():
    op = tc.define(SCALE, "scale", training=True, backward="wrong")
    with pytest.raises(tc.ArgumentError, match=r"'GX' of 'wrong' has the shape \(3,\).*'X'"):
        op(*leaves((4,)), 3.0)[0].sum().backward()


@pytest.mark.parametrize("keyword", ["schedule", "options"])
def test_a_pair_of_schedules(mm, keyword):
    a, b = leaves((3, 4), (4, 5))
    forward = mm.loop_nest(a, b).split("C.n", 2).schedule
    backward = mm.backward_nest(a, b).split("B_grad.n", 2).schedule
    for choice in ([forward, backward], forward, [tc.Options("mlp"), backward]):
        assert_same_gradients(mm(a, b, **{keyword: choice}), a @ b, [a, b])
    with pytest.raises(tc.ScheduleError, match=r"C\.n"):
        mm(a, b, **{keyword: [forward, forward]}).sum().backward()


def test_torch_func_and_checkpointing(mm):
    from torch.utils.checkpoint import checkpoint

    a, b = leaves((3, 4), (4, 5))
    assert_same_gradients(checkpoint(mm, a, b, use_reentrant=False), a @ b, [a, b])
    a, b = a.detach(), b.detach()
    batch = torch.stack([a, 2 * a])
    torch.testing.assert_close(torch.vmap(mm, (0, None))(batch, b), batch @ b)
    torch.testing.assert_close(*[torch.func.jacrev(f)(a, b) for f in (mm, torch.mm)])
    each = torch.vmap(torch.func.grad(lambda b, a: mm(a, b).sum()), (None, 0))(b, batch)
    torch.testing.assert_close(each, batch.sum(1)[..., None].expand(2, 4, 5))


def test_what_has_no_gradient_is_refused(mm):
    a, b = leaves((3, 4), (4, 5))
    with pytest.raises(tc.ArgumentError, match=r"'A' requires a gradient.*outputs="):
        mm(a, b, outputs=torch.empty(3, 5, dtype=torch.float64))
    op = tc.define("def f(int32(N) Ids) -> (Y) { Y(i) = 0.5 * Ids(i) }")
    with pytest.raises(tc.ArgumentError, match="'Ids' has no gradient"), pytest.warns(UserWarning):
        op(*leaves((3,)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")  # PyTorch's own use
def test_a_tangent_is_not_dropped(mm):
    a, b = (x.detach() for x in leaves((3, 4), (4, 5)))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tc.Error, match="forward-mode"):
        mm(torch.autograd.forward_ad.make_dual(a, a), b)


def test_pytorch_is_not_imported_for_arrays():
    code = f"import sys, tcsched; tcsched.define({EXP!r})([1.0], target='reference'); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
    assert isinstance(tc.define(EXP)(np.ones(2), target="reference"), np.ndarray)

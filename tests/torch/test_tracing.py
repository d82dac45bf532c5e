"""Tracers and transforms must get the right values and derivatives, or a refusal."""

import pytest

import tcsched as tc
from tcsched.loopnest.schedule import origin_of, with_origin

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SOURCE = "def f(double(N) X, double(N) W) -> (Y) { Y(i) = X(i) * X(i) * W(i) }"
OP = tc.define(SOURCE)
X = torch.tensor([1.0, 2, 3], dtype=torch.float64)


def cube(x):
    return OP(x, x, target="reference")


class Cube(torch.nn.Module):
    def forward(self, x):
        return cube(x)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def derivatives(function):
    x = (X + 1).requires_grad_()
    y = function(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y, first, *torch.autograd.grad((first * x).sum(), x)


@pytest.mark.parametrize(
    "trace",
    [
        lambda: make_fx(cube)(X),
        lambda: make_fx(cube, pre_dispatch=True)(X),
        lambda: torch.jit.trace(cube, X),
        lambda: torch.export.export(Cube(), (X,)).module(),
    ],
    ids=["make_fx", "pre_dispatch", "jit", "export"],
)
def test_a_graph_has_values_and_two_derivatives_at_another_point(trace):
    torch.testing.assert_close(derivatives(trace()), derivatives(lambda x: x**3))


def test_a_mode_that_only_watches_changes_nothing():
    with FlopCounterMode(display=False):
        torch.testing.assert_close(torch.func.grad(lambda x: cube(x).sum())(X), 3 * X * X)


def test_a_graph_refuses_a_tangent():
    with pytest.raises(tc.ArgumentError, match="no forward-mode derivative"):
        torch.func.jvp(make_fx(cube)(X), (X,), (X,))


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_transforms_inside_torch_compile():
    torch.testing.assert_close(compiled(torch.func.grad(lambda x: cube(x).sum()))(X), 3 * X * X)
    with pytest.raises(tc.ArgumentError, match="no forward-mode derivative"):
        compiled(lambda x: torch.func.jvp(cube, (x,), (x,)))(X)


def test_what_another_tracer_would_miss_is_refused():
    with pytest.raises(tc.ArgumentError, match="cannot be traced"):
        make_fx(torch.func.grad(lambda x: cube(x).sum()))(X)
    with pytest.raises(tc.ArgumentError, match="cannot be traced"):
        make_fx(lambda: derivatives(cube))()


def test_an_empty_batch():
    x = X.expand(0, 3).clone().requires_grad_()
    y = torch.func.vmap(cube)(x)
    assert y.shape == torch.autograd.grad(y.sum(), x)[0].shape == (0, 3)


def test_outputs_under_vmap():
    batch = torch.stack([X, X + 1])
    found = torch.func.vmap(lambda x: OP(x, x, outputs=torch.empty_like(x), target="reference"))
    torch.testing.assert_close(found(batch), batch**3)


def test_a_list_of_doubles_is_not_rounded_in_a_graph():
    function = compiled(lambda x: OP(x, [0.1] * 3, target="reference"), fullgraph=True)
    assert torch.equal(function(X), X * X * 0.1)


def test_the_key_in_a_graph_of_the_first_release_is_still_read():
    import tcsched.torch  # noqa: F401

    recipe = f'{{"source": "{SOURCE}", "name": "f", "dynamic": []}}'
    step = ("items", ("split", ("items", ("Y.i", 2)), ("items", ())))
    keywords = {"schedule": ("schedule", ("items", (step,))), "target": "reference", "cache": True}
    keywords |= dict.fromkeys(["options", "grid", "block", "reorder_function"])
    fields = recipe, ("tensor", "tensor"), tuple(keywords.items())
    torch.testing.assert_close(torch.ops.tcsched.forward(repr((1, *fields)), [X, X]), [X**3])
    with pytest.raises(tc.ArgumentError, match="format version 2"):
        torch.ops.tcsched.forward(repr((2, *fields)), [X, X])


def test_a_tuned_schedule_keeps_its_decisions_in_a_graph(monkeypatch):
    from tcsched.loopnest.schedule import Origin
    from tcsched.tune import replay

    origin = Origin("program", "family", (("tile", (4, (2, None))), ("pack", True)))
    schedule, seen = with_origin(OP.loop_nest(X, X).split("Y.i", 2).schedule, origin), []
    monkeypatch.setattr(replay, "apply_given", lambda nest, s, _: seen.append(origin_of(s)) or nest)
    compiled(lambda x: OP(x, x, schedule=schedule, target="reference"), fullgraph=True)(X)
    assert seen == [origin]

import io

import pytest

import tcsched as tc

torch = pytest.importorskip("torch")

from tests.torch.test_autograd import (  # noqa: E402
    MM,
    SCALE,
    Layer,
    assert_same_gradients,
    leaves,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

POOL = """def pool(double(N,W) X, double(R) K, double a, int32 s) -> (Y, I) {
    Y(n,i) max=! a * X(n, s * i + r) * K(r)
    I(n) argmax=! X(n,w)
}"""


def pooled(x, k, a, s):
    return (a * x.unfold(1, len(k), s) * k).amax(2)


@pytest.fixture
def compiled():
    """torch.compile without its C++ compiler. `compiled.graphs` has what Dynamo captured."""
    from torch._dynamo.backends.debugging import aot_eager

    def backend(graph, inputs):
        compile_.graphs.append(graph)
        return aot_eager(graph, inputs)

    def compile_(function, **options):
        return torch.compile(function, fullgraph=True, backend=backend, **options)

    compile_.graphs = []
    torch.compiler.reset()
    return compile_


def test_forward_and_backward_in_one_graph(compiled):
    mm, other = tc.define(MM), tc.define(MM.replace("*", "+"))
    function = compiled(lambda a, b: mm(a.T.sin(), B=b).cos() + other(a.T, b))
    a, b = leaves((4, 3), (4, 5))
    expected = (a.T.sin() @ b).cos() + a.sum(0)[:, None] + b.sum(0)
    assert_same_gradients(function(a, b), expected, [a, b])
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("dynamic", [(), ("N", "W")])
def test_dynamic_shapes_share_a_graph(compiled, dynamic):
    op = tc.define(POOL, dynamic=dynamic)
    function = compiled(lambda x, k, a: op(x, k, a, 2, target="reference"), dynamic=True)
    for shape, factor in (((4, 9), 0.5), ((5, 12), -1.5)):
        x, k = leaves(shape, (3,))
        y, position = function(x, k, factor)
        assert_same_gradients(y, pooled(x, k, factor, 2), [x, k])
        assert torch.equal(position, x.argmax(1))
    assert len(compiled.graphs) == 1


def test_a_new_size_parameter_is_a_new_graph(compiled):
    op = tc.define(POOL)
    function = compiled(lambda x, k, s: op(x, k, 1.0, s, target="reference")[0])
    x, k = leaves((2, 9), (3,))
    for step in (1, 2, 3):
        assert_same_gradients(function(x, k, step), pooled(x, k, 1, step), [x, k])


def test_a_module_with_a_backward_def(compiled):
    layer = Layer(tc.define(SCALE, "scale", training=True, backward="twice"))
    (x,) = leaves((4,))
    compiled(layer)(x).sum().backward()
    torch.testing.assert_close((x.grad, layer.factor.grad), (12 * x, 2 * x @ x))


def test_a_reorder_function_on_the_call(compiled):
    op, (x,) = tc.define(SCALE, "scale", training=True, backward="short"), leaves((4,))
    function = compiled(lambda x: op(x, 3.0, reorder_function=lambda xs: [xs[3], xs[0]])[1])
    function(x).sum().backward()
    torch.testing.assert_close(x.grad, x)


def test_schedules_and_options_reach_both_passes(compiled, tmp_path):
    mm, (a, b) = tc.define(MM), leaves((3, 4), (4, 5))
    forward = mm.loop_nest(a, b).split("C.n", 2).schedule
    backward = mm.backward_nest(a, b).split("B_grad.n", 2).schedule
    path = tmp_path / "tuned"
    function = compiled(lambda a, b, choice: mm(a, b, options=choice, cache=path))
    assert_same_gradients(function(a, b, [tc.Options("mlp"), backward]), a @ b, [a, b])
    with pytest.raises(tc.ScheduleError, match=r"C\.n"):
        function(a, b, [forward, forward]).sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outputs_without_grad(compiled, mode):
    mm, (a, b) = tc.define(MM), leaves((3, 4), (4, 5))
    with mode():
        out = torch.zeros(3, 5, dtype=torch.float64)
        assert compiled(lambda a, b, out: mm(a, b, outputs=out))(a, b, out) is out
        torch.testing.assert_close(out, a @ b)


def test_an_exported_module_is_saved_and_runs_at_another_size():
    layer, (x, longer) = Layer(tc.define(SCALE, "scale")), leaves((4,), (7,))
    exported = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(exported, file := io.BytesIO())
    loaded = torch.export.load(file).module()
    assert_same_gradients(loaded(longer), 3 * longer * longer, [longer])


def test_inductor():
    mm, (a, b) = tc.define(MM), leaves((3, 4), (4, 5))
    function = torch.compile(lambda a, b: mm(a, b), fullgraph=True)
    assert_same_gradients(function(a, b), a @ b, [a, b])

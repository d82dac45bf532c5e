import warnings

import numpy as np
import pytest

import tcsched as tc
from tests.helpers import numbers
from tests.runtime.cpu.modules import run_script

torch = pytest.importorskip("torch")

ADD = tc.define("def add(float(M,N) A, float(M,N) B) -> (Y) { Y(i,j) = A(i,j) + B(i,j) }")
AXPY = tc.define("def axpy(float a, float(N) X) -> (Y, s) { Y(i) = a * X(i) s +=! X(i) }")
TURN = tc.define("def turn(float(N,N) X) -> (Y) { Y(i,j) = X(i,j) - X(j,i) }")
thrice = range(3)  # the first call, the one that fills the tables, and a repeated one


def tensor(*shape):
    return torch.tensor(numbers(*shape))


def assert_same(found, expected):
    assert type(found) is torch.Tensor
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("target", [None, "reference"])
def test_views_of_tensors(target):
    x = tensor(6, 6)
    kernel = ADD.compile((3, 3), (3, 3), target=target)
    for a in x[:3, 3:], x[::2, 1::2].T, x[0, :3].expand(3, 3), x.as_strided((3, 3), (3, 7), 3):
        for n in thrice:
            b = tensor(3, 3) + n
            assert_same(ADD(a, b, target=target), a + b)
            assert_same(kernel(a, B=b), a + b)
            assert_same(kernel(a, b), a + b)


def test_any_tensor_among_the_inputs_makes_the_results_tensors():
    x = tensor(5)
    for a in 2.0, 3.0, 4, np.float32(5), torch.tensor(6.0), np.array(7, np.float32):
        for _ in thrice:
            y, s = AXPY(a, x)
            assert_same(y, float(a) * x)
            assert_same(s, x.sum())
    assert_same(AXPY(torch.tensor(2.0), numbers(5))[0], 2 * x)
    assert type(AXPY(2.0, numbers(5))[0]) is np.ndarray
    assert type(AXPY.compile(2.0, x).prepare_outputs(2.0, x)[0]) is torch.Tensor


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float64", "bool", "uint8", "int64"])
def test_element_types(name):
    op = tc.define(f"def f({name}(M,N) X) -> ({name}(N,M) Y) {{ Y(i,j) = X(j,i) }}")
    x = tensor(3, 20).abs().to(getattr(torch, name))
    for _ in thrice:
        assert_same(op(x), x.T)
        assert_same(op(x, target="reference"), x.T)
        assert_same(op(x, outputs=torch.zeros_like(x).T), x.T)


def test_another_type_is_converted_with_one_warning_a_call():
    x = tensor(2, 3)
    for _ in thrice:
        assert_same(ADD(x.bfloat16(), x.short()), 2 * x)
        with pytest.warns(UserWarning, match="'B' is converted from float64") as caught:
            assert_same(ADD(x, x.double()), 2 * x)
        assert len(caught) == 1


def test_a_tensor_gives_the_value_of_a_size():
    op = tc.define("def f(float(N) X, int32 w) -> (Y) { Y(i) max=! X(w * i + k) where k in 0:w }")
    x = tensor(12)
    for w in 2, 3, 2, torch.tensor(4).int(), torch.tensor(6).int():
        assert_same(op(x, w), x.view(-1, int(w)).amax(1))


def test_empty_lazy_and_resizable_tensors():
    x = tensor(2, 3)
    for _ in thrice:
        assert_same(ADD(x[:0], x[:0]), x[:0])
        pairs = torch.complex(x, x)
        assert_same(ADD(pairs.imag, x), 2 * x)
        assert_same(ADD(pairs.conj().imag, x), 0 * x)
        with torch.device("meta"):
            result = ADD(x, x)
        assert result.resize_(50).is_cpu
    assert x.resize_(50).numel() == 50


def test_accumulation_starts_from_the_neutral_element_or_from_outputs():
    op, x = tc.define("def f(float(M,K) X) -> (Y) { Y(m) max= X(m,k) }"), tensor(4, 3) - 20
    for _ in thrice:
        with pytest.warns(UserWarning, match="max=!"):
            assert_same(op(x), x.amax(1))
        assert_same(op(x, outputs=torch.full((4,), -15.0)), x.amax(1).clamp(min=-15))


def test_autograd_notices_a_write_through_outputs():
    x = tensor(2, 2)
    for inputs in [(x, x)] * 3 + [(x.numpy(), x.numpy())] * 3:
        saved, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
        loss = (saved * weight).sum()
        assert ADD(*inputs, outputs=saved) is saved
        assert_same(saved, 2 * x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_gradient_is_never_lost_silently():
    x, kernel = tensor(2, 2), ADD.compile((2, 2), (2, 2))
    weight = torch.nn.Parameter(tensor(2, 2))
    for _ in thrice:
        with torch.no_grad():
            assert_same(kernel(x, weight), x + weight)
            assert ADD(x, x, outputs=weight) is weight
        with pytest.raises(tc.ArgumentError, match="input 'B' requires a gradient"):
            kernel(x, weight)
        with pytest.raises(tc.ArgumentError, match="output 'Y' requires a gradient"):
            ADD(x, x, outputs=weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_kernel_refuses_traces_and_tangents():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, duals = torch.ones(3), torch.autograd.forward_ad
    kernel = tc.define("def f(float(N) X) -> (Y) { Y(i) = 2 * X(i) }").compile(x)
    assert kernel(x).tolist() == [2, 2, 2]
    for trace in lambda f: torch.jit.trace(f, (x,)), lambda f: make_fx(f)(x):
        with pytest.raises(tc.ArgumentError, match="'X' is being traced"):
            trace(lambda a: kernel(a))
    with pytest.raises(tc.ArgumentError, match=r"torch\.fx\.wrap"):
        torch.fx.symbolic_trace(lambda a: kernel(a))
    with duals.dual_level(), pytest.raises(tc.ArgumentError, match="'X' has a tangent"):
        kernel(duals.make_dual(x, x))


def test_overlap_is_checked_on_every_call():
    for _ in thrice:
        x = tensor(40, 40)
        expected = x - x.T
        assert_same(TURN(x, outputs=torch.empty(40, 40)), expected)
        assert_same(TURN(x, outputs=x), expected)
        block = torch.zeros(6)
        AXPY(1.0, x[0, :5], outputs=[block[:5], block[5]])
        with pytest.raises(tc.ArgumentError, match="'Y' and 's' overlap"):
            AXPY(1.0, x[0, :5], outputs=[block[:5], block[4]])
    with pytest.raises(tc.ArgumentError, match="'Y' overlaps itself"):
        TURN(x, outputs=torch.empty(40).expand(40, 40))


def freed():
    x = torch.ones(2, 2)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, 2, device="meta"), "'[BY]' is on meta"),
        (lambda: torch.ones(2, 2, dtype=torch.complex64), "real numbers, not dtype complex64"),
        (lambda: torch.ones(2, 2).to(torch.float8_e5m2), "real numbers, not dtype float8"),
        (lambda: torch.ones(2, 2).to_sparse(), "'[BY]' must be a dense tensor"),
        (lambda: torch.ones(2, 2).to_sparse_csr(), "'[BY]' must be a dense tensor"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)] * 2), "not nested"),
        (freed, "'[BY]' is a Tensor with no memory"),
    ],
)
def test_tensors_that_are_refused(make, message):
    with warnings.catch_warnings(action="ignore"):  # about features in beta
        x, bad = torch.ones(2, 2), make()
    for _ in thrice:
        ADD(x, x), ADD(x, x[:1, :1].expand(2, 2)), ADD(x, x, outputs=torch.empty(2, 2))
    with pytest.raises(tc.ArgumentError, match=message):
        ADD(x, bad)
    with pytest.raises(tc.ArgumentError, match=message):
        ADD(x, x, outputs=bad)


def test_mixed_devices_are_named():
    with pytest.raises(tc.ArgumentError, match="'B' is on meta but 'A' is on cpu"):
        ADD(torch.ones(2, 2), torch.ones(2, 2, device="meta"))


def test_a_result_too_large_for_memory():
    op = tc.define(f"def f(float x) -> (Y) {{ Y(i,j) = x where i in 0:{10**8}, j in 0:{10**8} }}")
    with pytest.raises(MemoryError, match="'Y'"):
        op(torch.tensor(1.0))
    x, n = tc.Buffer("x", "float32", (1,)), tc.Var("n")
    cube = tc.LoopNest([tc.Compute("Y", (n, n, n), lambda i, j, k: x[0])])
    with pytest.raises(MemoryError, match="'Y'"):
        tc.build(cube, schedule=tc.Schedule())(torch.ones(1), n=2**40)


def test_numpy_calls_import_nothing_heavy():
    script = """
        import sys, numpy as np, tcsched as tc
        tc.einsum("i,i", np.ones(2), np.ones(2))
        print([name for name in ("torch", "cuda", "dask", "sqlite3") if name in sys.modules])
    """
    assert run_script(script) == "[]"

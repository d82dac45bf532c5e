"""Long sums, and arrays whose indices need 64 bits."""

import pytest

import tcsched as tc

pytestmark = pytest.mark.gpu

PAST = 2**31 + 9


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("def f(float(N) X) -> (Y) { Y() +=! X(n) }", (10**8,)),
        ("def f(float(M,N) X) -> (Y) { Y() +=! X(m,n) }", (10**4, 10**4)),
        ("def f(float(M,N) X) -> (Y) { Y(m) +=! X(m,n) }", (2, 10**8)),
        ("def f(float(N,M) X) -> (Y) { Y(m) +=! X(n,m) }", (10**8, 2)),
    ],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_float_sum_of_10_to_the_8_terms(torch, text, shape, is_dynamic):
    op = tc.define(text, dynamic=["N"] * is_dynamic)
    x = torch.empty(shape, device="cuda")
    for fill in (lambda: x.fill_(0.1), x.uniform_):
        y = op(fill())
        axis = shape.index(10**8) if y.ndim else None
        assert torch.allclose(y.double(), x.sum(axis, dtype=torch.float64), rtol=1e-4, atol=0)


def test_more_than_2_to_the_31_elements(torch):
    x = torch.zeros(PAST, dtype=torch.uint8, device="cuda")
    x[0], x[-1] = 1, 5
    total = "def f(uint8(N) X) -> (Y) { Y(i) +=! int64(X(n)) where i in 0:1 }"
    assert tc.define(total)(x).tolist() == [6]
    flip = "def f(uint8(N) X) -> (uint8(N) Y) { Y(i) = X(N - 1 - i) }"
    y = tc.define(flip)(x)
    assert (y[0].item(), y[-1].item(), y[1:-1].any().item()) == (5, 1, False)


def test_dynamic_sizes_whose_product_is_past_2_to_the_31(torch):
    """A size that is itself so large would be compiled in."""
    x = torch.zeros(4, 2**29 + 3, dtype=torch.uint8, device="cuda")
    x[0, 0], x[-1, -1] = 1, 5
    total = "def f(uint8(M,N) X) -> (Y) { Y(m) +=! int64(X(m,n)) }"
    assert tc.define(total, dynamic=["N"])(x).tolist() == [1, 0, 0, 5]
    flip = "def f(uint8(M,N) X) -> (uint8(M,N) Y) { Y(i,j) = X(M - 1 - i, N - 1 - j) }"
    y = tc.define(flip, dynamic=["M", "N"])(x).flatten()
    assert (y[0].item(), y[-1].item(), y[1:-1].any().item()) == (5, 1, False)


def test_a_small_view_with_a_stride_past_2_to_the_31(torch):
    x = torch.zeros(PAST, dtype=torch.uint8, device="cuda")
    x[:4], x[-4:] = 1, 5
    op = tc.define("def f(uint8(M,N) X) -> (Y) { Y(m) +=! int32(X(m,n)) }")
    assert op(x.as_strided((2, 4), (PAST - 4, 1))).tolist() == [4, 20]

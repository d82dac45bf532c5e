import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tcsched as tc
from tcsched.autodiff import differentiate
from tcsched.expr.nodes import Compare
from tcsched.expr.traverse import walk
from tcsched.loopnest.nest import state_of
from tests.autodiff.support import check, check_text, draw, gradients, program_of


def convolution(stride, dilation, pad, term="x * K(f,c,r)"):
    at = f"{stride} * y + {dilation} * r - {pad}"
    return f"""def conv(double(C,H) X, double(F,C,R) K) -> (Y) {{
        Y(f,y) +=! {term}
            where y in 0:(H + {2 * pad} - {dilation} * (R - 1) - 1) / {stride} + 1,
                  x = {at} >= 0 && {at} < H ? X(c, {at}) : 0
    }}"""


@pytest.mark.parametrize("term", ["x * K(f,c,r)", "fabs(x - K(f,c,r))"])
@pytest.mark.parametrize(("stride", "pad", "taps"), [(1, 0, 3), (1, 1, 3), (2, 3, 7), (3, 0, 2)])
def test_the_input_gradient_of_a_convolution_is_a_dense_gather(term, stride, pad, taps):
    source, shapes = convolution(stride, 1, pad, term), ((2, 13), (2, 2, taps))
    stages = differentiate(program_of(source, *shapes), [0]).program.stages
    assert not any(stage.is_scatter for stage in stages)
    if "fabs" not in term or stride == 1:
        sums = [stage for stage in stages if stage.reduction_axes]
        assert sums
        tests = [item for stage in sums for item in walk(stage) if isinstance(item, Compare)]
        assert all(test.left.dtype.is_float for test in tests)
    check_text(source, *shapes)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 3), (2, 2), (2, 3), (4, 2)])
def test_dilated_convolutions(stride, dilation):
    check_text(convolution(stride, dilation, 2), (2, 17), (2, 2, 3), order=1, target="cpu")


def test_a_pole_that_the_forward_pass_never_meets_stays_out():
    source = "def f(double(N) X, double(R) K) -> (Y) { Y(i) +=! 1 / (X(i + r) - K(r)) }"
    dx, _ = gradients(source, np.array([1.0, 2, 3]), np.array([3.0, 1]))
    assert dx.tolist() == [-0.25, -2, -0.25]


@st.composite
def subscripts(draw):
    weights = [draw(st.sampled_from([0, 0, 0, 1, 1, 1, 2, 3, 4, -1, -2])) for _ in "ijk"]
    terms = [f"{weight} * {index}" for weight, index in zip(weights, "ijk", strict=True) if weight]
    total = " + ".join([*terms, str(draw(st.integers(-2, 5)))])
    return draw(st.sampled_from(["{}", "{}", "{}", "({}) / 2", "({}) % 3"])).format(total)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.tuples(subscripts(), subscripts()),
    st.tuples(*[st.integers(1, 5)] * 3),
    st.tuples(st.integers(1, 12), st.integers(1, 12)),
    st.sampled_from(["Y(i,j,k) =", "Y(i,j) +=!", "Y(i) +=!", "Y(j) max=!", "Y(i + k) +=!"]),
    st.sampled_from(["x * K(j,k)", "sin(x + K(j,k))", "exp(x * K(j,k))"]),
    st.integers(0, 1),
)
def test_random_subscripts(at, extents, shape, left, term, start):
    i, j, k = extents
    assume(start < i)
    source = f"""def f(double(H,W) X, double(J,L) K) -> (Y) {{
        {left} {term} + 0.01 * i where i in {start}:{i}, a = {at[0]}, b = {at[1]},
            x = a >= 0 && a < H && b >= 0 && b < W ? X(a, b) : 0
    }}"""
    inputs = draw(shape, (j, k))
    try:
        program = program_of(source, *inputs)
    except tc.ArgumentError:  # a literal subscript that is out of bounds
        assume(False)
    check(program, inputs)


@pytest.mark.parametrize(
    ("a", "b", "shapes"),
    [
        ("2 * i + j - 1", "j", [(9, 3), (3,), (5,)]),
        ("min(i, j)", "j", [(0, 3), (3,), (5,)]),
        ("3 * i + 3 * j", "(1 - i) / 2", [(6, 2), (1,), (3,)]),
        ("i + j", "i", [(4, 4), (0,), (3,)]),
    ],
)
def test_dynamic_sizes_at_their_edges(a, b, shapes):
    source = f"""def f(double(H,W) X, double(J) K, double(I) Z) -> (Y) {{
        Y(i) +=! Z(i) * sin(K(j) + (a >= 0 && a < H && b >= 0 && b < W ? X(a, b) : 0))
            where a = {a}, b = {b}
    }}"""
    sizes = {"H": shapes[0][0], "J": shapes[1][0], "I": shapes[2][0]}
    program = state_of(tc.define(source, dynamic=list(sizes)).loop_nest(*shapes)).program
    assert len(program.sizes) == 3
    check(program, draw(*shapes), **sizes)


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(
    "body",
    [
        "Y(i) = X(i + 2, Ids(i)) where i in 0:2",
        "Y(i) = Ids(i) < W ? X(i, Ids(i)) : 0",
        "Y(i) = Ids(2) < W ? X(i, Ids(2)) : X(i, 0) where i in 0:H",
        "Y(i, j) = X(i + 2, j + Ids(i) % 2) where i in 0:2, j in 0:2",
        "Y(i) +=! X(i + 2, 2 * j + Ids(0) % 2) where i in 0:2, j in 0:2",
    ],
)
def test_a_subscript_from_data_is_read_only_where_the_forward_pass_read_it(body, target):
    source = f"def f(double(H,W) X, int32(N) Ids) -> (Y) {{ {body} }}"
    check_text(source, (5, 4), np.array([1, 3, 99], np.int32), target=target)

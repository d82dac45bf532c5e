import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.frontend.einsum import source_for
from tcsched.loopnest.nest import state_of
from tests.helpers import numbers


def assert_like_numpy(*arguments, **choices):
    found, expected = tc.einsum(*arguments, **choices), np.einsum(*arguments)
    assert_array_equal(found, expected, strict=True)
    return found


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bij,bjk->bik", [(2, 3, 19), (2, 19, 17)]),
        ("ba,Ac", [(2, 3), (4, 5)]),
        ("iij -> ji", [(3, 3, 2)]),
        ("...ij,j...->i...", [(2, 1, 3, 4), (4, 5)]),
        ("ij,jk,kl,lm", [(2, 9), (9, 3), (3, 8), (8, 2)]),
        (",i", [(), (3,)]),
    ],
)
def test_compiled_results(subscripts, shapes):
    assert_like_numpy(subscripts, *[numbers(*shape) for shape in shapes])


@st.composite
def problems(draw):
    extents = {label: draw(st.sampled_from([2, 3, 2, 1, 0])) for label in "abcD.:"}
    terms, operands = [], []
    for _ in range(draw(st.integers(1, 4))):
        letters = draw(st.text("abcD", max_size=3))
        cut, hidden = draw(st.integers(0, len(letters))), draw(st.sampled_from(["", "", ":", ".:"]))
        terms.append(letters[:cut] + "..." * bool(hidden) + letters[cut:])
        own = extents | dict.fromkeys(draw(st.text("abcD.:", max_size=1)), 1)
        shape = [own[label] for label in letters[:cut] + hidden + letters[cut:]]
        dtype = draw(st.sampled_from(["float32", "float32", "int8", "uint8", "int64", "bool"]))
        operands.append(np.asarray(numbers(*shape, dtype=int)).astype(dtype))
    text = ",".join(terms)
    if draw(st.booleans()):
        labels = draw(st.permutations(sorted(set(text) - set(",."))))
        text += "->..." + "".join(labels[: draw(st.integers(0, 3))])
    return text, operands


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(problems())
def test_random_subscripts(problem):
    text, operands = problem
    found, expected = tc.einsum(text, *operands, target="reference"), np.einsum(text, *operands)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6 * abs(expected.sum()))


def test_sublists_scalars_halves_and_out():
    a, b, out = numbers(2, 3), numbers(3, 4), np.empty((4, 2), np.float32)
    how = {"target": "reference"}
    assert_like_numpy(a, [0, 30], b, [30, 1], **how)
    assert_like_numpy(a, [..., 1], b, [1, 0], [0, ...], **how)
    assert_like_numpy("ij,jk", a.astype(np.float16), b.astype(np.float16), **how)
    assert type(assert_like_numpy("i,,i", [1, 2], 2.5, (3, 4), **how)) is np.float64
    assert tc.einsum("ij,jk->ki", a, b, out=out, optimize="greedy", **how) is out
    assert_array_equal(out, (a @ b).T)


@pytest.mark.parametrize("casting", ["no", "safe", "same_kind", "unsafe"])
@pytest.mark.parametrize("out", [None, "int8", "float32", "float64"])
@pytest.mark.parametrize("dtype", [None, bool, "int8", np.float16, float])
def test_dtype_casting_and_the_type_of_out(dtype, out, casting):
    a, b = np.float32([[1.75, -2.5], [0.5, 3]]), np.int16([3, 5])

    def run(einsum, **how):
        into = out and np.zeros(2, out)
        return einsum("ij,j", a, b, dtype=dtype, casting=casting, out=into, order="C", **how)

    try:
        expected = run(np.einsum)
    except TypeError:
        with pytest.raises(tc.ArgumentError, match=f"casting='{casting}' cannot make"):
            run(tc.einsum)
    else:
        assert_array_equal(run(tc.einsum, target="reference"), expected, strict=True)


@pytest.mark.parametrize("how", [{"order": "G"}, {"casting": 1}, {"dtype": "x"}, {"outputs": 1}])
def test_bad_keywords(how):
    with pytest.raises(tc.ArgumentError, match=f"{next(iter(how))}="):
        tc.einsum("i", numbers(2), **how)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "most"),
    [
        ("ij,jk,k", [(100, 100), (100, 100), (100,)], 100**2),
        ("i,j,ij", [(100,), (100,), (100, 100)], 100**2),
        ("ij,kl->", [(100, 100), (100, 100)], 100**2),
        ("ab,bc,cd,de,ef,fg,g", [(50, 50)] * 6 + [(50,)], 50**2),
    ],
)
def test_the_order_of_contraction_is_cheap(subscripts, shapes, most):
    op = tc.define(source_for(subscripts, [(shape, np.dtype("float32")) for shape in shapes]))
    stages = state_of(op.loop_nest(*shapes)).program.stages
    assert max(np.prod([int(axis.extent) for axis in stage.axes]) for stage in stages) == most


def test_tensors_and_their_gradients():
    torch = pytest.importorskip("torch")
    a, b = (torch.tensor(numbers(*shape), requires_grad=True) for shape in [(2, 3), (3, 4)])
    found, expected = (f("ij,jk->ki", a, b) for f in (tc.einsum, torch.einsum))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), (a, b)) for y in (found, expected)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_torch_compile_captures_it_whole():
    torch = pytest.importorskip("torch")

    def layer(einsum, x, w):
        return einsum("ij,jk,kl", einsum("...i,ij->...j", x, w), w, w)

    compiled = torch.compile(lambda x, w: layer(tc.einsum, x, w), fullgraph=True, backend="eager")
    for rows in 4, 5:
        x, w = torch.tensor(numbers(rows, 3)), torch.tensor(numbers(3, 3))
        torch.testing.assert_close(compiled(x, w), layer(torch.einsum, x, w))
    scaled = torch.compile(lambda x: tc.einsum(",ij", 0.5, x), fullgraph=True, backend="eager")
    torch.testing.assert_close(scaled(x), x.double() / 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ij,jk", numbers(2, 3), numbers(4, 5)), "'j' is 3 in operand 0 but 4 in operand 1"),
        (("ii", numbers(1, 3)), "'i' is 1 in operand 0 but 3 in operand 0"),
        (("...,...", numbers(2), numbers(3)), "a dimension of '...' is 2"),
        (("ij,jk", numbers(2, 3)), "2 terms for 1 operands"),
        (("i", numbers(2, 3)), "operand 0 has rank 2"),
        (("i..j", numbers(2, 3)), "only letters"),
        (("ij->ii", numbers(2, 2)), "'i' appears twice"),
        (("ij->k", numbers(2, 2)), "'k' is in no operand"),
        (("i...->i", numbers(2, 2)), "needs '...'"),
        (("i", np.ones(2, complex)), "operand 0 must have a type of real numbers"),
        (("i", [[1], [2, 3]]), "operand 0 is not an array"),
        (("i",), "1 to 64 operands"),
        ((numbers(2), [52]), "integers from 0 to 51"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises(tc.ArgumentError, match=message):
        tc.einsum(*arguments)

"""`tc.einsum` beside `numpy.einsum`, over the forms of its arguments and all of its types."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tests.devices import to_device

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = ["bool", *INTEGERS, "float32", "float64"]
PROBLEMS = ["ij,jk->ik", "ij->j", "i,i->", "ij,k->kji", "ij,jk,kl->li", "iij,k->j", "ij,ij->ij"]
SUBLISTS = [list, tuple, np.array, np.uint8, iter, lambda x: [*map(np.int16, x)]]
EXTENTS = {"i": 3, "j": 5, "k": 2, "l": 4}


def pick(rng, options):
    return options[rng.integers(len(options))]


def problem(seed):
    """Integers overflow. Floats stay exact, and within what NumPy converts alike on all hosts."""
    rng = np.random.default_rng(seed)
    terms, kept = pick(rng, PROBLEMS).split("->")
    own = [pick(rng, TYPES) for _ in terms.split(",")]
    dtype, out = (pick(rng, TYPES) if rng.random() < 0.6 else None for _ in "12")
    arithmetic = np.dtype(dtype or np.result_type(*own, *filter(None, [out])))
    # Arm makes 0 of a negative float where the type is unsigned and of 32 bits or more.
    is_signed = not {arithmetic.name, out} & {"uint32", "uint64"} and arithmetic.kind != "f"
    operands = []
    for term, name in zip(terms.split(","), own, strict=True):
        shape = [EXTENTS[label] for label in term]
        if arithmetic.kind == "f":
            values = rng.integers(0, 12, shape)
        elif "float" in name:
            values = rng.integers(-400_000 * is_signed, 400_000, shape) / 4
        else:
            values = rng.integers(-(2**63), 2**63, shape) >> pick(rng, [0, 0, 40, 63])
        operands.append(np.asarray(values.astype(name), order=pick(rng, "CFF")))
    form, order = pick(rng, [None, *SUBLISTS]), pick(rng, [*"CFAKcfak", None])

    def call(einsum, **choices):
        arguments = [f"{terms}->{kept}", *operands]
        if form:
            *labels, last = (form([*map("ijkl".index, x)]) for x in [*terms.split(","), kept])
            arguments = [*(x for pair in zip(operands, labels, strict=True) for x in pair), last]
        into = out and np.zeros([EXTENTS[label] for label in kept], out)
        # NumPy casts its partial sums to the type of `out` and back, so it gets none.
        if einsum is np.einsum and out:
            into[...] = np.asarray(einsum(*arguments, dtype=arithmetic, casting="unsafe")).astype(
                out
            )
            return into
        return einsum(*arguments, out=into, dtype=dtype, casting="unsafe", order=order, **choices)

    return call, order


@pytest.mark.parametrize(("target", "seeds"), [("reference", range(250)), ("cpu", range(250, 270))])
def test_hazard_50_random_calls_give_what_numpy_gives(target, seeds):
    for seed in seeds:
        call, order = problem(seed)
        found, expected = call(tc.einsum, target=target), call(np.einsum)
        assert_array_equal(found, expected, f"seed {seed}", strict=True)
        assert order in ("K", "k", None) or found.strides == expected.strides, seed


def test_hazard_50_floats_wrap_into_integers_at_both_ends(gpu_target):
    x, ones = np.array([300.5, -2.5, 2.0**40 + 3, 1.5 * 2**63]), np.ones(4)
    for target in "cpu", gpu_target:
        how = {"casting": "unsafe", "target": target}
        assert tc.einsum("i,i->i", x[:3], ones[:3], dtype="uint8", **how).tolist() == [44, 254, 3]
        found = tc.einsum("i,i->i", x, ones, out=np.zeros(4, np.uint64), **how)
        assert found.tolist() == [300, 2**64 - 2, 2**40 + 3, 3 * 2**62]


def test_hazard_50_a_narrower_dtype_rounds_among_doubles():
    x, how = np.array([0.1, 1 / 3]), {"dtype": "float32", "casting": "unsafe"}
    found, expected = (f("i,i->i", x, x, out=np.zeros(2), **how) for f in (tc.einsum, np.einsum))
    assert_array_equal(found, expected)
    assert tc.einsum(x, np.array([0]), x, np.array([0]), order="f") == x @ x


def test_hazard_50_a_column_major_result_stays_on_its_device(gpu_target):
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    columns = to_device(np.asfortranarray(a), gpu_target)
    for order in "FA":
        found = tc.einsum(
            "ij,kj,l->ikl", columns, columns, to_device(a[0], gpu_target), order=order
        )
        assert found.outline().flags.f_contiguous
        assert_array_equal(found.get(), np.einsum("ij,kj,l->ikl", a, a, a[0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_hazard_50_a_column_major_tensor_has_gradients_and_is_captured():
    torch = pytest.importorskip("torch")
    a = torch.arange(6.0).reshape(2, 3).requires_grad_()

    def product(x):
        return tc.einsum(x.T, [1, 0], x[:1].T, [2, 3], [0, 1, 2], order="a")

    expected = torch.einsum("ij,lk->ijk", a, a[:1])
    for run in product, torch.compile(product, fullgraph=True, backend="eager"):
        found = run(a)
        assert found.stride() == (1, 2, 6)
        torch.testing.assert_close(found, expected)
        slopes = [
            torch.autograd.grad(y[1, 2].sum(), a, retain_graph=True) for y in (found, expected)
        ]
        torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("labels", [[True], np.zeros(1), "a", np.zeros((1, 1), int), 0, [-1]])
def test_what_numpy_takes_for_no_sublist_is_refused(labels):
    with pytest.raises((TypeError, ValueError)):
        np.einsum(np.ones(2), labels)
    with pytest.raises(tc.ArgumentError, match="integers from 0 to 51"):
        tc.einsum(np.ones(2), labels)


@pytest.mark.parametrize("dtype", [None, "int32", "int64"])
@pytest.mark.parametrize("subscripts", ["ij,k->", "ij,j,i->"])
def test_long_sums_of_small_integers_wrap_as_numpys_do(subscripts, dtype):
    x = np.random.default_rng(0).integers(20_000, 2**15, (2, 200_000), np.int16)
    for values in x, (x >> 7).astype(np.uint8):
        operands = [values, values[0], values[:, 0]][: subscripts.count(",") + 1]
        if "k" in subscripts:
            operands[1] = operands[1][:3]
        expected = np.einsum(subscripts, *operands, dtype=dtype, casting="unsafe")
        found = tc.einsum(subscripts, *operands, dtype=dtype, casting="unsafe")
        assert_array_equal(found, expected, strict=True)

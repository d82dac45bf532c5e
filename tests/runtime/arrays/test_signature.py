import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tcsched import Buffer, Var
from tcsched.errors import ArgumentError
from tcsched.expr.types import as_dtype
from tcsched.runtime.arrays import signature as signatures
from tcsched.runtime.arrays.arguments import as_array, unaliased
from tests.ir import lifted, plain

Signature = lifted(signatures.Signature)
M, N, K = Var("M"), Var("N"), Var("K")
MATMUL = Signature(
    (Buffer("A", "float", (M, K)), Buffer("B", "float", (K, N))),
    (Buffer("C", "float", (M, N)),),
    (K, M, N),
)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def solve(extents, shape, **named):
    buffer = Buffer("X", "float", extents)
    variables = sorted({v for extent in buffer.node.shape for v in extent.variables}, key=repr)
    _, sizes = Signature((buffer,), (), tuple(variables)).bind([zeros(*shape)], named)
    return {var.name: value for var, value in sizes.items()}


def test_inputs_come_by_position_or_name_and_are_not_copied():
    a, b = zeros(2, 3), zeros(4, 3).T
    for args, kwargs in [((a, b), {}), ((a,), {"B": b}), ((), {"B": b, "A": a, "K": 3})]:
        arrays, sizes = MATMUL.bind(args, kwargs)
        assert arrays[0] is a and arrays[1] is b
        assert sizes == plain({M: 2, K: 3, N: 4})


@pytest.mark.parametrize(
    ("extents", "shape", "sizes"),
    [
        ((N + 1,), (1,), {"N": 0}),
        ((2 * N + 3,), (11,), {"N": 4}),
        ((10 - N,), (3,), {"N": 7}),
        ((M * N, M + 1), (12, 4), {"M": 3, "N": 4}),
        ((N * N,), (49,), {"N": 7}),
        ((N // 2, N + 1), (3, 8), {"N": 7}),
        ((N % 4, N + 1), (3, 8), {"N": 7}),
        ((M * N, M, N + 1), (0, 0, 6), {"M": 0, "N": 5}),
    ],
)
def test_sizes_are_solved_from_extents(extents, shape, sizes):
    assert solve(extents, shape) == sizes


@pytest.mark.parametrize(
    ("extents", "shape", "named"),
    [((N // 2,), (3,), {"N": 7}), ((M * N,), (12,), {"M": 3}), ((M * N, M), (0, 0), {"N": 9})],
)
def test_a_size_that_shapes_leave_open_is_given_by_name(extents, shape, named):
    with pytest.raises(ArgumentError, match=f"pass it as {next(iter(named))}="):
        solve(extents, shape)
    assert solve(extents, shape, **named).items() >= named.items()


@pytest.mark.parametrize(
    ("extents", "shape", "message"),
    [
        ((2 * N,), (5,), "no N >= 0 makes that 5"),
        ((N + 2,), (1,), "no N >= 0 makes that 1"),
        ((N + 1, N), (4, 4), "which is 5 with N=4, got 4"),
        ((3,), (4,), "dimension 0 of 'X' must be 3, got 4"),
    ],
)
def test_extents_that_cannot_fit(extents, shape, message):
    with pytest.raises(ArgumentError, match=message):
        solve(extents, shape)


@pytest.mark.parametrize(
    ("shapes", "kwargs", "message"),
    [
        ([(2, 4), (5, 3)], {}, "size 'K' is 4 in 'A' but 5 in 'B'"),
        ([(2, 4, 1), (4, 3)], {}, "'A' needs 2 dimensions, got 3"),
        ([(2, 4)], {}, "missing 1 input: 'B'"),
        ([(2, 4)] * 3, {}, r"expected 2 inputs \(A, B\), got 3"),
        ([(2, 4)], {"A": 1}, "'A' is given twice"),
        ([(2, 4)], {"b": 1}, "did you mean 'B'"),
        ([(2, 4), (4, 3)], {"C": 1}, "pass a result as outputs="),
        ([(2, 4), (4, 3)], {"K": 5}, "size 'K' is 5 in the call but 4 in 'A'"),
        ([(2, 4), (4, 3)], {"K": -1}, "at least 0"),
        ([(2, 4), (4, 3)], {"K": 4.0}, "must be an integer, not float"),
    ],
)
def test_bad_calls(shapes, kwargs, message):
    with pytest.raises(ArgumentError, match=message):
        MATMUL.bind([zeros(*shape) for shape in shapes], kwargs)


def test_outputs_that_cannot_exist():
    signature = Signature((), (Buffer("Y", "float", (N - 2,)),), (N,))
    with pytest.raises(ArgumentError, match=r"'Y' would have the shape \(-1,\) with N=1"):
        signature.bind((), {"N": 1})
    with pytest.raises(MemoryError, match="cannot allocate 'Y'"):
        signature.allocate({N.node: 2**62})
    assert signature.allocate({N.node: 5})[0].shape == (3,)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (zeros(3, 2), r"must have shape \(2, 3\), not \(3, 2\)"),
        (np.zeros((2, 3)), "must have dtype float32, not float64"),
        (zeros(2, 3).astype(np.dtype("f4").newbyteorder()), "must have dtype float32"),
        (np.frombuffer(bytes(24), np.float32).reshape(2, 3), "read-only"),
        (as_strided(zeros(3), (2, 3), (0, 4)), "overlaps itself"),
        ([zeros(2, 3), zeros(2, 3)], r"needs 1 array \(C\), got 2"),
        (np.ma.array(zeros(2, 3)), "not MaskedArray"),
        ("C", "must be a NumPy array, .* not str"),
    ],
)
def test_bad_outputs(outputs, message):
    with pytest.raises(ArgumentError, match=message):
        MATMUL.check_outputs(outputs, plain({M: 2, N: 3, K: 1}))


def test_self_overlap_agrees_with_brute_force():
    memory = zeros(200)[100:]
    for shape in [(2, 3), (1, 3), (3, 3)]:
        for strides in itertools.product(range(-14, 15, 2), repeat=2):
            starts = sorted(np.dot(point, strides) for point in np.ndindex(shape))
            array, sizes = as_strided(memory, shape, strides), plain({M: shape[0], N: shape[1]})
            if np.diff(starts).min() < 4:
                with pytest.raises(ArgumentError, match="overlaps itself"):
                    MATMUL.check_outputs(array, sizes)
            else:
                assert MATMUL.check_outputs([array], sizes)[0] is array


def test_outputs_may_interleave_but_not_overlap():
    signature = Signature((), (Buffer("P", "float", (4,)), Buffer("Q", "float", (4,))), ())
    memory = zeros(8)
    assert len(signature.check_outputs((memory[::2], memory[1::2]), {})) == 2
    with pytest.raises(ArgumentError, match="outputs 'P' and 'Q' overlap"):
        signature.check_outputs((memory[:4], memory[3:7]), {})


def test_only_overlapping_inputs_are_copied():
    memory = np.arange(8.0)
    apart, shared = memory[4:], memory[3::-1]
    kept, copied = unaliased([apart, shared], [memory[:2]])
    memory[:2] = -1
    assert kept is apart
    assert copied.tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.arange(3, dtype=np.int16), "float32"),
        (np.arange(3, dtype=np.int32), "float64"),
        (np.arange(3, dtype=np.dtype("f4").newbyteorder()), "float32"),
        (np.array([True, False]), "uint8"),
        (0.1, "float32"),
        (10**30, "float64"),
        (2**64 - 1, "uint64"),
        (3.0, "int32"),
        ([[1, 2], [3, 4]], "int8"),
    ],
)
def test_silent_conversions(value, dtype):
    array = as_array(value, "X", as_dtype(dtype))
    np.testing.assert_array_equal(array, np.array(value, dtype), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.arange(3.0), "float32"),
        (np.arange(3), "float64"),
        (np.arange(3, dtype=np.int32), "float32"),
        (np.arange(3), "int32"),
        (np.array([np.nan]), "int32"),
        (300, "uint8"),
        (-1, "uint64"),
        (2**63, "int64"),
        (2.5, "int32"),
    ],
)
def test_conversions_that_warn_at_the_callers_line(value, dtype):
    with pytest.warns(UserWarning, match="'X' is converted") as caught:
        assert as_array(value, "X", as_dtype(dtype)).dtype == dtype
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "value", [None, "1", 1j, np.ones(2, complex), [[1], [2, 3]], {}, np.ma.array([1]), 10**400]
)
def test_values_that_are_not_real_arrays(value):
    with pytest.raises(ArgumentError, match="'X'"):
        as_array(value, "X", as_dtype("float"))

"""The inputs that candidates run on, and the check of their results."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.autoschedule.summation import MAX_ROW
from tcsched.loopnest.nest import state_of
from tcsched.tune.measure.expected import ExpectedOutputs
from tcsched.tune.measure.inputs import bind, input_sets
from tcsched.tune.measure.summation import longest_serial_sum
from tests.autoschedule.machines import MACHINES, RandomDecisions
from tests.helpers import nest_for


def program(source, *inputs):
    return state_of(tc.define(source).loop_nest(*inputs)).program


def test_only_values_that_steer_the_program_are_kept():
    source = """def f(float(R) T, int(N) I, float(N) P, bool(N) Mask, int8(N) Z, float s) -> (Y) {
        Y(n) = Mask(n) ? T(I(n)) + T(int(P(n))) : s * Z(n)
    }"""
    given = [np.zeros(9, "f"), np.zeros(4, "i"), np.ones(4, "f"), np.arange(4) > 1]
    given += [np.zeros(4, np.int8), 2.5]
    sizes, kept = bind(steered := program(source, *given), given)
    assert list(kept) == ["I", "P", "Mask", "s"]
    assert not any(np.shares_memory(array, mine) for array in kept.values() for mine in given)
    table, _, _, mask, z, s = next(input_sets(steered, sizes, kept, signed=True))
    assert table.all() and z.any() and mask.tolist() == given[3].tolist() and s == 2.5


@pytest.mark.parametrize("dtype", ["float", "half", "bfloat16", "double", "uint8", "int64", "bool"])
@pytest.mark.parametrize("signed", [True, False])
def test_made_up_arrays_have_the_strides_of_the_users(dtype, signed):
    source = f"def f({dtype}(A,B,C) X) -> (Y) {{ Y(a,b,c) = X(a,b,c) }}"
    element = program(source, (1, 1, 1)).inputs[0].dtype.numpy
    view = np.broadcast_to(np.zeros((40, 1, 9), element)[::-2, :, 1::3], (20, 5, 3))
    strided = program(source, view)
    (made,) = next(input_sets(strided, *bind(strided, [view]), signed=signed))
    assert (made.shape, made.strides, made.dtype) == (view.shape, view.strides, view.dtype)
    assert made.min() < made.max() or (dtype, signed) == ("bool", False)


@pytest.mark.parametrize(
    ("dtype", "spoil", "is_right"),
    [
        ("float", lambda y: y * np.float32(1 + 1e-5), True),
        ("float", lambda y: y + np.float32(1e-5), True),
        ("float", lambda y: np.where(y == 3, np.float32(3.1), y), False),
        ("float", lambda y: np.where(y == 3, np.nan, y), False),
        ("float", np.nan_to_num, False),
        ("float", lambda y: y[::-1], False),
        ("double", lambda y: y * (1 + 1e-8), False),
        ("half", lambda y: y * np.float16(1.001), True),
        ("half", lambda y: y * np.float16(1.02), False),
        ("int64", lambda y: y + (y == 3), False),
    ],
)
def test_rounding_passes_and_errors_do_not(dtype, spoil, is_right):
    copy = program(f"def f({dtype}(N) X) -> ({dtype}(N) Y) {{ Y(i) = X(i) }}", (100,))
    right = np.arange(100).astype(copy.outputs[0].dtype.numpy)
    if dtype != "int64":
        right[-3:] = np.nan, np.inf, 6e4
    truth = ExpectedOutputs(copy, [right])
    assert truth.fault([right.copy()]) == ""
    assert truth.fault([spoil(right)]) == ("" if is_right else "gave a wrong result for 'Y'")


@pytest.mark.parametrize("values", [[0.0, np.nan, np.inf], [0, -1, 7], [True, False, True]])
def test_any_element_that_is_not_written_shows(values):
    right = np.array(values)
    dtype = {"f": "double", "i": "int64", "b": "bool"}[right.dtype.kind]
    truth = ExpectedOutputs(
        program(f"def f({dtype}(N) X) -> (Y) {{ Y(i) = X(i) }}", right), [right]
    )
    for skipped in range(3):
        assert truth.fault([np.where(np.arange(3) == skipped, truth.poison()[0], right)])


@pytest.mark.parametrize("shape", [(20_000_000, 1), (2_500_000, 8)])
def test_hazard_13_the_points_of_the_space_keep_their_sums_short(shape):
    op = tc.define("def f(float(K,N) X) -> (Y) { Y(n) +=! X(k,n) }")
    nest, x = op.loop_nest(shape), np.full(shape, 0.1, np.float32)
    assert longest_serial_sum(state_of(nest).tree, {}) == shape[0]
    for seed in range(4):
        point = nest_for(nest, MACHINES["avx2"], RandomDecisions(seed))
        assert longest_serial_sum(state_of(point).tree, {}) <= MAX_ROW
        np.testing.assert_allclose(op(x, schedule=point.schedule), shape[0] / 10, rtol=1e-4)

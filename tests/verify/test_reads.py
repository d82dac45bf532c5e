"""Subscripts that can leave their buffers."""

from dataclasses import replace

from tcsched import Var
from tcsched.expr.nodes import Buffer
from tcsched.expr.stage import Program
from tcsched.expr.types import FLOAT32
from tcsched.verify.reads import out_of_bounds
from tests.ir import arith, lifted
from tests.verify.trees import buffer, stage

M, N = Var("M"), Var("N")


@lifted
def fault(ranges, value, sizes=None, assumptions=(), **changes):
    y = Buffer("Y", FLOAT32, [*ranges.values()])
    program = Program((), (y,), (replace(stage("Y", y, ranges, value), **changes),))
    known = [arith.nonnegative(size).node for size in program.sizes]
    return out_of_bounds(program, [*assumptions, *known], sizes)


def test_the_farthest_subscript_is_named():
    x = buffer("X", 11)
    assert fault({"i": 9, "k": 3}, lambda i, k: x[i + k]) is None
    message = "'X' is read at 12 but dimension 0 has extent 11"
    assert fault({"i": 11, "k": 3}, lambda i, k: x[i + k]) == message
    assert "read at -100 but" in fault({"i": 11}, lambda i: x[-10 * i])


def test_symbolic_sizes_are_tried_at_all_values_then_at_the_real_ones():
    x = buffer("X", 2, M)
    message = "'X' is read at {} but dimension 1 has extent {} (with M={}, N={})"
    assert fault({"i": N}, lambda i: x[0, i]) == message.format(0, 0, 0, 1)
    assert fault({"i": N}, lambda i: x[0, i], assumptions=[M >= N]) is None
    assert fault({"i": N}, lambda i: x[0, i], {M: 5, N: 5}) is None
    assert fault({"i": N}, lambda i: x[0, i], {M: 5, N: 8}) == message.format(7, 5, 5, 8)


def test_conditions_protect_reads():
    x, zero = buffer("X", N), arith.const(0, FLOAT32)
    assert fault({"i": N + 1}, lambda i: arith.select(i >= 1, x[i - 1], zero)) is None
    assert "read at -1" in fault({"i": N + 1}, lambda i: arith.select(i >= 1, zero, x[i - 1]))
    assert fault({"i": N + 1}, lambda i: x[i], condition=(Var("Y.i") < N,)) is None
    assert "read at 1" in fault({"i": N}, lambda i: arith.select(x[i] > 0, x[i + 1], zero))


def test_checked_subscripts_are_left_to_the_run():
    x = buffer("X", N)
    assert fault({"i": N}, lambda i: x[arith.checked(i * i, N, "X")]) is None


def test_a_product_with_a_size_is_judged_once_the_size_is_known():
    x = buffer("X", M * N)
    assert "may lie outside dimension 0" in fault({"i": M, "j": N}, lambda i, j: x[i * N + j])
    assert fault({"i": M, "j": N}, lambda i, j: x[i * N + j], {M: 3, N: 4}) is None
    assert "read at 12 but" in fault({"i": M, "j": N}, lambda i, j: x[i * N + j + 1], {M: 3, N: 4})
    assert fault({"i": M * N}, lambda i: x[i]) is None


def test_writes_count_too():
    message = fault({"i": 4}, lambda i: 1.0, indices=(2 * Var("Y.i"),), reducer="+")
    assert message == "'Y' is written at 6 but dimension 0 has extent 4"

"""What a failed check says, on every target."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Const, Load, Var
from tcsched.expr.stage import Axis, Program, Stage
from tcsched.expr.types import INDEX, INT32, INT64
from tests.helpers import is_stored
from tests.targets.export import programs as c

TARGETS = ["reference", "cpu", pytest.param("cuda-sim", marks=c.needs_gcc)]
MESSAGE = 'Y */ "is\\ too large\n'


def narrowing():
    """Y(i) = T(I(i)), from int64 to int32."""
    table, ids, y = Buffer("T", INT64, [3]), Buffer("I", INT32, [40]), Buffer("Y", INT32, [40])
    i = Var("Y.i")
    row = arith.checked(arith.cast(INDEX, Load(ids, (i,))), Const(3), "T")
    wide = arith.cast(INDEX, Load(table, (row,)))
    shifted = arith.checked(arith.add(wide, 2**31), Const(2**32), "Y", MESSAGE)
    value = arith.cast(INT32, arith.sub(shifted, 2**31))
    stage = Stage("Y", y, (Axis(i, Const(0), Const(40)),), (i,), value)
    return tc.LoopNest(Program((table, ids), (y,), (stage,)))


TABLE = np.int64([-(2**31), 2**31 - 1, 2**31])


def picking(last):
    return np.int32([0, 1] * 19 + [0, last])


def assert_tells_them_apart(kernel):
    assert kernel(TABLE, picking(1)).tolist() == TABLE[picking(1)].tolist()
    with pytest.raises(OverflowError) as caught:
        kernel(TABLE, picking(2))
    assert str(caught.value) == MESSAGE
    with pytest.raises(IndexError, match="'T'"):
        kernel(TABLE, picking(3))


@pytest.mark.parametrize("target", TARGETS)
def test_an_overflow_has_its_own_error(target):
    kernel = tc.build(narrowing(), target)
    assert_tells_them_apart(kernel)
    assert "too large" not in kernel.source


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_stored_kernel_keeps_the_message(target):
    tc.build(narrowing(), target)
    kernel = tc.build(narrowing(), target)
    assert is_stored(kernel)
    assert_tells_them_apart(kernel)


@c.needs_gcc
def test_an_exported_overflow_has_its_own_status(tmp_path):
    f, y = c.loaded(tc.build(narrowing()), tmp_path), np.zeros(40, np.int32)
    assert [f(TABLE, picking(n), y) for n in (1, 2, 3)] == [c.OK, c.OVERFLOW, c.BAD_SUBSCRIPT]


@pytest.mark.parametrize("target", TARGETS)
def test_hazard_38_the_message_has_the_value_and_the_extent(target):
    text = "def f(float(M) T, int64(K) J, int64(N) I) -> (Y) { Y(i) = T(J(I(i))) }"
    op = tc.define(text, dynamic=["M"])
    for extent, inner, outer, name, limit, value in [
        (5, 6, -3, "T", 5, -3),
        (9, 6, 2**40, "T", 9, 2**40),
        (9, 6, -(2**63), "T", 9, -(2**63)),
        (9, 7, 0, "J", 7, 7),
    ]:
        ids = np.ones(100, np.int64)
        ids[37] = inner
        with pytest.raises(IndexError, match=f"'{name}' .* extent {limit}: it is {value}$"):
            op(np.ones(extent, np.float32), np.int64([0] * 6 + [outer]), ids, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_hazard_38_the_message_has_the_value_for_an_empty_table(target):
    op = tc.define("def f(float(M) T, int32(N) I) -> (Y) { Y(i) = T(I(i)) }")
    with pytest.raises(IndexError, match=r"extent 0: it is 4$"):
        op(np.ones(0, np.float32), np.int32([4, 4]), target=target)


@pytest.mark.parametrize("dynamic", [(), ("R", "N")])
@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("statement", ["Y(n,c) = T(I(n),c)", "Y(c) +=! T(I(n),c)"])
def test_a_subscript_of_a_broadcast_dimension_is_checked(statement, target, dynamic):
    op = tc.define(f"def f(float(R,C) T, int32(N) I) -> (Y) {{ {statement} }}", dynamic=dynamic)
    table = np.broadcast_to(np.arange(20, dtype=np.float32), (3, 20))
    expected = op(table.copy(), picking(2), target="reference")
    np.testing.assert_array_equal(op(table, picking(2), target=target), expected)
    with pytest.raises(IndexError, match="'T'"):
        op(table, picking(3), target=target)

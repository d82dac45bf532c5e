import math

import numpy as np
import pytest

from tcsched.expr.nodes import Binary, Buffer, Const, Var
from tcsched.expr.types import FLOAT32, DType
from tcsched.support.codec import decode, encode

KINDS = Binary, Buffer, Const, Var, DType


def test_plain_data_comes_back():
    buffer = Buffer("X\0\ud800", FLOAT32, (Var("N"), 3), (1, Var("N")))
    value = (None, True, 2**70, -math.inf, b"\0\xff", b"", {"a": (buffer, buffer), 1: {}})
    assert decode(encode(value), KINDS) == value
    assert decode(encode([[np.int64(3)], math.nan]), ())[0] == (3,)


def test_values_that_differ_have_other_encodings():
    values = [1, 1.0, True, "1", (1,), b"1", Const(1), Var("1"), 0.0, -0.0, None, (), {}]
    values += [Const(1.0, FLOAT32), (b"1", b"2"), (b"12", b""), ((1,), 1), ((1, 1),)]
    assert len(set(map(encode, values))) == len(values)


def test_shared_parts_are_written_once_however_they_were_built():
    def doubled(depth):
        return Binary("*", *[doubled(depth - 1)] * 2) if depth else Var("N")

    assert len(encode(doubled(100))) < 4000
    assert encode(Binary("*", doubled(2), doubled(2))) == encode(doubled(3))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b"7",
        b'[{"Var":["N"]}',
        b'[{"eval":["1"]}]',
        b'[{"":5}]',
        b'[{"Var":[]}]',
        b"\xff",
    ],
)
def test_anything_else_is_a_value_error(data):
    with pytest.raises(ValueError, match=r"\w"):
        decode(data, KINDS)

import math
import re

import numpy as np
import pytest

import tcsched as tc
from tcsched.hardware.host import Machine
from tests.autoschedule.machines import AVX2
from tests.helpers import default_nest

MM = "def mm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"


@pytest.mark.parametrize("columns", [32, 256, 4096])
def test_a_huge_operand_is_packed_in_small_pieces(columns):
    """Only the layout of the 1 GiB view is looked at."""
    side, machine = 1 << 14, Machine(AVX2, 2, 32 << 10, 512 << 10, 32 << 20, 64)
    view = np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (side, side), (4, 4 * side))
    nest = default_nest(tc.define(MM).loop_nest(view, (side, columns)), machine)
    held = [
        4 * math.prod(map(int, extents.split(","))) * (machine.threads if indent else 1)
        for indent, extents in re.findall(r"^( *)float \w+\[([\d, ]+)\];", str(nest), re.M)
    ]
    assert 0 < sum(held) < 48 << 20

"""How much of a cache an operand takes while some loops run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tcsched.autoschedule.accesses import Operand
from tcsched.hardware.cpu import PAGE

WAYS = 8  # of an L1 cache, in which addresses a page apart meet in one set


class Footprint(NamedTuple):
    run: float  # consecutive bytes, in whole cache lines
    runs: int
    gap: int  # bytes from one run to the next

    @property
    def bytes(self) -> float:
        return self.run * self.runs

    @property
    def streams(self) -> int:
        """The pages that are walked at once. Hardware prefetches within each by itself."""
        return max(min(self.runs, self.runs * self.gap // PAGE), 1)

    @property
    def room(self) -> float:
        """A stride with a large power of two in it leaves most sets of a cache unused."""
        clash = math.gcd(self.gap, PAGE) if self.runs > WAYS else 0
        return max(self.run, clash) * self.runs


def footprint(
    operand: Operand, spans: Sequence[int], line: int, packed_size: int | None = None
) -> Footprint:
    """With each axis running through its span. `packed_size` asks about a dense copy instead."""
    size = packed_size or operand.buffer.dtype.size
    run, runs, gap = 1, 1, 0
    for dim in operand.dimensions:
        if dim.linear:
            count = dim.reach(spans)
        else:
            count = math.prod([spans[axis] for axis, _ in dim.steps])
        count, stride = min(count, dim.extent), abs(dim.stride)
        if count == 1 or stride == 0:
            continue
        if packed_size:
            run *= count
        elif runs == 1 and (stride - run) * size < line and (dim.linear or count == dim.extent):
            run += stride * (count - 1)
        else:
            runs, gap = runs * count, gap or stride * size
    # A run that starts at any multiple of 16 bytes takes this much more of its end lines.
    return Footprint(max(run * size + (line - 16) * (runs > 1), line), runs, gap)

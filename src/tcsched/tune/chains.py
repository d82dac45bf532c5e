"""Keeps a long float32 sum accurate, by giving it levels that each add few numbers in a row."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tcsched.expr import arith
from tcsched.tune.draft import Draft, ceil_div

MAX_ROW = 4096  # float32 additions in a row, for an error of about 1e-4 at worst
MAX_CHAIN = MAX_ROW // 2  # terms in a row in a schedule for the CPU
MAX_SUMS = MAX_CHAIN // 4  # sums of those in a row, at each further level
LONGEST = 10**8  # terms that a symbolic axis has levels for
_MAX_POINTS = 1 << 60  # of the constant extents in one nest, a little under what the verifier takes


def short_chains(
    draft: Draft, stage: str, loops: Sequence[str], most: Mapping[str, int]
) -> tuple[list[str], list[str]]:
    """The loops, split as needed, and those whose iterations each need a sum of their own.

    `most` has the iterations to allow for where an extent is symbolic. A loop that it does not
    name is taken to be short enough to fill one level.
    """
    nest: list[str] = []
    sums: list[str] = []
    chain = 1
    known = {loop.name: arith.constant(loop.extent) for loop in draft.place(stage)[0]}
    spare = _MAX_POINTS // math.prod(extent or 1 for extent in known.values())
    for name in reversed(loops):
        symbolic = not known[name]
        extent = known[name] or most.get(name, MAX_SUMS // chain)
        while chain * extent > MAX_SUMS:
            room = MAX_SUMS // chain
            if symbolic and not (spare := spare // room):
                extent = MAX_SUMS
            elif room > 1:
                outer, inner = draft.split(name, room)
                sums = [inner if loop == name else loop for loop in sums]
                name, extent = outer, ceil_div(extent, room)
                nest.insert(0, inner)
            sums.insert(0, name)
            chain = 1
        nest.insert(0, name)
        chain *= extent
    return nest, sums

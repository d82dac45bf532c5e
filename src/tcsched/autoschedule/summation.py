"""Blocked summation, which keeps a long float32 sum accurate by adding few numbers in a row.

    for k in 0:N: S += X[k]        for o in 0:N / 512:
                                       acc = 0
                                       for i in 0:512: acc += X[512 * o + i]
                                       S += acc

`block_loops` and `block_fused` cut the loops, and `add_levels` then gives the blocks their sums.
"""

from __future__ import annotations

from collections.abc import Sequence

from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.expr import arith
from tcsched.expr.stage import Stage

MAX_ROW = 4096  # float32 additions in a row, for an error of about 1e-4 at worst
MAX_CHAIN = MAX_ROW // 2  # terms in one block
MAX_SUMS = MAX_CHAIN // 4  # sums of those in a row, at each further level


def needs_blocking(stage: Stage) -> bool:
    """A scatter's terms come in no known order, so `widen` keeps that accurate instead."""
    return stage.is_float32_sum and not stage.is_scatter


def is_unbounded(builder: ScheduleBuilder, stage: str, loops: Sequence[str]) -> bool:
    """Whether no number of levels is sure to do for these loops, so that they need `widen`."""
    return any(x.extent.variables for x in builder.place(stage)[0] if x.name in loops)


def block_loops(
    builder: ScheduleBuilder, stage: str, loops: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Splits the nested `loops` over a sum's blocks, one loop at a time, so no index is divided.

    Gives the loops as they then are, and those whose iterations each need a sum of their own.
    """
    nest: list[str] = []
    sums: list[str] = []
    chain = 1
    extents = {loop.name: loop.extent for loop in builder.place(stage)[0]}
    for name in reversed(loops):
        extent = int(extents[name])
        while chain * extent > MAX_SUMS:
            if (room := MAX_SUMS // chain) > 1:
                outer, inner = builder.split(name, room)
                sums = [inner if loop == name else loop for loop in sums]
                name, extent = outer, ceil_div(extent, room)
                nest.insert(0, inner)
            sums.insert(0, name)
            chain = 1
        nest.insert(0, name)
        chain *= extent
    return nest, sums


def block_fused(
    builder: ScheduleBuilder, stage: Stage, loops: Sequence[str], terms: int = 1, *, levels: int = 2
) -> tuple[list[str], list[str]]:
    """Like `block_loops`, but fuses the outer loops first, so that there are few levels.

    On a GPU each level costs registers. Each iteration of the innermost loop adds `terms`, and a
    symbolic extent gets `levels`.
    """
    extents = [arith.constant(builder.extent(stage.name, name)) for name in loops]
    known = [MAX_ROW + 1 if extent is None else extent for extent in extents]
    if not needs_blocking(stage) or terms * int(arith.product(known)) <= MAX_ROW:
        return list(loops), []
    count = len(loops)
    while terms * known[count - 1] <= MAX_CHAIN:
        count -= 1
        terms *= known[count]
    name, inner = builder.fuse(*loops[:count]), list(loops[count:])
    sums: list[str] = []
    room = max(MAX_CHAIN // terms, 1)
    while True:
        name, piece = builder.split(name, room)
        inner.insert(0, piece)
        sums = [name, *(piece if n == 0 else old for n, old in enumerate(sums))]
        extent, room = arith.constant(builder.extent(stage.name, name)), MAX_SUMS
        if len(sums) >= levels if extent is None else extent <= MAX_SUMS:
            return [name, *inner], sums


def add_levels(
    builder: ScheduleBuilder, stage: str, loops: Sequence[str], *, widen: bool = False
) -> None:
    """Gives a stage a local result at each of `loops`, outermost first.

    With `widen`, the results of the innermost are added up in double.
    """
    for loop in loops:
        outcome = builder.do("cache_write", builder.place(stage)[1].stage.target.name, loop)
    if widen:
        builder.do("widen", outcome.statements[-1])

"""Keeps a long float32 sum accurate, by giving it levels that each add few numbers in a row."""

from __future__ import annotations

from collections.abc import Container, Sequence

from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.expr.stage import Stage

MAX_ROW = 4096  # float32 additions in a row, for an error of about 1e-4 at worst
MAX_CHAIN = MAX_ROW // 2  # terms in a row in a schedule for the CPU
MAX_SUMS = MAX_CHAIN // 4  # sums of those in a row, at each further level


def needs_blocking(stage: Stage) -> bool:
    """A scatter's terms come in no known order, so `widen` keeps that accurate instead."""
    return stage.is_float32_sum and not stage.is_scatter


def is_unbounded(builder: ScheduleBuilder, stage: str, loops: Sequence[str]) -> bool:
    """Whether no number of levels is sure to do for these loops, so that they need `widen`."""
    return any(x.extent.variables for x in builder.place(stage)[0] if x.name in loops)


def last_added(builder: ScheduleBuilder, before: Container[str]) -> str:
    """The new statement that adds up the partial sums which a step has just made."""
    return next(name for name in reversed(builder.tree.order) if name not in before)


def short_chains(
    builder: ScheduleBuilder, stage: str, loops: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The loops, split as needed, and those whose iterations each need a sum of their own."""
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

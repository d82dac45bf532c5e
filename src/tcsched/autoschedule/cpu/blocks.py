"""Cuts a statement that memory limits into blocks, each a few long runs of every large tensor.

One block is computed while the next is prefetched, and may be written out in one piece.
"""

from __future__ import annotations

from tcsched.autoschedule.accesses import AccessSummary, Operand
from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.autoschedule.cpu.group_tiles import GroupTiles
from tcsched.autoschedule.cpu.traffic import Traffic
from tcsched.autoschedule.footprint import footprint
from tcsched.expr.nodes import Var
from tcsched.hardware.cpu import PAGE

_SHORT = 8  # an axis along which an operand is read again stays whole up to this extent
_MINOR = 16  # an operand this many times smaller than the largest does not shape the block
_WRITTEN = 4  # written runs are this many times longer than read ones, since their ends are slow


def block_tiles(
    builder: ScheduleBuilder, stage: str, summary: AccessSummary, traffic: Traffic
) -> GroupTiles | None:
    """None if the statement is one block, or if even the smallest block does not fit."""
    machine, extents = builder.machine, summary.extents
    large = [operand for operand in summary.operands if operand.buffer in traffic.large]
    if len({operand.buffer for operand in large}) < len(large):
        return None  # a tensor that is read in two ways forms no box to prefetch
    run = builder.decisions.pick(f"{stage}.block_run", (PAGE // 4, PAGE // 2, 4 * PAGE), PAGE)
    # A read with a divided subscript has no stride to follow, and a small operand matters little.
    major = [
        operand
        for operand in large
        if None not in operand.strides.values()
        and _MINOR * traffic.large[operand.buffer] >= max(traffic.large.values())
    ]
    if (
        not major
        or (spans := _spans(summary, large, major, run, machine.l2 // 3, machine.line)) is None
    ):
        return None
    source = max(major[1:] or major, key=lambda operand: traffic.large[operand.buffer])
    reused = reused_axes(summary, traffic)
    order = sorted(summary.spatial, key=lambda n: (n in reused, -abs(source.strides.get(n) or 0)))
    written = builder.place(stage)[1].write.indices
    tiles, tasks = GroupTiles(), 1
    for n in (n for n in order if spans[n] < extents[n]):
        var = Var(summary.axes[n].loops[0])
        dim = next(dim for dim, index in enumerate(written) if var in index.variables)
        tiles.sizes[dim] = _divisor_near(extents[n], spans[n])
        tiles.parallel += machine.threads > 1 and tasks < 16 * machine.threads
        tasks *= ceil_div(extents[n], tiles.sizes[dim])
    return tiles if tasks >= 4 * machine.threads else None


def reused_axes(summary: AccessSummary, traffic: Traffic) -> list[int]:
    """The long axes along which a large operand is read again."""
    large = [operand for operand in summary.operands if operand.buffer in traffic.large]
    long = [n for n in summary.spatial if summary.axes[n].extent > _SHORT]
    return [n for n in long if any(n not in operand.strides for operand in large)]


def _spans(
    summary: AccessSummary,
    large: list[Operand],
    major: list[Operand],
    run: int,
    budget: int,
    line: int,
) -> list[int] | None:
    """Doubles the shortest run, until all are long enough or the block is full."""
    extents = summary.extents
    spans = [
        axis.extent
        if axis.reduces or (axis.extent <= _SHORT and any(n not in op.strides for op in large))
        else 1
        for n, axis in enumerate(summary.axes)
    ]

    def size(spans: list[int]) -> float:
        return sum(footprint(operand, spans, line).bytes for operand in large)

    if size(spans) > budget:
        return None
    while True:
        short = []
        for operand in major:
            length = footprint(operand, spans, line).run
            moving = sorted(operand.strides.items(), key=lambda item: abs(item[1] or 0))
            if length < run and (axes := [n for n, _ in moving if spans[n] < extents[n]]):
                short.append(
                    (length / (_WRITTEN if operand is summary.operands[0] else 1), axes[0])
                )
        if not short:
            return spans
        n = min(short)[1]
        longer = extents[n] if 3 * spans[n] > extents[n] else 2 * spans[n]
        grown = [*spans[:n], longer, *spans[n + 1 :]]
        if size(grown) > budget:
            return spans
        spans = grown


def _divisor_near(extent: int, size: int) -> int:
    """A block with no ragged edge needs no second version of its code."""
    near = [n for n in range(size // 2 + 1, 3 * size // 2 + 1) if extent % n == 0]
    whole_lines = [n for n in near if n % 16 == 0 or size <= 32]
    return min(whole_lines, key=lambda n: abs(n - size), default=size)

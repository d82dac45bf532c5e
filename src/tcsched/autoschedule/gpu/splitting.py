"""Shares a reduction among blocks. Each stores a partial result, which a second kernel combines."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcsched.autoschedule.accesses import AccessSummary
from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.autoschedule.dataflow import points
from tcsched.autoschedule.gpu.steps import THREADS
from tcsched.autoschedule.gpu.timing import LATENCY, LAUNCH
from tcsched.expr import arith
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads
from tcsched.hardware.gpu import Gpu
from tcsched.lower.long_sums import long_scatters

_PARTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048)
_FEWEST_TERMS = 16
_MAX_BYTES = 64 << 20  # of the partial results
_COPIES = (4, 16, 64, 256)  # of a scatter's target
_UNCONTENDED = 1 << 16  # elements, over which atomic updates seldom meet
_MANY_TERMS = 50_000  # past this, waiting for atomic updates costs more than another kernel


def options(summary: AccessSummary) -> list[int]:
    """The numbers of parts that make sense."""
    terms = summary.points(summary.reducing)
    if not all(summary.axes[n].exact for n in summary.spatial):
        return [1]  # the partial results could be of any size
    return [
        1,
        *(n for n in _PARTS if n * _FEWEST_TERMS <= terms and n * _bytes(summary) <= _MAX_BYTES),
    ]


def _bytes(summary: AccessSummary) -> int:
    return summary.points(summary.spatial) * summary.operands[0].buffer.dtype.size


def shares(extents: Sequence[int], parts: int) -> tuple[list[int], int]:
    """How much of each of these nested axes one part gets, and how many parts that makes."""
    found, count = list(extents), 1
    for number, extent in enumerate(extents):
        if parts <= 1:
            break
        share = ceil_div(extent, parts)
        unit = next(n for n in (32, 8, 4, 1) if n <= share)
        even = (x for x in range(share, share + min(share // 4, 512) + 1) if extent % x == 0)
        rounded = ceil_div(share, unit) * unit
        found[number] = share = next((x for x in even if x % min(unit, 8) == 0), rounded)
        count *= ceil_div(extent, share)
        parts = parts // extent if share == 1 else 1
    return found, count


def cycles(gpu: Gpu, summary: AccessSummary, parts: int) -> float:
    """What the second kernel takes."""
    if parts == 1:
        return 0
    moving = parts * _bytes(summary) / 9 / gpu.multiprocessors
    return LAUNCH + 2 * LATENCY + 30 * math.sqrt(parts) + moving


def split(builder: ScheduleBuilder, summary: AccessSummary, parts: int) -> str:
    """Gives the name of the tensor of partial results."""
    axes = [summary.axes[n] for n in summary.reducing]
    kept = []
    for axis, share in zip(axes, shares([axis.extent for axis in axes], parts)[0], strict=True):
        (loop,) = axis.loops
        if share < axis.extent:
            kept.append(loop if share == 1 else builder.split(loop, share)[0])
    return _separate(builder, kept)


def spread_scatter(builder: ScheduleBuilder, stage: Stage) -> str | None:
    """Gives a small target several copies, and returns the name of their tensor.

    Atomic updates of one element wait for each other, so runs of terms take the copies in turn.
    """
    elements = arith.constant(arith.product(stage.target.shape))
    axes = [axis for axis in stage.axes if axis.var not in stage.indices]
    if not elements or not axes or not any(map(loads, stage.indices)):
        return None
    axis, total = max(axes, key=lambda x: builder.estimate(x.extent)), points(builder, stage)
    run = max(THREADS * builder.estimate(axis.extent) // max(total, 1), 1)
    most = min(builder.estimate(axis.extent) // run, total // elements // _FEWEST_TERMS)
    offered = [n for n in _COPIES if n <= most]
    if not offered:
        return None
    wanted = [n for n in offered if n * elements <= _UNCONTENDED and total >= _MANY_TERMS]
    copies = builder.decisions.pick(f"{stage.name}.parts", [1, *offered], max(wanted, default=1))
    if copies == 1:
        return None
    runs = builder.split(axis.var.name, run)[0] if run > 1 else axis.var.name
    # Small copies in double need none of the kernels that `widen` would add.
    options = {"dtype": "double"} if stage.name in long_scatters(builder.tree) else {}
    return _separate(builder, [builder.split(runs, copies)[1]], **options)


def _separate(builder: ScheduleBuilder, kept: Sequence[str], **options: str) -> str:
    return builder.do("rfactor", *kept, separate=True, **options).statements[0]

"""Schedules a statement that transposes an operand, by way of tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcsched.autoschedule.accesses import AccessSummary, Operand
from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.autoschedule.dataflow import Phase, reads_of
from tcsched.autoschedule.gpu import steps, timing
from tcsched.autoschedule.gpu.staged import which_read

_MAX_OPERANDS = 3
_MAX_BYTES = 40 << 10  # of the copies
_RUNS, _ELEMENTS = (16, 32, 64, 128), (512, 1024, 2048, 4096, 8192)


def crossed_operands(summary: AccessSummary) -> list[Operand]:
    """The large operands in which neighbours along the target's rows lie far apart."""
    axes = [n for n in summary.spatial if summary.axes[n].extent > 1]
    if summary.reducing or summary.scatter or len(axes) < 2:
        return []
    found = [
        operand
        for operand in summary.operands[1:]
        if operand.packable
        and all(len(d.steps) <= 1 and not d.spread for d in operand.dimensions)
        and all(abs(step) == 1 for d in operand.dimensions for _, step in d.steps)
        and all(operand.strides.get(n) for n in axes)
        and _order(operand, axes)[0] != axes[-1]
    ]
    return found[:_MAX_OPERANDS]


def _order(operand: Operand, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda n: abs(operand.strides.get(n) or 0))


def _grown(summary: AccessSummary, box: list[int], order: Sequence[int], run: int) -> None:
    """Widens a box until it has about `run` consecutive elements, with the axes in that order."""
    for n in order:
        axis = summary.axes[n]
        if axis.exact and axis.extent <= max(run * 3 // 2, box[n]):
            box[n], run = axis.extent, run // axis.extent
        else:
            box[n] = max(box[n], 1 << max(run, 1).bit_length() - 1)
            return


def schedule_transpose(builder: ScheduleBuilder, phase: Phase, summary: AccessSummary) -> None:
    name, crossed = phase.stage.name, crossed_operands(summary)
    axes = [n for n in summary.spatial if summary.axes[n].extent > 1]
    size = sum(operand.buffer.dtype.size for operand in crossed)
    room = min(_MAX_BYTES, builder.gpu.shared_per_block / 4)  # they will be padded
    total = math.prod(summary.extents)

    def box_for(run: int, elements: int) -> list[int]:
        box = [1] * len(summary.axes)
        for operand in (summary.operands[0], *crossed):
            _grown(summary, box, _order(operand, axes), run)
        while math.prod(box) * 2 <= elements and run < elements:
            run *= 2
            _grown(summary, box, axes[::-1], run)
        return box

    runs = [run for run in (2, 4, 8, *_RUNS) if math.prod(box_for(run, 1)) * size <= room]
    wanted = 64 if total >= 4096 * 4 * builder.gpu.multiprocessors else 32
    run = builder.decisions.pick(f"{name}.run", runs[-3:], min(wanted, runs[-1]))
    counts = [n for n in _ELEMENTS if math.prod(box_for(run, n)) * size <= room] or [1]
    box = box_for(run, builder.decisions.pick(f"{name}.elements", counts, min(2048, counts[-1])))
    enough = min(max(1 << ceil_div(math.prod(box), 8).bit_length() - 1, 32), 256)
    threads = builder.decisions.pick(f"{name}.threads", (64, 128, 256, 512), enough)

    blocks, inner = list[str](), list[str]()
    for n in summary.spatial:
        axis = summary.axes[n]
        (loop,) = axis.loops
        if box[n] > 1 and not (blocks and axis.exact and box[n] == axis.extent):
            outer, loop = builder.split(loop, box[n])
            blocks.append(outer)
        (inner if box[n] > 1 else blocks).append(loop)
    builder.reorder(name, [*blocks, *inner])
    home = builder.fuse(*blocks)
    steps.launch(builder, home, 1)
    wide = builder.decisions.wants(f"{name}.wide", True)
    vector = timing.vector_width(summary.operands[0], box) if wide else 1
    uncopied = list(reads_of(phase.stage))
    for operand in crossed:
        layout: list[int | tuple[int, int]] = []
        for dim, along in zip(
            builder.memory_order(operand.buffer), operand.dimensions, strict=True
        ):
            # Lanes read rows a vector apart. Groups of that many can be padded into other banks.
            is_grouped = vector > 1 and axes[-1] in dict(along.steps)
            layout = [*[(dim, vector)] * is_grouped, dim, *layout]
        options = which_read(uncopied, operand, phase)
        copy = builder.cache_read(operand.buffer, home, layout=tuple(layout), **options)
        loops = [loop.name for loop in steps.loops_of(builder, copy, home)]
        width = timing.vector_width(operand, box) if wide else 1
        steps.share(builder, copy, loops, (threads, 1), width)
    steps.share(builder, name, inner, (threads, 1), vector)
    steps.finish(builder, phase.stage, phase.epilogues, home)

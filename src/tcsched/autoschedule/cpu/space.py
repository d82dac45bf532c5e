"""The schedule space: a function from a program and named decisions to scheduling steps."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tcsched.autoschedule.accesses import summary_of
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu import streaming
from tcsched.autoschedule.cpu.blocks import block_tiles, reused_axes
from tcsched.autoschedule.cpu.group_tiles import GroupTiles, group_tiles
from tcsched.autoschedule.cpu.groups import groups
from tcsched.autoschedule.cpu.prefetching import prefetch_operands, prefetch_tiles
from tcsched.autoschedule.cpu.scatters import share_scatters
from tcsched.autoschedule.cpu.statements import schedule_statement
from tcsched.autoschedule.cpu.tiled import Enclosure
from tcsched.autoschedule.cpu.traffic import Traffic, traffic_of
from tcsched.autoschedule.cpu.unrolling import limit_unrolling
from tcsched.autoschedule.dataflow import Phase, reads_of
from tcsched.autoschedule.fusion import Group
from tcsched.autoschedule.inlining import inline
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.summary import writing
from tcsched.expr.tree import leaves
from tcsched.hardware.cpu import PAGE
from tcsched.loopnest.refusal import Refusal
from tcsched.lower.likely import step_of
from tcsched.lower.prefetch import is_gather

_INTENSITY = 1.0  # a statement with less arithmetic than this for its traffic is cut into blocks


def schedule_program(builder: ScheduleBuilder, *, fuse: bool = True) -> None:
    """Consumers are scheduled before their producers, whose regions then follow from them."""
    inline(builder)
    shared = share_scatters(builder)
    for group, members in groups(builder, fuse=fuse):
        root, traffic = group.root, traffic_of(builder, group)
        streamed = streaming.wants_streaming(builder, root, traffic)
        if group.members:
            tiles: GroupTiles | None = group_tiles(builder, group, is_far=traffic.past_l2)
        elif root.stage.name in shared:
            tiles = GroupTiles({0: 1}, parallel=1)
        else:
            tiles = _blocks(builder, root, traffic, streamed=streamed)
        enclosure = _tile_loops(builder, group, tiles) if tiles else Enclosure()
        phases = [root]
        if (
            streamed
            and tiles
            and streaming.needs_copy(summary_of(builder, root.stage, enclosure.around))
        ):
            with suppress(Refusal):
                phases = _staged(builder, root, enclosure.around[-1])
        for phase in reversed(phases):
            _schedule(builder, phase, enclosure)
        for buffer in group.members:
            builder.do("compute_at", buffer.name, enclosure.around[-1])
            for phase in reversed(members):
                if phase.stage.target == buffer:
                    _schedule(builder, phase, _by_rows(builder, phase, enclosure))
        for buffer in group.members if enclosure.sliding else ():
            if not _starts_late(builder, buffer, enclosure.around):
                builder.do("store_at", buffer.name, enclosure.around[-2])
        if streamed:
            streaming.stream(builder, traffic.target)
        if tiles:
            prefetch_tiles(builder, root.stage.name, enclosure.around[-1], traffic)
        else:
            prefetch_operands(builder, root.stage.name, traffic)
    limit_unrolling(builder)


def _schedule(builder: ScheduleBuilder, phase: Phase, enclosure: Enclosure) -> None:
    schedule_statement(builder, phase.stage, phase.epilogues, enclosure)


def _by_rows(builder: ScheduleBuilder, phase: Phase, enclosure: Enclosure) -> Enclosure:
    """A sliding producer computes one new row at a time, so its rows can form no register tile."""
    if not enclosure.sliding:
        return enclosure
    path, leaf = builder.place(phase.stage.name)
    slid = next(loop.var for loop in path if loop.name == enclosure.around[-1])
    moving = {
        var for index in leaf.write.indices if slid in index.variables for var in index.variables
    }
    inner = [loop for loop in path if loop.name not in enclosure.around]
    rows = [loop.name for loop in inner if loop.var in moving]
    builder.reorder(leaf.stage.name, [*rows, *(x.name for x in inner if x.name not in rows)])
    return replace(enclosure, around=(*enclosure.around, *rows))


def _starts_late(builder: ScheduleBuilder, buffer: Buffer, around: Sequence[str]) -> bool:
    """Whether nothing of a producer is needed at first, so that its ring would never be filled."""
    outer, slid = set(map(Var, around)), Var(around[-1])
    return any(
        (step_of(test, slid) or 0) > 0 and test.variables <= outer | set(builder.tree.sizes)
        for _, leaf in leaves(writing(builder.tree.body, buffer))
        for test in leaf.guard
        if leaf.stage.target == buffer
    )


def _blocks(
    builder: ScheduleBuilder, phase: Phase, traffic: Traffic, *, streamed: bool
) -> GroupTiles | None:
    """Blocks for a statement that writes much memory, unless it writes it in order anyway."""
    stage = phase.stage
    gathers = any(map(is_gather, reads_of(stage)))
    if stage.is_scatter or gathers or traffic.written < 1 / 16 or traffic.intensity > 4:
        return None
    summary = summary_of(builder, stage)
    if streaming.writes_lines(summary) or not summary.spatial:
        return None
    if traffic.intensity > _INTENSITY / 2 and reused_axes(summary, traffic):
        return None  # it needs the cost model's blocks more
    wanted = streamed or (traffic.past_l3 and traffic.intensity < _INTENSITY)
    # A plain sum of long rows already reads memory in order.
    row = summary.axes[summary.spatial[-1]].extent * traffic.target.dtype.size
    if summary.reducing and row >= PAGE and traffic.intensity < _INTENSITY / 5:
        wanted = False
    if not builder.decisions.wants(f"{stage.name}.blocks", wanted):
        return None
    return block_tiles(builder, stage.name, summary, traffic)


def _staged(builder: ScheduleBuilder, phase: Phase, loop: str) -> list[Phase]:
    """Has each tile computed in a local buffer, and gives the statements that then fill it."""
    target = phase.stages[-1].target.name
    for epilogue in phase.epilogues:
        builder.fuse_into(epilogue.name, loop)
    streaming.copy_out(builder, builder.do("cache_write", target, loop).statements[-1])
    return [Phase(builder.place(stage.name)[1].stage) for stage in phase.stages]


def _tile_loops(builder: ScheduleBuilder, group: Group, tiles: GroupTiles) -> Enclosure:
    """Brings the loops over the group's tiles to the outside of its root."""
    stage = group.root.stage
    around: list[str] = []
    for dim, size in tiles.sizes.items():
        (var,) = stage.indices[dim].variables
        if tiles.strip and dim == max(tiles.sizes):
            around += builder.split(var.name, tiles.strip)
        else:
            around.append(var.name if size == 1 else builder.split(var.name, size)[0])
    inner = [loop.name for loop in builder.place(stage.name)[0] if loop.name not in around]
    builder.reorder(stage.name, [*around, *inner])
    for name in around[: tiles.parallel]:
        builder.do("parallel", name)
    local = {
        buffer: tiles.extents(builder, buffer, group.footprints[buffer]) for buffer in group.members
    }
    return Enclosure(tuple(around), tiles.parallel, local, sliding=bool(tiles.strip))

"""The schedule space: a function from a program and named decisions to scheduling steps."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tcsched.autoschedule import fusion
from tcsched.autoschedule.accesses import AccessSummary, describe
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu import streaming
from tcsched.autoschedule.cpu.blocks import block_tiles, reused_axes
from tcsched.autoschedule.cpu.group_tiles import GroupTiles, group_tiles
from tcsched.autoschedule.cpu.prefetching import prefetch_operands, prefetch_tiles
from tcsched.autoschedule.cpu.scatters import share_scatters
from tcsched.autoschedule.cpu.statements import schedule_statement
from tcsched.autoschedule.cpu.tiled import Setting
from tcsched.autoschedule.cpu.traffic import Traffic, traffic_of
from tcsched.autoschedule.cpu.unrolling import limit_unrolling
from tcsched.autoschedule.fusion import Group, Phase, reads_of
from tcsched.autoschedule.inlining import inline
from tcsched.codegen.llvm.borders import step_of
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.summary import writing
from tcsched.expr.tree import leaves
from tcsched.loopnest.edit import Refusal, new_stage_name
from tcsched.lower.prefetch import PAGE, is_gather

_INTENSITY = 1.0  # up to which a statement is cut into blocks for memory's sake


def schedule_program(draft: ScheduleBuilder, *, fuse: bool = True) -> None:
    """Consumers are scheduled before their producers, whose regions then follow from them."""
    start = draft.tree
    inline(draft)
    shared = share_scatters(draft)
    for group, members in fusion.groups(draft, fuse=fuse):
        root, traffic = group.root, traffic_of(draft, group)
        streamed = streaming.wants_streaming(draft, root, traffic)
        if group.members:
            tiles: GroupTiles | None = group_tiles(draft, group, is_far=traffic.past_l2)
        elif root.stage.name in shared:
            tiles = GroupTiles({0: 1}, parallel=1)
        else:
            tiles = _blocks(draft, root, traffic, streamed=streamed)
        setting = _tile_loops(draft, group, tiles) if tiles else Setting()
        phases = [root]
        if streamed and tiles and streaming.needs_copy(_band(draft, root, setting.around)):
            with suppress(Refusal):
                phases = _staged(draft, root, setting.around[-1])
        for phase in reversed(phases):
            _schedule(draft, phase, setting)
        for buffer in group.members:
            draft.do("compute_at", buffer.name, setting.around[-1])
            for phase in reversed(members):
                if phase.stage.target == buffer:
                    _schedule(draft, phase, _by_rows(draft, phase, setting))
        for buffer in group.members if setting.sliding else ():
            if not _starts_late(draft, buffer, setting.around):
                draft.do("store_at", buffer.name, setting.around[-2])
        if streamed:
            streaming.stream(draft, traffic.target)
        if tiles:
            prefetch_tiles(draft, root.stage.name, setting.around[-1], traffic)
        else:
            prefetch_operands(draft, root.stage.name, traffic)
    limit_unrolling(draft, start)


def _schedule(draft: ScheduleBuilder, phase: Phase, setting: Setting) -> None:
    schedule_statement(draft, phase.stage, phase.epilogues, setting)


def _by_rows(draft: ScheduleBuilder, phase: Phase, setting: Setting) -> Setting:
    """A sliding producer computes one new row at a time, so its rows can form no register tile."""
    if not setting.sliding:
        return setting
    path, leaf = draft.place(phase.stage.name)
    slid = next(loop.var for loop in path if loop.name == setting.around[-1])
    moving = {
        var for index in leaf.write.indices if slid in index.variables for var in index.variables
    }
    inner = [loop for loop in path if loop.name not in setting.around]
    rows = [loop.name for loop in inner if loop.var in moving]
    draft.reorder(leaf.stage.name, [*rows, *(x.name for x in inner if x.name not in rows)])
    return replace(setting, around=(*setting.around, *rows))


def _starts_late(draft: ScheduleBuilder, buffer: Buffer, around: Sequence[str]) -> bool:
    """Whether nothing of a producer is needed at first, so that its ring would never be filled."""
    outer, slid = set(map(Var, around)), Var(around[-1])
    return any(
        (step_of(test, slid) or 0) > 0 and test.variables <= outer | set(draft.tree.sizes)
        for _, leaf in leaves(writing(draft.tree.body, buffer))
        for test in leaf.guard
        if leaf.stage.target == buffer
    )


def _band(draft: ScheduleBuilder, phase: Phase, around: Sequence[str] = ()) -> AccessSummary:
    path, leaf = draft.place(phase.stage.name)
    return describe(draft, leaf, [loop for loop in path if loop.name not in around], {})


def _blocks(
    draft: ScheduleBuilder, phase: Phase, traffic: Traffic, *, streamed: bool
) -> GroupTiles | None:
    """Blocks for a statement that writes much, and not in one plain stream."""
    stage = phase.stage
    gathers = any(map(is_gather, reads_of(stage)))
    if stage.is_scatter or gathers or traffic.written < 1 / 16 or traffic.intensity > 4:
        return None
    band = _band(draft, phase)
    if streaming.writes_lines(band) or not band.spatial:
        return None
    if traffic.intensity > _INTENSITY / 2 and reused_axes(band, traffic):
        return None  # it needs the cost model's blocks more
    wanted = streamed or (traffic.past_l3 and traffic.intensity < _INTENSITY)
    # A bare sum of long rows is several plain streams already.
    row = band.axes[band.spatial[-1]].extent * traffic.target.dtype.size
    if band.reducing and row >= PAGE and traffic.intensity < _INTENSITY / 5:
        wanted = False
    if not draft.decisions.pick(f"{stage.name}.blocks", (False, True), wanted):
        return None
    return block_tiles(draft, stage.name, band, traffic)


def _staged(draft: ScheduleBuilder, phase: Phase, loop: str) -> list[Phase]:
    """Has each tile computed in a local buffer, and gives the statements that then fill it."""
    target = phase.stages[-1].target.name
    for epilogue in phase.epilogues:
        draft.fuse_into(epilogue.name, loop)
    copy = new_stage_name(draft.tree, target)
    draft.do("cache_write", target, loop)
    streaming.copy_out(draft, copy)
    return [Phase(draft.place(stage.name)[1].stage) for stage in phase.stages]


def _tile_loops(draft: ScheduleBuilder, group: Group, tiles: GroupTiles) -> Setting:
    """Brings the loops over the group's tiles to the outside of its root."""
    stage = group.root.stage
    around: list[str] = []
    for dim, size in tiles.sizes.items():
        (var,) = stage.indices[dim].variables
        if tiles.strip and dim == max(tiles.sizes):
            around += draft.split(var.name, tiles.strip)
        else:
            around.append(var.name if size == 1 else draft.split(var.name, size)[0])
    inner = [loop.name for loop in draft.place(stage.name)[0] if loop.name not in around]
    draft.reorder(stage.name, [*around, *inner])
    for name in around[: tiles.parallel]:
        draft.do("parallel", name)
    local = {buffer: tiles.extents(draft, buffer, group.reach[buffer]) for buffer in group.members}
    return Setting(tuple(around), tiles.parallel, local, sliding=bool(tiles.strip))

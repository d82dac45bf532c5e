"""The schedule space: a function from a program and named decisions to scheduling steps."""

from __future__ import annotations

from tcsched.tune import fusion
from tcsched.tune.draft import Draft
from tcsched.tune.fusion import Group, Phase
from tcsched.tune.group_tiles import group_tiles
from tcsched.tune.inlining import inline
from tcsched.tune.statements import schedule_statement
from tcsched.tune.tiled import Setting


def schedule_program(draft: Draft, *, fuse: bool = True) -> None:
    """Consumers are scheduled before their producers, whose regions then follow from them."""
    inline(draft)
    for group, members in fusion.groups(draft, fuse=fuse):
        setting = _tile_loops(draft, group) if group.members else Setting()
        _schedule(draft, group.root, setting)
        for buffer in group.members:
            draft.do("compute_at", buffer.name, setting.around[-1])
            for phase in reversed(members):
                if phase.stage.target == buffer:
                    _schedule(draft, phase, setting)
        for buffer in group.members if setting.sliding else ():
            draft.do("store_at", buffer.name, setting.around[-2])


def _schedule(draft: Draft, phase: Phase, setting: Setting) -> None:
    schedule_statement(draft, phase.stage, phase.epilogues, setting)


def _tile_loops(draft: Draft, group: Group) -> Setting:
    """Brings the loops over the group's tiles to the outside of its root."""
    stage = group.root.stage
    tiles = group_tiles(draft, group)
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

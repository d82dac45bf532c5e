"""Schedules one statement, with the pointwise updates that follow it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache

from tcsched.autoschedule.accesses import AccessSummary, merged
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu import tiling
from tcsched.autoschedule.cpu.cost import Model
from tcsched.autoschedule.cpu.register_tile import Tiling
from tcsched.autoschedule.cpu.tiled import Setting, TiledNest
from tcsched.autoschedule.padded import padded_band
from tcsched.expr.stage import Stage
from tcsched.hardware.host import Machine


def schedule_statement(
    draft: ScheduleBuilder, stage: Stage, epilogues: Sequence[Stage], setting: Setting
) -> None:
    path, leaf = draft.place(stage.name)
    if loops := [loop for loop in path if loop.name not in setting.around]:
        band = padded_band(draft, leaf, loops, setting.local)
        model, chosen = _choose(draft, stage.name, band, setting)
        if TiledNest(draft, stage, model, chosen, setting).build(epilogues):
            return
    for epilogue in epilogues:
        if setting.around:
            draft.fuse_into(epilogue.name, setting.around[-1])
        schedule_statement(draft, epilogue, (), setting)


def _bands(band: AccessSummary) -> list[AccessSummary]:
    """The band as it is, and with its innermost axes fused where that gives longer vectors."""
    found = [band]
    for reduces in (True, False):
        current = found[-1]
        while len(order := current.reducing if reduces else current.spatial) > 1:
            inner = current.axes[order[-1]].extent
            wide = inner >= 1024 or (not reduces and inner % 16 == 0 and inner >= 64)
            if band.scatter or wide or order[-2] + 1 != order[-1]:
                break
            if (longer := merged(current, order[-2], order[-1])) is None:
                break
            current = longer
        if current is not found[-1]:
            found.append(current)
    return found


def _choose(
    draft: ScheduleBuilder, stage: str, band: AccessSummary, setting: Setting
) -> tuple[Model, Tiling]:
    threads = 1 if setting.around else draft.machine.threads
    path, leaf = draft.place(stage)
    trips = [max(draft.estimate(x.extent), 1) for x in path if x.name in setting.around]
    serves = {
        n: math.prod(trips[setting.pack_depth(leaf, operand) :])
        for n, operand in enumerate(band.operands)
    }
    options = _tiles(band, draft.machine, threads, tuple(serves.items()))
    best = min(options, key=lambda key: options[key][0])
    cost, model, option = options[draft.decisions.pick(f"{stage}.tile", options, best)]
    if cost == math.inf:
        option = tiling.descend(model, option)[1]
    return model, tiling.adjusted(model, option, draft.decisions, stage)


@lru_cache(maxsize=64)
def _tiles(
    band: AccessSummary, machine: Machine, threads: int, serves: tuple[tuple[int, int], ...]
) -> dict[Hashable, tuple[float, Model, Tiling]]:
    options: dict[Hashable, tuple[float, Model, Tiling]] = {}
    for variant in _bands(band):
        model = Model(variant, machine, threads, dict(serves))
        for cost, option in tiling.candidates(model):
            axes = [*option.unrolled, *([] if option.vector is None else [option.vector])]
            key = tuple((variant.axes[n].label, option.tile[n]) for n in axes), len(variant.axes)
            if key not in options or cost < math.inf:
                # Fewer, longer loops win a tie.
                options[key] = cost * (1 + 0.01 * len(variant.axes)), model, option
    return options

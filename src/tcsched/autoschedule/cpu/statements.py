"""Schedules one statement, with the pointwise updates that follow it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from tcsched.autoschedule.accesses import AccessSummary, merged
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu import tiling
from tcsched.autoschedule.cpu.cost import TilingModel
from tcsched.autoschedule.cpu.register_tile import Tiling
from tcsched.autoschedule.cpu.tiled import Enclosure, TiledNest
from tcsched.autoschedule.padded import padded_summary
from tcsched.expr.stage import Stage
from tcsched.hardware.host import Machine
from tcsched.support.memo import bounded_cache


def schedule_statement(
    builder: ScheduleBuilder, stage: Stage, epilogues: Sequence[Stage], enclosure: Enclosure
) -> None:
    path, leaf = builder.place(stage.name)
    if loops := [loop for loop in path if loop.name not in enclosure.around]:
        summary = padded_summary(builder, leaf, loops, enclosure.local)
        model, chosen = _choose(builder, stage.name, summary, enclosure)
        if TiledNest(builder, stage, model, chosen, enclosure).build(epilogues):
            return
    for epilogue in epilogues:
        if enclosure.around:
            builder.fuse_into(epilogue.name, enclosure.around[-1])
        schedule_statement(builder, epilogue, (), enclosure)


def _fused_variants(summary: AccessSummary) -> list[AccessSummary]:
    """The summary as it is, and with its innermost axes fused where that gives longer vectors."""
    found = [summary]
    for reduces in (True, False):
        current = found[-1]
        while len(order := current.reducing if reduces else current.spatial) > 1:
            inner = current.axes[order[-1]].extent
            wide = inner >= 1024 or (not reduces and inner % 16 == 0 and inner >= 64)
            if summary.scatter or wide or order[-2] + 1 != order[-1]:
                break
            if (longer := merged(current, order[-2], order[-1])) is None:
                break
            current = longer
        if current is not found[-1]:
            found.append(current)
    return found


def _choose(
    builder: ScheduleBuilder, stage: str, summary: AccessSummary, enclosure: Enclosure
) -> tuple[TilingModel, Tiling]:
    threads = 1 if enclosure.around else builder.machine.threads
    path, leaf = builder.place(stage)
    trips = [max(builder.estimate(x.extent), 1) for x in path if x.name in enclosure.around]
    serves = {
        n: math.prod(trips[enclosure.pack_depth(leaf, operand) :])
        for n, operand in enumerate(summary.operands)
    }
    options = _tiles(summary, builder.machine, threads, tuple(serves.items()))
    best = min(options, key=lambda key: options[key][0])
    cost, model, option = options[builder.decisions.pick(f"{stage}.tile", options, best)]
    if cost == math.inf:
        option = tiling.descend(model, option)[1]
    return model, tiling.adjusted(model, option, builder.decisions, stage)


@bounded_cache(64)
def _tiles(
    summary: AccessSummary, machine: Machine, threads: int, serves: tuple[tuple[int, int], ...]
) -> dict[Hashable, tuple[float, TilingModel, Tiling]]:
    options: dict[Hashable, tuple[float, TilingModel, Tiling]] = {}
    for variant in _fused_variants(summary):
        model = TilingModel(variant, machine, threads, dict(serves))
        for cost, option in tiling.candidates(model):
            axes = [*option.unrolled, *([] if option.vector is None else [option.vector])]
            key = tuple((variant.axes[n].label, option.tile[n]) for n in axes), len(variant.axes)
            if key not in options or cost < math.inf:
                # Fewer, longer loops win a tie.
                options[key] = cost * (1 + 0.01 * len(variant.axes)), model, option
    return options

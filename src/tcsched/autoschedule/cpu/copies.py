"""Schedules for the small nests that primitives add: packing, epilogues and writing back."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu.cost import FORK_CYCLES
from tcsched.autoschedule.summation import add_levels, block_loops, is_unbounded
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.lookup import facts_at
from tcsched.expr.nodes import Load, Var
from tcsched.expr.stage import short_name
from tcsched.expr.tree import Loop, Path
from tcsched.lower.flatten import offset
from tcsched.lower.storage import localized


def _own_loops(builder: ScheduleBuilder, stage: str) -> list[Loop]:
    return [loop for loop in builder.place(stage)[0] if loop.owner == stage]


def _label(loop: str) -> str:
    """A loop that a step copies keeps its label, but for underscores that make its name unique."""
    return short_name(Var(loop)).rstrip("_")


def _strides(builder: ScheduleBuilder, path: Path, access: Load) -> dict[str, int | None]:
    """How many elements each loop moves an access, in the storage that it really uses."""
    scopes = [builder.tree.storages, *(loop.storages for loop in path)]
    storages = {w.buffer: w for scope in scopes for w in scope}
    stored = localized(access, storages, facts_at(builder.tree, path))
    assert isinstance(stored, Load)
    place = offset(stored.buffer, stored.indices)
    found = {}
    for loop in path:
        step = coefficient(place, loop.var)
        found[loop.name] = None if step is None else abs(step)
    return found


def finish_tile(builder: ScheduleBuilder, stage: str, tile: Sequence[str]) -> None:
    """Unrolls a statement's copy of the register tile, with vectors along its target's memory.

    `tile` names the loops that those were copied from.
    """
    path, leaf = builder.place(stage)
    strides = _strides(builder, path, leaf.write)
    copied = set(map(_label, tile))
    loops = [loop for loop in _own_loops(builder, stage) if _label(loop.name) in copied]
    if not loops:
        return
    along = [x for x in loops if strides[x.name] == 1 and x.extent != arith.ONE]
    vector = (along or loops)[-1]
    if leaf.stage.reducer and vector.var not in leaf.write.variables:
        return
    others = [loop.name for loop in loops if loop is not vector]
    builder.reorder(stage, [*others, vector.name])
    # Unrolling pays only where the values are still in registers, or are transposed there.
    if len(loops) == len(_own_loops(builder, stage)) or vector is not loops[-1]:
        for name in others:
            builder.do("unroll", name)
    builder.do("vectorize", vector.name)


def block_total(builder: ScheduleBuilder, stage: str, tile: Sequence[str]) -> None:
    """Gives levels to the statement that adds up the parts of a sum, if there may be many."""
    leaf = builder.place(stage)[1]
    loops = _own_loops(builder, stage)
    parts = [loop.name for loop in loops if loop.var not in leaf.write.variables]
    if is_unbounded(builder, stage, parts):
        builder.do("widen", stage)
        return
    terms, sums = block_loops(builder, stage, parts)
    if sums:
        copied = set(map(_label, tile))
        others = [loop.name for loop in loops if loop.name not in parts]
        inside = [name for name in others if _label(name) in copied]
        builder.reorder(stage, [*(name for name in others if name not in inside), *terms, *inside])
    add_levels(builder, stage, sums)


def finish_pack(builder: ScheduleBuilder, stage: str, *, threads: bool, group: int) -> None:
    """Reads the source in the order of its memory, and transposes in registers where it must.

    The copy interleaves `group` rows, if one instruction takes that many steps.
    """
    path, leaf = builder.place(stage)
    loops = [loop for loop in _own_loops(builder, stage) if loop.extent != arith.ONE]
    if not loops or not leaf.reads:
        return
    source = _strides(builder, path, leaf.reads[0])
    sizes = {loop.name: builder.estimate(loop.extent) for loop in loops}
    *names, vector = (loop.name for loop in loops)
    inside, interleaved = [], 1
    if arith.constant(loops[-1].extent) in (2, group) and names:
        inside, interleaved, vector = [vector], sizes[vector], names.pop()
    names.sort(key=lambda name: -(source[name] or math.inf))
    element = leaf.reads[0].dtype.widened.size
    unrolled = []
    transposed = source[vector] != 1 and names and source[names[-1]] in (1, interleaved)
    if transposed and (height := min(16 // element // interleaved, sizes[names[-1]])) > 1:
        names[-1], rows = builder.split(names[-1], height)
        unrolled = [rows]
        if sizes[vector] > 64:
            lanes = builder.machine.target.vector_bytes // element
            outer, vector = builder.split(vector, lanes)
            names.insert(-1, outer)
    builder.reorder(stage, [*names, *unrolled, vector, *inside])
    for name in (*unrolled, *inside):
        builder.do("unroll", name)
    builder.do("vectorize", vector)
    elements = builder.count(loop.extent for loop in loops)
    if threads and names and elements > 4 * FORK_CYCLES and builder.machine.threads > 1:
        builder.do("parallel", names[0])

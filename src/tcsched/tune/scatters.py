"""Gives a scatter copies of its target: some for each thread, and in double for a long sum."""

from __future__ import annotations

from collections.abc import Sequence

from tcsched.expr import arith
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Loop
from tcsched.expr.types import FLOAT32
from tcsched.loopnest.edit import new_tensor_name, stages_of
from tcsched.loopnest.limits import MAX_FACTOR
from tcsched.loopnest.prefetch import PAGE
from tcsched.tune.chains import MAX_CHAIN
from tcsched.tune.cost import FORK_CYCLES
from tcsched.tune.draft import Draft, ceil_div
from tcsched.tune.fusion import points

_UPDATES = 8  # of each element of a copy, on average, for the copy to be worth its filling
_CROWDED = MAX_CHAIN // 8  # the same, at which a busy element is likely to get too many
_SMALL = 8192  # elements
_STALL = 1 << 24  # terms, after which a float32 sum of equal ones stops growing
_TASK = 16 * FORK_CYCLES  # points


def share_scatters(draft: Draft) -> set[str]:
    """Gives the new statements whose threads each take copies: their target's first dimension."""
    shared = set()
    for stage in stages_of(draft.tree):
        if not (stage.is_scatter and stage.reducer):
            continue
        path, leaf = draft.place(stage.name)
        if not (terms := [loop for loop in path if loop.var not in leaf.write.indices]):
            continue
        doubles = _needs_doubles(draft, stage, terms)
        longest = max(terms, key=lambda loop: draft.estimate(loop.extent))
        extent, count = draft.estimate(longest.extent), 1
        # Threads can as well share a plain subscript, unless that would cut the target's rows.
        rows = draft.count(x.extent for x in path if x.var in leaf.write.indices[:-1])
        exact = all(arith.constant(axis.extent) for axis in stage.axes)
        if exact and rows < draft.machine.threads:
            count = _copies(draft, stage, 8 if doubles else stage.target.dtype.size)
        if count > 1:
            count = min(draft.decisions.pick(f"{stage.name}.copies", (1, 2 * count), count), extent)
        if count > 1:
            shared.add(new_tensor_name(draft.tree, f"{stage.target.name}_partial"))
        if count > 1 or doubles:
            share = ceil_div(extent, count) if arith.constant(longest.extent) else MAX_FACTOR
            options = {"dtype": "double"} if doubles else {}
            draft.do("rfactor", draft.split(longest.name, share)[0], separate=True, **options)
    return shared


def _needs_doubles(draft: Draft, stage: Stage, terms: Sequence[Loop]) -> bool:
    """Whether a float32 sum may be too long for one element, and doubles are worth their cost.

    A computed subscript may send every term to one element. To guard against that is free for a
    small target, and would make a sparse scatter into a large one several times slower.
    """
    exact = all(arith.constant(loop.extent) is not None for loop in terms)
    count = draft.count(loop.extent for loop in terms) if exact else None
    is_long = count is None or count > MAX_CHAIN
    if stage.reducer != "+" or stage.target.dtype is not FLOAT32 or not is_long:
        return False
    size = max(draft.count(stage.target.shape), 1)
    updates = points(draft, stage) / size
    if not any(map(loads, stage.indices)):
        return updates > MAX_CHAIN
    if size <= _SMALL or (count or 0) > _STALL:
        return updates >= _UPDATES
    if count is None and len(terms) == len(stage.axes):
        # With no rows, an update costs as much in either type. The target is filled anyway.
        return sum(other.target == stage.target for other in stages_of(draft.tree)) > 1
    return updates >= _CROWDED


def _copies(draft: Draft, stage: Stage, element: int) -> int:
    count = max(draft.count(stage.target.shape), 1)
    # Threads that write one page fight over its lines, so each takes several copies in turn.
    each = 1 if count * element >= 16 * PAGE else 1 + ceil_div(PAGE, count * element)
    least = max(_UPDATES * each * count, _TASK)
    threads = min(draft.machine.threads, points(draft, stage) // least)
    return threads * each if threads > 1 else 1

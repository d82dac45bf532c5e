"""Shares a scatter into a small tensor among threads, each of which fills copies of its own."""

from __future__ import annotations

from tcsched.expr import arith
from tcsched.expr.stage import Stage
from tcsched.loopnest.edit import new_tensor_name, stages_of
from tcsched.loopnest.prefetch import PAGE
from tcsched.tune.cost import FORK_CYCLES
from tcsched.tune.draft import Draft, ceil_div
from tcsched.tune.fusion import points

_UPDATES = 8  # of each element of a copy, on average, for the copy to be worth its filling
_TASK = 16 * FORK_CYCLES  # points


def share_scatters(draft: Draft) -> set[str]:
    """Gives the new statements. The first dimension of each one's target counts the copies."""
    made = set()
    for stage in stages_of(draft.tree):
        exact = all(arith.constant(axis.extent) for axis in stage.axes)
        if not (stage.is_scatter and stage.reducer and exact):
            continue
        path, leaf = draft.place(stage.name)
        terms = [loop for loop in path if loop.var not in leaf.write.indices]
        # Threads can as well share a plain subscript, unless that would cut the target's rows.
        rows = arith.product(x.extent for x in path if x.var in leaf.write.indices[:-1])
        if not terms or draft.estimate(rows) >= draft.machine.threads:
            continue
        if (count := _copies(draft, stage)) > 1:
            count = draft.decisions.pick(f"{stage.name}.copies", (1, 2 * count), count)
        longest = max(terms, key=lambda loop: draft.estimate(loop.extent))
        if min(count, extent := draft.estimate(longest.extent)) > 1:
            made.add(new_tensor_name(draft.tree, f"{stage.target.name}_partial"))
            draft.do(
                "rfactor", draft.split(longest.name, ceil_div(extent, count))[0], separate=True
            )
    return made


def _copies(draft: Draft, stage: Stage) -> int:
    machine, size = draft.machine, max(draft.bytes_of(stage.target), 1)
    # Threads that write one page fight over its lines, so each takes several copies in turn.
    each = 1 if size >= 16 * PAGE else 1 + ceil_div(PAGE, size)
    least = max(_UPDATES * each * size // stage.target.dtype.size, _TASK)
    threads = min(machine.threads, points(draft, stage) // least)
    return threads * each if threads > 1 else 1

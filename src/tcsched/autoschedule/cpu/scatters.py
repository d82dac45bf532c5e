"""Privatization: gives a scatter copies of its target, so that threads can share its terms.

for i: H[X[i]] += 1        parallel for t: for i in share t: H_partial[t, X[i]] += 1
                           for b, t: H[b] += H_partial[t, b]
"""

from __future__ import annotations

from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.autoschedule.cpu.cost import FORK_CYCLES
from tcsched.autoschedule.dataflow import points
from tcsched.expr import arith
from tcsched.expr.lookup import stages_of
from tcsched.expr.stage import Stage
from tcsched.hardware.cpu import PAGE

_UPDATES = 8  # a copy is worth filling if each element gets this many updates, on average
_TASK = 16 * FORK_CYCLES  # the fewest points that are worth a thread


def share_scatters(builder: ScheduleBuilder) -> set[str]:
    """Gives the new statements. The first dimension of a scatter's new target counts its copies."""
    shared = set()
    for stage in stages_of(builder.tree):
        if not (stage.is_scatter and stage.reducer):
            continue
        path, leaf = builder.place(stage.name)
        if not (terms := [loop for loop in path if loop.var not in leaf.write.indices]):
            continue
        longest = max(terms, key=lambda loop: builder.estimate(loop.extent))
        extent, count = builder.estimate(longest.extent), 1
        # Threads can as well share a plain subscript, unless that would cut the target's rows.
        rows = builder.count(x.extent for x in path if x.var in leaf.write.indices[:-1])
        exact = all(arith.constant(axis.extent) for axis in stage.axes)
        if exact and rows < builder.machine.threads:
            count = _copies(builder, stage)
        if count > 1:
            count = min(
                builder.decisions.pick(f"{stage.name}.copies", (1, 2 * count), count), extent
            )
        if count > 1:
            copies = builder.split(longest.name, ceil_div(extent, count))[0]
            shared.update(builder.do("rfactor", copies, separate=True).statements)
    return shared


def _copies(builder: ScheduleBuilder, stage: Stage) -> int:
    count, element = max(builder.count(stage.target.shape), 1), stage.target.dtype.size
    # Threads that write one page fight over its lines, so each takes several copies in turn.
    each = 1 if count * element >= 16 * PAGE else 1 + ceil_div(PAGE, count * element)
    least = max(_UPDATES * each * count, _TASK)
    threads = min(builder.machine.threads, points(builder, stage) // least)
    return threads * each if threads > 1 else 1

"""Decides what is asked of memory early: the rows of a gather, and a group's next tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcsched.autoschedule.accesses import work_of
from tcsched.autoschedule.builder import ScheduleBuilder, ceil_div
from tcsched.autoschedule.cpu.register_tile import Tiling
from tcsched.autoschedule.cpu.traffic import Traffic
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Loop, Path, leaves
from tcsched.loopnest.edit import find_loop
from tcsched.lower.prefetch import can_prefetch, fresh_box, is_gather, runs_of, touching

_IN_FLIGHT = 4096  # bytes that are asked for before the first of them is needed
_BURST = 256  # bytes that are asked for at once
_INTENSITY = 4.0  # with more arithmetic than this for its traffic, a statement gains nothing


def prefetch(builder: ScheduleBuilder, stage: str, tiling: Tiling, loops: Sequence[str]) -> None:
    """Prefetches the rows of a gather or a scatter, at the first of `loops` that picks a row."""
    path, leaf = builder.place(stage)
    lanes = {loop.name for loop in path if loop.kind == "vector"}
    accesses = [*leaf.reads, leaf.write]
    for access in accesses:
        buffer, decision = access.buffer, f"{stage}.prefetch.{access.buffer.name}"
        large = (
            buffer in (*builder.tree.inputs, leaf.write.buffer)
            and builder.bytes_of(buffer) > builder.machine.l2
        )
        if not large or sum(read.buffer == buffer for read in accesses) > 1:
            continue
        used = {var.name for load in loads(access)[1:] for var in load.variables}
        moving = [name for name in loops if name in used]
        if moving and not lanes & used and can_prefetch(builder.tree, access):
            row = max(math.prod(tiling.tile) * buffer.dtype.size, builder.machine.line)
            # A scatter of single elements takes only a few cycles for each.
            most = 64 if access is leaf.write and math.prod(tiling.tile) == 1 else 32
            ahead = min(ceil_div(_IN_FLIGHT, row), most)
            options = (0, ceil_div(ahead, 4), ceil_div(ahead, 2), 2 * ahead, 4 * ahead)
            if ahead := builder.decisions.pick(decision, options, ahead):
                builder.do("prefetch", buffer.name, moving[0], ahead)


def prefetch_tiles(builder: ScheduleBuilder, stage: str, name: str, traffic: Traffic) -> None:
    """Spreads the requests for a later iteration of the loop `name` over its busiest statement.

    The hardware only follows a stream while it is being read, and each tile starts anew.
    """
    if not traffic.large:
        return
    path, loop = find_loop(builder.tree, name)[0]
    sizes = {b.name: size for b in traffic.large if (size := _fresh(builder, (*path, loop), b))}
    if not 0 < (total := sum(sizes.values())) <= builder.machine.l2:
        return
    pays = traffic.past_l2 and traffic.intensity < _INTENSITY and total <= builder.machine.l2 / 2
    near = ceil_div(_IN_FLIGHT, max(sizes.values()))
    ahead = builder.decisions.pick(f"{stage}.ahead", (0, near, 2 * near), near if pays else 0)
    for tensor, size in sizes.items() if ahead else ():
        _spread(builder, tensor, size, loop, ahead)


def prefetch_operands(builder: ScheduleBuilder, stage: str, traffic: Traffic) -> None:
    """Prefetches for a statement outside any group: each operand at the loop that suits it."""
    path, leaf = builder.place(stage)
    taken = {hint.tensor for loop in path for hint in loop.prefetches}
    if not leaf.stage.reduction_axes or traffic.intensity > 2 * _INTENSITY:
        return  # a plain stream needs no help
    for buffer in (buffer for buffer in traffic.large if buffer.name not in taken):
        sizes = ((n, _fresh(builder, path[:n], buffer)) for n in range(len(path) - 1, 0, -1))
        depth, size = next(((n, size) for n, size in sizes if size >= _IN_FLIGHT), (0, 0))
        if not 0 < size <= builder.machine.l2 / 4:
            continue
        box = fresh_box(
            builder.tree, path[:depth], touching(builder.tree, path[depth - 1], buffer.name)
        )
        # With little arithmetic, the rows of a register tile already keep memory busy.
        pays = traffic.past_l3 and 0.5 < traffic.intensity < _INTENSITY
        pays = pays and len(runs_of(buffer, box[1])) == 1
        if builder.decisions.wants(f"{stage}.ahead.{buffer.name}", pays):
            _spread(builder, buffer.name, size, path[depth - 1], 1)


def _fresh(builder: ScheduleBuilder, path: Path, buffer: Buffer) -> int:
    """The bytes of a box that each iteration of `path[-1]` is the first to touch, or else 0."""
    sites = touching(builder.tree, path[-1], buffer.name)
    if not sites or any(is_gather(site.access) for site in sites) or path[-1].extent == arith.ONE:
        return 0
    origin, extents = fresh_box(builder.tree, path, sites)
    moves = any(path[-1].var in start.variables for start in origin)
    if not moves or buffer.name in builder.tree.streamed:
        return 0
    return builder.count(extents) * buffer.dtype.size


def _spread(builder: ScheduleBuilder, tensor: str, size: int, loop: Loop, ahead: int) -> None:
    """Asks for `size` bytes in the statement that does most work, a few lines at a time.

    All tensors choose the same statement, since memory serves several streams faster than one.
    """
    most, host = 0.0, None
    in_registers = 2 * builder.machine.target.vector_bytes  # lanes: eight vectors of floats
    for path, leaf in leaves(loop.body):
        turns, hosts = 1, []
        for inner in path:
            turns *= (count := builder.estimate(inner.extent))
            if count > {"serial": 1, "vector": in_registers}.get(inner.kind, math.inf):
                hosts.append((inner.name, turns))
        work = turns * (work_of(leaf.stage.value, leaf.stage.reducer) + len(leaf.reads))
        work /= 2 if leaf.stage.target.name in builder.tree.streamed else 1
        # A sliding producer skips most of its iterations.
        slides = any(loop.var in c.variables and arith.slack(c) is None for c in leaf.guard)
        if hosts and work > most and not slides and not leaf.stage.is_init:
            most, host = work, next((x for x, n in hosts if size <= n * _BURST), hosts[-1][0])
    if host:
        builder.do("prefetch", tensor, loop.name, ahead, within=host)

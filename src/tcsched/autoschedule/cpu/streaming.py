"""Decides whether a large tensor is written past the caches, and lines its stores up for that."""

from __future__ import annotations

from tcsched.autoschedule.accesses import AccessSummary, merged
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu.traffic import Traffic
from tcsched.autoschedule.dataflow import Phase
from tcsched.autoschedule.footprint import footprint
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.lookup import stages_of
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.tree import Leaf, Loop, Path
from tcsched.hardware.cpu import LINE
from tcsched.lower.flatten import offset

_LONG = 1024  # bytes of a run in which the partial lines at its ends matter little
_INTENSITY = 2.0  # with more arithmetic than this for its traffic, streaming gains nothing


def wants_streaming(builder: ScheduleBuilder, phase: Phase, traffic: Traffic) -> bool:
    target, machine = traffic.target, builder.machine
    if target not in traffic.large or phase.stage.is_scatter:
        return False
    names = {stage.name for stage in phase.stages}
    first = builder.place(phase.stage.name)[0][:1]
    for stage in stages_of(builder.tree):
        if stage.target != target or stage.name in names:
            continue
        if not stage.is_init or builder.place(stage.name)[0][:1] != first:
            return False
    # A temporary is read again soon, and a result that is nearly all the traffic has L3 to itself.
    room = 1.5 if traffic.written > 2 / 3 else 0 if target in builder.tree.outputs else 0.5
    evicted = traffic.large[target] > room * machine.l3
    pays = traffic.past_l3 and traffic.written >= 1 / 8 and traffic.intensity < _INTENSITY
    # Arm cores switch to streaming by themselves when they see whole lines written.
    preferred = pays and evicted and machine.target.is_x86
    return builder.decisions.wants(f"{target.name}.stream", preferred)


def is_transposed(summary: AccessSummary) -> bool:
    """Whether a full-size operand is read with a long stride along the target's rows."""
    whole = [op for op in summary.operands[1:] if op.strides.keys() >= set(summary.spatial)]
    return any(abs(op.strides[n] or 0) > 4 for op in whole for n in summary.spatial[-1:])


def writes_lines(summary: AccessSummary) -> bool:
    """Whether the statement's own vector loop is likely to fill one line after another."""
    if summary.reducing or not summary.spatial or is_transposed(summary):
        return False
    size = summary.operands[0].buffer.dtype.size
    while (row := summary.axes[summary.spatial[-1]].extent * size) < _LONG and row % LINE:
        if len(summary.spatial) == 1 or (longer := merged(summary, *summary.spatial[-2:])) is None:
            return False
        summary = longer
    return True


def needs_copy(summary: AccessSummary) -> bool:
    """Whether a tile's stores would not fill whole lines, but those of a copy of it would."""
    run = footprint(summary.operands[0], summary.extents, LINE).run
    return run >= _LONG and not writes_lines(summary)


def copy_out(builder: ScheduleBuilder, stage: str) -> None:
    """Makes the statement that writes a block out as few and long vector loops as it can be."""
    loops = [x for x in builder.place(stage)[0] if x.owner == stage]
    steps = {loop.name: _step(builder, stage, loop) for loop in loops}
    loops.sort(key=lambda loop: -abs(steps[loop.name] or 0))
    builder.reorder(stage, [loop.name for loop in loops])
    run: list[str] = []
    length = 1
    for loop in reversed(loops):
        if run and steps[loop.name] != length:
            break
        run.insert(0, loop.name)
        length *= builder.estimate(loop.extent)
    if run:
        builder.do("vectorize", builder.fuse(*run))


def stream(builder: ScheduleBuilder, target: Buffer) -> None:
    """Streams the target, if its statements did come to write whole lines, and each only once."""
    stages = [stage for stage in stages_of(builder.tree) if stage.target == target]
    path, leaf = builder.place(stages[-1].name)
    if not path or path[-1].kind != "vector" or _step(builder, stages[-1].name, path[-1]) != 1:
        return
    if any(_has_passes(*builder.place(stage.name)) for stage in stages):
        return
    if any(x.kind == "unrolled" and x.var in leaf.write.variables for x in path):
        return  # memory takes lines slowly unless they follow one another
    size, run = leaf.write.dtype.size, builder.estimate(path[-1].extent)
    terms, start = arith.terms_of(offset(leaf.write.buffer, leaf.write.indices))
    jumps = [step for atom, step in terms.items() if atom != Var(path[-1].name)]
    if run * size >= _LONG or not any(n * size % LINE for n in (run, start, *jumps)):
        builder.do("stream", target.name)


def _has_passes(path: Path, leaf: Leaf) -> bool:
    """Whether a loop over terms lies outside one over elements, other than a register tile's."""
    real = [x for x in path if x.extent != arith.ONE and x.kind != "unrolled"]
    tiles = [x for x in real if x.kind != "vector" or (arith.constant(x.extent) or 0) > LINE]
    moves = [loop.var in leaf.write.variables for loop in tiles]
    return moves != sorted(moves, reverse=True)


def _step(builder: ScheduleBuilder, stage: str, loop: Loop) -> int | None:
    write = builder.place(stage)[1].write
    return coefficient(offset(write.buffer, write.indices), loop.var)

"""The simplest kernel for a statement: a thread for each element, which folds its own terms."""

from __future__ import annotations

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.gpu import steps
from tcsched.autoschedule.summation import add_levels, block_fused
from tcsched.expr.lookup import stages_of
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads


def schedule_plainly(builder: ScheduleBuilder) -> None:
    """Schedules each statement whose loops no step has touched, and leaves the others alone."""
    for stage in reversed(stages_of(builder.tree)):
        schedule_if_untouched(builder, stage)


def schedule_if_untouched(builder: ScheduleBuilder, stage: Stage) -> None:
    path = builder.place(stage.name)[0]
    plain = all(loop.kind == "serial" and not loop.storages for loop in path)
    if plain and [loop.var for loop in path] == [axis.var for axis in stage.axes]:
        schedule_statement(builder, stage)


def schedule_statement(
    builder: ScheduleBuilder, stage: Stage, threads: int = steps.THREADS
) -> None:
    terms = [axis.var.name for axis in stage.reduction_axes]
    elements = [axis.var.name for axis in stage.axes if axis.var.name not in terms]
    if stage.is_scatter:  # every term is an atomic update, so it may as well have a thread
        elements, terms = _in_reading_order(builder, stage), []
    builder.reorder(stage.name, [*elements, *terms])
    home = builder.fuse(*elements) if elements else None
    _, sums = block_fused(builder, stage, terms)
    if home and terms:
        steps.hold(builder, stage.target.name, home)
    add_levels(builder, stage.name, sums)
    if home:
        steps.launch(builder, home, threads)


def _in_reading_order(builder: ScheduleBuilder, stage: Stage) -> list[str]:
    """The axes, with the one along the largest operand's rows last."""
    largest = max(loads(stage), key=lambda load: builder.bytes_of(load.buffer), default=None)
    indices = () if largest is None else largest.indices
    places = {var: dim for dim, index in enumerate(indices) for var in index.variables}
    return [axis.var.name for axis in sorted(stage.axes, key=lambda a: places.get(a.var, -1))]

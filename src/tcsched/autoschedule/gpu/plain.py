"""The simplest kernel for a statement: a thread for each element, which folds its own terms."""

from __future__ import annotations

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.gpu import steps
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads
from tcsched.loopnest.edit import stages_of


def schedule_plainly(draft: ScheduleBuilder) -> None:
    """Schedules each statement whose loops no step has touched, and leaves the others alone."""
    for stage in reversed(stages_of(draft.tree)):
        schedule_if_untouched(draft, stage)


def schedule_if_untouched(draft: ScheduleBuilder, stage: Stage) -> None:
    path = draft.place(stage.name)[0]
    plain = all(loop.kind == "serial" and not loop.storages for loop in path)
    if plain and [loop.var for loop in path] == [axis.var for axis in stage.axes]:
        schedule_statement(draft, stage)


def schedule_statement(draft: ScheduleBuilder, stage: Stage, threads: int = steps.THREADS) -> None:
    terms = [axis.var.name for axis in stage.reduction_axes]
    elements = [axis.var.name for axis in stage.axes if axis.var.name not in terms]
    if stage.is_scatter:  # every term is an atomic update, so it may as well have a thread
        elements, terms = _in_reading_order(draft, stage), []
    draft.reorder(stage.name, [*elements, *terms])
    home = steps.joined(draft, elements) if elements else None
    _, sums = steps.short_chains(draft, stage, terms)
    if home and terms:
        steps.hold(draft, stage.target.name, home)
    steps.accumulate(draft, stage.name, sums)
    if home:
        steps.launch(draft, home, threads)


def _in_reading_order(draft: ScheduleBuilder, stage: Stage) -> list[str]:
    """The axes, with the one along the largest operand's rows last."""
    largest = max(loads(stage), key=lambda load: draft.bytes_of(load.buffer), default=None)
    indices = () if largest is None else largest.indices
    places = {var: dim for dim, index in enumerate(indices) for var in index.variables}
    return [axis.var.name for axis in sorted(stage.axes, key=lambda a: places.get(a.var, -1))]

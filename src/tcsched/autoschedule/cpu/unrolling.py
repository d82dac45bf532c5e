"""Takes back `unroll` steps until the CPU accepts the tree. Nothing else depends on them."""

from __future__ import annotations

from dataclasses import replace

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.expr.tree import Item, Tree, loops
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step
from tcsched.loopnest.size import check_size_on_cpu


def limit_unrolling(builder: ScheduleBuilder) -> None:
    while _is_too_large(builder.tree, builder.tree.body):
        steps = [step for step, _ in builder.history]
        if (outermost := _step_to_drop(builder.tree, steps)) is None:
            return
        builder.rewind(0)
        for step in steps:
            if step != outermost:
                builder.do(step.name, *step.args, **dict(step.options))


def _step_to_drop(tree: Tree, steps: list[Step]) -> Step | None:
    for _, loop in loops(tree.body):
        if loop.kind in ("unrolled", "vector") and _is_too_large(tree, (loop,)):
            unrolls = (Step("unroll", (inner.name,)) for _, inner in loops((loop,)))
            return next((step for step in unrolls if step in steps), None)
    return None


def _is_too_large(tree: Tree, body: tuple[Item, ...]) -> bool:
    try:
        check_size_on_cpu(replace(tree, body=body))
    except Refusal:
        return True
    return False

"""The `fix` of a refusal. It proposes a call only after trying that the call is accepted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product

from tcsched.bounds.effort import TooHard
from tcsched.expr import arith
from tcsched.expr.nodes import Var
from tcsched.expr.stage import loop_var, short_name
from tcsched.expr.tree import Tree, leaves
from tcsched.loopnest.edit import Outcome, find_loop
from tcsched.loopnest.history import Trace, take
from tcsched.loopnest.primitives.loops import split_names
from tcsched.loopnest.refusal import Proposal, Refusal
from tcsched.loopnest.schedule import Step
from tcsched.loopnest.steps import PRIMITIVES

_MAX_TRIALS = 4
_COPIES = 8  # of a scatter's target, in the steps that are proposed

_GENERAL = {
    "race": "keep the loop serial, or use one whose iterations write different elements.",
    "vector": "keep the loop serial, or use one whose iterations write different elements.",
    "ring": "leave out store_at, or store the tensor at a loop further in.",
    "unsupported": "take this step before fusing loops whose extents are symbolic.",
}


def fix_for(trace: Trace, step: Step, refusal: Refusal) -> str:
    """A refusal's own `fix` if it holds, or one for what the verifier found; else empty."""
    tree = trace.tree

    def after(*steps: Step) -> Tree | None:
        longer = trace
        try:
            for other in steps:
                longer = take(longer, other)
        except (Refusal, TooHard):
            return None
        return longer.tree

    def works(*steps: Step) -> bool:
        return after(*steps) is not None

    if refusal.violation is None:
        trials = (steps for x in refusal.proposals for steps in _expansions(tree, step, x))
        holds = any(works(*steps) for steps in islice(trials, 2 * _MAX_TRIALS))
        return refusal.fix if holds or not refusal.proposals else ""
    kind, tensor = refusal.violation.kind, refusal.violation.tensor
    if kind in ("race", "vector", "ring") and any(
        other.name == "store_at" and other.args[:1] == (tensor,)
        for other in (step, *(earlier for earlier, _ in trace.entries))
    ):
        return (
            f"a window slides only along serial loops, so store {tensor!r} at the parallel or "
            "vector loop, or inside it; split a loop to have both."
            if kind != "ring" or step.name in ("parallel", "vectorize")
            else _GENERAL[kind]
        )

    others = [*islice(_at_other_loops(tree, step), _MAX_TRIALS), *_converse(tree, step, tensor)]
    fixes = [f"use {other}" for other in islice(filter(works, others), 1)]
    if step.name in ("parallel", "vectorize") and works(first := Step("rfactor", step.args), step):
        fixes.append(f"call {first} first to get private partial results")
    elif step.name == "parallel" and (steps := _copies_for_threads(tree, step.args[0], after)):
        calls = ", then ".join(map(str, steps))
        fixes.append(f"give the threads copies of the target: {calls}")
    return ", or ".join(fixes) + "." if fixes else _GENERAL.get(kind, "")


def _expansions(tree: Tree, refused: Step, proposal: Proposal) -> Iterator[list[Step]]:
    """The sequences of steps that a proposal stands for."""
    choices = []
    for item in proposal:
        if not isinstance(item, Step):
            options = {**dict(refused.options), **item}
            kept = tuple(pair for pair in options.items() if pair[1] is not None)
            choices.append([replace(refused, options=kept)])
        elif item.args[-1] is ...:
            paths = (
                path
                for path, leaf in leaves(tree.body)
                if leaf.stage.target.name != item.args[0]
                and any(read.buffer.name == item.args[0] for read in leaf.reads)
            )
            names = dict.fromkeys(loop.name for path in paths for loop in path)
            choices.append([replace(item, args=(*item.args[:-1], name)) for name in names])
        else:
            choices.append([item])
    return map(list, product(*choices))


def _copies_for_threads(tree: Tree, loop: str, after: Callable[..., Tree | None]) -> list[Step]:
    """The steps that share a scatter's loop among a few threads, if they are accepted."""
    if not (extent := arith.constant(find_loop(tree, loop)[0][1].extent)):
        return []
    steps, kept = [], loop
    if extent > _COPIES:
        steps, kept = [Step("split", (loop, -(-extent // _COPIES)))], split_names(tree, loop)[0]
    steps.append(Step("rfactor", (kept,), (("separate", True),)))
    if (apart := after(*steps)) is None:
        return []
    partial = Outcome(tree, apart).statements[0]
    steps.append(Step("parallel", (loop_var(partial, short_name(Var(kept))).name,)))
    return steps if after(*steps) else []


def _converse(tree: Tree, step: Step, tensor: str | None) -> list[Step]:
    """In place of moving a consumer to its producer, moving the producer to the consumer."""
    if step.name != "fuse_consumer":
        return []
    paths = [path for path, leaf in leaves(tree.body) if leaf.stage.target.name == step.args[0]]
    return [Step("compute_at", (tensor, loop.name)) for path in paths[-1:] for loop in path[:1]]


def _at_other_loops(tree: Tree, step: Step) -> Iterator[Step]:
    """The step at the other loops of its nest: those around it first, from the inside out."""
    at = PRIMITIVES[step.name].loop_position
    if at is None or at >= len(step.args):
        return
    loop, found = step.args[at], dict[str, None]()
    for path, _ in leaves(tree.body):
        names = [outer.name for outer in path]
        if loop in names:
            depth = names.index(loop)
            found |= dict.fromkeys([*reversed(names[:depth]), *names[depth + 1 :]])
    for name in found:
        yield Step(step.name, (*step.args[:at], name, *step.args[at + 1 :]), step.options)

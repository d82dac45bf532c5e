"""Takes one more step, if need be by putting it before earlier steps that are in its way.

A temporary that is stored at a loop pins that loop. To reorder or fuse it, the steps are replayed
with the placement last, so that the temporary follows its loop and gets a new region:

    compute_at(T, Y.y), reorder(Y.x, Y.y)   takes effect as   reorder(Y.x, Y.y), compute_at(T, Y.y)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tcsched.expr.lookup import stored_names
from tcsched.expr.tree import Tree, leaves, loops
from tcsched.loopnest.primitives.loops import fused_name, split_names
from tcsched.loopnest.proof import prove
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step, values_of
from tcsched.loopnest.steps import perform

_RESHAPING = ("reorder", "fuse", "tile")
_PLACING = ("compute_at", "fuse_consumer")


class Trace(NamedTuple):
    """Steps in the order in which they took effect, each with the tree that it gave."""

    start: Tree
    entries: tuple[tuple[Step, Tree], ...] = ()

    @property
    def tree(self) -> Tree:
        return self.entries[-1][1] if self.entries else self.start

    def then(self, step: Step) -> Trace:
        """With one more step at its end, proved."""
        tree = perform(self.tree, step).tree
        prove(tree)
        return Trace(self.start, (*self.entries, (step, tree)))


def take(trace: Trace, step: Step) -> Trace:
    """The trace with one more step, proved. Raises a Refusal if there is no way to take it."""
    try:
        direct = trace.then(step)
    except Refusal as refusal:
        may_move = step.name in _RESHAPING + _PLACING
        if may_move and (replayed := _replayed(trace, step, set(refusal.blames))):
            return replayed
        raise
    if step.name not in _RESHAPING:
        return direct
    return _replayed(trace, step, _left_behind(trace, step, direct.tree)) or direct


def _left_behind(trace: Trace, step: Step, after: Tree) -> set[str]:
    """The tensors that were placed at a loop which the step moves."""
    placing = (x for x, _ in trace.entries if x.name in _PLACING)
    names = {
        x.args[0] for x in placing if x.args[1] in step.args and ("keep", True) not in x.options
    }
    if step.name == "reorder":
        old, new = (
            {(storage.buffer.name, x.name) for _, x in loops(tree.body) for storage in x.storages}
            for tree in (trace.tree, after)
        )
        names |= {tensor for tensor, _ in old - new}
    return names


def _replayed(trace: Trace, step: Step, blames: set[str]) -> Trace | None:
    """Takes `step` before the steps that are blamed, and those again after it, if that works."""
    kept, waiting = _without(trace, blames) if blames else (trace, [])
    if not waiting:
        return None
    try:
        result = kept.then(step)
    except Refusal as refusal:
        more = blames.union(refusal.blames)
        return _replayed(trace, step, more) if more != blames else None
    try:
        for other in _following(waiting, kept.tree, step):
            # A second compute_at of one tensor takes the place of the first.
            if not (step.name == other.name == "compute_at" and step.args[0] == other.args[0]):
                result = result.then(other)
    except Refusal:
        return None
    return result if _keeps_statements(trace.tree, result.tree, step) else None


def _without(trace: Trace, blamed: set[str]) -> tuple[Trace, list[Step]]:
    """Sets aside the steps that place or name what is blamed, and those that build on them."""
    owned, kept, waiting = set(blamed), Trace(trace.start), list[Step]()
    trees = (trace.start, *(tree for _, tree in trace.entries))
    for before, (step, after) in zip(trees, trace.entries, strict=False):
        placed = stored_names(after) - stored_names(before)
        if owned.isdisjoint([*placed, *values_of(step)]):
            if not waiting:
                kept = Trace(kept.start, (*kept.entries, (step, after)))
                continue
            with suppress(Refusal):
                kept, waiting = kept.then(step), _following(waiting, kept.tree, step)
                continue
        waiting.append(step)
        owned |= placed | _moved_loops(before, after)
    return kept, waiting


def _moved_loops(before: Tree, after: Tree) -> set[str]:
    """The loops of `after` that are new, or have no copy left where they were."""

    def places(tree: Tree) -> set[tuple[str, ...]]:
        return {tuple(x.name for x in (*path, loop)) for path, loop in loops(tree.body)}

    now = places(after)
    return {place[-1] for place in now} - {place[-1] for place in now & places(before)}


def _following(steps: Sequence[Step], tree: Tree, change: Step) -> list[Step]:
    """`steps`, with the loops that `change` splits or fuses in `tree` under their new names."""
    renamed: dict[Any, str] = {}
    if change.name == "fuse":
        renamed = dict.fromkeys(change.args, fused_name(tree, *change.args))
    elif change.name in ("tile", "split", "split_with_mask", "split_with_tail"):
        renamed = {old: split_names(tree, old)[1] for old in change.args if isinstance(old, str)}
    return [Step(s.name, tuple(renamed.get(a, a) for a in s.args), s.options) for s in steps]


def _keeps_statements(old: Tree, new: Tree, step: Step) -> bool:
    """Whether the replay lost no statement, nor after a reshaping any copy of one in a tail."""
    before, after = (Counter(leaf.stage.name for _, leaf in leaves(x.body)) for x in (old, new))
    return before == after if step.name in _RESHAPING else before.keys() <= after.keys()

"""Takes one more step, if need be by putting it before earlier steps that are in its way.

A temporary that is stored at a loop pins that loop. To reorder or fuse it, the steps are replayed
with the placement last, so that the temporary follows its loop and gets a new region:

    compute_at(T, Y.y), reorder(Y.x, Y.y)   takes effect as   reorder(Y.x, Y.y), compute_at(T, Y.y)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from tcsched.expr.lookup import stored_names
from tcsched.expr.tree import Tree, leaves, loops
from tcsched.loopnest.primitives.loops import fused_name, split_names
from tcsched.loopnest.proof import Disproved, prove
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step
from tcsched.loopnest.steps import perform

# Steps in the order in which they took effect, each with the tree that it gave.
Trace = tuple[tuple[Step, Tree], ...]

_RESHAPING = ("reorder", "fuse", "tile")
_PLACING = ("compute_at", "fuse_consumer")


def take(start: Tree, trace: Trace, step: Step) -> Trace:
    """The trace with one more step, proved. Raises a Refusal if there is no way to take it."""
    try:
        direct = _extended(start, trace, step)
    except Refusal as refusal:
        if step.name in _RESHAPING + _PLACING and (
            replayed := _replayed(start, trace, step, refusal.blames)
        ):
            return replayed
        raise
    if step.name not in _RESHAPING:
        return direct
    return _replayed(start, trace, step, _left_behind(start, direct)) or direct


def _left_behind(start: Tree, trace: Trace) -> set[str]:
    """The tensors that were placed at a loop which the last step has moved."""
    (step, after), before = trace[-1], _last(start, trace[:-1])
    placed = (x.args for x, _ in trace if x.name in _PLACING and ("keep", True) not in x.options)
    names = {tensor for tensor, loop in placed if loop in step.args}
    if step.name == "reorder":
        old, new = (
            {(storage.buffer.name, x.name) for _, x in loops(tree.body) for storage in x.storages}
            for tree in (before, after)
        )
        names |= {tensor for tensor, _ in old - new}
    return names


def _last(start: Tree, trace: Trace) -> Tree:
    return trace[-1][1] if trace else start


def _extended(start: Tree, trace: Trace, step: Step) -> Trace:
    tree = perform(_last(start, trace), step).tree
    prove(tree)
    return (*trace, (step, tree))


def _replayed(start: Tree, trace: Trace, step: Step, blames: Set[str]) -> Trace | None:
    """Takes `step` before the steps that are blamed, and those again after it, if that works."""
    kept, waiting = _without(start, trace, blames) if blames else (trace, [])
    if not waiting:
        return None
    try:
        result = _extended(start, kept, step)
    except Refusal as refusal:
        _raise_if_given_up(refusal)
        more = refusal.blames - blames
        return _replayed(start, trace, step, more | blames) if more else None
    try:
        for other in _following(waiting, _last(start, kept), step):
            # A second compute_at of one tensor takes the place of the first.
            if not (step.name == other.name == "compute_at" and step.args[0] == other.args[0]):
                result = _extended(start, result, other)
    except Refusal as refusal:
        _raise_if_given_up(refusal)
        return None
    return result if _keeps_statements(_last(start, trace), result[-1][1], step) else None


def _raise_if_given_up(refusal: Refusal) -> None:
    """The limit on work may refuse a step, but must not change which loops it gives."""
    if isinstance(refusal, Disproved) and refusal.violation.kind == "effort":
        raise refusal


def _without(start: Tree, trace: Trace, blamed: Iterable[str]) -> tuple[Trace, list[Step]]:
    """Sets aside the steps that place or name what is blamed, and those that build on them."""
    owned = set(blamed)
    kept: Trace = ()
    waiting: list[Step] = []
    for before, (step, after) in zip((start, *(tree for _, tree in trace)), trace, strict=False):
        placed = stored_names(after) - stored_names(before)
        if owned.isdisjoint([*placed, *_names(step)]):
            if not waiting:
                kept = (*kept, (step, after))
                continue
            try:
                longer = _extended(start, kept, step)
            except Refusal as refusal:
                _raise_if_given_up(refusal)
            else:
                kept, waiting = longer, _following(waiting, _last(start, kept), step)
                continue
        waiting.append(step)
        owned |= placed | _moved_loops(before, after)
    return kept, waiting


def _names(step: Step) -> Iterator[Any]:
    yield from step.args
    yield from (value for _, value in step.options)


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

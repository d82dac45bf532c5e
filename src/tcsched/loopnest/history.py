"""Takes one more step, if need be by putting it before earlier steps that are in its way.

A temporary that is stored at a loop pins that loop. To reorder or fuse it, the steps are replayed
with the placement last, so that the temporary follows its loop and gets a new region.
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
Trail = tuple[tuple[Step, Tree], ...]

_RESHAPING = ("reorder", "fuse", "tile")
_PLACING = ("compute_at", "fuse_consumer")


def take(start: Tree, trail: Trail, step: Step) -> Trail:
    """The trail with one more step, proved. Raises a Refusal if there is no way to take it."""
    try:
        direct = _extended(start, trail, step)
    except Refusal as refusal:
        if step.name in _RESHAPING + _PLACING and (
            replayed := _replayed(start, trail, step, refusal.blames)
        ):
            return replayed
        raise
    if step.name not in _RESHAPING:
        return direct
    return _replayed(start, trail, step, _left_behind(start, direct)) or direct


def _left_behind(start: Tree, trail: Trail) -> set[str]:
    """The tensors that were placed at a loop which the last step has moved."""
    (step, after), before = trail[-1], _last(start, trail[:-1])
    placed = (x.args for x, _ in trail if x.name in _PLACING and ("keep", True) not in x.options)
    names = {tensor for tensor, loop in placed if loop in step.args}
    if step.name == "reorder":
        old, new = (
            {(storage.buffer.name, x.name) for _, x in loops(tree.body) for storage in x.storages}
            for tree in (before, after)
        )
        names |= {tensor for tensor, _ in old - new}
    return names


def _last(start: Tree, trail: Trail) -> Tree:
    return trail[-1][1] if trail else start


def _extended(start: Tree, trail: Trail, step: Step) -> Trail:
    tree = perform(_last(start, trail), step).tree
    prove(tree)
    return (*trail, (step, tree))


def _replayed(start: Tree, trail: Trail, step: Step, blames: Set[str]) -> Trail | None:
    """Takes `step` before the steps that are blamed, and those again after it, if that works."""
    kept, waiting = _without(start, trail, blames) if blames else (trail, [])
    if not waiting:
        return None
    try:
        result = _extended(start, kept, step)
    except Refusal as refusal:
        _raise_if_given_up(refusal)
        more = refusal.blames - blames
        return _replayed(start, trail, step, more | blames) if more else None
    try:
        for other in _following(waiting, _last(start, kept), step):
            # A second compute_at of one tensor takes the place of the first.
            if not (step.name == other.name == "compute_at" and step.args[0] == other.args[0]):
                result = _extended(start, result, other)
    except Refusal as refusal:
        _raise_if_given_up(refusal)
        return None
    return result if _keeps_statements(_last(start, trail), result[-1][1], step) else None


def _raise_if_given_up(refusal: Refusal) -> None:
    """The limit on work may refuse a step, but must not change which loops it gives."""
    if isinstance(refusal, Disproved) and refusal.violation.kind == "effort":
        raise refusal


def _without(start: Tree, trail: Trail, blamed: Iterable[str]) -> tuple[Trail, list[Step]]:
    """Sets aside the steps that place or name what is blamed, and those that build on them."""
    owned = set(blamed)
    kept: Trail = ()
    waiting: list[Step] = []
    for before, (step, after) in zip((start, *(tree for _, tree in trail)), trail, strict=False):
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
    elif change.name == "tile" or change.name.startswith("split"):
        renamed = {old: split_names(tree, old)[1] for old in change.args if isinstance(old, str)}
    return [Step(s.name, tuple(renamed.get(a, a) for a in s.args), s.options) for s in steps]


def _keeps_statements(old: Tree, new: Tree, step: Step) -> bool:
    """Whether the replayed steps did all that they had done, in tails too."""
    before, after = (Counter(leaf.stage.name for _, leaf in leaves(x.body)) for x in (old, new))
    return before == after if step.name in _RESHAPING else before.keys() <= after.keys()

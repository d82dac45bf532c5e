"""Finds loops, stages, tensors and storage in a tree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from tcsched.expr.derivation import Stages
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Var, memo
from tcsched.expr.stage import Stage
from tcsched.expr.stmt import GPU_AXES, TENSOR_KINDS
from tcsched.expr.summary import summary, writing
from tcsched.expr.tree import Item, Items, Leaf, Loop, Path, Tree, leaves, loops
from tcsched.support.memo import bounded_cache

LeafTest = Callable[[Leaf], bool]


def loop_names(tree: Tree) -> list[str]:
    names: dict[str, None] = {}
    for item in tree.body:
        names |= summary(item).loops
    return list(names)


def stages_of(tree: Tree) -> list[Stage]:
    """The stages in program order."""
    by_name = stages_by_name(tree.body)
    return [by_name[name] for name in tree.order]


@bounded_cache(4)
def stages_by_name(items: Items) -> Mapping[str, Stage]:
    found: dict[str, Stage] = {}
    for item in items:
        found |= summary(item).stages
    return found


def clones_of(tree: Tree) -> Stages:
    """The distinct stages of the leaves, under their names in program order."""
    return _clones(tree.order, tree.body)


@bounded_cache(4)
def _clones(order: tuple[str, ...], body: Items) -> Stages:
    found: dict[str, tuple[Stage, ...]] = dict.fromkeys(order, ())
    for item in body:
        for stage in _clones_in(item):
            if stage not in (known := found.get(stage.name, ())):
                found[stage.name] = (*known, stage)
    return {name: clones for name, clones in found.items() if clones}


@memo
def _clones_in(item: Item) -> list[Stage]:
    return [*dict.fromkeys(leaf.stage for _, leaf in leaves([item]))]


def buffers_of(tree: Tree) -> dict[str, Buffer]:
    written = (buffer for item in tree.body for buffer in summary(item).written)
    return {buffer.name: buffer for buffer in (*tree.inputs, *written, *tree.outputs)}


def stored_names(tree: Tree) -> set[str]:
    """The tensors that some step has given a place to be stored."""
    inner = (storage for _, loop in loops(tree.body) for storage in loop.storages)
    return {storage.buffer.name for storage in (*tree.storages, *inner)}


def reads(leaf: Leaf, buffer: Buffer) -> bool:
    return any(load.buffer == buffer for load in leaf.reads)


def contains(item: Item, wanted: LeafTest) -> bool:
    return any(wanted(leaf) for _, leaf in leaves([item]))


def leaves_where(
    items: Iterable[Item], select: Callable[[Iterable[Item]], list[Item]], path: Path = ()
) -> Iterator[tuple[Path, Leaf]]:
    """The leaves that are reached through only the items that `select` keeps at each level."""
    for item in select(items):
        if isinstance(item, Leaf):
            yield path, item
        else:
            yield from leaves_where(item.body, select, (*path, item))


def writers(items: Items, buffer: Buffer) -> list[tuple[Path, Leaf]]:
    """The leaves that write `buffer` in the storage that surrounds `items`."""
    found = leaves_where(items, lambda some: writing(some, buffer))
    return [(path, leaf) for path, leaf in found if owner_depth(path, buffer) == 0]


def stored_inside(items: Iterable[Item], buffer: Buffer) -> Loop | None:
    """A loop among or within `items` that has storage of its own for `buffer`."""
    homes = (
        loop
        for _, loop in loops(writing(items, buffer))
        if any(w.buffer == buffer for w in loop.storages)
    )
    return next(homes, None)


def owner_depth(path: Path, buffer: Buffer) -> int:
    """How many loops of `path` surround the storage that an access at its end uses."""
    for depth in range(len(path), 0, -1):
        if any(storage.buffer == buffer for storage in path[depth - 1].storages):
            return depth
    return 0


def facts_at(tree: Tree, path: Iterable[Loop]) -> Facts:
    """What holds inside the loops of `path`."""
    return _facts(tree.assumptions, tuple((loop.var, loop.extent) for loop in path))


@bounded_cache(1024)
def _facts(assumptions: tuple[Expr, ...], ranges: tuple[tuple[Var, Expr], ...]) -> Facts:
    if not ranges:
        return Facts(assumptions)
    return _facts(assumptions, ranges[:-1]).within(ranges[-1][0], 0, ranges[-1][1])


def bound_loops(tree: Tree) -> list[Loop]:
    """The loops that only a GPU can run."""
    return [loop for _, loop in loops(tree.body) if loop.kind in GPU_AXES + TENSOR_KINDS]

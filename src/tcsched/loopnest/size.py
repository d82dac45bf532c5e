"""Refuses a tree that is too large to prove or to compile in good time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tcsched.bounds.region import stored_extents
from tcsched.expr import arith
from tcsched.expr.lookup import bound_loops
from tcsched.expr.nodes import Buffer, Call, Expr, Node, memo
from tcsched.expr.traverse import walk
from tcsched.expr.tree import Item, Leaf, Loop, Storage, Tree, loops
from tcsched.loopnest import limits
from tcsched.loopnest.refusal import Refusal, split_then

_LANES, _VECTORS = 8, 8  # a vector loop is written out as up to this many vectors of that width
_CALL = 20  # operations in a function such as exp


class _Size(NamedTuple):
    """A subtree. `statements` and `operations` count what unrolling writes out."""

    depth: int
    iterations: int
    copies: Counter[str]
    statements: int
    operations: int
    unrolls: bool


def check_size(tree: Tree) -> None:
    _check_storage(tree.storages)
    copies = _total(tree.body).copies
    if copies.total() > limits.MAX_STATEMENTS:
        raise Refusal(f"the nest would have more than {limits.MAX_STATEMENTS} statements.")
    for name, count in copies.items():
        if count > limits.MAX_COPIES:
            raise Refusal(
                f"there would be {count} copies of {name!r}; the limit is {limits.MAX_COPIES}.",
                "use split in place of split_with_tail.",
            )


def check_size_on_cpu(tree: Tree) -> None:
    """Only for a finished tree, since a later step may bind a loop and make it a GPU's."""
    if any(size.unrolls for size in map(_size, tree.body)) and not bound_loops(tree):
        for _, loop in loops(tree.body):
            _check_unrolled(loop, _size(loop), limits.MAX_UNROLLED_ON_CPU, "the CPU's limit")


def check_local(name: str, shape: Iterable[Expr]) -> None:
    if (count := math.prod(map(_weight, shape))) > limits.MAX_LOCAL:
        raise Refusal(f"{name!r} would have {count} elements; the limit is {limits.MAX_LOCAL}.")


def _check_storage(storages: Iterable[Storage]) -> None:
    for storage in storages:
        check_local(storage.buffer.name, stored_extents(storage))


def _weight(count: Expr) -> int:
    """A constant count, or the largest coefficient of a symbolic one."""
    terms, offset = arith.terms_of(count)
    return max(1, *map(abs, terms.values() or [offset]))


def _total(items: Iterable[Item]) -> _Size:
    sizes, copies = list(map(_size, items)), Counter[str]()
    for size in sizes:
        copies.update(size.copies)
    return _Size(
        max((size.depth for size in sizes), default=0),
        max((size.iterations for size in sizes), default=1),
        copies,
        sum(size.statements for size in sizes),
        sum(size.operations for size in sizes),
        any(size.unrolls for size in sizes),
    )


@memo
def _size(item: Item) -> _Size:
    return _leaf_size(item) if isinstance(item, Leaf) else _loop_size(item)


def _leaf_size(leaf: Leaf) -> _Size:
    name, indices = leaf.stage.name, sum(map(_expanded_size, leaf.point + leaf.guard))
    if indices > limits.MAX_INDEX:
        raise Refusal(
            f"the indices of {name!r} would take more than {limits.MAX_INDEX} operations.",
            "use fewer levels of fuse and split on one loop.",
        )
    # Masks that differ only by a constant, as those of a chain of stencils do, cost as one.
    slacks = (slack for slack in map(arith.slack, leaf.guard) if slack is not None)
    sums = {frozenset(arith.terms_of(slack)[0].items()) for slack in slacks}
    masked = Counter(atom for terms in sums if len(terms) > 1 for atom, coef in terms if coef < 0)
    if max(masked.values(), default=0) > limits.MAX_MASKS:
        raise Refusal(
            f"an index of {name!r} would be under more than {limits.MAX_MASKS} masks.",
            "split by factors that divide the loops' extents.",
        )
    return _Size(0, 1, Counter([name]), 1, _operations(leaf.stage.value), False)


def _loop_size(loop: Loop) -> _Size:
    name, inner, count = loop.name, _total(loop.body), _weight(loop.extent)
    if len(name) > limits.MAX_NAME:
        raise Refusal(f"a loop's name would have more than {limits.MAX_NAME} characters.")
    if inner.depth >= limits.MAX_DEPTH:
        raise Refusal(f"the nest would be more than {limits.MAX_DEPTH} loops deep.")
    if count * inner.iterations > limits.MAX_ITERATIONS:
        raise Refusal(f"{name!r} would have more than 2**62 iterations in all.")
    if len(loop.prefetches) > limits.MAX_HINTS:
        raise Refusal(f"{name!r} would have more than {limits.MAX_HINTS} prefetches.")
    _check_storage(loop.storages)
    times = {"unrolled": count, "vector": min(-(-count // _LANES), _VECTORS)}.get(loop.kind, 1)
    statements = times * (inner.statements + len(loop.prefetches) + (loop.kind == "serial"))
    unrolls = loop.kind == "unrolled" or inner.unrolls
    size = _Size(
        inner.depth + 1,
        count * inner.iterations,
        inner.copies,
        statements,
        times * inner.operations,
        unrolls,
    )
    _check_unrolled(loop, size, limits.MAX_UNROLLED, "the limit")
    return size


def _check_unrolled(loop: Loop, size: _Size, most: tuple[int, int], subject: str) -> None:
    if not size.unrolls or loop.kind not in ("unrolled", "vector"):
        return
    counts = {"statements": size.statements, "operations": size.operations}
    for (what, count), limit in zip(counts.items(), most, strict=True):
        if count > limit:
            raise Refusal(
                f"writing out {loop.name!r} gives {count} {what}; {subject} is {limit}.",
                f"split it, and unroll '{loop.name}_inner'."
                if loop.kind == "unrolled"
                else "unroll less inside it.",
                proposals=[split_then(loop.name, "unroll")] * (loop.kind == "unrolled"),
            )


@memo
def _expanded_size(index: Node) -> int:
    """Counts a shared node at each use, since proofs name a quotient by its whole text."""
    return 1 if type(index) is Buffer else 1 + sum(map(_expanded_size, index.children()))


@memo
def _operations(value: Node) -> int:
    nodes = (item for item in walk(value) if type(item) is not Buffer and item.children())
    return sum(_CALL if type(item) is Call else 1 for item in nodes)

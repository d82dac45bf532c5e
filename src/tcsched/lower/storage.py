"""Applies a `Storage`: an access gets the coordinates of the memory that holds its element."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tcsched.bounds import region
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Load, Node
from tcsched.expr.traverse import N, loads, rewrite
from tcsched.expr.tree import Storage

Storages = Mapping[Buffer, Storage]
Localize = Callable[[Load], Load]  # `localized`, with the storage around some loop


def _kept_entries(storage: Storage) -> list[tuple[int, int, Expr]]:
    """The stored dimensions as (dimension, step, extent), less those that are cut down to one."""
    entries = zip(region.layout_of(storage), region.stored_extents(storage), strict=True)
    return [
        (dim, step, extent)
        for (dim, step), extent in entries
        if extent != arith.ONE or storage.buffer.shape[dim] == arith.ONE
    ]


def stored_buffer(storage: Storage) -> Buffer:
    shape = [extent for _, _, extent in _kept_entries(storage)]
    return Buffer(storage.buffer.name, storage.buffer.dtype, shape)


def localized(expr: N, storages: Storages, facts: Facts) -> N:
    """`expr` simplified, with each access in the coordinates of its storage."""

    def rule(item: Node) -> Node:
        if not isinstance(item, Load) or item.buffer not in storages:
            return item
        storage = storages[item.buffer]
        rest = list(map(arith.sub, item.indices, storage.origin))
        if storage.ring:
            dim = storage.ring[0]
            rest[dim] = arith.mod(item.indices[dim], storage.extent[dim])
        indices = []
        for dim, step, _ in _kept_entries(storage):
            indices.append(arith.div(rest[dim], step))
            rest[dim] = arith.mod(rest[dim], step)
        return replace(item, buffer=stored_buffer(storage), indices=tuple(indices))

    if any(load.buffer in storages for load in loads(expr)):
        expr = rewrite(expr, rule)
    return facts.simplify(expr)

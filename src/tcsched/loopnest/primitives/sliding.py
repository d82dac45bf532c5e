"""Sliding windows with storage folding: stores a tensor further out than it is computed.

for y:  (stores 3 rows of T)     store_at(T)    (stores a ring of 3 rows of T)
    for r in y:y + 3: T(r) = ...                for y:
    Y(y) = T(y) + T(y + 2)                          for r in y:y + 3:
                                                        if y == 0 || r == y + 2: T(r) = ...
                                                    Y(y) = T(y) + T(y + 2)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcsched.expr import arith, lookup
from tcsched.expr.nodes import Expr
from tcsched.expr.stmt import GPU_AXES
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Items, Leaf, Loop, Path, Storage, Tree, loops
from tcsched.loopnest import edit
from tcsched.loopnest.primitives.arguments import LoopName
from tcsched.loopnest.refusal import Refusal


def store_at(tree: Tree, tensor: str, loop: LoopName | None = None) -> Tree:
    """Keeps a tensor that `compute_at` placed for a whole iteration of the outer `loop` (or call).

    Each iteration then computes only the elements that are new: a sliding window. Only as much
    is stored as is still needed, in a ring.
    """
    buffer = edit.find_tensor(tree, tensor)

    def hoist(path: Path, body: Items) -> tuple[Items, list[Storage]]:
        homes = [((*p, x), w) for p, x in loops(body) for w in x.storages if w.buffer == buffer]
        if not homes:
            return body, []
        if len(homes) > 1:
            raise Refusal(
                f"{tensor!r} is computed in {len(homes)} places, and a window slides along one.",
                "name a loop further in, or use split in place of split_with_tail.",
            )
        ((between, storage),) = homes
        if storage.ring:
            raise Refusal(f"{tensor!r} is already a sliding window.", "undo that step.")

        def only_new(_: Path, leaf: Leaf) -> Leaf:
            if leaf.stage.target != buffer:
                return leaf
            fresh = _slide(tree, between, storage, leaf.write.indices)[1]
            return replace(leaf, guard=(*leaf.guard, *fresh))

        def slide(inner: Path, home: Loop) -> list[Loop]:
            if storage not in home.storages:
                return [home]
            storages = tuple(other for other in home.storages if other != storage)
            slid = edit.simplify_leaves(
                tree, edit.map_leaves(home.body, only_new), (*path, *inner, home)
            )
            return [replace(home, body=slid, storages=storages)]

        wider = _slide(tree, between, storage, storage.origin)[0]
        return edit.map_loops(body, between[-1].name, slide), [wider]

    hoisted = edit.update_scope(tree, loop, hoist)
    if hoisted == tree:
        where = "the nest" if loop is None else repr(loop)
        raise Refusal(
            f"{tensor!r} is not stored at a loop inside {where}.",
            "name a tensor that compute_at or cache_read has put at a loop further in.",
        )
    return hoisted


def _slide(
    tree: Tree, between: Path, storage: Storage, element: Sequence[Expr]
) -> tuple[Storage, list[Expr]]:
    """The window around all of `between`, and when `element` is new to it."""
    facts = lookup.facts_at(tree, ())
    origin, extent = list(storage.origin), list(storage.extent)
    fresh: list[Expr] = []
    ring: tuple[int, int] | None = None
    turn: Expr = arith.ZERO
    for loop in reversed(between):
        moving = {} if loop.extent == arith.ONE else _steps(origin, loop)
        new = [arith.less(loop.var, 1)]
        for dim, step in moving.items():
            before = arith.sub(origin[dim], step)
            behind, ahead = arith.within(element[dim], before, arith.add(before, extent[dim]))
            new.append(arith.unary("!", ahead if step > 0 else behind))
        if arith.TRUE not in new:
            fresh.append(arith.any_of(new))
        if len(moving) == 1 and loop.kind not in ("parallel", "vector", *GPU_AXES):
            ((dim, step),) = moving.items()
            way = dim, 1 if step > 0 else -1
            # Going on along the same dimension, the ring keeps what two iterations share.
            shared = arith.sub(extent[dim], abs(step))
            turn = arith.maximum(turn, shared) if way == ring else extent[dim]
            ring = way
        elif loop.extent != arith.ONE:
            ring = None
        origin = [substitute(start, {loop.var: arith.ZERO}) for start in origin]
        for dim, step in moving.items():
            moves = arith.maximum(arith.sub(loop.extent, 1), 0)
            travel = facts.simplify(arith.mul(moves, abs(step)))
            origin[dim] = arith.sub(origin[dim], 0 if step > 0 else travel)
            extent[dim] = arith.add(extent[dim], travel)
    if ring and not storage.layout and arith.constant(turn) is not None:
        extent[ring[0]] = turn
        return Storage(storage.buffer, tuple(origin), tuple(extent), ring=ring), fresh
    return Storage(storage.buffer, tuple(origin), tuple(extent), storage.layout), fresh


def _steps(origin: Sequence[Expr], loop: Loop) -> dict[int, int]:
    """How far the window moves in each iteration of `loop`, by dimension."""
    steps = [arith.coefficient(start, loop.var) for start in origin]
    if None in steps:
        raise Refusal(
            f"the part that is read does not move evenly along {loop.name!r}.",
            "leave the tensor where it is, or store it at that loop or further in.",
        )
    return {dim: step for dim, step in enumerate(steps) if step}

"""Loop splitting, interchange and coalescing, and the marks that say how a loop runs.

    for i < 10: S(i)               split(i, 4)    for o < 3, n < 4: if 4*o + n < 10: S(4*o + n)
    for i: {A(i); for j: B(i, j)}  reorder(j, i)  for i: A(i);  for j, i: B(i, j)
    for i < 3, j < 4: S(i, j)      fuse(i, j)     for i_j < 12: S(i_j / 4, i_j % 4)

These change only loops, and the points and guards of leaves. The stages stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tcsched.expr import arith
from tcsched.expr.lookup import loop_names
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stage import short_name, unused
from tcsched.expr.stmt import GPU_AXES
from tcsched.expr.summary import holding, summary
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Item, Items, Leaf, Loop, Path, Storage, Tree, leaves
from tcsched.loopnest.edit import (
    Outcome,
    find_loop,
    merge_copies,
    rebind,
    simplify_leaves,
    update_loops,
)
from tcsched.loopnest.primitives.arguments import Factor, LoopName
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step

_MARKS = {"unrolled": "unroll", "vector": "vectorize", "parallel": "parallel"}


def split_names(tree: Tree, loop: str) -> tuple[str, str, str]:
    """The names that a split gives to its outer, inner and tail loops."""
    taken = loop_names(tree)
    outer, inner, tail = (unused(f"{loop}_{part}", taken) for part in ("outer", "inner", "tail"))
    return outer, inner, tail


def fused_name(tree: Tree, *loops: str) -> str:
    parts = [loops[0], *(short_name(Var(name)) for name in loops[1:])]
    return unused("_".join(parts), loop_names(tree))


def _split(tree: Tree, loop: str, factor: int, *, masked: bool) -> Tree:
    outer, inner, tail = map(Var, split_names(tree, loop))

    def change(path: Path, old: Loop) -> Items:
        index = arith.add(arith.mul(outer, factor), inner)
        guard = [arith.less(index, old.extent)] if masked else []
        count = arith.ceil_div(old.extent, factor) if masked else arith.div(old.extent, factor)
        inner_kind = "serial" if old.kind in ("parallel", *GPU_AXES) else old.kind
        piece = replace(
            old,
            var=inner,
            extent=arith.add(factor),
            body=rebind(old.body, {old.var: index}, guard),
            kind=inner_kind,
            storages=_moved(old, index),
        )
        made = [Loop(outer, count, (piece,), "serial" if old.kind == "vector" else old.kind)]
        rest = arith.mod(old.extent, factor)
        # An empty loop keeps its tail, so that a schedule that names one serves an empty batch.
        if not masked and (rest != arith.ZERO or old.extent == arith.ZERO):
            index = arith.add(arith.mul(count, factor), tail)
            body, storages = rebind(old.body, {old.var: index}), _moved(old, index)
            made.append(replace(piece, var=tail, extent=rest, body=body, storages=storages))
        return simplify_leaves(tree, tuple(made), path)

    return update_loops(tree, loop, change)


def _moved(loop: Loop, index: Expr) -> tuple[Storage, ...]:
    return tuple(substitute(storage, {loop.var: index}) for storage in loop.storages)


def split(tree: Tree, loop: LoopName, factor: Factor) -> Tree:
    """Splits `loop` into `<loop>_outer` and `<loop>_inner`, which has `factor` iterations.

    Any remainder is masked. That keeps the nest perfect for later steps, and costs nothing in
    the full tiles, because lowering gives the last tile its own code.
    """
    return _split(tree, loop, factor, masked=True)


def split_with_mask(tree: Tree, loop: LoopName, factor: Factor) -> Tree:
    """Like `split`: a guard skips the iterations past the end."""
    return _split(tree, loop, factor, masked=True)


def split_with_tail(tree: Tree, loop: LoopName, factor: Factor) -> Tree:
    """Like `split`, but any remainder runs in a loop of its own, `<loop>_tail`."""
    return _split(tree, loop, factor, masked=False)


def tile(
    tree: Tree, first: LoopName, second: LoopName, first_factor: Factor, second_factor: Factor
) -> Tree:
    """Splits two nested loops and puts both outer halves outside both inner halves."""
    rows = Outcome(tree, split(tree, first, first_factor))
    columns = Outcome(rows.tree, split(rows.tree, second, second_factor))
    (first_outer, first_inner), (second_outer, second_inner) = rows.loops, columns.loops
    return reorder(columns.tree, first_outer, second_outer, first_inner, second_inner)


def _distribute(
    items: Items, names: tuple[str, ...], change: Callable[[list[Loop]], list[Loop]]
) -> Items:
    """Distributes loops until the named ones form perfect chains, and changes each chain.

    A chain's last loop holds its body. A loop with storage cannot be distributed, so it ends one.
    """

    def leads_on(item: Item) -> bool:
        return not summary(item).loops.keys().isdisjoint(names)

    def chains(loop: Loop) -> list[list[Loop]]:
        if loop.storages:
            return [[replace(loop, body=_distribute(loop.body, names, change))]]
        found: list[list[Loop]] = []
        plain: list[Item] = []
        for item in (*loop.body, None):
            if item is not None and not leads_on(item):
                plain.append(item)
                continue
            if plain:
                found.append([replace(loop, body=tuple(plain))])
                plain = []
            if isinstance(item, Loop):
                found += [[loop, *chain] for chain in chains(item)]
        return found

    def rebuilt(chain: list[Loop]) -> Loop:
        *around, made = change(chain)
        for loop in reversed(around):
            made = replace(loop, body=(made,), storages=())
        return made

    result: list[Item] = []
    for item in items:
        if isinstance(item, Leaf) or not leads_on(item):
            result.append(item)
        elif item.name in names:
            result += map(rebuilt, chains(item))
        else:
            result.append(replace(item, body=_distribute(item.body, names, change)))
    return merge_copies(tuple(result))


def _nesting(tree: Tree, names: tuple[str, ...]) -> list[Path]:
    """The paths on which all the named loops lie."""
    if len(names) < 2 or len(set(names)) < len(names):
        raise Refusal("it takes two or more different loops.")
    for name in names:
        find_loop(tree, name)
    found = leaves(holding(tree.body, names[0]))
    paths = [p for p, _ in found if set(names) <= {loop.name for loop in p}]
    if not paths:
        raise Refusal(
            "these loops are not nested in one another.",
            "name loops of one nest; compute_at and fuse_consumer bring two nests together.",
        )
    return paths


def _pinned(path: Path, names: tuple[str, ...]) -> Refusal | None:
    """The refusal for a temporary that lives between the named loops."""
    depths = [depth for depth, loop in enumerate(path) if loop.name in names]
    for loop in path[depths[0] : depths[-1]]:
        for storage in loop.storages:
            return Refusal(
                f"{storage.buffer.name!r} is stored at {loop.name!r}, between these loops.",
                f"name only loops inside {loop.name!r}, or leave out the step that put it there.",
                blames=[other.buffer.name for other in loop.storages],
            )
    return None


def reorder(tree: Tree, *loops: LoopName) -> Tree:
    """Permutes these loops among their own depths, so that the first is the outermost.

    Statements between them get their own copies of the loops that move past them.
    """
    before = _nesting(tree, loops)

    def permuted(chain: list[Loop]) -> list[Loop]:
        named = iter(
            sorted((x for x in chain if x.name in loops), key=lambda x: loops.index(x.name))
        )
        moved = [next(named) if loop.name in loops else loop for loop in chain]
        return [*moved[:-1], replace(moved[-1], body=chain[-1].body, storages=chain[-1].storages)]

    tree = replace(tree, body=_distribute(tree.body, loops, permuted))
    for old, new in zip(before, _nesting(tree, loops), strict=True):
        if tuple(loop.name for loop in new if loop.name in loops) != loops:
            raise _pinned(old, loops) or AssertionError("only storage ends a chain")
    return tree


def fuse(tree: Tree, *loops: LoopName) -> Tree:
    """Joins directly nested loops, named outermost first, into one: `C.m`, `C.n` give `C.m_n`."""
    for path in _nesting(tree, loops):
        names = [loop.name for loop in path]
        if tuple(names[names.index(loops[0]) :][: len(loops)]) != loops:
            raise Refusal(
                "these loops are not directly nested in this order; "
                f"the nest is {', '.join(names)}.",
                "reorder them first.",
            )
        if refusal := _pinned(path, loops):
            raise refusal
    var = Var(fused_name(tree, *loops))

    def fused(chain: list[Loop]) -> list[Loop]:
        names = [loop.name for loop in chain]
        if tuple(names[-len(loops) :]) != loops:
            return chain
        parts = chain[-len(loops) :]
        kinds = {loop.kind for loop in parts} - {"serial"}
        if len(kinds) > 1:
            raise Refusal(
                f"one loop is {min(kinds)} and another {max(kinds)}.",
                "fuse them first.",
            )
        if arith.terms_in_product(loop.extent for loop in parts) > arith.MAX_TERMS:
            raise Refusal(
                f"the product of their extents has more than {arith.MAX_TERMS} terms.",
                "fuse fewer loops.",
            )
        values: dict[Var, Expr] = {}
        rest: Expr = var
        for loop in reversed(parts[1:]):
            # Nothing runs if an extent is 0, but later steps must still see what the loop moves.
            extent = 2 if loop.extent == arith.ZERO else loop.extent
            values[loop.var], rest = arith.mod(rest, extent), arith.div(rest, extent)
        values[parts[0].var] = rest
        made = Loop(
            var,
            arith.product(loop.extent for loop in parts),
            rebind(parts[-1].body, values),
            kinds.pop() if kinds else "serial",
            tuple(substitute(storage, values) for storage in parts[-1].storages),
            tuple(hint for loop in parts for hint in loop.prefetches),
        )
        return [*chain[: -len(loops)], made]

    return replace(tree, body=_distribute(tree.body, loops, fused))


def set_kind(tree: Tree, loop: str, kind: str) -> Tree:
    def change(_: Path, old: Loop) -> list[Loop]:
        if old.kind not in ("serial", kind):
            name, args = (_MARKS[kind], ()) if kind in _MARKS else ("bind", (kind,))
            halves = [Step(name, (half, *args)) for half in split_names(tree, loop)[:2]]
            raise Refusal(
                f"this loop is already {old.kind}.",
                "split it, and use one half each.",
                proposals=[[Step("split", (loop, 2)), half] for half in halves],
            )
        return [replace(old, kind=kind)]

    return update_loops(tree, loop, change)


def unroll(tree: Tree, loop: LoopName) -> Tree:
    """Writes out every iteration of `loop`, whose extent must be a constant."""
    return set_kind(tree, loop, "unrolled")


def vectorize(tree: Tree, loop: LoopName) -> Tree:
    """Runs the iterations of `loop`, however many, in the lanes of the machine's vectors.

    They may not depend on one another, except by adding into (or otherwise reducing) one element.
    """
    return set_kind(tree, loop, "vector")


def parallel(tree: Tree, loop: LoopName) -> Tree:
    """Runs the iterations of `loop` on several threads. They may not depend on one another.

    Directly nested parallel loops share the threads as if they were one loop.
    """
    return set_kind(tree, loop, "parallel")

"""Primitives that say where a producer is computed and stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Buffer, Checked, Expr, Load, Node, Select
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import excess, loads, replace_buffers, rewrite, substitute, walk
from tcsched.expr.tree import Item, Leaf, Loop, Path, Tree, Window, loops
from tcsched.loopnest import edit, region
from tcsched.loopnest.edit import Items, Refusal


def _produced(tree: Tree, name: str) -> tuple[Buffer, list[Stage]]:
    buffer = edit.find_tensor(tree, name)
    if buffer in tree.inputs:
        raise Refusal(
            f"{name!r} is an input, so nothing computes it.", "use cache_read to copy it."
        )
    return buffer, [stage for stage in edit.stages_of(tree) if stage.target == buffer]


def compute_inline(tree: Tree, producer: str) -> Tree:
    """Replaces each read of `producer` with its formula, so that it is never stored."""
    buffer, stages = _produced(tree, producer)
    if buffer in tree.outputs:
        raise Refusal(f"{producer!r} is an output, so it must be stored.", "use fuse_consumer.")
    if len(stages) > 1 or stages[0].reducer:
        what = "a reduction" if any(s.reducer for s in stages) else "several statements"
        raise Refusal(f"{producer!r} is {what}, not one formula.", "use compute_at.")
    (stage,) = stages
    sources = {load.buffer for load in loads(stage.value)}
    lazy = any(
        isinstance(part, Select) or (isinstance(part, Binary) and part.op in ("&&", "||"))
        for part in walk(stage.value)
    )

    def formula(item: Node) -> Node:
        if not isinstance(item, Load) or item.buffer != buffer:
            return item
        values = {axis.var: index for axis, index in zip(stage.axes, item.indices, strict=True)}
        for var, index in values.items():
            checks = any(isinstance(part, Checked) for part in walk(index))
            if checks and (lazy or var not in stage.value.variables):
                raise Refusal(f"a subscript of {producer!r} would no longer be checked.")
        return substitute(stage.value, values)

    program = edit.stages_of(tree)

    def inlined(_: Path, leaf: Leaf) -> Leaf | None:
        old = leaf.stage
        if old.target == buffer:
            return None
        if not edit.reads(leaf, buffer):
            return leaf
        new = rewrite(old, formula)
        # Stages are what the verifier trusts, so their meaning is guarded here.
        between = program[tree.order.index(stage.name) : tree.order.index(old.name)]
        changed = [s.target for s in between if s.target in sources]
        own = {load.indices for load in loads(new) if load.buffer == new.target}
        if own and (own != {new.indices} or new.reduction_axes or new.is_scatter):
            changed.append(new.target)
        if changed:
            raise Refusal(
                f"{producer!r} reads {changed[0].name!r}, which is overwritten "
                f"before {old.name!r} has finished."
            )
        if problem := excess(new.value):
            raise Refusal(f"the formula of {old.name!r} then {problem}.", "use compute_at.")
        return replace(leaf, stage=new)

    return edit.with_body(tree, edit.map_leaves(tree.body, inlined))


def compute_at(tree: Tree, producer: str, loop: str) -> Tree:
    """Computes, in each iteration of `loop`, the part of `producer` that the iteration reads.

    The producer's loops move there, with their schedule. If it is an output, or is also read
    outside the loop, it stays as well, and the local copy is named `<producer>_local`.
    """
    buffer, stages = _produced(tree, producer)
    copies = edit.find_loop(tree, loop)
    if any(region.write_sites(copy.body, buffer) for _, copy in copies):
        raise Refusal(
            f"{producer!r} is already computed inside {loop!r}.",
            f"name a loop of a tensor that reads {producer!r}.",
        )
    inner = [site for _, copy in copies for site in region.read_sites(copy.body, buffer)]
    if not inner:
        raise Refusal(
            f"nothing inside {loop!r} reads {producer!r}.",
            f"name a loop of a tensor that reads {producer!r}; fuse_consumer moves a consumer.",
        )
    if any(stage.is_scatter for stage in stages):
        raise Refusal(f"{producer!r} is a scatter, so no part of it can be computed by itself.")
    last_reader = max(tree.order.index(site.leaf.stage.name) for site in inner)
    needed = [stage.name for stage in stages if tree.order.index(stage.name) < last_reader]
    stays = buffer in tree.outputs or len(region.read_sites(tree.body, buffer)) > len(inner)
    name = edit.new_tensor_name(tree, f"{producer}_local") if stays else producer
    local = Buffer(name, buffer.dtype, buffer.shape) if stays else buffer
    renamed = {old: name + old.removeprefix(producer) for old in needed}
    renamed = (
        renamed
        if all(old.startswith(producer) for old in needed)
        else {old: f"{name}#{old}" if stays else old for old in needed}
    )

    def redirect(_: Path, leaf: Leaf) -> Leaf:
        stage = replace_buffers(leaf.stage, {buffer: local})
        return replace(leaf, stage=replace(stage, name=renamed.get(stage.name, stage.name)))

    def place(path: Path, body: Items) -> tuple[Items, list[Window]]:
        sites = region.read_sites(body, buffer)
        if not sites:
            return body, []
        depth = edit.owner_depth(path, buffer)
        source = _extract(path[depth - 1].body if depth else tree.body, buffer, needed)
        if not source:
            raise Refusal(f"{producer!r} is already computed at another loop.", "undo that step.")
        around = {outer.var for outer in path}
        source = edit.relabel(
            tree,
            source,
            name,
            lambda x: (
                x.var in around or (stays and x.name.startswith((f"{producer}.", f"{producer}#")))
            ),
        )
        window = region.window_for(tree, path, sites)
        source = edit.rebind(_restrict(tree, path, source, window), {}, region.shared_guard(sites))
        first = next(n for n, item in enumerate(body) if region.read_sites([item], buffer))
        body = (*body[:first], *edit.tidy(tree, source, path), *body[first:])
        return edit.map_leaves(body, redirect) if stays else body, [replace(window, buffer=local)]

    moved = edit.update_scope(tree, loop, place)
    if stays:
        for old in needed:
            moved = edit.insert_stages(moved, old, renamed[old])
        return moved

    def current(path: Path, leaf: Leaf) -> Leaf | None:
        outside = all(outer.name != loop for outer in path)
        return None if outside and leaf.stage.target == buffer else leaf

    return edit.with_body(moved, _without_unread(edit.map_leaves(moved.body, current)))


def _extract(items: Items, buffer: Buffer, stages: Sequence[str]) -> Items:
    """The part of `items` that runs some stages of `buffer`, with the temporaries local to it."""

    def wanted(path: Path, leaf: Leaf) -> Leaf | None:
        target = leaf.stage.target
        local = edit.owner_depth(path, target) > 0
        return (
            leaf
            if (not local and leaf.stage.name in stages if target == buffer else local)
            else None
        )

    return _without_unread(edit.map_leaves(items, wanted))


def _without_unread(items: Items) -> Items:
    """Drops each temporary of a loop that nothing in the loop reads any longer."""
    result: list[Item] = []
    for item in items:
        if isinstance(item, Leaf):
            result.append(item)
            continue
        body = _without_unread(item.body)
        while dead := {
            w.buffer
            for w in edit.live_windows(item.windows, body)
            if not region.read_sites(body, w.buffer)
        }:
            body = _without_unread(edit.keep_leaves(body, lambda x: x.stage.target not in dead))
        if body:
            result.append(replace(item, body=body, windows=edit.live_windows(item.windows, body)))
    return tuple(result)


def _restrict(tree: Tree, path: Path, items: Items, window: Window) -> Items:
    """Limits the leaves that write the window's buffer to the window, and shortens their loops."""

    def guarded(_: Path, leaf: Leaf) -> Leaf:
        if leaf.stage.target != window.buffer:
            return leaf
        spans = zip(leaf.write.indices, window.origin, window.extent, strict=True)
        return replace(leaf, guard=(*leaf.guard, *(c for s in spans for c in region.inside(*s))))

    def shortened(item: Item, outer: Path) -> Item:
        if isinstance(item, Leaf):
            return item
        if span := _needed_iterations(tree, outer, item, window):
            start, count = span
            index = arith.add(item.var, start)
            item = replace(
                item,
                extent=count,
                body=edit.rebind(
                    item.body, {item.var: index}, region.inside(index, arith.ZERO, item.extent)
                ),
                windows=tuple(substitute(w, {item.var: index}) for w in item.windows),
            )
        return replace(item, body=tuple(shortened(x, (*outer, item)) for x in item.body))

    return tuple(shortened(item, path) for item in edit.map_leaves(items, guarded))


def _needed_iterations(
    tree: Tree, path: Path, loop: Loop, window: Window
) -> tuple[Expr, Expr] | None:
    """The start and count of the iterations that can write inside the window, if that is fewer."""
    spans = set()
    for site in region.write_sites(loop.body, window.buffer):
        dims = [dim for dim, index in enumerate(site.access.indices) if loop.var in index.variables]
        if len(dims) != 1 or window.extent[dims[0]] == window.buffer.shape[dims[0]]:
            return None
        index, origin, extent = (
            x[dims[0]] for x in (site.access.indices, window.origin, window.extent)
        )
        step = region.coefficient(index, loop.var) or 0
        facts = edit.facts_at(tree, (*path, loop, *site.loops))
        rest = arith.sub(index, arith.mul(loop.var, step))
        low, high = (region.bound(rest, site.loops, facts, upper=up) for up in (False, True))
        if step <= 0 or low is None or high is None:
            return None
        start = arith.ceil_div(arith.sub(origin, high), step)
        count = arith.div(arith.sub(origin + extent - 1, low), step) - start + 1
        if not count.variables <= set(tree.sizes):
            count = arith.div(extent - 1 + high - low, step) + 1
        spans.add((start, count))
    if len(spans) != 1:
        return None
    ((start, count),) = spans
    fewer = not edit.facts_at(tree, path).proves(arith.at_least(count, loop.extent))
    return (start, count) if fewer and count.variables <= set(tree.sizes) else None


def store_at(tree: Tree, tensor: str, loop: str | None = None) -> Tree:
    """Keeps a tensor that `compute_at` placed for a whole iteration of the outer `loop` (or call).

    Each iteration then computes only the elements that are new: a sliding window. Only as much
    is stored as is still needed, in a ring.
    """
    buffer = edit.find_tensor(tree, tensor)

    def hoist(path: Path, body: Items) -> tuple[Items, list[Window]]:
        homes = [(*p, x) for p, x in loops(body) if any(w.buffer == buffer for w in x.windows)]
        if len(homes) > 1:
            raise Refusal(
                f"{tensor!r} is computed in several copies of {homes[0][-1].name!r}.",
                "use split in place of split_with_tail.",
            )
        if not homes:
            return body, []
        (between,) = homes
        window = next(w for w in between[-1].windows if w.buffer == buffer)

        def slide(inner: Path, home: Loop) -> list[Loop]:
            def only_new(_: Path, leaf: Leaf) -> Leaf:
                if leaf.stage.target != buffer:
                    return leaf
                fresh = _slide(tree, path, between, window, leaf.write.indices)[1]
                return replace(leaf, guard=(*leaf.guard, *fresh))

            windows = tuple(w for w in home.windows if w.buffer != buffer)
            slid = edit.tidy(tree, edit.map_leaves(home.body, only_new), (*path, *inner, home))
            return [replace(home, body=slid, windows=windows)] if home == between[-1] else [home]

        wider = _slide(tree, path, between, window, window.origin)[0]
        return edit.map_loops(body, between[-1].name, slide), [wider]

    hoisted = edit.update_scope(tree, loop, hoist)
    if hoisted == tree:
        raise Refusal(
            f"{tensor!r} is not stored at a loop inside {'the nest' if loop is None else repr(loop)}.",
            f"first call compute_at({tensor!r}, ...) with a loop further in.",
        )
    return hoisted


def _slide(
    tree: Tree, path: Path, between: Path, window: Window, element: Sequence[Expr]
) -> tuple[Window, list[Expr]]:
    """The window around all of `between`, and when `element` is new to it."""
    if window.ring:
        raise Refusal(f"{window.buffer.name!r} is already a sliding window.", "undo that step.")
    facts = edit.facts_at(tree, (*path, *between))
    origin, extent = list(window.origin), list(window.extent)
    fresh: list[Expr] = []
    ring: tuple[int, int, Expr] | None = None
    for loop in reversed(between):
        if loop.extent == arith.ONE:
            origin = [substitute(start, {loop.var: arith.ZERO}) for start in origin]
            continue
        steps = {d: region.coefficient(x, loop.var) for d, x in enumerate(origin)}
        moving = {dim: step for dim, step in steps.items() if step is not None and step}
        if None in steps.values():
            raise Refusal(f"the part that is read does not move evenly along {loop.name!r}.")
        new = arith.less(loop.var, 1)
        for dim, step in moving.items():
            behind, ahead = region.inside(element[dim], origin[dim] - step, extent[dim])
            new = arith.binary("||", new, arith.unary("!", ahead if step > 0 else behind))
        fresh.append(new)
        if len(moving) != 1 or loop.kind in ("parallel", "vector"):
            ring = None
        for dim, step in moving.items():
            direction = 1 if step > 0 else -1
            if len(moving) == 1 and loop.kind not in ("parallel", "vector"):
                ring = (
                    ring if ring and ring[:2] == (dim, direction) else (dim, direction, extent[dim])
                )
            travel = arith.mul(arith.maximum(loop.extent - 1, 0), abs(step))
            start = substitute(origin[dim], {loop.var: arith.ZERO})
            origin[dim] = facts.simplify(start if step > 0 else start - travel)
            extent[dim] = facts.simplify(extent[dim] + travel)
    if ring and not window.layout and isinstance(arith.constant(ring[2]), int):
        extent[ring[0]] = ring[2]
        return Window(window.buffer, tuple(origin), tuple(extent), ring=ring[:2]), fresh
    return Window(window.buffer, tuple(origin), tuple(extent), window.layout), fresh

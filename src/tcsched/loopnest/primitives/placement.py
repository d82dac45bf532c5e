"""Producer-consumer fusion (`compute_at`): computes a tensor in the loops of its readers.

    for i: T(i) = exp(X(i))          ->    for j:
    for j: Y(j) = T(j) + T(j + 1)            for i in 0:2: T(j + i) = exp(X(j + i))
                                             Y(j) = T(j) + T(j + 1)

Moving a producer changes no stage. Copying one has the witness `LocalOf`.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tcsched.bounds import region
from tcsched.expr import arith, lookup
from tcsched.expr.derivation import LocalOf
from tcsched.expr.nodes import Buffer, Expr
from tcsched.expr.stage import Role, Stage, statement_on
from tcsched.expr.summary import writing
from tcsched.expr.traverse import replace_buffers, substitute
from tcsched.expr.tree import Item, Items, Leaf, Loop, Path, Storage, Tree, leaves
from tcsched.loopnest import edit
from tcsched.loopnest.primitives.arguments import LoopName
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step


def compute_at(tree: Tree, producer: str, loop: LoopName, *, keep: bool = False) -> Tree:
    """Computes, in each iteration of `loop`, the part of `producer` that the iteration reads.

    The producer's loops move there, with their schedule. If it is an output, or is also read
    outside the loop, it stays as well, and the local copy is named `<producer>_local`.

    With `keep=True` it moves even then, and keeps its whole storage. Each of its elements must
    be needed by exactly one iteration.
    """
    buffer, stages = edit.find_producer(tree, producer)
    readers = _readers(tree, buffer, loop)
    last_reader = max(tree.order.index(site.leaf.stage.name) for site in readers)
    needed = [stage for stage in stages if tree.order.index(stage.name) < last_reader]
    if any(stage.is_scatter for stage in needed):
        raise Refusal(f"{producer!r} is a scatter, so no part of it can be computed by itself.")
    if not needed or needed[0].reducer:
        raise Refusal(f"{producer!r} starts from the caller's values, so it cannot be redone.")
    stays = buffer in tree.outputs or len(region.read_sites(tree.body, buffer)) > len(readers)
    stays = stays and not keep
    if keep and (needed != stages or buffer.name in lookup.stored_names(tree)):
        raise Refusal(
            f"{producer!r} is updated later, or is stored at a loop.",
            "leave out keep=.",
            proposals=[[{"keep": None}]],
        )
    local = buffer
    names = {stage.name: stage for stage in needed}
    own: set[str] = set()  # the stages whose loops the copy renames
    if stays:
        own = {
            producer,
            *(x.name for x in lookup.stages_of(tree) if _tensor_of(tree, x) == producer),
        }
        local = Buffer(edit.new_tensor_name(tree, producer, "local"), buffer.dtype, buffer.shape)
        names = {stage.name: _copied(tree, stage, producer, local.name) for stage in needed}

    def redirect(_: Path, leaf: Leaf) -> Leaf:
        stage = replace_buffers(leaf.stage, {buffer: local})
        if copy := names.get(stage.name):
            stage = replace(stage, name=copy.name, role=copy.role, parent=copy.parent)
        return replace(leaf, stage=stage)

    def place(path: Path, body: Items) -> tuple[Items, list[Storage]]:
        if not (sites := region.read_sites(body, buffer)):
            return body, []
        depth = lookup.owner_depth(path, buffer)
        source = _extract(path[depth - 1].body if depth else tree.body, buffer, names)
        around = {outer.var for outer in path}
        source = edit.relabel(tree, source, local.name, lambda x: x.var in around or x.owner in own)
        storage = region.storage_for(tree, path, sites)
        # A guard on sizes alone saves little work, so it is left out. If the loops of a reduction
        # implied it, only the starting value would keep it, and `rfactor` would be refused.
        guard = [c for c in region.shared_guard(sites) if not c.variables <= set(tree.sizes)]
        source = edit.rebind(_restrict(tree, path, source, storage), {}, guard)
        first = next(n for n, item in enumerate(body) if region.read_sites([item], buffer))
        body = (*body[:first], *edit.simplify_leaves(tree, source, path), *body[first:])
        storages = [] if keep else [replace(storage, buffer=local)]
        return edit.map_leaves(body, redirect) if stays else body, storages

    moved = edit.update_scope(tree, loop, place)
    if stays:
        for old, new in names.items():
            moved = edit.insert_stages(moved, old, new.name)
        return edit.witnessed(tree, moved, LocalOf(local, buffer))

    def current(path: Path, leaf: Leaf) -> Leaf | None:
        outside = all(outer.name != loop for outer in path)
        return None if outside and leaf.stage.target == buffer else leaf

    body = edit.map_nests(
        moved.body,
        writing(moved.body, buffer),
        lambda nest: _without_unread(edit.map_leaves(nest, current)),
    )
    return edit.with_body(moved, body)


def _readers(tree: Tree, buffer: Buffer, loop: str) -> list[region.Site]:
    """The reads of `buffer` inside `loop`, which must have some and no write."""
    name, copies = buffer.name, edit.find_loop(tree, loop)
    sites = [site for _, copy in copies for site in region.read_sites(copy.body, buffer)]
    if any(region.write_sites(copy.body, buffer) for _, copy in copies):
        raise Refusal(
            f"{name!r} is already computed inside {loop!r}.",
            f"name a loop that holds a reader of {name!r} and none of its own statements.",
            blames=[name] if sites else [],
        )
    if sites:
        return sites
    inside = [leaf for _, copy in copies for _, leaf in leaves(copy.body)]
    for reader in (site.leaf.stage.target for site in region.read_sites(tree.body, buffer)):
        if any(lookup.reads(leaf, reader) for leaf in inside):
            raise Refusal(
                f"{loop!r} reads {name!r} only through {reader.name!r}, which is computed outside.",
                f"first call compute_at({reader.name!r}, {loop!r}).",
                proposals=[[Step("compute_at", (reader.name, loop)), {}]],
            )
    raise Refusal(
        f"nothing inside {loop!r} reads {name!r}.",
        f"name a loop of a tensor that reads {name!r}; fuse_consumer moves a consumer.",
    )


def _tensor_of(tree: Tree, stage: Stage) -> str:
    """The tensor that a stage is named after. That of an accumulator's stages is not its target."""
    if stage.role in (Role.DEFINITION, Role.UPDATE):
        return stage.parent or stage.name
    statement = lookup.stages_by_name(tree.body).get(stage.parent)
    return _tensor_of(tree, statement) if statement else stage.parent


def _copied(tree: Tree, stage: Stage, tensor: str, copy: str) -> Stage:
    """The stage as `A_local#2` if it is `A#2`, or as `A_local#C` if it is named after C."""
    is_own = _tensor_of(tree, stage) == tensor

    def renamed(name: str) -> str:
        return copy + name.removeprefix(tensor) if is_own else f"{copy}#{name}"

    if stage.role in (Role.DEFINITION, Role.UPDATE):
        return statement_on(copy, replace(stage, name=renamed(stage.name)))
    return replace(stage, name=renamed(stage.name), parent=renamed(stage.parent))


def _extract(items: Items, buffer: Buffer, stages: Collection[str]) -> Items:
    """The part of `items` that runs some stages of `buffer`, with the temporaries local to it."""

    def wanted(path: Path, leaf: Leaf) -> Leaf | None:
        is_local = lookup.owner_depth(path, leaf.stage.target) > 0
        if leaf.stage.target == buffer:
            return leaf if leaf.stage.name in stages and not is_local else None
        return leaf if is_local else None

    return _without_unread(edit.map_leaves(writing(items, buffer), wanted))


def _without_unread(items: Items) -> Items:
    """Drops each temporary of a loop that nothing in the loop reads any longer."""
    result: list[Item] = []
    for item in items:
        if isinstance(item, Leaf):
            result.append(item)
        elif body := _pruned(_without_unread(item.body), item.storages):
            result.append(replace(item, body=body, storages=edit.live_storage(item.storages, body)))
    return tuple(result)


def _pruned(body: Items, storages: tuple[Storage, ...]) -> Items:
    stored = (storage.buffer for storage in edit.live_storage(storages, body))
    unread = {buffer for buffer in stored if not region.read_sites(body, buffer)}
    if not unread:
        return body
    rest = edit.keep_leaves(body, lambda leaf: leaf.stage.target not in unread)
    return _pruned(_without_unread(rest), storages)


def _restrict(tree: Tree, path: Path, items: Items, storage: Storage) -> Items:
    """Guards the writes of the storage's buffer to stay inside it, and shortens their loops."""

    def guarded(_: Path, leaf: Leaf) -> Leaf:
        if leaf.stage.target != storage.buffer:
            return leaf
        return replace(leaf, guard=(*leaf.guard, *region.in_storage(leaf.write, storage)))

    def shortened(item: Item, outer: Path) -> Item:
        if isinstance(item, Leaf):
            return item
        if span := _needed_iterations(tree, outer, item, storage):
            start, count = span
            index = arith.add(item.var, start)
            item = replace(
                item,
                extent=count,
                body=edit.rebind(item.body, {item.var: index}, arith.within(index, 0, item.extent)),
                storages=tuple(substitute(w, {item.var: index}) for w in item.storages),
            )
        return replace(item, body=tuple(shortened(x, (*outer, item)) for x in item.body))

    return tuple(shortened(item, path) for item in edit.map_leaves(items, guarded))


def _needed_iterations(
    tree: Tree, path: Path, loop: Loop, storage: Storage
) -> tuple[Expr, Expr] | None:
    """The start and count of the iterations that can write into the storage, if they are fewer."""
    spans = set()
    for site in region.write_sites(loop.body, storage.buffer):
        dims = [dim for dim, index in enumerate(site.access.indices) if loop.var in index.variables]
        if len(dims) != 1 or storage.extent[dims[0]] == storage.buffer.shape[dims[0]]:
            return None
        index, origin, extent = (
            x[dims[0]] for x in (site.access.indices, storage.origin, storage.extent)
        )
        step = arith.coefficient(index, loop.var) or 0
        facts = lookup.facts_at(tree, (*path, loop, *site.loops))
        rest = arith.sub(index, arith.mul(loop.var, step))
        if step <= 0 or (ends := region.bounds_over(rest, site.loops, facts)) is None:
            return None
        low, high = ends
        start = arith.ceil_div(arith.sub(origin, high), step)
        last = arith.div(arith.sub(arith.add(origin, extent, -1), low), step)
        count = arith.add(arith.sub(last, start), 1)
        if not count.variables <= set(tree.sizes):
            count = arith.add(arith.div(arith.add(extent, -1, arith.sub(high, low)), step), 1)
        spans.add((start, count))
    if len(spans) != 1:
        return None
    ((start, count),) = spans
    fewer = not lookup.facts_at(tree, path).proves(arith.at_least(count, loop.extent))
    return (start, count) if fewer and count.variables <= set(tree.sizes) else None

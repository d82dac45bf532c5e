"""Consumer fusion: moves a consumer into its producer's loops, as an epilogue.

for i, j: T(i, j) = ...        fuse_consumer(Y, T.i)    for i:  (stores one row of T)
for i, j: Y(i, j) = f(T(i, j))                              for j: T(i, j) = ...
                                                            for j: Y(i, j) = f(T(i, j))
"""

from __future__ import annotations

from dataclasses import replace

from tcsched.bounds import region
from tcsched.expr import arith, lookup
from tcsched.expr.nodes import Buffer, Expr, Load
from tcsched.expr.stage import Role, Stage, short_name
from tcsched.expr.summary import reading, running, summary, writing
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Item, Items, Leaf, Loop, Path, Storage, Tree, leaves
from tcsched.loopnest import edit
from tcsched.loopnest.primitives.arguments import LoopName
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step


def fuse_consumer(tree: Tree, consumer: str, loop: LoopName) -> Tree:
    """Runs `consumer` at the end of each iteration of `loop`, on the elements just produced.

    `consumer` is a tensor, meaning all its statements outside the loop, or one statement such as
    `C#2`. It gets copies of the producer's loops, named after itself. A temporary that is then
    used only inside the loop is stored there.
    """
    if all(x.name != consumer or x.role is Role.DEFINITION for x in lookup.stages_of(tree)):
        edit.find_tensor(tree, consumer)
    sources: list[Buffer] = []
    for stage in _waiting(tree, consumer, loop):
        if (source := _source(tree, stage, loop)) is not None:
            tree = _fuse(tree, stage, loop, *source)
            sources.append(source[0].target)
        elif not sources:
            tree = _hoist(tree, stage, loop)
    if not sources:
        raise Refusal(
            f"{consumer!r} has no statement outside {loop!r} that reads, element by element, "
            "a tensor computed inside it.",
            f"for a stencil or a gather, use compute_at at a loop of {consumer!r}.",
            proposals=[
                [Step("compute_at", (x.target.name, ...))]
                for x in lookup.stages_of(tree)
                if x.name in _inside(tree, loop)
            ],
        )
    for buffer in dict.fromkeys(sources):
        tree = _store_inside(tree, buffer, loop)
    return tree


def _inside(tree: Tree, loop: str) -> set[str]:
    return {leaf.stage.name for _, x in edit.find_loop(tree, loop) for _, leaf in leaves(x.body)}


def _waiting(tree: Tree, consumer: str, loop: str) -> list[Stage]:
    """The consumer's stages that come after the loop's first stage, and after its own in there."""
    inside = _inside(tree, loop)
    stages = lookup.stages_of(tree)
    ranks = [rank for rank, stage in enumerate(stages) if stage.name in inside]
    start = max((rank for rank in ranks if stages[rank].target.name == consumer), default=ranks[0])
    return [
        stage
        for stage in stages[start:]
        if stage.name not in inside
        and (consumer in (stage.target.name, stage.name) or stage.starts(consumer))
    ]


def _source(tree: Tree, consumer: Stage, loop: str) -> tuple[Stage, Load] | None:
    """The last stage in the loop whose elements `consumer` reads one by one, and that read."""
    axes = {axis.var for axis in consumer.axes}
    reads = loads(consumer.value)
    if consumer.reducer and not consumer.reduction_axes:
        reads.append(Load(consumer.target, consumer.indices))
    inside = _inside(tree, loop)
    for stage in reversed(lookup.stages_of(tree)[: tree.order.index(consumer.name)]):
        if stage.name in inside and not stage.is_scatter:
            for read in reads:
                plain = len(axes & set(read.indices)) == len(read.indices)
                if read.buffer == stage.target and plain:
                    return stage, read
    return None


def _is(stage: Stage) -> lookup.LeafTest:
    return lambda leaf: leaf.stage.name == stage.name


def _without(items: Items, stage: Stage) -> Items:
    def others(nest: Items) -> Items:
        return edit.keep_leaves(nest, lambda leaf: leaf.stage.name != stage.name)

    return edit.map_nests(items, running(items, stage.name), others)


def _hoist(tree: Tree, stage: Stage, loop: str) -> Tree:
    """Moves a stage, such as a starting value, in front of the nest that holds `loop`."""

    def move(items: Items) -> Items:
        first = next(n for n, item in enumerate(items) if loop in summary(item).loops)
        later = edit.keep_leaves(running(items[first + 1 :], stage.name), _is(stage))
        rest = _without(items[first + 1 :], stage)
        home = items[first]
        if not later and isinstance(home, Loop) and home.name != loop:
            home = replace(home, body=move(home.body))
        return (*items[:first], *later, home, *rest)

    return replace(tree, body=move(tree.body))


def _check_unscheduled(tree: Tree, consumer: Stage, loop: str) -> None:
    around = {outer.var for path, _ in edit.find_loop(tree, loop) for outer in path}
    paths = [
        path for path, leaf in leaves(running(tree.body, consumer.name)) if _is(consumer)(leaf)
    ]
    own = [outer for path in paths for outer in path if outer.var not in around]
    plain = [x for x in own if x.kind == "serial" and not x.storages and not x.prefetches]
    in_order = [short_name(x.var) for x in own] == [short_name(a.var) for a in consumer.axes]
    if len(paths) > 1 or plain != own or not in_order:
        raise Refusal(
            f"the loops of {consumer.name!r} have been scheduled, and this step replaces them.",
            f"take this step first, and then schedule the loops that it gives {consumer.name!r}.",
            blames=[axis.var.name for axis in consumer.axes],
        )


def _fuse(tree: Tree, consumer: Stage, loop: str, producer: Stage, read: Load) -> Tree:
    _check_unscheduled(tree, consumer, loop)
    rest = replace(tree, body=_without(tree.body, consumer))
    free = [axis for axis in consumer.axes if axis.var not in read.indices]

    def consumer_leaf(leaf: Leaf) -> Leaf | None:
        if not _is(producer)(leaf):
            return None
        known: dict[Expr, Expr] = dict(zip(read.indices, leaf.write.indices, strict=True))
        point = tuple(known.get(a.var, arith.add(a.var, a.start)) for a in consumer.axes)
        ranges = [
            condition
            for axis in consumer.axes
            if axis.var in known
            for condition in arith.within(known[axis.var], axis.start, axis.stop)
        ]
        made = Leaf(consumer, point)
        return replace(made, guard=(*leaf.guard, *ranges, *map(made.bind, consumer.condition)))

    def with_free_axes(item: Item) -> Item:
        for axis in reversed(free) if isinstance(item, Leaf) else ():
            item = Loop(axis.var, axis.extent, (item,))
        return item

    def epilogue(path: Path, items: Items) -> Items:
        made = edit.map_items(edit.mirror(items, consumer_leaf), with_free_axes)
        made = edit.relabel(rest, made, consumer.name, lambda _: True)
        return edit.simplify_leaves(tree, made, path)

    def fused(path: Path, items: Items) -> Items:
        """Adds the consumer to each copy of the loop, and after each tail of the producer."""
        result: list[Item] = []
        for item in items:
            if isinstance(item, Loop) and loop in summary(item).loops:
                inner = (*path, item)
                is_home = item.name == loop
                body = (
                    item.body + epilogue(inner, item.body) if is_home else fused(inner, item.body)
                )
                result.append(replace(item, body=body))
            elif producer.name in summary(item).stages:
                result += (item, *epilogue(path, (item,)))
            else:
                result.append(item)
        return tuple(result)

    return replace(rest, body=fused((), rest.body))


def _store_inside(tree: Tree, buffer: Buffer, loop: str) -> Tree:
    """Stores a temporary at `loop`, if each iteration keeps to the elements it writes."""
    nests = (*writing(tree.body, buffer), *reading(tree.body, buffer))
    users = [
        path
        for path, leaf in leaves(nests)
        if leaf.stage.target == buffer or lookup.reads(leaf, buffer)
    ]
    depths = [[outer.name for outer in path] for path in users]
    if buffer in tree.outputs or any(loop not in names for names in depths):
        return tree
    if any(
        lookup.owner_depth(p, buffer) > n.index(loop) for p, n in zip(users, depths, strict=True)
    ):
        return tree
    for _, copy in edit.find_loop(tree, loop):
        writes, reads = (f(copy.body, buffer) for f in (region.write_sites, region.read_sites))
        is_stencil = any(len(region.read_sites([site.leaf], buffer)) > 1 for site in reads)
        if is_stencil or (reads and not writes):
            return tree

    def place(path: Path, body: Items) -> tuple[Items, list[Storage]]:
        sites = region.write_sites(body, buffer)
        if not sites:
            return body, []
        storage = region.storage_for(tree, path, sites)
        return body, [replace(storage, layout=region.loop_order_layout(sites[-1]))]

    def pruned(x: Item) -> Item:
        return (
            x if isinstance(x, Leaf) else replace(x, storages=edit.live_storage(x.storages, x.body))
        )

    placed = edit.update_scope(tree, loop, place)
    writers = writing(placed.body, buffer)
    body = edit.map_nests(placed.body, writers, lambda nest: edit.map_items(nest, pruned))
    return edit.with_body(placed, body)

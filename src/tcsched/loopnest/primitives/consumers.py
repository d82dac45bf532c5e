"""The primitive that moves a consumer into its producer's loops."""

from __future__ import annotations

from dataclasses import replace

from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, Load
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Item, Leaf, Loop, Path, Tree, Window, leaves
from tcsched.loopnest import edit, region
from tcsched.loopnest.edit import Items, Refusal


def fuse_consumer(tree: Tree, consumer: str, loop: str) -> Tree:
    """Runs `consumer` at the end of each iteration of `loop`, on the elements just produced.

    `consumer` is a tensor, meaning all its statements outside the loop, or one statement such as
    `C#2`. It gets copies of the producer's loops, named after itself. A temporary that is then
    used only inside the loop is stored there.
    """
    if consumer not in tree.order or "#" not in consumer:
        edit.find_tensor(tree, consumer)
    inside = {leaf.stage.name for _, x in edit.find_loop(tree, loop) for _, leaf in leaves(x.body)}
    first = min(map(tree.order.index, inside))
    last_inside = [
        s for s in edit.stages_of(tree) if s.name in inside and s.target.name == consumer
    ]
    start = tree.order.index(last_inside[-1].name) if last_inside else first
    stages = [
        stage
        for stage in edit.stages_of(tree)[start:]
        if stage.name not in inside
        and (consumer in (stage.target.name, stage.name) or stage.name == f"{consumer}#init")
    ]
    sources: list[Buffer] = []
    for stage in stages:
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
        )
    for buffer in dict.fromkeys(sources):
        tree = _store_inside(tree, buffer, loop)
    return tree


def _source(tree: Tree, consumer: Stage, loop: str) -> tuple[Stage, Load] | None:
    """The last stage in the loop whose elements `consumer` reads one by one, and that read."""
    axes = {axis.var for axis in consumer.axes}
    reads = loads(consumer.value)
    if consumer.reducer and not consumer.reduction_axes:
        reads.append(Load(consumer.target, consumer.indices))
    inside = {leaf.stage.name for _, x in edit.find_loop(tree, loop) for _, leaf in leaves(x.body)}
    for stage in reversed(edit.stages_of(tree)[: tree.order.index(consumer.name)]):
        if stage.name in inside and not stage.is_scatter:
            for read in reads:
                plain = len(axes & set(read.indices)) == len(read.indices)
                if read.buffer == stage.target and plain:
                    return stage, read
    return None


def _is(stage: Stage) -> edit.LeafTest:
    return lambda leaf: leaf.stage.name == stage.name


def _hoist(tree: Tree, stage: Stage, loop: str) -> Tree:
    """Moves a stage, such as a starting value, in front of the nest that holds `loop`."""

    def holds_loop(item: Item) -> bool:
        return any(loop in (outer.name for outer in path) for path, _ in leaves([item]))

    def move(items: Items) -> Items:
        first = next(n for n, item in enumerate(items) if holds_loop(item))
        later = edit.keep_leaves(items[first + 1 :], _is(stage))
        rest = edit.keep_leaves(items[first + 1 :], lambda leaf: not _is(stage)(leaf))
        home = items[first]
        if not later and isinstance(home, Loop) and home.name != loop:
            home = replace(home, body=move(home.body))
        return (*items[:first], *later, home, *rest)

    return replace(tree, body=move(tree.body))


def _fuse(tree: Tree, consumer: Stage, loop: str, producer: Stage, read: Load) -> Tree:
    around = {outer.var for path, _ in edit.find_loop(tree, loop) for outer in path}
    places = [(path, leaf) for path, leaf in leaves(tree.body) if _is(consumer)(leaf)]
    own = [outer for outer in places[0][0] if outer.var not in around]
    if (
        len(places) > 1
        or len(own) != len(consumer.axes)
        or any(x.kind != "serial" or x.windows or x.prefetches for x in own)
    ):
        raise Refusal(
            f"the loops of {consumer.name!r} have been scheduled, and this step replaces them.",
            "take this step first.",
        )
    rest = replace(tree, body=edit.keep_leaves(tree.body, lambda leaf: not _is(consumer)(leaf)))
    free = [axis for axis in consumer.axes if axis.var not in read.indices]

    def twin(leaf: Leaf) -> Leaf | None:
        if not _is(producer)(leaf):
            return None
        known: dict[Expr, Expr] = dict(zip(read.indices, leaf.write.indices, strict=True))
        point = tuple(known.get(a.var, arith.add(a.var, a.start)) for a in consumer.axes)
        ranges = [
            condition
            for axis in consumer.axes
            if axis.var in known
            for condition in region.inside(known[axis.var], axis.start, axis.extent)
        ]
        made = Leaf(consumer, point)
        return replace(made, guard=(*leaf.guard, *ranges, *map(made.bind, consumer.condition)))

    def with_free_axes(items: Items) -> Items:
        result: list[Item] = []
        for item in items:
            if isinstance(item, Loop):
                item = replace(item, body=with_free_axes(item.body))
            else:
                for axis in reversed(free):
                    item = Loop(axis.var, axis.extent, (item,))
            result.append(item)
        return tuple(result)

    def append(path: Path, body: Items) -> tuple[Items, list[Window]]:
        made = with_free_axes(edit.mirror(body, twin))
        made = edit.relabel(rest, made, consumer.name, lambda _: True)
        return (*body, *edit.tidy(tree, made, path)), []

    return edit.update_scope(rest, loop, append)


def _store_inside(tree: Tree, buffer: Buffer, loop: str) -> Tree:
    """Gives a temporary a window at `loop`, if each iteration keeps to the elements it writes."""
    users = [
        path
        for path, leaf in leaves(tree.body)
        if leaf.stage.target == buffer or edit.reads(leaf, buffer)
    ]
    depths = [[outer.name for outer in path] for path in users]
    if buffer in tree.outputs or any(loop not in names for names in depths):
        return tree
    if any(edit.owner_depth(p, buffer) > n.index(loop) for p, n in zip(users, depths, strict=True)):
        return tree
    for _, copy in edit.find_loop(tree, loop):
        writes, reads = (f(copy.body, buffer) for f in (region.write_sites, region.read_sites))
        if reads and not writes:
            return tree

    def place(path: Path, body: Items) -> tuple[Items, list[Window]]:
        sites = region.write_sites(body, buffer)
        if not sites:
            return body, []
        window = region.window_for(tree, path, sites)
        return body, [replace(window, layout=region.loop_order_layout(sites[-1]))]

    placed = edit.update_scope(tree, loop, place)
    return edit.with_body(placed, edit.drop_dead_windows(placed.body))

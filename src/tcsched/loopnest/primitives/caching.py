"""Packing (`cache_read`): copies what a loop reads into a local buffer, in any layout.

    for i:                        ->    for i:
      for j: Y(i, j) = X(j, i)            for j: X_cache(j, i) = X(j, i)
                                          for j: Y(i, j) = X_cache(j, i)

Its witness is `CopyOf`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tcsched.bounds import region
from tcsched.expr import arith, lookup
from tcsched.expr.derivation import CopyOf
from tcsched.expr.nodes import Buffer, Cast, Expr, Load, Node, Var
from tcsched.expr.stage import Axis, Stage, short_name, unused
from tcsched.expr.summary import reading
from tcsched.expr.traverse import loads, rewrite
from tcsched.expr.tree import Item, Items, Leaf, Loop, Path, Storage, Tree
from tcsched.loopnest import edit
from tcsched.loopnest.limits import MAX_FACTOR
from tcsched.loopnest.padding import Padding, find_padding
from tcsched.loopnest.primitives.arguments import Layout, LoopName, wider
from tcsched.loopnest.refusal import Refusal


def cache_read(
    tree: Tree,
    tensor: str,
    loop: LoopName | None = None,
    *,
    layout: Layout | None = None,
    consumer: str | None = None,
    read: int | None = None,
    dtype: str | None = None,
    padded: bool = False,
) -> Tree:
    """Copies what each iteration of `loop` (or the call) reads of `tensor` into `<tensor>_cache`.

    `layout="packed"` stores the copy in the order in which the loops read it. A list gives the
    stored dimensions, outermost first: a number is a dimension, and `(dimension, n)` its blocks
    of n, so `[(1, 16), 0, 1]` is panels of 16 columns. `consumer` limits the step to the reads
    of one tensor, or of a statement such as `C#2`, and `read` to one of a statement's distinct
    reads, counted from 0. `dtype` widens the elements as they are copied.

    With `padded`, a read such as `i >= 1 ? X(i - 1) : 0` is copied whole, condition and fill value
    included. The copy then reaches outside the tensor, and is read with no condition.
    """
    buffer = edit.find_tensor(tree, tensor)
    only = None if consumer is None else _statements_of(tree, consumer, buffer, read is not None)

    def sites_in(body: Items, source: Buffer = buffer) -> list[region.Site]:
        sites = region.read_sites(body, source)
        return [site for site in sites if only is None or site.leaf.stage.name in only]

    bodies = [tree.body] if loop is None else [x.body for _, x in edit.find_loop(tree, loop)]
    readers = {site.leaf.stage.name: site.leaf.stage for b in bodies for site in sites_in(b)}
    if not readers:
        raise Refusal(
            f"nothing {'in the nest' if loop is None else 'in this loop'} reads {tensor!r}."
        )
    if home := lookup.stored_inside((item for body in bodies for item in body), buffer):
        raise Refusal(
            f"{tensor!r} exists only inside {home.name!r}.", "name that loop, or one inside it."
        )
    ranks = [tree.order.index(name) for name in readers]
    first, last = min(ranks), max(ranks)
    if any(stage.target == buffer for stage in lookup.stages_of(tree)[first:last]):
        raise Refusal(
            f"{tensor!r} is updated between these reads of it.",
            "name a loop, or a consumer, that has only one of them.",
        )
    clones = dict.fromkeys(site.leaf.stage for body in bodies for site in sites_in(body))
    chosen = None if read is None else _nth_read(readers[tree.order[first]], buffer, read)
    if chosen is not None and (padded or len(readers) > 1):
        raise Refusal(
            "read= is for the plain reads of a single statement.",
            "leave out padded=True."
            if padded
            else "name a loop, or a consumer, that has only one.",
            proposals=[[{"padded": None}]] * padded,
        )
    padding = _padding(tree, clones, buffer) if padded else None
    model = padding.buffer if padding else buffer
    cache = Buffer(edit.new_tensor_name(tree, tensor, "cache"), wider(model, dtype), model.shape)
    labels = _labels(readers[tree.order[first]], buffer, read or 0)
    axes = tuple(
        Axis(Var(f"{cache.name}.{label}"), arith.ZERO, extent)
        for label, extent in zip(labels, cache.shape, strict=True)
    )
    indices = tuple(axis.var for axis in axes)
    value = padding.element(indices) if padding else Load(buffer, indices)
    copy = Stage(cache.name, cache, axes, indices, arith.cast(cache.dtype, value))

    def from_cache(item: Node) -> Node:
        match item:
            case Load(source, subscripts) if source == buffer and chosen in (None, item):
                return arith.cast(buffer.dtype, Load(cache, subscripts))
            case Cast(wanted, Cast(_, Load(source) as new)) if source == cache:
                return arith.cast(wanted, new) if item.value.dtype is buffer.dtype else item
        return item

    def redirect(_: Path, leaf: Leaf) -> Leaf:
        if leaf.stage.name not in readers:
            return leaf
        stage = padding.apply(leaf.stage, cache) if padding else rewrite(leaf.stage, from_cache)
        return replace(leaf, stage=stage)

    def place(path: Path, body: Items) -> tuple[Items, list[Storage]]:
        body = edit.map_nests(body, reading(body, buffer), lambda x: edit.map_leaves(x, redirect))
        if not (sites := sites_in(body, cache)):
            return body, []
        storage = region.storage_for(tree, path, sites)
        if layout == "packed":
            storage = replace(storage, layout=region.packed_layout(tree, path, sites[0]))
        elif layout is not None:
            storage = replace(storage, layout=_parse_layout(layout, buffer))
        nest = edit.simplify_leaves(
            tree, _copy_nest(copy, storage, region.shared_guard(sites)), path
        )
        at = next(n for n, item in enumerate(body) if sites_in((item,), cache))
        return (*body[:at], *nest, *body[at:]), [storage]

    order = (*tree.order[:first], copy.name, *tree.order[first:])
    cached = replace(edit.update_scope(tree, loop, place), order=order)
    return edit.witnessed(tree, cached, CopyOf(cache))


def _statements_of(tree: Tree, consumer: str, source: Buffer, single: bool) -> set[str]:
    """The statements that `consumer` names. With `single`, a tensor means just its first."""
    stages = lookup.stages_of(tree)
    if consumer in tree.order and consumer not in lookup.buffers_of(tree):
        return {consumer}
    target = edit.find_tensor(tree, consumer)
    own = [
        s
        for s in stages
        if target.name in (s.target.name, edit.public_name(tree, s.target.name))
        and any(x.buffer == source for x in loads(s))
    ]
    names = {stage.name for stage in own}
    return {consumer} if single and consumer in names else names


def _padding(tree: Tree, stages: Iterable[Stage], buffer: Buffer) -> Padding:
    if (padding := find_padding(tree, stages, buffer)) is None:
        raise Refusal(
            f"no read of {buffer.name!r} here has a condition that depends only on its subscripts "
            "and keeps them in bounds.",
            "leave out padded=True.",
            proposals=[[{"padded": None}]],
        )
    return padding


def _nth_read(reader: Stage, buffer: Buffer, number: int) -> Load:
    found = [load for load in loads(reader) if load.buffer == buffer]
    if not 0 <= number < len(found):
        known = ", ".join(f"{n} is {load}" for n, load in enumerate(found))
        raise Refusal(f"{reader.name!r} has no read {number} of {buffer.name!r}: {known}.")
    return found[number]


def _labels(reader: Stage, buffer: Buffer, number: int) -> list[str]:
    """A name for each dimension: that of the first axis in the reader's subscript."""
    labels: list[str] = []
    access = _nth_read(reader, buffer, number)
    for dim, index in enumerate(access.indices):
        names = [short_name(axis.var) for axis in reader.axes if axis.var in index.variables]
        labels.append(unused(names[0] if names else f"d{dim}", labels))
    return labels


def _parse_layout(layout: Layout, buffer: Buffer) -> tuple[tuple[int, int], ...]:
    entries: list[tuple[int, int]] = []
    steps: dict[int, int] = {}
    for entry in layout if isinstance(layout, tuple) else [None]:
        match (entry, 1) if type(entry) is int else entry:
            case (int(dim), int(step)) if 0 <= dim < len(buffer.shape) and 0 < step <= MAX_FACTOR:
                if dim in steps and (steps[dim] <= step or steps[dim] % step):
                    raise Refusal(f"each block of dimension {dim} must divide the one before it.")
                steps[dim] = step
                entries.append((dim, step))
            case _:
                raise Refusal(
                    f"{layout!r} is not a layout of the {len(buffer.shape)} dimensions "
                    f"of {buffer.name!r}.",
                    'use "packed", or a list of dimensions and (dimension, block size) pairs.',
                )
    for dim in range(len(buffer.shape)):
        if steps.get(dim) != 1:
            raise Refusal(f"the layout leaves out dimension {dim} of {buffer.name!r}.")
    return tuple(entries)


def _copy_nest(copy: Stage, storage: Storage, guard: list[Expr]) -> Items:
    """Loops that fill the storage in the order in which it is stored."""
    layout = region.layout_of(storage)
    names: list[str] = []
    offsets: list[Expr] = [arith.ZERO] * len(copy.axes)
    for dim, step in layout:
        levels = [other for d, other in layout if d == dim]
        suffix = "" if len(levels) == 1 else "_inner" if step == 1 else "_outer"
        names.append(unused(copy.axes[dim].var.name + suffix, names))
        offsets[dim] = arith.combination([(offsets[dim], 1), (Var(names[-1]), step)])
    point = tuple(map(arith.add, storage.origin, offsets))
    for offset, count, index, axis in zip(offsets, storage.extent, point, copy.axes, strict=True):
        guard = [*guard, arith.less(offset, count), *arith.within(index, axis.start, axis.stop)]
    item: Item = Leaf(copy, point, tuple(guard))
    for name, extent in reversed(list(zip(names, region.stored_extents(storage), strict=True))):
        item = Loop(Var(name), extent, (item,))
    return (item,)

"""Builds stages and trees by hand, and rewrites them with no regard for what is legal.

Expressions and buffers may be given as handles.
"""

from dataclasses import replace

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.nodes import Var, as_index
from tcsched.expr.stage import Axis, Program, Stage
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Leaf, Loop, Storage
from tcsched.loopnest.construct import unscheduled
from tests.ir import handle_of, lifted, plain


def buffer(name, *shape):
    return tc.Buffer(name, "float32", shape)


@lifted
def stage(name, target, ranges, value, reducer=None, left=None):
    """`ranges` maps axis names to extents; `value` and `left` take the axes."""
    axes = tuple(Axis(Var(f"{name}.{n}"), arith.ZERO, as_index(e)) for n, e in ranges.items())
    names = [handle_of(axis.var) for axis in axes]
    indices = tuple(map(as_index, plain(left(*names) if left else names[: len(target.shape)])))
    stored = plain(tc.cast(target.dtype, value(*names)))
    return Stage(name, target, axes, indices, stored, reducer)


@lifted
def leaf(stage, *point, guard=()):
    return Leaf(stage, tuple(map(as_index, point)), tuple(guard))


@lifted
def loop(var, extent, *body, kind="serial", storages=()):
    return Loop(var, as_index(extent), body, kind, tuple(storages))


@lifted
def storage(buffer, origin, extent, ring=None):
    return Storage(buffer, tuple(map(as_index, origin)), tuple(map(as_index, extent)), ring=ring)


def nest(stage):
    item = leaf(stage, *[axis.var for axis in stage.axes])
    for axis in reversed(stage.axes):
        item = loop(axis.var, axis.stop, item)
    return item


@lifted
def tree(stages, *body, inputs=(), outputs=None, storages=()):
    """The last stage's target is the output. With no body, each stage gets a nest of its own."""
    outputs = tuple(outputs or [stages[-1].target])
    start = unscheduled(Program(tuple(inputs), outputs, tuple(stages)))
    return replace(start, body=body or tuple(map(nest, stages)), storages=tuple(storages))


def edit(root, name, change):
    """Replaces each loop called `name` by the items that `change` makes of it."""
    body = []
    for item in root.body:
        if isinstance(item, Leaf):
            body.append(item)
        else:
            body += change(item) if item.name == name else [edit(item, name, change)]
    return replace(root, body=tuple(body))


@lifted
def bound(items, values, guard=()):
    """The items with loop variables replaced, and one more guard on each leaf."""

    def put(exprs):
        return tuple(substitute(expr, values) for expr in exprs)

    return [
        Leaf(item.stage, put(item.point), put(item.guard) + tuple(guard))
        if isinstance(item, Leaf)
        else Loop(
            item.var,
            substitute(item.extent, values),
            tuple(bound(item.body, values, guard)),
            item.kind,
            put(item.storages),
        )
        for item in items
    ]


def split(root, name, factor, tail=False):
    outer, inner, rest = (tc.Var(f"{name}_{part}") for part in ("outer", "inner", "tail"))

    def change(old):
        def part(var, extent, value, guard=()):
            values = {old.var: value.node}
            storages = [substitute(storage, values) for storage in old.storages]
            return loop(var, extent, *bound(old.body, values, guard), storages=storages)

        extent = handle_of(old.extent)
        value, whole = outer * factor + inner, extent // factor
        if tail:
            last = part(rest, extent % factor, whole * factor + rest)
            return [loop(outer, whole, part(inner, factor, value)), last]
        masked = part(inner, factor, value, [value < extent])
        return [loop(outer, arith.ceil_div(old.extent, factor), masked)]

    return edit(root, name, change)


def _perfect(old):
    return len(old.body) == 1 and isinstance(old.body[0], Loop) and not old.storages


def swap(root, name):
    """Moves the loop `name` one place inwards, where its body is one loop."""

    def change(old):
        if not _perfect(old) or old.var in old.body[0].extent.variables:
            return [old]
        inner = old.body[0]
        moved = replace(old, body=inner.body, storages=inner.storages)
        return [replace(inner, body=(moved,), storages=())]

    return edit(root, name, change)


def fuse(root, name):
    """Fuses the loop `name` with the one inside it, into `name` + "_fused"."""

    def change(old):
        if not _perfect(old) or old.var in old.body[0].extent.variables:
            return [old]
        inner, both = old.body[0], Var(f"{name}_fused")
        values = {old.var: arith.div(both, inner.extent), inner.var: arith.mod(both, inner.extent)}
        extent = arith.mul(old.extent, inner.extent)
        storages = [substitute(storage, values) for storage in inner.storages]
        return [loop(both, extent, *bound(inner.body, values), storages=storages)]

    return edit(root, name, change)


def mark(root, name, kind):
    return edit(root, name, lambda old: [replace(old, kind=kind)])

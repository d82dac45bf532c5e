"""Turns a loop's prefetch requests into statements."""

from __future__ import annotations

from collections.abc import Iterator

from tcsched.expr import arith
from tcsched.expr.nodes import Checked, Load, Node
from tcsched.expr.stmt import For, If, Prefetch, Stmt
from tcsched.expr.traverse import loads, rewrite, substitute
from tcsched.expr.tree import Loop, Path, Tree
from tcsched.loopnest import region
from tcsched.loopnest.edit import buffers_of, facts_at
from tcsched.loopnest.partition import specialized

_LINE = 64  # bytes; where lines are longer, some hints are merely repeated


def prefetches(tree: Tree, path: Path, loop: Loop) -> Iterator[Stmt]:
    for name, distance in loop.prefetches:
        buffer = buffers_of(tree).get(name)
        if buffer is not None and buffer in (*tree.inputs, *tree.outputs):
            hints = (
                _hint(tree, path, loop, s, distance) for s in region.read_sites(loop.body, buffer)
            )
            yield from dict.fromkeys(hint for hint in hints if hint is not None)


def can_prefetch(tree: Tree, access: Load) -> bool:
    """Whether the address can be worked out early, with no read that might fail."""
    inner = loads(access)[1:]
    return all(load.buffer in tree.inputs and _unchecked(load) == load for load in inner)


def _unchecked(access: Load) -> Load:
    def rule(item: Node) -> Node:
        return item.index if isinstance(item, Checked) else item

    return rewrite(access, rule)


def _hint(tree: Tree, path: Path, loop: Loop, site: region.Site, distance: int) -> Stmt | None:
    if not can_prefetch(tree, site.access):
        return None
    access = _unchecked(site.access)
    reads_subscripts = len(loads(access)) > 1
    guard = [arith.less(loop.var, loop.extent), *site.leaf.guard] if reads_subscripts else []
    stmt: Stmt = Prefetch(access.buffer, access.indices)
    stmt = If(arith.all_of(guard), stmt) if guard else stmt
    strides = access.buffer.strides or (arith.ONE,)
    for inner in reversed(site.loops):
        if inner.var not in access.variables:
            stmt = substitute(stmt, {inner.var: arith.ZERO})
            continue
        count, step = inner.extent, region.coefficient(access.indices[-1], inner.var) or 0
        others = any(inner.var in index.variables for index in access.indices[:-1])
        if step > 0 and strides[-1] == arith.ONE and not others:
            per_line = max(1, _LINE // (step * access.dtype.size))
            count = arith.ceil_div(count, per_line)
            stmt = substitute(stmt, {inner.var: inner.var * per_line})
        short = (arith.constant(count) or 99) <= 8
        stmt = For(inner.var, 0, count, stmt, "unrolled" if short else "serial")
    stmt = substitute(stmt, {loop.var: loop.var + distance})
    return specialized(stmt, facts_at(tree, (*path, loop)))

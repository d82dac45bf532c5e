"""Turns a loop's prefetch requests into statements."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tcsched.expr import arith
from tcsched.expr.nodes import Checked, Expr, Load, Node
from tcsched.expr.stmt import For, If, Prefetch, Stmt
from tcsched.expr.traverse import loads, rewrite, substitute
from tcsched.expr.tree import Loop, Path, Tree
from tcsched.loopnest import region
from tcsched.loopnest.edit import buffers_of, facts_at, owner_depth
from tcsched.loopnest.partition import specialized

_LINE = 64  # bytes; where lines are longer, some hints are merely repeated


def prefetches(
    tree: Tree, path: Path, loop: Loop, localized: Callable[[Expr], Expr]
) -> Iterator[Stmt]:
    """The hints for one iteration. `localized` gives an access in the storage around `loop`."""
    for name, distance in loop.prefetches:
        buffer = buffers_of(tree).get(name)
        hints = []
        for site in [] if buffer is None else region.read_sites(loop.body, buffer):
            is_local = owner_depth((loop, *site.loops), site.access.buffer) > 0
            if can_prefetch(tree, site.access) and not is_local:
                access = localized(rewrite(site.access, _unchecked))
                assert isinstance(access, Load)
                hint = substitute(_hint(access, site.loops), {loop.var: loop.var + distance})
                hints.append(specialized(hint, facts_at(tree, (*path, loop))))
        yield from dict.fromkeys(hints)


def can_prefetch(tree: Tree, access: Load) -> bool:
    """Whether all that the address depends on is there ahead of time."""
    return all(load.buffer in tree.inputs for load in loads(access)[1:])


def _unchecked(item: Node) -> Node:
    return item.index if isinstance(item, Checked) else item


def _hint(access: Load, loops: Path) -> Stmt:
    # The program may never make the reads in the subscripts, so each is guarded, inner ones first.
    guard = [
        condition
        for load in sorted(loads(access)[1:], key=lambda load: len(loads(load)))
        for index, extent in zip(load.indices, load.buffer.shape, strict=True)
        for condition in region.inside(index, arith.ZERO, extent)
    ]
    stmt: Stmt = Prefetch(access.buffer, access.indices)
    stmt = If(arith.all_of(guard), stmt) if guard else stmt
    strides = access.buffer.strides or (arith.ONE,)
    for inner in reversed(loops):
        if inner.var not in access.variables:
            continue
        count, step = inner.extent, region.coefficient(access.indices[-1], inner.var) or 0
        others = any(inner.var in index.variables for index in access.indices[:-1])
        if step > 0 and strides[-1] == arith.ONE and not others:
            per_line = max(1, _LINE // (step * access.dtype.size))
            count = arith.ceil_div(count, per_line)
            stmt = substitute(stmt, {inner.var: inner.var * per_line})
        short = (arith.constant(count) or 99) <= 8
        stmt = For(inner.var, 0, count, stmt, "unrolled" if short else "serial")
    return stmt

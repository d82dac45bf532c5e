"""Software prefetching: turns a loop's requests into `prefetch` statements.

A request either runs some iterations ahead of its access, or is spread over an inner loop, whose
iterations each ask for their share of the next tile.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tcsched.bounds import region
from tcsched.bounds.region import Site
from tcsched.expr import arith
from tcsched.expr.lookup import buffers_of, facts_at, owner_depth
from tcsched.expr.nodes import Buffer, Expr, Load, Var
from tcsched.expr.stmt import For, Prefetch, Stmt
from tcsched.expr.traverse import loads, rewrite, substitute
from tcsched.expr.tree import Hint, Loop, Path, Tree, leaves, loops
from tcsched.hardware.cpu import LINE, PAGE
from tcsched.lower.flatten import linearized, offset, strides_of
from tcsched.lower.simplify import simplify
from tcsched.lower.storage import Localize
from tcsched.lower.traverse import when

_UNROLLED = 8  # iterations of a loop of requests
_FRACTIONS = 64  # of an element, the unit of how much one iteration prefetches


def prefetches(tree: Tree, path: Path, loop: Loop, localized: Localize) -> Iterator[Stmt]:
    """The hints for one iteration of `loop`: its own, and its share of those spread over it."""
    found = [
        _ahead(path, loop, site, hint.distance, localized)
        for hint in loop.prefetches
        if all(inner.name != hint.within for _, inner in loops(loop.body))
        for site in touching(tree, loop, hint.tensor)
    ]
    for depth, outer in enumerate(path, 1):
        for hint in outer.prefetches:
            if hint.within == loop.name and not _only_starts(loop):
                found += _spread(tree, path[:depth], (*path[depth:], loop), hint, localized)
    yield from dict.fromkeys(simplify(stmt, facts_at(tree, (*path, loop))) for stmt in found)


def touching(tree: Tree, loop: Loop, tensor: str) -> list[Site]:
    """The reads of a tensor that `loop` can ask for early, or else its writes."""
    if (buffer := buffers_of(tree).get(tensor)) is None:
        return []
    return [
        site
        for site in region.read_sites(loop.body, buffer) or region.write_sites(loop.body, buffer)
        if can_prefetch(tree, site.access) and not owner_depth((loop, *site.loops), buffer)
    ]


def can_prefetch(tree: Tree, access: Load) -> bool:
    """Whether all that the address depends on is there ahead of time."""
    return all(load.buffer in tree.inputs for load in loads(access)[1:])


def is_gather(access: Load) -> bool:
    return len(loads(access)) > 1


def _only_starts(loop: Loop) -> bool:
    return all(leaf.stage.is_init for _, leaf in leaves(loop.body))


def _ahead(path: Path, loop: Loop, site: Site, distance: int, localized: Localize) -> Stmt:
    access = localized(rewrite(site.access, arith.unchecked))
    later: dict[Var, Expr] = {loop.var: arith.add(loop.var, distance)}
    picking = {var for load in loads(access)[1:] for var in load.variables}
    around = [outer for outer in path if outer.extent != arith.ONE]
    if around and {around[-1].var, loop.var} <= picking:
        # Past its end, the loop goes on in the next iteration of the one around it.
        turns, place = (op(later[loop.var], loop.extent) for op in (arith.div, arith.mod))
        later = {loop.var: place, around[-1].var: arith.add(around[-1].var, turns)}
    return substitute(_hint(access, site.loops), later)


def _hint(access: Load, inside: Path) -> Stmt:
    # The program may never make the reads in the subscripts, so each is guarded, inner ones first.
    guard = [
        condition
        for load in sorted(loads(access)[1:], key=lambda load: len(loads(load)))
        for index, extent in zip(load.indices, load.buffer.shape, strict=True)
        for condition in arith.within(index, 0, extent)
    ]
    stmt: Stmt = Prefetch(access.buffer, access.indices)
    requests = 1
    for inner in reversed(inside):
        if inner.var not in access.variables:
            continue
        if any(inner.var in condition.variables for condition in guard):
            stmt, guard = when(guard, stmt), []
        per_line = _iterations_in_a_line(access, inner.var)
        count = arith.ceil_div(inner.extent, per_line)
        by_lines = substitute(stmt, {inner.var: arith.mul(inner.var, per_line)})
        stmt = _repeated(inner.var, count, by_lines, requests)
        requests *= int(count) if stmt.kind == "unrolled" else 1
    return when(guard, stmt)


def _iterations_in_a_line(access: Load, var: Var) -> int:
    """How many iterations share a cache line, where `var` moves along the rows or across them."""
    step = arith.coefficient(access.indices[-1], var)
    if step is None:  # a fused axis: its quotient and remainder cancel in a dense tensor's address
        step = arith.coefficient(offset(access.buffer, access.indices), var) or 0
    elif strides_of(access.buffer)[-1] != arith.ONE or any(
        var in index.variables for index in access.indices[:-1]
    ):
        return 1
    return max(1, LINE // (step * access.dtype.size)) if step > 0 else 1


def _repeated(var: Var, count: Expr, stmt: Stmt, requests: int = 1) -> For:
    """A loop around `stmt`, which makes so many `requests`. It is unrolled if that stays short."""
    known = arith.constant(count)
    is_short = known and known <= _UNROLLED and known * requests <= 2 * _UNROLLED
    return For(var, 0, count, stmt, "unrolled" if is_short else "serial")


def fresh_box(tree: Tree, path: Path, sites: Sequence[Site]) -> tuple[list[Expr], list[Expr]]:
    """The origin and extents of what an iteration of `path[-1]` touches and the last did not."""
    storage = region.storage_for(tree, path, sites)
    origin, extents = list(storage.origin), list(storage.extent)
    moving = [dim for dim, start in enumerate(origin) if path[-1].var in start.variables]
    if len(moving) == 1:
        (dim,) = moving
        step, extent = arith.coefficient(origin[dim], path[-1].var), arith.constant(extents[dim])
        if step and extent and 0 < step < extent:
            origin[dim], extents[dim] = arith.add(origin[dim], extent - step), arith.add(step)
    return origin, extents


def runs_of(buffer: Buffer, extents: Sequence[Expr]) -> list[tuple[int, Expr]]:
    """A box as (dimension, count) from the inside out. The first is one run of memory."""
    strides = strides_of(buffer)
    dims = sorted(range(len(extents)), key=lambda dim: (strides[dim] != arith.ONE, -dim))
    runs = [(dim, extents[dim]) for dim in dims[:1]]
    for dim in dims[1:]:
        inner, count = runs[-1]
        if arith.mul(count, strides[inner]) == strides[dim]:
            runs[-1] = inner, arith.mul(count, extents[dim])
        elif extents[dim] != arith.ONE:
            runs.append((dim, extents[dim]))
    return runs


def _spread(tree: Tree, path: Path, hosts: Path, hint: Hint, localized: Localize) -> list[Stmt]:
    """Deals what a later iteration of `path[-1]` touches to the iterations of the `hosts` in it."""
    loop = path[-1]
    sites = [site for site in touching(tree, loop, hint.tensor) if not is_gather(site.access)]
    if not sites or not (buffer := sites[0].access.buffer).shape:
        return []
    origin, extents = fresh_box(tree, path, sites)
    indices = [
        substitute(start, {loop.var: arith.add(loop.var, hint.distance)}) for start in origin
    ]
    runs = runs_of(buffer, extents)
    total = arith.product(count for _, count in runs)
    turn = linearized([host.var for host in hosts], [host.extent for host in hosts])
    turns = arith.product(host.extent for host in hosts)
    rate = arith.maximum(arith.div(arith.mul(total, _FRACTIONS), turns), 1)
    if arith.constant(total) is None and arith.constant(arith.sub(total, turns)) is not None:
        rate = arith.add(_FRACTIONS)  # a stencil's rows differ only by their borders
    per_line = max(LINE // buffer.dtype.size, 1)
    lines = arith.ceil_div(arith.constant(rate) or 1, _FRACTIONS * per_line)
    # Memory serves a few pages at once faster than one after another.
    pages = (arith.constant(total) or 0) * buffer.dtype.size // PAGE
    streams = 4 if min(pages, arith.constant(lines) or 0) >= 4 else 2 if pages >= 2 else 1
    line, stream = Var(f"{hint.tensor}#line.n"), Var(f"{hint.tensor}#stream.s")
    place = arith.div(arith.mul(turn, arith.maximum(arith.div(rate, streams), 1)), _FRACTIONS)
    place = arith.add(
        place, arith.mul(line, per_line), arith.mul(stream, arith.div(total, streams))
    )
    for dim, count in runs[:-1]:
        indices[dim] = arith.add(indices[dim], arith.mod(place, count))
        place = arith.div(place, count)
    indices[runs[-1][0]] = arith.add(indices[runs[-1][0]], place)
    access = localized(Load(buffer, tuple(indices)))
    request = _repeated(stream, arith.add(streams), Prefetch(access.buffer, access.indices))
    return [_repeated(line, arith.ceil_div(lines, streams), request)]

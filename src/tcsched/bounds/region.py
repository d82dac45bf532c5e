"""Storage inference: the box of a tensor that one iteration of a loop touches, and its layout.

    for i_outer:                              one iteration of i_outer needs a Storage for T
      for i_inner < 8, k < 3:                 with origin 8 * i_outer and extent 10
        ... T[8 * i_outer + i_inner + k]

Interval arithmetic gives a quick estimate from above. The verifier proves each Storage.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations

from tcsched.expr import arith, intervals
from tcsched.expr.facts import Bound, Facts
from tcsched.expr.lookup import facts_at, leaves_where
from tcsched.expr.nodes import Binary, Buffer, Checked, Expr, Load, Var
from tcsched.expr.stmt import BLOCK_AXES
from tcsched.expr.summary import reading, writing
from tcsched.expr.traverse import substitute, walk
from tcsched.expr.tree import Item, Leaf, Path, Storage, Tree

_OVERHANG = 32  # elements by which a GPU block's storage may exceed twice what it uses
_LONG = 1024  # elements in one dimension, past which a split may be far longer than the tensor
_SMALL = 1 << 18  # elements up to which a storage keeps a constant size, which a GPU needs


@dataclass(frozen=True)
class Site:
    """An access, and the loops between it and the place where the region is wanted."""

    loops: Path
    leaf: Leaf
    access: Load


def read_sites(items: Iterable[Item], buffer: Buffer) -> list[Site]:
    """The reads of `buffer` by the stages that compute other tensors."""
    return [
        Site(path, leaf, load)
        for path, leaf in leaves_where(items, lambda some: reading(some, buffer))
        if leaf.stage.target != buffer
        for load in leaf.reads
        if load.buffer == buffer
    ]


def write_sites(items: Iterable[Item], buffer: Buffer) -> list[Site]:
    found = leaves_where(items, lambda some: writing(some, buffer))
    return [Site(path, leaf, leaf.write) for path, leaf in found]


def storage_for(tree: Tree, path: Path, sites: Sequence[Site]) -> Storage:
    """The storage that holds what `sites` touch in one iteration of the loops of `path`."""
    buffer = sites[0].access.buffer
    spans = [_span(tree, path, sites, dim) for dim in range(len(buffer.shape))]
    starts, counts = tuple(start for start, _ in spans), tuple(count for _, count in spans)
    if any(count.variables for count in counts) or math.prod(map(int, counts)) > _SMALL:
        counts = tuple(map(partial(_clamped, facts_at(tree, path)), starts, counts, buffer.shape))
    return Storage(buffer, starts, counts)


def _clamped(facts: Facts, start: Expr, count: Expr, extent: Expr) -> Expr:
    """`count`, cut to the tensor's extent if a large split of a symbolic loop may exceed it."""
    is_long = extent.variables and facts.upper(count) > _LONG
    if is_long and facts.lower(start) >= 0 and not facts.proves(arith.at_least(extent, count)):
        return arith.minimum(count, extent)
    return count


def _span(tree: Tree, path: Path, sites: Sequence[Site], dim: int) -> tuple[Expr, Expr]:
    """The origin and the extent in one dimension. It is the whole one if nothing less is known."""
    whole = arith.ZERO, sites[0].access.buffer.shape[dim]
    outer = facts_at(tree, path)
    indices, lows, highs = [], [], []
    fewest = 1
    for site in sites:
        facts = facts_at(tree, path + site.loops)
        index = facts.simplify(site.access.indices[dim])
        if isinstance(index, Checked):
            index, fewest = arith.unchecked(index), 2  # an extent of 1 would drop the check
        ends = bounds_over(index, site.loops, facts)
        is_plain = not any(isinstance(part, Load | Checked) for part in walk(index))
        if ends is None or not is_plain:
            return whole
        indices.append((facts.assume(*site.leaf.guard), index))
        lows.append(ends[0])
        highs.append(ends[1])
    start = outer.simplify(arith.minimum(*lows))
    count = outer.simplify(arith.maximum(*(arith.add(arith.sub(x, start), 1) for x in highs)))
    # `tile` bounds the loops alone, and `most` also heeds the guards.
    most = max(_greatest(arith.sub(index, start), facts) for facts, index in indices) + 1
    tile = _greatest(count, outer)
    most = min(most, tile)
    # A block's tile may overhang the tensor, so that its threads need no masks at the edge.
    overhangs = isinstance(tile, int) and fewest <= tile <= 2 * most + _OVERHANG
    if overhangs and any(loop.kind in BLOCK_AXES for loop in path):
        return start, arith.add(tile)
    if isinstance(most, int):
        count = arith.add(max(most, fewest))
    elif not count.variables <= set(tree.sizes):
        return whole
    return whole if outer.proves(arith.at_least(count, whole[1])) else (start, count)


def _greatest(index: Expr, facts: Facts) -> Bound:
    """An upper bound that also knows that `x / d - y / d` is at most `(x - y) / d`, rounded up.

    The rows that a tile of a fused loop spans have that form.
    """
    best = facts.upper(index)
    terms, _ = arith.terms_of(index)
    for (a, weight), (b, other) in permutations(terms.items(), 2):
        match a, b:
            case Binary("/", x, divisor), Binary("/", y, same) if (
                divisor == same and weight == -other > 0 and facts.lower(divisor) >= 0
            ):
                gap = facts.upper(arith.sub(x, y))
                if isinstance(gap, int):
                    steps = -(-max(gap, 0) // max(facts.lower(divisor), 1))
                    rest = arith.combination([(index, 1), (a, -weight), (b, weight)])
                    best = min(best, facts.upper(rest) + weight * steps)
    return best


def bounds_over(index: Expr, loops: Path, facts: Facts) -> tuple[Expr, Expr] | None:
    """The least and the greatest value of `index` over `loops`, in terms of the other variables."""
    box = {x.var: (arith.ZERO, arith.sub(x.extent, 1)) for x in loops if x.var in index.variables}
    ends = intervals.enclose_symbolic(index, box, is_nonnegative=lambda x: facts.lower(x) >= 0)
    return None if any(map(intervals.is_infinite, ends)) else ends


def in_storage(access: Load, storage: Storage) -> list[Expr]:
    """The conditions for an access to lie in the box of `storage`."""
    dims = zip(access.indices, storage.origin, storage.extent, strict=True)
    return [c for at, start, n in dims for c in arith.within(at, start, arith.add(start, n))]


def for_some(
    condition: Expr, var: Var, stop: Expr, *, start: Expr = arith.ZERO, every: bool = False
) -> Expr | None:
    """The condition for some (or every) start <= var < stop to meet `condition`, if linear."""
    if var not in condition.variables:
        return condition
    slack = arith.slack(condition)
    if slack is None or (coef := arith.coefficient(slack, var)) is None:
        return None
    return substitute(condition, {var: arith.sub(stop, 1) if (coef > 0) != every else start})


def shared_guard(sites: Sequence[Site]) -> list[Expr]:
    """Conditions on the outer loops without which none of the sites runs."""
    shared: list[Expr] | None = None
    for site in sites:
        guard = list(site.leaf.guard)
        for loop in reversed(site.loops):
            weaker = (for_some(condition, loop.var, loop.extent) for condition in guard)
            guard = [condition for condition in weaker if condition is not None]
        shared = guard if shared is None else [c for c in shared if c in guard]
    return shared or []


def packed_layout(tree: Tree, path: Path, site: Site) -> tuple[tuple[int, int], ...]:
    """The layout in which the loops around `site` walk through memory in order.

    A dimension is cut into blocks at each loop whose step exceeds all that the inner loops span.
    """
    facts = facts_at(tree, path + site.loops)
    entries: list[tuple[int, int, int]] = []
    for dim, index in enumerate(map(facts.simplify, site.access.indices)):
        moving = [
            (depth, loop)
            for depth, loop in enumerate(site.loops)
            if loop.var in index.variables and loop.extent != arith.ONE
        ]
        levels = [(moving[-1][0] if moving else -1, dim, 1)]
        for count in range(len(moving) - 1, 0, -1):
            depth, loop = moving[count - 1]
            step = arith.coefficient(index, loop.var) or 0
            inner = tuple(loop for _, loop in moving[count:])
            ends = bounds_over(index, inner, facts)
            if ends is None or step <= levels[-1][2] or step % levels[-1][2]:
                break
            if facts.upper(arith.sub(ends[1], ends[0])) >= step:
                break
            levels.append((depth, dim, step))
        entries += levels
    entries.sort()
    following = [dim for _, dim, _ in entries[1:]] + [None]
    return tuple((d, step) for (_, d, step), n in zip(entries, following, strict=False) if n != d)


def stored_extents(storage: Storage) -> list[Expr]:
    """The extent of each entry of the layout. A long block is no longer than the storage."""
    spans, extents = list(storage.extent), []
    for dim, step in layout_of(storage):
        extents.append(arith.ceil_div(spans[dim], step))
        spans[dim] = arith.minimum(step, spans[dim]) if step > _LONG else arith.add(step)
    return extents


def layout_of(storage: Storage) -> tuple[tuple[int, int], ...]:
    return storage.layout or tuple((dim, 1) for dim in range(len(storage.extent)))


def loop_order_layout(site: Site) -> tuple[tuple[int, int], ...]:
    """The dimensions in the order of the innermost loop that moves along each."""

    def depth(dim: int) -> int:
        variables = site.access.indices[dim].variables
        return max((n for n, loop in enumerate(site.loops) if loop.var in variables), default=-1)

    dims = range(len(site.access.indices))
    order = sorted(dims, key=depth)
    return () if order == list(dims) else tuple((dim, 1) for dim in order)

"""Load hoisting: what an unrolled tile reads of global memory comes first, in a few wide loads.

This serves the reads that no vector loop walks in order: strided windows, stencils and short rows.
It also serves a tile that divides. A float division or square root has a branch to a slow path,
which ptxas moves no load across, so each load would wait for the arithmetic before it.

Before `preload_tiles`:
    unrolled for (int j = 0; j < 4; j++) {
      Y[threadIdx_x] += X[threadIdx_x, j];
After:
    tc::move<16>(&preloaded#1[0, 0], &X[threadIdx_x, 0]);
    unrolled for (int j = 0; j < 4; j++) {
      Y[threadIdx_x] += preloaded#1[0, j];
"""

from __future__ import annotations

import math
from collections.abc import Collection
from itertools import product

from tcsched.codegen.cuda.abi import ALIGNMENT
from tcsched.codegen.cuda.checks import needs_fallback
from tcsched.codegen.cuda.nodes import BarrierRegion, Intrinsic
from tcsched.codegen.cuda.tiles import tile_extent
from tcsched.codegen.cuda.vectors import WideAccesses, move
from tcsched.expr import arith
from tcsched.expr.builtins import operator_of
from tcsched.expr.nodes import Buffer, Call, Expr, Load, Node, Var
from tcsched.expr.stmt import For, Stmt, Store, allocated, sequence
from tcsched.expr.traverse import loads, walk
from tcsched.expr.types import FLOAT32, FLOAT64
from tcsched.lower.flatten import offset
from tcsched.lower.traverse import (
    certain_parts,
    items_of,
    lazy_operands,
    map_accesses,
    map_statements,
    stores_in,
)

_MAX_ELEMENTS, _MAX_BOX, _MAX_POINTS = 64, 256, 4096

Point = tuple[int, ...]
_Site = tuple[Load, tuple[For, ...]]  # a read, and the tile's loops around it


def preload_tiles(stmt: Stmt, vectors: WideAccesses, written: Collection[str]) -> Stmt:
    """`written` names the buffers that the kernel writes."""
    if isinstance(stmt, BarrierRegion) and stmt.ahead:
        return stmt
    if isinstance(stmt, For) and _is_tile(stmt):
        groups: dict[Load, list[_Site]] = {}
        stored = {item.buffer for item in walk(stmt) if isinstance(item, Store)}
        # A read under a condition may lie in other loops than an equal one, and outside its box.
        conditional = {x for item in walk(stmt) for arm in lazy_operands(item) for x in loads(arm)}
        certain = ((loops, x) for loops, store in stores_in(stmt) for x in _certain(store))
        for loops, read in certain:
            is_ready = all(part.buffer not in stored for part in loads(read))
            name = read.buffer.name
            is_constant = name in vectors.memory and name in vectors.remote and name not in written
            if is_constant and is_ready and not needs_fallback(read, vectors.facts):
                groups.setdefault(_base(read, loops), []).append((read, loops))
        for base, sites in groups.items():
            is_safe = conditional.isdisjoint(read for read, _ in sites)
            if is_safe and (found := _preloaded(stmt, base, sites, vectors, written)) is not None:
                return found
    return map_statements(stmt, lambda item: preload_tiles(item, vectors, written))


def _is_tile(stmt: Stmt) -> bool:
    if isinstance(stmt, For):
        is_plain = stmt.kind != "dot" and bool(tile_extent(stmt))
        return is_plain and all(map(_is_tile, items_of(stmt.body)))
    return isinstance(stmt, Store)


def _has_slow_path(item: Node) -> bool:
    divides = operator_of(item) == "/" and isinstance(item, Expr) and item.dtype.is_float
    return divides or (isinstance(item, Call) and item.name == "sqrt")


def _certain(store: Store) -> list[Load]:
    """The reads that a store makes whatever the values are, in the order of the text."""
    return sorted({x for x in certain_parts(store) if isinstance(x, Load)}, key=loads(store).index)


def _base(read: Load, loops: tuple[For, ...]) -> Load:
    """A read without its constants and the linear terms of the tile's loops."""
    own: set[Expr] = {loop.var for loop in loops}
    terms = (arith.terms_of(index)[0].items() for index in read.indices)
    kept = (arith.from_terms({a: c for a, c in items if a not in own}) for items in terms)
    return Load(read.buffer, tuple(kept))


def _points(read: Load, base: Load, loops: tuple[For, ...]) -> set[Point]:
    """The offsets from `base` at which a read is made."""
    shifts = [arith.terms_of(x) for x in map(arith.sub, read.indices, base.indices)]
    moving = [loop for loop in loops if loop.var in read.variables]
    ranges = product(*([(loop.var, n) for n in range(int(loop.stop))] for loop in moving))
    return {
        tuple(start + sum(terms.get(var, 0) * n for var, n in values) for terms, start in shifts)
        for values in ranges
    }


def _preloaded(
    tile: For, base: Load, sites: list[_Site], vectors: WideAccesses, written: Collection[str]
) -> Stmt | None:
    """The tile after loads of the box that holds `sites`, if that takes far fewer loads."""
    own: set[Var] = {loop.var for _, loops in sites for loop in loops}
    is_large = any(math.prod(int(x.stop) for x in loops) > _MAX_POINTS for _, loops in sites)
    by_lanes = all(x[-1].kind == "vector" and vectors.width(read, x[-1]) > 1 for read, x in sites)
    is_early = base.dtype in (FLOAT32, FLOAT64) and any(map(_has_slow_path, walk(tile)))
    is_plain = by_lanes and not (is_early and any(len(loops) > 1 for _, loops in sites))
    if is_large or is_plain or not base.indices or not base.variables.isdisjoint(own):
        return None
    points = set().union(*(_points(read, base, loops) for read, loops in sites))
    most = ALIGNMENT // base.dtype.size
    low = [min(column) for column in zip(*points, strict=True)]
    low[-1] -= low[-1] % most
    shape = [max(column) + 1 - x for column, x in zip(zip(*points, strict=True), low, strict=True)]
    shape[-1] += -shape[-1] % most
    if len(points) > _MAX_ELEMENTS or math.prod(shape) > _MAX_BOX:
        return None
    box = Buffer(vectors.names("preloaded"), base.dtype, shape)

    def source(point: Point) -> Load:
        return Load(base.buffer, tuple(map(arith.add, base.indices, point)))

    def fits(point: Point, width: int) -> bool:
        run = [(*point[:-1], point[-1] + step) for step in range(width)]
        first, last = (offset(base.buffer, source(x).indices) for x in (run[0], run[-1]))
        terms, shift = arith.terms_of(first)
        is_aligned = math.gcd(width, point[-1], shift, *terms.values()) == width
        return is_aligned and points.issuperset(run) and last == arith.add(first, width - 1)

    moves: list[Stmt] = []
    left = sorted(points)
    while left:
        width = next(n for n in (16, 8, 4, 2, 1) if n <= most and fits(left[0], n))
        place = tuple(arith.add(x - start) for x, start in zip(left[0], low, strict=True))
        whole = move("move", Load(box, place), source(left[0]), width)
        moves.append(whole if width > 1 else Store(box, place, source(left[0])))
        left = left[width:]
    if 3 * len(moves) > 2 * len(points):
        return None
    if is_early:
        first, count = Load(box, (arith.ZERO,) * len(shape)), math.prod(shape)
        moves.append(Intrinsic(f"tc::loaded_by_now<{count}>(&{{}})", (first,), (), count))
    reads = {read for read, _ in sites}

    def in_box(read: Load) -> Load | None:
        spans = zip(read.indices, base.indices, low, strict=True)
        place = (arith.sub(index, arith.add(first, x)) for index, first, x in spans)
        return Load(box, tuple(place)) if read in reads else None

    return allocated(
        [box], sequence([*moves, preload_tiles(map_accesses(tile, in_box), vectors, written)])
    )

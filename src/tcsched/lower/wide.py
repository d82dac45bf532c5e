"""Lowers a widened sum for the CPU and the evaluator.

A sum with many terms for each element goes into a double copy of its target. A sparser scatter
adds into the target as usual and counts its terms. Each time that a bucket has had its share, its
elements are moved into doubles of its own. Either way the doubles are added to the target at last.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce

from tcsched.bounds import region
from tcsched.expr import arith, lookup
from tcsched.expr.nodes import Buffer, Expr, Load, Node, Var
from tcsched.expr.stage import Axis
from tcsched.expr.stmt import EMPTY, Block, For, If, Stmt, Store, allocated
from tcsched.expr.traverse import loads, rewrite, substitute
from tcsched.expr.tree import Item, Leaf, Loop, Path, Tree, leaves
from tcsched.expr.types import FLOAT32, FLOAT64, INDEX, INT64, DType
from tcsched.lower import long_sums
from tcsched.lower.partition import clip, guarded, is_linear

_STRIP = 1024  # iterations, whose terms are added before any of them is counted
_DENSE = 256  # terms for each element, from which a whole copy costs next to nothing

Localize = Callable[[Expr], Expr]  # gives an access in the storage around the sum


class WideSum:
    """A leaf's sum over the loops from `path[depth]` inwards, the first of which picks terms.

    A *plain* loop picks only elements. The other subscripts, in `key_dims`, may have any value.
    """

    def __init__(self, tree: Tree, path: Path, leaf: Leaf, name: str) -> None:
        self.tree, self.path, self.leaf, self._name = tree, path, leaf, name
        self.place = path, leaf
        self.target, self.sample = leaf.stage.target, long_sums.sample_of(tree, leaf.stage) or 1
        first = max((n for n, loop in enumerate(path, 1) if self._is_shared(loop)), default=0)
        plain, terms = _plain_axes(leaf, {loop.var for loop in path[first:]})
        self.depth = next((n for n, x in enumerate(path) if x.var in terms), len(path))
        self.loops = path[self.depth :]
        self.plain = [loop for loop in self.loops if loop.var not in terms]
        self.key_dims = [dim for dim in range(len(self.target.shape)) if dim not in plain]
        self.keys = long_sums.size(self.target.shape[dim] for dim in self.key_dims)
        self.terms = long_sums.size(loop.extent for loop in self.loops if loop.var in terms)
        inside = [
            condition
            for axis in plain.values()
            for condition in region.inside(leaf.bind(axis.var), axis.start, axis.extent)
        ]
        self._guard = [*(c for c in leaf.guard if c.variables.isdisjoint(terms)), *inside]

    def _is_shared(self, loop: Loop) -> bool:
        """Whether a loop stores the target, or holds another statement that uses it."""
        return any(storage.buffer == self.target for storage in loop.storages) or any(
            other.stage.name != self.leaf.stage.name
            and any(access.buffer == self.target for access in (other.write, *other.reads))
            for _, other in leaves(loop.body)
        )

    def buffer(self, role: str, dtype: DType, *shape: Expr, used: Expr = arith.TRUE) -> Buffer:
        """Memory is taken when a kernel starts, so a version that does not run asks for none."""
        extents = [arith.select(used, extent, arith.ZERO) for extent in shape[:1]]
        return Buffer(f"{self._name}{role}", dtype, [*extents, *shape[1:]])

    def variable(self, label: str) -> Var:
        return Var(f"{self._name}.{label}")

    def sweep(self, loops: Sequence[For], body: Stmt, guard: Sequence[Expr] = ()) -> Stmt:
        """`body` in these loops, where `guard` holds. The innermost is a vector loop if it can."""
        outside = any(loop.kind == "vector" for loop in self.path[: self.depth])
        guard = list(dict.fromkeys(guard))
        for loop in reversed(loops):
            own = [c for c in guard if loop.var in c.variables]
            guard = [c for c in guard if c not in own]
            bounds = [c for c in own if not outside and is_linear(c, loop.var)]
            kind = "vector" if loop is loops[-1] and not outside else "serial"
            body = guarded(body, [c for c in own if c not in bounds])
            body = reduce(clip, bounds, For(loop.var, loop.start, loop.stop, body, kind))
        return guarded(body, guard)

    def over_elements(self, loops: Sequence[For], body: Stmt) -> Stmt:
        return self.sweep(loops, body, self._guard)

    @cached_property
    def rows(self) -> Path:
        """The innermost loops, as far as they are plain and change no key."""
        picking = {var for dim in self.key_dims for var in self.leaf.write.indices[dim].variables}
        picking &= {loop.var for loop in self.path}
        for condition in self.leaf.guard:
            if not condition.variables.isdisjoint(picking) or condition not in self._guard:
                picking = picking | condition.variables
        last = max(n for n, x in enumerate(self.loops) if x.var in picking or x not in self.plain)
        return self.loops[last + 1 :]

    def is_sparse(self) -> Expr:
        """When to count the terms. That takes one thread, with keys that are all its own."""
        *around, last = self.path[: len(self.path) - len(self.rows)]
        indices = [self.leaf.write.indices[dim] for dim in self.key_dims]
        outer = {loop.var for loop in self.path[: self.depth]}
        sources = {load.buffer for index in indices for load in loads(index)}
        can_count = (
            self.key_dims
            and not lookup.owner_depth(self.path, self.target)
            and all(storage.buffer != self.target for storage in self.tree.storages)
            and all(loop.kind in ("serial", "unrolled") for loop in around[self.depth :])
            and all(loop.kind != "vector" for loop in around)
            and last.kind in ("serial", "unrolled", "vector")
            and all(outer.isdisjoint(rewrite(index, _unread).variables) for index in indices)
            and not lookup.contains(last, lambda leaf: leaf.stage.target in sources)
        )
        return arith.less(self.terms, arith.mul(self.keys, _DENSE)) if can_count else arith.FALSE


class Copy:
    """The version that adds into a double copy of the target."""

    def __init__(self, wide: WideSum, used: Expr, localize: Localize) -> None:
        self._wide, self.used, self._localize = wide, used, localize
        self._is_in_use = wide.leaf.stage.is_scatter  # whose loops come in whole versions
        self._loops: list[For] = []
        self._keys = {dim: wide.variable(f"d{dim}") for dim in wide.key_dims}
        for dim, index in enumerate(wide.leaf.write.indices):
            if dim in self._keys:
                self._loops.append(For(self._keys[dim], 0, wide.target.shape[dim], EMPTY))
            else:
                self._loops += _ranges([x for x in wide.plain if x.var in index.variables])
        self._loops = list(dict.fromkeys(self._loops))
        if not self._keys:  # in the order of the nest, so that a tile's vectors are contiguous
            order = [loop.var for loop in wide.plain]
            self._loops.sort(key=lambda loop: order.index(loop.var))
        self._sums = wide.buffer("double", FLOAT64, *(x.stop for x in self._loops), used=used)

    def is_all_of(self, item: Item, path: Path) -> bool:
        """Whether an item holds just the sum's leaf, and has still to choose between two forms."""
        if self._is_in_use or self.used == arith.TRUE:
            return False
        return [((*path, *x), leaf) for x, leaf in leaves([item])] == [self._wide.place]

    def in_use(self) -> Copy:
        twin = copy.copy(self)
        twin._is_in_use = True
        return twin

    def element(self, access: Load) -> Load:
        """What stands in for an element that the leaf writes."""
        keys = {var: access.indices[dim] for dim, var in self._keys.items()}
        return Load(self._sums, tuple(keys.get(loop.var, loop.var) for loop in self._loops))

    def around(self, body: Stmt) -> Stmt:
        wide, total = self._wide, Load(self._sums, tuple(loop.var for loop in self._loops))
        indices = [self._keys.get(dim, x) for dim, x in enumerate(wide.leaf.write.indices)]
        target = self._localize(Load(wide.target, tuple(indices)))
        # An element that got no term may be another thread's, or lie outside a window.
        add = If(arith.compare("!=", total, arith.const(0, FLOAT64)), _added(target, total))
        start = wide.sweep(self._loops, _set(total, 0))
        finish = wide.over_elements(self._loops, add)
        return allocated([self._sums], Block([If(self.used, start), body, If(self.used, finish)]))


class Counts:
    """The version that counts a sample of the terms, and gives doubles to the busy buckets."""

    def __init__(self, wide: WideSum, used: Expr, localize: Localize) -> None:
        self._wide, self._localize = wide, localize
        self.loop = wide.loops[-1 - len(wide.rows)]  # whose iterations are counted
        # Each iteration of these has counts of its own.
        self._lines = [loop for loop in wide.plain if loop not in wide.rows]
        lines, row = ([loop.extent for loop in x] for x in (self._lines, wide.rows))
        self._size = long_sums.bucket_size(wide.keys, long_sums.size([wide.terms, *row]))
        table = [arith.div(wide.keys, self._size) + 1, *lines]
        most = arith.div(long_sums.size([wide.terms, *lines]), long_sums.HOT) + 1
        slots = arith.minimum(most, long_sums.size(table))
        self._counts = wide.buffer("counts", DType.INT16, *table, used=used)
        self._slots = wide.buffer("slots", INT64, *table, used=used)
        self._owners = wide.buffer("owners", INT64, slots, arith.add(1 + len(lines)), used=used)
        self._sums = wide.buffer("busy", FLOAT64, slots, self._size, *row, used=used)
        # `ahead` says how far the next term to count is from the start of the strip.
        roles = ("ahead", "state", "bucket", "used")
        self._cells = [Load(wide.buffer(role, INT64), ()) for role in roles]

    def count(self, start: Expr, stop: Expr) -> Stmt:
        """Counts those of the sample that lie among these iterations."""
        (ahead, state, _, _), sample = self._cells, self._wide.sample
        length = arith.maximum(arith.sub(stop, start), 0)
        is_due = arith.compare("<", ahead, arith.cast(INT64, length))
        term = substitute(self._counted(), {self.loop.var: start + _index(ahead)})
        advance = [
            _set(ahead, ahead + sample - long_sums.top_bits(state, sample)),
            _set(state, long_sums.next_state(state)),
            _set(ahead, ahead + long_sums.top_bits(state, sample)),
        ]
        turns = arith.div(length + 2 * sample - 2, sample)
        due = For(self._wide.variable("turn"), 0, turns, If(is_due, Block([term, *advance])))
        return Block([If(is_due, due), _set(ahead, ahead - arith.cast(INT64, length))])

    def _counted(self) -> Stmt:
        """A count from HOT up says that the bucket has its doubles."""
        wide, (_, _, bucket, used) = self._wide, self._cells
        key = long_sums.key_of(wide.leaf.write.indices, wide.target.shape, wide.key_dims)
        place = (_index(bucket), *(loop.var for loop in self._lines))
        count, slot = Load(self._counts, place), Load(self._slots, place)
        claim = [
            _set(slot, used),
            *(_set(self._owner(_index(used), n), x) for n, x in enumerate(place)),
            self._each(used, bucket, lambda _, total: _set(total, 0)),
            _set(used, used + 1),
        ]
        full = [
            If(_equals(count, long_sums.HOT), Block(claim)),
            _set(count, long_sums.HOT),
            self._each(slot, bucket, lambda x, total: Block([_added(total, x), _set(x, 0)])),
        ]
        body = [
            _set(bucket, arith.div(self._localize(key), self._size)),
            _set(count, count + wide.sample),
            If(_equals(count % long_sums.HOT, 0), Block(full)),
        ]
        row = {loop.var for loop in wide.rows}
        guard = [c for c in wide.leaf.guard if c.variables.isdisjoint(row)]
        return guarded(Block(body), [*guard, *(arith.less(0, loop.extent) for loop in wide.rows)])

    def _owner(self, slot: Expr, number: int) -> Load:
        return Load(self._owners, (slot, arith.add(number)))

    def _each(self, slot: Expr, bucket: Expr, action: Callable[[Load, Load], Stmt]) -> Stmt:
        """Acts on each element of a bucket, and its double."""
        wide, within = self._wide, self._wide.variable("key")
        first = arith.mul(_index(bucket), self._size)
        loops = [For(within, 0, arith.minimum(self._size, wide.keys - first), EMPTY)]
        loops += _ranges(wide.rows)
        at = long_sums.with_key(
            wide.leaf.write.indices, wide.target.shape, wide.key_dims, first + within
        )
        total = Load(self._sums, (_index(slot), *(loop.var for loop in loops)))
        return wide.over_elements(loops, action(Load(wide.target, at), total))

    def around(self, body: Stmt) -> Stmt:
        wide, (ahead, state, _, used) = self._wide, self._cells
        entry, slot = wide.variable("entry"), wide.variable("slot")
        table = [For(entry, 0, self._counts.shape[0], EMPTY), *_ranges(self._lines)]
        clear = wide.sweep(table, _set(Load(self._counts, tuple(x.var for x in table)), 0))
        start = [_set(state, 0), _set(ahead, 0), _set(used, 0), clear]
        lines = {x.var: _index(self._owner(slot, n)) for n, x in enumerate(self._lines, 1)}
        finish = substitute(self._each(slot, self._owner(slot, 0), _added), lines)
        buffers = [self._counts, self._slots, self._owners, self._sums]
        buffers += [cell.buffer for cell in self._cells]
        return allocated(buffers, Block([*start, body, For(slot, 0, _index(used), finish)]))


def wide_sums(tree: Tree) -> list[WideSum]:
    found: list[WideSum] = []
    for path, leaf in leaves(tree.body) if tree.widened else ():
        if long_sums.sample_of(tree, leaf.stage):
            # No name of the user's has a `#`.
            found.append(WideSum(tree, path, leaf, f"{leaf.stage.target.name}#{len(found) or ''}"))
    return [wide for wide in found if wide.loops]


def versions(
    sums: Sequence[WideSum], localize: Localize
) -> Iterator[tuple[Expr, dict[WideSum, Copy | Counts]]]:
    """The ways to run the sums that start at one loop, each with the sizes for which it is."""
    long = arith.any_of(dict.fromkeys(long_sums.is_long(wide.leaf.stage) for wide in sums))
    if not any(wide.leaf.stage.is_scatter for wide in sums):
        # These loops may hold much else, so only the statement itself gets two versions.
        yield arith.TRUE, {wide: Copy(wide, long, localize) for wide in sums}
        return
    sparse = arith.all_of(wide.is_sparse() for wide in sums)
    if long != arith.TRUE:
        yield arith.unary("!", long), {}
    for kind, condition in ((Counts, sparse), (Copy, arith.unary("!", sparse))):
        if (used := arith.all_of([condition, long])) != arith.FALSE:
            yield used, {wide: kind(wide, used, localize) for wide in sums}


def in_strips(stmt: Stmt, sums: Sequence[Counts]) -> Stmt:
    """Cuts the pieces of a counted loop into strips, and counts after each."""
    if isinstance(stmt, Block):
        return Block(in_strips(piece, sums) for piece in stmt.stmts)
    assert isinstance(stmt, For)
    start, stop, strip = stmt.start, stmt.stop, Var(f"{stmt.name}#strip")
    if (arith.constant(sums[0].loop.extent) or _STRIP + 1) <= _STRIP:
        return Block([stmt, *(counts.count(start, stop) for counts in sums)])
    first = arith.add(start, strip * _STRIP)
    last = arith.minimum(first + _STRIP, stop)
    body = [replace(stmt, start=first, stop=last), *(x.count(first, last) for x in sums)]
    return For(strip, 0, arith.ceil_div(stop - start, _STRIP), body)


def _plain_axes(leaf: Leaf, loops: set[Var]) -> tuple[dict[int, Axis], set[Var]]:
    """The axis of each dimension that only plain loops move along, and the other `loops`."""
    plain = long_sums.plain_dimensions(leaf.stage)
    uses = {axis: loops & leaf.bind(axis.var).variables for axis in leaf.stage.axes}
    while True:
        terms = loops.difference(*(uses[axis] for axis in plain.values()))
        terms = terms.union(*(used for axis, used in uses.items() if axis not in plain.values()))
        if (kept := {dim: x for dim, x in plain.items() if terms.isdisjoint(uses[x])}) == plain:
            return plain, terms
        plain = kept


def _unread(item: Node) -> Node:
    return arith.const(0, item.dtype) if isinstance(item, Load) else item


def _ranges(loops: Sequence[Loop]) -> list[For]:
    return [For(loop.var, 0, loop.extent, EMPTY) for loop in loops]


def _index(value: Expr) -> Expr:
    return arith.cast(INDEX, value)


def _equals(value: Expr, number: int) -> Expr:
    return arith.compare("==", value, arith.const(number, value.dtype))


def _set(element: Load, value: Expr | int) -> Store:
    value = arith.add(value) if isinstance(value, int) else value
    return Store(element.buffer, element.indices, arith.cast(element.dtype, value))


def _added(element: Expr, value: Expr) -> Store:
    """Adds in double, so that a float element is rounded only once."""
    assert isinstance(element, Load) and FLOAT32 in (element.dtype, value.dtype)
    return _set(element, arith.cast(FLOAT64, element) + arith.cast(FLOAT64, value))

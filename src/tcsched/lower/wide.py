"""Lowers a widened sum, one that `widen` gave doubles, for the CPU and the evaluator.

A sum with many terms for each element goes into a double copy of its target. A sparser scatter
adds into the target as usual and counts its terms. Whenever a bucket has had `HOT` more, its
elements are moved into doubles of its own. Either way the doubles are added to the target at last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from tcsched.expr import arith, lookup
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Load, Node, Var
from tcsched.expr.stage import Axis
from tcsched.expr.stmt import EMPTY, Block, For, If, Stmt, allocated, sequence
from tcsched.expr.traverse import loads, rewrite, substitute
from tcsched.expr.tree import Item, Leaf, Loop, Path, Tree, leaves
from tcsched.expr.types import FLOAT64, INDEX, INT32, INT64, DType
from tcsched.lower import long_sums
from tcsched.lower.long_sums import Buckets, added, compared, operated, size
from tcsched.lower.partition import trimmed
from tcsched.lower.prefetch import is_gather
from tcsched.lower.statements import StatementBuilder
from tcsched.lower.storage import Storages, localized
from tcsched.lower.traverse import assigned, when

_STRIP = 1024  # iterations, whose terms are added before any of them is counted
_DENSE = 256  # terms for each element, from which a whole copy costs next to nothing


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
        self.terms = size(loop.extent for loop in self.loops if loop.var in terms)
        inside = [
            condition
            for axis in plain.values()
            for condition in arith.within(leaf.bind(axis.var), axis.start, axis.stop)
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

    def loop_over(self, loops: Sequence[For], body: Stmt, guard: Sequence[Expr] = ()) -> Stmt:
        """`body` in these loops, where `guard` holds. The innermost is a vector loop if it can."""
        lanes = [loop.var for loop in self.path[: self.depth] if loop.kind == "vector"]
        for loop in reversed(loops):
            own = [c for c in guard if loop.var in c.variables]
            guard = [c for c in guard if c not in own]
            kind = "vector" if loop is loops[-1] and not lanes else "serial"
            body, _ = trimmed(replace(loop, body=body, kind=kind), own, lanes)
        return when(guard, body)

    def over_elements(self, loops: Sequence[For], body: Stmt) -> Stmt:
        return self.loop_over(loops, body, self._guard)

    @cached_property
    def rows(self) -> Path:
        """The innermost loops that are plain and change no key. Their elements share a count."""
        picking = {var for dim in self.key_dims for var in self.leaf.write.indices[dim].variables}
        picking &= {loop.var for loop in self.path}
        for condition in self.leaf.guard:
            if not condition.variables.isdisjoint(picking) or condition not in self._guard:
                picking = picking | condition.variables
        last = max(n for n, x in enumerate(self.loops) if x.var in picking or x not in self.plain)
        return self.loops[last + 1 :]

    def is_sparse(self) -> Expr:
        """The sizes at which to count terms. One thread must add all the terms of its keys."""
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
        dense = arith.mul(size(self.target.shape[dim] for dim in self.key_dims), _DENSE)
        return arith.less(self.terms, dense) if can_count else arith.FALSE


class Copy:
    """The version that adds into a double copy of the target."""

    def __init__(self, wide: WideSum, used: Expr, storages: Storages) -> None:
        self._wide, self.used, self._storages = wide, used, storages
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

    def element(self, access: Load) -> Load:
        """What stands in for an element that the leaf writes."""
        keys = {var: access.indices[dim] for dim, var in self._keys.items()}
        return Load(self._sums, tuple(keys.get(loop.var, loop.var) for loop in self._loops))

    def around(self, body: Stmt) -> Stmt:
        wide, total = self._wide, Load(self._sums, tuple(loop.var for loop in self._loops))
        indices = [self._keys.get(dim, x) for dim, x in enumerate(wide.leaf.write.indices)]
        target = localized(Load(wide.target, tuple(indices)), self._storages, Facts())
        # An element that got no term may be another thread's, or lie outside the storage.
        add = If(compared("!=", total, 0), added(target, total))
        start = wide.loop_over(self._loops, assigned(total, 0))
        finish = wide.over_elements(self._loops, add)
        return allocated([self._sums], Block([If(self.used, start), body, If(self.used, finish)]))


class Counts:
    """The version that counts a sample of the terms, and gives doubles to the hot buckets."""

    def __init__(self, wide: WideSum, used: Expr, storages: Storages) -> None:
        self._wide, self.used, self._storages = wide, used, storages
        self.loop = wide.loops[-1 - len(wide.rows)]  # whose iterations are counted
        # Each iteration of these has counts of its own.
        self._lines = [loop for loop in wide.plain if loop not in wide.rows]
        lines, row = ([loop.extent for loop in x] for x in (self._lines, wide.rows))
        self._buckets = Buckets(wide.target, wide.key_dims, size([wide.terms, *row]))
        table = [self._buckets.count, *lines]
        most = arith.add(arith.div(size([wide.terms, *lines]), long_sums.HOT), 1)
        slots = arith.minimum(most, size(table))
        self._counts = wide.buffer("counts", DType.INT16, *table, used=used)
        self._slots = wide.buffer("slots", INT64, *table, used=used)
        self._owners = wide.buffer("owners", INT64, slots, arith.add(1 + len(lines)), used=used)
        self._sums = wide.buffer("doubles", FLOAT64, slots, self._buckets.size, *row, used=used)
        # `ahead` says how far the next term to count is from the start of the strip.
        roles = ("ahead", "state", "bucket", "used")
        self._cells = [Load(wide.buffer(role, INT64), ()) for role in roles]

    def count(self, start: Expr, stop: Expr) -> Stmt:
        """Counts those of the sample that lie among these iterations."""
        (ahead, state, _, _), sample = self._cells, self._wide.sample
        length = arith.maximum(arith.sub(stop, start), 0)
        passed = arith.cast(INT64, length)
        is_due = arith.compare("<", ahead, passed)
        term = substitute(self._counted(), {self.loop.var: arith.add(start, _index(ahead))})
        pick = long_sums.top_bits(state, sample)  # the counted term's place in its run
        advance = [
            assigned(ahead, arith.binary("-", operated("+", ahead, sample), pick)),
            assigned(state, long_sums.next_state(state)),
            assigned(ahead, arith.binary("+", ahead, pick)),
        ]
        turns = arith.div(arith.add(length, 2 * sample - 2), sample)
        due = For(self._wide.variable("turn"), 0, turns, If(is_due, Block([term, *advance])))
        return Block([If(is_due, due), assigned(ahead, arith.binary("-", ahead, passed))])

    def _counted(self) -> Stmt:
        """A count from HOT up says that the bucket has its doubles."""
        wide, (_, _, bucket, used) = self._wide, self._cells
        key = localized(self._buckets.key(wide.leaf.write.indices), self._storages, Facts())
        place = (_index(bucket), *(loop.var for loop in self._lines))
        count, slot = Load(self._counts, place), Load(self._slots, place)
        claim = [
            assigned(slot, used),
            *(assigned(self._owner(_index(used), n), x) for n, x in enumerate(place)),
            self._each(used, bucket, lambda _, total: assigned(total, 0)),
            assigned(used, operated("+", used, 1)),
        ]
        full = [
            If(compared("==", count, long_sums.HOT), Block(claim)),
            assigned(count, long_sums.HOT),
            self._each(slot, bucket, lambda x, total: Block([added(total, x), assigned(x, 0)])),
        ]
        so_far = arith.cast(INT32, count)
        body = [
            assigned(bucket, arith.div(key, self._buckets.size)),
            assigned(count, operated("+", so_far, wide.sample)),
            If(compared("==", operated("%", so_far, long_sums.HOT), 0), Block(full)),
        ]
        row = {loop.var for loop in wide.rows}
        guard = [c for c in wide.leaf.guard if c.variables.isdisjoint(row)]
        return when([*guard, *(arith.less(0, loop.extent) for loop in wide.rows)], Block(body))

    def _owner(self, slot: Expr, number: int) -> Load:
        return Load(self._owners, (slot, arith.add(number)))

    def _each(self, slot: Expr, bucket: Expr, action: Callable[[Load, Load], Stmt]) -> Stmt:
        """Acts on each element of a bucket, and its double."""
        wide, buckets, within = self._wide, self._buckets, self._wide.variable("key")
        left = arith.sub(buckets.keys, arith.mul(_index(bucket), buckets.size))
        loops = [For(within, 0, arith.minimum(buckets.size, left), EMPTY), *_ranges(wide.rows)]
        element = buckets.element(wide.leaf.write.indices, bucket, within)
        total = Load(self._sums, (_index(slot), *(loop.var for loop in loops)))
        return wide.over_elements(loops, action(element, total))

    def around(self, body: Stmt) -> Stmt:
        wide, (ahead, state, _, used) = self._wide, self._cells
        entry, slot = wide.variable("entry"), wide.variable("slot")
        table = [For(entry, 0, self._counts.shape[0], EMPTY), *_ranges(self._lines)]
        clear = wide.loop_over(table, assigned(Load(self._counts, tuple(x.var for x in table)), 0))
        start = [assigned(state, 0), assigned(ahead, 0), assigned(used, 0), clear]
        lines = {x.var: _index(self._owner(slot, n)) for n, x in enumerate(self._lines, 1)}
        finish = substitute(self._each(slot, self._owner(slot, 0), added), lines)
        buffers = [self._counts, self._slots, self._owners, self._sums]
        buffers += [cell.buffer for cell in self._cells]
        return allocated(buffers, Block([*start, body, For(slot, 0, _index(used), finish)]))


@dataclass
class WideSumBuilder(StatementBuilder):
    """Builds statements in which each widened sum has the versions that the sizes may call for."""

    waiting: Sequence[WideSum] = ()  # the sums that no loop around has started
    started: Mapping[WideSum, Copy | Counts] = field(default_factory=dict)
    # The started sums whose statement has yet to choose between the double copy and the target.
    optional: tuple[WideSum, ...] = ()

    @staticmethod
    def of(tree: Tree) -> WideSumBuilder:
        found: list[WideSum] = []
        for path, leaf in leaves(tree.body) if tree.widened else ():
            if long_sums.sample_of(tree, leaf.stage):
                # No name of the user's has a `#`.
                name = f"{leaf.stage.target.name}#{len(found) or ''}"
                found.append(WideSum(tree, path, leaf, name))
        return WideSumBuilder(tree, waiting=[wide for wide in found if wide.loops])

    def item(self, item: Item, path: Path, storages: Storages) -> Stmt:
        for wide in self.optional:
            if [((*path, *x), leaf) for x, leaf in leaves([item])] == [wide.place]:
                long = replace(self, optional=tuple(x for x in self.optional if x is not wide))
                others = {x: version for x, version in self.started.items() if x is not wide}
                arms = (x.item(item, path, storages) for x in (long, replace(long, started=others)))
                return If(self.started[wide].used, *arms)
        return super().item(item, path, storages)

    def loop(self, loop: Loop, path: Path, storages: Storages) -> Stmt:
        here = (*path, loop)
        if sums := [wide for wide in self.waiting if wide.path[: wide.depth + 1] == here]:
            return sequence(self._versions(sums, loop, path, storages))
        stmt = super().loop(loop, path, storages)
        counts = [
            version
            for wide, version in self.started.items()
            if isinstance(version, Counts)
            and (version.loop, wide.path[: len(here)]) == (loop, here)
        ]
        return _in_strips(stmt, counts) if counts else stmt

    def _versions(
        self, sums: list[WideSum], loop: Loop, path: Path, storages: Storages
    ) -> Iterator[Stmt]:
        """The loop at which `sums` start, once for each way to run them."""
        inner = {**storages, **{w.buffer: w for s in sums for x in s.loops for w in x.storages}}
        later = replace(self, waiting=[wide for wide in self.waiting if wide not in sums])
        long = arith.any_of(dict.fromkeys(long_sums.is_long(wide.leaf.stage) for wide in sums))

        def version(kind: type[Copy | Counts], used: Expr, outer: WideSumBuilder = later) -> Stmt:
            chosen = {wide: kind(wide, used, inner) for wide in sums}
            stmt = replace(outer, started={**self.started, **chosen}).loop(loop, path, storages)
            return reduce(lambda body, each: each.around(body), chosen.values(), stmt)

        if not any(wide.leaf.stage.is_scatter for wide in sums):
            # These loops may hold much else, so only the statement itself gets two versions.
            optional = self.optional if long == arith.TRUE else (*self.optional, *sums)
            yield version(Copy, long, replace(later, optional=optional))
            return
        sparse = arith.all_of(wide.is_sparse() for wide in sums)
        if long != arith.TRUE:
            yield If(arith.unary("!", long), later.loop(loop, path, storages))
        for kind, condition in ((Counts, sparse), (Copy, arith.unary("!", sparse))):
            if (used := arith.all_of([condition, long])) != arith.FALSE:
                yield If(used, version(kind, used))

    def update(self, leaf: Leaf, path: Path) -> tuple[Load, Expr]:
        write, value = super().update(leaf, path)
        for wide, version in self.started.items():
            if isinstance(version, Copy) and wide.place == (path, leaf):
                return version.element(write), arith.cast(FLOAT64, value)
        return write, value

    def prefetched(self, access: Load) -> Load:
        for wide, version in self.started.items() if is_gather(access) else ():
            if isinstance(version, Copy) and access == rewrite(wide.leaf.write, arith.unchecked):
                return version.element(access)
        return access


def _in_strips(loop: Stmt, sums: Sequence[Counts]) -> Stmt:
    """Strip-mines a counted loop, and counts after each strip."""
    assert isinstance(loop, For)
    if (arith.constant(loop.stop) or _STRIP + 1) <= _STRIP:
        return Block([loop, *(counts.count(loop.start, loop.stop) for counts in sums)])
    strip = Var(f"{loop.name}#strip")
    first = arith.mul(strip, _STRIP)
    last = arith.minimum(arith.add(first, _STRIP), loop.stop)
    body = [replace(loop, start=first, stop=last), *(x.count(first, last) for x in sums)]
    return For(strip, 0, arith.ceil_div(loop.stop, _STRIP), body)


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

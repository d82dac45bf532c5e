"""Turns a tree into plain statements: windows become allocations, and guards become conditions.

For printing, a guard is an `if`, as far out as it can go. For running, a linear guard becomes a
loop bound, and the loop is cut in two so that full tiles have constant extents.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby

from tcsched.bounds import region
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.lookup import facts_at, owner_depth, stages_of
from tcsched.expr.nodes import Binary, Const, Expr, Load
from tcsched.expr.stmt import For, Function, If, Stmt, Store, allocated, sequence
from tcsched.expr.traverse import rewrite
from tcsched.expr.tree import Item, Leaf, Loop, Path, Storage, Tree, leaves
from tcsched.expr.types import FLOAT64
from tcsched.lower.partition import clip, guarded, is_linear, partition, specialized
from tcsched.lower.prefetch import is_gather, prefetches
from tcsched.lower.storage import Storages, localized, stored_buffer
from tcsched.lower.wide import Copy, Counts, WideSum, in_strips, versions, wide_sums

# Past this many versions of one statement, a tile's ragged edge is left to masks.
_MAX_VERSIONS = 8


@dataclass(frozen=True)
class Lowered:
    """A statement that may run only if `guard` holds, and is faster where `wishes` do."""

    stmt: Stmt
    guard: tuple[Expr, ...]
    wishes: tuple[Expr, ...] = ()
    versions: int = 1


@dataclass
class Lowering:
    """Lowers `tree`. Afterwards `stores` has the first store of each stage."""

    tree: Tree
    for_running: bool
    stores: dict[str, Store] = field(default_factory=dict)
    # The widened sums that no loop has started yet, and the version of each that one has.
    sums: Sequence[WideSum] = ()
    started: Mapping[WideSum, Copy | Counts] = field(default_factory=dict)

    def statement(self) -> Stmt:
        tree = self.tree
        self.sums = wide_sums(tree) if self.for_running else ()
        used = dict.fromkeys(
            access.buffer
            for path, leaf in leaves(tree.body)
            for access in (*leaf.reads, leaf.write)
            if not owner_depth(path, access.buffer)
        )
        storages = {
            buffer: Storage(buffer, (arith.ZERO,) * len(buffer.shape), buffer.shape)
            for buffer in used
            if buffer not in (*tree.inputs, *tree.outputs)
        } | {storage.buffer: storage for storage in tree.storages}
        body = self._scope(tree.body, (), {}, tuple(storages.values()))
        stmt = guarded(body.stmt, body.guard)
        return specialized(stmt, facts_at(tree, ())) if self.for_running else stmt

    def _scope(
        self, items: Sequence[Item], path: Path, outer: Storages, own: tuple[Storage, ...]
    ) -> Lowered:
        storages = {**outer, **{storage.buffer: storage for storage in own}}
        parts = [self._item(item, path, storages) for item in items]
        shared = (
            tuple(c for c in parts[0].guard if all(c in p.guard for p in parts)) if parts else ()
        )
        stmts = [
            guarded(sequence(part.stmt for part in run), guard)
            for guard, run in groupby(parts, lambda p: tuple(c for c in p.guard if c not in shared))
        ]
        stmt = allocated(map(stored_buffer, own), sequence(stmts))
        wishes = tuple(dict.fromkeys(wish for part in parts for wish in part.wishes))
        return Lowered(stmt, shared, wishes, max((part.versions for part in parts), default=1))

    def _item(self, item: Item, path: Path, storages: Storages) -> Lowered:
        for wide, version in self.started.items():
            if isinstance(version, Copy) and version.is_all_of(item, path):
                return self._with_and_without(wide, version, item, path, storages)
        if isinstance(item, Leaf):
            return self._leaf(item, path, storages)
        return self._loop(item, path, storages)

    def _with_and_without(
        self, wide: WideSum, copy: Copy, item: Item, path: Path, storages: Storages
    ) -> Lowered:
        """A statement that adds into a double copy only at some sizes."""
        others = {x: version for x, version in self.started.items() if x is not wide}
        plain = replace(self, started=others)._item(item, path, storages)
        long = replace(self, started={**others, wide: copy.in_use()})._item(item, path, storages)
        return replace(plain, stmt=If(copy.used, long.stmt, plain.stmt))

    def _leaf(self, leaf: Leaf, path: Path, storages: Storages) -> Lowered:
        facts = facts_at(self.tree, path)
        guard = unproved(facts, leaf.guard)
        facts = facts.assume(*guard) if guard else facts
        write, value = leaf.write, leaf.bind(leaf.stage.value)
        streamed = self._is_streamed(leaf, path)
        for wide, version in self.started.items():
            if isinstance(version, Copy) and wide.place == (path, leaf):
                write, value, streamed = version.element(write), arith.cast(FLOAT64, value), False
        target, value = localized(write, storages, facts), localized(value, storages, facts)
        assert isinstance(target, Load)
        store = Store(target.buffer, target.indices, value, leaf.stage.reducer, streamed)
        self.stores.setdefault(leaf.stage.name, store)
        return Lowered(store, guard)

    def _is_streamed(self, leaf: Leaf, path: Path) -> bool:
        target = leaf.stage.target
        if target.name not in self.tree.streamed or owner_depth(path, target):
            return False
        last = [stage for stage in stages_of(self.tree) if stage.target == target][-1]
        return last.name == leaf.stage.name

    def _widened(self, sums: list[WideSum], loop: Loop, path: Path, storages: Storages) -> Lowered:
        """A loop at which widened sums start, in each version that the sizes may call for."""
        stmts, later = [], [wide for wide in self.sums if wide not in sums]
        stored = {**storages, **{w.buffer: w for s in sums for x in s.loops for w in x.storages}}
        for condition, chosen in versions(sums, lambda x: localized(x, stored, Facts())):
            lowering = replace(self, sums=later, started={**self.started, **chosen})
            lowered = lowering._loop(loop, path, storages)
            stmt = lowered.stmt
            for version in chosen.values():
                stmt = version.around(stmt)
            stmts.append(If(condition, stmt))
        return replace(lowered, stmt=sequence(stmts), versions=lowered.versions * len(stmts))

    def _requested(self, access: Expr) -> Expr:
        """What to prefetch for an access, which a double copy may stand in for."""
        if not (self.started and isinstance(access, Load) and is_gather(access)):
            return access
        for wide, version in self.started.items():
            if isinstance(version, Copy) and access == rewrite(wide.leaf.write, arith.unchecked):
                return version.element(access)
        return access

    def _loop(self, loop: Loop, path: Path, storages: Storages) -> Lowered:
        here = (*path, loop)
        if sums := [wide for wide in self.sums if wide.path[: wide.depth + 1] == here]:
            return self._widened(sums, loop, path, storages)
        lowered = self._iterations(loop, path, storages)
        counts = [
            version
            for wide, version in self.started.items()
            if isinstance(version, Counts)
            and (version.loop, wide.path[: len(here)]) == (loop, here)
        ]
        return replace(lowered, stmt=in_strips(lowered.stmt, counts)) if counts else lowered

    def _iterations(self, loop: Loop, path: Path, storages: Storages) -> Lowered:
        inner = self._scope(loop.body, (*path, loop), storages, loop.storages)
        var = loop.var
        guard = [c for c in inner.guard if var not in c.variables]
        own = [_undivided(c, loop) for c in inner.guard if var in c.variables]
        hints = prefetches(
            self.tree, path, loop, lambda x: localized(self._requested(x), storages, Facts())
        )
        body = sequence([*hints, inner.stmt])
        if not self.for_running:
            return Lowered(For(var, 0, loop.extent, guarded(body, own), loop.kind), tuple(guard))

        facts = facts_at(self.tree, path)
        lanes = {outer.var for outer in path if outer.kind == "vector"}
        bounds = [c for c in own if not c.variables & lanes and is_linear(c, var)]
        made = For(
            var, 0, loop.extent, guarded(body, [c for c in own if c not in bounds]), loop.kind
        )
        for condition in bounds:
            made = clip(made, condition)
        guard += unproved(facts, [region.for_some(c, var, loop.extent) for c in bounds])

        is_tile = loop.kind in ("unrolled", "vector") and arith.constant(loop.extent) is not None
        wishes = [*inner.wishes, *bounds] if is_tile else [*inner.wishes]
        here = [] if is_tile else [wish for wish in wishes if var in wish.variables]
        wishes = [wish for wish in wishes if wish not in here or _is_staggered(wish, loop)]
        passed = [region.for_some(wish, var, loop.extent, every=True) for wish in wishes]
        stmt, count = partition(made, here, facts, _MAX_VERSIONS // inner.versions)
        return Lowered(
            stmt, tuple(dict.fromkeys(guard)), unproved(facts, passed), inner.versions * count
        )


@lru_cache(maxsize=4)
def lower(tree: Tree) -> Function:
    """The statements that the evaluator and the emitters run."""
    return Function(tree.inputs, tree.outputs, Lowering(tree, for_running=True).statement())


def _is_staggered(wish: Expr, loop: Loop) -> bool:
    """Whether the size of the ragged tile depends on the loops further out."""
    slack = arith.slack(wish)
    terms = {} if slack is None else arith.terms_of(slack)[0]
    step = terms.get(loop.var, 1)
    return any(coef % step and abs(coef) > abs(step) for coef in terms.values())


def _undivided(condition: Expr, loop: Loop) -> Expr:
    """`i / c < n`, the guard of a fused loop, as the linear `i < n * c`."""
    if (slack := arith.slack(condition)) is None:
        return condition
    terms, _ = arith.terms_of(slack)
    match [atom for atom in terms if loop.var in atom.variables]:
        case [Binary("/", index, Const() as by) as quotient] if terms[quotient] == -1:
            count = arith.mul(arith.add(slack, quotient, 1), by)
            return arith.less(index, count) if by.value > 0 else condition
    return condition


def unproved(facts: Facts, conditions: Sequence[Expr | None]) -> tuple[Expr, ...]:
    """The conditions that the facts do not prove."""
    simplified = (facts.simplify(c) for c in conditions if c is not None)
    return tuple(c for c in dict.fromkeys(simplified) if c != arith.TRUE)

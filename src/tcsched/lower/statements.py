"""Turns a tree into statements: storage becomes allocations, and each leaf a guarded store.

After `statements`, for a loop of 10 that is split by 4:
    for (int i_outer = 0; i_outer < 3; i_outer++) {
      vector for (int i_inner = 0; i_inner < 4; i_inner++) {
        Guard(conditions=[i_outer * 4 + i_inner < 10]) {
          Y[i_outer * 4 + i_inner] = X[i_outer * 4 + i_inner];
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.lookup import facts_at, owner_depth, stages_of
from tcsched.expr.nodes import Expr, Load
from tcsched.expr.stmt import For, Stmt, Store, allocated, sequence
from tcsched.expr.tree import Item, Leaf, Loop, Path, Storage, Tree, leaves
from tcsched.lower.guards import Guard, unproved
from tcsched.lower.prefetch import prefetches
from tcsched.lower.storage import Storages, localized, stored_buffer


@dataclass
class StatementBuilder:
    """A target overrides the methods for what it lowers in a way of its own.

    After `build`, `stores` has the first store of each stage.
    """

    tree: Tree
    stores: dict[str, Store] = field(default_factory=dict)

    def build(self) -> Stmt:
        tree = self.tree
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
        return self._scope(tree.body, (), {}, tuple(storages.values()))

    def _scope(
        self, items: Sequence[Item], path: Path, outer: Storages, own: Sequence[Storage]
    ) -> Stmt:
        storages = {**outer, **{storage.buffer: storage for storage in own}}
        body = sequence([self.item(item, path, storages) for item in items])
        return allocated(map(stored_buffer, own), body)

    def item(self, item: Item, path: Path, storages: Storages) -> Stmt:
        if isinstance(item, Leaf):
            return self.leaf(item, path, storages)
        return self.loop(item, path, storages)

    def loop(self, loop: Loop, path: Path, storages: Storages) -> Stmt:
        body = self._scope(loop.body, (*path, loop), storages, loop.storages)
        hints = prefetches(
            self.tree, path, loop, lambda x: localized(self.prefetched(x), storages, Facts())
        )
        return For(loop.var, 0, loop.extent, [*hints, body], loop.kind)

    def prefetched(self, access: Load) -> Load:
        """The element to prefetch for an access."""
        return access

    def leaf(self, leaf: Leaf, path: Path, storages: Storages) -> Guard:
        facts = facts_at(self.tree, path)
        guard = unproved(facts, leaf.guard)
        facts = facts.assume(*guard) if guard else facts
        write, value = self.update(leaf, path)
        streamed = write == leaf.write and self._is_streamed(leaf, path)
        target, value = localized(write, storages, facts), localized(value, storages, facts)
        store = Store(target.buffer, target.indices, value, leaf.stage.reducer, streamed)
        self.stores.setdefault(leaf.stage.name, store)
        return Guard(guard, store)

    def update(self, leaf: Leaf, path: Path) -> tuple[Load, Expr]:
        """The element that a leaf writes or folds into, and its value."""
        return leaf.write, leaf.bind(leaf.stage.value)

    def _is_streamed(self, leaf: Leaf, path: Path) -> bool:
        target = leaf.stage.target
        if target.name not in self.tree.streamed or owner_depth(path, target):
            return False
        last = [stage for stage in stages_of(self.tree) if stage.target == target][-1]
        return last.name == leaf.stage.name

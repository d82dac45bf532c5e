"""The common lowering, with what a GPU needs to know of the tree carried into the statements.

Guards stay conditions here. A register tile must keep constant extents, and a barrier must not end
up in a loop whose bounds differ between threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcsched.bounds import region
from tcsched.codegen.cuda.matrix import Product
from tcsched.codegen.cuda.nodes import Fold, holds, when
from tcsched.codegen.cuda.wide import Compensated, WideScatter
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.lookup import facts_at, owner_depth, reads, stored_names
from tcsched.expr.nodes import Checked, Load, Node
from tcsched.expr.patterns import narrow_factors
from tcsched.expr.stage import Stage
from tcsched.expr.stmt import GPU_AXES, For, Stmt, Store, allocated, allocations, sequence
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Item, Leaf, Loop, Path, Storage, Tree, leaves
from tcsched.expr.warp_tile import WarpTile
from tcsched.lower import long_sums
from tcsched.lower.partition import guarded
from tcsched.lower.passes import Lowered, Lowering
from tcsched.lower.storage import Storages, localized


def lower(tree: Tree) -> Stmt:
    return _GpuLowering(tree, for_running=False).statement()


@dataclass
class _GpuLowering(Lowering):
    # Whether the widened sum in the loops at hand is long, once there is a version for each case.
    is_long: bool | None = None

    def _scope(
        self, items: Sequence[Item], path: Path, outer: Storages, own: tuple[Storage, ...]
    ) -> Lowered:
        lowered = super()._scope(items, path, outer, own)
        if path or not self.tree.widened:
            return lowered
        buffers, stmt = allocations(lowered.stmt)
        for inner, leaf in leaves(items):
            if self._is_widened(leaf) and not leaf.stage.is_scatter:
                wide = Compensated(self.tree, inner, leaf)
                buffers, stmt = [*buffers, wide.buffer], sequence([wide.clear(), stmt])
        return replace(lowered, stmt=allocated(buffers, stmt))

    def _is_widened(self, leaf: Leaf) -> bool:
        return long_sums.sample_of(self.tree, leaf.stage) is not None

    def _item(self, item: Item, path: Path, storages: Storages) -> Lowered:
        found = [leaf for _, leaf in leaves([item])] if self.tree.widened else []
        wide = {leaf.stage.name: leaf.stage for leaf in found if self._is_widened(leaf)}
        if wide and len(found) == 1 and self.is_long is None and not found[0].stage.is_scatter:
            long, short = (
                replace(self, is_long=x)._item(item, path, storages) for x in (True, False)
            )
            test = long_sums.is_long(found[0].stage)
            both = [when([test], long.stmt), when([arith.unary("!", test)], short.stmt)]
            return replace(long, stmt=sequence(both))
        lowered = super()._item(item, path, storages)
        for stage in () if path else (stage for stage in wide.values() if stage.is_scatter):
            _check_widened(self.tree, item, stage)
            stmt = WideScatter(self.tree, stage).around(guarded(lowered.stmt, lowered.guard))
            lowered = Lowered(stmt, ())
        return lowered

    def _leaf(self, leaf: Leaf, path: Path, storages: Storages) -> Lowered:
        lowered = self._update(leaf, path, storages)
        if self.is_long:
            return replace(lowered, stmt=Compensated(self.tree, path, leaf).added(lowered.stmt))
        if leaf.stage.is_scatter and self._is_widened(leaf):
            routed = WideScatter(self.tree, leaf.stage).routed(lowered.stmt, leaf)
            return replace(lowered, stmt=routed)
        return lowered

    def _update(self, leaf: Leaf, path: Path, storages: Storages) -> Lowered:
        inside = path[owner_depth(path, leaf.stage.target) :]
        bound = (x for x in inside if x.kind in GPU_AXES and x.extent != arith.ONE)
        across = tuple(loop.kind for loop in bound if leaf.contends(loop.var))
        if not across:
            return super()._leaf(self._unmasked(leaf, path, storages), path, storages)
        lowered = super()._leaf(leaf, path, storages)
        store = lowered.stmt
        assert isinstance(store, Store) and store.reducer
        target = Load(store.buffer, store.indices)
        return replace(lowered, stmt=Fold(target, store.value, store.reducer, across))

    def _unmasked(self, leaf: Leaf, path: Path, storages: Storages) -> Leaf:
        """Drops the guards that only spare elements past the tensor's edge, which nothing reads,
        if every access stays inside a tile without them."""
        touched = (leaf.write, *leaf.reads)
        if not leaf.guard or not all(owner_depth(path, access.buffer) for access in touched):
            return leaf
        facts = facts_at(self.tree, path)
        edges = zip(leaf.write.indices, leaf.stage.target.shape, strict=True)
        idle = {facts.simplify(arith.less(index, extent)) for index, extent in edges}
        if leaf.stage.is_scatter or any(len(loads(x)) > 1 or holds(x, _is_check) for x in touched):
            return leaf  # a subscript could come from an element that has no value
        for condition in [c for c in leaf.guard if facts.simplify(c) in idle]:
            kept = tuple(other for other in leaf.guard if other != condition)
            known = facts.assume(*kept)
            if all(
                storage.ring is None and known.proves(test)
                for access in touched
                for storage in [storages[access.buffer]]
                for span in zip(access.indices, storage.origin, storage.extent, strict=True)
                for test in region.inside(*span)
            ):
                leaf = replace(leaf, guard=kept)
        return leaf

    def _loop(self, loop: Loop, path: Path, storages: Storages) -> Lowered:
        if (chain := _tile_loops(loop)) is None:
            return super()._loop(loop, path, storages)
        lane, half, column = chain
        parts: list[Stmt] = []
        for item in column.body:
            if isinstance(item, Leaf):
                alone = replace(lane, body=(replace(half, body=(replace(column, body=(item,)),)),))
                lowered = super()._loop(alone, path, storages)
                parts.append(guarded(lowered.stmt, lowered.guard))
                continue
            (leaf,) = item.body
            assert isinstance(leaf, Leaf)
            around = (*path, *chain, item)
            lowered, facts = self._leaf(leaf, around, storages), facts_at(self.tree, around)
            factors = narrow_factors(leaf.stage.value) or ()
            operands = tuple(localized(leaf.bind(x), storages, facts) for x in factors)
            tile = WarpTile(lane.var, half.var, column.var, item.var)
            product = Product(lowered.stmt, operands, lowered.guard, tile)
            parts.append(For(lane.var, 0, lane.extent, product, lane.kind))
        return Lowered(sequence(parts), ())


def _check_widened(tree: Tree, nest: Item, stage: Stage) -> None:
    """The kernels around a widened scatter's loops use its target and its subscripts."""
    used = {stage.target, *(load.buffer for index in stage.indices for load in loads(index))}
    is_alone = all(
        leaf.stage.indices == stage.indices
        if leaf.stage.name == stage.name
        else leaf.stage.target not in used and not reads(leaf, stage.target)
        for _, leaf in leaves([nest])
    )
    if not (is_alone and stored_names(tree).isdisjoint(x.name for x in used)):
        raise ScheduleError(
            f"{stage.name!r} cannot be widened on a GPU, where a scatter's target and subscripts "
            "must be stored whole, and be written by nothing else in its loops"
        )


def _is_check(item: Node) -> bool:
    return isinstance(item, Checked)


def _tile_loops(loop: Loop) -> tuple[Loop, Loop, Loop] | None:
    """The loops of a matrix instruction's tile, if `loop` is the one over its lanes."""

    def inner(item: Item) -> tuple[Item, ...]:
        return item.body if isinstance(item, Loop) else ()

    for half in loop.body:
        for column in inner(half):
            if any(isinstance(x, Loop) and x.kind == "matrix" for x in inner(column)):
                assert isinstance(half, Loop) and isinstance(column, Loop)
                return loop, half, column
    return None

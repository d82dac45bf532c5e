"""A tree as statements for a GPU, with what the later passes need to know of the tree.

Guards stay conditions here. A register tile must keep constant extents, and a barrier must not end
up in a loop whose bounds differ between threads.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tcsched.bounds import region
from tcsched.codegen.cuda.matrix import Product
from tcsched.codegen.cuda.nodes import Fold
from tcsched.codegen.cuda.wide import Compensated, WideScatter
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.lookup import facts_at, owner_depth, reads, stored_names
from tcsched.expr.patterns import narrow_factors
from tcsched.expr.stage import Stage
from tcsched.expr.stmt import EMPTY, GPU_AXES, Allocate, For, Stmt, Store, allocated, sequence
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Item, Leaf, Loop, Path, Tree, leaves
from tcsched.expr.warp_tile import WarpTile
from tcsched.lower import long_sums
from tcsched.lower.guards import Guard, hoist_guards
from tcsched.lower.passes import Observer, Pass, run_passes, unobserved
from tcsched.lower.statements import StatementBuilder
from tcsched.lower.storage import Storages, localized
from tcsched.lower.traverse import depends_on_data, element_of, when


def lower(tree: Tree, observe: Observer = unobserved) -> Stmt:
    passes: list[Pass] = [
        ("statements", lambda _: _GpuBuilder(tree).build()),
        ("hoist_guards", hoist_guards),
    ]
    return run_passes(EMPTY, passes, observe)


@dataclass
class _GpuBuilder(StatementBuilder):
    # Whether the widened sum in the loops at hand is long, once there is a version for each case.
    is_long: bool | None = None

    def build(self) -> Stmt:
        stmt, buffers = super().build(), []
        if isinstance(stmt, Allocate):
            buffers = [*stmt.buffers]
            stmt = stmt.body
        for path, leaf in leaves(self.tree.body) if self.tree.widened else ():
            if self._is_widened(leaf) and not leaf.stage.is_scatter:
                wide = Compensated(self.tree, path, leaf)
                buffers, stmt = [*buffers, wide.buffer], sequence([wide.clear(), stmt])
        return allocated(buffers, stmt)

    def _is_widened(self, leaf: Leaf) -> bool:
        return long_sums.sample_of(self.tree, leaf.stage) is not None

    def item(self, item: Item, path: Path, storages: Storages) -> Stmt:
        found = [leaf for _, leaf in leaves([item])] if self.tree.widened else []
        wide = {leaf.stage.name: leaf.stage for leaf in found if self._is_widened(leaf)}
        if wide and len(found) == 1 and self.is_long is None and not found[0].stage.is_scatter:
            test = long_sums.is_long(found[0].stage)
            return sequence(
                when([side], replace(self, is_long=is_long).item(item, path, storages))
                for side, is_long in ((test, True), (arith.unary("!", test), False))
            )
        stmt = super().item(item, path, storages)
        for stage in () if path else (stage for stage in wide.values() if stage.is_scatter):
            _check_widened(self.tree, item, stage)
            stmt = Guard((), WideScatter(self.tree, stage).around(hoist_guards(stmt)))
        return stmt

    def leaf(self, leaf: Leaf, path: Path, storages: Storages) -> Guard:
        inside = path[owner_depth(path, leaf.stage.target) :]
        bound = (x for x in inside if x.kind in GPU_AXES and x.extent != arith.ONE)
        across = tuple(loop.kind for loop in bound if leaf.contends(loop.var))
        guard = super().leaf(
            leaf if across else self._unmasked(leaf, path, storages), path, storages
        )
        stmt = guard.body
        if across:
            assert isinstance(stmt, Store) and stmt.reducer
            stmt = Fold(element_of(stmt), stmt.value, stmt.reducer, across)
        if self.is_long:
            stmt = Compensated(self.tree, path, leaf).added(stmt)
        elif leaf.stage.is_scatter and self._is_widened(leaf):
            stmt = WideScatter(self.tree, leaf.stage).routed(stmt, leaf)
        return Guard(guard.conditions, stmt)

    def _unmasked(self, leaf: Leaf, path: Path, storages: Storages) -> Leaf:
        """Drops the guards that only skip elements past the tensor's edge, which nothing reads.

        Every access must stay inside the storage of its tile without them.
        """
        touched = (leaf.write, *leaf.reads)
        if not leaf.guard or not all(owner_depth(path, access.buffer) for access in touched):
            return leaf
        facts = facts_at(self.tree, path)
        edges = zip(leaf.write.indices, leaf.stage.target.shape, strict=True)
        idle = {facts.simplify(arith.less(index, extent)) for index, extent in edges}
        if leaf.stage.is_scatter or any(depends_on_data(i) for x in touched for i in x.indices):
            return leaf  # a subscript could come from an element that has no value
        for condition in [c for c in leaf.guard if facts.simplify(c) in idle]:
            kept = tuple(other for other in leaf.guard if other != condition)
            known = facts.assume(*kept)
            if all(
                storage.ring is None and known.proves(test)
                for access in touched
                for storage in [storages[access.buffer]]
                for test in region.in_storage(access, storage)
            ):
                leaf = replace(leaf, guard=kept)
        return leaf

    def loop(self, loop: Loop, path: Path, storages: Storages) -> Stmt:
        if (chain := _tile_loops(loop)) is None:
            return super().loop(loop, path, storages)
        lane, half, column = chain
        parts: list[Stmt] = []
        for item in column.body:
            if isinstance(item, Leaf):
                alone = replace(lane, body=(replace(half, body=(replace(column, body=(item,)),)),))
                parts.append(hoist_guards(super().loop(alone, path, storages)))
                continue
            (leaf,) = item.body
            assert isinstance(leaf, Leaf)
            around = (*path, *chain, item)
            guard, facts = self.leaf(leaf, around, storages), facts_at(self.tree, around)
            factors = narrow_factors(leaf.stage.value) or ()
            operands = tuple(localized(leaf.bind(x), storages, facts) for x in factors)
            tile = WarpTile(lane.var, half.var, column.var, item.var)
            product = Product(guard.body, operands, guard.conditions, tile)
            parts.append(For(lane.var, 0, lane.extent, product, lane.kind))
        return Guard((), sequence(parts))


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

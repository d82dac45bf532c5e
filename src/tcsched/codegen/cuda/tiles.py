"""Loop partitioning for a GPU: takes the guards out of a thread's loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcsched.bounds import region
from tcsched.codegen.cuda.nodes import BarrierRegion, needs_whole_warps
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr
from tcsched.expr.stmt import EMPTY, For, If, Stmt
from tcsched.lower.likely import throughout
from tcsched.lower.partition import Growth, LoopVersion, partition, trimmed
from tcsched.lower.traverse import map_statements, when

_TILE_KINDS = ("unrolled", "vector", "dot")


def tile_extent(loop: For) -> int | None:
    is_tile = loop.kind in _TILE_KINDS and loop.start == arith.ZERO
    return arith.constant(loop.stop) if is_tile else None


def partition_tiles(stmt: Stmt, facts: Facts) -> Stmt:
    """Loop trimming and versioning, only inside barrier regions, since those hold no barrier.

    A serial loop gets shorter. A register tile keeps its extents, and gets a second version with
    no guards, for when it is full.

    Before `partition_tiles`:
        vector for (int i_inner = 0; i_inner < 4; i_inner++) {
          if (i_inner < 126 - threadIdx_x * 4) {
    After:
        if (threadIdx_x < 31) {
          vector for (int i_inner = 0; i_inner < 4; i_inner++) {
            Y[threadIdx_x * 4 + i_inner] = X[threadIdx_x * 4 + i_inner];
        ...
        } else {
    """
    if isinstance(stmt, BarrierRegion):
        return replace(stmt, body=_partitioned(stmt.body, facts))
    if isinstance(stmt, For):
        facts = facts.within(stmt.var, stmt.start, stmt.stop)
    return map_statements(stmt, lambda item: partition_tiles(item, facts))


def _partitioned(loop: Stmt, facts: Facts, *, in_tile: bool = False) -> Stmt:
    if not isinstance(loop, For):
        known = facts.assume(*guard) if (guard := _guard_of(loop)[0]) else facts
        return map_statements(loop, lambda item: _partitioned(item, known, in_tile=in_tile))
    guard, body = _guard_of(loop.body)
    if tile_extent(loop) is None:
        loop, _ = trimmed(replace(loop, body=body), guard)
    elif outer := {c: x for c in guard if (x := _uniform(c, loop)) is not None}:
        loop = replace(loop, body=when([c for c in guard if c not in outer], body))
        return _partitioned(when(map(facts.simplify, outer.values()), loop), facts, in_tile=in_tile)
    # A warp's instruction is never in two versions, since its lanes could choose differently.
    is_tile = tile_extent(loop) is not None and not needs_whole_warps(loop)
    inside = facts.within(loop.var, loop.start, loop.stop)
    likely: list[Expr] = []
    is_versioned = is_tile and not (in_tile and loop.kind == "unrolled")
    full = _unguarded(loop, (), likely) if is_versioned else loop
    is_full = facts.simplify(arith.all_of(dict.fromkeys(likely)))

    def finish(version: LoopVersion) -> Stmt:
        chosen = full if version.meets(is_full) else version.loop
        return map_statements(chosen, lambda body: _partitioned(body, inside, in_tile=is_tile))

    return partition(loop, facts, lambda _: [is_full], Growth(2), finish)[0]


def _guard_of(stmt: Stmt) -> tuple[list[Expr], Stmt]:
    """The conditions of an `if` with no `else`, and what they guard."""
    if isinstance(stmt, If) and stmt.otherwise == EMPTY:
        return arith.operands("&&", stmt.condition), stmt.then
    return [], stmt


def _uniform(condition: Expr, loop: For) -> Expr | None:
    """A condition without the loop's variable, if it holds in all iterations or in none."""
    every = throughout(condition, [loop])
    return every if every == region.for_some(condition, loop.var, loop.stop) else None


def _unguarded(stmt: Stmt, loops: Sequence[For], likely: list[Expr]) -> Stmt:
    """A tile without its linear guards. `likely` gets the conditions that imply them."""
    guard, body = _guard_of(stmt)
    if guard:
        lifted = {c: throughout(c, loops) for c in guard if arith.slack(c) is not None}
        likely += [x for x in lifted.values() if x is not None]
        return when([c for c in guard if lifted.get(c) is None], _unguarded(body, loops, likely))
    if isinstance(stmt, For):
        if tile_extent(stmt) is None:
            return stmt
        loops = (*loops, stmt)
    return map_statements(stmt, lambda item: _unguarded(item, loops, likely))

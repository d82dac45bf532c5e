"""Barrier insertion: one goes before each region that may conflict with another thread's last.

Before `insert_barriers`:
    BarrierRegion() {
      Y[b, threadIdx_x] = T#1[31 - threadIdx_x];
After:
    __syncthreads();
    BarrierRegion() {
      Y[b, threadIdx_x] = T#1[31 - threadIdx_x];
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

from tcsched.codegen.cuda.nodes import BARRIER, BarrierRegion, accesses
from tcsched.expr.facts import Facts
from tcsched.expr.stmt import Allocate, For, If, Stmt, sequence
from tcsched.lower.traverse import items_of, statements_in

# The buffers touched since the last barrier, each with a verb of `ThreadAccess`.
Pending = frozenset[tuple[str, str]]


def _clash(earlier: Pending, later: Pending) -> bool:
    """Reads commute with reads, and atomic updates with those of the same reducer."""
    return any(a == b and (x != y or x == "writes") for a, x in earlier for b, y in later)


class Barriers:
    """`common` names the buffers whose elements several threads touch."""

    def __init__(self, common: Collection[str]) -> None:
        self._common = common
        self._touched = cache(self._region_touches)  # a loop is placed until nothing changes

    def place(self, stmt: Stmt) -> Stmt:
        return self._place(stmt, frozenset())[0]

    def _region_touches(self, region: BarrierRegion) -> Pending:
        uses = ((use.element.buffer.name, use.verb) for use in accesses(region, Facts()))
        counted = (use for use in uses if use[1] == "reads" or not region.ahead)
        return frozenset(use for use in counted if use[0] in self._common)

    def _touches(self, stmt: Stmt) -> Pending:
        regions = (item for item in statements_in(stmt) if isinstance(item, BarrierRegion))
        return frozenset().union(*map(self._touched, regions))

    def _place(self, stmt: Stmt, pending: Pending) -> tuple[Stmt, Pending]:
        made: list[Stmt] = []
        for item in items_of(stmt):
            if item == BARRIER:
                pending = frozenset()
            elif isinstance(item, BarrierRegion):
                if _clash(pending, own := self._touches(item)):
                    made.append(BARRIER)
                    pending = frozenset()
                pending |= own
            elif isinstance(item, For):
                # One barrier before the loop is cheaper than one more in each iteration.
                waits = BARRIER in items_of(item.body)[:2]
                if not waits and _clash(pending, self._touches(item)):
                    made.append(BARRIER)
                    pending = frozenset()
                item, after = self._loop(item, pending if waits else frozenset())
                pending |= after
            elif isinstance(item, If):
                body, after = self._place(item.then, pending)
                item, pending = If(item.condition, body), after | pending
            elif isinstance(item, Allocate):
                body, pending = self._place(item.body, pending)
                item = Allocate(item.buffers, body)
            made.append(item)
        return sequence(made), pending

    def _loop(self, loop: For, pending: Pending) -> tuple[Stmt, Pending]:
        while True:
            body, after = self._place(loop.body, pending)
            if after <= pending:
                return For(loop.var, loop.start, loop.stop, body, loop.kind), after
            pending |= after

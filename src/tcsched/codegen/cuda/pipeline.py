"""Double buffering: each iteration fetches the next one's tile while it works on its own.

Before `double_buffer`:
    for (int k = 0; k < 8; k++) {
      BarrierRegion() {
        T#1[threadIdx_x] = X[k, threadIdx_x];
After:
    T#1[0, threadIdx_x] = X[0, threadIdx_x];
    ...
    for (int k = 0; k < 8; k++) {
      tc::wait_copies<0>();
      __syncthreads();
      if (k < 7) {
        BarrierRegion(ahead=True) {
          T#1[(k + 1) % 2, threadIdx_x] = X[k + 1, threadIdx_x];
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from dataclasses import replace

from tcsched.codegen.cuda.abi import ALIGNMENT
from tcsched.codegen.cuda.banks import elements
from tcsched.codegen.cuda.nodes import BARRIER, BarrierRegion, Intrinsic, label_of, stored_labels
from tcsched.codegen.cuda.vectors import WideAccesses
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Load
from tcsched.expr.stmt import EMPTY, For, If, Stmt, Store, allocated, sequence
from tcsched.expr.traverse import substitute
from tcsched.lower.traverse import (
    assigned,
    element_of,
    inner_statements,
    items_of,
    map_accesses,
    map_statements,
    stores_in,
    when,
)

_MAX_IN_FLIGHT = 256  # elements that a thread holds in registers on their way


class DoubleBuffering:
    """Afterwards `doubled` has the new buffers, and `in_flight` the registers that copies use."""

    def __init__(self, doubled_at: Set[tuple[str, str]], vectors: WideAccesses) -> None:
        self._doubled_at, self._vectors = doubled_at, vectors
        self.doubled: dict[Buffer, Buffer] = {}
        self.in_flight: list[Buffer] = []

    def apply(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, BarrierRegion):
            return stmt
        stmt = map_statements(stmt, self.apply)
        if not isinstance(stmt, For):
            return stmt
        labels = {label for label, loop in self._doubled_at if loop == stmt.name}
        return self._pipelined(stmt, labels) if labels else stmt

    def _pipelined(self, loop: For, labels: Set[str]) -> Stmt:
        stores = (item.buffer for _, item in stores_in(loop.body))
        pairs = {b: _doubled(b) for b in stores if label_of(b.name) in labels}
        self.doubled |= pairs
        turn, following = arith.mod(arith.sub(loop.var, loop.start), 2), arith.add(loop.var, 1)
        body = map_accesses(
            loop.body,
            lambda x: Load(pairs[x.buffer], (turn, *x.indices)) if x.buffer in pairs else None,
        )
        items = list(_unwrapped(body))
        copies = [item for item in items if stored_labels(item) & labels]
        work = [item for item in items if not stored_labels(item) & labels]
        registers: list[Buffer] = []
        direct, fetches, puts = [], [], []
        for copy in (substitute(copy, {loop.var: following}) for copy in copies):
            if self._is_async(copy, None):
                direct.append(_ahead(copy))
            else:
                fetch, put = self._staged(copy, (), registers)
                fetches.append(fetch)
                puts.append(_ahead(put))
        self.in_flight += registers
        more = [arith.less(following, loop.stop)]
        commit = [Intrinsic("tc::commit_copies()")] if direct else []
        wait = [Intrinsic("tc::wait_copies<0>()")] if direct else []
        early, late = when(more, sequence(fetches + direct + commit)), when(more, sequence(puts))
        first = substitute(sequence(copies), {loop.var: loop.start})
        body = sequence([*wait, BARRIER, allocated(registers, sequence([early, *work, late]))])
        return sequence(
            [when([arith.less(loop.start, loop.stop)], first), replace(loop, body=body)]
        )

    def _is_async(self, stmt: Stmt, vector: For | None) -> bool:
        if isinstance(stmt, Store):
            return self._vectors.copies_async(stmt, vector)
        if isinstance(stmt, For):
            vector = stmt if stmt.kind == "vector" else None
        return all(self._is_async(child, vector) for child in inner_statements(stmt))

    def _staged(
        self, stmt: Stmt, loops: tuple[For, ...], registers: list[Buffer]
    ) -> tuple[Stmt, Stmt]:
        """A copy as two: from its source to registers, and from those to its target."""
        if isinstance(stmt, Store):
            shape = [arith.constant(loop.stop) or _MAX_IN_FLIGHT + 1 for loop in loops]
            if math.prod(shape) > _MAX_IN_FLIGHT:
                raise ScheduleError(
                    f"{label_of(stmt.buffer.name)!r} has two buffers, so each thread holds its "
                    f"share of a copy in registers, but that is more than {_MAX_IN_FLIGHT} "
                    "elements; bind more of the copy's loops to threads"
                )
            held = Buffer(self._vectors.names("next"), stmt.buffer.dtype, shape)
            registers.append(held)
            place = tuple(loop.var for loop in loops)
            return Store(held, place, stmt.value), assigned(element_of(stmt), Load(held, place))
        if isinstance(stmt, For):
            stmt = replace(stmt, kind="vector" if stmt.kind == "vector" else "unrolled")
            loops = (*loops, stmt)
        parts = {child: self._staged(child, loops, registers) for child in inner_statements(stmt)}
        fetch = map_statements(stmt, lambda child: parts[child][0])
        return fetch, map_statements(stmt, lambda child: parts[child][1])


def _doubled(buffer: Buffer) -> Buffer:
    assert buffer.strides is not None
    size = elements(buffer) + -elements(buffer) % (ALIGNMENT // buffer.dtype.size)
    return Buffer(buffer.name, buffer.dtype, (2, *buffer.shape), (size, *buffer.strides))


def _unwrapped(stmt: Stmt) -> Iterator[Stmt]:
    """The statements of a body, each with its own copy of the guards around them."""
    for item in items_of(stmt):
        if isinstance(item, If) and item.otherwise == EMPTY:
            yield from (If(item.condition, inner) for inner in _unwrapped(item.then))
        else:
            yield item


def _ahead(stmt: Stmt) -> Stmt:
    if isinstance(stmt, BarrierRegion):
        return BarrierRegion(stmt.body, ahead=True)
    return map_statements(stmt, _ahead)

"""SPMD lowering: turns thread loops into the one program that every thread of a block runs.

Conditions on threads sink into `BarrierRegion`s. So all threads agree on the control flow around
the regions, and a barrier or a shuffle can stand between any two.

Before `lower_threads`:
    threadIdx.x for (int i = 0; i < 32; i++) {
      T#1[i] = X[b, i];
After:
    BarrierRegion() {
      T#1[threadIdx_x] = X[b, threadIdx_x];
"""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import groupby

from tcsched.codegen.cuda.nodes import (
    THREAD_OF,
    THREADS,
    AllReduce,
    BarrierRegion,
    Fold,
    KernelContext,
    Shape,
    label_of,
    needs_whole_warps,
    stored_labels,
)
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Buffer, Const, Expr, Load, Node, Var
from tcsched.expr.stmt import (
    EMPTY,
    THREAD_AXES,
    Allocate,
    Block,
    For,
    If,
    Stmt,
    Store,
    allocated,
    sequence,
)
from tcsched.expr.traverse import rewrite, substitute, walk
from tcsched.hardware.gpu import MAX_THREADS, WARP
from tcsched.lower.traverse import (
    assigned,
    depends_on_data,
    items_of,
    map_accesses,
    statements_in,
    when,
)

_X = THREAD_AXES[0]


def _is_thread_loop(item: Node) -> bool:
    return isinstance(item, For) and item.kind in THREAD_AXES


def block_shape(body: Stmt) -> Shape:
    loops = [item for item in walk(body) if isinstance(item, For)]
    x, y, z = (max([1, *(int(x.stop) for x in loops if x.kind == axis)]) for axis in THREAD_AXES)
    if x * y * z > MAX_THREADS:
        names = dict.fromkeys(repr(loop.name) for loop in loops if _is_thread_loop(loop))
        raise ScheduleError(
            f"the thread loops {', '.join(names)} share a block of {x} x {y} x {z} = {x * y * z} "
            f"threads, and the limit is {MAX_THREADS}; give loops on one axis similar extents"
        )
    if x % WARP and needs_whole_warps(body):
        raise ScheduleError(
            f"a tensorized loop needs whole warps, but its block has {x} threads on "
            f"threadIdx.x; make that a multiple of {WARP}"
        )
    return x, y, z


@dataclass(frozen=True)
class _ThreadScope:
    live: tuple[tuple[str, int], ...] = ()  # the axis and the extent of each thread loop around
    guard: tuple[Expr, ...] = ()


class SpmdLowering:
    """Afterwards `storage` has what is allocated around the regions.

    The copy into a doubled tensor gets regions of its own.
    """

    def __init__(self, body: Stmt, block: Shape, context: KernelContext) -> None:
        self.block, self.names, self._context = block, context.names, context
        self.storage: list[Buffer] = []
        self._widths: dict[Node, tuple[int, bool]] = {}
        body = self._on_threads(body)
        self._plan_folds(body)
        self.body = self._lowered(body, _ThreadScope())

    def _on_threads(self, body: Stmt) -> Stmt:
        def rule(item: Node) -> Node:
            if not (isinstance(item, For) and _is_thread_loop(item)):
                return item
            thread = THREAD_OF[item.kind]
            return For(thread, 0, item.stop, substitute(item.body, {item.var: thread}), item.kind)

        return rewrite(body, rule)

    def _plan_folds(self, body: Stmt) -> None:
        """Finds the folds that shuffles can combine, and whether the total then needs no atomic."""
        folds = [item for item in walk(body) if isinstance(item, Fold)]
        along_x = [x for x in statements_in(body) if isinstance(x, For) and x.kind == _X]
        inner = {
            x.var for outer in along_x for x in statements_in(outer.body) if isinstance(x, For)
        }
        for fold in folds:
            if _X in fold.across and (width := self._run_width(fold.target)) > 1:
                updates = {
                    (x.target, x.across) for x in folds if x.target.buffer == fold.target.buffer
                }
                # Different runs stay apart if one subscript moves with the run and no inner loop.
                apart = width == self.block[0] or any(
                    THREADS[0] in index.variables
                    and index.variables.isdisjoint(inner)
                    and all(
                        atom == arith.div(THREADS[0], width) or THREADS[0] not in atom.variables
                        for atom in arith.terms_of(index)[0]
                    )
                    for index in fold.target.indices
                )
                self._widths[fold] = width, apart and updates == {(fold.target, (_X,))}

    def _run_width(self, target: Load) -> int:
        """How many consecutive threads are sure to name one element."""
        if any(map(depends_on_data, target.indices)):
            return 1
        width = self.block[0]

        def rule(item: Node) -> Node:
            nonlocal width
            match item:
                case Binary("/", left, Const(divisor)) if left == THREADS[0]:
                    width = math.gcd(width, divisor)
                    return Var("run")
            return item

        return 1 if THREADS[0] in rewrite(target, rule).variables else width

    def _is_cooperative(self, stmt: Stmt) -> bool:
        return any(_is_thread_loop(item) or item in self._widths for item in statements_in(stmt))

    def _lowered(self, stmt: Stmt, place: _ThreadScope) -> Stmt:
        made: list[Stmt] = []

        def role(item: Stmt) -> tuple[bool, Set[str]]:
            return self._is_cooperative(item), self._context.doubled & stored_labels(item)

        for (cooperative, _), run in groupby(items_of(stmt), role):
            if cooperative:
                made += (self._cooperative(item, place) for item in run)
            else:
                made.append(self._region(sequence(run), place))
        return sequence(made)

    def _region(self, body: Stmt, place: _ThreadScope) -> Stmt:
        extents = dict(place.live)
        guard = [
            arith.less(THREAD_OF[axis], extents.get(axis, 1))
            for axis, size in zip(THREAD_AXES, self.block, strict=True)
            if extents.get(axis, 1) < size
        ]
        return BarrierRegion(when([*guard, *place.guard], body))

    def _cooperative(self, stmt: Stmt, place: _ThreadScope) -> Stmt:
        match stmt:
            case For(kind=kind) if kind in THREAD_AXES:
                live = (*place.live, (kind, int(stmt.stop)))
                return self._lowered(stmt.body, replace(place, live=live))
            case For(var, start, stop, body, kind):
                assert (start.variables | stop.variables).isdisjoint(THREADS)
                kind = "unrolled" if kind in ("vector", "dot") else kind
                inside = self._lowered(body, place)
                if isinstance(inside, BarrierRegion) and self._assigns_once(body):
                    return BarrierRegion(For(var, start, stop, inside.body, kind))
                return For(var, start, stop, inside, kind)
            case If(condition, then, otherwise):
                assert otherwise == EMPTY
                parts = arith.operands("&&", condition)
                own = [part for part in parts if not part.variables.isdisjoint(THREADS)]
                inside = self._lowered(then, replace(place, guard=(*place.guard, *own)))
                common = [part for part in parts if part not in own]
                if isinstance(inside, BarrierRegion):
                    return BarrierRegion(when(common, inside.body))
                return when(common, inside)
            case Allocate((first, *rest), body):
                return self._lowered(self._per_thread(first, allocated(rest, body), place), place)
        assert isinstance(stmt, Fold)
        return self._combined(stmt, place)

    def _assigns_once(self, body: Stmt) -> bool:
        """Whether a loop holds just one assignment, and so writes no element twice."""
        match [x for x in statements_in(body) if not isinstance(x, For | If | Block)]:
            case [Store(buffer, reducer=None)]:
                return label_of(buffer.name) not in self._context.rings
        return False

    def _per_thread(self, buffer: Buffer, body: Stmt, place: _ThreadScope) -> Stmt:
        """Gives each iteration of the thread loops around an allocation its own part of it."""
        shape = (*(arith.add(extent) for _, extent in place.live), *buffer.shape)
        whole = Buffer(buffer.name, buffer.dtype, shape)
        owner = [THREAD_OF[axis] for axis, _ in place.live]
        self.storage.append(whole)

        def own_part(element: Load) -> Load | None:
            return Load(whole, (*owner, *element.indices)) if element.buffer == buffer else None

        for fold in [item for item in walk(body) if item in self._widths]:
            self._widths[map_accesses(fold, own_part)] = self._widths[fold]
        return map_accesses(body, own_part)

    def _combined(self, fold: Fold, place: _ThreadScope) -> Stmt:
        width, alone = self._widths[fold]
        cell = Buffer(self.names("total"), fold.target.dtype, ())
        total, neutral = Load(cell, ()), arith.neutral(fold.reducer, cell.dtype)
        finish = assigned(fold.target, total, fold.reducer) if alone else replace(fold, value=total)
        # A run in which no thread has a term may name an element that does not exist.
        leads = [
            arith.less(THREADS[0] if width == self.block[0] else arith.mod(THREADS[0], width), 1),
            arith.compare("!=", total, neutral),
        ]
        own = self._region(Store(cell, (), fold.value), place)
        last = BarrierRegion(when(leads, finish))
        steps = [Store(cell, (), neutral), own, AllReduce(total, fold.reducer, width), last]
        return Allocate((cell,), sequence(steps))

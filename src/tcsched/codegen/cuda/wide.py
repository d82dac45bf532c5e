"""Lowers a widened sum for a GPU.

For a scatter, one kernel counts a sample of the terms, and gives doubles to each bucket that is
hot. The scatter then adds each term either to its double or to the target, and a last kernel adds
the two. Any other sum keeps what its additions round away in global memory, to spare registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcsched.codegen.cuda.nodes import Fold, Intrinsic
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.lookup import owner_depth
from tcsched.expr.nodes import Buffer, Expr, Load, Var
from tcsched.expr.stage import Axis, Stage
from tcsched.expr.stmt import (
    BLOCK_AXES,
    GPU_AXES,
    TENSOR_KINDS,
    THREAD_AXES,
    Block,
    For,
    If,
    Stmt,
    Store,
    allocated,
)
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Leaf, Path, Tree, leaves
from tcsched.expr.types import FLOAT32, FLOAT64, INDEX, INT32, INT64
from tcsched.lower import long_sums
from tcsched.lower.flatten import delinearized, linearized
from tcsched.lower.long_sums import Buckets, added, compared, operated, size
from tcsched.lower.traverse import assigned, element_of, when

_THREADS = 256
_THREAD = Var("#.t")
_COMBINED = (*GPU_AXES, *TENSOR_KINDS)


class WideScatter:
    """The elements of a row, which some axes pick by themselves, share one count."""

    def __init__(self, tree: Tree, stage: Stage) -> None:
        self._stage, self._sample = stage, dict(tree.widened)[stage.name]
        rows = {
            dim: axis
            for dim, axis in long_sums.plain_dimensions(stage).items()
            for others in [(*stage.indices[:dim], *stage.indices[dim + 1 :], *stage.condition)]
            if all(axis.var not in other.variables for other in others)
        }
        self._row_axes = list(rows.values())
        self._term_axes = [axis for axis in stage.axes if axis not in self._row_axes]
        self._terms, self._row = _points(self._term_axes), _points(self._row_axes)
        dims = [dim for dim in range(len(stage.indices)) if dim not in rows]
        self._buckets = buckets = Buckets(stage.target, dims, size([self._terms, self._row]))
        self._key = buckets.key(stage.indices)
        slots = arith.minimum(arith.add(arith.div(self._terms, long_sums.HOT), 1), buckets.count)
        self._doubles = size([slots, buckets.size, self._row])
        name = f"{stage.name}#"
        self._counts = Buffer(f"{name}counts", INT32, [buckets.count])
        self._slots = Buffer(f"{name}slots", INT32, [buckets.count])  # from 1; 0 if not hot
        self._owners = Buffer(f"{name}owners", INT64, [slots])
        self._used = Load(Buffer(f"{name}used", INT32, [1]), (arith.ZERO,))
        self._sums = Buffer(f"{name}doubles", FLOAT64, [self._doubles])

    def routed(self, stmt: Stmt, leaf: Leaf) -> Stmt:
        """A leaf's update of the target, or else of a double."""
        key, axes, count = leaf.bind(self._key), self._row_axes, self._buckets.size
        slot = Load(self._slots, (arith.div(key, count),))
        along = [arith.sub(leaf.bind(axis.var), axis.start) for axis in axes]
        place = [arith.sub(arith.cast(INDEX, slot), 1), arith.mod(key, count), *along]
        total = Load(
            self._sums, (linearized(place, [arith.ONE, count, *(x.extent for x in axes)]),)
        )
        wide: Stmt
        if isinstance(stmt, Fold):
            # Shuffles would combine terms that go different ways.
            stmt = replace(stmt, across=tuple(x for x in stmt.across if x != THREAD_AXES[0]))
            wide = replace(stmt, target=total, value=arith.cast(FLOAT64, stmt.value))
        else:
            assert isinstance(stmt, Store)
            wide = assigned(total, arith.cast(FLOAT64, stmt.value), "+")
        return Block([If(compared("==", slot, 0), stmt), If(compared("!=", slot, 0), wide)])

    def around(self, body: Stmt) -> Stmt:
        buffers = [self._counts, self._slots, self._owners, self._used.buffer, self._sums]
        return allocated(buffers, Block([self._clear(), self._count(), body, self._finish()]))

    def _clear(self) -> Stmt:
        stores = [
            when([arith.less(_THREAD, x.shape[0])], assigned(Load(x, (_THREAD,)), 0))
            for x in (self._counts, self._slots, self._used.buffer, self._sums)
        ]
        return _kernel(arith.maximum(self._buckets.count, self._doubles), Block(stores))

    def _count(self) -> Stmt:
        pick = Buffer(f"{self._stage.name}#pick", INT32, [])
        term = arith.add(arith.mul(_THREAD, self._sample), arith.cast(INDEX, Load(pick, ())))
        bucket = arith.div(self._key, self._buckets.size)
        template = (
            f"tc::count_term<{long_sums.HOT // self._sample}>({{}}, {{}}, {{}}, &{{}}, &{{}})"
        )
        written = (Load(self._counts, (bucket,)), Load(self._slots, (bucket,)), self._used)
        first = (Load(self._owners, (arith.ZERO,)), Load(self._counts, (arith.ZERO,)))
        guard = [arith.less(term, self._terms), arith.less(0, self._row), *self._stage.condition]
        count = when(guard, Intrinsic(template, (*written, *first)))
        count = substitute(count, _point(self._term_axes, term))
        body = Block([Store(pick, [], arith.cast(INT32, _pick(_THREAD, self._sample))), count])
        return _kernel(arith.ceil_div(self._terms, self._sample), allocated([pick], body))

    def _finish(self) -> Stmt:
        buckets, total = self._buckets, Load(self._sums, (_THREAD,))
        rest = arith.div(_THREAD, self._row)
        owner = Load(self._owners, (arith.div(rest, buckets.size),))
        element = buckets.element(self._stage.indices, owner, arith.mod(rest, buckets.size))
        element = substitute(element, _point(self._row_axes, arith.mod(_THREAD, self._row)))
        # Only a double that got a term is sure to stand for an element.
        return _kernel(self._doubles, If(compared("!=", total, 0), added(element, total)))


class Compensated:
    """A sum in which one thread makes all the additions to an element."""

    def __init__(self, tree: Tree, path: Path, leaf: Leaf) -> None:
        depth, used = owner_depth(path, leaf.stage.target), long_sums.is_long(leaf.stage)
        own = [x for n, x in enumerate(path) if n < depth or x.var in leaf.write.variables]
        inside = path[depth:]
        if any(leaf.contends(x.var) and (x in own or x.kind in _COMBINED) for x in inside):
            raise ScheduleError(
                f"{leaf.stage.name!r} cannot be widened on a GPU, since a loop over its terms is "
                "bound, tensorized, or fused with one over its elements"
            )
        shape = [loop.extent for loop in own]
        count = arith.select(used, size(shape), arith.ZERO)
        place = linearized([loop.var for loop in own], shape)
        # Copies of the statement, as in a tail, have a buffer each.
        copies = [x for _, x in leaves(tree.body) if x.stage.name == leaf.stage.name]
        self.buffer = Buffer(f"{leaf.stage.name}#lost{copies.index(leaf)}", FLOAT32, [count])
        self._lost = Load(self.buffer, (place,))

    def added(self, store: Stmt) -> Stmt:
        assert isinstance(store, Store)
        exact, element = Load(Buffer("#total", FLOAT64, []), ()), element_of(store)
        old, lost, term = (arith.cast(FLOAT64, x) for x in (element, self._lost, store.value))
        rounded = arith.cast(FLOAT32, exact)
        rest = arith.cast(FLOAT32, arith.binary("-", exact, arith.cast(FLOAT64, rounded)))
        is_finite = compared("==", arith.binary("-", rounded, rounded), 0)
        steps = [
            assigned(exact, arith.binary("+", old, arith.binary("+", lost, term))),
            assigned(element, rounded),
            assigned(self._lost, arith.select(is_finite, rest, arith.const(0, FLOAT32))),
        ]
        return allocated([exact.buffer], Block(steps))

    def clear(self) -> Stmt:
        return _kernel(self.buffer.shape[0], assigned(Load(self.buffer, (_THREAD,)), 0))


def _points(axes: Sequence[Axis]) -> Expr:
    return size(axis.extent for axis in axes)


def _point(axes: Sequence[Axis], number: Expr) -> dict[Var, Expr]:
    """The point of the axes that has this number, in row-major order."""
    place = delinearized(number, [axis.extent for axis in axes])
    return {axis.var: arith.add(x, axis.start) for axis, x in zip(axes, place, strict=True)}


def _pick(run: Expr, sample: int) -> Expr:
    """The term that is counted of the run with this number: a hash of it, below `sample`."""
    value = arith.cast(INT64, arith.add(run, 1))
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        value = operated("*", value, multiplier)
        value = arith.binary("+", value, operated("/", value, 1 << 31))
    return long_sums.top_bits(long_sums.next_state(value), sample)


def _kernel(threads: Expr, body: Stmt) -> Stmt:
    """Runs `body` for each `_THREAD` below `threads`."""
    block, thread = Var("#.block"), Var("#.thread")
    body = when([arith.less(_THREAD, threads)], body)
    body = substitute(body, {_THREAD: arith.add(arith.mul(block, _THREADS), thread)})
    inner = For(thread, 0, _THREADS, body, THREAD_AXES[0])
    return For(block, 0, arith.ceil_div(threads, _THREADS), inner, BLOCK_AXES[0])

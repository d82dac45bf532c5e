"""Lowers a widened sum for a GPU.

For a scatter, one kernel counts a sample of the terms, and gives doubles to each bucket that is
busy. The scatter then adds each term either to its double or to the target, and a last kernel adds
the two. Any other sum keeps what its additions round away in global memory, to spare registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcsched.codegen.cuda.nodes import Fold, Intrinsic, when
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
    Stmt,
    Store,
    allocated,
)
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Leaf, Path, Tree, leaves
from tcsched.expr.types import FLOAT32, FLOAT64, INDEX, INT32, INT64
from tcsched.lower import long_sums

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
        self._dims = [dim for dim in range(len(stage.indices)) if dim not in rows]
        self._keys = long_sums.size(stage.target.shape[dim] for dim in self._dims)
        self._terms, self._row = _points(self._term_axes), _points(self._row_axes)
        self._size = long_sums.bucket_size(self._keys, long_sums.size([self._terms, self._row]))
        self._buckets = arith.div(self._keys, self._size) + 1
        slots = arith.minimum(arith.div(self._terms, long_sums.HOT) + 1, self._buckets)
        self._doubles = long_sums.size([slots, self._size, self._row])
        name = f"{stage.name}#"
        self._counts = Buffer(f"{name}counts", INT32, [self._buckets])
        self._slots = Buffer(f"{name}slots", INT32, [self._buckets])  # from 1; 0 if not busy
        self._owners = Buffer(f"{name}owners", INT64, [slots])
        self._used = Load(Buffer(f"{name}used", INT32, [1]), (arith.ZERO,))
        self._sums = Buffer(f"{name}busy", FLOAT64, [self._doubles])

    @property
    def _key(self) -> Expr:
        return long_sums.key_of(self._stage.indices, self._stage.target.shape, self._dims)

    def routed(self, stmt: Stmt, leaf: Leaf) -> Stmt:
        """A leaf's update of the target, or else of a double."""
        key, axes = leaf.bind(self._key), self._row_axes
        slot = Load(self._slots, (arith.div(key, self._size),))
        along = [leaf.bind(axis.var) - axis.start for axis in axes]
        place = [arith.cast(INDEX, slot) - 1, arith.mod(key, self._size), *along]
        shape = [arith.ONE, self._size, *(axis.extent for axis in axes)]
        total = Load(self._sums, (long_sums.key_of(place, shape, range(len(shape))),))
        wide: Stmt
        if isinstance(stmt, Fold):
            # Shuffles would combine terms that go different ways.
            stmt = replace(stmt, across=tuple(x for x in stmt.across if x != THREAD_AXES[0]))
            wide = replace(stmt, target=total, value=arith.cast(FLOAT64, stmt.value))
        else:
            assert isinstance(stmt, Store)
            wide = Store(self._sums, total.indices, arith.cast(FLOAT64, stmt.value), "+")
        none = arith.const(0, INT32)
        tests = (arith.compare(op, slot, none) for op in ("==", "!="))
        return Block(when([test], way) for test, way in zip(tests, (stmt, wide), strict=True))

    def around(self, body: Stmt) -> Stmt:
        buffers = [self._counts, self._slots, self._owners, self._used.buffer, self._sums]
        return allocated(buffers, Block([self._clear(), self._count(), body, self._finish()]))

    def _clear(self) -> Stmt:
        stores = [
            when([arith.less(_THREAD, x.shape[0])], Store(x, [_THREAD], arith.const(0, x.dtype)))
            for x in (self._counts, self._slots, self._used.buffer, self._sums)
        ]
        return _kernel(arith.maximum(self._buckets, self._doubles), Block(stores))

    def _count(self) -> Stmt:
        pick = Buffer(f"{self._stage.name}#pick", INT32, [])
        term = _THREAD * self._sample + arith.cast(INDEX, Load(pick, ()))
        bucket = arith.div(self._key, self._size)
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
        stage, total = self._stage, Load(self._sums, (_THREAD,))
        rest = arith.div(_THREAD, self._row)
        owner = arith.cast(INDEX, Load(self._owners, (arith.div(rest, self._size),)))
        key = arith.add(arith.mul(owner, self._size), arith.mod(rest, self._size))
        at = long_sums.with_key(stage.indices, stage.target.shape, self._dims, key)
        element = substitute(
            Load(stage.target, at), _point(self._row_axes, arith.mod(_THREAD, self._row))
        )
        value = arith.cast(FLOAT32, arith.cast(FLOAT64, element) + total)
        # Only a double that got a term is sure to stand for an element.
        is_used = arith.compare("!=", total, arith.const(0, FLOAT64))
        return _kernel(self._doubles, when([is_used], Store(stage.target, element.indices, value)))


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
        count = arith.select(used, long_sums.size(shape), arith.ZERO)
        place = long_sums.key_of([loop.var for loop in own], shape, range(len(own)))
        # Copies of the statement, as in a tail, have a buffer each.
        copies = [x for _, x in leaves(tree.body) if x.stage.name == leaf.stage.name]
        self.buffer = Buffer(f"{leaf.stage.name}#lost{copies.index(leaf)}", FLOAT32, [count])
        self._lost = Load(self.buffer, (place,))

    def added(self, store: Stmt) -> Stmt:
        assert isinstance(store, Store)
        total, element = Buffer("#total", FLOAT64, []), Load(store.buffer, store.indices)
        old, lost, term = (arith.cast(FLOAT64, x) for x in (element, self._lost, store.value))
        exact = Load(total, ())
        rounded = arith.cast(FLOAT32, exact)
        rest = arith.cast(FLOAT32, exact - arith.cast(FLOAT64, rounded))
        is_finite = arith.compare("==", rounded - rounded, arith.const(0, FLOAT32))
        rest = arith.select(is_finite, rest, arith.const(0, FLOAT32))
        steps = [
            Store(total, [], old + (lost + term)),
            Store(store.buffer, store.indices, rounded),
            Store(self._lost.buffer, self._lost.indices, rest),
        ]
        return allocated([total], Block(steps))

    def clear(self) -> Stmt:
        zero = arith.const(0, FLOAT32)
        return _kernel(self.buffer.shape[0], Store(self.buffer, [_THREAD], zero))


def _points(axes: Sequence[Axis]) -> Expr:
    return long_sums.size(axis.extent for axis in axes)


def _point(axes: Sequence[Axis], number: Expr) -> dict[Var, Expr]:
    """The point of the axes that has this number, in row-major order."""
    shape = [axis.extent for axis in axes]
    place = long_sums.with_key(shape, shape, range(len(axes)), number)
    return {axis.var: x + axis.start for axis, x in zip(axes, place, strict=True)}


def _pick(run: Expr, sample: int) -> Expr:
    """The term that is counted of the run with this number: a hash of it, below `sample`."""
    value = arith.cast(INT64, run + 1)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        value *= arith.const(multiplier, INT64)
        value += arith.binary("/", value, arith.const(1 << 31, INT64))
    return long_sums.top_bits(long_sums.next_state(value), sample)


def _kernel(threads: Expr, body: Stmt) -> Stmt:
    """Runs `body` for each `_THREAD` below `threads`."""
    block, thread = Var("#.block"), Var("#.thread")
    body = when([arith.less(_THREAD, threads)], body)
    body = substitute(body, {_THREAD: block * _THREADS + thread})
    inner = For(thread, 0, _THREADS, body, THREAD_AXES[0])
    return For(block, 0, arith.ceil_div(threads, _THREADS), inner, BLOCK_AXES[0])

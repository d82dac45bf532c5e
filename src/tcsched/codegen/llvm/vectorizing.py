"""Strip-mines one vector loop into operations of the machine's width."""

from __future__ import annotations

from collections.abc import Callable

from tcsched.codegen.llvm import streaming
from tcsched.codegen.llvm.dots import joined_sums
from tcsched.codegen.llvm.nodes import LANE, Lanes, ReductionScope
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Call, Expr, Load, Var
from tcsched.expr.speculation import usual_nodes
from tcsched.expr.stmt import EMPTY, For, Prefetch, Stmt, Store, sequence
from tcsched.expr.traverse import loads, replace_buffers, substitute, walk
from tcsched.expr.types import BOOL
from tcsched.hardware.cpu import LINE
from tcsched.lower.traverse import accesses, buffers_allocated, items_of, map_accesses, when

TILE_VECTORS = 8  # a loop up to this long is a register tile, and is written out

Expand = Callable[[Stmt, Expr, Facts], Stmt]  # a body, at one value of the loop's variable


class VectorLoop:
    """A vector has `width` lanes. An iteration of a long loop has `wide`, in several vectors."""

    def __init__(self, loop: For, vector_bytes: int, expand: Expand) -> None:
        self._var, self._expand = loop.var, expand
        self._hints, self._work = hints_and_work(loop.body)
        touched, nodes = list(accesses(self._work)), usual_nodes(self._work)
        stores = [access for access in touched if isinstance(access, Store)]
        self._reduces = any(loop.var not in store.indices[0].variables for store in stores)
        self._width = vector_bytes // max([1, *(access.buffer.dtype.size for access in touched)])
        strides = {coefficient(access.indices[0], loop.var) for access in touched}
        heavy = any(isinstance(item, For) and item.kind != "unrolled" for item in nodes)
        # Several vectors an iteration hide the latency of sums and of polynomials.
        calls = len({item for item in nodes if isinstance(item, Call)})
        bulky = calls > 3 if calls else len(nodes) > 60
        self._wide = self._width * (1 if not strides <= {0, 1} else 2 if heavy or bulky else 4)
        if any(store.reducer and store.buffer.dtype is BOOL for store in stores):
            # LLVM carries a longer vector of bits round a loop lane by lane.
            self._wide = self._width
        self._longest = self._width * (2 if heavy else TILE_VECTORS)  # that is written out

    def expanded(self, start: Expr, count: Expr, facts: Facts) -> Stmt:
        var, width, wide = self._var, self._width, self._wide
        if facts.upper(count) > width * TILE_VECTORS and _streams_along(self._work, var):
            return self._aligned(start, count, facts)
        parts: list[Stmt] = []
        if facts.upper(count) > self._longest:
            count = facts.simplify(arith.maximum(count, 0))
            for step in dict.fromkeys((wide, width) if arith.constant(count) is None else (wide,)):
                trips = facts.simplify(arith.div(count, step))
                first, inside = arith.add(start, arith.mul(var, step)), facts.within(var, 0, trips)
                parts.append(For(var, 0, trips, self._part(first, arith.add(step), step, inside)))
                start = arith.add(start, arith.mul(trips, step))
                count = facts.simplify(arith.mod(count, step))
        for done in range(0, facts.upper(count), width):
            lanes = arith.minimum(arith.sub(count, done), width)
            parts.append(self._part(arith.add(start, done), lanes, width, facts))
        return ReductionScope(sequence(parts)) if self._reduces else sequence(parts)

    def _part(self, first: Expr, lanes: Expr, width: int, facts: Facts) -> Stmt:
        lanes = facts.value(lanes)
        if (known := arith.constant(lanes)) is not None:
            width = min(width, 1 << max(known - 1, 0).bit_length())
        if facts.upper(lanes) <= 0:
            return EMPTY
        if known == 1:
            return self._expand(self._work, first, facts)
        runs = facts.simplify(arith.less(0, lanes))
        inside = facts.assume(runs).within(LANE, 0, lanes)
        body = joined_sums(self._expand(self._work, arith.add(first, LANE), inside))
        return when(
            [runs], self._hinted(first, Lanes(width, lanes, _privatized(body, width)), facts)
        )

    def _hinted(self, first: Expr, vector: Lanes, facts: Facts) -> Stmt:
        """A vector operation, after one prefetch for each cache line."""
        count = arith.constant(vector.count) or vector.width
        hints = [
            self._expand(hint, arith.add(first, lane), facts)
            for hint in self._hints
            for lane in range(0, count, _lanes_in_a_line(hint, self._var))
        ]
        return sequence([*hints, vector])

    def _aligned(self, start: Expr, count: Expr, facts: Facts) -> Stmt:
        """Peeling for alignment: a streamed store fills whole cache lines, between ragged ends."""
        var, width = self._var, self._width
        # Simplified once: if the ends rounded otherwise, results would depend on an address.
        store = self._expand(self._work, var, facts.within(var, start, arith.add(start, count)))
        assert isinstance(store, Store)
        line = LINE // store.buffer.dtype.size

        def part(first: Expr, lanes: Expr, width: int, trips: Expr) -> Stmt:
            vector = Lanes(width, lanes, substitute(store, {var: arith.add(first, LANE)}))
            return self._hinted(first, vector, facts.within(var, 0, trips))

        def ragged(first: Expr, count: Expr) -> Stmt:
            count, done = facts.simplify(count), arith.mul(var, width)
            trips = arith.ceil_div(count, width)
            lanes = arith.minimum(arith.sub(count, done), width)
            return For(var, 0, trips, part(arith.add(first, done), lanes, width, trips))

        total = facts.simplify(arith.maximum(count, 0))
        index = substitute(store.indices[0], {var: start})
        head = facts.simplify(streaming.to_next_line(store.buffer, index))
        rest = arith.maximum(arith.sub(total, head), 0)
        trips, step = facts.simplify(arith.div(rest, line)), min(self._wide, line)
        first = arith.add(start, head, arith.mul(var, line))
        whole = [
            part(arith.add(first, n), arith.add(step), step, trips) for n in range(0, line, step)
        ]
        before = ragged(start, arith.minimum(head, total))
        after = ragged(arith.add(start, head, arith.mul(trips, line)), arith.mod(rest, line))
        return sequence([before, For(var, 0, trips, whole), after])


def hints_and_work(body: Stmt) -> tuple[tuple[Stmt, ...], Stmt]:
    """The prefetches at the start of a loop's body that read nothing, and the rest of it."""
    stmts = items_of(body)
    reading = (n for n, stmt in enumerate(stmts) if next(accesses(stmt), None) is not None)
    count = next(reading, len(stmts))
    return stmts[:count], sequence(stmts[count:])


def _streams_along(store: Stmt, var: Var) -> bool:
    if not isinstance(store, Store) or not store.streamed or store.reducer:
        return False
    # A start that is known only at run time would turn a read at `i / 2` into a gather.
    plain = [read.indices[0] for read in loads(store) if len(loads(read)) == 1]
    linear = all(coefficient(index, var) is not None for index in plain)
    return linear and coefficient(store.indices[0], var) == 1


def _lanes_in_a_line(hint: Stmt, var: Var) -> int:
    """About how many iterations of a vector loop ask for one cache line."""
    request = next((item for item in walk(hint) if isinstance(item, Prefetch)), None)
    if request is None:
        return LINE
    index, probe = request.indices[0], 16
    origin: dict[Var, Expr] = dict.fromkeys(index.variables, arith.ZERO)
    moved = arith.sub(
        substitute(index, origin | {var: arith.add(probe)}), substitute(index, origin)
    )
    bytes_moved = abs(arith.constant(moved) or 1) * request.buffer.dtype.size
    return max(LINE * probe // bytes_moved, 1)


def _privatized(body: Stmt, width: int) -> Stmt:
    """Gives each lane its own copy of the buffers that `body` allocates, lanes innermost."""
    wider = {
        x: Buffer(x.name, x.dtype, [arith.mul(x.shape[0], width)]) for x in buffers_allocated(body)
    }

    def own_copy(element: Load) -> Load | None:
        if element.buffer not in wider:
            return None
        return Load(element.buffer, (arith.add(arith.mul(element.indices[0], width), LANE),))

    return replace_buffers(map_accesses(body, own_copy), wider) if wider else body

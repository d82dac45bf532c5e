"""Writes out unrolled loops, and cuts vector loops into single vector operations."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tcsched.codegen.llvm import peeling
from tcsched.codegen.llvm.dots import joined_sums
from tcsched.codegen.llvm.unrolling import Around, pays_to_unroll, runs_at_most_once
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Buffer, Call, Expr, Load, Node, Select, Var, node
from tcsched.expr.speculation import usual_nodes
from tcsched.expr.stmt import (
    EMPTY,
    Allocate,
    Block,
    For,
    If,
    Prefetch,
    Stmt,
    Store,
    allocated,
    allocations,
    sequence,
)
from tcsched.expr.traverse import map_children, rewrite, substitute, walk
from tcsched.expr.types import BOOL
from tcsched.hardware.cpu import LINE
from tcsched.lower.likely import interior, select_conditions, step_of
from tcsched.lower.partition import clip

LANE = Var("#lane")
_WRITTEN_OUT = 8  # vectors; a loop up to this long is a register tile, and gets no loop
_MAX_PIECES = 9  # into which conditions cut one vector loop
_MAX_PEELED = 2  # iterations at each end of a loop over tiles


@node
class Lanes(Stmt):
    """Runs `body` at once for 0 <= LANE < count, in vectors of `width`. 1 <= count <= width."""

    width: int
    count: Expr
    body: Stmt


@node
class Together(Stmt):
    """The pieces of one vector loop, which can share the accumulators of its reductions."""

    body: Stmt


def accesses(root: Node) -> Iterator[Load | Store]:
    return (item for item in walk(root) if isinstance(item, Load | Store))


def certain_loads(expr: Expr) -> Iterator[Load]:
    """The reads that evaluating `expr` always makes."""
    return (item for item in certain_parts(expr) if isinstance(item, Load))


def certain_parts(expr: Expr) -> Iterator[Expr]:
    stack, seen = [expr], {id(expr)}
    while stack:
        item = stack.pop()
        yield item
        lazy = isinstance(item, Select) or (isinstance(item, Binary) and item.op in ("&&", "||"))
        for child in item.children()[: 1 if lazy else None]:
            if isinstance(child, Expr) and id(child) not in seen:
                seen.add(id(child))
                stack.append(child)


def lane_pattern(index: Expr, count: int) -> tuple[Expr, list[int]] | None:
    """`index` as a base and a constant for each lane, as `4 * i + LANE / 2` is."""
    terms, _ = arith.terms_of(index)
    moving = arith.from_terms({a: c for a, c in terms.items() if LANE in a.variables})
    if moving.variables != {LANE}:
        return None
    offsets = [arith.constant(substitute(moving, {LANE: arith.add(n)})) for n in range(count)]
    known = [offset for offset in offsets if offset is not None]
    return (arith.sub(index, moving), known) if len(known) == count else None


class Expansion:
    """Expands flattened statements for vectors of `vector_bytes`."""

    def __init__(self, vector_bytes: int, sizes: Collection[Var], *, has_tests: bool) -> None:
        self._vector_bytes, self._sizes, self._has_tests = vector_bytes, sizes, has_tests
        self._serial: Var | None = None  # the innermost loop that is being expanded
        self._tile = _WRITTEN_OUT * vector_bytes // 4  # elements, if they are floats

    def run(self, stmt: Stmt, values: dict[Var, Expr], facts: Facts) -> Stmt:
        """`stmt` expanded, with `values` put in for the variables of the loops already gone."""

        def index(expr: Expr) -> Expr:
            return facts.simplify(substitute(expr, values))

        match stmt:
            case Block(stmts):
                return sequence([self.run(item, values, facts) for item in stmts])
            case Store() | Prefetch():
                return map_children(substitute(stmt, values), facts.simplify)
            case Allocate():
                buffers, body = allocations(stmt)
                return allocated(buffers, self.run(body, values, facts))
            case If(condition, then, otherwise):
                return self._branch(index(condition), then, otherwise, values, facts)
            case For(var, start, stop, body, kind):
                start, stop = index(start), index(stop)
                count = facts.value(arith.sub(stop, start))
                most = facts.upper(count)
                if most <= 0:
                    return EMPTY
                if kind == "vector" and self._has_tests and 2 * most > self._tile:
                    loop = For(var, start, stop, substitute(body, values), kind)
                    return sequence(self._pieces(loop, facts, _MAX_PIECES))
                if kind == "vector":
                    return self._vector(stmt, start, count, values, facts)
                around = Around(values, self._serial)
                if kind == "unrolled" and pays_to_unroll(stmt, count, around, self._sizes, facts):
                    return sequence(
                        self._branch(
                            facts.simplify(arith.less(n, count)),
                            body,
                            EMPTY,
                            values | {var: arith.add(start, n)},
                            facts,
                        )
                        for n in range(most)
                    )
                stop = arith.add(start, count) if count.variables <= stop.variables else stop
                kind = "parallel" if kind == "parallel" else "serial"
                loop = For(var, start, stop, body, kind)
                self._serial = None if runs_at_most_once(loop, facts) else var
                made = self._loop(loop, values, facts)
                self._serial = around.serial
                return made
        raise TypeError(f"unknown statement {type(stmt).__name__}")

    def _loop(self, loop: For, values: dict[Var, Expr], facts: Facts) -> Stmt:
        """Where only the tiles at its ends need masks, the others get a body of their own."""
        var, start, stop = loop.var, loop.start, loop.stop
        inside = facts.within(var, start, stop)
        shared = isinstance(loop.body, For) and loop.body.kind == "parallel"
        wishes = (
            interior(loop, values, inside, self._tile) if self._has_tests and not shared else []
        )
        if not wishes:
            return For(var, start, stop, self.run(loop.body, values, inside), loop.kind)
        clear = inside.assume(*wishes)
        low, high = clear.lower(var), clear.upper(var) + 1
        first, last = arith.constant(start), arith.constant(stop)
        exact = loop.kind == "serial" and all(wish.variables == {var} for wish in wishes)
        if exact and first is not None and last is not None:
            low, high = (low, high) if low < high else (min(low, last),) * 2
            if max(low - first, last - high) <= _MAX_PEELED:
                before, after = (
                    [self.run(loop.body, values | {var: arith.add(n)}, facts) for n in end]
                    for end in (range(first, low), range(high, last))
                )
                middle = self.run(For(var, low, high, loop.body), values, facts)
                return sequence([*before, middle, *after])
        versions = (self.run(loop.body, values, known) for known in (clear, inside))
        return For(var, start, stop, If(arith.all_of(wishes), *versions), loop.kind)

    def _pieces(self, loop: For, facts: Facts, budget: int) -> list[Stmt]:
        """A vector loop, cut into at most `budget` pieces where the tests in it change."""
        var, start, stop = loop.var, facts.value(loop.start), facts.value(loop.stop)
        count = facts.value(arith.sub(stop, start))
        if facts.upper(count) <= 0:
            return []
        inside, tests = facts.within(var, start, stop), []
        if isinstance(store := _parted(loop.body)[1], Store) and not (
            store.reducer and var in store.indices[0].variables and facts.upper(count) <= self._tile
        ):
            tests = select_conditions(inside.simplify(store.value))
        uniform = [test for test in tests if var not in test.variables]
        linear = [test for test in tests if step_of(test, var) and facts.upper(count) > self._tile]
        if budget < 2 or not (uniform or linear):
            return [self._vector(loop, start, count, {}, facts)]
        test = (uniform or linear)[0]
        opposite = arith.unary("!", test)
        if uniform:
            met = self._pieces(loop, facts.assume(test), budget - 1)
            unmet = self._pieces(loop, facts.assume(opposite), budget - len(met))
            # The empty blocks keep the count of the pieces.
            return [If(test, sequence(met), sequence(unmet)), *[EMPTY] * (len(met + unmet) - 1)]
        found: list[Stmt] = []
        for side in (test, opposite)[:: 1 if (step_of(test, var) or 0) < 0 else -1]:
            body = [*_parted(loop.body)[0], map_children(store, inside.assume(side).simplify)]
            part = clip(For(var, start, stop, body, "vector"), side)
            found += self._pieces(part, facts, budget - max(len(found), 1))
        return found

    def _branch(
        self, condition: Expr, then: Stmt, otherwise: Stmt, values: dict[Var, Expr], facts: Facts
    ) -> Stmt:
        if condition in (arith.TRUE, arith.FALSE):
            return self.run(then if condition == arith.TRUE else otherwise, values, facts)
        then = self.run(then, values, facts.assume(condition))
        otherwise = self.run(otherwise, values, facts.assume(arith.unary("!", condition)))
        return If(condition, then, otherwise)

    def _vector(
        self, loop: For, start: Expr, count: Expr, values: dict[Var, Expr], facts: Facts
    ) -> Stmt:
        var, (hints, work) = loop.var, _parted(loop.body)
        width, wide, longest = self._widths(var, work)

        def vectors(first: Expr, lanes: Expr, width: int, facts: Facts, body: Stmt) -> Stmt:
            asked = [
                self.run(hint, values | {var: arith.add(first, lane)}, facts)
                for hint in hints
                for lane in range(0, arith.constant(lanes) or width, _lanes_in_a_line(hint, var))
            ]
            return sequence([*asked, Lanes(width, lanes, body)])

        def piece(first: Expr, lanes: Expr, width: int, facts: Facts) -> Stmt:
            lanes = facts.value(lanes)
            if (known := arith.constant(lanes)) is not None:
                width = min(width, 1 << max(known - 1, 0).bit_length())
            if facts.upper(lanes) <= 0:
                return EMPTY
            if known == 1:
                return self.run(work, values | {var: first}, facts)
            runs = facts.simplify(arith.less(0, lanes))
            inside = facts.assume(runs).within(LANE, 0, lanes)
            body = self.run(work, values | {var: arith.add(first, LANE)}, inside)
            made = vectors(first, lanes, width, facts, _privatized(joined_sums(body), width))
            return made if runs == arith.TRUE else If(runs, made)

        is_long = facts.upper(count) > width * _WRITTEN_OUT
        if is_long and isinstance(work, Store) and peeling.streams_along(work, var):
            # Simplified once: if the ends rounded otherwise, results would depend on an address.
            whole = For(var, start, start + count, work)
            known = facts.within(var, whole.start, whole.stop)
            store = self.run(work, values, known)
            assert isinstance(store, Store)

            def alike(first: Expr, lanes: Expr, width: int, facts: Facts) -> Stmt:
                return vectors(first, lanes, width, facts, substitute(store, {var: first + LANE}))

            return peeling.by_lines(whole, store, (width, wide), alike, facts)
        pieces: list[Stmt] = []
        if facts.upper(count) > longest:
            count = facts.simplify(arith.maximum(count, 0))
            for step in dict.fromkeys((wide, width) if arith.constant(count) is None else (wide,)):
                trips = facts.simplify(arith.div(count, step))
                body = piece(start + var * step, arith.add(step), step, facts.within(var, 0, trips))
                pieces.append(For(var, 0, trips, body))
                start, count = start + trips * step, facts.simplify(arith.mod(count, step))
        for first in range(0, facts.upper(count), width):
            pieces.append(piece(start + first, arith.minimum(count - first, width), width, facts))
        folds = any(
            isinstance(item, Store) and var not in item.indices[0].variables
            for item in accesses(work)
        )
        return Together(sequence(pieces)) if folds else sequence(pieces)

    def _widths(self, var: Var, body: Stmt) -> tuple[int, int, int]:
        """The lanes of a vector, and of a long loop's iteration; the longest loop to write out."""
        touched, nodes = list(accesses(body)), usual_nodes(body)
        width = self._vector_bytes // max([1, *(access.buffer.dtype.size for access in touched)])
        strides = {coefficient(access.indices[0], var) for access in touched}
        heavy = any(isinstance(item, For) and item.kind != "unrolled" for item in nodes)
        # Several vectors an iteration hide the latency of sums and of polynomials.
        calls = len({item for item in nodes if isinstance(item, Call)})
        bulky = calls > 3 if calls else len(nodes) > 60
        wide = width * (1 if not strides <= {0, 1} else 2 if heavy or bulky else 4)
        if any(isinstance(x, Store) and x.reducer and x.buffer.dtype is BOOL for x in touched):
            wide = width  # LLVM carries a longer vector of bits round a loop lane by lane
        return width, wide, width * (2 if heavy else _WRITTEN_OUT)


def _parted(body: Stmt) -> tuple[list[Stmt], Stmt]:
    """The hints at the start of a loop's body that read nothing, and the rest of it."""
    stmts = list(body.stmts) if isinstance(body, Block) else [body]
    reading = (n for n, stmt in enumerate(stmts) if next(accesses(stmt), None) is not None)
    count = next(reading, len(stmts))
    return stmts[:count], sequence(stmts[count:])


def _lanes_in_a_line(hint: Stmt, var: Var) -> int:
    """About how many iterations of a vector loop ask for one cache line."""
    request = next((item for item in walk(hint) if isinstance(item, Prefetch)), None)
    if request is None:
        return LINE
    index, probe = request.indices[0], 16
    origin: dict[Var, Expr] = dict.fromkeys(index.variables, arith.ZERO)
    moved = substitute(index, origin | {var: arith.add(probe)}) - substitute(index, origin)
    bytes_moved = abs(arith.constant(moved) or 1) * request.buffer.dtype.size
    return max(LINE * probe // bytes_moved, 1)


def _privatized(body: Stmt, width: int) -> Stmt:
    """Gives each lane its own copy of the buffers that `body` allocates, lanes innermost."""
    wider = {
        item.buffer: Buffer(item.buffer.name, item.buffer.dtype, [item.buffer.shape[0] * width])
        for item in walk(body)
        if isinstance(item, Allocate)
    }

    def rule(item: Node) -> Node:
        match item:
            case Load(buffer, (index,)) if buffer in wider:
                return Load(wider[buffer], (index * width + LANE,))
            case Store(buffer, (index,), value, reducer) if buffer in wider:
                return Store(wider[buffer], (index * width + LANE,), value, reducer)
            case Allocate(buffer, inner):
                return Allocate(wider[buffer], inner)
        return item

    return rewrite(body, rule) if wider else body

"""Writes out unrolled loops, and cuts vector loops into single vector operations."""

from __future__ import annotations

from collections.abc import Iterator

from tcsched.codegen.llvm.pairs import joined_sums
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Buffer, Call, Expr, Load, Node, Select, Var, node
from tcsched.expr.stmt import EMPTY, Allocate, Block, For, If, Prefetch, Stmt, Store, sequence
from tcsched.expr.traverse import map_children, rewrite, substitute, walk
from tcsched.expr.types import BOOL
from tcsched.loopnest.region import coefficient

LANE = Var("#lane")
_WRITTEN_OUT = 8  # vectors; a loop up to this long is a register tile, and gets no loop
_MAX_GUARDED = 64  # iterations of an unrolled loop whose count is known only at run time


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
    stack, seen = [expr], {id(expr)}
    while stack:
        item = stack.pop()
        if isinstance(item, Load):
            yield item
        lazy = isinstance(item, Select) or (isinstance(item, Binary) and item.op in ("&&", "||"))
        for child in item.children()[: 1 if lazy else None]:
            if isinstance(child, Expr) and id(child) not in seen:
                seen.add(id(child))
                stack.append(child)


class Expansion:
    """Expands flattened statements for vectors of `vector_bytes`."""

    def __init__(self, vector_bytes: int) -> None:
        self._vector_bytes = vector_bytes

    def run(self, stmt: Stmt, values: dict[Var, Expr], facts: Facts) -> Stmt:
        """`stmt` expanded, with `values` put in for the variables of the loops already gone."""

        def index(expr: Expr) -> Expr:
            return facts.simplify(substitute(expr, values))

        match stmt:
            case Block(stmts):
                return sequence([self.run(item, values, facts) for item in stmts])
            case Store() | Prefetch():
                return map_children(substitute(stmt, values), facts.simplify)
            case Allocate(buffer, body):
                return Allocate(buffer, self.run(body, values, facts))
            case If(condition, then, otherwise):
                return self._branch(index(condition), then, otherwise, values, facts)
            case For(var, start, stop, body, kind):
                start, stop = index(start), index(stop)
                count = facts.value(arith.sub(stop, start))
                most = facts.upper(count)
                if most <= 0:
                    return EMPTY
                if kind == "vector":
                    return self._vector(stmt, start, count, values, facts)
                if kind == "unrolled" and (most <= _MAX_GUARDED or arith.constant(count)):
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
                body = self.run(body, values, facts.within(var, start, stop))
                stop = arith.add(start, count) if count.variables <= stop.variables else stop
                return For(var, start, stop, body, "parallel" if kind == "parallel" else "serial")
        raise TypeError(f"unknown statement {type(stmt).__name__}")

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
        touched = list(accesses(loop.body))
        width = self._vector_bytes // max([1, *(access.buffer.dtype.size for access in touched)])
        strides = {coefficient(access.indices[0], loop.var) for access in touched}
        nodes = list(walk(loop.body))
        heavy = any(isinstance(item, For) and item.kind != "unrolled" for item in nodes)
        # Several vectors an iteration hide the latency of sums and of polynomials.
        long_chain = any(isinstance(item, Call) for item in nodes) or len(nodes) > 60
        wide = width * (1 if not strides <= {0, 1} else 2 if heavy or long_chain else 4)
        if any(isinstance(x, Store) and x.reducer and x.buffer.dtype is BOOL for x in touched):
            wide = width  # LLVM carries a longer vector of bits round a loop lane by lane

        def piece(first: Expr, lanes: Expr, width: int, facts: Facts) -> Stmt:
            lanes = facts.value(lanes)
            if (known := arith.constant(lanes)) is not None:
                width = min(width, 1 << max(known - 1, 0).bit_length())
            if facts.upper(lanes) <= 0:
                return EMPTY
            if known == 1:
                return self.run(loop.body, values | {loop.var: first}, facts)
            runs = facts.simplify(arith.less(0, lanes))
            inside = facts.assume(runs).within(LANE, 0, lanes)
            body = self.run(loop.body, values | {loop.var: arith.add(first, LANE)}, inside)
            made = Lanes(width, lanes, _privatized(joined_sums(body), width))
            return made if runs == arith.TRUE else If(runs, made)

        def repeated(first: Expr, trips: Expr, width: int) -> Stmt:
            inside = facts.within(loop.var, 0, trips)
            body = piece(first + loop.var * width, arith.add(width), width, inside)
            return For(loop.var, 0, trips, body)

        pieces = []
        if facts.upper(count) > width * (2 if heavy else _WRITTEN_OUT):
            count = facts.simplify(arith.maximum(count, 0))
            for step in (
                (wide, width) if arith.constant(count) is None and wide > width else (wide,)
            ):
                trips = facts.simplify(arith.div(count, step))
                pieces.append(repeated(start, trips, step))
                start, count = start + trips * step, facts.simplify(arith.mod(count, step))
        for first in range(0, facts.upper(count), width):
            pieces.append(piece(start + first, arith.minimum(count - first, width), width, facts))
        folds = any(
            isinstance(item, Store) and loop.var not in item.indices[0].variables
            for item in touched
        )
        return Together(sequence(pieces)) if folds else sequence(pieces)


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

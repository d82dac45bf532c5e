"""Cuts a streamed vector loop where cache lines start, which is known only at run time."""

from __future__ import annotations

from collections.abc import Callable

from tcsched.codegen.llvm import streaming
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stmt import For, Stmt, Store, sequence
from tcsched.expr.traverse import loads, substitute
from tcsched.hardware.cpu import LINE

Piece = Callable[[Expr, Expr, int, Facts], Stmt]  # from its first iteration, lanes and width


def streams_along(store: Store, var: Var) -> bool:
    if not store.streamed or store.reducer:
        return False
    # A start that is known only at run time would turn a read at `i / 2` into a gather.
    plain = [read.indices[0] for read in loads(store) if len(loads(read)) == 1]
    linear = all(coefficient(index, var) is not None for index in plain)
    return linear and coefficient(store.indices[0], var) == 1


def by_lines(loop: For, store: Store, widths: tuple[int, int], piece: Piece, facts: Facts) -> Stmt:
    """Whole lines in pieces of up to the greater width, between ragged ends in the lesser."""
    var, start, (width, wide) = loop.var, loop.start, widths
    line = LINE // store.buffer.dtype.size

    def ragged(first: Expr, count: Expr) -> Stmt:
        count = facts.simplify(count)
        trips, lanes = arith.ceil_div(count, width), arith.minimum(count - var * width, width)
        return For(var, 0, trips, piece(first + var * width, lanes, width, inside(trips)))

    def inside(trips: Expr) -> Facts:
        return facts.within(var, 0, trips)

    total = facts.simplify(arith.maximum(loop.stop - start, 0))
    index = substitute(store.indices[0], {var: start})
    head = facts.simplify(streaming.to_next_line(store.buffer, index))
    rest = arith.maximum(total - head, 0)
    trips, step = facts.simplify(arith.div(rest, line)), min(wide, line)
    first = start + head + var * line
    whole = [piece(first + n, arith.add(step), step, inside(trips)) for n in range(0, line, step)]
    before = ragged(start, arith.minimum(head, total))
    after = ragged(start + head + trips * line, arith.mod(rest, line))
    return sequence([before, For(var, 0, trips, whole), after])

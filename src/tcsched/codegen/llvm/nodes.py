"""The statements that exist only on the way to LLVM IR. All accesses in them are flat."""

from __future__ import annotations

from collections.abc import Iterator

from tcsched.codegen.llvm.abi import Term
from tcsched.expr import arith
from tcsched.expr.nodes import Expr, Var, node
from tcsched.expr.printer import ATOM, Printer
from tcsched.expr.stmt import For, Stmt

LANE = Var("#lane")


def at_first_lane(index: Expr) -> Expr:
    """An index without its linear term in the lane."""
    terms, offset = arith.terms_of(index)
    return arith.from_terms(terms | {LANE: 0}, offset)


@node
class Lanes(Stmt):
    """Runs `body` at once for 0 <= LANE < count, in vectors of `width`. 1 <= count <= width."""

    width: int
    count: Expr
    body: Stmt


@node
class ReductionScope(Stmt):
    """The parts of one vector loop, which can share the accumulators of its reductions."""

    body: Stmt


@node
class Define(Stmt):
    """Gives variables the values of formulas of the sizes. Only a whole kernel is in one."""

    names: tuple[Var, ...]
    values: tuple[Expr, ...]
    body: Stmt


@node
class MarkedLoop(For):
    """A loop that runs `at_most_once`, or that polls and has so much `work` in an iteration."""

    at_most_once: bool = False
    work: tuple[Term, ...] = ()

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        terms = [" * ".join([f"{n:g}", *(out.text(x, ATOM) for x in xs)]) for xs, n in self.work]
        polls = f"polls; operations in an iteration: {' + '.join(terms)}"
        yield f"{indent}// {'runs at most once' if self.at_most_once else polls}"
        yield from For.lines(self, out, indent)


def is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind == "parallel"


def parallel_nest(outer: For) -> list[For]:
    """A parallel loop and those directly inside it, whose iterations are dealt out together."""
    loops = [outer]
    while isinstance(inner := loops[-1].body, For) and inner.kind == "parallel":
        if any(x.var in inner.start.variables | inner.stop.variables for x in loops):
            break
        loops.append(inner)
    return loops

"""The statements that exist only on the way to CUDA C++."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from itertools import count
from typing import NamedTuple

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Load, Var, node
from tcsched.expr.printer import Printer
from tcsched.expr.stmt import THREAD_AXES, Allocate, Block, For, If, Stmt, Store
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Tree, loops
from tcsched.lower.flatten import strides_of
from tcsched.lower.traverse import element_of, inner_statements, statements_in, stores_in

# The NUL keeps these apart from the loop `x` of a tensor that is named threadIdx.
THREAD_OF = {axis: Var(f"{axis}\0") for axis in THREAD_AXES}
THREADS = tuple(THREAD_OF.values())
Shape = tuple[int, int, int]  # of a block


@node
class Fold(Stmt):
    """An update of an element that other threads, along the axes `across`, may update too."""

    target: Load
    value: Expr
    reducer: str
    across: tuple[str, ...]


@node
class AllReduce(Stmt):
    """All threads call this together. It reduces `cell` over each run of `width` of them."""

    cell: Load
    reducer: str
    width: int


@node
class Intrinsic(Stmt):
    """C++ with a `{}` for each element. An element stands for `span` consecutive ones.

    If it is `by_warp`, all the lanes of a warp must reach it together.
    """

    template: str
    written: tuple[Load, ...] = ()
    read: tuple[Load, ...] = ()
    span: int = 1
    by_warp: bool = False

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        yield f"{indent}{self.template.format(*map(out.text, self.written + self.read))};"


BARRIER = Intrinsic("__syncthreads()")


@node
class BarrierRegion(Stmt):
    """What a thread does between two possible barriers.

    If it fetches `ahead`, it writes only what nothing touches until the next barrier.
    """

    body: Stmt
    ahead: bool = False


@node
class Shared(Stmt):
    """Shows a block's storage in a dump. The passes keep it apart from the statements."""

    buffers: tuple[Buffer, ...]
    body: Stmt

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        for buffer in self.buffers:
            strides = ", ".join(map(out.text, strides_of(buffer)))
            yield f"{indent}shared {buffer.declaration(out)};  // strides {strides}"
        yield from self.body.lines(out, indent)


class ThreadAccess(NamedTuple):
    element: Load
    verb: str  # "reads", "writes", or the reducer of an atomic update
    span: int
    facts: Facts
    trips: int  # of the loops around it, as far as they are known


def accesses(stmt: Stmt, facts: Facts, trips: int = 1) -> Iterator[ThreadAccess]:
    """Every access in `stmt`, with what holds where it is made."""
    touched: list[tuple[Load, str]] = []
    match stmt:
        case Block() | BarrierRegion() | Allocate():
            for item in inner_statements(stmt):
                yield from accesses(item, facts, trips)
        case For(var, start, stop, body):
            own = arith.constant(arith.sub(stop, start)) or 1
            yield from accesses(body, facts.within(var, start, stop), trips * own)
        case If(condition, then, otherwise):
            yield from accesses(then, facts.assume(condition), trips)
            yield from accesses(otherwise, facts, trips)
        case Store():
            touched = [(element_of(stmt), "writes")]
        case Fold(target, _, reducer):
            touched = [(target, reducer)]
        case AllReduce(cell):
            touched = [(cell, "writes")]
        case Intrinsic(_, written):
            touched = [(element, "writes") for element in written]
    parts = (child for child in stmt.children() if isinstance(child, Expr))
    reads = (x for part in parts for x in loads(part) if all(x is not own for own, _ in touched))
    touched += [(element, "reads") for element in list(reads)]
    span = stmt.span if isinstance(stmt, Intrinsic) else 1
    for element, verb in touched:
        yield ThreadAccess(element, verb, span, facts, trips)


def thread_facts(facts: Facts, block: Shape) -> Facts:
    for var, extent in zip(THREADS, block, strict=True):
        facts = facts.within(var, 0, extent)
    return facts


def needs_whole_warps(stmt: Stmt) -> bool:
    return any(isinstance(item, Intrinsic) and item.by_warp for item in statements_in(stmt))


Names = Callable[[str], str]  # turns a label into a name that nothing else in the program has


class KernelContext:
    """What the kernels of a program have in common. Tensors go by name."""

    def __init__(self, tree: Tree, unaligned: Set[str]) -> None:
        self.unaligned, numbers = unaligned, count(1)
        self.names: Names = lambda label: f"{label}\0{next(numbers)}"
        local = [(loop.name, x) for _, loop in loops(tree.body) for x in loop.storages]
        # The tensors with two buffers, each with a loop that stores it.
        self.doubled_at = {(x.buffer.name, name) for name, x in local if x.doubled}
        self.doubled = {label for label, _ in self.doubled_at}
        self.rings = {x.buffer.name for x in (*tree.storages, *(x for _, x in local)) if x.ring}


def label_of(name: str) -> str:
    return name.partition("\0")[0]


def stored_labels(stmt: Stmt) -> set[str]:
    return {label_of(item.buffer.name) for _, item in stores_in(stmt)}

"""The runner of every list of passes, and the passes that the CPU and the evaluator share."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tcsched.expr.lookup import facts_at
from tcsched.expr.stmt import EMPTY, Function, Stmt, Store
from tcsched.expr.tree import Tree
from tcsched.lower.guards import hoist_guards, partition_loops
from tcsched.lower.simplify import simplify
from tcsched.lower.statements import StatementBuilder
from tcsched.lower.wide import WideSumBuilder
from tcsched.support.memo import bounded_cache

Pass = tuple[str, Callable[[Stmt], Stmt]]
Observer = Callable[[str, Stmt], None]  # is given each pass's name and result


def unobserved(name: str, stmt: Stmt) -> None:
    """The observer that does nothing."""


def run_passes(stmt: Stmt, passes: Iterable[Pass], observe: Observer) -> Stmt:
    for name, transform in passes:
        stmt = transform(stmt)
        observe(name, stmt)
    return stmt


def lower_observed(tree: Tree, observe: Observer) -> Function:
    facts = facts_at(tree, ())
    passes: list[Pass] = [
        ("statements", lambda _: WideSumBuilder.of(tree).build()),
        ("partition_loops", lambda stmt: partition_loops(stmt, facts)),
        ("simplify", lambda stmt: simplify(stmt, facts)),
    ]
    return Function(tree.inputs, tree.outputs, run_passes(EMPTY, passes, observe))


@bounded_cache(4)
def lower(tree: Tree) -> Function:
    """The statements that the evaluator runs, and that the CPU's own passes start from."""
    return lower_observed(tree, unobserved)


def for_printing(tree: Tree) -> tuple[Stmt, dict[str, Store]]:
    """The loops as they are scheduled, and the first store of each stage in them."""
    builder = StatementBuilder(tree)
    return hoist_guards(builder.build()), builder.stores

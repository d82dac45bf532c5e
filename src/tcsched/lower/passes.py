"""The runner of every list of passes, and the passes that the CPU and the evaluator share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from tcsched.expr.lookup import facts_at
from tcsched.expr.stmt import Function, Stmt, Store
from tcsched.expr.tree import Tree
from tcsched.lower.guards import hoist_guards, partition_loops
from tcsched.lower.simplify import simplify
from tcsched.lower.statements import StatementBuilder
from tcsched.lower.wide import WideSumBuilder

Pass = tuple[str, Callable[[Stmt], Stmt]]
Trace = list[tuple[str, Stmt]]  # the name of each pass that ran, and what it gave


def run_passes(stmt: Stmt, passes: Iterable[Pass], trace: Trace | None = None) -> Stmt:
    """Runs `passes` in order. A `trace` gets `stmt` first, if it is empty, and then each result."""
    if trace == []:
        trace.append(("statements", stmt))
    for name, transform in passes:
        stmt = transform(stmt)
        if trace is not None:
            trace.append((name, stmt))
    return stmt


def lower_traced(tree: Tree, trace: Trace | None) -> Function:
    facts = facts_at(tree, ())
    passes = [
        ("partition_loops", partial(partition_loops, facts=facts)),
        ("simplify", partial(simplify, facts=facts)),
    ]
    return Function(
        tree.inputs, tree.outputs, run_passes(WideSumBuilder.of(tree).build(), passes, trace)
    )


@lru_cache(maxsize=4)
def lower(tree: Tree) -> Function:
    """The statements that the evaluator runs, and that the CPU's own passes start from."""
    return lower_traced(tree, None)


def for_printing(tree: Tree) -> tuple[Stmt, dict[str, Store]]:
    """The loops as they are scheduled, and the first store of each stage in them."""
    builder = StatementBuilder(tree)
    return hoist_guards(builder.build()), builder.stores

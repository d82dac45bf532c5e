"""Puts a tree to the verifier, and words what it finds as a refusal with a way out."""

from __future__ import annotations

from collections.abc import Mapping

from tcsched.bounds.verify import Violation, verify
from tcsched.expr import arith
from tcsched.expr.nodes import Var
from tcsched.expr.tree import Item, Leaf, Loop, Tree, leaves, loops
from tcsched.loopnest.edit import Refusal

MAX_UNROLLED, MAX_DEPTH, MAX_LEAVES = 4096, 64, 4096


def prove(tree: Tree, sizes: Mapping[Var, int] | None = None) -> None:
    """Raises a Refusal unless `tree` means what its program means and can be compiled."""
    _check_form(tree)
    if (violation := verify(tree, sizes)) is not None:
        raise Refusal(violation.reason, _way_out(tree, violation), violation.example)


def _check_form(tree: Tree) -> None:
    if len(leaves(tree.body)) > MAX_LEAVES:
        raise Refusal(f"the nest would have more than {MAX_LEAVES} statements.")
    for path, loop in loops(tree.body):
        if len(path) >= MAX_DEPTH:
            raise Refusal(f"the nest would be more than {MAX_DEPTH} loops deep.")
        if loop.kind == "unrolled" and arith.constant(loop.extent) is None:
            raise Refusal(
                f"{loop.name!r} has {loop.extent} iterations, which is not a constant.",
                f"split it, and unroll '{loop.name}_inner'.",
            )
        if loop.kind == "unrolled" and _statements(loop) > MAX_UNROLLED:
            raise Refusal(
                f"unrolling {loop.name!r} gives {_statements(loop)} statements; "
                f"the limit is {MAX_UNROLLED}.",
                f"split it, and unroll '{loop.name}_inner'.",
            )
        for outer in path:
            if outer.kind == "vector" and loop.kind in ("vector", "parallel"):
                raise Refusal(
                    f"the {loop.kind} loop {loop.name!r} is inside the vector loop {outer.name!r}.",
                    "vectorize only the innermost of them, or fuse them first.",
                )


def _statements(item: Item) -> int:
    if isinstance(item, Leaf):
        return 1
    copies = (arith.constant(item.extent) or 1) if item.kind == "unrolled" else 1
    return copies * sum(map(_statements, item.body))


def _way_out(tree: Tree, violation: Violation) -> str:
    tensor = violation.tensor
    if violation.kind in ("race", "vector") and violation.loop:
        return _race_way_out(
            tree, violation.loop, "parallel" if violation.kind == "race" else "vectorize"
        )
    return {
        "order": f"keep the loops that finish {tensor!r} inside the ones it shares with its reader.",
        "once": "name a loop outside the reduction, so that each element is handled once.",
        "coverage": f"place {tensor!r} at a loop that holds all its statements and all its readers.",
        "window": f"place consumers first, and {tensor!r} after them.",
        "ring": f"store {tensor!r} at a loop inside the parallel or reordered one.",
        "effort": "use fewer levels of fuse and split on one loop.",
        "unsupported": "take this step before fusing loops whose extents are symbolic.",
    }.get(violation.kind, "")


def _race_way_out(tree: Tree, name: str, primitive: str) -> str:
    def is_free(loop: Loop) -> bool:
        return loop.kind == "serial" and all(
            loop.var in leaf.write.variables and not leaf.stage.is_scatter
            for _, leaf in leaves(loop.body)
        )

    fixes = []
    for path, leaf in leaves(tree.body):
        if name in (loop.name for loop in path):
            fixes += [f"use {primitive}({x.name!r})" for x in path if is_free(x)][:1]
            stage = leaf.stage
            if stage.reducer and not stage.is_scatter and Var(name) not in leaf.write.variables:
                fixes.append(f"call rfactor({name!r}) first to get private partial results")
    unique = list(dict.fromkeys(fixes))[:2]
    return (
        ", or ".join(unique or ["keep this loop serial, or store its temporaries inside it"]) + "."
    )

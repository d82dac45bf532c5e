"""Runs the verifier on a tree, and turns a violation into a refusal."""

from __future__ import annotations

from collections.abc import Mapping

from tcsched.expr import arith
from tcsched.expr.lookup import stored_names
from tcsched.expr.nodes import Var
from tcsched.expr.stmt import GPU_AXES, TENSOR_KINDS
from tcsched.expr.tree import Loop, Path, Tree, loops
from tcsched.loopnest.gpu.axes import check_bound
from tcsched.loopnest.gpu.doubling import check_doubled
from tcsched.loopnest.gpu.tensorize import check_tensorized
from tcsched.loopnest.refusal import Refusal, split_then
from tcsched.loopnest.size import check_size
from tcsched.verify.verifier import verify


def prove(tree: Tree, sizes: Mapping[Var, int] | None = None) -> None:
    """Raises a Refusal unless `tree` means what its program means and can be compiled.

    A proof that is given up raises TooHard, so that nobody takes it as a cue to try other loops.
    """
    check_size(tree)
    for path, loop in loops(tree.body):
        _check_kinds(path, loop)
        if loop.kind in GPU_AXES:
            check_bound(path, loop)
        if loop.kind in TENSOR_KINDS:
            check_tensorized(path, loop)
        if any(storage.doubled for storage in loop.storages):
            check_doubled(loop)
    if violation := verify(tree, sizes):
        blames = stored_names(tree) & {violation.tensor}
        raise Refusal(violation.reason, blames=blames, violation=violation)


def _check_kinds(path: Path, loop: Loop) -> None:
    if loop.kind == "unrolled" and arith.constant(loop.extent) is None:
        raise Refusal(
            f"{loop.name!r} has {loop.extent} iterations, which is not a constant.",
            f"split it, and unroll '{loop.name}_inner'.",
            proposals=[split_then(loop.name, "unroll")],
        )
    for outer in path if loop.kind in ("vector", "parallel") else ():
        if outer.kind == "vector":
            raise Refusal(
                f"the {loop.kind} loop {loop.name!r} is inside the vector loop {outer.name!r}.",
                "vectorize only the innermost of them, or fuse them first.",
            )

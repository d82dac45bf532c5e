"""Loops that run on a GPU's blocks and threads."""

from __future__ import annotations

import math

from tcsched.errors import suggestion
from tcsched.expr import arith
from tcsched.expr.stmt import BLOCK_AXES, GPU_AXES, THREAD_AXES
from tcsched.expr.tree import Loop, Path, Tree
from tcsched.hardware.gpu import MAX_EXTENTS, MAX_THREADS
from tcsched.loopnest.primitives.arguments import LoopName
from tcsched.loopnest.primitives.loops import set_kind
from tcsched.loopnest.refusal import Refusal, split_then


def bind(tree: Tree, loop: LoopName, axis: str) -> Tree:
    """Runs the iterations of `loop` on a GPU axis: "blockIdx.x" to "threadIdx.z".

    They may not depend on one another, except by adding into (or otherwise reducing) one element.
    Barriers go between the thread loops of a block, where they are needed.
    """
    if axis not in GPU_AXES:
        raise Refusal(
            f"{axis!r} is not a GPU axis{suggestion(axis, GPU_AXES) or '.'}",
            f"the axes are {', '.join(GPU_AXES)}.",
        )
    return set_kind(tree, loop, axis)


def check_bound(path: Path, loop: Loop) -> None:
    """Refuses a bound loop that no launch can run."""
    name, axis, extent = loop.name, loop.kind, arith.constant(loop.extent)
    for depth, outer in enumerate(path):
        if outer.kind == axis:
            raise Refusal(
                f"{name!r} and {outer.name!r}, which is around it, are both on {axis}.",
                "use another axis, or fuse the loops.",
            )
        if outer.kind == "vector" or (outer.kind in THREAD_AXES and axis in BLOCK_AXES):
            raise Refusal(
                f"the {axis} loop {name!r} is inside the {outer.kind} loop {outer.name!r}.",
                "blocks go outside threads, and threads outside vectors; reorder the loops.",
            )
        in_block = any(other.kind in BLOCK_AXES for other in path[: depth + 1])
        if outer.storages and in_block and axis in BLOCK_AXES:
            raise Refusal(
                f"{outer.storages[0].buffer.name!r} belongs to one block, as it is stored at "
                f"{outer.name!r}, but {name!r} would spread it over several.",
                "store it at the innermost block loop, or bind this loop to threads.",
            )
    if extent is None and axis in THREAD_AXES:
        raise Refusal(
            f"{name!r} has {loop.extent} iterations, but a block's size must be a constant.",
            f"split it, and bind '{name}_inner'.",
            proposals=[split_then(name, "bind", axis)],
        )
    if extent is not None and extent > MAX_EXTENTS[axis]:
        raise Refusal(
            f"{name!r} has {extent} iterations, but {axis} holds at most {MAX_EXTENTS[axis]}.",
            "use blockIdx.x, or split the loop and bind one half.",
        )
    threads = math.prod(int(x.extent) for x in (*path, loop) if x.kind in THREAD_AXES)
    if threads > MAX_THREADS:
        raise Refusal(
            f"a block would have {threads} threads; the limit is {MAX_THREADS}.",
            "split a thread loop, and bind one half.",
        )

"""Double buffering: marks a copy's storage, so that its fetch overlaps the work on the last one.

for k: {fill A; use A}   becomes   fill A[0];  for k: {fill A[(k + 1) % 2]; use A[k % 2]}
"""

from __future__ import annotations

from dataclasses import replace

from tcsched.expr.stmt import BLOCK_AXES, THREAD_AXES
from tcsched.expr.summary import summary, summary_of, writing
from tcsched.expr.tree import Loop, Path, Tree, leaves, loops
from tcsched.loopnest import edit
from tcsched.loopnest.refusal import Refusal


def double_buffer(tree: Tree, tensor: str) -> Tree:
    """On a GPU, fills the next iteration's `tensor` in shared memory while this one's is read.

    `tensor` is a copy, such as `cache_read` makes, at a serial loop around thread loops.
    """
    buffer = edit.find_tensor(tree, tensor)
    homes = (x.name for _, x in loops(tree.body) if any(w.buffer == buffer for w in x.storages))
    names = list(dict.fromkeys(homes))
    if not names:
        raise Refusal(
            f"{tensor!r} is not stored at a loop.", "call cache_read, and name the copy it makes."
        )

    def change(_: Path, loop: Loop) -> list[Loop]:
        storages = (replace(w, doubled=True) if w.buffer == buffer else w for w in loop.storages)
        return [replace(loop, storages=tuple(storages))]

    for name in names:
        tree = edit.update_loops(tree, name, change)
    return tree


def check_doubled(loop: Loop) -> None:
    """Refuses doubled storage whose filling cannot run an iteration early."""
    kinds = {inner.kind for _, inner in loops(loop.body)}
    written = summary_of(loop.body).written
    for storage in (storage for storage in loop.storages if storage.doubled):
        name = storage.buffer.name
        around_threads = kinds.isdisjoint(BLOCK_AXES) and not kinds.isdisjoint(THREAD_AXES)
        if loop.kind not in ("serial", "unrolled") or not around_threads:
            raise Refusal(
                f"{name!r} has two buffers, but {loop.name!r} is not a serial loop inside the "
                "block loops and around thread loops.",
                "bind the thread loops first, and copy the tensor at a serial loop around them.",
            )
        fills = writing(loop.body, storage.buffer)
        stages = {leaf.stage.name: leaf.stage for _, leaf in leaves(fills)}
        if (
            storage.ring
            or len(stages) > 1
            or any(stage.reducer for stage in stages.values())
            or any(inner.storages for _, inner in loops(fills))
            or any(buffer in written for item in fills for buffer in summary(item).read)
        ):
            raise Refusal(
                f"{name!r} has two buffers, so it must be a plain copy, in loops of its own, of "
                f"values that are ready before {loop.name!r} starts."
            )

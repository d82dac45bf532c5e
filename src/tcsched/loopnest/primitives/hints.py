"""Software prefetching and non-temporal stores. These mark the tree, and lowering does the rest."""

from __future__ import annotations

from dataclasses import replace

from tcsched.bounds.region import read_sites, write_sites
from tcsched.expr import lookup
from tcsched.expr.tree import Hint, Loop, Path, Tree, loops
from tcsched.loopnest import edit
from tcsched.loopnest.primitives.arguments import Factor, LoopName
from tcsched.loopnest.refusal import Refusal
from tcsched.lower.prefetch import can_prefetch, is_gather


def prefetch(
    tree: Tree, tensor: str, loop: LoopName, distance: Factor = 1, *, within: LoopName | None = None
) -> Tree:
    """In each iteration of `loop`, asks the cache for what is used `distance` iterations later.

    The requests all come at the start, or are spread over the iterations of the loop `within`.
    """
    buffer = edit.find_tensor(tree, tensor)
    copies = [old for _, old in edit.find_loop(tree, loop)]
    body = [item for old in copies for item in old.body]
    if not (sites := read_sites(body, buffer) or write_sites(body, buffer)):
        raise Refusal(f"nothing in this loop reads {tensor!r}, or writes it.")
    if home := lookup.stored_inside(copies, buffer):
        raise Refusal(f"{tensor!r} is stored anew in each iteration of {home.name!r}.")
    if not all(can_prefetch(tree, site.access) for site in sites):
        raise Refusal(f"the subscripts of {tensor!r} cannot be worked out ahead of time.")
    if within is not None:
        edit.find_loop(tree, within)
        if all(inner.name != within for _, inner in loops(body)):
            raise Refusal(f"{within!r} is not inside {loop!r}.")
        if any(is_gather(site.access) for site in sites):
            raise Refusal(
                f"the elements of {tensor!r} are picked by data, so they form no box to spread.",
                "leave out `within`, and name the loop that picks them.",
            )

    def change(_: Path, old: Loop) -> list[Loop]:
        return [replace(old, prefetches=(*old.prefetches, Hint(tensor, distance, within)))]

    return edit.update_loops(tree, loop, change)


def stream(tree: Tree, tensor: str) -> Tree:
    """Writes the finished elements of `tensor` straight to memory, past the caches.

    That spares reading each cache line before it is overwritten. It applies to whole vectors along
    the tensor's memory.
    """
    buffer, stages = edit.find_producer(tree, tensor)
    if home := lookup.stored_inside(tree.body, buffer):
        raise Refusal(f"{tensor!r} exists only inside {home.name!r}, so it belongs in the cache.")
    if stages[-1].is_scatter:
        raise Refusal(f"{tensor!r} is a scatter, which reads each element that it writes.")
    if tensor in tree.streamed:
        raise Refusal(f"{tensor!r} is already streamed.")
    return replace(tree, streamed=(*tree.streamed, tensor))

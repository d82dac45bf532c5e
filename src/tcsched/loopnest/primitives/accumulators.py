"""Local accumulators (`cache_write`), and sums in double (`widen`).

    for i:                          ->    for i:
      S(i) = 0                              S_acc(i) = 0
      for k: S(i) += X(i, k)                for k: S_acc(i) += X(i, k)
                                            S(i) = S_acc(i)

Its witness is `LocalOf`, or `PartsOf` inside a reduction.
"""

from __future__ import annotations

from dataclasses import replace

from tcsched.bounds import region
from tcsched.expr import arith, lookup
from tcsched.expr.derivation import LocalOf
from tcsched.expr.nodes import Buffer, Load
from tcsched.expr.stage import Stage
from tcsched.expr.summary import reading, running, writing
from tcsched.expr.traverse import loads, replace_buffers
from tcsched.expr.tree import Items, Leaf, Path, Storage, Tree, leaves
from tcsched.loopnest import edit
from tcsched.loopnest.primitives.arguments import LoopName
from tcsched.loopnest.primitives.partials import (
    TermLoops,
    accumulator,
    accumulator_scopes,
    depth_of,
    factor,
    spatial_axes,
)
from tcsched.loopnest.refusal import Refusal
from tcsched.lower import long_sums


def cache_write(tree: Tree, tensor: str, loop: LoopName) -> Tree:
    """Computes what each iteration of `loop` writes of `tensor` in the local `<tensor>_acc`.

    A new statement (`<tensor>#2`, or the next free number) then writes the result out. If the loop
    is inside a reduction, the local buffer holds a partial result that is folded into the tensor.
    """
    buffer = edit.find_written(tree, tensor, loop)
    copies = edit.find_loop(tree, loop)
    names = {s.leaf.stage.name for _, x in copies for s in region.write_sites(x.body, buffer)}
    stages = [stage for stage in lookup.stages_of(tree) if stage.name in names]
    if not stages:
        raise Refusal(f"nothing inside {loop!r} writes {tensor!r}.")
    if home := lookup.stored_inside((item for _, x in copies for item in x.body), buffer):
        raise Refusal(
            f"{tensor!r} exists only inside {home.name!r}.", "name that loop, or one inside it."
        )
    if any(stage.is_scatter for stage in stages):
        raise Refusal(f"{tensor!r} is a scatter, which may write any element in any iteration.")
    for path, leaf in leaves(writing(tree.body, buffer)):
        if leaf.stage.reducer and leaf.stage.name in names:
            reducing = TermLoops.of(path, leaf).loops
            around = [x for x in path[: depth_of(path, loop)] if x.var in dict(reducing)]
            # The starting value may lie in another copy of the loop.
            apart = any(x.name == loop and not running([x], stages[0].name) for x in path)
            if around or apart or stages[0].reducer:
                kept = tuple(outer.name for outer in around)
                return factor(tree, leaf.stage, kept, loop, "acc")
    return _write_back(tree, stages, loop)


def widen(tree: Tree, statement: str, *, exact: bool = False) -> Tree:
    """Keeps a float sum, such as `S` or `S#2`, accurate at any length, by adding in double.

    A sparse scatter gives doubles only to the elements that get many terms. It finds them in a
    sample of the terms, or with `exact=True` by counting them all.
    """
    sums = [stage.name for stage in lookup.stages_of(tree) if stage.is_float32_sum]
    if statement not in sums:
        fix = f"the sums of floats are {', '.join(sums)}." if sums else ""
        raise Refusal(f"{statement!r} is not a statement that adds into floats.", fix)
    widened = dict(tree.widened) | {statement: 1 if exact else long_sums.SAMPLE}
    return replace(tree, widened=tuple(widened.items()))


def _write_back(tree: Tree, stages: list[Stage], loop: str) -> Tree:
    first, buffer = stages[0], stages[0].target
    facts = lookup.facts_at(tree, ())
    covers = all(
        facts.proves(arith.at_least(a.start, b.start))
        and facts.proves(arith.at_least(b.stop, a.stop))
        for stage in stages
        for a, b in zip(spatial_axes(stage), spatial_axes(first), strict=True)
    )
    found = leaves(running(tree.body, first.name))
    clones = {leaf.stage for _, leaf in found if leaf.stage.name == first.name}
    if not covers or any(load.buffer == buffer for v in clones for load in loads(v.value)):
        raise Refusal(f"{first.name!r} continues from values of {buffer.name!r} outside this loop.")
    local = Buffer(edit.new_tensor_name(tree, buffer.name, "acc"), buffer.dtype, buffer.shape)
    span = tree.order[tree.order.index(first.name) : tree.order.index(stages[-1].name) + 1]
    out = edit.new_statement(tree, replace(first, value=Load(local, first.indices)))

    def retarget(stage: Stage) -> Stage:
        return replace_buffers(stage, {buffer: local}) if stage.name in span else stage

    def twin(leaf: Leaf) -> Leaf | None:
        return Leaf(out, leaf.point, leaf.guard) if leaf.stage.name == first.name else None

    def place(path: Path, body: Items) -> tuple[Items, list[Storage]]:
        def pending(inner: Path, leaf: Leaf) -> Leaf | None:
            mine = leaf.stage.target == local and not lookup.owner_depth(inner, local)
            return leaf if mine else None

        if not (writes := edit.map_leaves(body, pending)):
            return body, []
        at = 1 + max(n for n, item in enumerate(body) if lookup.writers((item,), local))
        copy = edit.relabel(tree, edit.mirror(writes, twin), out.name, lambda _: True)
        storage = accumulator(tree, path, region.write_sites(writes, local))
        return (*body[:at], *copy, *body[at:]), [storage]

    users = (*writing(tree.body, buffer), *reading(tree.body, buffer))
    body = edit.map_nests(tree.body, users, lambda nest: edit.map_stages(nest, retarget))
    changed = replace(tree, body=body)
    for scope in accumulator_scopes(tree, loop, {stage.name for stage in stages}):
        changed = edit.update_scope(changed, scope, place)
    changed = edit.insert_stages(changed, stages[-1].name, out.name)
    return edit.witnessed(tree, changed, LocalOf(local, buffer))

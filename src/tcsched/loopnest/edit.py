"""What the primitives share: finding what a step names, naming what it makes, rebuilding trees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from tcsched.errors import suggestion
from tcsched.expr import arith
from tcsched.expr.derivation import Derivation, Rewrite, Witness
from tcsched.expr.lookup import (
    LeafTest,
    buffers_of,
    clones_of,
    facts_at,
    loop_names,
    stages_by_name,
    stages_of,
)
from tcsched.expr.nodes import Buffer, Expr, Var, memo, structure
from tcsched.expr.stage import Stage, owner_name, short_name, statement_name, statement_on, unused
from tcsched.expr.summary import holding, summary
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Item, Items, Leaf, Loop, Path, Storage, Tree, leaves, loops
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step


class Outcome(NamedTuple):
    """The tree that a primitive gave, and what is in it that was not there `before`.

    That is read off the two trees, so no primitive can report it wrongly.
    """

    before: Tree
    tree: Tree

    @property
    def loops(self) -> list[str]:
        """In the order of the text: the outer, inner and tail loops of a split."""
        old = set(loop_names(self.before))
        return [name for name in loop_names(self.tree) if name not in old]

    @property
    def statements(self) -> list[str]:
        """In program order, without the starting values of reductions."""
        old = set(self.before.order)
        return [x.name for x in stages_of(self.tree) if x.name not in old and not x.is_init]

    @property
    def tensors(self) -> list[str]:
        old = buffers_of(self.before)
        return [name for name in buffers_of(self.tree) if name not in old]


def find_loop(tree: Tree, name: str) -> list[tuple[Path, Loop]]:
    """Every copy of the loop."""
    found = list(_copies(tree.body, name, ()))
    if not found:
        known = loop_names(tree)
        raise Refusal(
            f"there is no loop {name!r}{suggestion(name, known) or '.'}",
            f"the loops are {', '.join(known)}." if known else "this nest has no loops.",
        )
    return found


def _copies(items: Items, name: str, path: Path) -> Iterator[tuple[Path, Loop]]:
    for item in holding(items, name):
        assert isinstance(item, Loop)
        if item.name == name:
            yield path, item
        yield from _copies(item.body, name, (*path, item))


def find_tensor(tree: Tree, name: str) -> Buffer:
    known = buffers_of(tree)
    if name not in known:
        raise Refusal(
            f"there is no tensor {name!r}{suggestion(name, known) or '.'}",
            f"the tensors are {', '.join(known)}.",
        )
    return known[name]


def find_producer(tree: Tree, name: str) -> tuple[Buffer, list[Stage]]:
    """A tensor that the nest computes, and its stages."""
    buffer = find_tensor(tree, name)
    stages = [stage for stage in stages_of(tree) if stage.target == buffer]
    if buffer in tree.inputs:
        raise Refusal(
            f"{name!r} is an input, so nothing computes it.",
            "use cache_read to copy it.",
            proposals=[[Step("cache_read", (name,))]],
        )
    if not stages:
        raise Refusal(f"{name!r} has no statement to run at these sizes.")
    return buffer, stages


def scopes_around(tree: Tree, name: str) -> list[str | None]:
    """A loop, the loops around it from the inside out, and None for the whole tree."""
    paths = [path for path, _ in find_loop(tree, name)]
    return [name, *dict.fromkeys(loop.name for path in paths for loop in reversed(path)), None]


def public_name(tree: Tree, tensor: str) -> str:
    """`C` for the temporary `C_int64` in which the result C is computed; else the tensor's own.

    Whether there is such a temporary depends on the sizes, and the names in a schedule must not.
    """
    return dict(tree.stand_ins).get(tensor, tensor)


def find_written(tree: Tree, name: str, loop: str) -> Buffer:
    """The tensor, or the temporary in which it is computed if the loop writes only that."""
    buffer = find_tensor(tree, name)
    written = [x for _, copy in find_loop(tree, loop) for x in summary(copy).written]
    found = sorted((x for x in written if public_name(tree, x.name) == name), key=structure)
    return found[0] if found and buffer not in found else buffer


def _statement_names(tree: Tree) -> set[str]:
    """Includes a statement that is gone, if a loop still has its name."""
    return {*tree.order, *(owner_name(Var(loop)) for loop in loop_names(tree))}


def new_tensor_name(tree: Tree, tensor: str, purpose: str) -> str:
    """The name of a local tensor that serves `tensor`: `A_cache`, `C_acc`."""
    taken = {*buffers_of(tree), *_statement_names(tree), *(var.name for var in tree.sizes)}
    return unused(f"{public_name(tree, tensor)}_{purpose}", taken)


def new_statement(tree: Tree, stage: Stage) -> Stage:
    """The stage as one more statement on its target: `C#2`, `C#3`, ..."""
    tensor, taken = public_name(tree, stage.target.name), _statement_names(tree)
    name = next(x for number in count(2) if (x := statement_name(tensor, number)) not in taken)
    return statement_on(tensor, replace(stage, name=name))


def witnessed(before: Tree, after: Tree, witness: Witness) -> Tree:
    """`after`, with the record by which the verifier compares its stages with those `before`."""
    program, rewrites = before.derivation
    rewrite = Rewrite(witness, clones_of(before), clones_of(after))
    return replace(after, derivation=Derivation(program, (*rewrites, rewrite)))


def insert_stages(tree: Tree, after: str, *names: str) -> Tree:
    at = tree.order.index(after) + 1
    return replace(tree, order=(*tree.order[:at], *names, *tree.order[at:]))


def map_loops(
    items: Items, name: str, change: Callable[[Path, Loop], Iterable[Item]], path: Path = ()
) -> Items:
    """Replaces each copy of a loop with what `change` makes of it."""
    result: list[Item] = []
    for item in items:
        if isinstance(item, Leaf) or name not in summary(item).loops:
            result.append(item)
        elif item.name == name:
            result += change(path, item)
        else:
            body = map_loops(item.body, name, change, (*path, item))
            result.append(item if body == item.body else replace(item, body=body))
    return tuple(result)


def update_loops(tree: Tree, name: str, change: Callable[[Path, Loop], Iterable[Item]]) -> Tree:
    find_loop(tree, name)
    return replace(tree, body=map_loops(tree.body, name, change))


def update_scope(
    tree: Tree, name: str | None, change: Callable[[Path, Items], tuple[Items, list[Storage]]]
) -> Tree:
    """Changes the body of each copy of a loop, or of the whole tree, and adds storage to it."""
    if name is None:
        body, storages = change((), tree.body)
        return replace(tree, body=body, storages=(*tree.storages, *storages))

    def change_loop(path: Path, loop: Loop) -> list[Item]:
        body, storages = change((*path, loop), loop.body)
        return [replace(loop, body=body, storages=(*loop.storages, *storages))]

    return update_loops(tree, name, change_loop)


def map_leaves(
    items: Iterable[Item], change: Callable[[Path, Leaf], Leaf | None], path: Path = ()
) -> Items:
    """Changes or drops each leaf. Loops left empty go, and so does storage that nothing writes."""
    result: list[Item] = []
    for item in items:
        if isinstance(item, Leaf):
            if (leaf := change(path, item)) is not None:
                result.append(leaf)
        elif body := map_leaves(item.body, change, (*path, item)):
            if body != item.body:
                item = replace(item, body=body, storages=live_storage(item.storages, body))
            result.append(item)
    return tuple(result)


def map_items(items: Items, change: Callable[[Item], Item]) -> Items:
    """Changes each leaf and loop, innermost first, and drops none."""
    return tuple(
        change(item if isinstance(item, Leaf) else replace(item, body=map_items(item.body, change)))
        for item in items
    )


def map_stages(items: Items, change: Callable[[Stage], Stage]) -> Items:
    return map_items(items, lambda x: replace(x, stage=change(x.stage)) if type(x) is Leaf else x)


def live_storage(storages: tuple[Storage, ...], body: Items) -> tuple[Storage, ...]:
    """Those that some leaf writes, other than through storage further in."""
    written = frozenset().union(*map(_written_outside, body)) if storages else ()
    return tuple([w for w in storages if w.buffer in written])


@memo
def _written_outside(item: Item) -> frozenset[Buffer]:
    if isinstance(item, Leaf):
        return frozenset([item.stage.target])
    written = frozenset().union(*map(_written_outside, item.body))
    return written - {storage.buffer for storage in item.storages}


def map_nests(items: Items, nests: Iterable[Item], change: Callable[[Items], Items]) -> Items:
    """Changes each of `items` that is among `nests`, and leaves the others unvisited."""
    chosen = set(nests)
    return tuple(new for item in items for new in (change((item,)) if item in chosen else (item,)))


def keep_leaves(items: Iterable[Item], wanted: LeafTest) -> Items:
    return map_leaves(items, lambda _, leaf: leaf if wanted(leaf) else None)


def with_body(tree: Tree, body: Items) -> Tree:
    """The tree with a body from which leaves may have gone."""
    left = stages_by_name(body)
    order = tuple(name for name in tree.order if name in left)
    return replace(tree, body=body, order=order, storages=live_storage(tree.storages, body))


def rebind(items: Iterable[Item], values: Mapping[Var, Expr], guard: Sequence[Expr] = ()) -> Items:
    """Substitutes for loop variables, and adds `guard` to every leaf. Stages stay as they are."""

    def each(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple([substitute(expr, values) for expr in exprs])

    result: list[Item] = []
    for item in items:
        if isinstance(item, Leaf):
            result.append(Leaf(item.stage, each(item.point), (*each(item.guard), *guard)))
        else:
            var = values.get(item.var, item.var)
            assert isinstance(var, Var)
            storages = tuple(replace(w, origin=each(w.origin)) for w in item.storages)
            body = rebind(item.body, values, guard)
            result.append(replace(item, var=var, body=body, storages=storages))
    return tuple(result)


def simplify_leaves(tree: Tree, items: Items, path: Path) -> Items:
    """Simplifies the points and guards of `items`, which stand inside the loops of `path`."""

    def simplified(inner: Path, leaf: Leaf) -> Leaf:
        facts = facts_at(tree, inner)
        guard = dict.fromkeys(map(facts.simplify, leaf.guard))
        kept = tuple(condition for condition in guard if condition != arith.TRUE)
        return Leaf(leaf.stage, tuple(map(facts.simplify, leaf.point)), kept)

    return map_leaves(items, simplified, path)


def relabel(tree: Tree, items: Items, label: str, wanted: Callable[[Loop], bool]) -> Items:
    """Renames the wanted loops of `items` after the statement `label`."""
    taken, names = set(loop_names(tree)), dict[Var, Expr]()
    for _, loop in loops(items):
        if wanted(loop) and loop.var not in names:
            name = unused(f"{label}.{short_name(loop.var)}", taken)
            taken.add(name)
            names[loop.var] = Var(name)
    return rebind(items, names)


def mirror(items: Items, counterpart: Callable[[Leaf], Leaf | None]) -> Items:
    """Loops that visit, once each and in the same order, the elements that some leaves write.

    `counterpart` gives the leaf to run there. The loops that its point does not use are left out.
    """
    result: list[Item] = []
    for item in items:
        made: Items
        if isinstance(item, Leaf):
            made = () if (leaf := counterpart(item)) is None else (leaf,)
        else:
            made = mirror(item.body, counterpart)
            used = [e.variables for _, leaf in leaves(made) for e in leaf.point]
            if any(item.var in variables for variables in used):
                made = (Loop(item.var, item.extent, made, item.kind),)
            else:
                made = _unguarded(made, item.var)
        result += [new for new in made if new not in result]
    return tuple(result)


def _unguarded(items: Items, var: Var) -> Items:
    def change(_: Path, leaf: Leaf) -> Leaf:
        return replace(leaf, guard=tuple(g for g in leaf.guard if var not in g.variables))

    return map_leaves(items, change)


def merge_copies(items: Items) -> Items:
    """Joins neighbouring copies of a loop, which distributing it made."""
    result: list[Item] = []
    for item in items:
        last = result[-1] if result else None
        if (
            isinstance(item, Loop)
            and isinstance(last, Loop)
            and (last.var, last.extent, last.kind) == (item.var, item.extent, item.kind)
            and not {w.buffer for w in last.storages} & {w.buffer for w in item.storages}
        ):
            result[-1] = replace(
                last,
                body=merge_copies(last.body + item.body),
                storages=last.storages + item.storages,
                prefetches=tuple(dict.fromkeys(last.prefetches + item.prefetches)),
            )
        else:
            result.append(item)
    return tuple(result)

"""Reduction factoring (`rfactor`): gives iterations of a reduction their own partial results.

    for a:                          ->    for a:
      for b: S += X(4 * a + b)              S_partial(a) = 0
                                            for b: S_partial(a) += X(4 * a + b)
                                          for a: S += S_partial(a)

The reduction's loops first become its axes. The witness, `PartsOf`, maps those to the old axes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tcsched.bounds import region
from tcsched.expr import arith, lookup
from tcsched.expr.derivation import PartsOf
from tcsched.expr.nodes import Buffer, Expr, Load, Var, structure
from tcsched.expr.stage import Axis, Stage, as_init, loop_var, short_name, unused
from tcsched.expr.summary import holding, running
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Item, Items, Leaf, Loop, Path, Storage, Tree, leaves
from tcsched.loopnest import edit
from tcsched.loopnest.primitives.arguments import LoopName
from tcsched.loopnest.primitives.separation import separate_partials
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step
from tcsched.lower.long_sums import plain_dimensions

_LONG = 1024  # iterations; a shorter loop may be masked on purpose, to fill a vector or a block


def rfactor(tree: Tree, *loops: LoopName, separate: bool = False, dtype: str | None = None) -> Tree:
    """Gives each iteration of some reduction loops its own partial result, in `<tensor>_partial`.

    The loops can then run in parallel or in vector lanes. A new statement (`<tensor>#2`, or the
    next free number) combines the partial results.

    With `separate=True` the result is two unscheduled nests, as if the program had said so: the
    statement `<tensor>_partial`, and the old statement, which now combines. On a GPU they can be
    two kernels. This form also takes any loops of a scatter, and a `dtype` that gives a float
    reduction wider partial results.
    """
    if not loops:
        raise Refusal("it takes one or more loops.")
    if dtype is not None and not separate:
        raise Refusal(
            "only separate partial results can be wider.",
            "pass separate=True.",
            proposals=[[{"separate": True}]],
        )
    for loop in loops:
        tree = _shortened(tree, loop)

    def folds_over(path: Path, leaf: Leaf) -> bool:
        # Without `separate`, a scatter reduces only over loops whose iterations may collide.
        own = [x for x in path if leaf.stage.is_scatter and (separate or _may_collide(leaf, x))]
        reducing = {*dict(TermLoops.of(path, leaf).loops), *(loop.var for loop in own)}
        return bool(leaf.stage.reducer) and set(map(Var, loops)) <= reducing

    found = leaves(holding(tree.body, loops[0]))
    stages = {leaf.stage.name: leaf.stage for path, leaf in found if folds_over(path, leaf)}
    if not stages and len(loops) > 1:
        raise Refusal("these are not the loops of one reduction.")
    if not stages:
        raise Refusal(
            "this is not a loop of a reduction.",
            "it can be parallel as it is.",
            proposals=[[Step("parallel", loops)]],
        )
    for stage in stages.values():
        if separate:
            tree = separate_partials(tree, stage, loops, dtype)
        elif stage.is_scatter:
            raise Refusal(
                f"{stage.name!r} is a scatter, which may write any element.",
                "pass separate=True.",
                proposals=[[{"separate": True}]],
            )
        else:
            tree = factor(tree, stage, loops, None, "partial")
    return tree


def _may_collide(leaf: Leaf, loop: Loop) -> bool:
    """Whether two iterations of a loop may fold into one element of a scatter's target."""
    axes = plain_dimensions(leaf.stage).values()
    return not any(arith.coefficient(leaf.bind(axis.var), loop.var) for axis in axes)


def _shortened(tree: Tree, name: str) -> Tree:
    """Cuts a long loop to the iterations that its masks let run, as each gets a partial result."""

    def change(path: Path, loop: Loop) -> list[Loop]:
        if (extent := arith.constant(loop.extent) or 0) <= _LONG:
            return [loop]
        last = max(
            lookup.facts_at(tree, path + inner).assume(*leaf.guard).upper(loop.var)
            for inner, leaf in leaves([loop])
        )
        return [replace(loop, extent=arith.add(max(last + 1, 1))) if 2 * last < extent else loop]

    return edit.update_loops(tree, name, change)


def depth_of(path: Path, loop: str) -> int:
    """How many loops of `path` lead down to `loop` and include it; 0 if it is not there."""
    return next((depth for depth, outer in enumerate(path, 1) if outer.name == loop), 0)


def accumulator_scopes(tree: Tree, loop: str, stages: set[str]) -> list[str | None]:
    """Where the stages get an accumulator: at `loop`, and if they have a tail, around that."""
    found = (place for name in stages for place in leaves(running(tree.body, name)))
    paths = (path for path, leaf in found if leaf.stage.name in stages)
    return [loop] if all(depth_of(path, loop) for path in paths) else edit.scopes_around(tree, loop)


def accumulator(tree: Tree, path: Path, sites: list[region.Site]) -> Storage:
    """Storage for these writes, laid out in the order of their loops."""
    storage = region.storage_for(tree, path, sites)
    return replace(storage, layout=region.loop_order_layout(sites[0]))


def spatial_axes(stage: Stage) -> list[Axis]:
    """The axis of each dimension of the target, for a stage that is no scatter."""
    by_var: dict[Expr, Axis] = {axis.var: axis for axis in stage.axes}
    return [by_var[index] for index in stage.indices]


@dataclass(frozen=True)
class TermLoops:
    """The loops, point and masks by which a leaf runs over the terms. A tail has its own."""

    loops: tuple[tuple[Var, Expr], ...]
    point: tuple[Expr, ...]
    guard: frozenset[Expr]

    @staticmethod
    def of(path: Path, leaf: Leaf) -> TermLoops:
        point = tuple(leaf.bind(axis.var) for axis in leaf.stage.reduction_axes)
        used = frozenset().union(*(index.variables for index in point))
        others = {loop.var for loop in path} - used
        guard = (g for g in leaf.guard if g.variables & used and not g.variables & others)
        loops = tuple((loop.var, loop.extent) for loop in path if loop.var in used)
        return TermLoops(loops, point, frozenset(guard))

    def stage(self, old: Stage, named: Stage) -> tuple[Stage, tuple[Expr, ...]]:
        """`old` with these loops as its reduction axes, and the name and role of `named`.

        Also gives the point of `old` in terms of those axes.
        """
        spatial = spatial_axes(old)
        labels: list[str] = []
        for var in (*(axis.var for axis in spatial), *(var for var, _ in self.loops)):
            labels.append(unused(short_name(var), labels))
        fresh = [loop_var(named.name, label) for label in labels]
        left, right = fresh[: len(spatial)], fresh[len(spatial) :]
        of_loop: dict[Var, Expr] = dict(zip(dict(self.loops), right, strict=True))
        values: dict[Var, Expr] = dict(zip((axis.var for axis in spatial), left, strict=True))
        for axis, index in zip(old.reduction_axes, self.point, strict=True):
            values[axis.var] = substitute(index, of_loop)
        condition = [substitute(g, of_loop) for g in sorted(self.guard, key=structure)]
        condition += [substitute(c, values) for c in old.condition]
        axes = [replace(axis, var=var) for axis, var in zip(spatial, left, strict=True)]
        axes += [Axis(v, arith.ZERO, n) for v, (_, n) in zip(right, self.loops, strict=True)]
        value, kept = substitute(old.value, values), tuple(dict.fromkeys(condition))
        made = replace(old, axes=tuple(axes), indices=tuple(left), value=value, condition=kept)
        point = tuple(values[axis.var] for axis in old.axes)
        return replace(made, name=named.name, role=named.role, parent=named.parent), point


def factor(tree: Tree, stage: Stage, kept: tuple[str, ...], at: str | None, suffix: str) -> Tree:
    """Makes the `kept` reduction loops dimensions of a partial result that lives at loop `at`."""
    before, names = tree, dict[TermLoops, Stage]()
    nests = running(tree.body, stage.name)
    for path, leaf in leaves(nests):
        if leaf.stage.name != stage.name or (terms := TermLoops.of(path, leaf)) in names:
            continue
        if mixed := [var.name for var, _ in terms.loops if var in leaf.write.variables]:
            raise Refusal(
                f"{mixed[0]!r} runs over both the elements and the terms of {stage.name!r}.",
                "take this step before fusing those loops.",
            )
        named = stage
        if names:  # a tail becomes a statement of its own
            named = edit.new_statement(tree, stage)
            tree = edit.insert_stages(tree, [*names.values()][-1].name, named.name)
        names[terms] = named

    def over_loops(path: Path, leaf: Leaf) -> Leaf:
        if leaf.stage.name != stage.name:
            return leaf
        terms = TermLoops.of(path, leaf)
        point = (*leaf.write.indices, *dict(terms.loops))
        return Leaf(terms.stage(leaf.stage, names[terms])[0], point, leaf.guard)

    body = edit.map_nests(tree.body, nests, lambda nest: edit.map_leaves(nest, over_loops))
    tree = replace(tree, body=body)
    for name in [named.name for named in names.values()]:
        paths = [path for path, leaf in leaves(running(tree.body, name)) if leaf.stage.name == name]
        if any(depth_of(path, at or kept[0]) for path in paths):
            tree = _make_partial(tree, name, kept, at, suffix)
    points = tuple((named.name, terms.stage(stage, named)[1]) for terms, named in names.items())
    return edit.witnessed(before, tree, PartsOf(stage.name, points))


def _make_partial(
    tree: Tree, name: str, kept: tuple[str, ...], at: str | None, suffix: str
) -> Tree:
    model = next(leaf for _, leaf in leaves(running(tree.body, name)) if leaf.stage.name == name)
    old, rank = model.stage, len(model.stage.indices)
    assert old.reducer is not None
    reducing = {index for index in model.point[rank:] if isinstance(index, Var)}
    private = set(map(Var, kept))
    extra = [n for n, index in enumerate(model.point) if n >= rank and index in private]
    places = [*range(rank), *extra]
    axes = tuple(old.axes[n] for n in places)
    indices = tuple(axis.var for axis in axes)
    shape = (*old.target.shape, *(old.axes[n].stop for n in extra))
    tensor = old.target.name
    partial = Buffer(edit.new_tensor_name(tree, tensor, suffix), old.target.dtype, shape)
    summed = {axis.var for axis in old.axes} - set(indices)
    condition = tuple(c for c in old.condition if not c.variables & summed)
    neutral, part = arith.neutral(old.reducer, partial.dtype), Load(partial, indices)
    start = as_init(partial.name, Stage("", partial, axes, indices, neutral, condition=condition))
    total = edit.new_statement(tree, replace(old, axes=axes, value=part, condition=condition))
    dropped = reducing - private

    def twin(stage: Stage) -> Callable[[Leaf], Leaf | None]:
        def make(leaf: Leaf) -> Leaf | None:
            if leaf.stage.name != name:
                return None
            guard = tuple(g for g in leaf.guard if not g.variables & dropped)
            return Leaf(stage, tuple(leaf.point[n] for n in places), guard)

        return make

    def retarget(_: Path, leaf: Leaf) -> Leaf:
        if leaf.stage.name != name:
            return leaf
        return replace(leaf, stage=replace(leaf.stage, target=partial, indices=indices))

    def pending(leaf: Leaf) -> bool:
        return leaf.stage.name == name and leaf.stage.target != partial

    def wrap(around: Path, body: Items) -> tuple[Items, list[Storage]]:
        """Puts the starting value and the combining statement around the reduction."""
        mine = [
            n
            for n, item in enumerate(body)
            if (at is not None or (isinstance(item, Loop) and item.var in reducing))
            and lookup.contains(item, pending)
        ]
        if not mine:
            return body, []
        low, high = mine[0], mine[-1] + 1
        middle = edit.map_leaves(body[low:high], retarget)
        folds = edit.map_leaves(edit.keep_leaves(body[low:high], pending), retarget)
        models = edit.map_leaves(
            folds, lambda path, x: _with_implied_masks(tree, path, x, dropped), around
        )
        before = edit.mirror(models, twin(start))
        after = _serial(edit.mirror(models, twin(total)), reducing)
        after = edit.relabel(tree, after, total.name, lambda _: True)
        storage = accumulator(tree, around, region.write_sites(folds + before, partial))
        return (*body[:low], *edit.merge_copies(before + middle), *after, *body[high:]), [storage]

    if at is not None:
        scopes = accumulator_scopes(tree, at, {name})
    else:
        paths = [p for p, leaf in leaves(running(tree.body, name)) if leaf.stage.name == name]
        outside = [p[: next(n for n, x in enumerate(p) if x.var in reducing)] for p in paths]
        scopes = list(dict.fromkeys(p[-1].name if p else None for p in outside))
    changed = tree
    for scope in scopes:
        changed = edit.update_scope(changed, scope, wrap)
    position = tree.order.index(name)
    order = (*tree.order[:position], start.name, name, total.name, *tree.order[position + 1 :])
    return replace(changed, order=order)


def _with_implied_masks(tree: Tree, path: Path, leaf: Leaf, dropped: set[Var]) -> Leaf:
    """Restores the masks that were simplified away only because a `dropped` loop runs.

    Inside `k < N / 3`, `N >= 3` holds. The starting value and the total lie outside that loop.
    """
    if not any(loop.extent.variables for loop in path if loop.var in dropped):
        return leaf
    kept = (loop for loop in path if loop.var not in dropped)
    inside, outside = lookup.facts_at(tree, path), lookup.facts_at(tree, kept)
    # A mask that leaves the `dropped` loops no iteration was folded to false, and is lost too.
    guard = tuple(g for g in leaf.guard if g != arith.FALSE)
    lost = [
        condition
        for index, axis in zip(leaf.point, leaf.stage.axes, strict=True)
        if dropped.isdisjoint(index.variables)
        for condition in arith.within(index, axis.start, axis.stop)
        if (guard != leaf.guard or inside.proves(condition)) and not outside.proves(condition)
    ]
    return replace(leaf, guard=tuple(dict.fromkeys((*guard, *lost))))


def _serial(items: Items, reducing: set[Var]) -> Items:
    """Takes the threads off the loops that the combining statement reduces over."""

    def change(item: Item) -> Item:
        if isinstance(item, Loop) and item.kind == "parallel" and item.var in reducing:
            return replace(item, kind="serial")
        return item

    return edit.map_items(items, change)

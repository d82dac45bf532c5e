"""Privatization (`rfactor` with `separate`): each iteration folds into its own copy of the target.

    for a, b: H(G(4 * a + b)) += 1    ->    for a, d: H_partial(a, d) = 0
                                            for a, b: H_partial(a, G(4 * a + b)) += 1
                                            for d, a: H(d) += H_partial(a, d)

Its witness is `PartsOf`.
"""

from __future__ import annotations

from dataclasses import replace

from tcsched.expr import arith
from tcsched.expr.derivation import PartsOf, simplified
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Load, Var
from tcsched.expr.stage import Axis, Role, Stage, initializer, short_name, stage_name, unused
from tcsched.expr.summary import running
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Item, Leaf, Path, Tree, leaves
from tcsched.expr.types import DType
from tcsched.loopnest import edit
from tcsched.loopnest.construct import loop_nests
from tcsched.loopnest.primitives.arguments import wider
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.size import check_local


def separate_partials(tree: Tree, stage: Stage, kept: tuple[str, ...], dtype: str | None) -> Tree:
    """Each iteration of the `kept` loops gets a whole copy of the target to fold into."""
    nests = running(tree.body, stage.name)
    if not stage.indices or stage.is_scatter:  # then its starting value has a nest of its own
        init = stage_name(stage.name, Role.INIT)
        nests = list(dict.fromkeys([*running(tree.body, init), *nests]))
    _check_unscheduled(stage, nests)
    *starts, (path, leaf) = leaves(nests)
    if dtype is not None and not stage.target.dtype.is_float:
        raise Refusal(
            f"{stage.name!r} is exact as it is.",
            "leave out dtype=.",
            proposals=[[{"dtype": None}]],
        )
    name = edit.new_tensor_name(tree, stage.target.name, "partial")
    start, fold, point = _partial(name, wider(stage.target, dtype), path, leaf, kept)
    check_local(name, fold.target.shape)

    over = [Axis(loop.var, arith.ZERO, loop.extent) for loop in path if loop.name in kept]
    by_var: dict[Expr, Axis] = {axis.var: axis for axis in stage.axes}
    elements = [by_var[index] for index in stage.indices if index in by_var]
    if stage.is_scatter:
        elements = []
        for dim, extent in enumerate(stage.target.shape):
            name = unused(f"{stage.name}.d{dim}", kept)
            elements.append(Axis(Var(name), arith.ZERO, extent))
    indices = tuple(axis.var for axis in elements)
    part = Load(fold.target, (*(axis.var for axis in over), *indices))
    value = arith.cast(stage.target.dtype, part)
    total = replace(stage, axes=(*elements, *over), indices=indices, value=value, condition=())

    fold = simplified(fold, Facts(tree.assumptions))
    made = (start, fold, *(first.stage for _, first in starts), total)
    body = loop_nests(made)
    at = tree.order.index(made[2].name)
    widened = ((fold.name if name == stage.name else name, n) for name, n in tree.widened)
    separated = replace(
        tree,
        widened=tuple(widened),
        body=edit.map_nests(tree.body, nests, lambda nest: body if nest[0] is nests[-1] else ()),
        order=(*tree.order[:at], start.name, fold.name, *tree.order[at:]),
    )
    return edit.witnessed(tree, separated, PartsOf(stage.name, ((fold.name, point),)))


def _check_unscheduled(stage: Stage, nests: list[Item]) -> None:
    found = leaves(nests)
    path, leaf = found[-1]
    before = [other.stage.starts(stage.name) for _, other in found[:-1]]
    loops = [loop for around, _ in found for loop in around]
    elements = [axis for axis in stage.axes if axis not in stage.reduction_axes]
    as_written = stage.is_scatter or (
        {loop.var for loop in path[: len(elements)]} == {axis.var for axis in elements}
        and all(leaf.bind(axis.var) == arith.add(axis.var, axis.start) for axis in elements)
    )
    if (
        leaf.stage.name != stage.name
        or before not in ([], [True])
        or any(loop.kind != "serial" or loop.storages or loop.prefetches for loop in loops)
        or not as_written
    ):
        raise Refusal(
            f"the loops of {stage.name!r} have been scheduled, and this step replaces them.",
            "take it when only the reduction's loops have been split, fused or reordered.",
        )


def _partial(
    name: str, dtype: DType, path: Path, leaf: Leaf, kept: tuple[str, ...]
) -> tuple[Stage, Stage, tuple[Expr, ...]]:
    """The partial results' starting value, their fold over the old loops, and its old point."""
    old, axes, values = leaf.stage, dict[Var, Axis](), dict[Var, Expr]()
    spans = {} if old.is_scatter else {x.var: x for x in old.axes if x.var in old.indices}
    for loop in path:
        taken = [axis.var.name for axis in axes.values()]
        var = Var(unused(f"{name}.{short_name(loop.var)}", taken))
        axes[loop.var] = replace(spans.get(loop.var, Axis(var, arith.ZERO, loop.extent)), var=var)
        values[loop.var] = arith.sub(var, axes[loop.var].start)

    def moved(expr: Expr) -> Expr:
        return substitute(expr, values)

    leaf = Leaf(old, tuple(map(moved, leaf.point)), tuple(map(moved, leaf.guard)))
    parts = [axis for var, axis in axes.items() if var.name in kept]
    left = [*parts, *(axes[var] for var in old.indices if isinstance(var, Var) and var in spans)]
    target = Buffer(name, dtype, [*(axis.stop for axis in parts), *old.target.shape])
    fold = Stage(
        name,
        target,
        (*left, *(axis for axis in axes.values() if axis not in left)),
        (*(axis.var for axis in parts), *leaf.write.indices),
        arith.cast(dtype, leaf.bind(old.value)),
        old.reducer,
        leaf.guard,
    )
    start = initializer(fold)
    if not fold.is_scatter:  # it may not cover the target
        start = replace(start, axes=tuple(left), indices=fold.indices)
    return start, fold, leaf.point

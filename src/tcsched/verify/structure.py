"""Well-formedness, which the other proofs assume, and the sizes that make a tree nonlinear."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise

from tcsched.bounds.accesses import stage_reads
from tcsched.expr.arith import unchecked
from tcsched.expr.lookup import clones_of
from tcsched.expr.nodes import Binary, Const, Expr, Var, memo
from tcsched.expr.stage import Stage
from tcsched.expr.stmt import LOOP_KINDS
from tcsched.expr.traverse import loads, walk
from tcsched.expr.tree import Item, Loop, Storage, Tree
from tcsched.support.memo import bounded_cache
from tcsched.verify.violation import Violation, Violations


def _fault(
    reason: str, loop: str | None = None, stage: str | None = None, tensor: str | None = None
) -> Violation:
    return Violation("structure", loop, stage, tensor, f"{reason}.")


def _unbound(exprs: Iterable[Expr], bound: frozenset[Var]) -> str | None:
    for expr in exprs:
        if not expr.variables <= bound:
            return min(var.name for var in expr.variables - bound)
    return None


def malformed(tree: Tree) -> Violations:
    """Each broken rule. A check assumes that those before it passed, so take only the first."""
    sizes = frozenset(tree.sizes)
    stages = clones_of(tree)
    storages: list[Storage] = []

    def visit(
        items: Iterable[Item], own: tuple[Storage, ...], loop: str | None, bound: frozenset[Var]
    ) -> Violations:
        for count, storage in enumerate(own):
            storages.append(storage)
            name = storage.buffer.name
            if any(storage.buffer == other.buffer for other in own[:count]):
                yield _fault(f"{name} is stored twice in one place", loop, tensor=name)
            if not _fits(storage):
                yield _fault(
                    f"the storage of {name} does not fit its dimensions", loop, tensor=name
                )
            if var := _unbound(storage.origin, bound) or _unbound(storage.extent, sizes):
                yield _fault(f"the storage of {name} cannot depend on {var}", loop, tensor=name)
        for item in items:
            if isinstance(item, Loop):
                if item.var in bound:
                    yield _fault(f"the name {item.name} is already in use there", item.name)
                if item.kind not in LOOP_KINDS:
                    yield _fault(f"{item.kind!r} is not a kind of loop", item.name)
                if var := _unbound([item.extent], bound):
                    reason = f"the extent of {item.name} depends on {var}, which is not around it"
                    yield _fault(reason, item.name)
                yield from visit(item.body, item.storages, item.name, bound | {item.var})
                continue
            name = item.stage.name
            if len(item.point) != len(item.stage.axes):
                yield _fault(f"{name} needs one value for each of its axes", loop, name)
            if var := _unbound(item.point + item.guard, bound):
                yield _fault(f"{name} depends on {var}, which is not around it", loop, name)

    yield from visit(tree.body, tree.storages, None, sizes)
    if var := _unbound(tree.assumptions, sizes):
        yield _fault(f"an assumption depends on {var}, which is not a size")
    for name in tree.order:
        if name not in stages:
            yield Violation("coverage", None, name, None, f"{name} never runs.", "it has no loop.")
    for name in stages.keys() - set(tree.order):
        yield _fault(f"{name} is missing from the order of the stages", stage=name)
    if len(tree.order) != len(stages):
        yield _fault("a stage is listed twice in the order of the stages")
    first = {stage.target: stage for stage, *_ in reversed([*stages.values()])}
    inputs = set(tree.inputs)
    for name, clones in stages.items():
        yield from malformed_stage(clones, sizes)
        if (target := clones[0].target) in inputs:
            yield _fault(f"{name} writes the input {target.name}", stage=name, tensor=target.name)
    for buffer in dict.fromkeys(storage.buffer for storage in storages):
        start = first.get(buffer)
        continues = start is not None and (start.reducer or buffer in stage_reads(start))
        if buffer in inputs or (continues and buffer in tree.outputs):
            reason = f"{buffer.name} starts from the caller's values, which local storage lacks"
            yield _fault(reason, tensor=buffer.name)


def malformed_stage(clones: Sequence[Stage], sizes: frozenset[Var]) -> Violations:
    for stage in clones:
        if definition(stage) != definition(clones[0]):
            yield _fault(f"two different statements are named {stage.name}", stage=stage.name)
        if reason := _stage_fault(stage, sizes):
            yield _fault(reason, stage=stage.name, tensor=stage.target.name)


def _fits(storage: Storage) -> bool:
    rank = len(storage.buffer.shape)
    dim, direction = storage.ring or (None, 1)
    return (
        len(storage.origin) == len(storage.extent) == rank
        and (dim is None or 0 <= dim < rank)
        and direction in (1, -1)
        and (not storage.layout or all(_is_nested(storage.layout, dim) for dim in range(rank)))
    )


def _is_nested(layout: Iterable[tuple[int, int]], dim: int) -> bool:
    """Whether a layout gives each position along a dimension an address of its own."""
    steps = [step for other, step in layout if other == dim]
    return steps[-1:] == [1] and all(a % b == 0 for a, b in pairwise(steps))


def definition(stage: Stage) -> tuple[object, ...]:
    """What the clones of a stage share: all but the value."""
    return stage.target, stage.axes, stage.indices, stage.reducer, stage.condition


@bounded_cache(1024)
def _stage_fault(stage: Stage, sizes: frozenset[Var]) -> str | None:
    """Why the points of a stage might not be free to run in any order."""
    name, target = stage.name, stage.target
    axes = frozenset(axis.var for axis in stage.axes)
    if len(axes - sizes) != len(stage.axes):
        return f"an axis of {name} has a name that is already in use"
    limits = [*target.shape, *[end for axis in stage.axes for end in (axis.start, axis.stop)]]
    body = [stage.value, *stage.indices, *stage.condition]
    if var := _unbound(limits, sizes) or _unbound(body, sizes | axes):
        return f"{name} cannot depend on {var}"
    if not (stage.reducer or _is_one_to_one(stage)):
        return f"{name} writes elements of {target.name} more than once"
    if is_recurrence(stage):
        return f"{name} reads elements of {target.name} that it writes at other points"
    return None


def _is_one_to_one(stage: Stage) -> bool:
    return {axis.var for axis in stage.axes} <= set(map(unchecked, stage.indices))


def is_recurrence(stage: Stage) -> bool:
    """Whether one of its points may read what another writes."""
    own = {tuple(map(unchecked, x.indices)) for x in loads(stage) if x.buffer == stage.target}
    written = tuple(map(unchecked, stage.indices))
    return bool(own) and not (own == {written} and _is_one_to_one(stage))


def _nonlinear(exprs: Iterable[Expr], storages: Iterable[Storage] = ()) -> dict[Binary, None]:
    return dict.fromkeys(
        item
        for expr in (
            *exprs,
            *(end for storage in storages for end in storage.origin + storage.extent),
        )
        for item in walk(expr)
        if isinstance(item, Binary) and item.op in "*/%" and not isinstance(item.right, Const)
    )


@memo
def _nonlinear_in(item: Item) -> dict[Binary, None]:
    if not isinstance(item, Loop):
        ends = (end for axis in item.stage.axes for end in (axis.start, axis.stop))
        return _nonlinear([*item.point, *item.guard, *item.stage.condition, *ends])
    found = _nonlinear([item.extent], item.storages)
    for inner in item.body:
        found |= _nonlinear_in(inner)
    return found


@memo
def nonlinear_in_loops(tree: Tree) -> tuple[Var, ...]:
    """A few sizes whose values make the extents, points, guards, storage and ranges affine."""
    if not (sizes := frozenset(tree.sizes)):
        return ()
    found: dict[Binary, None] = {}
    for part in (*map(_nonlinear_in, tree.body), _nonlinear((), tree.storages)):
        found |= part
    choices = []
    for item in found:
        sides = (item.left, item.right) if item.op == "*" else (item.right,)
        choices.append([side.variables for side in sides if side.variables <= sizes])
    fixed: frozenset[Var] = frozenset()
    for options in sorted(filter(None, choices), key=len):  # the forced ones first
        fixed = min((fixed | option for option in options), key=len)
    return tuple(var for var in tree.sizes if var in fixed)

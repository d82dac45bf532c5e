"""Inlining: replaces each read of a temporary with its formula.

    T(i) +=! X(i, k) where k in 0:2    ->    Y(j) = 0 + X(j + 1, 0) + X(j + 1, 1)
    Y(j) = T(j + 1)

Its witness is `InlinedFrom`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product

from tcsched.bounds.accesses import ALWAYS, guarded_loads
from tcsched.expr import arith, lookup
from tcsched.expr.derivation import InlinedFrom
from tcsched.expr.nodes import Checked, Expr, Load
from tcsched.expr.stage import Axis, Stage
from tcsched.expr.summary import reading, writing
from tcsched.expr.traverse import excess, inline, instantiate, loads, map_children
from tcsched.expr.tree import Leaf, Path, Tree, leaves
from tcsched.loopnest import edit
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Step

MAX_TERMS = 32  # of a reduction that is written out


def compute_inline(tree: Tree, producer: str) -> Tree:
    """Replaces each read of `producer` with its formula, so that it is never stored."""
    stage, stages = _formula(tree, producer)
    program = lookup.stages_of(tree)
    sources = {load.buffer for load in loads(stage.value)}
    element = Load(stage.target, stage.indices)

    def inlined(_: Path, leaf: Leaf) -> Leaf | None:
        old = leaf.stage
        if old.target == stage.target:
            return None
        if not lookup.reads(leaf, stage.target):
            return leaf
        if tree.order.index(old.name) < tree.order.index(stages[-1].name):
            raise Refusal(f"{old.name!r} reads {producer!r} before its last statement.")
        for read in (x for x in loads(old) if x.buffer == stage.target and _checks(x)):
            _check_kept(stage, map_children(read, lambda x: inline(x, element, stage.value)))
        new = inline(old, element, stage.value)
        # The verifier checks this too, but the schedulers must hear of it at this step.
        between = program[tree.order.index(stage.name) : tree.order.index(old.name)]
        changed = [s.target for s in between if s.target in sources]
        own = {load.indices for load in loads(new) if load.buffer == new.target}
        if own and (own != {new.indices} or new.reduction_axes or new.is_scatter):
            changed.append(new.target)
        if changed:
            raise Refusal(
                f"{producer!r} reads {changed[0].name!r}, which is overwritten "
                f"before {old.name!r} has finished."
            )
        if problem := excess(new.value):
            raise _must_be_stored(producer, f"the formula of {old.name!r} then {problem}.")
        return replace(leaf, stage=new)

    nests = (*writing(tree.body, stage.target), *reading(tree.body, stage.target))
    body = edit.map_nests(tree.body, nests, lambda nest: edit.map_leaves(nest, inlined))
    witness = InlinedFrom(stage.target, tuple(stages))
    return edit.witnessed(tree, edit.with_body(tree, body), witness)


def _must_be_stored(producer: str, reason: str, fix: str = "use compute_at.") -> Refusal:
    return Refusal(reason, fix, proposals=[[Step("compute_at", (producer, ...))]])


def _formula(tree: Tree, producer: str) -> tuple[Stage, list[Stage]]:
    """A temporary as one stage that means the same wherever it is read, and its own stages."""
    buffer, stages = edit.find_producer(tree, producer)
    if buffer in tree.outputs:
        raise _must_be_stored(
            producer,
            f"{producer!r} is an output, so it must be stored.",
            "compute_at gives a reader a local copy of it.",
        )
    formula = formula_of(stages)
    readers = [
        path
        for path, leaf in leaves(reading(tree.body, buffer))
        if lookup.reads(leaf, buffer) and leaf.stage.target != buffer
    ]
    for path, leaf in (x for x in leaves(writing(tree.body, buffer)) if x[1].stage in stages):
        for source in (load.buffer for load in leaf.reads if load.buffer != buffer):
            home = [loop.name for loop in path[: lookup.owner_depth(path, source)]][-1:]
            if home and not all(any(x.name in home for x in reader) for reader in readers):
                raise Refusal(
                    f"{producer!r} reads {source.name!r}, which exists only inside {home[0]!r}.",
                    f"leave out the step that put {source.name!r} there.",
                )
    return formula, stages


def formula_of(stages: Sequence[Stage]) -> Stage:
    """One stage that does what all of a tensor's do, with the terms of reductions written out."""
    first, *rest = stages
    name = first.target.name
    if any(stage.is_scatter for stage in stages):
        raise Refusal(f"{name!r} is a scatter, not one formula.")
    if first.reducer or (rest and any(s.condition or s.box != first.box for s in stages)):
        raise _must_be_stored(
            name, f"the statements of {name!r} cover different elements, so it is not one formula."
        )
    for stage in rest:
        first = replace(first, value=_after(first, stage))
    return first


def _after(before: Stage, stage: Stage) -> Expr:
    """The value of an element of `before` once `stage` has run too."""
    name = stage.target.name
    spans = [[arith.add(x.start, n) for n in range(_length(x))] for x in stage.reduction_axes]
    if math.prod(map(len, spans)) > MAX_TERMS:
        raise _must_be_stored(
            name,
            f"{name!r} is a reduction that may have more than {MAX_TERMS} terms, not one formula.",
        )
    own = Load(stage.target, before.indices)
    value = instantiate(stage.value, stage.indices, before.indices)
    value = inline(value, own, before.value)
    if reducer := stage.reducer:
        variables = tuple(axis.var for axis in stage.reduction_axes)
        terms = [instantiate(value, variables, at) for at in product(*spans)]
        signs_zero = reducer == "+" and value.dtype.is_float  # 0.0 + -0.0 is 0.0
        if not terms or signs_zero or before.value != arith.neutral(reducer, value.dtype):
            terms.insert(0, before.value)
        value = reduce(partial(arith.binary, reducer), terms)
    if problem := excess(value):
        raise _must_be_stored(name, f"the formula of {name!r} then {problem}.")
    return value


def _length(axis: Axis) -> int:
    known = arith.constant(axis.extent)
    return MAX_TERMS + 1 if known is None else min(known, MAX_TERMS + 1)


def _check_kept(stage: Stage, read: Load) -> None:
    """The subscripts of `read` that are checked must still be in the formula."""
    if lost := _checks(read) - _checks(instantiate(stage.value, stage.indices, read.indices)):
        raise _must_be_stored(
            read.buffer.name,
            f"a subscript of {min(check.tensor for check in lost)!r} would no longer be checked.",
        )


def _checks(expr: Expr) -> set[Checked]:
    """The checks that `expr` always makes, and that no simplification takes out."""
    return {
        atom
        for load, cases in guarded_loads([expr]).items()
        if cases == ALWAYS
        for index in load.indices
        for atom in arith.terms_of(index)[0]
        if isinstance(atom, Checked)
    }

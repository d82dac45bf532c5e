"""The one proof that a tree computes its program.

It has two halves. `rewrites` proves that the tree's stages compute what the program's do, and
`rules` that the loops compute what those stages do when each runs whole, in order.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

from tcsched.bounds.effort import metered, spend
from tcsched.bounds.linear import SIZE, Form, NotAffine, named, row
from tcsched.bounds.system import smallest
from tcsched.expr import arith
from tcsched.expr.derivation import Derivation, Rewrite, Stages, specification
from tcsched.expr.lookup import clones_of
from tcsched.expr.nodes import Var, memo
from tcsched.expr.stage import Program
from tcsched.expr.traverse import specialize
from tcsched.expr.tree import Tree
from tcsched.verify.queries import facts_of
from tcsched.verify.rewrites import RewriteProof, changes, is_needed, term_tree, wrong_rewrite
from tcsched.verify.rules import LoopProof
from tcsched.verify.structure import malformed, nonlinear_in_loops
from tcsched.verify.violation import Violation, Violations

Sizes = tuple[tuple[Var, int], ...] | None

# Small sizes give the clearest examples; the larger ones are past the usual split factors.
_SAMPLES = (2, 37)


def verify(tree: Tree, sizes: Mapping[Var, int] | None = None) -> Violation | None:
    """The first reason why `tree` is wrong or cannot be proved right; None if it is right.

    The proof holds for all values of the sizes that `sizes` does not give. But without `sizes`,
    only a few values of `nonlinear_sizes(tree)` are tried, and the proof is not complete until
    it is repeated with their real values. A proof that is given up raises TooHard.
    """
    try:
        return _violation(tree, tree.derivation, None if sizes is None else tuple(sizes.items()))
    except NotAffine as error:
        reason = f"'{error.args[0]}' is not affine in the loops, so nothing can be proved about it."
        return Violation("unsupported", None, None, None, reason)


@metered
def _violation(tree: Tree, _: Derivation, sizes: Sizes) -> Violation | None:
    """The derivation is part of the question, and the equality of trees ignores it."""
    return next(chain(_loop_violations(tree, sizes), _stage_violations(tree, sizes)), None)


@memo
def nonlinear_sizes(tree: Tree) -> tuple[Var, ...]:
    """The sizes whose values the proof needs, since it is not affine in them."""
    program, rewrites = tree.derivation
    parts = [term_tree(program, rewrite) for rewrite in rewrites] if tree.sizes else []
    needed = {var for part in (tree, *parts) if part for var in nonlinear_in_loops(part)}
    return tuple(var for var in tree.sizes if var in needed)


def _loop_violations(tree: Tree, sizes: Sizes) -> Violations:
    yield from malformed(tree)
    nonlinear, given = nonlinear_in_loops(tree), dict(sizes or ())
    if sizes is not None and (missing := [var.name for var in nonlinear if var not in given]):
        reason = f"the loops are not affine until {', '.join(missing)} is known."
        yield Violation("unsupported", None, None, None, reason)
    spend(200 * len(tree.order))
    for case in _samples(tree, nonlinear) if sizes is None else [given]:
        fixed = {var: case[var] for var in tree.sizes if var in case}
        known = replace(specialize(tree, fixed), sizes=tree.sizes) if fixed else tree
        yield from LoopProof(known, fixed).violations()


def _stage_violations(tree: Tree, sizes: Sizes) -> Violations:
    program, rewrites = tree.derivation
    wanted = (program.inputs, program.outputs, *specification(program)[:2])
    if (tree.inputs, tree.outputs, tree.sizes, tree.assumptions) != wanted:
        yield wrong_rewrite("the inputs, outputs, sizes or assumptions are not the program's")
    previous = None
    for rewrite in rewrites:
        if fault := _rewrite_violation(program, previous, rewrite, sizes):
            yield fault
        previous = rewrite
    yield from changes(program, _stages_after(program, previous), clones_of(tree))


@metered
def _rewrite_violation(
    program: Program, previous: Rewrite | None, rewrite: Rewrite, sizes: Sizes
) -> Violation | None:
    """Each later step inherits a rewrite, and so pays only for this look-up."""
    earlier = changes(program, _stages_after(program, previous), rewrite.before)
    if fault := next(chain(earlier, RewriteProof(program, rewrite).violations()), None):
        return fault
    terms = term_tree(program, rewrite)
    if terms and (fault := next(_loop_violations(terms, sizes), None)):
        if fault.kind == "coverage" and not is_needed(program, rewrite.before, fault.tensor or ""):
            return None  # the loops of an unused reduction may have left terms out already
        reason = f"the parts of {terms.order[0]} would not take each of its terms exactly once"
        return wrong_rewrite(reason, fault.example or fault.reason)
    return None


def _stages_after(program: Program, rewrite: Rewrite | None) -> Stages:
    if rewrite:
        return rewrite.after
    pairs = zip(specification(program).stages, program.stages, strict=True)
    return {simplified.name: (simplified, written) for simplified, written in pairs}


def _samples(tree: Tree, nonlinear: tuple[Var, ...]) -> Iterator[Mapping[Var, int]]:
    """Values for the nonlinear sizes that meet the assumptions."""
    if not nonlinear:
        yield {}
        return
    names = [named(SIZE, var) for var in nonlinear]
    for least in _SAMPLES:
        system = facts_of(tree.assumptions)
        for count, name in enumerate(names):
            larger = system.given(row(Form(((name, 1),), -least - count % 2)))
            system = larger if larger.possible else system
        if system.possible:
            model = smallest(system, names)
            case = {var: model.get(name, 0) for var, name in zip(nonlinear, names, strict=True)}
            if all(specialize(test, case) != arith.FALSE for test in tree.assumptions):
                yield case  # the solver knows nothing of assumptions that are not affine

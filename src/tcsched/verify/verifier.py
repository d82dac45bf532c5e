"""The one proof that a tree means what its stages mean when run whole, one by one, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tcsched.bounds.effort import TooHard, check_effort
from tcsched.bounds.linear import SIZE, Form, NotAffine, named, row
from tcsched.bounds.system import smallest
from tcsched.expr import arith
from tcsched.expr.nodes import Var
from tcsched.expr.traverse import specialize
from tcsched.expr.tree import Tree
from tcsched.verify.queries import facts_of
from tcsched.verify.rules import LoopProof
from tcsched.verify.structure import malformed, nonlinear_sizes
from tcsched.verify.violation import Violation

__all__ = ["Violation", "nonlinear_sizes", "verify"]

# Small sizes give the clearest examples; the larger ones are past the usual split factors.
_SAMPLES = (2, 37)


def verify(tree: Tree, sizes: Mapping[Var, int] | None = None) -> Violation | None:
    """The first reason why `tree` is wrong or cannot be proved right; None if it is right.

    The proof holds for all values of the sizes that `sizes` does not give. But without `sizes`,
    only a few values of `nonlinear_sizes(tree)` are tried, and the proof is not complete until
    it is repeated with their real values.
    """
    if (fault := next(malformed(tree), None)) is not None:
        return fault
    nonlinear = nonlinear_sizes(tree)
    if sizes is not None and (missing := [var.name for var in nonlinear if var not in sizes]):
        reason = f"the loops are not affine until {', '.join(missing)} is known."
        return Violation("unsupported", None, None, None, reason)
    try:
        check_effort()
        for case in _samples(tree, nonlinear) if sizes is None else [sizes]:
            fixed = {var: case[var] for var in tree.sizes if var in case}
            known = replace(specialize(tree, fixed), sizes=tree.sizes) if fixed else tree
            if (fault := next(LoopProof(known, fixed).violations(), None)) is not None:
                return fault
    except NotAffine as error:
        reason = f"'{error.args[0]}' is not affine in the loops, so nothing can be proved about it."
        return Violation("unsupported", None, None, None, reason)
    except TooHard:
        return Violation("effort", None, None, None, "the proof takes too long.")
    return None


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

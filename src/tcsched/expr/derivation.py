"""How a tree's stages came from its program: plain data, which the verifier checks.

A primitive that rewrites stages records a witness, which says how to compare the stages before
and after it. A witness is only a hint. With a wrong one the comparison fails.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Var, memo
from tcsched.expr.stage import Program, Stage

# The stages in order, by name. Leaves of one stage may differ, so each has one or more clones.
Stages = Mapping[str, tuple[Stage, ...]]


class CopyOf(NamedTuple):
    """The new tensor `copy` holds a formula, which its readers had in place of reading it."""

    copy: Buffer


class InlinedFrom(NamedTuple):
    """`tensor` is gone, and its readers have the formula of its `stages`."""

    tensor: Buffer
    stages: tuple[Stage, ...]


class LocalOf(NamedTuple):
    """The new tensor `local` stands in for `tensor` in some stages.

    New stages either copy it to `tensor` afterwards, or repeat in it each write of `tensor`.
    """

    local: Buffer
    tensor: Buffer


class PartsOf(NamedTuple):
    """New reductions share the terms of `stage`.

    `points` gives each by name, with the point of `stage` in terms of its own axes.
    """

    stage: str
    points: tuple[tuple[str, tuple[Expr, ...]], ...]


Witness = CopyOf | InlinedFrom | LocalOf | PartsOf


@dataclass(frozen=True, eq=False)  # by identity, so that finding its proof in a cache is quick
class Rewrite:
    witness: Witness
    before: Stages
    after: Stages


class Derivation(NamedTuple):
    program: Program
    rewrites: tuple[Rewrite, ...] = ()


class Specification(NamedTuple):
    """A program's sizes, what every call guarantees of them, and its simplified stages."""

    sizes: tuple[Var, ...]
    assumptions: tuple[Expr, ...]
    stages: tuple[Stage, ...]


@memo
def specification(program: Program) -> Specification:
    sizes = program.sizes
    counts: list[Expr] = [*sizes, *(extent for x in program.inputs for extent in x.shape)]
    for stage in program.stages:
        counts += [*stage.target.shape, *(axis.extent for axis in stage.axes)]
    conditions = dict.fromkeys(map(arith.nonnegative, counts))
    assumptions = tuple(condition for condition in conditions if condition != arith.TRUE)
    facts = Facts(assumptions)
    stages = tuple(simplified(stage, facts) for stage in program.stages)
    return Specification(sizes, assumptions, stages)


def simplified(stage: Stage, facts: Facts) -> Stage:
    facts = facts.over(stage.axes)
    indices = tuple(map(facts.simplify, stage.indices))
    return replace(stage, indices=indices, value=facts.simplify(stage.value))

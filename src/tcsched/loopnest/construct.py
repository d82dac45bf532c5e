"""The unscheduled tree of a program: one loop nest for each statement."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stage import Axis, Program, Role, Stage
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Item, Leaf, Loop, Tree
from tcsched.support.memo import count_program


def unscheduled(program: Program) -> Tree:
    count_program()
    assumptions = _assumptions(program)
    facts = Facts(assumptions)
    stages = [_simplified(stage, facts) for stage in program.stages]
    body: list[Item] = []
    for before, stage in zip([None, *stages], stages, strict=False):
        point = tuple(arith.add(axis.var, axis.start) for axis in stage.axes)
        leaf = Leaf(stage, point)
        leaf = replace(leaf, guard=tuple(map(leaf.bind, stage.condition)))
        if before is not None and _starts(before, stage):
            rank = len(stage.indices)
            inner = (Leaf(before, point[:rank]), *_nest(stage.axes[rank:], (leaf,)))
            body[-1:] = _nest(stage.axes[:rank], inner)
        else:
            body += _nest(stage.axes, (leaf,))
    order = tuple(stage.name for stage in stages)
    tree = Tree(program.inputs, program.outputs, program.sizes, assumptions, order, tuple(body))
    stores = (stage for stage in stages if stage.role in (Role.CHECK, Role.ADD))
    stand_ins = {read.buffer.name: x.parent for x in stores for read in loads(x.value)}
    return replace(tree, stand_ins=tuple(stand_ins.items()))


def _nest(axes: Iterable[Axis], body: tuple[Item, ...]) -> tuple[Item, ...]:
    for axis in reversed(list(axes)):
        body = (Loop(axis.var, axis.extent, body),)
    return body


def _starts(first: Stage, stage: Stage) -> bool:
    """Whether `first` gives the starting value to exactly the elements that `stage` folds into."""
    left = stage.axes[: len(stage.indices)]
    return (
        first.starts(stage.name)
        and stage.indices == tuple(axis.var for axis in left)
        and [(a.start, a.stop) for a in left] == [(a.start, a.stop) for a in first.axes]
    )


def _simplified(stage: Stage, facts: Facts) -> Stage:
    for axis in stage.axes:
        facts = facts.within(axis.var, axis.start, axis.stop)
    indices = tuple(map(facts.simplify, stage.indices))
    return replace(stage, indices=indices, value=facts.simplify(stage.value))


def _assumptions(program: Program) -> tuple[Expr, ...]:
    counts: list[Expr | Var] = [*program.sizes]
    counts += [extent for buffer in program.inputs for extent in buffer.shape]
    for stage in program.stages:
        counts += [*stage.target.shape, *(axis.extent for axis in stage.axes)]
    conditions = dict.fromkeys(map(arith.nonnegative, counts))
    return tuple(condition for condition in conditions if condition != arith.TRUE)

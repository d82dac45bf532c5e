"""The unscheduled tree of a program: one loop nest for each statement."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tcsched.expr import arith
from tcsched.expr.derivation import Derivation, specification
from tcsched.expr.stage import Axis, Program, Role, Stage
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Item, Leaf, Loop, Tree
from tcsched.support.memo import count_program


def unscheduled(program: Program) -> Tree:
    count_program()
    sizes, assumptions, stages = specification(program)
    order = tuple(stage.name for stage in stages)
    signature = program.inputs, program.outputs, sizes, assumptions
    tree = Tree(Derivation(program), *signature, order, loop_nests(stages))
    stores = (stage for stage in stages if stage.role in (Role.CHECK, Role.ADD))
    stand_ins = {read.buffer.name: x.parent for x in stores for read in loads(x.value)}
    return replace(tree, stand_ins=tuple(stand_ins.items()))


def loop_nests(stages: Sequence[Stage]) -> tuple[Item, ...]:
    """A reduction shares the loops over its elements with its starting value, if it can."""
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
    return tuple(body)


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

"""Finds the subscripts of a program that can leave their buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tcsched.bounds.accesses import ALWAYS, stage_reads
from tcsched.bounds.effort import TooHard
from tcsched.bounds.linear import (
    SIZE,
    Form,
    NotAffine,
    Scope,
    all_hold,
    combine,
    either,
    equal,
    form_of,
    minus,
    nonnegative,
    variable,
)
from tcsched.bounds.system import System
from tcsched.expr.nodes import Checked, Expr, Load, Var
from tcsched.expr.stage import Program, Stage
from tcsched.expr.traverse import specialize
from tcsched.verify.domains import domain_of, ranges
from tcsched.verify.queries import facts_of
from tcsched.verify.violation import Example, value_of


def out_of_bounds(
    program: Program, assumptions: Sequence[Expr], sizes: Mapping[Var, int] | None = None
) -> str | None:
    """How a subscript that is not `Checked` can leave its buffer; None if none can.

    The answer covers all values that meet `assumptions` of the sizes that `sizes` does not give.
    A subscript that cannot be judged is reported too.
    """
    symbols = program.sizes
    fixed = {var: sizes[var] for var in symbols if var in sizes} if sizes else {}
    if fixed:
        program = specialize(program, fixed)
        assumptions = [specialize(test, fixed) for test in assumptions]
    facts = facts_of(tuple(assumptions))
    for stage in program.stages:
        for load, verb, system, scope in _accesses(stage, facts):
            name = load.buffer.name
            for dim, (index, extent) in enumerate(
                zip(load.indices, load.buffer.shape, strict=True)
            ):
                if isinstance(index, Checked):
                    continue
                try:
                    if escape := _escape(system, index, extent, scope):
                        example = Example(escape[0], facts, symbols, fixed, [])
                        at = _farthest(*escape, example)
                        size = value_of(form_of(extent, {}), example.model)
                        text = f"{name!r} is {verb} at {at} but dimension {dim} has extent {size}"
                        return f"{text} (with {example.sizes})" if example.sizes else text
                except (NotAffine, TooHard):
                    return f"{name!r} is {verb} at {index}, which may lie outside dimension {dim}"
    return None


def _accesses(stage: Stage, facts: System) -> Iterator[tuple[Load, str, System, Scope]]:
    domain = domain_of(stage)
    scope = domain.scope
    inside = ranges(domain, map(variable, scope.values()))
    points = facts.given(inside + all_hold(stage.condition, scope, loose=True))
    reads = [(*read, "read") for loads in stage_reads(stage).values() for read in loads.items()]
    for load, cases, verb in [*reads, (Load(stage.target, stage.indices), ALWAYS, "written")]:
        taken = either(all_hold(case, scope, loose=True) for case in cases)
        yield load, verb, points.given(taken), scope


def _escape(
    system: System, index: Expr, extent: Expr, scope: Scope
) -> tuple[System, Form, int] | None:
    """Where a subscript is outside its dimension, the subscript, and its direction."""
    try:
        form = form_of(index, scope)
    except NotAffine:
        if system.possible:
            raise
        return None
    for excess, sign in ((minus(form, form_of(extent, {})), 1), (minus(Form((), -1), form), -1)):
        if (outside := system.given(nonnegative(excess))).possible:
            return outside, form, sign
    return None


def _farthest(system: System, form: Form, sign: int, example: Example) -> int:
    """The subscript's extreme value at the example's sizes."""
    for name, size in example.model.items():
        if name[0] == SIZE:
            system = system.given(equal(variable(name), Form((), size)))
    best, step = value_of(form, example.model), 1
    while step:
        if system.given(nonnegative(combine([(form, sign)], -sign * best - step))).possible:
            best, step = best + sign * step, step * 2
        else:
            step //= 2
    return best

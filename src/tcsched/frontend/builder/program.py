"""Gathers the builder's tensors into a `Program`, and makes the checks that need all of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tcsched.errors import SourceError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.limits import MAX_AXES, MAX_ELEMENTS
from tcsched.expr.nodes import Affine, Binary, Buffer, Cast, Const, Expr, Load, Node, Select, Var
from tcsched.expr.stage import Program, Stage, initializer, owner_name
from tcsched.expr.traverse import excess, map_children, walk
from tcsched.expr.types import INDEX, INT64
from tcsched.frontend.builder.compute import TensorHandle, TensorRead, check_name
from tcsched.frontend.widening import widened


def _provable(index: Expr, axes: frozenset[Var]) -> bool:
    """Whether isl can decide, given the sizes, that `index` stays in bounds."""
    for part in walk(index):
        match part:
            case Load() | Select() | Cast():
                return False
            case Binary("*", left, right) if left.variables & axes and right.variables & axes:
                return False
            case Binary("/" | "%", _, right) if right.variables & axes:
                return False
    return True


def _with_checks(value: Expr, axes: frozenset[Var]) -> Expr:
    """Wraps in `Checked` each subscript that cannot be proved before the kernel runs."""
    done: dict[tuple[int, bool], Any] = {}

    def visit(item: Node, guarded: bool = False) -> Any:
        if (id(item), guarded) in done:
            return done[id(item), guarded]
        new: Node
        match item:
            case Load(buffer, indices):
                checked = []
                for index, extent in zip(indices, buffer.shape, strict=True):
                    safe = not guarded and _provable(index, axes)
                    index = visit(index, guarded)
                    checked.append(index if safe else arith.checked(index, extent, buffer.name))
                new = Load(buffer, tuple(checked))
            case Select(condition, then, otherwise):
                new = Select(visit(condition, guarded), visit(then, True), visit(otherwise, True))
            case Binary("&&" | "||" as op, left, right):
                new = Binary(op, visit(left, guarded), visit(right, True))
            case _:
                new = map_children(item, partial(visit, guarded=guarded))
        return done.setdefault((id(item), guarded), new)

    found: Expr = visit(value)
    return found


def _checked(stage: Stage) -> Stage:
    value = _with_checks(stage.value, frozenset(axis.var for axis in stage.axes))
    if problem := excess(value):
        raise SourceError(f"with its checks of subscripts, {stage.name!r} {problem}")
    return replace(stage, value=value)


def _check_extents(name: str, extents: Sequence[Expr]) -> None:
    if len(extents) > MAX_AXES:
        raise SourceError(f"{name!r} has {len(extents)} dimensions; the limit is {MAX_AXES}")
    if math.prod(arith.constant(extent) or 1 for extent in extents) > MAX_ELEMENTS:
        raise SourceError(f"too many elements in {name!r}: the limit is {MAX_ELEMENTS}")


def _check_overflow(stage: Stage) -> None:
    """The simplifier takes index arithmetic to be exact, so it must stay within int64."""
    facts = Facts().over(stage.axes)
    for item in reversed([*walk(stage)]):  # the parts of an index come before it
        if isinstance(item, Affine | Binary | Const) and item.dtype is INDEX:
            terms, offset = arith.terms_of(item)
            fits = all(map(INT64.holds, (offset, *terms.values())))
            ends = (facts.lower(item), facts.upper(item)) if fits else ()
            if not fits or not all(INT64.holds(end) for end in ends if isinstance(end, int)):
                raise SourceError(
                    f"index arithmetic in {stage.name!r} can overflow 64 bits; "
                    "cast an operand to int64 to make it wrap"
                )


def _in_order(outputs: Sequence[TensorHandle]) -> list[TensorHandle]:
    """The outputs and all that they read, producers first."""
    done: dict[TensorHandle, None] = {}
    stack = list(reversed(outputs))
    while stack:
        reads = (item for item in walk(stack[-1].stage.value) if isinstance(item, TensorRead))
        waiting = [read.source for read in reads if read.source not in done]
        if waiting:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def program_of(given: Sequence[TensorHandle] | TensorHandle) -> Program:
    """The program that computes these tensors. Its inputs are in order of first use."""
    outputs = given if isinstance(given, Sequence) else [given]
    if not outputs or not all(isinstance(output, TensorHandle) for output in outputs):
        raise SourceError("a LoopNest takes one or more results of Compute or Reduce")
    if len(set(outputs)) < len(outputs):
        raise SourceError("a tensor is listed twice among the outputs")
    tensors = _in_order(outputs)
    inputs: dict[Buffer, None] = {}
    sizes: set[Var] = set()
    stages = []
    for tensor in tensors:
        stage = tensor.stage
        axes = frozenset(axis.var for axis in stage.axes)
        for item in walk(stage):
            if type(item) is Load:
                inputs[item.buffer] = None
            elif isinstance(item, Var) and item not in axes:
                sizes.add(item)
        if any(isinstance(item, Load) for axis in stage.axes for item in walk(axis)):
            raise SourceError(f"the extents of {stage.name!r} may not read a tensor")
        _check_extents(stage.name, stage.target.shape)
        _check_overflow(stage)
        stages += [initializer(stage), stage] if stage.reducer else [stage]
    for buffer in inputs:
        _check_extents(buffer.name, buffer.shape)
    seen = set()
    everything: list[Buffer | TensorHandle | Var] = [*inputs, *tensors, *sizes]
    for named in everything:
        if isinstance(named, Var) and owner_name(named):
            raise SourceError(f"the index {named.name!r} is used outside its own tensor")
        check_name(named.name)
        if named.name in seen:
            raise SourceError(f"{named.name!r} is already defined")
        seen.add(named.name)
    program = Program(tuple(inputs), tuple(output.node for output in outputs), tuple(stages))
    program, limits = widened(program, MAX_ELEMENTS, lambda name: "give it dtype='int64'")
    return replace(program, stages=tuple(map(_checked, program.stages)), guard=limits or None)

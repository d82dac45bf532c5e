"""`Compute` and `Reduce`: stages written as Python functions."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tcsched.errors import SourceError
from tcsched.expr import arith, sugar
from tcsched.expr.facts import Facts
from tcsched.expr.limits import MAX_AXES, MAX_ELEMENTS
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Node,
    Select,
    Var,
    node,
)
from tcsched.expr.stage import Axis, Program, Stage, conversion, initializer
from tcsched.expr.traverse import excess, loads, map_children, walk
from tcsched.expr.types import BOOL, FLOAT32, INDEX, INT32, INT64, DType, arithmetic_type, as_dtype
from tcsched.frontend.builder import quotients
from tcsched.frontend.builder.equality import symbolic_equality
from tcsched.frontend.widening import LimitedProgram, widened


@dataclass(frozen=True)
class Reducer:
    """How `Reduce` combines values: `Sum`, `Product`, `Max` or `Min`."""

    op: str


Sum, Product, Max, Min = Reducer("+"), Reducer("*"), Reducer("max"), Reducer("min")


class Tensor:
    """The result of `Compute` or `Reduce`. `tensor[i, j]` reads an element."""

    def __init__(self, stage: Stage, quotient: quotients.Quotient | None = None) -> None:
        self._stage, self._quotient_held = stage, quotient

    @property
    def buffer(self) -> Buffer:
        return self._stage.target

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.buffer.shape

    def __getitem__(self, subscripts: Any) -> Expr:
        read = arith.widen(_Read(self.buffer, self.buffer.subscripts(subscripts), self))
        return quotients.marked(read, self._quotient_held)

    def __iter__(self) -> Iterator[Expr]:
        return iter(self.buffer)

    def __repr__(self) -> str:
        return f"<Tensor {self.buffer}>"


@node
class _Read(Load):
    """A read that remembers the tensor, so that a program can be gathered from its outputs."""

    source: Tensor


def Compute(
    name: str, shape: Sequence[Expr | int], body: Callable[..., Any], *, dtype: Any = None
) -> Tensor:
    """The tensor whose element at (i, j, ...) is `body(i, j, ...)`.

    Its loops take the names of the function's parameters. Its type is that of the body, unless
    `dtype` names a wider one, or "half" or "bfloat16", to which a float is rounded.
    """
    return _define(name, shape, (), body, None, dtype)


def Reduce(
    name: str,
    shape: Sequence[Expr | int],
    reducer: Reducer,
    body: Callable[..., Any],
    over: Sequence[Expr | int],
    *,
    dtype: Any = None,
) -> Tensor:
    """Like `Compute`, but `body` takes one more index for each extent in `over`, and is reduced
    over those. A 16-bit result is reduced in the float tensor `<name>_float`, then rounded."""
    if not isinstance(reducer, Reducer):
        raise SourceError(f"the reducer of {name!r} must be tc.Sum, tc.Product, tc.Max or tc.Min")
    if dtype is None or not as_dtype(dtype).is_short_float:
        return _define(name, shape, over, body, reducer.op, dtype)
    _check_name(name)
    wide = _define(f"{name}_float", shape, over, body, reducer.op, FLOAT32)
    stage = conversion(name, Buffer(name, dtype, wide.shape), wide.buffer, wide._stage)
    return Tensor(replace(stage, value=arith.cast(stage.target.dtype, wide[stage.indices])))


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise SourceError(f"{name!r} cannot be a name: use letters, digits and underscores")


def _axis_names(name: str, body: Callable[..., Any], count: int) -> list[str]:
    if not callable(body):
        raise SourceError(f"the body of {name!r} must be a function of its indices")
    try:
        signature = inspect.signature(body)
    except ValueError:
        raise SourceError(f"the body of {name!r} has no signature; wrap it in a lambda") from None
    try:
        bound = signature.bind(*range(count))
    except TypeError:
        raise SourceError(f"{name!r} has {count} axes but its function takes {signature}") from None
    names = []
    for parameter, value in bound.arguments.items():
        names += [f"{parameter}{n}" for n in value] if isinstance(value, tuple) else [parameter]
    if len(set(names)) < len(names):
        raise SourceError(f"two axes of {name!r} would have one name: {', '.join(names)}")
    return names


def _define(
    name: str,
    shape: Sequence[Expr | int],
    over: Sequence[Expr | int],
    body: Callable[..., Any],
    reducer: str | None,
    declared: Any,
) -> Tensor:
    _check_name(name)
    shape = Buffer(name, INT32, shape).shape
    extents = shape + Buffer(name, INT32, over).shape
    if len(extents) > MAX_AXES:
        raise SourceError(f"{name!r} has {len(extents)} axes; the limit is {MAX_AXES}")
    for extent in extents:
        if problem := excess(extent):
            raise SourceError(f"an extent of {name!r} {problem}")
    labels = _axis_names(name, body, len(extents))
    axes = tuple(
        Axis(Var(f"{name}.{label}"), arith.ZERO, extent)
        for label, extent in zip(labels, extents, strict=True)
    )
    try:
        with symbolic_equality():
            result = body(*(axis.var for axis in axes))
    except TypeError as error:
        if "does not support ufuncs" not in str(error):
            raise
        raise SourceError(f"the body of {name!r} calls a NumPy function; use tc.math") from error
    if declared is None:
        value = sugar.as_expr(result, INT32)
        quotients.require_intended(result, name, value.dtype)
    else:
        value = sugar.stored(result, Buffer(name, declared, shape))
    if problem := excess(value):
        raise SourceError(f"the body of {name!r} {problem}")
    dtype = INT32 if value.dtype is INDEX else value.dtype
    if reducer in ("+", "*") and (declared is None or dtype is BOOL):
        dtype = arithmetic_type(dtype)
    indices = tuple(axis.var for axis in axes[: len(shape)])
    target = Buffer(name, dtype, shape)
    stage = Stage(name, target, axes, indices, arith.cast(dtype, value), reducer)
    has_data = any(
        not (read.source._quotient_held if isinstance(read, _Read) else quotients.is_scalar(read))
        for read in loads(value)
    )
    return Tensor(stage, None if has_data else quotients.of(result))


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
    ranges = [x for a in stage.axes for x in (arith.nonnegative(a.var), arith.less(a.var, a.stop))]
    facts = Facts(ranges)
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


def _in_order(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs and all that they read, producers first."""
    done: dict[Tensor, None] = {}
    stack = list(reversed(outputs))
    while stack:
        reads = (item for item in walk(stack[-1]._stage.value) if isinstance(item, _Read))
        waiting = [read.source for read in reads if read.source not in done]
        if waiting:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def program_of(outputs: Sequence[Tensor]) -> Program:
    """The program that computes `outputs`. Its inputs are in order of first use."""
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise SourceError("a LoopNest takes one or more results of Compute or Reduce")
    if len(set(outputs)) < len(outputs):
        raise SourceError("a tensor is listed twice among the outputs")
    tensors = _in_order(outputs)
    inputs: dict[Buffer, None] = {}
    sizes: set[Var] = set()
    stages = []
    for tensor in tensors:
        stage = tensor._stage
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
    everything: list[Buffer | Tensor | Var] = [*inputs, *tensors, *sizes]
    for named in everything:
        if isinstance(named, Var) and "." in str(named.name):
            raise SourceError(f"the index {named.name!r} is used outside its own tensor")
        _check_name(named.name)
        if named.name in seen:
            raise SourceError(f"{named.name!r} is already defined")
        seen.add(named.name)
    program = Program(tuple(inputs), tuple(output.buffer for output in outputs), tuple(stages))
    program, limits = widened(program, MAX_ELEMENTS, lambda name: "give it dtype='int64'")
    program = replace(program, stages=tuple([_checked(stage) for stage in program.stages]))
    fields: tuple[Any, ...] = (*program.fields(), limits)
    return LimitedProgram(*fields) if limits else program

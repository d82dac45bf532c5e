"""Integer widening: sums of small integers do not wrap, and 64-bit targets get 64-bit arithmetic.

    int32 s;                            int64 s_int64;
    s += int32(X[i])           ->       s_int64 += int64(X[i])
                                        s = int32(checked(s_int64))

A tensor or an operation gets 64 bits only if the sizes and types leave room for an overflow. A
result keeps its type: it is computed in a wide temporary, whose stages have the result's names,
and checked as it is stored.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from tcsched.errors import ArgumentError
from tcsched.expr import arith, intervals
from tcsched.expr.facts import Facts
from tcsched.expr.intervals import Interval, hull
from tcsched.expr.limits import MAX_ELEMENTS
from tcsched.expr.nodes import Binary, Buffer, Cast, Const, Expr, Load, Node, Var
from tcsched.expr.reducers import IDEMPOTENT
from tcsched.expr.sizes import index_value
from tcsched.expr.stage import Program, Role, Stage, conversion_for, initializer, stage_name, unused
from tcsched.expr.traverse import loads, rewrite, walk
from tcsched.expr.types import INDEX, INT32, INT64, DType
from tcsched.frontend import casts
from tcsched.frontend.magnitudes import (
    Bounded,
    Formulas,
    Lineage,
    fits,
    is_narrow,
    limits_of,
    lineage_of,
    wrapped,
)

_BYTE_PRODUCT = 255 * 255


class TermLimit(NamedTuple):
    """A sum into `tensor` stays in int32 on the condition that it has at most `most` terms."""

    tensor: str
    terms: Expr
    most: int

    @property
    def condition(self) -> Expr:
        return arith.at_least(self.most, self.terms)

    def holds(self, sizes: Mapping[Var, int]) -> bool:
        return index_value(self.terms, sizes) <= self.most


class TermLimits(tuple[TermLimit, ...]):
    """The `SizeGuard` of a builder's program, which cannot be compiled again for other sizes."""

    __slots__ = ()
    greatest = MAX_ELEMENTS

    @property
    def conditions(self) -> tuple[Expr, ...]:
        return tuple([limit.condition for limit in self])

    def __call__(self, sizes: Mapping[Var, int]) -> None:
        for limit in self:
            if not limit.holds(sizes):
                raise ArgumentError(
                    f"{limit.tensor!r} sums more than {limit.most} products, which could overflow "
                    "int32; give it dtype='int64', or constant extents"
                )


def widened(
    program: Program, greatest: int, advice: Callable[[str], str]
) -> tuple[Program, TermLimits]:
    """The program, and the limits that it assumes. No symbolic size is more than `greatest`.

    `advice` says how to give a result, by its name, 64 bits.
    """
    if not any(map(_may_change, program.stages)):
        return casts.resolved(program), TermLimits()
    done = _Widening(program, greatest, advice, frozenset())
    if done.overflowing:  # their earlier stages must store 64 bits too
        done = _Widening(program, greatest, advice, frozenset(done.overflowing))
    return casts.resolved(replace(program, stages=tuple(done.stages))), TermLimits(done.limits)


def with_stand_ins(program: Program, named: Container[str]) -> Program:
    """Adds the temporary `C_int64` and the statement `C#check` wherever either is `named`.

    A schedule that was made for larger sizes names them, though at these sizes C cannot overflow.
    """
    for result in program.outputs:
        wide, check = f"{result.name}_int64", stage_name(result.name, Role.CHECK)
        if is_narrow(result.dtype) and (wide in named or check in named):
            taken = {x.name for stage in program.stages for x in (stage, stage.target)}
            taken |= {x.name for x in program.inputs}
            is_reduced = any(x.reducer and x.target == result for x in program.stages)
            if is_reduced and taken.isdisjoint((wide, check)):
                stages = _through(Buffer(wide, INT64, result.shape), result, program)
                program = replace(program, stages=tuple(stages))
    return program


def _through(wide: Buffer, result: Buffer, program: Program) -> Iterator[Stage]:
    """The stages, with `result` computed in `wide` and then converted."""

    def read(item: Node) -> Node:
        if isinstance(item, Load) and item.buffer == result:
            return arith.cast(result.dtype, Load(wide, item.indices))
        return item

    own = [place for place, stage in enumerate(program.stages) if stage.target == result]
    for place, stage in enumerate(program.stages):
        if place == own[0] and result in program.accumulated:
            yield conversion_for(result.name, Role.START, wide, result, stage)
        made = rewrite(stage, read) if place <= own[-1] else stage
        if place in own:
            made = replace(made, target=wide, value=arith.cast(INT64, made.value))
        yield made
        if place == own[-1]:
            yield conversion_for(result.name, Role.CHECK, result, wide, stage)


def _may_change(stage: Stage) -> bool:
    if stage.target.dtype.bits == 64:
        return any(isinstance(x, Cast) and is_narrow(x.value.dtype) for x in walk(stage.value))
    return stage.reducer == "+" and _term(stage) is not None


def _term(stage: Stage) -> Expr | None:
    """The stage's value if that is an integer, or else the integer that it converts."""
    value = stage.value
    value = value.value if isinstance(value, Cast) and value.dtype.is_float else value
    return value if value.dtype.is_integer else None


class _Contents(NamedTuple):
    """What a tensor may hold."""

    span: Interval
    lineage: Lineage


class _Widening:
    """One walk over the stages. `wide` has the tensors that an earlier one found overflowing."""

    def __init__(
        self, program: Program, greatest: int, advice: Callable[[str], str], wide: frozenset[Buffer]
    ) -> None:
        self.stages: list[Stage] = []
        self.limits: list[TermLimit] = []
        self.overflowing: set[Buffer] = set()
        self._program, self._advice = program, advice
        self._sizes = Facts().assume(
            *[arith.nonnegative(size) for size in program.sizes],
            *[arith.at_least(greatest, size) for size in program.sizes],
        )
        targets = [stage.target for stage in program.stages]
        self._names = {tensor.name for tensor in (*program.inputs, *targets)}
        self._names |= {size.name for size in program.sizes}
        self._writers = Counter(x.target for x in program.stages if not x.is_init)
        self._held: dict[Buffer, _Contents] = {}
        self._storage: dict[Buffer, Buffer] = {}
        self._wide = wide
        last = {target: place for place, target in enumerate(targets)}
        for place, stage in enumerate(program.stages):
            is_final = stage.target in program.outputs and last[stage.target] == place
            self._statement(stage, is_final)

    def _statement(self, stage: Stage, is_final: bool) -> None:
        target, exact = stage.target, False
        if is_first := target not in self._held:
            self._held[target] = _Contents(limits_of(target.dtype), lineage_of(target.dtype))
            continues = target in self._program.accumulated
            if continues and target.dtype.is_integer and self._is_small_sum(stage):
                stage, exact = self._split_sum(stage), True
                self._held[target] = _Contents(limits_of(target.dtype), Lineage.SUM)
            if target in self._wide:
                wide = self._storage[target] = self._wide_buffer(target)
                if continues:
                    self.stages.append(conversion_for(target.name, Role.START, wide, target, stage))
        self._stage(stage, exact=exact, is_first=is_first, is_final=is_final)
        if is_final and target in self._storage:
            whole = conversion_for(
                target.name, Role.CHECK, target, self._storage.pop(target), stage
            )
            assert isinstance(whole.value, Cast)
            total = Bounded(whole.value.value, *self._held[target])
            self.stages.append(replace(whole, value=self._checked(total, target)))

    def _split_sum(self, stage: Stage) -> Stage:
        """For a sum that continues from the caller's values: sums its terms in a temporary, and
        returns the stage that adds that to the result. The terms can then stay in int32."""
        target = stage.target
        dtype = INT32 if target.dtype.bits < 32 else target.dtype
        part = Buffer(self._unused(f"{target.name}_sum"), dtype, target.shape)
        summed = replace(stage, target=part, value=arith.cast(dtype, stage.value))
        self._statement(initializer(summed), False)
        self._statement(summed, False)
        update = conversion_for(target.name, Role.ADD, target, part, stage)
        reads = [arith.cast(dtype, Load(x, update.indices)) for x in (target, part)]
        return replace(update, value=arith.binary("+", *reads))

    def _unused(self, name: str) -> str:
        self._names.add(name := unused(name, self._names))
        return name

    def _wide_buffer(self, tensor: Buffer) -> Buffer:
        is_result = tensor in self._program.outputs
        name = self._unused(f"{tensor.name}_int64") if is_result else tensor.name
        return Buffer(name, INT64, tensor.shape)

    def _read(self, read: Load) -> Bounded:
        tensor, dtype = read.buffer, read.dtype
        span, lineage = self._held.get(tensor) or (limits_of(dtype), lineage_of(dtype))
        value: Expr = Load(self._storage[tensor], read.indices) if tensor in self._storage else read
        return Bounded(arith.cast(dtype if fits(span, dtype) else INT64, value), span, lineage)

    def _formulas(self, stage: Stage) -> Formulas:
        return Formulas(self._sizes.over(stage.axes), self._read)

    def _is_small_sum(self, stage: Stage) -> bool:
        """Whether it adds up terms that are made of small integers, and so must not wrap."""
        term = _term(stage)
        if stage.reducer != "+" or term is None or term.dtype.bits == 64:
            return False
        formulas = self._formulas(stage)
        if isinstance(term, Binary) and term.op == "*" and _reuses_operands(stage):
            # Two such products can fill an int32, in which the processors' instructions wrap.
            spans = {formulas.value(factor).span for factor in (term.left, term.right)}
            if spans == {limits_of(DType.INT16)}:
                return False
        return formulas.value(term).lineage is not Lineage.FULL

    def _stage(self, stage: Stage, *, exact: bool, is_first: bool, is_final: bool) -> None:
        target, formulas = stage.target, self._formulas(stage)
        dtype, is_small_sum = target.dtype, self._is_small_sum(stage)
        value = formulas.value(
            stage.value, INT64 if exact or is_small_sum or dtype.bits == 64 else None
        )
        indices = tuple([formulas.value(index).expr for index in stage.indices])
        stored = value.expr
        if is_narrow(dtype):
            held = self._held[target] = self._contents_after(stage, value, is_small_sum, is_first)
            if is_final and stage.reducer is None and target not in self._storage:
                stored = self._checked(value, target)
            elif not fits(held.span, dtype):
                self.overflowing.add(target)
        storage = self._storage.get(target, target)
        stored = arith.cast(storage.dtype, stored)
        made = replace(stage, target=storage, indices=indices, value=stored)
        if is_narrow(dtype) and self._exceeds_start(stage, value.span):
            self._add_extreme(made)
        else:
            self.stages.append(made)

    def _contents_after(
        self, stage: Stage, value: Bounded, is_small_sum: bool, is_first: bool
    ) -> _Contents:
        """What the target may hold once the stage has run."""
        before, dtype = self._held[stage.target], stage.target.dtype
        is_whole = self._is_filled(stage)
        if stage.reducer is None and (is_whole or is_first):
            return _Contents(value.span, value.lineage)
        lineage = max(before.lineage, value.lineage)
        if stage.reducer is None:
            return _Contents(hull(before.span, value.span), lineage)
        if stage.reducer in IDEMPOTENT:
            span = intervals.binary(stage.reducer, before.span, value.span)
            span = value.span if self._exceeds_start(stage, value.span) else span
            return _Contents(span if is_whole else hull(span, before.span), lineage)
        is_wide = not fits(hull(before.span, value.span), dtype)
        span = limits_of(INT64)
        if stage.reducer == "+":
            count = self._term_count(stage, value.span if is_small_sum else None)
            added = intervals.binary("*", value.span, (0, count))
            span = wrapped(intervals.binary("+", before.span, added), INT64)
            if is_small_sum and lineage is not Lineage.FULL:
                return _Contents(span, Lineage.SUM)
            is_wide |= is_small_sum and not fits(added, dtype)
        return _Contents(span if is_wide else wrapped(span, dtype), Lineage.FULL)

    def _is_filled(self, stage: Stage) -> bool:
        """Whether every element of the target gets a value or a term, at all sizes."""
        has_terms = all(self._sizes.lower(axis.extent) > 0 for axis in stage.reduction_axes)
        return has_terms and stage.box == [(arith.ZERO, extent) for extent in stage.target.shape]

    def _exceeds_start(self, stage: Stage, terms: Interval) -> bool:
        """Whether the terms of a minimum or a maximum can lie beyond its narrow starting value."""
        is_reset = bool(self.stages) and self.stages[-1].starts(stage.name)
        is_extreme = is_reset and stage.reducer in IDEMPOTENT
        return is_extreme and not stage.target.dtype.holds(terms[stage.reducer == "min"])

    def _add_extreme(self, stage: Stage) -> None:
        """Starts the reduction from int64's limit, and gives empty elements the narrow one."""
        assert stage.reducer is not None
        init, start = self.stages.pop(), arith.neutral(stage.reducer, stage.target.dtype)
        self.stages += [replace(init, value=start), stage]
        if not self._is_filled(stage):
            mend = conversion_for(stage.name, Role.EMPTY, stage.target, stage.target, stage)
            value = arith.select(arith.compare("==", mend.value, start), init.value, mend.value)
            self.stages.append(replace(mend, value=value))

    def _term_count(self, stage: Stage, term: Interval | None) -> int:
        """The most terms that one element gets.

        A product of byte matrices must stay in int32 to use dot instructions, so its symbolic
        sizes get a `TermLimit` instead of 64 bits.
        """
        extents = [*_summed_extents(stage, self._sizes)]
        count = math.prod(max(min(self._sizes.upper(x), 1 << 63), 0) for x in extents)
        size = max(map(abs, term)) if term else 0
        is_product = isinstance(stage.value, Binary) and stage.value.op == "*"
        if stage.target.dtype is INT32 and is_product and 0 < size <= _BYTE_PRODUCT:
            most: int = limits_of(INT32)[1] // size // max(self._writers[stage.target], 1)
            fixed = math.prod(x.value for x in extents if isinstance(x, Const))
            if fixed <= most < count and _reuses_operands(stage):
                terms = arith.product(arith.as_factors(extents))
                self.limits.append(TermLimit(stage.parent or stage.name, terms, most))
                return most
        return int(count)

    def _checked(self, value: Bounded, result: Buffer) -> Expr:
        """The value in the result's type, or an OverflowError."""
        dtype, expr = result.dtype, value.expr
        span, lineage = self._held[result]
        self._held[result] = _Contents(wrapped(span, dtype), lineage)
        if not fits(value.span, dtype):
            least, greatest = limits_of(dtype)
            shifted = arith.sub(arith.cast(INDEX, expr), least)
            problem = f"the result {result.name!r} is {dtype}, which cannot hold its value"
            message = f"{problem}; {self._advice(result.name)}"
            index = arith.checked(shifted, Const(greatest - least + 1), result.name, message)
            expr = arith.add(index, least)
        return arith.cast(dtype, expr)


def _reuses_operands(stage: Stage) -> bool:
    """Whether its reads run along different axes, as in a matrix product or a convolution."""
    axes = {axis.var for axis in stage.axes}
    return len({read.variables & axes for read in loads(stage.value)} - {frozenset()}) > 1


def _summed_extents(stage: Stage, sizes: Facts) -> Iterator[Expr]:
    """Extents whose product bounds the terms of one element. Each left subscript fixes one axis."""
    extents = {axis.var: axis.extent for axis in stage.axes}
    indices = sorted(stage.indices, key=lambda index: len(index.variables))
    for place, index in enumerate(indices):
        terms, _ = arith.terms_of(arith.unchecked(index))
        others = [*terms, *indices[:place], *indices[place + 1 :]]
        tangled = frozenset().union(*[x.variables for x in others if not isinstance(x, Var)])
        free = [x for x in extents if x in terms and (x is index or x not in tangled)]
        if free:
            del extents[max(free, key=lambda var: sizes.upper(extents[var]))]
    yield from extents.values()

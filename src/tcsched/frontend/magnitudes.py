"""Value range analysis of one formula, which gives 64 bits to the operations that need them.

    S(i) * S(i)    becomes    int64(S(i)) * int64(S(i))

if S is a sum of bytes whose square could leave int32. `widening` applies this to each stage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from tcsched.expr import arith, intervals
from tcsched.expr.facts import Facts
from tcsched.expr.intervals import Interval, hull
from tcsched.expr.nodes import (
    Binary,
    Buffer,
    Cast,
    Compare,
    Const,
    Expr,
    Load,
    Select,
    Unary,
    memo,
)
from tcsched.expr.traverse import loads, map_children
from tcsched.expr.types import BOOL, INDEX, INT32, INT64, DType
from tcsched.frontend.casts import Wrap


class Lineage(IntEnum):
    """What an integer is made of. An operation has the greatest lineage among its operands."""

    SMALL = 0  # truths, 8 and 16 bits, literals, sizes and indices
    SUM = 1  # those, and sums of them
    FULL = 2  # some operand of 32 or 64 bits


class Bounded(NamedTuple):
    """`expr` has 64 bits if its own type cannot hold `span`, and otherwise that type.

    If `expr` is an index that int32 may not hold, `unwrapped` is that index as an int64.
    """

    expr: Expr
    span: Interval
    lineage: Lineage
    unwrapped: Bounded | None = None


def limits_of(dtype: DType) -> Interval:
    return (INT64 if dtype.is_float else dtype).limits


def fits(span: Interval, dtype: DType) -> bool:
    return dtype.holds(span[0]) and dtype.holds(span[1])


def wrapped(span: Interval, dtype: DType) -> Interval:
    """The interval of these values after a cast to `dtype`."""
    return span if fits(span, dtype) else limits_of(dtype)


def lineage_of(dtype: DType) -> Lineage:
    return Lineage.SMALL if dtype.bits < 32 and not dtype.is_float else Lineage.FULL


class Formulas:
    """Rewrites the formulas of one stage. `read` gives the value of a tensor's element.

    An operation gets 64 bits if it could overflow and has a sum among its operands, or if the
    `wide` type is given. So does any operation on such a result. All others stay as they are.
    """

    def __init__(self, facts: Facts, read: Callable[[Load], Bounded]) -> None:
        self._facts, self._read = facts, read
        self._done: dict[tuple[int, DType | None], tuple[Expr, Bounded]] = {}

    def value(self, expr: Expr, wide: DType | None = None) -> Bounded:
        if (id(expr), wide) in self._done:
            return self._done[id(expr), wide][1]
        dtype = expr.dtype
        if _wraps(expr):
            plain = arith.cast(dtype, expr.value) if isinstance(expr, Wrap) else expr
            inner = self._value(plain, None)
            found = Bounded(
                arith.cast(dtype, inner.expr), wrapped(inner.span, dtype), lineage_of(dtype)
            )
        else:
            found = self._value(expr, None if dtype is INDEX or _is_modular(expr) else wide)
        self._done[id(expr), wide] = expr, found  # the key holds only while `expr` lives
        return found

    def _child(self, wide: DType | None, child: Any) -> Any:
        return child if isinstance(child, Buffer) else self.value(child, wide).expr

    def _value(self, expr: Expr, wide: DType | None) -> Bounded:
        dtype = expr.dtype
        match expr:
            case Load():
                return self._read(map_children(expr, partial(self._child, None)))
            case Cast(_, operand) if dtype is not INDEX and dtype.is_integer:
                return self._converted(expr, operand, wide)
            case Cast(_, operand) if is_narrow(operand.dtype):
                made = arith.cast(dtype, self.value(operand, wide).expr)
                return Bounded(expr if made == expr else made, limits_of(dtype), lineage_of(dtype))
            case Compare(op, left, right) if left.dtype.bits < 64:
                operands = [self.value(left), self.value(right)]
                return _operation(expr, partial(arith.compare, op), operands, None)
            case _ if not is_narrow(dtype):
                made = map_children(expr, partial(self._child, wide))
                return Bounded(made, limits_of(dtype), lineage_of(dtype))
            case Binary(op, left, right):
                operands = [self.value(left, wide), self.value(right, wide)]
                return _operation(expr, partial(arith.binary, op), operands, wide)
            case Unary(op, operand):
                return _operation(expr, partial(arith.unary, op), [self.value(operand, wide)], wide)
            case Select(condition, then, otherwise):
                choose = partial(arith.select, self.value(condition, wide).expr)
                operands = [self.value(then, wide), self.value(otherwise, wide)]
                return _operation(expr, choose, operands, wide)
        assert isinstance(expr, Const)
        return self._index(expr, expr, wide)

    def _converted(self, cast: Expr, operand: Expr, wide: DType | None) -> Bounded:
        dtype = cast.dtype
        if operand.dtype is INDEX:
            return self._index(cast, operand, wide)
        inner = self.value(operand, dtype if wide and dtype is DType.UINT64 else wide)
        if dtype.bits == 64 or operand.dtype.is_float:
            return Bounded(arith.cast(dtype, inner.expr), limits_of(dtype), Lineage.FULL)
        return _settled(inner, dtype)

    def _index(self, converted: Expr, index: Expr, wide: DType | None) -> Bounded:
        """An index or a literal where it meets a tensor's value."""
        if isinstance(index, Const):
            span = index.value, index.value
        else:
            ends = self._facts.lower(index), self._facts.upper(index)
            span = wrapped((min(ends), max(ends)), INT64)  # they cross if a range is empty
        lineage = max([Lineage.SMALL, *(lineage_of(read.dtype) for read in loads(index))])
        whole = None
        if converted.dtype is INT32 and not fits(span, INT32):
            whole = Bounded(arith.cast(INT64, index), span, lineage)
        found = Bounded(converted, wrapped(span, converted.dtype), lineage, whole)
        return whole if whole and wide else found


def is_narrow(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bits < 64


def _wraps(expr: Expr) -> bool:
    if isinstance(expr, Cast) and is_narrow(expr.dtype) and expr.value.dtype is not INDEX:
        source = expr.value.dtype
        if source.is_float or not fits(limits_of(source), expr.dtype):
            return True
    return isinstance(expr, Wrap)


@memo
def _is_modular(expr: Expr) -> bool:
    """Whether it is uint32 arithmetic on a cast to that type, which is how a hash is written."""
    if expr.dtype is not DType.UINT32:
        return False
    operands = expr.children() if isinstance(expr, Binary | Unary | Select) else ()
    return _wraps(expr) or any(_is_modular(x) for x in operands if isinstance(x, Expr))


def _settled(value: Bounded, dtype: DType) -> Bounded:
    """The value in this type, if that holds it."""
    expr = arith.cast(dtype, value.expr) if fits(value.span, dtype) else value.expr
    return Bounded(expr, value.span, value.lineage)


def _operation(
    expr: Expr, make: Callable[..., Expr], operands: Sequence[Bounded], wide: DType | None
) -> Bounded:
    own = expr.left.dtype if isinstance(expr, Compare) else expr.dtype
    lineage = max(operand.lineage for operand in operands)
    is_exact = (
        wide is not None
        or lineage is Lineage.SUM
        or any(operand.expr.dtype is not own for operand in operands)
    )
    if is_exact:
        operands = [operand.unwrapped or operand for operand in operands]
    spans = [operand.span for operand in operands]
    span = _span(expr, spans)
    dtype = own
    if is_exact and is_narrow(own) and not all(fits(x, own) for x in (span, *spans)):
        dtype = wide if wide is not None and own.kind == "u" else INT64
    made = make(*[arith.cast(dtype, operand.expr) for operand in operands])
    if expr.dtype is BOOL:
        return Bounded(made, span, Lineage.SMALL)
    return _settled(Bounded(made, wrapped(span, dtype), lineage), own)


def _span(expr: Expr, spans: Sequence[Interval]) -> Interval:
    match expr:
        case Binary(op):
            return intervals.binary(op, spans[0], spans[1])
        case Unary(op):
            return intervals.unary(op, spans[0])
        case Select():
            return hull(*spans)
    return 0, 1

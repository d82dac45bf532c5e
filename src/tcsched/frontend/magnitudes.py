"""How large the integers of a formula can be, and which operations therefore need 64 bits."""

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


class Origin(IntEnum):
    """What an integer is made of. An operation has the last of its operands' origins."""

    SMALL = 0  # truths, 8 and 16 bits, literals, sizes and indices
    SUM = 1  # those, and sums of them
    FULL = 2  # some operand of 32 or 64 bits


class Value(NamedTuple):
    """`expr` has 64 bits if its own type cannot hold `span`, and otherwise that type.

    `unwrapped` is for an index that wrapped on its way to int32: the same, with 64 bits.
    """

    expr: Expr
    span: Interval
    origin: Origin
    unwrapped: Value | None = None


def limits_of(dtype: DType) -> Interval:
    return intervals.of_type(INT64 if dtype.is_float else dtype)


def fits(span: Interval, dtype: DType) -> bool:
    return dtype.holds(span[0]) and dtype.holds(span[1])


def within(span: Interval, dtype: DType) -> Interval:
    """The values that these have once they are wrapped to a type."""
    return span if fits(span, dtype) else limits_of(dtype)


def origin_of(dtype: DType) -> Origin:
    return Origin.SMALL if dtype.bits < 32 and not dtype.is_float else Origin.FULL


class Formulas:
    """Rewrites the formulas of one stage. `read` gives the value of a tensor's element.

    An operation gets 64 bits if it could overflow and has a sum among its operands, or if the
    `wide` type is given. So does any operation on such a result. All others stay as they are.
    """

    def __init__(self, facts: Facts, read: Callable[[Load], Value]) -> None:
        self._facts, self._read = facts, read
        self._done: dict[tuple[int, DType | None], tuple[Expr, Value]] = {}

    def value(self, expr: Expr, wide: DType | None = None) -> Value:
        if (id(expr), wide) in self._done:
            return self._done[id(expr), wide][1]
        dtype = expr.dtype
        if _wraps(expr):
            plain = arith.cast(dtype, expr.value) if isinstance(expr, Wrap) else expr
            inner = self._value(plain, None)
            found = Value(
                arith.cast(dtype, inner.expr), within(inner.span, dtype), origin_of(dtype)
            )
        else:
            found = self._value(expr, None if dtype is INDEX or _is_modular(expr) else wide)
        self._done[id(expr), wide] = expr, found  # the key holds only while `expr` lives
        return found

    def _child(self, wide: DType | None, child: Any) -> Any:
        return child if isinstance(child, Buffer) else self.value(child, wide).expr

    def _value(self, expr: Expr, wide: DType | None) -> Value:
        dtype = expr.dtype
        match expr:
            case Load():
                return self._read(map_children(expr, partial(self._child, None)))
            case Cast(_, operand) if dtype is not INDEX and dtype.is_integer:
                return self._converted(expr, operand, wide)
            case Cast(_, operand) if is_narrow(operand.dtype):
                made = arith.cast(dtype, self.value(operand, wide).expr)
                return Value(expr if made == expr else made, limits_of(dtype), origin_of(dtype))
            case Compare(op, left, right) if left.dtype.bits < 64:
                operands = [self.value(left), self.value(right)]
                return _operation(expr, partial(arith.compare, op), operands, None)
            case _ if not is_narrow(dtype):
                made = map_children(expr, partial(self._child, wide))
                return Value(made, limits_of(dtype), origin_of(dtype))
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

    def _converted(self, cast: Expr, operand: Expr, wide: DType | None) -> Value:
        dtype = cast.dtype
        if operand.dtype is INDEX:
            return self._index(cast, operand, wide)
        inner = self.value(operand, dtype if wide and dtype is DType.UINT64 else wide)
        if dtype.bits == 64 or operand.dtype.is_float:
            return Value(arith.cast(dtype, inner.expr), limits_of(dtype), Origin.FULL)
        return _settled(inner, dtype)

    def _index(self, converted: Expr, index: Expr, wide: DType | None) -> Value:
        """An index or a literal where it meets a tensor's value."""
        if isinstance(index, Const):
            span = index.value, index.value
        else:
            ends = self._facts.lower(index), self._facts.upper(index)
            span = within((min(ends), max(ends)), INT64)  # they cross if a range is empty
        origin = max([Origin.SMALL, *(origin_of(read.dtype) for read in loads(index))])
        whole = None
        if converted.dtype is INT32 and not fits(span, INT32):
            whole = Value(arith.cast(INT64, index), within(span, INT64), origin)
        found = Value(converted, within(span, converted.dtype), origin, whole)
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


def _settled(value: Value, dtype: DType) -> Value:
    """The value in this type, if that holds it."""
    expr = arith.cast(dtype, value.expr) if fits(value.span, dtype) else value.expr
    return Value(expr, value.span, value.origin)


def _operation(
    expr: Expr, make: Callable[..., Expr], operands: Sequence[Value], wide: DType | None
) -> Value:
    own = expr.left.dtype if isinstance(expr, Compare) else expr.dtype
    origin = max(operand.origin for operand in operands)
    is_exact = (
        wide is not None
        or origin is Origin.SUM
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
        return Value(made, span, Origin.SMALL)
    return _settled(Value(made, within(span, dtype), origin), own)


def _span(expr: Expr, spans: Sequence[Interval]) -> Interval:
    match expr:
        case Binary(op):
            return intervals.binary(op, spans[0], spans[1])
        case Unary(op):
            return intervals.unary(op, spans[0])
        case Select():
            return hull(*spans)
    return 0, 1

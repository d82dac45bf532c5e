"""The typing rules of the language, for TC text and for the builder alike.

A front end keeps a `ValueType` with each of its expressions, and asks here for that of the next.
A rule refuses with a `SourceError`, to which TC adds the place in the text.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tcsched.errors import SourceError, counted
from tcsched.expr.arith import COMPARISONS
from tcsched.expr.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    INT64,
    DType,
    arithmetic_type,
    promote,
)

_ARITHMETIC = ("+", "-", "*", "/", "//", "%", "neg")
_CONDITIONS = {"&&": 2, "||": 2, "!": 1, "?": 1}  # how many of the first operands are conditions


class Quotient(NamedTuple):
    """An integer `/` whose rounding went into a value. `division` is the front end's own record."""

    division: Any
    became_float: bool = False


class ValueType(NamedTuple):
    """An element type, with what else the rules must know about a value."""

    dtype: DType
    exact: bool = False  # computed as an INDEX; `dtype` only counts when it meets a tensor
    weak: bool = False  # a float that takes the width of what is beside it
    reads: bool = False  # it depends on a tensor's elements; integer parameters do not count
    number: int | float | None = None  # the literal that it counts as
    quotient: Quotient | None = None


INDEX_TYPE = ValueType(INT32, exact=True)  # of indices and sizes
_TRUTH = ValueType(BOOL)


class OperandError(SourceError):
    """A mistake in one operand. `operand` is its place among them."""

    operand = 0


def literal(value: int | float, real: DType = FLOAT32) -> ValueType:
    """`real` is the type of a float where nothing else gives it one."""
    if isinstance(value, float):
        return ValueType(real, weak=True, number=value)
    for dtype in (INT32, INT64, DType.UINT64):
        if dtype.holds(value):
            return ValueType(dtype, exact=dtype.kind == "i", number=value)
    raise SourceError("this integer does not fit in 64 bits")


def element(dtype: DType) -> ValueType:
    """Of a read from a tensor. A subscript may do what it likes with its quotients."""
    return ValueType(dtype.widened, reads=True)


def cast(dtype: DType, operand: ValueType) -> ValueType:
    """A cast to 16 bits gives a float. One of an integer quotient says that it is meant."""
    quotient = operand.quotient if operand.quotient and operand.quotient.became_float else None
    return ValueType(dtype.widened, reads=operand.reads, quotient=quotient)


def operation(
    op: str, operands: Sequence[ValueType], *, exact: bool, real: DType = FLOAT32
) -> tuple[DType, ValueType]:
    """The type to which the operands are converted, and that of the result.

    `op` is a binary operator, "neg", "!", "abs", "min", "max", "?", or "call" for a builtin.
    `exact` says that the front end can compute these operands as indices.
    """
    conditions = _CONDITIONS.get(op, 0)
    for place, condition in enumerate(operands[:conditions]):
        if condition.dtype is not BOOL:
            error = OperandError(f"condition must be bool, not {condition.dtype}")
            error.operand = place
            raise error
    values = [*operands, literal(0.0, real)] if op == "call" else operands[conditions:]
    common = _common(values, op in _ARITHMETIC, exact) if values else _TRUTH
    result = _TRUTH if op in COMPARISONS else common
    reads = any(operand.reads for operand in operands)
    quotient = _quotient_of(operands, result.dtype)
    result = ValueType(result.dtype, result.exact, result.weak, reads, None, quotient)
    return INDEX if common.exact else common.dtype, result


def _common(values: Sequence[ValueType], is_arithmetic: bool, exact: bool) -> ValueType:
    """Promotion: the type in which the values meet."""
    if floats := [value for value in values if value.dtype.is_float]:
        firm = [value for value in floats if not value.weak]
        dtype = max((value.dtype for value in firm or floats), key=lambda dtype: dtype.bits)
        # A weak double can only be narrowed, by the result of a cast, so data may go into it.
        is_free = dtype is FLOAT64 or all(x.dtype.is_float or not x.reads for x in values)
        return ValueType(dtype, weak=is_free and not firm)
    types = [arithmetic_type(value.dtype) if is_arithmetic else value.dtype for value in values]
    for mine, other in ((0, -1), (-1, 0)):
        number, beside = values[mine].number, types[other]
        if number is not None and beside.kind == "u" and beside.bits >= 32 and beside.holds(number):
            types[mine] = beside
    common = promote(types[0], types[-1])
    if common is None and not exact:
        raise SourceError(f"{types[0]} and {types[-1]} have no common type; add a cast")
    return ValueType(common or INT64, exact=exact and common is not BOOL)


def require_integer(value: ValueType, what: str) -> None:
    if not value.dtype.is_integer:
        raise SourceError(f"{what} must be an integer, not {value.dtype}")


def require_rank(tensor: str, rank: int, subscripts: int) -> None:
    if subscripts != rank:
        has, given = counted(rank, "dimension"), counted(subscripts, "subscript")
        raise SourceError(f"{tensor!r} has {has} but is given {given}")


def require_arity(builtin: str, arity: int, arguments: int) -> None:
    if arguments != arity:
        raise SourceError(f"{builtin!r} takes {counted(arity, 'argument')}, not {arguments}")


def require_storable(value: ValueType, tensor: str, dtype: DType) -> None:
    """A store never narrows, though an integer literal only has to fit."""
    if isinstance(value.number, int) and dtype.holds(value.number):
        return
    is_adapted = value.weak and dtype.is_float
    if not is_adapted and promote(value.dtype, dtype.widened) is not dtype.widened:
        raise SourceError(f"cannot store {value.dtype} in {dtype} tensor {tensor!r} without a cast")


# `1 / N * X(n)` would be 0. So an integer `/` of anything but data is followed through the formula,
# and refused when the formula is stored, if the quotient has become a float without a cast.


def divided(result: ValueType, division: Any, is_even: Callable[[], bool]) -> ValueType:
    """The result of a `/`, as against `//`. `is_even` says if it surely leaves no remainder."""
    if result.dtype.is_float or result.reads or result.quotient or is_even():
        return result
    return result._replace(quotient=Quotient(division))


def _quotient_of(operands: Sequence[ValueType], dtype: DType) -> Quotient | None:
    """The operands' quotient that still matters in a result of this type."""
    found = [operand.quotient for operand in operands if operand.quotient]
    for quotient in found:
        if quotient.became_float:
            return quotient
    return Quotient(found[0].division, dtype.is_float) if found and dtype is not BOOL else None


def hidden_division(value: ValueType, stored_as: DType) -> Any:
    """The division for which a store of this value is refused, if there is one."""
    found = value.quotient
    return found.division if found and (found.became_float or stored_as.is_float) else None


def division_advice(dividend: str, divisor: str) -> str:
    """Why it is refused. The operands are spelt as they would be in a product."""
    as_float = f"{dividend}.0" if dividend.removeprefix("-").isdigit() else f"1.0 * {dividend}"
    return (
        f"'{dividend} / {divisor}' divides integers, so it is rounded down before it becomes a "
        f"float; write '{as_float} / {divisor}' for the fraction, "
        f"or '{dividend} // {divisor}' to round down"
    )

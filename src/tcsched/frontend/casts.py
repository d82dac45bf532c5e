"""Two casts that tell `widening` what the user meant. They never leave the front end."""

from __future__ import annotations

from typing import Any

from tcsched.expr import arith
from tcsched.expr.nodes import Cast, Const, Expr, node
from tcsched.expr.traverse import N, rewrite, walk
from tcsched.expr.types import INDEX, INT32, DType


@node
class Wrap(Cast):
    """A cast that is written to wrap. Its operand may have its type, as in `int32(a * b)`."""


@node
class Narrowing(Cast):
    """An index as an int32, left unfolded for an operation that turns out to need 64 bits."""


def is_narrowing(dtype: DType, value: Expr) -> bool:
    """Whether a plain conversion would fold away the upper bits of an index."""
    if dtype is not INT32 or value.dtype is not INDEX:
        return False
    if isinstance(value, Const):
        return not INT32.holds(value.value)
    return isinstance(value, Cast) and value.value.dtype.bits == 64


def written(result: Expr, operand: DType) -> Expr:
    """The result of a cast in the user's formula, given the type that it was cast from."""
    dtype = result.dtype
    only_widens = dtype is INT32 and operand.bits < 32 and not operand.is_float
    if not dtype.is_integer or dtype.bits == 64 or only_widens:
        return result
    result = _resolved(result)
    if isinstance(result, Const):
        return result
    return Wrap(dtype, result.value if isinstance(result, Cast) else result)


def resolved(root: N) -> N:
    """`root` as plain IR."""
    is_plain = not any(isinstance(item, Wrap | Narrowing) for item in walk(root))
    return root if is_plain else rewrite(root, _resolved)


def _resolved(item: Any) -> Any:
    match item:
        case Narrowing(dtype, Cast(_, value) | value) | Wrap(dtype, value):
            return arith.cast(dtype, value)
    return item

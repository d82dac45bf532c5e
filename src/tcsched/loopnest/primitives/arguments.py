"""Checks of the arguments that several primitives take."""

from __future__ import annotations

from tcsched.expr.nodes import Buffer
from tcsched.expr.types import ELEMENT_TYPES, DType, promote
from tcsched.loopnest.limits import MAX_FACTOR
from tcsched.loopnest.refusal import Refusal


def check_positive(number: int, what: str) -> None:
    if type(number) is not int or not 1 <= number <= MAX_FACTOR:
        raise Refusal(f"{what} must be a whole number from 1 to {MAX_FACTOR}, not {number!r}.")


def wider(buffer: Buffer, name: str | None) -> DType:
    """The type that `dtype=name` asks for, which must hold every element of `buffer` exactly."""
    old = buffer.dtype
    new = old if name is None else ELEMENT_TYPES.get(name)
    if new is None or promote(old, new) is not new or old.is_float != new.is_float:
        raise Refusal(f"dtype={name!r} is not a wider type of the same kind as {old}.")
    return new

"""The types of the primitives' parameters. A step is checked against them before it is taken.

A parameter is a `str`, a `bool`, an `int` or one of the types here, with or without `| None`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from tcsched.expr.nodes import Buffer
from tcsched.expr.types import ELEMENT_TYPES, DType, promote
from tcsched.loopnest.limits import MAX_FACTOR
from tcsched.loopnest.refusal import Refusal


class Constraint(NamedTuple):
    """The values that a parameter takes. A refusal reads "<name> must be <wanted> <value>"."""

    accepts: Callable[[Any], bool]
    wanted: str


def _is_layout(value: Any, depth: int = 0) -> bool:
    """Whether it is data that a step can store. `cache_read` checks it against the tensor."""
    if isinstance(value, tuple):
        return depth < 2 and all(_is_layout(item, depth + 1) for item in value)
    return type(value) in (int, str)


_PLAIN = {
    str: Constraint(lambda value: isinstance(value, str), "given by name, not as"),
    bool: Constraint(lambda value: type(value) is bool, "True or False, not"),
    int: Constraint(lambda value: type(value) is int, "a whole number, not"),
}
LOOP = Constraint(*_PLAIN[str])
_FACTOR = Constraint(
    lambda value: type(value) is int and 1 <= value <= MAX_FACTOR,
    f"a whole number from 1 to {MAX_FACTOR}, not",
)
_LAYOUT = Constraint(_is_layout, '"packed", or a list of dimensions and pairs, not')

LoopName = Annotated[str, LOOP]
Factor = Annotated[int, _FACTOR]
Layout = Annotated[str | Sequence[int | Sequence[int]], _LAYOUT]


def constraint_of(hint: Any) -> Constraint:
    """For a parameter's type, less its `| None`."""
    if get_origin(hint) is Annotated:
        found: Constraint = hint.__metadata__[0]
        return found
    if hint in _PLAIN:
        return _PLAIN[hint]
    (other,) = set(get_args(hint)) - {type(None)}
    return constraint_of(other)


def wider(buffer: Buffer, name: str | None) -> DType:
    """The type that `dtype=name` asks for, which must hold every element of `buffer` exactly."""
    old = buffer.dtype
    new = old if name is None else ELEMENT_TYPES.get(name)
    if new is None or promote(old, new) is not new or old.is_float != new.is_float:
        raise Refusal(f"dtype={name!r} is not a wider type of the same kind as {old}.")
    return new

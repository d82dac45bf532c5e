"""The arrays that the builder's formulas read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tcsched.errors import SourceError
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, Load
from tcsched.expr.types import INDEX, DType
from tcsched.frontend import casts, typecheck
from tcsched.frontend.builder.expressions import ExprHandle, Handle, expression, subscript


class ArrayHandle(Handle):
    """A buffer or a tensor. `array[i, j]` reads an element."""

    node: Buffer

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> tuple[ExprHandle, ...]:
        return tuple(map(expression, self.node.shape))

    def subscripts(self, given: Any) -> tuple[Expr, ...]:
        """One subscript or a sequence of them, as one index for each dimension."""
        items = given if isinstance(given, tuple | list) else (given,)
        typecheck.require_rank(self.name, len(self.node.shape), len(items))
        return tuple(subscript(item, f"subscript of {self.name!r}") for item in items)

    def __iter__(self) -> Iterator[ExprHandle]:
        raise TypeError(f"{self.name!r} is symbolic and cannot be iterated")  # or it never ends


class BufferHandle(ArrayHandle):
    """A named array. `buffer[i, j]` reads an element.

    `strides` count elements; None means row-major. They affect addresses, never meaning.
    """

    def __init__(
        self,
        name: str,
        dtype: Any,
        shape: Sequence[ExprHandle | int],
        strides: Sequence[ExprHandle | int] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise SourceError(f"the name of a Buffer must be a str, not {type(name).__name__}")
        extents = extents_of(name, shape)
        steps = None if strides is None else _indices(name, "strides", strides, "a stride")
        if steps is not None and len(steps) != len(extents):
            raise SourceError(f"{name!r} has {len(extents)} dimensions but {len(steps)} strides")
        self.node = Buffer(name, dtype, extents, steps)

    @property
    def strides(self) -> tuple[ExprHandle, ...] | None:
        return None if self.node.strides is None else tuple(map(expression, self.node.strides))

    def __getitem__(self, subscripts: Any) -> ExprHandle:
        known = typecheck.element(self.dtype)._replace(reads=not is_integer_parameter(self.node))
        return expression(arith.widen(Load(self.node, self.subscripts(subscripts))), known)


def is_integer_parameter(buffer: Buffer) -> bool:
    return not buffer.shape and buffer.dtype.is_integer


def extents_of(name: str, shape: Any) -> tuple[Expr, ...]:
    return Buffer(name, INDEX, _indices(name, "shape", shape, f"an extent of {name!r}")).shape


def _indices(name: str, what: str, given: Any, each: str) -> tuple[Expr, ...]:
    if not isinstance(given, tuple | list):
        raise SourceError(f"the {what} of {name!r} must be a tuple, not {given}")
    return tuple(casts.resolved(subscript(item, each)) for item in given)

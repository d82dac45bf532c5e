"""The syntax tree. Each `at` is an offset in the text."""

from __future__ import annotations

from typing import NamedTuple

from tcsched.expr.types import DType


class Name(NamedTuple):
    text: str
    at: int


class Number(NamedTuple):
    value: int | float
    at: int


class Extent(NamedTuple):
    tensor: Name
    dim: int
    at: int


class Apply(NamedTuple):
    """`head(args)`, where the head may also be a type, a prefix operator or `?`."""

    head: str | DType
    args: tuple[Expression, ...]
    at: int
    depth: int


class Chain(NamedTuple):
    """Operands with operators of one precedence between them."""

    operands: tuple[Expression, ...]
    operators: tuple[Name, ...]
    at: int
    depth: int


Expression = Name | Number | Extent | Apply | Chain


class Range(NamedTuple):
    name: Name
    start: Expression
    stop: Expression


class LetClause(NamedTuple):
    name: Name
    value: Expression


class Exists(NamedTuple):
    read: Apply


class Assignment(NamedTuple):
    target: Name
    left: tuple[Expression, ...]
    operator: Name
    right: Expression
    clauses: tuple[Range | LetClause | Exists, ...]


class Declaration(NamedTuple):
    """A parameter or a result. A result without a type has no dtype."""

    name: Name
    dtype: DType | None
    dims: tuple[Name | Number, ...]


class Def(NamedTuple):
    name: Name
    parameters: tuple[Declaration, ...]
    results: tuple[Declaration, ...]
    statements: tuple[Assignment, ...]

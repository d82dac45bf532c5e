"""A def that has passed every check that needs no sizes."""

from __future__ import annotations

from dataclasses import dataclass

from tcsched.expr.reducers import REDUCERS
from tcsched.expr.types import DType
from tcsched.frontend.tc.syntax import Name, Number
from tcsched.frontend.tc.terms import Term


@dataclass(frozen=True, slots=True)
class TensorSymbol:
    """What the checker knows of a tensor.

    `declared` has an entry for each dimension: its size in the signature, if that binds it.
    `dims` is a result's shape as the signature has it, with the names that nothing binds.
    A `weak` one is a double only for want of another type, and is read as a weak `Term`.
    """

    name: str
    at: int
    dtype: DType
    declared: tuple[Name | Number | None, ...]
    dims: tuple[Name | Number, ...] = ()
    weak: bool = False

    @property
    def rank(self) -> int:
        return len(self.declared)

    @property
    def is_integer_scalar(self) -> bool:
        return not self.declared and self.dtype.is_integer


@dataclass(frozen=True, slots=True)
class Subscript:
    """One subscript that reads no tensor, as range inference sees it."""

    tensor: str
    dim: int
    term: Term
    written: bool
    guarded: bool  # whether a condition on one of its indices decides if it is evaluated
    # The conditions on sizes under which it is evaluated, each with the value that it must have.
    premises: tuple[tuple[Term, bool], ...]
    # The indices that are reached through anything but +, -, and * or / by a size expression.
    nonaffine: frozenset[str]
    # Those size expressions, as (indices scaled, "*" or "/", the expression).
    scales: tuple[tuple[frozenset[str], str, Term], ...]


@dataclass(frozen=True, slots=True)
class Statement:
    """`operator` is "=", a reducer, "argmin", "argmax" or "logsumexp"; `reset` is its `!`."""

    target: str
    at: int
    first: bool
    left: tuple[Term, ...]
    scatter: bool
    operator: str
    reset: bool
    right: Term
    indices: dict[str, int]  # in the order of the axes, each with where it first appears
    bounds: dict[str, tuple[Term, Term]]
    subscripts: tuple[Subscript, ...]
    initial: tuple[Subscript, ...]  # the left side of a first statement; a later one's is above


@dataclass(frozen=True, slots=True)
class Body:
    name: Name
    tensors: dict[str, TensorSymbol]
    inputs: tuple[TensorSymbol, ...]
    results: tuple[str, ...]
    size_scalars: frozenset[str]
    statements: tuple[Statement, ...]

    @property
    def size_names(self) -> tuple[str, ...]:
        dims = [dim for tensor in self.inputs for dim in tensor.declared]
        return tuple(dict.fromkeys(dim.text for dim in dims if isinstance(dim, Name)))

    @property
    def unreset(self) -> dict[str, str]:
        firsts = [x for x in self.statements if x.first and not x.reset]
        return {x.target: x.operator for x in firsts if x.operator in REDUCERS}

"""Replaces each access's subscripts with one offset. This is where strides enter."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from tcsched.errors import ArgumentError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Load, Node
from tcsched.expr.stmt import Allocate, Function, Prefetch, Store
from tcsched.expr.traverse import N, rewrite
from tcsched.loopnest.limits import MAX_TERMS

Extent = TypeVar("Extent", bound=arith.Index)


def terms_in_product(extents: Iterable[arith.Index]) -> int:
    return math.prod(
        len(terms) + (offset != 0) or 1 for terms, offset in map(arith.terms_of, extents)
    )


def factors_of(shape: Sequence[Extent]) -> Sequence[Extent | Expr]:
    """A shape to multiply. Many sums, such as `N - 1`, go inside a `max` and so stay factors."""
    if terms_in_product(shape) <= MAX_TERMS:
        return shape
    return [x if terms_in_product([x]) == 1 else arith.maximum(x, 0) for x in shape]


def strides_of(buffer: Buffer) -> tuple[Expr, ...]:
    if buffer.strides is not None:
        return buffer.strides
    shape = factors_of(buffer.shape)
    return tuple(arith.product(shape[dim + 1 :]) for dim in range(len(shape)))


def flat(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, buffer.dtype, (arith.product(factors_of(buffer.shape)),))


@lru_cache(maxsize=4096)
def offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    """How many elements an access lies from element (0, ..., 0)."""
    total = arith.add(*map(arith.mul, indices, strides_of(buffer)))
    # A buffer that is accessed is not empty, which lets a fused loop's / and % cancel.
    return Facts(arith.at_least(extent, 1) for extent in buffer.shape).simplify(total)


def flatten_indexes(stmt: N) -> N:
    """`stmt` with every buffer one-dimensional and every access at its row-major offset.

    A buffer with strides gets the offset that they give.
    """
    if not isinstance(stmt, Node):
        found = type(stmt).__name__
        raise ArgumentError(
            f"flatten_indexes takes a statement, such as nest.root_stmt, not {found}"
        )

    def rule(item: Node) -> Node:
        match item:
            case Load(buffer, indices):
                return Load(flat(buffer), (offset(buffer, indices),))
            case Prefetch(buffer, indices):
                return Prefetch(flat(buffer), (offset(buffer, indices),))
            case Store(buffer, indices, value, reducer, streamed):
                return Store(flat(buffer), (offset(buffer, indices),), value, reducer, streamed)
            case Allocate(buffer, body):
                return Allocate(flat(buffer), body)
            case Function(inputs, outputs, body):
                return Function(tuple(map(flat, inputs)), tuple(map(flat, outputs)), body)
        return item

    return rewrite(stmt, rule)

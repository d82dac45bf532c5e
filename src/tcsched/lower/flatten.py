"""Storage flattening: replaces each access's subscripts with one offset, by the buffer's strides.

Before `flatten`:
    Y[i, j, k] = X[i, j + 1, k + 1];
After:
    Y[#stride0 * i + N * j + k - j] = X[M * N * i + N + N * j + k + 1];
"""

from __future__ import annotations

from collections.abc import Sequence

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Buffer, Cast, Checked, Expr, Load, Node
from tcsched.expr.stmt import Allocate, Function, Prefetch, Store
from tcsched.expr.traverse import N, rewrite, walk
from tcsched.expr.types import INDEX, INT32
from tcsched.support.memo import bounded_cache


@bounded_cache(1024)
def strides_of(buffer: Buffer) -> tuple[Expr, ...]:
    if buffer.strides is not None:
        return buffer.strides
    shape = arith.as_factors(buffer.shape)
    return tuple(arith.product(shape[dim + 1 :]) for dim in range(len(shape)))


@bounded_cache(1024)
def flat(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, buffer.dtype, (arith.product(arith.as_factors(buffer.shape)),))


@bounded_cache(4096)
def offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    """How many elements an access lies from element (0, ..., 0)."""
    total = arith.add(*map(_scaled, indices, strides_of(buffer)))
    # A buffer that is accessed is not empty, which lets a fused loop's / and % cancel.
    return Facts(arith.at_least(extent, 1) for extent in buffer.shape).simplify(total)


def _scaled(index: Expr, stride: Expr) -> Expr:
    """A stride of 0 would drop a subscript's check, so that product is not index arithmetic."""
    if stride == arith.ZERO and any(isinstance(item, Checked) for item in walk(index)):
        return Cast(INDEX, Binary("*", Cast(INT32, index), arith.const(0, INT32)))
    return arith.mul(index, stride)


def linearized(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The number of a point in row-major order."""
    number: Expr = arith.ZERO
    for index, extent in zip(indices, arith.as_factors(shape), strict=True):
        number = arith.add(arith.mul(number, extent), index)
    return number


def delinearized(number: Expr, shape: Sequence[Expr]) -> list[Expr]:
    inner: list[Expr] = []
    for extent in reversed(shape[1:]):
        inner, number = [arith.mod(number, extent), *inner], arith.div(number, extent)
    return [number, *inner] if shape else []


def flatten_indexes(stmt: N) -> N:
    """`stmt` with every buffer one-dimensional and every access at its row-major offset.

    A buffer with strides gets the offset that they give.
    """

    def rule(item: Node) -> Node:
        match item:
            case Load(buffer, indices):
                return Load(flat(buffer), (offset(buffer, indices),))
            case Prefetch(buffer, indices):
                return Prefetch(flat(buffer), (offset(buffer, indices),))
            case Store(buffer, indices, value, reducer, streamed):
                return Store(flat(buffer), (offset(buffer, indices),), value, reducer, streamed)
            case Allocate(buffers, body):
                return Allocate(tuple(map(flat, buffers)), body)
            case Function(inputs, outputs, body):
                return Function(tuple(map(flat, inputs)), tuple(map(flat, outputs)), body)
        return item

    return rewrite(stmt, rule)

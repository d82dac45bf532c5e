"""From the values of sizes to shapes, and from shapes back to sizes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from tcsched.errors import ArgumentError
from tcsched.expr import intervals
from tcsched.expr.nodes import Affine, Binary, Buffer, Const, Expr, Var
from tcsched.expr.traverse import substitute
from tcsched.expr.types import INDEX

MAX_SIZE = (1 << 63) - 1


def index_value(index: Expr, sizes: Mapping[Var, int]) -> int:
    """The value of an expression of sizes."""
    match index:
        case Const(value):
            return int(value)
        case Var():
            return sizes[index]
        case Affine(atoms, coefs, offset):
            terms = zip(atoms, coefs, strict=True)
            return offset + sum(coef * index_value(atom, sizes) for atom, coef in terms)
        case Binary(op, left, right) if index.dtype is INDEX:
            a, b = index_value(left, sizes), index_value(right, sizes)
            return int(intervals.binary(op, (a, a), (b, b))[0])
    return int(substitute(index, {var: Const(sizes[var]) for var in index.variables}))


def shape_of(buffer: Buffer, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    shape = tuple([index_value(extent, sizes) for extent in buffer.shape])
    if shape and min(shape) < 0:
        raise ArgumentError(f"{buffer.name!r} would have the shape {shape} with {_listed(sizes)}")
    return shape


def _listed(sizes: Mapping[Var, int]) -> str:
    return ", ".join(sorted(f"{var.name}={value}" for var, value in sizes.items()))


def solve(
    buffers: Sequence[Buffer], shapes: Sequence[Sequence[int]], named: Mapping[Var, int]
) -> dict[Var, int]:
    """Finds sizes one at a time, each from an extent in which it is the only unknown."""
    sizes, origins = dict(named), dict.fromkeys(named, "the call")
    pending = [
        (buffer, dim, length)
        for buffer, shape in zip(buffers, shapes, strict=True)
        for dim, length in enumerate(shape)
    ]
    # Bare sizes first, so that a mismatch is blamed on the extent that is derived from them.
    pending.sort(key=lambda item: type(item[0].shape[item[1]]) is not Var)
    while True:
        waiting = []
        for buffer, dim, length in pending:
            extent = buffer.shape[dim]
            unknown = [var for var in extent.variables if var not in sizes]
            if len(unknown) == 1 and (root := _root(extent, unknown[0], length, sizes)) is not None:
                sizes[unknown[0]], origins[unknown[0]] = root, repr(buffer.name)
            elif unknown:
                waiting.append((buffer, dim, length))
                continue
            if (expected := index_value(extent, sizes)) == length:
                continue
            if isinstance(extent, Var):
                raise ArgumentError(
                    f"size {extent.name!r} is {expected} in {origins[extent]} "
                    f"but {length} in {buffer.name!r}"
                )
            needed = f"dimension {dim} of {buffer.name!r} must be {extent}"
            if unknown:
                raise ArgumentError(f"{needed}, but no {unknown[0].name} >= 0 makes that {length}")
            if extent.variables:
                used = {var: sizes[var] for var in extent.variables}
                needed += f", which is {expected} with {_listed(used)}"
            raise ArgumentError(f"{needed}, got {length}")
        if len(waiting) in (0, len(pending)):
            return sizes
        pending = waiting


def _root(extent: Expr, var: Var, length: int, sizes: Mapping[Var, int]) -> int | None:
    """The `var` at which a monotonic extent reaches `length`, or None if several values fit."""
    if isinstance(extent, Var):
        return length

    def excess(value: int) -> int:
        return index_value(extent, {**sizes, var: value}) - length

    first, slope = excess(0), excess(1) - excess(0)
    root = max(0, -first // slope) if slope else 0
    if excess(root):
        sign = 1 if excess(MAX_SIZE) >= first else -1
        root = bisect_left(range(MAX_SIZE), 0, key=lambda value: sign * excess(value))
    if excess(root):
        # Only a linear extent is known to have no root at all.
        return root if excess(1 << 32) == first + (slope << 32) else None
    # The last is a multiple of most periods away, and so fits an extent such as N % 4 too.
    others = (root - 1, root + 1, root + (1 << 32) * 315)
    return None if any(value >= 0 and not excess(value) for value in others) else root

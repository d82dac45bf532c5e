"""Decides whether arrays have the declared strides, or need a variant of the code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.sizes import index_value, shape_of
from tcsched.runtime.arrays.layout import Shape, row_major, same_addresses


def stride_variable(tensor: str, dim: int) -> Var:
    return Var(f"{tensor}:stride{dim}")


def restrided(
    buffers: Sequence[Buffer],
    strides: Sequence[Shape],
    sizes: Mapping[Var, int],
    in_bytes: Collection[str] = (),
) -> tuple[tuple[Buffer, ...], dict[Var, int]]:
    """A new buffer for each whose strides are not as declared, and the values of all variables.

    Strides count elements, but for the buffers named in `in_bytes`, which are always replaced.
    """
    arguments = list(zip(buffers, strides, strict=True))
    sizes = {**_guessed(arguments), **sizes}
    changed, values = [], dict(sizes)
    for buffer, actual in arguments:
        shape, is_bytes = shape_of(buffer, sizes), buffer.name in in_bytes
        declared = row_major(shape)
        if buffer.strides is not None:
            declared = tuple([index_value(stride, sizes) for stride in buffer.strides])
        if not is_bytes and same_addresses(shape, declared, actual):
            continue
        # A constant 1 lets vectors load and store whole; every other stride is an argument.
        steps: list[Var | int] = [1] * len(shape)
        for dim, stride in enumerate(actual):
            if is_bytes or (stride != 1 and shape[dim] != 1):
                steps[dim] = var = stride_variable(buffer.name, dim)
                values[var] = stride
        changed.append(Buffer(buffer.name, buffer.dtype, buffer.shape, steps))
    return tuple(changed), values


def _guessed(arguments: Sequence[tuple[Buffer, Shape]]) -> dict[Var, int]:
    """A guess at the variables in declared strides. Where it is wrong, a variant runs."""
    pairs = [pair for b, actual in arguments for pair in zip(b.strides or (), actual, strict=False)]
    guess = {var: 0 for declared, _ in pairs for var in declared.variables}
    return guess | {declared: step for declared, step in pairs if isinstance(declared, Var)}

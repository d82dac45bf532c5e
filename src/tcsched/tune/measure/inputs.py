"""Inputs to check and time kernels on. They are random: zeros or ones would hide a wrong result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Buffer, Checked, Load, Node, Var
from tcsched.expr.sizes import index_value, shape_of
from tcsched.expr.stage import Axis, Program
from tcsched.expr.traverse import walk
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.layout import row_major, stand_in
from tcsched.runtime.arrays.signature import Signature

_PERIOD = 1_000_003  # of a large array's values: a prime, so that no stride is in step with it
# By a float's bytes, the bits that rounding may cost. A double keeps more than a float ever has.
_LAST_BITS = {2: 1, 4: 6, 8: 22}


def bind(program: Program, arrays: Any) -> tuple[dict[Var, int], dict[str, Array]]:
    """The value of each size, and those of the user's arrays whose values affect the time."""
    signature = Signature.of(program)
    if not isinstance(arrays, Mapping | Sequence | None) or isinstance(arrays, str):
        raise ArgumentError(f"arrays= takes a list or a dict, not {type(arrays).__name__}")
    parts = ((), arrays) if isinstance(arrays, Mapping) else (arrays or (), {})
    given = dict(program.fixed) | {
        name: value for name, value in signature.by_name(*parts).items() if value is not None
    }
    named = {var: given[var.name] for var in program.sizes if var.name in given}
    for buffer in program.inputs:
        if buffer.name not in given and all(x.variables <= named.keys() for x in buffer.shape):
            given[buffer.name] = shape_of(buffer, named)
    dtypes = {buffer.name: buffer.dtype for buffer in program.inputs}
    shaped = {k: stand_in(v, k, dtypes[k]) if k in dtypes else v for k, v in given.items()}
    bound, sizes = signature.bind((), shaped)
    signature.check_fixed(bound)
    subscripts = subscript_limits(program, sizes)
    kept = {}
    for buffer, array in zip(program.inputs, bound, strict=True):
        if isinstance(given[buffer.name], tuple) or not array.size:
            continue
        is_mask = not buffer.dtype.is_float and array.min() != array.max()
        if is_mask or buffer in subscripts or not array.ndim:
            kept[buffer.name] = np.array(array)
    return sizes, kept


def count_points(axes: Sequence[Axis], sizes: Mapping[Var, int]) -> int:
    return math.prod(max(index_value(axis.extent, sizes), 0) for axis in axes)


def subscript_limits(program: Program, sizes: Mapping[Var, int]) -> dict[Buffer, int]:
    """For each input that subscripts are made from, the least extent that those must fit."""
    sources = {buffer: {buffer} for buffer in program.inputs}

    def origins(item: Node) -> set[Buffer]:
        if isinstance(item, Load):
            return sources.get(item.buffer, set())
        return set().union(*map(origins, item.children()))

    limits: dict[Buffer, int] = {}
    for stage in program.stages:
        for item in walk(stage):
            if isinstance(item, Checked):
                extent = index_value(item.extent, sizes)
                for buffer in origins(item.index):
                    limits[buffer] = min(extent, limits.get(buffer, extent))
        sources.setdefault(stage.target, set()).update(origins(stage.value))
    return limits


def input_sets(
    program: Program,
    sizes: Mapping[Var, int],
    kept: Mapping[str, Any],
    *,
    signed: bool = True,
    seed: int = 0,
) -> Iterator[list[Array]]:
    """Inputs that are random but for the values in `kept`, until the caller finds valid ones.

    Subscripts first span whole dimensions and then ever less, as `T(2 * I(i) - 1)` needs.
    """
    limits = {b: n for b, n in subscript_limits(program, sizes).items() if b.name not in kept}
    rng = np.random.default_rng(seed)
    arrays = {b: random_array(b, sizes, rng, signed=signed) for b in program.inputs}
    for buffer, array in arrays.items():
        if buffer.name in kept:
            array[...] = kept[buffer.name]
    for shift in range(max([1, *limits.values()]).bit_length()):
        for low in (0, 1) if limits else (0,):
            for buffer, limit in limits.items():
                high = min(low + max(limit >> shift, 1), buffer.dtype.limits[1] + 1)
                arrays[buffer][...] = rng.integers(low, int(high), arrays[buffer].shape)
            yield list(arrays.values())


def perturbed(
    program: Program, sizes: Mapping[Var, int], inputs: Sequence[Array], rng: np.random.Generator
) -> list[Array]:
    """Copies with the same strides, in which the last bits of the floats are changed at random."""
    index_inputs, found = subscript_limits(program, sizes), []
    for buffer, array in zip(program.inputs, inputs, strict=True):
        if buffer.dtype.is_float and buffer not in index_inputs:
            copy = _strided(array.shape, [x // array.itemsize for x in array.strides], buffer)[1]
            bits = np.dtype(f"u{array.itemsize}")
            flips = rng.integers(0, 1 << _LAST_BITS[array.itemsize], array.shape, bits)
            copy.view(bits)[...] = array.view(bits) ^ flips
            array = copy
        found.append(array)
    return found


def _strided(shape: Sequence[int], strides: Sequence[int], buffer: Buffer) -> tuple[Array, Array]:
    """A block of memory, and an array in it whose strides are so many elements."""
    dtype = buffer.dtype
    reach = [max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True)]
    block = np.empty(sum(map(abs, reach)) + 1, dtype.numpy)
    offset = -sum(min(distance, 0) for distance in reach) * dtype.size
    return block, np.ndarray(shape, dtype.numpy, block, offset, [s * dtype.size for s in strides])


def random_array(
    buffer: Buffer, sizes: Mapping[Var, int], rng: np.random.Generator, *, signed: bool = True
) -> Array:
    """An array with the buffer's own strides. Symbolic ones are taken to be row-major."""
    shape, dtype = shape_of(buffer, sizes), buffer.dtype
    pairs = zip(buffer.strides or (), row_major(shape), strict=False)
    values_of = {var: step for stride, step in pairs for var in stride.variables} | dict(sizes)
    strides = [index_value(x, values_of) for x in buffer.strides or ()] or row_major(shape)
    block, array = _strided(shape, strides, buffer)
    least, greatest = dtype.limits
    low, high = int(max(least, -100) if signed else 1), int(min(greatest, 100))
    values = rng.integers(low, high + 1, min(len(block), _PERIOD), np.int8).astype(dtype.numpy)
    if dtype.is_float:
        # With so few bits, sums of products are exact, and no order of them flips a comparison.
        values[values == 0] = 1
        values /= 64
    for start in range(0, len(block), _PERIOD):
        block[start : start + _PERIOD] = values[: len(block) - start]
    return array

"""Max and average pooling."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tcsched.errors import ArgumentError
from tcsched.op import Op
from tcsched.ops.arguments import Shape, choice, image_rank, per_dimension, shown, types_of
from tcsched.ops.generated import checked_once, operator
from tcsched.ops.ready import ready
from tcsched.ops.windows import (
    WindowAxis,
    read,
    result_extents,
    scaled,
    shifted,
    where,
    window_axes,
)


@ready("input")
def pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *,
    mode: str = "max",
    count_include_pad: bool = True,
) -> tuple[Op, tuple[Any, ...]]:
    """The greatest ("max") or the mean ("avg") of each window of an (N, C, ...) array.

    The arguments are those of PyTorch's `max_pool` and `avg_pool`, in 1 to 3 dimensions.
    The keywords `outputs`, `schedule`, `target`, `options` and `cache` are those of an `Op`.
    """
    op = _op(input.shape, input.dtype, kernel_size, stride, padding, mode, count_include_pad)
    return op, (input,)


@checked_once
def _op(
    shape: Shape, dtype: Any, size: Any, stride: Any, padding: Any, mode: str, counts_padding: Any
) -> Op:
    choice("mode", mode, ("max", "avg"))
    choice("count_include_pad", counts_padding, (True, False))
    types, rank = types_of("input", dtype), image_rank(tuple(shape))
    if types.is_integer and mode == "avg":
        raise ArgumentError("mode='avg' needs floats, but 'input' is int8")
    window = per_dimension("kernel_size", size, rank, 1)
    steps = window if stride is None else per_dimension("stride", stride, rank, 1)
    pads = per_dimension("padding", padding, rank, 0)
    if any(pad >= extent for pad, extent in zip(pads, window, strict=True)):
        raise ArgumentError(
            f"the padding, {shown(pads)}, must be less than the window, {shown(window)}"
        )
    dims = window_axes(steps, [(pad, pad) for pad in pads], [1] * rank, [1] * rank)
    result_extents(dims, shape[2:], window, "window")
    dims = [replace(d, window=str(extent)) for d, extent in zip(dims, window, strict=True)]

    at = f"(n,c,{','.join(d.index for d in dims)})"
    ranges = [d.range for d in dims] + [f"{d.offset} in 0:{d.window}" for d in dims]
    clauses = where("n in 0:N", "c in 0:C", *ranges)
    if mode == "max":
        least = "int8(-128)" if types.is_integer else "-1.0 / 0.0"
        statements = [f"Y{at} max=! {read(dims, 'c', least)}{clauses}"]
    else:
        total = "Sum" if types.is_rounded else "Y"
        terms = str(math.prod(window))
        if any(pads) and not counts_padding:
            terms = f"({' * '.join(map(_covered, dims))})"
        statements = [f"{total}{at} +=! {read(dims, 'c', '0')}{clauses}"]
        statements.append(f"Y{at} = {total}{at} / {terms}")
    inputs = (f"{types.operand}(N,C,{','.join(d.image for d in dims)}) X",)
    result = f"{types.operand}(N,C,{','.join(f'O{d.image}' for d in dims)}) Y"
    return operator("pool", inputs, result, statements)


def _covered(dim: WindowAxis) -> str:
    """How much of the window lies in the image."""
    if not dim.before:
        return dim.window
    start = shifted(scaled(dim.stride, dim.index), -dim.before)
    return f"(min({start} + {dim.window}, {dim.image}) - max({start}, 0))"

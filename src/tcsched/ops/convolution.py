"""Convolution, with what follows it in a network fused in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tcsched.errors import ArgumentError
from tcsched.op import Op
from tcsched.ops.arguments import (
    Described,
    Shape,
    Types,
    choice,
    count,
    image_rank,
    per_dimension,
    require_type,
    shown,
    types_of,
)
from tcsched.ops.generated import checked_once, operator
from tcsched.ops.ready import ready
from tcsched.ops.windows import WindowAxis, read, result_extents, shifted, where, window_axes

# ReLU is not max(v, 0), whose gradient at 0 would be a half. In the sigmoid, e is exp(-|v|):
# exp(-v) overflows far below 0, and the gradient there would be NaN.
_ACTIVATIONS = {
    None: "v",
    "relu": "(v <= 0 ? 0 : v)",
    "elu": "(v > 0 ? v : expm1(v))",
    "sigmoid": "(v < 0 ? e : 1) / (1 + e)",
}


class _ConvSpec(NamedTuple):
    """What the def's text depends on, besides the window. A residual is cropped at `starts`."""

    types: Types
    groups: int
    per_group: int  # filters
    has_bias: bool
    activation: str | None
    merge: str
    starts: Shape | None


@ready("input", "weight", "bias", "residual")
def conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    upsample: Any = 1,
    activation: str | None = None,
    residual: Any = None,
    merge: str = "add",
    crop: Any = None,
) -> tuple[Op, tuple[Any, ...]]:
    """The convolution of an (N, C, ...) array with (K, C / groups, ...) filters, in 1-D to 3-D.

    The first seven arguments are those of PyTorch's `conv2d`. `upsample` first repeats each element
    of the input. `activation` is "relu", "elu" or "sigmoid". `residual` is cropped to the result,
    from `crop` on or else in the centre. With `merge="add"` it is added before the activation, and
    with "cat" its channels follow the result's.
    The keywords `outputs`, `schedule`, `target`, `options` and `cache` are those of an `Op`.
    """
    op = _op(
        (input.shape, input.dtype),
        (weight.shape, weight.dtype),
        None if bias is None else (bias.shape, bias.dtype),
        None if residual is None else (residual.shape, residual.dtype),
        stride, padding, dilation, groups, upsample, activation, merge, crop,
    )  # fmt: skip
    inputs = (input, weight) if bias is None else (input, weight, bias)
    return op, inputs if residual is None else (*inputs, residual)


@checked_once
def _op(
    image: Described,
    weight: Described,
    bias: Described | None,
    residual: Described | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    upsample: Any,
    activation: str | None,
    merge: str,
    crop: Any,
) -> Op:
    choice("activation", activation, list(_ACTIVATIONS))
    choice("merge", merge, ("add", "cat"))
    types = types_of("input", image[1])
    require_type("weight", weight[1], types.operand, "input", types)
    for name, other in ("bias", bias), ("residual", residual):
        require_type(name, other and other[1], types.result, "input", types)
    if types.is_integer and activation in ("elu", "sigmoid"):
        raise ArgumentError(f"activation={activation!r} needs floats, but 'input' is int8")
    shape, filters, groups = tuple(image[0]), tuple(weight[0]), count("groups", groups)
    rank = image_rank(shape)
    _check_channels(shape, filters, groups)
    if bias is not None and tuple(bias[0]) != filters[:1]:
        raise ArgumentError(f"'bias' needs the shape {filters[:1]}, not {tuple(bias[0])}")
    steps = per_dimension("stride", stride, rank, 1)
    gaps = per_dimension("dilation", dilation, rank, 1)
    pads = _pads(padding, filters[2:], steps, gaps)
    dims = window_axes(steps, pads, gaps, per_dimension("upsample", upsample, rank, 1))
    result = (shape[0], filters[0], *result_extents(dims, shape[2:], filters[2:], "filter"))
    starts = None
    if residual is not None:
        starts = _crop_starts(tuple(residual[0]), result, merge, crop)
    elif crop is not None:
        raise ArgumentError("crop= is for a residual, which is not given")
    # Where a filter sees one element, it is less work to repeat the sums than the input.
    summed = [
        replace(d, upsample=1) if (extent, d.stride, d.before, d.after) == (1, 1, 0, 0) else d
        for d, extent in zip(dims, filters[2:], strict=True)
    ]
    spec = _ConvSpec(
        types, groups, filters[0] // groups, bias is not None, activation, merge, starts
    )
    return _written(spec, summed, dims)


def _check_channels(shape: Shape, filters: Shape, groups: int) -> None:
    if len(filters) != len(shape):
        raise ArgumentError(
            f"'weight' needs {len(shape)} dimensions, as 'input' has, but its shape is {filters}"
        )
    if filters[1] * groups != shape[1]:
        each = f" in each of {groups} groups" * (groups > 1)
        raise ArgumentError(f"'input' has {shape[1]} channels, but 'weight' has {filters[1]}{each}")
    if filters[0] % groups:
        raise ArgumentError(f"{filters[0]} filters do not divide into {groups} groups")


def _pads(padding: Any, window: Shape, steps: Shape, gaps: Shape) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(pad, pad) for pad in per_dimension("padding", padding, len(window), 0)]
    choice("padding", padding, ("valid", "same"))
    if padding == "valid":
        return [(0, 0)] * len(window)
    if max(steps) > 1:
        raise ArgumentError(f"padding='same' needs a stride of 1, not {shown(steps)}")
    totals = [gap * (extent - 1) for gap, extent in zip(gaps, window, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _crop_starts(shape: Shape, result: Shape, merge: str, crop: Any) -> Shape:
    same = 2 if merge == "add" else 1
    if len(shape) != len(result) or shape[:same] != result[:same]:
        shared = "batch and channels" if merge == "add" else "batch"
        raise ArgumentError(
            f"'residual' needs the rank, {shared} of the result {result}, but its shape is {shape}"
        )
    spare = [whole - part for whole, part in zip(shape[2:], result[2:], strict=True)]
    starts = tuple(max(room, 0) // 2 for room in spare)
    if crop is not None:
        starts = per_dimension("crop", crop, len(spare), 0)
    if any(start > room for start, room in zip(starts, spare, strict=True)):
        raise ArgumentError(
            f"'residual' is {shown(shape[2:])}, too small for a crop of {shown(result[2:])}"
            + f" from {starts} on" * (crop is not None)
        )
    return starts


def _written(spec: _ConvSpec, summed: Sequence[WindowAxis], dims: Sequence[WindowAxis]) -> Op:
    """`summed` is `dims` without the upsampling that is left until after the sums."""
    types, depth = spec.types, "C" if spec.groups == 1 else "CG"
    place, offsets = ",".join(d.index for d in dims), ",".join(d.offset for d in dims)
    sizes, window = ",".join(d.image for d in dims), ",".join(d.window for d in dims)
    inputs = [f"{types.operand}(N,C,{sizes}) X", f"{types.operand}(K,{depth},{window}) F"]
    is_cat = spec.starts is not None and spec.merge == "cat"
    is_split = spec.groups > 1 and spec.per_group != 1
    is_moved = is_cat or is_split or summed != dims
    is_finished = spec.has_bias or spec.activation is not None or spec.starts is not None
    total = "Sum" if is_moved or (is_finished and types.is_rounded) else "Y"

    if is_split:
        left, channel, kept = "g,k", "g * CG + c", f"k / {spec.per_group}, k % {spec.per_group}"
        filter_, ranges = (
            f"{spec.per_group} * g + k",
            f"g in 0:{spec.groups}, k in 0:{spec.per_group}",
        )
    else:
        left = kept = filter_ = "k"
        channel, ranges = "c" if spec.groups == 1 else "k * CG + c", "k in 0:K"
    statements = [
        f"{total}(n,{left},{place}) +=! {read(summed, channel, '0')} * F({filter_},c,{offsets})"
        + where("n in 0:N", ranges, f"c in 0:{depth}", *[d.range for d in summed])
    ]

    at = [
        d.index if d == s else f"{d.index} / {d.upsample}"
        for d, s in zip(dims, summed, strict=True)
    ]
    value = f"{total}(n,{kept},{','.join(at)})"
    final, channels = _ACTIVATIONS[spec.activation], "K"
    if spec.has_bias:
        inputs.append(f"{types.result}(K) Bias")
        value += " + Bias(k)"
    if spec.starts is not None:
        extents = ",".join(f"Z{d.image}" for d in dims)
        inputs.append(f"{types.result}(N,{'ZK' if is_cat else 'K'},{extents}) Z")
        cropped = ", ".join(shifted(d.index, x) for d, x in zip(dims, spec.starts, strict=True))
        if is_cat:
            final, channels = f"k < K ? {final} : Z(n, k - K, {cropped})", "K + ZK"
        else:
            value += f" + Z(n, k, {cropped})"
    if is_moved or is_finished:
        clauses = [f"v = {value}", *["e = exp(v < 0 ? v : -v)"] * (spec.activation == "sigmoid")]
        clauses += ["n in 0:N", f"k in 0:{channels}", *[d.range for d in dims]]
        statements.append(f"Y(n,k,{place}) = {final}{where(*clauses)}")
    extents = ",".join(f"O{d.image}" for d in dims)
    result = f"{types.result}(N,{'OK' if is_cat else 'K'},{extents}) Y"
    return operator("conv", inputs, result, statements)

"""The problems `gemm`, `conv` and `pool`, with their vendors' calls and their checks in NumPy."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tcsched import ops
from tcsched.cli.problem import Arrays, Problem, Vendor, by_name
from tcsched.errors import ArgumentError
from tcsched.frontend.tc.limits import ELEMENTS
from tcsched.hardware.host import host
from tcsched.ops.product import LAYOUTS
from tcsched.runtime.arrays.arguments import Array

Shape = tuple[int, ...]

_STEPS = "pad_d,pad_h,pad_w,stride_d,stride_h,stride_w"
# The numbers of --shape, their defaults, and the inputs.
READY = {
    "gemm": ("M,N,K", "2048,2048,2048", ("A", "B")),
    "conv": (f"D,H,W,C,N,K,T,R,S,{_STEPS}", "1,70,14,512,128,64,1,7,7,0,0,0,1,1,1", ("X", "F")),
    "pool": (f"D,H,W,N,K,T,R,S,{_STEPS}", "1,70,14,128,64,1,7,7,0,0,0,1,1,1", ("X",)),
}
_TOLERANCES = {"float32": 1e-4, "float64": 1e-11, "int32": 0.0}
_LARGEST = 2**31 - 1
_CHUNK = 1 << 20


def ready_problem(
    what: str,
    shape: str | None,
    layout: str | None,
    dtype: str | None,
    name: str | None,
    arrays: Arrays | None,
) -> Problem:
    fields, default, names = READY[what]
    sizes = _sizes(what, fields, default if shape is None else shape)
    layout = ("NT" if arrays is None else "NN") if layout is None else layout.upper()
    if layout not in LAYOUTS:
        raise ArgumentError(f"--layout is one of {', '.join(LAYOUTS)}, not {layout!r}")
    head, given = f"gemm {layout}" if what == "gemm" else what, {}
    element: str | None = "int8" if dtype == "int8x4" else dtype or "float32"
    label = f"{head} {','.join(map(str, sizes.values()))} {element}"
    if arrays is not None:
        given = {key: np.asarray(x) for key, x in by_name(what, names, arrays).items()}
        found = given[names[0]].dtype.name
        if dtype is not None and element != found:
            raise ArgumentError(f"--dtype is {dtype}, but {names[0]!r} is {found}")
        label = " ".join([head, *["x".join(map(str, given[key].shape)) for key in names], found])
        element = None
    operands: list[Any] = [given[key] for key in names if given]

    kind: Callable[..., Problem]
    if what == "gemm":
        shapes = [
            (sizes["M"], sizes["K"])[:: 1 if layout[0] == "N" else -1],
            (sizes["K"], sizes["N"])[:: 1 if layout[1] == "N" else -1],
        ]
        _check_shapes(operands, shapes, shape is not None, label)
        if not operands:  # a column-major matrix is its row-major transpose, and (AB)' = B'A'
            operands, layout = [x[::-1] for x in reversed(shapes)], layout[::-1]
        binding = ops.gemm.bind(*operands, layout=layout, dtype=element)
        kind = partial(_Gemm, layout=layout)
    else:
        rank = _least_rank(sizes) if shape is not None or not operands else 1
        rank = max(rank, operands[0].ndim - 2) if operands else rank
        image, window, pads, strides = (row[-rank:] for row in _geometry(sizes))
        channels = sizes["C" if what == "conv" else "K"]
        shapes = [(sizes["N"], channels, *image), (sizes["K"], channels, *window)][: len(names)]
        _check_shapes(operands, shapes, shape is not None, label)
        operands = operands or shapes
        if what == "conv":
            binding = ops.conv.bind(*operands, stride=strides, padding=pads, dtype=element)
            kind = partial(_Conv, pads=pads, strides=strides)
        elif given and shape is None:
            raise ArgumentError(f"pool needs --shape {fields}, for its window")
        else:
            binding = ops.pool.bind(*operands, window, strides, pads, dtype=element)
            kind = partial(_Pool, window=window, pads=pads, strides=strides)
    try:
        return kind(*binding, name, label, given)
    except ArgumentError:  # all else has been checked
        raise ArgumentError(f"{label} is too large: the result has over 2^56 elements") from None


def _sizes(what: str, fields: str, text: str) -> dict[str, int]:
    names, parts = fields.split(","), text.split(",") if text.strip() else []
    if len(parts) != len(names):
        raise ArgumentError(
            f"--shape for {what} takes {len(names)} numbers ({fields}), got {len(parts)}"
        )
    for name, part in zip(names, parts, strict=True):
        least = 0 if name.startswith("pad") else 1
        if not re.fullmatch(r"[0-9]{1,30}", part.strip()) or int(part) < least:
            raise ArgumentError(f"{name} in --shape must be an integer from {least}, not {part!r}")
        if int(part) > _LARGEST:
            raise ArgumentError(f"{name} in --shape is too large: the limit is {_LARGEST}")
    return dict(zip(names, map(int, parts), strict=True))


def _geometry(sizes: dict[str, int]) -> list[Shape]:
    """The image, window, pads and strides, in three dimensions."""
    groups = ["DHW", "TRS", _STEPS.split(",")[:3], _STEPS.split(",")[3:]]
    return [tuple(sizes[name] for name in group) for group in groups]


def _least_rank(sizes: dict[str, int]) -> int:
    """Without the leading dimensions that are flat."""
    rows = _geometry(sizes)[:3]
    return 3 - next(d for d in range(3) if d == 2 or [x[d] for x in rows] != [1, 1, 0])


def _check_shapes(arrays: list[Array], shapes: list[Any], is_given: bool, label: str) -> None:
    if any(math.prod(shape) > ELEMENTS for shape in shapes):
        raise ArgumentError(f"{label} is too large: an input has over 2^56 elements")
    if is_given and arrays and (found := [x.shape for x in arrays]) != shapes:
        expected, got = (" and ".join(map(str, x)) for x in (shapes, found))
        raise ArgumentError(f"--shape means arrays of shape {expected}, but they are {got}")


@dataclass(eq=False)
class _Gemm(Problem):
    layout: str
    note = (
        "the kernel is row-major: for BLAS's column-major C = op(A) op(B), "
        "pass B first and A second"
    )

    def vendor(self, on_gpu: bool) -> Vendor | None:
        if self.program.inputs[0].dtype.is_float:
            return Vendor("PyTorch" if on_gpu else "NumPy", self._product)
        # Without these instructions PyTorch runs plain loops, which BLAS on floats far outruns.
        if on_gpu or host().target.has("avx512vnni"):
            return Vendor("PyTorch", lambda *x: import_module("torch")._int_mm(*self._operands(x)))
        return Vendor("NumPy", self._through_floats)

    def _through_floats(self, a: Array, b: Array) -> Any:
        """A sum of up to 1,024 products of int8 is exact in float32."""
        exact = np.float32 if self._operands((a, b))[0].shape[1] <= 1024 else np.float64
        return self._product(a.astype(exact), b.astype(exact)).astype(np.int32)

    def _operands(self, inputs: Sequence[Any]) -> list[Any]:
        return [x.T if letter == "T" else x for x, letter in zip(inputs, self.layout, strict=True)]

    def _product(self, a: Any, b: Any) -> Any:
        return (a.T if self.layout[0] == "T" else a) @ (b.T if self.layout[1] == "T" else b)

    def _fault(self, inputs: Sequence[Any], results: list[Array]) -> str:
        a, b = self._operands(inputs)
        weights = _weights(len(a))
        expected = _mixed(_mixed(weights, a), b)
        return _differs(_mixed(weights, results[0]), expected, results[0], inputs, a.size)


@dataclass(eq=False)
class _Conv(Problem):
    pads: Shape
    strides: Shape

    def vendor(self, on_gpu: bool) -> Vendor | None:
        if not self.program.inputs[0].dtype.is_float:
            return None
        name, steps = f"conv{len(self.pads)}d", (self.strides, self.pads)
        return Vendor(
            "PyTorch", lambda x, f: getattr(import_module("torch"), name)(x, f, None, *steps)
        )

    def _fault(self, inputs: Sequence[Any], results: list[Array]) -> str:
        images, filters = inputs
        weights = _weights(len(filters))
        mixed = _mixed(weights, filters)
        taps = mixed.reshape(len(mixed), -1).T
        sizes = images.shape[2:], filters.shape[2:], self.pads, self.strides, results[0].shape[2:]
        shifts = [*_shifts(*sizes)]
        for image, result in zip(images, results[0], strict=True):
            expected = np.zeros(result.shape[1:])
            wide = image.astype(float)
            for tap, (to, source) in zip(taps, shifts, strict=True):
                expected[to] += np.einsum("c,c...->...", tap, wide[:, *source])
            found = _mixed(weights, result)
            if fault := _differs(found, expected, result, (image, filters), filters.size):
                return fault
        return ""


@dataclass(eq=False)
class _Pool(Problem):
    window: Shape
    pads: Shape
    strides: Shape

    def vendor(self, on_gpu: bool) -> Vendor | None:
        name, steps = f"max_pool{len(self.pads)}d", (self.window, self.strides, self.pads)
        return Vendor("PyTorch", lambda x: getattr(import_module("torch"), name)(x, *steps))

    def _fault(self, inputs: Sequence[Any], results: list[Array]) -> str:
        expected, least = inputs[0], self.program.inputs[0].dtype.limits[0]
        steps = zip(self.window, self.pads, self.strides, strict=True)
        for dim, (side, pad, stride) in enumerate(steps, 2):
            image = np.moveaxis(expected, dim, -1)  # a maximum can be taken one dimension at a time
            extent = results[0].shape[dim]
            expected = np.full_like(image, least, shape=(*image.shape[:-1], extent))
            for to, source in _shifts(image.shape[-1:], (side,), (pad,), (stride,), (extent,)):
                np.maximum(expected[..., *to], image[..., *source], out=expected[..., *to])
            expected = np.moveaxis(expected, -1, dim)
        return "" if np.array_equal(expected, results[0], equal_nan=True) else "gave a wrong result"


def _shifts(
    image: Shape, window: Shape, pads: Shape, strides: Shape, result: Shape
) -> Iterator[tuple[Any, Any]]:
    """For each place in the window: the part of the result that reads the image, and what part."""
    for offsets in np.ndindex(window):
        to, source = [], []
        for size, offset, pad, step, count in zip(
            image, offsets, pads, strides, result, strict=True
        ):
            first = max(-((offset - pad) // step), 0)
            stop = max(min((size - 1 + pad - offset) // step + 1, count), first)
            to.append(slice(first, stop))
            source.append(slice(first * step + offset - pad, stop * step + offset - pad, step))
        yield tuple(to), tuple(source)


def _weights(count: int) -> Array:
    """For Freivalds' check: a linear result is checked whole through a random mix of its rows."""
    return np.random.default_rng(1).choice([-3.0, -2, -1, 1, 2, 3], count)


def _mixed(weights: Array, rows: Array) -> Array:
    """The weighted sum of the rows, in float64."""
    total: Array = np.einsum("i,i...->...", weights, rows, dtype=float)
    return total


def _differs(
    found: Array, expected: Array, result: Array, inputs: Sequence[Any], terms: int
) -> str:
    """Rounding may err in proportion to a typical sum of that many products."""
    sizes = [np.abs(x.reshape(-1)[:_CHUNK], dtype=float).max() for x in inputs]
    allowed = _TOLERANCES[result.dtype.name] * math.prod(sizes) * math.sqrt(terms)
    return "" if np.abs(found - expected).max() <= allowed else "gave a wrong result"

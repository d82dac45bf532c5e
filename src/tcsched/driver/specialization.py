"""What an operator is compiled for: shapes, strides and the values of sizes, from any arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.expr import arith
from tcsched.expr.arith import Index
from tcsched.expr.nodes import Expr
from tcsched.frontend.tc import Definition, Parameter
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.foreign import device_name, host_view, is_tensor
from tcsched.runtime.arrays.layout import Shape, as_input, row_major, same_addresses, stand_in
from tcsched.runtime.arrays.strides import stride_variable

if TYPE_CHECKING:
    from tcsched.expr.stage import Program

Extents = tuple[Index, ...]
Generalize = Callable[[tuple[Shape, ...], Mapping[str, int]], Mapping[str, Extents] | None]


class ArrayLayout(NamedTuple):
    shape: Shape
    strides: Shape  # in elements


class Specialization(NamedTuple):
    """Each input's shape, the strides of tensors that are not row-major, and integer sizes."""

    shapes: tuple[Extents, ...]
    strides: tuple[tuple[str, Extents], ...]
    values: tuple[tuple[str, int], ...]

    def program(self, definition: Definition) -> Program:
        # A kernel fills a new output with the neutral element itself. So one program, with one
        # set of loops to schedule, serves calls with and without `outputs=`.
        return definition.template.instantiate(
            self.shapes, strides=dict(self.strides), values=dict(self.values), accumulate=True
        )


def specialize(
    definition: Definition, inputs: Sequence[Any], outputs: Sequence[Any], generalize: Generalize
) -> Specialization:
    """For arrays of any kind, or shapes. Nothing is copied or converted.

    `generalize` gives the shapes of the tensors with variables for the dynamic sizes, or None.
    """
    values, layouts = {}, {}
    for value, parameter in zip(inputs, definition.parameters, strict=True):
        if parameter.is_size and isinstance(value, tuple):
            raise ArgumentError(f"{parameter.name!r} is a size, so give its value, not a shape")
        layouts[parameter.name] = layout = input_layout(value, parameter)
        if parameter.is_size and not layout.shape:  # `instantiate` refuses another rank
            values[parameter.name] = size_value(value, parameter)
    exact = {name: layout.shape for name, layout in layouts.items()}
    shapes: Mapping[str, Extents] = generalize(tuple(exact.values()), values) or exact
    for name, value in zip(definition.results, outputs, strict=False):
        found = _layout(value, f"output {name!r}")
        # The call refuses any other output, and needs no schedule for it.
        if found and len(found.shape) == definition.ranks[name] and not _repeats(found):
            layouts[name] = found
    strides = [
        (name, declared)
        for name, layout in layouts.items()
        if (declared := declared_strides(name, layout, shapes.get(name, layout.shape)))
    ]
    own = tuple([shapes[parameter.name] for parameter in definition.parameters])
    return Specialization(own, tuple(strides), tuple(values.items()))


def size_value(value: Any, parameter: Parameter) -> int:
    return int(as_input(on_host(value), parameter.name, parameter.dtype))


def shape_or_size(value: Any, parameter: Parameter) -> Shape | int:
    """An argument's shape, or its value if it is a size. A tuple is data here."""
    if parameter.is_size:
        return size_value(value, parameter)
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return input_layout(list(value) if isinstance(value, tuple) else value, parameter).shape


def on_host(value: Any) -> Any:
    """The value itself, or a copy in host memory."""
    if device_name(value) == "cpu":
        return value
    if is_tensor(value):
        return value.detach().cpu()
    return value.get() if hasattr(value, "get") else np.from_dlpack(value, device="cpu")


def input_layout(value: Any, parameter: Parameter) -> ArrayLayout:
    name, dtype = parameter.name, parameter.dtype
    if isinstance(value, tuple):
        shape = stand_in(value, name, dtype).shape
        return ArrayLayout(shape, row_major(shape))
    if device_name(value) != "cpu":
        return _device_layout(value)
    view = host_view(value, repr(name))
    if view is None or view.dtype.kind not in "biuf":
        view = as_input(value, name, dtype)
    elif view.dtype != dtype.numpy:
        view = np.empty_like(view, dtype.numpy)  # laid out as the converted array will be
    return _host_layout(view)


def _layout(value: Any, subject: str) -> ArrayLayout | None:
    if device_name(value) != "cpu":
        return _device_layout(value)
    view = host_view(value, subject)
    return None if view is None or not view.itemsize else _host_layout(view)


def _host_layout(array: Array) -> ArrayLayout:
    """A stride that is not whole elements counts as one that leaves gaps."""
    strides = []
    for stride in array.strides:
        whole, rest = divmod(abs(stride), array.itemsize)
        strides.append((whole + 2 if rest else whole) * (-1 if stride < 0 else 1))
    return ArrayLayout(array.shape, tuple(strides))


def _device_layout(value: Any) -> ArrayLayout:
    from tcsched.runtime.cuda.arrays import describe

    array = describe(value)
    assert array is not None
    return ArrayLayout(tuple(array.shape), tuple(array.strides))


def _repeats(layout: ArrayLayout) -> bool:
    return any(extent > 1 and not stride for extent, stride in zip(*layout, strict=True))


def declared_strides(name: str, layout: ArrayLayout, extents: Extents) -> Extents | None:
    """The strides to compile for, or None if row-major. One over a dynamic extent varies too."""
    shape, actual = layout
    if same_addresses(shape, actual, row_major(shape)):
        return None
    strides: list[Index] = list(row_major(shape))
    if any(isinstance(extent, Expr) for extent in extents):
        extents = tuple(arith.as_factors(extents))
        strides = [arith.product(extents[dim + 1 :]) for dim in range(len(shape))]
    varies, inner = False, None
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(actual[dim]), shape[dim])):
        if isinstance(extents[dim], int) and shape[dim] == 1:
            continue
        strides[dim] = actual[dim]
        if varies and inner is not None:
            strides[dim] = stride_variable(name, dim)
            if actual[dim] == actual[inner] * shape[inner]:
                strides[dim] = arith.mul(strides[inner], extents[inner])
        if actual[dim]:
            varies, inner = varies or isinstance(extents[dim], Expr), dim
    return tuple(strides)

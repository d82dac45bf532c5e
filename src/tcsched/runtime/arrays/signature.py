"""How the arguments of a call meet a program's buffers and sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tcsched.errors import ArgumentError, counted, suggestion, warn_user
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.sizes import MAX_SIZE, shape_of, solve
from tcsched.runtime.arrays.arguments import Array, as_array, checked_output
from tcsched.runtime.arrays.layout import allocator, stand_in
from tcsched.runtime.arrays.overlap import may_overlap

if TYPE_CHECKING:
    from tcsched.expr.stage import Program


@dataclass(frozen=True, eq=False, repr=False)
class Signature:
    """What a program takes and gives. `fixed` has the inputs whose values are compiled in.

    `neutral` has the starting value of each output that is accumulated into, by name. `unreset`
    has the reducer of each tensor, output or not, whose first statement lacks its `!`.
    `guard` raises for sizes at which the program must not run.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    fixed: tuple[tuple[str, int], ...] = ()
    neutral: dict[str, Any] = field(default_factory=dict)
    unreset: dict[str, str] = field(default_factory=dict)
    guard: Callable[[Mapping[Var, int]], None] | None = field(default=None, compare=False)

    @staticmethod
    def of(program: Program) -> Signature:
        return Signature(
            program.inputs,
            program.outputs,
            program.sizes,
            program.fixed,
            program.neutral,
            dict(program.unreset),
            program.guard,
        )

    @property
    def accumulated(self) -> list[Buffer]:
        return [buffer for buffer in self.outputs if buffer.name in self.neutral]

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Array], dict[Var, int]]:
        """The inputs as arrays, and the value of every size."""
        values, given = self.in_order(args, kwargs)
        arrays = [as_array(x, b.name, b.dtype) for x, b in zip(values, self.inputs, strict=True)]
        for buffer, array in zip(self.inputs, arrays, strict=True):
            if array.ndim != len(buffer.shape):
                needed = counted(len(buffer.shape), "dimension")
                raise ArgumentError(f"{buffer.name!r} needs {needed}, got {array.ndim}")
        named = {Var(name): size for name, size in given.items()}
        sizes = solve(self.inputs, [array.shape for array in arrays], named)
        for var in self.sizes:
            if var not in sizes:
                raise ArgumentError(
                    f"the input shapes do not fix size {var.name!r}; pass it as {var.name}=..."
                )
        if self.guard is not None:
            self.guard(sizes)
        for buffer in self.outputs:
            shape_of(buffer, sizes)
        return arrays, sizes

    def in_order(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, int]]:
        """The inputs by position, and the sizes that are given by name."""
        given = self.by_name(args, kwargs)
        if missing := [repr(buffer.name) for buffer in self.inputs if buffer.name not in given]:
            raise ArgumentError(f"missing {counted(len(missing), 'input')}: {', '.join(missing)}")
        inputs = tuple([given.pop(buffer.name) for buffer in self.inputs])
        return inputs, {name: _size(name, value) for name, value in given.items()}

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs and sizes that a call gives."""
        names = [buffer.name for buffer in self.inputs]
        if len(args) > len(names):
            expected = counted(len(names), "input") + (f" ({', '.join(names)})" if names else "")
            raise ArgumentError(f"expected {expected}, got {len(args)}")
        given = dict(zip(names, args, strict=False))
        known = names + [var.name for var in self.sizes]
        for name, value in kwargs.items():
            if name in given:
                raise ArgumentError(f"{name!r} is given twice, by position and by name")
            if name not in known:
                is_output = any(buffer.name == name for buffer in self.outputs)
                hint = "; pass a result as outputs=" if is_output else suggestion(name, known)
                raise ArgumentError(f"{name!r} is not an input or a size{hint}")
            given[name] = value
        return given

    def check_fixed(self, inputs: Sequence[Any]) -> None:
        given = {buffer.name: value for buffer, value in zip(self.inputs, inputs, strict=True)}
        for name, value in self.fixed:
            if int(given[name]) != value:
                raise ArgumentError(
                    f"these loops were compiled for {name}={value}, not {int(given[name])}; "
                    "make others for that value, or call the Op"
                )

    def check_outputs(self, outputs: Any, sizes: Mapping[Var, int]) -> list[Array]:
        """NumPy views of `outputs=`: one array, or a list or tuple of all results."""
        arrays = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        if len(arrays) != len(self.outputs):
            names = ", ".join(buffer.name for buffer in self.outputs)
            needed = counted(len(self.outputs), "array")
            raise ArgumentError(f"outputs= needs {needed} ({names}), got {len(arrays)}")
        for position, (buffer, given) in enumerate(zip(self.outputs, arrays, strict=True)):
            array = arrays[position] = checked_output(buffer, given, shape_of(buffer, sizes))
            for other, earlier in zip(self.outputs, arrays[:position], strict=False):
                if may_overlap(array, earlier):
                    raise ArgumentError(f"outputs {other.name!r} and {buffer.name!r} overlap")
        return arrays

    def sizes_for_outputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Var, int]:
        """`bind`, where shapes may stand for inputs, and no input is needed if none has a say."""
        dtypes = {buffer.name: buffer.dtype for buffer in self.inputs}
        needed = {var.name for b in self.outputs for extent in b.shape for var in extent.variables}
        if not args and dtypes.keys().isdisjoint(kwargs) and needed <= kwargs.keys():
            given = tuple(var for var in self.sizes if var.name in kwargs)
            return Signature((), self.outputs, given).bind((), kwargs)[1]
        arrays = [*map(stand_in, args, dtypes, dtypes.values()), *args[len(dtypes) :]]
        shaped = {key: stand_in(kwargs[key], key, dtypes[key]) for key in kwargs.keys() & dtypes}
        return self.bind(arrays, {**kwargs, **shaped})[1]

    def allocators(self, sizes: Mapping[Var, int]) -> list[Callable[[], Array]]:
        """For each output, a function that makes it: row-major, with any starting value."""
        makers = []
        for buffer in self.outputs:
            make = allocator(buffer.name, shape_of(buffer, sizes), buffer.dtype.numpy)
            start = self.neutral.get(buffer.name)
            makers.append(make if start is None else partial(_filled, make, start))
        return makers

    def allocate(self, sizes: Mapping[Var, int]) -> list[Array]:
        return [make() for make in self.allocators(sizes)]

    def warn_of_unreset(self, *, outputs_given: bool) -> None:
        for name, reducer in self.unreset.items():
            if not (outputs_given and name in self.neutral):
                warn_user(
                    f"{name!r} has no value before its first '{reducer}=', so it starts from the "
                    f"neutral element; write '{reducer}=!' to say so"
                )


def _filled(make: Callable[[], Array], value: Any) -> Array:
    array = make()
    array.fill(value)
    return array


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentError(f"size {name!r} must be an integer, not {type(value).__name__}")
    if not 0 <= int(value) <= MAX_SIZE:
        raise ArgumentError(f"size {name!r} must be at least 0 and less than 2**63")
    return int(value)

"""A kernel made ready for inputs of one layout, so that repeating the call checks nothing twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched.codegen.signature import Array, Signature, shape_of, unaliased, warn_user
from tcsched.expr.nodes import Var
from tcsched.runtime.arrays import (
    Arrays,
    addressable,
    allocator,
    element_strides,
    layouts,
    row_major,
)
from tcsched.runtime.backends import Backend
from tcsched.runtime.entry import Run
from tcsched.runtime.table import remember


@dataclass(frozen=True)
class Results:
    """How a kernel's outputs start out.

    `neutral` has the starting value of each output that is accumulated into, by name. `unreset`
    has the reducer of each tensor, output or not, whose first statement lacks its `!`.
    """

    signature: Signature
    neutral: Mapping[str, Any]
    unreset: Mapping[str, str]

    def allocators(self, sizes: Mapping[Var, int]) -> list[Callable[[], Array]]:
        makers = []
        for buffer in self.signature.outputs:
            make = allocator(buffer.name, shape_of(buffer, sizes), buffer.dtype.numpy)
            start = self.neutral.get(buffer.name)
            makers.append(make if start is None else _filling(make, start))
        return makers

    def warn(self, *, outputs_given: bool) -> None:
        for name, reducer in self.unreset.items():
            if not (outputs_given and name in self.neutral):
                warn_user(
                    f"{name!r} has no value before its first '{reducer}=', so it starts from the "
                    f"neutral element; write '{reducer}=!' to say so"
                )


def _filling(make: Callable[[], Array], value: Any) -> Callable[[], Array]:
    def filled() -> Array:
        array = make()
        array.fill(value)
        return array

    return filled


class Call:
    """Its methods trust that the inputs have the layouts of those that it was made from."""

    def __init__(
        self, backend: Backend, results: Results, inputs: Arrays, sizes: Mapping[Var, int]
    ) -> None:
        self._backend, self._results, self._sizes = backend, results, sizes
        self._allocators = results.allocators(sizes)
        self._is_simple = len(self._allocators) == 1 and not results.unreset
        shapes = [shape_of(buffer, sizes) for buffer in results.signature.outputs]
        self._run = backend.bind(sizes, [*map(element_strides, inputs), *map(row_major, shapes)])
        self._runs_into: dict[Hashable, Run] = {}

    def allocate(self) -> Arrays:
        return tuple([make() for make in self._allocators])

    def fresh(self, inputs: Arrays) -> Any:
        """Runs the kernel into new arrays."""
        if self._is_simple:
            output = self._allocators[0]()
            self._run(inputs, (output,))
            return output
        self._results.warn(outputs_given=False)
        outputs = self.allocate()
        self._run(inputs, outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def into(self, inputs: Arrays, given: Any) -> Any:
        """Runs the kernel into the caller's `outputs=`."""
        outputs = tuple(given) if isinstance(given, (list, tuple)) else (given,)
        if self._results.unreset:
            self._results.warn(outputs_given=True)
        run = self._runs_into.get(layouts(outputs))
        if run and _writable_and_apart(inputs, outputs):
            run(inputs, outputs)
        else:
            self._check_and_run(inputs, outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _check_and_run(self, inputs: Arrays, outputs: Arrays) -> None:
        checked = self._results.signature.check_outputs(outputs, self._sizes)
        views = tuple(map(np.asarray, checked))
        written = tuple(map(addressable, views))
        read = tuple(unaliased(inputs, written))
        run = self._backend.bind(self._sizes, [*map(element_strides, read + written)])
        run(read, written)
        for view, copy in zip(views, written, strict=True):
            if copy is not view:
                view[...] = copy
        if layouts(read + written) == layouts(inputs + outputs):
            remember(self._runs_into, layouts(outputs), lambda: run)


def _writable_and_apart(inputs: Arrays, outputs: Arrays) -> bool:
    """A quick test, by the first and last addresses alone."""
    others = inputs
    for output in outputs:
        if not output.flags.writeable:
            return False
        for other in others:
            if np.may_share_memory(output, other):
                return False
        others += (output,)
    return True

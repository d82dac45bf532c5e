"""A kernel made ready for inputs of one layout, so that repeating the call checks nothing twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tcsched.driver.targets import Backend, Cpu
from tcsched.errors import warn_user
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.kinds import Writing, refuse_recorded, wrapper_for
from tcsched.runtime.arrays.layout import Arrays, allocator, as_input, row_major
from tcsched.runtime.arrays.overlap import addresses_meet, is_mapped_twice, may_overlap
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.cpu.entry import Run, spans_of
from tcsched.support.lock import compiled_property
from tcsched.support.table import remember

_SEQUENCES = (list, tuple)


class Runner(Protocol):
    """Its methods trust that the inputs have the `layouts` of those that it was made from."""

    def fresh(self, inputs: tuple[Any, ...]) -> Any:
        """Runs the kernel into new arrays."""

    def into(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...], key: Hashable) -> Any:
        """Runs the kernel into the caller's `outputs=`, whose `layouts` are `key`."""


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, _SEQUENCES) else (outputs,)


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
    """The runner for NumPy arrays of the declared types."""

    def __init__(
        self, backend: Backend, results: Results, inputs: Arrays, sizes: Mapping[Var, int]
    ) -> None:
        self._backend, self.results, self.sizes = backend, results, sizes
        self.signature, self.is_native = results.signature, isinstance(backend, Cpu)
        self._allocators = results.allocators(sizes)
        self._is_simple = len(self._allocators) == 1 and not results.unreset
        self._strides = [array.strides for array in inputs]
        self._runs_into: dict[Hashable, tuple[Run, bytes]] = {}
        self._bound_into: dict[Hashable, Run] = {}  # by the strides of all arrays

    @compiled_property
    def run(self) -> Run:
        """It writes row-major outputs, which may need a variant of the code."""
        dense = [
            tuple(
                [stride * buffer.dtype.size for stride in row_major(shape_of(buffer, self.sizes))]
            )
            for buffer in self.signature.outputs
        ]
        return self._backend.bind(self.sizes, [*self._strides, *dense])

    def allocate(self) -> Arrays:
        return tuple([make() for make in self._allocators])

    def fresh(self, inputs: Arrays) -> Any:
        if self._is_simple:
            output = self._allocators[0]()
            self.run(inputs, (output,))
            return output
        self.results.warn(outputs_given=False)
        outputs = self.allocate()
        self.run(inputs, outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def into(self, inputs: Arrays, outputs: tuple[Any, ...], key: Hashable) -> Any:
        if self.results.unreset:
            self.results.warn(outputs_given=True)
        known = self._runs_into.get(key)
        for output in outputs if known else ():
            flags, owner = output.flags, output.base
            is_ordinary = flags.owndata or (type(owner) is np.ndarray and owner.flags.owndata)
            if not flags.writeable or (
                not is_ordinary and is_mapped_twice(output, inputs + outputs)
            ):
                known = None
        if not (known and known[0](inputs, outputs, known[1])):
            new = self.check_and_run(inputs, outputs)
            if new and all(type(output) is np.ndarray for output in outputs):
                remember(self._runs_into, key, lambda: new)
        return outputs[0] if len(outputs) == 1 else outputs

    def check_and_run(self, inputs: Arrays, outputs: tuple[Any, ...]) -> tuple[Run, bytes] | None:
        """Returns the function that ran and the spans, if it serves arrays with these strides."""
        views = tuple(self.signature.check_outputs(outputs, self.sizes))
        refuse_recorded(outputs, [buffer.name for buffer in self.signature.outputs], "output")
        read, written = _separated(inputs, views)
        strides = [array.strides for array in read + written]
        run = remember(
            self._bound_into, tuple(strides), lambda: self._backend.bind_into(self.sizes, strides)
        )
        with Writing(outputs):
            try:
                run(read, written)
            except BaseException:
                _put_back(inputs, read, views)
                raise
            for view, copy in zip(views, written, strict=True):
                if copy is not view:
                    view[...] = copy
        is_reusable = strides == [array.strides for array in inputs + views]
        return (run, spans_of(inputs + views)) if is_reusable else None


class Converting:
    """The runner for any other inputs. It views or converts them, and gives results their kind."""

    def __init__(self, call: Call, values: Sequence[Any]) -> None:
        self._call, self._wrap = call, wrapper_for(values)
        self._names = [buffer.name for buffer in call.signature.inputs]
        self._dtypes = [buffer.dtype for buffer in call.signature.inputs]

    def _arrays(self, inputs: tuple[Any, ...]) -> Arrays:
        return tuple(map(as_input, inputs, self._names, self._dtypes))

    def fresh(self, inputs: tuple[Any, ...]) -> Any:
        results = self._call.fresh(self._arrays(inputs))
        return tuple(map(self._wrap, results)) if type(results) is tuple else self._wrap(results)

    def into(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...], key: Hashable) -> Any:
        return self._call.into(self._arrays(inputs), outputs, key)


def _separated(inputs: Arrays, outputs: Arrays) -> tuple[Arrays, Arrays]:
    """Copies either the inputs or the outputs that overlap, whichever take less memory."""
    pairs = [(a, b) for a in inputs for b in outputs if may_overlap(a, b)]
    read, written = {id(a): a for a, _ in pairs}, {id(b): b for _, b in pairs}
    smaller = min(read, written, key=lambda side: sum(x.nbytes for x in side.values()))
    copies = {key: array.copy(order="K") for key, array in smaller.items()}
    if smaller is read:
        return tuple([copies.get(id(a), a) for a in inputs]), outputs
    return inputs, tuple([copies.get(id(b), b) for b in outputs])


def _put_back(inputs: Arrays, copies: Arrays, outputs: Arrays) -> None:
    """Mends the inputs that an interrupted kernel has partly written.

    Another map of an output's file is left, since PyTorch calls even a read-only one writeable.
    """
    for array, copy in zip(inputs, copies, strict=True):
        is_written = copy is not array and any(addresses_meet(array, x) for x in outputs)
        if is_written and array.flags.writeable:
            array[...] = copy

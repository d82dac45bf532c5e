"""A kernel made ready for inputs of one layout, so that repeating the call checks nothing twice."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.runtime.arrays.kinds import Writing, refuse_recorded, wrapper_for
from tcsched.runtime.arrays.layout import Arrays, Shape, as_input, row_major, span_of
from tcsched.runtime.arrays.overlap import addresses_meet, is_mapped_twice, may_overlap
from tcsched.runtime.arrays.signature import Signature
from tcsched.support.lock import compiled_property
from tcsched.support.table import remember

_SEQUENCES = (list, tuple)

Values = tuple[Any, ...]
Named = Mapping[str, Any]


class Run(Protocol):
    def __call__(self, inputs: Values, outputs: Values, spans: bytes = b"", /) -> bool:
        """False if nothing ran, as an address is null or an output meets another of `spans`."""


# Gives the `Run` for arguments of some sizes and strides in bytes, inputs first. If its last
# argument is true, the outputs are the caller's, and a run that raises must leave them unchanged.
Bind = Callable[[Mapping[Var, int], Sequence[Shape], bool], Run]


def spans_of(arrays: Arrays) -> bytes:
    """The `span_of` each array, as a `Run` takes them."""
    ends = [end for array in arrays for end in span_of(array.shape, array.strides, array.itemsize)]
    return struct.pack(f"{len(ends)}q", *ends)


def as_tuple(outputs: Any) -> Values:
    return tuple(outputs) if isinstance(outputs, _SEQUENCES) else (outputs,)


class ArrayCall:
    """The runner for NumPy arrays of the declared types.

    A runner's `fresh` writes new arrays, and its `into` the caller's `outputs=`, whose `layouts`
    are `key`. Both trust that the inputs have the `layouts` of those that it was made from.
    """

    def __init__(
        self,
        signature: Signature,
        bind: Bind,
        inputs: Arrays,
        sizes: Mapping[Var, int],
        takes_addresses: bool,
    ) -> None:
        self.signature, self._bind, self.sizes = signature, bind, sizes
        self.takes_addresses = takes_addresses
        self._allocators = signature.allocators(sizes)
        self._is_simple = len(self._allocators) == 1 and not signature.unreset
        self._strides = [array.strides for array in inputs]
        self._runs_into: dict[Hashable, tuple[Run, bytes]] = {}
        self._bound_into: dict[Hashable, Run] = {}  # by the strides of all arrays

    @compiled_property
    def run(self) -> Run:
        """The code for new outputs. Those are row-major, even if other strides are declared."""
        dense = [
            tuple(
                [stride * buffer.dtype.size for stride in row_major(shape_of(buffer, self.sizes))]
            )
            for buffer in self.signature.outputs
        ]
        return self._bind(self.sizes, [*self._strides, *dense], False)

    def allocate(self) -> Arrays:
        return tuple([make() for make in self._allocators])

    def fresh(self, inputs: Arrays) -> Any:
        if self._is_simple:
            output = self._allocators[0]()
            self.run(inputs, (output,))
            return output
        self.signature.warn_of_unreset(outputs_given=False)
        outputs = self.allocate()
        self.run(inputs, outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def into(self, inputs: Arrays, outputs: Values, key: Hashable) -> Any:
        if self.signature.unreset:
            self.signature.warn_of_unreset(outputs_given=True)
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

    def check_and_run(self, inputs: Arrays, outputs: Values) -> tuple[Run, bytes] | None:
        """The slow way into `outputs=`. Unless it had to copy arrays into other strides, it returns
        the `Run` and the spans with which a later call can skip it."""
        views = tuple(self.signature.check_outputs(outputs, self.sizes))
        refuse_recorded(outputs, [buffer.name for buffer in self.signature.outputs], "output")
        read, written = _separated(inputs, views)
        strides = [array.strides for array in read + written]
        run = remember(
            self._bound_into, tuple(strides), lambda: self._bind(self.sizes, strides, True)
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

    def __init__(self, call: ArrayCall, values: Sequence[Any]) -> None:
        self.call, self._wrap = call, wrapper_for(values)
        self._names = [buffer.name for buffer in call.signature.inputs]
        self._dtypes = [buffer.dtype for buffer in call.signature.inputs]

    def arrays(self, inputs: Values) -> Arrays:
        return tuple(map(as_input, inputs, self._names, self._dtypes))

    def fresh(self, inputs: Values) -> Any:
        results = self.call.fresh(self.arrays(inputs))
        return tuple(map(self._wrap, results)) if type(results) is tuple else self._wrap(results)

    def into(self, inputs: Values, outputs: Values, key: Hashable) -> Any:
        return self.call.into(self.arrays(inputs), outputs, key)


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
    """Restores the inputs that overlap an output, which an interrupted kernel has partly written.

    An input that is another map of an output's file is not restored. It may be read-only, and
    PyTorch does not say so.
    """
    for array, copy in zip(inputs, copies, strict=True):
        is_written = copy is not array and any(addresses_meet(array, x) for x in outputs)
        if is_written and array.flags.writeable:
            array[...] = copy

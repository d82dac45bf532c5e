"""A loaded CUDA artifact. It finds the way to run for each kind and layout of arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Buffer
from tcsched.expr.sizes import shape_of
from tcsched.runtime.arrays.foreign import host_view
from tcsched.runtime.arrays.kinds import refuse_recorded, wrapper_for
from tcsched.runtime.arrays.layout import Arrays
from tcsched.runtime.artifact import Artifact, Recompile
from tcsched.runtime.call import Named, Values
from tcsched.runtime.cuda.arrays import describe, inspect
from tcsched.runtime.cuda.call import DeviceCall, GpuRunner, check_place
from tcsched.runtime.cuda.device_array import DeviceArray
from tcsched.runtime.cuda.places import Place, place_of
from tcsched.runtime.cuda.plan import CudaVariants
from tcsched.runtime.cuda.staging import ConvertingCall, HostCall
from tcsched.support.table import remember


class DeviceExecutable:
    """An `Executable` that runs where its arrays are, or on the `current_device` if on the host.

    `check_device` raises for a place at which the target cannot run.
    """

    inspect = staticmethod(inspect)

    def __init__(
        self,
        artifact: Artifact,
        recompile: Recompile | None,
        current_device: Callable[[], int],
        check_device: Callable[[Place], None],
    ) -> None:
        self._artifact, self._signature = artifact, artifact.signature
        self._current_device, self._check_device = current_device, check_device
        self._variants = CudaVariants(artifact, recompile)
        self._names = [buffer.name for buffer in self._signature.inputs]
        self._known: dict[Hashable, GpuRunner] = {}
        self.runners: Mapping[Hashable, Any] = {}  # `layouts` does not describe device arrays

    def call(self, inputs: Values, named: Named, outputs: Any) -> Any:
        if named or len(inputs) != len(self._names):
            inputs, named = self._in_order(inputs, named)
        refuse_recorded(inputs, self._names, "input")
        key, addresses = inspect(inputs)
        runner = None if named else self._known.get((key, None))
        return (runner or self.prepare(inputs, named))(inputs, addresses, outputs)

    def prepare(self, inputs: Values, sizes: Named, place: Place | None = None) -> GpuRunner:
        """The runner for any inputs that `inspect` gives the same key as these."""
        if not all(type(size) is int or isinstance(size, np.integer) for size in sizes.values()):
            self._signature.bind(self._stand_ins(inputs), sizes)  # which refuses them
        key = (inspect(inputs)[0], place, *sizes.items())
        return remember(self._known, key, lambda: self._new_runner(inputs, sizes, place))

    def profile(self, inputs: Values, named: Named) -> float:
        inputs, named = self._in_order(inputs, named)
        return self.prepare(inputs, named).profile(inputs)

    def timer(
        self, inputs: Values, named: Named, scratch: Arrays
    ) -> Callable[[float], list[float]]:
        """The device times batches of calls for as long as it needs, and gives one sample."""
        return lambda seconds: [self.profile(inputs, named)]

    def new_outputs(self, inputs: Values, named: Named) -> Values:
        signature, given = self._signature, [*inputs, *named.values()]
        shapes = {name: _shape_or_value(value) for name, value in named.items()}
        sizes = signature.sizes_for_outputs([*map(_shape_or_value, inputs)], shapes)
        if (home := next(filter(None, map(describe, given)), None)) is None:
            return tuple(map(wrapper_for(given), signature.allocate(sizes)))
        place, outputs = place_of(home), []
        for buffer in signature.outputs:
            shape, dtype = shape_of(buffer, sizes), buffer.dtype.numpy
            array, address = place.allocator(shape, dtype)()
            if buffer.name in signature.neutral and address:
                element = np.array(signature.neutral[buffer.name], dtype).tobytes()
                place.driver.fill(address, element, math.prod(shape), place.stream_getter()())
            outputs.append(place.wrap(array) if place.wrap else array)
        return tuple(outputs)

    def _in_order(self, inputs: Values, named: Named) -> tuple[Values, dict[str, Any]]:
        """The inputs by position, and the sizes that are given by name."""
        given = self._signature.by_name(inputs, named)
        if not given.keys() >= set(self._names):
            self._signature.bind(inputs, named)  # which says what is missing
        return tuple([given.pop(name) for name in self._names]), given

    def _new_runner(self, inputs: Values, named: Named, place: Place | None) -> GpuRunner:
        buffers, arrays = self._signature.inputs, [describe(value) for value in inputs]

        def resolve(values: Values, place: Place) -> GpuRunner:
            return self.prepare(values, named, place)

        if place is None:
            if (home := _home(arrays)) is None:
                return HostCall(resolve, self._artifact, self._current_device, named)
            place = place_of(home)
        self._check_device(place)
        stand_ins = self._stand_ins(inputs)
        for buffer, array, stand_in in zip(buffers, arrays, stand_ins, strict=True):
            if array is not None or stand_in.ndim:
                check_place(array, repr(buffer.name), place)
        _, sizes = self._signature.bind(stand_ins, named)
        unfit = [i for i, array in enumerate(arrays) if array and self._is_unfit(array, buffers[i])]
        if unfit:
            return ConvertingCall(resolve, place, buffers, unfit)
        return DeviceCall(self._variants, place, arrays, sizes)

    def _stand_ins(self, inputs: Values) -> list[Any]:
        """Arrays of the inputs' shapes and the declared types, which take no memory."""
        return [
            np.broadcast_to(np.zeros((), buffer.dtype.numpy), _shape(value, buffer.name))
            for buffer, value in zip(self._signature.inputs, inputs, strict=True)
        ]

    def _is_unfit(self, array: DeviceArray, buffer: Buffer) -> bool:
        is_negated = array.library == "torch" and array.owner.is_neg()  # lazily, as a view
        is_strided = self._artifact.is_injected and not array.is_row_major
        return array.dtype != buffer.dtype.numpy or is_negated or is_strided


def _home(arrays: Sequence[DeviceArray | None]) -> DeviceArray | None:
    """The array whose library a call follows: the first of one that has streams, or the first."""
    found = [array for array in arrays if array is not None]
    return min(found, key=lambda array: array.library not in ("torch", "cupy"), default=None)


def _shape(value: Any, name: str) -> tuple[int, ...]:
    if (array := describe(value)) is not None:
        return array.shape
    view = host_view(value, repr(name))
    try:
        return np.shape(value if view is None else view)
    except ValueError as error:
        raise ArgumentError(f"{name!r} cannot be read as an array: {error}") from None


def _shape_or_value(value: Any) -> Any:
    return value if (array := describe(value)) is None else array.shape

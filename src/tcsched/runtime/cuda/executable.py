"""A loaded CUDA artifact. It finds the way to run for each kind and layout of arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Buffer
from tcsched.runtime.arrays.foreign import host_view
from tcsched.runtime.arrays.layout import stand_in
from tcsched.runtime.artifact import Artifact, Recompile
from tcsched.runtime.call import Named, Values
from tcsched.runtime.cuda.arrays import describe, inspect
from tcsched.runtime.cuda.call import DeviceCall, GpuRunner, check_place
from tcsched.runtime.cuda.device_array import DeviceArray
from tcsched.runtime.cuda.places import Place, place_of
from tcsched.runtime.cuda.staging import ConvertingCall, HostCall
from tcsched.runtime.executable import Executable
from tcsched.support.table import remember


class DeviceExecutable(Executable):
    """Runs where its arrays are, or on the `current_device` if they are on the host.

    `check_device` raises for a place at which the target cannot run.
    """

    inspect = staticmethod(inspect)

    def __init__(
        self,
        artifact: Artifact,
        recompile: Recompile,
        current_device: Callable[[], int],
        check_device: Callable[[Place], None],
    ) -> None:
        super().__init__(artifact.signature)
        self._artifact, self._recompile = artifact, recompile
        self._current_device, self._check_device = current_device, check_device
        self._known: dict[Hashable, GpuRunner] = {}

    def call(self, inputs: Values, sizes: Named, outputs: Any) -> Any:
        key, addresses = inspect(inputs)
        runner = self._known.get((key, None, *sizes.items())) or self.prepare(inputs, sizes)
        return runner(inputs, addresses, outputs)

    def prepare(self, inputs: Values, sizes: Named, place: Place | None = None) -> GpuRunner:
        """The runner for any inputs that `inspect` gives the same key as these."""
        key = (inspect(inputs)[0], place, *sizes.items())
        return remember(self._known, key, lambda: self._new_runner(inputs, sizes, place))

    def profile(self, inputs: Values, sizes: Named) -> float:
        runner = self.prepare(inputs, sizes)
        while isinstance(runner, HostCall | ConvertingCall):
            runner, inputs = runner.stage(inputs)
        assert isinstance(runner, DeviceCall)
        return runner.profile(inputs)

    def new_outputs(self, args: Values, kwargs: Named) -> Values:
        if (home := next(filter(None, map(describe, [*args, *kwargs.values()])), None)) is None:
            return super().new_outputs(args, kwargs)
        shapes = {name: _shape_or_value(value) for name, value in kwargs.items()}
        sizes = self.signature.sizes_for_outputs([*map(_shape_or_value, args)], shapes)
        place = place_of(home)
        outputs = DeviceCall(self._artifact, self._recompile, place, (), sizes).allocate(
            [], place.stream_getter()()
        )
        return tuple(map(place.wrap, outputs)) if place.wrap else outputs

    def _new_runner(self, inputs: Values, named: Named, place: Place | None) -> GpuRunner:
        buffers, arrays = self.signature.inputs, [describe(value) for value in inputs]

        def resolve(values: Values, place: Place) -> GpuRunner:
            return self.prepare(values, named, place)

        if place is None:
            if (home := _home(arrays)) is None:
                return HostCall(resolve, self._artifact, self._current_device, named)
            place = place_of(home)
        self._check_device(place)
        shapes = [_shape(value, b.name) for value, b in zip(inputs, buffers, strict=True)]
        for buffer, array, shape in zip(buffers, arrays, shapes, strict=True):
            if array is not None or shape:
                check_place(array, repr(buffer.name), place)
        stand_ins = [stand_in(x, b.name, b.dtype) for x, b in zip(shapes, buffers, strict=True)]
        _, sizes = self.signature.bind(stand_ins, named)
        unfit = [i for i, array in enumerate(arrays) if array and self._is_unfit(array, buffers[i])]
        if unfit:
            return ConvertingCall(resolve, place, buffers, unfit)
        return DeviceCall(self._artifact, self._recompile, place, arrays, sizes)

    def _is_unfit(self, array: DeviceArray, buffer: Buffer) -> bool:
        is_negated = array.library == "torch" and array.owner.is_neg()  # lazily, as a view
        is_strided = self._artifact.is_injected and not array.is_row_major
        return array.dtype != buffer.dtype.numpy or is_negated or is_strided


def _home(arrays: Sequence[DeviceArray | None]) -> DeviceArray | None:
    """The array whose library gives a call its stream and memory. One with streams comes first."""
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

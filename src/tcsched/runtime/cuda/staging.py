"""Calls whose inputs are first copied: from the host, or into another type or layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError, warn_user
from tcsched.expr.nodes import Buffer
from tcsched.expr.types import is_lossless
from tcsched.runtime.arrays.kinds import Writing, refuse_recorded, wrapper_for
from tcsched.runtime.artifact import Artifact
from tcsched.runtime.call import Named, Values, as_tuple
from tcsched.runtime.cuda.arrays import describe, inspect
from tcsched.runtime.cuda.call import DeviceCall, Expendable, GpuRunner
from tcsched.runtime.cuda.device_array import DeviceArray, empty, upload
from tcsched.runtime.cuda.devices import driver_for
from tcsched.runtime.cuda.places import Place, place_of

# Finds the call for some inputs that runs at a place.
Resolve = Callable[[Values, Place], GpuRunner]


class HostCall:
    """Copies the inputs to the current device, and the results back."""

    def __init__(
        self, resolve: Resolve, artifact: Artifact, current_device: Callable[[], int], named: Named
    ) -> None:
        self._resolve, self._current_device, self._named = resolve, current_device, named
        self._signature, self._is_injected = artifact.signature, artifact.is_injected

    def __call__(self, inputs: Values, addresses: list[int], outputs: Any) -> Any:
        given = () if outputs is None else as_tuple(outputs)
        if (home := next(filter(None, map(describe, given)), None)) is not None:
            return self._resolve(inputs, place_of(home))(inputs, addresses, given)
        call, staged = self.stage(inputs)
        assert isinstance(call, DeviceCall)  # the copies have the right types
        if outputs is None:
            wrap, made = wrapper_for(inputs), as_tuple(call(staged, inspect(staged)[1], None))
            given = tuple([wrap(array.get()) for array in made])
        else:
            self._run_into(call, staged, given)
        return given[0] if len(given) == 1 else given

    def stage(self, inputs: Values) -> tuple[GpuRunner, Values]:
        """The runner for copies of the inputs, and those copies."""
        arrays, _ = self._signature.bind(inputs, self._named)
        device, dense = self._current_device(), self._is_injected
        staged = tuple([upload(a, device, dense=dense) if a.ndim else a for a in arrays])
        return self._resolve(staged, Place(driver_for(device), device)), staged

    def _run_into(self, call: DeviceCall, staged: Values, given: Values) -> None:
        signature, device = self._signature, call.place.device
        names = [buffer.name for buffer in signature.outputs]
        refuse_recorded(given, names, "output")
        views = signature.check_outputs(given, call.sizes)
        copies = [
            upload(view, device, dense=True)
            if self._is_injected or name in signature.neutral
            else empty(view.shape, view.dtype, device)
            for name, view in zip(names, views, strict=True)
        ]
        call(staged, inspect(staged)[1], Expendable(copies))
        results = [copy.get() for copy in copies]  # all of them, as memory may run out
        with Writing(given):
            for view, result in zip(views, results, strict=True):
                view[...] = result


class ConvertingCall:
    """Has its own library copy each input at `positions` into a row-major one of the right type."""

    def __init__(
        self, resolve: Resolve, place: Place, buffers: Sequence[Buffer], positions: Sequence[int]
    ) -> None:
        self._resolve, self._place = resolve, place
        self._buffers, self._positions = buffers, positions

    def __call__(self, inputs: Values, addresses: list[int], outputs: Any) -> Any:
        call, staged = self.stage(inputs)
        return call(staged, inspect(staged)[1], outputs)

    def stage(self, inputs: Values) -> tuple[GpuRunner, Values]:
        values = list(inputs)
        for position in self._positions:
            buffer, array = self._buffers[position], describe(inputs[position])
            assert array is not None
            values[position] = _converted(array, buffer.name, buffer.dtype.numpy)
        return self._resolve(tuple(values), self._place), tuple(values)


def _converted(array: DeviceArray, name: str, dtype: np.dtype[Any]) -> Any:
    if (copy := place_of(array).converted(array, dtype)) is None:
        need = "be row-major" if array.dtype == dtype else f"have dtype {dtype}, not {array.dtype}"
        raise ArgumentError(
            f"{name!r} must {need}; of the arrays on a device, only those of PyTorch, CuPy and "
            "pycuda are converted"
        )
    if not is_lossless(array.dtype, dtype):
        warn_user(
            f"{name!r} is converted from {array.dtype.name} to {dtype}, which can lose information"
        )
    return copy

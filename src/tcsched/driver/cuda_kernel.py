"""A loop nest compiled for a GPU."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tcsched.compat.inject import Injection
from tcsched.driver.kernel import Kernel
from tcsched.errors import ArgumentError, BackendError
from tcsched.expr.nodes import Buffer
from tcsched.loopnest.nest import LoopNest, state_of
from tcsched.runtime.arrays.foreign import SIMULATOR, host_view
from tcsched.runtime.arrays.kinds import refuse_recorded
from tcsched.runtime.call import as_tuple
from tcsched.runtime.cuda.arrays import describe, inspect
from tcsched.runtime.cuda.call import Bound, DeviceCall, Values, check_place
from tcsched.runtime.cuda.device_array import DeviceArray
from tcsched.runtime.cuda.devices import device_name, gpu_for
from tcsched.runtime.cuda.nvrtc import Compiled, Usage, compile_cuda
from tcsched.runtime.cuda.places import Place, place_of
from tcsched.runtime.cuda.plan import Variants
from tcsched.runtime.cuda.staging import ConvertingCall, HostCall
from tcsched.runtime.safeguard import Precheck
from tcsched.support.lock import compiled_property
from tcsched.support.table import remember


class CudaKernel(Kernel):
    """A kernel for "cuda", "cuda-sim", or an architecture such as "cuda:sm_90".

    Its text is generated at once, and compiled when it is first needed. It runs where its arrays
    are; arrays on the host are copied to the current device, and the results back.
    """

    def __init__(
        self,
        nest: LoopNest,
        target: str = "cuda",
        injection: Injection | None = None,
        device: int | None = None,
    ) -> None:
        self._injection, self._device = injection, device
        super().__init__(nest, target)

    def _compile(self) -> None:
        self._gpu = gpu_for(self._target, self._device)
        precheck = None if self._injection else Precheck.of(self._program)
        self._variants = Variants(state_of(self._nest).tree, self._injection, precheck)
        self._module = self._variants.module(self._gpu, {}, frozenset())
        self._bound: dict[Hashable, Bound] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaKernel, (self._nest, self._target, self._injection)

    @property
    def source(self) -> str:
        """The CUDA C++, for aligned arrays with the declared strides."""
        return self._module.text

    @property
    def ptx(self) -> str:
        """The PTX of `source`."""
        return self._compiled.ptx

    @property
    def report(self) -> tuple[Usage, ...]:
        """The registers, spills, stack frame and static shared memory of each CUDA kernel."""
        return self._compiled.report

    def export(self, path: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
        if self._injection is not None:
            raise ArgumentError("an injected kernel is not exported; build its cuda_code= itself")
        return super().export(path, name)

    @compiled_property
    def _compiled(self) -> Compiled:
        return compile_cuda(self.source, self._gpu.architecture)

    def __call__(self, /, *inputs: Any, outputs: Any = None, **named: Any) -> Any:
        """Queues the kernel on the caller's stream. The arguments are those of any kernel."""
        if named or len(inputs) != len(self._names):
            inputs, named = self._in_order(inputs, named)
        refuse_recorded(inputs, self._names, "input")
        key, addresses = inspect(inputs)
        call = None if named else self._bound.get((key, None))
        return (call or self._call_for(named, inputs, None))(inputs, addresses, outputs)

    def _bound_to(self, inputs: Sequence[Any]) -> Bound:
        """The call for any inputs that `arrays.inspect` gives the same key as these."""
        return self._call_for({}, self._in_order(tuple(inputs), {})[0], None)

    def profile(self, /, *inputs: Any, **named: Any) -> float:
        """The median seconds that the device spends on a call, with no copies and no Python."""
        inputs, named = self._in_order(inputs, named)
        return self._call_for(named, inputs, None).profile(inputs)

    def prepare_outputs(self, /, *inputs: Any, **named: Any) -> Any:
        """New arrays for `outputs=`, on the device if any of the inputs is."""
        home = next(filter(None, map(describe, [*inputs, *named.values()])), None)
        if home is None:
            return super().prepare_outputs(*inputs, **named)
        shapes = {name: _shape_or_value(value) for name, value in named.items()}
        models = as_tuple(super().prepare_outputs(*map(_shape_or_value, inputs), **shapes))
        place, outputs = place_of(home), []
        for buffer, model in zip(self._signature.outputs, models, strict=True):
            shape, dtype = tuple(model.shape), buffer.dtype.numpy
            array, address = place.allocator(shape, dtype)()
            if buffer.name in self._results.neutral and address:
                element = np.array(self._results.neutral[buffer.name], dtype).tobytes()
                place.driver.fill(address, element, int(np.prod(shape)), place.stream_getter()())
            outputs.append(place.wrap(array) if place.wrap else array)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _in_order(self, inputs: Values, named: Mapping[str, Any]) -> tuple[Values, dict[str, Any]]:
        """The inputs by position, and the sizes that are given by name."""
        given = self._signature.by_name(inputs, named)
        if not given.keys() >= set(self._names):
            self._signature.bind(inputs, named)  # which says what is missing
        return tuple([given.pop(name) for name in self._names]), given

    def _call_for(self, named: Mapping[str, Any], inputs: Values, place: Place | None) -> Bound:
        if not all(type(size) is int or isinstance(size, np.integer) for size in named.values()):
            self._signature.bind(self._stand_ins(inputs), named)  # which refuses them
        key = (inspect(inputs)[0], place, *named.items())
        return remember(self._bound, key, lambda: self._new_bound(named, inputs, place))

    def _new_bound(self, named: Mapping[str, Any], inputs: Values, place: Place | None) -> Bound:
        buffers, arrays = self._signature.inputs, [describe(value) for value in inputs]
        resolve = partial(self._call_for, named)
        if place is None:
            if (home := _home(arrays)) is None:
                return HostCall(resolve, self._results, self._target, named, bool(self._injection))
            place = place_of(home)
        self._check_target(place)
        stand_ins = self._stand_ins(inputs)
        for buffer, array, stand_in in zip(buffers, arrays, stand_ins, strict=True):
            if array is not None or stand_in.ndim:
                check_place(array, repr(buffer.name), place)
        _, sizes = self._signature.bind(stand_ins, named)
        unfit = [i for i, array in enumerate(arrays) if array and self._is_unfit(array, buffers[i])]
        if unfit:
            return ConvertingCall(resolve, place, buffers, unfit)
        key = frozenset(sizes.items())
        remember(self._checked_sizes, key, lambda: state_of(self._nest).check_sizes(sizes))
        return DeviceCall(self._variants, self._results, place, arrays, sizes)

    def _stand_ins(self, inputs: Values) -> list[Any]:
        """Arrays of the inputs' shapes and the declared types, which take no memory."""
        return [
            np.broadcast_to(np.zeros((), buffer.dtype.numpy), _shape(value, buffer.name))
            for buffer, value in zip(self._signature.inputs, inputs, strict=True)
        ]

    def _is_unfit(self, array: DeviceArray, buffer: Buffer) -> bool:
        is_negated = array.library == "torch" and array.owner.is_neg()  # lazily, as a view
        is_strided = self._injection is not None and not array.is_row_major
        return array.dtype != buffer.dtype.numpy or is_negated or is_strided

    def _check_target(self, place: Place) -> None:
        if (place.device == SIMULATOR) != (self._target == "cuda-sim"):
            right = "cuda-sim" if place.device == SIMULATOR else "cuda"
            raise ArgumentError(
                f"the arrays are on {device_name(place.device)}, but this kernel is for "
                f"{self._target!r}; use target={right!r}"
            )
        found = place.driver.gpu.architecture
        if self._target.startswith("cuda:") and found != self._gpu.architecture:
            raise BackendError(
                f"this kernel is for {self._target!r}, but {device_name(place.device)} is "
                f"sm_{found}; use target='cuda'"
            )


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

"""A CUDA kernel made ready for device arrays of one layout, so that a repeated call is quick."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tcsched.codegen.cuda.abi import ALIGNMENT, REPORT
from tcsched.codegen.faults import REFUSALS
from tcsched.errors import ArgumentError, BackendError
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.runtime.arrays.kinds import Writing, refuse_recorded
from tcsched.runtime.arrays.layout import Shape, as_input, row_major
from tcsched.runtime.arrays.overlap import addresses_meet
from tcsched.runtime.arrays.strides import restrided
from tcsched.runtime.artifact import Artifact, Recompile, Variant
from tcsched.runtime.call import Values, as_tuple
from tcsched.runtime.cuda.arrays import describe, inspect
from tcsched.runtime.cuda.device_array import DeviceArray
from tcsched.runtime.cuda.devices import device_name
from tcsched.runtime.cuda.driver import Stream
from tcsched.runtime.cuda.places import Allocator, Place, in_step
from tcsched.runtime.cuda.plan import LaunchPlan
from tcsched.support.lock import compiled_property
from tcsched.support.table import remember

_PROFILE_SECONDS = 0.015
_MAX_BYTES = 1 << 62
_BYTE = np.dtype(np.uint8)


class Expendable(tuple[Any, ...]):
    """`outputs=` that are dropped if the call fails, and so need no safeguard."""


# Runs on any inputs that `inspect` gives one key. It takes them, their addresses and `outputs=`.
GpuRunner = Callable[[Values, list[int], Any], Any]


@dataclass(frozen=True)
class _CallLayout:
    """All that follows from the layouts of the inputs and the outputs."""

    plan: LaunchPlan
    scalars: list[int]  # the positions of the inputs that a kernel reads and that are on the host
    scratch: list[Allocator]  # for the temporaries, and for the report of a failed check
    spans: list[tuple[int, int]]
    has_guests: bool  # whether any array is another library's, and so may have another stream
    restored: Sequence[int] = ()  # the positions of the outputs that a failure must not change
    precheck: _CallLayout | None = None  # whose first scratch is its output


class DeviceCall:
    """`arrays` describes the inputs, with None for a single number on the host."""

    def __init__(
        self,
        artifact: Artifact,
        recompile: Recompile,
        place: Place,
        arrays: Sequence[DeviceArray | None],
        sizes: Mapping[Var, int],
    ) -> None:
        self._artifact, self._recompile = artifact, recompile
        self.place, self.sizes = place, sizes
        self._signature = signature = artifact.signature
        self._driver, self._stream = place.driver, place.stream_getter()
        self._inputs = [array and replace(array, owner=None) for array in arrays]  # not kept alive
        self._output_names = [buffer.name for buffer in signature.outputs]
        self._shapes = [shape_of(buffer, sizes) for buffer in signature.outputs]
        self._word = place.allocator((REPORT.size,), _BYTE)  # for the report, or for a scalar
        self._layouts: dict[Hashable, _CallLayout] = {}  # by the key of `outputs=`, or None

    def __call__(self, inputs: Values, addresses: list[int], outputs: Any) -> Any:
        if self._signature.fixed:
            self._check_fixed(inputs)
        if self._signature.unreset:
            self._signature.warn_of_unreset(outputs_given=outputs is not None)
        stream, words = self._stream(), addresses.copy()
        if outputs is None:
            layout, given = self._layouts.get(None) or self._fresh(), ()
            results = self.allocate(words, stream)
        else:
            results = given = as_tuple(outputs)
            key, written = inspect(given)
            restore = type(outputs) is not Expendable
            layout = self._layouts.get((key, restore)) or remember(
                self._layouts, (key, restore), partial(self._layout_into, given, restore=restore)
            )
            refuse_recorded(given, self._output_names, "output")
            words += written
        if layout.has_guests:
            with in_step(self._driver, stream, _on_device(inputs + given)), Writing(given):
                self._run(layout, inputs, given, words, stream)
        elif given:
            with Writing(given):
                self._run(layout, inputs, given, words, stream)
        else:
            self._run(layout, inputs, given, words, stream)
        if self.place.wrap and not given:
            results = tuple(map(self.place.wrap, results))
        return results[0] if len(results) == 1 else results

    def profile(self, inputs: Values) -> float:
        stream, words, layout = self._stream(), inspect(inputs)[1], self._fresh()
        if self._driver.is_capturing(stream):
            raise BackendError("profile() must wait for the GPU, so a graph cannot capture it")
        self._check_fixed(inputs)
        held = [self.allocate(words, stream)]
        with in_step(self._driver, stream, _on_device(inputs)):
            held.append(self._run(layout, inputs, (), words, stream))
            return self._driver.time(partial(layout.plan.run, words), stream, _PROFILE_SECONDS)

    def _run(
        self, layout: _CallLayout, inputs: Values, given: Values, words: list[int], stream: Stream
    ) -> Any:
        """Completes `words` and queues the launches. Returns the memory that they work in.

        That may be dropped at once: its allocator gives it out only to later work on the stream.
        """
        held: list[Any] = []
        if given and _may_alias(layout.spans, words, len(inputs)):
            self._separate(inputs, given, words, stream, held)
        plan = layout.plan
        can_report = bool(plan.checked) and not self._driver.is_capturing(stream)
        if can_report and layout.precheck and self._passes(layout.precheck, inputs, words, stream):
            can_report = False  # no check can fail, so the call need not wait for the report
        for position in layout.scalars:
            buffer = self._signature.inputs[position]
            value = as_input(inputs[position], buffer.name, buffer.dtype).tobytes()
            memory, words[position] = self._word()
            held.append(memory)
            self._driver.fill(words[position], value, 1, stream)
        for allocate in layout.scratch:
            memory, address = allocate()
            held.append(memory)
            words.append(address)
        if plan.checked:
            self._driver.fill(words[-1], bytes(4), REPORT.size // 4, stream)
        if not can_report:
            plan.run(words, stream)
            return held
        saved = self._save(layout, words, stream, held)
        try:
            plan.run(words, stream)
            report = np.zeros(REPORT.size, _BYTE)
            self._driver.download(report.ctypes.data, words[-1], REPORT.size, stream)
            plan.raise_for(report.tobytes())
        except BaseException:
            with suppress(BackendError):  # the failure may have left the device unusable
                for copy in saved:
                    self._driver.copy(*copy, stream)
            held.clear()  # or the traceback would keep the memory
            raise
        return held

    def _passes(
        self, precheck: _CallLayout, inputs: Values, words: list[int], stream: Stream
    ) -> bool:
        """Runs the precheck. If that fails and the kernel is sure to fail too, this raises."""
        assert self._artifact.precheck is not None
        try:
            self._run(precheck, inputs, (), words[: len(inputs)], stream)
        except REFUSALS:
            if self._artifact.precheck.is_final:
                raise
            return False
        return True

    def _save(
        self, layout: _CallLayout, words: list[int], stream: Stream, held: list[Any]
    ) -> list[tuple[int, int, int]]:
        """Copies the caller's outputs. Returns the address of each, of its copy, and the size."""
        saved = []
        for position in layout.restored:
            start, stop = layout.spans[position]
            memory, address = self.place.allocator((stop - start,), _BYTE)()
            held.append(memory)
            self._driver.copy(address, words[position] + start, stop - start, stream)
            saved.append((words[position] + start, address, stop - start))
        return saved

    def allocate(self, words: list[int], stream: Stream) -> Values:
        """New outputs, with any starting values. Their addresses are added to `words`."""
        results = []
        for allocate, start, count in self._makers:
            array, address = allocate()
            if start and count:
                self._driver.fill(address, start, count, stream)
            results.append(array)
            words.append(address)
        return tuple(results)

    @compiled_property
    def _makers(self) -> list[tuple[Allocator, bytes, int]]:
        """For each output: its allocator, any starting value, and its number of elements."""
        makers = []
        for buffer, shape in zip(self._signature.outputs, self._shapes, strict=True):
            start, dtype = self._signature.neutral.get(buffer.name), buffer.dtype.numpy
            element = b"" if start is None else np.array(start, dtype).tobytes()
            makers.append((self._allocator(buffer.name, shape, dtype), element, math.prod(shape)))
        return makers

    def _allocator(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Allocator:
        if math.prod([extent or 1 for extent in shape]) * dtype.itemsize > _MAX_BYTES:
            raise MemoryError(f"cannot allocate {name!r}, {dtype} of shape {shape}")
        return self.place.allocator(shape, dtype)

    def _fresh(self) -> _CallLayout:
        return remember(self._layouts, None, partial(self._layout, self._artifact, None))

    def _layout_into(self, given: Values, *, restore: bool) -> _CallLayout:
        artifact, arrays = self._artifact, self._checked_outputs(given)
        for name, array in zip(self._output_names, arrays, strict=True):
            if artifact.is_injected and not array.is_row_major:
                raise ArgumentError(f"output {name!r} of an injected kernel must be row-major")
        layout = self._layout(artifact, arrays)
        if not (restore and layout.plan.checked):
            return layout
        spans = list(enumerate(layout.spans))[len(self._inputs) :]
        layout = replace(layout, restored=[n for n, (start, stop) in spans if start < stop])
        precheck = artifact.precheck
        if precheck is None or not precheck.beats_a_copy(self._signature.outputs, self.sizes):
            return layout
        checker = self._recompile(Variant(hardware=self._driver.gpu, is_precheck=True))
        first = self._layout(checker, None)
        return replace(layout, precheck=replace(first, scratch=[self._word, *first.scratch]))

    def _layout(self, artifact: Artifact, outputs: list[DeviceArray] | None) -> _CallLayout:
        """For the kernel's artifact or its precheck's. With no `outputs`, they are new ones."""
        signature, gpu = artifact.signature, self._driver.gpu
        buffers, arrays = signature.inputs + signature.outputs, [*self._inputs, *(outputs or ())]
        names, strides = [b.name for b in buffers], [x.strides if x else () for x in arrays]
        strides += [row_major(shape_of(b, self.sizes)) for b in buffers[len(arrays) :]]
        changed, values = restrided(buffers, strides, self.sizes)
        unaligned = tuple(names[n] for n, x in enumerate(arrays) if x and x.address % ALIGNMENT)
        if (changed or unaligned or gpu != artifact.hardware) and not artifact.is_injected:
            is_precheck = artifact is not self._artifact
            artifact = self._recompile(Variant(changed, unaligned, (), gpu, is_precheck))
        code = self._driver.load(artifact.code.text, self._stream())
        plan = LaunchPlan(artifact.code, code, names, values)
        scalars = [n for n, x in enumerate(arrays) if x is None and names[n] in plan.used]
        scratch = [self._allocator(name, (size,), _BYTE) for name, size in plan.temporaries]
        scratch += [self._word] if plan.checked else []
        spans = [x.span if x else (0, 0) for x in arrays]
        has_guests = any(x and x.library != self.place.library for x in arrays)
        return _CallLayout(plan, scalars, scratch, spans, has_guests)

    def _checked_outputs(self, given: Values) -> list[DeviceArray]:
        if len(given) != len(self._output_names):
            self._signature.check_outputs(given, self.sizes)  # which refuses them
        arrays = [
            check_place(describe(value), f"output {name!r}", self.place)
            for name, value in zip(self._output_names, given, strict=True)
        ]
        try:
            self._signature.check_outputs([array.outline() for array in arrays], self.sizes)
        except ArgumentError as error:
            # A debugger that printed an outline from the traceback would read device memory.
            raise error.with_traceback(None) from None
        return arrays

    def _separate(
        self, inputs: Values, given: Values, words: list[int], stream: Stream, held: list[Any]
    ) -> None:
        """Has the kernel read a copy of each input that overlaps an output."""
        outputs = self._checked_outputs(given)
        for position, array in enumerate(map(describe, inputs)):
            if array and any(addresses_meet(array.outline(), out.outline()) for out in outputs):
                start, stop = array.span
                # With the same strides and the same alignment, the same code runs.
                offset = (array.address + start) % ALIGNMENT
                memory, address = self.place.allocator((offset + stop - start,), _BYTE)()
                held.append(memory)
                self._driver.copy(address + offset, array.address + start, stop - start, stream)
                words[position] = address + offset - start

    def _check_fixed(self, inputs: Values) -> None:
        fixed, values = dict(self._signature.fixed), list(inputs)
        for n, buffer in enumerate(self._signature.inputs):
            if buffer.name in fixed:
                array = describe(inputs[n])
                values[n] = array.get() if array else as_input(inputs[n], buffer.name, buffer.dtype)
        self._signature.check_fixed(values)


def _may_alias(spans: list[tuple[int, int]], words: list[int], inputs: int) -> bool:
    """A quick test, by the first and last addresses alone."""
    for output in range(inputs, len(spans)):
        start, stop = spans[output]
        for other in range(output):
            first, last = spans[other]
            distance = words[other] - words[output]
            if distance + first < stop and start < distance + last:
                return True
    return False


def _on_device(values: Values) -> list[DeviceArray]:
    return [array for array in map(describe, values) if array is not None]


def check_place(array: DeviceArray | None, subject: str, place: Place) -> DeviceArray:
    """Refuses an array that a kernel at `place` cannot reach. None stands for one on the host."""
    if array is None or array.device != place.device:
        found = device_name(None if array is None else array.device)
        raise ArgumentError(
            f"{subject} is on {found}, but this call runs on {device_name(place.device)}; "
            "put all the arrays on one device"
        )
    if array.driver is not place.driver:
        raise ArgumentError(
            f"{subject} cannot join the other arrays: those of pycuda live in its own context"
        )
    return array

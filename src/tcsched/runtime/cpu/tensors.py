"""Calls CPU kernels on the addresses of PyTorch tensors. It is imported at the first tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from tcsched.codegen.faults import REFUSALS
from tcsched.expr.nodes import Buffer
from tcsched.expr.sizes import shape_of
from tcsched.expr.types import DType
from tcsched.runtime.arrays.layout import LAYOUT_OF, Shape, as_input, row_major
from tcsched.runtime.arrays.overlap import is_allocated, is_mapped_twice
from tcsched.runtime.call import ArrayCall, Converting, Run
from tcsched.support.table import remember

_SMALL = 1024  # elements, whose allocation does not fail
_address = torch.Tensor.data_ptr
_increment_version = torch.autograd.graph.increment_version


def _layout(tensor: torch.Tensor) -> Hashable:
    try:
        if tensor.is_cpu and not tensor.is_neg():
            return tensor.shape, tensor.stride(), tensor.dtype
    except RuntimeError:  # nested, or compressed sparse
        pass
    return None


LAYOUT_OF[torch.Tensor] = LAYOUT_OF[torch.nn.Parameter] = _layout


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.label)
    return found


def _allocator(buffer: Buffer, shape: Shape, start: Any) -> Callable[[], torch.Tensor]:
    """PyTorch's own allocator, so that results can be resized and its profiler counts them."""
    dtype = torch_type(buffer.dtype)
    strides = row_major(tuple([max(extent, 1) for extent in shape]))
    empty = partial(torch.empty_strided, shape, strides, dtype=dtype, device=torch.device("cpu"))

    if start is None and 0 < math.prod(shape) < _SMALL:
        return empty

    def allocate() -> torch.Tensor:
        try:
            return empty() if start is None else empty().fill_(start)
        except (RuntimeError, TypeError, ValueError):  # or a stride overflows
            message = f"cannot allocate {buffer.name!r}, {buffer.dtype.label} of shape {shape}"
            raise MemoryError(message) from None

    return allocate


class TensorCall(Converting):
    """Inputs that are tensors of the right types, or Python numbers, need no NumPy views."""

    @staticmethod
    def takes(call: ArrayCall, values: Sequence[Any]) -> bool:
        return all(
            type(value) in (int, float)
            or (_is_plain(value) and value.dtype is torch_type(buffer.dtype))
            for value, buffer in zip(values, call.signature.inputs, strict=True)
        )

    def __init__(self, call: ArrayCall, values: Sequence[Any]) -> None:
        super().__init__(call, values)
        signature = call.signature
        self._readers: list[Callable[[Any], Any]] = [
            partial(as_input, name=b.name, dtype=b.dtype) if type(x) in (int, float) else _address
            for x, b in zip(values, call.signature.inputs, strict=True)
        ]
        self._only_tensors = all(reader is _address for reader in self._readers)
        self._allocators = [
            _allocator(buffer, shape_of(buffer, call.sizes), signature.neutral.get(buffer.name))
            for buffer in call.signature.outputs
        ]
        self._is_simple = len(self._allocators) == 1 and not signature.unreset
        self._runs_into: dict[Hashable, tuple[Run, bytes]] = {}

    def _addresses(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """A tensor may have the usual layout and no memory. No kernel runs on a null address."""
        try:
            if self._only_tensors:
                return tuple(map(_address, inputs))
            return tuple([read(x) for read, x in zip(self._readers, inputs, strict=True)])
        except RuntimeError:
            return (0,) * len(inputs)

    def fresh(self, inputs: tuple[Any, ...]) -> Any:
        if self._is_simple:
            output = self._allocators[0]()
            if self.call.run(self._addresses(inputs), (_address(output),)):
                return output
            return super().fresh(inputs)
        outputs = tuple([make() for make in self._allocators])
        if not self.call.run(self._addresses(inputs), tuple(map(_address, outputs))):
            return super().fresh(inputs)
        self.call.signature.warn_of_unreset(outputs_given=False)
        return outputs[0] if len(outputs) == 1 else outputs

    def into(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...], key: Hashable) -> Any:
        if self.call.signature.unreset:
            self.call.signature.warn_of_unreset(outputs_given=True)
        known = self._runs_into.get(key)
        if not (known and self._repeat(known, inputs, outputs)):
            new = self.call.check_and_run(self.arrays(inputs), outputs)
            if new and all(map(_is_plain, outputs)):
                remember(self._runs_into, key, lambda: new)
        return outputs[0] if len(outputs) == 1 else outputs

    def _repeat(
        self, known: tuple[Run, bytes], inputs: tuple[Any, ...], outputs: tuple[Any, ...]
    ) -> bool:
        """False if the outputs need a closer look. It tells autograd, as `Writing` would."""
        try:
            for output in outputs:
                if output.requires_grad and torch.is_grad_enabled():
                    return False
                is_ordinary = is_allocated(output.untyped_storage())
                if not is_ordinary and is_mapped_twice(output, inputs + outputs):
                    return False
            addresses = tuple(map(_address, outputs))
        except RuntimeError:
            return False
        try:
            return known[0](self._addresses(inputs), addresses, known[1])
        except REFUSALS:
            outputs = ()
            raise
        finally:
            _increment_version(outputs)


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and _layout(value) is not None

"""Gives results the kind of array that came in, and keeps autograd informed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from tcsched.codegen.faults import REFUSALS
from tcsched.errors import ArgumentError
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.foreign import is_tensor
from tcsched.runtime.arrays.tracing import is_tracing


def wrapper_for(inputs: Iterable[Any]) -> Callable[[Array], Any]:
    """Views a NumPy result as a tensor if any input is one, or else as an array-API input."""
    wrap: Callable[[Array], Any] = np.asarray
    for value in inputs:
        if is_tensor(value):
            return _as_tensor
        is_numpy = isinstance(value, np.ndarray | np.generic)
        if wrap is np.asarray and not is_numpy and hasattr(value, "__array_namespace__"):
            wrap = partial(_in_namespace, value.__array_namespace__())
    return wrap


def _in_namespace(namespace: Any, array: Array) -> Any:
    """NumPy cannot export bfloat16 through DLPack."""
    return (namespace.asarray if array.dtype.name == "bfloat16" else namespace.from_dlpack)(array)


def _as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def refuse_recorded(values: Iterable[Any], names: Iterable[str], role: str) -> None:
    """Refuses a tensor whose gradient or trace would be wrong. `role` is "input" or "output"."""
    for value, name in zip(values, names, strict=False):
        if not is_tensor(value):
            continue
        torch = sys.modules["torch"]
        if value.requires_grad and torch.is_grad_enabled():
            reason = "a Kernel has no gradient; call the Op"
            if role == "output":
                reason = "autograd cannot follow outputs=; take the returned result"
            raise ArgumentError(
                f"{role} {name!r} requires a gradient, but {reason}, or use torch.no_grad()"
            )
        duals = torch.autograd.forward_ad
        if duals._current_level >= 0 and duals.unpack_dual(value).tangent is not None:
            raise ArgumentError(f"{role} {name!r} has a tangent, which forward mode would lose")
        if role == "input" and is_tracing(torch._C):
            raise ArgumentError(
                f"input {name!r} is being traced, but a Kernel cannot be; call the Op"
            )


class Writing:
    """Tells autograd that tensors which it may have saved have changed, unless by a refusal."""

    def __init__(self, outputs: Iterable[Any]) -> None:
        self._outputs = outputs

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        for output in () if isinstance(error, REFUSALS) else filter(is_tensor, self._outputs):
            sys.modules["torch"].autograd.graph.increment_version(output)

"""Whether PyTorch is recording a call. Nothing here imports PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from numpy import ndarray


def is_recorded(inputs: Sequence[Any], named: Mapping[str, Any]) -> bool:
    """Whether autograd or a tracer must see this call. PyTorch is already imported."""
    torch, values = sys.modules["torch"], (*inputs, *named.values()) if named else inputs
    plain, has_plain, has_other = getattr(torch, "Tensor", None), False, False
    if plain is None:  # another thread is importing it, or its import is blocked
        return False
    for value in values:
        if type(value) is plain:
            has_plain = True
        elif type(value) is not ndarray and isinstance(value, plain):
            has_other = True
        else:
            continue
        if value.requires_grad and torch.is_grad_enabled():
            return True
    if not (has_plain or has_other):
        return False
    if is_traced(torch, values if has_other else ()) or torch._C._are_functorch_transforms_active():
        return True
    duals = torch.autograd.forward_ad  # a tangent must be refused, not dropped
    return duals._current_level >= 0 and any(
        duals.unpack_dual(x).tangent is not None for x in values if isinstance(x, plain)
    )


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and compiler.is_dynamo_compiling()


def is_traced(torch: Any, values: Sequence[Any]) -> bool:
    """Whether a graph is being captured: by Dynamo, torch.jit, a mode, or a subclass of Tensor."""
    if torch.compiler.is_dynamo_compiling() or is_tracing(torch._C):
        return True
    for value in values:
        kind, plain = type(value), torch.Tensor
        is_subclass = kind is not plain and issubclass(kind, plain)
        if is_subclass and kind.__torch_dispatch__ is not plain.__torch_dispatch__:
            return True
    return False


def is_tracing(core: Any) -> bool:
    """Whether torch.jit or a mode records operators, among which a kernel's run would be missing.

    `core` is `torch._C`. PyTorch's own modes trace; a user's only watch.
    """
    if core._len_torch_dispatch_stack():
        keys = core._TorchDispatchModeKey.__members__.values()
        if any(core._get_dispatch_mode(key) is not None for key in keys):
            return True
    if core._len_torch_function_stack() and core._dispatch_tls_is_dispatch_key_included(
        core.DispatchKey.PreDispatch
    ):
        return True
    return bool(core._is_tracing())

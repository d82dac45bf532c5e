"""What an `Op` knows of autograd without importing PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from tcsched.errors import ArgumentError, SourceError
from tcsched.frontend.tc import Definition, choose
from tcsched.runtime.arrays.kinds import is_tracing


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


@dataclass(frozen=True)
class HandWritten:
    """A backward def. `order` picks its arguments from the inputs and the results' gradients.

    It is None if the def takes them all, or if each call gives a `reorder_function`.
    """

    name: str
    arity: int
    order: tuple[int, ...] | None


def hand_written(
    definitions: Mapping[str, Definition],
    forward: Definition,
    training: Any,
    backward: Any,
    reorder_function: Any,
) -> HandWritten | None:
    """Checks `define`'s options for training. None means that gradients are derived."""
    if backward is None:
        if reorder_function is not None:
            raise SourceError("reorder_function= needs backward=, the def that it feeds")
        return None
    if not training:
        raise SourceError("backward= needs training=True")
    definition = choose(definitions, backward, "backward")
    if len(definition.results) != len(forward.parameters):
        names = ", ".join(parameter.name for parameter in forward.parameters)
        raise SourceError(
            f"{definition.name!r} must return a gradient for each input of {forward.name!r} "
            f"({names}), but it returns {', '.join(definition.results)}"
        )
    name, arity = definition.name, len(definition.parameters)
    if reorder_function is None:
        return HandWritten(name, arity, None)
    try:
        return HandWritten(name, arity, argument_order(forward, definition, reorder_function))
    except ArgumentError as error:
        raise SourceError(str(error)) from None


class _Argument:
    """Stands for a tensor, so that a `reorder_function` runs once and need not be kept."""

    def __init__(self, position: int, name: str) -> None:
        self._position, self._name = position, name

    def __repr__(self) -> str:
        return self._name

    def __getattr__(self, name: str) -> Any:
        raise ArgumentError(
            f"reorder_function may only reorder or drop items, but it uses .{name} of {self._name}"
        )


def reordered(function: Any, offered: list[Any], inputs: int, needed: int) -> Any:
    """The `needed` arguments of a backward def, from the inputs and the results' gradients.

    As in Tensor Comprehensions, the function picks the gradients that follow the inputs. If that
    does not fill the def, it picks from the whole list.
    """
    try:
        gradients = function(offered[inputs:])
    except (IndexError, ValueError):
        gradients = None
    if isinstance(gradients, list | tuple) and gradients and inputs + len(gradients) == needed:
        return [*offered[:inputs], *gradients]
    try:
        return function(list(offered))
    except (IndexError, ValueError) as error:
        raise ArgumentError(
            f"reorder_function does not give the backward def its {needed} arguments: {error}"
        ) from None


def argument_order(forward: Definition, backward: Definition, reorder: Any) -> tuple[int, ...]:
    """The position of each argument of `backward` among the inputs and the results' gradients."""
    names = [parameter.name for parameter in forward.parameters]
    names += [f"the gradient of {name}" for name in forward.results]
    order = list(range(len(names))) if reorder is None else reorder
    if callable(reorder):
        offered = [_Argument(position, name) for position, name in enumerate(names)]
        items = reordered(reorder, offered, len(forward.parameters), len(backward.parameters))
        if not isinstance(items, list | tuple) or any(type(x) is not _Argument for x in items):
            raise ArgumentError("reorder_function must return a list of the items that it is given")
        order = [item._position for item in items]
    if not isinstance(order, list | tuple) or not all(
        type(position) is int and 0 <= position < len(names) for position in order
    ):
        raise ArgumentError(
            f"reorder_function= takes a function, or a list of positions from 0 to {len(names) - 1}"
        )
    if len(order) != len(backward.parameters):
        takes = ", ".join(parameter.name for parameter in backward.parameters)
        hint = (
            "; pass reorder_function= to drop some" if len(order) > len(backward.parameters) else ""
        )
        raise ArgumentError(
            f"{backward.name!r} takes ({takes}) but would be given "
            f"({', '.join(names[position] for position in order)}){hint}"
        )
    return tuple(order)

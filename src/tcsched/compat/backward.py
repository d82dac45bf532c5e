"""A hand-written backward def, and the `reorder_function` that picks its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tcsched.errors import ArgumentError, SourceError
from tcsched.frontend.tc import Definition, choose


def hand_written(
    definitions: Mapping[str, Definition],
    forward: Definition,
    training: Any,
    backward: Any,
    reorder_function: Any,
) -> tuple[Definition | None, tuple[int, ...] | None]:
    """Checks `define`'s options for training, and gives the backward def and its `argument_order`.

    With no def, gradients are derived. With no order, each call may give a `reorder_function`.
    """
    if backward is None:
        if reorder_function is not None:
            raise SourceError("reorder_function= needs backward=, the def that it feeds")
        return None, None
    if not training:
        raise SourceError("backward= needs training=True")
    definition = choose(definitions, backward, "backward")
    if len(definition.results) != len(forward.parameters):
        names = ", ".join(parameter.name for parameter in forward.parameters)
        raise SourceError(
            f"{definition.name!r} must return a gradient for each input of {forward.name!r} "
            f"({names}), but it returns {', '.join(definition.results)}"
        )
    if reorder_function is None:
        return definition, None
    try:
        return definition, argument_order(forward, definition, reorder_function)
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

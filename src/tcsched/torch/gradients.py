"""The backward pass on tensors, for eager calls and compiled graphs alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tcsched.compat.options import chosen
from tcsched.driver.dispatch import CallOptions
from tcsched.driver.gradients import Gradient
from tcsched.driver.operator import Operator
from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.expr.types import DType
from tcsched.loopnest.schedule import Schedule
from tcsched.tune.db.location import backward_cache


def backward_options(choices: Mapping[str, Any]) -> CallOptions:
    """From the keywords of the forward call. A lone Schedule names the forward loops."""
    schedule, options, cache = choices["schedule"], choices["options"], choices["cache"]
    lone = isinstance(schedule, Schedule) or isinstance(options, Schedule)
    choice = None if lone else chosen(schedule, options, side=1)
    return CallOptions(None, choices["target"], choice, cache is True or backward_cache(cache))


def as_keywords(how: CallOptions) -> dict[str, Any]:
    return {**how._asdict(), "reorder_function": None}


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.label)
    return found


def converted(values: Sequence[Any], dtypes: Sequence[DType]) -> list[Any]:
    """The forward call has warned of any loss, so the backward pass does not."""
    return [
        value.to(wanted) if isinstance(value, torch.Tensor) and value.dtype != wanted else value
        for value, wanted in zip(values, map(torch_type, dtypes), strict=True)
    ]


def zeros(gradient: Gradient, sizes: Mapping[str, int], beside: torch.Tensor) -> list[torch.Tensor]:
    """The results of a backward pass that reads nothing, and so has no device of its own."""
    values = {Var(name): value for name, value in sizes.items()}
    return [
        beside.new_zeros(shape_of(buffer, values), dtype=torch_type(buffer.dtype))
        for buffer in gradient.signature.outputs
    ]


def run_hand_written(
    operator: Operator,
    arguments: Sequence[Any],
    shapes: Mapping[int, Sequence[int]],
    run: Callable[[Sequence[Any]], Sequence[torch.Tensor]],
) -> list[torch.Tensor | None]:
    """One item for each input. `shapes` has those that want a gradient, by position."""
    assert operator.backward is not None
    backward = operator.backward.definition
    dtypes = [parameter.dtype for parameter in backward.parameters]
    results = run(converted(arguments, dtypes))
    for position, shape in shapes.items():
        if tuple(results[position].shape) != tuple(shape):
            raise ArgumentError(
                f"{backward.results[position]!r} of {backward.name!r} has the shape "
                f"{tuple(results[position].shape)}, but it is the gradient of "
                f"{operator.names[position]!r}, which has the shape {tuple(shape)}"
            )
    return [result if position in shapes else None for position, result in enumerate(results)]

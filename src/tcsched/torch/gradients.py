"""The backward pass on tensors, for eager calls and compiled graphs alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tcsched.driver.compile import Choice, chosen
from tcsched.driver.gradients import Pass, Sizes
from tcsched.errors import ArgumentError
from tcsched.expr.types import DType
from tcsched.loopnest.schedule import Schedule
from tcsched.op import Op
from tcsched.runtime.arrays.signature import shape_of
from tcsched.tune.db.location import backward_cache


class Settings(NamedTuple):
    """How a backward pass is compiled."""

    target: str | None
    choice: Choice
    cache: Any

    @staticmethod
    def of(choices: Mapping[str, Any]) -> Settings:
        """From the keywords of the forward call. A lone Schedule names the forward loops."""
        schedule, options, cache = choices["schedule"], choices["options"], choices["cache"]
        lone = isinstance(schedule, Schedule) or isinstance(options, Schedule)
        choice = None if lone else chosen(schedule, options, side=1)
        return Settings(choices["target"], choice, cache is True or backward_cache(cache))

    def of_next_order(self) -> Settings:
        return self._replace(choice=None) if isinstance(self.choice, Schedule) else self

    def keywords(self) -> dict[str, Any]:
        fixed = {"schedule": None, "grid": None, "block": None, "reorder_function": None}
        return {"target": self.target, "options": self.choice, "cache": self.cache, **fixed}


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.label)
    return found


def converted(values: Sequence[Any], dtypes: Sequence[DType]) -> list[Any]:
    """The forward call has warned of any loss, so the backward pass does not."""
    return [
        value.to(wanted) if isinstance(value, torch.Tensor) and value.dtype != wanted else value
        for value, wanted in zip(values, map(torch_type, dtypes), strict=True)
    ]


def run_derived(
    derived: Pass, values: Sequence[Any], sizes: Sizes, settings: Settings
) -> tuple[Any, ...]:
    layout = [(x.stride(), x.device) if isinstance(x, torch.Tensor) else None for x in values]
    return derived.run(values, tuple(layout), sizes, settings)


def zeros(derived: Pass, sizes: Sizes, beside: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The results of a backward pass that reads nothing, and so has no device of its own."""
    return tuple(
        [
            beside.new_zeros(shape_of(buffer, sizes), dtype=torch_type(buffer.dtype))
            for buffer in derived.program.outputs
        ]
    )


def run_hand_written(
    op: Op,
    backward: Op,
    arguments: Sequence[Any],
    shapes: Mapping[int, Sequence[int]],
    run: Callable[[Sequence[Any]], Sequence[torch.Tensor]],
) -> list[torch.Tensor | None]:
    """One item for each input of `op`. `shapes` has those that want a gradient, by position."""
    dtypes = [parameter.dtype for parameter in backward._definition.parameters]
    results = run(converted(arguments, dtypes))
    for position, shape in shapes.items():
        if tuple(results[position].shape) != tuple(shape):
            raise ArgumentError(
                f"{backward._definition.results[position]!r} of {backward.name!r} has the shape "
                f"{tuple(results[position].shape)}, but it is the gradient of "
                f"{op._names[position]!r}, which has the shape {tuple(shape)}"
            )
    return [result if position in shapes else None for position, result in enumerate(results)]

"""PyTorch's view of an `Op`. It is imported by the first call that autograd or a tracer sees.

It has no public names. Importing it registers the operators that an exported program calls.
"""

from __future__ import annotations

from typing import Any

import torch

from tcsched.errors import ArgumentError
from tcsched.op import Op, operator_of
from tcsched.runtime.arrays.tracing import is_traced
from tcsched.torch import autograd, library

__all__: list[str] = []


def call(op: Op, inputs: tuple[Any, ...], outputs: Any, choices: dict[str, Any]) -> Any:
    """`Op.__call__`, recorded. `choices` has its other keywords."""
    if outputs is not None:
        for name, value in zip(operator_of(op).names, inputs, strict=True):
            needs = isinstance(value, torch.Tensor) and value.requires_grad
            if needs and torch.is_grad_enabled():
                raise ArgumentError(
                    f"input {name!r} requires a gradient, but autograd cannot follow outputs=; "
                    "take the returned result, or use torch.no_grad()"
                )
    if not is_traced(torch, inputs):
        results = list(autograd.call(op, inputs, choices))
    elif not (torch._C._are_functorch_transforms_active() or library.is_forward_mode()):
        results = library.call(operator_of(op), inputs, choices)
    elif torch.compiler.is_dynamo_compiling():
        results = list(_outside_the_graph(op, inputs, choices))
    else:
        raise ArgumentError("an Op under torch.func or in forward mode cannot be traced as well")
    if outputs is not None:
        results = _stored(op, results, outputs)
    return results[0] if len(results) == 1 else tuple(results)


def _outside_the_graph(op: Op, inputs: tuple[Any, ...], choices: dict[str, Any]) -> Any:
    """A custom operator has no rules for torch.func, and would drop a tangent in silence."""
    torch._dynamo.graph_break(msg="a tcsched Op under torch.func or in forward mode runs eagerly")
    return autograd.untraced(autograd.call)(op, inputs, choices)


def _stored(op: Op, results: list[torch.Tensor], outputs: Any) -> list[torch.Tensor]:
    definition = operator_of(op).definition
    given = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if len(given) != len(results):
        raise ArgumentError(f"outputs= needs {len(results)} arrays, got {len(given)}")
    for name, output, result in zip(definition.results, given, results, strict=True):
        if name in definition.unreset:
            raise ArgumentError(f"a traced call cannot accumulate into output {name!r}")
        if not isinstance(output, torch.Tensor):
            raise ArgumentError(f"in a traced call, output {name!r} must be a tensor")
        if output.shape != result.shape or output.dtype != result.dtype:
            raise ArgumentError(f"output {name!r} has the wrong shape or type")
    for output, result in zip(given, results, strict=True):
        output.copy_(result)
    return given

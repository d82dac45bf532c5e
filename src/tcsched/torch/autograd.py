"""Eager calls as nodes of autograd's graph. A backward pass is such a call too, so any order of
derivative works."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tcsched.compat.options import chosen
from tcsched.driver.compile import LazyProgram
from tcsched.driver.dispatch import CallOptions
from tcsched.driver.gradients import Gradient, Positions
from tcsched.driver.operator import Operator
from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.expr.types import DType
from tcsched.loopnest.schedule import Schedule
from tcsched.op import Op, operator_of
from tcsched.runtime.arrays.foreign import device_name, host_view
from tcsched.runtime.call import as_tuple
from tcsched.runtime.cpu.tensors import torch_type
from tcsched.torch.seeds import pulled_back
from tcsched.tune.db.location import backward_cache

NO_FORWARD_MODE = "an Op has no forward-mode derivative; use torch.autograd.grad"

Values = Sequence[Any]
# From the saved inputs and results, by position, and the results' gradients, to the inputs'.
Formula = Callable[[dict[int, Any], Values], Values]
# The positions to save among the inputs and results, and the formula that uses them.
Saving = tuple[Positions, Formula]


@dataclass(frozen=True)
class _Forward:
    op: Op
    choices: dict[str, Any]

    def run(self, inputs: Values) -> tuple[Any, ...]:
        return as_tuple(self.op(*inputs, **self.choices))

    def plan(self, inputs: Values, wanted: Positions, results: Values, ctx: Any) -> Saving:
        operator, how = operator_of(self.op), backward_options(self.choices)
        if operator.backward is None:
            derived = Derived.of(operator, operator.described(inputs), how, wanted)
            return derived.saving(len(inputs), results, ctx)
        order = operator.order(self.choices["reorder_function"])
        count, shapes = len(inputs), {position: inputs[position].shape for position in wanted}

        def formula(saved: dict[int, Any], seeds: Values) -> Values:
            arguments = [saved[n] if n < count else seeds[n - count] for n in order]
            return run_hand_written(operator, arguments, shapes, how, _run)

        return tuple({position for position in order if position < count}), formula


def _run(operator: Operator, inputs: Values, keywords: dict[str, Any]) -> Values:
    return as_tuple(Op(operator)(*inputs, **keywords))


@dataclass(frozen=True)
class Derived:
    """The derived backward pass of a call of `forward`, for the inputs at `wanted`."""

    operator: Operator
    forward: LazyProgram
    sizes: Mapping[str, int]
    how: CallOptions
    wanted: Positions
    seeded: Positions | None = None

    @staticmethod
    def of(operator: Operator, described: Values, how: CallOptions, wanted: Positions) -> Derived:
        operator.check_derivable()
        return Derived(operator, *operator.forward(tuple(described)), how, wanted)

    @property
    def gradient(self) -> Gradient:
        return self.operator.gradient(self.forward, self.wanted, self.seeded)

    def call(self, known: Callable[[int], Any], beside: torch.Tensor) -> Values:
        """`known` gives the value of each source. With none, the zeros go `beside` a tensor."""
        gradient = self.gradient
        if gradient.sources:
            dtypes = [buffer.dtype for buffer in gradient.signature.inputs]
            return _apply(self, _converted([*map(known, gradient.sources)], dtypes))
        sizes = {Var(name): value for name, value in self.sizes.items()}
        return [
            beside.new_zeros(shape_of(buffer, sizes), dtype=torch_type(buffer.dtype))
            for buffer in gradient.signature.outputs
        ]

    def run(self, inputs: Values) -> tuple[Any, ...]:
        return self.gradient.call(tuple(inputs), self.sizes, self.how)

    def plan(self, inputs: Values, wanted: Positions, results: Values, ctx: Any) -> Saving:
        how = self.how
        if isinstance(how.options, Schedule):  # which names the loops of the first order
            how = how._replace(options=None)
        following = Derived(self.operator, self.gradient.row_major, self.sizes, how, wanted)
        return following.saving(len(inputs), results, ctx)

    def saving(self, inputs: int, results: Values, ctx: Any) -> Saving:
        count = inputs + len(results)
        floats = tuple([n for n, result in enumerate(results) if result.is_floating_point()])
        # A schedule names the loops of the whole backward pass, so then unused results get zeros.
        ctx.set_materialize_grads(isinstance(self.how.options, Schedule))

        def formula(saved: dict[int, Any], seeds: Values) -> Values:
            seeded = tuple([position for position in floats if seeds[position] is not None])
            if not seeded:
                return [None] * inputs
            part = self if seeded == floats else replace(self, seeded=seeded)
            known = saved | dict(enumerate(seeds, count))
            found = dict(zip(self.wanted, part.call(known.get, seeds[seeded[0]]), strict=True))
            return [found.get(position) for position in range(inputs)]

        return tuple([n for n in self.gradient.sources if n < count]), formula


def backward_options(choices: Mapping[str, Any]) -> CallOptions:
    """From the keywords of the forward call. A lone Schedule names the forward loops."""
    schedule, options, cache = choices["schedule"], choices["options"], choices["cache"]
    lone = isinstance(schedule, Schedule) or isinstance(options, Schedule)
    choice = None if lone else chosen(schedule, options, side=1)
    return CallOptions(None, choices["target"], choice, cache is True or backward_cache(cache))


def _converted(values: Sequence[Any], dtypes: Sequence[DType]) -> list[Any]:
    """The forward call has warned of any loss, so the backward pass does not."""
    return [
        value.to(wanted) if isinstance(value, torch.Tensor) and value.dtype != wanted else value
        for value, wanted in zip(values, map(torch_type, dtypes), strict=True)
    ]


def run_hand_written(
    operator: Operator,
    arguments: Sequence[Any],
    shapes: Mapping[int, Sequence[int]],
    how: CallOptions,
    run: Callable[[Operator, Values, dict[str, Any]], Values],
) -> list[torch.Tensor | None]:
    """One item for each input. `shapes` has those that want a gradient, by position."""
    assert operator.backward is not None
    backward = operator.backward.definition
    dtypes = [parameter.dtype for parameter in backward.parameters]
    keywords = {**how._asdict(), "reorder_function": None}
    results = run(operator.backward, _converted(arguments, dtypes), keywords)
    for position, shape in shapes.items():
        if tuple(results[position].shape) != tuple(shape):
            raise ArgumentError(
                f"{backward.results[position]!r} of {backward.name!r} has the shape "
                f"{tuple(results[position].shape)}, but it is the gradient of "
                f"{operator.names[position]!r}, which has the shape {tuple(shape)}"
            )
    return [result if position in shapes else None for position, result in enumerate(results)]


def _record(ctx: Any, step: _Forward | Derived, inputs: Values, results: Values) -> None:
    wanted = tuple([n for n, needs in enumerate(ctx.needs_input_grad[1:]) if needs])
    if not wanted or not any(result.is_floating_point() for result in results):
        return
    positions, ctx.formula = step.plan(inputs, wanted, results, ctx)
    kept = {position: (*inputs, *results)[position] for position in positions}
    tensors = {n: value for n, value in kept.items() if isinstance(value, torch.Tensor)}
    ctx.save_for_backward(*tensors.values())
    ctx.positions = tuple(tensors)
    ctx.constants = {n: _snapshot(value) for n, value in kept.items() if n not in tensors}


def _snapshot(value: Any) -> Any:
    """Other arrays have no version by which autograd could notice a later write."""
    if device_name(value) != "cpu":
        return value
    view = host_view(value, "an input")
    if view is None:
        return copy.deepcopy(value)
    return view.copy(order="K") if view.flags.writeable else view


def _gradients(ctx: Any, seeds: Values) -> tuple[Any, ...]:
    saved = ctx.constants | dict(zip(ctx.positions, ctx.saved_tensors, strict=True))
    return None, *pulled_back(partial(ctx.formula, saved), seeds)


def untraced(function: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Keeps Dynamo, which is slow to import, from tracing our compiler if it is at work."""
    disable: Any = torch.compiler.disable  # it has no annotations
    return disable(function) if "torch._dynamo" in sys.modules else function


class OpCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Forward | Derived, *inputs: Any) -> tuple[Any, ...]:
        results = step.run(inputs)
        _record(ctx, step, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        run = untraced(_gradients) if torch.compiler.is_dynamo_compiling() else _gradients
        return run(ctx, seeds)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise ArgumentError(NO_FORWARD_MODE)


class TransformedOpCall(OpCall):
    """The form that torch.func needs. PyTorch inspects its signature at every call."""

    @staticmethod
    def forward(step: _Forward | Derived, *inputs: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return step.run(inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _record(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        return untraced(_gradients)(ctx, seeds)  # Dynamo skips this frame, but not those below

    @staticmethod
    def vmap(info: Any, dims: Values, step: _Forward | Derived, *inputs: Any) -> tuple[Any, int]:
        """One call for each item of the batch."""
        pairs = list(zip(inputs, dims[1:], strict=True))
        if not info.batch_size:  # a call on zeros gives the shapes of the results
            blank = [x.sum(dim, dtype=x.dtype) if type(dim) is int else x for x, dim in pairs]
            return tuple([result[None][:0] for result in _apply(step, blank)]), 0
        calls = [
            _apply(step, [x.select(dim, item) if type(dim) is int else x for x, dim in pairs])
            for item in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*calls, strict=True))), 0


def _apply(step: _Forward | Derived, inputs: Values) -> tuple[Any, ...]:
    if torch._C._are_functorch_transforms_active():
        return untraced(TransformedOpCall.apply)(step, *inputs)
    if isinstance(step, Derived) and not torch.is_grad_enabled():
        return step.run(inputs)
    function: Any = OpCall
    results: tuple[Any, ...] = function.apply(step, *inputs)
    return results


def call(op: Op, inputs: Values, choices: dict[str, Any]) -> tuple[Any, ...]:
    # A tuple is data in a call, but would be taken for a shape where kernels are chosen.
    return _apply(_Forward(op, choices), [list(x) if type(x) is tuple else x for x in inputs])

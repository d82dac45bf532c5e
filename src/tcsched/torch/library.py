"""Calls as custom operators, for torch.compile and torch.export.

The same operators serve every `Op`. A string in the graph describes the call in full, so PyTorch's
caches tell calls apart by their meaning, and a saved graph runs in another process.

A CUDA graph replays launches and runs no Python, so it would miss a new value on the host and a
failed check. `forward` and `backward` are therefore tagged to stay outside it. A call that only
queues work on a GPU uses their twins `queue_forward` and `queue_backward`, which have no such tag.
"""

from __future__ import annotations

import ast
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tcsched.compat.backward import reordered
from tcsched.compat.options import Options
from tcsched.driver.operator import Operator
from tcsched.errors import ArgumentError
from tcsched.loopnest.schedule import Origin, Schedule, Step, origin_of, with_origin
from tcsched.op import Op, define, operator_of
from tcsched.runtime.arrays.tracing import is_traced
from tcsched.runtime.call import as_tuple
from tcsched.runtime.cpu.tensors import torch_type
from tcsched.torch import autograd
from tcsched.torch.seeds import Gradients, dense, pulled_back
from tcsched.torch.shapes import general_signature, result_layouts

_VERSION = 1  # of the key, which saved graphs hold
_TENSOR, _NUMBER = "tensor", "number"

CustomOp = Callable[..., list[Tensor]]


def call(op: Operator, inputs: Sequence[Any], choices: Mapping[str, Any]) -> list[Tensor]:
    """Dynamo traces this, so it builds its key from plain constants."""
    kinds: list[Any] = []
    tensors = []
    for position, value in enumerate(inputs):
        if op.definition.parameters[position].is_size:
            if isinstance(value, Tensor):
                raise ArgumentError(
                    f"{op.names[position]!r} shapes the program, so in a traced call it must be "
                    "a Python int"
                )
            kinds.append(operator.index(value))
        elif isinstance(value, float | int | torch.SymFloat | torch.SymInt):
            kinds.append(_NUMBER)  # as a tensor, so that a new value needs no new graph
            dtype = torch.float64 if isinstance(value, float | torch.SymFloat) else torch.int64
            tensors.append(torch.ones((), dtype=dtype, device="cpu") * inputs[position])
        else:
            kinds.append(_TENSOR)
            tensors.append(_as_tensor(value, op.definition.parameters[position].dtype.label))
    reorder = choices["reorder_function"]
    if callable(reorder) and op.backward is not None:
        positions = list(range(len(inputs) + len(op.definition.results)))
        reorder = reordered(reorder, positions, len(inputs), len(op.backward.names))
    keywords = [(k, _frozen(reorder if k == "reorder_function" else v)) for k, v in choices.items()]
    # A list, since Inductor's cache ignores tags, and may hold untagged code for the tuple.
    key = repr([_VERSION, op.key, tuple(kinds), tuple(keywords)])
    run = torch.ops.tcsched.gpu_forward if all(x.is_cuda for x in tensors) else _forward
    results: list[Tensor] = run(key, tensors)
    return results


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def _as_tensor(value: Any, declared: str) -> Tensor:
    if isinstance(value, list | tuple) and declared == "float64":  # PyTorch would round to float32
        return torch.as_tensor(value, dtype=torch.float64)
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def _frozen(value: Any) -> Any:
    """A keyword's value as literals. Each tuple starts with a tag."""
    if isinstance(value, Schedule):
        steps = _frozen([(step.name, step.args, step.options) for step in value.steps])
        if (origin := origin_of(value)) is None:
            return "schedule", steps
        return "tuned", steps, _frozen((origin.program, origin.family, origin.decisions))
    if isinstance(value, Options):
        return "options", value.preset
    if isinstance(value, list | tuple):
        return "items", tuple([_frozen(item) for item in value])
    if value is None or isinstance(value, str | bool):
        return value
    return operator.index(value) if isinstance(value, int) else str(value)


def _thawed(value: Any) -> Any:
    match value:
        case "schedule", steps:
            return Schedule(Step(*fields) for fields in _thawed(steps))
        case "tuned", steps, origin:
            return with_origin(_thawed(("schedule", steps)), Origin(*_thawed(origin)))
        case "options", preset:
            return Options(preset)
        case "items", items:
            return tuple(map(_thawed, items))
    return value


@lru_cache(maxsize=1024)
def _op(key: str) -> Operator:
    return operator_of(define(**json.loads(key)))


class _GraphCall:
    """What a key describes. `kinds` has a size's value, or how an input travels as a tensor."""

    def __init__(self, key: str) -> None:
        version, *fields = ast.literal_eval(key)
        if version != _VERSION:
            raise ArgumentError(
                f"the graph has an operator of format version {version}, and this release of "
                f"tcsched reads version {_VERSION}"
            )
        op, self.kinds, keywords = fields
        self.op = _op(op)
        self.choices = {name: _thawed(value) for name, value in keywords}
        self.run, self.backward_options = Op(self.op), autograd.backward_options(self.choices)
        self.positions = [n for n, kind in enumerate(self.kinds) if type(kind) is str]

    def spread(self, items: Sequence[Any]) -> list[Any]:
        """One item for each tensor of the graph, with the sizes' values put back between them."""
        rest = iter(items)
        return [next(rest) if type(kind) is str else kind for kind in self.kinds]

    def unwrapped(self, position: int, value: Any) -> Any:
        is_number = position < len(self.kinds) and self.kinds[position] == _NUMBER
        return value.item() if is_number else value

    def shapes(self, extents: Sequence[Any]) -> list[Any]:
        """Each input's shape or value, from the extents of all the tensors in a row."""
        rest, parameters = iter(extents), self.op.definition.parameters
        return self.spread([tuple(islice(rest, parameters[n].rank)) for n in self.positions])

    def derived(self, extents: Sequence[int], wanted: Sequence[int]) -> autograd.Derived:
        shapes = self.shapes(extents)
        return autograd.Derived.of(self.op, shapes, self.backward_options, tuple(wanted))


_call = lru_cache(maxsize=1024)(_GraphCall)


def _run_forward(key: str, tensors: list[Tensor]) -> list[Tensor]:
    if is_forward_mode():  # a tangent cannot be seen from here, and PyTorch would drop it
        raise ArgumentError(autograd.NO_FORWARD_MODE)
    found = _call(key)
    inputs = [found.unwrapped(n, value) for n, value in enumerate(found.spread(tensors))]
    with torch.no_grad():
        return list(as_tuple(found.run(*inputs, **found.choices)))


def _fake_forward(key: str, tensors: list[Tensor]) -> list[Tensor]:
    found = _call(key)
    layouts = result_layouts(found.op, found.spread([tuple(x.shape) for x in tensors]))
    beside = _placed(tensors)
    return [beside.new_empty(shape, dtype=torch_type(dtype)) for shape, dtype in layouts]


def _placed(tensors: Sequence[Tensor | None]) -> Tensor:
    """A tensor on the call's device. Scalars may be on the CPU beside it."""
    return max([x for x in tensors if x is not None], key=lambda x: x.device.type != "cpu")


def _derived(
    key: str, wanted: list[int], known: list[Tensor | None], extents: list[int]
) -> list[Tensor]:
    """`known` has the inputs, the results and their gradients, where they are needed."""
    found = _call(key)
    derived = found.derived(extents, wanted)
    return list(derived.call(lambda n: found.unwrapped(n, known[n]), _placed(known)))


def _run_backward(
    key: str, wanted: list[int], known: list[Tensor | None], extents: list[int]
) -> list[Tensor]:
    with torch.no_grad():
        return _derived(key, wanted, [x if x is None else dense(x) for x in known], extents)


def _fake_backward(
    key: str, wanted: list[int], known: list[Tensor | None], extents: list[int]
) -> list[Tensor]:
    found, beside = _call(key), _placed(known)
    shapes, parameters = found.shapes(extents), found.op.definition.parameters
    return [beside.new_empty(shapes[n], dtype=torch_type(parameters[n].dtype)) for n in wanted]


def _setup(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    ctx.key, tensors = inputs
    found = _call(ctx.key)
    given = dict(zip(found.positions, tensors, strict=True))
    ctx.wanted = [position for position, x in given.items() if x.requires_grad]
    ctx.extents = [extent for x in tensors for extent in x.shape]
    offered = given | dict(enumerate(output, len(found.kinds)))
    needed: Sequence[int] = list(offered)  # for symbolic shapes, at which the program may vary
    if found.op.backward is not None:
        needed = [n for n in found.op.order(found.choices["reorder_function"]) if n in given]
    else:
        found.op.check_derivable()
        if all(type(extent) is int for extent in ctx.extents):
            has_floats = any(result.is_floating_point() for result in output)
            needed = found.derived(ctx.extents, ctx.wanted).gradient.sources if has_floats else ()
    ctx.positions = [position for position in offered if position in needed]
    ctx.save_for_backward(*[offered[position] for position in ctx.positions])


def _gradients(derived: CustomOp, ctx: Any, seeds: Gradients) -> tuple[None, list[Tensor | None]]:
    return None, list(pulled_back(partial(_formula, derived, ctx), seeds))


def _formula(run: CustomOp, ctx: Any, seeds: Gradients) -> Gradients:
    found = _call(ctx.key)
    op, count = found.op, len(found.kinds)
    saved = dict(zip(ctx.positions, ctx.saved_tensors, strict=True))
    if op.backward is None:
        known = [*[saved.get(position) for position in range(count + len(seeds))], *seeds]
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in known):
            if is_traced(torch, known):
                raise ArgumentError("create_graph=True through an Op cannot be traced")
            run = _derived  # which autograd records, as it does not the custom operator
        results = dict(zip(ctx.wanted, run(ctx.key, ctx.wanted, known, ctx.extents), strict=True))
        return [results.get(position) for position in found.positions]
    shapes = found.shapes(ctx.extents)
    offered = [*[saved.get(position, found.kinds[position]) for position in range(count)], *seeds]
    every = autograd.run_hand_written(
        op,
        [offered[n] for n in found.op.order(found.choices["reorder_function"])],
        {position: shapes[position] for position in ctx.wanted},
        found.backward_options,
        call,
    )
    return [every[position] for position in found.positions]


def _batched(
    run: CustomOp, key: str, wanted: list[int], known: Gradients, extents: list[int]
) -> Gradients:
    """A compiled backward graph hands the seeds of `is_grads_batched=True` to the operator."""
    return pulled_back(lambda items: run(key, wanted, items, extents), known)


def _register(prefix: str, tags: list[torch.Tag]) -> CustomOp:
    """Defines a forward operator and its backward one, and returns the first."""
    define = partial(torch.library.custom_op, mutates_args=(), tags=tags)
    forward = define(f"tcsched::{prefix}forward")(_run_forward)
    backward = define(f"tcsched::{prefix}backward")(_run_backward)
    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)
    torch.library.impl(f"tcsched::{prefix}backward", "Batched", partial(_batched, backward))
    forward.register_autograd(partial(_gradients, backward), setup_context=_setup)
    return forward


_forward = _register("", [torch.Tag.cudagraph_unsafe])
_queue_forward = _register("queue_", [])


def _gpu_forward(key: str, tensors: list[Tensor]) -> list[Tensor]:
    """Chooses between the twins. Dynamo could not, since that takes the compiler."""
    found = _call(key)
    _, has_checks = general_signature(found.op, found.spread([tuple(x.shape) for x in tensors]))
    only_queues = all(x.is_cuda for x in tensors) and not has_checks
    return (_queue_forward if only_queues else _forward)(key, tensors)


# PyTorch expands such an operator as it traces, before Inductor looks at tags.
torch.library.define(
    "tcsched::gpu_forward",
    "(str key, Tensor[] tensors) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl("tcsched::gpu_forward", "CompositeImplicitAutograd", _gpu_forward)

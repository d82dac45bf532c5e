"""The table of primitives, and how a step becomes a call of one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

from tcsched.expr.tree import Tree
from tcsched.loopnest.edit import Outcome
from tcsched.loopnest.gpu import axes, doubling, tensorize
from tcsched.loopnest.primitives import (
    accumulators,
    caching,
    consumers,
    hints,
    inline,
    loops,
    partials,
    placement,
    sliding,
)
from tcsched.loopnest.primitives.arguments import LOOP, Constraint, constraint_of
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import STEP_NAMES, Step, past_limit

_P = ParamSpec("_P")
_N = TypeVar("_N", bound="Primitives")


@dataclass(frozen=True)
class Primitive:
    """A pure function from a tree and plain arguments to a tree."""

    rewrite: Callable[..., Tree]

    @cached_property
    def signature(self) -> inspect.Signature:
        """Without the tree, and with types that users know, such as `int` for `Factor`."""
        _, *parameters = inspect.signature(self.rewrite).parameters.values()
        types = get_type_hints(self.rewrite)
        return inspect.Signature([x.replace(annotation=types[x.name]) for x in parameters])

    @cached_property
    def constraints(self) -> dict[str, Constraint]:
        types = get_type_hints(self.rewrite, include_extras=True)
        return {name: constraint_of(types[name]) for name in self.signature.parameters}

    @property
    def loop_position(self) -> int | None:
        """Where the loop stands among the arguments, if the primitive works at a single one."""
        plain = [x for x in self.signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        found = [position for position, x in enumerate(plain) if self.constraints[x.name] is LOOP]
        return found[0] if len(found) == 1 else None


def primitive(rewrite: Callable[Concatenate[Tree, _P], Tree]) -> Callable[Concatenate[_N, _P], _N]:
    """The method that takes a step of a primitive and returns its object."""

    @wraps(rewrite, assigned=("__name__", "__doc__"))
    def method(nest: _N, /, *args: Any, **options: Any) -> _N:
        nest._take(rewrite.__name__, args, options)
        return nest

    record = Primitive(rewrite)
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    signature = inspect.Signature([self, *record.signature.parameters.values()])
    method.__qualname__ = f"Primitives.{rewrite.__name__}"
    vars(method).update(
        record=record, __signature__=signature.replace(return_annotation="LoopNest")
    )
    return method


class Primitives:
    """The scheduling methods of `LoopNest`."""

    def _take(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        raise NotImplementedError

    split = primitive(loops.split)
    split_with_mask = primitive(loops.split_with_mask)
    split_with_tail = primitive(loops.split_with_tail)
    tile = primitive(loops.tile)
    reorder = primitive(loops.reorder)
    fuse = primitive(loops.fuse)
    unroll = primitive(loops.unroll)
    vectorize = primitive(loops.vectorize)
    parallel = primitive(loops.parallel)
    prefetch = primitive(hints.prefetch)
    stream = primitive(hints.stream)
    compute_at = primitive(placement.compute_at)
    compute_inline = primitive(inline.compute_inline)
    store_at = primitive(sliding.store_at)
    fuse_consumer = primitive(consumers.fuse_consumer)
    cache_read = primitive(caching.cache_read)
    cache_write = primitive(accumulators.cache_write)
    rfactor = primitive(partials.rfactor)
    widen = primitive(accumulators.widen)
    bind = primitive(axes.bind)
    double_buffer = primitive(doubling.double_buffer)
    tensorize = primitive(tensorize.tensorize)


PRIMITIVES: dict[str, Primitive] = {
    name: getattr(Primitives, name).record for name in sorted(STEP_NAMES)
}


def _arguments(step: Step) -> inspect.BoundArguments:
    """Matches the arguments to the primitive's parameters, and checks each against its type."""
    if excess := past_limit(step):
        raise Refusal(f"it has {excess}.")
    primitive = PRIMITIVES[step.name]
    try:
        bound = primitive.signature.bind(*step.args, **dict(step.options))
    except TypeError as error:
        raise Refusal(f"{error}.", f"see help(LoopNest.{step.name}).") from None
    for name, given in bound.arguments.items():
        parameter, (accepts, wanted) = bound.signature.parameters[name], primitive.constraints[name]
        for value in given if parameter.kind is parameter.VAR_POSITIONAL else [given]:
            if not accepts(value) and not (value is None and parameter.default is None):
                raise Refusal(f"{name} must be {wanted} {value!r}.")
    return bound


def positional(step: Step) -> Step:
    """The step with each argument in its place, if it has one, however it was given."""
    if not step.options:
        return step
    bound = _arguments(step)
    return Step(step.name, bound.args, tuple(x for x in step.options if x[0] in bound.kwargs))


def perform(tree: Tree, step: Step) -> Outcome:
    """Takes one step, and does not prove it."""
    bound = _arguments(step)
    after = PRIMITIVES[step.name].rewrite(tree, *bound.args, **bound.kwargs)
    if after.derivation.program is not tree.derivation.program:
        raise Refusal("it would replace the program that the loops are proved against.")
    return Outcome(tree, after)

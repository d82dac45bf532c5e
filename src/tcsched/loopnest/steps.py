"""The table of primitives, and how a step becomes a call of one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import get_type_hints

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
from tcsched.loopnest.schedule import Step, past_limit


@dataclass(frozen=True)
class Primitive:
    """A pure function from a tree and plain arguments to a tree."""

    rewrite: Callable[..., Tree]

    @cached_property
    def signature(self) -> inspect.Signature:
        """Without the tree."""
        _, *parameters = inspect.signature(self.rewrite).parameters.values()
        return inspect.Signature(parameters)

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


PRIMITIVES = {
    rewrite.__name__: Primitive(rewrite)
    for rewrite in (
        *(loops.split, loops.split_with_mask, loops.split_with_tail, loops.tile),
        *(loops.reorder, loops.fuse, loops.unroll, loops.vectorize, loops.parallel),
        *(placement.compute_at, inline.compute_inline, sliding.store_at, consumers.fuse_consumer),
        *(caching.cache_read, accumulators.cache_write, partials.rfactor, accumulators.widen),
        *(hints.prefetch, hints.stream, axes.bind, doubling.double_buffer, tensorize.tensorize),
    )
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

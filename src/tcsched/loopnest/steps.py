"""Checks a step's arguments against its primitive's signature, and calls the primitive."""

from __future__ import annotations

import inspect
from functools import cache

from tcsched.expr.tree import Tree
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import PRIMITIVES, Step, fault_in, is_data

signature_of = cache(inspect.signature)


def _bound(tree: Tree | None, step: Step) -> inspect.BoundArguments:
    if fault := fault_in(step):
        raise Refusal(f"it has {fault}.")
    try:
        return signature_of(PRIMITIVES[step.name]).bind(tree, *step.args, **dict(step.options))
    except TypeError as error:
        raise Refusal(f"{error}.", f"see help(LoopNest.{step.name}).") from None


def positional(step: Step) -> Step:
    """The step with each argument in its place, if it has one, however it was given."""
    if not step.options:
        return step
    bound = _bound(None, step)
    return Step(step.name, bound.args[1:], tuple(x for x in step.options if x[0] in bound.kwargs))


def perform(tree: Tree, step: Step) -> Tree:
    """The tree after one step, not yet proved."""
    bound = _bound(tree, step)
    for name, value in list(bound.arguments.items())[1:]:
        wanted = bound.signature.parameters[name].annotation
        given = value if name == "loops" else [value]
        if wanted.startswith("str") and not all(
            isinstance(item, str) or (item is None and "None" in wanted) for item in given
        ):
            raise Refusal(f"{name} must be given by name, not as {value!r}.")
        if wanted == "bool" and type(value) is not bool:
            raise Refusal(f"{name} must be True or False, not {value!r}.")
        if wanted == "int | None" and value is not None and type(value) is not int:
            raise Refusal(f"{name} must be a whole number, not {value!r}.")
        if wanted != "int" and not is_data(value):
            raise Refusal(f"{name} cannot be {value!r}.")
    return PRIMITIVES[step.name](*bound.args, **bound.kwargs)

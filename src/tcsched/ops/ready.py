"""What the ready operators share: the call, and `bind`, which gives the `Op` behind it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from typing import Any, NamedTuple

import numpy as np

from tcsched.errors import ArgumentError, suggestion
from tcsched.expr.types import ELEMENT_TYPES
from tcsched.op import Op, operator_of
from tcsched.ops.arguments import types_of

Choose = Callable[..., tuple[Op, tuple[Any, ...]]]

_KEYWORDS = ("outputs", "schedule", "target", "options", "cache")


class Binding(NamedTuple):
    """The operator that a call would run, and what it would be given: `op(*inputs)`."""

    op: Op
    inputs: tuple[Any, ...]

    @property
    def source(self) -> str:
        """The TC text of the operator."""
        return operator_of(self.op).definition.text


class _ShapeOnly(tuple[int, ...]):
    """A shape that stands for an array. With no dtype, it has whichever is needed."""

    dtype: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self)


class Ready:
    """A function that chooses an operator and its inputs, made into one that also runs it."""

    def __init__(self, choose: Choose, arrays: tuple[str, ...]) -> None:
        self._choose, self._arrays, self._name = choose, arrays, choose.__name__
        self._signature = inspect.signature(choose)
        update_wrapper(self, choose)
        own = inspect.signature(self.__call__).parameters
        shown = [*self._signature.parameters.values(), *[own[name] for name in _KEYWORDS]]
        self.__signature__ = inspect.Signature(shown)  # for help() and editors

    def __repr__(self) -> str:
        return f"<ready operator {self._name}>"

    def __get__(self, instance: Any, owner: Any = None) -> Ready:
        """Makes `help` take this for a function, and show its signature."""
        return self

    def __reduce__(self) -> str:
        return self._name

    def __call__(
        self,
        /,
        *args: Any,
        outputs: Any = None,
        schedule: Any = None,
        target: str | None = None,
        options: Any = None,
        cache: Any = True,
        **keywords: Any,
    ) -> Any:
        try:
            op, inputs = self._choose(*args, **keywords)
        except (AttributeError, TypeError):  # a wrong argument, or a list, which is no key
            op = None
        if op is None:
            op, inputs = self._choose_again(args, keywords)
        return op(
            *inputs, outputs=outputs, schedule=schedule, target=target, options=options, cache=cache
        )

    def bind(self, /, *args: Any, dtype: Any = None, **keywords: Any) -> Binding:
        """The `Op` and the inputs of this call, to print, tune, compile or export.

        A tuple stands for an array of that shape. If the first array is one, `dtype` is its type.
        """
        given = self._checked(args, keywords, shapes=True)
        first = given[self._arrays[0]]
        if isinstance(first, _ShapeOnly):
            types = types_of(self._arrays[0], "float32" if dtype is None else dtype)
            first.dtype = ELEMENT_TYPES[types.operand].numpy
        elif dtype is not None:
            raise ArgumentError(f"dtype= is for shapes, but {self._arrays[0]!r} is an array")
        op, inputs = self._choose(**given)
        return Binding(op, tuple([x.shape if isinstance(x, _ShapeOnly) else x for x in inputs]))

    def _choose_again(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Op, tuple[Any, ...]]:
        with suppress(AttributeError, TypeError):  # several times quicker than the checks
            return self._choose(
                *[tuple(x) if type(x) is list else x for x in args],
                **{key: tuple(x) if type(x) is list else x for key, x in keywords.items()},
            )
        return self._choose(**self._checked(args, keywords, shapes=False))

    def _checked(
        self, args: tuple[Any, ...], keywords: dict[str, Any], *, shapes: bool
    ) -> dict[str, Any]:
        """The arguments by name, with every array an array and every other value hashable."""
        known = self._signature.parameters
        for name in keywords:
            if name in _KEYWORDS:
                raise ArgumentError(f"{name}= goes to the Op that bind() returns, not to bind()")
            if name not in known:
                hint = suggestion(name, ["outputs"] if name == "out" else [*known, *_KEYWORDS])
                raise ArgumentError(f"{self._name} has no argument {name!r}{hint}")
        try:
            given = self._signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise ArgumentError(f"{self._name}: {error}") from None
        for name, value in given.items():
            if name not in self._arrays:
                given[name] = _hashable(name, value)
            elif shapes and isinstance(value, tuple):
                given[name] = _shape_only(name, value)
            elif not (hasattr(value, "shape") and hasattr(value, "dtype")) and (
                value is not None or known[name].default is not None
            ):
                raise ArgumentError(f"{name!r} must be an array, not {type(value).__name__}")
        return given


def _shape_only(name: str, shape: tuple[Any, ...]) -> _ShapeOnly:
    if not all(isinstance(extent, int | np.integer) and extent >= 0 for extent in shape):
        raise ArgumentError(f"the tuple for {name!r} is not a shape: {shape}")
    return _ShapeOnly(map(int, shape))


def _hashable(name: str, value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    value = tuple(value) if isinstance(value, list) else value
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(f"{name}= cannot be {value!r}") from None
    return value


def ready(*arrays: str) -> Callable[[Choose], Ready]:
    """Makes a ready operator. `arrays` names the parameters that are arrays."""
    return lambda choose: Ready(choose, arrays)

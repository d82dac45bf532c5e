"""The targets that run a lowered function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from tcsched.codegen.evaluator import evaluate
from tcsched.codegen.signature import index_value, shape_of
from tcsched.errors import ArgumentError, BackendError, suggestion
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stmt import Function
from tcsched.expr.traverse import replace_buffers
from tcsched.runtime.arrays import Shape, row_major, same_addresses
from tcsched.runtime.entry import NativeCode, Run
from tcsched.runtime.machine import host
from tcsched.runtime.table import remember


class Backend(Protocol):
    @property
    def source(self) -> str: ...

    def bind(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        """A function for arguments of these sizes and element strides, inputs first."""


class Reference:
    def __init__(self, function: Function, accumulated: tuple[Buffer, ...]) -> None:
        self._function = function
        self._accumulated = accumulated

    @property
    def source(self) -> str:
        return str(self._function.body)

    def bind(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        return partial(evaluate, self._function, sizes=sizes, accumulated=self._accumulated)


class Cpu:
    """Machine code for the declared strides, and a variant for each other pattern of strides."""

    def __init__(self, function: Function, accumulated: tuple[Buffer, ...]) -> None:
        self._function = function
        self._declared = _compile(function)
        self._variants: dict[Hashable, NativeCode] = {}

    @property
    def source(self) -> str:
        return self._declared.module.text

    def bind(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        function = self._function
        arguments = list(zip(function.inputs + function.outputs, strides, strict=True))
        sizes = {**_stride_variables(arguments), **sizes}
        values = {var.name: value for var, value in sizes.items()}
        changed = {}
        for buffer, actual in arguments:
            shape = shape_of(buffer, sizes)
            declared = row_major(shape)
            if buffer.strides is not None:
                declared = tuple([index_value(stride, sizes) for stride in buffer.strides])
            if same_addresses(shape, declared, actual):
                continue
            # A constant 1 lets vectors load and store whole; every other stride is an argument.
            steps: list[Var | int] = [1] * len(shape)
            for dim, stride in enumerate(actual):
                if stride != 1 and shape[dim] != 1:
                    name = f"{buffer.name}:stride{dim}"
                    steps[dim], values[name] = Var(name), stride
            changed[buffer] = Buffer(buffer.name, buffer.dtype, buffer.shape, steps)
        if not changed:
            return self._declared.bind(values)
        pattern = tuple(changed.values())
        code = remember(
            self._variants, pattern, lambda: _compile(replace_buffers(function, changed))
        )
        return code.bind(values)


def _stride_variables(arguments: Sequence[tuple[Buffer, Shape]]) -> dict[Var, int]:
    """A guess at the variables in declared strides. Where it is wrong, a variant runs."""
    pairs = [pair for b, actual in arguments for pair in zip(b.strides or (), actual, strict=False)]
    guess = {var: 0 for declared, _ in pairs for var in declared.variables}
    return guess | {declared: step for declared, step in pairs if isinstance(declared, Var)}


def _compile(function: Function) -> NativeCode:
    from tcsched.codegen.llvm.emit import emit

    return NativeCode(emit(function, host().target))


_Maker = Callable[[Function, tuple[Buffer, ...]], Backend]
_BACKENDS: dict[str, _Maker] = {"cpu": Cpu, "reference": Reference}


def backend_for(target: Any) -> _Maker:
    """What makes a backend from a function and the outputs that it accumulates into."""
    if isinstance(target, str) and target in _BACKENDS:
        return _BACKENDS[target]
    known = "the targets are " + " and ".join(map(repr, _BACKENDS))
    if not isinstance(target, str):
        raise ArgumentError(f"target must be a string, not {type(target).__name__}; {known}")
    if target in ("cuda", "cuda-sim"):
        raise BackendError(f"there is no CUDA back end yet; {known}")
    raise ArgumentError(f"{target!r} is not a target; {known}{suggestion(target, _BACKENDS)}")

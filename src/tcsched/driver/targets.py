"""The targets that run a lowered function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from tcsched.codegen.llvm import abi
from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.sizes import shape_of
from tcsched.expr.traverse import replace_buffers
from tcsched.expr.types import INT32
from tcsched.hardware.cpu import Processor, pinned
from tcsched.hardware.gpu import named_gpu
from tcsched.hardware.host import host
from tcsched.hardware.processors import check_runs_here, machine_for
from tcsched.runtime.arrays.layout import Arrays, Shape, whole_elements
from tcsched.runtime.arrays.strides import restrided
from tcsched.runtime.cpu.entry import NativeCode, Object, Run
from tcsched.runtime.safeguard import (
    Extents,
    Precheck,
    dwarfs_a_copy,
    extents_of,
    prechecked,
    restoring,
)
from tcsched.support.lock import compiled_property
from tcsched.support.table import remember

if TYPE_CHECKING:
    from tcsched.expr.stage import Program
    from tcsched.expr.stmt import Function


class Backend(Protocol):
    @property
    def source(self) -> str: ...

    def bind(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        """A function for arguments of these sizes and strides in bytes, inputs first."""

    def bind_into(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        """The same for the caller's outputs, which must not change if the call is refused."""


class Reference:
    def __init__(self, function: Function, accumulated: tuple[Buffer, ...]) -> None:
        self._function = function
        self._accumulated = accumulated

    @property
    def source(self) -> str:
        return str(self._function.body)

    def bind(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        return self._bound(sizes, restore=False)

    def bind_into(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        return self._bound(sizes, restore=True)

    def _bound(self, sizes: Mapping[Var, int], *, restore: bool) -> Run:
        from tcsched.codegen.reference.evaluator import evaluate

        function, starts = self._function, self._accumulated

        def run(inputs: Arrays, outputs: Arrays, spans: bytes = b"") -> bool:
            if spans:  # it cannot compare them
                return False
            evaluate(function, inputs, outputs, sizes, accumulated=starts, restore=restore)
            return True

        return run


class Cpu:
    """Machine code for the declared strides, and a variant for each other pattern of strides.

    Sizes that make an inner loop very long get a variant too, which polls inside that loop.

    Code for a `named` processor is loaded only when it is called, as it may not run here. With
    `stored` code, `lower` runs only for a variant or for the source.

    `updating` has the program's extents if it accumulates into an output, and otherwise none.
    `recall` gives the code of the precheck: what its argument makes, or what that made before.
    """

    def __init__(
        self,
        inputs: tuple[Buffer, ...],
        outputs: tuple[Buffer, ...],
        lower: Callable[[], Function],
        precheck: Precheck | None = None,
        updating: Extents = (),
        named: Processor | None = None,
        stored: Object | None = None,
    ) -> None:
        self._inputs, self._outputs, self._lower, self._named = inputs, outputs, lower, named
        self.precheck, self.updating = precheck, updating
        self.recall: Callable[[Callable[[], Object]], Object] = lambda make: make()
        code = stored or self._module
        self._declared = None if named else NativeCode(code)
        self._variants: dict[Hashable, NativeCode] = {}

    @compiled_property
    def _module(self) -> abi.LlvmModule:
        return self._emit(self._lower())

    @property
    def source(self) -> str:
        return self._module.text

    @property
    def object(self) -> Object:
        return self._loaded().object

    def _loaded(self) -> NativeCode:
        if self._declared is None:
            assert self._named is not None
            check_runs_here(self._named)
            self._declared = NativeCode(self._module)
        return self._declared

    def bind(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        declared, buffers = self._loaded(), self._inputs + self._outputs
        steps, in_bytes = [], set()
        for buffer, actual in zip(buffers, strides, strict=True):
            if whole_elements(shape_of(buffer, sizes), actual, buffer.dtype.size):
                actual = tuple([stride // buffer.dtype.size for stride in actual])
            else:
                in_bytes.add(buffer.name)
            steps.append(actual)
        changed, variables = restrided(buffers, steps, sizes, in_bytes)
        values = {var.name: value for var, value in variables.items()}
        layout = (*changed.values(), unit := frozenset(in_bytes))

        def make() -> NativeCode:
            return NativeCode(self._emit(replace_buffers(self._lower(), changed), unit, values))

        # The first that polls often enough. One that is made for these sizes does.
        number = 0
        code = remember(self._variants, (layout, number), make) if changed else declared
        while not code.object.polls_enough(values):
            number += 1
            code = remember(self._variants, (layout, number), make)
        return code.bind(values)

    def bind_into(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        run, count = self.bind(sizes, strides), len(self._inputs)
        written = zip(self._outputs, strides[count:], strict=True)
        restored = restoring(run, [(shape_of(b, sizes), x, b.dtype.size) for b, x in written])
        if dwarfs_a_copy(self.updating, self._outputs, sizes, host().threads):
            return restored
        if not self.object.checked:
            return run  # it takes all its memory before it writes
        if self.precheck is None or not self.precheck.beats_a_copy(self._outputs, sizes):
            return restored
        check = self._checker.bind(sizes, [*strides[:count], ()])
        return prechecked(run, check, None if self.precheck.is_final else restored)

    @compiled_property
    def _checker(self) -> Cpu:
        precheck, inputs, machine = self.precheck, self._inputs, host()
        assert precheck is not None
        if not self.object.uses_pool:
            machine = replace(machine, threads=1)
        from tcsched.loopnest.nest import state_of

        lower = cache(lambda: state_of(precheck.nest(machine)).lower_for_cpu())
        code = self.recall(lambda: Object.of(self._emit(lower())))
        return Cpu(inputs, (Buffer("#unused", INT32, ()),), lower, stored=code)

    def _emit(
        self,
        function: Function,
        in_bytes: frozenset[str] = frozenset(),
        expected: Mapping[str, int] | None = None,
    ) -> abi.LlvmModule:
        from tcsched.codegen.llvm.emit import emit

        module = emit(function, self._named or host().target, in_bytes, expected=expected)
        return replace(module, text=pinned(module.text, self._named)) if self._named else module


def backend_for(target: str, function: Function, program: Program) -> Backend:
    if target == "reference":
        return Reference(function, program.accumulated)
    named = None if target == "cpu" else machine_for(target).target
    precheck, updating = Precheck.of(program), extents_of(program) if program.accumulated else ()
    return Cpu(function.inputs, function.outputs, lambda: function, precheck, updating, named)


_TARGETS = ("cpu", "reference", "cuda", "cuda-sim")


def is_cuda(target: Any) -> bool:
    """Whether a target is a GPU, real or simulated. Anything that is no target is refused."""
    known = f"the targets are {', '.join(map(repr, _TARGETS))}, 'cpu:NAME' and 'cuda:sm_NN'"
    if not isinstance(target, str):
        raise ArgumentError(f"target must be a string, not {type(target).__name__}; {known}")
    if target.startswith("cuda:"):
        named_gpu(target.removeprefix("cuda:"))
    elif target.startswith("cpu:"):
        machine_for(target)
    elif target not in _TARGETS:
        raise ArgumentError(f"{target!r} is not a target; {known}")
    return target.startswith("cuda")

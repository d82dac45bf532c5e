"""A compiled loop nest."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from operator import is_
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tcsched.driver.targets import backend_for, is_cuda
from tcsched.errors import ArgumentError, ScheduleError
from tcsched.expr.nodes import Var
from tcsched.hardware.processors import machine_for
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.foreign import is_tensor
from tcsched.runtime.arrays.kinds import refuse_recorded, wrapper_for
from tcsched.runtime.arrays.layout import Arrays, as_input, layouts, stand_in
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.call import Call, Converting, Results, Runner, as_tuple
from tcsched.runtime.cpu import jit
from tcsched.support.lock import COMPILING
from tcsched.support.table import remember
from tcsched.support.timing import samples

if TYPE_CHECKING:
    from tcsched.expr.stage import Program
    from tcsched.loopnest.nest import LoopNest
    from tcsched.runtime.cpu.tensors import TensorCall
    from tcsched.runtime.cuda.nvrtc import Usage

_PROFILE_SECONDS, _PROFILE_CALLS = 0.1, 3


class Kernel:
    """A loop nest, as it was scheduled when the kernel was made, compiled for a target.

    `tc.build` and `Op.compile` make one.
    """

    def __init__(self, nest: LoopNest, target: str = "cpu") -> None:
        from tcsched.loopnest.nest import state_of

        self._loops, program = nest.copy(), state_of(nest).program
        self._start(Results(Signature.of(program), program.neutral, dict(program.unreset)), target)
        self._compile()

    def _start(self, results: Results, target: str) -> None:
        self._target, self._results, self._signature = target, results, results.signature
        self._fixed = self._signature.fixed
        self._calls: dict[Hashable, Call] = {}
        self._runners: dict[Hashable, Runner] = {}
        self._checked_sizes: dict[Hashable, None] = {}
        self._names = [buffer.name for buffer in self._signature.inputs]

    @property
    def _nest(self) -> LoopNest:
        return self._loops

    @property
    def _program(self) -> Program:
        from tcsched.loopnest.nest import state_of

        return state_of(self._nest).program

    def _compile(self) -> None:
        from tcsched.expr.lookup import bound_loops

        nest, target = self._nest, self._target
        if is_cuda(target):
            raise ArgumentError(f"use tc.build(nest, {target!r}) to make a kernel for a GPU")
        from tcsched.loopnest.nest import state_of

        if target != "reference" and (bound := bound_loops(state_of(nest).tree)):
            raise ScheduleError(
                f"the loop {bound[0].name!r} is bound to a GPU axis, so it cannot run on the CPU; "
                "pass target='cuda', 'cuda-sim' or 'reference', or use parallel() instead of bind()"
            )
        with COMPILING:
            prepare = (
                nest.prepare_for_codegen if target == "reference" else state_of(nest).lower_for_cpu
            )
            self._backend = backend_for(target, prepare(), state_of(nest).program)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._nest, self._target)

    def __repr__(self) -> str:
        inputs = ", ".join(buffer.name for buffer in self._signature.inputs)
        outputs = ", ".join(buffer.name for buffer in self._signature.outputs)
        return f"<Kernel ({inputs}) -> ({outputs}) for {self._target!r}>"

    @property
    def target(self) -> str:
        """What the kernel was compiled for, such as "cpu" or "cuda"."""
        return self._target

    @property
    def schedule(self) -> Schedule:
        """The steps that gave this kernel its loops."""
        return self._nest.schedule

    @property
    def source(self) -> str:
        """The LLVM IR; for the reference target, the statements that it runs."""
        return self._backend.source

    @property
    def assembly(self) -> str:
        """The assembly of `source`, for a CPU."""
        if not self._target.startswith("cpu"):
            raise ArgumentError(f"only a CPU kernel has assembly, and this is for {self._target!r}")
        return jit.assembly(self.source, machine_for(self._target).target)

    @property
    def ptx(self) -> str:
        """The PTX of `source`, for a GPU."""
        raise ArgumentError(f"only a CUDA kernel has PTX, and this is for {self._target!r}")

    @property
    def report(self) -> tuple[Usage, ...]:
        """The registers, spills, stack frame and static shared memory of each CUDA kernel."""
        raise ArgumentError(f"only a CUDA kernel has a report, and this is for {self._target!r}")

    def export(self, path: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
        """Writes `path.h` and `path.o`, or `path.cu` for CUDA, and returns those two paths.

        The C function is called `name`, or else after the files.
        """
        from tcsched.targets.export import export

        return export(self._nest, self._target, path, name)

    def __call__(self, /, *inputs: Any, outputs: Any = None, **named: Any) -> Any:
        """Runs the kernel. Inputs go by position or by name, and so do sizes that no shape fixes.

        One result comes bare and several as a tuple. `outputs=` is written in place and returned.
        """
        runner = None if named or self._fixed else self._runners.get(layouts(inputs))
        if runner is None:
            inputs, runner = self._runner(inputs, named)
        elif type(runner) is not Call:
            refuse_recorded(inputs, self._names, "input")
        if outputs is None:
            return runner.fresh(inputs)
        outputs = as_tuple(outputs)
        return runner.into(inputs, outputs, layouts(outputs))

    def prepare_outputs(self, /, *inputs: Any, **named: Any) -> Any:
        """New arrays for `outputs=`, from the arguments of a call; shapes may stand for arrays.

        The inputs can be left out if the outputs' sizes are constant or are given by name.
        """
        signature = self._signature
        dtypes = {buffer.name: buffer.dtype for buffer in signature.inputs}
        shapes = [extent for buffer in signature.outputs for extent in buffer.shape]
        needed = {var.name for extent in shapes for var in extent.variables}
        if not inputs and dtypes.keys().isdisjoint(named) and needed <= named.keys():
            given = tuple(var for var in signature.sizes if var.name in named)
            signature = Signature((), signature.outputs, given)
        arrays = [*map(stand_in, inputs, dtypes, dtypes.values()), *inputs[len(dtypes) :]]
        shaped = {key: stand_in(named[key], key, dtypes[key]) for key in named.keys() & dtypes}
        _, sizes = signature.bind(arrays, named | shaped)
        wrap = wrapper_for([*inputs, *named.values()])
        outputs = tuple([wrap(make()) for make in self._results.allocators(sizes)])
        return outputs[0] if len(outputs) == 1 else outputs

    def profile(self, /, *inputs: Any, **named: Any) -> float:
        """The median seconds of a call into existing outputs, over about a tenth of a second."""
        arrays, call = self._resolve(inputs, named)
        outputs = call.allocate()
        key = layouts(outputs)
        call.into(arrays, outputs, key)
        run = partial(call.into, arrays, outputs, key)
        return float(np.median(samples(run, _PROFILE_SECONDS, at_least=_PROFILE_CALLS)))

    def _runner(
        self, inputs: tuple[Any, ...], named: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], Runner]:
        """A runner for inputs like these, and what to give it this time."""
        refuse_recorded(inputs, self._names, "input")
        refuse_recorded(named.values(), named, "input")
        arrays, call = self._resolve(inputs, named)
        values = (*inputs, *[named[name] for name in self._names[len(inputs) :]])
        given, runner = runner_for(call, values, arrays)
        if not named and all(key := layouts(values)):
            remember(self._runners, key, lambda: runner)
        return given, runner

    def _resolve(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Arrays, Call]:
        """The arguments as arrays, and the call that runs on any arrays laid out like them."""
        buffers = self._signature.inputs
        key: Hashable
        if named or len(inputs) != len(buffers):
            bound, sizes = self._signature.bind(inputs, named)
            arrays = tuple(bound)
            key = (layouts(arrays), frozenset(sizes.items()))
        else:
            pairs = zip(inputs, buffers, strict=True)
            arrays = tuple([as_input(value, b.name, b.dtype) for value, b in pairs])
            key, sizes = layouts(arrays), None
        call = remember(self._calls, key, lambda: self._new_call(arrays, sizes))
        if self._fixed:
            self._signature.check_fixed(arrays)
        return arrays, call

    def _new_call(self, arrays: Arrays, known: dict[Var, int] | None) -> Call:
        sizes = self._signature.bind(arrays, {})[1] if known is None else known
        self._check_sizes(sizes)
        return Call(self._backend, self._results, arrays, sizes)

    def _check_sizes(self, sizes: Mapping[Var, int]) -> None:
        key = frozenset(sizes.items())
        from tcsched.loopnest.nest import state_of

        remember(self._checked_sizes, key, lambda: state_of(self._nest).check_sizes(sizes))


def runner_for(call: Call, values: Sequence[Any], arrays: Arrays) -> tuple[tuple[Any, ...], Runner]:
    """The runner for inputs like `values`, which became `arrays`, and what to give it this time.

    Whatever was converted is given as its array, so that it is not converted twice.
    """
    if all(map(is_, values, arrays)):
        return arrays, call
    if any(map(is_tensor, values)) and _tensor_call().takes(call, values):
        pairs = zip(values, arrays, strict=True)
        return tuple([x if is_tensor(x) else a for x, a in pairs]), _tensor_call()(call, values)
    return arrays, Converting(call, values)


@cache
def _tensor_call() -> type[TensorCall]:
    with COMPILING:  # so that fork() waits for the import
        from tcsched.runtime.cpu.tensors import TensorCall

    return TensorCall

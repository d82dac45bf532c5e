"""`Kernel`, a compiled loop nest as its users see it, and `build`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tcsched.compat.options import Choice, chosen
from tcsched.driver.compile import Compilation, LazyProgram
from tcsched.errors import ArgumentError
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.kinds import refuse_recorded
from tcsched.runtime.arrays.layout import layouts
from tcsched.runtime.call import ArrayCall, as_tuple
from tcsched.runtime.executable import Executable
from tcsched.support.lock import COMPILING
from tcsched.targets import Target, target_named

if TYPE_CHECKING:
    from tcsched.loopnest.nest import LoopNest
    from tcsched.loopnest.state import ScheduledProgram
    from tcsched.runtime.cuda.nvrtc import Usage


def build(
    nest: LoopNest,
    target: str = "cpu",
    schedule: Schedule | None = None,
    *,
    options: Choice = None,
    cache: Any = True,
) -> Kernel:
    """Compiles a nest as it is scheduled, or with `schedule` applied to a copy of it.

    A nest with no steps gets the schedule that the tuner stored in `cache`, or else the default
    one, which starts from the preset in `options`.
    """
    with COMPILING:
        from tcsched.loopnest.nest import LoopNest, state_of

    if not isinstance(nest, LoopNest):
        raise ArgumentError(f"build takes a LoopNest, not {type(nest).__name__}")
    choice, lazy = chosen(schedule, options), LazyProgram.of(state_of(nest))
    return Kernel(Compilation(lazy, target_named(target), choice, cache))


def kernel_for(state: ScheduledProgram, target: Target) -> Kernel:
    """The kernel of loops as they are, even with no steps."""
    return Kernel(Compilation(LazyProgram.of(state), target, Schedule(), False))


class Kernel:
    """A loop nest, as it was scheduled when the kernel was made, compiled for a target.

    `tc.build` and `Op.compile` make one. A kernel for a GPU runs where its arrays are, on the
    caller's stream; arrays on the host are copied to the current device, and the results back.
    """

    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._executable = compilation, compilation.load()
        self._target, self._artifact = compilation.target, compilation.artifact
        self._runners = self._executable.runners
        self._names = [buffer.name for buffer in self._artifact.signature.inputs]

    def __reduce__(self) -> tuple[Any, ...]:
        return kernel_for, (self._compilation.state, replace(self._target, device=None))

    def __repr__(self) -> str:
        outputs = ", ".join(buffer.name for buffer in self._artifact.signature.outputs)
        return f"<Kernel ({', '.join(self._names)}) -> ({outputs}) for {self.target!r}>"

    @property
    def target(self) -> str:
        """What the kernel was compiled for, such as "cpu" or "cuda"."""
        return self._target.name

    @property
    def schedule(self) -> Schedule:
        """The steps that gave this kernel its loops."""
        return self._compilation.schedule

    @property
    def source(self) -> str:
        """The LLVM IR or the CUDA C++; for the reference target, the statements that it runs."""
        return self._compilation.source

    @property
    def assembly(self) -> str:
        """The assembly of `source`, for a CPU."""
        return self._target.assembly(self.source)

    @property
    def ptx(self) -> str:
        """The PTX of `source`, for a GPU."""
        return self._target.ptx(self._artifact)

    @property
    def report(self) -> tuple[Usage, ...]:
        """The registers, spills, stack frame and static shared memory of each CUDA kernel."""
        return self._target.report(self._artifact)

    def export(self, path: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
        """Writes `path.h` and `path.o`, or `path.cu` for CUDA, and returns those two paths.

        The C function is called `name`, or else after the files.
        """
        return self._target.on(self._artifact.hardware).export(self._compilation.state, path, name)

    def __call__(self, /, *inputs: Any, outputs: Any = None, **named: Any) -> Any:
        """Runs the kernel. Inputs go by position or by name, and so do sizes that no shape fixes.

        One result comes bare and several as a tuple. `outputs=` is written in place and returned.
        """
        runner = self._runners.get(layouts(inputs)) if self._runners and not named else None
        if runner is None:
            if named or len(inputs) != len(self._names):
                inputs, named = self._artifact.signature.in_order(inputs, named)
            refuse_recorded(inputs, self._names, "input")
            return self._executable.call(inputs, named, outputs)
        if type(runner) is not ArrayCall:
            refuse_recorded(inputs, self._names, "input")
        if outputs is None:
            return runner.fresh(inputs)
        outputs = as_tuple(outputs)
        return runner.into(inputs, outputs, layouts(outputs))

    def prepare_outputs(self, /, *inputs: Any, **named: Any) -> Any:
        """New arrays for `outputs=`, from the arguments of a call; shapes may stand for arrays.

        The inputs can be left out if the outputs' sizes are constant or are given by name. The
        arrays are on a GPU if any of the inputs is.
        """
        outputs = self._executable.new_outputs(inputs, named)
        return outputs[0] if len(outputs) == 1 else outputs

    def profile(self, /, *inputs: Any, **named: Any) -> float:
        """The median seconds of a call into existing outputs, over about a tenth of a second.

        On a GPU, they are the seconds that the device spends, with no copies and no Python.
        """
        return self._executable.profile(*self._artifact.signature.in_order(inputs, named))


def compilation_of(kernel: Kernel) -> Compilation:
    return kernel._compilation


def executable_of(kernel: Kernel) -> Executable:
    return kernel._executable

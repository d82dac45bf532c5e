"""Runs and times artifacts on one set of arrays, so that their times can be compared."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tcsched.expr.nodes import Var
from tcsched.loopnest.state import ScheduledProgram
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.artifact import Artifact, Variant
from tcsched.runtime.executable import Executable
from tcsched.targets import Target


class LoadedKernel(NamedTuple):
    executable: Executable
    timer: Callable[[float], list[float]]

    def sample(self, seconds: float) -> float:
        """The time of one call, from the calls in about `seconds`, or from one if it is longer."""
        times = sorted(self.timer(seconds))
        return times[(len(times) - 1) // 4]  # the lower quartile, as other work only adds time


class Workspace:
    """The inputs, where the target can reach them. `start` is what the schedules continue."""

    def __init__(
        self,
        target: Target,
        start: ScheduledProgram,
        inputs: Sequence[Array],
        sizes: Mapping[Var, int],
    ) -> None:
        self._target, self._start = target, start
        self._inputs = tuple(target.place(array) if array.ndim else array for array in inputs)
        self._sizes = {var.name: sizes[var] for var in start.program.sizes}
        self._outputs = tuple(Signature.of(start.program).allocate(sizes))

    def load(self, artifact: Artifact) -> LoadedKernel:
        def recompile(variant: Variant) -> Artifact:
            return self._target.compile(artifact.loops(self._start), variant)

        executable = self._target.load(stripped(artifact), recompile)
        return LoadedKernel(executable, executable.timer(self._inputs, self._sizes, self._outputs))

    def results(self, kernel: LoadedKernel, starts: Sequence[Array]) -> list[Array]:
        """The outputs of one call, which finds `starts` in them. It may overwrite `starts`."""
        outputs = [*map(self._target.place, starts)]
        kernel.executable.call(self._inputs, self._sizes, outputs)
        return [*map(self._target.fetch, outputs)]


def stripped(artifact: Artifact) -> Artifact:
    """Without what is slow and needless here: the text and the precheck."""
    return replace(artifact, source=None, precheck=None)

"""A kernel of the user's own, in the place of the generated ones."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tcsched.codegen.cuda.abi import CudaModule, Launch
from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Const
from tcsched.runtime.artifact import AS_DECLARED, Artifact, Variant
from tcsched.runtime.cuda.driver import Dim3, check_launch
from tcsched.targets import Target
from tcsched.targets.cuda import Cuda, SimulatedCuda

if TYPE_CHECKING:
    from tcsched.loopnest.state import ScheduledProgram


@dataclass(frozen=True, kw_only=True)
class InjectedCuda(Cuda):
    """A target whose artifact for any program is one launch of the `extern "C"` `kernel` of `text`.

    That takes pointers to the outputs and then to the inputs.
    """

    kernel: str
    text: str
    grid: Dim3
    block: Dim3

    def compile(self, state: ScheduledProgram, variant: Variant = AS_DECLARED) -> Artifact:
        program = state.program
        names = tuple([buffer.name for buffer in program.outputs + program.inputs])
        x, y, z = map(Const, self.grid)
        launch = Launch(self.kernel, (x, y, z), self.block, 0, names, (), False)
        artifact = Artifact.of(state, self.hardware, CudaModule(self.text, (launch,), (), ()))
        # The kernel starts its outputs as it likes, so there is no missing `!` to warn of.
        signature = replace(artifact.signature, unreset={})
        return replace(artifact, signature=signature, precheck=None, is_injected=True)

    def cache_key(self) -> tuple[Any, ...]:
        return *super().cache_key(), self.kernel, self.text, self.grid, self.block

    def export(self, state: ScheduledProgram, path: Any, name: Any) -> tuple[Path, Path]:
        raise ArgumentError("an injected kernel is not exported; build its cuda_code= itself")


class InjectedSimulation(InjectedCuda, SimulatedCuda):
    pass


def injected(target: Target, name: str, text: str, grid: Any, block: Any) -> Target:
    """`target`, with the kernel `name` of `text` in place of its compiler."""
    if not isinstance(target, Cuda):
        raise ArgumentError(
            f"the injected kernel {name!r} is CUDA, so it cannot run on {target.name!r}"
        )
    if grid is None or block is None:
        raise ArgumentError(f"the injected kernel {name!r} needs grid= and block=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ArgumentError(f"inject_kernel= must be a kernel's name, not {name!r}")
    if re.search("[\0\ud800-\udfff]", text):
        raise ArgumentError("cuda_code= must be a string of CUDA C++")
    grid, block = _dim3("grid", grid), _dim3("block", block)
    check_launch(name, grid, block)
    kind = InjectedSimulation if target.is_simulated else InjectedCuda
    return kind(target.name, target.device, kernel=name, text=text, grid=grid, block=block)


def _dim3(name: str, value: Any) -> Dim3:
    if not (
        isinstance(value, list | tuple)
        and 1 <= len(value) <= 3
        and all(isinstance(n, int | np.integer) and type(n) is not bool and n > 0 for n in value)
    ):
        raise ArgumentError(f"{name}= must be a list of 1 to 3 positive integers, not {value!r}")
    x, y, z = (*map(int, value), 1, 1)[:3]
    return x, y, z

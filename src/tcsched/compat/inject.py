"""A kernel of the user's own, in the place of the generated ones."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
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


@dataclass(frozen=True)
class Injection:
    """The `extern "C"` kernel `name` of `text`. It takes pointers to outputs and then to inputs.

    `grid` and `block` may be given as lists of one to three integers.
    """

    name: str
    text: str
    grid: Dim3
    block: Dim3

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ArgumentError(f"inject_kernel= must be a kernel's name, not {self.name!r}")
        if not isinstance(self.text, str) or re.search("[\0\ud800-\udfff]", self.text):
            raise ArgumentError("cuda_code= must be a string of CUDA C++")
        object.__setattr__(self, "grid", _dim3("grid", self.grid))
        object.__setattr__(self, "block", _dim3("block", self.block))
        check_launch(self.name, self.grid, self.block)


@dataclass(frozen=True)
class InjectedCuda(Cuda):
    """A target whose artifact for any program is one launch of the user's kernel."""

    injection: Injection = field(kw_only=True)

    @property
    def is_scheduled(self) -> bool:
        return False

    def compile(self, state: ScheduledProgram, variant: Variant = AS_DECLARED) -> Artifact:
        own, program = self.injection, state.program
        names = tuple([buffer.name for buffer in program.outputs + program.inputs])
        x, y, z = map(Const, own.grid)
        launch = Launch(own.name, (x, y, z), own.block, 0, names, (), False)
        artifact = Artifact.of(state, self.hardware, CudaModule(own.text, (launch,), (), ()))
        # The kernel starts its outputs as it likes, so there is no missing `!` to warn of.
        signature = replace(artifact.signature, unreset={})
        return replace(artifact, signature=signature, precheck=None, is_injected=True)

    def cache_key(self) -> tuple[Any, ...]:
        return *super().cache_key(), self.injection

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
    kind = InjectedSimulation if target.is_simulated else InjectedCuda
    return kind(target.name, target.device, injection=Injection(name, text, grid, block))


def _dim3(name: str, value: Any) -> Dim3:
    if not (
        isinstance(value, list | tuple)
        and 1 <= len(value) <= 3
        and all(isinstance(n, int | np.integer) and type(n) is not bool and n > 0 for n in value)
    ):
        raise ArgumentError(f"{name}= must be a list of 1 to 3 positive integers, not {value!r}")
    x, y, z = (*map(int, value), 1, 1)[:3]
    return x, y, z

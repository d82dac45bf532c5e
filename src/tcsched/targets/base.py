"""What the driver, the tuner and the command ask of a target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.artifact import AS_DECLARED, Artifact, Hardware, Recompile, Variant
from tcsched.runtime.executable import Executable

if TYPE_CHECKING:
    from tcsched.loopnest.state import ScheduledProgram
    from tcsched.runtime.cuda.nvrtc import Usage


@dataclass(frozen=True)
class Target(ABC):
    """Schedules, compiles and loads programs for one kind of device.

    A subclass needs only `compile` and `load`. It imports its compiler inside its methods, since a
    kernel from the cache needs none.
    """

    name: str  # such as "cpu" or "cuda:sm_90"
    device: int | None = None  # the one that holds a call's arrays; None for the current one
    given_hardware: Hardware | None = None

    name_pattern: ClassVar[str] = ""  # of names with a colon, if it takes any
    is_gpu: ClassVar[bool] = False  # whether its arrays are in a GPU's memory
    is_simulated: ClassVar[bool] = False
    is_exported: ClassVar[bool] = False  # whether `targets.export` writes its code
    is_tunable: ClassVar[bool] = False  # whether the tuner can compare its times
    patience: ClassVar[float] = 1.0  # seconds before the tuner may take a call to have hung
    compiler_modules: ClassVar[tuple[str, ...]] = ()  # which the tuner's workers import ahead

    @abstractmethod
    def compile(self, state: ScheduledProgram, variant: Variant = AS_DECLARED) -> Artifact:
        """Code for the loops as they are scheduled."""

    @abstractmethod
    def load(self, artifact: Artifact, recompile: Recompile) -> Executable:
        """The executable calls `recompile` for arguments that the artifact does not suit."""

    @property
    def hardware(self) -> Hardware | None:
        """What schedules and code are made for. With None, loops run as they are written."""
        return self.given_hardware or self.find_hardware()

    def find_hardware(self) -> Hardware | None:
        return None

    def on(self, hardware: Hardware | None) -> Self:
        """This target with its hardware given, so that it asks no device."""
        return replace(self, given_hardware=hardware)

    @property
    def is_present(self) -> bool:
        """False if its hardware is a typical one of some name, such as that of "cpu:znver4"."""
        return ":" not in self.name

    def autoschedule(
        self, state: ScheduledProgram, answers: Mapping[str, Hashable] | None = None
    ) -> ScheduledProgram:
        """The default schedule. `answers` overrule the cost model in some kinds of decision."""
        if (hardware := self.hardware) is None:
            return state
        from tcsched.autoschedule.default import apply_default

        return apply_default(state, hardware, answers)

    def cache_key(self) -> tuple[Any, ...] | None:
        """Plain data for all that its code depends on but tcsched's own files. With None, its
        artifacts are not stored."""
        return None

    def record_types(self) -> Sequence[type]:
        """The records that a stored artifact's `hardware` and `code` are made of."""
        return ()

    def gpus_alike(self, among: Sequence[int] = ()) -> list[int]:
        """The numbers of the real GPUs that have this hardware, of `among` or else of all."""
        return []

    def place(self, array: Array) -> Any:
        """An array with these values where kernels can reach it."""
        return array

    def fetch(self, array: Any) -> Array:
        """The inverse of `place`."""
        return np.asarray(array)

    def precompile(self, artifact: Artifact) -> None:  # noqa: B027 (most have nothing to do)
        """Does the slow part of `load` into the disk cache, and starts no GPU's driver."""

    def export(self, state: ScheduledProgram, path: Any, name: Any) -> tuple[Path, Path]:
        """Writes a header and the code for a C program, and returns their paths."""
        if not self.is_exported or (hardware := self.hardware) is None:
            message = f"a kernel for {self.name!r} has no code to export; compile for 'cpu'"
            raise ArgumentError(message)
        from tcsched.targets.export import export

        return export(state, hardware, path, name)

    def source(self, artifact: Artifact) -> str | None:
        """The generated text. With None, the program is compiled again for it."""
        return artifact.source

    def passes(self, state: ScheduledProgram) -> list[tuple[str, str]]:
        """The name of each lowering pass, and the program after it as text."""
        return []

    def assembly(self, source: str) -> str:
        raise ArgumentError(f"only a CPU kernel has assembly, and this is for {self.name!r}")

    def ptx(self, artifact: Artifact) -> str:
        raise ArgumentError(f"only a CUDA kernel has PTX, and this is for {self.name!r}")

    def report(self, artifact: Artifact) -> tuple[Usage, ...]:
        raise ArgumentError(f"only a CUDA kernel has a report, and this is for {self.name!r}")

"""The targets "cuda", "cuda:sm_NN" and "cuda-sim"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from tcsched.codegen.faults import Fault
from tcsched.errors import ArgumentError, BackendError
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.foreign import SIMULATOR
from tcsched.runtime.artifact import AS_DECLARED, Artifact, Recompile, Variant
from tcsched.runtime.executable import Executable
from tcsched.targets.base import Target

if TYPE_CHECKING:
    from tcsched.hardware.gpu import Gpu
    from tcsched.loopnest.state import ScheduledProgram
    from tcsched.runtime.cuda.device_array import DeviceArray
    from tcsched.runtime.cuda.nvrtc import Compiled, Usage
    from tcsched.runtime.cuda.places import Place


class Cuda(Target):
    """An artifact's code is CUDA C++ with its launches. A driver compiles that when it loads it."""

    name_pattern = "cuda:sm_NN"
    is_gpu = is_exported = is_tunable = True
    patience = 3.0
    compiler_modules = "tcsched.codegen.cuda.emit", "tcsched.autoschedule.gpu.space"

    def find_hardware(self) -> Gpu:
        if not self.is_present:
            from tcsched.hardware.gpu import named_gpu

            return named_gpu(self.name.partition(":")[2])
        from tcsched.runtime.cuda.devices import driver_for

        return driver_for(self.current_device() if self.device is None else self.device).gpu

    def current_device(self) -> int:
        """Where a call runs if none of its arrays is on a device."""
        from tcsched.runtime.cuda.devices import current_device

        return current_device()

    @property
    def _gpu(self) -> Gpu:
        return cast("Gpu", self.hardware)

    def compile(self, state: ScheduledProgram, variant: Variant = AS_DECLARED) -> Artifact:
        from tcsched.codegen.cuda.emit import emit

        gpu = self._gpu
        module = emit(variant.applied(state.tree), gpu, frozenset(variant.unaligned))
        return Artifact.of(state, gpu, module)

    def source(self, artifact: Artifact) -> str:
        return str(artifact.code.text)

    def load(self, artifact: Artifact, recompile: Recompile) -> Executable:
        from tcsched.runtime.cuda.executable import DeviceExecutable

        return DeviceExecutable(artifact, recompile, self.current_device, self._check_place)

    def _check_place(self, place: Place) -> None:
        from tcsched.runtime.cuda.devices import device_name

        if (place.device == SIMULATOR) != self.is_simulated:
            raise ArgumentError(
                f"the arrays are on {device_name(place.device)}, but this kernel is for "
                f"{self.name!r}; use target={name_for(place.device)!r}"
            )
        found = place.driver.gpu.architecture
        if not self.is_present and found != self._gpu.architecture:
            raise BackendError(
                f"this kernel is for {self.name!r}, but {device_name(place.device)} is "
                f"sm_{found}; use target='cuda'"
            )

    def cache_key(self) -> tuple[Any, ...]:
        return self.name, self.hardware

    def record_types(self) -> Sequence[type]:
        from tcsched.codegen.cuda.abi import CudaModule, Launch, Repeat
        from tcsched.hardware.gpu import Gpu

        return Gpu, CudaModule, Launch, Repeat, Fault

    def gpus_alike(self, among: Sequence[int] = ()) -> list[int]:
        from tcsched.runtime.cuda.devices import device_count, driver_for

        if self.is_simulated or not self.is_present:
            return []
        gpu = self._gpu
        return [n for n in among or range(device_count()) if driver_for(n).gpu == gpu]

    def place(self, array: Array) -> Any:
        from tcsched.runtime.cuda.device_array import upload

        return upload(array, self.current_device())

    def fetch(self, array: DeviceArray) -> Array:
        return array.get()

    def precompile(self, artifact: Artifact) -> None:
        _compiled(artifact)

    def passes(self, state: ScheduledProgram) -> list[tuple[str, str]]:
        from tcsched.codegen.cuda.emit import dump

        return dump(state.tree, self._gpu)

    def ptx(self, artifact: Artifact) -> str:
        return _compiled(artifact).ptx

    def report(self, artifact: Artifact) -> tuple[Usage, ...]:
        return _compiled(artifact).report


class SimulatedCuda(Cuda):
    """Runs the same CUDA C++ on the CPU, and looks for races and bad addresses."""

    name_pattern = ""
    is_simulated = True
    patience = 20.0

    def current_device(self) -> int:
        return SIMULATOR

    def precompile(self, artifact: Artifact) -> None:
        from tcsched.runtime.cuda.devices import driver_for

        driver_for(SIMULATOR).load(artifact.code.text)


def name_for(device: int | None) -> str:
    """The target that runs on a device."""
    return "cuda-sim" if device == SIMULATOR else "cuda"


def _compiled(artifact: Artifact) -> Compiled:
    from tcsched.runtime.cuda.nvrtc import compile_cuda

    return compile_cuda(artifact.code.text, cast("Gpu", artifact.hardware).architecture)

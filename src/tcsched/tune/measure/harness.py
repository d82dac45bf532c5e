"""All that the tuner needs to know of a target: how to compile, run and time a candidate."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from tcsched.errors import ArgumentError, ScheduleError, suggestion
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.expr.stage import Program
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import Machine, host
from tcsched.loopnest.nest import LoopNest, state_of
from tcsched.runtime.arrays.layout import allocator
from tcsched.runtime.arrays.signature import Array
from tcsched.runtime.cpu import jit
from tcsched.runtime.cpu.entry import NativeCode
from tcsched.support.timing import samples
from tcsched.targets import target_named
from tcsched.tune.db.identity import Hardware

CORES = "cpu"  # the resource that compiling takes
_TARGETS = ("cpu", "cuda", "cuda-sim")
_SPILL_BYTES = 64  # a few words spilled outside the inner loop cost nothing


class Rig(Protocol):
    """One set of arrays, on the device where they are used."""

    def load(self, code: Any) -> Any: ...

    def sample(self, kernel: Any, window: float) -> float:
        """A call's seconds, from the calls in about `window` seconds, or one if it is longer."""

    def results(self, kernel: Any, starts: Sequence[Array]) -> list[Array]:
        """The outputs of one call, which finds `starts` in them."""


class Harness(Protocol):
    """It is pickled for each worker. `patience` is the least time before a run counts as hung."""

    @property
    def patience(self) -> float: ...

    @property
    def timers(self) -> int:
        """Workers for each station. One can load its next candidate while another times."""

    def modules(self, *, to_compile: bool) -> list[str]:
        """What a worker will need, and is slow to import."""

    def hardware(self) -> Hardware: ...

    def stations(self) -> dict[str, dict[str, str]]:
        """Where timings run, one at a time on each, and the environment of a worker there."""

    def compile(self, nest: LoopNest, hardware: Hardware, *, strict: bool) -> Any:
        """Leaves machine code in the kernel cache. With `strict`, it refuses the hopeless."""

    def rig(self, program: Program, inputs: Sequence[Array], sizes: Mapping[Var, int]) -> Rig: ...


def harness_for(target: Any, gpus: Sequence[int] = ()) -> Harness:
    if not isinstance(target, str) or target not in _TARGETS:
        known = ", ".join(map(repr, _TARGETS))
        hint = suggestion(str(target), _TARGETS)
        raise ArgumentError(
            f"tuning runs kernels, so its targets are {known}, not {target!r}{hint}"
        )
    return Cpu() if target == "cpu" else Cuda(target, tuple(gpus))


def with_threads(hardware: Hardware, threads: int) -> Hardware:
    return replace(hardware, threads=threads) if isinstance(hardware, Machine) else hardware


class Cpu:
    patience, timers = 1.0, 1

    def modules(self, *, to_compile: bool) -> list[str]:
        own = "tcsched.autoschedule.cpu.space" if to_compile else "numpy.random"
        return ["llvmlite.binding", "tcsched.codegen.llvm.emit", own]

    def hardware(self) -> Hardware:
        return host()

    def stations(self) -> dict[str, dict[str, str]]:
        return {CORES: {}}

    def compile(self, nest: LoopNest, hardware: Hardware, *, strict: bool) -> Any:
        from tcsched.codegen.llvm.emit import emit

        assert isinstance(hardware, Machine)
        module = emit(state_of(nest).lower_for_cpu(), hardware.target)
        jit.object_code(module.text, hardware.target)
        return module

    def rig(self, program: Program, inputs: Sequence[Array], sizes: Mapping[Var, int]) -> Rig:
        return CpuRig(program, inputs, sizes)


class CpuRig:
    def __init__(self, program: Program, inputs: Sequence[Array], sizes: Mapping[Var, int]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(
            allocator(b.name, shape_of(b, sizes), b.dtype.numpy)() for b in program.outputs
        )
        self._values = {var.name: value for var, value in sizes.items()}

    def load(self, code: Any) -> Any:
        return NativeCode(code).bind(self._values)

    def sample(self, kernel: Any, window: float) -> float:
        times = samples(partial(kernel, self.inputs, self.outputs), window)
        return sorted(times)[(len(times) - 1) // 4]  # other work only ever adds time

    def results(self, kernel: Any, starts: Sequence[Array]) -> list[Array]:
        for output, start in zip(self.outputs, starts, strict=True):
            output[...] = start
        kernel(self.inputs, self.outputs)
        return list(self.outputs)


@dataclass(frozen=True)
class Cuda:
    """`gpus` are the devices to time on. With none, they are all that are like the current one."""

    target: str
    gpus: tuple[int, ...] = ()

    @property
    def patience(self) -> float:
        return 3.0 if self.target == "cuda" else 20.0

    @property
    def timers(self) -> int:
        return 3 if self.target == "cuda" else 1

    def modules(self, *, to_compile: bool) -> list[str]:
        own = "tcsched.autoschedule.gpu.space" if to_compile else "numpy.random"
        return ["tcsched.runtime.cuda.executable", "tcsched.codegen.cuda.emit", own]

    def hardware(self) -> Gpu:
        from tcsched.runtime.cuda.devices import gpu_for

        return gpu_for(self.target, self.gpus[0] if self.gpus else None)

    def stations(self) -> dict[str, dict[str, str]]:
        from tcsched.runtime.cuda.devices import devices_like

        if self.target != "cuda":
            return {CORES: {}}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        alike = devices_like(self.hardware(), self.gpus)
        names = [visible.split(",")[n].strip() if visible else str(n) for n in alike]
        return {f"gpu{name}": {"CUDA_VISIBLE_DEVICES": name} for name in names}

    def compile(self, nest: LoopNest, hardware: Hardware, *, strict: bool) -> Any:
        target = target_named(self.target).on(hardware)
        target.precompile(artifact := target.compile(state_of(nest)))
        if strict and not target.is_simulated:
            spilled = max([usage.spill_stores for usage in target.report(artifact)], default=0)
            if spilled > _SPILL_BYTES:
                raise ScheduleError(f"it spills {spilled} bytes of registers")
        return artifact

    def rig(self, program: Program, inputs: Sequence[Array], sizes: Mapping[Var, int]) -> Rig:
        return CudaRig(self.target, program, inputs, sizes)


class CudaRig:
    def __init__(
        self, target: str, program: Program, inputs: Sequence[Array], sizes: Mapping[Var, int]
    ) -> None:
        from tcsched.runtime.cuda.arrays import to_device

        self._target = target
        self._inputs = [to_device(array, target) if array.ndim else array for array in inputs]
        self._sizes = {var.name: sizes[var] for var in program.sizes}

    def load(self, code: Any) -> Any:

        return target_named(self._target).load(code)

    def sample(self, kernel: Any, window: float) -> float:
        return float(kernel.profile(tuple(self._inputs), self._sizes))

    def results(self, kernel: Any, starts: Sequence[Array]) -> list[Array]:
        from tcsched.runtime.cuda.arrays import to_device

        outputs = [to_device(start, self._target) for start in starts]
        kernel.call(tuple(self._inputs), self._sizes, outputs)
        return [output.get() for output in outputs]

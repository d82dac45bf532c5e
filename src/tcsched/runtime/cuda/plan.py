"""From an artifact to the launches of one call."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice

from tcsched.codegen.cuda.abi import REPORT, CudaModule, Repeat, Step
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.sizes import index_value
from tcsched.hardware.gpu import Gpu
from tcsched.runtime.arrays.layout import Shape
from tcsched.runtime.arrays.strides import restrided
from tcsched.runtime.artifact import AS_DECLARED, Artifact, Recompile, Variant
from tcsched.runtime.cuda.driver import Dim3, Driver, Launcher, LoadedCode, Stream, check_launch
from tcsched.support.table import remember

# A call with more launches than this works them out as it goes.
_MAX_LISTED = 1 << 14

# A launcher, its grid and block, where its addresses are among the call's, its scalars, and
# whether it takes the report.
_Ready = tuple[Launcher, Dim3, Dim3, list[int], list[int], bool]


class CudaVariants:
    """A kernel's code: for the declared layouts, and for each other pattern of them or other GPU.

    `artifact` is itself the variant `base`.
    """

    def __init__(
        self, artifact: Artifact, recompile: Recompile | None, base: Variant = AS_DECLARED
    ) -> None:
        self.artifact, self._recompile, self._base = artifact, recompile, base
        self.precheck = artifact.precheck if recompile else None
        self._buffers = artifact.signature.inputs + artifact.signature.outputs
        self.arguments = [buffer.name for buffer in self._buffers]
        self._others: dict[Hashable, CudaVariants] = {}

    def checker(self, gpu: Gpu) -> CudaVariants:
        """The code of the precheck."""
        return self._other(Variant(hardware=gpu, is_precheck=True))

    def _other(self, variant: Variant) -> CudaVariants:
        def make() -> CudaVariants:
            assert self._recompile is not None
            return CudaVariants(self._recompile(variant), self._recompile, variant)

        return remember(self._others, variant, make)

    def plan(
        self,
        driver: Driver,
        stream: Stream,
        sizes: Mapping[Var, int],
        strides: Sequence[Shape],
        unaligned: tuple[str, ...],
    ) -> LaunchPlan:
        """The launches for arguments of these sizes and element strides, inputs first."""
        changed, values = restrided(self._buffers, strides, sizes)
        artifact, gpu = self.artifact, driver.gpu
        if (changed or unaligned or gpu != artifact.hardware) and not artifact.is_injected:
            variant = self._base._replace(restrided=changed, unaligned=unaligned, hardware=gpu)
            artifact = self._other(variant).artifact
        return LaunchPlan(
            artifact.code, driver.load(artifact.code.text, stream), self.arguments, values
        )


class LaunchPlan:
    """`run` takes the addresses of `arguments`, then of the temporaries, then of the report."""

    def __init__(
        self,
        module: CudaModule,
        code: LoadedCode,
        arguments: Sequence[str],
        values: Mapping[Var, int],
    ) -> None:
        launches = module.launches
        self.checked = module.checked if any(launch.checks for launch in launches) else ()
        self.used = {name for launch in launches for name in launch.buffers}
        self.temporaries = [(b.name, _bytes(b, values)) for b in module.temporaries]
        names = [*arguments, *[buffer.name for buffer in module.temporaries]]
        self._steps, self._values = module.steps, values
        self._kernels: dict[int, tuple[Launcher, list[int]]] = {}
        for launch in launches:
            slots = [names.index(name) for name in launch.buffers]
            count = len(slots) + len(launch.scalars) + launch.checks
            launcher = code.launcher(launch.name, count, launch.dynamic_shared)
            self._kernels[id(launch)] = launcher, slots
        listed = list(islice(self._ready(self._steps, values), _MAX_LISTED + 1))
        self._listed = listed if len(listed) <= _MAX_LISTED else None

    def run(self, addresses: Sequence[int], stream: Stream) -> None:
        ready = self._ready(self._steps, self._values) if self._listed is None else self._listed
        for launch, grid, block, slots, scalars, checks in ready:
            words = [addresses[slot] for slot in slots] + scalars
            if checks:
                words.append(addresses[-1])
            launch(grid, block, stream, words)

    def raise_for(self, report: bytes) -> None:
        number, value = REPORT.unpack(report)
        if number:
            fault, extent = self.checked[abs(number) - 1]
            raise fault.error(value, index_value(extent, self._values))

    def _ready(self, steps: Sequence[Step], values: Mapping[Var, int]) -> Iterator[_Ready]:
        for step in steps:
            if isinstance(step, Repeat):
                for value in range(index_value(step.start, values), index_value(step.stop, values)):
                    yield from self._ready(step.body, {**values, step.var: value})
                continue
            x, y, z = [index_value(extent, values) for extent in step.grid]
            if min(x, y, z) > 0:
                check_launch(step.name, (x, y, z), step.block)
                launcher, slots = self._kernels[id(step)]
                scalars = [values[var] for var in step.scalars]
                yield launcher, (x, y, z), step.block, slots, scalars, step.checks


def _bytes(buffer: Buffer, values: Mapping[Var, int]) -> int:
    """In whole 4-byte words, which an atomic update of a narrow element rewrites."""
    count = math.prod([max(index_value(extent, values), 0) for extent in buffer.shape])
    return (count * buffer.dtype.size + 3) // 4 * 4

"""The launches of one call, worked out from a module and the values of its variables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from tcsched.codegen.cuda.abi import REPORT, CudaModule, Repeat, Step
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.sizes import index_value
from tcsched.runtime.cuda.driver import Dim3, Launcher, LoadedCode, Stream, check_launch

# A call with more launches than this works them out as it goes.
_MAX_LISTED = 1 << 14

# A launcher, its grid and block, where its addresses are among the call's, its scalars, and
# whether it takes the report.
_Ready = tuple[Launcher, Dim3, Dim3, list[int], list[int], bool]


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

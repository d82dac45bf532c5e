"""What a fused group moves to and from memory, and whether that is what limits it."""

from __future__ import annotations

from dataclasses import dataclass

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.cpu.cost import MEMORY_BYTES
from tcsched.autoschedule.cpu.groups import cycles_of
from tcsched.autoschedule.dataflow import points, reads_of
from tcsched.autoschedule.fusion import Group
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer

# A chip may have an L3 for each group of threads, and reports the size of only one. So each
# thread is taken to have a sixteenth of that, or 2 MiB if that is less.
_SHARERS, _L3_SHARE = 16, 2 << 20


@dataclass(frozen=True)
class Traffic:
    """`large` has the bytes of each tensor that is too large for L2. Symbolic sizes give none."""

    target: Buffer
    large: dict[Buffer, int]
    past_l2: bool  # the tensors overflow the threads' L2 caches together
    past_l3: bool
    intensity: float  # the time of the arithmetic over that of memory

    @property
    def written(self) -> float:
        """The target's share of the bytes."""
        return self.large.get(self.target, 0) / max(sum(self.large.values()), 1)


def traffic_of(builder: ScheduleBuilder, group: Group) -> Traffic:
    machine, target = builder.machine, group.root.stages[-1].target
    own = {stage.target for stage in group.stages} - {target}
    large: dict[Buffer, int] = {}
    if all(arith.constant(axis.extent) for stage in group.stages for axis in stage.axes):
        for stage in group.stages:
            for buffer in (*(read.buffer for read in reads_of(stage)), stage.target):
                size = builder.bytes_of(buffer)
                if not stage.reduction_axes:  # a gather may touch little of its table
                    size = min(
                        size, len(reads_of(stage)) * points(builder, stage) * buffer.dtype.size
                    )
                if size > machine.l2 and buffer not in own:
                    large[buffer] = max(size, large.get(buffer, 0))
    share = min(machine.l3 / _SHARERS, _L3_SHARE)
    total = sum(large.values())
    return Traffic(
        target,
        large,
        past_l2=total > 4 * machine.threads * machine.l2,
        past_l3=total > 0.75 * max(machine.l3, machine.threads * share),
        intensity=cycles_of(builder, group.stages) * MEMORY_BYTES / max(total, 1),
    )

"""What compiling a program gives, and what running it may ask the compiler for later."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from tcsched.expr.nodes import Buffer
from tcsched.expr.traverse import replace_buffers
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.safeguard import Extents, Precheck, extents_of

if TYPE_CHECKING:
    from tcsched.expr.stmt import Function
    from tcsched.expr.tree import Tree
    from tcsched.hardware.gpu import Gpu
    from tcsched.hardware.host import Machine
    from tcsched.loopnest.state import ScheduledProgram

Hardware: TypeAlias = "Machine | Gpu"
Loops = TypeVar("Loops", "Tree", "Function")


@dataclass(frozen=True, eq=False, repr=False)
class Artifact:
    """A compiled program as plain data, which holds all that a call needs."""

    signature: Signature
    schedule: str  # as JSON
    history: str  # the same steps, in the order in which they took effect
    hardware: Hardware | None
    code: Any  # in the target's own form, such as an object file, or CUDA C++ with its launches
    is_proved: bool  # at all sizes; otherwise each new set of sizes finishes the proof
    precheck: Precheck | None
    updating: Extents  # the program's extents if it accumulates into an output, or else none
    is_injected: bool = False  # the user's code, for row-major arrays; it may write only a part
    source: str | None = field(default=None, compare=False)  # not stored, as it can be large

    @staticmethod
    def of(
        state: ScheduledProgram, hardware: Hardware | None, code: Any, source: str | None = None
    ) -> Artifact:
        program = state.program
        return Artifact(
            replace(Signature.of(program), guard=None),
            state.schedule.to_json(),
            state.history.to_json(),
            hardware,
            code,
            not (state.reads_depend_on_sizes or (state.start.sizes and state.unproved_sizes())),
            Precheck.of(program),
            extents_of(program) if program.accumulated else (),
            source=source,
        )

    def loops(self, start: ScheduledProgram) -> ScheduledProgram:
        """What it was compiled from, given where its schedule started."""
        return start.restore(Schedule.from_json(self.schedule), Schedule.from_json(self.history))


class Variant(NamedTuple):
    """Other code for the same program, for a call that the first artifact does not suit."""

    restrided: tuple[Buffer, ...] = ()  # the arguments whose strides are not as declared
    unaligned: tuple[str, ...] = ()  # on a CPU, those with strides in bytes; on a GPU, misaligned
    expected: tuple[tuple[str, int], ...] = ()  # the call's sizes and strides, as a hint
    hardware: Hardware | None = None  # in place of the target's
    is_precheck: bool = False  # only the program's checks, under the default schedule

    def applied(self, loops: Loops) -> Loops:
        """The loops with the strides of this variant."""
        declared = {buffer.name: buffer for buffer in loops.inputs + loops.outputs}
        changed = {declared[buffer.name]: buffer for buffer in self.restrided}
        return replace_buffers(loops, changed) if changed else loops


AS_DECLARED = Variant()
Recompile = Callable[[Variant], Artifact]

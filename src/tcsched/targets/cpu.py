"""The targets "cpu" and "cpu:NAME"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tcsched.codegen.faults import Fault
from tcsched.codegen.llvm.abi import LlvmModule
from tcsched.errors import ScheduleError
from tcsched.hardware.cpu import Processor, pinned
from tcsched.hardware.host import Machine, host
from tcsched.hardware.processors import named_machine
from tcsched.runtime.artifact import AS_DECLARED, Artifact, Recompile, Variant
from tcsched.runtime.cpu import jit
from tcsched.runtime.cpu.entry import ObjectFile
from tcsched.runtime.cpu.variants import NativeVariants
from tcsched.runtime.executable import HostExecutable
from tcsched.targets.base import Target

if TYPE_CHECKING:
    from tcsched.loopnest.state import ScheduledProgram


class Cpu(Target):
    """An artifact's code is an object file. For a named processor, which may not be this
    computer's, it is LLVM IR, which is compiled when it is first called."""

    name_pattern = "cpu:NAME"
    is_exported = is_tunable = True
    compiler_modules = (
        "llvmlite.binding",
        "tcsched.codegen.llvm.emit",
        "tcsched.autoschedule.cpu.space",
    )

    def find_hardware(self) -> Machine:
        return host() if self.is_present else named_machine(self.name.partition(":")[2])

    @property
    def _machine(self) -> Machine:
        machine = self.hardware
        assert isinstance(machine, Machine)
        return machine

    def compile(self, state: ScheduledProgram, variant: Variant = AS_DECLARED) -> Artifact:
        from tcsched.codegen.llvm.emit import emit
        from tcsched.expr.lookup import bound_loops

        if bound := bound_loops(state.tree):
            raise ScheduleError(
                f"the loop {bound[0].name!r} is bound to a GPU axis, so it cannot run on the CPU; "
                "pass target='cuda', 'cuda-sim' or 'reference', or use parallel() instead of bind()"
            )
        function, machine = variant.applied(state.lower_for_cpu()), self._machine
        in_bytes, expected = frozenset(variant.unaligned), dict(variant.expected) or None
        module = emit(function, machine.target, in_bytes, expected=expected)
        if self.is_present:
            return Artifact.of(state, machine, ObjectFile.of(module), module.text)
        module = module._replace(text=pinned(module.text, machine.target))
        return Artifact.of(state, machine, module, module.text)

    def load(self, artifact: Artifact, recompile: Recompile) -> HostExecutable:
        bind = NativeVariants(artifact, recompile).bind
        return HostExecutable(artifact.signature, bind, takes_addresses=True)

    def cache_key(self) -> tuple[Any, ...]:
        return self.name, self.hardware, jit.version()

    def record_types(self) -> Sequence[type]:
        return Machine, Processor, ObjectFile, LlvmModule, Fault

    def passes(self, state: ScheduledProgram) -> list[tuple[str, str]]:
        from tcsched.codegen.llvm.emit import dump

        return dump(state.tree, self._machine.target)

    def assembly(self, source: str) -> str:
        return jit.assembly(source, self._machine.target)

"""The target "reference", which interprets the lowered statements and checks every access."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tcsched.expr.nodes import Var
from tcsched.runtime.arrays.layout import Arrays, Shape
from tcsched.runtime.artifact import AS_DECLARED, Artifact, Recompile, Variant
from tcsched.runtime.call import Run
from tcsched.runtime.executable import HostExecutable
from tcsched.targets.base import Target

if TYPE_CHECKING:
    from tcsched.loopnest.state import ScheduledProgram


class Reference(Target):
    """An artifact's code is a `Function`. None is stored: other targets are checked against it."""

    def compile(self, state: ScheduledProgram, variant: Variant = AS_DECLARED) -> Artifact:
        from tcsched.lower.passes import lower

        return Artifact.of(state, None, lower(state.tree))

    def source(self, artifact: Artifact) -> str:
        return str(artifact.code.body)

    def load(self, artifact: Artifact, recompile: Recompile) -> HostExecutable:
        from tcsched.codegen.reference.evaluator import evaluate

        function, starts = artifact.code, artifact.signature.accumulated

        def bind(sizes: Mapping[Var, int], strides: Sequence[Shape], safeguard: bool) -> Run:
            def run(inputs: Arrays, outputs: Arrays, spans: bytes = b"") -> bool:
                if spans:  # it cannot compare them, so the caller looks for overlap
                    return False
                evaluate(function, inputs, outputs, sizes, accumulated=starts, restore=safeguard)
                return True

            return run

        return HostExecutable(artifact.signature, bind)

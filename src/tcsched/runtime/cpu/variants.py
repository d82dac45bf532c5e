"""Chooses a CPU kernel's machine code for the sizes and strides of a call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.hardware.host import Machine, host
from tcsched.hardware.processors import check_runs_here
from tcsched.runtime.arrays.layout import Shape, whole_elements
from tcsched.runtime.arrays.strides import restrided
from tcsched.runtime.artifact import AS_DECLARED, Artifact, Recompile, Variant
from tcsched.runtime.call import Run
from tcsched.runtime.cpu.entry import NativeCode, ObjectFile
from tcsched.runtime.safeguard import dwarfs_a_copy, prechecked, restoring
from tcsched.support.lock import compiled_property
from tcsched.support.table import remember


class NativeVariants:
    """Machine code for the declared strides, and a variant for each other pattern of strides.

    Sizes that make an inner loop very long get a variant too, which polls inside that loop.
    `artifact` is itself the variant `base`.
    """

    def __init__(
        self, artifact: Artifact, recompile: Recompile, base: Variant = AS_DECLARED
    ) -> None:
        assert isinstance(artifact.hardware, Machine)
        self._artifact, self._machine = artifact, artifact.hardware
        self._recompile, self._base = recompile, base
        self._variants: dict[Hashable, NativeCode] = {}
        if isinstance(artifact.code, ObjectFile):
            self._declared = NativeCode(artifact.code)

    @compiled_property
    def _declared(self) -> NativeCode:
        """Code for a named processor is loaded only when it is called, as it may not run here."""
        check_runs_here(self._machine.target)
        return NativeCode(self._artifact.code)

    def bind(self, sizes: Mapping[Var, int], strides: Sequence[Shape], safeguard: bool) -> Run:
        """The `Bind` of a `HostExecutable`."""
        run, artifact = self._bound(sizes, strides), self._artifact
        if not safeguard:
            return run
        outputs, count = artifact.signature.outputs, len(artifact.signature.inputs)
        restored = restoring(run, outputs, sizes, strides[count:])
        if dwarfs_a_copy(artifact.updating, outputs, sizes, host().threads):
            return restored
        if not self._declared.object.checked:
            return run  # it takes all its memory before it writes
        precheck = artifact.precheck
        if not (precheck and precheck.beats_a_copy(outputs, sizes)):
            return restored
        check = self._checker.bind(sizes, [*strides[:count], ()], False)
        return prechecked(run, check, None if precheck.is_final else restored)

    def _bound(self, sizes: Mapping[Var, int], strides: Sequence[Shape]) -> Run:
        code, signature = self._declared, self._artifact.signature
        buffers, steps, in_bytes = signature.inputs + signature.outputs, [], []
        for buffer, actual in zip(buffers, strides, strict=True):
            if whole_elements(shape_of(buffer, sizes), actual, buffer.dtype.size):
                actual = tuple([stride // buffer.dtype.size for stride in actual])
            else:
                in_bytes.append(buffer.name)
            steps.append(actual)
        changed, variables = restrided(buffers, steps, sizes, in_bytes)
        values = {var.name: value for var, value in variables.items()}
        variant = self._base._replace(restrided=changed, unaligned=tuple(in_bytes))

        def make() -> NativeCode:
            expected = tuple(sorted(values.items()))
            return NativeCode(self._recompile(variant._replace(expected=expected)).code)

        # Take the first that polls often enough. One that is made for these sizes does.
        number = 0
        if changed:
            code = remember(self._variants, (variant, number), make)
        while not code.object.polls_enough(values):
            number += 1
            code = remember(self._variants, (variant, number), make)
        return code.bind(values)

    @compiled_property
    def _checker(self) -> NativeVariants:
        """The precheck, which starts no threads unless the kernel does."""
        machine = self._machine
        if not self._declared.object.uses_pool:
            machine = replace(machine, threads=1)
        base = Variant(hardware=machine, is_precheck=True)
        return NativeVariants(self._recompile(base), self._recompile, base)

"""A derived backward pass, as one more program to dispatch. Nothing here needs PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from tcsched.driver.cache import CacheEntry
from tcsched.driver.compile import LazyProgram
from tcsched.driver.dispatch import CallOptions, Dispatcher, Tuned
from tcsched.driver.specialization import declared_strides, input_layout
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer
from tcsched.expr.traverse import replace_buffers
from tcsched.frontend.tc import Parameter
from tcsched.runtime.arrays.kinds import refuse_recorded
from tcsched.runtime.arrays.layout import layouts
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.call import Values, as_tuple
from tcsched.targets import Target

if TYPE_CHECKING:
    from tcsched.autodiff import Backward
    from tcsched.expr.stage import Program

Positions = tuple[int, ...]


class Gradient(Dispatcher):
    """What `differentiate` makes of `forward`, with a kernel for each set of strides.

    `row_major` is that program itself, from which the next order of gradients is derived.
    """

    def __init__(
        self, forward: LazyProgram, wanted: Positions, seeded: Positions | None, tuned: Tuned
    ) -> None:
        @cache
        def derived() -> Backward:
            from tcsched.autodiff import differentiate

            return differentiate(forward.program, wanted, seeded)

        self.row_major = LazyProgram(
            ("gradient", forward.key, wanted, seeded), lambda: derived().program
        )
        self.signature, self.sources = CacheEntry(("signature", self.row_major.key)).get(
            lambda: (Signature.of(derived().program), derived().sources)
        )
        self._parameters = [
            Parameter(buffer.name, buffer.dtype, len(buffer.shape), False)
            for buffer in self.signature.inputs
        ]
        super().__init__(self._parameters, tuned)

    def call(self, inputs: Values, sizes: Mapping[str, int], how: CallOptions) -> Values:
        """The gradients. `sizes` are those of the forward call."""
        refuse_recorded(inputs, self.names, "input")
        choice = how, *sizes.values()
        if self.gpu_runners and (found := self.known_on_gpu(inputs, None, choice)):
            return as_tuple(found[0](inputs, found[1], None))
        if known := self.runners.get((layouts(inputs), choice, None)):
            return as_tuple(known[0].fresh(inputs))
        named = {var.name: sizes[var.name] for var in self.signature.sizes}
        return as_tuple(self.first_call(inputs, named, None, how, choice))

    def program_for(self, inputs: Values, outputs: Any, target: Target) -> LazyProgram:
        whole, changed = self.row_major, self.restrided(inputs)
        return LazyProgram(
            (whole.key, tuple(changed.values()), target.is_gpu),
            lambda: adapted(replace_buffers(whole.program, changed), target),
            lambda sizes: True,  # the forward call has checked them
        )

    def restrided(self, inputs: Sequence[Any]) -> dict[Buffer, Buffer]:
        """A new buffer for each input that is not row-major. None stands for one that is."""
        changed = {}
        for n, (buffer, array) in enumerate(zip(self.signature.inputs, inputs, strict=True)):
            if array is not None:
                layout = input_layout(array, self._parameters[n])
                extents = [x if arith.constant(x) is None else int(x) for x in buffer.shape]
                if strides := declared_strides(buffer.name, layout, tuple(extents)):
                    changed[buffer] = Buffer(buffer.name, buffer.dtype, buffer.shape, strides)
        return changed


def adapted(backward: Program, target: Target) -> Program:
    """A backward program as it is compiled and tuned for a target."""
    from tcsched.autodiff import with_weak_borders

    return with_weak_borders(backward) if target.is_gpu else backward

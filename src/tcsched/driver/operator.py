"""A def with its kernels and its gradients: all of an `Op` but the keywords of its methods."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tcsched.compat.backward import argument_order
from tcsched.driver.cache import SIZES_KEPT, CacheEntry
from tcsched.driver.compile import LazyProgram, Sizes
from tcsched.driver.dispatch import CallOptions, Dispatcher
from tcsched.driver.gradients import Gradient, Positions
from tcsched.driver.specialization import Extents, Specialization, shape_or_size, specialize
from tcsched.errors import ArgumentError, warn_user
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.expr.traverse import replace_buffers
from tcsched.frontend.tc import Definition, Parameter, read
from tcsched.runtime.arrays.arguments import output_view
from tcsched.runtime.arrays.foreign import device_name
from tcsched.runtime.arrays.layout import Shape, stand_in
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.call import Values, as_tuple
from tcsched.support.lock import COMPILING
from tcsched.support.table import remember
from tcsched.targets import Target, target_for

if TYPE_CHECKING:
    from tcsched.expr.stage import Program

Shapes = Mapping[str, Extents]


def definitions_of(text: str) -> dict[str, Definition]:
    """The defs of a text that has been through `prepare`, by name."""
    with COMPILING:
        found = CacheEntry(("defs", text), (Definition, Parameter)).get(lambda: read(text))
    return {name: replace(definition, text=text) for name, definition in found.items()}


class Operator(Dispatcher):
    """`backward` is a hand-written def, and `order` is its `reorder_function` as positions."""

    def __init__(
        self,
        definition: Definition,
        dynamic: tuple[str, ...] = (),
        training: bool = False,
        backward: Definition | None = None,
        order: Positions | None = None,
        injected: tuple[str, str] | None = None,
    ) -> None:
        super().__init__(definition.parameters, {})
        self.definition, self.dynamic, self.training = definition, dynamic, training
        self.injected, self._order, self.backward = injected, order, None
        if backward is not None:
            own = tuple([name for name in backward.size_names if name in dynamic])
            self.backward = Operator(backward, own)
            self.backward.tuned = self.tuned
        # The arguments of `define`. Pickles and PyTorch's saved graphs hold this text.
        self.key = json.dumps(
            {
                "source": definition.text,
                "name": definition.name,
                "dynamic": dynamic,
                "training": training,
                "backward": backward and backward.name,
                "reorder_function": order,
                "inject_kernel": injected and injected[0],
                "cuda_code": injected and injected[1],
            }
        )
        self._general: dict[Hashable, Shapes] = {}
        self._forwards: dict[Hashable, tuple[LazyProgram, dict[str, int]]] = {}
        self._gradients: dict[Hashable, Gradient] = {}

    def target_for(self, inputs: Values, outputs: Any, how: CallOptions) -> Target:
        given, names = () if outputs is None else as_tuple(outputs), self.definition.results
        results = {f"output {y!r}": x for y, x in zip(names, given, strict=False)}
        for subject, value in results.items():
            if len(given) == len(names) and device_name(value) == "cpu":
                output_view(value, subject)
        values, subjects = (*inputs, *results.values()), [*map(repr, self.names), *results]
        target = target_for(values, subjects, how.target, "cuda" if self.injected else "cpu")
        if self.injected:
            from tcsched.compat.inject import injected

            return injected(target, *self.injected, how.grid, how.block)
        if how.grid is not None or how.block is not None:
            raise ArgumentError("grid= and block= are for an operator with inject_kernel=")
        return target

    def program_for(self, inputs: Values, outputs: Any, target: Target | None) -> LazyProgram:
        return self._lazy(self._specialize(inputs, outputs))

    def _specialize(self, inputs: Values, outputs: Any) -> Specialization:
        given = () if outputs is None else as_tuple(outputs)
        return specialize(self.definition, inputs, given, self._generalize)

    def _lazy(self, case: Specialization) -> LazyProgram:
        definition, general = self.definition, self._general

        def accepts(sizes: Sizes) -> bool:
            shapes = [[sizes[x] if isinstance(x, Var) else x for x in own] for own in case.shapes]
            return (tuple(map(tuple, shapes)), case.values) in general

        key = "def", definition.text, definition.name, case
        return LazyProgram(key, partial(case.program, definition), accepts)

    def _generalize(self, shapes: tuple[Shape, ...], values: Mapping[str, int]) -> Shapes | None:
        """`Template.generalize` for the dynamic sizes."""
        definition, given = self.definition, (shapes, tuple(values.items()))
        if not self.dynamic or given in self._general:
            return self._general.get(given)
        key = "shapes", definition.text, definition.name, self.dynamic, given
        found = CacheEntry(key if len(self._general) < SIZES_KEPT else None).get(
            lambda: definition.template.generalize(shapes, values, self.dynamic, warn_user)
        )
        return found and remember(self._general, given, lambda: found)

    def general_signature(
        self, shapes: Sequence[Shape], values: Mapping[str, int]
    ) -> tuple[Signature, bool]:
        """The signature with a variable for each size that can have one, checked at these shapes;
        and whether the kernel checks any data."""
        definition = self.definition

        def make() -> tuple[Signature, bool]:
            from tcsched.runtime.precheck import has_checks

            names = definition.size_names
            program = definition.template.instantiate(shapes, values=values, dynamic=names)
            return Signature.of(program), has_checks(program)

        with COMPILING:
            return CacheEntry(("general", definition.text, definition.name, shapes, values)).get(
                make
            )

    def described(self, inputs: Sequence[Any]) -> Values:
        """Each input's shape, or its value if it is a size."""
        return tuple(map(shape_or_size, inputs, self.definition.parameters))

    def forward(self, described: Values) -> tuple[LazyProgram, dict[str, int]]:
        """The program with row-major tensors, and the values of its symbolic sizes."""

        def make() -> tuple[LazyProgram, dict[str, int]]:
            case = self._specialize(described, None)
            sizes = {
                size.name: given[dim]
                for shape, given in zip(case.shapes, described, strict=True)
                for dim, size in enumerate(shape)
                if isinstance(size, Var)
            }
            return self._lazy(case), sizes

        return remember(self._forwards, described, make)

    def gradient(
        self, forward: LazyProgram, wanted: Positions, seeded: Positions | None = None
    ) -> Gradient:
        """The derived backward pass of this def's program, or of one of its gradients."""
        key = forward.key, wanted, seeded
        return remember(self._gradients, key, lambda: Gradient(forward, wanted, seeded, self.tuned))

    def check_derivable(self) -> None:
        if self.injected:
            raise ArgumentError(
                f"cannot derive the gradient of {self.definition.name!r}: the injected kernel "
                f"{self.injected[0]!r} need not compute what the def says; pass training=True and "
                "backward="
            )

    def order(self, reorder_function: Any) -> Positions:
        """The arguments of the backward def, among the inputs and the results' gradients."""
        assert self.backward is not None
        if reorder_function is None and self._order is not None:
            return self._order
        return argument_order(self.definition, self.backward.definition, reorder_function)

    def backward_program(self, inputs: Values, reorder_function: Any) -> Program:
        """The program of `Op.backward_nest`."""
        pairs = zip(inputs, self.definition.parameters, strict=True)
        arrays = [stand_in(value, parameter.name, parameter.dtype) for value, parameter in pairs]
        forward, sizes = self.forward(self.described(arrays))
        if self.backward is not None:
            values = {Var(name): value for name, value in sizes.items()}
            offered = [*inputs, *[shape_of(buffer, values) for buffer in forward.program.outputs]]
            arguments = tuple([offered[n] for n in self.order(reorder_function)])
            return self.backward.program_for(arguments, None, None).program
        self.check_derivable()
        floats = [n for n, buffer in enumerate(forward.program.inputs) if buffer.dtype.is_float]
        wanted = [n for n, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
        found = self.gradient(forward, tuple(wanted or floats))
        taken = [inputs[n] if n < len(inputs) else None for n in found.sources]
        return replace_buffers(found.row_major.program, found.restrided(taken))

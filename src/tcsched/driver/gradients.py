"""An operator's backward pass, derived or written by hand. Nothing here needs PyTorch."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from tcsched.autodiff import differentiate, with_weak_borders
from tcsched.compat.backward import argument_order
from tcsched.driver.compile import Choice, build_for, placed
from tcsched.driver.kernel import Kernel
from tcsched.driver.specialization import declared_strides, input_layout, size_value, specialize
from tcsched.driver.targets import is_cuda
from tcsched.errors import ArgumentError
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stage import Program
from tcsched.expr.traverse import replace_buffers
from tcsched.frontend.tc import Parameter, parse
from tcsched.loopnest.nest import LoopNest
from tcsched.loopnest.schedule import Schedule
from tcsched.op import Op, define
from tcsched.runtime.arrays.layout import row_major, same_addresses, stand_in
from tcsched.runtime.arrays.signature import shape_of
from tcsched.runtime.call import as_tuple
from tcsched.support.lock import compiled_property
from tcsched.support.table import remember

Positions = tuple[int, ...]
Sizes = Mapping[Var, int]


class Pass:
    """A program with row-major tensors, its kernels for other strides, and its gradients."""

    def __init__(self, program: Program, tuned: Mapping[tuple[Program, str], Schedule]) -> None:
        self.program, self._tuned = program, tuned
        self._sizes = program.sizes
        self._gradients: dict[Hashable, tuple[Pass, Positions]] = {}
        self._by_layout: dict[Hashable, Kernel] = {}
        self._by_program: dict[Hashable, Kernel] = {}

    def gradient(
        self, wanted: Positions, seeded: Positions | None = None
    ) -> tuple[Pass, Positions]:
        """The backward pass and its sources, as `differentiate` defines them."""

        def derive() -> tuple[Pass, Positions]:
            backward = differentiate(self.program, wanted, seeded)
            return Pass(backward.program, self._tuned), backward.sources

        every = floats(self.program.outputs)
        return remember(self._gradients, (wanted, every if seeded is None else seeded), derive)

    def laid_out(self, arrays: Sequence[Any]) -> Program:
        """The program with the strides of these inputs. None stands for a row-major one."""
        changed = {}
        for buffer, array in zip(self.program.inputs, arrays, strict=True):
            if array is not None:
                name, dtype = buffer.name, buffer.dtype
                layout = input_layout(array, Parameter(name, dtype, len(buffer.shape), False))
                if not same_addresses(layout.shape, layout.strides, row_major(layout.shape)):
                    extents = [x if arith.constant(x) is None else int(x) for x in buffer.shape]
                    strides = declared_strides(name, layout, tuple(extents))
                    changed[buffer] = Buffer(name, dtype, buffer.shape, strides)
        return replace_buffers(self.program, changed)

    def run(
        self,
        arrays: Sequence[Any],
        layout: Hashable,
        sizes: Sizes,
        how: tuple[str | None, Choice, Any],
    ) -> tuple[Any, ...]:
        """`layout` stands for strides and devices. `how` is the target, choice and cache."""
        kernel = remember(self._by_layout, (layout, how), lambda: self._kernel(arrays, *how))
        return as_tuple(kernel(*arrays, **{var.name: sizes[var] for var in self._sizes}))

    def _kernel(self, arrays: Sequence[Any], target: Any, choice: Choice, cache: Any) -> Kernel:
        target, device = placed(arrays, [repr(b.name) for b in self.program.inputs], target)
        program = self.laid_out(arrays)
        program = with_weak_borders(program) if is_cuda(target) else program
        if choice is None and cache is True:
            choice = self._tuned.get((program, target))
        return remember(
            self._by_program,
            (program, target, device, choice, cache),
            lambda: build_for(LoopNest(program), target, choice, cache, device),
        )


class Passes:
    """What is kept for one operator. It holds no reference to the `Op`, so that both can go."""

    def __init__(self, op: Op) -> None:
        self._definition, self._dynamic, self._own = op._definition, op._dynamic, op._backward
        self._recipe, self._tuned = json.loads(op._key), op._dispatcher.tuned
        self._by_shapes: dict[Hashable, tuple[Pass, Sizes]] = {}
        self._by_program: dict[Hashable, Pass] = {}

    def described(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Each input's shape, or its value if it is a size."""
        return tuple(
            [
                size_value(x, p) if p.is_size else _shape(x, p)
                for x, p in zip(inputs, self._definition.parameters, strict=True)
            ]
        )

    def forward(self, described: tuple[Any, ...]) -> tuple[Pass, Sizes]:
        """The forward program, and the values of its symbolic sizes."""

        def make() -> tuple[Pass, Sizes]:
            case = specialize(self._definition, self._dynamic, described, ())
            program = case.program(self._definition)
            shapes = [x if type(x) is tuple else () for x in described]
            values = self._definition.sizes_of(shapes, dict(case.values))
            found = remember(self._by_program, program, lambda: Pass(program, self._tuned))
            return found, {var: values[var.name] for var in program.sizes}

        return remember(self._by_shapes, described, make)

    def check_derivable(self) -> None:
        if (kernel := self._recipe["inject_kernel"]) is not None:
            raise ArgumentError(
                f"cannot derive the gradient of {self._definition.name!r}: the injected kernel "
                f"{kernel!r} need not compute what the def says; pass training=True and backward="
            )

    @compiled_property
    def hand_written(self) -> Op:
        source, name = self._recipe["source"], self._own.name
        known = parse(source)[name].size_names
        op = define(source, name, dynamic=[size for size in self._dynamic if size in known])
        op._dispatcher.tuned = self._tuned
        return op

    def order(self, reorder_function: Any) -> Positions:
        """The arguments of the backward def, among the inputs and the results' gradients."""
        if reorder_function is None and self._own.order is not None:
            return tuple(self._own.order)
        return argument_order(self._definition, self.hand_written._definition, reorder_function)


def _shape(value: Any, parameter: Parameter) -> tuple[int, ...]:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return input_layout(list(value) if isinstance(value, tuple) else value, parameter).shape


_PASSES: WeakKeyDictionary[Op, Passes] = WeakKeyDictionary()


def passes_of(op: Op) -> Passes:
    found = _PASSES.get(op)
    return _PASSES.setdefault(op, Passes(op)) if found is None else found


def floats(buffers: Sequence[Buffer]) -> Positions:
    return tuple([position for position, buffer in enumerate(buffers) if buffer.dtype.is_float])


def backward_nest(op: Op, inputs: Sequence[Any], reorder_function: Any = None) -> LoopNest:
    """`Op.backward_nest`."""
    inputs = op._in_order(tuple(inputs), {})
    _PASSES.pop(op, None)  # the caller may be about to tune it, which outdates its kernels
    passes = Passes(op)
    pairs = zip(inputs, op._definition.parameters, strict=True)
    arrays = [stand_in(value, parameter.name, parameter.dtype) for value, parameter in pairs]
    forward, sizes = passes.forward(passes.described(arrays))
    results = forward.program.outputs
    if op._backward is not None:
        offered = [*inputs, *[shape_of(buffer, sizes) for buffer in results]]
        return passes.hand_written.loop_nest(*[offered[n] for n in passes.order(reorder_function)])
    passes.check_derivable()
    wanted = tuple([n for n, x in enumerate(inputs) if getattr(x, "requires_grad", False)])
    backward, sources = forward.gradient(wanted or floats(forward.program.inputs))
    return LoopNest(backward.laid_out([inputs[n] if n < len(inputs) else None for n in sources]))

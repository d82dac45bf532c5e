"""A checked def, and the program that it is for given arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from types import MappingProxyType

from tcsched.expr.nodes import Buffer
from tcsched.expr.stage import Program
from tcsched.expr.types import DType
from tcsched.lang import limits, ranges
from tcsched.lang.model import REDUCERS, Body, Tensor
from tcsched.lang.source import Fault, counted
from tcsched.lang.stages import StageWriter
from tcsched.lang.syntax import Name
from tcsched.lang.terms import fits
from tcsched.lang.values import Sizes

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Parameter:
    """An input. If `is_size`, it is an integer scalar whose value shapes the program."""

    name: str
    dtype: DType
    rank: int
    is_size: bool


class Definition:
    """One def. `unreset` names the tensors whose first statement is a reduction without `!`."""

    def __init__(self, body: Body, text: str) -> None:
        self._body, self._text = body, text
        self.name = body.name.text
        self.parameters = tuple(
            Parameter(tensor.name, tensor.dtype, tensor.rank, tensor.name in body.size_scalars)
            for tensor in body.inputs
        )
        self.results = body.results
        unreset = [
            statement
            for statement in body.statements
            if statement.first and statement.operator in REDUCERS and not statement.reset
        ]
        self._reducers = tuple((statement.target, statement.operator) for statement in unreset)
        self.unreset = tuple(name for name, _ in self._reducers)

    def instantiate(
        self,
        shapes: Sequence[Shape],
        *,
        strides: Mapping[str, Shape] = MappingProxyType({}),
        values: Mapping[str, int] = MappingProxyType({}),
        accumulate: bool = False,
    ) -> Program:
        """The program for inputs of these shapes, with constant extents throughout.

        `values` holds the `is_size` parameters. `strides` count elements, for any inputs and
        results that are not row-major. With `accumulate`, unreset results start from the
        caller's values.
        """
        try:
            return self._program(self._bind(shapes, values), strides, accumulate)
        except Fault as fault:
            raise fault.in_call(self._text) from None

    def _bind(self, shapes: Sequence[Shape], values: Mapping[str, int]) -> Sizes:
        body, sizes = self._body, Sizes()
        if len(shapes) != len(body.inputs):
            takes = counted(len(body.inputs), "input")
            raise Fault(f"{self.name!r} takes {takes}, got {len(shapes)}", body.name.at)
        binders: dict[str, str] = {}
        for tensor, given in zip(body.inputs, shapes, strict=True):
            name, shape = tensor.name, _shape(tensor, given)
            sizes.set_shape(name, shape)
            for dim, (size, extent) in enumerate(zip(tensor.declared, shape, strict=True)):
                assert size is not None
                if not isinstance(size, Name):
                    if size.value != extent:
                        needs = f"extent {size.value} in dimension {dim}"
                        raise Fault(f"{name!r} needs {needs}, got {extent}", size.at)
                    continue
                binder = binders.setdefault(size.text, name)
                if (bound := sizes.values.setdefault(size.text, extent)) != extent:
                    clash = f"{bound} in {binder!r} but {extent} in {name!r}"
                    raise Fault(f"size {size.text!r} is {clash}", size.at)
            if name in body.size_scalars:
                sizes.values[name] = _size_value(tensor, values.get(name))
        return sizes

    def _program(self, sizes: Sizes, strides: Mapping[str, Shape], accumulate: bool) -> Program:
        body = self._body

        def allocate(tensor: Tensor) -> None:
            shape = [sizes.extent(tensor.name, dim) for dim in range(tensor.rank)]
            steps = strides.get(tensor.name)
            if steps is not None and len(steps) != tensor.rank:
                raise _wrong_rank(tensor, len(steps))
            sizes.buffers[tensor.name] = Buffer(tensor.name, tensor.dtype, shape, steps)

        for tensor in body.inputs:
            allocate(tensor)
        kept = [name for name in self.results if accumulate and name in self.unreset]
        writer = StageWriter(sizes, [*body.tensors, *sizes.values])
        for statement in body.statements:
            target = body.tensors[statement.target]
            found = ranges.infer(statement, target, sizes)
            if statement.first:
                allocate(target)
            writer.write(statement, found, accumulate=target.name in kept)
        return Program(
            inputs=tuple(sizes.buffers[tensor.name] for tensor in body.inputs),
            outputs=tuple(sizes.buffers[name] for name in self.results),
            stages=tuple(writer.stages),
            accumulated=tuple(sizes.buffers[name] for name in kept),
            fixed=tuple((p.name, sizes.values[p.name]) for p in self.parameters if p.is_size),
            unreset=self._reducers,
        )


def _wrong_rank(tensor: Tensor, rank: int) -> Fault:
    needs = counted(tensor.rank, "dimension")
    return Fault(f"{tensor.name!r} needs {needs}, got {rank}", tensor.at)


def _shape(tensor: Tensor, shape: object) -> list[int]:
    if not isinstance(shape, tuple | list) or not all(
        isinstance(extent, Integral) and 0 <= int(extent) <= limits.ELEMENTS for extent in shape
    ):
        rule = f"a tuple of integers from 0 to {limits.ELEMENTS}"
        raise Fault(f"the shape of {tensor.name!r} must be {rule}", tensor.at)
    if len(shape) != tensor.rank:
        raise _wrong_rank(tensor, len(shape))
    return [int(extent) for extent in shape]


def _size_value(tensor: Tensor, value: object) -> int:
    if not isinstance(value, Integral) or not fits(int(value), tensor.dtype):
        needs = f"an integer value that {tensor.dtype} holds"
        raise Fault(f"{tensor.name!r} shapes the program, so it needs {needs}", tensor.at)
    return int(value)

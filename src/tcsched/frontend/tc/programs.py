"""From a text to its checked defs, and from a checked def to its program at given sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from types import MappingProxyType
from typing import Any

from tcsched.errors import ArgumentError, counted
from tcsched.expr import arith
from tcsched.expr.arith import Index
from tcsched.expr.derivation import simplified
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Var
from tcsched.expr.sizes import index_value
from tcsched.expr.stage import Program, unused
from tcsched.expr.types import INT32
from tcsched.frontend.tc import limits
from tcsched.frontend.tc.affine import Effort
from tcsched.frontend.tc.check import check
from tcsched.frontend.tc.gaps import GapChecker, check_all_sizes
from tcsched.frontend.tc.model import Body, Statement, TensorSymbol
from tcsched.frontend.tc.parser import parse_text
from tcsched.frontend.tc.ranges import check_literal_sizes, infer
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.stages import StageWriter
from tcsched.frontend.tc.syntax import Name
from tcsched.frontend.tc.values import MAX_DYNAMIC, Ranges, Sizes
from tcsched.frontend.widening import TermLimit, TermLimits, widened
from tcsched.support.memo import bounded_cache

Extents = tuple[Index, ...]
_Values = tuple[tuple[str, int], ...]


def templates(text: str) -> dict[str, Template]:
    """Parses and checks a text. Every fault that no call could avoid is a SourceError."""
    try:
        bodies, effort = check(parse_text(text)), Effort()
        for body in bodies:
            check_literal_sizes(body, effort)
            check_all_sizes(body)
    except Diagnostic as fault:
        raise fault.in_source(text) from None
    return {x.name.text: Template(text, x.name.text, x) for x in bodies}


def _template(text: str, name: str) -> Template:
    return templates(text)[name]


@dataclass(frozen=True)
class Template:
    """A checked def, which gives a program for any sizes."""

    text: str = field(repr=False)
    name: str
    body: Body = field(compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _template, (self.text, self.name)

    def input_shapes(self, sizes: Mapping[str, Index]) -> list[Extents]:
        """The inputs' declared shapes, at these values of the sizes."""
        known = Sizes(dict(sizes))
        return [tuple([known.of(size) for size in x.declared if size]) for x in self.body.inputs]

    def sizes_of(
        self, shapes: Sequence[Sequence[int]], values: Mapping[str, int]
    ) -> dict[str, int]:
        """The value of each size in a call."""
        found = self.infer(tuple(map(tuple, shapes)), tuple(values.items()))
        return {name: int(value) for name, value in found.values.items()}

    def instantiate(
        self,
        shapes: Sequence[Sequence[Index]],
        *,
        strides: Mapping[str, Extents] = MappingProxyType({}),
        values: Mapping[str, int] = MappingProxyType({}),
        accumulate: bool = False,
        dynamic: Sequence[str] = (),
    ) -> Program:
        """The program for inputs of these shapes, which may come from `generalize`.

        `values` holds the `is_size` parameters. `strides` count elements, for any inputs and
        results that are not row-major. With `accumulate`, unreset results start from the
        caller's values. The sizes named in `dynamic` become variables if they can.
        """
        if dynamic and (general := self.generalize(shapes, values, dynamic)):
            shapes = [general[tensor.name] for tensor in self.body.inputs]
        try:
            sizes = _bind(self.body, shapes, values)
            program, _ = self._program(sizes, strides, accumulate)
        except Diagnostic as fault:
            raise fault.in_call(self.text) from None
        if not sizes.symbols:
            return program
        guard = self._guard(tuple(map(tuple, shapes)), program.fixed)
        facts = Facts(map(arith.nonnegative, [*sizes.symbols, *sizes.extents.values()]))
        # This drops the checks of subscripts that are in bounds at all sizes.
        stages = tuple([simplified(stage, facts) for stage in program.stages])
        return replace(program, stages=stages, guard=guard)

    def generalize(
        self,
        shapes: Sequence[Sequence[Any]],
        values: Mapping[str, int],
        names: Sequence[str],
        warn: Callable[[str], None] = lambda message: None,
    ) -> Mapping[str, Extents] | None:
        """The shape of each tensor, with a variable for each of these sizes, once all is checked.

        It is None if the program with variables would not be right at these shapes.
        """
        fixed = tuple([(x.name, values[x.name]) for x in self.body.inputs if x.name in values])
        exact = self.sizes_of(shapes, dict(fixed))
        general = self.input_shapes({**exact, **{name: Var(name) for name in names}})
        try:
            guard = self._guard(tuple(general), fixed)
        except ArgumentError as error:
            warn(f"{self.name!r} is compiled for each size in spite of dynamic=: {error}")
            return None
        if not guard.holds({Var(name): exact[name] for name in names}):
            return None
        return {
            name: tuple([guard.formulas.extent(name, dim) for dim in range(tensor.rank)])
            for name, tensor in self.body.tensors.items()
        }

    @bounded_cache(256)  # it keeps that many defs alive at most
    def infer(self, shapes: tuple[Extents, ...], values: _Values) -> Sizes:
        """Range inference alone, with all its errors."""
        try:
            sizes = _bind(self.body, shapes, dict(values))
            sizes.ranges = [ranges for _, ranges in _inferred(self.body, sizes)]
        except Diagnostic as fault:
            raise fault.in_call(self.text) from None
        return sizes

    @bounded_cache(256)
    def _guard(self, shapes: tuple[Extents, ...], values: _Values) -> RangeGuard:
        self.infer(shapes, values)  # raises if a range has no formula
        body, found = self.body, list[TermLimit]()
        if any(
            x.operator == "+" and body.tensors[x.target].dtype is INT32 for x in body.statements
        ):
            # One guard serves the programs with and without `accumulate`.
            for accumulate in {False, bool(body.unreset)}:
                found += self._program(_bind(body, shapes, dict(values)), {}, accumulate)[1]
        return RangeGuard(self, shapes, values, tuple(dict.fromkeys(found)))

    def _program(
        self, sizes: Sizes, strides: Mapping[str, Extents], accumulate: bool
    ) -> tuple[Program, TermLimits]:
        body, unreset = self.body, self.body.unreset

        def allocate(tensor: TensorSymbol) -> None:
            shape = [sizes.extent(tensor.name, dim) for dim in range(tensor.rank)]
            steps = strides.get(tensor.name)
            sizes.buffers[tensor.name] = Buffer(tensor.name, tensor.dtype, shape, steps)

        for tensor in body.inputs:
            allocate(tensor)
        kept = [name for name in body.results if accumulate and name in unreset]
        writer = StageWriter(sizes, [*body.tensors, *sizes.values])
        for statement, ranges in _inferred(body, sizes):
            target = body.tensors[statement.target]
            if statement.first:
                allocate(target)
            writer.line = self.text.count("\n", 0, statement.at) + 1
            writer.write(statement, ranges, accumulate=target.name in kept)
        fixed = [tensor.name for tensor in body.inputs if tensor.name in body.size_scalars]
        program = Program(
            inputs=tuple(sizes.buffers[tensor.name] for tensor in body.inputs),
            outputs=tuple(sizes.buffers[name] for name in body.results),
            stages=tuple(writer.stages),
            accumulated=tuple(sizes.buffers[name] for name in kept),
            fixed=tuple((name, int(sizes.values[name])) for name in fixed),
            unreset=tuple(unreset.items()),
        )
        return widened(program, MAX_DYNAMIC, self._as_int64)

    def _as_int64(self, name: str) -> str:
        """Advice to declare a result, with its own extents or else free ones."""
        tensor = self.body.tensors[name]
        dims = [dim.text if isinstance(dim, Name) else str(dim.value) for dim in tensor.dims]
        for dim in range(len(dims), tensor.rank):
            dims.append(unused(f"{name}{dim}", [*self.body.tensors, *self.body.size_names]))
        shape = f"({','.join(dims)})" if dims else ""
        return f"declare it as 'int64{shape} {name}'"


@dataclass(frozen=True)
class RangeGuard:
    """The `SizeGuard` of a def. It infers the ranges again, with the values of a call's sizes."""

    template: Template
    shapes: tuple[Extents, ...]
    values: _Values
    term_limits: tuple[TermLimit, ...]
    greatest = MAX_DYNAMIC

    @property
    def formulas(self) -> Sizes:
        return self.template.infer(self.shapes, self.values)

    @property
    def conditions(self) -> tuple[Expr, ...]:
        found = [*[limit.condition for limit in self.term_limits], *self.formulas.conditions]
        return tuple([x for x in dict.fromkeys(found) if x != arith.TRUE])

    def __call__(self, sizes: Mapping[Var, int]) -> None:
        if not self.holds(sizes):
            listed = ", ".join(f"{var.name}={sizes[var]}" for var in self.formulas.symbols)
            raise ArgumentError(
                f"these loops do not cover {listed}; call the Op, which compiles that case apart"
            )

    def holds(self, sizes: Mapping[Var, int]) -> bool:
        """Whether the formulas are right at these sizes. It raises range inference's errors."""

        def value(index: Index) -> int:
            return index if isinstance(index, int) else index_value(index, sizes)

        shapes = tuple([tuple(map(value, shape)) for shape in self.shapes])
        exact, general = self.template.infer(shapes, self.values), self.formulas
        return (
            all(sizes[var] <= self.greatest for var in general.symbols)
            and all(limit.holds(sizes) for limit in self.term_limits)
            and exact.extents == {key: value(x) for key, x in general.extents.items()}
            and exact.ranges
            == [{i: (value(a), value(b)) for i, (a, b) in each.items()} for each in general.ranges]
        )


def _bind(body: Body, shapes: Sequence[Sequence[Index]], values: Mapping[str, int]) -> Sizes:
    """Matches the inputs' shapes with the signature, which gives each size its value."""
    sizes, binders = Sizes(), dict[str, str]()
    for tensor, given in zip(body.inputs, shapes, strict=True):
        name, shape = tensor.name, _shape(tensor, given)
        sizes.set_shape(name, shape)
        sizes.symbols |= {x: (0, MAX_DYNAMIC) for x in shape if isinstance(x, Var)}
        for dim, (size, extent) in enumerate(zip(tensor.declared, shape, strict=True)):
            assert size is not None
            if not isinstance(size, Name):
                if size.value != extent:
                    needs = f"extent {size.value} in dimension {dim}"
                    raise Diagnostic(f"{name!r} needs {needs}, got {extent}", size.at)
                continue
            binder = binders.setdefault(size.text, name)
            if (bound := sizes.values.setdefault(size.text, extent)) != extent:
                clash = f"{bound} in {binder!r} but {extent} in {name!r}"
                raise Diagnostic(f"size {size.text!r} is {clash}", size.at)
        if name in body.size_scalars:
            sizes.values[name] = _size_value(tensor, values.get(name))
    return sizes


def _inferred(body: Body, sizes: Sizes) -> Iterator[tuple[Statement, Ranges]]:
    """Each statement with its ranges. Dynamic sizes are checked when they have values."""
    gaps = GapChecker(body, sizes)
    for statement in body.statements:
        ranges = infer(statement, body.tensors[statement.target], sizes)
        if not sizes.symbols:
            gaps.check(statement, ranges)
        yield statement, ranges


def _shape(tensor: TensorSymbol, shape: Sequence[Index]) -> list[Index]:
    if any(not isinstance(extent, Var) and int(extent) > limits.ELEMENTS for extent in shape):
        rule = f"a tuple of integers from 0 to {limits.ELEMENTS}"
        raise Diagnostic(f"the shape of {tensor.name!r} must be {rule}", tensor.at)
    if len(shape) != tensor.rank:
        needs = counted(tensor.rank, "dimension")
        raise Diagnostic(f"{tensor.name!r} needs {needs}, got {len(shape)}", tensor.at)
    return [extent if isinstance(extent, Var) else int(extent) for extent in shape]


def _size_value(tensor: TensorSymbol, value: object) -> int:
    if not isinstance(value, Integral) or not tensor.dtype.holds(int(value)):
        needs = f"an integer value that {tensor.dtype} holds"
        raise Diagnostic(f"{tensor.name!r} shapes the program, so it needs {needs}", tensor.at)
    return int(value)

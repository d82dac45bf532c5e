"""The program that a checked def is for given arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from numbers import Integral
from typing import Any

from tcsched.errors import ArgumentError, counted
from tcsched.expr import arith
from tcsched.expr.arith import Index
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Var, node
from tcsched.expr.stage import Program, Stage
from tcsched.expr.traverse import substitute
from tcsched.expr.types import INT32
from tcsched.frontend.tc import dynamic, limits
from tcsched.frontend.tc.definition import Definition
from tcsched.frontend.tc.model import Body, Statement, Tensor
from tcsched.frontend.tc.ranges import Ranges, infer
from tcsched.frontend.tc.skipped import Skipped
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.stages import StageWriter
from tcsched.frontend.tc.syntax import Name
from tcsched.frontend.tc.values import MAX_DYNAMIC, Sizes
from tcsched.frontend.widening import TermLimit, TermLimits, widened

Extents = tuple[Index, ...]
_Values = tuple[tuple[str, int], ...]


class Programs:
    """What a `Definition` does with its checked text."""

    def __init__(self, definition: Definition, body: Body) -> None:
        self.definition, self.body = definition, body

    def instantiate(
        self,
        shapes: Sequence[Sequence[Index]],
        strides: Mapping[str, Extents],
        values: Mapping[str, int],
        accumulate: bool,
    ) -> Program:
        try:
            sizes = self._bind(shapes, values)
            program, _ = self._program(sizes, strides, accumulate)
        except Diagnostic as fault:
            raise fault.in_call(self.definition.text) from None
        if not sizes.symbols:
            return program
        guard = _guard(self.definition, tuple(map(tuple, shapes)), program.fixed)
        counts = [*sizes.symbols, *sizes.extents.values()]
        stages = tuple([_simplified(stage, counts) for stage in program.stages])
        fields: tuple[Any, ...] = (*replace(program, stages=stages).fields(), guard)
        return DynamicProgram(*fields)

    def generalize(
        self,
        shapes: Sequence[Sequence[Any]],
        values: Mapping[str, int],
        names: Sequence[str],
        warn: Callable[[str], None],
    ) -> Mapping[str, Extents] | None:
        exact = tuple(map(tuple, shapes))
        fixed = tuple(
            [(p.name, values[p.name]) for p in self.definition.parameters if p.name in values]
        )
        found, _ = self.ranges(exact, fixed)
        general = tuple(
            tuple(
                Var(size.text) if isinstance(size, Name) and size.text in names else extent
                for size, extent in zip(tensor.declared, shape, strict=True)
            )
            for tensor, shape in zip(self.body.inputs, exact, strict=True)
        )
        try:
            guard = _guard(self.definition, general, fixed)
        except ArgumentError as error:
            warn(
                f"{self.definition.name!r} is compiled for each size in spite of dynamic=: {error}"
            )
            return None
        sizes = {Var(name): int(found.values[name]) for name in names}
        return guard.tensors if guard.holds(sizes) else None

    def sizes_of(
        self, shapes: Sequence[Sequence[int]], values: Mapping[str, int]
    ) -> dict[str, int]:
        sizes, _ = self.ranges(tuple(map(tuple, shapes)), tuple(values.items()))
        return {name: int(value) for name, value in sizes.values.items()}

    @lru_cache(maxsize=256)  # noqa: B019 (it keeps that many defs alive at most)
    def ranges(self, shapes: tuple[Extents, ...], values: _Values) -> tuple[Sizes, list[Ranges]]:
        """Range inference alone, with all its errors."""
        try:
            sizes = self._bind(shapes, dict(values))
            return sizes, [found for _, found in _inferred(self.body, sizes)]
        except Diagnostic as fault:
            raise fault.in_call(self.definition.text) from None

    def term_limits(self, shapes: tuple[Extents, ...], values: _Values) -> list[TermLimit]:
        """What the program for these dynamic shapes assumes of the lengths of its sums."""
        body = self.body
        found: list[TermLimit] = []
        if any(
            x.operator == "+" and body.tensors[x.target].dtype is INT32 for x in body.statements
        ):
            for accumulate in {False, bool(self.definition.unreset)}:
                found += self._program(self._bind(shapes, dict(values)), {}, accumulate)[1]
        return list(dict.fromkeys(found))

    def _bind(self, shapes: Sequence[Sequence[Index]], values: Mapping[str, int]) -> Sizes:
        body, sizes = self.body, Sizes()
        if len(shapes) != len(body.inputs):
            takes = counted(len(body.inputs), "input")
            raise Diagnostic(
                f"{self.definition.name!r} takes {takes}, got {len(shapes)}", body.name.at
            )
        binders: dict[str, str] = {}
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

    def _program(
        self, sizes: Sizes, strides: Mapping[str, Extents], accumulate: bool
    ) -> tuple[Program, TermLimits]:
        body = self.body

        def allocate(tensor: Tensor) -> None:
            shape = [sizes.extent(tensor.name, dim) for dim in range(tensor.rank)]
            steps = strides.get(tensor.name)
            if steps is not None and len(steps) != tensor.rank:
                raise _wrong_rank(tensor, len(steps))
            sizes.buffers[tensor.name] = Buffer(tensor.name, tensor.dtype, shape, steps)

        for tensor in body.inputs:
            allocate(tensor)
        kept = [
            name
            for name in self.definition.results
            if accumulate and name in self.definition.unreset
        ]
        writer = StageWriter(sizes, [*body.tensors, *sizes.values])
        for statement, found in _inferred(body, sizes):
            target = body.tensors[statement.target]
            if statement.first:
                allocate(target)
            writer.line = self.definition.text.count("\n", 0, statement.at) + 1
            writer.write(statement, found, accumulate=target.name in kept)
        program = Program(
            inputs=tuple(sizes.buffers[tensor.name] for tensor in body.inputs),
            outputs=tuple(sizes.buffers[name] for name in self.definition.results),
            stages=tuple(writer.stages),
            accumulated=tuple(sizes.buffers[name] for name in kept),
            fixed=tuple(
                (p.name, int(sizes.values[p.name])) for p in self.definition.parameters if p.is_size
            ),
            unreset=self.definition.reducers,
        )
        return widened(program, MAX_DYNAMIC, self._as_int64)

    def _as_int64(self, name: str) -> str:
        """Advice to declare a result, with its own extents or else free ones."""
        tensor = self.body.tensors[name]
        dims = [dim.text if isinstance(dim, Name) else str(dim.value) for dim in tensor.dims]
        for dim in range(len(dims), tensor.rank):
            dims.append(f"{name}{dim}")
            while dims[-1] in (*self.body.tensors, *self.definition.size_names):
                dims[-1] += "_"
        shape = f"({','.join(dims)})" if dims else ""
        return f"declare it as 'int64{shape} {name}'"


class Guard:
    """Checks the dynamic sizes of a call by inferring the ranges again, with their values."""

    def __init__(
        self, definition: Definition, shapes: tuple[Extents, ...], values: _Values
    ) -> None:
        self._definition, self._shapes, self._values = definition, shapes, values
        self._sizes, self._ranges = definition.programs.ranges(shapes, values)
        self.term_limits = definition.programs.term_limits(shapes, values)
        self.tensors = {
            name: tuple([self._sizes.extent(name, dim) for dim in range(rank)])
            for name, rank in definition.ranks.items()
        }

    def start(self) -> tuple[Body, Sizes]:
        """The def, and what is known before its first statement."""
        programs = self._definition.programs
        return programs.body, programs._bind(self._shapes, dict(self._values))

    def _key(self) -> tuple[Any, ...]:
        return self._definition.text, self._definition.name, self._shapes, self._values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Guard) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self._definition, self._shapes, self._values)

    def __repr__(self) -> str:
        return "<Guard>"  # part of the key of tuned schedules

    def __call__(self, sizes: Mapping[Var, int]) -> None:
        if not self.holds(sizes):
            listed = ", ".join(f"{var.name}={sizes[var]}" for var in self._sizes.symbols)
            raise ArgumentError(
                f"these loops do not cover {listed}; call the Op, which compiles that case apart"
            )

    def holds(self, sizes: Mapping[Var, int]) -> bool:
        """Whether the formulas are right at these sizes. It raises range inference's errors."""
        known = {var: arith.add(sizes[var]) for var in self._sizes.symbols}

        def value(index: Index) -> int:
            return index if isinstance(index, int) else int(substitute(index, known))

        shapes = tuple([tuple(map(value, shape)) for shape in self._shapes])
        exact, exact_ranges = self._definition.programs.ranges(shapes, self._values)
        return (
            all(sizes[var] <= MAX_DYNAMIC for var in known)
            and all(limit.holds(sizes) for limit in self.term_limits)
            and exact.extents == {key: value(x) for key, x in self._sizes.extents.items()}
            and exact_ranges
            == [{i: (value(a), value(b)) for i, (a, b) in each.items()} for each in self._ranges]
        )


_guard = lru_cache(maxsize=256)(Guard)


@node
class DynamicProgram(Program):
    """A program with symbolic sizes, which may run only at those that `guard` accepts."""

    guard: Guard | None = None


def _inferred(body: Body, sizes: Sizes) -> Iterator[tuple[Statement, Ranges]]:
    """Each statement with its ranges. Dynamic sizes are checked when they have values."""
    skipped = Skipped(body, sizes)
    for statement in body.statements:
        found = _infer(statement, body.tensors[statement.target], sizes)
        if not sizes.symbols:
            skipped.check(statement, found)
        yield statement, found


def _infer(statement: Statement, target: Tensor, sizes: Sizes) -> Ranges:
    if not sizes.symbols:
        return infer(statement, target, sizes)
    try:
        return dynamic.infer(statement, target, sizes)
    except Diagnostic as fault:
        listed = ", ".join(var.name for var in sizes.symbols)
        raise Diagnostic(f"{fault} has no formula in {listed}", fault.at) from None


def _simplified(stage: Stage, counts: Sequence[Index]) -> Stage:
    """Drops the checks of subscripts that are in bounds at all sizes."""
    facts = Facts(map(arith.nonnegative, counts))
    for axis in stage.axes:
        facts = facts.within(axis.var, axis.start, axis.stop)
    indices = tuple(map(facts.simplify, stage.indices))
    return replace(stage, indices=indices, value=facts.simplify(stage.value))


def _wrong_rank(tensor: Tensor, rank: int) -> Diagnostic:
    needs = counted(tensor.rank, "dimension")
    return Diagnostic(f"{tensor.name!r} needs {needs}, got {rank}", tensor.at)


def _shape(tensor: Tensor, shape: object) -> list[Index]:
    if not isinstance(shape, tuple | list) or not all(
        isinstance(extent, Var)
        or (isinstance(extent, Integral) and 0 <= int(extent) <= limits.ELEMENTS)
        for extent in shape
    ):
        rule = f"a tuple of integers from 0 to {limits.ELEMENTS}"
        raise Diagnostic(f"the shape of {tensor.name!r} must be {rule}", tensor.at)
    if len(shape) != tensor.rank:
        raise _wrong_rank(tensor, len(shape))
    return [extent if isinstance(extent, Var) else int(extent) for extent in shape]


def _size_value(tensor: Tensor, value: object) -> int:
    if not isinstance(value, Integral) or not tensor.dtype.holds(int(value)):
        needs = f"an integer value that {tensor.dtype} holds"
        raise Diagnostic(f"{tensor.name!r} shapes the program, so it needs {needs}", tensor.at)
    return int(value)

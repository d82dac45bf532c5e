"""Writes a statement with its ranges as stages. Compound reductions are expanded here.

Y(i) argmax=! X(i,k)    becomes    Y_max(i) max=! X(i,k)
                                   Y_index(i) min=! X(i,k) == Y_max(i) ? k : the greatest int64
                                   Y(i) = Y_index(i)
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tcsched.expr import arith, intervals
from tcsched.expr.nodes import Buffer, Call, Const, Expr, Load, Unary, Var
from tcsched.expr.reducers import POSITIONS, REDUCERS
from tcsched.expr.stage import (
    Axis,
    Role,
    Stage,
    conversion,
    initializer,
    stage_name,
    statement_name,
    statement_on,
    unused,
)
from tcsched.expr.types import INT64, DType
from tcsched.frontend.tc.model import Statement
from tcsched.frontend.tc.values import ExprBuilder, Ranges, Sizes

# An expression of a stage's indices, for whichever stage the builder belongs to.
Formula = Callable[[ExprBuilder], Expr]

_UNFUSED = ("read", "literal", "neg", "abs", "cast")


class StageWriter:
    """Collects the stages of one program."""

    def __init__(self, sizes: Sizes, taken: Iterable[str]) -> None:
        self.sizes = sizes
        self.stages: list[Stage] = []
        self.line = 0  # of the statement that is being written
        self._taken = set(taken)
        self._written: Counter[str] = Counter()

    def write(self, statement: Statement, ranges: Ranges, *, accumulate: bool) -> None:
        target, operator = self.sizes.buffers[statement.target], statement.operator

        def right(builder: ExprBuilder) -> Expr:
            return builder.value(statement.right, target.dtype)

        if operator in REDUCERS:
            reset = statement.reset or (statement.first and not accumulate)
            self._reduce(statement, target, ranges, reset=reset)
            return
        kept = dict(list(ranges.items())[: len(statement.left)])
        if any(start == stop for start, stop in list(ranges.values())[len(kept) :]):
            # A reduction over nothing resets the whole target. Its left ranges were not
            # checked against the shape, so they cannot be used.
            shape = [arith.constant(size) or size for size in target.shape]
            kept = {name: (0, size) for name, size in zip(kept, shape, strict=True)}
            ranges = ranges | kept
        value: Formula = right
        rest = 0.0
        if operator == "logsumexp":
            value, rest = self._logsumexp(statement, target, ranges, kept), -math.inf
        elif operator != "=":
            value = self._position(statement, target, ranges, kept)
        builder = self._builder(target, kept)
        if statement.first or statement.reset:
            self._pad(builder.stage, target, kept, arith.const(rest, target.dtype))
        self._add(self._stage(builder, target, kept, value(builder)))

    def _reduce(self, statement: Statement, target: Buffer, ranges: Ranges, *, reset: bool) -> None:
        """A 16-bit target is reduced in a float tensor of its shape, and then rounded."""
        wide = target
        if target.dtype.is_short_float:
            wide = self._temporary(f"{target.name}_float", target.dtype.widened, target.shape)
        start = None if reset or wide is target else self._next_name(wide)
        builder = self._builder(wide, ranges)
        left = statement.left if statement.scatter else ()
        scattered = tuple([builder.subscript(term, target, dim) for dim, term in enumerate(left)])
        value = builder.value(statement.right, wide.dtype)
        stage = self._stage(builder, wide, ranges, value, statement.operator)
        stage = replace(stage, indices=scattered) if scattered else stage
        if start is not None:
            self._add(conversion(start, wide, target, stage))
        self._add(stage, reset=reset)
        if wide is not target:
            self._add(conversion(self._next_name(target), target, wide, stage))

    def _temporary(self, name: str, dtype: DType, shape: Sequence[Expr]) -> Buffer:
        self._taken.add(name := unused(name, self._taken))
        return Buffer(name, dtype, shape)

    def _next_name(self, target: Buffer) -> str:
        self._written[target.name] += 1
        return statement_name(target.name, self._written[target.name])

    def _builder(self, target: Buffer, ranges: Ranges) -> ExprBuilder:
        """A builder for the next statement on `target`."""
        stage = self._next_name(target)
        ends = {Var(f"{stage}.{name}"): pair for name, pair in ranges.items()}
        return ExprBuilder(self.sizes, stage, intervals.box_around(ends, self.sizes.symbols))

    def _stage(
        self,
        builder: ExprBuilder,
        target: Buffer,
        ranges: Ranges,
        value: Expr,
        op: str | None = None,
    ) -> Stage:
        """The stage whose first axes are the subscripts of `target`. `op` is its reducer."""
        axes = tuple([Axis(builder.var(i), *map(arith.add, ends)) for i, ends in ranges.items()])
        indices = tuple([axis.var for axis in axes[: len(target.shape)]])
        return Stage(builder.stage, target, axes, indices, value, op, line=self.line)

    def _add(self, stage: Stage, *, reset: bool = False) -> None:
        stage = statement_on(stage.target.name, stage)
        if reset:
            self.stages.append(initializer(stage))
        self.stages.append(stage)  # even if it is empty, since a schedule names its loops

    def _pad(self, stage: str, target: Buffer, covered: Ranges, value: Const) -> None:
        """Fills what lies outside the covered box with disjoint slabs."""
        slab: Ranges = {name: (0, size) for name, size in zip(covered, target.shape, strict=True)}
        count = 0
        for name, (start, stop) in covered.items():
            for outside in ((0, start), (stop, slab[name][1])):
                ranges = slab | {name: outside}
                if arith.less(*outside) != arith.FALSE:
                    builder = ExprBuilder(self.sizes, stage_name(stage, Role.PAD, count))
                    made = self._stage(builder, target, ranges, value)
                    self.stages.append(replace(made, role=Role.PAD, parent=stage))
                    count += 1
            slab[name] = start, stop

    def _helper(
        self,
        wanted: str,
        dtype: DType,
        ranges: Ranges,
        kept: Ranges,
        value: Formula,
        reducer: str | None = None,
    ) -> Formula:
        """Writes a new temporary over the `kept` indices, and returns how to read it.

        Its element 0 stands for the start of each range.
        """
        buffer = self._temporary(wanted, dtype, [arith.sub(b, a) for a, b in kept.values()])
        own = ranges | {name: (0, arith.sub(stop, start)) for name, (start, stop) in kept.items()}
        builder = self._builder(buffer, own)
        builder.shifts = {name: start for name, (start, _) in kept.items()}
        stage = self._stage(builder, buffer, own, value(builder), reducer)
        self._add(stage, reset=reducer is not None)

        def read(reader: ExprBuilder) -> Expr:
            offsets = [arith.sub(reader.index(name), start) for name, (start, _) in kept.items()]
            return Load(buffer, tuple(offsets))

        return read

    def _operand(self, statement: Statement, dtype: DType, ranges: Ranges) -> Formula:
        """The right side, for two passes that must see the very same values.

        Float arithmetic is stored, since two copies of it may fuse different multiply-adds.
        """

        def right(builder: ExprBuilder) -> Expr:
            return builder.value(statement.right, dtype)

        if all(term.op in _UNFUSED for term in statement.right.walk() if term.dtype.is_float):
            return right
        return self._helper(f"{statement.target}_values", dtype, ranges, ranges, right)

    def _position(
        self, statement: Statement, target: Buffer, ranges: Ranges, kept: Ranges
    ) -> Formula:
        """argmin or argmax: the extreme, which is NaN if any value is, then its least index."""
        dtype, reducer = statement.right.dtype, POSITIONS[statement.operator]
        operand = self._operand(statement, dtype, ranges)
        best = self._helper(f"{target.name}_{reducer}", dtype, ranges, kept, operand, reducer)

        def candidate(builder: ExprBuilder) -> Expr:
            value = operand(builder)
            wins = arith.compare("==", value, best(builder))
            if dtype.is_float:
                wins = arith.binary("||", wins, arith.compare("!=", value, value))
            position = arith.cast(INT64, builder.index(list(ranges)[-1]))
            return arith.select(wins, position, arith.neutral("min", INT64))

        first = self._helper(f"{target.name}_index", INT64, ranges, kept, candidate, "min")
        return lambda builder: arith.cast(target.dtype, first(builder))

    def _logsumexp(
        self, statement: Statement, target: Buffer, ranges: Ranges, kept: Ranges
    ) -> Formula:
        """log(sum(exp(e - m))) + m, where m is the maximum if that is finite and 0 if not."""
        dtype, name = target.dtype.widened, target.name
        operand = self._operand(statement, dtype, ranges)
        top = self._helper(f"{name}_max", dtype, ranges, kept, operand, "max")

        def finite_top(builder: ExprBuilder) -> Expr:
            finite = arith.compare("<", Unary("abs", top(builder)), arith.const(math.inf, dtype))
            return arith.select(finite, top(builder), arith.const(0, dtype))

        shift = self._helper(f"{name}_shift", dtype, kept, kept, finite_top)

        def addend(builder: ExprBuilder) -> Expr:
            return Call("exp", (arith.binary("-", operand(builder), shift(builder)),))

        total = self._helper(f"{name}_sum", dtype, ranges, kept, addend, "+")
        return lambda builder: arith.cast(
            target.dtype, arith.binary("+", Call("log", (total(builder),)), shift(builder))
        )

"""Range inference: the range of each index of a statement, and the shape of a new target."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress

from tcsched.expr import arith
from tcsched.expr.arith import Index
from tcsched.expr.intervals import Interval
from tcsched.expr.nodes import Const, Var
from tcsched.expr.reducers import POSITIONS
from tcsched.expr.types import BOOL, INDEX
from tcsched.frontend.tc import intervals, limits, subscripts
from tcsched.frontend.tc.intervals import Effort
from tcsched.frontend.tc.model import Body, Statement, Subscript, Tensor
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.syntax import Number
from tcsched.frontend.tc.values import Builder, Sizes, UnknownSizeError

Ranges = dict[str, tuple[Index, Index]]  # start and stop, in the order of the axes


def infer(statement: Statement, target: Tensor, sizes: Sizes) -> Ranges:
    """The ranges. A first statement also puts its target's shape in `sizes`."""
    return _Solver(statement, sizes).run(target)


def check_literal_sizes(body: Body, effort: Effort) -> None:
    """Raises the faults that no call could avoid, since they involve only literals."""
    sizes = Sizes(effort=effort)
    for tensor in body.inputs:
        for dim, size in enumerate(tensor.declared):
            if isinstance(size, Number):
                sizes.extents[tensor.name, dim] = sizes.of(size)
    for statement in body.statements:
        for name in statement.bounds:
            with suppress(UnknownSizeError):
                _Solver(statement, sizes).resolve_given(name)
        with suppress(UnknownSizeError):
            infer(statement, body.tensors[statement.target], sizes)


def _show(shape: Iterable[int]) -> str:
    return f"({', '.join(map(str, shape))})"


class _Solver:
    def __init__(self, statement: Statement, sizes: Sizes) -> None:
        self.statement, self.sizes = statement, sizes
        self.builder = Builder(sizes, statement.target)
        self.ranges: dict[str, tuple[int, int]] = {}
        self.box: dict[Var, Interval] = {}
        self.effort, sizes.effort.at = sizes.effort, statement.at

    def run(self, target: Tensor) -> Ranges:
        statement = self.statement
        if statement.first:
            self._declare(target)
        for name in statement.bounds:
            self.resolve_given(name)
        for name, (least, greatest) in subscripts.in_rounds(
            statement, self._round, self._guarded_round, subscripts.cannot_infer
        ):
            self._resolve(name, max(least, 0), greatest + 1)
        checked = statement.subscripts
        if statement.first:
            self._set_shape(target)
            checked += tuple(
                subscripts.describe(target.name, dim, term, written=True)
                for dim, term in enumerate(statement.left)
                if statement.scatter and not term.reads
            )
        if all(start < stop for start, stop in self.ranges.values()):
            for subscript in checked:
                self._check_bounds(subscript)
        return {name: self.ranges[name] for name in statement.indices}

    def resolve_given(self, name: str) -> None:
        start, stop = (int(self.builder.value(end, INDEX)) for end in self.statement.bounds[name])
        self._resolve(name, start, stop)

    def _resolve(self, name: str, start: int, stop: int) -> None:
        statement = self.statement
        reduced = statement.scatter or all(term.value != name for term in statement.left)
        problem = None
        if stop < start:
            problem = "which ends before it starts"
        elif start < 0 and not reduced:
            problem = "but only a reduction index may start below 0"
        elif start == stop and reduced and statement.operator in POSITIONS:
            problem = f"but '{statement.operator}=!' needs one that is not empty"
        elif max(-start, stop) > limits.ELEMENTS:
            problem = f"but the limit is {limits.ELEMENTS}"
        if problem:
            message = f"the range of {name!r} is {start}:{stop}, {problem}"
            raise Diagnostic(message, statement.indices[name])
        self.ranges[name] = start, stop
        self.box[self.builder.var(name)] = start, max(start, stop - 1)

    def _round(self, constraints: Iterable[Subscript]) -> dict[str, Interval]:
        found: dict[str, Interval] = {}
        for name, subscript in subscripts.usable(constraints, self.ranges):
            if not self._is_affine(subscript, {name}):
                continue
            index, var = self.builder.value(subscript.term, INDEX), self.builder.var(name)
            extent = self._extent(subscript)
            if interval := intervals.solve(index, var, self.box, extent, self.effort):
                least, greatest = found.get(name, interval)
                found[name] = max(least, interval[0]), min(greatest, interval[1])
        return found

    def _guarded_round(self) -> dict[str, Interval]:
        found = {}
        for name, group in subscripts.bare_guarded(self.statement, self.ranges).items():
            extents = {self._extent(subscript) for subscript in group}
            if len(extents) == 1:
                found[name] = 0, extents.pop() - 1
        return found

    def _extent(self, subscript: Subscript) -> int:
        return int(self.sizes.extent(subscript.tensor, subscript.dim))

    def _is_affine(self, subscript: Subscript, names: Iterable[str]) -> bool:
        """Whether it is affine in these indices, now that their factors have values."""
        for scaled, op, scale in subscript.scales:
            if not scaled.isdisjoint(names):
                value = arith.constant(self.builder.value(scale, INDEX))
                if value is None or not subscripts.is_scale(op, value):
                    return False
        return subscript.tangled.isdisjoint(names)

    def _declare(self, target: Tensor) -> None:
        for dim, size in enumerate(target.declared):
            if size is not None:
                extent = self.sizes.extents[target.name, dim] = int(self.sizes.of(size))
                if extent < 0:
                    raise Diagnostic(f"{target.name!r} is declared with extent {extent}", size.at)

    def _set_shape(self, target: Tensor) -> None:
        statement, known = self.statement, self.sizes.extents
        computed = [
            int(known[target.name, dim]) if statement.scatter and size else self._reach(target, dim)
            for dim, size in enumerate(target.declared)
        ]
        declared = [int(known.get((target.name, d), extent)) for d, extent in enumerate(computed)]
        if declared != computed:
            message = f"is declared {_show(declared)} but computed as {_show(computed)}"
            raise Diagnostic(f"{target.name!r} {message}", statement.at)
        count = math.prod(max(extent, 1) for extent in computed)
        limits.enforce(count, limits.ELEMENTS, f"elements in {target.name!r}", statement.at)
        self.sizes.set_shape(target.name, computed)

    def _reach(self, target: Tensor, dim: int) -> int:
        """One more than the greatest value of a left subscript."""
        term = self.statement.left[dim]
        if term.op == "index":
            return max(self.ranges[term.value][1], 0)
        if any(self.ranges[name][0] == self.ranges[name][1] for name in term.indices):
            return 0
        index = self.builder.value(term, INDEX)
        _, greatest, attained = intervals.extremes(index, self.box, self.effort)
        if not attained:
            raise Diagnostic(subscripts.cannot_size(target.name, target.dims, dim), term.at)
        return max(greatest + 1, 0)

    def _check_bounds(self, subscript: Subscript) -> None:
        if subscript.guarded or not self._is_affine(subscript, subscript.term.indices):
            return
        for condition, needed in subscript.premises:
            is_open = not condition.scalars <= self.sizes.values.keys()
            if is_open or self.builder.value(condition, BOOL) != Const(needed, BOOL):
                return  # decided only when the kernel runs, or ruled out
        index, extent = self.builder.value(subscript.term, INDEX), self._extent(subscript)
        least, greatest, attained = intervals.extremes(index, self.box, self.effort, for_proof=True)
        if attained and (least < 0 or greatest >= extent):
            verb = "written" if subscript.written else "read"
            raise Diagnostic(
                f"{subscript.tensor!r} is {verb} at {greatest if greatest >= extent else least} "
                f"but dimension {subscript.dim} has extent {extent}",
                subscript.term.at,
            )

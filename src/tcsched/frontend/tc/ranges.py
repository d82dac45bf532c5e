"""Range inference: the range of each index of a statement, and the shape of a new target.

    Y(i) +=! X(2 * i + k) * W(k)        with X of extent N and W of extent 3

    ranges      k in 0:3, then i in 0:(N + 1) / 2 - 1
    condition   N >= 1, so that the range of i does not end before it starts

An index without a `where` gets the widest range that keeps its subscripts in bounds. Indices are
resolved in rounds, each from the subscripts in which it is the only unresolved one.

Ends are numbers or formulas in the dynamic sizes, and constants fold. If all sizes are numbers, a
condition that fails is an error; otherwise it goes in `Sizes`. Subscripts and counts of elements
are checked only with numbers, so a dynamic program's guard infers again at the sizes of a call.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from tcsched.expr import arith
from tcsched.expr.arith import Index
from tcsched.expr.facts import Facts
from tcsched.expr.intervals import Interval
from tcsched.expr.nodes import Const, Expr, Var
from tcsched.expr.reducers import POSITIONS
from tcsched.expr.types import BOOL, INDEX
from tcsched.frontend.tc import affine, limits, subscripts
from tcsched.frontend.tc.model import Body, Statement, Subscript, TensorSymbol
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.syntax import Number
from tcsched.frontend.tc.terms import Term
from tcsched.frontend.tc.values import ExprBuilder, Ranges, Sizes, UnknownSizeError

_Found = dict[str, list[Interval]]  # for an index, the values that each subscript allows


def infer(
    statement: Statement, target: TensorSymbol, sizes: Sizes, *, defer: bool = False
) -> Ranges:
    """A first statement also puts its target's shape in `sizes`.

    With dynamic sizes or with `defer`, every check is left to the call. A Diagnostic then means
    that a range has no formula, not that the def is wrong.
    """
    try:
        return _RangeSolver(statement, sizes, exact=not (defer or sizes.symbols)).run(target)
    except Diagnostic as fault:
        if not sizes.symbols:
            raise
        listed = ", ".join(var.name for var in sizes.symbols)
        raise Diagnostic(f"{fault} has no formula in {listed}", fault.at) from None


def check_literal_sizes(body: Body, effort: affine.Effort) -> None:
    """Raises the faults that no call could avoid, since they involve only literals."""
    sizes = Sizes(effort=effort)
    for tensor in body.inputs:
        for dim, size in enumerate(tensor.declared):
            if isinstance(size, Number):
                sizes.extents[tensor.name, dim] = sizes.of(size)
    for statement in body.statements:
        for name in statement.bounds:
            with suppress(UnknownSizeError):
                _RangeSolver(statement, sizes, exact=True).resolve_given(name)
        with suppress(UnknownSizeError):
            infer(statement, body.tensors[statement.target], sizes)


class _RangeSolver:
    """Solves one statement. If it is `exact`, every end is a number and every check is made."""

    def __init__(self, statement: Statement, sizes: Sizes, *, exact: bool) -> None:
        self.statement, self.sizes, self.exact = statement, sizes, exact
        self.builder = ExprBuilder(sizes, statement.target)
        self.ranges: Ranges = {}
        self.box: dict[Var, Interval] = {}  # the first and the last value of each resolved index
        self.effort, sizes.effort.at = sizes.effort, statement.at
        counts = () if exact else (*sizes.symbols, *sizes.extents.values())
        self.facts = Facts(map(arith.nonnegative, counts))

    def run(self, target: TensorSymbol) -> Ranges:
        statement = self.statement
        if statement.first:
            self._declare(target)
        for name in statement.bounds:
            self.resolve_given(name)
        while missing := [name for name in statement.indices if name not in self.ranges]:
            for name, allowed in self._round(missing, target).items():
                self._resolve(name, *affine.common_range(allowed))
        if statement.first:
            self._set_shape(target)
        if self.exact:
            self._check_subscripts()
        return {name: self.ranges[name] for name in statement.indices}

    # Ends and conditions.

    def _formula(self, term: Term) -> Expr:
        index = self.builder.value(term, INDEX)
        return index if self.exact else affine.formula(index, term.at)

    def _simplest(self, end: Index) -> Index:
        return end if isinstance(end, int) else arith.plain(self.facts.simplify(end))

    def _require(self, left: Index, op: str, right: Index) -> bool:
        """Tests a comparison if the solver is exact, and otherwise makes it a condition."""
        if self.exact:
            return arith.COMPARISONS[op](left, right)
        self.sizes.conditions.append(arith.compare(op, arith.add(left), arith.add(right)))
        return True

    # Ranges.

    def resolve_given(self, name: str) -> None:
        self._resolve(name, *[arith.plain(self._formula(x)) for x in self.statement.bounds[name]])

    def _resolve(self, name: str, start: Index, stop: Index) -> None:
        statement, extents = self.statement, self.sizes.extents
        left = () if statement.scatter else statement.left
        dims = [(statement.target, dim) for dim, term in enumerate(left) if term.value == name]
        if problem := self._problem(start, stop, is_reduced=not dims):
            message = f"the range of {name!r} is {start}:{stop}, {problem}"
            raise Diagnostic(message, statement.indices[name])
        if not self.exact:
            # The kernel does not check a plain left side, so the loop itself must stay inside.
            ends = [extents[dim] for dim in dims if dim in extents]
            self.sizes.conditions += [arith.at_least(extent, stop) for extent in ends]
            stop = arith.minimum(stop, *ends) if ends else stop
        start, stop = self.ranges[name] = self._simplest(start), self._simplest(stop)
        if isinstance(start, int) and isinstance(stop, int):
            last: Index = max(start, stop - 1)
        else:
            self.facts = self.facts.assume(arith.at_least(stop, start))
            last = self._simplest(arith.maximum(start, arith.sub(stop, 1)))
        self.box[self.builder.var(name)] = start, last

    def _problem(self, start: Index, stop: Index, *, is_reduced: bool) -> str | None:
        operator = self.statement.operator
        if not self._require(stop, ">=", start):
            return "which ends before it starts"
        if not is_reduced and not self._require(start, ">=", 0):
            return "but only a reduction index may start below 0"
        if is_reduced and operator in POSITIONS and not self._require(stop, ">", start):
            return f"but '{operator}=!' needs one that is not empty"
        if self.exact and max(-int(start), int(stop)) > limits.ELEMENTS:
            return f"but the limit is {limits.ELEMENTS}"
        return None

    def _round(self, missing: list[str], target: TensorSymbol) -> _Found:
        """The reads decide first, then guarded reads, then the target's declared shape."""
        statement = self.statement
        found = self._solve(statement.subscripts) or self._guarded()
        if found := found or self._solve(x for x in statement.initial if target.declared[x.dim]):
            return found
        what = subscripts.cannot_infer(missing) if self.exact else f"the range of {missing[0]!r}"
        raise Diagnostic(what, statement.indices[missing[0]])

    def _solve(self, candidates: Iterable[Subscript]) -> _Found:
        found: _Found = {}
        for name, subscript in subscripts.usable(candidates, self.ranges):
            if subscript.term.op == "index":
                found.setdefault(name, []).append(affine.positions(self._extent(subscript)))
            elif self._is_affine(subscript, {name}):
                index, var = self.builder.value(subscript.term, INDEX), self.builder.var(name)
                extent, at = self._extent(subscript), subscript.term.at
                if allowed := affine.solve(index, var, self.box, extent, self.effort, at):
                    found.setdefault(name, []).append(allowed)
        return found

    def _guarded(self) -> _Found:
        """An index that is a whole guarded subscript covers that dimension, if all such agree."""
        found: _Found = {}
        for name, group in subscripts.bare_guarded(self.statement, self.ranges).items():
            extents = dict.fromkeys(map(self._extent, group))
            if sum(isinstance(extent, int) for extent in extents) < 2:
                for one, other in pairwise(extents):
                    self._require(one, "==", other)
                found[name] = [*map(affine.positions, extents)]
        return found

    def _extent(self, subscript: Subscript) -> Index:
        return self.sizes.extent(subscript.tensor, subscript.dim)

    def _is_affine(self, subscript: Subscript, names: Iterable[str]) -> bool:
        """Whether it is affine in these indices. A dynamic factor or divisor must be positive."""
        for scaled, op, term in subscript.scales:
            if not scaled.isdisjoint(names):
                scale = self._formula(term)
                if scale.variables:
                    self._require(scale, ">", 0)
                elif not isinstance(scale, Const) or not subscripts.is_scale(op, scale.value):
                    return False
        return subscript.nonaffine.isdisjoint(names)

    # The target's shape.

    def _declare(self, target: TensorSymbol) -> None:
        for dim, size in enumerate(target.declared):
            if size is not None:
                extent = self.sizes.extents[target.name, dim] = self.sizes.of(size)
                if not self._require(extent, ">=", 0):
                    raise Diagnostic(f"{target.name!r} is declared with extent {extent}", size.at)

    def _set_shape(self, target: TensorSymbol) -> None:
        statement, name, known = self.statement, target.name, self.sizes.extents
        computed = [
            known[name, dim] if statement.scatter and size else self._computed_extent(target, dim)
            for dim, size in enumerate(target.declared)
        ]
        shape = [known.get((name, dim), extent) for dim, extent in enumerate(computed)]
        if not all(self._require(a, "==", b) for a, b in zip(shape, computed, strict=True)):
            message = f"is declared {_show(shape)} but computed as {_show(computed)}"
            raise Diagnostic(f"{name!r} {message}", statement.at)
        if self.exact:
            count = math.prod(max(int(extent), 1) for extent in shape)
            limits.enforce(count, limits.ELEMENTS, f"elements in {name!r}", statement.at)
        self.sizes.set_shape(name, shape)

    def _computed_extent(self, target: TensorSymbol, dim: int) -> Index:
        """One more than the greatest value of a left subscript, or 0 if it has no values."""
        term = self.statement.left[dim]
        if term.op == "index":
            stop = self.ranges[term.value][1]
            return max(stop, 0) if isinstance(stop, int) else self._simplest(arith.maximum(stop, 0))
        filled = arith.all_of(arith.less(*self.ranges[name]) for name in sorted(term.indices))
        if self.exact and filled == arith.FALSE:
            return 0
        ends = affine.symbolic_extremes(self._formula(term), self.box, self.effort, term.at)
        if self.exact and not ends.attained:
            raise Diagnostic(subscripts.cannot_size(target.name, target.dims, dim), term.at)
        extent = self._simplest(arith.maximum(arith.add(ends.greatest, 1), 0))
        if not self.exact:
            self.sizes.conditions.append(arith.any_of([filled, arith.at_least(0, extent)]))
        return extent

    # Subscripts, once all ends are numbers.

    def _check_subscripts(self) -> None:
        statement = self.statement
        if any(start == stop for start, stop in self.ranges.values()):
            return
        for subscript in statement.subscripts + (statement.initial if statement.scatter else ()):
            self._check_bounds(subscript)

    def _check_bounds(self, subscript: Subscript) -> None:
        if subscript.guarded or not self._is_affine(subscript, subscript.term.indices):
            return
        for condition, needed in subscript.premises:
            is_open = not condition.scalars <= self.sizes.values.keys()
            if is_open or self.builder.value(condition, BOOL) != Const(needed, BOOL):
                return  # decided only when the kernel runs, or ruled out
        term, extent = subscript.term, int(self._extent(subscript))
        if term.op == "index" and self.ranges[term.value] == (0, extent):
            return
        index = self.builder.value(term, INDEX)
        least, greatest, attained = affine.extremes(index, self.box, self.effort, for_proof=True)
        if attained and (least < 0 or greatest >= extent):
            verb = "written" if subscript.written else "read"
            raise Diagnostic(
                f"{subscript.tensor!r} is {verb} at {greatest if greatest >= extent else least} "
                f"but dimension {subscript.dim} has extent {extent}",
                term.at,
            )


def _show(shape: Iterable[Index]) -> str:
    return f"({', '.join(map(str, shape))})"

"""Range inference with some sizes left as variables, so that one program serves all their values.

It follows the rules of `ranges`, but makes none of the checks, and takes a variable factor to be
positive. So its result is trusted only for sizes at which `ranges` finds the very same.
"""

from __future__ import annotations

from collections.abc import Iterable

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.intervals import Box
from tcsched.expr.nodes import Affine, Binary, Const, Expr, Var
from tcsched.expr.traverse import substitute, walk
from tcsched.expr.types import INDEX
from tcsched.frontend.tc import intervals, subscripts
from tcsched.frontend.tc.model import Statement, Subscript, Tensor
from tcsched.frontend.tc.ranges import Ranges
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.terms import Term
from tcsched.frontend.tc.values import Builder, Sizes

Ends = tuple[Expr, Expr]  # both are included


def infer(statement: Statement, target: Tensor, sizes: Sizes) -> Ranges:
    """The ranges. A Diagnostic means that they have no formula, not that the program is wrong."""
    return Solver(statement, sizes).run(target)


class Solver:
    """Finds the ranges of one statement."""

    def __init__(self, statement: Statement, sizes: Sizes) -> None:
        self.statement, self.sizes = statement, sizes
        self.builder = Builder(sizes, statement.target)
        self.ranges: dict[str, tuple[Expr, Expr]] = {}
        self.box: dict[Var, Ends] = {}
        sizes.effort.at = statement.at
        counts = [*sizes.symbols, *sizes.extents.values()]
        self.facts = Facts(map(arith.nonnegative, counts))

    def run(self, target: Tensor) -> Ranges:
        statement, sizes = self.statement, self.sizes
        for dim, size in enumerate(target.declared if statement.first else ()):
            if size is not None:
                sizes.extents[target.name, dim] = sizes.of(size)
        for name, ends in statement.bounds.items():
            self._resolve(name, *map(self._index, ends))
        for name, options in subscripts.in_rounds(
            statement, self._round, self._guarded_round, lambda left: f"the range of {left[0]!r}"
        ):
            start = arith.maximum(0, *(least for least, _ in options))
            self._resolve(name, start, _least(arith.add(x, 1) for _, x in options))
        if statement.first:
            shape = [
                self._reach(dim) if size is None else sizes.extent(target.name, dim)
                for dim, size in enumerate(target.declared)
            ]
            sizes.set_shape(target.name, [_plain(arith.add(extent)) for extent in shape])
        ranges = {name: self.ranges[name] for name in statement.indices}
        return {name: (_plain(start), _plain(stop)) for name, (start, stop) in ranges.items()}

    def _index(self, term: Term) -> Expr:
        index = self.builder.value(term, INDEX)
        if not all(isinstance(part, Affine | Binary | Const | Var) for part in walk(index)):
            raise Diagnostic("this expression", term.at)
        return index

    def _resolve(self, name: str, start: Expr, stop: Expr) -> None:
        statement = self.statement
        if not statement.scatter:
            # A plain left side has no check, and an empty statement is exempt from the call's.
            for dim, term in enumerate(statement.left):
                if term.value == name and (statement.target, dim) in self.sizes.extents:
                    stop = arith.minimum(stop, self.sizes.extent(statement.target, dim))
        start, stop = self.ranges[name] = self.facts.simplify(start), self.facts.simplify(stop)
        self.facts = self.facts.assume(arith.at_least(stop, start))
        last = self.facts.simplify(arith.maximum(start, arith.sub(stop, 1)))
        self.box[self.builder.var(name)] = start, last

    def _round(self, constraints: Iterable[Subscript]) -> dict[str, list[Ends]]:
        found: dict[str, list[Ends]] = {}
        for name, subscript in subscripts.usable(constraints, self.ranges):
            scales = [(op, self._index(x)) for names, op, x in subscript.scales if name in names]
            known = [(op, arith.constant(scale)) for op, scale in scales]
            if all(value is None or subscripts.is_scale(op, value) for op, value in known):
                extent = arith.add(self.sizes.extent(subscript.tensor, subscript.dim))
                if ends := self._solve(subscript.term, self.builder.var(name), extent):
                    found.setdefault(name, []).append(ends)
        return found

    def _guarded_round(self) -> dict[str, list[Ends]]:
        found = {}
        for name, group in subscripts.bare_guarded(self.statement, self.ranges).items():
            extents = {self.sizes.extent(subscript.tensor, subscript.dim) for subscript in group}
            if sum(isinstance(extent, int) for extent in extents) < 2:
                found[name] = [(arith.add(0), arith.sub(extent, 1)) for extent in extents]
        return found

    def _solve(self, term: Term, var: Var, extent: Expr) -> Ends | None:
        """The values of `var` that keep a subscript inside its dimension."""
        index = self.builder.value(term, INDEX)
        if var not in index.variables:
            return None
        box = self._constant_box(index.variables - {var})
        if box is not None and isinstance(extent, Const):
            exact = intervals.solve(index, var, box, extent.value, self.sizes.effort)
            return exact and (arith.add(exact[0]), arith.add(exact[1]))
        return self._invert(self._index(term), var, arith.ZERO, arith.sub(extent, 1), term.at)

    def _constant_box(self, variables: Iterable[Var]) -> Box | None:
        ends = {var: self.box.get(var, (var, var)) for var in variables}
        if any(end.variables for pair in ends.values() for end in pair):
            return None
        return {var: (int(least), int(greatest)) for var, (least, greatest) in ends.items()}

    def _invert(self, index: Expr, var: Var, low: Expr, high: Expr, at: int) -> Ends:
        """Undoes the operations around the only use of `var`."""
        terms, offset = arith.terms_of(index)
        atom, *others = [atom for atom in terms if var in atom.variables]
        coef = terms.pop(atom)
        factors = arith.operands("*", atom)
        inner = next(factor for factor in factors if var in factor.variables)
        factors.remove(inner)
        if others or any(not x.variables <= self.sizes.symbols.keys() for x in factors):
            raise Diagnostic("the range that this subscript gives", at)
        least, greatest = self._extremes(arith.from_terms(terms, offset), at)
        low, high = arith.sub(low, least), arith.sub(high, greatest)
        if coef < 0:
            low, high = arith.mul(high, -1), arith.mul(low, -1)
        step = arith.product([abs(coef), *factors])
        low, high = arith.mul(arith.div(arith.mul(low, -1), step), -1), arith.div(high, step)
        if isinstance(inner, Binary):
            top = arith.sub(arith.mul(arith.add(high, 1), inner.right), 1)
            return self._invert(inner.left, var, arith.mul(low, inner.right), top, at)
        return low, high

    def _extremes(self, index: Expr, at: int) -> Ends:
        """The least and the greatest value over the resolved ranges."""
        moving = index.variables & self.box.keys()
        if (box := self._constant_box(index.variables)) is not None:
            least, greatest, _ = intervals.extremes(index, box, self.sizes.effort)
            return arith.add(least), arith.add(greatest)
        corners: list[dict[Var, Expr]] = [{}, {}]
        for var in moving:
            if len(signs := intervals.directions(index, var)) != 1 or 0 in signs:
                raise Diagnostic("the range that this subscript gives", at)
            corners[0][var], corners[1][var] = self.box[var][:: signs.pop()]
        return substitute(index, corners[0]), substitute(index, corners[1])

    def _reach(self, dim: int) -> Expr:
        """One more than the greatest value of a left subscript."""
        term = self.statement.left[dim]
        if term.op == "index":
            return self.facts.simplify(arith.maximum(self.ranges[term.value][1], 0))
        greatest = self._extremes(self._index(term), term.at)[1]
        return self.facts.simplify(arith.maximum(arith.add(greatest, 1), 0))


def _plain(index: Expr) -> Expr | int:
    return index.value if isinstance(index, Const) else index


def _least(stops: Iterable[Expr]) -> Expr:
    """Of `(N + a) / d` for several a, one is enough. More would double at each strided layer."""
    offsets: dict[tuple[Expr, int], int] = {}
    for stop in stops:
        divisor = 1
        match stop:
            case Binary("/", x, Const(d)):
                stop, divisor = x, d
            case Affine((Binary("/", x, Const(d)),), (1,), whole):
                stop, divisor = arith.add(x, whole * d), d
        terms, offset = arith.terms_of(stop)
        key = arith.from_terms(terms), divisor
        offsets[key] = min(offset, offsets.get(key, offset))
    return arith.minimum(*(arith.div(arith.add(x, a), d) for (x, d), a in offsets.items()))

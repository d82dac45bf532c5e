"""What one read adds to the cotangent of its tensor, and the algebra on its subscripts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tcsched.expr import arith, intervals
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Buffer, Checked, Const, Expr, Load, Var
from tcsched.expr.stage import Axis
from tcsched.expr.traverse import rewrite, substitute, walk

_TYPICAL_EXTENT = 256  # of an axis whose extent is symbolic
_MAX_PIECES = 16


@dataclass(frozen=True)
class Contribution:
    """`cotangent[indices] += value` where `guard` holds, for each variable in 0:extent.

    `value` is proportional to a read of `seed`.
    """

    extents: Mapping[Var, Expr]
    indices: tuple[Expr, ...]
    value: Expr
    guard: Expr
    seed: Buffer

    @staticmethod
    def over(
        axes: Iterable[Axis], indices: tuple[Expr, ...], value: Expr, guard: Expr, seed: Buffer
    ) -> Contribution:
        spans = tuple(axes)
        extents = {axis.var: axis.extent for axis in spans}
        shifts = {axis.var: arith.add(axis.var, axis.start) for axis in spans}
        return Contribution(extents, indices, value, guard, seed).with_values(shifts, extents)

    @property
    def axes(self) -> list[Axis]:
        return [Axis(var, arith.ZERO, extent) for var, extent in self.extents.items()]

    @cached_property
    def facts(self) -> Facts:
        return Facts().over(self.axes)

    def with_values(self, values: Mapping[Var, Expr], extents: Mapping[Var, Expr]) -> Contribution:
        facts = replace(self, extents=extents).facts
        indices = tuple([facts.simplify(substitute(index, values)) for index in self.indices])
        value, guard = substitute(self.value, values), substitute(self.guard, values)
        return Contribution(extents, indices, value, guard, self.seed)

    def exceeds(self, var: Var, count: int) -> bool:
        """Whether an axis may have more than `count` points."""
        extent = arith.constant(self.extents[var])
        return extent is None or extent > count

    def parts(self, index: Expr, free: Iterable[Var]) -> tuple[arith.Terms, Expr]:
        """The terms of `index` that move with the `free` axes, and all the rest."""
        terms, _ = arith.terms_of(index)
        moving = {atom: c for atom, c in terms.items() if not atom.variables.isdisjoint(free)}
        return moving, arith.sub(index, arith.from_terms(moving))

    def pivot(self, moving: arith.Terms) -> Var | None:
        """The axis to solve a subscript for: the one that moves it furthest, so that the fewest
        points are tried in vain. None if the subscript is not linear in it."""
        if not all(map(_is_quasi_linear, moving)):
            return None
        reads = [x for x in walk(self.value) if isinstance(x, Load) and x.buffer == self.seed]
        seeded = {var for read in reads for var in read.variables}

        def span(var: Var) -> int:
            extent = arith.constant(self.extents[var]) or _TYPICAL_EXTENT
            return abs(moving[var]) * extent * (4 if var in seeded else 1)  # a seed can be padded

        best = max([var for var in self.extents if var in moving], key=span, default=None)
        return None if any(best in x.variables for x in moving if x != best) else best

    def unfolded(self, budget: int = _MAX_PIECES) -> Iterator[Contribution]:
        """The contribution in pieces, with axes split so that `i / 2` and `i % 2` become axes."""
        for item in (item for index in self.indices for item in walk(index)):
            if isinstance(item, Binary) and item.op in ("/", "%") and _is_quasi_linear(item):
                factor = int(item.right)
                for var, coef in arith.terms_of(item.left)[0].items():
                    if var in self.extents and coef % factor and budget > 1:
                        assert isinstance(var, Var)
                        if self.exceeds(var, factor):
                            pieces = self._split(var, factor)
                            for piece in pieces:
                                yield from piece.unfolded(budget // len(pieces))
                            return
        yield self

    def _split(self, var: Var, factor: int) -> list[Contribution]:
        """The whole groups of `factor` points, and the rest."""
        group, member = Var(f"{var.name}_group"), Var(f"{var.name}_phase")
        others = {other: extent for other, extent in self.extents.items() if other != var}
        groups, rest = arith.div(self.extents[var], factor), arith.mod(self.extents[var], factor)
        whole = others | {group: groups, member: Const(factor)}
        pieces = [self.with_values({var: arith.add(arith.mul(group, factor), member)}, whole)]
        if groups == arith.ONE:
            del whole[group]
            pieces = [self.with_values({var: member}, whole)]
        if rest != arith.ZERO:
            last = arith.add(arith.mul(groups, factor), member)
            pieces.append(self.with_values({var: last}, others | {member: rest}))
        return pieces


def _is_quasi_linear(atom: Expr) -> bool:
    match atom:
        case Binary("/" | "%", left, Const()):
            return all(map(_is_quasi_linear, arith.terms_of(left)[0]))
    return isinstance(atom, Var)


def extent_of_sum(moves: Iterable[tuple[int, Expr]]) -> tuple[Expr, Expr]:
    """The start and the length of a range that holds every sum of `coef * (0:extent)`."""
    # A symbolic extent may be 0, and no length may be negative.
    parts = [((0, arith.sub(n, 1) if arith.constant(n) else n), coef) for coef, n in moves]
    least, greatest = intervals.weighted_sum(parts)
    return arith.add(least), arith.add(arith.sub(greatest, least), 1)


def reads_in_bounds(expr: Expr, facts: Facts) -> bool:
    """Whether `expr` can be evaluated wherever the facts hold."""

    def check(item: Any) -> Any:
        if not isinstance(item, Load):
            return item
        pairs = zip(item.indices, item.buffer.shape, strict=True)
        return Load(item.buffer, tuple([arith.checked(i, extent, "") for i, extent in pairs]))

    return not any(isinstance(x, Checked) for x in walk(facts.simplify(rewrite(expr, check))))

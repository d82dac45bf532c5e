"""The simplifier: what is known about indices at one place in a program, and what follows.

    with 0 <= i < N and 0 <= j < 4:    (4 * i + j) / 4  becomes  i
                                       min(i + 1, N)    becomes  i + 1

A sum is bounded by interval arithmetic, after a few steps of Fourier-Motzkin elimination with the
known inequalities. That is sound and fast but not complete. Exact answers come from `bounds`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import count, product
from typing import Any

from tcsched.expr import arith, intervals
from tcsched.expr.arith import FALSE, TRUE, Index, Terms
from tcsched.expr.intervals import UNBOUNDED, Interval
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Buffer,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Select,
    Unary,
    Var,
    memo,
)
from tcsched.expr.stage import Axis
from tcsched.expr.traverse import N, map_children
from tcsched.expr.types import INDEX

# An int, or an infinity.
Bound = Any
# Limits on the work. Past them it proves less, and stays sound.
_MAX_STEPS = 3  # inequalities combined in the proof of one bound
_MAX_TRIES = 500  # combinations tried for one bound
_MAX_CONSEQUENCES = 600  # learnt from one condition with minima and maxima in it
_MAX_OPERANDS = 32  # of a minimum or a maximum, to be compared in pairs
_MAX_TERMS = 16  # of a product whose factors become sums; LLVM takes minutes over hundreds
_MAX_RELATIONS = 48  # past which the condition of a `?:`, `&&` or `||` is not assumed


def _floor_div(bound: Bound, divisor: int) -> Bound:
    return bound // divisor if isinstance(bound, int) else bound


@memo
def _in_extreme(atom: Expr) -> frozenset[tuple[Expr, bool]]:
    """A minimum or a maximum and the atoms of its cases, each with both signs."""
    if type(atom) is not Binary or atom.op not in ("min", "max"):
        return frozenset()
    inner = [x for side in (atom.left, atom.right) for x in arith.terms_of(side)[0]]
    return frozenset(product([atom, *inner], (False, True))).union(*map(_in_extreme, inner))


class Facts:
    """An immutable set of conditions that hold."""

    __slots__ = (
        "_atoms",
        "_bounds",
        "_cancellable",
        "_ranges",
        "_relations",
        "_simplified",
        "_truths",
    )

    def __init__(self, conditions: Iterable[Expr] = ()) -> None:
        self._ranges: dict[Expr, Interval] = {}  # of atoms, as conditions state them
        self._relations: list[tuple[Terms, int]] = []  # each sum is >= 0
        self._truths: set[Expr] = set()
        # The rest are caches, which `assume` does not pass on.
        self._atoms: dict[Expr, Interval] = {}
        self._simplified: dict[Expr, Expr] = {}
        self._bounds: dict[tuple[Index, int], Bound] = {}
        self._cancellable: set[tuple[Expr, bool]] | None = None
        for condition in conditions:
            self._learn(condition, count())

    def assume(self, *conditions: Expr) -> Facts:
        more = Facts()
        more._ranges, more._relations = dict(self._ranges), list(self._relations)
        more._truths = set(self._truths)
        for condition in conditions:
            more._learn(condition, count())
        return more

    def within(self, var: Var, start: Index, stop: Index) -> Facts:
        return self.assume(*arith.within(var, start, stop))

    def over(self, axes: Iterable[Axis]) -> Facts:
        """What holds at each point of these axes."""
        return self.assume(*[c for x in axes for c in arith.within(x.var, x.start, x.stop)])

    def _learn(self, condition: Expr, learnt: Iterator[int]) -> None:
        """Files `x >= 0` as a range if x has one atom, and otherwise as a relation.

        `min(a, b) >= c` is filed as `a >= c` and `b >= c`.
        """
        for part in arith.operands("&&", condition):
            if part in self._truths:
                continue
            self._truths.add(part)
            if (slack := arith.slack(part)) is None:
                continue
            terms, offset = arith.terms_of(slack)
            for atom, coef in terms.items():
                if isinstance(atom, Binary) and atom.op == ("min" if coef > 0 else "max"):
                    rest = arith.from_terms(terms | {atom: 0}, offset)
                    for side in (atom.left, atom.right) if next(learnt) < _MAX_CONSEQUENCES else ():
                        follows = arith.nonnegative(arith.add(rest, arith.mul(side, coef)))
                        self._learn(follows, learnt)
                    break
            else:
                if len(terms) > 1:
                    self._relations.append((terms, offset))
                    continue
                ((atom, coef),) = terms.items()
                least, greatest = self._ranges.get(atom, UNBOUNDED)
                self._ranges[atom] = (
                    (max(least, -offset), greatest) if coef > 0 else (least, min(greatest, offset))
                )

    def lower(self, index: Index) -> Bound:
        if (found := self._bounds.get((index, 1))) is None:
            found = self._bounds[index, 1] = self._bound(index, 1)
        return found

    def upper(self, index: Index) -> Bound:
        if (found := self._bounds.get((index, -1))) is None:
            found = self._bounds[index, -1] = -self._bound(index, -1)
        return found

    def _bound(self, index: Index, sign: int) -> Bound:
        """A lower bound of `sign * index`."""
        terms, offset = arith.terms_of(index)
        if not terms:
            return sign * offset
        terms = terms if sign > 0 else {atom: -coef for atom, coef in terms.items()}
        return self._lower(terms, sign * offset, _MAX_STEPS, count())

    def _lower(self, terms: Terms, offset: int, steps: int, tries: Iterator[int]) -> Bound:
        """The best bound from the atoms' ranges, the cases of a min or max, or one relation."""
        best = offset
        for atom, coef in terms.items():
            if coef:
                best += coef * self._range(atom)[coef < 0]
        if next(tries) > _MAX_TRIES or steps == 0:
            return best
        if best == -math.inf and self._stays_unbounded(terms):
            return best
        for atom, coef in terms.items():
            if coef and len(terms) > 1 and type(atom) is Binary and atom.op in ("min", "max"):
                rest = arith.from_terms(terms | {atom: 0}, offset)
                cases = [arith.add(rest, arith.mul(side, coef)) for side in (atom.left, atom.right)]
                sides = [self._lower(*arith.terms_of(case), steps - 1, tries) for case in cases]
                best = max(best, min(sides) if (atom.op == "min") == (coef > 0) else max(sides))
                break
        for known, known_offset in self._relations:
            ratios = set()
            for atom, coef in known.items():
                if terms.get(atom, 0) * coef > 0:
                    common = math.gcd(coef, terms[atom])
                    ratios.add((abs(coef) // common, abs(terms[atom]) // common))
            for scale, weight in ratios:
                # scale * index >= scale * index - weight * known, in which an atom cancels.
                left = {atom: coef * scale for atom, coef in terms.items()}
                for atom, coef in known.items():
                    left[atom] = left.get(atom, 0) - coef * weight
                left_offset = offset * scale - known_offset * weight
                rest_bound = self._lower(left, left_offset, steps - 1, tries)
                best = max(best, -_floor_div(-rest_bound, scale))
        return best

    def _stays_unbounded(self, terms: Terms) -> bool:
        """Whether a term has no lower bound and nothing can cancel it, so a search is in vain."""
        if self._cancellable is None:
            known = [pair for relation, _ in self._relations for pair in relation.items()]
            signed = {(atom, coef < 0) for atom, coef in known}
            self._cancellable = signed.union(*[_in_extreme(atom) for atom, _ in known])
        for atom, coef in terms.items():
            term = atom, coef < 0
            stays = (
                coef and self._range(atom)[coef < 0] in UNBOUNDED and term not in self._cancellable
            )
            if stays and not any(term in _in_extreme(other) for other in terms):
                return True
        return False

    def _range(self, atom: Expr) -> Interval:
        if type(atom) is Var:
            return self._ranges.get(atom, UNBOUNDED)
        if atom not in self._atoms:
            # Stored first, since a relation may lead from the operands back to the atom.
            self._atoms[atom] = told = self._ranges.get(atom, UNBOUNDED)
            least, greatest = self._derived_range(atom)
            self._atoms[atom] = max(least, told[0]), min(greatest, told[1])
        return self._atoms[atom]

    def _span(self, index: Expr) -> Interval:
        """`lower` and `upper` without their cache, as an atom's range may not be final yet."""
        return self._bound(index, 1), -self._bound(index, -1)

    def _derived_range(self, atom: Expr) -> Interval:
        """Quotients and remainders are judged more coarsely than `intervals` allows.

        Programs are simplified with these ranges, and stored tuning keys hash those programs.
        """
        match atom:
            case Binary("%", _, right):
                divisor = self._span(right)
                return intervals.binary("%", UNBOUNDED, divisor) if divisor[0] >= 0 else UNBOUNDED
            case Binary("/", left, right):
                dividend, divisor = self._span(left), self._span(right)
                if divisor[0] == divisor[1] > 0:
                    return intervals.binary("/", dividend, divisor)
                return (0, dividend[1]) if dividend[0] >= 0 and divisor[0] >= 0 else UNBOUNDED
            case Checked(_, extent):
                return 0, max(-self._bound(extent, -1) - 1, 0)
            case Cast(_, value) if value.dtype.bits < 64:
                return value.dtype.limits
        return intervals.of_operation(atom, self._span)

    def proves(self, condition: Expr) -> bool:
        return self.simplify(condition) == TRUE

    def value(self, index: Expr) -> Expr:
        """`index` simplified, as a constant if it can have only one value."""
        index = self.simplify(index)
        least = self.lower(index)
        if isinstance(least, int) and least == self.upper(index):
            return Const(least)
        # A full tile has the extent `min(N / 2 - i, 4)`. The fact that says so has the division
        # multiplied out, so it decides the comparison though it bounds no operand.
        ends = arith.operands("min", index)
        for end in ends:
            if type(end) is Const and all(self.proves(arith.at_least(x, end)) for x in ends):
                return end
        return index

    def simplify(self, expr: N) -> N:
        """An expression with the same value wherever these facts hold."""
        kind = type(expr)
        if kind is Const or kind is Var or kind is Buffer:
            return expr
        if isinstance(expr, Affine) and all(type(atom) is Var for atom in expr.atoms):
            return expr
        assert isinstance(expr, Expr)
        found: Any = self._simplified.get(expr)
        if found is None:
            found = self._simplified[expr] = self._simplify(expr)
        return found  # type: ignore[no-any-return]

    def _simplify(self, expr: Expr) -> Expr:
        match expr:
            case Select(condition, then, otherwise):
                condition = self.simplify(condition)
                return arith.select(
                    condition,
                    self._given(condition).simplify(then),
                    self._given(arith.unary("!", condition)).simplify(otherwise),
                )
            case Binary("&&" | "||" as lazy, left, right):
                left = self.simplify(left)
                reached = left if lazy == "&&" else arith.unary("!", left)
                return arith.binary(lazy, left, self._given(reached).simplify(right))
            case Binary("*") if expr.dtype is INDEX:
                factors = arith.operands("*", expr)
                simpler = [self.simplify(factor) for factor in factors]
                is_short = arith.terms_in_product(simpler) <= _MAX_TERMS
                return arith.product(simpler) if is_short else expr
        expr = map_children(expr, self.simplify)
        match expr:
            case Affine():
                return self._rejoin(expr)
            case Compare(op, left, _) if left.dtype is INDEX:
                if expr in self._truths:
                    return TRUE
                if op == ">=":
                    return (
                        TRUE if self.lower(left) >= 0 else FALSE if self.upper(left) < 0 else expr
                    )
                if arith.unary("!", expr) in self._truths:
                    return FALSE
                least, greatest = self.lower(left), self.upper(left)
                if least > 0 or greatest < 0 or least == greatest:
                    return TRUE if (least == greatest == 0) == (op == "==") else FALSE
            case Binary("min" | "max" as op) if expr.dtype is INDEX:
                return self._extreme(op, arith.operands(op, expr))
            case Binary("/" | "%" as op, left, right) if expr.dtype is INDEX:
                return self._divide(op, left, right)
            case Checked(index, extent):
                if self.lower(index) >= 0 and self.proves(arith.less(index, extent)):
                    return index
        return expr

    def _given(self, condition: Expr) -> Facts:
        """The facts in a branch that runs only if `condition` holds."""
        useful = [part for part in self.conjuncts(condition) if arith.slack(part) is not None]
        useful = useful[: max(_MAX_RELATIONS - len(self._relations), 0)]
        return self.assume(*useful) if useful else self

    def conjuncts(self, condition: Expr) -> list[Expr]:
        """Conditions that, tested in order, mean `condition`; inequalities where they can be."""
        match condition:
            case Binary("&&", left, right):
                return self.conjuncts(left) + self.conjuncts(right)
            case Unary("!", Binary("||", left, right)):
                return [c for x in (left, right) for c in self.conjuncts(arith.unary("!", x))]
            case Compare("!=", left, _) if left.dtype is INDEX:
                if self.lower(left) >= 0:
                    return [arith.less(0, left)]
                if self.upper(left) <= 0:
                    return [arith.less(left, 0)]
        return [condition]

    def _extreme(self, op: str, items: list[Expr]) -> Expr:
        """A minimum or a maximum, without the operands that another one always beats."""
        for item in list(items) if len(items) <= _MAX_OPERANDS else ():
            gaps = (arith.sub(item, other) for other in items if other is not item)
            if any(self.lower(gap) >= 0 if op == "min" else self.upper(gap) <= 0 for gap in gaps):
                items.remove(item)
        return arith.extreme(op, items)

    def _divide(self, op: str, left: Expr, right: Expr) -> Expr:
        divisor = arith.constant(right)
        if divisor is None:
            if self.lower(left) >= 0 and self.proves(arith.less(left, right)):
                return arith.ZERO if op == "/" else left
            return Binary(op, left, right)
        # If left is step * coarse + fine with 0 <= fine < step, fine never carries.
        terms, offset = arith.terms_of(left)
        steps = {divisor} | {math.gcd(divisor, coef) for coef in terms.values()} - {1}
        for step in sorted(steps, reverse=True):
            fine = arith.from_terms({a: c for a, c in terms.items() if c % step}, offset)
            carry = _floor_div(self.lower(fine), step)
            if isinstance(carry, int) and carry == _floor_div(self.upper(fine), step):
                fine = arith.sub(fine, carry * step)
                coarse = arith.sub(left, fine)
                if op == "/":
                    return arith.div(coarse, divisor)
                return arith.add(arith.mod(coarse, divisor), fine)
        return Binary(op, left, right)

    def _rejoin(self, total: Expr) -> Expr:
        """Turns `d * (x / d) + x % d` back into x."""
        terms, _ = arith.terms_of(total)
        for atom, coef in terms.items():
            for factor in arith.operands("*", atom):
                match factor:
                    case Binary("%", x, d) if self.lower(d) > 0:
                        others = arith.operands("*", atom)
                        others.remove(factor)
                        weight = arith.product([coef, *others])
                        whole = arith.mul(arith.mul(self.simplify(arith.div(x, d)), d), weight)
                        wanted, _ = arith.terms_of(whole)
                        if wanted and all(terms.get(a) == c for a, c in wanted.items()):
                            rest = arith.sub(total, arith.add(whole, arith.mul(atom, coef)))
                            return self._rejoin(arith.add(rest, arith.mul(x, weight)))
        return total

"""Writes a piecewise affine function as a short expression.

N - 1 where N <= 8;  7 where N > 8     becomes     min(N - 1, 7)
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, reduce

from tcsched.bounds.effort import TooHard
from tcsched.bounds.linear import (
    OPAQUE,
    Clause,
    Defined,
    Either,
    Form,
    Formula,
    combine,
    less,
    variable,
)
from tcsched.bounds.solver import Piece
from tcsched.bounds.system import System, uncovered
from tcsched.expr import arith
from tcsched.expr.nodes import Expr, Node, Var, structure

MAX_PIECES = 100
MAX_SHORTENED = 20  # the search for a short form is cubic in the pieces


def _length(expr: Expr) -> tuple[int, int]:
    return _nodes(expr), len(structure(expr))


def _nodes(item: Node) -> int:
    return 1 + sum(map(_nodes, item.children()))


class ExprWriter:
    """Turns forms over `variables`, by name, back into expressions that are right under `facts`."""

    def __init__(self, variables: Mapping[str, Var], facts: System) -> None:
        self.variables, self.facts = variables, facts

    def index(self, form: Form) -> Expr:
        for name, coef in form.terms:
            if type(name) is Defined and name.op == "/":
                dividend, (_, divisor) = name.operands
                times = -coef // divisor
                rest = combine([(form, 1), (variable(name), times * divisor), (dividend, -times)])
                if coef % divisor == 0 and len(rest.terms) < len(form.terms) - 1:
                    remainder = arith.mod(self.index(dividend), divisor)
                    return arith.combination([(self.index(rest), 1), (remainder, times)])
        return arith.combination([(self._atom(n), coef) for n, coef in form.terms], form.offset)

    def _atom(self, name: str) -> Expr:
        if not isinstance(name, Defined):
            return self.variables[name]
        left, right = map(self.index, name.operands)
        if name.op == "?":
            return arith.select(self.condition(name.condition), left, right)
        return arith.binary(name.op.removeprefix(OPAQUE), left, right)

    def condition(self, formula: Formula) -> Expr:
        return arith.all_of(map(self._test, formula))

    def _test(self, clause: Clause) -> Expr:
        if isinstance(clause, Either):
            never: Expr = arith.FALSE
            options = map(self.condition, clause.options)
            return reduce(lambda a, b: arith.binary("||", a, b), options, never)
        value = self.index(Form(clause.terms, clause.offset))
        return arith.compare("==" if clause.equal else ">=", value, arith.ZERO)

    def function(self, pieces: Sequence[Piece], hints: Iterable[Form]) -> Expr:
        """An expression that equals each piece where it applies. `hints` may be parts of it."""
        if len(pieces) > MAX_PIECES:
            raise TooHard
        if len(pieces) > MAX_SHORTENED:
            result = self.index(pieces[0][1])
            for case, value in pieces[1:]:
                result = arith.select(self.condition(case), self.index(value), result)
            return result
        forms = dict.fromkeys([*hints, *[value for _, value in pieces]])
        candidates = sorted(forms, key=lambda form: _length(self.index(form)))
        found = [self._lattice(pieces, candidates, sign) for sign in (1, -1)]
        if closed := [expr for expr in found if expr is not None]:
            return min(closed, key=_length)
        tests = [self._separator(piece, pieces) for piece in pieces]
        test, chosen = min(zip(tests, pieces, strict=True), key=lambda pair: len(pair[0]))
        rest = [
            (case, value)
            for case, value in pieces
            if value != chosen[1] or uncovered(self.facts.given(case), [test])
        ]
        then = self.function([piece for piece in pieces if piece not in rest], candidates)
        return arith.select(self.condition(test), then, self.function(rest, candidates))

    def _separator(self, piece: Piece, pieces: Sequence[Piece]) -> Formula:
        """As few of a piece's clauses as keep out the pieces with other values."""
        test = piece[0]
        others = [self.facts.given(case) for case, value in pieces if value != piece[1]]
        for clause in sorted(test, key=lambda clause: _length(self._test(clause)), reverse=True):
            fewer = tuple(other for other in test if other != clause)
            if not any(other.given(fewer).possible for other in others):
                test = fewer
        return test

    def _lattice(self, pieces: Sequence[Piece], forms: list[Form], sign: int) -> Expr | None:
        """The function as a maximum of minima of `forms`; with a `sign` of -1, the reverse."""
        regions = {self.facts.given(case): value for case, value in pieces}

        def below(a: Form, b: Form) -> Formula:
            return less(a, b) if sign > 0 else less(b, a)

        @cache
        def reach(form: Form) -> frozenset[System]:
            """The regions where a form is never below the function."""
            return frozenset(
                region
                for region, value in regions.items()
                if not region.given(below(form, value)).possible
            )

        def exceeds(term: Sequence[Form]) -> bool:
            """Whether the minimum of some forms is anywhere above the function."""
            return any(
                region.given(tuple(c for form in term for c in below(value, form))).possible
                for region, value in regions.items()
            )

        for form in forms:
            if len(reach(form)) == len(regions) and not exceeds([form]):
                return self.index(form)
        terms: dict[tuple[Form, ...], frozenset[System]] = {}
        for region in regions:
            if any(region in met for met in terms.values()):
                continue
            term = [form for form in forms if region in reach(form)]
            if exceeds(term):
                return None
            for form in sorted(term, key=lambda form: (len(reach(form)), -forms.index(form))):
                fewer = [other for other in term if other != form]
                term = term if exceeds(fewer) else fewer
            terms[tuple(term)] = frozenset.intersection(*map(reach, term))
        for key in list(terms):
            if all(any(r in terms[other] for other in terms if other != key) for r in terms[key]):
                del terms[key]
        inner, outer = ("min", "max")[::sign]
        return arith.extreme(outer, [arith.extreme(inner, map(self.index, key)) for key in terms])

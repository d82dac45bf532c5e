"""Satisfiability of formulas, by independent parts.

The constraints of a loop nest fall apart by dimension. Each part is solved and remembered by
itself, so a step that changes one dimension asks isl nothing about the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tcsched.bounds.effort import metered, spend
from tcsched.bounds.linear import (
    SIZE,
    Clause,
    Either,
    Form,
    Formula,
    Model,
    Row,
    Terms,
    equal,
    names_in,
    negation,
    row,
    satisfied,
    variable,
    with_definitions,
)
from tcsched.bounds.solver import point_of
from tcsched.support.memo import bounded_cache


class Part(NamedTuple):
    """Clauses that share variables. `links` are those other than sizes, or else the sizes."""

    links: frozenset[str]
    sizes: frozenset[str]
    clauses: frozenset[Clause]


def connect(parts: Iterable[Part], more: Iterable[Part]) -> tuple[Part, ...]:
    """Merges the parts that share a link. The newest comes first, as the likeliest to fail."""
    result = list(parts)
    for part in more:
        apart = [part]
        for other in result:
            if other.links.isdisjoint(part.links):
                apart.append(other)
            else:
                links, sizes, clauses = apart[0]
                apart[0] = Part(links | other.links, sizes | other.sizes, clauses | other.clauses)
        result = apart
    return tuple(result)


@bounded_cache(16384)
def _parts(clause: Clause) -> tuple[Part, ...]:
    """A clause and the definitions that it rests on."""
    parts = []
    for item in with_definitions((clause,), SIZE):
        names = names_in(item)
        sizes = frozenset([name for name in names if name[0] == SIZE])
        parts.append(Part(names - sizes or sizes, sizes, frozenset([item])))
    return connect((), reversed(parts))


def _out_of_range(clauses: Iterable[Clause]) -> bool:
    """Whether a row contradicts its opposite, or the constant bounds of its variables.

    That settles many questions for much less than isl would.
    """
    rows = [clause for clause in clauses if type(clause) is Row]
    floors: dict[Terms, int] = {}
    for terms, offset, _ in rows:
        floors[terms] = max(-offset, floors.get(terms, -offset))
    for terms, offset, _ in rows:
        opposite = tuple([(name, -coef) for name, coef in terms])
        if floors.get(opposite, offset) > offset:
            return True
        for name, coef in terms:
            bound = floors.get(((name, -1 if coef > 0 else 1),))
            if bound is None:
                break
            offset -= abs(coef) * bound
        else:
            if offset < 0:
                return True
    return False


@metered
def _solve(clauses: frozenset[Clause]) -> Model | None:
    """Solves the rows, and branches only on a disjunction that their solution breaks."""
    spend(2 * len(clauses))
    if _out_of_range(clauses):
        return None
    stack = [clauses]
    while stack:
        current = stack.pop()
        spend(5 * len(current))
        model = point_of([clause for clause in current if type(clause) is Row])
        if model is not None:
            broken = [c for c in current if type(c) is Either and not satisfied(c, model)]
            if not broken:
                return model
            choice = min(broken, key=lambda clause: (len(clause.options), str(clause)))
            stack += [current.difference([choice]).union(option) for option in choice.options]
    return None


class System(NamedTuple):
    """A conjunction of clauses."""

    parts: tuple[Part, ...] = ()

    def given(self, formula: Formula) -> System:
        return System(connect(self.parts, [part for clause in formula for part in _parts(clause)]))

    def meet(self, other: System) -> System:
        return System(connect(self.parts, other.parts))

    def states(self, clause: Clause) -> bool:
        return any(clause in part.clauses for part in self.parts)

    def solution(self) -> Model | None:
        """Values that satisfy every clause, if there are any."""
        spend(10 + 3 * len(self.parts))
        facts = [part for part in self.parts if part.links == part.sizes]
        model: dict[str, int] = {}
        agree = True
        for part in self.parts:
            clauses = part.clauses
            for fact in facts:
                if fact is not part and not fact.sizes.isdisjoint(part.sizes):
                    clauses |= fact.clauses
            found = _solve(clauses)
            if found is None:
                return None
            agree = agree and not any(name in model for name in part.sizes)
            model |= dict.fromkeys(part.sizes, 0)
            model.update(found)
        if agree:
            return model
        # Parts that share a size may have given it different values, so solve those together.
        model = {}
        for part in connect((), [Part(p.links | p.sizes, p.sizes, p.clauses) for p in self.parts]):
            found = _solve(part.clauses)
            if found is None:
                return None
            model.update(found)
        return model

    @property
    def possible(self) -> bool:
        return self.solution() is not None


def convex_cases(formula: Formula) -> Iterator[list[Row]]:
    """The formula as a union of polyhedra, none of them empty. No definitions are added."""
    stack = [formula]
    while stack:
        case = stack.pop()
        spend(5 * len(case))
        rows = [clause for clause in case if type(clause) is Row]
        choices = [clause for clause in case if type(clause) is Either]
        if point_of(rows) is None:
            continue
        if choices:
            stack += [(*rows, *choices[1:], *option) for option in choices[0].options]
        else:
            yield rows


def uncovered(region: System, covers: Sequence[Formula]) -> System | None:
    """A part of `region`, not empty, where none of `covers` holds."""
    # The questions about a cover also find an empty region, and mostly solve just one dimension.
    stack = [(region, tuple(covers))] if covers or region.possible else []
    while stack:
        piece, left = stack.pop()
        while len(left) > 1 and not piece.given(left[0]).possible:
            left = left[1:]
        if not left:
            return piece
        for clause in left[0]:
            if not piece.states(clause) and (outside := piece.given(negation(clause))).possible:
                if len(left) == 1:
                    return outside
                stack.append((outside, left[1:]))
                piece = piece.given((clause,))
    return None


def smallest(system: System, names: Iterable[str]) -> Model:
    """The solution in which each variable in turn is least, and if it can be, not negative."""
    model = system.solution()
    assert model is not None
    for name in names:
        positive = system.given(row(variable(name)))
        found = model if model.get(name, 0) >= 0 else positive.solution()
        if found is not None:
            model, low = found, 0
            while low < (high := model.get(name, 0)):
                middle = min(2 * low, (low + high) // 2)
                found = positive.given(row(Form(((name, -1),), middle))).solution()
                model, low = (model, middle + 1) if found is None else (found, low)
        system = system.given(equal(variable(name), Form((), model.get(name, 0))))
    return model

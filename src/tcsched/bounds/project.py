"""Projection: eliminates the inner loops from a leaf's constraints, to say which points it runs.

exists o, n: i == 4 * o + n, 0 <= o < 3, 0 <= n < 4     becomes     0 <= i < 12
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tcsched.bounds.effort import metered, spend
from tcsched.bounds.linear import (
    SECOND,
    Clause,
    Defined,
    Either,
    Form,
    Formula,
    Row,
    Terms,
    combine,
    either,
    equal,
    names_in,
    nonnegative,
    quotient,
    row,
    variable,
    with_definitions,
)
from tcsched.bounds.solver import project_out
from tcsched.bounds.system import Part, connect, convex_cases
from tcsched.support.memo import bounded_cache

LowerBounds = dict[Terms, int]


class Image(NamedTuple):
    """Where the hidden variables have a solution, and whether it is known to be the only one."""

    formula: Formula
    unique: bool


@bounded_cache(16384)
def _hidden(clause: Clause) -> frozenset[str]:
    return frozenset([name for name in names_in(clause) if name[0] == SECOND])


def project(formula: Formula) -> Image:
    """Eliminates the variables of the level SECOND, exactly."""
    kept, parts = [], []
    for clause in with_definitions(formula, SECOND):
        if hidden := _hidden(clause):
            parts.append(Part(hidden, frozenset(), frozenset([clause])))
        else:
            kept.append(clause)
    images = [_project_part(part.clauses) for part in connect((), parts)]
    kept += [clause for image in images for clause in image.formula]
    return Image(tuple(dict.fromkeys(kept)), all(image.unique for image in images))


@metered
def _project_part(clauses: frozenset[Clause]) -> Image:
    """Undoes splits and fusions by itself, since isl would need a parametric search for each."""
    current: Formula = tuple(sorted(clauses, key=str))
    unknown = set().union(*map(_hidden, current))
    bounds = _lower_bounds(current, unknown, {})
    while unknown:
        spend(10 * len(current))
        step = _split_equality(current, bounds) or _split_equality(
            current, _lower_bounds(current, unknown, bounds)
        )
        if (step := step or _pinned(unknown, bounds)) is None:
            break
        old, new = step
        current = tuple(clause for clause in current if clause != old) + new
        for clause in new:
            if solved := _solved(clause):
                current = _replace(current, *solved)
                unknown.discard(solved[0])
    known = _tidy(clause for clause in current if not _hidden(clause))
    if not unknown:
        return Image(known, True)
    cases: list[Formula] = []
    for rows in convex_cases(tuple(clause for clause in current if _hidden(clause))):
        cases += project_out(rows, unknown) if rows else [()]
    return Image(known + either(cases), False)


def _lower_bounds(formula: Formula, unknown: Iterable[str], bounds: LowerBounds) -> LowerBounds:
    """Adds the constant lower bounds that follow for sums, their variables, and quotients."""
    for clause in formula:
        if type(clause) is Row:
            for sign in (1, -1) if clause.equal else (1,):
                _tighten(bounds, _scaled(clause.terms, sign), -sign * clause.offset)
    for terms, least in list(bounds.items()):
        for place, (name, coef) in enumerate(terms if 1 < len(terms) < 5 else ()):
            others = _scaled(terms[:place] + terms[place + 1 :], -1)
            if name[0] == SECOND and (bound := _least(others, bounds)) is not None:
                _tighten(bounds, ((name, 1 if coef > 0 else -1),), -((-least - bound) // abs(coef)))
    for name in sorted(sorted(unknown), key=len):  # a quotient's name holds those of its operands
        if type(name) is Defined and name.op == "/":
            (terms, offset), (_, divisor) = name.operands
            for sign in (1, -1):
                bound = _least(_scaled(_by_weight(terms), sign), bounds)
                if bound is not None:
                    _tighten(bounds, ((name, sign),), sign * ((sign * bound + offset) // divisor))
    return bounds


def _tighten(bounds: LowerBounds, terms: Terms, least: int) -> None:
    bounds[terms] = max(least, bounds.get(terms, least))


def _split_equality(formula: Formula, bounds: LowerBounds) -> tuple[Row, Formula] | None:
    """An equality on hidden variables, and simpler ones that say the same.

    With 0 <= c < 6, x == 48 * a + 6 * b + c is x / 6 == 8 * a + b and x % 6 == c.
    """
    for clause in formula:
        if type(clause) is not Row or not clause.equal or not _hidden(clause):
            continue
        if _solved(clause):
            return clause, (clause,)
        hidden = _by_weight([term for term in clause.terms if term[0][0] == SECOND])
        known = Form(tuple(term for term in clause.terms if term[0][0] != SECOND), clause.offset)
        if hidden[0][1] < 0:
            hidden, known = _scaled(hidden, -1), combine([(known, -1)])
        cuts = [hidden[:stop] for stop in range(len(hidden), 0, -1)]
        for high in cuts + [(term,) for term in hidden[1:]]:
            low = tuple(term for term in hidden if term not in high)
            common = math.gcd(*[coef for _, coef in high])
            least, most = _least(low, bounds), _least(_scaled(low, -1), bounds)
            if least is None or most is None or -most - least >= common or not (low or common > 1):
                continue
            digit = quotient(combine([(known, -1)], -least), common)
            upper = Form(tuple(sorted((name, coef // common) for name, coef in high)))
            lower = combine([(Form(low), 1), (known, 1), (digit, common)])
            return clause, equal(upper, digit) + row(lower, equal=True)
    return None


def _pinned(unknown: Iterable[str], bounds: LowerBounds) -> tuple[Row, Formula] | None:
    """The step that states the value of a variable whose bounds meet."""
    for name in sorted(unknown):
        least = bounds.get(((name, 1),))
        if least is not None and bounds.get(((name, -1),)) == -least:
            value = Row(((name, 1),), -least, True)
            return value, (value,)
    return None


def _solved(clause: Clause) -> tuple[str, Form] | None:
    """The hidden variable and the value of an equality that gives one a value."""
    if type(clause) is Row and clause.equal and len(hidden := _hidden(clause)) == 1:
        (name,) = hidden
        coef = dict(clause.terms)[name]
        if abs(coef) == 1:
            return name, combine([(Form(clause.terms, clause.offset), -coef), (variable(name), 1)])
    return None


def _tidy(clauses: Iterable[Clause]) -> Formula:
    """Without the rows that only restate a definition, and with fewer quotients in the rest."""
    result: list[Clause] = []
    for clause in clauses:
        if any(type(name) is Defined and clause in name.definition for name in names_in(clause)):
            continue
        if type(clause) is Row and not clause.equal:
            result += nonnegative(Form(clause.terms, clause.offset))
        else:
            result.append(clause)
    return tuple(dict.fromkeys(result))


def _by_weight(terms: Iterable[tuple[str, int]]) -> Terms:
    return tuple(sorted(terms, key=lambda term: -abs(term[1])))


def _scaled(terms: Sequence[tuple[str, int]], factor: int) -> Terms:
    return tuple([(name, coef * factor) for name, coef in terms])


def _least(terms: Terms, bounds: LowerBounds) -> int | None:
    """A lower bound of a sum, from those of runs of its terms."""
    best = {0: 0}
    for stop in range(1, len(terms) + 1):
        for start in [start for start in best if start < stop]:
            common = math.gcd(*[coef for _, coef in terms[start:stop]])
            run = tuple(sorted([(name, coef // common) for name, coef in terms[start:stop]]))
            if run in bounds:
                bound = best[start] + common * bounds[run]
                best[stop] = max(bound, best.get(stop, bound))
    return best.get(len(terms))


def _replace(formula: Formula, name: str, value: Form) -> Formula:
    result: list[Clause] = []
    for clause in formula:
        if name not in names_in(clause):
            result.append(clause)
        elif isinstance(clause, Either):
            result += either(_replace(option, name, value) for option in clause.options)
        else:
            coef = dict(clause.terms)[name]
            parts = (Form(clause.terms, clause.offset), 1), (variable(name), -coef), (value, coef)
            result += row(combine(parts), clause.equal)
    return tuple(dict.fromkeys(result))

"""Eliminates the inner loops from the constraints of a leaf, to say which points it runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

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
    names_in,
    quotient,
    row,
    variable,
)
from tcsched.bounds.solver import patiently, point_of, shadow
from tcsched.bounds.system import Part, connect


class Image(NamedTuple):
    """Where the hidden variables have a solution, and whether it is known to be the only one."""

    formula: Formula
    unique: bool


def _hidden(clause: Clause) -> frozenset[str]:
    return frozenset([name for name in names_in(clause) if name[0] == SECOND])


def project(formula: Formula) -> Image:
    """Eliminates the variables of the level SECOND, exactly."""
    clauses, seen = list(dict.fromkeys(formula)), set(formula)
    kept, parts = [], []
    for clause in clauses:  # grows by the definitions of hidden variables
        hidden = _hidden(clause)
        if not hidden:
            kept.append(clause)
            continue
        parts.append(Part(hidden, frozenset(), frozenset([clause])))
        for name in hidden:
            if type(name) is Defined:
                clauses += [rule for rule in name.definition if rule not in seen]
                seen.update(name.definition)
    images = [_project_part(part.clauses) for part in connect((), parts)]
    kept += [clause for image in images for clause in image.formula]
    return Image(tuple(dict.fromkeys(kept)), all(image.unique for image in images))


@lru_cache(maxsize=2048)
def _project_part(clauses: frozenset[Clause]) -> Image:
    current: Formula = tuple(sorted(clauses, key=str))
    unknown = set().union(*map(_hidden, current))
    while unknown and (solved := _forced([c for c in current if type(c) is Row])):
        current = _replace(current, *solved)
        unknown.remove(solved[0])
    if not unknown:
        return Image(current, True)
    known = tuple(clause for clause in current if not _hidden(clause))
    cases: list[Formula] = []
    stack = [tuple(clause for clause in current if _hidden(clause))]
    for case in patiently(stack):
        rows = [clause for clause in case if type(clause) is Row]
        choices = [clause for clause in case if type(clause) is Either]
        if point_of(rows) is None:
            continue
        if choices:
            stack += [(*rows, *choices[1:], *option) for option in choices[0].options]
        else:
            cases += shadow(rows, unknown) if rows else [()]
    return Image(known + either(cases), False)


def _forced(rows: Sequence[Row]) -> tuple[str, Form] | None:
    """A hidden variable and the only value that the rows leave it, in terms of the others.

    This undoes splits and fusions without isl: in x == 8 * a + b with 0 <= b < 8, a is x / 8.
    """
    floors: dict[Terms, float] = {}
    for terms, offset, is_equality in rows:
        floors[terms] = max(-offset, floors.get(terms, -math.inf))
        if is_equality:
            floors[_scaled(terms, -1)] = offset
    for terms, offset, is_equality in rows:
        hidden = sorted((t for t in terms if t[0][0] == SECOND), key=lambda t: -abs(t[1]))
        if not (is_equality and hidden):
            continue
        known = Form(tuple(term for term in terms if term[0][0] != SECOND), offset)
        for place, (name, coef) in enumerate(hidden):
            sign = 1 if coef > 0 else -1
            rest = _scaled(hidden[:place] + hidden[place + 1 :], sign)
            low, high = _least(rest, floors), -_least(_scaled(rest, -1), floors)
            if high - low < abs(coef):
                return name, quotient(combine([(known, -sign)], -int(low)), abs(coef))
    return None


def _scaled(terms: Sequence[tuple[str, int]], factor: int) -> Terms:
    return tuple([(name, coef * factor) for name, coef in terms])


def _least(terms: Terms, floors: dict[Terms, float]) -> float:
    """A lower bound of a sum, from the rows that bound runs of its terms by constants."""
    best: list[float] = [0]
    for stop in range(1, len(terms) + 1):
        best.append(-math.inf)
        for start in range(stop):
            common = math.gcd(*[coef for _, coef in terms[start:stop]])
            run = tuple(sorted([(name, coef // common) for name, coef in terms[start:stop]]))
            if run in floors:
                best[stop] = max(best[stop], best[start] + common * floors[run])
    return best[-1]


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

"""The two questions that isl answers: a point of a polyhedron, and its shadow.

Constraints go in as a matrix in the PolyLib format, which isl reads some 25 times faster than its
own notation, and which holds no names. Each question gets a context of its own and no isl object
outlives it, so threads and forked processes share nothing.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from tcsched.bounds.linear import Form, Formula, Model, Row, combine, quotient, row, variable

MAX_OPERATIONS = 300_000
MAX_SECONDS = 1.0


class TooHard(Exception):
    """A question took more than its share of work."""


def patiently(stack: list[Any]) -> Iterator[Any]:
    """Pops a search's stack until it is empty, within a limit on this thread's processor time."""
    deadline = time.thread_time() + MAX_SECONDS
    while stack:
        yield stack.pop()
        if stack and time.thread_time() > deadline:
            raise TooHard


def _matrix(rows: Collection[Row], names: Sequence[str]) -> str:
    column = {name: place for place, name in enumerate(names, 1)}
    lines = []
    for terms, offset, equal in rows:
        cells = ["0"] * (len(names) + 2)
        cells[0], cells[-1] = "0" if equal else "1", str(offset)
        for name, coef in terms:
            cells[column[name]] = str(coef)
        lines.append(" ".join(cells))
    return f"{len(lines)} {len(names) + 2}\n" + "\n".join(sorted(lines))


def _read(matrix: str) -> Any:
    import islpy as isl

    context = isl.Context()
    context.set_on_error(isl.on_error.CONTINUE)
    polyhedron = isl.BasicSet.read_from_str(context, matrix)
    context.reset_operations()
    context.set_max_operations(MAX_OPERATIONS)
    return polyhedron


@lru_cache(maxsize=4096)
def _sample(matrix: str, count: int) -> tuple[int, ...] | None:
    import islpy as isl

    try:
        point = _read(matrix).sample_point()
        if point.is_void():
            return None
        values = [point.get_coordinate_val(isl.dim_type.set, place) for place in range(count)]
        return tuple([int(value.to_str()) for value in values])
    except isl.Error as error:
        raise TooHard from error


def point_of(rows: Collection[Row]) -> Model | None:
    """Integers that satisfy the rows, if there are any."""
    if not rows:
        return {}
    names = sorted({name for item in rows for name, _ in item.terms})
    values = _sample(_matrix(rows, names), len(names))
    return None if values is None else dict(zip(names, values, strict=True))


def shadow(rows: Collection[Row], hidden: Collection[str]) -> list[Formula]:
    """The cases in which some integer values of the `hidden` variables satisfy the rows."""
    import islpy as isl

    names = {name for item in rows for name, _ in item.terms}
    kept, dropped = sorted(names.difference(hidden)), sorted(names.intersection(hidden))
    try:
        whole = _read(_matrix(rows, kept + dropped)).to_set()
        image = whole.project_out(isl.dim_type.set, len(kept), len(dropped)).compute_divs()
        return [_formula(piece, kept) for piece in image.get_basic_sets()]
    except isl.Error as error:
        raise TooHard from error


def _formula(piece: Any, names: Sequence[str]) -> Formula:
    import islpy as isl

    def form(source: Any, kind: Any) -> Form:
        parts = [
            (variable(name), int(source.get_coefficient_val(kind, place).to_str()))
            for place, name in enumerate(names)
        ]
        for place in range(source.dim(isl.dim_type.div)):
            if coef := int(source.get_coefficient_val(isl.dim_type.div, place).to_str()):
                parts.append((local(place), coef))
        return combine(parts, int(source.get_constant_val().to_str()))

    @cache
    def local(place: int) -> Form:
        fraction = piece.get_div(place)
        divisor = fraction.get_denominator_val()
        return quotient(form(fraction.scale_val(divisor), isl.dim_type.in_), int(divisor.to_str()))

    return tuple(
        clause
        for constraint in piece.get_constraints()
        for clause in row(form(constraint.get_aff(), isl.dim_type.in_), constraint.is_equality())
    )

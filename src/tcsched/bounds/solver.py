"""The questions that isl answers about a polyhedron: a point, its shadow, and its extremes.

Constraints go in as a matrix in the PolyLib format, which isl reads some 25 times faster than its
own notation, and which holds no names. Each question gets a context of its own and no isl object
outlives it, so threads and forked processes share nothing.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any

from tcsched.bounds.linear import Form, Formula, Model, Row, combine, quotient, row, variable

Piece = tuple[Formula, Form]  # a value, and where it applies

# Caps on isl's operations. One of a search for a point, on large numbers, costs the most.
MAX_SAMPLING, MAX_PARAMETRIC = 12_000, 1_000_000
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


@contextmanager
def _session() -> Iterator[Any]:
    """A fresh context that prints nothing. With valid input, only its cap makes isl fail."""
    import islpy as isl

    context = isl.Context()
    context.set_on_error(isl.on_error.CONTINUE)
    try:
        yield context
    except isl.Error as error:
        raise TooHard from error


def _read(context: Any, matrix: str, cap: int) -> Any:
    import islpy as isl

    context.set_max_operations(0)  # the parser would report the cap as a syntax error
    polyhedron = isl.BasicSet.read_from_str(context, matrix)
    context.reset_operations()
    context.set_max_operations(cap)
    return polyhedron


@lru_cache(maxsize=4096)
def _sample(matrix: str, count: int) -> tuple[int, ...] | None:
    import islpy as isl

    with _session() as context:
        point = _read(context, matrix, MAX_SAMPLING).sample_point()
        if point.is_void():
            return None
        values = [point.get_coordinate_val(isl.dim_type.set, place) for place in range(count)]
        return tuple([int(value.to_str()) for value in values])


def point_of(rows: Collection[Row]) -> Model | None:
    """Integers that satisfy the rows, if there are any."""
    if not rows:
        return {}
    names = sorted({name for item in rows for name, _ in item.terms})
    values = _sample(_matrix(rows, names), len(names))
    return None if values is None else dict(zip(names, values, strict=True))


def _projection(context: Any, rows: Collection[Row], kept: list[str]) -> Any:
    import islpy as isl

    dropped = sorted({name for item in rows for name, _ in item.terms}.difference(kept))
    whole = _read(context, _matrix(rows, kept + dropped), MAX_PARAMETRIC).to_set()
    return whole.project_out(isl.dim_type.set, len(kept), len(dropped))


def shadow(rows: Collection[Row], hidden: Collection[str]) -> list[Formula]:
    """The cases in which some integer values of the `hidden` variables satisfy the rows."""
    import islpy as isl

    kept = sorted({name for item in rows for name, _ in item.terms}.difference(hidden))
    with _session() as context:
        return _cases(_projection(context, rows, kept), kept, isl.dim_type.in_)


def extremes(
    union: Sequence[Collection[Row]], name: str, given: Sequence[str]
) -> tuple[list[Piece], list[Piece]]:
    """The least and the greatest value of a variable, piecewise in the `given` ones."""
    import islpy as isl

    kind = isl.dim_type.param

    def pieces(function: Any) -> list[Piece]:
        return [
            (case, _floor(value, given, kind))
            for domain, value in function.coalesce().get_pieces()
            for case in _cases(domain.coalesce(), given, kind)
        ]

    with _session() as context:
        parts = [_projection(context, rows, [*given, name]) for rows in union]
        whole = reduce(isl.Set.union, parts).move_dims(kind, 0, isl.dim_type.set, 0, len(given))
        return pieces(whole.dim_min(0)), pieces(whole.dim_max(0))


def _cases(union: Any, names: Sequence[str], kind: Any) -> list[Formula]:
    return [
        tuple(
            clause
            for item in piece.get_constraints()
            for clause in row(_floor(item.get_aff(), names, kind), item.is_equality())
        )
        for piece in union.compute_divs().get_basic_sets()
    ]


def _floor(fraction: Any, names: Sequence[str], kind: Any) -> Form:
    """One of isl's affine functions, rounded down."""
    import islpy as isl

    divisor = int(fraction.get_denominator_val().to_str())

    def scaled(value: Any) -> int:
        return int(Fraction(value.to_str()) * divisor)

    parts = [
        (variable(name), scaled(fraction.get_coefficient_val(kind, place)))
        for place, name in enumerate(names)
    ]
    for place in range(fraction.dim(isl.dim_type.div)):
        if coef := scaled(fraction.get_coefficient_val(isl.dim_type.div, place)):
            parts.append((_floor(fraction.get_div(place), names, kind), coef))
    return quotient(combine(parts, scaled(fraction.get_constant_val())), divisor)

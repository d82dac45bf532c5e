"""The questions that isl answers about a polyhedron: a point, its projection, and its extremes.

Constraints go in as a matrix in the PolyLib format, which isl reads some 25 times faster than its
own notation, and which holds no names. Each thread has a context of its own, and no isl object
outlives its question, so threads and forked processes share nothing. islpy has one table of all
contexts, which the GIL guards, as islpy never releases it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any, TypeVar

from tcsched.bounds.effort import SEARCH_SECONDS, TooHard, clock, seconds_left
from tcsched.bounds.linear import Form, Formula, Model, Row, combine, quotient, row, variable

Piece = tuple[Formula, Form]  # a value, and where it applies

_T = TypeVar("_T")

FIRST_CAP, LAST_CAP = 4_000, 4_000_000  # on isl's operations

_idle = threading.local()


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


def _ask(matrices: Sequence[str], question: Callable[..., _T]) -> _T:
    """Puts a question about some polyhedra.

    isl can only be stopped by a count of operations, which are its allocations and pivots. That
    bounds neither time nor memory: on large numbers one costs a hundred times more than on small
    ones. So the cap starts low, and grows while attempts are quick.
    """
    import islpy as isl

    cap = FIRST_CAP
    while True:
        # islpy never frees a context that has done any work, so one serves until it fails.
        context, start = vars(_idle).pop("context", None) or isl.Context(), clock()
        context.set_on_error(isl.on_error.CONTINUE)
        polyhedra = [isl.BasicSet.read_from_str(context, matrix) for matrix in matrices]
        context.reset_operations()
        context.set_max_operations(cap)
        try:
            answer = question(*polyhedra)
            isl.Val.zero(context)  # fails if the cap was reached and nothing said so
        except isl.Error as error:
            cap *= 3
            if cap > LAST_CAP or 3 * (clock() - start) > min(SEARCH_SECONDS, seconds_left()):
                raise TooHard from error
        else:
            context.set_max_operations(0)  # reading the answer counts operations too
            _idle.context = context
            return answer


@lru_cache(maxsize=4096)
def _sample(matrix: str, count: int) -> tuple[int, ...] | None:
    import islpy as isl

    point = _ask([matrix], isl.BasicSet.sample_point)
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


def _led_by(kept: Sequence[str], rows: Collection[Row]) -> str:
    others = {name for item in rows for name, _ in item.terms}.difference(kept)
    return _matrix(rows, [*kept, *sorted(others)])


def _leading(count: int, polyhedron: Any) -> Any:
    """The projection onto the first `count` dimensions."""
    import islpy as isl

    kind = isl.dim_type.set
    return polyhedron.to_set().project_out(kind, count, polyhedron.dim(kind) - count)


def project_out(rows: Collection[Row], hidden: Collection[str]) -> list[Formula]:
    """The cases in which some integer values of the `hidden` variables satisfy the rows."""
    import islpy as isl

    kept = sorted({name for item in rows for name, _ in item.terms}.difference(hidden))
    image = _ask([_led_by(kept, rows)], lambda whole: _leading(len(kept), whole).compute_divs())
    return _cases(image, kept, isl.dim_type.in_)


def extremes(
    union: Sequence[Collection[Row]], name: str, given: Sequence[str]
) -> tuple[list[Piece], list[Piece]]:
    """The least and the greatest value of a variable, piecewise in the `given` ones."""
    import islpy as isl

    kind = isl.dim_type.param

    def question(*polyhedra: Any) -> list[list[tuple[Any, Any]]]:
        parts = [_leading(len(given) + 1, polyhedron) for polyhedron in polyhedra]
        whole = reduce(isl.Set.union, parts).move_dims(kind, 0, isl.dim_type.set, 0, len(given))
        return [
            [(domain.coalesce().compute_divs(), value) for domain, value in end.get_pieces()]
            for end in (whole.dim_min(0).coalesce(), whole.dim_max(0).coalesce())
        ]

    least, greatest = (
        [
            (case, _floor(value, given, kind))
            for domain, value in pieces
            for case in _cases(domain, given, kind)
        ]
        for pieces in _ask([_led_by([*given, name], rows) for rows in union], question)
    )
    return least, greatest


def _cases(union: Any, names: Sequence[str], kind: Any) -> list[Formula]:
    return [
        tuple(
            clause
            for item in piece.get_constraints()
            for clause in row(_floor(item.get_aff(), names, kind), item.is_equality())
        )
        for piece in union.get_basic_sets()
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

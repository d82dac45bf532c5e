"""The questions that isl answers about a polyhedron: a point, its projection, and its extremes.

Constraints go in as a matrix in the PolyLib format, which isl reads some 25 times faster than its
own notation, and which holds no names. Each thread has a context of its own, and no isl object
outlives its question, so threads and forked processes share nothing. islpy has one table of all
contexts, which the GIL guards, as islpy never releases it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cache, reduce
from typing import Any, NamedTuple, TypeVar

from tcsched.bounds.effort import TooHard, metered, spend
from tcsched.bounds.linear import Form, Formula, Model, Row, combine, quotient, row, variable

Piece = tuple[Formula, Form]  # a value, and where it applies

_T = TypeVar("_T")

MAX_WORK = 1_600_000  # for one question
# In isl's operations: an easy question is not counted exactly, and in a hard one the numbers grow.
_EASY, _HARD, _GROWTH = 1000, 4000, 4

_idle = threading.local()


class _Matrix(NamedTuple):
    """A polyhedron in the PolyLib format. Its largest number has so many `bits`."""

    text: str
    cells: int
    bits: int

    @property
    def price(self) -> int:
        """The work of 1,000 of isl's operations on it, fitted to timings.

        It rises steeply until products of its numbers pass 32 bits, where isl's fast path ends.
        """
        return 125 + self.cells * self.bits * min(self.bits, 20) ** 2 // 600


def _matrix(rows: Collection[Row], names: Sequence[str]) -> _Matrix:
    column = {name: place for place, name in enumerate(names, 1)}
    lines, largest = [], 0
    for terms, offset, equal in rows:
        cells = ["0"] * (len(names) + 2)
        cells[0], cells[-1] = "0" if equal else "1", str(offset)
        largest |= abs(offset)
        for name, coef in terms:
            cells[column[name]] = str(coef)
            largest |= abs(coef)
        lines.append(" ".join(cells))
    text = f"{len(lines)} {len(names) + 2}\n" + "\n".join(sorted(lines))
    return _Matrix(text, len(lines) * (len(names) + 2), largest.bit_length())


def _ask(matrices: Sequence[_Matrix], question: Callable[..., _T]) -> _T:
    """Puts a question about some polyhedra, and spends the work.

    isl counts its allocations and pivots as operations. A context that has been used keeps blocks
    of memory, which spares it up to half of them, so only a new one counts alike every time. But
    islpy never frees a context. So the thread's old one tries first, and twice its count is spent
    as an upper bound. A new one is made only where a refusal may hang on the exact count.
    """
    import islpy as isl

    price = max((matrix.price for matrix in matrices), default=1)
    most = max(1000 * MAX_WORK // (_GROWTH * price), _HARD)
    spend(100 + sum(matrix.cells for matrix in matrices) + price // 10)

    def attempt(context: Any, cap: int, margin: int = 1) -> tuple[_T, int]:
        """The answer, and the work of `margin` times the operations that it took."""
        context.set_on_error(isl.on_error.CONTINUE)
        polyhedra = [isl.BasicSet.read_from_str(context, matrix.text) for matrix in matrices]
        context.reset_operations()
        context.set_max_operations(cap)
        answer = question(*polyhedra)
        if _has_done(context, cap):  # isl may give up and not say so
            raise isl.Error
        count = _EASY
        while _has_done(context, count // margin):
            count += count // 4
        return answer, (count > _EASY) * count * price * (_GROWTH if count > _HARD else 1) // 1000

    with suppress(isl.Error):
        context = vars(_idle).pop("context", None) or isl.Context()  # one serves until it fails
        answer, work = attempt(context, most // 8, margin=2)
        _idle.context = context
        spend(work, cache(lambda: attempt(isl.Context(), most)[1]) if work else None)
        return answer
    _idle.context = isl.Context()
    try:
        answer, work = attempt(_idle.context, most)
    except isl.Error as error:
        del _idle.context
        spend(MAX_WORK)
        raise TooHard from error
    spend(work)
    return answer


def _has_done(context: Any, operations: int) -> bool:
    """isl does not tell its count, but it refuses to allocate once that has reached a cap."""
    import islpy as isl

    context.set_max_operations(operations)
    try:
        isl.Val.zero(context)
    except isl.Error:
        return True
    finally:
        context.set_max_operations(0)
    return False


@metered
def _sample(matrix: _Matrix, count: int) -> tuple[int, ...] | None:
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


def _led_by(kept: Sequence[str], rows: Collection[Row]) -> _Matrix:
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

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
from functools import reduce
from typing import Any, NamedTuple, TypeVar

from tcsched.bounds.effort import TooHard, metered, spend
from tcsched.bounds.linear import Form, Formula, Model, Row, combine, quotient, row, variable

Piece = tuple[Formula, Form]  # a value, and where it applies

_T = TypeVar("_T")

MAX_WORK = 1_500_000  # for one question
_EASY = 1000  # isl's operations, up to which a question is not counted exactly
_SPARE_BLOCKS, _BLOCK = 20, 2**14  # how many a context keeps, and a size that can reuse each

_idle = threading.local()


class _Matrix(NamedTuple):
    """A polyhedron in the PolyLib format. Its largest coefficient has so many `bits`."""

    text: str
    cells: int
    bits: int
    price: int  # the work of one of isl's operations on it


def _matrix(rows: Collection[Row], names: Sequence[str]) -> _Matrix:
    column = {name: place for place, name in enumerate(names, 1)}
    lines, bits, free = [], [0], len(names)
    for terms, offset, equal in rows:
        cells, largest = ["0"] * (len(names) + 2), 0
        cells[0], cells[-1] = "0" if equal else "1", str(offset)
        for name, coef in terms:
            cells[column[name]] = str(coef)
            largest |= abs(coef)
        lines.append(" ".join(cells))
        bits.append(largest.bit_length())
        free -= equal
    text = f"{len(lines)} {len(names) + 2}\n" + "\n".join(sorted(lines))
    area = len(lines) * (len(names) + 2)
    # Fitted to timings: a pivot multiplies numbers that grow with the bits for each dimension.
    price = 1 + area * sum(bits) ** 2 // (14_000 * max(free, 8) ** 2)
    return _Matrix(text, area, max(bits), min(price, 350))


def _ask(matrices: Sequence[_Matrix], question: Callable[..., _T], most_bits: int = 32) -> _T:
    """Puts a question about some polyhedra, and spends the work.

    isl counts its allocations and pivots as operations. A context that has been used keeps blocks
    of memory, which spares it up to half of them. So a question that is not plainly easy is put
    again with those blocks taken away. A new context would do too, but islpy never frees one.
    """
    import islpy as isl

    price = max((matrix.price for matrix in matrices), default=1)
    bits = min(max((matrix.bits for matrix in matrices), default=0), most_bits)
    cells = sum(matrix.cells for matrix in matrices)

    def work(operations: int) -> int:
        """The square is for a long search: each cut makes large coefficients larger."""
        return (operations - _EASY // 2) * price + operations**2 * bits**6 // 15_000_000_000

    most = min(spend(100 + cells + 10 * price), MAX_WORK)
    context = vars(_idle).pop("context", None) or isl.Context()  # an interrupted one is dropped
    context.set_on_error(isl.on_error.CONTINUE)
    count = _EASY
    if (answer := _attempt(context, matrices, question, _EASY // 2)) is None:
        caps = [_EASY]
        while work(more := caps[-1] + caps[-1] // 8) <= most:
            caps.append(more)
        taken = [isl.Vec.alloc(context, _BLOCK) for _ in range(_SPARE_BLOCKS)]
        if (answer := _attempt(context, matrices, question, caps[-1])) is None:
            spend(most + 1)
            raise TooHard
        count = next(cap for cap in caps if not _has_done(context, cap))
        del taken
    if cells < _BLOCK // 4 and count < _BLOCK:  # or it may keep a block that is too large to take
        _idle.context = context
    spend(work(count) if count > _EASY else 0)
    return answer


def _attempt(
    context: Any, matrices: Sequence[_Matrix], question: Callable[..., _T], cap: int
) -> _T | None:
    """The answer, if it takes fewer operations than `cap`."""
    import islpy as isl

    polyhedra = [isl.BasicSet.read_from_str(context, matrix.text) for matrix in matrices]
    context.reset_operations()
    context.set_max_operations(cap)
    try:
        answer = question(*polyhedra)
    except isl.Error:
        answer = None
    return None if _has_done(context, cap) else answer  # isl may give up and not say so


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

    point = _ask([matrix], isl.BasicSet.sample_point, 15)  # without parameters, numbers grow less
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

"""Interval arithmetic: bounds on the result of an operation, from bounds on its operands.

    2 * i + k      with i in [0, 3] and k in [-1, 1]         lies in [-1, 7]
    (i + o) / 2    with i in [0, N - 1] and o held fixed     lies in [o / 2, (N + o - 1) / 2]

Both ends of an interval are included. An end is an int, an infinity or a formula. Formulas cannot
be ordered, so with them `*`, `/` and `%` need a factor or a divisor that is not negative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any

from tcsched.expr import arith
from tcsched.expr.arith import Index
from tcsched.expr.nodes import Affine, Binary, Cast, Compare, Const, Expr, Select, Unary, Var
from tcsched.expr.types import INDEX

End = Any  # an int, an infinity or an Expr
Interval = tuple[End, End]
Box = Mapping[Var, Interval]

UNBOUNDED: Interval = (-math.inf, math.inf)
_NUMBERS = frozenset([int, float])


# The rules.


def weighted_sum(parts: Iterable[tuple[Interval, int]], offset: int = 0) -> Interval:
    """The interval of `offset` plus each part times its weight."""
    least = greatest = offset
    for (low, high), weight in parts:
        if weight < 0:
            low, high = high, low
        least, greatest = _add(least, low, weight), _add(greatest, high, weight)
    return least, greatest


def hull(a: Interval, b: Interval) -> Interval:
    """The interval of a value that is in either."""
    return _pick("min", a[0], b[0]), _pick("max", a[1], b[1])


def unary(op: str, a: Interval) -> Interval:
    """`-` or `abs`."""
    negated = weighted_sum([(a, -1)])
    if op == "-":
        return negated
    return binary("max", binary("max", a, negated), (0, 0))


def binary(op: str, a: Interval, b: Interval) -> Interval:
    """`+ - * / % min max`, with the meaning of `arith`."""
    if op in ("min", "max"):
        return _pick(op, a[0], b[0]), _pick(op, a[1], b[1])
    if op in ("+", "-"):
        return weighted_sum([(a, 1), (b, 1 if op == "+" else -1)])
    if not _NUMBERS.issuperset(map(type, a + b)):
        return UNBOUNDED
    low, high = b
    if op == "%":
        if low == high != 0 and _quotient(a[0], low) == _quotient(a[1], low):  # it never wraps
            return a[0] % low, a[1] % low
        return min(low + 1, 0), max(high - 1, 0)
    if op == "*":
        corners = [x * y if x and y else 0 for x in a for y in b]  # 0 * inf is 0 here
    elif low == high > 0:
        return _quotient(a[0], low), _quotient(a[1], low)
    else:
        divisors = [low, high, *[y for y in (-1, 0, 1) if low < y < high]]
        corners = [_quotient(x, y) for x in a for y in divisors]
    return min(corners), max(corners)


def by_positive(op: str, a: Interval, b: Interval) -> Interval:
    """`*`, `/` or `%` where ends may be formulas and `b` is not negative.

    Unless `b` is a single value, `a` must not be negative either.
    """
    low, high = b
    if op == "%":
        return 0, _pick("max", _add(-1, high, 1), 0)
    if op == "/" and low != high:
        low, high = high, _pick("max", low, 1)  # the greatest quotient has the least divisor
    scale = arith.mul if op == "*" else arith.div
    least, greatest = (
        unknown if is_infinite(x) or is_infinite(y) else scale(x, y)
        for x, y, unknown in zip(a, (low, high), UNBOUNDED, strict=True)
    )
    return least, greatest


# Arithmetic on ends.


def is_infinite(end: End) -> bool:
    return type(end) is float


def _add(total: End, end: End, weight: int) -> End:
    if type(total) is int and type(end) is int:
        return total + end * weight
    if is_infinite(total) or not weight:
        return total
    if is_infinite(end):
        return end if weight > 0 else -end
    return arith.combination([(total, 1), (end, weight)])


def _pick(op: str, x: End, y: End) -> End:
    if type(x) in _NUMBERS and type(y) in _NUMBERS:
        return min(x, y) if op == "min" else max(x, y)
    for infinity, other in (x, y), (y, x):
        if is_infinite(infinity):
            return other if (infinity > 0) == (op == "min") else infinity
    return arith.extreme(op, (x, y))


def _quotient(x: End, y: End) -> End:
    if not x or not y:
        return 0
    if type(x) is float:
        return x if y > 0 else -x
    return -((x < 0) != (y < 0)) if type(y) is float else x // y


# Whole expressions.


def of_operation(index: Expr, of: Callable[[Expr], Interval]) -> Interval:
    """Applies the rule for the root of `index`. `of` gives the interval of an operand."""
    if type(index) is Affine:
        return weighted_sum(zip(map(of, index.atoms), index.coefs), index.offset)  # noqa: B905
    if type(index) is Binary:
        return binary(index.op, of(index.left), of(index.right))
    if type(index) is Select:
        return hull(of(index.then), of(index.otherwise))
    return UNBOUNDED


def enclose(index: Index, box: Box, known: dict[Expr, Interval] | None = None) -> Interval:
    """Numbers that bound `index` over a box of numbers that has all its variables.

    They are attained if the index is monotone in each variable. `known` keeps results from one
    call to the next, for one box.
    """
    if isinstance(index, int):
        return index, index

    def of(part: Expr) -> Interval:
        if type(part) is Var:
            return box[part]
        if type(part) is Const:
            return part.value, part.value
        if known is not None and part in known:
            return known[part]
        if type(part) is Cast:
            found = part.value.dtype.limits
        elif type(part) is Select and len(truths := _truths(part.condition, of)) == 1:
            found = of(part.then if True in truths else part.otherwise)
        else:
            found = of_operation(part, of)
        if known is not None:
            known[part] = found
        return found

    return of(index)


def _truths(condition: Expr, of: Callable[[Expr], Interval]) -> set[bool]:
    """The values that a condition may have."""
    match condition:
        case Const(value):
            return {value}
        case Compare(op, left, _) if left.dtype is INDEX:
            least, greatest = of(left)
            samples = least, greatest, min(max(0, least), greatest)
            return {arith.COMPARISONS[op](sample, 0) for sample in samples}
        case Unary("!", inner):
            return {not value for value in _truths(inner, of)}
        case Binary("&&" | "||" as op, left, right):
            pairs = product(_truths(left, of), _truths(right, of))
            return set(map(all if op == "&&" else any, pairs))
    return {False, True}


def _is_natural(index: Expr) -> bool:
    return type(index) is Const and index.value >= 0


def enclose_symbolic(
    index: Expr, box: Box, is_nonnegative: Callable[[Expr], bool] = _is_natural
) -> Interval:
    """Formulas that bound `index` over a box, or infinities where there are none.

    A part with no variable of the box is fixed, and stands for itself. A factor or a divisor must
    be fixed and pass `is_nonnegative`, which by default only a constant does.
    """

    def fixed(part: Expr) -> bool:
        return part.variables.isdisjoint(box)

    def of(part: Expr) -> Interval:
        if fixed(part):
            return part, part
        match part:
            case Var():
                return box[part]
            case Binary("*" | "/" | "%" as op, moving, operand):
                if op == "*" and fixed(moving):
                    moving, operand = operand, moving
                is_usable = fixed(operand) and is_nonnegative(operand)
                return by_positive(op, of(moving), of(operand)) if is_usable else UNBOUNDED
        return of_operation(part, of)

    least, greatest = (arith.add(end) if type(end) is int else end for end in of(index))
    return least, greatest


def box_around(ranges: Mapping[Var, tuple[Index, Index]], sizes: Box) -> dict[Var, Interval]:
    """A box of numbers that holds these starts and stops at all values of the sizes in them.

    An empty range counts as its start.
    """
    box = dict(sizes)
    for var, (start, stop) in ranges.items():
        least, last_start = enclose(start, sizes)
        box[var] = least, max(last_start, enclose(stop, sizes)[1] - 1)
    return box

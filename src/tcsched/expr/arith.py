"""Constructors for operands that already have one type.

They fold constants and keep indices canonical, so equal sums are equal nodes. A Python int
stands for an index.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

from tcsched.expr.nodes import (
    Affine,
    Binary,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Select,
    Unary,
    Var,
    structure,
)
from tcsched.expr.reducers import REDUCERS
from tcsched.expr.types import BOOL, FLOAT32, FLOAT64, INDEX, DType, fitting
from tcsched.support.memo import bounded_cache

Index = Expr | int
Terms = dict[Expr, int]

MAX_TERMS = 64  # of a product of symbolic extents, multiplied out

ZERO, ONE = Const(0), Const(1)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def const(value: float, dtype: DType) -> Const:
    """`value` as `dtype` holds it: rounded or wrapped."""
    return Const(fitting(dtype)(value), dtype)


def neutral(reducer: str, dtype: DType) -> Const:
    """The value that a reduction starts from."""
    least, greatest = dtype.limits
    return const(min(max(REDUCERS[reducer].neutral, least), greatest), dtype)


def constant(index: Expr) -> int | None:
    """The value of an index, if it has only one."""
    return index.value if type(index) is Const else None


def plain(index: Expr) -> Index:
    """An index as a Python int if it is a constant."""
    return index.value if type(index) is Const else index


def terms_of(index: Index) -> tuple[Terms, int]:
    """An index as the coefficient of each atom, and an offset."""
    if type(index) is Affine:
        return dict(zip(index.atoms, index.coefs)), index.offset  # noqa: B905 (strict is slower)
    if type(index) is Const:
        return {}, index.value
    return ({index: 1}, 0) if isinstance(index, Expr) else ({}, index)


def coefficient(index: Expr, var: Var) -> int | None:
    """The c in `index = c * var + rest`, or None if the rest depends on `var`."""
    terms, _ = terms_of(index)
    if any(atom != var and var in atom.variables for atom in terms):
        return None
    return terms.get(var, 0)


@bounded_cache(4096)
def _rank(atom: Expr) -> tuple[bool, str]:
    return (False, atom.name) if isinstance(atom, Var) else (True, structure(atom))


# Results that are one object compare at once, and share what is cached on them.
_number = bounded_cache(4096, typed=True)(Const)
_affine = bounded_cache(16384)(Affine)


def from_terms(terms: Terms, offset: int = 0) -> Expr:
    atoms = [atom for atom, coef in terms.items() if coef]
    if not atoms:
        return _number(offset)
    if len(atoms) > 1:
        atoms.sort(key=_rank)
    elif offset == 0 and terms[atoms[0]] == 1:
        return atoms[0]
    return _affine(tuple(atoms), tuple([terms[atom] for atom in atoms]), offset)


def combination(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Expr:
    """The sum of each index times its weight."""
    total: Terms = {}
    for index, weight in parts:
        if type(index) is Affine:
            offset += index.offset * weight
            for place, atom in enumerate(index.atoms):
                total[atom] = total.get(atom, 0) + index.coefs[place] * weight
        elif type(index) is Const:
            offset += index.value * weight
        elif isinstance(index, Expr):
            total[index] = total.get(index, 0) + weight
        else:
            offset += index * weight
    return from_terms(total, offset)


def add(*indices: Index) -> Expr:
    return combination([(index, 1) for index in indices])


def sub(a: Index, b: Index) -> Expr:
    return combination([(a, 1), (b, -1)])


def mul(a: Index, b: Index) -> Expr:
    (left, left_offset), (right, right_offset) = terms_of(a), terms_of(b)
    parts: list[tuple[Index, int]] = [(a, right_offset), (b, left_offset)]
    for x, x_coef in left.items():
        for y, y_coef in right.items():
            factors = sorted(operands("*", x) + operands("*", y), key=_rank)
            parts.append((reduce(lambda p, q: Binary("*", p, q), factors), x_coef * y_coef))
    return combination(parts, -left_offset * right_offset)


def product(indices: Iterable[Index]) -> Expr:
    return reduce(mul, indices, add(1))


def terms_in_product(indices: Iterable[Index]) -> int:
    return math.prod(len(terms) + (offset != 0) or 1 for terms, offset in map(terms_of, indices))


def as_factors(shape: Sequence[Index]) -> Sequence[Index]:
    """A shape whose product has few terms.

    A product of many sums such as `N - 1` would be multiplied out. `max(N - 1, 0)` is not.
    """
    if terms_in_product(shape) <= MAX_TERMS:
        return shape
    return [maximum(x, 0) if isinstance(x, Affine) else x for x in shape]


def _divide(a: Index, divisor: int) -> tuple[Expr, Expr, int]:
    """(q, r, g) such that a is divisor * q + r, where g divides the divisor and r's terms."""
    terms, offset = terms_of(a)
    whole = {atom: coef // divisor for atom, coef in terms.items() if coef % divisor == 0}
    rest = {atom: coef for atom, coef in terms.items() if coef % divisor}
    common = math.gcd(divisor, *rest.values())
    return from_terms(whole, offset // divisor), from_terms(rest, offset % divisor), common


def _shrink(index: Expr, divisor: int) -> Expr:
    terms, offset = terms_of(index)
    return from_terms({atom: coef // divisor for atom, coef in terms.items()}, offset // divisor)


def div(a: Index, b: Index) -> Expr:
    """Division that rounds down, and gives 0 for a zero divisor."""
    divisor = constant(add(b))
    if divisor is None:
        return ZERO if add(a) == ZERO else Binary("/", add(a), add(b))
    if divisor <= 0:
        return div(mul(a, -1), -divisor) if divisor else ZERO
    whole, rest, common = _divide(a, divisor)
    if isinstance(rest, Const):
        return whole
    rest, divisor = _shrink(rest, common), divisor // common
    match rest:
        case Binary("/", inner, Const(first)):
            return add(whole, div(inner, first * divisor))
    return add(whole, Binary("/", rest, Const(divisor)))


def mod(a: Index, b: Index) -> Expr:
    """The remainder of `div`, which takes the divisor's sign; 0 for a zero divisor."""
    divisor = constant(add(b))
    if divisor is None:
        return ZERO if add(a) == ZERO else Binary("%", add(a), add(b))
    if divisor <= 0:
        return mul(mod(mul(a, -1), -divisor), -1) if divisor else ZERO
    _, rest, common = _divide(a, divisor)
    if isinstance(rest, Const):
        return rest
    reduced = Binary("%", _shrink(rest, common), Const(divisor // common))
    return add(mul(reduced, common), terms_of(rest)[1] % common)


def ceil_div(a: Index, b: int) -> Expr:
    return div(add(a, b - 1), b)


def operands(op: str, expr: Expr) -> list[Expr]:
    """The operands of a chain of one associative operator."""
    if isinstance(expr, Binary) and expr.op == op:
        return operands(op, expr.left) + operands(op, expr.right)
    return [expr]


def _joined(join: Callable[[Expr, Expr], Expr], items: list[Expr]) -> Expr:
    """The items joined in order. Many form a balanced tree, since passes recurse on the depth."""
    if len(items) <= 16:
        return reduce(join, items)
    half = len(items) // 2
    return join(_joined(join, items[:half]), _joined(join, items[half:]))


def extreme(op: str, indices: Iterable[Index]) -> Expr:
    """The "min" or "max" of one or more indices."""
    pick = min if op == "min" else max
    offsets: dict[Expr, int] = {}
    for index in indices:
        for item in operands(op, add(index)):
            terms, offset = terms_of(item)
            base = from_terms(terms)
            offsets[base] = pick(offset, offsets.get(base, offset))
    kept = sorted((add(base, offset) for base, offset in offsets.items()), key=_rank)
    return _joined(partial(Binary, op), kept)


def minimum(*indices: Index) -> Expr:
    return extreme("min", indices)


def maximum(*indices: Index) -> Expr:
    return extreme("max", indices)


_INDEX_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "+": add,
    "-": sub,
    "*": mul,
    "/": div,
    "%": mod,
    "min": minimum,
    "max": maximum,
}


def binary(op: str, left: Expr, right: Expr) -> Expr:
    assert left.dtype is right.dtype, f"{left.dtype} {op} {right.dtype}"
    if left.dtype is INDEX:
        return _INDEX_OPERATORS[op](left, right)
    if op in ("&&", "||"):
        idle = TRUE if op == "&&" else FALSE
        if isinstance(left, Const):
            return right if left == idle else left
        if right == idle:
            return left
    return Binary(op, left, right)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _joined(partial(binary, "&&"), [*conditions] or [TRUE])


def any_of(conditions: Iterable[Expr]) -> Expr:
    return _joined(partial(binary, "||"), [*conditions] or [FALSE])


@bounded_cache(4096)
def nonnegative(index: Index) -> Expr:
    """The condition `index >= 0`."""
    terms, offset = terms_of(index)
    if not terms:
        return TRUE if offset >= 0 else FALSE
    others = [atom for atom in terms if type(atom) is not Var]
    match others:
        case [Binary("/", x, Const(d)) as atom] if abs(sign := terms[atom]) == 1:
            # x / d >= -r is x >= -r * d, and r >= x / d is r * d + d - 1 >= x.
            rest = from_terms(terms | {atom: 0}, offset)
            return nonnegative(combination([(rest, d), (x, sign)], d - 1 if sign < 0 else 0))
    return Compare(">=", _shrink(add(index), math.gcd(*terms.values())), ZERO)


def less(a: Index, b: Index) -> Expr:
    return nonnegative(combination([(b, 1), (a, -1)], -1))


def at_least(a: Index, b: Index) -> Expr:
    return nonnegative(sub(a, b))


@bounded_cache(4096)
def within(index: Expr, start: Index, stop: Index) -> tuple[Expr, Expr]:
    """The two conditions of `start <= index < stop`."""
    return at_least(index, start), less(index, stop)


def slack(condition: Expr) -> Expr | None:
    """The x of a condition `x >= 0` on indices."""
    if isinstance(condition, Compare) and condition.op == ">=" and condition.left.dtype is INDEX:
        return condition.left
    return None


def compare(op: str, left: Expr, right: Expr) -> Expr:
    assert left.dtype is right.dtype, f"{left.dtype} {op} {right.dtype}"
    if left.dtype is INDEX:
        if op in ("<", ">"):
            return less(left, right) if op == "<" else less(right, left)
        if op in ("<=", ">="):
            return at_least(left, right) if op == ">=" else at_least(right, left)
        left, right = sub(left, right), ZERO
    if isinstance(left, Const) and isinstance(right, Const):
        return TRUE if COMPARISONS[op](left.value, right.value) else FALSE
    return Compare(op, left, right)


def unary(op: str, value: Expr) -> Expr:
    if value.dtype is INDEX:
        return mul(value, -1) if op == "-" else maximum(value, mul(value, -1))
    match op, value:
        case _, Const(number, dtype):
            return const(not number if op == "!" else -number if op == "-" else abs(number), dtype)
        case "!", Unary("!", inner):
            return inner
        case "!", Compare(relation, left, right) if left.dtype is INDEX:
            return compare({">=": "<", "==": "!=", "!=": "=="}[relation], left, right)
    return Unary(op, value)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    assert then.dtype is otherwise.dtype, f"{then.dtype} : {otherwise.dtype}"
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return Select(condition, then, otherwise)


def cast(dtype: DType, value: Expr) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and not (value.dtype.is_float and dtype.is_integer):
        return const(value.value, dtype)
    if value.dtype.is_short_float and dtype is not FLOAT32:
        return cast(dtype, Cast(FLOAT32, value))
    if dtype.is_short_float:
        if isinstance(value, Cast) and value.value.dtype is dtype:
            return value.value
        if not value.dtype.is_float:
            value = Cast(FLOAT32 if value.dtype.bits < 32 else FLOAT64, value)
    return Cast(dtype, value)


def widen(value: Expr) -> Expr:
    """A 16-bit float as a float; anything else as it is."""
    return cast(value.dtype.widened, value)


def checked(index: Expr, extent: Expr, tensor: str, overflow: str = "") -> Expr:
    if isinstance(index, Const) and isinstance(extent, Const) and 0 <= index.value < extent.value:
        return index
    return Checked(index, extent, tensor, overflow)


def unchecked(index: Expr) -> Expr:
    """A subscript without the checks around it. Those inside it stay."""
    while isinstance(index, Checked):
        index = index.index
    return index

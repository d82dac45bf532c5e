"""Linear constraints over integer variables, and the translation of expressions into them.

A variable is a string whose first character is its level. Quotients, minima and selections become
`Defined` variables, which are total functions of the others. So every formula is free of
quantifiers, and negating one leaves the definitions as they are.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from tcsched.expr.nodes import Affine, Binary, Checked, Compare, Const, Expr, Select, Unary, Var
from tcsched.expr.types import BOOL, INDEX
from tcsched.support.memo import bounded_cache

# The levels: sizes, a stage's axes, and the loops of the two executions that a query compares.
SIZE, POINT, FIRST, SECOND = "0123"
OPAQUE = "any"  # marks an operation on sizes of which nothing is known

Terms = tuple[tuple[str, int], ...]
Scope = Mapping[Var, str]  # a variable that it lacks is a size
Model = Mapping[str, int]


class NotAffine(Exception):
    """Linear constraints cannot describe the expression in `args[0]`."""


class Form(NamedTuple):
    """A sum of multiples of variables, in sorted order, and a constant."""

    terms: Terms
    offset: int = 0

    def at(self, model: Model) -> int:
        return self.offset + sum([coef * model.get(name, 0) for name, coef in self.terms])


class Row(NamedTuple):
    """The constraint that a sum is 0 (if `equal`), or at least 0."""

    terms: Terms
    offset: int
    equal: bool


class Either(NamedTuple):
    options: tuple[Formula, ...]


Clause = Row | Either
Formula = tuple[Clause, ...]  # all of them hold
NEVER: Formula = (Either(()),)


class Defined(str):
    """A variable that `definition` ties to `op` of `operands`. Equal names have equal values."""

    op: str
    operands: tuple[Form, ...]
    condition: Formula  # of a selection
    definition: Formula


def named(level: str, var: Var) -> str:
    return level + repr(var.name)


def variable(name: str) -> Form:
    return Form(((name, 1),))


def combine(parts: Iterable[tuple[Form, int]], offset: int = 0) -> Form:
    """The sum of each form times its weight."""
    total: dict[str, int] = {}
    for (terms, shift), weight in parts:
        offset += shift * weight
        for name, coef in terms:
            total[name] = total.get(name, 0) + coef * weight
    return Form(tuple(sorted([term for term in total.items() if term[1]])), offset)


def minus(a: Form, b: Form, offset: int = 0) -> Form:
    return combine(((a, 1), (b, -1)), offset)


def row(form: Form, equal: bool = False) -> Formula:
    """`form >= 0` or `form == 0`, in lowest terms."""
    terms, offset = form
    if not terms:
        return () if offset == 0 or (offset > 0 and not equal) else NEVER
    common = math.gcd(*[coef for _, coef in terms])
    if equal and offset % common:
        return NEVER
    if equal and terms[0][1] < 0:
        common = -common
    if common != 1:
        terms = tuple([(name, coef // common) for name, coef in terms])
    return (Row(terms, offset // common, equal),)


@bounded_cache(4096)
def equal(a: Form, b: Form) -> Formula:
    return row(minus(a, b), equal=True)


def nonnegative(form: Form, forks: int = 4) -> Formula:
    """`form >= 0`, without the defined variables that plain rows can replace."""
    for name, coef in form.terms:
        if type(name) is Defined:
            rest = combine(((form, 1), (variable(name), -coef)))
            if name.op == "/" and abs(coef) == 1:
                dividend, (_, divisor) = name.operands
                slack = divisor - 1 if coef < 0 else 0
                return nonnegative(combine(((dividend, coef), (rest, divisor)), slack), forks)
            if name.op == ("min" if coef > 0 else "max") and forks:
                a, b = (combine(((rest, 1), (operand, coef))) for operand in name.operands)
                return nonnegative(a, forks - 1) + nonnegative(b, forks - 1)
    return row(form)


def less(a: Form, b: Form) -> Formula:
    return nonnegative(minus(b, a, -1))


@bounded_cache(4096)
def within(form: Form, start: Form, stop: Form) -> Formula:
    return nonnegative(minus(form, start)) + less(form, stop)


def either(options: Iterable[Formula]) -> Formula:
    kept = tuple(dict.fromkeys(option for option in options if NEVER[0] not in option))
    if () in kept:
        return ()
    return kept[0] if len(kept) == 1 else (Either(kept),)


@bounded_cache(4096)
def negation(clause: Clause) -> Formula:
    if isinstance(clause, Either):
        return tuple(item for option in clause.options for item in negate(option))
    terms, offset, is_equality = clause
    below = (Row(tuple([(name, -coef) for name, coef in terms]), -offset - 1, False),)
    return either([below, (Row(terms, offset - 1, False),)]) if is_equality else below


def negate(formula: Formula) -> Formula:
    return either(map(negation, formula))


def satisfied(clause: Clause, model: Model) -> bool:
    if isinstance(clause, Either):
        return any(all(satisfied(item, model) for item in option) for option in clause.options)
    value = Form(clause.terms, clause.offset).at(model)
    return value == 0 if clause.equal else value >= 0


@bounded_cache(16384)
def names_in(clause: Clause) -> frozenset[str]:
    if isinstance(clause, Row):
        return frozenset([name for name, _ in clause.terms])
    return frozenset().union(*[names_in(item) for option in clause.options for item in option])


def with_definitions(formula: Formula, level: str) -> Formula:
    """The formula with the definitions of its `Defined` variables of `level` and above."""
    clauses, seen = list(dict.fromkeys(formula)), set(formula)
    for clause in clauses:
        defined = [name for name in names_in(clause) if type(name) is Defined and name[0] >= level]
        for name in sorted(defined):  # the order decides the work, so it must not be by hash
            clauses += [rule for rule in name.definition if rule not in seen]
            seen.update(name.definition)
    return tuple(clauses)


def _define(op: str, operands: tuple[Form, ...], condition: Formula = ()) -> Defined:
    used = [name for form in operands for name, _ in form.terms]
    used += [name for clause in condition for name in names_in(clause)]
    texts = [
        "".join(f"{coef}*{name}+" for name, coef in form.terms) + str(form.offset)
        for form in operands
    ]
    level = max(used, default=SIZE)[0]
    name = Defined(f"{level}{op}({','.join(texts)}{condition or ''})")
    name.op, name.operands, name.condition = op, operands, condition
    return name


@bounded_cache(4096)
def quotient(dividend: Form, divisor: int) -> Form:
    """Division by a positive constant, rounded down."""
    terms, offset = dividend
    whole = tuple((name, coef // divisor) for name, coef in terms if coef % divisor == 0)
    rest = Form(tuple(term for term in terms if term[1] % divisor), offset % divisor)
    if not rest.terms:
        return Form(whole, offset // divisor)
    name = _define("/", (rest, Form((), divisor)))
    remainder = combine(((rest, 1), (variable(name), -divisor)))
    name.definition = row(remainder) + row(minus(Form((), divisor - 1), remainder))
    return combine(((Form(whole, offset // divisor), 1), (variable(name), 1)))


@bounded_cache(4096)
def _remainder(dividend: Form, divisor: int) -> Form:
    if all(name[0] != SECOND for name, coef in dividend.terms if coef % divisor):
        return combine(((dividend, 1), (quotient(dividend, divisor), -divisor)))
    match dividend:
        # The same variable as for x / (a * b), which is how `arith` writes x / a / b.
        case Form(((Defined(op="/") as inner, 1),), 0):
            whole = quotient(inner.operands[0], inner.operands[1].offset * divisor)
        case _:
            whole = quotient(dividend, divisor)
    value = combine(((dividend, 1), (whole, -divisor)))
    name = _define("%", (dividend, Form((), divisor)))  # a name lets `project` undo a fusion
    name.definition = equal(variable(name), value)
    name.definition += within(variable(name), Form(()), Form((), divisor))
    return variable(name)


def _extreme(op: str, a: Form, b: Form) -> Form:
    name = _define(op, (a, b))
    sign = 1 if op == "min" else -1
    gaps = [row(combine(((form, sign), (variable(name), -sign)))) for form in (a, b)]
    reached = [row(combine(((form, -sign), (variable(name), sign)))) for form in (a, b)]
    name.definition = gaps[0] + gaps[1] + either(reached)
    return variable(name)


def _selection(condition: Formula, a: Form, b: Form) -> Form:
    name = _define("?", (a, b), condition)
    value = variable(name)
    name.definition = either([condition + equal(value, a), negate(condition) + equal(value, b)])
    return value


def form_of(index: Expr, scope: Scope) -> Form:
    """An index as a form. What is not affine but holds only sizes counts as one more size."""
    match index:
        case Var():
            return Form(((scope.get(index) or named(SIZE, index), 1),))
        case Const(value) if index.dtype is INDEX:
            return Form((), value)
        case Affine(atoms, coefs, offset):
            forms = [form_of(atom, scope) for atom in atoms]
            return combine(zip(forms, coefs, strict=True), offset)
        case Binary("/" | "%" as op, left, Const(divisor)) if index.dtype is INDEX and divisor > 0:
            return (quotient if op == "/" else _remainder)(form_of(left, scope), divisor)
        case Binary("min" | "max" as op, left, right) if index.dtype is INDEX:
            return _extreme(op, form_of(left, scope), form_of(right, scope))
        case Select(condition, then, otherwise) if index.dtype is INDEX:
            test = formula_of(condition, scope)
            return _selection(test, form_of(then, scope), form_of(otherwise, scope))
        case Binary("*" | "/" | "%" as op, left, right) if index.variables.isdisjoint(scope):
            name = _define(OPAQUE + op, (form_of(left, scope), form_of(right, scope)))
            name.definition = ()
            return variable(name)
    raise NotAffine(index)


def formula_of(condition: Expr, scope: Scope, truth: bool = True, loose: bool = False) -> Formula:
    """Where `condition` is `truth`. If `loose`, a test that is not affine may go either way."""

    def part(inner: Expr, value: bool) -> Formula:
        return formula_of(inner, scope, value, loose)

    match condition:
        case Const(value):
            return () if bool(value) == truth else NEVER
        case Unary("!", inner):
            return part(inner, not truth)
        case Binary("&&" | "||" as op, left, right):
            a, b = part(left, truth), part(right, truth)
            return a + b if (op == "&&") == truth else either([a, b])
        case Select(test, then, otherwise):
            taken = part(test, True) + part(then, truth)
            return either([taken, part(test, False) + part(otherwise, truth)])
        case Compare("==" | "!=" as op, left, right) if left.dtype is BOOL:
            same = (op == "==") == truth
            return either(part(left, value) + part(right, value == same) for value in (True, False))
        case Compare(">=" | "==" | "!=" as op, left, right) if left.dtype is INDEX:
            try:
                a_form, b_form = form_of(left, scope), form_of(right, scope)
            except NotAffine:
                if loose:
                    return ()
                raise
            if op == ">=":
                return nonnegative(minus(a_form, b_form)) if truth else less(a_form, b_form)
            if (op == "==") == truth:
                return equal(a_form, b_form)
            return either([less(a_form, b_form), less(b_form, a_form)])
    if loose:
        return ()
    raise NotAffine(condition)


def all_hold(conditions: Iterable[Expr], scope: Scope, loose: bool = False) -> Formula:
    return tuple(item for test in conditions for item in formula_of(test, scope, True, loose))


def subscripts_of(
    indices: Iterable[Expr], shape: Iterable[Expr], scope: Scope, level: str, clip: bool
) -> tuple[tuple[Form, ...], Formula]:
    """Subscripts, and what is known of them. One that is not affine becomes a variable of `level`.

    A subscript is confined to its dimension if it is `Checked` or not affine, or if `clip`.
    """
    forms: list[Form] = []
    known: Formula = ()
    for dim, (index, extent) in enumerate(zip(indices, shape, strict=True)):
        stops = [extent] if clip else []
        while isinstance(index, Checked):
            stops += [extent, index.extent]
            index = index.index
        try:
            forms.append(form_of(index, scope))
        except NotAffine:
            forms.append(variable(f"{level}unknown{dim}"))
            stops.append(extent)
        for stop in dict.fromkeys(stops):
            with suppress(NotAffine):
                known += within(forms[-1], Form(()), form_of(stop, scope))
    return tuple(forms), known

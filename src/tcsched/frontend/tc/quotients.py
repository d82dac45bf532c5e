"""Refuses an integer `/` of literals, sizes and indices whose result becomes a float unasked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tcsched.expr import arith
from tcsched.expr.types import BOOL, INDEX
from tcsched.frontend.builder.quotients import advice
from tcsched.frontend.tc.model import Statement, Tensor
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.terms import Term
from tcsched.frontend.tc.values import Builder, Sizes

_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "%": 2}
_SHOWN = 40  # characters of an operand


def check_quotients(statements: Sequence[Statement], tensors: Mapping[str, Tensor]) -> None:
    held: dict[str, Term] = {}  # the tensors that hold such a quotient, and no data
    for statement in statements:
        found = _quotient_in(statement.right, held)
        if found is None or statement.operator in ("argmin", "argmax"):
            continue
        if tensors[statement.target].dtype.is_float:
            raise _refusal(found)
        if all(term.value in held for term in statement.right.walk() if term.op == "read"):
            held[statement.target] = found


def _quotient_in(term: Term, held: Mapping[str, Term]) -> Term | None:
    """A division whose rounding goes into this integer. Subscripts are not looked at."""
    if term.op == "read":
        return held.get(term.value)
    found = None
    for arg in term.args:
        inner = _quotient_in(arg, held)
        found = found or inner
    if (term.op == "cast" and not term.value) or term.dtype is BOOL:
        return None
    if found and term.dtype.is_float:
        raise _refusal(found)
    if not found and term.is_plain_division and not term.reads and not _comes_out_even(term):
        return term
    return found


def _comes_out_even(division: Term) -> bool:
    if any(term.op != "literal" for term in division.walk() if not term.args):
        return False
    builder = Builder(Sizes(), "")
    dividend, divisor = (arith.constant(builder.value(arg, INDEX)) for arg in division.args)
    return dividend is not None and bool(divisor) and not dividend % (divisor or 1)


def _refusal(division: Term) -> Diagnostic:
    dividend, divisor = _spelt(division.args[0], 2), _spelt(division.args[1], 3)
    if not dividend or not divisor or max(len(dividend), len(divisor)) > _SHOWN:
        dividend, divisor = "a", "b"
    if "/" in dividend or "%" in dividend:
        dividend = f"({dividend})"  # or a float before it would change those operators too
    return Diagnostic(advice(dividend, divisor), division.at)


def _spelt(term: Term, least: int) -> str:
    """Simple arithmetic as text that binds at least this tightly, and anything else as ''."""
    if term.op in ("literal", "index", "size", "scalar"):
        return str(term.value)
    if term.op == "extent":
        return "{}.{}".format(*term.value)
    if term.op == "neg":
        return (inner := _spelt(term.args[0], 3)) and f"-{inner}"
    if term.op not in _BINDING:
        return ""
    own = _BINDING[term.op]
    op = "//" if term.op == "/" and not term.is_plain_division else term.op
    left, right = _spelt(term.args[0], own), _spelt(term.args[1], own + 1)
    text = left and right and f"{left} {op} {right}"
    return text and (f"({text})" if own < least else text)

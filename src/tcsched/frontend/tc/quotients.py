"""TC's part in refusing an integer `/` that becomes a float: its value, its place and its text."""

from __future__ import annotations

from functools import partial

from tcsched.expr import arith
from tcsched.expr.types import INDEX
from tcsched.frontend import typecheck
from tcsched.frontend.tc import limits
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.terms import Term
from tcsched.frontend.tc.values import ExprBuilder, Sizes

_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "%": 2}
_SHOWN = 40  # characters of an operand


def noted(term: Term) -> Term:
    """A new term, whose type says if it is a quotient. One that is too deep is refused anyway."""
    if term.is_plain_division and term.depth <= limits.DEPTH:
        term.type = typecheck.divided(term.type, term, partial(_comes_out_even, term))
    return term


def _comes_out_even(division: Term) -> bool:
    if any(term.op != "literal" for term in division.walk() if not term.args):
        return False
    builder = ExprBuilder(Sizes(), "")
    dividend, divisor = (arith.constant(builder.value(arg, INDEX)) for arg in division.args)
    return dividend is not None and bool(divisor) and not dividend % (divisor or 1)


def refusal(division: Term) -> Diagnostic:
    dividend, divisor = _spelt(division.args[0], 2), _spelt(division.args[1], 3)
    if not dividend or not divisor or max(len(dividend), len(divisor)) > _SHOWN:
        dividend, divisor = "a", "b"
    if "/" in dividend or "%" in dividend:
        dividend = f"({dividend})"  # or a float before it would change those operators too
    return Diagnostic(typecheck.division_advice(dividend, divisor), division.at)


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

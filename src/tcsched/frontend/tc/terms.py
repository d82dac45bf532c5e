"""Typed expressions whose sizes have no values yet, and TC's typing rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tcsched.expr.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    INT64,
    DType,
    arithmetic_type,
    promote,
)
from tcsched.frontend.tc import limits
from tcsched.frontend.tc.source import Diagnostic

_NONE: frozenset[str] = frozenset()
_FAMILY = {"+": "+", "-": "+", "*": "*", "&&": "&&", "||": "||"}
_SHALLOW = 64  # up to this depth a chain keeps the grouping that it was written with


@dataclass(slots=True, eq=False)
class Term:
    """An operator with its `args`, or one of these with a `value`:

    literal (a number); index, size and scalar (a name); extent (tensor, dimension); read (the
    tensor); call (the builtin). A comparison's `value` is the type in which its operands meet.
    A cast has a `value` only if it stands for a builtin that changes nothing.
    """

    op: str
    at: int
    dtype: DType
    args: tuple[Term, ...] = ()
    value: Any = None
    exact: bool = False  # computed as an INDEX; `dtype` only counts when it meets a tensor
    weak: bool = False  # a float that takes the width of what is beside it
    number: int | float | None = None  # the literal that it counts as in promotion
    reads: bool = False
    is_plain_division: bool = False  # an integer `/` that was not written `//`
    indices: frozenset[str] = _NONE  # those outside reads
    scalars: frozenset[str] = _NONE
    # Upper bounds on the IR that it becomes, where products of indices are multiplied out.
    depth: int = 1
    size: int = 1
    addends: int = 1

    @property
    def static(self) -> bool:
        """Whether it is made of sizes and literals alone."""
        return not self.reads and not self.indices

    def walk(self) -> Iterator[Term]:
        """Every term inside this one, in the order of the text."""
        stack = [self]
        while stack:
            term = stack.pop()
            yield term
            stack += reversed(term.args)


def literal(value: int | float, at: int, real: DType = FLOAT32) -> Term:
    """`real` is the type of the def's floats, where nothing else gives them one."""
    if isinstance(value, float):
        return Term("literal", at, real, value=value, weak=True, number=value)
    for dtype in (INT32, INT64, DType.UINT64):
        if dtype.holds(value):
            return Term("literal", at, dtype, value=value, exact=dtype.kind == "i", number=value)
    raise Diagnostic("this integer does not fit in 64 bits", at)


def index(name: str, at: int) -> Term:
    return Term("index", at, INT32, value=name, exact=True, indices=frozenset([name]))


def size(op: str, value: Any, at: int) -> Term:
    return Term(op, at, INT32, value=value, exact=True)


def scalar(name: str, dtype: DType, at: int) -> Term:
    exact = dtype is not DType.UINT64  # an INDEX does not hold every uint64
    return Term("scalar", at, dtype, value=name, exact=exact, scalars=frozenset([name]), depth=2)


def _make(
    op: str,
    at: int,
    dtype: DType,
    args: Sequence[Term],
    value: Any = None,
    *,
    exact: bool = False,
    weak: bool = False,
) -> Term:
    term = Term(op, at, dtype, tuple(args), value, exact, weak)
    for arg in args:
        term.reads |= arg.reads
        term.indices |= arg.indices
        term.scalars |= arg.scalars
        converted = arg.dtype is not dtype or arg.exact is not exact
        term.depth = max(term.depth, arg.depth + 1 + converted)
        term.size += arg.size
    if exact and (term.indices or term.scalars or op in ("abs", "min", "max")):  # sizes may vary
        _allow_for_canonical_form(term)
    limits.enforce(term.size, limits.STATEMENT_SIZE, "operations in one expression", at)
    return term


def _allow_for_canonical_form(term: Term) -> None:
    a, b = term.args[0], term.args[-1]
    both_vary = all(arg.indices or arg.scalars for arg in (a, b))
    if term.op in ("+", "-", "neg", "/", "%"):
        term.addends = sum(arg.addends for arg in term.args)
    if term.op == "*":
        term.addends = a.addends * b.addends
        if both_vary:
            term.size = a.size * b.addends + b.size * a.addends + 1
    if term.op == "abs":
        term.size *= 2
    if term.op in ("min", "max"):
        both_vary = a.number is None and b.number is None
    if term.op in ("*", "min", "max") and both_vary:
        term.depth = a.depth + b.depth  # the operands of both sides are sorted into one chain
    elif term.op in ("/", "%", "abs"):
        term.depth += 1


def read(tensor: str, dtype: DType, subscripts: Sequence[Term], at: int) -> Term:
    for subscript in subscripts:
        require_integer(subscript, f"subscript of {tensor!r}")
    term = _make("read", at, dtype.widened, subscripts, tensor)
    term.reads, term.indices = True, _NONE
    term.depth = 3 + max((arg.depth for arg in subscripts), default=0)  # Load, Checked and Cast
    return term


def require_integer(term: Term, what: str) -> None:
    if not term.dtype.is_integer:
        raise Diagnostic(f"{what} must be an integer, not {term.dtype}", term.at)


def _require_bool(term: Term) -> None:
    if term.dtype is not BOOL:
        raise Diagnostic(f"condition must be bool, not {term.dtype}", term.at)


def _are_exact(args: Sequence[Term]) -> bool:
    """Whether an operation on these is exact. What an explicit cast gives wraps instead."""
    if any(arg.reads or arg.dtype.is_float for arg in args):
        return False
    has_index = any(arg.indices for arg in args)
    return all(arg.exact or arg.dtype is BOOL or (has_index and arg.static) for arg in args)


def _meet(args: Sequence[Term], at: int, *, arithmetic: bool) -> tuple[DType, bool, bool]:
    """The type in which the operands meet, whether it is exact, and whether it is weak."""
    floats = [arg for arg in args if arg.dtype.is_float]
    if floats:
        firm = [arg for arg in floats if not arg.weak]
        dtype = max((arg.dtype for arg in firm or floats), key=lambda dtype: dtype.bits)
        # A weak double can only be narrowed, by the result of a cast, so data may go into it.
        is_free = dtype is FLOAT64 or all(arg.dtype.is_float or not arg.reads for arg in args)
        return dtype, False, is_free and not firm
    types = [arithmetic_type(arg.dtype) if arithmetic else arg.dtype for arg in args]
    for mine, other in ((0, -1), (-1, 0)):
        number, beside = args[mine].number, types[other]
        if number is not None and beside.kind == "u" and beside.bits >= 32:
            types[mine] = beside if beside.holds(int(number)) else types[mine]
    common = promote(types[0], types[-1])
    exact = common is not BOOL and _are_exact(args)
    if common is None and not exact:
        raise Diagnostic(f"{types[0]} and {types[-1]} have no common type; add a cast", at)
    return common or INT64, exact, False


def binary(op: str, left: Term, right: Term, at: int) -> Term:
    args = (left, right)
    if op in ("&&", "||"):
        _require_bool(left)
        _require_bool(right)
        return _make(op, at, BOOL, args)
    dtype, exact, weak = _meet(args, at, arithmetic=op in ("+", "-", "*", "/", "//", "%"))
    if op in ("<", "<=", ">", ">=", "==", "!="):
        return _make(op, at, BOOL, args, INDEX if exact else dtype)
    term = _make("/" if op == "//" else op, at, dtype, args, exact=exact, weak=weak)
    if op == "//" and dtype.is_float:
        return _make("call", at, dtype, [term], "floor", weak=weak)
    term.is_plain_division = op == "/" and not dtype.is_float
    return term


def negate(arg: Term, at: int) -> Term:
    if arg.op == "literal":
        return literal(-arg.value, at, arg.dtype)
    dtype, exact, weak = _meet([arg], at, arithmetic=True)
    return _make("neg", at, dtype, [arg], exact=exact, weak=weak)


def invert(arg: Term, at: int) -> Term:
    _require_bool(arg)
    return _make("!", at, BOOL, [arg])


def absolute(arg: Term, at: int) -> Term:
    if arg.dtype.kind in "bu" and not arg.exact:
        return _make("cast", at, arg.dtype, [arg], "abs")
    return _make("abs", at, arg.dtype, [arg], exact=arg.exact, weak=arg.weak)


def select(condition: Term, then: Term, otherwise: Term, at: int) -> Term:
    _require_bool(condition)
    dtype, exact, weak = _meet((then, otherwise), at, arithmetic=False)
    args = (condition, then, otherwise)
    return _make("?", at, dtype, args, exact=exact and not condition.reads, weak=weak)


def cast(dtype: DType, arg: Term, at: int) -> Term:
    if dtype is BOOL and arg.dtype is not BOOL:
        return binary("!=", arg, literal(0, at), at)
    rounded = _make("cast", at, dtype, [arg])
    return _make("cast", at, FLOAT32, [rounded]) if dtype.is_short_float else rounded


def call(name: str, args: Sequence[Term], at: int, real: DType) -> Term:
    dtype, _, weak = _meet([*args, literal(0.0, at, real)], at, arithmetic=False)
    if name == "fdivide":
        return _make("/", at, dtype, args, weak=weak)
    return _make("call", at, dtype, args, name, weak=weak)


def balance(term: Term) -> Term:
    """A deep chain of one associative operator as a shallow tree. The order of operands stays."""
    family = _FAMILY.get(term.op)
    if family is None or term.depth <= _SHALLOW:
        return term
    kind = (family, term.dtype, term.exact, term.weak)
    steps, rest = [], term
    while (_FAMILY.get(rest.op), rest.dtype, rest.exact, rest.weak) == kind:
        steps.append((rest.op, rest.args[1]))
        rest = rest.args[0]

    def join(part: list[tuple[str, Term]]) -> Term:
        """The operands joined, with signs relative to that of the first."""
        if len(part) == 1:
            return part[0][1]
        half = len(part) // 2
        op = family if part[0][0] == part[half][0] else "-"
        halves = (join(part[:half]), join(part[half:]))
        return _make(op, term.at, term.dtype, halves, exact=term.exact, weak=term.weak)

    return join([(family, rest), *reversed(steps)])

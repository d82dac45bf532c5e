"""Typed expressions whose sizes have no values yet. `typecheck` gives them their types."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tcsched.errors import SourceError
from tcsched.expr.arith import COMPARISONS
from tcsched.expr.types import BOOL, FLOAT32, DType
from tcsched.frontend import typecheck
from tcsched.frontend.tc import limits
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.typecheck import INDEX_TYPE, OperandError, ValueType

_T = TypeVar("_T")
_NONE: frozenset[str] = frozenset()
_FAMILY = {"+": "+", "-": "+", "*": "*", "&&": "&&", "||": "||"}
_SHALLOW = 64  # up to this depth a chain keeps the grouping that it was written with


@dataclass(slots=True, eq=False)
class Term:
    """An operator with its `args`, or one of these with a `value`:

    literal (a number); index, size and scalar (a name); extent (tensor, dimension); read (the
    tensor); call (the builtin). A comparison's `value` is the type in which its operands meet.
    A cast has the `value` "abs" if it stands for `abs` of an unsigned value, which does nothing.
    """

    op: str
    at: int
    type: ValueType
    args: tuple[Term, ...] = ()
    value: Any = None
    is_plain_division: bool = False  # an integer `/` that was not written `//`
    indices: frozenset[str] = _NONE  # those outside reads
    scalars: frozenset[str] = _NONE
    # Upper bounds on the IR that it becomes, where products of indices are multiplied out.
    depth: int = 1
    size: int = 1
    addends: int = 1

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def exact(self) -> bool:
        return self.type.exact

    @property
    def weak(self) -> bool:
        return self.type.weak

    @property
    def reads(self) -> bool:
        return self.type.reads

    @property
    def number(self) -> int | float | None:
        return self.type.number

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


def located(at: int, rule: Callable[..., _T], *args: Any) -> _T:
    """Applies a rule of `typecheck`, and gives its refusal a place."""
    try:
        return rule(*args)
    except SourceError as error:
        raise Diagnostic(str(error), at) from None


def literal(value: int | float, at: int, real: DType = FLOAT32) -> Term:
    """`real` is the type of the def's floats, where nothing else gives them one."""
    return Term("literal", at, located(at, typecheck.literal, value, real), value=value)


def index(name: str, at: int) -> Term:
    return Term("index", at, INDEX_TYPE, value=name, indices=frozenset([name]))


def size(op: str, value: Any, at: int) -> Term:
    return Term(op, at, INDEX_TYPE, value=value)


def scalar(name: str, dtype: DType, at: int) -> Term:
    type = ValueType(dtype, exact=dtype is not DType.UINT64)  # an INDEX does not hold every uint64
    return Term("scalar", at, type, value=name, scalars=frozenset([name]), depth=2)


def _make(op: str, at: int, type: ValueType, args: Sequence[Term], value: Any = None) -> Term:
    term = Term(op, at, type, tuple(args), value)
    for arg in args:
        term.indices |= arg.indices
        term.scalars |= arg.scalars
        converted = arg.type.dtype is not type.dtype or arg.type.exact is not type.exact
        term.depth = max(term.depth, arg.depth + 1 + converted)
        term.size += arg.size
    may_vary = term.indices or term.scalars or op in ("abs", "min", "max")  # sizes may vary too
    if type.exact and may_vary:
        _allow_for_canonical_form(term)
    limits.enforce(term.size, limits.STATEMENT_SIZE, "operations in one expression", at)
    return term


def _allow_for_canonical_form(term: Term) -> None:
    """Raises the term's bounds: index arithmetic grows when `arith` multiplies it out."""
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


def read(tensor: str, type: ValueType, subscripts: Sequence[Term], at: int) -> Term:
    for subscript in subscripts:
        require_integer(subscript, f"subscript of {tensor!r}")
    term = _make("read", at, type, subscripts, tensor)
    term.indices = _NONE
    term.depth = 3 + max((arg.depth for arg in subscripts), default=0)  # Load, Checked and Cast
    return term


def require_integer(term: Term, what: str) -> None:
    located(term.at, typecheck.require_integer, term.type, what)


def _are_exact(args: Sequence[Term]) -> bool:
    """Whether an operation on these is index arithmetic. The result of a cast wraps instead."""
    if any(arg.reads or arg.dtype.is_float for arg in args):
        return False
    has_index = any(arg.indices for arg in args)
    return all(arg.exact or arg.dtype is BOOL or (has_index and arg.static) for arg in args)


def _typed(
    op: str, args: Sequence[Term], at: int, real: DType = FLOAT32
) -> tuple[DType, ValueType]:
    """The type to which the operands are converted, and that of the result."""
    exact = _are_exact(args[1:] if op == "?" else args)
    try:
        return typecheck.operation(op, [arg.type for arg in args], exact=exact, real=real)
    except SourceError as error:
        at = args[error.operand].at if isinstance(error, OperandError) else at
        raise Diagnostic(str(error), at) from None


def binary(op: str, left: Term, right: Term, at: int) -> Term:
    args = (left, right)
    common, type = _typed(op, args, at)
    term = _make("/" if op == "//" else op, at, type, args, common if op in COMPARISONS else None)
    if op == "//" and type.dtype.is_float:
        return _make("call", at, type, [term], "floor")
    term.is_plain_division = op == "/" and not type.dtype.is_float
    return term


def unary(op: str, arg: Term, at: int) -> Term:
    """`op` is "neg", "!" or "abs"."""
    if op == "neg" and arg.op == "literal":
        return literal(-arg.value, at, arg.dtype)
    _, type = _typed(op, [arg], at)
    if op == "abs" and type.dtype.kind in "bu" and not type.exact:
        return _make("cast", at, type, [arg], "abs")
    return _make(op, at, type, [arg])


def select(condition: Term, then: Term, otherwise: Term, at: int) -> Term:
    args = (condition, then, otherwise)
    _, type = _typed("?", args, at)
    return _make("?", at, type._replace(exact=False) if condition.reads else type, args)


def cast(dtype: DType, arg: Term, at: int) -> Term:
    if dtype is BOOL and arg.dtype is not BOOL:
        return binary("!=", arg, literal(0, at), at)
    type = typecheck.cast(dtype, arg.type)
    rounded = _make("cast", at, type._replace(dtype=dtype), [arg])
    return _make("cast", at, type, [rounded]) if dtype.is_short_float else rounded


def call(name: str, args: Sequence[Term], at: int, real: DType) -> Term:
    _, type = _typed("call", args, at, real)
    return _make("/", at, type, args) if name == "fdivide" else _make("call", at, type, args, name)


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
        reads = halves[0].reads or halves[1].reads
        return _make(op, term.at, term.type._replace(reads=reads), halves)

    return join([(family, rest), *reversed(steps)])

"""The expressions that the builder's users hold: IR nodes with a type and Python's operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from operator import index
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tcsched.errors import SourceError
from tcsched.expr import arith
from tcsched.expr.builtins import BUILTINS
from tcsched.expr.limits import MAX_DEPTH
from tcsched.expr.nodes import Call, Const, Expr, Node, Var, as_index
from tcsched.expr.traverse import excess
from tcsched.expr.types import BOOL, FLOAT32, FLOAT64, INDEX, DType, as_dtype
from tcsched.frontend import casts, typecheck
from tcsched.frontend.typecheck import ValueType

MAX_PRODUCT = 2000  # terms of a product of indices, which is multiplied out

# Whether the function of a `Compute` or `Reduce` is running. There `==` builds a comparison.
IN_BODY = ContextVar("IN_BODY", default=False)


class Handle:
    """What a user holds in place of an IR node. It prints, hashes and compares as `node` does."""

    node: Node

    def __eq__(self, other: object) -> bool:
        return self.node == other.node if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.node)

    def __str__(self) -> str:
        return str(self.node)

    def __repr__(self) -> str:
        return repr(self.node)


def _operator(op: str, *, swapped: bool = False) -> Callable[[ExprHandle, Any], ExprHandle]:
    return lambda a, b: operate(op, b, a) if swapped else operate(op, a, b)


def _equality(op: str) -> Callable[[ExprHandle, Any], Any]:
    def method(a: ExprHandle, b: Any) -> Any:
        if IN_BODY.get() and isinstance(b, ExprHandle | int | float | np.generic | np.ndarray):
            return operate(op, a, b)
        return (a.node == b.node) == (op == "==") if isinstance(b, Handle) else NotImplemented

    return method


class ExprHandle(Handle):
    """A value in a formula.

    A float made only of Python numbers and integers also has its formula `in_doubles`, which
    replaces it beside a double: there `i * 0.1` must not round 0.1 to 32 bits.
    """

    node: Expr

    def __init__(self, node: Expr, type: ValueType, in_doubles: Expr | None = None) -> None:
        self.node, self.type, self.in_doubles = node, type, in_doubles

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def converted(self, dtype: DType) -> Expr:
        if dtype is FLOAT64 and self.in_doubles is not None:
            return self.in_doubles
        if casts.is_narrowing(dtype, self.node):
            return casts.Narrowing(dtype, self.node)
        return arith.cast(dtype, self.node)

    __array_ufunc__ = None  # so that `np.float32(2) * x` comes to `__rmul__`
    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)
    __and__, __rand__ = _operator("&&"), _operator("&&", swapped=True)
    __or__, __ror__ = _operator("||"), _operator("||", swapped=True)
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__, __ne__, __hash__ = _equality("=="), _equality("!="), Handle.__hash__

    def __pow__(self, exponent: Any) -> ExprHandle:
        is_square = isinstance(exponent, int | float | np.number) and exponent == 2
        return self * self if is_square else call("pow", self, exponent)

    def __rpow__(self, base: Any) -> ExprHandle:
        return call("pow", base, self)

    def __pos__(self) -> ExprHandle:
        return self

    def __neg__(self) -> ExprHandle:
        return operate("neg", self)

    def __abs__(self) -> ExprHandle:
        return operate("abs", self)

    def __invert__(self) -> ExprHandle:
        return operate("!", self)

    def __bool__(self) -> bool:
        if isinstance(self.node, Const) and self.dtype is BOOL:
            return bool(self.node.value)  # as from `shape[0] == 3`, or from a look-up by `i + 1`
        raise SourceError(
            f"'{self}' has no truth value until the kernel runs; use tc.where, tc.minimum, "
            "tc.maximum, & and | in place of if, min, max, and, or"
        )

    def __int__(self) -> int:
        return int(self.node)

    def __float__(self) -> float:
        if not isinstance(self.node, Const):
            raise SourceError(f"'{self}' has no value until the kernel runs; use tc.math, tc.cast")
        return float(self.node.value)


class FormulaHandle(ExprHandle):
    """Neither a constant nor a variable. As their base, Python would turn `x < i` into `i > x`."""


class ConstHandle(ExprHandle):
    """Only a constant has `__index__`, since NumPy takes whatever has it for an integer."""

    node: Const

    def __index__(self) -> int:
        return index(self.node.value)


class VarHandle(ExprHandle):
    """A symbolic size or a loop variable. Two with one name are the same variable."""

    node: Var

    def __new__(cls, name: str) -> VarHandle:
        if not isinstance(name, str):
            raise SourceError(f"the name of a Var must be a str, not {type(name).__name__}")
        if (known := _VARIABLES.get(name)) is not None:
            return known
        made = super().__new__(cls)
        ExprHandle.__init__(made, Var(name), typecheck.INDEX_TYPE)
        return _VARIABLES.setdefault(name, made)

    def __init__(self, name: str) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return VarHandle, (self.name,)

    @property
    def name(self) -> str:
        return self.node.name


_VARIABLES = WeakValueDictionary[str, VarHandle]()


def expression(
    node: Expr, type: ValueType | None = None, in_doubles: Expr | None = None
) -> ExprHandle:
    """The handle of a node. Without a `type`, all that is known of it is its element type."""
    if type is None:
        is_index, is_data = node.dtype is INDEX, not isinstance(node, Const)
        type = typecheck.INDEX_TYPE if is_index else ValueType(node.dtype.widened, reads=is_data)
    if isinstance(node, Var) and type == typecheck.INDEX_TYPE:
        return VarHandle(node.name)
    return (ConstHandle if isinstance(node, Const) else FormulaHandle)(node, type, in_doubles)


def operand(value: Any, *, beside_float: bool = False) -> ExprHandle:
    """An expression or a number as an expression. A Python number is a literal."""
    if isinstance(value, ExprHandle):
        if problem := excess(value.node):  # the constructors recurse on it
            raise SourceError(f"the expression {problem}")
        return value
    if isinstance(value, np.generic):
        return expression(arith.const(value.item(), as_dtype(value.dtype).widened))
    if isinstance(value, bool):
        raise SourceError(
            f"got the Python bool {value}. Outside the function of a Compute or Reduce, == and != "
            "compare expressions as objects, so use tc.equal and tc.not_equal; "
            f"for a constant, write np.{value}_"
        )
    if not isinstance(value, int | float):
        hint = "; give it subscripts" if hasattr(value, "name") and hasattr(value, "shape") else ""
        raise SourceError(f"expected a number or an expression, not {type(value).__name__}{hint}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise SourceError(f"an integer of {value.bit_length()} bits does not fit in any type")
    if isinstance(value, float) or (beside_float and value.bit_length() > 63):
        narrow, wide = arith.const(value, FLOAT32), arith.const(value, FLOAT64)
        return expression(narrow, typecheck.literal(float(value)), wide)
    literal = typecheck.literal(value)
    return expression(arith.const(value, INDEX if literal.exact else literal.dtype), literal)


def subscript(value: Any, what: str) -> Expr:
    """An integer, or an integer expression, as an index."""
    if isinstance(value, ExprHandle):
        typecheck.require_integer(value.type, what)
        return as_index(operand(value).node)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise SourceError(f"{what} must be an integer, not {type(value).__name__}")
    return as_index(value)


def stored(value: Any, tensor: str, dtype: DType | None) -> Expr:
    """The value as a tensor of this type holds it. With no `dtype`, it keeps its own."""
    given = operand(value, beside_float=dtype is not None and dtype.is_float)
    known, dtype = given.type, dtype or given.type.dtype
    if isinstance(given.node, Const) and given.dtype is INDEX:  # such as a constant extent
        known = known._replace(number=given.node.value)
    typecheck.require_storable(known, tensor, dtype)
    if division := typecheck.hidden_division(known, dtype):
        texts = [f"({x})" if " " in str(x) else str(x) for x in division]
        raise SourceError(f"in {tensor!r}, {typecheck.division_advice(*texts)}")
    return given.converted(dtype)


def operate(op: str, *values: Any) -> ExprHandle:
    """An operator, named as in `typecheck.operation`."""
    result = _apply(op, partial(_build, op), values)
    if op != "/":
        return result
    marked = typecheck.divided(result.type, values, partial(_is_even, *values))
    return expression(result.node, marked, result.in_doubles)


def call(builtin: str, *values: Any) -> ExprHandle:
    typecheck.require_arity(builtin, BUILTINS[builtin].arity, len(values))
    return _apply("call", lambda *args: Call(builtin, args), values)


def _apply(op: str, build: Callable[..., Expr], values: Sequence[Any]) -> ExprHandle:
    """Types an operation, and builds it from the converted operands."""
    has_float = any(isinstance(x, float | np.floating) or _is_float(x) for x in values)
    operands = [operand(value, beside_float=has_float) for value in values]
    kept, converted = (operands[:1], operands[1:]) if op == "?" else ([], operands)
    exact = all(x.dtype is INDEX for x in converted)
    common, result = typecheck.operation(op, [x.type for x in operands], exact=exact)

    def built(dtype: DType) -> Expr:
        return build(*[x.node for x in kept], *[x.converted(dtype) for x in converted])

    # TC knows from a def's signature whether its floats are doubles. The builder keeps both.
    adapts = all(x.in_doubles is not None or not x.dtype.is_float for x in converted)
    in_doubles = built(FLOAT64) if adapts and result.dtype is FLOAT32 else None
    return expression(built(common), result, in_doubles)


def _is_float(value: Any) -> bool:
    return isinstance(value, ExprHandle) and value.dtype.is_float


def _build(op: str, *args: Expr) -> Expr:
    match op, args:
        case "?", _:
            return arith.select(*args)
        case _, (value,):
            return arith.unary("-" if op == "neg" else op, value)
        case _ if op in arith.COMPARISONS:
            return arith.compare(op, *args)
        case "//", _:
            quotient = arith.binary("/", *args)
            return Call("floor", (quotient,)) if quotient.dtype.is_float else quotient
        case "*", (a, b) if a.dtype is INDEX:
            _require_small_product(a, b)
    return arith.binary(op, *args)


def _is_even(dividend: Any, divisor: Any) -> bool:
    a, b = (arith.constant(operand(x).node) for x in (dividend, divisor))
    return a is not None and b is not None and b != 0 and a % b == 0


def _require_small_product(a: Expr, b: Expr) -> None:
    terms = len(arith.terms_of(a)[0]) * len(arith.terms_of(b)[0])
    if terms > MAX_PRODUCT or (terms and a.bulk.depth + b.bulk.depth > MAX_DEPTH):
        raise SourceError(
            f"the product of indices has more than {MAX_PRODUCT} terms or {MAX_DEPTH} factors; "
            "cast one of them to int64"
        )

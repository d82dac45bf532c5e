"""Translates typed terms to IR, once the sizes have values.

Sizes fold into constants, a subscript that may be out of bounds gets a check, and index arithmetic
that may leave int64 is made to wrap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tcsched.expr import arith, semantics
from tcsched.expr.arith import Index
from tcsched.expr.builtins import BUILTINS, Trait
from tcsched.expr.intervals import Interval, enclose
from tcsched.expr.nodes import Binary, Buffer, Call, Cast, Compare, Const, Expr, Load, Var
from tcsched.expr.types import BOOL, FLOAT64, INDEX, INT64, DType
from tcsched.frontend import casts
from tcsched.frontend.tc import affine
from tcsched.frontend.tc.affine import Effort
from tcsched.frontend.tc.syntax import Name, Number
from tcsched.frontend.tc.terms import Term

# A product of indices or dynamic sizes is multiplied out only up to this many terms and factors.
_MAX_TERMS, _MAX_DEGREE = 256, 16
# The greatest dynamic size. A product of two such stays exact, as subscripts must.
MAX_DYNAMIC = 2**31 - 1

Ranges = dict[str, tuple[Index, Index]]  # start and stop, in the order of the axes


class UnknownSizeError(Exception):
    """A value is needed that only a call supplies."""


@dataclass(slots=True)
class Sizes:
    """What is known of a call. Before there is one, only the literal extents are.

    A size that varies from call to call is a variable, with its limits in `symbols`. The extents
    and each statement's `ranges` are then formulas, which are right where `conditions` hold.
    """

    values: dict[str, Index] = field(default_factory=dict)
    extents: dict[tuple[str, int], Index] = field(default_factory=dict)
    buffers: dict[str, Buffer] = field(default_factory=dict)
    symbols: dict[Var, Interval] = field(default_factory=dict)
    ranges: list[Ranges] = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)
    effort: Effort = field(default_factory=Effort)

    def of(self, dim: Name | Number) -> Index:
        if isinstance(dim, Number):
            return int(dim.value)
        if dim.text not in self.values:
            raise UnknownSizeError
        return self.values[dim.text]

    def extent(self, tensor: str, dim: int) -> Index:
        if (tensor, dim) not in self.extents:
            raise UnknownSizeError
        return self.extents[tensor, dim]

    def set_shape(self, tensor: str, shape: Sequence[Index]) -> None:
        self.extents.update({(tensor, dim): extent for dim, extent in enumerate(shape)})


class ExprBuilder:
    """Builds the expressions of one stage. Reads need the `box` of all its indices.

    With a box it builds what `widening` will see, and so uses the nodes of `casts`.
    """

    def __init__(self, sizes: Sizes, stage: str, box: dict[Var, Interval] | None = None) -> None:
        self.sizes, self.stage, self.box = sizes, stage, box
        self.shifts: dict[str, Index] = {}  # how far each index is ahead of its variable
        self._built: dict[tuple[Term, DType], Expr] = {}
        self._spans: dict[Expr, Interval] = {}
        self._overflowing: dict[Expr, bool] = {}

    def var(self, index: str) -> Var:
        return Var(f"{self.stage}.{index}")

    def index(self, name: str) -> Expr:
        shift = self.shifts.get(name)
        return self.var(name) if shift is None else arith.add(self.var(name), shift)

    def value(self, term: Term, dtype: DType) -> Expr:
        """The term, converted to `dtype`."""
        if dtype.is_short_float and term.weak:
            return arith.cast(dtype, self.value(term, dtype.widened))
        if term.op == "literal" and (dtype.is_float or not term.weak):
            return arith.const(term.value, dtype)
        own = INDEX if term.exact else dtype if term.weak and dtype is FLOAT64 else term.dtype
        if (term, own) not in self._built:
            self._built[term, own] = self._build(term, own)
        built = self._built[term, own]
        if self.box is not None and casts.is_narrowing(dtype, built):
            return casts.Narrowing(dtype, built)
        return _cast(dtype, built)

    def subscript(self, term: Term, tensor: Buffer, dim: int) -> Expr:
        """The subscript, with a check unless it is affine and in bounds all over the box."""
        assert self.box is not None
        index, extent = self.value(term, INDEX), tensor.shape[dim]
        if affine.is_affine(index):
            ends = affine.extremes(index, self.box, self.sizes.effort, for_proof=True)
            if ends.least >= 0 and ends.greatest < (arith.constant(extent) or 0):
                return index
        return arith.checked(index, extent, tensor.name)

    def _build(self, term: Term, dtype: DType) -> Expr:
        op, args = term.op, term.args
        match op:
            case "literal":
                return arith.const(term.value, dtype)
            case "index":
                return self.index(term.value)
            case "extent":
                return arith.add(self.sizes.extent(*term.value))
            case "size" | "scalar":
                if term.value in self.sizes.buffers and term.value not in self.sizes.values:
                    return arith.cast(dtype, Load(self.sizes.buffers[term.value], ()))
                return arith.cast(dtype, arith.add(self.sizes.of(Name(term.value, term.at))))
            case "read":
                buffer = self.sizes.buffers[term.value]
                indices = [self.subscript(arg, buffer, dim) for dim, arg in enumerate(args)]
                return arith.widen(Load(buffer, tuple(indices)))
            case "cast":
                converted = self.value(args[0], dtype)
                is_written = self.box is not None and not term.value
                return casts.written(converted, args[0].dtype) if is_written else converted
            case "call":
                return _call(term.value, [self.value(arg, dtype) for arg in args])
            case "neg" | "abs" | "!":
                change = partial(arith.unary, "-" if op == "neg" else op)
                return self._apply(change, self.value(args[0], dtype))
            case "?":
                choose = partial(arith.select, self.value(args[0], BOOL))
                return self._apply(choose, self.value(args[1], dtype), self.value(args[2], dtype))
        left = self.value(args[0], term.value or dtype)
        right = self.value(args[1], term.value or dtype)
        if op in arith.COMPARISONS:
            return self._compare(op, left, right)
        if op in ("&&", "||"):
            return arith.binary(op, left, right)
        if op == "*" and dtype is INDEX and _is_large_product(left, right):
            return _wrapped(partial(_binary, op), INT64, (left, right))
        return self._apply(partial(_binary, op), left, right, modular=op in ("+", "-", "*"))

    def _apply(self, make: Callable[..., Expr], *operands: Expr, modular: bool = True) -> Expr:
        """An operation. If an exact one may leave int64, it wraps, on every backend alike.

        A `modular` one gives the same bits whether its operands are signed or not.
        """
        result = make(*operands)
        if result.dtype is not INDEX or not self._overflows(result):
            return result
        is_unsigned = not modular and all(map(self._is_nonnegative, operands))
        return _wrapped(make, DType.UINT64 if is_unsigned else INT64, operands)

    def _compare(self, op: str, left: Expr, right: Expr) -> Expr:
        result = arith.compare(op, left, right)
        if left.dtype is INDEX and isinstance(result, Compare) and self._overflows(result.left):
            # Indices are compared by their difference. A side that overflows alone is a uint64.
            dtype = INT64
            if self._overflows(left) or self._overflows(right):
                dtype = DType.UINT64 if all(map(self._is_nonnegative, (left, right))) else FLOAT64
            return arith.compare(op, _cast(dtype, left), _cast(dtype, right))
        return result

    def _is_nonnegative(self, index: Expr) -> bool:
        return self.box is not None and enclose(index, self.box, self._spans)[0] >= 0

    def _overflows(self, index: Expr) -> bool:
        """Whether an index, or a part of its canonical form, may leave int64."""
        terms, offset = arith.terms_of(index)
        if self.box is None or not terms:
            return not terms and not INT64.holds(offset)
        if index not in self._overflowing:
            numbers = offset, *terms.values(), *enclose(index, self.box, self._spans)
            parts = [x for atom in terms if isinstance(atom, Binary) for x in self._parts(atom)]
            held = INT64.holds(min(numbers)) and INT64.holds(max(numbers))
            self._overflowing[index] = not held or any(map(self._overflows, parts))
        return self._overflowing[index]

    def _parts(self, atom: Binary) -> list[Expr]:
        """If a divisor later turns out to be a negative constant, both operands are negated."""
        parts = [atom.left, atom.right]
        if atom.op in ("/", "%") and not self._is_nonnegative(atom.right):
            parts += [arith.mul(part, -1) for part in parts]
        return parts


# `arith` folds only indices. These fold typed constants too, so that a range may be made of them.


def _binary(op: str, left: Expr, right: Expr) -> Expr:
    if isinstance(left, Const) and isinstance(right, Const):
        return Const(semantics.binary(op, left.dtype)(left.value, right.value), left.dtype)
    return arith.binary(op, left, right)


def _call(name: str, args: Sequence[Expr]) -> Expr:
    numbers, dtype = [arg.value for arg in args if isinstance(arg, Const)], args[0].dtype
    if Trait.FOLDS not in BUILTINS[name].traits or len(numbers) < len(args):
        return Call(name, tuple(args))
    with np.errstate(all="ignore"):
        return Const(semantics.builtin(name, dtype)(*numbers), dtype)


def _cast(dtype: DType, value: Expr) -> Expr:
    if isinstance(value, Const) and value.dtype.is_float and dtype.is_integer:
        return Const(semantics.cast(value.dtype, dtype)(value.value), dtype)
    if value.dtype is BOOL and dtype is INDEX:
        return arith.select(value, arith.ONE, arith.ZERO)
    if isinstance(value, Cast) and value.dtype is INDEX and dtype is not INDEX:
        return arith.cast(dtype, value.value)  # it was only widened
    return arith.cast(dtype, value)


def _wrapped(make: Callable[..., Expr], dtype: DType, operands: Sequence[Expr]) -> Expr:
    return arith.cast(INDEX, make(*[_cast(dtype, operand) for operand in operands]))


def _is_large_product(left: Expr, right: Expr) -> bool:
    (a, _), (b, _) = arith.terms_of(left), arith.terms_of(right)
    if not a or not b:
        return False
    degree = sum(max(len(arith.operands("*", atom)) for atom in atoms) for atoms in (a, b))
    return len(a) * len(b) > _MAX_TERMS or degree > _MAX_DEGREE

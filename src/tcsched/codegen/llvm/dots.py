"""Sums of 2 or 4 products of neighbouring small integers, which some CPUs do in one instruction."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from tcsched.codegen.llvm.ir import Type, Value
from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Expr, Load
from tcsched.expr.patterns import small_integer_factors
from tcsched.expr.stmt import Block, Stmt, Store
from tcsched.expr.types import DType
from tcsched.hardware.cpu import PAIR_SUMS


class Dot(NamedTuple):
    """The first factors of a sum of products that fill 32 bits. An unsigned one comes first."""

    a: Load
    b: Load

    @property
    def terms(self) -> int:
        return 4 // self.a.dtype.size


def add_dot(name: str, total: Value, a: Value, b: Value) -> Value:
    """`a` and `b` hold their small integers in 32-bit lanes, like those of `total`."""
    writer, bits = total.writer, 16 if name in PAIR_SUMS.values() else 8
    small = Type(f"i{bits}", total.type.lanes * 32 // bits)
    factors = [writer.pure(small, f"bitcast {x} to {small}", x) for x in (a, b)]
    if bits == 16:
        return total + writer.call(f"llvm.{name}", total.type, *factors)
    return writer.call(f"llvm.{name}", total.type, total, *factors)


def dot_of(expr: Expr) -> Dot | None:
    """Recognizes `a[i] * b[j] + a[i + 1] * b[j + 1] + ...`."""
    terms: list[Expr] = []
    while isinstance(expr, Binary) and expr.op == "+" and len(terms) < 4:
        terms, expr = [expr.right, *terms], expr.left
    first = small_integer_factors(expr)
    if not first or {x.dtype.size * (len(terms) + 1) for x in first} != {4}:
        return None
    for step, term in enumerate(terms, 1):
        if small_integer_factors(term) != tuple(
            Load(x.buffer, (arith.add(x.indices[0], step),)) for x in first
        ):
            return None
    return Dot(*sorted(first, key=lambda x: x.dtype is not DType.UINT8))


def joined_sums(body: Stmt) -> Stmt:
    """The folds of such products into one element, as one fold."""
    stmts = body.stmts if isinstance(body, Block) else ()
    folds = [x for x in stmts if isinstance(x, Store) and x.reducer == "+"]
    if len(folds) != len(stmts) or len({(x.buffer, x.indices) for x in folds}) != 1:
        return body
    total = reduce(lambda a, b: arith.binary("+", a, b), (x.value for x in folds))
    return Store(folds[0].buffer, folds[0].indices, total, "+") if dot_of(total) else body

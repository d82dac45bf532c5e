"""Finds sums of two products of neighbouring 16-bit integers, which x86 does in one instruction."""

from __future__ import annotations

from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Cast, Expr, Load
from tcsched.expr.stmt import Block, Stmt, Store
from tcsched.expr.types import INT32, DType

PAIR_SUMS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


def _factors(expr: Expr) -> tuple[Load, Load] | None:
    match expr:
        case Binary("*", Cast(wide, Load() as a), Cast(_, Load() as b)) if wide is INT32:
            return (a, b) if a.dtype is b.dtype is DType.INT16 else None
    return None


def pair_factors(expr: Binary) -> tuple[Load, Load] | None:
    """The `a[i]` and `b[j]` of `a[i] * b[j] + a[i + 1] * b[j + 1]`."""
    first = _factors(expr.left) if expr.op == "+" else None
    following = first and tuple(Load(x.buffer, (arith.add(x.indices[0], 1),)) for x in first)
    return first if first and following == _factors(expr.right) else None


def joined_sums(body: Stmt) -> Stmt:
    """Two folds of such products into one element, as one fold."""
    match body:
        case Block((Store(buffer, indices, a, "+"), Store(other, same, b, "+"))):
            total = Binary("+", a, b)
            if (buffer, indices) == (other, same) and pair_factors(total):
                return Store(buffer, indices, total, "+")
    return body

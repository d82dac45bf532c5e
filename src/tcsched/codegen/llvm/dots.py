"""Sums of 2 or 4 products of neighbouring small integers, which some CPUs do in one instruction."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from tcsched.codegen.llvm.ir import Type, Value
from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Cast, Expr, Load
from tcsched.expr.stmt import Block, Stmt, Store
from tcsched.expr.types import INT32, DType
from tcsched.hardware.cpu import Processor

_PAIRS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_INT8, _UINT8 = DType.INT8, DType.UINT8
_ARM = {
    (_INT8, _INT8): ("dotprod", "sdot"),
    (_UINT8, _UINT8): ("dotprod", "udot"),
    (_UINT8, _INT8): ("i8mm", "usdot"),
}


class Dot(NamedTuple):
    """The first factors of a sum of products that fill 32 bits. An unsigned one comes first."""

    a: Load
    b: Load

    @property
    def terms(self) -> int:
        return 4 // self.a.dtype.size


def instruction(a: DType, b: DType, lanes: int, target: Processor) -> str | None:
    """The intrinsic that sums products of these types into so many 32-bit lanes. None saturates."""
    a, b = (b, a) if b is _UINT8 else (a, b)
    if lanes not in _PAIRS or 4 * lanes > target.register_bytes:
        return None
    if a is b is DType.INT16:
        return _PAIRS[lanes] if target.has_pair_sums else None
    if target.is_x86:
        vnni = target.has("avx512vnni") or (target.has("avxvnni") and lanes < 16)
        return f"x86.avx512.vpdpbusd.{32 * lanes}" if vnni and (a, b) == (_UINT8, _INT8) else None
    feature, name = _ARM.get((a, b), ("", ""))
    return f"aarch64.neon.{name}.v4i32.v16i8" if target.has(feature) else None


def add_dot(name: str, total: Value, a: Value, b: Value) -> Value:
    """`a` and `b` hold their small integers in 32-bit lanes, like those of `total`."""
    writer, bits = total.writer, 16 if name in _PAIRS.values() else 8
    small = Type(f"i{bits}", total.type.lanes * 32 // bits)
    factors = [writer.pure(small, f"bitcast {x} to {small}", x) for x in (a, b)]
    if bits == 16:
        return total + writer.call(f"llvm.{name}", total.type, *factors)
    return writer.call(f"llvm.{name}", total.type, total, *factors)


def factors_of(expr: Expr) -> tuple[Load, Load] | None:
    """The reads of `int32(a) * int32(b)`, if both are of narrower integers."""
    match expr:
        case Binary("*", Cast(wide, Load() as a), Cast(_, Load() as b)) if wide is INT32:
            return (a, b) if all(x.dtype.is_integer and x.dtype.size < 4 for x in (a, b)) else None
    return None


def dot_of(expr: Expr) -> Dot | None:
    """Recognizes `a[i] * b[j] + a[i + 1] * b[j + 1] + ...`."""
    terms: list[Expr] = []
    while isinstance(expr, Binary) and expr.op == "+" and len(terms) < 4:
        terms, expr = [expr.right, *terms], expr.left
    first = factors_of(expr)
    if not first or {x.dtype.size * (len(terms) + 1) for x in first} != {4}:
        return None
    for step, term in enumerate(terms, 1):
        if factors_of(term) != tuple(Load(x.buffer, (x.indices[0] + step,)) for x in first):
            return None
    return Dot(*sorted(first, key=lambda x: x.dtype is not _UINT8))


def joined_sums(body: Stmt) -> Stmt:
    """The folds of such products into one element, as one fold."""
    stmts = body.stmts if isinstance(body, Block) else ()
    folds = [x for x in stmts if isinstance(x, Store) and x.reducer == "+"]
    if len(folds) != len(stmts) or len({(x.buffer, x.indices) for x in folds}) != 1:
        return body
    total = reduce(lambda a, b: arith.binary("+", a, b), (x.value for x in folds))
    return Store(folds[0].buffer, folds[0].indices, total, "+") if dot_of(total) else body

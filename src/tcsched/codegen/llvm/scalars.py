"""TC's operators and conversions as LLVM instructions, for any number of lanes."""

from __future__ import annotations

from tcsched.codegen.llvm import short_floats
from tcsched.codegen.llvm.ir import Type, Value, Writer
from tcsched.codegen.llvm.math.pieces import constant
from tcsched.expr.nodes import Const
from tcsched.expr.types import BOOL, INT32, DType
from tcsched.hardware.cpu import Processor

_UNSIGNED = {"<": "ult", "<=": "ule", ">": "ugt", ">=": "uge", "==": "==", "!=": "!="}
_LEAST_BYTES = 16  # of a vector register, on any processor


def scalar_of(dtype: DType) -> str:
    """A 16-bit float is held as its bits: LLVM's own types for it can lead to library calls."""
    if dtype.is_float and not dtype.is_short_float:
        return "float" if dtype.bits == 32 else "double"
    return "i1" if dtype is BOOL else f"i{dtype.bits}"


def literal(writer: Writer, number: Const, lanes: int = 0) -> Value:
    value = number.value
    if number.dtype.is_short_float:
        value = short_floats.bits_of(value, number.dtype)
    return writer.const(value, Type(scalar_of(number.dtype), lanes))


def compare(op: str, a: Value, b: Value, dtype: DType) -> Value:
    return a.compare(_UNSIGNED[op] if dtype.kind in "ub" else op, b)


def operate(op: str, a: Value, b: Value, dtype: DType, target: Processor) -> Value:
    if dtype is BOOL:
        return a | b if op in ("+", "max") else a & b
    if op in ("min", "max"):
        return _extreme(op, a, b, dtype, target)
    if op in "+-*" or (op == "/" and dtype.is_float):
        return a.operate(op, b)
    if dtype.is_float:
        rest = a.instruction("frem", b)
        rest = ((rest < 0.0) ^ (b < 0.0)).select(rest + b, rest)
        zero = a.instruction("frem", b).compare("==", 0.0)
        return zero.select(a.like(0.0).intrinsic("copysign", b), rest)
    return _divide(op, a, b, dtype)


def _divide(op: str, a: Value, b: Value, dtype: DType) -> Value:
    """Rounds down, and never traps: the divisors 0 and -1 are swapped for 1."""
    zero = b.compare("==", 0)
    if dtype.kind == "u":
        return zero.select(0, a.instruction("udiv" if op == "/" else "urem", zero.select(1, b)))
    negating = b.compare("==", -1)
    safe = (zero | negating).select(1, b)
    quotient = a / safe
    rest = a - quotient * safe
    short = rest.compare("!=", 0) & ((rest ^ safe) < 0)
    if op == "%":
        return short.select(rest + safe, rest)
    return zero.select(0, negating.select(0 - a, short.select(quotient - 1, quotient)))


def divide_by(op: str, a: Value, divisor: int, *, signed: bool) -> Value:
    """`/` or `%` by a positive literal, which LLVM multiplies by only if it sees it in place."""
    if not signed:
        return a.instruction("udiv" if op == "/" else "urem", divisor)
    if divisor & (divisor - 1) == 0:
        return a >> divisor.bit_length() - 1 if op == "/" else a & divisor - 1
    sign = a >> a.type.bits - 1  # a negative a rounds down to ~(~a / divisor)
    quotient = (a ^ sign).instruction("udiv", divisor) ^ sign
    return quotient if op == "/" else a - quotient * divisor


def _extreme(op: str, a: Value, b: Value, dtype: DType, target: Processor) -> Value:
    if not dtype.is_float:
        return a.intrinsic(("s" if dtype.kind == "i" else "u") + op, b)
    if not target.is_x86:
        return a.intrinsic(f"{op}imum", b)
    # x86's instruction gives its second operand if either is NaN. So one of the two orders gives
    # the NaN, and OR-ing anything into a NaN leaves a NaN.
    relation = "<" if op == "min" else ">"
    for known, other in ((a, b), (b, a)):
        if (number := constant(known)) is not None and number == number:
            return known.compare(relation, other).select(known, other)
    bits = f"i{dtype.bits}"
    first, second = (x.compare(relation, y).select(x, y) for x, y in ((a, b), (b, a)))
    both = first.convert("bitcast", bits) | second.convert("bitcast", bits)
    return both.convert("bitcast", a.type.scalar)


def add_by_fma(op: str, a: Value, b: Value) -> Value:
    """Port balancing: `a + b` or `a - b` on an idle multiply-add unit, which rounds the same.

    The factor 1 comes from memory, since LLVM would fold one that it could see.
    """
    writer, scalar = a.writer, Type(a.type.scalar)
    name = f"@one.{scalar}"
    writer.declarations[name] = f"{name} = private constant {writer.const(1, scalar)}"
    one = writer.splat(writer.pure(scalar, f"load volatile {scalar}, ptr {name}"), a.type.lanes)
    return (b if op == "+" else -b).intrinsic("fma", one, a)


def absolute(value: Value, dtype: DType) -> Value:
    if dtype.is_float:
        return value.intrinsic("fabs")
    return (value < 0).select(-value, value) if dtype.kind == "i" else value


def cast(value: Value, old: DType, new: DType, target: Processor) -> Value:
    if old.is_short_float:
        return short_floats.widen(value, old, target)
    if new.is_short_float:
        return short_floats.narrow(value, new, target)
    return value if old is new else convert(value, old, new)


def convert(value: Value, old: DType, new: DType) -> Value:
    scalar = scalar_of(new)
    if new is BOOL:
        return value.compare("!=", 0)
    if old.is_float and new.is_float:
        return value.convert("fpext" if new.bits > old.bits else "fptrunc", scalar)
    if new.is_float:
        return value.convert("sitofp" if old.kind == "i" else "uitofp", scalar)
    if old.is_float and (new.bits < 32 or new is INT32):
        # x86 runs the saturating intrinsic lane by lane. A select drops the poison out of range.
        least, greatest = new.limits
        whole = (value >= greatest).select(greatest, value.convert("fptosi", "i32"))
        whole = value.compare("uno", value).select(0, (value <= least).select(least, whole))
        return convert(whole, INT32, new)
    if old.is_float:
        result = value.type.of(scalar)
        name = (
            f"llvm.fpto{'s' if new.kind == 'i' else 'u'}i.sat.{result.suffix}.{value.type.suffix}"
        )
        return value.writer.call(name, result, value)
    if scalar == value.type.scalar:
        return value
    widen = "sext" if old.kind == "i" else "zext"
    return value.convert(widen if new.bits > value.type.bits else "trunc", scalar)


def halved(op: str, vector: Value, lanes: int, dtype: DType, target: Processor) -> Value:
    """Folds a vector's upper half into its lower half until it has `lanes`."""
    while (half := vector.type.lanes // 2) >= lanes:
        low, high = (vector.writer.shuffle(vector, None, range(n, n + half)) for n in (0, half))
        vector = operate(op, low, high, dtype, target)
    return vector


def fold_lanes(op: str, vector: Value, dtype: DType, target: Processor) -> Value:
    """All the lanes, folded into one scalar.

    Where LLVM 22 sees the halves of integer products or differences being added up, it may use a
    dot or absolute-difference instruction, and keep only one lane of its result. So the last
    steps start from a value that it cannot see through.
    """
    if dtype.is_integer:
        vector = _opaque(halved(op, vector, _LEAST_BYTES // dtype.size, dtype, target), target)
    return vector.writer.extract(halved(op, vector, 1, dtype, target), 0)


def _opaque(vector: Value, target: Processor) -> Value:
    """A vector of at most 16 bytes, passed through empty assembly."""
    writer, lanes = vector.writer, vector.type.lanes
    whole = range(_LEAST_BYTES * 8 // vector.type.bits)
    padded = writer.shuffle(vector, None, [lane % lanes for lane in whole])
    register = "x" if target.is_x86 else "w"
    hidden = writer.pure(
        padded.type, f'call {padded.type} asm "", "={register},0"({padded})', padded
    )
    return writer.shuffle(hidden, None, range(lanes))

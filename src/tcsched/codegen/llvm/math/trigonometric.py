"""Sines and cosines."""

from __future__ import annotations

import math
from fractions import Fraction

from tcsched.codegen.llvm.ir import I1, Value
from tcsched.codegen.llvm.math import library
from tcsched.codegen.llvm.math.coefficients import COS, SIN
from tcsched.codegen.llvm.math.pieces import (
    PI,
    bits,
    by_width,
    fabs,
    fitted,
    format_of,
    from_bits,
    madd,
    split,
)
from tcsched.hardware.cpu import Processor


def _quarter_turns(x: Value, per_unit: float, ahead: int) -> tuple[Value, Value]:
    """The integer n nearest to x * per_unit, and a word whose low bits are n + ahead."""
    rounder = format_of(x).rounder + ahead
    rounded = madd(x, per_unit, rounder)
    return rounded - rounder, bits(rounded)


def _sine(r: Value, turns: Value) -> Value:
    """sin(r + turns * pi / 2), for |r| up to a little over pi / 4."""
    z, top = r * r, turns.type.bits - 1
    sine, cosine = r * madd(z, fitted(z, SIN), 1.0), madd(z, fitted(z, COS), 1.0)
    magnitude = ((turns << top) < 0).select(cosine, sine)
    return from_bits(bits(magnitude) ^ ((turns & 2) << top - 1))


def radians(name: str, target: Processor, x: Value) -> Value:
    """sin or cos: three fused steps subtract multiples of pi / 2. C's library takes a huge x."""
    if not target.has_fma:
        return library.call(name, x)
    n, turns = _quarter_turns(x, 2 / math.pi, ahead=name == "cos")
    r, rest = x, PI / 2
    for _ in range(3):
        part, _ = split(rest, format_of(x).fraction_bits + 1)
        r, rest = n.intrinsic("fma", -part, r), rest - Fraction(part)
    result = _sine(r, turns)

    writer, is_huge = x.writer, fabs(x) > by_width(x, 2.0**16, 2.0**30)
    any_huge = is_huge
    if x.type.lanes:
        any_huge = writer.call(f"llvm.vector.reduce.or.{is_huge.type.suffix}", I1, is_huge)
    slot = writer.slot(x.type)
    writer.line(f"store {result}, {slot}, align 4")
    with writer.when(writer.call("llvm.expect.i1", I1, any_huge, writer.const(0, I1))):
        writer.line(f"store {is_huge.select(library.call(name, x), result)}, {slot}, align 4")
    return writer.effect(x.type, f"load {x.type}, {slot}, align 4")


def _half_turns(x: Value, ahead: int) -> Value:
    x = x - (x * 0.5).intrinsic("trunc") * 2.0  # exact, as is the next subtraction
    n, turns = _quarter_turns(x, 2.0, ahead)
    return _sine(madd(n, -0.5, x) * math.pi, turns)


def sinpi(target: Processor, x: Value) -> Value:
    result = _half_turns(x, 0)
    return result.compare("==", 0.0).select(x * 0.0, result)


def cospi(target: Processor, x: Value) -> Value:
    return _half_turns(x, 1) + 0.0  # never -0

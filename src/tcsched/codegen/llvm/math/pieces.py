"""The small steps that the inline functions are made of."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from tcsched.codegen.llvm.ir import Value
from tcsched.hardware.cpu import Processor

T = TypeVar("T")
Emitter = Callable[..., Value]  # takes the target, then the arguments

LN2 = Fraction("0.6931471805599453094172321214581765680755")
LN10 = Fraction("2.3025850929940456840179914546843642076011")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974945")


class Format(NamedTuple):
    """The layout of a float type."""

    integer: str
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, which lands in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


def format_of(x: Value) -> Format:
    return by_width(x, Format("i32", 23, 127), Format("i64", 52, 1023))


def by_width(x: Value, single: T, double: T) -> T:
    return single if x.type.scalar == "float" else double


def bits(x: Value) -> Value:
    return x.convert("bitcast", format_of(x).integer)


def from_bits(pattern: Value) -> Value:
    return pattern.convert("bitcast", "float" if pattern.type.bits == 32 else "double")


def constant(x: Value) -> float | None:
    """The number that `x` is, if it is a literal with the same value in every lane."""
    match = re.fullmatch(r"(?:splat \(\w+ )?0x(\w{16})\)?", x.ref)
    return struct.unpack(">d", bytes.fromhex(match[1]))[0] if match else None


def fabs(x: Value) -> Value:
    return x.intrinsic("fabs")


def madd(a: Value, b: Value | float, c: Value | float) -> Value:
    """a * b + c, fused where the processor can."""
    result = a.intrinsic("fmuladd", b, c)
    return a.writer.in_step(result) if result.type.size > a.writer.pinned_bytes else result


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = madd(total, x, coefficient)
    return total


def fitted(x: Value, table: Mapping[str, Sequence[float]]) -> Value:
    """The polynomial that a table of `coefficients` has for the type of `x`."""
    return polynomial(x, table[x.type.scalar])


def at_most(target: Processor, x: Value, limit: float) -> Value:
    """The lesser of the two in one instruction. NaN stays NaN."""
    return (x > limit).select(limit, x) if target.is_x86 else x.intrinsic("minimum", limit)


def clamp(target: Processor, x: Value, low: float, high: float) -> Value:
    x = (x < low).select(low, x) if target.is_x86 else x.intrinsic("maximum", low)
    return at_most(target, x, high)


def split(number: Fraction, width: int) -> tuple[float, float]:
    """A positive number as its leading `width` bits and the rest."""
    unit = Fraction(2) ** (math.frexp(number)[1] - width)
    head = number // unit * unit
    return float(head), float(number - head)


def steps(x: Value, step: Fraction, shift: int = 0) -> tuple[Value, Value]:
    """The integer n nearest to x / step, and 2 ** (n + shift)."""
    layout = format_of(x)
    rounder = layout.rounder + layout.bias + shift
    rounded = madd(x, float(1 / step), rounder)
    return rounded - rounder, from_bits(bits(rounded) << layout.fraction_bits)


def in_double(function: Emitter) -> Emitter:
    """Lets a function that is written for doubles take floats too."""

    def emit(target: Processor, *args: Value) -> Value:
        if args[0].type.scalar == "double":
            return function(target, *args)
        wide = [arg.convert("fpext", "double") for arg in args]
        return function(target, *wide).convert("fptrunc", "float")

    return emit

"""Padded reads, of the form `condition ? X[i] : constant`, that need no mask.

A condition that is the same in all lanes chooses the address: that of the row, or that of a table
which holds only the constant. One that leaves a fixed run of lanes shortens the load.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tcsched.codegen.llvm import scalars
from tcsched.codegen.llvm.ir import PTR, Value, Writer
from tcsched.codegen.llvm.memory import BufferMemory
from tcsched.codegen.llvm.nodes import LANE
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Cast, Const, Expr, Load, Select
from tcsched.lower.traverse import depends_on_data

ROW = 256  # offsets that share a chosen address
_MAX_STRIDE = 4
_MARGIN = 260 * _MAX_STRIDE  # elements that the longest vector, of 256 bytes, reaches


class PaddedRead(NamedTuple):
    """`read` where `uniform` holds, in the lanes from `first` up to `stop`; elsewhere `fill`."""

    read: Load
    stride: int
    fill: Const
    uniform: Expr
    first: int
    stop: int
    whole: bool  # those are all the lanes


def padded_read(expr: Expr, count: int) -> PaddedRead | None:
    """What `expr` means in `count` lanes, but for the cast that may be around its read."""
    if not isinstance(expr, Select):
        return None
    condition, chosen, fill = expr.condition, expr.then, expr.otherwise
    if isinstance(chosen, Const):
        condition, chosen, fill = arith.unary("!", condition), fill, chosen
    read = chosen.value if isinstance(chosen, Cast) else chosen
    if not isinstance(read, Load) or not isinstance(fill, Const) or read.dtype.kind == "b":
        return None
    stride = coefficient(read.indices[0], LANE)
    if stride is None or abs(stride) > _MAX_STRIDE or (stored := _stored(fill, read)) is None:
        return None
    if any(map(depends_on_data, (condition, *read.indices))):
        return None
    tests = Facts().conjuncts(condition)
    lanes = [test for test in tests if LANE in test.variables]
    slacks = [arith.slack(test) for test in lanes]
    if any(slack is None or arith.terms_of(slack)[0].keys() != {LANE} for slack in slacks):
        return None
    known = Facts(lanes).within(LANE, 0, count)
    first, stop = known.lower(LANE), known.upper(LANE) + 1
    uniform = arith.all_of(test for test in tests if test not in lanes)
    if first >= stop or (lanes and not stride):
        return None
    return PaddedRead(read, stride, stored, uniform, first, stop, stop - first == count)


def is_inside(read: Load, facts: Facts) -> bool:
    """Whether a read of a flat, row-major buffer surely stays inside it."""
    (index,), (size,) = read.indices, read.buffer.shape
    if depends_on_data(index):
        return False
    return bool(facts.lower(index) >= 0 and facts.upper(arith.sub(index, size)) < 0)


def _stored(fill: Const, read: Load) -> Const | None:
    """The element that reads as `fill`."""
    if not read.dtype.is_float and not math.isfinite(fill.value):
        return None
    if read.dtype.is_float and not fill.dtype.is_float:
        return None
    element = arith.const(fill.value, read.dtype)
    return element if arith.const(element.value, fill.dtype) == fill else None


def load_padded(
    memory: BufferMemory, pointer: Value, read: PaddedRead, width: int, near: range
) -> Value:
    """`pointer` is to the element of the first lane that reads."""
    writer, first, count = memory.writer, read.first, read.stop - read.first
    wanted = [read.first <= n < read.stop for n in range(width)]
    if read.stride == 0:
        return memory.load(pointer)
    if read.stride != 1:
        value = memory.strided(pointer, read.stride, count, width, near if read.whole else range(1))
    elif memory.has_masks and not read.whole:
        value = memory.masked_load(memory.at(pointer, -first), writer.vector(wanted, "i1"))
        first = 0
    else:
        value = memory.leading(pointer, count, width)
    order = [n - first if wanted[n] else width for n in range(width)]
    fill = scalars.literal(writer, read.fill, width)
    return value if read.whole else writer.shuffle(value, fill, order)


def table(writer: Writer, fill: Const) -> Value:
    """Where `ROW` elements of `fill` start, with room for a vector before and after them."""
    element, count = scalars.literal(writer, fill), ROW + 2 * _MARGIN
    name = f"@fill.{element.type}.{element.ref}"
    if name not in writer.declarations:
        items = ", ".join([str(element)] * count)
        text = f"{name} = private constant [{count} x {element.type}] [{items}], align 64"
        writer.declarations[name] = text
    return Value(writer, PTR, f"getelementptr ({element.type}, ptr {name}, i64 {_MARGIN})")

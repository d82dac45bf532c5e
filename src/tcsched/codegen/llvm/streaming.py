"""Stores that bypass the caches. They pay only if they fill whole cache lines."""

from __future__ import annotations

from tcsched.codegen.llvm.ir import I64, VOID, Value, Writer
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, Var
from tcsched.hardware.cpu import LINE, Processor

LEAST_BYTES = 16  # of a vector that can be streamed


def phase(buffer: Buffer) -> Var:
    """How many elements past the start of a cache line the buffer begins."""
    return Var(f"#phase.{buffer.name}")


def phase_value(writer: Writer, buffer: Buffer, pointer: Value | None) -> Value:
    """Scratch memory has no pointer yet, and will be aligned."""
    if pointer is None:
        return writer.const(0, I64)
    return (pointer.convert("ptrtoint", "i64") & LINE - 1) / buffer.dtype.size


def to_next_line(buffer: Buffer, index: Expr) -> Expr:
    """The elements from `index` up to the first that starts a cache line."""
    return arith.mod(arith.mul(arith.add(index, phase(buffer)), -1), LINE // buffer.dtype.size)


def store(pointer: Value, value: Value, wanted: Value | None, target: Processor) -> None:
    """A plain store is made instead unless it is `wanted` and aligned, as the instruction needs."""
    writer = value.writer
    align = min(value.type.size, target.vector_bytes)
    fits = (pointer.convert("ptrtoint", "i64") & align - 1).compare("==", 0)
    fits = fits if wanted is None else fits & wanted
    name = writer.fresh("stream")
    writer.line(f"br {fits}, label %{name}, label %{name}.plain")
    for label, rest in (("", f"{align}, !nontemporal !{{i32 1}}"), (".plain", "1")):
        writer.label(name + label)
        writer.line(f"store {value}, {pointer}, align {rest}")
        writer.line(f"br label %{name}.end")
    writer.label(f"{name}.end")


def fence(writer: Writer, target: Processor) -> None:
    """On x86, another thread may see such stores after later ones, such as the pool's signals."""
    if target.is_x86:
        writer.line(writer.call_text("llvm.x86.sse.sfence", VOID))

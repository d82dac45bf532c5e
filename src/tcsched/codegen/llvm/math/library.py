"""Calls of the C library, one lane at a time. glibc, musl and macOS all have these symbols."""

from __future__ import annotations

from tcsched.codegen.llvm.ir import I32, Type, Value


def call(name: str, *args: Value) -> Value:
    writer, (scalar, lanes) = args[0].writer, args[0].type
    symbol = name + "f" * (scalar == "float")
    extra = []
    if name == "lgamma":  # which writes a sign to a global that all threads share
        symbol, extra = f"{symbol}_r", [writer.slot(I32)]
    if not lanes:
        return writer.call(symbol, Type(scalar), *args, *extra)
    results = [
        writer.call(symbol, Type(scalar), *[writer.extract(arg, lane) for arg in args], *extra)
        for lane in range(lanes)
    ]
    return writer.assemble(results, lanes)

"""Port balancing: gives additions to idle multiply-add units, on cores with separate adders.

`a * 1 + b` rounds exactly as `a + b` does.
"""

from __future__ import annotations

from tcsched.codegen.llvm.ir import Type, Value, literal


def multiply_add(op: str, a: Value, b: Value) -> Value:
    """`a + b` or `a - b`. LLVM would fold a 1 that it could see."""
    writer, scalar = a.writer, Type(a.type.scalar)
    name = f"@one.{scalar}"
    writer.declarations[name] = f"{name} = private constant {scalar} {literal(1, scalar.scalar)}"
    one = writer.splat(writer.pure(scalar, f"load volatile {scalar}, ptr {name}"), a.type.lanes)
    return (b if op == "+" else -b).intrinsic("fma", one, a)

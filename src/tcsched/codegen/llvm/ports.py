"""Gives additions to the multiply-add units, on cores whose adders are apart from those.

`a * 1 + b` rounds exactly as `a + b` does.
"""

from __future__ import annotations

from tcsched.codegen.llvm.ir import Type, Value, literal
from tcsched.expr.nodes import Binary, Call, Expr, Load, Unary
from tcsched.hardware.cpu import Processor


def crowding(reducer: str | None, term: Expr, target: Processor) -> list[Binary]:
    """The additions in a term whose fold would leave the multipliers idle.

    From Zen 3 on, two units add and take minima, and two others multiply.
    """
    apart = target.cpu.startswith("znver") and target.cpu not in ("znver1", "znver2")
    adds = reducer in ("+", "min", "max") and term.dtype.is_float
    return (apart and target.has_fma and adds and _additions(term)) or []


def _additions(term: Expr) -> list[Binary] | None:
    """The `+` and `-` of a term, outermost first; None if anything in it needs a multiplier."""
    match term:
        case Binary("+" | "-" | "min" | "max", left, right) | Call("fmin" | "fmax", (left, right)):
            parts = _additions(left), _additions(right)
            if parts[0] is None or parts[1] is None:
                return None
            own = [term] if isinstance(term, Binary) and term.op in "+-" else []
            return own + parts[0] + parts[1]
        case Unary("-" | "abs", operand) | Call("fabs", (operand,)):
            return _additions(operand)
    return [] if isinstance(term, Load) or not term.children() else None


def multiply_add(op: str, a: Value, b: Value) -> Value:
    """`a + b` or `a - b`. LLVM would fold a 1 that it could see."""
    writer, scalar = a.writer, Type(a.type.scalar)
    name = f"@one.{scalar}"
    writer.declarations[name] = f"{name} = private constant {scalar} {literal(1, scalar.scalar)}"
    one = writer.splat(writer.pure(scalar, f"load volatile {scalar}, ptr {name}"), a.type.lanes)
    return (b if op == "+" else -b).intrinsic("fma", one, a)

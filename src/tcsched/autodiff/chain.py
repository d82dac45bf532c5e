"""The chain rule within one expression: from its cotangent to that of each read.

before:  Y(i) = sin(A(i)) * B(i)
after:   A(i) gets dY(i) * B(i) * cos(A(i)), and B(i) gets dY(i) * sin(A(i))
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from tcsched.autodiff.poles import with_limit
from tcsched.autodiff.rules import differentiable_operands, vjp_edges
from tcsched.autodiff.writer import ProgramWriter
from tcsched.autodiff.zeros import Risk, risk_below
from tcsched.expr import arith
from tcsched.expr.arith import TRUE
from tcsched.expr.nodes import Buffer, Expr, Load
from tcsched.expr.traverse import excess, loads

# A cotangent, and the condition under which it may be evaluated. Elsewhere it is zero.
Guarded = tuple[Expr, Expr]


class TooLargeError(Exception):
    """A derivative is past the limits on one statement."""


def within_limits(expr: Expr) -> Expr:
    if problem := excess(expr):
        raise TooLargeError(problem)
    return expr


def varying(root: Expr, active: Container[Buffer]) -> list[Expr]:
    """The parts of `root` through which it depends on `active` smoothly, operands first."""
    seen: dict[Expr, bool] = {}

    def visit(expr: Expr) -> bool:
        if expr not in seen:
            below = [visit(operand) for operand in differentiable_operands(expr)]
            seen[expr] = any(below) or (isinstance(expr, Load) and expr.buffer in active)
        return seen[expr]

    visit(root)
    return [expr for expr, varies in seen.items() if varies]


def operands_read(root: Expr) -> list[Load]:
    """The reads whose values can become part of the value of `root`, unlike those in conditions."""
    every = {load.buffer for load in loads(root)}
    return [x for x in varying(root, every) if isinstance(x, Load) and x.dtype.is_float]


def pull_back(
    root: Expr,
    result: Expr,
    seed: Guarded,
    risk: Risk,
    active: Container[Buffer],
    writer: ProgramWriter | None,
) -> list[tuple[Load, Guarded, Risk]]:
    """The cotangent of each read of an active buffer, given the cotangent `seed` of `root`.

    `result` is `root`, or a read of its stored value. `risk` is that of the seed. The limits at
    poles need the formulas in `writer`, and are left out without one.
    """
    order = varying(root, active)
    cotangents: dict[Expr, list[Guarded]] = {expr: [] for expr in order}
    cotangents.get(root, []).append(seed)
    risks = dict.fromkeys(order, min(risk, Risk.STEEP)) | {root: risk}
    found = []
    for expr in reversed(order):
        if not cotangents[expr]:
            continue
        cotangent, guard = _total(cotangents[expr])
        if isinstance(expr, Load):
            # Parts whose sum is too large for one statement can go into several.
            is_large = excess(or_zero(cotangent, guard))
            parts = cotangents[expr] if is_large else [(cotangent, guard)]
            found += [(expr, part, risks[expr]) for part in parts]
            continue
        within_limits(or_zero(cotangent, guard))
        for edge in vjp_edges(expr, result if expr is root else expr, risks[expr]):
            if (operand := edge.operand) in cotangents:
                value = edge.vjp(cotangent)
                if writer is not None:
                    value = with_limit(value, cotangent, expr, operand, writer)
                cotangents[operand].append((value, arith.binary("&&", guard, edge.guard)))
                risks[operand] = max(risks[operand], risk_below(expr, risks[expr]))
    return found[::-1]


def or_zero(value: Expr, guard: Expr) -> Expr:
    return arith.select(guard, value, arith.const(0, value.dtype))


def _total(parts: Iterable[Guarded]) -> Guarded:
    by_guard: dict[Expr, list[Expr]] = {}
    for value, guard in parts:
        by_guard.setdefault(guard, []).append(value)
    sums = [(balanced("+", values), guard) for guard, values in by_guard.items()]
    if len(sums) == 1:
        return sums[0]
    anywhere = TRUE if TRUE in by_guard else balanced("||", list(by_guard))
    return balanced("+", [or_zero(*part) for part in sums]), anywhere


def balanced(op: str, operands: list[Expr]) -> Expr:
    """The operands joined by `op` in a shallow tree, since depth is limited."""
    if len(operands) == 1:
        return operands[0]
    half = (len(operands) + 1) // 2
    return arith.binary(op, balanced(op, operands[:half]), balanced(op, operands[half:]))

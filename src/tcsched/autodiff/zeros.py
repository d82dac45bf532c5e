"""Strong zeros, which win over an infinite factor, and the places where the chain rule needs them.

`1 / (1 + exp(-x))` is flat at -90, but its derivative there multiplies 0 by an `exp` that has
overflowed. A distance is least at 0, but its derivative there multiplies the infinite derivative of
`sqrt` by 0. Both products are 0.

    before:  dX = dY * (0.5 / y)
    after:   dX = strong_mul(dY, 0.5 / y)
"""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum
from functools import cache

from tcsched.expr import arith
from tcsched.expr.builtins import STRONG, Trait, has_trait, operator_of
from tcsched.expr.nodes import Binary, Call, Cast, Compare, Const, Expr, Load, Select, Unary
from tcsched.expr.speculation import fast_path, has_rare_arm, skips_zeros, unless_nan
from tcsched.expr.stage import Program


class Risk(IntEnum):
    """What a cotangent may be though all results are finite. A level includes those below it."""

    NONE = 0  # it has passed only polynomials, so an infinity that it meets reached a result
    FLAT = 1  # zero, for a value that is infinite
    STEEP = 2  # infinite
    POLE = 3  # infinite because of the value itself, which goes into a root


def risk_of(expr: Expr) -> Risk:
    """What an operation can make of a cotangent that passes it."""
    match expr:
        case Call("pow", (_, Const(power))) if not 0 < power < 1:
            return Risk.NONE if power >= 0 else Risk.FLAT
        case Call(name) if name in STRONG:
            return Risk.STEEP
        case Call() if not has_trait(expr, Trait.PIECEWISE):
            return Risk.POLE if has_trait(expr, Trait.ROOT) else Risk.FLAT
        case Binary("/", _, divisor) if not isinstance(divisor, Const):
            return Risk.FLAT
    return Risk.NONE


def risk_below(expr: Expr, risk: Risk) -> Risk:
    """The risk of an operand's cotangent, given that of the operation's."""
    is_choice = isinstance(expr, Binary) and expr.op in ("min", "max")
    return max(risk if is_choice else min(risk, Risk.STEEP), risk_of(expr))


def weakened(root: Expr) -> Expr:
    """With ordinary products in place of the strong ones. The value is the same, or else NaN."""

    @cache
    def visit(expr: Expr) -> Expr:
        match expr:
            case Call(name, (a, b)) if name in STRONG:
                return Binary(operator_of(expr), visit(a), visit(b))
            case Binary("+" | "-" | "*" | "/" as op, a, b) if expr.dtype.is_float:
                return Binary(op, visit(a), visit(b))
            case Unary(_, value) | Cast(_, value) if expr.dtype.is_float and value.dtype.is_float:
                return replace(expr, value=visit(value))
            case Select(_, plain, _) if has_rare_arm(expr):
                return visit(plain)
            case Select(condition, then, otherwise):
                return Select(condition, visit(then), visit(otherwise))
        return expr

    return visit(root)


def strong_arm(expr: Expr) -> tuple[Expr, Expr] | None:
    """Of a value that tries ordinary products first: the formula with the strong ones, and the
    condition under which that is the value. Its derivative serves for both arms."""
    if not (isinstance(expr, Select) and has_rare_arm(expr)):
        return None
    match expr.otherwise:
        case Select(is_used, arm, Const(0)) if weakened(arm) == expr.then:
            # A test of the inputs means that no branch has left the element out. A guard there
            # would make each further derivative several times larger.
            if any(map(_is_nan_test, arith.operands("||", is_used))):
                return arm, arith.TRUE
            return arm, arith.binary("||", expr.condition, is_used)
        case Select(_, _, arm) if weakened(arm) == expr.then:  # beside the limit at a pole
            return arm, arith.TRUE
    return expr.otherwise, arith.TRUE


def _is_nan_test(test: Expr) -> bool:
    return isinstance(test, Compare) and test.op == "!=" and test.left == test.right


def unless_zero(term: Expr, seed: Load) -> Expr:
    """A term of a sum that is 0 where `seed` is, whatever its other factors are."""
    zero = arith.const(0, term.dtype)
    fallback = term.otherwise if isinstance(term, Select) and has_rare_arm(term) else term
    is_used = Compare("!=", seed, arith.const(0, seed.dtype))
    return unless_nan(weakened(term), lambda _: Select(is_used, fallback, zero))


def with_weak_borders(program: Program) -> Program:
    """Without `unless_zero` around ordinary products, for a GPU, which would test each one."""
    stages = [
        replace(stage, value=fast_path(stage.value)) if skips_zeros(stage.value) else stage
        for stage in program.stages
    ]
    return replace(program, stages=tuple(stages))

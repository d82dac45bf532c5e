"""The limit of a derivative at a pole, where the cotangent vanishes because of that pole.

At 0, `cos(sqrt(x))` gives `sqrt` the cotangent 0, and the derivative of `sqrt` is infinite. Their
product p(x) tends to -1/2, so a strong zero would be wrong. Its values at two points beside the
pole tell whether it tends to 0, to a number or to infinity.

    before:  dX = p(x)
    after:   dX = x == 0 && cotangent == 0 ? the limit from p(step) and p(1024 * step) : p(x)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import NamedTuple

from tcsched.autodiff.writer import ProgramWriter
from tcsched.autodiff.zeros import Risk, risk_of, weakened
from tcsched.expr import arith
from tcsched.expr.builtins import Trait, has_trait, operator_of
from tcsched.expr.formula import Formula, call, where
from tcsched.expr.nodes import Binary, Const, Expr, Load, Node, Select
from tcsched.expr.speculation import fast_path, unless_nan
from tcsched.expr.traverse import loads, map_children
from tcsched.expr.types import FLOAT32, FLOAT64

_AT_ONE = Trait.POLE_UNDER_1 | Trait.POLE_OVER_1
# The nearer point's distance from a pole at 0, whose cube is still a normal number, and at 1.
_FROM_ZERO = {FLOAT32: 2.0**-40, FLOAT64: 2.0**-76}
_FROM_ONE = {FLOAT32: 2.0**-23, FLOAT64: 2.0**-52}
_FURTHER = 2.0**10
_GROWTH = 1.5  # between the two points, of a product that has no finite limit
_MAX_OPERATIONS = 400  # in the product, which is written out six times
_MAX_VISITS = 200


class _Pole(NamedTuple):
    is_reached: Formula
    part: Expr  # of the operand, which is moved
    beside: Callable[[float], Expr]  # its value so many steps away


def with_limit(
    value: Expr, cotangent: Expr, operation: Expr, operand: Expr, writer: ProgramWriter
) -> Expr:
    """`value` is `cotangent` times the partial derivative of `operation` by `operand`."""
    if (pole := _pole(operation, operand)) is None or value.bulk.operations > _MAX_OPERATIONS:
        return value
    read = {load.buffer for load in loads(value)}
    # Quotients are too common to pay for following a cotangent that far.
    kept = cache(lambda: read if operator_of(operation) == "/" else read | writer.kept_for(read))

    def is_free(load: Load) -> bool:
        """A rare case must not make the backward pass compute or keep one more temporary."""
        return not writer.has_written(load.buffer) or load.buffer in kept()

    def beside(expr: Expr, steps: float) -> Expr:
        return _moved(expr, pole.part, pole.beside(steps), writer.formula, is_free)

    if beside(cotangent, 1) == beside(cotangent, _FURTHER):
        return value
    near, far = beside(value, 1), beside(value, _FURTHER)
    if near.bulk.operations > _MAX_OPERATIONS or not all(map(is_free, loads(near))):
        return value
    near_size, far_size = abs(Formula(near)), abs(Formula(far))
    finite = where(far_size <= _GROWTH * near_size, Formula(near), 0)
    limit = where(near_size > _GROWTH * far_size, Formula(near) * math.inf, finite)
    fallback = Select((pole.is_reached & (Formula(cotangent) == 0)).expr, limit.expr, value)
    return unless_nan(weakened(value), lambda _: fallback)


def _pole(operation: Expr, operand: Expr) -> _Pole | None:
    x, dtype = Formula(operand), operand.dtype
    if has_trait(operation, _AT_ONE):
        step = _FROM_ONE[dtype] * (1 if has_trait(operation, Trait.POLE_OVER_1) else -1)
        return _Pole(abs(x) == 1, operand, lambda n: call("copysign", 1 + n * step, x).expr)
    is_divisor = operator_of(operation) == "/" and operation.children()[1] == operand
    has_pole = has_trait(operation, Trait.POLE_AT_0) and risk_of(operation) > Risk.NONE
    if not (is_divisor or (has_pole and operation.children()[0] == operand)):
        return None
    part, factor = _unscaled(operand)
    step = math.copysign(_FROM_ZERO[dtype], factor)
    return _Pole(x == 0, part, lambda n: arith.const(n * step, dtype))


def _unscaled(expr: Expr) -> tuple[Expr, float]:
    """A value without its literal factors, so that its other multiples move with it."""
    match expr:
        case Binary("*", Const(factor), rest) | Binary("*" | "/", rest, Const(factor)):
            part, inner = _unscaled(rest)
            return part, factor * inner
    return expr, 1.0


def _moved(
    root: Expr,
    old: Expr,
    new: Expr,
    formula_of: Callable[[Load], Expr | None],
    may_stay: Callable[[Load], bool],
) -> Expr:
    """`root` with `new` for `old`, in the formulas of what it reads too.

    Conditions stay as they are, so a branch that the forward pass did not choose stays unused.
    """
    done: dict[Expr, Expr] = {old: new}
    moving = {old}
    visits = count()

    def visit(expr: Expr) -> Expr:
        if expr.dtype.is_float and expr not in done and next(visits) < _MAX_VISITS:
            formula = formula_of(expr) if isinstance(expr, Load) else fast_path(expr)
            if formula is None or formula is expr:
                done[expr], parts = map_children(expr, operand), expr.children()
            else:
                done[expr], parts = visit(formula), (formula,)
            if not moving.isdisjoint(parts):
                moving.add(expr)
            elif isinstance(expr, Load) and may_stay(expr):
                done[expr] = expr
        return done.get(expr, expr)

    def operand(child: Node) -> Node:
        return visit(child) if isinstance(child, Expr) else child

    return visit(root)

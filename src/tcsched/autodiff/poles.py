"""The limit of a slope at a pole, where the gradient that meets the pole vanishes because of it.

At 0, the gradient that `cos(sqrt(x))` hands to `sqrt` is 0 and the slope of `sqrt` is infinite.
Their product tends to -1/2, so a strong zero would be wrong. The product is evaluated at two
points beside the pole instead, which tells whether it tends to 0, to a number or to infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import NamedTuple

from tcsched.autodiff.writer import Writer
from tcsched.autodiff.zeros import Risk, risk_of, weakened
from tcsched.expr import arith, sugar
from tcsched.expr.limits import operations_in
from tcsched.expr.nodes import Binary, Call, Const, Expr, Load, Node, Select
from tcsched.expr.speculation import hoped_for, unless_nan
from tcsched.expr.traverse import loads, map_children
from tcsched.expr.types import FLOAT32, FLOAT64
from tcsched.frontend.builder.functions import equal, where

_AT_ZERO = ("cbrt", "log", "log10", "log2", "pow", "rcbrt", "rsqrt", "sqrt")
_AT_ONE = ("acos", "acosh", "asin")
# The nearer point's distance from a pole at 0, whose cube is still a normal number, and at 1.
_FROM_ZERO = {FLOAT32: 2.0**-40, FLOAT64: 2.0**-76}
_FROM_ONE = {FLOAT32: 2.0**-23, FLOAT64: 2.0**-52}
_FURTHER = 2.0**10
_GROWTH = 1.5  # between the two points, of a product that has no finite limit
_MAX_OPERATIONS = 400  # in the product, which is written out six times
_MAX_VISITS = 200


class _Pole(NamedTuple):
    is_reached: Expr
    part: Expr  # of the operand, which is moved
    beside: Callable[[float], Expr]  # its value so many steps away


def with_limit(owed: Expr, gradient: Expr, operation: Expr, operand: Expr, writer: Writer) -> Expr:
    """`owed` is `gradient` times the slope of `operation` along `operand`."""
    if (pole := _pole(operation, operand)) is None or operations_in(owed) > _MAX_OPERATIONS:
        return owed
    read = {load.buffer for load in loads(owed)}
    # Quotients are too common to pay for following a gradient that far.
    kept = cache(lambda: read if _is_quotient(operation) else read | writer.kept_for(read))

    def is_free(load: Load) -> bool:
        """A rare case must not make the backward pass compute or keep one more temporary."""
        return not writer.has_written(load.buffer) or load.buffer in kept()

    def beside(expr: Expr, steps: float) -> Expr:
        return _moved(expr, pole.part, pole.beside(steps), writer.formula, is_free)

    if beside(gradient, 1) == beside(gradient, _FURTHER):
        return owed
    near, far = beside(owed, 1), beside(owed, _FURTHER)
    if operations_in(near) > _MAX_OPERATIONS or not all(map(is_free, loads(near))):
        return owed
    finite = where(abs(far) <= _GROWTH * abs(near), near, 0.0)
    limit = where(abs(near) > _GROWTH * abs(far), near * math.inf, finite)
    careful = Select(pole.is_reached & equal(gradient, 0), limit, owed)
    return unless_nan(weakened(owed), lambda _: careful)


def _is_quotient(operation: Expr) -> bool:
    return not isinstance(operation, Call) or operation.name not in (*_AT_ZERO, *_AT_ONE)


def _pole(operation: Expr, operand: Expr) -> _Pole | None:
    dtype = operand.dtype
    match operation:
        case Call(name) if name in _AT_ONE:
            step = _FROM_ONE[dtype] * (1 if name == "acosh" else -1)
            at_one = equal(abs(operand), 1)
            return _Pole(at_one, operand, lambda n: sugar.call("copysign", 1 + n * step, operand))
        case Binary("/", _, x) | Call("fdivide" | "strong_div", (_, x)):
            has_pole = x == operand
        case Call(name, (x, *_)):
            has_pole = x == operand and name in _AT_ZERO and risk_of(operation) > Risk.NONE
        case _:
            has_pole = False
    if not has_pole:
        return None
    part, factor = _unscaled(operand)
    step = math.copysign(_FROM_ZERO[dtype], factor)
    return _Pole(equal(operand, 0), part, lambda n: arith.const(n * step, dtype))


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
            formula = formula_of(expr) if isinstance(expr, Load) else hoped_for(expr)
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

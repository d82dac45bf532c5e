"""The builtins as LLVM instructions, for a float or a double with any number of lanes.

Nothing here traps, whatever a lane holds, and no lane's result depends on another lane.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial

from tcsched.codegen.llvm.ir import Value
from tcsched.codegen.llvm.math import exponential, library, logarithm, special, trigonometric
from tcsched.codegen.llvm.math.pieces import Emitter, by_width, constant, fabs, in_double
from tcsched.expr import builtins
from tcsched.expr.nodes import Binary, Call, Compare, Const, Expr, Select, Unary
from tcsched.expr.types import FLOAT32, FLOAT64
from tcsched.hardware.cpu import Processor


def builtin(name: str, args: Sequence[Value], target: Processor) -> Value:
    """Emits a builtin: by its own emitter, or else its formula, or else the C library."""
    record = builtins.builtin(name)
    if name in _EMITTERS:
        return _EMITTERS[name](target, *args)
    if record.formula is None:
        assert builtins.Trait.IN_C in record.traits, f"{name} needs a formula or an emitter"
        return library.call(name, *args)
    parameters, formula = record.expansion(by_width(args[0], FLOAT32, FLOAT64))

    @cache
    def emit(expr: Expr) -> Value:
        match expr:
            case Const(number):
                return args[0].like(number)
            case Binary(op, a, b):
                return emit(a).operate({"&&": "&", "||": "|"}.get(op, op), emit(b))
            case Compare(op, a, b):
                return emit(a).compare(op, emit(b))
            case Unary(op, x):
                return ~emit(x) if op == "!" else -emit(x) if op == "-" else fabs(emit(x))
            case Select(condition, then, otherwise):
                return emit(condition).select(emit(then), emit(otherwise))
            case Call(inner, operands):
                return builtin(inner, [emit(x) for x in operands], target)
        return args[parameters.index(expr)]

    return emit(formula)


def _intrinsic(name: str) -> Emitter:
    return lambda target, first, *others: Value.intrinsic(first, name, *others)


def _from_library(name: str) -> Emitter:
    return lambda target, *args: library.call(name, *args)


def _extreme(relation: str, intrinsic: str) -> Emitter:
    """fmax or fmin. x86's instruction gives its second operand if either is NaN."""

    def emit(target: Processor, a: Value, b: Value) -> Value:
        if not target.is_x86:
            return a.intrinsic(intrinsic, b)
        if constant(a) is not None:
            a, b = b, a
        chosen, known = a.compare(relation, b).select(a, b), constant(b)
        if known is not None and not math.isnan(known):
            return chosen
        return b.compare("uno", b).select(a, chosen)

    return emit


def _strong(result: Value, a: Value, b: Value) -> Value:
    return (result.compare("uno", result) & a.compare("ord", b)).select(0.0, result)


# Code for what has no formula and is not in the C library, or is faster or more accurate.
_EMITTERS: dict[str, Emitter] = {
    **{
        name: _intrinsic(name)
        for name in ("ceil", "copysign", "fabs", "floor", "fma", "round", "sqrt", "trunc")
    },
    # macOS has these only for doubles.
    **{name: in_double(_from_library(name)) for name in ("j0", "j1", "y0", "y1")},
    "fmax": _extreme(">", "maximumnum"),
    "fmin": _extreme("<", "minimumnum"),
    "strong_div": lambda target, a, b: _strong(a / b, a, b),
    "strong_mul": lambda target, a, b: _strong(a * b, a, b),
    "cosh": exponential.cosh,
    "erf": exponential.erf,
    "exp": exponential.exp,
    "exp10": exponential.exp10,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "log2": logarithm.log2,
    "pow": logarithm.power,
    "cos": partial(trigonometric.radians, "cos"),
    "cospi": trigonometric.cospi,
    "sin": partial(trigonometric.radians, "sin"),
    "sinpi": trigonometric.sinpi,
    "cyl_bessel_i0": in_double(partial(special.bessel_i, 0)),
    "cyl_bessel_i1": in_double(partial(special.bessel_i, 1)),
    "erfcinv": in_double(special.erfcinv),
    "erfcx": in_double(special.erfcx),
    "erfinv": in_double(special.erfinv),
    "normcdf": in_double(special.normcdf),
    "normcdfinv": in_double(special.normcdfinv),
    "rcbrt": in_double(special.rcbrt),
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), in_double(special.norm)),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), in_double(special.reciprocal_norm)),
}

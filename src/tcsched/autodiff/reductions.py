"""The gradient that each term of a maximum, a minimum or a product receives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tcsched.autodiff.chain import Guarded
from tcsched.autodiff.versions import Version
from tcsched.autodiff.writer import Writer, labels_of, point, whole
from tcsched.expr import arith
from tcsched.expr.arith import TRUE
from tcsched.expr.nodes import Binary, Buffer, Call, Cast, Expr, Load, Select, Unary
from tcsched.expr.stage import Stage, short_name
from tcsched.expr.traverse import substitute, walk
from tcsched.frontend.builder.functions import equal, maximum, not_equal, where


def with_repeatable_terms(version: Version, writer: Writer) -> list[Version]:
    """The version, after one that stores its terms if evaluating them again could round them
    differently. The winner of a maximum is found by comparing for equality."""
    if version.reducer is None or not version.buffer.dtype.is_float:
        return [version]
    stage = version.stages[-1]
    if not any(map(_may_fuse, walk(stage.value))):
        return [version]
    used = [axis for axis in stage.axes if axis.var in stage.value.variables]
    shape = [axis.extent for axis in used]
    buffer = writer.buffer(f"{version.buffer.name}_terms", stage.value.dtype, shape)
    axes = whole(buffer, [short_name(axis.var) for axis in used])
    shifts = {old.var: arith.add(new.var, old.start) for old, new in zip(used, axes, strict=True)}
    terms = Stage(stage.name, buffer, axes, point(axes), substitute(stage.value, shifts))
    read = Load(buffer, tuple([arith.sub(axis.var, axis.start) for axis in used]))
    stages = [*version.stages[:-1], replace(stage, value=read)]
    return [Version(buffer, [terms]), replace(version, stages=stages)]


def _may_fuse(item: object) -> bool:
    """Whether this is a float addition that a multiply-add could absorb."""
    if not (isinstance(item, Binary) and item.op in ("+", "-") and item.dtype.is_float):
        return False
    return _may_end_in_product(item.left) or _may_end_in_product(item.right)


def _may_end_in_product(expr: Expr) -> bool:
    match expr:
        case Unary("-", value) | Cast(_, value):
            return _may_end_in_product(value)
        case Select(_, then, otherwise):
            return _may_end_in_product(then) or _may_end_in_product(otherwise)
        case Call(name):
            return name not in ("fabs", "fmax", "fmin")
    return isinstance(expr, Binary) and expr.op in ("*", "/") and expr.dtype.is_float


def _fold(
    version: Version, writer: Writer, name: str, reducer: str, term: Callable[[Stage], Expr]
) -> Buffer:
    """Another reduction over the version's terms."""
    own = version.buffer
    buffer = writer.buffer(f"{own.name}_{name}", own.dtype, own.shape)
    for stage in reversed(version.stages):
        writer.write(buffer, stage.axes, stage.indices, arith.cast(own.dtype, term(stage)), reducer)
    return buffer


def extreme_seeds(
    version: Version, gradient: Buffer, writer: Writer, all_used: bool
) -> list[Guarded]:
    """Terms that tie share the gradient evenly. If a used result is NaN, every term gets NaN."""
    best = version.buffer
    ties = _fold(version, writer, "ties", "+", lambda s: equal(s.value, Load(best, s.indices)))
    share = writer.buffer(f"{best.name}_share", best.dtype, best.shape)
    axes = whole(best, labels_of(version.stages[-1].indices))
    result, owed, count = (Load(buffer, point(axes)) for buffer in (best, gradient, ties))
    is_nan = not_equal(result, result)
    each = where(
        is_nan if all_used else is_nan & not_equal(owed, 0), math.nan, owed / maximum(count, 1)
    )
    writer.write(share, axes, point(axes), each)
    loses = "<" if version.reducer == "max" else ">"
    return [
        (Load(share, s.indices), ~arith.compare(loses, s.value, Load(best, s.indices)))
        for s in version.stages
    ]


def product_seeds(version: Version, gradient: Buffer, writer: Writer) -> list[Guarded]:
    """The product of the other terms, without dividing by zero.

    A zero factor is written as the sum of the zero terms, not as a literal, so that the second
    derivative is right too.
    """
    folds = (
        _fold(version, writer, "nonzero", "*", lambda s: where(equal(s.value, 0), 1.0, s.value)),
        _fold(version, writer, "zeros", "+", lambda s: equal(s.value, 0)),
        _fold(version, writer, "zero", "+", lambda s: where(equal(s.value, 0), s.value, 0.0)),
    )
    seeds: list[Guarded] = []
    for stage in version.stages:
        x = stage.value
        nonzero, count, zero = (Load(buffer, stage.indices) for buffer in folds)
        if_zero = where(equal(count, 1), nonzero, where(equal(count, 2), nonzero * (zero - x), 0.0))
        rest = nonzero / x
        if_not = where(equal(count, 0), rest, where(equal(count, 1), rest * zero, 0.0))
        seeds.append((Load(gradient, stage.indices) * where(equal(x, 0), if_zero, if_not), TRUE))
    return seeds

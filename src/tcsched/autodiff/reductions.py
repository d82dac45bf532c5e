"""The cotangent that each term of a reduction receives.

before:  M(i) max=! X(i, k)
after:   M_ties(i) +=! X(i, k) == M(i)
         M_share(i) = dM(i) / M_ties(i)
         X(i, k) gets M_share(i) unless X(i, k) < M(i)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tcsched.autodiff.chain import Guarded, balanced
from tcsched.autodiff.versions import Version
from tcsched.autodiff.writer import ProgramWriter, labels_of, point, whole
from tcsched.expr import arith
from tcsched.expr.arith import TRUE
from tcsched.expr.builtins import operator_of
from tcsched.expr.formula import Formula, where
from tcsched.expr.nodes import Binary, Buffer, Call, Cast, Expr, Load, Select, Unary
from tcsched.expr.stage import Stage, short_name
from tcsched.expr.traverse import substitute, walk


def with_repeatable_terms(version: Version, writer: ProgramWriter) -> list[Version]:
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
        case Call():
            return operator_of(expr) not in ("abs", "max", "min")
    return isinstance(expr, Binary) and expr.op in ("*", "/") and expr.dtype.is_float


def _fold(
    version: Version,
    writer: ProgramWriter,
    name: str,
    reducer: str,
    term: Callable[[Stage, Formula], Formula],
) -> Buffer:
    """Another reduction over the version's stages. `term` takes a stage and its value."""
    own = version.buffer
    buffer = writer.buffer(f"{own.name}_{name}", own.dtype, own.shape)
    for stage in reversed(version.stages):
        value = arith.cast(own.dtype, term(stage, Formula(stage.value)).expr)
        writer.write(buffer, stage.axes, stage.indices, value, reducer)
    return buffer


def _read(buffer: Buffer, indices: tuple[Expr, ...]) -> Formula:
    return Formula(Load(buffer, indices))


def stage_seeds(
    version: Version, gradient: Buffer, writer: ProgramWriter, all_used: bool
) -> list[Guarded]:
    """The cotangent of the value of each of the version's stages, given that of its buffer."""
    if version.reducer is None:
        return _linear_seeds(version, gradient)
    if version.reducer.derivative == "product":
        return _product_seeds(version, gradient, writer)
    return _extreme_seeds(version, version.reducer.loses, gradient, writer, all_used)


def _linear_seeds(version: Version, gradient: Buffer) -> list[Guarded]:
    """Each stage gets the cotangent of the elements that no later assignment replaces."""
    seeds: list[Guarded] = []
    for number, stage in enumerate(version.stages, 1):
        kept = []
        for later in (s for s in version.stages[number:] if s.reducer is None):
            spans = {axis.var: axis for axis in later.axes}
            box = [spans[var] for index in later.indices for var in index.variables]
            pairs = zip(stage.indices, box, strict=True)
            inside = arith.all_of(b for i, a in pairs for b in arith.within(i, a.start, a.stop))
            kept.append(arith.unary("!", inside))
        seeds.append((Load(gradient, stage.indices), balanced("&&", kept) if kept else TRUE))
    return seeds


def _extreme_seeds(
    version: Version, loses: str, gradient: Buffer, writer: ProgramWriter, all_used: bool
) -> list[Guarded]:
    """Terms that tie share the cotangent evenly. If a used result is NaN, every term gets NaN."""
    best = version.buffer
    ties = _fold(version, writer, "ties", "+", lambda stage, x: x == _read(best, stage.indices))
    share = writer.buffer(f"{best.name}_share", best.dtype, best.shape)
    axes = whole(best, labels_of(version.stages[-1].indices))
    result, cotangent = _read(best, point(axes)), _read(gradient, point(axes))
    count = Formula(arith.binary("max", Load(ties, point(axes)), result.operand(1)))
    is_nan = result != result if all_used else (result != result) & (cotangent != 0)
    writer.write(share, axes, point(axes), where(is_nan, math.nan, cotangent / count).expr)
    tests = [arith.compare(loses, s.value, Load(best, s.indices)) for s in version.stages]
    pairs = zip(version.stages, tests, strict=True)
    return [(Load(share, stage.indices), arith.unary("!", test)) for stage, test in pairs]


def _product_seeds(version: Version, gradient: Buffer, writer: ProgramWriter) -> list[Guarded]:
    """The product of the other terms, without dividing by zero.

    A zero factor is written as the sum of the zero terms, not as a literal, so that the second
    derivative is right too.
    """
    folds = (
        _fold(version, writer, "nonzero", "*", lambda _, x: where(x == 0, 1, x)),
        _fold(version, writer, "zeros", "+", lambda _, x: x == 0),
        _fold(version, writer, "zero", "+", lambda _, x: where(x == 0, x, 0)),
    )
    seeds: list[Guarded] = []
    for stage in version.stages:
        x = Formula(stage.value)
        nonzero, count, zero = (_read(buffer, stage.indices) for buffer in folds)
        if_zero = where(count == 1, nonzero, where(count == 2, nonzero * (zero - x), 0))
        if_not = where(count == 0, nonzero / x, where(count == 1, nonzero / x * zero, 0))
        seeds.append(((_read(gradient, stage.indices) * where(x == 0, if_zero, if_not)).expr, TRUE))
    return seeds

"""Decides which guarded reads of a statement are served from a padded copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tcsched.autoschedule.accesses import AccessSummary, summarize
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.dataflow import points
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Cast, Const, Expr, Load, Select
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads, rewrite, walk
from tcsched.expr.tree import Leaf, Loop
from tcsched.loopnest.coordinates import is_linear
from tcsched.loopnest.padding import find_padding
from tcsched.lower.flatten import strides_of
from tcsched.lower.likely import select_conditions

# A copy pays if each element is read this often: with costly guards, and with cheap ones.
_REUSE, _HEAVY_REUSE = 2, 32
_THIN = 1.01  # a copy that adds no more border than this needs four times the heavy reuse


def padded_summary(
    builder: ScheduleBuilder,
    leaf: Leaf,
    loops: Sequence[Loop],
    local: Mapping[Buffer, Sequence[int]],
) -> AccessSummary:
    """The statement's summary as it will be. Each operand that is `unpadded` calls for a step."""
    stage, sources, in_place = leaf.stage, dict[Buffer, Buffer](), list[Buffer]()
    if not _has_guards(stage):
        return summarize(builder, leaf, loops, local)
    for buffer in dict.fromkeys(read.buffer for read in loads(stage.value)):
        padding = None if buffer == stage.target else find_padding(builder.tree, [stage], buffer)
        if padding is None:
            continue
        copy = _stand_in(builder, padding.buffer, buffer)
        size, bare_size = (builder.count(x.shape) for x in (copy, buffer))
        cheap = all(_is_cheap(site.node, stage) for site in padding.sites)
        reuse = _HEAVY_REUSE * (4 if size <= _THIN * bare_size else 1) if cheap else _REUSE
        worth = points(builder, stage) >= reuse * size and bool(stage.reduction_axes)
        if builder.decisions.wants(f"{stage.name}.pad.{buffer.name}", worth):
            stage, sources[copy] = padding.apply(stage, copy), buffer
        elif cheap:
            in_place.append(buffer)
            bare = {site.node: _read_of(site.node) for site in padding.sites}
            stage = rewrite(stage, partial(_looked_up, bare))
    summary = summarize(builder, replace(leaf, stage=stage), loops, local, sources)
    if not all(summary.operands[n].packable for n in summary.padded):
        return summarize(builder, leaf, loops, local)
    operands = [
        replace(op, guarded=True, packable=False) if op.buffer in in_place else op
        for op in summary.operands
    ]
    axes = summarize(builder, leaf, loops, local).axes if in_place else summary.axes
    return replace(summary, axes=axes, operands=tuple(operands))


def _looked_up(table: Mapping[Expr, Expr], item: Expr) -> Expr:
    return table.get(item, item)


def _read_of(node: Expr) -> Expr:
    if not isinstance(node, Select):
        return node
    return node.then if isinstance(node.otherwise, Const) else node.otherwise


def _is_cheap(node: Expr, stage: Stage) -> bool:
    """Whether the emitter can make a read in place with no mask, but at the ends of a row."""
    axes = frozenset(axis.var for axis in stage.axes)
    read = _read_of(node)
    read = read.value if isinstance(read, Cast) else read
    if not isinstance(read, Load) or not all(is_linear(index, axes) for index in read.indices):
        return False
    if not isinstance(node, Select):
        return True
    slacks = [arith.slack(test) for test in select_conditions(node)]
    linear = all(x is not None and is_linear(x, axes) and x.variables <= axes for x in slacks)
    return linear and any(isinstance(arm, Const) for arm in (node.then, node.otherwise))


def _has_guards(stage: Stage) -> bool:
    axes = frozenset(axis.var for axis in stage.axes)
    return any(
        isinstance(item, Select)
        or (isinstance(item, Load) and not all(is_linear(index, axes) for index in item.indices))
        for item in walk(stage.value)
    )


def _stand_in(builder: ScheduleBuilder, padded: Buffer, source: Buffer) -> Buffer:
    """Laid out in the order of the source's memory, which is what copying it has to walk."""
    steps = [abs(builder.estimate(stride)) for stride in strides_of(source)]
    order = sorted(range(len(steps)), key=lambda dim: (steps[dim], -dim))
    shape = arith.as_factors(padded.shape)
    strides = [
        arith.product(shape[inner] for inner in order[: order.index(dim)])
        for dim in range(len(steps))
    ]
    return Buffer(f"{source.name}#padded", padded.dtype, padded.shape, strides)

"""Decides which temporaries are never stored, because repeating their formula is cheaper."""

from __future__ import annotations

from contextlib import suppress

from tcsched.autoschedule.accesses import work_of
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.dataflow import points, reads_of
from tcsched.expr.lookup import stages_of
from tcsched.expr.nodes import Binary, Buffer, Checked
from tcsched.expr.stage import Stage
from tcsched.expr.summary import reading
from tcsched.expr.traverse import walk
from tcsched.expr.tree import leaves
from tcsched.hardware.gpu import Gpu
from tcsched.loopnest.primitives.inline import formula_of
from tcsched.loopnest.refusal import Refusal

_REPEATED_WORK = 3  # instructions an element that are cheaper to repeat than to store and load
_MAX_READS = 64  # in one statement; inlining a chain of stencils multiplies them
_FEW_TERMS, _EXPANSION = 6, 4


def inline(builder: ScheduleBuilder) -> None:
    statements: dict[Buffer, list[Stage]] = {}
    for stage in stages_of(builder.tree):
        statements.setdefault(stage.target, []).append(stage)
    for buffer, own in reversed(statements.items()):
        several = len(own) > 1 or own[0].reducer
        if buffer in builder.tree.outputs or (several and isinstance(builder.hardware, Gpu)):
            continue
        with suppress(Refusal):  # it is no formula, or its inputs may change before it is read
            formula = formula_of(own)
            readers = _readers(builder, buffer)
            worth = _is_cheap(builder, formula, readers)
            if several:
                worth = worth and _feeds_a_sum(builder, own, formula, [s for s, _ in readers])
            if builder.decisions.wants(f"{buffer.name}.inline", worth):
                builder.do("compute_inline", buffer.name)


def _readers(builder: ScheduleBuilder, buffer: Buffer) -> list[tuple[Stage, int]]:
    found = {leaf.stage.name: leaf.stage for _, leaf in leaves(reading(builder.tree.body, buffer))}
    others = (stage for stage in found.values() if stage.target != buffer)
    counts = ((s, sum(x.buffer == buffer for x in reads_of(s))) for s in others)
    return [(reader, count) for reader, count in counts if count]


def _is_cheap(builder: ScheduleBuilder, stage: Stage, readers: list[tuple[Stage, int]]) -> bool:
    repeats = sum(count * points(builder, s) for s, count in readers) / max(
        points(builder, stage), 1
    )
    work = work_of(stage.value) + 4 * any(isinstance(x, Checked) for x in walk(stage.value))
    # Two copies of a formula may round differently, and argmin compares one with the other.
    cheap = work == 0 or (len(readers) <= 1 and work * (repeats - 1) <= _REPEATED_WORK)
    short = all(len(reads_of(s)) + n * len(reads_of(stage)) <= _MAX_READS for s, n in readers)
    # Under a quotient or a remainder, each of the formula's reads would lose its stride.
    tangled = len(reads_of(stage)) > 1 and any(_is_tangled(s, stage.target) for s, _ in readers)
    return cheap and short and not tangled


def _feeds_a_sum(
    builder: ScheduleBuilder, own: list[Stage], formula: Stage, readers: list[Stage]
) -> bool:
    """Whether a short sum makes a tensor far larger than its inputs, which is then only reduced."""
    terms = max(points(builder, stage) for stage in own) / max(points(builder, formula), 1)
    sources = sum(builder.bytes_of(buffer) for buffer in {x.buffer for x in reads_of(formula)})
    expands = builder.bytes_of(formula.target) >= _EXPANSION * sources
    return terms <= _FEW_TERMS and expands and all(reader.reduction_axes for reader in readers)


def _is_tangled(reader: Stage, buffer: Buffer) -> bool:
    indices = [index for x in reads_of(reader) if x.buffer == buffer for index in x.indices[-1:]]
    return any(isinstance(x, Binary) and x.op in "/%" for index in indices for x in walk(index))

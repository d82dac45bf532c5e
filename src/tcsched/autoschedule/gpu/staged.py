"""Takes the steps for a kernel that stages its operands in shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tcsched.autoschedule.accesses import Operand
from tcsched.autoschedule.builder import ScheduleBuilder, as_consumer
from tcsched.autoschedule.dataflow import Phase, reads_of
from tcsched.autoschedule.gpu import steps
from tcsched.autoschedule.gpu.knobs import Point
from tcsched.autoschedule.gpu.staged_model import StagedModel
from tcsched.autoschedule.gpu.steps import THREAD_X, THREAD_Y, VECTOR_BYTES
from tcsched.autoschedule.summation import add_levels, block_fused, is_unbounded
from tcsched.expr.nodes import Load
from tcsched.hardware.gpu import WARP

_UNROLLED = (256, 512, 1024, 2048)  # instructions in the body of the innermost loop


def which_read(uncopied: list[Load], operand: Operand, phase: Phase) -> dict[str, object]:
    """The options with which `cache_read` copies just this operand, which leaves `uncopied`."""
    if operand.read is None:
        return {}
    number = [read for read in uncopied if read.buffer == operand.buffer].index(operand.read)
    uncopied.remove(operand.read)
    return {"consumer": as_consumer(phase.stage), "read": number}


@dataclass
class _StagedLoops:
    """Each list outermost first."""

    blocks: list[str] = field(default_factory=list)
    chunks: list[str] = field(default_factory=list)
    threads: dict[int, str] = field(default_factory=dict)
    terms: list[str] = field(default_factory=list)
    tile: list[str] = field(default_factory=list)
    units: dict[int, str] = field(default_factory=dict)


class StagedKernel:
    def __init__(
        self, builder: ScheduleBuilder, phase: Phase, model: StagedModel, point: Point
    ) -> None:
        self.builder, self.phase, self.model, self.point = builder, phase, model, point
        self.name, self.loops = phase.stage.name, _StagedLoops()
        self.step, self.block = model.spans(point)
        self._uncopied = list(reads_of(phase.stage))

    def build(self) -> None:
        builder, model, loops, stage = self.builder, self.model, self.loops, self.phase.stage
        for n in model.summary.spatial:
            self._split_elements(n)
        for n in [
            *(n for n in model.summary.reducing if n != model.chunked and n not in model.whole)
        ]:
            loops.chunks += model.summary.axes[n].loops
        self._split_terms()
        threads = self._thread_order()
        units = [loops.units[n] for n in model.units]
        inner = [*threads, *loops.terms, *loops.tile, *units]
        builder.reorder(self.name, [*loops.blocks, *loops.chunks, *inner])
        home = builder.fuse(*loops.blocks)
        steps.launch(builder, home, 1)
        chunks = [builder.fuse(*loops.chunks)] if loops.chunks else []
        terms = math.prod(self.block[n] for n in model.summary.reducing)
        chunks, sums = block_fused(builder, stage, chunks, terms, levels=1)
        count = math.prod(self.point[model.threads(n)] for n in model.axes)
        shape = (WARP, count) if model.lanes > 1 else (count, 1)
        for operand in model.operands:
            copy = self._stage(operand, [home, *chunks][-1], shape)
            if chunks and self.point["double_buffer"]:
                builder.do("double_buffer", copy)
        builder.do("bind", builder.fuse(*threads), THREAD_Y if model.lanes > 1 else THREAD_X)
        if units:
            builder.do("tensorize", *units)
        self._unroll(bool(units))
        if sums:
            steps.fuse_epilogues(builder, self.phase.epilogues, home)
            # Another level would take a second tile of registers.
            add_levels(builder, self.name, sums, widen=is_unbounded(builder, self.name, sums))
        else:
            steps.finish(builder, stage, self.phase.epilogues, home)

    def _split_elements(self, number: int) -> None:
        builder, model, loops = self.builder, self.model, self.loops
        axis, block, step = model.summary.axes[number], self.block[number], self.step[number]
        (name,) = axis.loops
        if block == 1 and (loops.threads or number != model.axes[-1]):
            loops.blocks.append(name)
            return
        if not (loops.blocks and axis.exact and block == axis.extent):
            outer, name = builder.split(name, block)
            loops.blocks.append(outer)
        is_plain = number in model.axes and model.lanes == 1
        if is_plain and (run := model.run_of(number, self.point)) < step:
            block, step = block // step * run, run
            group, name = builder.split(name, block)
            loops.tile.append(group)
        unit = model.units.get(number, 1)
        if block > step or (number == model.axes[-1] and not loops.threads):
            if step == 1:
                loops.threads[number] = name
                return
            loops.threads[number], name = builder.split(name, step)
        if unit == 1:
            loops.tile.append(name)
        elif step == unit:
            loops.units[number] = name
        else:
            outer, loops.units[number] = builder.split(name, unit)
            loops.tile.append(outer)

    def _split_terms(self) -> None:
        builder, model, loops = self.builder, self.model, self.loops
        axis, chunk = model.summary.axes[model.chunked], self.point["chunk"]
        (name,) = axis.loops
        if chunk == 1:
            loops.chunks.append(name)
        else:
            if not (axis.exact and chunk == axis.extent):
                outer, name = builder.split(name, chunk)
                loops.chunks.append(outer)
            if unit := model.units.get(model.chunked):
                name, loops.units[model.chunked] = builder.split(name, unit)
            loops.terms.append(name)
        loops.terms += [model.summary.axes[n].loops[0] for n in model.whole]

    def _thread_order(self) -> list[str]:
        """Pairs of lanes can share what they read along the last axis, which halves its cost."""
        model, threads = self.model, self.loops.threads
        *others, last = threads
        readers = [operand for operand in model.operands if last in operand.strides]
        sharing = [
            n
            for n in others
            if self.point[model.threads(n)] % 2 == 0 and all(n not in x.strides for x in readers)
        ]
        wide = self.step[last] * model.summary.element >= VECTOR_BYTES and not model.units
        if not (sharing and wide):
            return list(threads.values())
        if not self.builder.decisions.wants(f"{self.name}.paired_lanes", True):
            return list(threads.values())
        outer, pair = self.builder.split(threads[sharing[-1]], 2)
        return [*(threads | {sharing[-1]: outer}).values(), pair]

    def _unroll(self, tensorized: bool) -> None:
        builder, model, tile, terms = self.builder, self.model, self.loops.tile, self.loops.terms
        budget = builder.decisions.pick(f"{self.name}.unroll", _UNROLLED, 1024)
        size = math.prod(self.step[n] for n in model.axes) / model.lanes
        work = size / 2 if tensorized else size * max(model.work, 1)
        extents = [steps.extent_of(builder, self.name, name) for name in terms]
        depth, factor = steps.unrolled_depth(extents, min(budget / work, 2048 / size))
        unrolled = terms[len(terms) - depth :]
        if factor > 1:
            unrolled.append(builder.split(terms[-depth - 1], factor)[1])
        steps.unroll(builder, [*unrolled, *tile], None if tensorized or not tile else tile[-1])

    def _stage(self, operand: Operand, loop: str, shape: tuple[int, int]) -> str:
        builder, model, buffer = self.builder, self.model, operand.source
        order = builder.memory_order(operand.buffer)
        last = order[operand.dimensions.index(model.stored_last(operand, self.point))]
        layout = (*(dim for dim in reversed(order) if dim != last), last)
        options = which_read(self._uncopied, operand, self.phase)
        if list(layout) != sorted(layout):
            options["layout"] = layout
        if operand.unpadded:
            options["padded"] = True
        if model.stored_size(operand) > operand.buffer.dtype.size:
            options["dtype"] = "float32" if operand.buffer.dtype.is_float else "int32"
        copy = builder.cache_read(buffer, loop, **options)
        names = dict(
            zip(layout, (x.name for x in steps.loops_of(builder, copy, loop)), strict=True)
        )
        width = model.copy_width(operand, self.block)
        if width > 1 and last != order[0] and not model.units:
            # Single elements can be transposed by cp.async, which needs no registers.
            wide = builder.decisions.wants(f"{self.name}.wide.{operand.label}", True)
            width = width if wide else 1
        loops = [names[dim] for dim in reversed(order)]
        steps.share(
            builder, copy, loops, shape, width, model.row_threads(operand, self.point, width)
        )
        return copy

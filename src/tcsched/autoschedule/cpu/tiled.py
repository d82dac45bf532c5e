"""Takes the steps that give a statement the loops of a tiling."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tcsched.autoschedule.accesses import Operand
from tcsched.autoschedule.builder import ScheduleBuilder, T, as_consumer, ceil_div
from tcsched.autoschedule.cpu import copies
from tcsched.autoschedule.cpu.cost import TilingModel
from tcsched.autoschedule.cpu.prefetching import prefetch
from tcsched.autoschedule.cpu.register_tile import Tiling
from tcsched.autoschedule.summation import MAX_CHAIN, add_levels, block_loops, is_unbounded
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Leaf
from tcsched.loopnest.edit import Outcome

_UNROLLED_WORK = 160  # vector instructions in the innermost loop
_SHORT = 9  # iterations of a reduction loop that is unrolled whole
_ROWS_AHEAD = 16


def _pack_depth(leaf: Leaf, operand: Operand, loops: Sequence[str], parallel: int) -> int:
    """How many of `loops` a packed copy must be inside. It cannot go between parallel ones."""
    used = {var.name for read in operand.reads_in(leaf) for var in read.variables}
    depth = max((n for n, name in enumerate(loops, 1) if name in used), default=0)
    return depth and max(depth, parallel)


@dataclass(frozen=True)
class Enclosure:
    """Where a statement runs: inside `around`, of which the first `parallel` share the threads."""

    around: tuple[str, ...] = ()
    parallel: int = 0
    local: Mapping[Buffer, Sequence[int]] = field(default_factory=dict)
    sliding: bool = False  # the last loop around it computes only the new rows of `local`

    def pack_depth(self, leaf: Leaf, operand: Operand) -> int:
        if operand.source in self.local:
            return len(self.around)
        return _pack_depth(leaf, operand, self.around, self.parallel)


class TiledNest:
    """Each axis becomes up to three loops: over blocks, over a block's tiles, and in a tile."""

    def __init__(
        self,
        builder: ScheduleBuilder,
        stage: Stage,
        model: TilingModel,
        tiling: Tiling,
        enclosure: Enclosure,
    ) -> None:
        self.builder, self.stage, self.enclosure = builder, stage, enclosure
        self.summary, self.tiling, self.costs = model.summary, tiling, model.tiles
        self.columns = model.columns(tiling)
        self.exact = all(axis.exact for axis in self.summary.axes)
        self.parallel = model.estimate(tiling)[1] or (not self.exact and model.threads > 1)
        if model.threads > 1 and tiling.block != model.extents:
            self.parallel = self._pick("parallel", (False, True), self.parallel)
        self.outer: dict[int, str] = {}
        self.middle: dict[int, str] = {}
        self.inner: dict[int | None, str] = {}

    def build(self, epilogues: Sequence[Stage]) -> bool:
        """Says whether the epilogues were fused too."""
        builder, summary, tiling = self.builder, self.summary, self.tiling
        for number in range(len(summary.axes)):
            self._split(number)
        blocks = [self.outer[n] for n in summary.spatial if n in self.outer]
        if len(blocks) > 1 and self._pick("swap_blocks", (False, True), False):
            blocks.reverse()
        parts, passes = self._parts(self._passes())
        sums: list[str] = []
        is_wide = summary.needs_blocking and is_unbounded(builder, self.stage.name, passes)
        if summary.needs_blocking and not is_wide:
            passes, sums = block_loops(builder, self.stage.name, passes)
        tiles = [self.middle[n] for n in tiling.order if n in self.middle]
        terms = [self.middle[n] for n in summary.reducing if n in self.middle]
        tile = [self.inner[n] for n in (*tiling.unrolled, tiling.vector) if n in self.inner]
        dot: list[str] = []
        if terms and (group := self.costs.grouped(tiling)) > 1:
            terms[-1], *dot = builder.split(terms[-1], group)
        shared = parts + blocks
        builder.reorder(self.stage.name, [*shared, *passes, *tiles, *terms, *tile, *dot])
        for number in sorted(tiling.packed, key=self._packing_order):
            self._pack(number, shared + passes, len(shared) * self.parallel)

        # An element is finished only inside the loops that come before any of the reduction's.
        finishing = [] if parts else [*blocks, *([] if passes else tiles)]
        if epilogues and not finishing:
            around = self.enclosure.around
            finishing = [x for x in around[-1:] if not builder.is_inside(epilogues[0].name, x)]
        fused = [epilogue.name for epilogue in epilogues if finishing]
        for name in fused:
            builder.fuse_into(name, finishing[-1])
        before = builder.tree
        if parts:
            total = builder.do("rfactor", parts[0]).statements[-1]
            if summary.needs_blocking:
                copies.block_total(builder, total, tile)
        if is_wide and not parts and self._transposes_to_store():
            sums += blocks[-1:]  # so that the passes add along their vectors
        if self._needs_accumulator(passes):
            sums += [*shared, *passes, *tiles][-1:]
        add_levels(builder, self.stage.name, sums, widen=is_wide)
        added = Outcome(before, builder.tree).statements

        steps = self._short_terms(terms)
        if terms and tile and not steps and (factor := self._pick("unroll", (1, 2, 4), 1)) > 1:
            terms[-1], *steps = builder.split(terms[-1], factor)
        for name in (*tile[:-1], *dot, *steps):
            builder.do("unroll", name)
        if tile:
            builder.do("vectorize", tile[-1])
        for name in shared if self.parallel else ():
            builder.do("parallel", name)
        for name in added + fused:
            copies.finish_tile(builder, name, tile)
        prefetch(builder, self.stage.name, tiling, terms + tiles[::-1])
        for operand in (summary.operands[n] for n in self.columns if terms):
            if ahead := self._pick(f"column.{operand.label}", (0, 8, 32), _ROWS_AHEAD):
                builder.do("prefetch", operand.buffer.name, terms[-1], ahead)
        return bool(finishing)

    def _pick(self, name: str, options: Iterable[T], preferred: T) -> T:
        return self.builder.decisions.pick(f"{self.stage.name}.{name}", options, preferred)

    @property
    def _leaf(self) -> Leaf:
        return self.builder.place(self.stage.name)[1]

    def _split(self, number: int) -> None:
        builder, summary, tiling = self.builder, self.summary, self.tiling
        axis, tile, block = summary.axes[number], tiling.tile[number], tiling.block[number]
        name = builder.fuse(*axis.loops)
        # A symbolic extent may be far past its estimate, and then it needs its blocks after all.
        bounded = (
            summary.needs_blocking
            if axis.reduces
            else bool(tiling.packed) or number == summary.spatial[0]
        )
        whole = block >= axis.extent and (axis.exact or not bounded)
        accumulates = summary.reducing and not (axis.reduces or summary.scatter)
        if number == tiling.vector and not tiling.unrolled and not accumulates:
            # With no tile around it, a vector loop is left long, for the emitter to cut.
            if not whole:
                self.outer[number], name = builder.split(name, block)
            self.inner[number] = name
            return
        if number == tiling.vector or tile > 1:
            name, self.inner[number] = builder.split(name, tile)
        if whole:
            self.middle[number] = name
        elif block == tile:
            self.outer[number] = name
        else:
            self.outer[number], self.middle[number] = builder.split(name, ceil_div(block, tile))

    def _passes(self) -> list[str]:
        """The loops over the blocks of the reduction."""
        return [self.outer[n] for n in self.summary.reducing if n in self.outer]

    def _parts(self, passes: list[str]) -> tuple[list[str], list[str]]:
        """Shares the reduction's outermost loop among threads. Gives that loop, and the passes."""
        if self.tiling.parts == 1 or not passes or not self.parallel:
            return [], passes
        share = ceil_div(
            self.builder.estimate(self.builder.extent(self.stage.name, passes[0])),
            self.tiling.parts,
        )
        if not self.exact:
            share = max(share, 16)  # the parts are stored, and their count grows with the size
        if share <= 1:
            return passes[:1], passes[1:]
        outer, inner = self.builder.split(passes[0], share)
        return [outer], [inner, *passes[1:]]

    def _needs_accumulator(self, passes: list[str]) -> bool:
        """Whether the emitter cannot simply hold the target's own elements in registers."""
        summary, vector = self.summary, self.tiling.vector
        if not summary.reducing or summary.scatter:
            return False
        terms = summary.points(summary.reducing)
        if summary.needs_blocking and passes and (terms > MAX_CHAIN or not self.exact):
            return True
        if vector is None or self.costs.is_across(self.tiling):
            return False
        return not self.exact or summary.operands[0].strides.get(vector) != 1

    def _transposes_to_store(self) -> bool:
        """Whether the tile's vectors hold elements that are not neighbours in the target."""
        vector, indices = self.tiling.vector, self._leaf.write.indices
        if vector not in self.summary.spatial:
            return False
        is_last = Var(self.inner[vector]) in indices[-1].variables
        return not is_last or self.summary.operands[0].strides.get(vector) != 1

    def _packing_order(self, number: int) -> tuple[int, int]:
        """Padding comes first, and in the order in which it was planned."""
        sources = [read.buffer for read in loads(self.stage.value)]
        unpadded = self.summary.operands[number].unpadded
        return sources.index(unpadded) if unpadded else len(sources), number

    def _pack(self, number: int, outside: list[str], parallel: int) -> None:
        operand, group = self.summary.operands[number], self.costs.grouped(self.tiling)
        buffer, dtype, enclosure = operand.source, operand.buffer.dtype, self.enclosure
        loops = [
            *enclosure.around[: enclosure.pack_depth(self._leaf, operand)],
            *outside[: _pack_depth(self._leaf, operand, outside, parallel)],
        ]
        options: dict[str, object] = {"consumer": as_consumer(self.stage)}
        if self.tiling.vector in operand.strides or not (group > 1 or operand.unpadded):
            options["layout"] = "packed"
        elif buffer.strides is not None:  # it only needs widening or padding, in its own order
            steps = [-abs(self.builder.estimate(stride)) for stride in buffer.strides]
            options["layout"] = tuple(sorted(range(len(steps)), key=steps.__getitem__))
        if dtype.is_integer and dtype.size < min(self.summary.element, 4 // group):
            options["dtype"] = f"int{32 // group}"
        if dtype.is_short_float:
            options["dtype"] = "float"
        if operand.unpadded:
            options["padded"] = True
        if operand.read is not None:
            reads = [read for read in loads(self._leaf.stage) if read.buffer == buffer]
            options["read"] = reads.index(operand.read)
        name = self.builder.cache_read(buffer, *loops[-1:], **options)
        copies.finish_pack(self.builder, name, threads=not loops, group=group)

    def _short_terms(self, terms: list[str]) -> list[str]:
        """The innermost reduction loops, as far as they are short enough to write out."""
        summary, tiling, costs = self.summary, self.tiling, self.costs
        if costs.is_across(tiling) or costs.grouped(tiling) > 1:
            return []
        work = ceil_div(math.prod(tiling.tile), costs.lanes) * summary.work
        roomy = 2 * costs.registers(tiling) <= self.builder.machine.target.vector_registers
        subscripts = [dict(dim.steps).keys() for op in summary.operands for dim in op.dimensions]
        guarded = [
            dict(d.steps).keys() for op in summary.operands if op.guarded for d in op.dimensions
        ]
        found = []
        for number in reversed(summary.reducing):
            axis = summary.axes[number]
            work *= axis.extent
            # Along a stencil, unrolled steps share loads, which then need registers of their own.
            shares = any(number in axes and axes & set(tiling.unrolled) for axes in subscripts)
            whole = axis.exact and tiling.block[number] == axis.extent <= _SHORT
            # Written out, a step along the lanes of a guarded read has a constant mask.
            masks = any({number, tiling.vector} <= axes for axes in guarded)
            if not whole or not (masks or (work <= _UNROLLED_WORK and (roomy or not shares))):
                break
            found.append(self.middle[number])
        return [name for name in found if name in terms]

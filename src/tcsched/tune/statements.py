"""Schedules one statement, with the pointwise updates that follow it, by a chosen tiling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tcsched.expr import arith
from tcsched.expr.nodes import Buffer
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Loop
from tcsched.loopnest.prefetch import can_prefetch
from tcsched.loopnest.primitives.caching import cache_name
from tcsched.tune import copies, tiling
from tcsched.tune.band import Band, describe, merged
from tcsched.tune.cost import MAX_CHAIN, Model
from tcsched.tune.register_tile import Tiling, ceil_div
from tcsched.tune.draft import Draft

_UNROLLED_WORK = 160  # vector instructions in the innermost loop
_SHORT = 9  # iterations of a reduction loop that is unrolled whole
_PREFETCH_BYTES = 2048  # kept in flight ahead of a gather


@dataclass(frozen=True)
class Setting:
    """Where a statement runs: inside `around`, of which the first `parallel` share the threads."""

    around: tuple[str, ...] = ()
    parallel: int = 0
    local: Mapping[Buffer, Sequence[int]] = field(default_factory=dict)
    sliding: bool = False  # the last loop around it computes only the new rows of `local`


def schedule_statement(
    draft: Draft, stage: Stage, epilogues: Sequence[Stage], setting: Setting
) -> None:
    path, leaf = draft.place(stage.name)
    loops = [loop for loop in path if loop.name not in setting.around]
    left = list(epilogues)
    if loops:
        model, chosen = _choose(
            draft, stage.name, describe(draft, leaf, loops, setting.local), setting
        )
        left = _Nest(draft, stage, model, chosen, setting).build(epilogues)
    for epilogue in left:
        schedule_statement(draft, epilogue, (), setting)


def _pack_loop(draft: Draft, stage: str, buffer: Buffer, setting: Setting) -> tuple[int, int]:
    """How many of the surrounding loops a packed copy must be inside, and how often it is used."""
    path, leaf = draft.place(stage)
    around = [loop for loop in path if loop.name in setting.around]
    used = frozenset().union(*(x.variables for x in leaf.reads if x.buffer == buffer))
    depth = max((n for n, loop in enumerate(around, 1) if loop.var in used), default=0)
    depth = len(around) if buffer in setting.local else depth and max(depth, setting.parallel)
    return depth, math.prod(max(draft.estimate(loop.extent), 1) for loop in around[depth:])


def _bands(band: Band) -> list[Band]:
    """The band as it is, and with its innermost axes fused where that gives longer vectors."""
    found = [band]
    for reduces in (True, False):
        current = found[-1]
        while len(order := current.reducing if reduces else current.spatial) > 1:
            inner = current.axes[order[-1]].extent
            wide = inner >= 1024 or (not reduces and inner % 16 == 0 and inner >= 64)
            if band.scatter or wide or order[-2] + 1 != order[-1]:
                break
            if (longer := merged(current, order[-2], order[-1])) is None:
                break
            current = longer
        if current is not found[-1]:
            found.append(current)
    return found


def _choose(draft: Draft, stage: str, band: Band, setting: Setting) -> tuple[Model, Tiling]:
    threads = 1 if setting.around else draft.machine.threads
    shared = {
        n: _pack_loop(draft, stage, operand.buffer, setting)[1]
        for n, operand in enumerate(band.operands)
        if operand.packable
    }
    options = {}
    for variant in _bands(band):
        model = Model(variant, draft.machine, threads, shared)
        for cost, option in tiling.candidates(model):
            axes = [*option.unrolled, *([] if option.vector is None else [option.vector])]
            key = tuple((variant.axes[n].label, option.tile[n]) for n in axes), len(variant.axes)
            # Fewer, longer loops win a tie.
            options[key] = cost * (1 + 0.01 * len(variant.axes)), model, option
    best = min(options, key=lambda key: options[key][0])
    _, model, option = options[draft.decisions.pick(f"{stage}.tile", options, best)]
    return model, tiling.adjusted(model, option, draft.decisions, stage)


class _Nest:
    """Takes the steps that give a statement the loops of a tiling."""

    def __init__(
        self, draft: Draft, stage: Stage, model: Model, chosen: Tiling, setting: Setting
    ) -> None:
        self.draft, self.stage, self.model, self.setting = draft, stage, model, setting
        self.band, self.tiling = model.band, chosen
        self.outer: dict[int, str] = {}
        self.middle: dict[int, str] = {}
        self.inner: dict[int, str] = {}
        self.paired = model.tiles.is_paired(chosen)
        self._across = model.tiles.is_across(chosen)
        exact = all(axis.exact for axis in self.band.axes)
        self.parallel = model.estimate(chosen)[1] or (not exact and model.threads > 1)

    def build(self, epilogues: Sequence[Stage]) -> list[Stage]:
        """Gives back the epilogues that could not be fused."""
        draft, band, chosen = self.draft, self.band, self.tiling
        for number in range(len(band.axes)):
            self._split(number)
        blocks = [self.outer[n] for n in band.spatial if n in self.outer]
        passes = [self.outer[n] for n in band.reducing if n in self.outer]
        parts, passes = self._parts(passes)
        tiles = [self.middle[n] for n in chosen.order if n in self.middle]
        terms = [self.middle[n] for n in band.reducing if n in self.middle]
        tile = [self.inner[n] for n in (*chosen.unrolled, chosen.vector) if n in self.inner]
        pair = []
        if self.paired:
            terms[-1], *pair = draft.split(terms[-1], 2)
        passes, sums = self._short_chains(passes)
        outside = [*parts, *blocks, *passes]
        draft.reorder(self.stage.name, [*outside, *tiles, *terms, *tile, *pair])
        self._pack(parts + blocks, passes)

        home = (outside + tiles)[-1] if outside or tiles else None
        fuse_at = None if parts else (blocks or [None])[-1] if passes else home
        if fuse_at is None and not parts and self.setting.around:
            fuse_at = self.setting.around[-1]
        before = set(draft.tree.order)
        if fuse_at is not None:
            for epilogue in epilogues:
                draft.do("fuse_consumer", epilogue.name, fuse_at)
        target = self.stage.target.name
        if parts:
            draft.do("rfactor", parts[0])
        for loop in (*sums, *([home] if home and self._needs_accumulator(passes) else [])):
            target = draft.place(self.stage.name)[1].stage.target.name
            draft.do("cache_write", target, loop)
        added = [name for name in draft.tree.order if name not in before and "#init" not in name]
        if fuse_at is not None:
            added += [epilogue.name for epilogue in epilogues]
        self._set_kinds(parts + blocks, terms, tile, pair)
        short = [name.rpartition(".")[2].rstrip("_") for name in tile]
        for name in added:
            copies.finish_tile(draft, name, short)
        self._prefetch(terms + tiles[::-1])
        return [] if fuse_at is not None else list(epilogues)

    def _split(self, number: int) -> None:
        draft, axis, chosen = self.draft, self.band.axes[number], self.tiling
        name = draft.fuse(*axis.loops) if len(axis.loops) > 1 else axis.loops[0]
        tile, block = chosen.tile[number], chosen.block[number]
        whole = block >= axis.extent and (axis.exact or (axis.reduces and not self.band.rounds))
        if not axis.exact and axis.reduces and self.band.rounds and block >= axis.extent:
            last = number == self.band.reducing[-1]
            block = MAX_CHAIN // 2 * min(tile, self.model.tiles.lanes) if last else 1
        if not axis.exact and not axis.reduces and block >= axis.extent:
            whole = number != self.band.spatial[0] and not chosen.packed
            block = ceil_div(block, tile) * tile
        # With no tile around it, a vector loop is left whole for the emitter to cut.
        plain = (
            number == chosen.vector
            and not chosen.unrolled
            and (axis.reduces or not self.band.reducing)
        )
        if number == chosen.vector or tile > 1:
            if plain and not whole:
                self.outer[number], name = draft.split(name, block)
            if plain:
                self.inner[number] = name
                return
            name, self.inner[number] = draft.split(name, tile)
        if whole:
            self.middle[number] = name
        elif block == tile:
            self.outer[number] = name
        else:
            self.outer[number], self.middle[number] = draft.split(name, ceil_div(block, tile))

    def _loop(self, name: str) -> Loop:
        return next(loop for loop in self.draft.place(self.stage.name)[0] if loop.name == name)

    def _parts(self, passes: list[str]) -> tuple[list[str], list[str]]:
        """Shares out the reduction's outermost loop, if the other axes give too few tasks."""
        if self.tiling.parts == 1 or not passes or not self.parallel:
            return [], passes
        count = self.draft.estimate(self._loop(passes[0]).extent)
        if arith.constant(self._loop(passes[0]).extent) is None:
            count = 64 * self.tiling.parts
        if count <= self.tiling.parts:
            return passes[:1], passes[1:]
        outer, inner = self.draft.split(passes[0], ceil_div(count, self.tiling.parts))
        return [outer], [inner, *passes[1:]]

    def _short_chains(self, passes: list[str]) -> tuple[list[str], list[str]]:
        """The passes, split as needed, and those whose iterations each need a sum of their own."""
        limit, chain = MAX_CHAIN // 4, 1
        loops: list[str] = []
        sums: list[str] = []
        for name in reversed(passes):
            extent = arith.constant(self._loop(name).extent) or limit * limit
            while self.band.rounds and chain * extent > limit:
                if (room := limit // chain) > 1:
                    name, inner = self.draft.split(name, room)
                    loops.insert(0, inner)
                    extent = ceil_div(extent, room)
                sums.insert(0, name)
                chain = 1
            loops.insert(0, name)
            chain *= extent
        return loops, sums

    def _needs_accumulator(self, passes: list[str]) -> bool:
        """Whether the emitter cannot simply hold the target's own elements in registers."""
        band, vector = self.band, self.tiling.vector
        if not band.reducing or band.scatter:
            return False
        exact = all(axis.exact for axis in band.axes)
        terms = math.prod(band.axes[n].extent for n in band.reducing)
        if band.rounds and passes and (terms > MAX_CHAIN or not exact):
            return True
        if vector is None or self._across:
            return False
        return not exact or band.operands[0].strides.get(vector) != 1

    def _pack(self, shared: list[str], passes: list[str]) -> None:
        draft, setting, outside = self.draft, self.setting, shared + passes
        for number in sorted(self.tiling.packed):
            buffer = self.band.operands[number].buffer
            path, leaf = draft.place(self.stage.name)
            used = {var.name for x in leaf.reads if x.buffer == buffer for var in x.variables}
            depth = max((n for n, name in enumerate(outside, 1) if name in used), default=0)
            depth = depth and max(depth, len(shared) * self.parallel)
            around = _pack_loop(draft, self.stage.name, buffer, setting)[0]
            loop = outside[depth - 1] if depth else setting.around[around - 1] if around else None
            options = {"layout": "packed", "consumer": self.stage.target.name}
            if buffer.dtype.is_integer and buffer.dtype.size < self.band.element:
                options["dtype"] = "int16" if self.paired else "int32"
            if buffer.dtype.label == "uint32" and "dtype" in options:
                del options["dtype"]
            if self.paired and self.tiling.vector not in self.band.operands[number].strides:
                del options["layout"]
            name = cache_name(draft.tree, buffer.name)
            draft.do("cache_read", buffer.name, *([loop] if loop else []), **options)
            copies.finish_pack(draft, name, threads=loop is None)

    def _set_kinds(
        self, shared: list[str], terms: list[str], tile: list[str], pair: list[str]
    ) -> None:
        draft, band, chosen = self.draft, self.band, self.tiling
        for name in (*tile[:-1], *pair):
            draft.do("unroll", name)
        if tile:
            draft.do("vectorize", tile[-1])
        for name in shared if self.parallel else ():
            draft.do("parallel", name)
        lanes = math.prod(chosen.tile) / (self.model.tiles.lanes if tile else 1)
        work = max(lanes, 1) * band.work
        roomy = self.model.tiles.registers(chosen) * 2 <= draft.machine.target.vector_registers
        for number in reversed(band.reducing) if not (self._across or self.paired) else ():
            axis = band.axes[number]
            work *= chosen.block[number]
            # Along a stencil, unrolled steps share loads, which then need registers of their own.
            shares = any(
                number in dict(dim.steps) and dict(dim.steps).keys() & set(chosen.unrolled)
                for operand in band.operands
                for dim in operand.dimensions
            )
            whole = axis.exact and chosen.block[number] == axis.extent <= _SHORT
            if not whole or work > _UNROLLED_WORK or (shares and not roomy):
                break
            if self.middle.get(number) in terms:
                draft.do("unroll", self.middle[number])

    def _prefetch(self, loops: list[str]) -> None:
        """Asks early for the rows of a large table, whose addresses the hardware cannot foresee."""
        draft = self.draft
        _, leaf = draft.place(self.stage.name)
        for access in leaf.reads:
            buffer, inner = access.buffer, loads(access)[1:]
            size = draft.estimate(arith.product(buffer.shape)) * buffer.dtype.size
            if not inner or buffer not in draft.tree.inputs or size <= draft.machine.l2:
                continue
            used = {var.name for load in inner for var in load.variables}
            moving = [name for name in loops if name in used]
            same = [x for x in leaf.reads if x.buffer == buffer]
            vector = self.inner.get(-1 if self.tiling.vector is None else self.tiling.vector)
            if (
                moving
                and vector not in used
                and same == [access]
                and can_prefetch(draft.tree, access)
            ):
                row = max(math.prod(self.tiling.tile) * buffer.dtype.size, draft.machine.line)
                draft.do("prefetch", buffer.name, moving[0], ceil_div(_PREFETCH_BYTES, row))

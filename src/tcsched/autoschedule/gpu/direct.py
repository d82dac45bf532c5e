"""Takes the steps for a kernel that reads its operands where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import takewhile

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.dataflow import reads_of
from tcsched.autoschedule.gpu import steps
from tcsched.autoschedule.gpu.direct_cost import HELD, ThreadLayout
from tcsched.autoschedule.gpu.parts import KernelStage, KernelStages
from tcsched.autoschedule.gpu.steps import THREAD_X, THREAD_Y
from tcsched.autoschedule.summation import add_levels, block_fused
from tcsched.bounds import region
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stage import Stage
from tcsched.loopnest.edit import find_loop

_MAX_VECTOR = 16


class DirectKernel:
    def __init__(self, builder: ScheduleBuilder, parts: KernelStages, layout: ThreadLayout) -> None:
        self.builder, self.parts, self.layout = builder, parts, layout
        self.home: str | None = None  # the loop in which a thread has its rows
        self.inner: dict[str, str | None] = {}  # by statement, the last loop around its tile
        self.lanes: list[str] = []

    def build(self) -> None:
        builder, parts, layout = self.builder, self.parts, self.layout
        self._statement(parts.root, self._tile_rows(), parts.kernel.root.epilogues)
        for buffer in parts.kernel.members:
            self._member(buffer)
        for buffer, reader in parts.rereads.items():
            if self.home and layout.holds(reader) and self._wants_to_hold(buffer):
                self._hold_row(buffer, reader)
        for buffer in self._read_before_branches():
            if self._wants_to_hold(buffer):
                self._hold_tile(buffer)
        across = layout.across or layout.lanes == 1
        if self.home:
            steps.launch(builder, self.home, layout.rows, THREAD_X if across else THREAD_Y)
        for name in self.lanes:
            builder.do("bind", name, THREAD_Y if across else THREAD_X)

    def _loops(self, part: KernelStage, axes: Iterable[int]) -> list[str]:
        return [name for n in axes for name in part.summary.axes[n].loops]

    def _tile_rows(self) -> list[str]:
        """Makes the loop `home`, and gives the loops of the root's tile."""
        builder, root = self.builder, self.parts.root.stage.name
        outer: list[str] = []
        tile: list[str] = []
        for axis, size in zip(self.parts.rows, self.layout.tile, strict=True):
            name = builder.fuse(*axis.loops)
            if size == 1:
                outer.append(name)
            elif size == axis.extent and axis.exact and outer:
                tile.append(name)
            else:
                name, inner = builder.split(name, size)
                outer.append(name)
                tile.append(inner)
        if outer:
            others = [loop.name for loop in builder.place(root)[0] if loop.name not in outer]
            builder.reorder(root, [*outer, *others])
            self.home = builder.fuse(*outer)
        return tile

    def _member(self, buffer: Buffer) -> None:
        own = [part for part in self.parts.all if part.stage.target == buffer]
        host = own[0].host
        place = self.inner[host.name] if host else self.home
        if place:
            options = {"keep": True} if buffer in self.parts.kernel.kept else {}
            self.builder.do("compute_at", buffer.name, place, **options)
        for part in own:
            if host:
                self._hosted(part, place)
            else:
                self._statement(part, self._loops(part, part.rows), ())

    def _statement(self, part: KernelStage, tile: list[str], epilogues: Sequence[Stage]) -> None:
        """Schedules the loops of a statement that are inside `home`."""
        builder, stage, layout = self.builder, part.stage, self.layout
        idle = [n for n in part.summary.spatial if n not in part.rows and n not in part.columns]
        lane, columns, vector = self._share_columns(stage.name, self._loops(part, part.columns))
        private = self._loops(part, part.private)
        # The last loop gets the wide stores. Wide loads are found wherever the tile has them.
        last = [*vector, *tile] if part.combines and self._size(stage, tile) > 1 else tile + vector
        tile = [*self._loops(part, idle), *last]
        # Columns that index registers are written out, and go inside any loops that are not.
        held, columns = (columns, []) if layout.writes_out(part) else ([], columns)
        builder.reorder(stage.name, [*lane, *columns, *private, *held, *tile])
        terms = [*columns, *private] if part.combines else private
        terms, sums = block_fused(builder, stage, terms, self._size(stage, vector))
        serial = terms if part.combines else [*columns, *terms]
        room = layout.room(part, self._size(stage, [*held, *tile]))
        serial, unrolled = self._unrolled(stage.name, serial, room, sums)
        self._write_out(stage.name, [*unrolled, *held, *tile], bool(tile))
        around = [*lane, *serial, *held]
        self.inner[stage.name] = around[-1] if around else self.home
        leaf = builder.place(stage.name)[1]
        finished = [self.home, *takewhile(lambda name: not leaf.contends(Var(name)), around)][-1]
        is_kept = stage.reducer and stage.target in self.parts.kernel.kept
        if finished and (part is self.parts.root or is_kept):
            steps.finish(builder, stage, epilogues, finished)
        if lane and part.combines:
            self._combine(lane[0])
        self.lanes += lane
        add_levels(builder, stage.name, sums)

    def _size(self, stage: Stage, loops: Sequence[str]) -> int:
        return math.prod(steps.extent_of(self.builder, stage.name, name) or 1 for name in loops)

    def _share_columns(
        self, stage: str, columns: list[str]
    ) -> tuple[list[str], list[str], list[str]]:
        """The loop over the lanes, the serial loops and the vector loop, where there are any."""
        builder, lanes, width = self.builder, self.layout.lanes, self.layout.vector
        if not columns:
            return [], [], []
        vector: list[str] = []
        builder.reorder(stage, columns)
        if width > 1:
            columns[-1], *vector = builder.split(columns[-1], width)
        if lanes == 1:
            return [], columns, vector
        names = [loop.name for loop in builder.place(stage)[0]]
        between = names[names.index(columns[0]) : names.index(columns[-1]) + 1]
        builder.reorder(stage, [*(x for x in between if x not in columns), *columns])
        turn, lane = builder.split(builder.fuse(*columns), lanes)
        return [lane], [turn], vector

    def _unrolled(
        self, stage: str, serial: list[str], room: float, sums: list[str]
    ) -> tuple[list[str], list[str]]:
        """The serial loops, split as needed, and those of them to write out."""
        free = serial[serial.index(sums[-1]) + 1 :] if sums else serial
        extents = [steps.extent_of(self.builder, stage, name) for name in free]
        depth, factor = steps.unrolled_depth(extents, room)
        at = len(serial) - depth
        if factor > 1:
            serial = [*serial[: at - 1], *self.builder.split(serial[at - 1], factor), *serial[at:]]
        return serial, serial[at:]

    def _write_out(self, stage: str, loops: list[str], in_vectors: bool) -> None:
        vector = None
        if in_vectors and 1 < (steps.extent_of(self.builder, stage, loops[-1]) or 0) <= _MAX_VECTOR:
            vector = loops[-1]
        steps.unroll(self.builder, loops, vector)

    def _combine(self, lane: str) -> None:
        """Has each lane fold its own terms. Side by side, they then combine them together."""
        builder = self.builder
        (total,) = builder.do("rfactor", lane).statements
        path, leaf = builder.place(total)
        (loop,) = (x for x in path if leaf.contends(x.var))
        if self.layout.across:
            builder.do("unroll", loop.name)
        else:
            self.lanes.append(loop.name)

    def _hosted(self, part: KernelStage, place: str | None) -> None:
        """Writes out a member that each step of its reader computes for itself."""
        builder, name = self.builder, part.stage.name
        loops = [x.name for x in steps.loops_of(builder, name, place)]
        terms = [x for x in self._loops(part, part.summary.reducing) if x in loops]
        tile = [x for x in loops if x not in terms]
        builder.reorder(name, [*terms, *tile])
        steps.unroll(builder, [*terms, *tile])
        self.inner[name] = terms[-1] if terms else place

    def _wants_to_hold(self, buffer: Buffer) -> bool:
        name = f"{self.parts.root.stage.name}.hold.{buffer.name}"
        return self.builder.decisions.wants(name, True)

    def _read_before_branches(self) -> list[Buffer]:
        """The tensors of which a thread needs a small box. No load moves up past a branch, so if
        the arithmetic has any, these would be fetched one wait after another."""
        builder, parts = self.builder, self.parts
        if not (self.home and self.layout.lanes == 1 and any(x.branches for x in parts.all)):
            return []
        ((outer, home),) = find_loop(builder.tree, self.home)
        operands = [x for part in parts.all if part.branches and not part.host for x in part.stored]
        found, room = [], HELD
        for buffer in dict.fromkeys(x.buffer for x in operands if x.packable):
            if sites := region.read_sites(home.body, buffer):
                box = region.storage_for(builder.tree, (*outer, home), sites).extent
                size = arith.constant(arith.product(box)) or math.inf
                read = sum(builder.count(x.extent for x in s.loops) for s in sites)
                written_out = all(x.kind != "serial" for site in sites for x in site.loops)
                is_vector = size == arith.constant(box[-1]) and size * buffer.dtype.size <= 16
                if size <= min(room, read) and written_out and not is_vector:
                    found.append(buffer)
                    room -= int(size)
        return found

    def _hold_tile(self, buffer: Buffer) -> None:
        name = self.builder.cache_read(buffer, self.home)
        self._write_out(name, [x.name for x in steps.loops_of(self.builder, name, self.home)], True)

    def _hold_row(self, buffer: Buffer, reader: KernelStage) -> None:
        """Reads a row once, into the registers of the threads that use it."""
        builder = self.builder
        name = builder.cache_read(buffer, self.home)
        loops = [loop.name for loop in steps.loops_of(builder, name, self.home)]
        read = next(x for x in reads_of(reader.stage) if x.buffer == buffer)
        dim = read.indices.index(Var(*self._loops(reader, reader.columns)))
        tile = [*loops[:dim], *loops[dim + 1 :]]
        lane, turns, vector = self._share_columns(name, [loops[dim]])
        builder.reorder(name, [*lane, *turns, *tile, *vector])
        self._write_out(name, [*turns, *tile, *vector], True)
        self.lanes += lane

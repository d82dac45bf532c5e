"""The settings of a kernel that reads its operands where they lie.

A thread has a `tile` of rows. `lanes` threads share those rows' columns, `vector` at a time: side
by side in a warp, or with `across` in different warps, so that a warp goes along the rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tcsched.autoschedule.accesses import LoopAxis
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.gpu import splitting
from tcsched.autoschedule.gpu.direct_cost import HELD, DirectEstimate, ThreadLayout
from tcsched.autoschedule.gpu.groups import KernelGroup
from tcsched.autoschedule.gpu.knobs import Knobs, Point
from tcsched.autoschedule.gpu.parts import KernelStages, is_coarse
from tcsched.autoschedule.gpu.steps import THREADS, VECTOR_BYTES, needs_terms

_TILE = 64  # points of a thread's tile
_MAX_ACROSS = 64  # partial results that one thread combines


class DirectModel:
    def __init__(self, builder: ScheduleBuilder, kernel: KernelGroup, may_split: bool) -> None:
        self.gpu, self.parts = builder.gpu, KernelStages(builder, kernel)
        self.summary = self.parts.root.summary
        self._tiles = [f"tile.{axis.label}" for axis in self.parts.rows]
        options = self._options(may_split and not kernel.kept)
        if any(part.combines and needs_terms(builder, part.stage) for part in self.parts.all):
            options["lanes"] = [1]
        coupled = ["parts", "lanes", "threads", *self._tiles]
        self.knobs = Knobs(options, self._cost, self._seeds(options), coupled)

    def layout(self, point: Point) -> ThreadLayout:
        tile, lanes = [point[name] for name in self._tiles], point["lanes"]
        rows = max(point["threads"] // lanes, 1)
        return ThreadLayout(
            tile, rows, lanes, bool(point["across"]), point["vector"], point["unroll"]
        )

    def _options(self, may_split: bool) -> dict[str, list[int]]:
        parts, root = self.parts.all, self.parts.root
        widest = VECTOR_BYTES // min(x.buffer.dtype.size for p in parts for x in p.summary.operands)
        spread = [part for part in parts if part.columns and not part.host]
        columns = max((part.summary.points(part.columns) for part in spread), default=1)
        lasts = [part.summary.axes[part.columns[-1]] for part in spread]
        is_light = all(
            part.summary.points(part.columns) <= HELD for part in spread if part is not root
        )
        may_split = may_split and root.combines and is_light
        options: dict[str, list[int]] = {
            "parts": splitting.options(self.summary) if may_split else [1],
            "lanes": [1 << n for n in range(11) if 1 << n < 2 * columns],
            "across": [False, True] if root.rows and columns > 1 else [False],
            "vector": [n for n in (1, 2, 4, 8, 16) if n <= widest and _divides(n, lasts)],
        }
        for name, n in reversed(list(zip(self._tiles, root.rows, strict=True))):
            most = max(widest, 9) if name == self._tiles[-1] else 16
            most = 1 if len(parts) > 1 and is_coarse(self.summary, n) else most
            options[name] = _tile_options(self.summary.axes[n], most)
        options["threads"] = [32, 64, 128, 256, 512] if root.rows else [1]
        options["unroll"] = [16, 64, 256, 1024] if any(x.columns for x in parts) else [64]
        return options

    def _seeds(self, options: dict[str, list[int]]) -> Iterator[Point]:
        plain = {"parts": 1, "lanes": 1, "threads": THREADS, "unroll": 64}
        wide = dict.fromkeys(self._tiles[-1:], 4)
        yield plain | wide
        yield plain | {"vector": 4, "threads": 128}
        if len(options["lanes"]) > 1:
            yield plain | dict.fromkeys(self._tiles[-1:], 8) | {"threads": 64, "unroll": 1024}
            rows = math.prod(axis.extent for axis in self.parts.rows)
            for parts in dict.fromkeys([1, max(2 * self.gpu.multiprocessors // rows, 1)]):
                for lanes in (8, 32, 256, 1024):
                    yield plain | {"lanes": lanes, "vector": 4, "parts": parts}
            for parts in dict.fromkeys([1, max(16384 // rows, 1)]):
                yield plain | {"lanes": 8, "across": True, "parts": parts}
                yield plain | wide | {"lanes": 32, "across": True, "parts": parts}

    def _cost(self, point: Point) -> float:
        layout = self.layout(point)
        if layout.across and not (1 < layout.lanes <= _MAX_ACROSS and layout.rows > 1):
            return math.inf
        if math.prod(layout.tile) > _TILE:
            return math.inf
        return DirectEstimate(self.gpu, self.parts, layout, point["parts"]).cycles()


def _tile_options(axis: LoopAxis, most: int) -> list[int]:
    """Sizes that leave no remainder, and powers of two that leave little."""
    sizes = [1, *(n for n in (2, 4, 8, 16) if 4 * n <= axis.extent or not axis.exact)]
    sizes += [n for n in (*range(2, 10), 16) if axis.exact and axis.extent % n == 0]
    return sorted({n for n in sizes if n <= most})


def _divides(vector: int, axes: Sequence[LoopAxis]) -> bool:
    return vector == 1 or any(a.extent % vector == 0 or a.extent >= 64 * vector for a in axes)

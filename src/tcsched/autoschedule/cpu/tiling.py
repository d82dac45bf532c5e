"""The tilings of a statement, as named decisions, and the cost model's pick among them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

from tcsched.autoschedule.builder import Decisions, ceil_div
from tcsched.autoschedule.cpu.cost import PAGES, TilingModel
from tcsched.autoschedule.cpu.register_tile import Tiling
from tcsched.autoschedule.descent import coordinate_descent
from tcsched.autoschedule.summation import MAX_CHAIN

_SEEDS = 3  # register tiles, for each vector axis, whose blocks are worked out
_OFFERED = 24  # register tiles, for each vector axis, that a search may try
_SHARED_WORK = 7  # a pointwise tile pays if its rows share this many instructions, or one division
_MAX_CODE = 2000  # instructions in a tile, which then compiles in about a second
_SHORT_PASS = 256
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 1024, 4096)
_CUTS = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)

Alternatives = dict[Hashable, Tiling]


def candidates(model: TilingModel) -> list[tuple[float, Tiling]]:
    """The most promising register tiles, each with the blocks that suit it best.

    Then come others that a search may try, at an infinite cost: `descend` gives them blocks.
    """
    found, others = [], []
    for vector in _vector_axes(model):
        tiles = sorted(_register_tiles(model, vector), key=lambda t: _roughly(model, t))
        # The best large and the best small tile over each set of axes, for variety.
        shapes = {(*t.unrolled, sum(t.tile) > 8 + t.tile[vector or 0]): t for t in reversed(tiles)}
        found += sorted(shapes.values(), key=lambda t: _roughly(model, t))[:_SEEDS]
        others += tiles[:_OFFERED]
    least = min(_roughly(model, tiling) for tiling in found)
    best = [descend(model, t) for t in found if _roughly(model, t) <= 2.5 * least]
    best.sort(key=lambda pair: pair[0])
    best[0] = min([best[0], *_restarts(model, best[0][1])], key=lambda pair: pair[0])
    return best + [(math.inf, t) for t in others if _roughly(model, t) <= 2 * least]


def _restarts(model: TilingModel, tiling: Tiling) -> Iterator[tuple[float, Tiling]]:
    """More descents, from changes that pay only together with other block sizes."""
    longest = _longest_passes(model, tiling)
    if longest != tiling:
        for packed in (tiling.packed, *(tiling.packed ^ {n} for n in _packable(model))):
            yield _settle(model, replace(longest, packed=packed), held=("cut", "pack"))
    if tiling.parts == 1 and ("parts", -1) in _names(model):
        for parts in [n for n in _part_counts(model) if 1 < n <= model.threads][-1:]:
            whole = _in_parts(model, replace(longest, block=_whole(model, longest)), parts)
            yield _settle(model, whole, held=("parts",))


def _longest_passes(model: TilingModel, tiling: Tiling) -> Tiling:
    return [tiling, *_cuts(model, tiling).values()][-1]


def _whole(model: TilingModel, tiling: Tiling) -> tuple[int, ...]:
    axes = zip(model.summary.axes, tiling.block, strict=True)
    return tuple(size if axis.reduces else axis.extent for axis, size in axes)


def adjusted(model: TilingModel, tiling: Tiling, decisions: Decisions, stage: str) -> Tiling:
    """`tiling` after each of its decisions has been put to `decisions`."""
    summary = model.summary
    for kind, n in _names(model):
        options = _options(model, tiling, (kind, n))
        current = next((key for key, option in options.items() if option == tiling), None)
        subject = (
            "" if n < 0 else summary.axes[n].label if kind == "block" else summary.operands[n].label
        )
        name = ".".join(filter(None, (stage, kind, subject)))
        tiling = options.get(decisions.pick(name, options, current), tiling)
    return tiling


def _vector_axes(model: TilingModel) -> list[int | None]:
    summary = model.summary
    useful = [n for n, axis in enumerate(summary.axes) if axis.extent > 1]
    if summary.scatter:
        # An axis that also moves a computed subscript has no stride, and so sorts last.
        plain = [
            n for n in summary.spatial if summary.operands[0].strides.get(n)
        ] or summary.spatial
        return [n for n in plain[-1:] if n in useful] or [None]
    contiguous = [
        n for n in useful if any(op.strides.get(n) in (1, -1, 2) for op in summary.operands)
    ]
    # An axis that few operands move along is made contiguous by packing those.
    reusing = [
        n
        for n in summary.spatial
        if summary.reducing
        and n in useful
        and any(n not in op.strides for op in summary.operands[1:])
    ]
    widest = sorted(useful, key=lambda n: -summary.axes[n].extent)[:1]
    found = [*dict.fromkeys([*contiguous, *reusing, *widest])]
    # Under a condition, lanes that lie far apart are gathered one by one.
    guarded = [op for op in summary.operands if op.unpadded or op.guarded]
    near = [n for n in found if all(abs(op.strides.get(n) or 0) <= 4 for op in guarded)]
    return [*(near or found)] or [None]


def _register_tiles(model: TilingModel, vector: int | None) -> Iterator[Tiling]:
    summary, lanes, extents = model.summary, model.tiles.lanes, model.extents
    registers = model.machine.target.vector_registers
    ones = [1] * len(extents)
    if vector is None:
        yield _seed(model, None, tuple(ones))
        return
    across = summary.axes[vector].reduces
    most = ceil_div(extents[vector], lanes)
    others = [n for n in summary.spatial if n != vector and extents[n] > 1 and not summary.scatter]
    shapes: list[dict[int, int]] = [{}]
    if summary.reducing:
        sizes = {n: range(2, min(extents[n], registers - 3) + 1) for n in others}
        shapes += [{n: size} for n in others for size in sizes[n]]
        reusing = [n for n in others if any(n not in op.strides for op in summary.operands[1:])]
        # The rows of a tile over y and u also share their reads of X(y + u).
        subscripts = [dict(dim.steps) for op in summary.operands for dim in op.dimensions]
        sliding = [x for s in subscripts for x in combinations([n for n in others if n in s], 2)]
        for a, b in dict.fromkeys([*combinations(reusing[-4:], 2), *sliding]):
            shapes += [{a: x, b: y} for x in sizes[a][:5] for y in sizes[b][:5]]
    else:
        # A tile pays here if its rows share costly work, or to transpose an operand.
        for n in others:
            if sum(count for count, axes in summary.operations if n not in axes) >= _SHARED_WORK:
                shapes += [{n: min(extents[n], size)} for size in (4, 8)]
        transposed = [op for op in summary.operands if op.strides.get(vector, 0) not in (0, 1)]
        rows = [n for n in others if any(op.strides.get(n) == 1 for op in transposed)]
        shapes += [{n: min(extents[n], 16 // summary.element * k)} for n in rows for k in (1, 2, 4)]
    for shape in shapes:
        counts = [1] if across and shape else [4] if across else [1, 2, 3, 4, 6, 7, 8]
        counts = sorted({min(count, most) for count in counts if summary.reducing or count <= 2})
        for count in counts:
            if math.prod(shape.values()) * count >= registers and summary.reducing:
                break
            sized = shape | {vector: min(count * lanes, extents[vector])}
            tiling = _seed(model, vector, tuple([sized.get(n, 1) for n in range(len(extents))]))
            fits = model.tiles.registers(tiling) <= registers
            fits = fits and model.tiles.instructions(tiling) <= _MAX_CODE
            # The least tile is offered even if it spills, so that there always is one.
            if fits or (count == counts[0] and not shape):
                yield tiling


def _seed(model: TilingModel, vector: int | None, tile: tuple[int, ...]) -> Tiling:
    """A tiling with one block, and with the operands packed that would otherwise be gathered."""
    summary = model.summary
    packed = frozenset(
        n
        for n in _packable(model)
        if vector is not None
        and not summary.axes[vector].reduces
        and (
            summary.operands[n].strides.get(vector, 0) not in (0, 1)
            or summary.operands[n].buffer.dtype.size < summary.element
        )
    )
    return Tiling(vector, tile, model.extents, tuple(summary.spatial), packed | summary.padded)


def _packable(model: TilingModel) -> list[int]:
    """The operands that are read more than once."""
    summary = model.summary
    points = math.prod(model.extents)
    return [
        n
        for n, op in enumerate(summary.operands)
        if n
        and op.packable
        and not op.unpadded
        and op.strides
        and summary.reducing
        and points * model.serves.get(n, 1) >= 2 * math.prod(model.extents[a] for a in op.strides)
    ]


def _roughly(model: TilingModel, tiling: Tiling) -> float:
    packing = (
        model.packing(n, tiling, model.extents) / model.serves.get(n, 1) for n in tiling.packed
    )
    return sum(model.tiles.cycles(tiling)) + sum(packing)


def descend(model: TilingModel, tiling: Tiling) -> tuple[float, Tiling]:
    """Changes one decision at a time, for as long as that helps."""
    tiling = _longest_passes(model, tiling)
    starts = [tiling]
    # Packing pays only together with the right blocks, so both ways are followed to the end.
    along = [n for n in _packable(model) if tiling.vector in model.summary.operands[n].strides]
    if not tiling.packed.issuperset(along):
        starts.append(replace(tiling, packed=tiling.packed.union(along)))
    # An operand that is packed only to be widened needs wide blocks, and those need short passes.
    if any(
        n not in along and model.summary.operands[n].buffer.dtype.is_short_float
        for n in tiling.packed
    ):
        starts += [option for cut, option in _cuts(model, starts[-1]).items() if cut == _SHORT_PASS]
    # A column that is read in place does best in the longest passes that the TLB can hold.
    if model.columns(starts[-1]):
        starts += [option for cut, option in _cuts(model, starts[-1]).items() if cut == PAGES]
    return min((_settle(model, start) for start in starts), key=lambda pair: pair[0])


def _settle(model: TilingModel, tiling: Tiling, held: tuple[str, ...] = ()) -> tuple[float, Tiling]:
    def moves(name: tuple[str, int], current: Tiling) -> Iterable[Tiling]:
        return _options(model, current, name).values()

    coordinates = [partial(moves, name) for name in _names(model) if name[0] not in held]
    tiling = coordinate_descent(tiling, model.cost, coordinates, rounds=3)
    return model.cost(tiling), tiling


def _names(model: TilingModel) -> list[tuple[str, int]]:
    summary = model.summary
    names = [("block", n) for n in reversed(summary.spatial) if model.extents[n] > 1]
    names += [("order", -1), *(("pack", n) for n in _packable(model))]
    return names + (
        [("cut", -1), ("parts", -1)] if summary.reducing and not summary.scatter else []
    )


def _options(model: TilingModel, tiling: Tiling, decision: tuple[str, int]) -> Alternatives:
    kind, n = decision
    if kind == "block":
        tile, extent = tiling.tile[n], model.extents[n]
        tiles = ceil_div(extent, tile)
        counts = {*_COUNTS, *(model.threads * k for k in (1, 2, 4, 8))}
        sizes = {min(ceil_div(tiles, count) * tile, extent) for count in (*counts, tiles)}
        block = tiling.block
        return {s: replace(tiling, block=(*block[:n], s, *block[n + 1 :])) for s in sorted(sizes)}
    if kind == "pack":
        return {
            False: replace(tiling, packed=tiling.packed - {n}),
            True: replace(tiling, packed=tiling.packed | {n}),
        }
    if kind == "order":
        natural = model.summary.spatial
        tiled = [n for n in natural if tiling.tile[n] > 1]
        orders = [natural]
        for moved in tiled:
            rest = [n for n in natural if n != moved]
            orders += [[*rest, moved], [moved, *rest]]
        labels = [tuple(model.summary.axes[n].label for n in order) for order in orders]
        return {k: replace(tiling, order=tuple(o)) for k, o in zip(labels, orders, strict=True)}
    if kind == "cut":
        return _cuts(model, tiling)
    return {count: _in_parts(model, tiling, count) for count in _part_counts(model)}


def _part_counts(model: TilingModel) -> list[int]:
    first = model.extents[model.summary.reducing[0]]
    threads = model.threads
    shares = (threads // 16, threads // 4, threads, 2 * threads, 4 * threads)
    return sorted({1, *(min(n, first) for n in shares if n > 1 and threads > 1)})


def _in_parts(model: TilingModel, tiling: Tiling, parts: int) -> Tiling:
    first = model.summary.reducing[0]
    tile, block = tiling.tile[first], list(tiling.block)
    block[first] = min(block[first], ceil_div(ceil_div(model.extents[first], parts), tile) * tile)
    return replace(tiling, parts=parts, block=tuple(block))


def _cuts(model: TilingModel, tiling: Tiling) -> Alternatives:
    """The ways to cut the reduction, by about how many terms lie inside the cut."""
    summary = model.summary
    if not summary.reducing or summary.scatter:
        return {}
    lanes = min(math.prod(tiling.tile[n] for n in summary.reducing), model.tiles.lanes)
    terms = math.prod(model.extents[n] for n in summary.reducing)
    exact = all(summary.axes[n].exact for n in summary.reducing)
    limit = MAX_CHAIN * lanes if summary.needs_blocking else terms
    found: Alternatives = {}
    longest = min(terms, limit)
    for wanted in (*(cut for cut in _CUTS if 4 * lanes <= cut < longest), longest):
        block, left = list(tiling.block), wanted
        for n in reversed(summary.reducing):
            extent, unit = model.extents[n], tiling.tile[n]
            size = max(min(left, extent), 1)
            if size < extent:  # equal pieces, so that the last is not a sliver
                unit = max(unit, 16) if size >= 64 else unit
                size = ceil_div(ceil_div(extent, ceil_div(extent, size)), unit) * unit
            block[n], left = min(size, extent), left // extent
        option = replace(tiling, block=tuple(block))
        if not (summary.needs_blocking and found and _chain(model, option) > 9 * MAX_CHAIN // 8):
            found[wanted] = _in_parts(model, option, tiling.parts) if exact else option
    return found


def _chain(model: TilingModel, tiling: Tiling) -> int:
    """The terms that one lane adds in a pass. A vector axis may be an outer one, or ragged."""
    lanes = {tiling.vector: model.tiles.lanes}
    return math.prod(ceil_div(tiling.block[n], lanes.get(n, 1)) for n in model.summary.reducing)

"""Array padding: lengthens rows in shared memory, so that a warp's accesses use different banks.

Before `pad_banks`:
    shared float T#1[32, 32];  // strides 32, 1
After:
    shared float T#1[32, 32];  // strides 33, 1
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tcsched.codegen.cuda.abi import ALIGNMENT
from tcsched.codegen.cuda.nodes import Intrinsic, Shape, ThreadAccess
from tcsched.codegen.cuda.ownership import Table, tabulate, thread_indices
from tcsched.codegen.cuda.tiles import tile_extent
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Load
from tcsched.expr.stmt import For, Stmt, Store
from tcsched.expr.traverse import loads, walk
from tcsched.hardware.gpu import WARP
from tcsched.lower.traverse import element_of

_BANKS, _WORD = 32, 4
_PADDED_DIMENSIONS = 3


def _with_pads(buffer: Buffer, pads: Sequence[int]) -> Buffer:
    """`pads[d]` elements follow each step along dimension d."""
    strides = [1] * len(buffer.shape)
    for dim in reversed(range(len(strides) - 1)):
        strides[dim] = strides[dim + 1] * int(buffer.shape[dim + 1]) + pads[dim]
    return Buffer(buffer.name, buffer.dtype, buffer.shape, strides)


def elements(buffer: Buffer) -> int:
    """How many elements a buffer with constant, decreasing strides takes."""
    assert buffer.strides is not None
    return max(int(buffer.shape[0]) * int(buffer.strides[0]) if buffer.shape else 1, 1)


def runs(stmt: Stmt) -> dict[str, int]:
    """For each buffer, the most elements of a row that one instruction may move.

    Besides the wide accesses that are written out, the compiler joins those of an unrolled loop.
    """
    found: dict[str, int] = {}
    for item in walk(stmt):
        spans: list[tuple[Load, int]] = []
        if isinstance(item, Intrinsic):
            spans = [(element, item.span) for element in item.read]
        elif isinstance(item, For) and (extent := tile_extent(item)):
            stores = [element_of(x) for x in walk(item) if isinstance(x, Store)]
            for element in (x for x in (*loads(item), *stores) if x.indices):
                terms, _ = arith.terms_of(element.indices[-1])
                if terms.pop(item.var, 0) == 1:
                    most = ALIGNMENT // element.dtype.size
                    spans.append((element, math.gcd(extent, most, *terms.values())))
        for element, span in spans:
            if span > found.get(element.buffer.name, 1):
                found[element.buffer.name] = span
    return found


def aligned_rows(buffer: Buffer, *, wide: bool) -> Buffer:
    """With `wide`, every row starts where a wide access can."""
    pads = [0] * len(buffer.shape)
    per_access = ALIGNMENT // buffer.dtype.size
    if wide and len(pads) > 1 and int(buffer.shape[-1]) > per_access:
        pads[-2] = -int(buffer.shape[-1]) % per_access
    return _with_pads(buffer, pads)


def padded(
    buffer: Buffer, uses: Sequence[ThreadAccess], spans: Mapping[str, int], block: Shape
) -> Buffer:
    """The padding, in whole wide accesses, with which the first warp takes the fewest passes."""
    assert buffer.strides is not None
    rank, size = len(buffer.shape), buffer.dtype.size
    if rank < 2 or not uses:
        return buffer
    warp = {axis: table[:WARP] for axis, table in thread_indices(block).items()}
    patterns: dict[tuple[bytes, int], tuple[Table, int]] = {}
    for use in uses:
        table = np.stack([tabulate(index, warp) for index in use.element.indices], axis=1)
        key = (table - table[0]).tobytes(), use.span
        patterns[key] = table - table[0], patterns.get(key, (table, 0))[1] + use.trips

    def passes(option: Buffer) -> int:
        strides = np.array([int(stride) for stride in option.strides or ()])
        return sum(
            trips * _passes(table @ strides * size, span * size)
            for (_, span), (table, trips) in patterns.items()
        )

    step = max(_WORD // size, spans.get(buffer.name, 1), *(use.span for use in uses))
    strides = [int(stride) for stride in buffer.strides]
    pads = [strides[d] - strides[d + 1] * int(buffer.shape[d + 1]) for d in range(rank - 1)]
    best, least = buffer, passes(buffer)
    for dim in reversed(range(max(rank - 1 - _PADDED_DIMENSIONS, 0), rank - 1)):
        start = chosen = pads[dim]
        for extra in range(step, min(_BANKS * _WORD // size, strides[dim] // 2 + 1), step):
            pads[dim] = start + extra
            if (cost := passes(option := _with_pads(buffer, pads))) < least:
                best, least, chosen = option, cost, pads[dim]
        pads[dim] = chosen
    return best


def _passes(addresses: Table, width: int) -> int:
    """The hardware serves 128 bytes' worth of lanes at a time, and one word of each bank a pass."""
    lanes = min(WARP, _BANKS * _WORD // width)
    total = 0
    for first in range(0, len(addresses), lanes):
        words = set((addresses[first : first + lanes] // _WORD).tolist())
        total += int(np.bincount([word % _BANKS for word in words]).max())
    return total

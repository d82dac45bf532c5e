"""Estimates how many cycles a kernel takes, from what each of its blocks asks of the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tcsched.autoschedule import accesses
from tcsched.autoschedule.accesses import Operand
from tcsched.autoschedule.builder import ceil_div
from tcsched.autoschedule.gpu.steps import VECTOR_BYTES
from tcsched.expr.builtins import builtin
from tcsched.expr.nodes import Binary, Call
from tcsched.expr.reducers import IDEMPOTENT
from tcsched.expr.speculation import usual_nodes
from tcsched.expr.stage import Stage
from tcsched.expr.types import FLOAT64, INDEX
from tcsched.hardware.gpu import REGISTER_FILE, WARP, Gpu

LAUNCH = 3000  # cycles that one more kernel costs
LATENCY = 600  # of a load that misses L1
LINE, SECTOR = 128, 32
MAX_REGISTERS = 255

_SCHEDULERS = 4  # of a multiprocessor
_BLOCK_START = 100  # cycles of a multiprocessor
_L2_ALONE, _L2_SHARE = 48, 22  # bytes a cycle for one multiprocessor, and for each if all ask


class BlockUsage(NamedTuple):
    """What one block uses. `instructions` and `wavefronts` (cycles of L1) are for each warp."""

    threads: int
    registers: float
    shared: float
    instructions: float
    wavefronts: float
    traffic: float  # bytes to and from L2
    waiting: float  # cycles in which a warp can do nothing
    tail: float = 0  # instructions after its last load
    results: float = 0  # bytes that it stores only at its end


def resident_blocks(gpu: Gpu, threads: int, registers: float, shared: float) -> int:
    """How many blocks a multiprocessor holds at once; 0 if one would spill or does not fit."""
    warps = ceil_div(threads, WARP)
    if registers > MAX_REGISTERS or shared > gpu.shared_per_block or threads > 1024:
        return 0
    in_scheduler = REGISTER_FILE // _SCHEDULERS // (WARP * 8 * math.ceil(registers / 8))
    return min(
        gpu.blocks_per_multiprocessor,
        gpu.threads_per_multiprocessor // WARP // warps,
        _SCHEDULERS * in_scheduler // warps,
        int(gpu.shared_per_multiprocessor // (shared + 1024)),
    )


def cycles(gpu: Gpu, blocks: int, usage: BlockUsage) -> float:
    resident = resident_blocks(gpu, usage.threads, usage.registers, usage.shared)
    if not resident:
        return math.inf
    each = ceil_div(blocks, gpu.multiprocessors)
    warps = each * ceil_div(usage.threads, WARP)
    issue = ceil_div(warps, _SCHEDULERS) * usage.instructions
    transfer = usage.traffic * max(each / _L2_ALONE, blocks / gpu.multiprocessors / _L2_SHARE)
    waves = max(each / resident, 1) / 2 + ceil_div(each, resident) / 2
    chain = waves * (usage.waiting + 1.3 * usage.instructions)
    # These overlap, but never perfectly.
    limits = issue, warps * usage.wavefronts, transfer, chain, each * _BLOCK_START
    overlapped = sum(limit**3 for limit in limits) ** (1 / 3)
    # Memory has nothing to do while the last blocks finish.
    drain = 0.5 * usage.tail * warps * min(resident / each, 1) / _SCHEDULERS
    idle = 0.15 * waves * usage.waiting + min(drain, transfer / 2)
    idle += 0.7 * min(each, resident) * usage.results / _L2_ALONE
    return LAUNCH + float(0.9 * overlapped + 0.1 * sum(limits) + idle)


def padded_bytes(row: int, counts: Sequence[int]) -> float:
    """The most shared memory that an array can take once it is padded against bank conflicts.

    `row` is in bytes, and `counts` has the other extents, innermost first.
    """
    total = float(row + -row % VECTOR_BYTES)
    for count in counts:
        total = (total + min(LINE, total / 2)) * count if count > 1 else total
    return total


def work_of(gpu: Gpu, stage: Stage) -> float:
    """Issue slots for the arithmetic of one point."""
    work, dtype = accesses.work_of(stage.value, stage.reducer), stage.value.dtype
    work -= 2 * (stage.reducer in IDEMPOTENT)
    costs = [builtin(x.name).cost for x in set(usual_nodes(stage.value)) if isinstance(x, Call)]
    work -= sum(cpu - own for cpu, own in costs if own is not None)
    if dtype is FLOAT64:
        work *= 2 if gpu.architecture in (80, 90, 100) else 32
    return max(work, 0.5) * (2 if dtype.is_integer else 1)


def branches(stage: Stage) -> bool:
    """Whether its arithmetic has a slow path, as a division has."""
    return any(
        (isinstance(x, Call) and builtin(x.name).cost.gpu is None)
        or (isinstance(x, Binary) and x.op in ("/", "%") and x.dtype is not INDEX)
        for x in usual_nodes(stage.value)
    )


def distinct(operand: Operand, spans: Sequence[int]) -> int:
    """How many elements a box of points reads."""
    count = 1
    for dim in operand.dimensions:
        product = math.prod([spans[n] for n, _ in dim.steps])
        count *= min(dim.reach(spans), product * (1 + dim.spread)) if dim.linear else product
    return min(count, operand.taps * math.prod([spans[n] for n in operand.strides]))


def store_waste(operand: Operand, width: float, gap: float, run: float) -> float:
    """Bytes sent for each one stored, as every store sends whole sectors. A warp writes runs of
    `run` elements, `width` at a time from lanes that are `gap` apart."""
    size = operand.buffer.dtype.size
    return max(min(gap * size, SECTOR) / (width * size), SECTOR / (run * size), 1)


def vector_width(operand: Operand, spans: Sequence[int]) -> int:
    """How many elements of a box of points one aligned access can move."""
    if not operand.dimensions or operand.dimensions[0].spread:
        return 1
    row, *others = operand.dimensions
    if row.stride != 1 or not row.linear:
        return 1
    run, width = 1, VECTOR_BYTES // operand.buffer.dtype.size
    for axis, step in sorted(row.steps, key=lambda pair: pair[1]):
        if step == run:
            run *= spans[axis]
        else:
            width = math.gcd(width, step)
    return math.gcd(width, run, *(dim.stride for dim in others))


def load_width(operand: Operand, spans: Sequence[int], extents: Sequence[int]) -> float:
    """The mean width of a load. Unlike a store, it can fetch a stencil's row in several pieces."""
    if not operand.dimensions or not all(dim.linear for dim in operand.dimensions):
        return 1
    row, *others = operand.dimensions
    run = row.reach(spans)
    if row.stride != 1 or run > (1 + row.spread) * math.prod(spans[n] for n, _ in row.steps):
        return 1
    starts = [step * spans[n] for n, step in row.steps if spans[n] != extents[n]]
    widest = VECTOR_BYTES // operand.buffer.dtype.size
    width = math.gcd(widest, *starts, *(dim.stride for dim in others))
    return run / (run // width + (run % width).bit_count())

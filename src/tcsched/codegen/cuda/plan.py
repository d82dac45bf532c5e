"""Takes one kernel from thread loops to the statements of a thread, and places its storage."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tcsched.codegen.cuda import banks, ownership
from tcsched.codegen.cuda.barriers import Barriers
from tcsched.codegen.cuda.matrix import expand_products
from tcsched.codegen.cuda.nodes import (
    Access,
    Fold,
    Piece,
    Setting,
    Shape,
    accesses,
    allocating,
    label_of,
    map_statements,
    needs_whole_warps,
    thread_facts,
)
from tcsched.codegen.cuda.patches import load_patches
from tcsched.codegen.cuda.pipeline import Pipeline
from tcsched.codegen.cuda.threads import Spread, block_shape
from tcsched.codegen.cuda.tiles import unguarded
from tcsched.codegen.cuda.vectors import Vectors
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Load, Node
from tcsched.expr.stmt import Allocate, For, Stmt, Store
from tcsched.expr.traverse import replace_buffers, rewrite, walk
from tcsched.hardware.gpu import WARP
from tcsched.lower.partition import specialized

# The driver sets this much aside for every thread that the device can hold at once.
MAX_THREAD_BYTES = 16 << 10


@dataclass(frozen=True)
class Plan:
    """`common` names the buffers through which the threads of a block pass values."""

    block: Shape
    body: Stmt
    shared: tuple[Buffer, ...]
    common: frozenset[str]
    registers: int  # that the arrays which outlive a barrier take


def plan(body: Stmt, facts: Facts, setting: Setting) -> Plan:
    names, body = setting.names, _bounded(body, facts)
    allocated = _allocated(body)
    body = specialized(expand_products(body, {b.name for b in allocated}, names), facts)
    block = block_shape(body)
    if block[0] % WARP and needs_whole_warps(body):
        raise ScheduleError(
            f"a tensorized loop needs whole warps, but its block has {block[0]} threads on "
            f"threadIdx.x; make that a multiple of {WARP}"
        )
    spread = Spread(body, block, setting)
    facts = thread_facts(facts, block)
    body = specialized(spread.body, facts)

    uses = _by_name(body, facts)
    storage = {buffer.name: buffer for buffer in spread.storage if buffer.name in uses}
    inner = {buffer.name for buffer in _allocated(body)}
    remote = uses.keys() - storage.keys() - inner
    written = [name for name in uses.keys() - inner if any(x.verb != "reads" for x in uses[name])]
    owned = {name: ownership.digits_of(uses[name], block) for name in written}
    owned |= {name: None for name in storage if label_of(name) in setting.doubled}
    private = {b: digits for n, b in storage.items() if (digits := owned.get(n)) is not None}
    kept = {buffer: ownership.private(buffer, digits) for buffer, digits in private.items()}
    body = _privatized(body, private, kept)
    _check_constant([*storage.values(), *_allocated(body)])

    runs = banks.runs(body)
    rows = {b: banks.aligned_rows(b, wide=n in runs) for n, b in storage.items() if b not in kept}
    memory = {*(buffer.name for buffer in rows), *remote} - set(setting.unaligned)
    vectors = Vectors(memory, remote, facts, names)
    pipeline = Pipeline(setting.homes, vectors)
    body = pipeline.apply(replace_buffers(body, rows))
    common = frozenset(name for name, digits in owned.items() if digits is None)
    body = specialized(Barriers(common).place(body), facts)
    body = specialized(_tiled(body, facts), facts)
    body = vectors.widen(load_patches(body, vectors, (memory & remote) - set(written)))

    uses = _by_name(body, facts)
    final = [pipeline.doubled.get(buffer, buffer) for buffer in rows.values()]
    pads = {b: banks.padded(b, uses[b.name], runs, block) for b in final if b.name in uses}
    body = allocating(list(kept.values()), replace_buffers(body, pads))
    _check_thread_bytes(body)
    words = sum(-(-_bytes(buffer) // 4) for buffer in (*kept.values(), *pipeline.in_flight))
    return Plan(block, body, tuple(pads.values()), common, words)


def _allocated(stmt: Stmt) -> list[Buffer]:
    return [item.buffer for item in walk(stmt) if isinstance(item, Allocate)]


def _bounded(stmt: Stmt, facts: Facts) -> Stmt:
    """Gives an allocation of symbolic size, such as min(N, 4), the most that it can need."""
    larger = {}
    for buffer in _allocated(stmt):
        if any(extent.variables for extent in buffer.shape):
            most = [facts.upper(extent) for extent in buffer.shape]
            if all(map(math.isfinite, most)):
                larger[buffer] = Buffer(buffer.name, buffer.dtype, [max(int(n), 0) for n in most])
    return replace_buffers(stmt, larger) if larger else stmt


def _by_name(stmt: Stmt, facts: Facts) -> dict[str, list[Access]]:
    found: dict[str, list[Access]] = {}
    for use in accesses(stmt, facts):
        found.setdefault(use.element.buffer.name, []).append(use)
    return found


def _privatized(
    stmt: Stmt, digits: Mapping[Buffer, list[ownership.Digit]], kept: Mapping[Buffer, Buffer]
) -> Stmt:
    own = set(kept.values())

    def rule(item: Node) -> Node:
        match item:
            case Load(buffer, indices) if buffer in kept:
                return Load(kept[buffer], ownership.private_indices(indices, digits[buffer]))
            case Store(buffer, indices, value, reducer) if buffer in kept:
                place = ownership.private_indices(indices, digits[buffer])
                return Store(kept[buffer], place, value, reducer)
            case Fold(target, value, reducer) if target.buffer in own:
                return Store(target.buffer, target.indices, value, reducer)
        return item

    return rewrite(stmt, rule) if kept else stmt


def _tiled(stmt: Stmt, facts: Facts) -> Stmt:
    if isinstance(stmt, Piece):
        return Piece(unguarded(stmt.body, facts), stmt.ahead)
    if isinstance(stmt, For):
        facts = facts.within(stmt.var, stmt.start, stmt.stop)
    return map_statements(stmt, lambda item: _tiled(item, facts))


def _bytes(buffer: Buffer) -> int:
    return math.prod(int(extent) for extent in buffer.shape) * buffer.dtype.size


def _check_constant(buffers: list[Buffer]) -> None:
    for buffer in buffers:
        if any(arith.constant(extent) is None for extent in buffer.shape):
            raise ScheduleError(
                f"{label_of(buffer.name)!r} is stored inside a kernel, so its size must be a "
                f"constant, not {' x '.join(map(str, buffer.shape))}; store it at a loop further "
                "in, or outside the block loops"
            )


def _check_thread_bytes(body: Stmt) -> None:
    buffers = set(_allocated(body))
    if (needed := sum(map(_bytes, buffers))) > MAX_THREAD_BYTES:
        largest = label_of(max(buffers, key=_bytes).name)
        raise ScheduleError(
            f"each thread needs {needed} bytes of its own, most of all for {largest!r}, and "
            f"{MAX_THREAD_BYTES} are allowed; use a smaller tile, or bind its loops to threads"
        )

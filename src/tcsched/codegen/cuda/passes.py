"""The passes that take one kernel from thread loops to the statements of a thread."""

from __future__ import annotations

import math

from tcsched.codegen.cuda import banks, ownership
from tcsched.codegen.cuda.barriers import Barriers
from tcsched.codegen.cuda.matrix import expand_products
from tcsched.codegen.cuda.nodes import (
    KernelContext,
    Shape,
    Shared,
    ThreadAccess,
    accesses,
    label_of,
    thread_facts,
)
from tcsched.codegen.cuda.pipeline import DoubleBuffering
from tcsched.codegen.cuda.preloading import preload_tiles
from tcsched.codegen.cuda.threads import SpmdLowering, block_shape
from tcsched.codegen.cuda.tiles import partition_tiles
from tcsched.codegen.cuda.vectors import WideAccesses
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer
from tcsched.expr.stmt import Stmt, allocated
from tcsched.expr.traverse import replace_buffers
from tcsched.lower.passes import Observer, run_passes
from tcsched.lower.simplify import simplify
from tcsched.lower.traverse import buffers_allocated

# The driver sets this much aside for every thread that the device can hold at once.
MAX_THREAD_BYTES = 16 << 10


class KernelPlan:
    """Runs the passes over a kernel, and keeps what they learn of its block and its storage."""

    def __init__(self, body: Stmt, facts: Facts, context: KernelContext, observe: Observer) -> None:
        self._context = context
        self.facts = facts
        self.block: Shape = (1, 1, 1)
        self.shared: list[Buffer] = []  # the storage of a block
        self.common: set[str] = set()  # the buffers through which its threads pass values
        self.registers = 0  # that the arrays which outlive a barrier take
        self._private: list[Buffer] = []
        self._remote: set[str] = set()  # the buffers in global memory
        self._written: set[str] = set()
        self._runs: dict[str, int] = {}
        passes = [
            ("expand_products", self._expand_products),
            ("lower_threads", self._lower_threads),
            ("privatize", self._privatize),
            ("double_buffer", self._double_buffer),
            ("insert_barriers", self._insert_barriers),
            ("partition_tiles", lambda x: simplify(partition_tiles(x, self.facts), self.facts)),
            ("preload_tiles", lambda x: preload_tiles(x, self._vectors(), self._written)),
            ("widen_accesses", lambda x: self._vectors().widen(x)),
            ("pad_banks", self._pad_banks),
        ]
        body = run_passes(body, passes, lambda name, x: observe(name, self._declared(x)))
        self.body = allocated(self._private, body)
        _check_thread_bytes(self.body)

    def _expand_products(self, body: Stmt) -> Stmt:
        body = _bounded(body, self.facts)
        on_chip = {buffer.name for buffer in buffers_allocated(body)}
        return simplify(expand_products(body, on_chip, self._context.names), self.facts)

    def _lower_threads(self, body: Stmt) -> Stmt:
        self.block = block_shape(body)
        self.facts = thread_facts(self.facts, self.block)
        lowering = SpmdLowering(body, self.block, self._context)
        self.shared = lowering.storage
        return simplify(lowering.body, self.facts)

    def _privatize(self, body: Stmt) -> Stmt:
        uses, inner = _by_name(body, self.facts), buffers_allocated(body)
        storage = {buffer.name: buffer for buffer in self.shared if buffer.name in uses}
        outer = uses.keys() - {buffer.name for buffer in inner}
        self._remote = outer - storage.keys()
        self._written = {name for name in outer if any(x.verb != "reads" for x in uses[name])}
        owned = {name: ownership.digits_of(uses[name], self.block) for name in self._written}
        owned |= {name: None for name in storage if label_of(name) in self._context.doubled}
        self.common = {name for name, digits in owned.items() if digits is None}
        private = {b: digits for n, b in storage.items() if (digits := owned.get(n)) is not None}
        self.shared = [buffer for buffer in storage.values() if buffer not in private]
        _check_constant([*storage.values(), *inner])
        body, self._private = ownership.privatized(body, private)
        self.registers += _words(self._private)
        return body

    def _double_buffer(self, body: Stmt) -> Stmt:
        self._runs = banks.runs(body)
        rows = {b: banks.aligned_rows(b, wide=b.name in self._runs) for b in self.shared}
        pipeline = DoubleBuffering(self._context.doubled_at, self._vectors())
        body = pipeline.apply(replace_buffers(body, rows))
        self.shared = [pipeline.doubled.get(buffer, buffer) for buffer in rows.values()]
        self.registers += _words(pipeline.in_flight)
        return body

    def _insert_barriers(self, body: Stmt) -> Stmt:
        return simplify(Barriers(self.common).place(body), self.facts)

    def _pad_banks(self, body: Stmt) -> Stmt:
        uses = _by_name(body, self.facts)
        used = [buffer for buffer in self.shared if buffer.name in uses]
        self.shared = [banks.padded(b, uses[b.name], self._runs, self.block) for b in used]
        return replace_buffers(body, dict(zip(used, self.shared, strict=True)))

    def _declared(self, body: Stmt) -> Stmt:
        return Shared(tuple(self.shared), allocated(self._private, body))

    def _vectors(self) -> WideAccesses:
        memory = {*(buffer.name for buffer in self.shared), *self._remote}
        aligned = memory - self._context.unaligned
        return WideAccesses(aligned, self._remote, self.facts, self._context.names)


def _bounded(stmt: Stmt, facts: Facts) -> Stmt:
    """Gives an allocation of symbolic size, such as min(N, 4), the most that it can need."""
    larger = {}
    for buffer in buffers_allocated(stmt):
        if any(extent.variables for extent in buffer.shape):
            most = [facts.upper(extent) for extent in buffer.shape]
            if all(map(math.isfinite, most)):
                larger[buffer] = Buffer(buffer.name, buffer.dtype, [max(int(n), 0) for n in most])
    return replace_buffers(stmt, larger) if larger else stmt


def _by_name(stmt: Stmt, facts: Facts) -> dict[str, list[ThreadAccess]]:
    found: dict[str, list[ThreadAccess]] = {}
    for use in accesses(stmt, facts):
        found.setdefault(use.element.buffer.name, []).append(use)
    return found


def _words(buffers: list[Buffer]) -> int:
    return sum(-(-_bytes(buffer) // 4) for buffer in buffers)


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
    buffers = set(buffers_allocated(body))
    if (needed := sum(map(_bytes, buffers))) > MAX_THREAD_BYTES:
        largest = label_of(max(buffers, key=_bytes).name)
        raise ScheduleError(
            f"each thread needs {needed} bytes of its own, most of all for {largest!r}, and "
            f"{MAX_THREAD_BYTES} are allowed; use a smaller tile, or bind its loops to threads"
        )

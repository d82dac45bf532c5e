"""Emits addresses and reads, each in the cheapest form that its stride and its mask allow."""

from __future__ import annotations

from collections.abc import Sequence

from tcsched.codegen.llvm import scalars
from tcsched.codegen.llvm.ir import PTR, Register, Type, Value
from tcsched.codegen.llvm.memory import BufferMemory
from tcsched.codegen.llvm.nodes import LANE, Lanes, at_first_lane
from tcsched.codegen.llvm.padded_reads import ROW, is_inside, load_padded, padded_read, table
from tcsched.codegen.llvm.registers import cell_of
from tcsched.codegen.llvm.state import FunctionState, Neighbours
from tcsched.codegen.llvm.unrolling import MAX_SPANNED
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Checked, Expr, Load, Select
from tcsched.expr.stmt import Stmt, Store
from tcsched.expr.traverse import substitute, walk
from tcsched.expr.types import BOOL
from tcsched.lower.traverse import certain_parts, items_of

NOTHING = "@nothing"  # what a scalar load reads when its branch is not taken


class Reads(FunctionState):
    def memory(self, buffer: Buffer, *, hoist: bool = False) -> BufferMemory:
        scalar = "i8" if buffer.dtype is BOOL else scalars.scalar_of(buffer.dtype)
        depth, version = self.writer.depth, self.versions[buffer]
        floor = self.invariant.get(buffer, depth) if hoist else depth
        in_bytes = buffer.name in self.in_bytes
        return BufferMemory(self.writer, self.target, scalar, version, floor, in_bytes)

    def address(self, buffer: Buffer, index: Expr) -> Value:
        """The constant part comes last, so that neighbours share a pointer."""
        terms, offset = arith.terms_of(index)
        memory, pointer = self.memory(buffer), self.pointers[buffer]
        if LANE in index.variables:
            return memory.at(pointer, self.value(index))
        if terms:
            pointer = memory.at(pointer, self.value(arith.from_terms(terms)))
        return memory.at(pointer, offset)

    def register(self, buffer: Buffer, index: Expr) -> Register | None:
        """The register that holds an element, if its buffer is in registers."""
        if buffer not in self.registers:
            return None
        cell = cell_of(index, self.lanes)
        assert cell is not None
        return self.registers[buffer][cell]

    def load(self, access: Load) -> Value:
        buffer, (index,) = access.buffer, access.indices
        if (register := self.register(buffer, index)) is not None:
            return register.load()
        # In a branch, a value that the statement has read anyway needs no mask.
        key = access, self.versions[buffer]
        if key in self.reads:
            return self.reads[key]
        if self.maybe_none and self._is_harmless(access, self.facts):
            with self.state(mask=None, maybe_none=False):
                return self.load(access)
        value = self._from_memory(buffer, index)
        value = value.compare("!=", 0) if buffer.dtype is BOOL else value
        if not self.maybe_none:
            self.reads[key] = value
        return value

    def _is_harmless(self, access: Load, facts: Facts) -> bool:
        """Whether a read may be made in the lanes where `?:` does not choose it."""
        return (
            not self.branched
            and access.buffer.name not in self.strided
            and is_inside(access, facts)
        )

    def _from_memory(self, buffer: Buffer, index: Expr) -> Value:
        stride = coefficient(index, LANE)
        if stride == 0:
            pointer, reached = self.address(buffer, index), self.reached()
            if reached is not None:
                pointer = reached.select(pointer, Value(self.writer, PTR, NOTHING))
            # A load must stay behind the check of its subscript.
            hoist = self.mask is None and not any(isinstance(x, Checked) for x in walk(index))
            return self.memory(buffer, hoist=hoist).load(pointer)
        assert self.lanes is not None
        memory, count = self.memory(buffer), arith.constant(self.lanes.count)
        if stride is not None and count is not None and self.mask is None:
            pointer = self.address(buffer, at_first_lane(index))
            if stride == 1:
                return memory.leading(pointer, count, self.width)
            return memory.strided(pointer, stride, count, self.width, self._near(buffer, index))
        if count is not None and self.mask is None and (pattern := _lane_pattern(index, count)):
            pointer = self.address(buffer, pattern[0])
            if (value := memory.scattered(pointer, pattern[1], self.width)) is not None:
                return value
        if count is None and (whole := self.whole_vector(buffer, index)) is not None:
            active, value = self.active(), memory.load(whole, self.width)
            assert active is not None
            return active.select(value, 0)
        active = self.active() or self.writer.const(1, Type("i1", self.width))
        # Dynamic sizes give every tile a ragged version, and where LLVM uses no gather
        # instruction, a mask costs it a branch for each lane.
        is_ragged = not self.lanes.count.variables.isdisjoint(self.sizes)
        if is_ragged and stride is not None and 1 < stride <= MAX_SPANNED and memory.has_masks:
            first = self.address(buffer, at_first_lane(index))
            return memory.masked_strided(first, stride, active)
        pointer = self.address(buffer, at_first_lane(index) if stride == 1 else index)
        return memory.masked_load(pointer, active)

    def whole_vector(self, buffer: Buffer, index: Expr) -> Value | None:
        """The address of a ragged vector in scratch memory, if all its lanes may be touched.

        That spares a processor with no masked loads and stores a branch for each lane.
        """
        if buffer not in self.private or self.memory(buffer).has_masks or self.mask is not None:
            return None
        first = at_first_lane(index)
        ends = (Load(buffer, (arith.add(first, lane),)) for lane in (0, self.width - 1))
        if coefficient(index, LANE) == 1 and all(is_inside(end, self.facts) for end in ends):
            return self.address(buffer, first)
        return None

    def padded(self, expr: Select) -> Value | None:
        count = arith.constant(self.lanes.count) if self.lanes else 1
        found = padded_read(expr, count) if count else None
        if found is None or found.read.buffer in self.registers:
            return None
        if self.mask is not None:
            facts = self.facts.assume(found.uniform).within(LANE, found.first, found.stop)
            if not self._is_harmless(found.read, facts):
                return None
        buffer, index = found.read.buffer, found.read.indices[0]
        if buffer.name in self.in_bytes:
            return None
        memory = self.memory(buffer)
        start = arith.add(at_first_lane(index), found.first * found.stride)
        offset = arith.terms_of(start)[1] % ROW
        row = self.address(buffer, arith.sub(start, offset))
        if found.uniform != arith.TRUE:
            row = self.value(found.uniform).select(row, table(self.writer, found.fill))
        near = self._near(buffer, index, found.uniform) if abs(found.stride) > 1 else range(1)
        value = load_padded(memory, memory.at(row, offset), found, self.width, near)
        return scalars.cast(value, found.read.dtype, expr.dtype, self.target)

    def _near(self, buffer: Buffer, index: Expr, condition: Expr = arith.TRUE) -> range:
        """The run of offsets around `index` at which this block reads the same pattern."""
        assert self.lanes is not None
        terms, offset = arith.terms_of(index)
        key = buffer, arith.from_terms(terms), self.lanes.count, condition
        offsets, low, high = self.neighbours.get(key, set()), 0, 1
        while offset + low - 1 in offsets:
            low -= 1
        while offset + high in offsets:
            high += 1
        return range(low, high)


def _lane_pattern(index: Expr, count: int) -> tuple[Expr, list[int]] | None:
    """`index` as a base and a constant for each lane, as `4 * i + LANE / 2` is."""
    terms, _ = arith.terms_of(index)
    moving = arith.from_terms({a: c for a, c in terms.items() if LANE in a.variables})
    if moving.variables != {LANE}:
        return None
    offsets = [arith.constant(substitute(moving, {LANE: arith.add(n)})) for n in range(count)]
    known = [offset for offset in offsets if offset is not None]
    return (arith.sub(index, moving), known) if len(known) == count else None


def neighbours_in(stmts: Sequence[Stmt]) -> Neighbours:
    """The strided reads that a block makes under one condition, which can share their loads."""
    found: Neighbours = {}
    for lanes in (stmt for stmt in stmts if isinstance(stmt, Lanes)):
        body = items_of(lanes.body)
        count = arith.constant(lanes.count)
        reads: list[tuple[Load, Expr]] = []
        for item in (x for s in body if isinstance(s, Store) for x in certain_parts(s.value)):
            if isinstance(item, Load):
                reads.append((item, arith.TRUE))
            elif count and (x := padded_read(item, count)) and x.whole:
                reads.append((x.read, x.uniform))
        for load, condition in reads:
            if coefficient(load.indices[0], LANE) not in (0, 1, None):
                terms, offset = arith.terms_of(load.indices[0])
                key = load.buffer, arith.from_terms(terms), lanes.count, condition
                found.setdefault(key, set()).add(offset)
    return found

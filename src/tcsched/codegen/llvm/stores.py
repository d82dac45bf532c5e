"""Emits stores and folds, and keeps the elements that they update in registers."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from tcsched.codegen.llvm import scalars, streaming
from tcsched.codegen.llvm.ir import Register, Type, Value
from tcsched.codegen.llvm.nodes import LANE, Lanes, at_first_lane
from tcsched.codegen.llvm.registers import (
    Cell,
    CellUse,
    Uses,
    cell_of,
    lane_sums,
    lie_inside,
    resident_cells,
)
from tcsched.codegen.llvm.values import Values
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.nodes import Buffer, Expr, Load
from tcsched.expr.stmt import EMPTY, Block, Stmt, Store
from tcsched.expr.traverse import loads
from tcsched.expr.types import BOOL


class Stores:
    def __init__(self, values: Values, streamed: Collection[Buffer]) -> None:
        self.values, self.writer, self._streamed = values, values.writer, streamed
        # One partial result in each lane, for an element that a vector loop reduces into.
        self._sums: dict[Buffer, dict[tuple[Cell, int], Register]] = {}

    def emit(self, store: Store) -> None:
        values = self.values
        values.forget_reads()
        buffer, (index,), reducer = store.buffer, store.indices, store.reducer
        stride = coefficient(index, LANE)
        if reducer is None:
            self._put(buffer, index, values.value(store.value), streamed=store.streamed)
        elif values.lanes is None or stride:
            old = values.load(Load(buffer, (index,)))
            self._put(buffer, index, values.fold(reducer, old, store.value))
        elif stride == 0:
            self._fold_across(store, reducer)
        else:
            self._fold_lane_by_lane(store, reducer)
        values.forget_reads()

    def interleave(self, body: Stmt) -> bool:
        """Emits a vector loop's body, if its stores together fill one run of memory."""
        values = self.values
        count = arith.constant(values.lanes.count) if values.lanes else None
        if count is None or values.mask is not None or not (stores := _interleaved(body)):
            return False
        values.forget_reads()
        buffer = stores[0].buffer
        vectors = [self.writer.splat(values.value(x.value), values.width) for x in stores]
        vectors = [x.convert("zext", "i8") if buffer.dtype is BOOL else x for x in vectors]
        pointer = values.address(buffer, at_first_lane(stores[0].indices[0]))
        values.memory(buffer).store_interleaved(pointer, vectors, count)
        values.versions[buffer] += 1
        values.forget_reads()
        return True

    def _fold_across(self, store: Store, reducer: str) -> None:
        values, dtype = self.values, store.buffer.dtype
        active, cell = values.active(), cell_of(store.indices[0], values.lanes)
        if cell and (sums := self._sums.get(store.buffer, {}).get((cell, values.width))):
            old = sums.load()
            new = values.fold(reducer, old, store.value)
            sums.store(active.select(new, old) if active else new)
            return
        terms = self.writer.splat(values.value(store.value), values.width)
        if active is not None:
            terms = active.select(terms, arith.neutral(reducer, dtype).value)
        self._fold_vector(store.buffer, store.indices[0], reducer, terms)

    def _fold_vector(self, buffer: Buffer, index: Expr, reducer: str, terms: Value) -> None:
        values = self.values
        total = scalars.fold_lanes(reducer, terms, buffer.dtype, values.target)
        with values.state(lanes=None, mask=None):
            old = values.load(Load(buffer, (index,)))
            new = scalars.operate(reducer, old, total, buffer.dtype, values.target)
            self._put(buffer, index, new)
        values.forget_reads()

    def _fold_lane_by_lane(self, store: Store, reducer: str) -> None:
        """For lanes that may name the same element."""
        values, writer, buffer = self.values, self.writer, store.buffer
        terms = writer.splat(values.value(store.value), values.width)
        offsets, active = values.value(store.indices[0]), values.active()
        for lane in range(values.width):
            with ExitStack() as stack:
                if active is not None:
                    stack.enter_context(writer.when(writer.extract(active, lane)))
                memory = values.memory(buffer)
                pointer = memory.at(values.pointers[buffer], writer.extract(offsets, lane))
                old = memory.load(pointer)
                old = old.compare("!=", 0) if buffer.dtype is BOOL else old
                term = writer.extract(terms, lane)
                new = scalars.operate(reducer, old, term, buffer.dtype, values.target)
                memory.store(pointer, new.convert("zext", "i8") if buffer.dtype is BOOL else new)
                values.versions[buffer] += 1

    def _put(self, buffer: Buffer, index: Expr, value: Value, *, streamed: bool = False) -> None:
        values, writer = self.values, self.writer
        stride = coefficient(index, LANE)
        if values.lanes is not None and stride == 0:
            # The verifier lets only one lane get here.
            value, active = writer.splat(value, values.width), values.active()
            only = writer.extract(value, 0)
            for lane in range(1, values.width if active else 0):
                assert active is not None
                only = writer.extract(active, lane).select(writer.extract(value, lane), only)
            with values.state(lanes=None, mask=None):
                self._put(buffer, index, only)
            return
        value = writer.splat(value, values.width)
        if (register := values.register(buffer, index)) is not None:
            if values.mask is not None:
                old = register.load()
                value = writer.splat(values.mask, values.width).select(value, old)
            register.store(value)
            return
        value = value.convert("zext", "i8") if buffer.dtype is BOOL else value
        memory = values.memory(buffer)
        count = arith.constant(values.lanes.count) if values.lanes else None
        if values.lanes is None:
            memory.store(values.address(buffer, index), value)
        elif count is None and (whole := values.whole_vector(buffer, index)) is not None:
            active = values.active()
            assert active is not None
            memory.store(whole, active.select(value, memory.load(whole, values.width)))
        elif stride is None or count is None or values.mask is not None:
            pointer = values.address(buffer, at_first_lane(index) if stride == 1 else index)
            active = values.active() or writer.const(1, value.type.of("i1"))
            memory.masked_store(pointer, value, active)
        elif stride == 1 and streamed and count == values.width:
            self._stream(buffer, index, value)
        elif stride == 1:
            memory.store_leading(values.address(buffer, at_first_lane(index)), value, count)
        else:
            pointer = values.address(buffer, at_first_lane(index))
            for lane in range(count):
                memory.store(memory.at(pointer, lane * stride), writer.extract(value, lane))
        values.versions[buffer] += 1

    def _stream(self, buffer: Buffer, index: Expr, value: Value) -> None:
        values, phase = self.values, streaming.phase(buffer)
        pointer = values.address(buffer, at_first_lane(index))
        if values.width * buffer.dtype.size < streaming.LEAST_BYTES:
            values.memory(buffer).store(pointer, value)
            return
        # A long loop is peeled for alignment. A tile fills its lines only in an aligned buffer.
        wanted = None if phase in index.variables else values.value(phase).compare("==", 0)
        streaming.store(pointer, value, wanted, values.target)

    def holds(self, buffer: Buffer, uses: list[CellUse] | None) -> bool:
        """Whether these uses of a buffer all go to its `registers`."""
        if buffer in self._sums:
            return bool(uses) and all((u.cell, u.lanes) in self._sums[buffer] for u in uses or ())
        return buffer in self.values.registers

    def registers(self, buffer: Buffer) -> list[Register]:
        return list((self._sums.get(buffer) or self.values.registers[buffer]).values())

    @contextmanager
    def local(self, buffer: Buffer, cells: dict[Cell, bool]) -> Iterator[None]:
        """Registers in place of a whole temporary."""
        writer, scalar = self.writer, scalars.scalar_of(buffer.dtype)
        # Without a start, a lane that is never written would seem to carry over between tiles.
        own = {cell: writer.register(writer.const(0, Type(scalar, cell.width))) for cell in cells}
        with self.values.state(registers={**self.values.registers, buffer: own}):
            yield

    @contextmanager
    def held(self, summary: Uses, *, once: bool = False) -> Iterator[None]:
        """Keeps in registers what the statement inside updates in place.

        A statement that runs only `once` gains nothing unless it uses a cell several times.
        """
        with ExitStack() as stack:
            for buffer, uses in summary.items():
                if self.values.mask is not None or not uses or buffer in self._sums:
                    continue
                if sums := lane_sums(uses):
                    keys = [(use.cell, use.lanes) for use in sums]
                    stack.enter_context(self._summed(buffer, keys, sums[0].reducer or ""))
                elif buffer not in self.values.registers:
                    is_own = buffer in self.values.private and lie_inside(uses, buffer)
                    cells = resident_cells(uses, local=is_own)
                    if cells and not (once and len(cells) == len(uses)):
                        stack.enter_context(self._resident(buffer, cells))
            yield

    @contextmanager
    def _resident(self, buffer: Buffer, cells: dict[Cell, bool]) -> Iterator[None]:
        values, own = self.values, {}
        for cell in cells:
            with self._lanes_of(cell) as index:
                own[cell] = self.writer.register(values.load(Load(buffer, (index,))))
        with values.state(registers={**values.registers, buffer: own}):
            yield
        for cell in (cell for cell, written in cells.items() if written):
            with self._lanes_of(cell) as index:
                self._put(buffer, index, own[cell].load(), streamed=buffer in self._streamed)

    @contextmanager
    def _lanes_of(self, cell: Cell) -> Iterator[Expr]:
        self.values.forget_reads()
        with self.values.state(lanes=Lanes(cell.width, cell.count, EMPTY) if cell.width else None):
            yield arith.add(cell.first, LANE) if cell.width else cell.first
        self.values.forget_reads()

    @contextmanager
    def _summed(self, buffer: Buffer, keys: list[tuple[Cell, int]], reducer: str) -> Iterator[None]:
        writer, dtype, target = self.writer, buffer.dtype, self.values.target
        start = arith.neutral(reducer, dtype)
        sums = {key: writer.register(scalars.literal(writer, start, key[1])) for key in keys}
        self._sums[buffer] = sums
        yield
        del self._sums[buffer]
        for cell in dict.fromkeys(cell for cell, _ in keys):
            own = sorted((key for key in keys if key[0] == cell), key=lambda key: -key[1])
            total, *rest = (sums[key].load() for key in own)
            for part in rest:
                total = scalars.halved(reducer, total, part.type.lanes, dtype, target)
                total = scalars.operate(reducer, total, part, dtype, target)
            self._fold_vector(buffer, cell.first, reducer, total)


def _interleaved(body: Stmt) -> list[Store]:
    """The body, if it assigns `Y[n * LANE]`, `Y[n * LANE + 1]` and so on, and does not read Y."""
    stores = [x for x in body.stmts if isinstance(x, Store)] if isinstance(body, Block) else []
    if len(stores) < 2 or len(stores) < len(body.children()):
        return []
    buffer, (first,) = stores[0].buffer, stores[0].indices
    wanted = [Store(buffer, (arith.add(first, n),), store.value) for n, store in enumerate(stores)]
    is_run = stores == wanted and coefficient(first, LANE) == len(stores)
    return stores if is_run and all(read.buffer != buffer for read in loads(body)) else []

"""The memory of a function's temporaries. It is made once, however often the loops use it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tcsched.codegen.llvm import abi
from tcsched.codegen.llvm.ir import I1, PTR, VOID, Type, Value
from tcsched.codegen.llvm.values import Values
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, structure

_ALIGN = 64
# Of scratch in one function. The caller runs a task too, and Python's least stack is 32 KiB.
_STACK_BYTES = 8 << 10
_MAX_BYTES = 2.0**60


def _bytes(buffer: Buffer) -> Expr:
    # A symbolic extent can be negative where the loops around it are empty.
    return arith.mul(arith.maximum(buffer.shape[0], 0), buffer.dtype.size)


def _parted(buffers: Sequence[Buffer]) -> tuple[list[Buffer], list[Buffer]]:
    """Those that go on the stack, and those that go on the heap."""
    room, stack, heap = _STACK_BYTES, [], []
    for buffer in sorted(buffers, key=lambda b: arith.constant(b.shape[0]) or _MAX_BYTES):
        if (known := arith.constant(_bytes(buffer))) is not None and known <= room:
            room -= known
            stack.append(buffer)
        else:
            heap.append(buffer)
    return stack, heap


class Scratch:
    """`for_tasks` is the block that the kernel reserves for the tasks on its own thread.

    With it the kernel cannot run out of memory halfway: a worker that gets none takes no work.
    """

    def __init__(self, values: Values) -> None:
        self._values, self._writer = values, values.writer
        self.pointers: dict[Buffer, Value] = {}
        self.for_tasks = self._null = Value(self._writer, PTR, "null")
        self._blocks: list[Value] = []

    def for_kernel(
        self, own: Sequence[Buffer], tasks: Sequence[Sequence[Buffer]], every: Collection[Buffer]
    ) -> None:
        writer, values = self._writer, self._values
        for buffer in self._on_heap(own):
            self._place(buffer, self._malloc(self._room([buffer])))
        if rooms := [self._room(heap) for _, heap in map(_parted, tasks) if heap]:
            most = rooms[0]
            for room in rooms[1:]:
                most = most.intrinsic("umax", room)
            self.for_tasks = self._malloc(most)
        failed = writer.const(0, I1)
        for block in self._blocks:
            failed |= block.compare("==", self._null)
        for buffer in sorted(every, key=structure):
            size = writer.const(buffer.dtype.size, Type("double"))  # in which it cannot wrap
            for extent in buffer.shape:
                size *= values.value(extent).convert("sitofp", "double")
            failed |= size > _MAX_BYTES
        values.fail_if(failed, abi.OUT_OF_MEMORY)

    def for_task(self, buffers: Sequence[Buffer], reserved: Value, is_caller: Value) -> None:
        writer = self._writer
        if not (heap := self._on_heap(buffers)):
            return
        block = is_caller.select(reserved, self._malloc(is_caller.select(0, self._room(heap))))
        with writer.when(block.compare("==", self._null)):
            writer.jump("exit")
        for buffer in heap:
            self._place(buffer, block)
            block = self._offset(block, self._room([buffer]))

    def free(self) -> None:
        for block in self._blocks:
            self._writer.line(self._writer.call_text("free", VOID, block))

    def _on_heap(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """Gives the others their places."""
        stack, heap = _parted(buffers)
        for buffer in stack:
            self.pointers[buffer] = self._writer.slot(f"[{int(_bytes(buffer))} x i8]", _ALIGN)
        return heap

    def _room(self, buffers: Sequence[Buffer]) -> Value:
        total, *rest = [self._values.value(arith.add(_bytes(buffer), _ALIGN)) for buffer in buffers]
        for size in rest:
            total = total.intrinsic("uadd.sat", size)
        return total

    def _malloc(self, size: Value) -> Value:
        self._blocks.append(self._writer.effect(PTR, self._writer.call_text("malloc", PTR, size)))
        return self._blocks[-1]

    def _place(self, buffer: Buffer, block: Value) -> None:
        self.pointers[buffer] = self._offset(block, -block.convert("ptrtoint", "i64") & _ALIGN - 1)

    def _offset(self, block: Value, count: Value) -> Value:
        return self._writer.pure(PTR, f"getelementptr i8, {block}, {count}", block, count)

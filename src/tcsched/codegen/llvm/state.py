"""What is known at one place in a function while it is emitted: its variables, lanes and masks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tcsched.codegen.faults import Fault
from tcsched.codegen.llvm import abi
from tcsched.codegen.llvm.ir import I1, I32, I64, Register, Value, Writer
from tcsched.codegen.llvm.nodes import LANE, Lanes
from tcsched.codegen.llvm.registers import Cell
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr, Load, Var
from tcsched.hardware.cpu import Processor

_FAIL = f"""\
define internal void @fail(ptr %report, i32 %status, i64 %value, i64 %extent) cold nounwind {{
  %outcome = cmpxchg ptr %report, i32 {abi.OK}, i32 %status monotonic monotonic
  %is.first = extractvalue {{ i32, i1 }} %outcome, 1
  br i1 %is.first, label %describe, label %exit
describe:
  %value.at = getelementptr {abi.REPORT}, ptr %report, i64 0, i32 1
  %extent.at = getelementptr {abi.REPORT}, ptr %report, i64 0, i32 2
  store i64 %value, ptr %value.at
  store i64 %extent, ptr %extent.at
  br label %exit
exit:
  ret void
}}"""

# By buffer, the variable part of the index, the count of lanes, and the condition of the read.
Neighbours = dict[tuple[Buffer, Expr, Expr, Expr], set[int]]


class FunctionState(ABC):
    """`status` points to the report. `checked` grows by each kind of check that is emitted."""

    def __init__(
        self, writer: Writer, target: Processor, checked: list[Fault], status: Value
    ) -> None:
        self.writer, self.target, self.checked, self.status = writer, target, checked, status
        writer.pinned_bytes = target.register_bytes if target.is_x86 else 0
        self.variables: dict[Var, Value] = {}
        self.sizes: frozenset[Var] = frozenset()
        self.pointers: dict[Buffer, Value] = {}
        self.strided: frozenset[str] = frozenset()  # the buffers with strides of their own
        self.in_bytes: frozenset[str] = frozenset()  # those whose strides count bytes
        self.private: set[Buffer] = set()  # the function's scratch, which no other thread sees
        self.registers: dict[Buffer, dict[Cell, Register]] = {}
        self.versions: Counter[Buffer] = Counter()  # loads are shared until this changes
        self.facts = Facts()
        self.lanes: Lanes | None = None
        # The lanes (or the one scalar) for which the conditions around the expression hold.
        self.mask: Value | None = None
        self.maybe_none = False  # in an arm of `?:`, which perhaps no lane takes
        self.branched = False  # the mask is a statement's, so `facts` hold only in its lanes
        self.flagged = False  # a fold may drop a NaN, if it raises the processor's flag
        self.may_poll = False  # the kernel has polls, and so has every loop around
        # Buffers that the innermost loop leaves alone, and where their loads can be hoisted to.
        self.invariant: dict[Buffer, int] = {}
        # The offsets at which this block reads each strided pattern.
        self.neighbours: Neighbours = {}
        # What the statement has read and computed so far.
        self.reads: dict[tuple[Load, int], Value] = {}
        self.results: dict[tuple[Expr, Value | None], Value] = {}

    @abstractmethod
    def value(self, expr: Expr) -> Value: ...

    def forget_reads(self) -> None:
        self.reads.clear()
        self.results.clear()

    @contextmanager
    def state(self, **changes: object) -> Iterator[None]:
        """Gives attributes other values for a while."""
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(before)

    @property
    def width(self) -> int:
        return self.lanes.width if self.lanes else 0

    def fail_if(self, condition: Value, status: int, *details: Value) -> None:
        """Leaves the function. The first thread that fails reports `details` of a lane that did."""
        writer, failed = self.writer, self.any(condition)

        def check() -> Value:
            with writer.when(failed):
                numbers = [self._of_a_lane(condition, detail) for detail in details]
                numbers = numbers or [writer.const(0, I64)] * 2
                writer.declarations.setdefault("fail", _FAIL)
                arguments = ", ".join(map(str, [self.status, writer.const(status, I32), *numbers]))
                writer.line(f"call void @fail({arguments})")
                writer.jump("exit")
            return failed

        writer.shared(("fails", failed.ref), check)  # once is enough on any path

    def _of_a_lane(self, mask: Value, value: Value) -> Value:
        if not value.type.lanes:
            return value
        chosen = mask.select(value, -(1 << 63))
        return self.writer.call(f"llvm.vector.reduce.smax.{value.type.suffix}", I64, chosen)

    def any(self, mask: Value) -> Value:
        if not mask.type.lanes:
            return mask
        return self.writer.call(f"llvm.vector.reduce.or.{mask.type.suffix}", I1, mask)

    def active(self) -> Value | None:
        """The lanes that count, or None for all."""
        if self.lanes is None or self.lanes.count == arith.add(self.width):
            return self.mask and self.writer.splat(self.mask, self.width)
        if (count := arith.constant(self.lanes.count)) is not None:
            leading = self.writer.vector([n < count for n in range(self.width)], "i1")
        else:
            leading = self.value(arith.less(LANE, self.lanes.count))
        return self.narrowed(leading)

    def narrowed(self, condition: Value) -> Value:
        if self.mask is None:
            return condition
        a, b = self.alike(self.mask, condition)
        return a & b

    def alike(self, *values: Value) -> list[Value]:
        lanes = max(value.type.lanes for value in values)
        return [self.writer.splat(value, lanes) for value in values]

    def reached(self) -> Value | None:
        """Whether any lane evaluates the expression, or None if one surely does."""
        if not self.maybe_none or self.mask is None:
            return None
        return self.any((self.active() if self.mask.type.lanes else None) or self.mask)

"""Emits expressions. One that does not depend on the lane stays a scalar."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tcsched.codegen.faults import Fault
from tcsched.codegen.llvm import abi, dots, ports, scalars, short_floats
from tcsched.codegen.llvm.guarded import ROW, guarded_read, is_inside, load_guarded, table
from tcsched.codegen.llvm.invalid_flag import flagging
from tcsched.codegen.llvm.ir import I1, I32, I64, PTR, Type, Value, Writer
from tcsched.codegen.llvm.math import builtin
from tcsched.codegen.llvm.memory import Memory
from tcsched.codegen.llvm.nodes import LANE, Lanes
from tcsched.codegen.llvm.registers import Cell, cell_of
from tcsched.codegen.llvm.unrolling import MAX_SPANNED
from tcsched.codegen.sharing import shared_parts
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Buffer,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Load,
    Select,
    Unary,
    Var,
    memo,
)
from tcsched.expr.patterns import only_additions
from tcsched.expr.speculation import fast_path, has_rare_arm, without_rare_arms
from tcsched.expr.traverse import substitute, walk
from tcsched.expr.types import BOOL, INDEX, INT32, DType
from tcsched.hardware.cpu import Processor

NOTHING = "@nothing"  # what a scalar load reads when its branch is not taken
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


class Values:
    """The state of one function while it is emitted, and the expressions in it."""

    def __init__(
        self, writer: Writer, target: Processor, checked: list[Fault], status: Value
    ) -> None:
        self.writer, self.target, self.checked, self.status = writer, target, checked, status
        writer.pinned_bytes = target.register_bytes if target.is_x86 else 0
        self.variables: dict[Var, Value] = {}
        self.sizes: frozenset[Var] = frozenset()
        self.pointers: dict[Buffer, Value] = {}
        self.in_bytes: frozenset[str] = frozenset()
        self.strided: frozenset[str] = frozenset()
        self.private: set[Buffer] = set()  # the function's scratch, which no other thread sees
        self.registers: dict[Buffer, dict[Cell, Value]] = {}
        self.versions: Counter[Buffer] = Counter()
        self.facts = Facts()
        self.lanes: Lanes | None = None
        # The lanes (or the one scalar) for which the conditions around the expression hold.
        self.mask: Value | None = None
        self.maybe_none = False
        self._enclosing: tuple[Value, ...] = ()  # the masks of the arms around this one
        self._is_rare = False  # the code runs only after a NaN, so it needs no more such branches
        self.branched = False  # the mask is a statement's, so `facts` hold only in its lanes
        self.flagged = False  # a fold may drop a NaN, if it raises the processor's flag
        # Buffers that the innermost loop leaves alone, and where their loads can be hoisted to.
        self.invariant: dict[Buffer, int] = {}
        # The offsets at which this block reads each strided pattern.
        self.neighbours: Neighbours = {}
        self._reads: dict[tuple[Load, int], Value] = {}
        self._results: dict[tuple[Expr, Value | None], Value] = {}

    @contextmanager
    def state(self, **changes: object) -> Iterator[None]:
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
        if not writer.is_first(("fails", failed.ref), failed):
            return
        with writer.when(failed):
            numbers = [self._of_a_lane(condition, detail) for detail in details]
            numbers = numbers or [writer.const(0, I64)] * 2
            writer.declarations.setdefault("fail", _FAIL)
            arguments = ", ".join(map(str, [self.status, writer.const(status, I32), *numbers]))
            writer.line(f"call void @fail({arguments})")
            writer.line("br label %exit")
            writer.label(writer.fresh("never"))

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
        a, b = self._alike(self.mask, condition)
        return a & b

    def _alike(self, *values: Value) -> list[Value]:
        lanes = max(value.type.lanes for value in values)
        return [self.writer.splat(value, lanes) for value in values]

    def operands(self, *exprs: Expr) -> list[Value]:
        return self._alike(*map(self.value, exprs))

    def value(self, expr: Expr) -> Value:
        for mask in (None, *self._enclosing, self.mask):
            if known := self._results.get((expr, mask)):
                return known
        match expr:
            case Load():
                return self.load(expr)
            case Const():
                return scalars.literal(self.writer, expr)
            case Var():
                return self._iota("i64") if expr == LANE else self.variables[expr]
            case Affine():
                return self._sum(expr)
            case Binary("&&" | "||" as op, left, right):
                first = self.value(left)
                a, b = self._alike(first, self._where(first if op == "&&" else ~first, right))
                return a.select(b, 0) if op == "&&" else a.select(1, b)
            case Binary() if expr.dtype is INDEX and _is_uniform(expr):
                # The rows of a tile repeat these, and each division asks the facts for a sign.
                return self.writer.shared(expr, lambda: self._binary(expr))
            case Binary():
                return self._kept(expr, self._binary(expr))
            case Compare(op, left, right):
                if (short := self._short_index(left)) is not None and right == arith.ZERO:
                    return short.compare(op, 0)
                a, b = self.operands(left, right)
                return scalars.compare(op, a, b, left.dtype)
            case Unary(op, operand):
                value = self.value(operand)
                return (
                    ~value
                    if op == "!"
                    else -value
                    if op == "-"
                    else scalars.absolute(value, expr.dtype)
                )
            case Select(condition, then, otherwise):
                if (guarded := self._guarded(expr)) is not None:
                    return guarded
                if has_rare_arm(expr) and not self._is_rare:
                    return self._kept(expr, self._unless_nan(expr, self.value))
                for part in shared_parts(expr):  # or each arm would compute it under its own mask
                    self.value(part)
                chosen = self.value(condition)
                arms = self._where(chosen, then), self._where(~chosen, otherwise)
                chosen, a, b = self._alike(chosen, *arms)
                return self._kept(expr, chosen.select(a, b))
            case Cast(dtype, operand):
                return self._cast(operand, dtype)
            case Call("exp", (Binary("-", left, right),)):
                # Unfused, `x - max(x)` is exactly 0 at the maximum, however large x is.
                a, b = self.operands(left, right)
                return self._kept(expr, builtin("exp", [a - b], self.target))
            case Call(name, args):
                return self._kept(expr, builtin(name, self.operands(*args), self.target))
            case Checked(index, extent, tensor, overflow):
                return self._checked(index, extent, Fault(tensor, overflow))
        raise TypeError(f"unknown expression {type(expr).__name__}")

    def _kept(self, expr: Expr, value: Value) -> Value:
        """Shares a result within its statement: as a tree, a chain of `x + f(x)` keeps doubling."""
        if expr.dtype is not INDEX:
            self._results[expr, self.mask if self.maybe_none else None] = value
        return value

    def _where(self, condition: Value, expr: Expr) -> Value:
        enclosing = (*self._enclosing, self.mask) if self.mask else self._enclosing
        with self.state(mask=self.narrowed(condition), maybe_none=True, _enclosing=enclosing):
            return self.value(expr)

    def _unless_nan(self, expr: Select, emit: Callable[[Expr], Value]) -> Value:
        """`emit(expr)`, with one branch around all its rare arms, taken unless a lane is NaN."""
        plain = emit(without_rare_arms(expr))
        if LANE in expr.variables or (self.mask and self.mask.type.lanes):
            plain = self.writer.splat(plain, self.width)
        failed, slot = self.narrowed(plain.compare("uno", plain)), self.writer.slot(plain.type)
        self.writer.line(f"store {plain}, {slot}")
        inside = self.state(_reads=dict(self._reads), _results=dict(self._results), _is_rare=True)
        with self.writer.when(self.any(failed)), inside:
            careful = self.writer.splat(emit(expr), plain.type.lanes)
            self.writer.line(f"store {failed.select(careful, plain)}, {slot}")
        return self.writer.effect(plain.type, f"load {plain.type}, {slot}")

    def _iota(self, scalar: str, step: int = 1) -> Value:
        return self.writer.vector([lane * step for lane in range(self.width)], scalar)

    def _sum(self, expr: Affine) -> Value:
        terms = []
        for atom, coef in zip(expr.atoms, expr.coefs, strict=True):
            value = self.value(atom)
            terms.append(value if coef == 1 else value * coef)
        if expr.offset:
            terms.append(self.writer.const(expr.offset, I64))
        # Outer loops' terms first, so that the partial sums leave the inner loops.
        total, *rest = sorted(terms, key=lambda term: (term.type.lanes, term.depth))
        is_symbolic = not expr.variables.isdisjoint(self.sizes)
        for term in rest:
            if is_symbolic and 0 < total.depth < term.depth and not total.type.lanes:
                # Frozen, it is one value to LLVM, which would take seconds over all its formulas.
                total = self.writer.pure(total.type, f"freeze {total}", total)
            a, b = self._alike(total, term)
            total = a + b
        return total

    def _short_index(self, index: Expr) -> Value | None:
        """32-bit lanes with the signs of an index that is linear in the lane."""
        step = coefficient(index, LANE) if index.dtype is INDEX else None
        if not step or abs(step) > 1 << 20:
            return None
        reach = abs(step) * self.width
        first = self.value(index - LANE * step).intrinsic("smin", reach).intrinsic("smax", -reach)
        return self.writer.splat(first.convert("trunc", "i32"), self.width) + self._iota(
            "i32", step
        )

    def _cast(self, operand: Expr, dtype: DType) -> Value:
        if operand.dtype is INDEX and (step := coefficient(operand, LANE)) and dtype is not BOOL:
            least, greatest = INT32.limits
            fits = least <= self.facts.lower(operand) and self.facts.upper(operand) <= greatest
            if dtype is INT32 or (fits and dtype.is_float):  # few CPUs convert 64-bit lanes
                first = self.value(operand - LANE * step).convert("trunc", "i32")
                lanes = self.writer.splat(first, self.width) + self._iota("i32", step)
                return scalars.convert(lanes, INT32, dtype)
        return self._converted(self.value(operand), operand.dtype, dtype)

    def _converted(self, value: Value, old: DType, new: DType) -> Value:
        if old.is_short_float:
            return short_floats.widen(value, old, self.target)
        if new.is_short_float:
            return short_floats.narrow(value, new, self.target)
        return value if old is new else scalars.convert(value, old, new)

    def _binary(self, expr: Binary) -> Value:
        op, left, right, dtype = expr.op, expr.left, expr.right, expr.dtype
        if dtype.is_float and op in ("+", "-"):
            if self._is_product(right, left):
                return self.fold(op, self.value(left), right)
            if self._is_product(left, right):
                addend = self.value(right)
                return self.fold("+", addend if op == "+" else -addend, left)
        a, b = self.operands(left, right)
        divisor = arith.constant(right) if op in ("/", "%") and not dtype.is_float else None
        if divisor is not None and 0 < divisor < 1 << a.type.bits - 1:
            natural = dtype.kind == "u" or (dtype is INDEX and self.facts.lower(left) >= 0)
            return scalars.divide_by(op, a, divisor, signed=not natural)
        return scalars.operate(op, a, b, dtype, self.target)

    def _add_dot(self, old: Value, dot: dots.Dot) -> Value | None:
        """`old + a[0] * b[0] + a[1] * b[1] + ...` in each lane, where one instruction does that."""
        name = self.target.dot_instruction(dot.a.dtype.label, dot.b.dtype.label, self.width)
        count = arith.constant(self.lanes.count) if self.lanes else None
        held = any(load.buffer in self.registers for load in dot)
        strides = [coefficient(load.indices[0], LANE) for load in dot]
        dense = set(strides) <= {0, dot.terms}
        if name is None or count is None or self.mask is not None or held or not dense:
            return None
        args = []
        for load, stride in zip(dot, strides, strict=True):
            pointer = self.address(load.buffer, load.indices[0] - LANE * (stride or 0))
            memory = replace(self.memory(load.buffer), scalar="i32")
            words = memory.leading(pointer, count, self.width) if stride else memory.load(pointer)
            args.append(self.writer.splat(words, self.width))
        return dots.add_dot(name, self.writer.splat(old, self.width), *args)

    @staticmethod
    def _is_product(expr: Expr, addend: Expr) -> bool:
        """Whether to fuse: a product that is the same in all lanes is better hoisted."""
        varies = LANE in expr.variables or LANE not in addend.variables
        return isinstance(expr, Binary) and expr.op == "*" and varies

    def fold(self, op: str, old: Value, term: Expr) -> Value:
        """`old op term`, as one multiply-add if it can be."""
        if isinstance(term, Select) and (plain := fast_path(term)) is not term:
            if has_rare_arm(term) and not self._is_rare:
                return self._unless_nan(term, partial(self.fold, op, old))
            # It rounds as the plain term does, so the result is the same whichever loop gave it.
            hoped, careful = self.fold(op, old, plain), self.fold(op, old, term.otherwise)
            chosen, hoped, careful = self._alike(self.value(term.condition), hoped, careful)
            return chosen.select(hoped, careful)
        if op in ("+", "-") and term.dtype.is_float and isinstance(term, Binary) and term.op == "*":
            a, b, c = self._alike(*self.operands(term.left, term.right), old)
            return (a if op == "+" else -a).intrinsic("fmuladd", b, c)
        if op == "+" and (dot := dots.dot_of(term)) and (total := self._add_dot(old, dot)):
            return total
        if (
            old.type.lanes
            and self.target.has_separate_adders
            and (sums := only_additions(op, term))
        ):
            if op == "+":
                return ports.multiply_add(op, *self._alike(old, self.value(term)))
            first = sums[0]
            self._kept(first, ports.multiply_add(first.op, *self.operands(first.left, first.right)))
        a, b = self._alike(old, self.value(term))
        if self.flagged and op in ("min", "max") and a.type.is_float and a.type.size >= 16:
            return flagging(op, a, b, self.target)
        return scalars.operate(op, a, b, term.dtype, self.target)

    def _checked(self, index: Expr, extent: Expr, fault: Fault) -> Value:
        value, limit = self.operands(index, extent)
        bad = value.compare("uge", limit)
        if (active := self.active() if bad.type.lanes else self._reached()) is not None:
            bad = active.select(bad, 0)
        if fault not in self.checked:
            self.checked.append(fault)
        self.fail_if(bad, abi.FAILED_CHECK + self.checked.index(fault), value, limit)
        return value

    def _reached(self) -> Value | None:
        """Whether any lane evaluates the expression, or None if one surely does."""
        if not self.maybe_none or self.mask is None:
            return None
        return self.any((self.active() if self.mask.type.lanes else None) or self.mask)

    def memory(self, buffer: Buffer, *, hoist: bool = False) -> Memory:
        scalar = "i8" if buffer.dtype is BOOL else scalars.scalar_of(buffer.dtype)
        depth = self.writer.depth
        floor = self.invariant.get(buffer, depth) if hoist else depth
        in_bytes = buffer.name in self.in_bytes
        return Memory(self.writer, self.target, scalar, self.versions[buffer], floor, in_bytes)

    def address(self, buffer: Buffer, index: Expr) -> Value:
        """The constant part comes last, so that neighbours share a pointer."""
        terms, offset = arith.terms_of(index)
        memory, pointer = self.memory(buffer), self.pointers[buffer]
        if LANE in index.variables:
            return memory.at(pointer, self.value(index))
        if terms:
            pointer = memory.at(pointer, self.value(arith.from_terms(terms)))
        return memory.at(pointer, offset)

    def register(self, buffer: Buffer, index: Expr) -> tuple[Value, Type] | None:
        """The stack slot that stands for an access; LLVM turns those into registers."""
        if buffer not in self.registers:
            return None
        cell = cell_of(index, self.lanes)
        assert cell is not None
        return self.registers[buffer][cell], Type(scalars.scalar_of(buffer.dtype), cell.width)

    def load(self, access: Load) -> Value:
        buffer, (index,) = access.buffer, access.indices
        if (register := self.register(buffer, index)) is not None:
            return self.writer.effect(register[1], f"load {register[1]}, {register[0]}")
        # In a branch, a value that the statement has read anyway needs no mask.
        key = access, self.versions[buffer]
        if key in self._reads:
            return self._reads[key]
        if self.maybe_none and self._is_harmless(access, self.facts):
            with self.state(mask=None, maybe_none=False):
                return self.load(access)
        value = self._from_memory(buffer, index)
        value = value.compare("!=", 0) if buffer.dtype is BOOL else value
        if not self.maybe_none:
            self._reads[key] = value
        return value

    def _is_harmless(self, access: Load, facts: Facts) -> bool:
        """Whether a read may be made in the lanes where `?:` does not choose it."""
        return (
            not self.branched
            and access.buffer.name not in self.strided
            and is_inside(access, facts)
        )

    def forget_reads(self) -> None:
        self._reads.clear()
        self._results.clear()

    def _from_memory(self, buffer: Buffer, index: Expr) -> Value:
        stride = coefficient(index, LANE)
        if stride == 0:
            pointer, reached = self.address(buffer, index), self._reached()
            if reached is not None:
                pointer = reached.select(pointer, Value(self.writer, PTR, NOTHING))
            # A load must stay behind the check of its subscript.
            hoist = self.mask is None and not any(isinstance(x, Checked) for x in walk(index))
            return self.memory(buffer, hoist=hoist).load(pointer)
        assert self.lanes is not None
        memory, count = self.memory(buffer), arith.constant(self.lanes.count)
        if stride is not None and count is not None and self.mask is None:
            pointer = self.address(buffer, index - LANE * stride)
            if stride == 1:
                return memory.leading(pointer, count, self.width)
            return memory.strided(pointer, stride, count, self.width, self._near(buffer, index))
        if count is not None and self.mask is None and (pattern := lane_pattern(index, count)):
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
            first = self.address(buffer, index - LANE * stride)
            return memory.masked_strided(first, stride, active)
        return memory.masked_load(
            self.address(buffer, index - LANE if stride == 1 else index), active
        )

    def whole_vector(self, buffer: Buffer, index: Expr) -> Value | None:
        """The address of a ragged vector in scratch memory, if all its lanes may be touched.

        That spares a processor with no masked loads and stores a branch for each lane.
        """
        if buffer not in self.private or self.memory(buffer).has_masks or self.mask is not None:
            return None
        ends = (Load(buffer, (index - LANE + lane,)) for lane in (0, self.width - 1))
        if coefficient(index, LANE) == 1 and all(is_inside(end, self.facts) for end in ends):
            return self.address(buffer, index - LANE)
        return None

    def _guarded(self, expr: Select) -> Value | None:
        count = arith.constant(self.lanes.count) if self.lanes else 1
        found = guarded_read(expr, count) if count else None
        if found is None or found.read.buffer in self.registers:
            return None
        if self.mask is not None:
            facts = self.facts.assume(found.uniform).within(LANE, found.first, found.stop)
            if not self._is_harmless(found.read, facts):
                return None
        buffer, index = found.read.buffer, found.read.indices[0]
        if buffer.name in self.in_bytes:
            return None
        memory, start = self.memory(buffer), index + (found.first - LANE) * found.stride
        offset = arith.terms_of(start)[1] % ROW
        row = self.address(buffer, start - offset)
        if found.uniform != arith.TRUE:
            row = self.value(found.uniform).select(row, table(self.writer, found.fill))
        near = self._near(buffer, index, found.uniform) if abs(found.stride) > 1 else range(1)
        value = load_guarded(memory, memory.at(row, offset), found, self.width, near)
        return self._converted(value, found.read.dtype, expr.dtype)

    def _near(self, buffer: Buffer, index: Expr, condition: Expr = arith.TRUE) -> range:
        """The run of offsets around `index` at which this block reads the same pattern."""
        assert self.lanes is not None
        terms, offset = arith.terms_of(index)
        offsets = self.neighbours.get(
            (buffer, arith.from_terms(terms), self.lanes.count, condition), set()
        )
        low, high = 0, 1
        while offset + low - 1 in offsets:
            low -= 1
        while offset + high in offsets:
            high += 1
        return range(low, high)


def lane_pattern(index: Expr, count: int) -> tuple[Expr, list[int]] | None:
    """`index` as a base and a constant for each lane, as `4 * i + LANE / 2` is."""
    terms, _ = arith.terms_of(index)
    moving = arith.from_terms({a: c for a, c in terms.items() if LANE in a.variables})
    if moving.variables != {LANE}:
        return None
    offsets = [arith.constant(substitute(moving, {LANE: arith.add(n)})) for n in range(count)]
    known = [offset for offset in offsets if offset is not None]
    return (arith.sub(index, moving), known) if len(known) == count else None


@memo
def _is_uniform(index: Expr) -> bool:
    """Whether it has one value wherever its variables do: it has no lane, read or check."""
    return LANE not in index.variables and not any(
        isinstance(x, Load | Checked) for x in walk(index)
    )

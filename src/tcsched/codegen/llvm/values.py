"""Emits expressions. One that does not depend on the lane stays a scalar."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tcsched.codegen.faults import Fault
from tcsched.codegen.llvm import abi, dots, scalars
from tcsched.codegen.llvm.invalid_flag import flagging
from tcsched.codegen.llvm.ir import I64, Value
from tcsched.codegen.llvm.math import builtin
from tcsched.codegen.llvm.nodes import LANE, at_first_lane
from tcsched.codegen.llvm.reads import Reads
from tcsched.codegen.sharing import shared_parts
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.nodes import (
    Affine,
    Binary,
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
)
from tcsched.expr.patterns import only_additions
from tcsched.expr.speculation import fast_path, has_rare_arm, without_rare_arms
from tcsched.expr.types import BOOL, INDEX, INT32, DType
from tcsched.lower.traverse import depends_on_data


class Values(Reads):
    """Emits the expressions of one function."""

    _enclosing: tuple[Value, ...] = ()  # the masks of the arms around this one
    _is_rare = False  # the code runs only after a NaN, so it needs no more such branches

    def operands(self, *exprs: Expr) -> list[Value]:
        return self.alike(*map(self.value, exprs))

    def value(self, expr: Expr) -> Value:
        for mask in (None, *self._enclosing, self.mask):
            if known := self.results.get((expr, mask)):
                return known
        match expr:
            case Load():
                return self.load(expr)
            case Const():
                return scalars.literal(self.writer, expr)
            case Var() if expr == LANE:
                return self.writer.vector(range(self.width), "i64")
            case Var():
                return self.variables[expr]
            case Affine():
                return self._sum(expr)
            case Binary("&&" | "||" as op, left, right):
                first = self.value(left)
                a, b = self.alike(first, self._where(first if op == "&&" else ~first, right))
                return a.select(b, 0) if op == "&&" else a.select(1, b)
            case Binary() if (
                expr.dtype is INDEX and LANE not in expr.variables and not depends_on_data(expr)
            ):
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
                if op == "abs":
                    return scalars.absolute(value, expr.dtype)
                return ~value if op == "!" else -value
            case Select(condition, then, otherwise):
                if (padded := self.padded(expr)) is not None:
                    return padded
                if has_rare_arm(expr) and not self._is_rare:
                    return self._kept(expr, self._unless_nan(expr, self.value))
                for part in shared_parts(expr):  # or each arm would compute it under its own mask
                    self.value(part)
                chosen = self.value(condition)
                arms = self._where(chosen, then), self._where(~chosen, otherwise)
                chosen, a, b = self.alike(chosen, *arms)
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
            self.results[expr, self.mask if self.maybe_none else None] = value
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
        failed, result = self.narrowed(plain.compare("uno", plain)), self.writer.register(plain)
        inside = self.state(reads=dict(self.reads), results=dict(self.results), _is_rare=True)
        with self.writer.when(self.any(failed)), inside:
            careful = self.writer.splat(emit(expr), plain.type.lanes)
            result.store(failed.select(careful, plain))
        return result.load()

    def _ramp(self, first: Value, step: int) -> Value:
        """`first + step * lane` in 32-bit lanes."""
        steps = self.writer.vector([lane * step for lane in range(self.width)], "i32")
        return self.writer.splat(first.convert("trunc", "i32"), self.width) + steps

    def _sum(self, expr: Affine) -> Value:
        parts = zip(map(self.value, expr.atoms), expr.coefs, strict=True)
        terms = [value if coef == 1 else value * coef for value, coef in parts]
        if expr.offset:
            terms.append(self.writer.const(expr.offset, I64))
        # Outer loops' terms first, so that the partial sums leave the inner loops.
        total, *rest = sorted(terms, key=lambda term: (term.type.lanes, term.depth))
        is_symbolic = not expr.variables.isdisjoint(self.sizes)
        for term in rest:
            if is_symbolic and 0 < total.depth < term.depth and not total.type.lanes:
                # Frozen, it is one value to LLVM, which would take seconds over all its formulas.
                total = self.writer.pure(total.type, f"freeze {total}", total)
            a, b = self.alike(total, term)
            total = a + b
        return total

    def _short_index(self, index: Expr) -> Value | None:
        """32-bit lanes with the signs of an index that is linear in the lane."""
        step = coefficient(index, LANE) if index.dtype is INDEX else None
        if not step or abs(step) > 1 << 20:
            return None
        reach = abs(step) * self.width
        first = self.value(at_first_lane(index)).intrinsic("smin", reach).intrinsic("smax", -reach)
        return self._ramp(first, step)

    def _cast(self, operand: Expr, dtype: DType) -> Value:
        if operand.dtype is INDEX and (step := coefficient(operand, LANE)) and dtype is not BOOL:
            least, greatest = INT32.limits
            fits = least <= self.facts.lower(operand) and self.facts.upper(operand) <= greatest
            if dtype is INT32 or (fits and dtype.is_float):  # few CPUs convert 64-bit lanes
                lanes = self._ramp(self.value(at_first_lane(operand)), step)
                return scalars.convert(lanes, INT32, dtype)
        return scalars.cast(self.value(operand), operand.dtype, dtype, self.target)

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
            pointer = self.address(load.buffer, at_first_lane(load.indices[0]))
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
            fast, careful = self.fold(op, old, plain), self.fold(op, old, term.otherwise)
            chosen, fast, careful = self.alike(self.value(term.condition), fast, careful)
            return chosen.select(fast, careful)
        if op in ("+", "-") and term.dtype.is_float and isinstance(term, Binary) and term.op == "*":
            a, b, c = self.alike(*self.operands(term.left, term.right), old)
            return (a if op == "+" else -a).intrinsic("fmuladd", b, c)
        if op == "+" and (dot := dots.dot_of(term)) and (total := self._add_dot(old, dot)):
            return total
        balances = old.type.lanes and self.target.has_separate_adders
        if balances and (sums := only_additions(op, term)):
            if op == "+":
                return scalars.add_by_fma(op, *self.alike(old, self.value(term)))
            first = sums[0]
            self._kept(first, scalars.add_by_fma(first.op, *self.operands(first.left, first.right)))
        a, b = self.alike(old, self.value(term))
        if self.flagged and op in ("min", "max") and a.type.is_float and a.type.size >= 16:
            return flagging(op, a, b, self.target)
        return scalars.operate(op, a, b, term.dtype, self.target)

    def _checked(self, index: Expr, extent: Expr, fault: Fault) -> Value:
        value, limit = self.operands(index, extent)
        bad = value.compare("uge", limit)
        if (active := self.active() if bad.type.lanes else self.reached()) is not None:
            bad = active.select(bad, 0)
        if fault not in self.checked:
            self.checked.append(fault)
        self.fail_if(bad, abi.FAILED_CHECK + self.checked.index(fault), value, limit)
        return value

"""Load and store vectorization: a vector loop's contiguous, aligned accesses become wide ones.

Before `widen_accesses`:
    vector for (int i_inner = 0; i_inner < 4; i_inner++) {
      Y[threadIdx_x * 4 + i_inner] = X[threadIdx_x * 4 + i_inner];
After:
    tc::move<16>(&lanes#1[0], &X[threadIdx_x * 4]);
    vector for (int i_inner = 0; i_inner < 4; i_inner++) {
      lanes#2[i_inner] = lanes#1[i_inner];
    }
    tc::move<16>(&Y[threadIdx_x * 4], &lanes#2[0]);
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

from tcsched.codegen.cuda.abi import ALIGNMENT
from tcsched.codegen.cuda.checks import needs_fallback
from tcsched.codegen.cuda.nodes import BarrierRegion, Fold, Intrinsic, Names
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Buffer, Expr, Load, Select, Var
from tcsched.expr.patterns import narrow_factors
from tcsched.expr.stmt import For, Stmt, Store, allocated, sequence
from tcsched.expr.traverse import loads, map_children, substitute
from tcsched.hardware.gpu import DOT_TERMS
from tcsched.lower.flatten import offset
from tcsched.lower.traverse import assigned, element_of, items_of, map_statements, when

_MAX_LANES = 32


@dataclass(frozen=True)
class WideAccesses:
    """`memory` names the aligned buffers in global or shared memory, `remote` the global ones."""

    memory: Collection[str]
    remote: Collection[str]
    facts: Facts
    names: Names

    def width(self, element: Load, loop: For) -> int:
        """How many lanes of an access one instruction can move."""
        lanes = arith.constant(loop.stop)
        if element.buffer.name not in self.memory or needs_fallback(element, self.facts):
            return 1
        is_shared = element.buffer.name not in self.remote
        if is_shared and any(loop.var in index.variables for index in element.indices[:-1]):
            return 1  # its rows may yet be padded apart
        place = offset(element.buffer, element.indices)
        if not lanes or lanes > _MAX_LANES or coefficient(place, loop.var) != 1:
            return 1
        terms, shift = arith.terms_of(arith.sub(place, loop.var))
        return math.gcd(lanes, shift, *terms.values(), ALIGNMENT // element.dtype.size)

    def copies_async(self, store: Store, loop: For | None) -> bool:
        """Whether cp.async can make a copy into shared memory, in the vector loop around it."""
        source, target = store.value, element_of(store)
        if not isinstance(source, Load) or source.buffer.name not in self.remote or store.reducer:
            return False
        if needs_fallback(source, self.facts):
            return False
        widths = {1} if loop is None else {self.width(source, loop), self.width(target, loop)}
        return len(widths) == 1 and widths.pop() * source.dtype.size >= 4

    def widen(self, stmt: Stmt, *, ahead: bool = False) -> Stmt:
        match stmt:
            case BarrierRegion(body, is_ahead):
                return self.widen(body, ahead=is_ahead)
            case Store() if ahead and self.copies_async(stmt, None):
                return move("copy_async", element_of(stmt), stmt.value, 1)
            case For(start=arith.ZERO, kind="vector") if all(
                isinstance(item, Store | Fold) for item in items_of(stmt.body)
            ):
                return sequence(self._statement(item, stmt, ahead) for item in items_of(stmt.body))
            case For(body=Store() as store, kind="dot"):
                # An operand may have been simplified to a constant.
                if (operands := narrow_factors(store.value)) is not None:
                    return self._dot(store, stmt.var, *operands)
        return map_statements(stmt, lambda item: self.widen(item, ahead=ahead))

    def _moves(self, name: str, target: Load, source: Load, loop: For, width: int) -> Stmt:
        return sequence(
            substitute(move(name, target, source, width), {loop.var: arith.add(first)})
            for first in range(0, int(loop.stop), width)
        )

    def _statement(self, stmt: Stmt, loop: For, ahead: bool) -> Stmt:
        assert isinstance(stmt, Store | Fold)
        if isinstance(stmt, Store) and ahead and self.copies_async(stmt, loop):
            assert isinstance(stmt.value, Load)
            target, width = element_of(stmt), self.width(stmt.value, loop)
            return self._moves("copy_async", target, stmt.value, loop, width)
        arrays: list[Buffer] = []
        before: list[Stmt] = []
        after: list[Stmt] = []

        def lanes_for(element: Load) -> Load:
            arrays.append(Buffer(self.names("lanes"), element.dtype, (loop.stop,)))
            return Load(arrays[-1], (loop.var,))

        @cache
        def loaded(element: Load, guard: tuple[Expr, ...]) -> Load | None:
            if (width := self.width(element, loop)) == 1:
                return None
            lanes = lanes_for(element)
            before.append(when(guard, self._moves("move", lanes, element, loop, width)))
            return lanes

        def visit(expr: Expr, guard: tuple[Expr, ...] = ()) -> Expr:
            """Replaces the reads that all lanes make or none, as `guard` says."""
            match expr:
                case Load() if (lanes := loaded(expr, guard)) is not None:
                    return lanes
                case Select(test, a, b) if loop.var not in test.variables and not loads(test):
                    arms = visit(a, (*guard, test)), visit(b, (*guard, arith.unary("!", test)))
                    return arith.select(test, *arms)
                case Select(test, a, b):
                    return arith.select(visit(test, guard), a, b)
                case Binary("&&" | "||" as op, left, right):
                    return arith.binary(op, visit(left, guard), right)
            return map_children(expr, lambda x: visit(x, guard) if isinstance(x, Expr) else x)

        stmt = replace(stmt, value=visit(stmt.value))
        if isinstance(stmt, Store):
            target = element_of(stmt)
            if (width := self.width(target, loop)) > 1:
                result = lanes_for(target)
                if stmt.reducer:
                    before.append(self._moves("move", result, target, loop, width))
                after.append(self._moves("move", target, result, loop, width))
                stmt = assigned(result, stmt.value, stmt.reducer)
        return allocated(arrays, sequence([*before, replace(loop, body=stmt), *after]))

    def _dot(self, store: Store, term: Var, *operands: Expr) -> Stmt:
        arrays = [Buffer(self.names("bytes"), value.dtype, (DOT_TERMS,)) for value in operands]
        fills = (
            self.widen(For(term, 0, DOT_TERMS, Store(array, (term,), value), "vector"))
            for array, value in zip(arrays, operands, strict=True)
        )
        firsts = tuple(Load(array, (arith.ZERO,)) for array in arrays)
        dot = Intrinsic("{0} = tc::dp4a(&{1}, &{2}, {0})", (element_of(store),), firsts)
        return allocated(arrays, sequence([*fills, dot]))


def move(name: str, target: Load, source: Expr, width: int) -> Stmt:
    assert isinstance(source, Load)
    call = f"tc::{name}<{width * source.dtype.size}>(&{{}}, &{{}})"
    return Intrinsic(call, (target,), (source,), width)

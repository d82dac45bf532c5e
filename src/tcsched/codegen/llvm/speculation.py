"""NaN speculation: runs a reduction as if no term were NaN, and again if that may have been wrong.

    for k: s += t == t ? t : careful      becomes      saved = s;  for k: s += t
                                                       if (s != s) { s = saved;  <the original> }

A long `min` or `max` on x86 is tried in the same way, with instructions that may drop a NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_

from tcsched.codegen.llvm.invalid_flag import InvalidFlag
from tcsched.codegen.llvm.ir import Value
from tcsched.codegen.llvm.nodes import Lanes, ReductionScope
from tcsched.codegen.llvm.registers import UseAnalysis
from tcsched.codegen.llvm.stores import Stores
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Node
from tcsched.expr.reducers import IDEMPOTENT
from tcsched.expr.speculation import fast_path
from tcsched.expr.stmt import Block, For, If, Stmt, Store
from tcsched.expr.traverse import rewrite, walk
from tcsched.lower.traverse import buffers_allocated, inner_statements

_LONG_EXTREME = 192  # vector steps of a min or max, which pay for reading the flag twice


def _has_fast_path(item: Node) -> bool:
    return (
        isinstance(item, Store) and bool(item.reducer) and fast_path(item.value) is not item.value
    )


def _is_extreme(item: Node) -> bool:
    return isinstance(item, Store) and item.reducer in IDEMPOTENT and item.value.dtype.is_float


def can_speculate(item: Node) -> bool:
    return _has_fast_path(item) or _is_extreme(item)


def _steps(stmt: Stmt, facts: Facts, vector_bytes: int, width: int = 0) -> float:
    """The most vector operations that a statement's stores can make."""
    match stmt:
        case Store():
            return -(-width * stmt.value.dtype.size // vector_bytes)
        case Lanes():
            return _steps(stmt.body, facts, vector_bytes, stmt.width)
        case For():
            trips = min(facts.upper(arith.sub(stmt.stop, stmt.start)), _LONG_EXTREME)
            return trips * _steps(stmt.body, facts, vector_bytes, width)
        case Block() | If() | ReductionScope():
            return sum(_steps(x, facts, vector_bytes, width) for x in inner_statements(stmt))
    return 0


class NanSpeculation:
    def __init__(self, stores: Stores, analysis: UseAnalysis, *, wanted: bool) -> None:
        self._stores, self._analysis, self._wanted = stores, analysis, wanted

    @cached_property
    def _flag(self) -> InvalidFlag:
        return InvalidFlag(self._stores.writer, self._stores.values.target)

    def _is_long_extreme(self, stmt: Stmt, effects: list[Store]) -> bool:
        values = self._stores.values
        if not values.target.is_x86 or not all(map(_is_extreme, effects)):
            return False
        return _steps(stmt, values.facts, values.target.vector_bytes, values.width) >= _LONG_EXTREME

    def applies_to(self, stmt: Stmt) -> bool:
        """Whether `stmt` only folds terms with a fast path into registers, which can be undone."""
        if not self._wanted or not (effects := _effects(stmt)) or buffers_allocated(stmt):
            return False
        if not all(map(_has_fast_path, effects)) and not self._is_long_extreme(stmt, effects):
            return False
        uses = self._analysis.uses(stmt, self._stores.values.lanes)
        return all(self._stores.holds(item.buffer, uses[item.buffer]) for item in effects)

    def run(self, stmt: Stmt, emit: Callable[[Stmt], None]) -> None:
        writer, values, effects = self._stores.writer, self._stores.values, _effects(stmt)
        buffers = dict.fromkeys(item.buffer for item in effects)
        registers = [x for buffer in buffers for x in self._stores.registers(buffer)]
        flagged = self._is_long_extreme(stmt, effects)
        self._wanted = False
        with ExitStack() as stack:
            if flagged:
                stack.enter_context(self._flag.watched())
            before = [register.load() for register in registers]
            with values.state(flagged=flagged):
                emit(rewrite(stmt, _plain))
            after = [register.load() for register in registers]
            failed = self._flag.may_have_dropped_nan(after) if flagged else self._any_nan(after)
            if flagged and any(map(_has_fast_path, effects)):
                failed |= self._any_nan(after)  # a narrow fold keeps its NaN, and may do so quietly
            with writer.when(failed):
                for register, value in zip(registers, before, strict=True):
                    register.store(value)
                emit(stmt)
        self._wanted = True

    def _any_nan(self, results: list[Value]) -> Value:
        tests = [
            reduce(or_, [x.compare("uno", x) for x in results if x.type == type])
            for type in dict.fromkeys(value.type for value in results)
        ]
        return reduce(or_, map(self._stores.values.any, tests))


def _effects(stmt: Stmt) -> list[Store]:
    return [item for item in walk(stmt) if isinstance(item, Store)]


def _plain(item: Node) -> Node:
    if isinstance(item, Store) and _has_fast_path(item):
        return replace(item, value=fast_path(item.value))
    return item

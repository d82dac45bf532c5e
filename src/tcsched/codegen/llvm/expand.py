"""Unrolling and vectorization, with the loop partitioning that spares vectors their masks.

They are one pass because each needs the others: a copy of an unrolled body has conditions of its
own, and a vector loop may hold unrolled ones.

Before `expand`:
    vector for (int i = 0; i < 65; i++) {
      Y[i] = i >= 1 ? X[i - 1] : 0.0f;
After:
    Y[0] = 0.0f;
    for (int i = 0; i < 4; i++) {
      Lanes(width=16, count=16) {
        Y[i * 16 + #lane + 1] = X[i * 16 + #lane];
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from tcsched.codegen.llvm.nodes import MarkedLoop, is_parallel
from tcsched.codegen.llvm.unrolling import pays_to_unroll, runs_at_most_once
from tcsched.codegen.llvm.vectorizing import TILE_VECTORS, VectorLoop, hints_and_work
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stmt import EMPTY, For, If, Prefetch, Stmt, Store, sequence
from tcsched.expr.traverse import map_children, substitute
from tcsched.lower.likely import select_conditions, step_of, throughout
from tcsched.lower.partition import Growth, LoopVersion, partition
from tcsched.lower.traverse import map_statements, stores_in

_GROWTH = Growth(9, splits=True)  # of a long vector loop
_MAX_PEELED = 2  # iterations at each end of a loop over tiles

Bindings = Mapping[Var, Expr]  # the values of the variables of loops that have been written out


def expand(stmt: Stmt, vector_bytes: int, sizes: Collection[Var]) -> Stmt:
    has_borders = bool(select_conditions(stmt))
    return _Expansion(vector_bytes, sizes, has_borders=has_borders).run(stmt, {}, Facts())


class _Expansion:
    def __init__(self, vector_bytes: int, sizes: Collection[Var], *, has_borders: bool) -> None:
        self._vector_bytes, self._sizes, self._has_borders = vector_bytes, sizes, has_borders
        self._serial: Var | None = None  # the innermost loop around that stays a loop of many steps
        self._tile = TILE_VECTORS * vector_bytes // 4  # elements, if they are floats

    def run(self, stmt: Stmt, values: Bindings, facts: Facts) -> Stmt:
        match stmt:
            case Store() | Prefetch():
                return map_children(substitute(stmt, values), facts.simplify)
            case If(condition, then, otherwise):
                condition = facts.simplify(substitute(condition, values))
                if condition in (arith.TRUE, arith.FALSE):
                    return self.run(then if condition == arith.TRUE else otherwise, values, facts)
                then = self.run(then, values, facts.assume(condition))
                otherwise = self.run(otherwise, values, facts.assume(arith.unary("!", condition)))
                return If(condition, then, otherwise)
            case For():
                return self._loop(stmt, values, facts)
        return map_statements(stmt, partial(self.run, values=values, facts=facts))

    def _loop(self, loop: For, values: Bindings, facts: Facts) -> Stmt:
        var, body, kind = loop.var, loop.body, loop.kind
        start, stop = (facts.simplify(substitute(x, values)) for x in (loop.start, loop.stop))
        count = facts.value(arith.sub(stop, start))
        if (most := facts.upper(count)) <= 0:
            return EMPTY
        if kind == "vector" and self._has_borders and 2 * most > self._tile:
            loop = For(var, start, stop, substitute(body, values), kind)
            stmt, _ = partition(loop, facts, self._within_vector, _GROWTH, self._vector_version)
            return stmt
        if kind == "vector":
            return self._vector(loop, start, count, values, facts)
        serial = self._serial
        if kind == "unrolled" and pays_to_unroll(loop, count, values, serial, self._sizes, facts):
            copies = ((If(arith.less(n, count), body), arith.add(start, n)) for n in range(most))
            return sequence(self.run(copy, {**values, var: at}, facts) for copy, at in copies)
        stop = arith.add(start, count) if count.variables <= stop.variables else stop
        loop = For(var, start, stop, body, "parallel" if kind == "parallel" else "serial")
        if once := runs_at_most_once(loop, facts):
            loop = MarkedLoop(var, start, stop, body, loop.kind, at_most_once=True)
        self._serial = None if once else var
        made = self._over_tiles(loop, values, facts)
        self._serial = serial
        return made

    def _vector(self, loop: For, start: Expr, count: Expr, values: Bindings, facts: Facts) -> Stmt:
        def at(body: Stmt, index: Expr, known: Facts) -> Stmt:
            return self.run(body, {**values, loop.var: index}, known)

        return VectorLoop(loop, self._vector_bytes, at).expanded(start, count, facts)

    def _within_vector(self, version: LoopVersion) -> list[Expr]:
        """The conditions to remove from a long vector loop, first those that all lanes share."""
        loop, (_, store) = version.loop, hints_and_work(version.loop.body)
        is_long = version.facts.upper(arith.sub(loop.stop, loop.start)) > self._tile
        if not isinstance(store, Store):
            return []
        if store.reducer and loop.var in store.indices[0].variables and not is_long:
            return []  # a register tile, whose sums would have to leave their registers
        found = select_conditions(version.inside.simplify(store.value))
        uniform = [c for c in found if loop.var not in c.variables]
        return uniform + [c for c in found if is_long and step_of(c, loop.var)]

    def _vector_version(self, version: LoopVersion) -> Stmt:
        loop, facts = version.loop, version.facts
        if any(loop.var in condition.variables for condition in version.decided):
            hints, store = hints_and_work(loop.body)
            store = map_children(store, version.inside.simplify)
            loop = replace(loop, body=sequence([*hints, store]))
        start = facts.value(loop.start)
        count = facts.value(arith.sub(facts.value(loop.stop), start))
        return self._vector(loop, start, count, {}, facts) if facts.upper(count) > 0 else EMPTY

    def _over_tiles(self, loop: For, values: Bindings, facts: Facts) -> Stmt:
        """Where only the tiles at its ends need masks, the others get a body of their own."""
        inside = facts.within(loop.var, loop.start, loop.stop)
        has_tiles = self._has_borders and not is_parallel(loop.body)
        if not (likely := self._interior(loop, values, inside) if has_tiles else []):
            return replace(loop, body=self.run(loop.body, values, inside))

        def finish(version: LoopVersion) -> Stmt:
            part = version.loop
            if part.kind == "unrolled":
                peeled = map(arith.add, range(int(part.start), int(part.stop)))
                return sequence(self.run(loop.body, {**values, loop.var: n}, facts) for n in peeled)
            if part.start == part.stop:
                return EMPTY
            return replace(part, body=self.run(loop.body, values, version.inside))

        growth = Growth(2, peeled=_MAX_PEELED if loop.kind == "serial" else 0)
        return partition(loop, facts, lambda _: [arith.all_of(likely)], growth, finish)[0]

    def _interior(self, loop: For, values: Bindings, inside: Facts) -> list[Expr]:
        """What spares an iteration's vectors their masks, if `loop` steps from tile to tile.

        Longer vector loops than a tile's are partitioned by themselves.
        """
        found: list[Expr] = []
        for path, store in stores_in(loop.body):
            moving = store.indices[0].variables
            for test in select_conditions(store.value) if loop.var in moving else ():
                inner = [x for x in path if x.var in test.variables]
                counts = [arith.sub(x.stop, x.start) for x in inner if x.kind == "vector"]
                in_tile = any(inside.upper(count) <= self._tile for count in counts)
                if in_tile and not any(x.kind == "serial" and x.var in moving for x in inner):
                    lifted = throughout(test, path)
                    if lifted is not None and step_of(lifted, loop.var):
                        found.append(inside.simplify(substitute(lifted, values)))
        return [c for c in dict.fromkeys(found) if c not in (arith.TRUE, arith.FALSE)]

"""A bound on the work of a statement, as a polynomial in the kernel's sizes."""

from __future__ import annotations

import math
from collections import defaultdict

from tcsched.codegen.llvm.nodes import Lanes
from tcsched.expr import arith, intervals
from tcsched.expr.facts import Facts
from tcsched.expr.intervals import Box, Interval
from tcsched.expr.nodes import Affine, Binary, Call, Expr, Load, Select, Var
from tcsched.expr.stmt import For, Prefetch, Stmt, Store
from tcsched.expr.traverse import map_children, walk
from tcsched.lower.traverse import inner_statements

# The operations for each product of loops' counts. Those are formulas of sizes.
Work = dict[tuple[Expr, ...], float]

_BUILTIN = 16  # operations
_LANES = 8  # that count as one operation, since a gather or a division goes lane by lane
_ANY_COUNT = arith.add(1 << 31)


def times(work: Work, *counts: Expr) -> Work:
    known = math.prod(max(int(count), 1) for count in counts if not count.variables)
    formulas = tuple([count for count in counts if count.variables])
    return {others + formulas: size * known for others, size in work.items()}


class Meter:
    """Measures the statements of a kernel with these sizes."""

    def __init__(self, sizes: frozenset[Var]) -> None:
        self._sizes, self._facts = sizes, Facts()
        self._known: dict[int, tuple[Stmt, Work]] = {}

    def work(self, stmt: Stmt, around: Box) -> Work:
        if id(stmt) not in self._known:
            self._known[id(stmt)] = stmt, self._measure(stmt, around)
        return self._known[id(stmt)][1]

    def _measure(self, stmt: Stmt, around: Box) -> Work:
        match stmt:
            case Store() | Prefetch():
                return {(): sum(_BUILTIN if type(x) is Call else 1 for x in walk(stmt))}
            case Lanes(width, _, body):
                return times(self.work(body, around), arith.add(width // _LANES))
            case For():
                once = self.work(stmt.body, self.inside(stmt, around))
                return times(once, self.trips(stmt, around))
        total: Work = defaultdict(float, {(): 1.0})
        for child in inner_statements(stmt):
            for counts, size in self.work(child, around).items():
                total[counts] += size
        return total

    def most(self, work: Work) -> float:
        """The bound at any sizes."""
        return sum(
            size * math.prod(max(self._facts.upper(count), 1) for count in counts)
            for counts, size in work.items()
        )

    def inside(self, loop: For, around: Box) -> Box:
        """`around`, which bounds the variable of each enclosing loop, with that of `loop`."""
        first, last = (self._enclose(x, around) for x in (loop.start, arith.sub(loop.stop, 1)))
        return {**around, loop.var: (first[0], last[1])}

    def trips(self, loop: For, around: Box) -> Expr:
        most = self._enclose(arith.sub(loop.stop, loop.start), around)[1]
        return _ANY_COUNT if intervals.is_infinite(most) else arith.add(most)

    def _enclose(self, index: Expr, around: Box) -> Interval:
        """Takes factors and divisors to be positive, as extents are."""

        def of(part: Expr) -> Interval:
            match part:
                case _ if self._is_of_sizes(part):
                    return part, part
                case Var():
                    return around.get(part, intervals.UNBOUNDED)
                case Binary("*" | "/" | "%" as op, left, right):
                    return intervals.by_positive(op, of(left), of(right))
            return intervals.of_operation(part, of)

        return of(self._distributed(index))

    def _is_of_sizes(self, index: Expr) -> bool:
        """A compiled kernel stores such formulas as data, which has no form for a `?:`."""
        is_plain = not any(isinstance(part, Load | Select) for part in walk(index))
        return is_plain and index.variables <= self._sizes

    def _distributed(self, index: Expr) -> Expr:
        """`min(a + c, b + c)` for `min(a, b) + c`, where a loop's variable may then cancel."""
        if index.variables <= self._sizes or not isinstance(index, Affine | Binary | Select):
            return index
        for atom, coef in arith.terms_of(index)[0].items():
            if isinstance(atom, Binary) and atom.op in ("min", "max"):
                rest = arith.combination([(index, 1), (atom, -coef)])
                if atom.variables & rest.variables - self._sizes:
                    op = "min" if (atom.op == "min") == (coef > 0) else "max"
                    sides = [arith.add(arith.mul(x, coef), rest) for x in (atom.left, atom.right)]
                    return arith.extreme(op, map(self._distributed, sides))
        return map_children(index, self._distributed)

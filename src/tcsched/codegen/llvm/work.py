"""A bound on the work of a statement, as a polynomial in the kernel's sizes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from tcsched.codegen.llvm.expand import Lanes
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Affine, Binary, Call, Const, Expr, Select, Var
from tcsched.expr.stmt import For, Prefetch, Stmt, Store
from tcsched.expr.traverse import walk

# The operations for each product of loops' counts. Those are formulas of sizes.
Work = dict[tuple[Expr, ...], float]
# For the variable of each loop around, its least and greatest value, where a formula bounds them.
Intervals = Mapping[Var, tuple[Expr | None, Expr | None]]

_BUILTIN = 16  # operations
_LANES = 8  # that count as one operation, since a gather or a division goes lane by lane
_ANY_COUNT = arith.add(1 << 31)
_LEAST, _GREATEST = 0, 1


def times(work: Work, *counts: Expr) -> Work:
    known = math.prod(max(int(count), 1) for count in counts if not count.variables)
    formulas = tuple([count for count in counts if count.variables])
    return {others + formulas: size * known for others, size in work.items()}


class Meter:
    """Measures the statements of a kernel with these sizes."""

    def __init__(self, sizes: frozenset[Var]) -> None:
        self._sizes, self._facts = sizes, Facts()
        self._known: dict[int, tuple[Stmt, Work]] = {}

    def work(self, stmt: Stmt, around: Intervals) -> Work:
        if id(stmt) not in self._known:
            self._known[id(stmt)] = stmt, self._measure(stmt, around)
        return self._known[id(stmt)][1]

    def _measure(self, stmt: Stmt, around: Intervals) -> Work:
        match stmt:
            case Store() | Prefetch():
                return {(): sum(_BUILTIN if type(x) is Call else 1 for x in walk(stmt))}
            case Lanes(width, _, body):
                return times(self.work(body, around), arith.add(width // _LANES))
            case For():
                once = self.work(stmt.body, self.inside(stmt, around))
                return times(once, self.trips(stmt, around))
        total: Work = defaultdict(float, {(): 1.0})
        for child in (child for child in stmt.children() if isinstance(child, Stmt)):
            for counts, size in self.work(child, around).items():
                total[counts] += size
        return total

    def most(self, work: Work) -> float:
        """The bound at any sizes."""
        return sum(
            size * math.prod(max(self._facts.upper(count), 1) for count in counts)
            for counts, size in work.items()
        )

    def inside(self, loop: For, around: Intervals) -> Intervals:
        ends = self._end(loop.start, around, _LEAST), self._end(loop.stop - 1, around, _GREATEST)
        return {**around, loop.var: ends}

    def trips(self, loop: For, around: Intervals) -> Expr:
        most = self._end(loop.stop - loop.start, around, _GREATEST)
        return _ANY_COUNT if most is None else most

    def _end(self, index: Expr, around: Intervals, side: int) -> Expr | None:
        match index:
            case Const():
                return index
            case Var():
                return index if index in self._sizes else around.get(index, (None, None))[side]
            case Affine() if (apart := self._distributed(index)) is not None:
                return self._end(apart, around, side)
            case Affine(atoms, coefs, offset):
                terms = zip(atoms, coefs, strict=True)
                ends = [(self._end(atom, around, side ^ (coef < 0)), coef) for atom, coef in terms]
                known = [(end, coef) for end, coef in ends if end is not None]
                return arith.combination(known, offset) if len(known) == len(ends) else None
            case Select(_, then, otherwise):
                return self._end(Binary(("min", "max")[side], then, otherwise), around, side)
            case Binary(op, left, right):
                return self._binary(op, left, right, around, side)
        return None

    def _binary(
        self, op: str, left: Expr, right: Expr, around: Intervals, side: int
    ) -> Expr | None:
        """It takes factors and divisors to be positive, as extents are."""
        a = self._end(left, around, side)
        b = self._end(right, around, side ^ (op == "/"))
        if op == "%" and not left.variables | right.variables <= self._sizes:
            return arith.ZERO if side == _LEAST else None if b is None else b - 1
        if a is not None and b is not None:
            return arith.binary(op, a, b)
        return (b if a is None else a) if op == ("max", "min")[side] else None

    def _distributed(self, total: Affine) -> Expr | None:
        """`min(a + c, b + c)` for `min(a, b) + c`, where a loop's variable may then cancel."""
        for atom, coef in zip(total.atoms, total.coefs, strict=True):
            if isinstance(atom, Binary) and atom.op in ("min", "max"):
                rest = total - atom * coef
                if atom.variables & rest.variables - self._sizes:
                    op = "min" if (atom.op == "min") == (coef > 0) else "max"
                    return Binary(op, atom.left * coef + rest, atom.right * coef + rest)
        return None

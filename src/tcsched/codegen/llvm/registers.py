"""Scalar replacement: finds the elements that can stay in registers while a statement runs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise

from tcsched.codegen.llvm.nodes import LANE, Lanes, ReductionScope
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, Load, Var
from tcsched.expr.stmt import Allocate, Block, For, If, Stmt, Store
from tcsched.expr.traverse import loads
from tcsched.lower.traverse import certain_parts, element_of

_MAX_CELLS, _MAX_SUMS = 40, 16


@dataclass(frozen=True, slots=True)
class Cell:
    """`count` consecutive elements from `base + offset`, in a vector of `width`, or 0: a scalar."""

    base: Expr
    offset: int
    width: int
    count: Expr

    @property
    def first(self) -> Expr:
        return arith.add(self.base, self.offset)


@dataclass(frozen=True, slots=True)
class CellUse:
    cell: Cell
    writes: bool
    reducer: str | None
    lanes: int  # of the vector operation around it
    certain: bool  # it happens whenever the statement runs, so its address is valid


# None for a buffer that is accessed in some way that no fixed cells describe.
Uses = dict[Buffer, list[CellUse] | None]


def cell_of(index: Expr, lanes: Lanes | None) -> Cell | None:
    terms, offset = arith.terms_of(index)
    stride = terms.pop(LANE, 0)
    if stride not in (0, 1) or any(LANE in atom.variables for atom in terms):
        return None
    if stride and lanes:
        return Cell(arith.from_terms(terms), offset, lanes.width, lanes.count)
    return Cell(arith.from_terms(terms), offset, 0, arith.ONE)


class UseAnalysis:
    """Summarizes statements, each once. Read-only buffers are left out."""

    def __init__(self, read_only: Collection[Buffer]) -> None:
        self._read_only = read_only
        self._done: dict[object, tuple[Stmt, Uses]] = {}

    def uses(self, stmt: Stmt, lanes: Lanes | None) -> Uses:
        # A store that does not use the lane is one object in all the parts of its loop.
        key = id(stmt), None if lanes is None else (lanes.width, lanes.count)
        if key not in self._done:
            self._done[key] = stmt, self._summary(stmt, lanes)
        return self._done[key][1]

    def across(self, loop: For, lanes: Lanes | None) -> Uses:
        """The uses of a loop that is known to run."""
        return {
            buffer: None if uses is None or any(_moves(u.cell, loop.var) for u in uses) else uses
            for buffer, uses in self.uses(loop.body, lanes).items()
        }

    def _summary(self, stmt: Stmt, lanes: Lanes | None) -> Uses:
        match stmt:
            case Store(_, _, value, reducer):
                sure = set(certain_parts(value))
                parts = [self._use(load, lanes, load in sure) for load in loads(stmt)]
                return _joined([*parts, self._use(element_of(stmt), lanes, True, True, reducer)])
            case Block(stmts):
                return _joined([self.uses(item, lanes) for item in stmts])
            case Lanes(_, _, body):
                return self.uses(body, stmt)
            case ReductionScope(body):
                return self.uses(body, lanes)
            case Allocate(own, body):
                return {b: uses for b, uses in self.uses(body, lanes).items() if b not in own}
            case If(_, then, otherwise):
                return _uncertain(_joined([self.uses(then, lanes), self.uses(otherwise, lanes)]))
            case For(_, start, stop, body, kind):
                if kind == "parallel":
                    return dict.fromkeys(self.uses(body, lanes))
                uses = self.across(stmt, lanes)
                return uses if arith.constant(arith.sub(stop, start)) else _uncertain(uses)
        return {}

    def _use(
        self,
        access: Load,
        lanes: Lanes | None,
        certain: bool,
        writes: bool = False,
        reducer: str | None = None,
    ) -> Uses:
        if access.buffer in self._read_only:
            return {}
        cell = cell_of(access.indices[0], lanes)
        if cell is None or loads(cell.base):
            return {access.buffer: None}
        return {
            access.buffer: [CellUse(cell, writes, reducer, lanes.width if lanes else 0, certain)]
        }


def _moves(cell: Cell, var: Var) -> bool:
    return var in cell.base.variables or var in cell.count.variables


def _joined(parts: list[Uses]) -> Uses:
    total: Uses = {}
    for part in parts:
        for buffer, uses in part.items():
            so_far = total.get(buffer, [])
            total[buffer] = None if uses is None or so_far is None else so_far + uses
    return total


def _uncertain(summary: Uses) -> Uses:
    return {
        buffer: uses and [replace(use, certain=False) for use in uses]
        for buffer, uses in summary.items()
    }


def resident_cells(uses: list[CellUse] | None, *, local: bool = False) -> dict[Cell, bool]:
    """The cells to keep in registers, each with whether it is written; empty if there are none.

    Cells of a buffer that is not `local` are loaded before and stored after, so their addresses
    must be valid.
    """
    cells: dict[Cell, bool] = {}
    for use in uses or ():
        cells[use.cell] = cells.get(use.cell, False) or use.writes
    if not uses or len(cells) > _MAX_CELLS or not any(cells.values()):
        return {}
    if not local and cells.keys() != {use.cell for use in uses if use.certain}:
        return {}
    for a, b in pairwise(sorted(cells, key=lambda cell: cell.offset)):
        if a.base != b.base or a.offset + (arith.constant(a.count) or a.width) > b.offset:
            return {}
    return cells


def lie_inside(uses: list[CellUse], buffer: Buffer) -> bool:
    """Whether the cells are at constant places in the buffer, and so valid even if never used."""
    size = arith.constant(buffer.shape[0]) or 0
    cells = (use.cell for use in uses)
    return all(c.base == arith.ZERO and 0 <= c.offset <= size - (c.width or 1) for c in cells)


def lane_sums(uses: list[CellUse] | None) -> list[CellUse]:
    """The folds across lanes that can run lane by lane, and be combined once at the end."""
    if not uses or len({use.reducer for use in uses}) > 1 or uses[0].reducer is None:
        return []
    folds = [use for use in uses if use.lanes and not use.cell.width]
    valid = {use.cell for use in uses if use.certain}
    sums = {replace(use, certain=True): None for use in folds if use.cell in valid}
    return list(sums) if len(sums) <= _MAX_SUMS else []

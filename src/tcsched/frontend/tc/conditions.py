"""The sizes that a dynamic program's guard accepts, as formulas, for code that runs without it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

from tcsched.expr import arith
from tcsched.expr.nodes import Expr
from tcsched.expr.reducers import POSITIONS
from tcsched.frontend.tc import subscripts
from tcsched.frontend.tc.dynamic import Ends, Solver
from tcsched.frontend.tc.model import Statement, Subscript, Tensor
from tcsched.frontend.tc.programs import Guard
from tcsched.frontend.tc.values import Sizes


def conditions_of(guard: Guard) -> list[Expr]:
    """What `ranges` demands and `dynamic` takes for granted, and the limits on sums.

    Left out are the limits on counts, and the bounds of subscripts, which the kernel checks.
    """
    body, sizes = guard.start()
    found = [limit.condition for limit in guard.term_limits]
    for statement in body.statements:
        recorder, target = _Recorder(statement, sizes, found), body.tensors[statement.target]
        recorder.run(target)
        if statement.first:
            recorder.note_shape(target)
    return found


class _Recorder(Solver):
    def __init__(self, statement: Statement, sizes: Sizes, found: list[Expr]) -> None:
        super().__init__(statement, sizes)
        self._found = found

    def _resolve(self, name: str, start: Expr, stop: Expr) -> None:
        statement = self.statement
        dims = [dim for dim, term in enumerate(statement.left) if term.value == name]
        if statement.scatter or not dims:
            least = int(statement.operator in POSITIONS)
            self._found.append(arith.at_least(stop, arith.add(start, least)))
        else:
            self._found += [arith.nonnegative(start), arith.at_least(stop, start)]
            for dim in dims:  # the solver cuts the range to these extents, which hides an excess
                if (extent := self.sizes.extents.get((statement.target, dim))) is not None:
                    self._found.append(arith.at_least(extent, stop))
        super()._resolve(name, start, stop)

    def _round(self, constraints: Iterable[Subscript]) -> dict[str, list[Ends]]:
        for name, subscript in subscripts.usable(constraints, self.ranges):
            scales = [self._index(x) for names, _, x in subscript.scales if name in names]
            self._found += [arith.at_least(scale, 1) for scale in scales if scale.variables]
        return super()._round(constraints)

    def _guarded_round(self) -> dict[str, list[Ends]]:
        found = super()._guarded_round()
        for options in found.values():
            self._found += [arith.compare("==", a, b) for (_, a), (_, b) in pairwise(options)]
        return found

    def note_shape(self, target: Tensor) -> None:
        for dim, term in enumerate(self.statement.left):
            extent = arith.add(self.sizes.extent(target.name, dim))
            if target.declared[dim] is not None:
                self._found.append(arith.nonnegative(extent))
                if not self.statement.scatter:
                    self._found.append(arith.compare("==", extent, self._reach(dim)))
            elif term.op != "index":  # an empty range makes the extent 0, whatever the formula
                filled = arith.all_of(arith.less(*self.ranges[x]) for x in sorted(term.indices))
                self._found.append(arith.any_of([filled, arith.at_least(0, extent)]))

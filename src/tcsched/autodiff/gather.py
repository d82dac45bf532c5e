"""Scatter-to-gather conversion: solves a contribution's subscripts for its axes.

    before:  dX(i + k) += G(i) * K(k)
    after:   dX(p) += G(p - k) * K(k)

The gather has no races, and can be tiled like the convolution that it came from.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tcsched.autodiff.chain import operands_read, or_zero
from tcsched.autodiff.contributions import Contribution, extent_of_sum, reads_in_bounds
from tcsched.autodiff.writer import ProgramWriter, labels_of, point, whole
from tcsched.autodiff.zeros import unless_zero
from tcsched.expr import arith
from tcsched.expr.arith import TRUE
from tcsched.expr.builtins import Trait, has_trait
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Buffer, Call, Expr, Load, Var
from tcsched.expr.stage import Axis
from tcsched.expr.traverse import loads, rewrite, substitute, walk


@dataclass
class Solution:
    """The value of each solved axis, and the equations that must hold besides."""

    term: Contribution
    values: dict[Var, Expr] = field(default_factory=dict)
    equations: list[Expr] = field(default_factory=list)
    is_strided: bool = False

    @property
    def free(self) -> list[Axis]:
        return [axis for axis in self.term.axes if axis.var not in self.values]

    def conditions(self, facts: Facts) -> dict[Var | None, Expr]:
        """What makes each solved axis lie in its range, unless the facts prove it."""
        found: dict[Var | None, Expr] = {None: arith.all_of(self.equations)}
        for var, value in self.values.items():
            found[var] = arith.all_of(arith.within(value, 0, self.term.extents[var]))
        simplified = {var: facts.simplify(condition) for var, condition in found.items()}
        return {var: condition for var, condition in simplified.items() if condition != TRUE}

    def value(self, facts: Facts) -> Expr:
        unproved = self.conditions(facts)
        # A subscript from data is tested last, so it is read only where the forward pass read it.
        last = unproved.pop(None, TRUE) if any(map(loads, self.equations)) else TRUE
        guard = arith.all_of([*unproved.values(), self.bind(self.term.guard), last])
        return facts.simplify(or_zero(self.bind(self.term.value), guard))

    def bind(self, expr: Expr) -> Expr:
        return substitute(expr, self.values)

    def equate(self, index: Expr, wanted: Expr) -> bool:
        term = self.term
        moving, fixed = term.parts(self.bind(index), [axis.var for axis in self.free])
        goal = arith.sub(wanted, fixed)
        if not moving:
            self.equations.append(arith.compare("==", goal, arith.ZERO))
            return True
        if loads(fixed) or (pivot := term.pivot(moving)) is None:
            return False
        step, rest = abs(moving[pivot]), arith.from_terms(moving | {pivot: 0})
        sign = moving[pivot] // step
        if step == 1:
            self._set(pivot, arith.mul(arith.sub(goal, rest), sign))
            return True
        # The rest is a digit below the pivot's, if it stays within one step.
        least, greatest = term.facts.lower(rest), term.facts.upper(rest)
        if not greatest - least < step:
            return False
        self.is_strided = True
        self._set(pivot, arith.mul(arith.div(arith.sub(goal, least), step), sign))
        return self.equate(rest, arith.add(arith.mod(arith.sub(goal, least), step), least))

    def _set(self, var: Var, value: Expr) -> None:
        self.values = {old: substitute(e, {var: value}) for old, e in self.values.items()}
        self.equations = [substitute(equation, {var: value}) for equation in self.equations]
        self.values[var] = value


def solve(term: Contribution, element: Sequence[Axis]) -> Solution | None:
    solution = Solution(term)
    pairs = zip(term.indices, element, strict=True)
    return solution if all(solution.equate(index, axis.var) for index, axis in pairs) else None


def footprint(term: Contribution, element: Sequence[Axis]) -> list[Axis]:
    """The axes of the target, cut to a box that holds every element that the term names."""
    box = []
    for index, axis in zip(term.indices, element, strict=True):
        least, greatest = term.facts.lower(index), term.facts.upper(index)
        start, stop = axis.start, axis.stop
        if isinstance(greatest, int):
            stop = arith.minimum(stop, max(greatest + 1, 0))
        if isinstance(least, int) and arith.constant(stop) is not None:
            start = arith.minimum(max(least, 0), stop)
        box.append(Axis(axis.var, start, stop))
    return box


def is_total(value: Expr) -> bool:
    """Whether finite operands give a finite value, short of overflow in a product."""
    for item in walk(value):
        if isinstance(item, Call) and not has_trait(item, Trait.TOTAL):
            return False
        match item:
            case Binary("/" | "%", _, divisor) if divisor.dtype.is_float and loads(divisor):
                return False
    return True


def with_padded_seed(
    solution: Solution, axes: Sequence[Axis], writer: ProgramWriter
) -> Expr | None:
    """The solution's value with no test of ranges, because it reads a copy of the seed that has
    zeros all round. None if the rest of the value cannot be evaluated on that border."""
    term, facts = solution.term, Facts().over(axes)
    unproved = solution.conditions(facts)
    seeds = [load for load in loads(term.value) if load.buffer == term.seed]
    if not unproved or len(seeds) != 1 or not is_total(term.value):
        return None
    (seed,) = seeds
    spans = {axis.var: axis for axis in axes}
    shape, indices = list(seed.buffer.shape), [solution.bind(index) for index in seed.indices]
    borders: dict[int, tuple[Var, Expr, Expr]] = {}
    for var in unproved:
        dims = [dim for dim, index in enumerate(seed.indices) if var in index.variables]
        if var is None or len(dims) != 1 or dims[0] in borders:
            return None
        offset = arith.sub(seed.indices[dims[0]], var)
        moving, fixed = term.parts(solution.values[var], spans)
        if not offset.variables.isdisjoint(term.extents) or not moving.keys() <= spans.keys():
            return None
        moves = [(moving[v], axis) for v, axis in spans.items() if v in moving]
        start, shape[dims[0]] = extent_of_sum([(coef, axis.extent) for coef, axis in moves])
        start = arith.add(start, fixed, *[arith.mul(axis.start, coef) for coef, axis in moves])
        indices[dims[0]] = arith.sub(solution.values[var], start)
        borders[dims[0]] = var, start, offset

    def reading(buffer: Buffer) -> Expr:
        old, new = solution.bind(seed), Load(buffer, tuple(indices))
        value = solution.bind(or_zero(term.value, term.guard))
        return rewrite(value, lambda item: new if item == old else item)

    if not reads_in_bounds(reading(Buffer("", seed.dtype, shape)), facts):
        return None
    padded = writer.buffer(f"{seed.buffer.name}_padded", seed.dtype, shape)
    own = whole(padded, labels_of(seed.indices))
    source, inside = list(point(own)), list[Expr]()
    for dim, (var, start, offset) in borders.items():
        inside += arith.within(arith.add(own[dim].var, start), 0, term.extents[var])
        source[dim] = arith.add(own[dim].var, start, offset)
    value = or_zero(Load(seed.buffer, tuple(source)), arith.all_of(inside))
    writer.write(padded, own, point(own), Facts().over(own).simplify(value))
    value = reading(padded)
    if any(x.buffer != padded for x in operands_read(value)):  # which may be infinite or NaN
        value = unless_zero(value, Load(padded, tuple(indices)))
    return facts.simplify(value)

"""The values that an index takes over a box of constant ranges, and the inverse question.

Both rest on this: an index built with +, - and * or / by constants is, in each variable, a line
plus a periodic part. So its extremes lie in the first or the last period of that variable.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import NamedTuple

from tcsched.expr import arith
from tcsched.expr.intervals import Box, Interval, enclose
from tcsched.expr.nodes import Affine, Binary, Const, Expr, Node, Var
from tcsched.frontend.tc import limits

_MAX_STEPS = 20_000  # bounds points tried times uses of variables


class Extremes(NamedTuple):
    """Bounds on an index. If `attained`, it takes both values."""

    least: int
    greatest: int
    attained: bool


class Effort:
    """The work that one program has spent on trying points. `at` is the statement in hand.

    Proofs of bounds have a budget of their own, since the kernel can check what they leave open.
    A range or a shape must not depend on what is left of a budget, so there the limit is a fault.
    """

    def __init__(self) -> None:
        self.steps = self.proof_steps = self.at = 0
        self.found: dict[tuple[Expr, tuple[Interval, ...]], Interval] = {}

    def spend(self, steps: int) -> None:
        self.steps += steps
        fix = "give each index a where range, and a scatter's target a declared shape"
        limits.enforce(self.steps, limits.EFFORT, "steps of range inference", self.at, fix)

    def affords_proof(self, steps: int) -> bool:
        if fits := self.proof_steps + steps <= limits.EFFORT:
            self.proof_steps += steps
        return fits


def _uses(index: Node) -> tuple[Counter[Var], int]:
    """How often each variable is used, and about how many steps `enclose` takes."""
    found: Counter[Var] = Counter()
    stack, steps = [index], 0
    while stack:
        item, steps = stack.pop(), steps + 1
        if isinstance(item, Var):
            found[item] += 1
        elif item.variables:
            stack += item.children()
    return found, steps


def directions(index: Expr, var: Var) -> set[int]:
    """For each use of `var`, 1 if the index rises with it, -1 if it falls, and 0 if unknown.

    A factor or a divisor that is not a constant is taken to be positive.
    """
    if var not in index.variables:
        return set()
    match index:
        case Var():
            return {1}
        case Affine(atoms, coefs):
            found = set()
            for atom, coef in zip(atoms, coefs, strict=True):
                found |= {x if coef > 0 else -x for x in directions(atom, var)}
            return found
        case Binary("*" | "min" | "max", left, right):
            return directions(left, var) | directions(right, var)
        case Binary("/", left, right) if var not in right.variables:
            return directions(left, var)
    return {0}


def _period(index: Expr, var: Var) -> tuple[int, int] | None:
    """(p, s) such that adding p to `var` adds s to the index, if there are any."""
    if var not in index.variables:
        return 1, 0
    match index:
        case Var():
            return 1, 1
        case Binary("/" | "%" as op, inner, Const(divisor)) if found := _period(inner, var):
            common = math.gcd(found[1], divisor)
            return found[0] * divisor // common, found[1] // common if op == "/" else 0
        case Affine(atoms, coefs):
            parts = [part for atom in atoms if (part := _period(atom, var))]
            if len(parts) == len(atoms):
                period = math.lcm(*(p for p, _ in parts))
                rises = (c * s * period // p for c, (p, s) in zip(coefs, parts, strict=True))
                return period, sum(rises)
    return None


def is_affine(index: Expr) -> bool:
    match index:
        case Affine(atoms):
            return all(map(is_affine, atoms))
        case Binary("/", inner, Const()):
            return is_affine(inner)
    return isinstance(index, Var | Const)


def _is_linear(index: Expr) -> bool:
    return all(type(atom) is Var for atom in arith.terms_of(index)[0])


def _reaches(index: Expr, box: Box, ends: Interval) -> bool:
    """Whether two corners of the box give these values, as they do if the index is monotone."""
    rising = {var: -1 not in directions(index, var) for var in index.variables}
    corners = [{var: (box[var][up == top],) * 2 for var, up in rising.items()} for top in (0, 1)]
    return all(enclose(index, x) == (end, end) for x, end in zip(corners, ends, strict=True))


def _with_remainders(index: Expr) -> Expr:
    """The same index with `x % c` for each `x - x / c * c`, which `enclose` bounds far better."""
    terms, offset = arith.terms_of(index)
    remainders = []
    for quotient in list(terms):
        match quotient:
            case Binary("/", inner, Const(divisor)):
                parts, shift = arith.terms_of(inner)
                times, *others = {terms.get(atom, 0) // coef for atom, coef in parts.items()}
                left = terms[quotient] + times * divisor
                if not others and abs(left) < abs(terms[quotient]):
                    terms |= {atom: terms[atom] - times * coef for atom, coef in parts.items()}
                    terms[quotient], offset = left, offset - times * shift
                    remainders.append((arith.mod(inner, divisor), times))
    return arith.combination([*terms.items(), *remainders], offset)


def extremes(
    index: Expr, box: Box, effort: Effort, budget: int = _MAX_STEPS, *, for_proof: bool = False
) -> Extremes:
    """The least and the greatest value, or wider bounds if finding those takes too long."""
    wide = enclose(index, box)
    if _is_linear(index) or wide[0] == wide[1] or _reaches(index, box, wide):
        return Extremes(*wide, True)
    if (folded := _with_remainders(index)) != index:
        least, greatest = enclose(folded, box)
        wide = max(least, wide[0]), min(greatest, wide[1])
        if _reaches(folded, box, wide):
            return Extremes(*wide, True)
    (uses, steps), choices = _uses(index), {}
    atoms, offset = arith.terms_of(index)
    tangled = {var for atom in atoms if not is_affine(atom) for var in atom.variables}
    for var in (var for var, count in uses.items() if count > 1 or var in tangled):
        low, high = box[var]
        span = min((_period(index, var) or (high - low + 1,))[0], high - low + 1)
        choices[var] = range(low, low + span), range(max(high + 1 - span, low + span), high + 1)
    points = math.prod(sum(r.stop - r.start for r in ends) for ends in choices.values())
    if points * uses.total() > budget:
        return Extremes(*wide, False)
    bare = arith.from_terms(atoms)  # the taps of a stencil differ only in their offsets
    key = bare, tuple(box[var] for var in uses)
    if key not in effort.found:
        if not for_proof:
            effort.spend(points * steps)
        elif not effort.affords_proof(points * steps):
            return Extremes(*wide, False)
        found = [
            enclose(bare, {**box, **{var: (x, x) for var, x in zip(choices, point, strict=True)}})
            for point in itertools.product(*(itertools.chain(*ends) for ends in choices.values()))
        ]
        effort.found[key] = min(low for low, _ in found), max(high for _, high in found)
    least, greatest = effort.found[key]
    return Extremes(least + offset, greatest + offset, not tangled)


def solve(index: Expr, var: Var, box: Box, extent: int, effort: Effort) -> Interval | None:
    """The values of `var` that keep 0 <= index < extent all over the box, if it bounds them."""
    if index == var:
        return 0, extent - 1
    period, rise = _period(index, var) or (1, 0)
    if not rise:
        return None
    uses, steps = (Counter([var]), 1) if _is_linear(index) else _uses(index)
    if max(uses.values()) == 1 or period * uses.total() > _MAX_STEPS:
        return _invert(index, var, box, (0, extent - 1), effort) if uses[var] == 1 else None
    # In each class of values one period apart, find the nearest on each side that is outside.
    effort.spend(period * steps * len(uses) ** 2)
    below, above = [], []
    for value in range(period):
        at_value = {**box, var: (value, value)}
        least, greatest, _ = extremes(index, at_value, effort, _MAX_STEPS // period)
        first, last = _multiples(rise, -least, extent - 1 - greatest)
        below.append(value + (first - 1) * period)
        above.append(value + (last + 1) * period)
    return max(below) + 1, min(above) - 1


def _multiples(step: int, low: int, high: int) -> Interval:
    """The x for which low <= step * x <= high."""
    if step < 0:
        step, low, high = -step, -high, -low
    return -(-low // step), high // step


def _invert(index: Expr, var: Var, box: Box, ends: Interval, effort: Effort) -> Interval:
    """Undoes the operations around the only use of `var`."""
    terms, offset = arith.terms_of(index)
    atom = next(atom for atom in terms if var in atom.variables)
    coef = terms.pop(atom)
    least, greatest, _ = extremes(arith.from_terms(terms, offset), box, effort)
    low, high = _multiples(coef, ends[0] - least, ends[1] - greatest)
    match atom:
        case Binary("/", inner, Const(divisor)):
            return _invert(inner, var, box, (low * divisor, (high + 1) * divisor - 1), effort)
    return low, high

"""The extremes of a subscript over a box, and the values of an index that keep it in bounds.

A quasi-affine index is built with +, - and * or / by constants. In each variable it is a line plus
a periodic part, so its extremes lie in the first or the last period of that variable. That gives
exact answers where interval arithmetic is too wide: `i - i / 2` over [0, 9] is [0, 5], not [-4, 9].

Where the box or the index has dynamic sizes, the index must be monotone in each variable.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tcsched.expr import arith, intervals
from tcsched.expr.arith import Index
from tcsched.expr.intervals import Box, End, Interval, enclose
from tcsched.expr.nodes import Affine, Binary, Const, Expr, Node, Var
from tcsched.expr.traverse import substitute, walk
from tcsched.frontend.tc import limits
from tcsched.frontend.tc.source import Diagnostic

_MAX_STEPS = 20_000  # of one search: the points tried, times the uses of variables
_NO_INVERSE = "the range that this subscript gives"


class Extremes(NamedTuple):
    """Bounds on an index. If `attained`, it takes both values."""

    least: End
    greatest: End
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


def _directions(index: Expr, var: Var) -> set[int]:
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
                found |= {x if coef > 0 else -x for x in _directions(atom, var)}
            return found
        case Binary("*" | "min" | "max", left, right):
            return _directions(left, var) | _directions(right, var)
        case Binary("/", left, right) if var not in right.variables:
            return _directions(left, var)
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
    rising = {var: -1 not in _directions(index, var) for var in index.variables}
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
    nonaffine = {var for atom in atoms if not is_affine(atom) for var in atom.variables}
    for var in (var for var, count in uses.items() if count > 1 or var in nonaffine):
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
    return Extremes(least + offset, greatest + offset, not nonaffine)


def formula(index: Expr, at: int) -> Expr:
    """`index`, if it is plain arithmetic, which the end of a range must be."""
    if not all(isinstance(part, Affine | Binary | Const | Var) for part in walk(index)):
        raise Diagnostic("this expression", at)
    return index


def _are_numbers(variables: Iterable[Var], box: Box) -> bool:
    return all(var in box and type(box[var][0]) is type(box[var][1]) is int for var in variables)


def symbolic_extremes(index: Expr, box: Box, effort: Effort, at: int) -> Extremes:
    """`extremes`, where ends may be formulas. Variables outside the box are dynamic sizes."""
    if _are_numbers(index.variables, box):
        return extremes(index, box, effort)
    lowest, highest = {}, {}
    for var in index.variables & box.keys():
        if (signs := _directions(index, var)) not in ({1}, {-1}):
            raise Diagnostic(_NO_INVERSE, at)
        lowest[var], highest[var] = map(arith.add, box[var][:: signs.pop()])
    return Extremes(substitute(index, lowest), substitute(index, highest), True)


def positions(extent: Index) -> Interval:
    """The valid subscripts of a dimension."""
    return 0, extent - 1 if isinstance(extent, int) else arith.sub(extent, 1)


def solve(
    index: Expr, var: Var, box: Box, extent: Index, effort: Effort, at: int
) -> Interval | None:
    """The values of `var` that keep 0 <= index < extent all over the box, if it bounds them."""
    _, last = positions(extent)
    if var not in index.variables:
        return None
    if not isinstance(last, int) or not _are_numbers(index.variables - {var}, box):
        return _invert(formula(index, at), var, box, (0, last), effort, at)
    period, rise = _period(index, var) or (1, 0)
    if not rise:
        return None
    uses, steps = (Counter([var]), 1) if _is_linear(index) else _uses(index)
    if max(uses.values()) == 1 or period * uses.total() > _MAX_STEPS:
        return _invert(index, var, box, (0, last), effort, at) if uses[var] == 1 else None
    # Along values that are one period apart the index is a line. Find where each line leaves.
    effort.spend(period * steps * len(uses) ** 2)
    below, above = [], []
    for value in range(period):
        at_value = {**box, var: (value, value)}
        least, greatest, _ = extremes(index, at_value, effort, _MAX_STEPS // period)
        low, high = _multiples(rise, (-least, last - greatest))
        below.append(value + (low - 1) * period)
        above.append(value + (high + 1) * period)
    return max(below) + 1, min(above) - 1


def _multiples(step: int, ends: Interval, factors: Sequence[Expr] = ()) -> Interval:
    """The x for which `step * x`, times some positive factors, lies between these ends."""
    low, high = ends if step > 0 else intervals.unary("-", ends)
    if type(low) is type(high) is int and not factors:
        return -(-low // abs(step)), high // abs(step)
    divisor = arith.product([abs(step), *factors])
    return arith.mul(arith.div(arith.mul(low, -1), divisor), -1), arith.div(high, divisor)


def _invert(index: Expr, var: Var, box: Box, ends: Interval, effort: Effort, at: int) -> Interval:
    """The values of `var` that keep `index` between two ends: it undoes each operation in turn."""
    terms, offset = arith.terms_of(index)
    atom, *others = [atom for atom in terms if var in atom.variables]
    coef, factors = terms.pop(atom), arith.operands("*", atom)
    inner = next(factor for factor in factors if var in factor.variables)
    factors.remove(inner)
    if others or any(var in x.variables or not x.variables.isdisjoint(box) for x in factors):
        raise Diagnostic(_NO_INVERSE, at)
    least, greatest, _ = symbolic_extremes(arith.from_terms(terms, offset), box, effort, at)
    # The ends of the rest are swapped, since the index must stay inside for all its values.
    low, high = _multiples(coef, intervals.binary("-", ends, (greatest, least)), factors)
    if not isinstance(inner, Binary):
        return low, high
    first, stop = arith.mul(low, inner.right), arith.mul(arith.add(high, 1), inner.right)
    ends = arith.plain(first), arith.plain(arith.sub(stop, 1))
    return _invert(inner.left, var, box, ends, effort, at)


def common_range(allowed: Sequence[Interval]) -> tuple[Index, Index]:
    """The start and the stop of the values from 0 up that lie in all these intervals."""
    lows, highs = zip(*allowed, strict=True)
    if all(type(end) is int for end in lows + highs):
        return max(0, *lows), min(highs) + 1
    # Of `(N + a) / d` for several a, the least is enough. More would double at each strided layer.
    offsets: dict[tuple[Expr, int], int] = {}
    for high in highs:
        stop, divisor = arith.add(high, 1), 1
        match stop:
            case Binary("/", x, Const(d)):
                stop, divisor = x, d
            case Affine((Binary("/", x, Const(d)),), (1,), whole):
                stop, divisor = arith.add(x, whole * d), d
        terms, offset = arith.terms_of(stop)
        key = arith.from_terms(terms), divisor
        offsets[key] = min(offset, offsets.get(key, offset))
    stops = [arith.div(arith.add(x, offset), d) for (x, d), offset in offsets.items()]
    return arith.maximum(0, *lows), arith.minimum(*stops)

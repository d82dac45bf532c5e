"""Gradient accumulation: the statements that add up the contributions to one cotangent.

    before:  X(i) gets G(i), X(i + 1) gets -G(i), and X(I(j)) gets H(j)
    after:   dX(I(j)) +=! H(j)
             dX(p) += (p < N - 1 ? G(p) : 0) + (p >= 1 ? -G(p - 1) : 0)

A contribution stays a scatter only if its subscripts cannot be solved for its axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcsched.autodiff import gather
from tcsched.autodiff.chain import balanced, or_zero
from tcsched.autodiff.contributions import Contribution, extent_of_sum, reads_in_bounds
from tcsched.autodiff.writer import ProgramWriter, labels_of, point, whole
from tcsched.expr import arith
from tcsched.expr.arith import TRUE
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Checked, Const, Expr, Load, Var
from tcsched.expr.speculation import fast_path, has_rare_arm, unless_nan
from tcsched.expr.stage import Axis, short_name
from tcsched.expr.traverse import excess, loads

_TERMS_PER_STATEMENT = 32


def accumulate(target: Buffer, terms: Sequence[Contribution], writer: ProgramWriter) -> Buffer:
    """A buffer that holds the sum: `target`, or one that has the same values already."""
    element = _element(target, terms)
    pointwise = _reduce(target, element, [_unchecked(term) for term in terms], writer, compact=True)
    match pointwise:
        case [Load(buffer, indices)] if indices == point(element) and buffer.shape == target.shape:
            if not writer.has_written(target):
                return buffer
    _add(target, element, pointwise, writer)
    return target


def _element(target: Buffer, terms: Sequence[Contribution]) -> list[Axis]:
    """The target's axes, named after the indices that read it."""
    names = [f"d{dim}" for dim in range(len(target.shape))]
    for term in reversed(terms):
        for dim, index in enumerate(_unchecked(term).indices):
            if (pivot := term.pivot(term.parts(index, term.extents)[0])) is not None:
                names[dim] = short_name(pivot)
    return [
        Axis(Var(f"at{dim}.{name}"), arith.ZERO, extent)
        for dim, (name, extent) in enumerate(zip(names, target.shape, strict=True))
    ]


def _unchecked(term: Contribution) -> Contribution:
    """The forward pass has checked each subscript; a check would hide that one is affine."""
    bare = [i.index if isinstance(i, Checked) and not loads(i) else i for i in term.indices]
    return replace(term, indices=tuple(bare))


def _add(
    target: Buffer, element: Sequence[Axis], values: list[Expr], writer: ProgramWriter
) -> None:
    """Adds values of the element alone, as many in one pass as a statement can hold."""
    if not values and not writer.has_written(target):
        writer.write(target, whole(target), point(whole(target)), arith.const(0, target.dtype))
    while values:
        count = _TERMS_PER_STATEMENT
        while excess(value := _sum(values[:count])) and count > 1:
            count //= 2
        reducer = "+" if writer.has_written(target) else None
        writer.write(target, element, point(element), value, reducer)
        values = values[count:]


def _sum(values: list[Expr]) -> Expr:
    """One test for NaN serves all the values that have a fallback."""
    exact = balanced("+", values)
    if sum(map(has_rare_arm, values)) < 2:
        return exact
    plain = balanced("+", [fast_path(x) if has_rare_arm(x) else x for x in values])
    merged = unless_nan(plain, lambda _: exact)
    return exact if excess(merged) else merged


def _reduce(
    target: Buffer,
    element: Sequence[Axis],
    terms: Sequence[Contribution],
    writer: ProgramWriter,
    *,
    compact: bool,
) -> list[Expr]:
    """Writes each term that is a reduction or a scatter, and returns the values of the others."""
    pointwise = []
    for term in (piece for whole_term in terms for piece in whole_term.unfolded()):
        solution = gather.solve(term, element)
        if solution is not None and not solution.free:
            pointwise.append(solution.value(Facts().over(element)))
            continue
        if compact and (solution is None or solution.is_strided):
            spread = _compacted(target, term, writer)
            if spread is not None:
                pointwise += _reduce(target, element, [spread], writer, compact=False)
                continue
        axes = [*gather.footprint(term, element), *(solution.free if solution else ())]
        facts = Facts().over(axes)
        if solution is None or None in solution.conditions(facts):
            _scatter(target, term, writer)
            continue
        value = gather.with_padded_seed(solution, axes, writer)
        value = solution.value(facts) if value is None else value
        writer.write(target, axes, point(element), value, "+")
    return pointwise


def _scatter(target: Buffer, term: Contribution, writer: ProgramWriter) -> None:
    """Where the guard fails, a subscript may mean nothing, so zero is added to element 0."""
    indices, sizes = [], []
    guard = term.facts.simplify(term.guard)
    for index, extent in zip(term.indices, target.shape, strict=True):
        valid = not loads(index) and term.facts.proves(arith.all_of(arith.within(index, 0, extent)))
        if guard != TRUE and not valid:
            sizes.append(extent)
            index = arith.checked(arith.select(guard, index, arith.ZERO), extent, target.name)
        indices.append(index)
    once = arith.minimum(1, *sizes)  # an empty tensor has no element 0
    axes = term.axes if once == arith.ONE else [Axis(Var("if.any"), arith.ZERO, once), *term.axes]
    writer.write(target, axes, indices, or_zero(term.value, guard), "+")


def _compacted(target: Buffer, term: Contribution, writer: ProgramWriter) -> Contribution | None:
    """Sums a term with strided subscripts into a temporary where they are dense, and returns
    the term that spreads that out. None if it has none, or any subscript is not affine.

    For `dX(2 * i + k)`, that is `T(k % 2, i + k / 2)`: one ordinary convolution for each phase.
    """
    phases: list[tuple[Axis, Expr]] = []  # each new axis, and the term's subscript along it
    places: list[tuple[Axis, Expr]] = []
    spread, inside = list[Expr](), list[Expr]()
    labels = labels_of(point(_element(target, [term])))
    for index, axis in zip(term.indices, whole(target, labels), strict=True):
        moving, fixed = term.parts(index, term.extents)
        if not moving.keys() <= term.extents.keys() or (moving and loads(fixed)):
            return None
        pivot = term.pivot(moving)
        step = 1 if pivot is None else abs(moving[pivot])
        if step == 1:
            places.append((axis, index))
            spread.append(arith.add(axis.var))
            continue
        coarse: list[tuple[int, Expr, Expr]] = []  # coefficient, atom, extent
        for var, extent in term.extents.items():
            if (coef := moving.get(var, 0)) % step == 0:
                coarse.append((coef // step, var, extent))
                continue
            own = Var(f"phase{len(phases)}.{short_name(var)}")
            fixed = arith.add(fixed, arith.mul(own, coef))
            if term.exceeds(var, step):
                coarse.append((coef, arith.div(var, step), arith.ceil_div(extent, step)))
                phases.append((Axis(own, arith.ZERO, Const(step)), arith.mod(var, step)))
            else:
                phases.append((Axis(own, arith.ZERO, extent), var))
        start, length = extent_of_sum([(coef, extent) for coef, _, extent in coarse])
        place = arith.combination([(start, -1), *[(atom, coef) for coef, atom, _ in coarse]])
        places.append((Axis(axis.var, arith.ZERO, length), place))
        spread.append(arith.add(arith.mul(arith.add(axis.var, start), step), fixed))
        inside += arith.within(index, 0, axis.stop)
    if not inside:
        return None
    axes, indices = zip(*phases, *places, strict=True)
    dense = writer.buffer(f"{target.name}_phases", target.dtype, [axis.stop for axis in axes])
    # What lands outside the target is never spread, so the guard need not keep it out.
    relaxed = term.facts.assume(*inside).simplify(term.guard)
    update = arith.binary("+", Load(dense, indices), term.value)
    safe = reads_in_bounds(or_zero(update, relaxed), term.facts)
    inner = replace(term, indices=indices, guard=relaxed if safe else term.guard)
    element = _element(dense, [replace(term, indices=point(axes), extents=_extents(axes))])
    _add(dense, element, _reduce(dense, element, [inner], writer, compact=False), writer)
    bounds = [b for i, n in zip(spread, target.shape, strict=True) for b in arith.within(i, 0, n)]
    guard = Facts().over(axes).simplify(arith.all_of(bounds))
    return Contribution(_extents(axes), tuple(spread), Load(dense, point(axes)), guard, dense)


def _extents(axes: Sequence[Axis]) -> dict[Var, Expr]:
    return {axis.var: axis.extent for axis in axes}

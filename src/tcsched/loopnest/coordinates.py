"""Rewrites expressions of a stage's axes in terms of the position that one read has reached.

For `X(2 * y + r - 1)` the position is the subscript. For `X((h - r) / 2)` or `X(max(y + r, 0))`
it is the linear part inside.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tcsched.expr import arith
from tcsched.expr.nodes import Affine, Binary, Compare, Const, Expr, Load, Node, Var
from tcsched.expr.traverse import map_children, walk
from tcsched.expr.types import INDEX


def position(dim: int) -> Var:
    return Var(f"#position{dim}")


def is_linear(index: Expr, axes: frozenset[Var]) -> bool:
    atoms = arith.terms_of(index)[0]
    return all(isinstance(atom, Var) or axes.isdisjoint(atom.variables) for atom in atoms)


@dataclass(frozen=True)
class Coordinates:
    """`position(d)` stands for `forms[d]`. `zeros` pairs an axis with a sum that equals 0.

    Subtracting a multiple of that sum eliminates the axis from an expression.
    """

    axes: frozenset[Var]
    forms: tuple[Expr, ...] = ()
    zeros: tuple[tuple[Var, Expr], ...] = ()

    def express(self, expr: Expr) -> Expr | None:
        """`expr` without the axes, if it depends on them only through the positions."""
        for axis, zero in self.zeros:
            expr = _eliminated(expr, axis, zero)
        return expr if self.axes.isdisjoint(expr.variables) else None

    def extended(self, form: Expr) -> Coordinates:
        zero = arith.sub(form, position(len(self.forms)))
        for axis, known in self.zeros:
            zero = _eliminated(zero, axis, known)
        free = {a: abs(c) for a, c in arith.terms_of(zero)[0].items() if a in self.axes}
        pivots = [axis for axis in sorted(free, key=free.__getitem__) if isinstance(axis, Var)]
        zeros = (*self.zeros, *((axis, zero) for axis in pivots[:1]))
        return Coordinates(self.axes, (*self.forms, form), zeros)


def coordinates_of(read: Load, axes: frozenset[Var]) -> Coordinates | None:
    """None if a subscript is not a function of one linear form."""
    found = Coordinates(axes)
    for subscript in read.indices:
        index = arith.unchecked(subscript)
        if any(isinstance(item, Load) for item in walk(index)):
            return None
        options = (found.extended(form) for form in _forms(index, axes) if is_linear(form, axes))
        if (fitting := next((x for x in options if x.express(index) is not None), None)) is None:
            return None
        found = fitting
    return found


def _forms(index: Expr, axes: frozenset[Var]) -> Iterator[Expr]:
    yield index
    for atom, coef in arith.terms_of(index)[0].items():
        match atom:
            # The canonical form has taken the multiples of the divisor out of the quotient.
            case Binary("/", numerator, Const(divisor)) if coef == 1:
                yield arith.combination([(numerator, 1), (index, divisor), (atom, -divisor)])
    for item in walk(index):
        if isinstance(item, Affine | Var) and not axes.isdisjoint(item.variables):
            yield item


def _eliminated(root: Expr, axis: Var, zero: Expr) -> Expr:
    """Subtracts multiples of `zero` from the sums in `root`, wherever that cancels `axis`."""
    step = arith.terms_of(zero)[0][axis]
    done: dict[Node, Node] = {}

    def visit(item: Node) -> Node:
        if axis not in item.variables:
            return item
        if item not in done:
            done[item] = changed(item)
        return done[item]

    def changed(item: Node) -> Node:
        if isinstance(item, Compare) and item.left.dtype is INDEX:
            # The canonical form has divided `2 * y - 2 >= 0` by 2.
            scaled = visit(arith.mul(item.left, abs(step)))
            assert isinstance(scaled, Expr)
            return arith.compare(item.op, scaled, item.right)
        if not isinstance(item, Affine | Var):
            return map_children(item, visit)
        terms, offset = arith.terms_of(item)
        times, rest = divmod(terms.get(axis, 0), step)
        parts = [(atom if atom == axis else visit(atom), coef) for atom, coef in terms.items()]
        indices = [(part, coef) for part, coef in parts if isinstance(part, Expr)]
        return arith.combination([*indices, (zero, 0 if rest else -times)], offset)

    result = visit(root)
    assert isinstance(result, Expr)
    return result

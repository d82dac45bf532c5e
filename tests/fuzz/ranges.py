"""Range inference by search: subscripts are evaluated, never solved."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from tests.fuzz.dtypes import Refused, Unclear
from tests.fuzz.tree import Apply, Name, Read, names, reads_a_tensor, walk

FAR = 2**24  # beyond any range that the fuzzer draws


class Unresolved(Refused):
    """Its argument lists the indices that have no range."""


class Constraint(NamedTuple):
    """`is_optional` marks a read that `exists` or a condition on sizes may rule out."""

    subscript: object
    extent: int
    is_guarded: bool = False
    is_optional: bool = False


def grid(ranges):
    """Each index's values, along an axis of its own."""
    return dict(zip(ranges, np.ix_(*[np.arange(*x) for x in ranges.values()]), strict=True))


def _constraints(scope, node, guards=frozenset(), is_optional=False):
    if isinstance(node, Read):
        for subscript, extent in zip(node.args, scope.tensors[node.tensor].shape, strict=True):
            yield Constraint(subscript, extent, bool(names(subscript) & guards), is_optional)
    for n, arg in enumerate(node.args if isinstance(node, Read | Apply) else ()):
        if n == 1 and isinstance(node, Apply) and node.op in ("?:", "&&", "||"):
            guards |= names(node.args[0], into_reads=False) - scope.numbers.keys()
            is_optional = True
        yield from _constraints(scope, arg, guards, is_optional)


def is_affine(scope, node, indices):
    """Whether the way to each of `indices` leads only through +, -, and * or / by a size."""

    def size(node):
        is_size = not reads_a_tensor(node) and names(node) <= scope.numbers.keys()
        return int(scope.integers(node)) if is_size else 0

    if reads_a_tensor(node):
        return False
    match node:
        case _ if isinstance(node, Name) or not names(node) & indices:
            return True
        case Apply("+" | "-" | "neg", args):
            return all(is_affine(scope, arg, indices) for arg in args)
        case Apply("*", (a, b)):
            return bool(size(a) or size(b)) and is_affine(scope, b if size(a) else a, indices)
        case Apply("/" | "//", (a, b)):
            return size(b) > 0 and is_affine(scope, a, indices)
    return False


def _interval(scope, constraint, index, known):
    subscript, extent = constraint[:2]
    if subscript == Name(index):
        return 0, extent
    if list(walk(subscript)).count(Name(index)) > 1:
        raise Unclear("the search needs a monotonic subscript")
    others = grid({x: (a, max(b, a + 1)) for x, (a, b) in known.items() if x in names(subscript)})

    def at(value):
        return scope.at(others | {index: value}).integers(subscript)

    tests = [lambda x: at(x).min() >= 0, lambda x: at(x).max() >= extent]
    if at(FAR).max() < at(-FAR).max():
        tests = [lambda x: at(x).max() < extent, lambda x: at(x).min() < 0]
    return [bisect_left(range(-FAR, FAR), True, key=test) - FAR for test in tests]


def _round(scope, constraints, unknown, known):
    found = {}
    for constraint in constraints:
        held = names(constraint.subscript) & unknown
        if len(held) == 1 and is_affine(scope, constraint.subscript, held):
            (index,) = held
            (a, b), (c, d) = found.get(index, (0, FAR)), _interval(scope, constraint, index, known)
            found[index] = max(a, c), min(b, d)
    return found


def _from_guarded(scope, constraints, unknown):
    found = {}
    for index in sorted(unknown):
        own = {x[:2] for x in constraints if names(x.subscript) - scope.numbers.keys() == {index}}
        if len(own) == 1 and (only := own.pop())[0] == Name(index):
            found[index] = 0, only[1]
    return found


def infer(scope, statement, declared):
    """Each index's (start, stop). `declared` has the extents of an unwritten result."""
    left, parts = statement.left, [statement.value, *statement.left.args]
    parts += [left] if left.tensor in scope.tensors else []
    constraints = [x for part in parts for x in _constraints(scope, part)]
    for read in statement.exists:
        constraints += _constraints(scope, read, is_optional=True)
    indices = set().union(*map(names, [*parts, *statement.exists])) - scope.numbers.keys()
    known = {x: (int(scope.integers(a)), int(scope.integers(b))) for x, a, b in statement.ranges}
    if known.keys() - indices:
        raise Refused("a range for an index that is not used")
    plain = [x for x in constraints if not x.is_guarded]
    guarded = [x for x in constraints if x.is_guarded]
    last = [Constraint(*x) for x in zip(left.args, declared, strict=False) if x[1] is not None]
    while all(a <= b for a, b in known.values()) and (unknown := indices - known.keys()):
        found = _round(scope, plain, unknown, known)
        if not found:
            found, other = (
                _from_guarded(scope, guarded, unknown),
                _round(scope, last, unknown, known),
            )
            if other and (found or statement.is_scatter):
                raise Unclear("which last resort comes first")
            found = found or other
        if not found:
            raise Unresolved(sorted(unknown))
        known |= found
    if any(a > b for a, b in known.values()):
        raise Refused("a range that ends before it starts")
    if all(a < b for a, b in known.values()):
        _check_bounds(scope, plain + last * statement.is_scatter, known)
    return known


def _check_bounds(scope, constraints, ranges):
    inner = scope.at(grid(ranges))
    for subscript, extent, _, is_optional in sorted(constraints, key=lambda x: x.is_optional):
        if is_affine(scope, subscript, ranges.keys()):
            found = inner.integers(subscript)
            if found.min() < 0 or found.max() >= extent:
                raise (Unclear if is_optional else Refused)("an affine subscript out of bounds")

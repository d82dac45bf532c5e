"""What the CPU's and the GPU's forms of `widen` share: finding the hot elements of a sum.

A hot element gets too many terms to add them one after another in float32. Elements are counted in
buckets of neighbours, so that the counts of a sparse scatter take little memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.lookup import stages_of
from tcsched.expr.nodes import Affine, Binary, Buffer, Expr, Load, Var
from tcsched.expr.stage import Axis, Stage
from tcsched.expr.stmt import Store
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Tree
from tcsched.expr.types import FLOAT64, INDEX
from tcsched.lower.flatten import delinearized, linearized
from tcsched.lower.traverse import assigned

FEW = 2048  # terms of one element of a scatter, which may be added one after another
FEW_SUMS = 512  # the same for any other sum, whose terms may be sums that have lost some accuracy
HOT = 768  # counted terms of a bucket, after which it needs doubles
# A count of every term would slow a scatter of single elements by half. One term is picked at
# random from each run of this many, so that 4,096 terms go unnoticed about once in 10^8.
SAMPLE = 128
_BUCKETS = (4, 16, 64, 256, 1024, 4096)  # elements, or rows of them


def sample_of(tree: Tree, stage: Stage) -> int | None:
    """Of how many terms one is counted, if the statement is widened."""
    found = dict(tree.widened).get(stage.name)
    is_wide = found and stage.is_float32_sum and Facts().simplify(is_long(stage)) != arith.FALSE
    return found if is_wide else None


def long_scatters(tree: Tree) -> list[str]:
    """The scatters that are not widened, though one element may get many of their terms."""
    sums = (stage for stage in stages_of(tree) if stage.is_scatter and stage.is_float32_sum)
    long = (stage.name for stage in sums if is_long(stage) != arith.FALSE)
    return [name for name in long if name not in dict(tree.widened)]


def plain_dimensions(stage: Stage) -> dict[int, Axis]:
    """The dimensions of the target whose subscript is linear in one axis, with that axis."""
    found = {}
    for dim, index in enumerate(stage.indices):
        own = [axis for axis in stage.axes if axis.var in index.variables]
        if len(own) == 1 and coefficient(index, own[0].var) and not loads(index):
            found[dim] = own[0]
    return found


def is_long(stage: Stage) -> Expr:
    """The condition on the sizes under which one element may get more than a few terms."""
    return arith.less(FEW if stage.is_scatter else FEW_SUMS, most_terms(stage))


def most_terms(stage: Stage) -> Expr:
    """A bound on the terms that one element gets, whatever the data."""
    free: dict[Var, Expr] = {axis.var: axis.extent for axis in stage.axes}
    factors = []
    for index in sorted(stage.indices, key=lambda index: len(index.variables)):
        factors.append(_solutions(index, free))
        free = {var: extent for var, extent in free.items() if var not in index.variables}
    return size([*factors, *free.values()])


def _solutions(index: Expr, free: Mapping[Var, Expr]) -> Expr:
    """For how many values of its `free` variables a subscript can be one number."""
    index = arith.unchecked(index)
    own = {var: extent for var, extent in free.items() if var in index.variables}
    bounds = [size(own.values())]
    match index:
        case Var():
            return arith.ONE
        case Affine(atoms):
            for atom in atoms:
                others = frozenset().union(*(x.variables for x in atoms if x != atom))
                if (others & atom.variables).isdisjoint(own):
                    rest = (extent for var, extent in own.items() if var in others)
                    bounds.append(size([_solutions(atom, own), *rest]))
        case Binary("/", left, right) if (arith.constant(right) or 0) > 0:
            bounds.append(arith.mul(_solutions(left, own), right))
        case Binary("%", left, right) if len(own) == 1 and (arith.constant(right) or 0) > 0:
            if any(own.keys().isdisjoint(arith.sub(left, var).variables) for var in own):
                bounds.append(arith.ceil_div(bounds[0], int(right)))
    return arith.minimum(*bounds)


def size(extents: Iterable[Expr]) -> Expr:
    return arith.product(arith.as_factors(list(extents)))


class Buckets:
    """Groups a target's elements by their key: their subscripts in `dims`, as one number."""

    def __init__(self, target: Buffer, dims: Sequence[int], terms: Expr) -> None:
        self._target, self._dims = target, dims
        self.keys = size(target.shape[dim] for dim in dims)
        self.size = bucket_size(self.keys, terms)
        self.count = arith.add(arith.div(self.keys, self.size), 1)

    def key(self, indices: Sequence[Expr]) -> Expr:
        return linearized(*([x[dim] for dim in self._dims] for x in (indices, self._target.shape)))

    def element(self, indices: Sequence[Expr], bucket: Expr, place: Expr) -> Load:
        """The element at a place in a bucket. The other dimensions keep their `indices`."""
        key = arith.add(arith.mul(arith.cast(INDEX, bucket), self.size), place)
        parts = delinearized(key, [self._target.shape[dim] for dim in self._dims])
        own = dict(zip(self._dims, parts, strict=True))
        return Load(self._target, tuple(own.get(dim, x) for dim, x in enumerate(indices)))


def bucket_size(keys: Expr, terms: Expr) -> Expr:
    """Larger buckets mean fewer counts to clear, and more elements to widen with a hot one.

    The two costs are equal at about the root of the `keys` to choose from over the `terms`. Terms
    that fall evenly must also leave a bucket far from hot.
    """
    room, found = arith.div(arith.mul(keys, 4 * HOT), arith.maximum(terms, 1)), arith.add(1)
    for count in _BUCKETS:
        found = arith.select(arith.at_least(room, count * max(count, 16)), arith.add(count), found)
    return found


def added(element: Load, value: Expr) -> Store:
    """Adds in double, so that a float element is rounded only once."""
    return assigned(element, arith.binary("+", *(arith.cast(FLOAT64, x) for x in (element, value))))


def compared(op: str, value: Expr, number: int) -> Expr:
    return arith.compare(op, value, arith.const(number, value.dtype))


def operated(op: str, value: Expr, number: int) -> Expr:
    return arith.binary(op, value, arith.const(number, value.dtype))


def next_state(state: Expr) -> Expr:
    """A step of Knuth's linear congruential generator, whose top bits pick the sample."""
    return operated("+", operated("*", state, 6364136223846793005), 1442695040888963407)


def top_bits(state: Expr, count: int) -> Expr:
    """A number below `count`, which is a power of two."""
    return operated("%", operated("/", state, 2**64 // SAMPLE), count)

"""The order in which a program runs: a tree of loops with stages at its leaves.

Every access keeps the tensor's own coordinates. Where a temporary lives, and how it is laid out,
is a `Storage` that only lowering applies.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import field
from typing import NamedTuple

from tcsched.expr.derivation import Derivation
from tcsched.expr.nodes import Buffer, Expr, Load, Node, Var, node
from tcsched.expr.stage import Stage, owner_name
from tcsched.expr.traverse import loads, substitute
from tcsched.support.memo import bounded_cache


@node
class Leaf(Node):
    """Runs one point of `stage`, if all of `guard` holds. `point` gives each axis its value.

    The guard implies the stage's ranges and condition. Leaves whose stages share a name run one
    statement between them; they are its clones, which differ in how they write one value.
    """

    stage: Stage
    point: tuple[Expr, ...]
    guard: tuple[Expr, ...] = ()

    def bind(self, expr: Expr) -> Expr:
        """An expression of the stage's axes, in terms of the loops."""
        axes = (axis.var for axis in self.stage.axes)
        return substitute(expr, dict(zip(axes, self.point, strict=True)))

    def contends(self, var: Var) -> bool:
        """Whether iterations of a loop may fold into one element. A GPU then combines them."""
        stage = self.stage
        terms = (self.bind(axis.var) for axis in stage.reduction_axes)
        return bool(stage.reducer) and (stage.is_scatter or any(var in x.variables for x in terms))

    @property
    def write(self) -> Load:
        return _accesses(self)[0]

    @property
    def reads(self) -> tuple[Load, ...]:
        """What the value and the left subscripts read, in terms of the loops."""
        return _accesses(self)[1]


@bounded_cache(1024)
def _accesses(leaf: Leaf) -> tuple[Load, tuple[Load, ...]]:
    stage = leaf.stage
    write = Load(stage.target, tuple(leaf.bind(index) for index in stage.indices))
    reads = loads(leaf.bind(stage.value)) + loads(write)[1:]
    return write, tuple(dict.fromkeys(reads))


@node
class Storage(Node):
    """Storage for the elements of `buffer` from `origin`, `extent` of them in each dimension.

    `origin` may depend on the loops around it and `extent` only on sizes.

    `layout` lists the stored dimensions, outermost first, as (dimension, step): each counts whole
    steps along its dimension, within one step of the previous entry for that dimension. So
    ((1, 16), (0, 1), (1, 1)) stores panels of 16 columns. Empty means row-major.

    `ring` is (dimension, +1 or -1) for a sliding window: that dimension ignores its origin and is
    stored modulo its extent, while the accesses move along it in the given direction.

    `doubled` storage has two copies on a GPU: one is filled while the other is read.
    """

    buffer: Buffer
    origin: tuple[Expr, ...]
    extent: tuple[Expr, ...]
    layout: tuple[tuple[int, int], ...] = ()
    ring: tuple[int, int] | None = None
    doubled: bool = False


class Hint(NamedTuple):
    """Asks for what a loop uses of `tensor`, `distance` iterations ahead.

    The requests are spread over the loop `within`, if one of that name is inside.
    """

    tensor: str
    distance: int
    within: str | None


@node
class Loop(Node):
    """Runs `body` for 0 <= var < extent. Each iteration has fresh storage for its `storages`.

    The variable's name is the loop's name. Copies of a loop (in a tail, or around a reduction's
    starting value) share the name, and none of them encloses another.
    """

    var: Var
    extent: Expr
    body: tuple[Loop | Leaf, ...]
    kind: str = "serial"
    storages: tuple[Storage, ...] = ()
    prefetches: tuple[Hint, ...] = ()

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def owner(self) -> str:
        """The name of the stage that the loop was made for."""
        return owner_name(self.var)


Item = Loop | Leaf
Items = tuple[Item, ...]
Path = tuple[Loop, ...]


@node
class Tree(Node):
    """A scheduled program. It means what its stages mean when run whole, one by one, in `order`.

    A temporary with no `Storage` keeps its whole shape, for the whole call.
    `derivation` has the program, and the witnesses of the steps that rewrote its stages.
    `assumptions` are conditions on `sizes` that every call meets.
    `streamed` names the tensors whose last statement writes past the caches.
    `widened` names the statements whose long float sums use doubles. With each is the sampling
    interval by which it finds the elements that get many terms.
    `stand_ins` pairs each temporary in which a result is computed with that result.
    """

    derivation: Derivation = field(compare=False)
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    assumptions: tuple[Expr, ...]
    order: tuple[str, ...]
    body: tuple[Item, ...]
    storages: tuple[Storage, ...] = ()
    streamed: tuple[str, ...] = ()
    widened: tuple[tuple[str, int], ...] = ()
    stand_ins: tuple[tuple[str, str], ...] = ()


def descend(items: Iterable[Item], path: Path = ()) -> Iterator[tuple[Path, Item]]:
    """Every loop and leaf in the order of the text, each with the loops around it."""
    for item in items:
        yield path, item
        if isinstance(item, Loop):
            yield from descend(item.body, (*path, item))


def leaves(items: Iterable[Item]) -> list[tuple[Path, Leaf]]:
    return [(path, item) for path, item in descend(items) if isinstance(item, Leaf)]


def loops(items: Iterable[Item]) -> list[tuple[Path, Loop]]:
    return [(path, item) for path, item in descend(items) if isinstance(item, Loop)]

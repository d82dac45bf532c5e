"""A schedule while it is being written, and the named decisions that shape it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

from tcsched.expr import arith
from tcsched.expr.lookup import leaves_where
from tcsched.expr.nodes import Buffer, Expr
from tcsched.expr.stage import Role, Stage
from tcsched.expr.summary import running
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Leaf, Path, Tree, leaves
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import Machine
from tcsched.loopnest.edit import Outcome
from tcsched.loopnest.limits import MAX_FACTOR
from tcsched.loopnest.schedule import Step
from tcsched.loopnest.steps import perform
from tcsched.lower.flatten import strides_of

T = TypeVar("T", bound=Hashable)

_TYPICAL_ELEMENTS, _TYPICAL_POINTS = 4e6, 2e8  # of a tensor and of a statement with symbolic sizes


def as_consumer(stage: Stage) -> str:
    """Its name for `cache_read`, to which a tensor's name may mean the first statement alone."""
    return stage.target.name if stage.role is Role.DEFINITION else stage.name


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Decisions:
    """Answers each question from `given`, or else with the cost model's pick, and records it.

    A search varies `given`; replaying the answers at another size moves a schedule there.
    """

    def __init__(self, given: Mapping[str, Hashable] | None = None) -> None:
        self._given = dict(given or {})
        self.taken: dict[str, Hashable] = {}
        self.options: dict[str, tuple[Hashable, ...]] = {}

    def pick(self, name: str, options: Iterable[T], preferred: T) -> T:
        known = tuple(dict.fromkeys([preferred, *options]))
        chosen = next(
            (option for option in known if option == self._given.get(name, preferred)), preferred
        )
        self.options[name], self.taken[name] = known, chosen
        return chosen

    def wants(self, name: str, preferred: bool) -> bool:
        return self.pick(name, (False, True), preferred)


def _degree(extent: Expr) -> int:
    """How many sizes are multiplied in an extent."""
    return max((len(arith.operands("*", atom)) for atom in arith.terms_of(extent)[0]), default=0)


def _typical_size(tree: Tree) -> int:
    """What the cost model takes a symbolic size to be: less, the more it is multiplied by."""
    stages = [leaf.stage for _, leaf in leaves(tree.body)]
    shapes = [buffer.shape for buffer in (*tree.inputs, *(stage.target for stage in stages))]
    ranges = [[axis.extent for axis in stage.axes] for stage in stages]
    size = _TYPICAL_ELEMENTS
    for total, group in ((_TYPICAL_ELEMENTS, shapes), (_TYPICAL_POINTS, ranges)):
        for extents in group:
            if degree := sum(map(_degree, extents)):
                fixed = math.prod(arith.constant(extent) or 1 for extent in extents)
                size = min(size, (total / abs(fixed)) ** (1 / degree))
    return 16 * max(round(size / 16), 1)


class ScheduleBuilder:
    """Takes steps without proving each; the finished tree is proved once."""

    def __init__(self, tree: Tree, hardware: Machine | Gpu, decisions: Decisions) -> None:
        self._start, self.hardware, self.decisions = tree, hardware, decisions
        self._typical = arith.add(_typical_size(tree))
        self.history: list[tuple[Step, Tree]] = []

    @property
    def tree(self) -> Tree:
        return self.history[-1][1] if self.history else self._start

    @property
    def machine(self) -> Machine:
        assert not isinstance(self.hardware, Gpu)
        return self.hardware

    @property
    def gpu(self) -> Gpu:
        assert isinstance(self.hardware, Gpu)
        return self.hardware

    def do(self, primitive: str, *args: Any, **options: Any) -> Outcome:
        step = Step(primitive, args, tuple(options.items()))
        outcome = perform(self.tree, step)
        self.history.append((step, outcome.tree))
        return outcome

    def rewind(self, count: int) -> None:
        """Takes back all steps but the first `count`."""
        del self.history[count:]

    def cache_read(self, buffer: Buffer, *loop: str | None, **options: Any) -> str:
        """Gives the name of the statement that makes the copy."""
        (copy,) = self.do("cache_read", buffer.name, *loop, **options).statements
        return copy

    def split(self, loop: str, factor: int) -> tuple[str, str]:
        outer, inner = self.do("split", loop, min(factor, MAX_FACTOR)).loops
        return outer, inner

    def fuse(self, *loops: str) -> str:
        return self.do("fuse", *loops).loops[0] if len(loops) > 1 else loops[0]

    def fuse_into(self, stage: str, loop: str) -> None:
        """Moves a consumer into a loop of its producer, if it is not there already."""
        if not self.is_inside(stage, loop):
            self.do("fuse_consumer", stage, loop)

    def is_inside(self, stage: str, loop: str) -> bool:
        return any(around.name == loop for around in self.place(stage)[0])

    def reorder(self, stage: str, loops: Iterable[str]) -> None:
        """Puts some of the loops around a stage in order, if they are not already."""
        wanted = list(loops)
        if [loop.name for loop in self.place(stage)[0] if loop.name in wanted] != wanted:
            self.do("reorder", *wanted)

    def place(self, stage: str) -> tuple[Path, Leaf]:
        return next(leaves_where(self.tree.body, lambda items: running(items, stage)))

    def extent(self, stage: str, loop: str) -> Expr:
        return next(around.extent for around in self.place(stage)[0] if around.name == loop)

    def estimate(self, size: Expr) -> int:
        known = substitute(size, dict.fromkeys(size.variables, self._typical))
        return arith.constant(known) or 0

    def count(self, extents: Iterable[Expr]) -> int:
        """The estimate of their product, which would have 2^rank terms if multiplied out."""
        return math.prod(map(self.estimate, extents))

    def memory_order(self, buffer: Buffer) -> list[int]:
        """A tensor's dimensions, the most contiguous first, as `Operand.dimensions` has them."""
        strides = [abs(self.estimate(stride)) for stride in strides_of(buffer)]
        return sorted(range(len(strides)), key=strides.__getitem__)

    def bytes_of(self, buffer: Buffer) -> int:
        return self.count(buffer.shape) * buffer.dtype.size

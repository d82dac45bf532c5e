"""What a program computes, apart from the order in which it does so."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import field, replace
from enum import Enum
from typing import Any, Protocol

from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, Load, Node, Var, node
from tcsched.expr.printer import shortened
from tcsched.expr.traverse import walk
from tcsched.expr.types import FLOAT32


@node
class Axis(Node):
    """An index of a stage, with start <= var < stop. The variable is named `stage.index`."""

    var: Var
    start: Expr
    stop: Expr

    @property
    def extent(self) -> Expr:
        return arith.sub(self.stop, self.start)


class Role(Enum):
    """What a stage is for. The value is the word in its name: `C#init`, `C#pad0`, `C#2`."""

    DEFINITION = None  # the first statement on a tensor, whose name it has
    UPDATE = ""  # a later one
    INIT = "init"  # sets a reduction's starting value
    PAD = "pad"  # fills elements that its statement does not cover
    START = "start"  # copies the caller's values of a result into a wider temporary
    CHECK = "check"  # stores that temporary in the result, which must hold its values
    ADD = "add"  # adds a sum that was made apart to the caller's values
    EMPTY = "empty"  # mends the elements of a widened minimum or maximum that got no term


@node
class Stage(Node):
    """One statement: `target[indices] = value` at each point of the axes where `condition` holds.

    With a reducer the value is folded into the element instead, in any order. Without one,
    `indices` are exactly the axes. A stage reads its own target only at `indices`, and only if
    they are exactly the axes. A subscript that is not `Checked` is in bounds wherever it is
    evaluated.

    The first statement on C is named `C` and the next `C#2`. A reduction's starting value is
    the separate stage `C#init` or `C#2#init` just before it. Names are for users; passes ask for
    the `role`, and for the `parent`: the statement that the stage serves, or an update's tensor.

    `line` is that of the statement in a TC text, or 0. Equality ignores it, so a memo table may
    return a stage of another text: a message takes the line from the `Program`, not from a tree.
    """

    name: str
    target: Buffer
    axes: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    value: Expr
    reducer: str | None = None
    condition: tuple[Expr, ...] = ()
    role: Role = Role.DEFINITION
    parent: str = ""
    line: int = field(default=0, compare=False)

    @property
    def is_init(self) -> bool:
        return self.role is Role.INIT

    def starts(self, statement: str) -> bool:
        """Whether it sets the starting value of the reduction of that name."""
        return self.is_init and self.parent == statement

    @property
    def reduction_axes(self) -> tuple[Axis, ...]:
        """The axes that the left side does not mention."""
        return tuple(
            axis for axis in self.axes if all(axis.var not in i.variables for i in self.indices)
        )

    @property
    def box(self) -> list[tuple[Expr, Expr]] | None:
        """The start and stop of what it writes in each dimension; None for a scatter."""
        spans: dict[Expr, tuple[Expr, Expr]] = {x.var: (x.start, x.stop) for x in self.axes}
        return None if self.is_scatter else [spans[index] for index in self.indices]

    @property
    def is_float32_sum(self) -> bool:
        """Whether it loses accuracy if many terms are added in a row."""
        return self.reducer == "+" and self.target.dtype is FLOAT32

    @property
    def is_scatter(self) -> bool:
        """Whether the left side is anything but distinct axes."""
        return len(set(self.indices) & {axis.var for axis in self.axes}) != len(self.indices)


class SizeGuard(Protocol):
    """Says at which values of its symbolic sizes a program may run."""

    @property
    def conditions(self) -> tuple[Expr, ...]:
        """Formulas that hold wherever the guard accepts. Where they hold, the loops are right.

        They leave out the limits on counts of elements, and subscripts that the kernel checks.
        """

    @property
    def greatest(self) -> int:
        """The limit of every size."""

    def __call__(self, sizes: Mapping[Var, int]) -> None:
        """Raises an ArgumentError that says what is wrong with these sizes."""


@node
class Program(Node):
    """Stages in order. A target that is not an output is a temporary.

    Every element of a target is written before it is read, and every element of an output is
    written, unless the output is among `accumulated`: those start from the caller's values.

    `fixed` has the value of each integer input that is compiled in. `unreset` has the reducer of
    each tensor whose first statement was written without its `!`. Both go by name.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    accumulated: tuple[Buffer, ...] = ()
    fixed: tuple[tuple[str, int], ...] = ()
    unreset: tuple[tuple[str, str], ...] = ()
    guard: SizeGuard | None = None

    @property
    def sizes(self) -> tuple[Var, ...]:
        """The symbolic sizes, by name. A call makes them, all extents and all ranges >= 0."""
        axes = {axis.var for stage in self.stages for axis in stage.axes}
        extents = [extent for item in walk(self) if type(item) is Buffer for extent in item.shape]
        found = self.variables.union(*[extent.variables for extent in extents]) - axes
        return tuple(sorted(found, key=lambda var: var.name))

    @property
    def neutral(self) -> dict[str, Any]:
        """What each accumulated output starts from if the caller gives no array, by name."""
        first = {s.target.name: s.reducer for s in reversed(self.stages) if s.reducer is not None}
        first |= self.unreset  # a statement over an empty range has no stage
        return {b.name: arith.neutral(first[b.name], b.dtype).value for b in self.accumulated}


def loop_var(stage: str, label: str) -> Var:
    """The variable of a loop or an axis. Its name is qualified, since a step names a loop alone."""
    return Var(f"{stage}.{label}")


def owner_name(var: Var) -> str:
    """`C` for the loop or axis `C.n_outer`, and nothing for a size."""
    return var.name.rpartition(".")[0]


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def short_name(var: Var) -> str:
    """`n_outer` for the loop or axis `C.n_outer`."""
    return shortened(var.name)


def stage_name(parent: str, role: Role, number: int | None = None) -> str:
    return f"{parent}#{role.value}{'' if number is None else number}"


def statement_name(tensor: str, number: int) -> str:
    """The name of a tensor's statement, counted from 1."""
    return tensor if number == 1 else stage_name(tensor, Role.UPDATE, number)


def statement_on(tensor: str, stage: Stage) -> Stage:
    """A stage that `statement_name` has named, with the role that goes with that."""
    if stage.name == tensor:
        return replace(stage, role=Role.DEFINITION, parent="")
    return replace(stage, role=Role.UPDATE, parent=tensor)


def _over_target(name: str, target: Buffer, stage: Stage) -> Stage:
    """A stage that zeroes all of `target`, with the index names of `stage`'s left side."""
    names = [f"d{dim}" for dim in range(len(target.shape))]
    if not stage.is_scatter:
        names = [short_name(index) for index in stage.indices if isinstance(index, Var)]
    axes = tuple(
        Axis(loop_var(name, label), arith.ZERO, extent)
        for label, extent in zip(names, target.shape, strict=True)
    )
    indices = tuple(axis.var for axis in axes)
    return Stage(name, target, axes, indices, arith.const(0, target.dtype), line=stage.line)


def conversion(name: str, target: Buffer, source: Buffer, like: Stage) -> Stage:
    """The stage that converts all of `source` into `target`, with the index names of `like`."""
    whole = _over_target(name, target, like)
    return replace(whole, value=arith.cast(target.dtype, Load(source, whole.indices)))


def conversion_for(parent: str, role: Role, target: Buffer, source: Buffer, like: Stage) -> Stage:
    """A `conversion` that serves the statement `parent`."""
    made = conversion(stage_name(parent, role), target, source, like)
    return replace(made, role=role, parent=parent)


def as_init(parent: str, stage: Stage) -> Stage:
    return replace(stage, name=stage_name(parent, Role.INIT), role=Role.INIT, parent=parent)


def initializer(stage: Stage) -> Stage:
    """The stage that sets all of a reduction's target to the neutral element."""
    assert stage.reducer is not None
    whole = _over_target(stage_name(stage.name, Role.INIT), stage.target, stage)
    neutral = arith.neutral(stage.reducer, stage.target.dtype)
    return as_init(stage.name, replace(whole, value=neutral))

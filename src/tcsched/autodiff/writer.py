"""Collects the stages of a derived program, and names them as TC statements are named."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, Load, Var
from tcsched.expr.stage import Axis, Stage, initializer, short_name, statement_name, statement_on
from tcsched.expr.traverse import loads, substitute
from tcsched.expr.types import DType


def unused(name: str, taken: Container[str]) -> str:
    found, number = name, 1
    while found in taken:
        number += 1
        found = f"{name}{number}"
    return found


def whole(buffer: Buffer, labels: Iterable[str] = ()) -> tuple[Axis, ...]:
    """Axes over every element."""
    names = list(labels) or [f"d{dim}" for dim in range(len(buffer.shape))]
    return tuple(
        Axis(Var(f"all{dim}.{name}"), arith.ZERO, extent)
        for dim, (name, extent) in enumerate(zip(names, buffer.shape, strict=True))
    )


def point(axes: Iterable[Axis]) -> tuple[Expr, ...]:
    return tuple([axis.var for axis in axes])


def labels_of(indices: Sequence[Expr]) -> list[str]:
    return [short_name(i) if isinstance(i, Var) else f"d{dim}" for dim, i in enumerate(indices)]


def covers(stage: Stage) -> bool:
    """Whether a statement reaches every element of its target."""
    return stage.box == [(arith.ZERO, extent) for extent in stage.target.shape]


class ProgramWriter:
    """The stages so far. All writes to a buffer come before all reads of it."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.stages: list[Stage] = []
        self._taken = set(taken)
        self._written: Counter[Buffer] = Counter()
        self._last: dict[Buffer, Stage] = {}

    def buffer(self, name: str, dtype: DType, shape: Sequence[Expr]) -> Buffer:
        name = unused(name, self._taken)
        self._taken.add(name)
        return Buffer(name, dtype, shape)

    def has_written(self, buffer: Buffer) -> bool:
        return buffer in self._written

    def formula(self, read: Load) -> Expr | None:
        """The value of an element, if one assignment gives every element its value."""
        stage = self._last.get(read.buffer)
        if stage is None or stage.reducer or not covers(stage):
            return None
        pairs = zip(stage.indices, read.indices, strict=True)
        return substitute(stage.value, {var: index for var, index in pairs if isinstance(var, Var)})

    def kept_for(self, buffers: Iterable[Buffer]) -> set[Buffer]:
        """Of all that these are computed from, what a schedule stores in any case: a reduction's
        result, a tensor that is broadcast, and one that a reduction shares with another reader."""
        kept, reduced, readers = set[Buffer](), set[Buffer](), Counter[Buffer]()
        for stage in self.needed(buffers, ()):
            reads = loads(stage.value)
            kept |= {x.buffer for x in reads if len(x.indices) < len(stage.axes)}
            readers.update({x.buffer for x in reads})
            if stage.reducer:
                kept.add(stage.target)
                reduced |= {x.buffer for x in reads}
        return kept | {buffer for buffer in reduced if readers[buffer] > 1}

    def write(
        self,
        target: Buffer,
        axes: Sequence[Axis],
        indices: Sequence[Expr],
        value: Expr,
        reducer: str | None = None,
    ) -> None:
        """Adds a statement. A reduction into a new buffer starts from the neutral element."""
        self._written[target] += 1
        count = self._written[target]
        name = statement_name(target.name, count)
        by_var: dict[Expr, Axis] = {axis.var: axis for axis in axes}
        left = [by_var[index] for index in indices if index in by_var]
        ordered = tuple(dict.fromkeys([*left, *axes]))
        labels: dict[str, Var] = {}
        for axis in ordered:
            labels[unused(short_name(axis.var), labels)] = axis.var
        stage = substitute(
            statement_on(target.name, Stage(name, target, ordered, tuple(indices), value, reducer)),
            {var: Var(f"{name}.{label}") for label, var in labels.items()},
        )
        self._last[target] = stage
        if reducer is not None and count == 1:
            self.stages.append(initializer(stage))
        self.stages.append(stage)

    def needed(self, outputs: Iterable[Buffer], given: Container[Buffer]) -> tuple[Stage, ...]:
        """The stages that `outputs` depend on, if the buffers in `given` are not computed."""
        live, kept = set(outputs), []
        for stage in reversed(self.stages):
            if stage.target in live and stage.target not in given:
                live.update(load.buffer for load in loads(stage))
                kept.append(stage)
        return tuple(reversed(kept))

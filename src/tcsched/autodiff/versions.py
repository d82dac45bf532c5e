"""Single assignment: no value is overwritten once it has been read, since the backward pass
needs the old values.

    before:  T(i) = exp(X(i))     T(i) = T(i) * T(i)
    after:   T2(i) = exp(X(i))    T(i) = T2(i) * T2(i)
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tcsched.autodiff.writer import ProgramWriter, covers, labels_of, point, whole
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Const, Load
from tcsched.expr.reducers import REDUCERS, Reducer
from tcsched.expr.stage import Program, Stage, as_init
from tcsched.expr.traverse import loads, replace_buffers


@dataclass(eq=False)
class Version:
    """One value of a tensor, and the stages that build it. They keep their names and axes.

    Under a `reducer` that is not linear, it is that reducer over the terms of all its stages.
    """

    buffer: Buffer
    stages: list[Stage] = field(default_factory=list)
    reducer: Reducer | None = None
    is_read: bool = False


def versions_of(program: Program, writer: ProgramWriter) -> list[Version]:
    """Every version, after those that it reads. The last one of a tensor is `dense(tensor)`."""
    versions: dict[Version, None] = {}
    current: dict[Buffer, Version] = {}
    for stage in [*_starting_values(program), *map(_pointwise_as_assignment, program.stages)]:
        assert not stage.condition, "only scheduling gives a stage a condition"
        read = {
            load.buffer: current[load.buffer] for load in loads(stage) if load.buffer in current
        }
        for version in read.values():
            version.is_read = True
        target, old = stage.target, current.get(stage.target)
        stage = replace_buffers(stage, {buffer: version.buffer for buffer, version in read.items()})
        new = _version_for(stage, target, old, writer)
        new.stages.append(replace(stage, target=new.buffer))
        current[target] = new
        versions.pop(new, None)
        versions[new] = None
    swaps: dict[Buffer, Buffer] = {}
    for tensor, version in current.items():
        swaps |= {dense(tensor): version.buffer, version.buffer: dense(tensor)}
    for version in versions:
        version.buffer = swaps.get(version.buffer, version.buffer)
        version.stages = [replace_buffers(stage, swaps) for stage in version.stages]
    return list(versions)


def dense(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, buffer.dtype, buffer.shape)


def _nonlinear(stage: Stage) -> Reducer | None:
    reducer = REDUCERS.get(stage.reducer or "")
    return reducer if reducer and reducer.derivative != "linear" else None


def _version_for(
    stage: Stage, target: Buffer, old: Version | None, writer: ProgramWriter
) -> Version:
    if old is None:
        return Version(dense(target))
    reducer = _nonlinear(stage)
    replaces = stage.reducer is None and covers(stage)
    if not (old.is_read or old.reducer or replaces):
        if reducer is None:
            return old
        if len(old.stages) == 1 and old.stages[0].value == arith.neutral(reducer.op, target.dtype):
            old.stages, old.reducer = [], reducer
            return old
    new = Version(writer.buffer(target.name, target.dtype, target.shape), reducer=reducer)
    if not replaces:
        old.is_read = True
        axes = whole(target, labels_of(stage.indices))
        kept = Load(old.buffer, point(axes))
        new.stages.append(Stage(stage.name, new.buffer, axes, point(axes), kept))
    return new


def _starting_values(program: Program) -> list[Stage]:
    """A differentiated call has no `outputs=`, so an unreset result starts as neutral."""
    stages = []
    for buffer in program.accumulated:
        axes, value = whole(buffer), Const(program.neutral[buffer.name], buffer.dtype)
        stages.append(as_init(buffer.name, Stage("", buffer, axes, point(axes), value)))
    return stages


def _pointwise_as_assignment(stage: Stage) -> Stage:
    """`T(i) *= e` is `T(i) = T(i) * e`, whose derivative needs no counting."""
    if (reducer := _nonlinear(stage)) is None or stage.is_scatter or stage.reduction_axes:
        return stage
    value = arith.binary(reducer.op, Load(stage.target, stage.indices), stage.value)
    return replace(stage, value=value, reducer=None)


def recompute(version: Version, writer: ProgramWriter) -> None:
    stages = version.stages
    if len(stages) > 1 and stages[1].reducer == "+" and _is_zero_fill(stages[0]):
        stages = stages[1:]  # the writer adds it, in the form that shares the sum's loops
    for stage in stages:
        writer.write(version.buffer, stage.axes, stage.indices, stage.value, stage.reducer)


def _is_zero_fill(stage: Stage) -> bool:
    return stage.value == arith.const(0, stage.target.dtype) and covers(stage)

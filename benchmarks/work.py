"""Counts the arithmetic and the data that a program cannot do without."""

import math

import tcsched as tc
from tcsched.cli.roofline import Limits, Work
from tcsched.expr.nodes import Binary, Call, Load
from tcsched.expr.traverse import walk
from tcsched.expr.types import INDEX
from tcsched.loopnest.nest import state_of


def program_of(source, shapes):
    return state_of(tc.define(source).loop_nest(*shapes)).program


def points(axes):
    return math.prod(int(axis.extent) for axis in axes)


def operations(stage):
    """An operator or a builtin counts once, for each value that it takes; `fabs` is free."""
    distinct = {
        item
        for item in walk(stage.value)
        if (type(item) is Binary and item.dtype is not INDEX)
        or (type(item) is Call and item.name != "fabs")
    }
    values = (points(a for a in stage.axes if a.var in item.variables) for item in distinct)
    return sum(values) + points(stage.axes) * bool(stage.reducer)


def work_of(program):
    """A tensor counts once, and a table for no more elements than are read from it."""
    reads = dict.fromkeys(program.inputs, 0)
    for stage in program.stages:
        for load in {item for item in walk(stage.value) if type(item) is Load}:
            if load.buffer in reads:
                reads[load.buffer] += points(a for a in stage.axes if a.var in load.variables)
    size = sum(
        buffer.dtype.size * min(math.prod(map(int, buffer.shape)), reads.get(buffer, math.inf))
        for buffer in (*program.inputs, *program.outputs)
    )
    return Work(sum(map(operations, program.stages)), size, program.inputs[0].dtype.label)


def limits_from(data):
    """The inverse of `dataclasses.asdict`."""
    return Limits(data["peaks"], tuple(map(tuple, data["bandwidths"])), data["caches"])


def binding(limits, work):
    """What sets the least time of the work: "compute", the name of a cache, or "memory"."""
    if work.operations / limits.peaks[work.dtype] == limits.seconds(work):
        return "compute"
    measured = limits.measured_below(work.bytes)
    return next((name for name, size in limits.caches.items() if measured <= size), "memory")

"""The keys under which measurements are stored.

They are part of the stored formats: a change to a key's value orphans users' records. So each is
spelt out here, and owes nothing to the name of a class, its other fields, or how it prints.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tcsched.expr import nodes
from tcsched.expr.nodes import Binary, Buffer, Call, Load, Node, Var
from tcsched.expr.sizes import index_value
from tcsched.expr.speculation import has_rare_arm, skips_zeros, usual_nodes
from tcsched.expr.stage import Axis, Program, Stage
from tcsched.expr.types import INDEX, DType
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import Machine
from tcsched.loopnest.schedule import Schedule

Hardware = Machine | Gpu

AFTER_STEPS = "after "

# For each kind of node, its word in a key and the fields that count. Kinds may only be added.
_SPELLING: dict[type, tuple[str, ...]] = {
    nodes.Var: ("var", "name"),
    nodes.Binary: ("binary", "op", "left", "right"),
    nodes.Compare: ("compare", "op", "left", "right"),
    nodes.Unary: ("unary", "op", "value"),
    nodes.Select: ("select", "condition", "then", "otherwise"),
    nodes.Cast: ("cast", "dtype", "value"),
    nodes.Call: ("call", "name", "args"),
    nodes.Checked: ("checked", "index", "extent"),
    nodes.Load: ("load", "buffer", "indices"),
    nodes.Buffer: ("tensor", "name", "dtype", "shape", "strides"),
    Axis: ("axis", "var", "start", "stop"),
    Stage: ("stage", "name", "target", "axes", "indices", "value", "reducer", "condition"),
    Program: ("program", "inputs", "outputs", "stages", "accumulated"),
}


@dataclass(frozen=True)
class ProblemKey:
    """A program on some hardware. Times are comparable only within one problem.

    `variant` tells apart the runs of one program at different values of its symbolic sizes, or
    from different first steps. `extents` has the extent of every axis.
    """

    program: str
    hardware: str
    variant: str
    family: str
    description: str
    extents: tuple[int, ...]

    @property
    def has_first_steps(self) -> bool:
        return AFTER_STEPS in self.variant


def problem_of(
    program: Program, hardware: Hardware, sizes: Mapping[Var, int], begun: Schedule, simulated: bool
) -> ProblemKey:
    variant = [f"{var.name}={sizes[var]}" for var in program.sizes]
    variant += [f"{AFTER_STEPS}{steps_key(begun)}"] if begun else []
    inputs, outputs = (", ".join(map(_shown, x)) for x in (program.inputs, program.outputs))
    return ProblemKey(
        program_key(program),
        hardware_key(hardware, simulated),
        ", ".join(variant),
        family_key(program, hardware),
        f"({inputs}) -> ({outputs})",
        extents_of(program, sizes),
    )


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def steps_key(schedule: Schedule) -> str:
    return digest(json.dumps([(x.name, x.args, dict(x.options)) for x in schedule], sort_keys=True))


def hardware_key(hardware: Hardware, simulated: bool = False) -> str:
    if isinstance(hardware, Gpu):
        name = "simulated GPU" if simulated else hardware.name or "GPU"
        return f"{name}, sm_{hardware.architecture}, {hardware.multiprocessors} multiprocessors"
    target = hardware.target
    caches = "/".join(str(size >> 10) for size in (hardware.l1, hardware.l2, hardware.l3))
    return (
        f"{target.triple.partition('-')[0]} {target.cpu}, {8 * target.vector_bytes}-bit vectors, "
        f"{hardware.threads} threads, {caches} KiB of cache"
    )


def program_key(program: Program) -> str:
    """Covers every formula, name, size, stride and type, but not the name of the def."""
    digests: dict[int, str] = {}

    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return f"({','.join(map(text, value))})"
        if isinstance(value, Node):
            return digests[id(value)]
        return value.label if isinstance(value, DType) else json.dumps(value)

    def spelt(item: Node) -> str:
        if isinstance(item, nodes.Const):
            number = float(item.value).hex() if item.dtype.is_float else int(item.value)
            return f"const {item.dtype.label} {number}"
        if isinstance(item, nodes.Affine):  # whatever order the terms are kept in
            terms = sorted(map(text, zip(item.atoms, item.coefs, strict=True)))
            return f"sum {' '.join(terms)} {item.offset}"
        word, *names = next(_SPELLING[kind] for kind in type(item).__mro__ if kind in _SPELLING)
        return word + text(tuple([getattr(item, name) for name in names]))

    # Children come first, with no recursion, and a shared expression is visited once.
    pending: list[Node] = [program]
    while pending:
        item = pending[-1]
        if waiting := [child for child in item.children() if id(child) not in digests]:
            pending += waiting
        else:
            # What a derivative does about a NaN has no bearing on its best schedule.
            is_plain = not (has_rare_arm(item) or skips_zeros(item))
            found = digest(spelt(item)) if is_plain else digests[id(item.children()[1])]
            digests[id(pending.pop())] = found
    return digests[id(program)]


def family_key(program: Program, hardware: Hardware) -> str:
    """The same for a program at all sizes and strides, as far as its decisions have one meaning."""
    kind = "gpu" if isinstance(hardware, Gpu) else "cpu"
    return digest(json.dumps([kind, *map(_structure, program.stages)]))


def _structure(stage: Stage) -> tuple[Any, ...]:
    """Leaves out numbers, and the operators that folding them can add or remove."""
    axes = {axis.var for axis in stage.axes}
    parts = set()
    for item in (Load(stage.target, stage.indices), *usual_nodes(stage.value)):
        if isinstance(item, Load):
            used = [sorted(var.name for var in index.variables & axes) for index in item.indices]
            parts.add(json.dumps([item.buffer.name, item.dtype.label, used]))
        elif isinstance(item, Call):
            parts.add(item.name)
        elif isinstance(item, Binary) and item.dtype is not INDEX and item.op not in "*/":
            parts.add(item.op)
    return stage.name, stage.reducer, [axis.var.name for axis in stage.axes], sorted(parts)


def extents_of(program: Program, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    axes = [axis for stage in program.stages if not stage.is_init for axis in stage.axes]
    return tuple(index_value(axis.extent, sizes) for axis in axes)


def _shown(buffer: Buffer) -> str:
    shape = f"({','.join(map(str, buffer.shape))})" if buffer.shape else ""
    strides = f" strides ({','.join(map(str, buffer.strides))})" if buffer.strides else ""
    return f"{buffer.dtype}{shape} {buffer.name}{strides}"

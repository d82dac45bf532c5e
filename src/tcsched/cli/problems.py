"""From the command's flags to a `Problem`: that of a ready operator, or of a user's TC file."""

from __future__ import annotations

import math
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tcsched.cli.files import read_text
from tcsched.cli.problem import Arrays, Problem, by_name
from tcsched.cli.problem_ops import READY, ready_problem
from tcsched.codegen.faults import BAD_DATA
from tcsched.errors import ArgumentError, SourceError, suggestion
from tcsched.expr.builtins import Trait, has_trait
from tcsched.expr.traverse import walk
from tcsched.frontend.tc import Definition, choose, parse
from tcsched.frontend.tc.limits import ELEMENTS
from tcsched.op import define
from tcsched.runtime.arrays.arguments import Array, as_array
from tcsched.tune.measure.audit import Audit
from tcsched.tune.measure.inputs import input_sets, subscript_limits


def problem_of(flags: Namespace, arrays: Arrays | None = None) -> Problem:
    given = {name: getattr(flags, name) for name in ("shape", "layout", "dtype", "name")}
    return load(flags.operator, **given, arrays=arrays)


def load(
    what: str,
    *,
    shape: str | None = None,
    layout: str | None = None,
    dtype: str | None = None,
    name: str | None = None,
    arrays: Arrays | None = None,
) -> Problem:
    """`what` is a ready operator or the path of a TC file. The rest are flags, as they were typed.

    `arrays` has the inputs themselves, each with its name or None. They then set the sizes.
    """
    if layout is not None and what != "gemm":
        raise ArgumentError("--layout is only for gemm")
    if what in READY:
        return ready_problem(what, shape, layout, dtype, name, arrays)
    return _file_problem(what, shape, dtype, name, arrays)


def _file_problem(
    path: str, shape: str | None, dtype: str | None, name: str | None, arrays: Arrays | None
) -> Problem:
    if not Path(path).suffix and not Path(path).exists():
        hint = suggestion(path, READY)
        raise ArgumentError(f"{path!r} is not gemm, conv, pool or a file{hint}")
    text = read_text(path)
    if dtype is not None:
        raise ArgumentError("--dtype is not for a file, whose def declares its types")
    try:
        definitions = parse(text, None)
        if name is None and len(definitions) > 1:
            raise SourceError(f"--name must pick one of its defs: {', '.join(definitions)}")
        picked, name = (name, None) if len(definitions) > 1 else (None, name)
        definition = choose(definitions, picked)
    except SourceError as error:
        if "\0" in text or "\ufffd" in re.sub("#.*", "", text):
            raise SourceError(f"cannot read {path!r}: it is not UTF-8 text") from None
        raise SourceError(f"{path}: {error}", error.line, error.column) from None
    values = _values(definition, shape or "")
    names = [parameter.name for parameter in definition.parameters]
    given = {key: values[key] for key in names if key in values}
    if arrays is None:
        shapes = _shapes(definition, values)
    else:
        given = by_name(repr(definition.name), names, [*given.items(), *arrays])
        shapes = [given[key] for key in names]
    op, label = define(text, definition.name), definition.name
    try:
        problem = _File(op, tuple(shapes), name, label, given)
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {str(error).splitlines()[0]}") from None
    program = problem.program
    extents = [[int(extent) for extent in buffer.shape] for buffer in program.inputs]
    sizes = definition.template.sizes_of(extents, dict(program.fixed))
    for key in values.keys() & sizes.keys():
        if values[key] != sizes[key]:
            raise ArgumentError(
                f"--shape says {key}={values[key]}, but the arrays have {sizes[key]}"
            )
    problem.label = f"{label} {','.join(f'{key}={size}' for key, size in sizes.items())}".strip()
    return problem


def _values(definition: Definition, text: str) -> dict[str, Any]:
    """The sizes and scalars that --shape sets."""
    scalars = {x.name: x.dtype for x in definition.parameters if not x.rank}
    known, values = [*definition.size_names, *scalars], {}
    for part in text.split(",") if text.strip() else ():
        key, equals, value = (piece.strip() for piece in part.partition("="))
        if not equals:
            raise ArgumentError(f"--shape for a file takes {_example(known)}, not {part!r}")
        if key not in known or key in values:
            reason = "it is given twice" if key in values else f"it takes {_example(known)}"
            raise ArgumentError(f"--shape cannot set {key!r} for {definition.name!r}: {reason}")
        number: Any = None
        with suppress(ValueError):
            number = float(value) if key in scalars and scalars[key].is_float else int(value)
        if key in scalars and number is not None:
            as_array(number, key, scalars[key])  # refuses a value that the type cannot hold
        elif key in scalars:
            raise ArgumentError(f"{key} in --shape is of type {scalars[key]}, not {value!r}")
        elif number is None or not 0 <= number <= ELEMENTS:
            raise ArgumentError(
                f"{key} in --shape must be an integer from 0 to 2^56, not {value!r}"
            )
        values[key] = number
    return values


def _example(names: Sequence[str]) -> str:
    return ",".join(f"{name}=..." for name in names) or "nothing"


def _shapes(definition: Definition, values: dict[str, Any]) -> list[Any]:
    needed = [*definition.size_names, *[x.name for x in definition.parameters if x.is_size]]
    if missing := [name for name in needed if name not in values]:
        raise ArgumentError(f"{definition.name!r} needs {_example(missing)} in --shape")
    shapes: list[Any] = []
    declared = definition.template.input_shapes(values)
    for shape, parameter in zip(declared, definition.parameters, strict=True):
        if math.prod(map(int, shape)) > ELEMENTS:
            raise ArgumentError(f"{parameter.name!r} is too large: it has over 2^56 elements")
        shapes.append(shape if parameter.rank else values.get(parameter.name, shape))
    return shapes


class _File(Problem):
    """Results are checked against the def's own loops, as written and on the CPU."""

    def _drawn(self, seed: int) -> tuple[Any, ...]:
        program = self.program
        drawn = [x.name for x in subscript_limits(program, {}) if x.name not in self.given]
        signed = not any(has_trait(x, Trait.POSITIVE) for x in walk(program))
        for inputs in input_sets(program, {}, self.given, signed=signed, seed=seed):
            with suppress(*BAD_DATA):
                if not drawn or Audit(program, inputs, {}, vectorized=True).expected:
                    return tuple(inputs)
        names = ", ".join(map(repr, drawn))
        raise ArgumentError(f"found no random values of {names} that are valid as subscripts")

    def _fault(self, inputs: Sequence[Any], results: list[Array]) -> str:
        return Audit(self.program, inputs, {}, vectorized=True).verdict(results)[1]

"""The problem of a user's TC file."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tcsched.cli.files import read_text
from tcsched.cli.problem import Problem, by_name, filled
from tcsched.codegen.faults import BAD_DATA
from tcsched.driver.kernel import kernel_for
from tcsched.errors import ArgumentError, ScheduleError, SourceError, suggestion
from tcsched.expr.builtins import Trait, has_trait
from tcsched.expr.nodes import Buffer
from tcsched.expr.stage import Program
from tcsched.expr.traverse import walk
from tcsched.frontend.tc import Definition, choose, parse
from tcsched.frontend.tc.limits import ELEMENTS
from tcsched.loopnest.nest import nest_of, state_of
from tcsched.loopnest.state import ScheduledProgram
from tcsched.op import define
from tcsched.runtime.arrays.arguments import Array, as_array
from tcsched.runtime.call import as_tuple
from tcsched.targets import target_named
from tcsched.tune.measure.audit import in_doubles
from tcsched.tune.measure.expected import ExpectedOutputs, blank_outputs
from tcsched.tune.measure.inputs import subscript_limits, subscript_ranges

_SLOW_FLOPS = 2e8  # unscheduled loops take about a second for this many


def file_problem(
    path: str,
    shape: str | None,
    dtype: str | None,
    name: str | None,
    arrays: Sequence[tuple[str | None, Any]] | None,
) -> Problem:
    if not Path(path).suffix and not Path(path).exists():
        hint = suggestion(path, ("gemm", "conv", "pool"))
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
        problem = _File(op, shapes, name, label, given)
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

    def inputs(self, seed: int = 0) -> tuple[Any, ...]:
        """Subscripts come from ever narrower ranges until they fit, as for `T(2 * I(i) - 1)`."""
        inputs, rng = list(super().inputs(seed)), np.random.default_rng(seed)
        limits = subscript_limits(self.program, {})
        limits = {buffer: n for buffer, n in limits.items() if buffer.name not in self.given}
        if not limits:
            return tuple(inputs)
        for ranges in subscript_ranges(limits):
            for buffer, (low, high) in ranges.items():
                array = inputs[self.program.inputs.index(buffer)]
                array[...] = rng.integers(low, high, array.shape)
            with suppress(*BAD_DATA):
                self._run_in_order(self.program, inputs)
                return tuple(inputs)
        names = ", ".join(repr(buffer.name) for buffer in limits)
        raise ArgumentError(f"found no random values of {names} that are valid as subscripts")

    def _random(self, buffer: Buffer, rng: np.random.Generator) -> Array:
        least, greatest = buffer.dtype.limits
        if not buffer.dtype.is_float:
            low, high = int(max(least, -100)), int(min(greatest, 100))
            return filled(buffer, lambda count: rng.integers(low, high + 1, count, np.int8))
        # With so few bits, sums of products are exact, and no order of them flips a comparison.
        values = np.array([x / 64 for x in range(1 if self._is_partial else -64, 65) if x])
        return filled(buffer, lambda count: rng.choice(values, count))

    @cached_property
    def _is_partial(self) -> bool:
        return any(has_trait(x, Trait.POSITIVE) for x in walk(self.program))

    def _fault(self, inputs: Sequence[Any], results: list[Array]) -> str:
        def fault(program: Program) -> str:
            return ExpectedOutputs(self.program, self._run_in_order(program, inputs)).fault(results)

        # A long float32 sum, taken in order, may itself be what is off.
        return fault(self.program) and fault(in_doubles(self.program))

    def _run_in_order(self, program: Program, inputs: Sequence[Any]) -> Sequence[Array]:
        """Runs the loops with no tiles, copies or fusion, so that each sum keeps its order."""
        nest = nest_of(ScheduledProgram.of(program))
        for stage in program.stages if self.flops > _SLOW_FLOPS else ():
            summed = [axis.var.name for axis in stage.reduction_axes]
            kept = [axis.var.name for axis in stage.axes if axis.var.name not in summed]
            if kept and summed and not stage.is_scatter:
                with suppress(ScheduleError):
                    nest.reorder(*summed, kept[-1]).vectorize(kept[-1])
                    nest.parallel(kept[0])
        kernel = kernel_for(state_of(nest), target_named("cpu"))
        return as_tuple(kernel(*inputs, outputs=blank_outputs(program, {})))

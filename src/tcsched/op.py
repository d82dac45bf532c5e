"""The front door: operators from TC text, and kernels from loop nests."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from tcsched.errors import ArgumentError, suggestion
from tcsched.expr.stage import Program
from tcsched.lang import choose, parse
from tcsched.loopnest.nest import LoopNest
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays import (
    Arrays,
    Shape,
    as_input,
    element_strides,
    layouts,
    row_major,
    same_addresses,
    stand_in,
)
from tcsched.runtime.backends import backend_for
from tcsched.runtime.call import Call
from tcsched.runtime.kernel import Kernel
from tcsched.runtime.lock import COMPILING
from tcsched.runtime.machine import host
from tcsched.runtime.table import remember

# Each input's shape, the strides of those that are not row-major, and the sizes passed as inputs.
_Case = tuple[tuple[Shape, ...], tuple[tuple[str, Shape], ...], tuple[tuple[str, int], ...]]


def define(
    source: str, name: str | None = None, *, constants: Mapping[str, Any] | None = None
) -> Op:
    """The operator of a def in TC text. `name` picks one if there are several.

    With `constants`, the text first goes through `str.format`.
    """
    return Op(source, name, constants)


def build(nest: LoopNest, target: str = "cpu", schedule: Schedule | None = None) -> Kernel:
    """Compiles a nest as it is scheduled, or with `schedule` applied to a copy of it.

    If there is no schedule and the nest has no steps, the CPU gets the default schedule.
    """
    if not isinstance(nest, LoopNest):
        raise ArgumentError(f"build takes a LoopNest, not {type(nest).__name__}")
    with COMPILING:
        return Kernel(scheduled(nest, schedule, target), target)


def scheduled(nest: LoopNest, schedule: Schedule | None, target: str) -> LoopNest:
    """The loops that `build` compiles."""
    _check_choices(schedule, target)
    if schedule is not None:
        return nest.copy().apply(schedule)
    if nest.schedule.steps or target == "reference":
        return nest
    from tcsched.tune.default import default_nest

    return default_nest(nest, host())


def _check_choices(schedule: Any, target: Any) -> None:
    backend_for(target)
    if not isinstance(schedule, Schedule | None):
        hint = "; pass its .schedule" if isinstance(schedule, LoopNest | Kernel) else ""
        raise ArgumentError(f"schedule= takes a Schedule, not {type(schedule).__name__}{hint}")


class Op:
    """An operator, compiled on the first call with each set of shapes and strides.

    `define` makes one. Inputs go by position or by name.
    """

    def __init__(
        self, source: str, name: str | None = None, constants: Mapping[str, Any] | None = None
    ) -> None:
        with COMPILING:
            self._definition = choose(parse(source, constants), name)
        self._recipe = (source, self.name, None if constants is None else dict(constants))
        parameters = self._definition.parameters
        self._names = [parameter.name for parameter in parameters]
        self._dtypes = [parameter.dtype for parameter in parameters]
        self._sizes = [i for i, parameter in enumerate(parameters) if parameter.is_size]
        self._kernels: dict[Hashable, Kernel] = {}
        # Keys hold a schedule's id, which is quicker than its hash; the value keeps that id in use.
        self._calls: dict[Hashable, tuple[Call, Schedule | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, self._recipe

    def __repr__(self) -> str:
        return f"<Op {self.name}({', '.join(self._names)})>"

    @property
    def name(self) -> str:
        """The name of the def."""
        return self._definition.name

    def __call__(
        self,
        /,
        *inputs: Any,
        outputs: Any = None,
        schedule: Schedule | None = None,
        target: str | None = None,
        **named: Any,
    ) -> Any:
        """Runs the operator. One result comes bare and several as a tuple.

        `outputs=` is written in place and returned. `target` is "cpu" or "reference".
        """
        try:
            known = None if named else self._calls.get((layouts(inputs), id(schedule), target))
        except TypeError:  # an unhashable target, which is refused below
            known = None
        if known is None:
            inputs, known = self._resolve(inputs, named, schedule, target)
        return known[0].fresh(inputs) if outputs is None else known[0].into(inputs, outputs)

    def loop_nest(self, /, *inputs: Any, **named: Any) -> LoopNest:
        """The unscheduled loops for these inputs. A tuple stands for an array of that shape."""
        with COMPILING:
            return LoopNest(self._program(self._described(inputs, named)))

    def compile(
        self, /, *inputs: Any, schedule: Schedule | None = None, target: str = "cpu", **named: Any
    ) -> Kernel:
        """The kernel for these inputs. A tuple stands for a row-major array of that shape."""
        return self._kernel(self._described(inputs, named), schedule, target)

    def _resolve(
        self,
        inputs: tuple[Any, ...],
        named: Mapping[str, Any],
        schedule: Schedule | None,
        target: str | None,
    ) -> tuple[Arrays, tuple[Call, Schedule | None]]:
        if target is not None:
            backend_for(target)
        arrays = self._arrays(self._in_order(inputs, named))
        key: tuple[Hashable, ...] = (layouts(arrays), id(schedule), target)
        if self._sizes:
            key += (self._values(arrays),)  # so the look-up by layouts alone never finds it

        def prepare() -> tuple[Call, Schedule | None]:
            kernel = self._kernel(self._case(arrays, arrays), schedule, target or "cpu")
            return kernel._resolve(arrays, {})[1], schedule

        return arrays, remember(self._calls, key, prepare)

    def _in_order(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        names = self._names
        if not named and len(inputs) == len(names):
            return inputs
        for name in named:
            if name not in names:
                hint = suggestion(name, [*names, "outputs", "schedule", "target"])
                raise ArgumentError(f"{self.name!r} has no input {name!r}{hint}")
            if name in names[: len(inputs)]:
                raise ArgumentError(f"{name!r} is given twice, by position and by name")
        if len(inputs) + len(named) != len(names):
            raise ArgumentError(
                f"{self.name!r} takes {len(names)} input{'s' * (len(names) != 1)}, "
                f"got {len(inputs) + len(named)}; it is {self.name}({', '.join(names)})"
            )
        return (*inputs, *[named[name] for name in names[len(inputs) :]])

    def _arrays(self, values: tuple[Any, ...]) -> Arrays:
        return tuple(map(as_input, values, self._names, self._dtypes))

    def _values(self, arrays: Arrays) -> tuple[tuple[str, int], ...]:
        """The inputs that are sizes. One of the wrong rank is left for `instantiate` to refuse."""
        return tuple(
            [(self._names[i], arrays[i].item()) for i in self._sizes if not arrays[i].ndim]
        )

    def _described(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> _Case:
        """The case for arguments that may be shapes."""
        given, values = self._in_order(inputs, named), []
        for value, parameter in zip(given, self._definition.parameters, strict=True):
            if parameter.is_size and isinstance(value, tuple):
                raise ArgumentError(f"{parameter.name!r} is a size, so give its value, not a shape")
            values.append(stand_in(value, parameter.name, parameter.dtype))
        return self._case(self._arrays(tuple(values)), given)

    def _case(self, arrays: Arrays, given: tuple[Any, ...]) -> _Case:
        strides = []
        for array, value, parameter in zip(arrays, given, self._definition.parameters, strict=True):
            dense, actual = row_major(array.shape), element_strides(array)
            if not isinstance(value, tuple) and not same_addresses(array.shape, dense, actual):
                triples = zip(array.shape, dense, actual, strict=True)
                strides.append((parameter.name, tuple([d if n == 1 else a for n, d, a in triples])))
        return tuple([array.shape for array in arrays]), tuple(strides), self._values(arrays)

    def _program(self, case: _Case) -> Program:
        shapes, strides, values = case
        # A kernel fills a new output with the neutral element itself. So one program, with one
        # set of loops to schedule, serves calls with and without `outputs=`.
        return self._definition.instantiate(
            shapes, strides=dict(strides), values=dict(values), accumulate=True
        )

    def _kernel(self, case: _Case, schedule: Schedule | None, target: str) -> Kernel:
        _check_choices(schedule, target)

        def make() -> Kernel:
            return build(LoopNest(self._program(case)), target, schedule)

        return remember(self._kernels, (case, schedule, target), make)

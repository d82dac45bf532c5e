"""The front door: operators from TC text."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tcsched.compat.backward import hand_written
from tcsched.driver.dispatch import CallOptions
from tcsched.driver.kernel import Kernel
from tcsched.driver.operator import Operator, definitions_of
from tcsched.errors import ArgumentError, SourceError, counted, suggestion
from tcsched.frontend.tc import Definition, choose
from tcsched.frontend.tc.source import prepare
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.layout import layouts
from tcsched.runtime.arrays.tracing import is_recorded
from tcsched.runtime.call import as_tuple
from tcsched.support.lock import COMPILING

if TYPE_CHECKING:
    from tcsched.loopnest.nest import LoopNest

_KEYWORDS = ("outputs", "schedule", "target", "options", "cache", "grid", "block")
_modules = sys.modules


def define(
    source: str,
    name: str | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    dynamic: Sequence[str] = (),
    training: bool = False,
    backward: str | None = None,
    reorder_function: Callable[[list[Any]], Sequence[Any]] | Sequence[int] | None = None,
    inject_kernel: str | None = None,
    cuda_code: str | None = None,
) -> Op:
    """The operator of a def in TC text. `name` picks one if there are several.

    With `constants`, the text first goes through `str.format`. One kernel serves all values of the
    sizes named in `dynamic`. With `training`, the def named `backward` gives the gradients in place
    of derived ones. `inject_kernel` names a kernel in `cuda_code` to launch in place of the def.
    """
    definitions = definitions_of(prepare(source, constants))
    definition = choose(definitions, name)
    backward_def, order = hand_written(
        definitions, definition, training, backward, reorder_function
    )
    injected = None
    if isinstance(inject_kernel, str) and isinstance(cuda_code, str):
        injected = inject_kernel, cuda_code
    elif (inject_kernel, cuda_code) != (None, None):
        raise SourceError("inject_kernel= and cuda_code= go together: a kernel's name and its text")
    sizes = _dynamic_sizes(definition, dynamic)
    return Op(Operator(definition, sizes, bool(training), backward_def, order, injected))


def _dynamic_sizes(definition: Definition, names: Any) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
        raise SourceError("dynamic= takes the names of sizes, such as ('N',)")
    known = definition.size_names
    for name in names:
        if name not in known:
            listed = f"those are {', '.join(map(repr, known))}" if known else "there are none"
            raise SourceError(
                f"dynamic= takes sizes from the shapes of the inputs of {definition.name!r}, "
                f"not {name!r}; {listed}{suggestion(name, known)}"
            )
        if name == "outputs":
            raise SourceError("a dynamic size cannot be called 'outputs', as a call's keyword is")
    return tuple([name for name in known if name in names])


def _from_key(key: str) -> Op:
    """Saved pickles name this function, so it stays here and takes every key ever written."""
    return define(**json.loads(key))


class Op:
    """An operator, compiled on the first call with each set of shapes and strides.

    `define` makes one. Inputs go by position or by name.
    """

    def __init__(self, operator: Operator) -> None:
        self._operator, self._names, self._sizes = operator, operator.names, operator.size_positions
        self._runners, self._on_gpu = operator.runners, operator.gpu_runners

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_key, (self._operator.key,)

    def __repr__(self) -> str:
        return f"<Op {self.name}({', '.join(self._names)})>"

    @property
    def name(self) -> str:
        """The name of the def."""
        return self._operator.definition.name

    def __call__(
        self,
        /,
        *inputs: Any,
        outputs: Any = None,
        schedule: Any = None,
        target: str | None = None,
        options: Any = None,
        cache: Any = True,
        grid: Sequence[int] | None = None,
        block: Sequence[int] | None = None,
        reorder_function: Any = None,
        **named: Any,
    ) -> Any:
        """Runs the operator. One result comes bare and several as a tuple.

        Results are the kind of array that came in; `outputs=` is written in place and returned.
        The target is where the arrays live, unless `target` is given.
        """
        # This comes first, because torch.compile traces everything up to here.
        if "torch" in _modules and is_recorded(inputs, named):
            from tcsched.torch import call

            choices = {"schedule": schedule, "target": target, "options": options, "cache": cache}
            choices |= {"grid": grid, "block": block, "reorder_function": reorder_function}
            return call(self, self._in_order(inputs, named), outputs, choices)
        if named:
            inputs = self._in_order(inputs, named)
        # A schedule's id is quicker than its hash. The table's entry keeps that id in use.
        choice: Hashable = target if schedule is None else (_token(schedule), target)
        if options is not None or cache is not True or grid is not None or block is not None:
            choice = choice, _token(options), cache, _token(grid), _token(block)
        if self._sizes:
            inputs = self._in_order(inputs, {})
            choice = choice, *[inputs[i] if type(inputs[i]) is int else None for i in self._sizes]
        if self._on_gpu and (found := self._operator.known_on_gpu(inputs, outputs, choice)):
            return found[0](inputs, found[1], outputs)
        into = None if outputs is None else layouts(outputs := as_tuple(outputs))
        try:
            known = self._runners.get((layouts(inputs), choice, into))
        except TypeError:  # an unhashable keyword, which is refused below
            known = None
        if known is None:
            how = CallOptions(schedule, target, options, cache, grid, block)
            return self._operator.first_call(self._in_order(inputs, {}), {}, outputs, how, choice)
        return known[0].fresh(inputs) if into is None else known[0].into(inputs, outputs, into)

    def loop_nest(self, /, *inputs: Any, outputs: Any = None, **named: Any) -> LoopNest:
        """The unscheduled loops for these inputs. A tuple stands for an array of that shape."""
        with COMPILING:
            from tcsched.loopnest.nest import LoopNest

            inputs = self._in_order(inputs, named)
            return LoopNest(self._operator.program_for(inputs, outputs, None).program)

    def backward_nest(
        self, /, *inputs: Any, reorder_function: Any = None, **named: Any
    ) -> LoopNest:
        """The unscheduled loops of the backward pass. A tuple stands for an array of that shape.

        Derived loops give the gradients of the inputs that require one or, if none does, of all
        the float inputs.
        """
        with COMPILING:
            from tcsched.loopnest.nest import LoopNest

            inputs = self._in_order(inputs, named)
            return LoopNest(self._operator.backward_program(inputs, reorder_function))

    def compile(
        self,
        /,
        *inputs: Any,
        outputs: Any = None,
        schedule: Any = None,
        target: str | None = None,
        options: Any = None,
        cache: Any = True,
        grid: Sequence[int] | None = None,
        block: Sequence[int] | None = None,
        **named: Any,
    ) -> Kernel:
        """The kernel for this call. A tuple stands for a row-major array of that shape."""
        how = CallOptions(schedule, target, options, cache, grid, block)
        operator, inputs = self._operator, self._in_order(inputs, named)
        return operator.kernel(inputs, outputs, how, operator.target_for(inputs, outputs, how))

    def autotune(
        self,
        /,
        *inputs: Any,
        outputs: Any = None,
        schedule: Any = None,
        target: str | None = None,
        options: Any = None,
        cache: Any = True,
        reorder_function: Any = None,
        **settings: Any,
    ) -> Any:
        """Measures schedules for this call and returns the best, which plain calls then use.

        With `training`, it returns a pair, for the forward and the backward pass. `schedule` or
        `options` is where the search starts. `settings` are those of `tc.autotune`.
        """
        from tcsched.driver.tuning import tune_passes

        left = self._names[len(inputs) :]
        inputs = self._in_order(inputs, {x: settings.pop(x) for x in left if x in settings})
        how = CallOptions(schedule, target, options, cache)
        nests = [self.loop_nest(*inputs, outputs=outputs)]
        if self._operator.training:
            nests.append(self.backward_nest(*inputs, reorder_function=reorder_function))
        best = tune_passes(self._operator, nests, inputs, outputs, how, settings)
        return best if self._operator.training else best[0]

    def _in_order(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        names = self._names
        if not named and len(inputs) == len(names):
            return inputs
        for name in named:
            if name not in names:
                hint = suggestion(name, [*names, *_KEYWORDS])
                raise ArgumentError(f"{self.name!r} has no input {name!r}{hint}")
            if name in names[: len(inputs)]:
                raise ArgumentError(f"{name!r} is given twice, by position and by name")
        if len(inputs) + len(named) != len(names):
            raise ArgumentError(
                f"{self.name!r} takes {counted(len(names), 'input')}, "
                f"got {len(inputs) + len(named)}; it is {self.name}({', '.join(names)})"
            )
        return (*inputs, *[named[name] for name in names[len(inputs) :]])


def operator_of(op: Op) -> Operator:
    return op._operator


def _token(value: Any) -> Any:
    """A keyword's value as part of a key."""
    if type(value) is Schedule:
        return id(value)
    if isinstance(value, list | tuple):
        return tuple([id(item) if type(item) is Schedule else item for item in value])
    return value

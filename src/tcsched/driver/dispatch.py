"""An operator's kernels, and the slow path of a call, which finds or compiles the right one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from tcsched.compat.options import Options
from tcsched.driver.cache import Recall
from tcsched.driver.compile import build_for, chosen, placed
from tcsched.driver.kernel import Kernel, runner_for
from tcsched.driver.specialization import Specialization, specialize
from tcsched.driver.targets import is_cuda
from tcsched.errors import ArgumentError
from tcsched.frontend.tc import Definition
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.arguments import output_view
from tcsched.runtime.arrays.foreign import device_name
from tcsched.runtime.arrays.layout import as_input, layouts
from tcsched.runtime.call import Call, Runner, as_tuple
from tcsched.support.lock import COMPILING
from tcsched.support.table import remember
from tcsched.tune.db.location import database_path

if TYPE_CHECKING:
    from tcsched.expr.stage import Program
    from tcsched.loopnest.nest import LoopNest

Values = tuple[Any, ...]
GpuCall = Callable[[Values, Any, Any], Any]


class CallOptions(NamedTuple):
    """The keywords of a call that choose its kernel, as the caller gave them."""

    schedule: Any
    target: Any
    options: Any
    cache: Any
    grid: Any
    block: Any


@cache
def _inspector() -> Callable[[Values], tuple[Hashable, Any]]:
    with COMPILING:  # so that fork() waits for the import
        from tcsched.runtime.cuda.arrays import inspect

    return inspect


class Dispatcher:
    """`runners` and `gpu_calls` serve repeated calls. Each entry keeps its call's schedules."""

    def __init__(
        self, definition: Definition, dynamic: Sequence[str], injected: tuple[str, str] | None
    ) -> None:
        self.definition, self.dynamic, self.injected = definition, dynamic, injected
        parameters = definition.parameters
        self._names = [parameter.name for parameter in parameters]
        self._dtypes = [parameter.dtype for parameter in parameters]
        self.sizes = [i for i, parameter in enumerate(parameters) if parameter.is_size]
        self.runners: dict[Hashable, tuple[Runner, Any]] = {}
        self.gpu_calls: dict[Hashable, tuple[GpuCall, Any]] = {}
        self._calls: dict[Hashable, tuple[Call, Any]] = {}
        self._kernels: dict[Hashable, Kernel] = {}
        self._recall = Recall(definition, dynamic)
        self.tuned: dict[tuple[Program, str], Schedule] = {}
        with COMPILING:
            _dispatchers.add(self)

    @property
    def kernel_count(self) -> int:
        return len(self._kernels)

    def loop_nest(self, inputs: Values, outputs: Any) -> LoopNest:
        with COMPILING:
            return self._nest(self._case(inputs, outputs))

    def _nest(self, case: Specialization) -> LoopNest:
        from tcsched.loopnest.nest import LoopNest

        return LoopNest(case.program(self.definition))

    def kernel(self, inputs: Values, outputs: Any, how: CallOptions) -> Kernel:
        return self._kernel(inputs, outputs, how, *self.placed(inputs, outputs, how))

    def gpu_call(
        self, inputs: Values, outputs: Any, choice: Hashable
    ) -> tuple[GpuCall, Any] | None:
        """The call for a layout that has run on a GPU before, and the inputs' addresses."""
        inspect = _inspector()
        try:
            layout, addresses = inspect(inputs)
            into = None if outputs is None else inspect(as_tuple(outputs))[0]
            known = self.gpu_calls.get((layout, choice, into))
        except (TypeError, ArgumentError):  # the slow path says what is wrong, and with what
            return None
        return known and (known[0], addresses)

    def first_call(self, inputs: Values, outputs: Any, how: CallOptions, choice: Hashable) -> Any:
        """Runs a call that the tables do not know. `choice` stands for `how` in their keys."""
        target, device = self.placed(inputs, outputs, how)
        chosen(how.schedule, how.options)
        try:
            hash(choice)
        except TypeError:
            self._kernel(inputs, outputs, how, target, device)  # its checks name the keyword
            raise ArgumentError("grid= and block= take lists of integers") from None
        # Only sizes that are Python integers are part of `choice`.
        is_known = all(type(inputs[i]) is int for i in self.sizes)
        kept = [as_tuple(how.schedule), as_tuple(how.options)]
        if is_cuda(target):
            # A tuple is data here, though it would be a shape for `_kernel`.
            inputs = tuple([list(x) if isinstance(x, tuple) else x for x in inputs])
            kernel: Any = self._kernel(inputs, outputs, how, target, device)
            call, (layout, addresses) = kernel._bound_to(inputs), _inspector()(inputs)
            result = call(inputs, addresses, outputs)
            if is_known:
                into = None if outputs is None else _inspector()(as_tuple(outputs))[0]
                remember(self.gpu_calls, (layout, choice, into), lambda: (call, kept))
            return result
        arrays = tuple(map(as_input, inputs, self._names, self._dtypes))
        into = None if outputs is None else layouts(as_tuple(outputs))

        def prepare() -> tuple[Call, Any]:
            return self._kernel(arrays, outputs, how, target, None)._resolve(arrays, {})[1], kept

        if into is None or all(into):
            values = [arrays[i].tobytes() for i in self.sizes]
            call, _ = remember(self._calls, (layouts(arrays), choice, into, *values), prepare)
        else:
            call, _ = prepare()
        given, runner = runner_for(call, inputs, arrays)
        if is_known and all(key := layouts(inputs)) and all(into or ()):
            remember(self.runners, (key, choice, into), lambda: (runner, kept))
        if outputs is None:
            return runner.fresh(given)
        return runner.into(given, as_tuple(outputs), into)

    def forget(self, program: Program) -> None:
        """Drops the kernels of a program, so that the next call looks for its schedule again."""
        stale = [key for key, kernel in self._kernels.items() if kernel._program == program]
        for key in stale:
            del self._kernels[key]
        for table in (self.runners, self.gpu_calls, self._calls) if stale else ():
            table.clear()

    def _case(self, inputs: Values, outputs: Any) -> Specialization:
        given = () if outputs is None else as_tuple(outputs)
        return specialize(self.definition, self.dynamic, inputs, given, self._recall.generalize)

    def placed(self, inputs: Values, outputs: Any, how: CallOptions) -> tuple[str, int | None]:
        given = () if outputs is None else as_tuple(outputs)
        results = {f"output {y!r}": x for y, x in zip(self.definition.results, given, strict=False)}
        for subject, value in results.items():
            if len(given) == len(self.definition.results) and device_name(value) == "cpu":
                output_view(value, subject)
        subjects = [*map(repr, self._names), *results]
        target, device = placed((*inputs, *results.values()), subjects, how.target)
        if self.injected and how.target is None and device is None:
            target = "cuda"
        return target, device

    def _kernel(
        self, inputs: Values, outputs: Any, how: CallOptions, target: str, device: int | None
    ) -> Kernel:
        choice, path = chosen(how.schedule, how.options), database_path(how.cache)
        injection = self._injection(how, target)
        with COMPILING:
            case = self._case(inputs, outputs)

        def make() -> Kernel:
            if injection is not None:
                from tcsched.driver.cuda_kernel import CudaKernel

                return CudaKernel(self._nest(case), target, injection=injection)
            wanted = choice
            is_open = not isinstance(choice, Schedule) and choice != Options("single_thread")
            if self.tuned and is_open and how.cache is True:
                wanted = self.tuned.get((case.program(self.definition), target), choice)
            if target == "cpu":
                return self._recall.kernel(case, wanted, how.cache)
            return build_for(self._nest(case), target, wanted, how.cache, device)

        key = case, choice, target, device, how.cache is True or path, injection
        return remember(self._kernels, key, make)

    def _injection(self, how: CallOptions, target: str) -> Any:
        if self.injected is None:
            if how.grid is not None or how.block is not None:
                raise ArgumentError("grid= and block= are for an operator with inject_kernel=")
            return None
        name, text = self.injected
        if not is_cuda(target):
            raise ArgumentError(
                f"the injected kernel {name!r} is CUDA, so it cannot run on {target!r}"
            )
        if how.grid is None or how.block is None:
            raise ArgumentError(f"the injected kernel {name!r} needs grid= and block=")
        from tcsched.compat.inject import Injection

        return Injection(name, text, how.grid, how.block)


_dispatchers: WeakSet[Dispatcher] = WeakSet()


def forget(program: Program) -> None:
    """Makes every operator look again for the schedule of a program that has been tuned."""
    with COMPILING:
        for dispatcher in list(_dispatchers):
            dispatcher.forget(program)

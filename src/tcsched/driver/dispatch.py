"""From the arguments of a call to its kernel, for an operator and for a gradient alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from tcsched.compat.options import chosen, is_open
from tcsched.driver.compile import Compilation, LazyProgram
from tcsched.driver.kernel import Kernel, compilation_of, executable_of
from tcsched.errors import ArgumentError
from tcsched.frontend.tc import Parameter
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.layout import as_input, layouts
from tcsched.runtime.call import Named, Values, as_tuple
from tcsched.runtime.executable import runner_for
from tcsched.support.lock import COMPILING
from tcsched.support.table import remember
from tcsched.targets import Target, target_for
from tcsched.tune.db.location import database_path

if TYPE_CHECKING:
    from tcsched.expr.stage import Program
    from tcsched.runtime.cuda.call import GpuRunner

# What `Op.autotune` found in this process, by program and by the target's name.
Tuned = dict[tuple["Program", str], Schedule]


class CallOptions(NamedTuple):
    """The keywords of a call that choose its kernel, as the caller gave them."""

    schedule: Any = None
    target: Any = None
    options: Any = None
    cache: Any = True
    grid: Any = None
    block: Any = None


class Dispatcher(ABC):
    """A table of kernels, with one program for each set of shapes and strides.

    `runners` and `gpu_runners` serve repeated calls. Their keys are the layouts of the inputs, a
    `choice` that stands for the call's options and sizes, and the layouts of `outputs=`. Each entry
    also holds its call's schedules, since `choice` may have their ids.
    """

    injected: tuple[str, str] | None = None  # the name and the text of a CUDA kernel to run instead

    def __init__(self, parameters: Sequence[Parameter], tuned: Tuned) -> None:
        self.names = [parameter.name for parameter in parameters]
        self.size_positions = [n for n, parameter in enumerate(parameters) if parameter.is_size]
        self.tuned = tuned
        self.runners: dict[Hashable, tuple[Any, Any]] = {}
        self.gpu_runners: dict[Hashable, tuple[GpuRunner, Any]] = {}
        self.kernels: dict[Hashable, Kernel] = {}
        self._dtypes = [parameter.dtype for parameter in parameters]
        self._inspect: Callable[[Values], tuple[Hashable, list[int]]]  # set with `gpu_runners`
        with COMPILING:
            _dispatchers.add(self)

    @abstractmethod
    def program_for(self, inputs: Values, outputs: Any, target: Target) -> LazyProgram:
        """The program for arrays of any kind, or shapes. Nothing is copied or converted."""

    def target_for(self, inputs: Values, outputs: Any, how: CallOptions) -> Target:
        return target_for(inputs, [*map(repr, self.names)], how.target)

    def kernel(self, inputs: Values, outputs: Any, how: CallOptions, target: Target) -> Kernel:
        choice, path = chosen(how.schedule, how.options), database_path(how.cache)
        with COMPILING:
            lazy = self.program_for(inputs, outputs, target)

        def make() -> Kernel:
            wanted = Schedule() if self.injected else choice  # a user's kernel has no loops
            if self.tuned and is_open(choice) and how.cache is True:
                wanted = self.tuned.get((lazy.program, target.name), choice)
            return Kernel(Compilation(lazy, target, wanted, how.cache))

        return remember(self.kernels, (lazy.key, choice, target, how.cache is True or path), make)

    def known_on_gpu(
        self, inputs: Values, outputs: Any, choice: Hashable
    ) -> tuple[GpuRunner, list[int]] | None:
        """The runner for layouts that have run on a GPU before, and the inputs' addresses."""
        inspect = self._inspect
        try:
            layout, addresses = inspect(inputs)
            into = None if outputs is None else inspect(as_tuple(outputs))[0]
            known = self.gpu_runners.get((layout, choice, into))
        except (TypeError, ArgumentError):  # `first_call` says what is wrong, and with what
            return None
        return known and (known[0], addresses)

    def first_call(
        self, inputs: Values, sizes: Named, outputs: Any, how: CallOptions, choice: Hashable
    ) -> Any:
        """Runs a call that the tables do not know. `sizes` are those that no shape fixes."""
        target = self.target_for(inputs, outputs, how)
        chosen(how.schedule, how.options)
        try:
            hash(choice)
        except TypeError:
            self.kernel(inputs, outputs, how, target)  # its checks name the keyword
            raise ArgumentError("grid= and block= take lists of integers") from None
        # Only sizes that are Python integers are part of `choice`.
        is_keyed = all(type(inputs[n]) is int for n in self.size_positions)
        held = [as_tuple(how.schedule), as_tuple(how.options)]

        def executable(values: Values) -> Any:
            return executable_of(self.kernel(values, outputs, how, target))

        if target.is_gpu:
            # A tuple is data here, though `kernel` would take it for a shape.
            inputs = tuple([list(x) if isinstance(x, tuple) else x for x in inputs])
            on_gpu = executable(inputs)
            inspect = self._inspect = on_gpu.inspect
            gpu_runner, (layout, addresses) = on_gpu.prepare(inputs, sizes), inspect(inputs)
            result = gpu_runner(inputs, addresses, outputs)
            if is_keyed:
                into = None if outputs is None else inspect(as_tuple(outputs))[0]
                remember(self.gpu_runners, (layout, choice, into), lambda: (gpu_runner, held))
            return result

        arrays = tuple(map(as_input, inputs, self.names, self._dtypes))
        into = None if outputs is None else layouts(as_tuple(outputs))

        def prepare() -> tuple[Any, Any]:
            return executable(arrays).prepare(arrays, sizes)[1], held

        own, is_kept = layouts(inputs), all(into or ())
        is_direct = is_keyed and all(own)
        # Inputs with no layout, such as lists, find their call by the arrays that they became.
        key = layouts(arrays), choice, into, *[arrays[n].tobytes() for n in self.size_positions]
        call, _ = remember(self.runners, key, prepare) if is_kept and not is_direct else prepare()
        given, runner = runner_for(call, inputs, arrays)
        if is_kept and is_direct:
            remember(self.runners, (own, choice, into), lambda: (runner, held))
        if outputs is None:
            return runner.fresh(given)
        return runner.into(given, as_tuple(outputs), into)

    def forget(self, program: Program) -> None:
        """Drops the kernels of a program, so that the next call looks for its schedule again."""
        for key, kernel in list(self.kernels.items()):
            found = compilation_of(kernel)
            # Comparing the inputs first spares building the programs of most other kernels.
            if found.artifact.signature.inputs == program.inputs and found.lazy.program == program:
                del self.kernels[key]
                self.runners.clear()
                self.gpu_runners.clear()


_dispatchers: WeakSet[Dispatcher] = WeakSet()


def forget(program: Program) -> None:
    """Makes every dispatcher look again for the schedule of a program that has been tuned."""
    with COMPILING:
        for dispatcher in list(_dispatchers):
            dispatcher.forget(program)

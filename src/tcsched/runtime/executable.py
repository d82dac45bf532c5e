"""A loaded artifact, as its callers see it, and the one for code that works in host memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from operator import is_
from typing import TYPE_CHECKING, Any

import numpy as np

from tcsched.runtime.arrays.foreign import is_tensor
from tcsched.runtime.arrays.kinds import wrapper_for
from tcsched.runtime.arrays.layout import Arrays, as_input, layouts
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.call import ArrayCall, Bind, Converting, Named, Values, as_tuple
from tcsched.support.lock import COMPILING
from tcsched.support.table import remember
from tcsched.support.timing import samples

if TYPE_CHECKING:
    from tcsched.runtime.cpu.tensors import TensorCall

_PROFILE_SECONDS, _PROFILE_CALLS = 0.1, 3

Timer = Callable[[float], list[float]]


class Executable(ABC):
    """Runs an artifact on inputs by position, and by name the sizes that no shape fixes.

    `runners` has a runner for each `layouts` of inputs that needs no further checks.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.runners: dict[Hashable, Any] = {}

    @abstractmethod
    def call(self, inputs: Values, sizes: Named, outputs: Any) -> Any:
        """Checks the arguments and runs. One result comes bare and several as a tuple."""

    @abstractmethod
    def profile(self, inputs: Values, sizes: Named) -> float:
        """The median seconds of a call."""

    def timer(self, inputs: Values, sizes: Named, scratch: Arrays) -> Timer:
        """A function that repeats the call for about so many seconds, and gives samples of one
        call's seconds. It may write to `scratch`, row-major outputs that timers can share."""
        return lambda seconds: [self.profile(inputs, sizes)]

    def new_outputs(self, args: Values, kwargs: Named) -> Values:
        """Arrays for `outputs=`, from the arguments of `Kernel.prepare_outputs`."""
        arrays = self.signature.allocate(self.signature.sizes_for_outputs(args, kwargs))
        return tuple(map(wrapper_for([*args, *kwargs.values()]), arrays))


class HostExecutable(Executable):
    """With `takes_addresses`, a `Run` takes a tensor's address in place of a NumPy view of it."""

    def __init__(self, signature: Signature, bind: Bind, *, takes_addresses: bool = False) -> None:
        super().__init__(signature)
        self._bind, self._takes_addresses = bind, takes_addresses
        # The values of inputs that are compiled in are checked at each call.
        self._known = {} if signature.fixed else self.runners

    def call(self, inputs: Values, sizes: Named, outputs: Any) -> Any:
        arrays, call = self.prepare(inputs, sizes)
        given, runner = runner_for(call, inputs, arrays)
        if not sizes and all(key := layouts(inputs)):
            remember(self._known, key, lambda: runner)
        if outputs is None:
            return runner.fresh(given)
        return runner.into(given, outputs := as_tuple(outputs), layouts(outputs))

    def prepare(self, inputs: Values, sizes: Named) -> tuple[Arrays, ArrayCall]:
        """The inputs as arrays, and the call that runs on any arrays laid out like them."""
        signature = self.signature
        pairs = zip(inputs, signature.inputs, strict=True)
        arrays = tuple([as_input(value, buffer.name, buffer.dtype) for value, buffer in pairs])

        def make() -> ArrayCall:
            values = signature.bind(arrays, sizes)[1]
            return ArrayCall(signature, self._bind, arrays, values, self._takes_addresses)

        call = remember(self._known, (*layouts(arrays), *sizes.items()), make)
        if signature.fixed:
            signature.check_fixed(arrays)
        return arrays, call

    def profile(self, inputs: Values, sizes: Named) -> float:
        arrays, call = self.prepare(inputs, sizes)
        outputs = call.allocate()
        run = partial(call.into, arrays, outputs, layouts(outputs))
        run()
        return float(np.median(samples(run, _PROFILE_SECONDS, at_least=_PROFILE_CALLS)))

    def timer(self, inputs: Values, sizes: Named, scratch: Arrays) -> Timer:
        arrays, call = self.prepare(inputs, sizes)
        for output in scratch:
            output.fill(0)  # so that no sample pays for the first touch of its pages
        return partial(samples, partial(call.run, arrays, scratch))


def runner_for(
    call: ArrayCall, values: Sequence[Any], arrays: Arrays
) -> tuple[Values, ArrayCall | Converting]:
    """What to give the runner this time, and the runner for inputs like `values`.

    Those became `arrays`. One that was converted is given as its array, to convert it once.
    """
    if all(map(is_, values, arrays)):
        return arrays, call
    has_tensors = call.takes_addresses and any(map(is_tensor, values))
    if has_tensors and _tensor_call().takes(call, values):
        given = [x if is_tensor(x) else array for x, array in zip(values, arrays, strict=True)]
        return tuple(given), _tensor_call()(call, values)
    return arrays, Converting(call, values)


@cache
def _tensor_call() -> type[TensorCall]:
    with COMPILING:  # so that fork() waits for the import
        from tcsched.runtime.cpu.tensors import TensorCall

    return TensorCall

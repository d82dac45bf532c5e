"""A loaded artifact, as its callers see it, and the one for code that works in host memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from operator import is_
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tcsched.expr.nodes import Var
from tcsched.runtime.arrays.foreign import is_tensor
from tcsched.runtime.arrays.kinds import refuse_recorded, wrapper_for
from tcsched.runtime.arrays.layout import Arrays, as_input, layouts
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.call import ArrayCall, Bind, Converting, Named, Runner, Values, as_tuple
from tcsched.support.lock import COMPILING
from tcsched.support.table import remember
from tcsched.support.timing import samples

if TYPE_CHECKING:
    from tcsched.runtime.cpu.tensors import TensorCall

_PROFILE_SECONDS, _PROFILE_CALLS = 0.1, 3


class Executable(Protocol):
    """Takes a kernel's arguments: `inputs` by position, and in `named` the others and any sizes."""

    @property
    def runners(self) -> Mapping[Hashable, Any]:
        """A `Runner` for each `layouts` of inputs that a caller may run with no further checks."""

    def call(self, inputs: Values, named: Named, outputs: Any) -> Any:
        """Checks the arguments and runs. One result comes bare and several as a tuple."""

    def new_outputs(self, inputs: Values, named: Named) -> Values:
        """Arrays for `outputs=`, beside the inputs. Shapes may stand for inputs."""

    def timer(
        self, inputs: Values, named: Named, scratch: Arrays
    ) -> Callable[[float], list[float]]:
        """A function that repeats the call for about so many seconds, and gives samples of one
        call's seconds. They leave out all checks and copies. Code on the host writes its outputs
        to the row-major `scratch`, which several timers can share."""

    def profile(self, inputs: Values, named: Named) -> float:
        """The median seconds of a call."""


class HostExecutable:
    """With `takes_addresses`, a `Run` takes a tensor's address in place of a NumPy view of it."""

    def __init__(self, signature: Signature, bind: Bind, *, takes_addresses: bool = False) -> None:
        self._signature, self._bind, self._takes_addresses = signature, bind, takes_addresses
        self._names = [buffer.name for buffer in signature.inputs]
        self._runners: dict[Hashable, Any] = {}
        # The values of inputs that are compiled in are checked at each call.
        self.runners = {} if signature.fixed else self._runners

    def call(self, inputs: Values, named: Named, outputs: Any) -> Any:
        refuse_recorded(inputs, self._names, "input")
        refuse_recorded(named.values(), named, "input")
        arrays, call = self.prepare(inputs, named)
        values = (*inputs, *[named[name] for name in self._names[len(inputs) :]])
        given, runner = runner_for(call, values, arrays)
        if not named and all(key := layouts(values)):
            remember(self._runners, key, lambda: runner)
        if outputs is None:
            return runner.fresh(given)
        return runner.into(given, outputs := as_tuple(outputs), layouts(outputs))

    def prepare(self, inputs: Values, named: Named) -> tuple[Arrays, ArrayCall]:
        """The arguments as arrays, and the call that runs on any arrays laid out like them."""
        signature = self._signature
        key: Hashable
        if named or len(inputs) != len(signature.inputs):
            bound, sizes = signature.bind(inputs, named)
            arrays = tuple(bound)
            key = (layouts(arrays), frozenset(sizes.items()))
        else:
            pairs = zip(inputs, signature.inputs, strict=True)
            arrays = tuple([as_input(value, b.name, b.dtype) for value, b in pairs])
            key, sizes = layouts(arrays), None
        call = remember(self._runners, key, partial(self._new_call, arrays, sizes))
        if signature.fixed:
            signature.check_fixed(arrays)
        return arrays, call

    def _new_call(self, arrays: Arrays, known: dict[Var, int] | None) -> ArrayCall:
        sizes = self._signature.bind(arrays, {})[1] if known is None else known
        return ArrayCall(self._signature, self._bind, arrays, sizes, self._takes_addresses)

    def new_outputs(self, inputs: Values, named: Named) -> Values:
        arrays = self._signature.allocate(self._signature.sizes_for_outputs(inputs, named))
        return tuple(map(wrapper_for([*inputs, *named.values()]), arrays))

    def timer(
        self, inputs: Values, named: Named, scratch: Arrays
    ) -> Callable[[float], list[float]]:
        arrays, call = self.prepare(inputs, named)
        for output in scratch:
            output.fill(0)  # so that no sample pays for the first touch of its pages
        return partial(samples, partial(call.run, arrays, scratch))

    def profile(self, inputs: Values, named: Named) -> float:
        arrays, call = self.prepare(inputs, named)
        outputs = call.allocate()
        run = partial(call.into, arrays, outputs, layouts(outputs))
        run()
        return float(np.median(samples(run, _PROFILE_SECONDS, at_least=_PROFILE_CALLS)))


def runner_for(call: ArrayCall, values: Sequence[Any], arrays: Arrays) -> tuple[Values, Runner]:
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

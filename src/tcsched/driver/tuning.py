"""Tuning, as operators need it: with their arguments, and with older kernels dropped after it."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tcsched.compat.options import Options, chosen
from tcsched.driver.compile import scheduled
from tcsched.driver.dispatch import CallOptions, forget
from tcsched.driver.gradients import adapted
from tcsched.driver.operator import Operator
from tcsched.driver.specialization import on_host
from tcsched.errors import ArgumentError
from tcsched.loopnest.nest import LoopNest, state_of
from tcsched.loopnest.schedule import Schedule
from tcsched.loopnest.state import ScheduledProgram
from tcsched.runtime.arrays.foreign import device_name
from tcsched.runtime.arrays.layout import as_input, stand_in
from tcsched.runtime.call import Values
from tcsched.tune.db.location import backward_cache
from tcsched.tune.search import tune
from tcsched.tune.settings import checked

_NO_TIME = 1e-9  # a budget that gives the stored or the default schedule, unmeasured


def autotune(
    nest: LoopNest,
    *,
    target: str = "cpu",
    arrays: Any = None,
    schedule: Schedule | None = None,
    **settings: Any,
) -> Schedule:
    """Measures schedules for `nest`, and gives the fastest. Steps that it already has are kept.

    `arrays` has the inputs, or their shapes, as a list or as a dict that may also give symbolic
    sizes. `schedule` is one more to start from. The settings:

    - `budget`: seconds in all; 30, unless `generations` is given.
    - `generations`, `pop_size`: how many rounds, of how many candidates.
    - `strategy`: "evolution", "random" or "exhaustive". `seed` seeds it.
    - `cache`: True for the default database, a path P for the file `P.cuda`, or False for none.
    - `progress`: False to print nothing. `plot`: a file to draw time against trials in.
    - `cluster`: a Dask client, or a scheduler's address.
    - `threads`: the most processes that compile at once. `gpus`: the devices to time on.
    - `number_elites`, `crossover_rate`, `mutation_rate`: how evolution breeds; rates are percent.

    Ctrl-C ends the search and gives the best so far.
    """
    began = time.monotonic()
    if not isinstance(nest, LoopNest):
        raise ArgumentError(f"autotune takes a LoopNest, not {type(nest).__name__}")
    if not isinstance(schedule, Schedule | None):
        raise ArgumentError(f"schedule= takes a Schedule, not {type(schedule).__name__}")
    state = state_of(nest)
    best, _ = tune(state, target, arrays, schedule, checked(settings), began)
    forget(state.program)
    return best


def tune_passes(
    operator: Operator,
    nests: Sequence[LoopNest],
    inputs: Values,
    outputs: Any,
    how: CallOptions,
    settings: Mapping[str, Any],
) -> tuple[Schedule, ...]:
    """Tunes an operator's forward nest, and its backward one if there is one."""
    began = time.monotonic()
    if operator.injected:
        raise ArgumentError("an injected kernel has no schedule to tune")
    if "arrays" in settings:
        raise ArgumentError("an operator is tuned on its inputs, so it takes no arrays=")
    target = operator.target_for(inputs, outputs, how)
    samples, found = _samples(operator, inputs), []
    whole = checked(settings)
    if target.device is not None and not whole.gpus and whole.cluster is None:
        settings = {**settings, "gpus": target.gpus_alike()}
    deadline = began + whole.budget
    for side, nest in enumerate(nests):
        state = state_of(nest)
        if side:
            state = ScheduledProgram.of(adapted(state.program, target))
        own = {**settings, "cache": backward_cache(how.cache) if side else how.cache}
        if len(nests) > 1:
            own["budget"] = max((deadline - time.monotonic()) / (len(nests) - side), _NO_TIME)
        if side and whole.plot:
            own["plot"] = whole.plot.with_stem(f"{whole.plot.stem}_backward")
        start, program = chosen(how.schedule, how.options, side), state.program
        if isinstance(start, Options):
            start = scheduled(state, target, start, False).schedule
        names = {buffer.name for buffer in program.inputs} | {var.name for var in program.sizes}
        arrays = {name: value for name, value in samples.items() if name in names}
        best, interrupted = tune(state, target.name, arrays, start, checked(own), time.monotonic())
        if interrupted:
            deadline = -math.inf
        found.append(best)
        operator.tuned[program, target.name] = best
        forget(program)
    return tuple(found)


def _samples(operator: Operator, inputs: Values) -> dict[str, Any]:
    """The inputs and the dynamic sizes by name. Only the shapes of floats leave a GPU."""
    definition, samples = operator.definition, {}
    for value, parameter in zip(inputs, definition.parameters, strict=True):
        if device_name(value) != "cpu" and parameter.dtype.is_float and math.prod(value.shape) > 1:
            value = tuple(value.shape)
        if not isinstance(value, tuple):
            value = as_input(on_host(value), parameter.name, parameter.dtype)
        samples[parameter.name] = value
    arrays = [stand_in(samples[p.name], p.name, p.dtype) for p in definition.parameters]
    return samples | operator.forward(operator.described(arrays))[1]

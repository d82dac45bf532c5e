"""How a call uses what the tuner found earlier. Every first call imports this, so it is light."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tcsched.errors import ArgumentError, ScheduleError, warn_user
from tcsched.hardware.gpu import Gpu
from tcsched.loopnest.nest import LoopNest, state_of
from tcsched.loopnest.schedule import Schedule, origin_of
from tcsched.lower.long_sums import long_scatters
from tcsched.tune.db.location import database_path

if TYPE_CHECKING:
    from tcsched.autoschedule.nearest import Choices
    from tcsched.tune.db.identity import Hardware

# Whether to use threads depends on the amount of work, so it is decided afresh at other sizes.
_TIED_TO_SIZE = (".parallel", ".parts")


def best_nest(
    nest: LoopNest, hardware: Hardware, cache: Any = True, *, simulated: bool = False
) -> LoopNest | None:
    """An unscheduled nest with its stored schedule, or else with a predicted one, or None."""
    found = recalled(nest, hardware, cache, simulated=simulated)
    if isinstance(found, Schedule):
        try:
            return widened(nest.copy().apply(found), hardware)
        except ScheduleError as error:
            reason = str(error).splitlines()[0]
            warn_user(f"the stored schedule is not used; tune again: {reason}", RuntimeWarning)
    elif found:
        with suppress(ScheduleError):  # a prediction is only a guess
            return _replayed(nest, hardware, found.items())
    return None


def recalled(
    nest: LoopNest, hardware: Hardware, cache: Any = True, *, simulated: bool = False
) -> Schedule | Choices | None:
    """What the database says: a stored schedule, predicted decisions, or nothing."""
    path = database_path(cache)
    if path is None or not os.path.exists(path):
        return None
    try:
        return _looked_up(nest, hardware, path, simulated)
    except ArgumentError as error:
        if cache is not True:
            raise
        warn_user(f"{error}. Using the default schedule", RuntimeWarning)
        return None


def _looked_up(
    nest: LoopNest, hardware: Hardware, path: Path, simulated: bool
) -> Schedule | Choices | None:
    from tcsched.tune.db.identity import extents_of, family_key, hardware_key, program_key
    from tcsched.tune.db.predict import predictions
    from tcsched.tune.db.store import opened

    program, device = state_of(nest).program, hardware_key(hardware, simulated)
    with opened(path) as store:
        if best := store.latest(program_key(program), device):
            return best.schedule
        if program.sizes:
            return None
        guesses = predictions(store, family_key(program, hardware), device, extents_of(program, {}))
    return guesses[0] if guesses and guesses[0] else None


def fitted(nest: LoopNest, schedule: Schedule, hardware: Hardware | None) -> LoopNest:
    """A copy of `nest` with `schedule` applied, or with its decisions if it was tuned elsewhere."""
    origin = origin_of(schedule)
    if origin is None or hardware is None or nest.schedule:
        return nest.copy().apply(remainder(nest, schedule))
    from tcsched.tune.db.identity import family_key, program_key

    if origin.family != family_key(state_of(nest).program, hardware):
        try:
            return widened(nest.copy().apply(schedule), hardware)
        except ScheduleError as error:
            message = f"this schedule was tuned for another program or target: {error}"
            raise ScheduleError(message) from None
    if origin.program == program_key(state_of(nest).program):
        return widened(nest.copy().apply(schedule), hardware)
    from tcsched.autoschedule.default import default_nest

    try:
        return _replayed(nest, hardware, portable(origin.decisions))
    except ScheduleError:
        return default_nest(nest, hardware)


def widened(nest: LoopNest, hardware: Hardware) -> LoopNest:
    """A tuned nest in which every long scatter is accurate, whichever release tuned it."""
    names = long_scatters(state_of(nest).tree)
    for name in names:
        nest = nest.copy().widen(name)
    if names and isinstance(hardware, Gpu):
        from tcsched.codegen.cuda.lower import lower

        lower(state_of(nest).tree)  # refuses a scatter that a GPU cannot widen
    return nest


def remainder(nest: LoopNest, schedule: Schedule) -> Schedule:
    """A schedule that completes `nest` starts with its steps, and those are not taken twice."""
    begun = nest.schedule.steps
    is_begun = schedule.steps[: len(begun)] == begun
    return Schedule(schedule.steps[len(begun) :]) if is_begun else schedule


def portable(decisions: Iterable[tuple[str, Hashable]]) -> list[tuple[str, Hashable]]:
    return [(name, value) for name, value in decisions if not name.endswith(_TIED_TO_SIZE)]


def _replayed(
    nest: LoopNest, hardware: Hardware, decisions: Iterable[tuple[str, Hashable]]
) -> LoopNest:
    from tcsched.autoschedule.default import nest_for
    from tcsched.autoschedule.nearest import NearestDecisions

    moved = nest_for(nest, hardware, NearestDecisions(dict(decisions)))
    if isinstance(hardware, Gpu):
        from tcsched.codegen.cuda.emit import emit

        emit(
            state_of(moved).tree, hardware
        )  # only the emitter knows whether the tiles fit on the chip
    return moved

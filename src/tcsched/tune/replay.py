"""Applies what the tuner found to a program, at the same sizes or at others."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextlib import suppress

from tcsched.autoschedule.default import apply_decisions, apply_default
from tcsched.autoschedule.nearest import Choices, NearestDecisions
from tcsched.errors import ScheduleError, warn_user
from tcsched.hardware.gpu import Gpu
from tcsched.loopnest.schedule import Schedule, Step, origin_of
from tcsched.loopnest.state import ScheduledProgram
from tcsched.lower.long_sums import long_scatters
from tcsched.tune.db.identity import Hardware, family_key, program_key

# Whether to use threads depends on the amount of work, so it is decided afresh at other sizes.
_TIED_TO_SIZE = (".parallel", ".parts")


def apply_found(
    state: ScheduledProgram, hardware: Hardware, found: Schedule | Choices | None
) -> ScheduledProgram | None:
    """Applies the answer of `look_up`. None if there is no answer, or if it is refused."""
    if isinstance(found, Schedule):
        try:
            return widened(state.apply(found), hardware)
        except ScheduleError as error:
            reason = str(error).splitlines()[0]
            warn_user(f"the stored schedule is not used; tune again: {reason}", RuntimeWarning)
    elif found:
        with suppress(ScheduleError):  # a prediction is only a guess
            return _replayed(state, hardware, found)
    return None


def apply_given(
    state: ScheduledProgram, schedule: Schedule, hardware: Hardware | None
) -> ScheduledProgram:
    """Applies a user's `schedule=`. If it was tuned at other sizes, its decisions are replayed."""
    origin = origin_of(schedule)
    if origin is None or hardware is None or state.steps:
        return state.apply(remainder(state, schedule))
    if origin.family != family_key(state.program, hardware):
        try:
            return widened(state.apply(schedule), hardware)
        except ScheduleError as error:
            message = f"this schedule was tuned for another program or target: {error}"
            raise ScheduleError(message) from None
    if origin.program == program_key(state.program):
        return widened(state.apply(schedule), hardware)
    try:
        return _replayed(state, hardware, portable(origin.decisions))
    except ScheduleError:
        return apply_default(state, hardware)


def widened(state: ScheduledProgram, hardware: Hardware) -> ScheduledProgram:
    """Adds `widen` for each long scatter, since a schedule from an older release lacks it."""
    if not (names := long_scatters(state.tree)):
        return state
    state = state.apply(Step("widen", (name,)) for name in names)
    if isinstance(hardware, Gpu):
        from tcsched.codegen.cuda.lower import lower

        lower(state.tree)  # refuses a scatter that a GPU cannot widen
    return state


def remainder(state: ScheduledProgram, schedule: Schedule) -> tuple[Step, ...]:
    """The steps of `schedule`, less the first ones if `state` has already taken just those."""
    taken, steps = state.steps, schedule.steps
    return steps[len(taken) :] if steps[: len(taken)] == taken else steps


def portable(decisions: Iterable[tuple[str, Hashable]]) -> Choices:
    """The decisions that still hold at other sizes."""
    return {name: value for name, value in decisions if not name.endswith(_TIED_TO_SIZE)}


def _replayed(state: ScheduledProgram, hardware: Hardware, choices: Choices) -> ScheduledProgram:
    state = apply_decisions(state, hardware, NearestDecisions(choices))
    if isinstance(hardware, Gpu):
        from tcsched.codegen.cuda.emit import emit

        emit(state.tree, hardware)  # only the emitter knows whether the tiles fit on the chip
    return state

"""The default schedule: the cost model's pick from the schedule space, with no measurement."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress

from tcsched.autoschedule.builder import Decisions, ScheduleBuilder, T
from tcsched.errors import ScheduleError, warn_user
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import Machine
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.state import ScheduledProgram
from tcsched.lower.long_sums import long_scatters


class _ByKind(Decisions):
    """Gives one answer to all decisions of a kind, such as `C.pack.A` and `C.pack.B`."""

    def __init__(self, answers: Mapping[str, Hashable]) -> None:
        super().__init__()
        self._answers = answers

    def pick(self, name: str, options: Iterable[T], preferred: T) -> T:
        known, kind = tuple(options), name.partition(".")[2].partition(".")[0]
        wanted = self._answers.get(kind, preferred)
        return super().pick(name, known, next((x for x in known if x == wanted), preferred))


def apply_decisions(
    unscheduled: ScheduledProgram,
    hardware: Machine | Gpu,
    decisions: Decisions,
    *,
    fuse: bool = True,
) -> ScheduledProgram:
    """The point of the space that `decisions` names, proved."""
    if isinstance(hardware, Gpu):
        from tcsched.autoschedule.gpu.space import schedule_program
    else:
        from tcsched.autoschedule.cpu.space import schedule_program

    builder = ScheduleBuilder(unscheduled.tree, hardware, decisions)
    try:
        schedule_program(builder, fuse=fuse)
        for name in long_scatters(builder.tree):  # no decision, so the tuner cannot leave it out
            builder.do("widen", name)
    except Refusal as refusal:
        raise ScheduleError(f"after {len(builder.history)} steps: {refusal.reason}") from refusal
    return unscheduled.adopt(builder.history)


def apply_default(
    unscheduled: ScheduledProgram,
    hardware: Machine | Gpu,
    answers: Mapping[str, Hashable] | None = None,
) -> ScheduledProgram:
    """A preset's `answers` overrule the cost model in some kinds of decision, if they are accepted.

    Any other refusal is a gap in the scheduler, not the user's mistake, so the call goes on.
    """
    if answers:
        with suppress(ScheduleError):
            return apply_decisions(unscheduled, hardware, _ByKind(answers))
    for fuse in (True, False):
        try:
            return apply_decisions(unscheduled, hardware, Decisions(), fuse=fuse)
        except ScheduleError as error:
            slower = "without fusion" if fuse else "unscheduled"
            message = f"the default schedule was refused, so this operator runs {slower}: {error}"
            warn_user(message, RuntimeWarning)
    return unscheduled

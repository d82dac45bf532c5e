"""The default schedule: the cost model's pick from the schedule space, with no measurement."""

from __future__ import annotations

from tcsched.autoschedule.builder import Decisions, ScheduleBuilder
from tcsched.errors import ScheduleError, warn_user
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import Machine
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.state import ScheduledProgram
from tcsched.lower.long_sums import long_scatters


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


def apply_default(unscheduled: ScheduledProgram, hardware: Machine | Gpu) -> ScheduledProgram:
    """A refusal here is a gap in the scheduler, not the user's mistake, so the call goes on."""
    for fuse in (True, False):
        try:
            return apply_decisions(unscheduled, hardware, Decisions(), fuse=fuse)
        except ScheduleError as error:
            slower = "without fusion" if fuse else "unscheduled"
            message = f"the default schedule was refused, so this operator runs {slower}: {error}"
            warn_user(message, RuntimeWarning)
    return unscheduled

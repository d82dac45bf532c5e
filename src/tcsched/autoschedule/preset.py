"""The point of the schedule space that a preset's answers name."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from tcsched.autoschedule.builder import Decisions, T
from tcsched.autoschedule.default import apply_decisions, apply_default
from tcsched.errors import ScheduleError
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import Machine
from tcsched.loopnest.state import ScheduledProgram


class _ByKind(Decisions):
    """Gives one answer to all decisions of a kind, such as `C.pack.A` and `C.pack.B`."""

    def __init__(self, answers: Mapping[str, Hashable]) -> None:
        super().__init__()
        self._answers = answers

    def pick(self, name: str, options: Iterable[T], preferred: T) -> T:
        known, kind = tuple(options), name.partition(".")[2].partition(".")[0]
        wanted = self._answers.get(kind, preferred)
        return super().pick(name, known, next((x for x in known if x == wanted), preferred))


def apply_preset(
    state: ScheduledProgram, hardware: Machine | Gpu, answers: Mapping[str, Hashable]
) -> ScheduledProgram:
    """The cost model's pick for every other decision, and for all if the answers are refused."""
    try:
        return apply_decisions(state, hardware, _ByKind(answers))
    except ScheduleError:
        return apply_default(state, hardware)

"""The space that a run searches: the scheduler's own, and the variations of a user's schedule."""

from __future__ import annotations

from dataclasses import dataclass

from tcsched.autoschedule.builder import Decisions
from tcsched.autoschedule.default import apply_decisions, apply_default
from tcsched.autoschedule.nearest import FROM_SEED, NearestDecisions
from tcsched.errors import ScheduleError
from tcsched.loopnest.schedule import Schedule, Step
from tcsched.loopnest.state import ScheduledProgram
from tcsched.tune.completion import completed
from tcsched.tune.db.identity import Hardware, steps_key
from tcsched.tune.replay import remainder

_SIZED = ("split", "split_with_mask", "split_with_tail", "tile", "prefetch")


@dataclass(frozen=True)
class Space:
    seed: Schedule | None = None

    @property
    def seed_decision(self) -> str:
        """Stored trials outlive a seed, so its decisions are named after it."""
        return FROM_SEED + steps_key(self.seed or Schedule())[:8]

    def __call__(
        self, state: ScheduledProgram, hardware: Hardware, decisions: NearestDecisions
    ) -> ScheduledProgram:
        if self.seed is not None and decisions.pick(self.seed_decision, (False, True), False):
            steps = enumerate(remainder(state, self.seed), 1)
            return state.apply(self._resized(*step, decisions) for step in steps)
        if state.schedule:
            return completed(state, hardware, decisions)
        try:
            return apply_decisions(state, hardware, decisions)
        except ScheduleError:
            if decisions.changed:
                raise
            return apply_default(state, hardware)

    def _resized(self, number: int, step: Step, decisions: Decisions) -> Step:
        """The step with each of its factors put to `decisions`."""
        args = list(step.args)
        for position, size in enumerate(args):
            if step.name in _SIZED and type(size) is int:
                scaled = {max(size * times // 4, 1) for times in (1, 2, 3, 6, 8, 16)}
                near = {size - 1, size + 1} - {0} if size < 8 else set()
                name = f"{self.seed_decision}.{number}.{position}"
                args[position] = decisions.pick(name, sorted(scaled | near), size)
        return Step(step.name, tuple(args), step.options)

"""The decisions behind a schedule, as text that `dump` prints and `--kernel` reads."""

from __future__ import annotations

import json
import reprlib
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from tcsched.autoschedule.default import apply_decisions
from tcsched.autoschedule.nearest import Choices, NearestDecisions, distance
from tcsched.errors import ScheduleError, suggestion
from tcsched.loopnest.schedule import decisions_from
from tcsched.loopnest.state import ScheduledProgram
from tcsched.tune.db.identity import Hardware, digest, family_key, hardware_key, program_key

FORMAT, VERSION = "tcsched.params", 1
_LISTED = 6  # options, in a message


@dataclass(frozen=True)
class Params:
    """`problem` is a digest of the program, hardware and release that they were printed for.

    `family` is one of the program at any size.
    """

    decisions: Choices
    problem: str | None = None
    family: str | None = None

    @staticmethod
    def printed(decisions: Choices, state: ScheduledProgram, hardware: Hardware) -> Params:
        problem = digest(program_key(state.program) + hardware_key(hardware) + version("tcsched"))
        return Params(decisions, problem[:12], family_key(state.program, hardware)[:12])

    @staticmethod
    def of(data: dict[str, Any]) -> Params:
        if type(number := data.get("version")) is not int:
            raise ScheduleError(f"the version must be a whole number, not {reprlib.repr(number)}")
        if number != VERSION:
            raise ScheduleError(
                f"the params have version {reprlib.repr(number)}, and this release of tcsched "
                f"reads version {VERSION}"
            )
        known = ("format", "version", "problem", "family", "decisions")
        if extra := next((key for key in data if key not in known), None):
            hint = suggestion(extra, known)
            raise ScheduleError(f"params have no part {reprlib.repr(extra)}{hint}")
        try:
            decisions = decisions_from(data.get("decisions"))
        except ValueError as error:
            raise ScheduleError(f"in the params' 'decisions', {error}") from None
        keys = (data.get(name) for name in ("problem", "family"))
        return Params(decisions, *(None if key is None else str(key) for key in keys))

    def __str__(self) -> str:
        keys = {"problem": self.problem, "family": self.family}
        head = json.dumps({"format": FORMAT, "version": VERSION} | keys)
        lines = [f"\n  {json.dumps(key)}: {json.dumps(x)}" for key, x in self.decisions.items()]
        return f'{head[:-1]}, "decisions": {{{",".join(lines)}\n}}}}'

    def applied(
        self, state: ScheduledProgram, hardware: Hardware
    ) -> tuple[ScheduledProgram, NearestDecisions]:
        """The scheduled program. Only params from another problem may take a nearby option."""
        here = Params.printed({}, state, hardware)
        is_moved = self.problem not in (None, here.problem)
        decisions = NearestDecisions(self.decisions)
        try:
            scheduled = apply_decisions(state, hardware, decisions)
        finally:  # a wrong value explains a refusal better than the refusal does
            taken = decisions.taken
            missed = [
                name for name in taken if self.decisions.get(name, taken[name]) != taken[name]
            ]
            if missed and not is_moved:
                raise _no_option(missed[0], self.decisions[missed[0]], decisions.options[missed[0]])
        unused = [name for name in self.decisions if name not in taken]
        # Which decisions there are depends on the shape, and on the release.
        if unused and not (is_moved and self.family == here.family):
            hint = suggestion(unused[0], [name for name in taken if name not in self.decisions])
            advice = "; the params are for another program, or another kind of device"
            raise ScheduleError(
                f"this kernel takes no decision {reprlib.repr(unused[0])}, only "
                f"{', '.join(taken) or 'none'}{advice if is_moved else hint}"
            )
        moves = [f"{name} is {_shown(taken[name])}" for name in missed]
        if moves := moves + [f"{reprlib.repr(name)} is not decided" for name in unused]:
            message = "the params are for another shape, device or release; here "
            warnings.warn(message + ", ".join(moves), stacklevel=1)
        return scheduled, decisions


def _no_option(name: str, wanted: Hashable, options: Iterable[Hashable]) -> ScheduleError:
    known = sorted(options, key=lambda option: distance(option, wanted))
    return ScheduleError(
        f"after the decisions before it, {name!r} cannot be {_shown(wanted)}; leave it out, or "
        f"take {'one' if len(known) <= _LISTED else 'a near option, such as one'} of "
        + ", ".join(map(_shown, known[:_LISTED]))
    )


def _shown(value: Hashable) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."

"""What the tuner measures and the database keeps, and its form as rows."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tcsched.autoschedule.nearest import Choices
from tcsched.errors import ScheduleError
from tcsched.loopnest.schedule import Schedule, decisions_from
from tcsched.tune.db.identity import ProblemKey

Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """One point of the space. `steps` is a digest of its schedule.

    `ratio` is its time over that of the default schedule, timed next to it; infinite if it failed.
    """

    steps: str
    changed: Choices
    taken: Choices
    ratio: float

    def row(self) -> Row:
        return {
            "steps": self.steps,
            "changed": json.dumps(self.changed),
            "taken": json.dumps(self.taken),
            "ratio": self.ratio if self.ratio < math.inf else None,
        }

    @staticmethod
    def of(row: Mapping[str, Any]) -> Trial:
        changed, taken = (decisions_from(_json(row, name)) for name in ("changed", "taken"))
        ratio = math.inf if row.get("ratio") is None else _positive(row, "ratio")
        return Trial(_text(row, "steps"), changed, taken, ratio)


@dataclass(frozen=True)
class Best:
    """The verdict of a tuning run."""

    schedule: Schedule
    seconds: float
    ratio: float

    def row(self) -> Row:
        return {"schedule": self.schedule.to_json(), "seconds": self.seconds, "ratio": self.ratio}

    @staticmethod
    def of(row: Mapping[str, Any]) -> Best:
        try:
            schedule = Schedule.from_json(_text(row, "schedule"))
        except ScheduleError as error:
            raise ValueError(str(error)) from None
        return Best(schedule, _positive(row, "seconds"), _positive(row, "ratio"))


def problem_row(problem: ProblemKey) -> Row:
    return asdict(problem) | {"extents": json.dumps(problem.extents)}


def problem_from(row: Mapping[str, Any]) -> ProblemKey:
    extents = _json(row, "extents")
    if not isinstance(extents, list) or not all(type(x) is int and x < 2**63 for x in extents):
        raise _wrong(row, "extents")
    names = ("program", "hardware", "variant", "family", "description")
    program, hardware, variant, family, description = (_text(row, name) for name in names)
    return ProblemKey(program, hardware, variant, family, description, tuple(extents))


def _wrong(row: Mapping[str, Any], name: str) -> ValueError:
    return ValueError(f"{name} cannot be {reprlib.repr(row.get(name))}")


def _text(row: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := row.get(name), str):
        raise _wrong(row, name)
    return value


def _json(row: Mapping[str, Any], name: str) -> Any:
    try:
        return json.loads(_text(row, name))
    except (ValueError, RecursionError):
        raise _wrong(row, name) from None


def _positive(row: Mapping[str, Any], name: str) -> float:
    if not isinstance(value := row.get(name), int | float) or not 0 < value < 1e300:
        raise _wrong(row, name)
    return float(value)

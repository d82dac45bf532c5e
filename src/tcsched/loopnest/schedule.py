"""A schedule: the steps that turn an unscheduled nest into a scheduled one, as plain data."""

from __future__ import annotations

import json
import reprlib
import zlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from keyword import iskeyword
from typing import Any, NamedTuple

from tcsched.errors import ScheduleError
from tcsched.loopnest.limits import MAX_ARGUMENTS, MAX_JSON_CHARACTERS, MAX_NAME, MAX_STEPS

FORMAT, VERSION = "tcsched.schedule", 1

# The steps that the format has. A call with a warm cache reads them, and imports no primitive.
STEP_NAMES = frozenset(
    {"split", "split_with_mask", "split_with_tail", "tile", "reorder", "fuse"}
    | {"unroll", "vectorize", "parallel", "prefetch", "stream"}
    | {"compute_at", "compute_inline", "store_at", "fuse_consumer"}
    | {"cache_read", "cache_write", "rfactor", "widen", "bind", "double_buffer", "tensorize"}
)


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """A call of a primitive. Its arguments are None, bools, ints, strings and tuples of those."""

    name: str
    args: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()

    def _key(self) -> tuple[Any, ...]:
        return self.name, self.args, tuple(sorted(self.options, key=lambda option: option[0]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        parts = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.options)]
        return f"{self.name}({', '.join(parts)})"


def values_of(step: Step) -> tuple[Any, ...]:
    return *step.args, *(value for _, value in step.options)


def past_limit(step: Step) -> str | None:
    """What is past a limit in a step. Until there is none, the step is not fit to be printed."""
    stack: list[Any] = [step.args, step.options]
    while stack:
        value = stack.pop()
        if isinstance(value, tuple):
            if len(value) > MAX_ARGUMENTS:
                return f"more than {MAX_ARGUMENTS} arguments, or entries in a list"
            stack += value
        elif isinstance(value, str) and len(value) > MAX_NAME:
            return f"a name of more than {MAX_NAME} characters"
        elif isinstance(value, int) and value.bit_length() > 64:
            return "a number of more than 64 bits"
    return None


class Origin(NamedTuple):
    """What the tuner decided, so that it can decide the same at other sizes.

    `program` is a digest of the program that was tuned, and `family` one that leaves out its sizes.
    """

    program: str
    family: str
    decisions: tuple[tuple[str, Hashable], ...]


def decisions_from(data: Any) -> dict[str, Hashable]:
    """Named decisions as they were before they went through JSON. ValueError if they are not."""

    def frozen(value: Any, depth: int) -> Hashable:
        if isinstance(value, list) and depth < 8:
            return tuple(frozen(item, depth + 1) for item in value)
        if value is None or isinstance(value, str) or (isinstance(value, int) and value < 2**63):
            return value
        raise ValueError(f"{reprlib.repr(value)} is not the value of a decision")

    if not isinstance(data, dict):
        raise ValueError(f"{reprlib.repr(data)} is not a table of decisions")
    return {name: frozen(value, 0) for name, value in data.items()}


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """Scheduling steps in order. It prints as the Python calls that rebuild it on `nest`."""

    steps: tuple[Step, ...]
    _origin: Origin | None = field(default=None, compare=False)

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        given = tuple(steps) if isinstance(steps, Iterable) else (steps,)
        if not all(isinstance(step, Step) and step.name in STEP_NAMES for step in given):
            raise ScheduleError("a Schedule holds steps; take one from nest.schedule or from_json")
        object.__setattr__(self, "steps", given)

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule.from_json, (self.to_json(),)  # a pickle too holds the versioned format

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __str__(self) -> str:
        return "\n".join(f"nest.{step}" for step in self.steps)

    def __repr__(self) -> str:
        return f"<Schedule {'.'.join(map(str, self.steps)) or 'with no steps'}>"

    def to_json(self) -> str:
        """The schedule in a versioned format that later releases will read."""
        steps = [
            {"primitive": step.name, "args": step.args, "options": dict(step.options)}
            for step in self.steps
        ]
        lines = ",".join(f"\n  {json.dumps(step)}" for step in steps)
        rest = ""
        if origin := self._origin:
            tuned = {"program": origin.program, "family": origin.family, "steps": self._checksum()}
            rest = f', "tuned": {json.dumps({**tuned, "decisions": dict(origin.decisions)})}'
        return f'{{"format": "{FORMAT}", "version": {VERSION}, "steps": [{lines}\n]{rest}}}\n'

    def _checksum(self) -> int:
        return zlib.crc32(json.dumps([step._key() for step in self.steps]).encode())

    @classmethod
    def from_json(cls, text: str | bytes) -> Schedule:
        """Reads what `to_json` wrote. The text is data: nothing in it is executed."""
        if not isinstance(text, str | bytes):
            raise ScheduleError(f"from_json takes text, not {type(text).__name__}")
        if len(text) > MAX_JSON_CHARACTERS:
            raise ScheduleError(f"a schedule is limited to {MAX_JSON_CHARACTERS} characters")
        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise ScheduleError(f"the schedule is not valid JSON: {error}") from None
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ScheduleError(f"the text is not a schedule: it needs the format {FORMAT!r}")
        if type(version := data.get("version")) is not int:
            raise ScheduleError(f"the version must be a whole number, not {reprlib.repr(version)}")
        if version != VERSION:  # another version may have other parts, so this comes first
            raise ScheduleError(
                f"the schedule has format version {reprlib.repr(version)}, and this release of "
                f"tcsched reads version {VERSION}"
            )
        if not isinstance(steps := data.get("steps"), list):
            raise ScheduleError("the text is not a schedule: it needs a list of steps")
        if len(steps) > MAX_STEPS:
            raise ScheduleError(f"a schedule is limited to {MAX_STEPS} steps")
        schedule = cls(_step(number, step) for number, step in enumerate(steps, 1))
        return _read_origin(schedule, data["tuned"]) if "tuned" in data else schedule


def origin_of(schedule: Schedule) -> Origin | None:
    """What the tuner decided, if it made the schedule."""
    return schedule._origin


def with_origin(schedule: Schedule, origin: Origin | None) -> Schedule:
    tuned = Schedule(schedule.steps)
    object.__setattr__(tuned, "_origin", origin)
    return tuned


def _read_origin(schedule: Schedule, data: Any) -> Schedule:
    match data:
        case {"program": str(program), "family": str(family), "steps": steps, "decisions": given}:
            if steps != schedule._checksum():
                return schedule  # the steps were edited, and the decisions would undo that
            try:
                decisions = decisions_from(given)
            except ValueError as error:
                raise ScheduleError(f"in the schedule's 'tuned' part, {error}") from None
            return with_origin(schedule, Origin(program, family, tuple(decisions.items())))
    raise ScheduleError("the schedule's 'tuned' part needs program, family, steps and decisions")


def _step(number: int, data: Any) -> Step:
    def frozen(value: Any, depth: int = 0) -> Any:
        if isinstance(value, list) and depth < 3:
            return tuple(frozen(item, depth + 1) for item in value[: MAX_ARGUMENTS + 1])
        if value is None or type(value) in (int, bool, str):
            return value
        raise ScheduleError(
            f"step {number} has an argument that no primitive takes: {reprlib.repr(value)}"
        )

    match data:
        case {"primitive": str(name), "args": list(args), "options": dict(options)}:
            if name not in STEP_NAMES:
                raise ScheduleError(
                    f"step {number} names the unknown primitive {reprlib.repr(name)}"
                )
            if not all(key.isidentifier() and not iskeyword(key) for key in options):
                raise ScheduleError(f"step {number} has an option that no primitive takes")
            step = Step(name, frozen(args), tuple((k, frozen(v)) for k, v in options.items()))
            if excess := past_limit(step):
                raise ScheduleError(f"step {number} has {excess}")
            return step
    raise ScheduleError(f"step {number} needs a primitive, args and options")

"""A schedule: the steps that turn an unscheduled nest into a scheduled one, as plain data."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tcsched.errors import ScheduleError
from tcsched.expr.tree import Tree

FORMAT, VERSION = "tcsched.schedule", 1
MAX_JSON_CHARACTERS = 1 << 24

# The primitives by name. `LoopNest` fills this in as it makes its methods.
PRIMITIVES: dict[str, Callable[..., Tree]] = {}


def is_data(value: Any, depth: int = 0) -> bool:
    """Whether a step can hold `value` as an argument."""
    if isinstance(value, tuple):
        return depth < 2 and all(is_data(item, depth + 1) for item in value)
    return value is None or type(value) is int or isinstance(value, str)


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """A call of a primitive. Its arguments are None, integers, strings and tuples of those."""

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


@dataclass(frozen=True, init=False)
class Schedule:
    """Scheduling steps in order. It prints as the Python calls that rebuild it on `nest`."""

    steps: tuple[Step, ...]

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        given = tuple(steps) if isinstance(steps, Iterable) else (steps,)
        if not all(isinstance(step, Step) and step.name in PRIMITIVES for step in given):
            raise ScheduleError("a Schedule holds steps; take one from nest.schedule or from_json")
        object.__setattr__(self, "steps", given)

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
        return f'{{"format": "{FORMAT}", "version": {VERSION}, "steps": [{lines}\n]}}\n'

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
        match data:
            case {"format": name, "version": int(version), "steps": list(steps)} if name == FORMAT:
                if version != VERSION:
                    raise ScheduleError(
                        f"the schedule has format version {version}, and this release of tcsched "
                        f"reads version {VERSION}"
                    )
                return cls(_step(number, step) for number, step in enumerate(steps, 1))
            case {"format": name, "version": other, "steps": list()} if name == FORMAT:
                raise ScheduleError(
                    f"the version must be a whole number, not {reprlib.repr(other)}"
                )
        raise ScheduleError(
            f"the text is not a schedule: it needs format {FORMAT!r}, version, steps"
        )


def _step(number: int, data: Any) -> Step:
    def frozen(value: Any, depth: int = 0) -> Any:
        if isinstance(value, list) and depth < 3:
            return tuple(frozen(item, depth + 1) for item in value)
        if value is None or type(value) in (int, str):
            return value
        raise ScheduleError(
            f"step {number} has an argument that no primitive takes: {reprlib.repr(value)}"
        )

    match data:
        case {"primitive": str(name), "args": list(args), "options": dict(options)}:
            if name not in PRIMITIVES:
                raise ScheduleError(f"step {number} names the unknown primitive {name!r}")
            if not all(key.isidentifier() for key in options):
                raise ScheduleError(f"step {number} has an option that no primitive takes")
            return Step(name, frozen(args), tuple((k, frozen(v)) for k, v in options.items()))
    raise ScheduleError(f"step {number} needs a primitive, args and options")

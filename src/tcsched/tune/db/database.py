"""`Database`: lists, merges and exports what the tuner has stored."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcsched.errors import ArgumentError
from tcsched.loopnest.schedule import Schedule
from tcsched.support.writing import reported, write_whole
from tcsched.tune.db.identity import ProblemKey
from tcsched.tune.db.location import NO_HOME, database_path, file_name
from tcsched.tune.db.records import Best, Row, Trial, problem_from, problem_row
from tcsched.tune.db.store import VERSION, opened

_FORMAT = "tcsched.tuning"
_NESTED = ("extents", "schedule", "changed", "taken")  # JSON text in a row, and values in an export
_Contents = list[tuple[ProblemKey, Best | None, list[Trial]]]


@dataclass(frozen=True)
class Entry:
    """The best schedule known for a program on some hardware. `speedup` is over the default."""

    program: str
    hardware: str
    schedule: Schedule
    seconds: float
    speedup: float
    trials: int


class Database:
    """The tuning database that `cache=` names: the default one, or that of a path."""

    def __init__(self, cache: bool | str | os.PathLike[str] = True) -> None:
        if (path := database_path(cache)) is None:
            raise ArgumentError(
                NO_HOME if cache is True else f"Database takes True or a path, not {cache}"
            )
        self._path = path

    @property
    def path(self) -> Path:
        """The file. It need not exist yet."""
        return self._path

    def __repr__(self) -> str:
        return f"<Database {str(self.path)!r}>"

    def __str__(self) -> str:
        lines = [
            f"{entry.program}\n  on {entry.hardware}: {entry.seconds * 1e3:.4g} ms, "
            f"{entry.speedup:.2f} times the default's speed, {entry.trials} trials"
            for entry in self.entries()
        ]
        return "\n".join(lines) or f"{self.path} has no entries"

    def entries(self) -> list[Entry]:
        """One for each program, set of sizes and hardware that has been tuned, oldest first."""
        with opened(self.path) as tables:
            return [
                Entry(
                    " with ".join(filter(None, (problem.description, problem.variant))),
                    problem.hardware,
                    best.schedule,
                    best.seconds,
                    1 / best.ratio,
                    tables.count(problem),
                )
                for problem, best in tables.everything()
                if best
            ]

    def merge(self, *others: Database | str | os.PathLike[str]) -> None:
        """Adds all that other databases or exports hold. Of two schedules, the faster is kept."""
        contents = [item for other in others for item in _read(other)]
        with opened(self.path, write=True) as tables:
            for problem, best, trials in contents:
                tables.add(problem, trials, replace=False)
                if best:
                    tables.conclude(problem, best)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes everything to a new JSON file, which `merge` reads."""
        name = file_name(path, "export takes a path")
        if not name.lower().endswith(".json"):
            raise ArgumentError(f"export writes JSON, so {name!r} must end in .json")
        if os.path.lexists(name):
            raise ArgumentError(f"cannot export to {name!r}: it exists")
        problems = [
            _converted(json.loads, problem_row(problem) | (best.row() if best else {}))
            | {"trials": [_converted(json.loads, trial.row()) for trial in trials]}
            for problem, best, trials in _contents(self.path)
        ]
        lines = ",".join(f"\n{json.dumps(problem)}" for problem in problems)
        text = f'{{"format": "{_FORMAT}", "version": {VERSION}, "problems": [{lines}\n]}}\n'
        write_whole({Path(name): text.encode()})


def _converted(convert: Callable[[Any], Any], row: Row) -> Row:
    return row | {name: convert(row[name]) for name in _NESTED if name in row}


def _contents(path: Path) -> _Contents:
    with opened(path) as tables:
        return [(problem, best, tables.trials(problem)) for problem, best in tables.everything()]


def _read(source: Any) -> _Contents:
    if isinstance(source, Database):
        path, is_export = source.path, False
    else:
        given = Path(file_name(source, "merge takes a Database or a path"))
        # A name means what it does in cache=, unless it is an export or only it exists.
        is_json = given.suffix.lower() == ".json"
        is_export = is_json and os.path.isfile(given)
        path = given if is_export else Database(source).path
        if not os.path.isfile(path) and (os.path.isfile(given) or is_json):
            path, is_export = given, is_json or _starts_as_json(given)
    if not os.path.isfile(path):
        raise ArgumentError(f"there is no tuning database {str(path)!r}")
    return _imported(path) if is_export else _contents(path)


def _starts_as_json(path: Path) -> bool:
    with reported("read", path), path.open("rb") as file:
        return file.read(1) == b"{"


def _imported(path: Path) -> _Contents:
    try:
        match json.loads(path.read_bytes()):
            case {"format": name, "version": version} as data if name == _FORMAT:
                if type(version) is not int:
                    raise ValueError(f"the version must be a whole number, not {version!r}")
                if version != VERSION:  # first, since another version may have other parts
                    raise ValueError(f"it has version {version}, and this release reads {VERSION}")
                if isinstance(rows := data.get("problems"), list):
                    return [_problem(row) for row in rows]
        raise ValueError(f"it needs format {_FORMAT!r}, version and problems")
    except (OSError, ValueError, RecursionError) as error:
        raise ArgumentError(f"cannot read the export {str(path)!r}: {error}") from None


def _problem(row: Any) -> tuple[ProblemKey, Best | None, list[Trial]]:
    match row:
        case {"trials": list(trials)} if all(isinstance(trial, dict) for trial in trials):
            row, *trials = (_converted(json.dumps, each) for each in (row, *trials))
            best = Best.of(row) if "schedule" in row else None
            return problem_from(row), best, [*map(Trial.of, trials)]
    raise ValueError("each problem needs a list of trials")

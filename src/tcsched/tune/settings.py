"""The keyword arguments of `autotune`, checked."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from tcsched.errors import ArgumentError, suggestion, warn_user
from tcsched.tune.db.location import NO_HOME, database_path, file_name

STRATEGIES = ("evolution", "random", "exhaustive")
_DEFAULT_BUDGET = 30.0
_MOST = 1 << 31
_RANGES = {
    "generations": (1, _MOST),
    "pop_size": (1, 4096),
    "seed": (0, 1 << 64),
    "threads": (1, _MOST),
    "number_elites": (1, _MOST),
    "crossover_rate": (0, 100),
    "mutation_rate": (0, 100),
    "tuner_min_launch_total_threads": (0, _MOST),  # Tensor Comprehensions' own, with no effect
}
_PICTURES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class TuningSettings:
    budget: float = math.inf
    generations: int | None = None
    pop_size: int | None = None
    strategy: str = "evolution"
    seed: int = 0
    cache: Path | None = None
    progress: bool = True
    plot: Path | None = None
    cluster: Any = None
    threads: int | None = None
    gpus: tuple[int, ...] = ()
    number_elites: int = 8
    crossover_rate: int = 25
    mutation_rate: int = 35


def checked(settings: Mapping[str, Any]) -> TuningSettings:
    names = [field.name for field in fields(TuningSettings)]
    for name in settings:
        if name not in names and name not in _RANGES:
            hint = suggestion(name, [*names, "target", "arrays", "schedule"])
            raise ArgumentError(f"autotune has no setting {name!r}{hint}")
    given = {name: value for name, value in settings.items() if value is not None}
    for name in _RANGES.keys() & given.keys():
        given[name] = _whole(name, given[name], *_RANGES[name])
    if "budget" in given or "generations" not in given:
        given["budget"] = _budget(given.get("budget", _DEFAULT_BUDGET))
    strategy = given.get("strategy", STRATEGIES[0])
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        known, hint = ", ".join(map(repr, STRATEGIES)), suggestion(str(strategy), STRATEGIES)
        raise ArgumentError(f"strategy= is one of {known}, not {strategy!r}{hint}")
    if not isinstance(given.get("progress", True), bool):
        raise ArgumentError(f"progress= takes True or False, not {given['progress']!r}")
    given["cache"] = database_path(settings.get("cache", True))
    if given["cache"] is None and settings.get("cache", True) is True:
        warn_user(f"tuning goes on unsaved: {NO_HOME}", RuntimeWarning)
    if "plot" in given:
        given["plot"] = _plot(given["plot"])
    if "gpus" in given:
        given["gpus"] = _gpus(given["gpus"])
    return TuningSettings(**{name: value for name, value in given.items() if name in names})


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        span = f"from {least} up" if most >= _MOST else f"from {least} to {most}"
        raise ArgumentError(f"{name}= takes a whole number {span}, not {value!r}")
    return int(value)


def _budget(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value <= 0 or value != value:
        raise ArgumentError(f"budget= takes a number of seconds above 0, not {value!r}")
    return float(value) if value < _MOST else math.inf


def _plot(value: Any) -> Path:
    """Checked now, so that a mistake does not cost the whole run."""
    path = Path(file_name(value, "plot= takes a path"))
    if path.suffix.lower() not in _PICTURES:
        raise ArgumentError(f"plot= must end in one of {', '.join(_PICTURES)}, not {path.name!r}")
    if os.path.isdir(path) or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise ArgumentError(f"plot= cannot be written to {str(path)!r}")
    if find_spec("matplotlib") is None:
        raise ArgumentError("plot= needs matplotlib; run: pip install matplotlib")
    return path


def _gpus(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        parts = [part.strip() for part in value.split(",")]
        value = [int(part) if part.isdecimal() and len(part) < 5 else part for part in parts]
    numbers = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(_whole("gpus", number, 0, _MOST) for number in numbers))

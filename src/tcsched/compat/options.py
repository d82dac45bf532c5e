"""`Options`, the named starting points in the schedule space, and what `options=` may be."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tcsched.errors import ArgumentError, suggestion, warn_user
from tcsched.loopnest.schedule import Schedule

# The answer to each kind of decision that a preset takes away from the cost model.
ANSWERS: dict[str, dict[str, Hashable]] = {
    "naive": {},
    "single_thread": {},
    "pointwise": {"fuse": True, "pack": False},
    "mlp": {"pack": True},
    "conv": {"parts": 1},
    "group_conv": {"parts": 1, "fuse": False},
}


def _ignored(name: str) -> Callable[..., Options]:
    def method(self: Options, *values: Any) -> Options:
        warn_user(
            f"Options.{name}() has no effect; to choose the loops, pass a Schedule as options="
        )
        return self

    method.__name__, method.__qualname__ = name, f"Options.{name}"
    method.__doc__ = "Warns that it has no effect, and returns the options, so that calls chain."
    return method


@dataclass(frozen=True)
class Options:
    """A preset of Tensor Comprehensions, for `options=`. Each is valid for every program.

    They are "naive", "single_thread", "pointwise", "mlp", "conv" and "group_conv".
    """

    preset: str = "naive"

    # These address the loops that another scheduler makes, so they have no meaning for ours.
    tile = _ignored("tile")
    unroll = _ignored("unroll")
    mapToBlocks = _ignored("mapToBlocks")
    mapToThreads = _ignored("mapToThreads")
    useSharedMemory = _ignored("useSharedMemory")
    usePrivateMemory = _ignored("usePrivateMemory")
    maxSharedMemory = _ignored("maxSharedMemory")
    unrollCopyShared = _ignored("unrollCopyShared")
    tileImperfectlyNested = _ignored("tileImperfectlyNested")
    matchLibraryCalls = _ignored("matchLibraryCalls")
    fixParametersBeforeScheduling = _ignored("fixParametersBeforeScheduling")
    scheduleFusionStrategy = _ignored("scheduleFusionStrategy")
    outerScheduleFusionStrategy = _ignored("outerScheduleFusionStrategy")
    intraTileScheduleFusionStrategy = _ignored("intraTileScheduleFusionStrategy")

    def __post_init__(self) -> None:
        if not isinstance(self.preset, str) or self.preset not in ANSWERS:
            hint = suggestion(self.preset, ANSWERS) if isinstance(self.preset, str) else ""
            known = ", ".join(map(repr, ANSWERS))
            raise ArgumentError(f"{self.preset!r} is not a preset; they are {known}{hint}")

    def __repr__(self) -> str:
        return f"Options({self.preset!r})"


SINGLE_THREAD = Options("single_thread")
Choice = Schedule | Options | None


def chosen(schedule: Any, options: Any, side: int = 0) -> Choice:
    """What `schedule=` and `options=` ask for. Of a [forward, backward] pair, `side` picks one."""
    if schedule is not None and options is not None:
        raise ArgumentError("give schedule= or options=, not both")
    given = options if schedule is None else schedule
    pair = given if isinstance(given, list | tuple) and len(given) == 2 else [given, given]
    if schedule is None:
        pair = [Options(item) if isinstance(item, str) else item for item in pair]
    for item in pair:
        if not isinstance(item, Choice):
            takes = "options= takes an Options or" if schedule is None else "schedule= takes"
            hint = "; pass its .schedule" if hasattr(type(item), "schedule") else ""
            raise ArgumentError(f"{takes} a Schedule, not {type(item).__name__}{hint}")
    choice: Choice = pair[side]
    return choice


def is_open(choice: Choice) -> bool:
    """Whether a tuned schedule comes before what the caller asked for."""
    return not isinstance(choice, Schedule) and choice != SINGLE_THREAD

"""The tuner's front door. It imports the rest only when it is called."""

from __future__ import annotations

import time
from typing import Any

from tcsched.errors import ArgumentError
from tcsched.loopnest.nest import LoopNest, state_of
from tcsched.loopnest.schedule import Schedule


def tune(
    nest: LoopNest, *, target: str, arrays: Any, schedule: Schedule | None, **settings: Any
) -> tuple[Schedule, bool]:
    """The fastest schedule that a run finds, and whether Ctrl-C ended the run."""
    start = time.monotonic()
    from tcsched.tune.launch import launch
    from tcsched.tune.settings import checked

    if not isinstance(nest, LoopNest):
        raise ArgumentError(f"autotune takes a LoopNest, not {type(nest).__name__}")
    if not isinstance(schedule, Schedule | None):
        raise ArgumentError(f"schedule= takes a Schedule, not {type(schedule).__name__}")
    return launch(state_of(nest), target, arrays, schedule, checked(settings), start)

"""Times contenders in turns, so that a noisy machine treats them alike."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from tcsched.support.timing import Timed, samples

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 2, 7, 2.5
_TURN_SECONDS, _BATCH_SECONDS = 0.04, 1e-3
# The system may count a running thread's time only at each tick of its clock.
_TICK_SECONDS, _MOST_TICKS = 0.012, 40


def race(calls: Mapping[str, Timed], wait: Timed | None = None) -> dict[str, float]:
    """The least seconds of each call. `wait` waits for a device to finish.

    Each must have been called before, since a first call may compile or allocate.
    """
    best = dict.fromkeys(calls, math.inf)
    end = time.perf_counter() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > end:
            break
        for name, call in calls.items():
            settle()
            turn = samples(call, _TURN_SECONDS, batch_seconds=_BATCH_SECONDS, wait=wait)
            best[name] = min(best[name], *turn)
    return best


def settle() -> None:
    """Waits for this process to go idle. OpenBLAS's and OpenMP's threads spin after a call."""
    for _ in range(_MOST_TICKS):
        before = time.process_time()
        time.sleep(_TICK_SECONDS)
        if time.process_time() - before < _TICK_SECONDS / 10:
            return

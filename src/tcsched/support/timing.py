"""The timing loop. It gives samples, and each caller chooses its statistic."""

from __future__ import annotations

import time
from collections.abc import Callable

Timed = Callable[[], object]


def samples(
    call: Timed,
    seconds: float = 0.0,
    *,
    at_least: int = 1,
    batch_seconds: float = 0.0,
    wait: Timed | None = None,
) -> list[float]:
    """Samples of the seconds that `call` takes: `at_least` that many, and all that fit `seconds`.

    A sample is one call. With `batch_seconds` it is the mean of a batch, whose size doubles until
    it lasts that long, which hides the cost of the clock and of `wait`. If `call` only queues work
    on a device, `wait` must wait for that work. Nothing is warmed up.
    """
    found: list[float] = []
    clock, batch = time.perf_counter, range(1)
    if wait:
        wait()
    end = clock() + seconds
    while (start := clock()) < end or len(found) < at_least:
        for _ in batch:
            call()
        if wait:
            wait()
        elapsed = clock() - start
        found.append(elapsed / len(batch))
        if elapsed < batch_seconds:
            batch = range(2 * len(batch))
    return found

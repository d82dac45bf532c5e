"""Racing: the finalists and the default are timed in rounds, and the slowest drop out."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

_LEAST_ROUNDS = 3
_CLEAR_WIN = 2 / 3  # of the rounds
_FEW_ROUNDS, _WIDE_MARGIN = 5, 0.95  # an equal can win fewer rounds than these by luck alone
_AT_BEST = 1.03  # the noise in a ratio of two least times


@dataclass
class RaceTimes:
    """An entrant's seconds in each of its rounds, and the default's in the same."""

    own: list[float] = field(default_factory=list)
    default: list[float] = field(default_factory=list)

    @property
    def ratios(self) -> list[float]:
        return [own / default for own, default in zip(self.own, self.default, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def is_win(self) -> bool:
        # While other work holds a core, a schedule with fewer threads wins most rounds. The
        # quietest moments show that it would lose on a free machine.
        if min(self.own) > _AT_BEST * min(self.default):
            return False
        if (count := len(self.own)) < _FEW_ROUNDS:
            return max(self.ratios) < _WIDE_MARGIN
        # A sign test: two standard deviations above the wins of an equal.
        needed = max(_CLEAR_WIN * count, count / 2 + math.sqrt(count))
        return sum(ratio < 1 for ratio in self.ratios) >= needed


def rounds(
    sample: Callable[[int | None], float], count: int, seconds: float, deadline: float
) -> list[RaceTimes]:
    """Times the entrants and the default, which is None, round by round.

    All take turns to go first. The slowest drop out, down to two by half time.
    """
    records = [RaceTimes() for _ in range(count)]
    order: list[int | None] = [None, *range(count)]
    start = time.monotonic()
    end = min(start + seconds, deadline)
    for number in itertools.count(1):
        before, times = time.monotonic(), {n: sample(n) for n in order}
        running = [n for n in order if n is not None]
        for n in running:
            records[n].own.append(times[n])
            records[n].default.append(times[None])
        now = time.monotonic()
        if 2 * now - before > (end if number >= _LEAST_ROUNDS else deadline):
            break
        is_crowded = number >= _LEAST_ROUNDS and len(running) > max(
            2, (1 - 1.5 * (now - start) / (end - start)) * count + 1
        )
        if is_crowded:
            order.remove(max(running, key=lambda n: records[n].ratio))
        order = order[1:] + order[:1]
    return records


def winners(records: Sequence[RaceTimes]) -> Iterator[int]:
    """Those that clearly beat the default, the best first."""
    longest_loss = 0
    for n, record in sorted(enumerate(records), key=lambda x: (-len(x[1].own), x[1].ratio)):
        # One that dropped out was slower than those that stayed, however good its few rounds look.
        if len(record.own) < longest_loss:
            return
        if record.is_win:
            yield n
        else:
            longest_loss = len(record.own)

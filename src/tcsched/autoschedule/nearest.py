"""Answers a space's decisions with wanted values, which need not be among the options."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping

from tcsched.autoschedule.builder import Decisions, T

Choices = dict[str, Hashable]

FROM_SEED = "seed "  # starts the name of each decision that varies a user's schedule
_UNLIKE = 4.0  # as far apart as numbers that differ by a factor of 16


def distance(a: Hashable, b: Hashable) -> float:
    """How unlike two values of a decision are. Numbers go by ratio, and tuples item by item."""
    if a == b:
        return 0.0
    if type(a) is int and type(b) is int:
        return abs(math.log2(max(a, 0.5) / max(b, 0.5)))
    if isinstance(a, tuple) and isinstance(b, tuple):
        # From the end, where the innermost loops are.
        pairs = zip(reversed(a), reversed(b), strict=False)
        return sum(distance(x, y) for x, y in pairs) + _UNLIKE * abs(len(a) - len(b))
    return _UNLIKE


def is_from_seed(changed: Choices) -> bool:
    return any(name.startswith(FROM_SEED) for name in changed)


class NearestDecisions(Decisions):
    """Takes the option nearest to each wanted value, and the cost model's pick where none is near.

    `changed` has the answers that are not the cost model's. They alone name the same point.
    """

    def __init__(self, wanted: Mapping[str, Hashable]) -> None:
        super().__init__()
        self._wanted = wanted
        self.changed: Choices = {}

    def pick(self, name: str, options: Iterable[T], preferred: T) -> T:
        known = tuple(dict.fromkeys([preferred, *options]))
        wanted = self._wanted.get(name, preferred)
        chosen = min(known, key=lambda option: distance(option, wanted))
        if type(wanted) is not int and distance(chosen, wanted) >= _UNLIKE:
            chosen = preferred
        self.options[name], self.taken[name] = known, chosen
        if chosen != preferred:
            self.changed[name] = chosen
        return chosen

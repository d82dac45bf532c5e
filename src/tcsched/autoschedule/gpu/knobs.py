"""Finds a cheap point among a kernel's settings, and turns each setting into a decision."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, product

from tcsched.autoschedule.builder import Decisions
from tcsched.autoschedule.descent import coordinate_descent

Point = dict[str, int]

_STARTS = 4  # seeds, the cheapest, from which to descend
_SENSIBLE = 4  # an option is offered if the model finds it at most this many times slower


class Knobs:
    """Each knob's `options` are in order. A point whose cost is infinite cannot be built.

    `coupled` names knobs that may have to move two at a time to get anywhere.
    """

    def __init__(
        self,
        options: Mapping[str, Sequence[int]],
        cost: Callable[[Point], float],
        seeds: Iterable[Point],
        coupled: Sequence[str] = (),
    ) -> None:
        self.options, self._cost, self._coupled = options, cost, coupled
        self._costs: dict[tuple[int, ...], float] = {}
        unlike = {tuple(point.values()): point for point in map(self._nearest, seeds)}
        starts = sorted(unlike.values(), key=self.cost)[:_STARTS]
        free = list(options)
        self.best = min((self._descend(start, free, ()) for start in starts), key=self.cost)
        self.best = self._descend(self.best, free, coupled)

    def cost(self, point: Point) -> float:
        key = tuple(point.values())
        if key not in self._costs:
            self._costs[key] = self._cost(point)
        return self._costs[key]

    def fix(self, knob: str, value: int) -> None:
        """Leaves a knob no other option."""
        self.options = {**self.options, knob: [value]}
        if self.best[knob] != value:
            self.best = self._descend(self.best | {knob: value}, list(self.options), self._coupled)

    def choose(self, decisions: Decisions, stage: str) -> Point:
        """Asks about the knobs in turn. If an answer is not the pick, the rest are picked again."""
        point, free = self.best, list(self.options)
        while free:
            knob = free.pop(0)
            if len(self.options[knob]) > 1:
                limit = _SENSIBLE * self.cost(point)
                moves = {x: self._moved(point, knob, x, free, limit) for x in self.options[knob]}
                offered = [x for x, moved in moves.items() if self.cost(moved) <= limit]
                value = decisions.pick(f"{stage}.{knob}", offered, point[knob])
                if value != point[knob]:
                    point = self._descend(moves[value], free, ())
        return point

    def _moved(
        self, point: Point, knob: str, value: int, free: Sequence[str], limit: float
    ) -> Point:
        """The point with one knob turned, and if that alone is too costly, a free one too."""
        moved = point | {knob: value}
        if self.cost(moved) <= limit or not point[knob] / 4 <= value <= point[knob] * 4:
            return moved
        others = (other for other in self._coupled if other in free)
        fixes = (moved | {other: x} for other in others for x in self._doubled(point, other))
        return min(fixes, key=self.cost, default=moved)

    def _doubled(self, point: Point, knob: str) -> list[int]:
        return [x for x in self.options[knob] if point[knob] in (2 * x, x / 2)]

    def _nearest(self, wanted: Point) -> Point:
        return {
            knob: min(values, key=lambda x: abs(math.log((x + 0.1) / (wanted.get(knob, 0) + 0.1))))
            for knob, values in self.options.items()
        }

    def _near(self, knob: str, point: Point) -> list[Point]:
        values = self.options[knob]
        at = values.index(point[knob])
        return [point | {knob: x} for x in (*values[max(at - 2, 0) : at], *values[at + 1 : at + 3])]

    def _pairs(self, knobs: Sequence[str], point: Point) -> Iterator[Point]:
        for a, b in combinations(knobs, 2):
            for x, y in product(self._doubled(point, a), self._doubled(point, b)):
                if (x > point[a]) != (y > point[b]) or "parts" in (a, b):
                    yield point | {a: x, b: y}

    def _descend(self, point: Point, free: Sequence[str], coupled: Sequence[str]) -> Point:
        singles = [partial(self._near, knob) for knob in free]
        pairs = partial(self._pairs, [knob for knob in coupled if knob in free])
        return coordinate_descent(point, self.cost, singles, escape=pairs, ratio=0.995)

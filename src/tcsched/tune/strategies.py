"""The ways of choosing which points of a space to measure next."""

from __future__ import annotations

import math
import random
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping
from importlib import import_module

from tcsched.autoschedule.nearest import Choices, distance
from tcsched.support.memo import bounded_cache
from tcsched.tune import ranking
from tcsched.tune.db.records import Trial
from tcsched.tune.measure.jobs import Result
from tcsched.tune.ranking import Point
from tcsched.tune.settings import TuningSettings

_POOL = 40  # children that the model ranks for each one that is measured
_MOST_CHILDREN = 1500
_LEAST_TRIALS = 12  # that the model learns from
_LEAST_BUDGET = 6.0
_EXPLORED = 0.2  # the share of a generation that is chosen for being new, not by the model
_NOVELTY = 0.06  # the predicted speed that is given up for an answer that was never tried
_LEAST_WEIGHT = 0.03  # for a statement with next to no work, against the largest one
_MAX_STALE_GENERATIONS = 4


class Strategy:
    """Knows what has been tried. `propose` gives nothing once the space is used up.

    `work` has the number of points of each statement.
    """

    def __init__(self, settings: TuningSettings, work: Mapping[str, int]) -> None:
        self.settings, self.rng = settings, random.Random(settings.seed)
        most = max([1, *work.values()])
        self._weights = {name: max((n / most) ** 0.5, _LEAST_WEIGHT) for name, n in work.items()}
        self.trials: dict[str, Trial] = {}
        self._options: dict[str, Mapping[str, tuple[Hashable, ...]]] = {}  # by trial
        self._all_options: dict[
            str, dict[Hashable, None]
        ] = {}  # the options of each decision so far
        self._proposed: set[frozenset[tuple[str, Hashable]]] = set()
        self._stale_generations = 0

    def prepare(self, size: int) -> None:
        """Does what is slow and can be done early, for generations of `size`."""

    def resume(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self.trials[trial.steps] = trial
            self.is_new(trial.changed)

    def observe(self, result: Result) -> None:
        for name, options in result.options.items():
            self._all_options.setdefault(name, {}).update(dict.fromkeys(options))
        self._options.setdefault(result.steps, result.options)
        self.is_new(result.changed)
        if result.timing:
            self.trials[result.steps], self._stale_generations = result.trial(), 0

    def is_new(self, wanted: Choices) -> bool:
        """True once for each point."""
        key = frozenset(wanted.items())
        is_new = key not in self._proposed
        self._proposed.add(key)
        return is_new

    def propose(self, count: int) -> list[Choices]:
        # Different answers can give the same steps, so a used-up space yields only repeats.
        self._stale_generations += 1
        return (
            self._propose(count)
            if self._all_options and self._stale_generations <= _MAX_STALE_GENERATIONS
            else []
        )

    def _propose(self, count: int) -> list[Choices]:
        raise NotImplementedError


class Random(Strategy):
    """Draws every answer evenly from the options that its decision has been seen to have."""

    def _propose(self, count: int) -> list[Choices]:
        found: list[Choices] = []
        for _ in range(_POOL * count):
            wanted = {name: self.rng.choice(list(seen)) for name, seen in self._all_options.items()}
            if len(found) < count and self.is_new(wanted):
                found.append(wanted)
        return found


class Exhaustive(Strategy):
    """Visits each point once, those with the fewest departures from the default first."""

    def __init__(self, settings: TuningSettings, work: Mapping[str, int]) -> None:
        super().__init__(settings, work)
        self._queue: deque[Choices] = deque()
        self._expanded: set[frozenset[tuple[str, Hashable]]] = set()

    def observe(self, result: Result) -> None:
        super().observe(result)
        if (key := frozenset(result.changed.items())) in self._expanded:
            return
        self._expanded.add(key)
        # A decision's options depend only on the answers before it, so only later ones are varied.
        names = list(result.options)
        last = max((n for n, name in enumerate(names) if name in result.changed), default=-1)
        for name in names[last + 1 :]:
            self._queue += [result.changed | {name: other} for other in result.options[name][1:]]

    def propose(self, count: int) -> list[Choices]:
        return [self._queue.popleft() for _ in range(min(count, len(self._queue)))]


class Evolution(Strategy):
    """Breeds many children of the fastest points, and measures those that the model favours."""

    _learns = False

    def prepare(self, size: int) -> None:
        """A run that is too short to gain from the model does without it."""
        before_last = ((self.settings.generations or math.inf) - 1) * size + len(self.trials)
        if self.settings.budget >= _LEAST_BUDGET and before_last + 1 >= _LEAST_TRIALS:
            import_module("sklearn.ensemble")
            self._learns = True

    def _propose(self, count: int) -> list[Choices]:
        ranked = sorted(self.trials.values(), key=lambda trial: trial.ratio)
        ranked = [trial for trial in ranked if trial.ratio < math.inf]
        children = self._children(ranked[: self.settings.number_elites], count)
        if len(children) < count:  # all that is near the best is known
            children |= self._children(ranked, count)
        points = list(children.values())
        if self._learns and len(self.trials) >= _LEAST_TRIALS and len(points) > count:
            trials = list(self.trials.values())
            scores = list(ranking.speeds(trials, points, self.rng.getrandbits(31)))
        else:
            scores = [-0.1 * len(changed) for changed, _ in points]
        return self._selected(points, scores, count)

    def _children(self, parents: list[Trial], count: int) -> dict[Hashable, Point]:
        rng, found = self.rng, dict[Hashable, Point]()
        weights = [1 / (rank + 2) for rank in range(len(parents))]
        for _ in range(min(_POOL * count, _MOST_CHILDREN + count)):
            parent, other = rng.choices(parents, weights, k=2)
            changed, taken = dict(parent.changed), dict(parent.taken)
            crossed = other is not parent and rng.random() < self.settings.crossover_rate / 100
            if crossed:
                self._cross(changed, taken, other)
            for _ in range(int(not crossed) + self._extra_mutations()):
                self._mutate(changed, taken, self._options.get(parent.steps) or self._all_options)
            if (key := frozenset(changed.items())) not in self._proposed:
                found[key] = changed, taken
        return found

    def _weight(self, name: str) -> float:
        return self._weights.get(_statement_of(name), 1.0)

    def _extra_mutations(self) -> int:
        chance = self.settings.mutation_rate / 100
        return next((n for n in range(4) if self.rng.random() >= chance), 4)

    def _cross(self, changed: Choices, taken: Choices, other: Trial) -> None:
        """Takes whole statements from `other` if there are several, or else single answers."""
        names = list(dict.fromkeys([*changed, *other.changed]))
        statements = dict.fromkeys(map(_statement_of, names))
        by_statement = {statement: self.rng.random() < 0.5 for statement in statements}
        for name in names:
            if (
                by_statement[_statement_of(name)]
                if len(statements) > 1
                else self.rng.random() < 0.5
            ):
                changed.pop(name, None)
                changed |= {name: other.changed[name]} if name in other.changed else {}
                taken |= {name: other.taken[name]} if name in other.taken else {}

    def _mutate(
        self, changed: Choices, taken: Choices, options: Mapping[str, Iterable[Hashable]]
    ) -> None:
        rng = self.rng
        moves = {name: _moves(tuple(seen), taken.get(name)) for name, seen in options.items()}
        if not (names := [name for name in moves if moves[name][0]]):
            return
        weights = [math.log2(1 + len(moves[name][0])) * self._weight(name) for name in names]
        (name,) = rng.choices(names, weights)
        (value,) = rng.choices(*moves[name])
        if rng.random() < (0.15 if isinstance(value, int) else 0.5):
            # The statement's later answers suited the old one, so let the space choose them anew.
            for later in list(options)[list(options).index(name) :]:
                if _statement_of(later) == _statement_of(name):
                    changed.pop(later, None)
        changed[name] = taken[name] = value

    def _selected(self, points: list[Point], scores: list[float], count: int) -> list[Choices]:
        """The best, one by one, with a bonus for answers and decisions that are little tried."""
        tried: Counter[Hashable] = Counter()
        for trial in self.trials.values():
            tried.update([*trial.changed, *trial.taken.items()])

        importance = {name: self._weight(name) for changed, _ in points for name in changed}

        def novelty(changed: Choices) -> float:
            uses = (
                importance[name] * (0.5 ** tried[name, value] + 0.5 / (1 + tried[name]))
                for name, value in changed.items()
            )
            return max(uses, default=0.0)

        left, found = list(range(len(points))), list[Choices]()
        while left and len(found) < count:
            weight = _NOVELTY * (8 if self.rng.random() < _EXPLORED else 1)
            best = max(left, key=lambda n: scores[n] + weight * novelty(points[n][0]))
            left.remove(best)
            changed = points[best][0]
            self.is_new(changed)
            found.append(changed)
            tried.update([*changed, *changed.items()])
        return found


@bounded_cache(1 << 12)
def _moves(options: tuple[Hashable, ...], now: Hashable) -> tuple[list[Hashable], list[float]]:
    """The other options, and a weight for each that favours the near ones."""
    others = [option for option in options if option != now]
    return others, [1 / (0.5 + distance(option, now)) for option in others]


def _statement_of(name: str) -> str:
    """The statement that a decision is about."""
    return name.partition(".")[0]


def strategy_for(settings: TuningSettings, work: Mapping[str, int]) -> Strategy:
    kinds = {"evolution": Evolution, "random": Random, "exhaustive": Exhaustive}
    return kinds[settings.strategy](settings, work)

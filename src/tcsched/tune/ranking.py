"""The learned cost model: gradient-boosted trees that rank points before they are compiled."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from tcsched.autoschedule.nearest import Choices
from tcsched.runtime.arrays.arguments import Array
from tcsched.support.memo import bounded_cache
from tcsched.tune.db.records import Trial

_MOST_TRIALS = 1000

Point = tuple[Choices, Choices]  # the answers that depart from the default, and all of them


def speeds(trials: Sequence[Trial], points: Sequence[Point], seed: int) -> Array:
    """Each point's predicted speed, as a share of that of the fastest trial."""
    from sklearn.ensemble import GradientBoostingRegressor
    from sklearn.feature_extraction import DictVectorizer

    trials = trials[-_MOST_TRIALS:]
    rows = [_features(trial.changed, trial.taken) for trial in trials]
    encoder = DictVectorizer(dtype=np.float32, sparse=False, sort=False)
    least = min(trial.ratio for trial in trials)
    measured = np.array([least / trial.ratio for trial in trials])
    model = GradientBoostingRegressor(
        n_estimators=60,
        learning_rate=0.12,
        max_depth=4,
        subsample=0.8,
        max_features=0.4,
        random_state=seed,
    )
    # Only the order of the fast ones matters.
    model.fit(encoder.fit_transform(rows), measured**2, sample_weight=0.2 + measured)
    predicted: Array = model.predict(encoder.transform([_features(*point) for point in points]))
    return np.sqrt(np.maximum(predicted, 0))


def _features(changed: Choices, taken: Choices) -> dict[str, float]:
    found = {"changes": float(len(changed))}
    for name, value in taken.items():
        features = _encoded(name, value)
        found.update(features)
        if name in changed:
            found.update((f"changed {key}", number) for key, number in features)
    return {name: number + 1 for name, number in found.items()}  # 0 is for a missing feature


@bounded_cache(1 << 14, typed=True)
def _encoded(name: str, value: Hashable) -> tuple[tuple[str, float], ...]:
    if isinstance(value, int):
        return ((name, _scaled(value)),)
    found = [(f"{name}={value!r}", 1.0)]
    if isinstance(value, tuple):
        # A name goes by its distance from the end, and a number by the name before it.
        items, label = list(_flat(value)), ""
        for position, item in enumerate(items):
            if isinstance(item, int):
                found.append((f"{name}:{label or len(items) - position}", _scaled(item)))
                label = ""
            else:
                label = str(item)
                found.append((f"{name}@{label}", float(len(items) - position)))
        found.append((f"{name} product", sum(_scaled(x) for x in items if isinstance(x, int))))
    return tuple(found)


def _scaled(number: int) -> float:
    return math.log2(max(number, 0) + 1)


def _flat(value: Hashable) -> Iterator[Hashable]:
    if isinstance(value, tuple):
        for item in value:
            yield from _flat(item)
    else:
        yield value

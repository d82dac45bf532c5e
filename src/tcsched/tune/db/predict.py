"""Predicts good decisions at sizes that were never run, from the trials at other sizes.

A Gaussian process models the logarithm of a trial's time over the default's. Two trials are alike
as far as their sizes are near and they depart from the default in the same ways. Far from all data
it predicts no gain, and so the default schedule stays.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from tcsched.autoschedule.nearest import Choices, distance, is_from_seed
from tcsched.runtime.arrays.arguments import Array
from tcsched.tune.db.records import Trial
from tcsched.tune.db.store import Tables

_NEIGHBOURS, _TRIALS, _WINNERS = 8, 48, 4  # sizes consulted, and of each its trials and proposals
_MOST = 400  # trials that are read for a size
_LENGTH_SCALE = 2.0  # doublings of an extent over which trials stay correlated
_EFFECT, _NOISE = 0.08, 0.04  # typical for one decision, and for one timing
_WORST = 0.3  # how much slower a bad trial is does not matter
_CAUTION = 0.35  # standard deviations that count against a proposal


def predictions(
    tables: Tables, family: str, hardware: str, extents: Sequence[int]
) -> list[Choices]:
    """Decisions to change, the most promising first. The default schedule, {}, is among them."""
    here = _log_extents(extents)
    known = [p for p in tables.family(family, hardware) if len(p.extents) == len(extents)]
    known.sort(key=lambda problem: float(np.square(_log_extents(problem.extents) - here).sum()))
    places, sample, winners = list[Array](), list[Trial](), list[Choices]()
    for problem in known[:_NEIGHBOURS]:
        trials = [t for t in tables.trials(problem, _MOST) if t.changed and t.ratio < math.inf]
        trials = [trial for trial in trials if not is_from_seed(trial.changed)]
        winners += [trial.changed for trial in trials[:_WINNERS]]
        # An even sample, since what a decision costs shows only in the slow trials.
        sample += trials[:_WINNERS] + trials[_WINNERS :: len(trials) // _TRIALS + 1]
        places += [_log_extents(problem.extents)] * (len(sample) - len(places))
    if not sample:
        return []
    singles = [
        {name: value} for name, value in dict.fromkeys(x for w in winners for x in w.items())
    ]
    scored = _scored(sample, places, here, [{}, *winners, *singles])
    # What helps alone may help together, though no size has had that as its winner.
    helpful = [changes for score, changes in scored if score < 0 and len(changes) == 1]
    leaders = [changes for _, changes in scored[:_WINNERS]]
    if combined := [a | b for a in leaders for b in helpful[: 2 * _WINNERS] if not a.keys() & b]:
        scored += _scored(sample, places, here, combined)
    return [changes for _, changes in sorted(scored, key=lambda pair: pair[0])]


def _scored(
    trials: list[Trial], places: list[Array], here: Array, proposals: list[Choices]
) -> list[tuple[float, Choices]]:
    """Each proposal with an upper confidence bound on its log ratio at `here`, lowest first."""
    count = len(trials)
    covariance = _size_kernel(np.array(places + [here] * len(proposals)))
    covariance *= _EFFECT**2 * _decision_kernel([trial.changed for trial in trials] + proposals)
    across = covariance[:count, count:]
    weights = np.linalg.solve(covariance[:count, :count] + _NOISE**2 * np.eye(count), across)
    deviation = np.sqrt(np.maximum(covariance.diagonal()[count:] - (weights * across).sum(0), 0))
    measured = np.minimum(np.log([trial.ratio for trial in trials]), _WORST)
    scores = measured @ weights + _CAUTION * deviation
    return [(float(scores[n]), proposals[n]) for n in np.argsort(scores, kind="stable")]


def _log_extents(extents: Sequence[int]) -> Array:
    return np.array([math.log2(max(extent, 1)) for extent in extents])


def _size_kernel(places: Array) -> Array:
    distinct, which = np.unique(places, axis=0, return_inverse=True)
    squares = np.square(distinct[:, None] - distinct[None]).sum(-1)
    # Some of what is measured at a size holds there alone: it comes of how tiles divide it.
    covariance: Array = 0.7 * np.exp(-squares / (2 * _LENGTH_SCALE**2)) + 0.3 * (squares == 0)
    return covariance[np.ix_(which.ravel(), which.ravel())]


def _decision_kernel(changes: Sequence[Choices]) -> Array:
    """How many departures from the default each pair shares, with near values counting in part."""
    shared = np.zeros((len(changes), len(changes)))
    for name in {name for change in changes for name in change}:
        rows = [n for n, change in enumerate(changes) if name in change]
        numbers: dict[Hashable, int] = {}
        which = [numbers.setdefault(changes[n][name], len(numbers)) for n in rows]
        near = np.exp([[-distance(a, b) for b in numbers] for a in numbers])
        shared[np.ix_(rows, rows)] += near[np.ix_(which, which)]
    # The square lets a pair of decisions do what neither does alone.
    return shared + 0.1 * shared**2

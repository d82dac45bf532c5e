"""The strategies on made-up spaces, where the best point is known."""

import math
import statistics

import pytest

from tcsched.autoschedule.nearest import NearestDecisions
from tcsched.tune.measure.jobs import Result, Timing
from tcsched.tune.settings import TuningSettings
from tcsched.tune.strategies import strategy_for

SIZES = [2**n for n in range(10)]


def dependent(decisions):
    """Seven points: which later questions there are depends on the first answer."""
    if decisions.pick("A.fuse", (False, True), False):
        decisions.pick("A.size", (1, 2, 4), 2)
    else:
        decisions.pick("B.size", range(1, 2 + 2 * decisions.pick("B.wide", (False, True), True)), 1)
    return 1.0


def bowl(decisions):
    """Three of seven decisions matter, and the default has those wrong."""
    wrong = 0.0
    for name, start, best in (("a", 4, 32), ("b", 256, 64), ("c", 8, 2)):
        wrong += abs(math.log2(decisions.pick(f"C.{name}", SIZES, start) / best))
    wrong += 3 * (decisions.pick("C.d", SIZES, 16) > 16) + 3 * decisions.pick("C.e", (0, 1), 0)
    decisions.pick("C.f", SIZES, 16), decisions.pick("C.g", SIZES, 16)
    return 1 + 0.15 * wrong


def search(space, trials, *, learn=True, **settings):
    strategy, batch, seen = strategy_for(TuningSettings(**settings), {}), [{}], []
    if learn:
        strategy.prepare(12)
    while batch and len(seen) < trials:
        for wanted in batch:
            ratio, steps = space(decisions := NearestDecisions(wanted)), repr(decisions.taken)
            timing = None if steps in strategy.trials else Timing(ratio, ratio)
            parts = decisions.changed, decisions.taken, decisions.options
            strategy.observe(Result(steps, None, *parts, timing=timing))
            seen.append((steps, ratio))
        batch = strategy.propose(12)
    return seen


def test_exhaustive_search_visits_each_point_once():
    seen = [steps for steps, _ in search(dependent, 100, strategy="exhaustive")]
    assert len(seen) == len(set(seen)) == 7


@pytest.mark.parametrize("strategy", ["evolution", "random"])
def test_a_small_space_is_used_up(strategy):
    seen = search(dependent, 1000, strategy=strategy)
    assert len(seen) < 1000 and len(set(seen)) == 7


@pytest.mark.parametrize("strategy", ["evolution", "random"])
def test_a_seed_fixes_the_search(strategy):
    first, again, other = (search(bowl, 25, strategy=strategy, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_model_beats_random_search_with_a_third_of_the_trials():
    def result(trials, **settings):
        runs = (search(bowl, trials, seed=seed, **settings) for seed in range(4))
        return statistics.mean(min(ratio for _, ratio in seen) for seen in runs)

    learned = result(60)
    assert learned <= result(180, strategy="random") and learned < result(60, learn=False)

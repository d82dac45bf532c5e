import itertools
import random
from collections import Counter

import pytest

from tcsched.tune.measure import race
from tcsched.tune.measure.jobs import Timing
from tcsched.tune.run import wins_only_under_load
from tests.tune.tuning import product


@pytest.fixture
def clock(monkeypatch):
    """A race then takes the time that its samples report, and no real time."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(race, "time", Clock())
    return race.time


def winner(clock, seconds_of, count, seconds):
    def sample(n):
        clock.now += (taken := seconds_of(n))
        return taken

    return next(race.winners(race.rounds(sample, count, seconds, clock.now + seconds)), None)


def noisy(rng, speeds):
    """A tenth of the samples are disturbed, and take up to twice as long."""

    def seconds_of(n):
        burst = rng.uniform(1, 2) if rng.random() < 0.1 else 1
        return 0.01 * (1 if n is None else speeds[n]) * rng.lognormvariate(0, 0.08) * burst

    return seconds_of


def test_on_a_noisy_machine_slower_finalists_lose_and_a_faster_one_wins(clock):
    rng, slower = random.Random(0), [1.03, 1.05, 1.08, 1.1, 1.15, 1.2]
    assert {winner(clock, noisy(rng, slower), 6, 3) for _ in range(200)} == {None}
    mixed = [*slower[:5], 0.85]
    assert Counter(winner(clock, noisy(rng, mixed), 6, 3) for _ in range(200))[5] >= 190


def test_a_slow_start_of_the_default_does_not_crown_one_that_dropped_out(clock):
    calls = itertools.count()

    def seconds_of(n):
        if n is None:
            return 0.02 if next(calls) < 12 else 0.01
        return 0.01 * (1.05 + 0.05 * n)

    assert winner(clock, seconds_of, 6, 3) is None


def test_a_serial_schedule_does_not_win_because_a_core_was_mostly_busy(clock):
    calls = itertools.count()

    def seconds_of(n):
        return 0.018 if n == 0 else 0.01 if next(calls) % 10 == 5 else 0.022

    assert winner(clock, seconds_of, 1, 3) is None


def test_nor_does_it_win_because_a_core_was_always_busy():
    nest = product(40, 50, 60)
    serial, threaded = nest.schedule, nest.copy().parallel("C.m").schedule
    assert wins_only_under_load(serial, threaded, Timing(0.9, cores=1.1))
    assert not wins_only_under_load(serial, threaded, Timing(0.9, cores=1.95))
    assert not wins_only_under_load(serial, threaded, Timing(0.3, cores=1.1))
    assert not wins_only_under_load(threaded, threaded, Timing(0.9, cores=1.1))
    assert not wins_only_under_load(serial, serial, Timing(0.9, cores=1.0))


def test_going_first_in_a_round_is_no_handicap(clock):
    calls = itertools.count()
    assert winner(clock, lambda n: 0.012 if next(calls) % 2 == 0 else 0.01, 1, 1) is None


@pytest.mark.parametrize(
    ("ratios", "wins"),
    [([0.97, 0.96, 0.97], False), ([0.6, 0.6, 1.1], False), ([0.9] * 3, True), ([0.98] * 6, True)],
)
def test_few_rounds_need_a_wide_margin(ratios, wins):
    assert list(race.winners([race.RaceTimes(ratios, [1] * len(ratios))])) == [0] * wins

"""The timing loop, on a clock that only the timed calls move."""

from types import SimpleNamespace

import pytest

from tcsched.support import timing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("seconds", "at_least", "expected"),
    [(0, 1, [3]), (0, 3, [3, 1, 2]), (5, 1, [3, 1, 2]), (6, 1, [3, 1, 2]), (5, 4, [3, 1, 2, 5])],
)
def test_sampling_stops_when_both_time_and_count_are_reached(clock, seconds, at_least, expected):
    costs = iter([3, 1, 2, 5])

    def call():
        clock.now += next(costs)

    assert timing.samples(call, seconds, at_least=at_least) == expected


def test_batches_hide_the_cost_of_waiting_and_earlier_work_is_not_counted(clock):
    queue = [100]

    def wait():
        clock.now += 8 + sum(queue)
        queue.clear()

    found = timing.samples(lambda: queue.append(1), at_least=5, batch_seconds=16, wait=wait)
    assert found == [9, 5, 3, 2, 2]

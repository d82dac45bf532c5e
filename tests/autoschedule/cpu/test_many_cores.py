"""The default schedules, made for a machine with 64 threads, keep most of them busy."""

import math
from dataclasses import replace

import pytest

import tcsched as tc
from benchmarks.operators import OPERATORS
from benchmarks.scaling import with_ten_times_the_work
from tcsched.expr.tree import Leaf
from tcsched.loopnest.nest import state_of
from tests.autoschedule.machines import MACHINES
from tests.helpers import default_nest

MACHINE = replace(MACHINES["avx2"], threads=64, l2=512 << 10, l3=64 << 20)
# Starting and joining a thread costs about as much as this many runs of a statement.
WORTH_A_THREAD = 100_000


def runs(node):
    """How many statements a part of the tree runs."""
    return 1 if isinstance(node, Leaf) else int(node.extent) * sum(map(runs, node.body))


def longest_path(node):
    """How many of them the busiest thread runs."""
    if isinstance(node, Leaf):
        return 1
    if node.kind != "parallel":
        return int(node.extent) * sum(map(longest_path, node.body))
    tasks, inner = int(node.extent), node
    while len(inner.body) == 1 and getattr(inner.body[0], "kind", None) == "parallel":
        inner = inner.body[0]
        tasks *= int(inner.extent)
    return math.ceil(tasks / MACHINE.threads) * sum(map(runs, inner.body))


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_large_work_is_shared_among_many_threads(operator):
    op = tc.define(operator.source)
    unscheduled = op.loop_nest(*operator.shapes(*operator.sizes[-1]))
    if sum(map(runs, state_of(unscheduled).tree.body)) < MACHINE.threads * WORTH_A_THREAD:
        unscheduled = op.loop_nest(*with_ten_times_the_work(operator.name))
    body = state_of(default_nest(unscheduled, MACHINE)).tree.body
    total = sum(map(runs, body))
    useful_threads = min(MACHINE.threads, total / WORTH_A_THREAD)
    assert total / sum(map(longest_path, body)) >= 0.6 * useful_threads

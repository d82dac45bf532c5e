"""What the tuner's tests share."""

import json
from functools import cache

import numpy as np

import tcsched as tc
from tcsched.autoschedule.nearest import NearestDecisions
from tcsched.hardware.host import host
from tcsched.loopnest.nest import nest_of, state_of
from tcsched.loopnest.schedule import Origin, with_origin
from tcsched.tune.db.identity import problem_of, steps_key
from tcsched.tune.db.location import database_path
from tcsched.tune.db.lookup import look_up
from tcsched.tune.db.records import Best, Trial
from tcsched.tune.db.store import opened
from tcsched.tune.points import Space
from tcsched.tune.replay import apply_found
from tests.tune.planted import Planted

MATMUL = "def mm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"
QUICK = {"progress": False, "cache": False, "generations": 1, "pop_size": 2}


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@cache
def product(m, k, n):
    return tc.define(MATMUL).loop_nest((m, k), (k, n))


def plant(monkeypatch, folder, *faults, slow_default=False):
    target = Planted(folder=folder, faults=faults, slow_default=slow_default)
    monkeypatch.setattr("tcsched.tune.search.tuning_target", lambda *_: target)
    return target


def problem(nest, hardware=None):
    return problem_of(
        state_of(nest).program, hardware or host(), {}, tc.Schedule(), simulated=False
    )


def tuned(nest, wanted, ratio=0.5, hardware=None):
    """What a run would have stored, had the point `wanted` won with that ratio."""
    key, decisions = problem(nest, hardware), NearestDecisions(wanted)
    steps = Space()(state_of(nest), hardware or host(), decisions).schedule
    # What the default is depends on the host, and a test must not take it for a tuned schedule.
    assert (
        not wanted
        or steps != Space()(state_of(nest), hardware or host(), NearestDecisions({})).schedule
    )
    schedule = with_origin(steps, Origin(key.program, key.family, tuple(decisions.changed.items())))
    trial = Trial(steps_key(steps), decisions.changed, decisions.taken, ratio)
    return key, Best(schedule, 1e-3 * ratio, ratio), trial


def store(cache, nest, wanted, ratio=0.5, hardware=None):
    key, best, trial = tuned(nest, wanted, ratio, hardware)
    with opened(database_path(cache), write=True) as tables:
        tables.add(key, [trial])
        tables.conclude(key, best)
    return best.schedule


def best_nest(nest, hardware, cache):
    """The nest as a call would schedule it from the database, or None."""
    state = state_of(nest)
    found = apply_found(state, hardware, look_up(state.program, hardware, cache))
    return found and nest_of(found)


def stored_trials(cache, folder):
    tc.Database(cache).export(path := folder / f"export{len(list(folder.iterdir()))}.json")
    return [
        trial for entry in json.loads(path.read_text())["problems"] for trial in entry["trials"]
    ]

"""Every release must read the files in formats/, and find and replay each record in them.

If a change to the compiler fails these tests, it would orphan users' records. Mend the change, or
have tune/db/identity.py give the old keys; never write the files again.
"""

import json
import shutil
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tcsched as tc
from tcsched.autoschedule.nearest import NearestDecisions
from tcsched.cli.schedules import _read
from tcsched.loopnest.nest import nest_of, state_of
from tcsched.loopnest.schedule import origin_of
from tcsched.tune.db.identity import problem_of, steps_key
from tcsched.tune.db.store import opened
from tcsched.tune.replay import apply_given
from tests.helpers import nest_for
from tests.tune.db.pinned import CPU, GPU, ON_GPU, PROGRAMS, SIZES
from tests.tune.tuning import best_nest, product, random

FORMATS = Path(__file__).with_name("formats")
RECORDS = [(name, CPU) for name in PROGRAMS] + [(name, GPU) for name in ON_GPU]


@pytest.fixture
def database(tmp_path):
    return tc.Database(shutil.copy(FORMATS / "tuning.cuda", tmp_path))


@cache
def exported():
    return json.loads((FORMATS / "tuning.json").read_text())


def test_the_database_and_the_export_are_read_whole_and_agree(database, tmp_path):
    (merged := tc.Database(tmp_path / "merged")).merge(FORMATS / "tuning.json")
    assert merged.entries() == database.entries() and len(merged.entries()) == len(RECORDS) + 1
    for number, each in enumerate([database, merged]):
        each.export(path := tmp_path / f"{number}.json")
        assert json.loads(path.read_text()) == exported()
    assert database.path.read_bytes() == (FORMATS / "tuning.cuda").read_bytes()
    database.merge(merged)  # the old file takes writes too
    assert database.entries() == merged.entries()


@pytest.mark.parametrize("number", range(len(RECORDS)), ids=[name for name, _ in RECORDS])
def test_each_record_is_found_and_replays(number, database):
    (name, hardware), row = RECORDS[number], exported()["problems"][number]
    make, inputs, truth = PROGRAMS[name]
    nest, stored = make(), tc.Schedule.from_json(json.dumps(row["schedule"]))
    key = problem_of(state_of(nest).program, hardware, SIZES, tc.Schedule(), simulated=False)
    names = ("program", "family", "hardware", "variant")
    assert [getattr(key, name) for name in names] == [row[name] for name in names]
    assert list(key.extents) == row["extents"] and steps_key(stored) == row["trials"][0]["steps"]
    assert best_nest(nest, hardware, database.path).schedule == stored

    decisions = dict(origin_of(stored).decisions)  # which take the schedule to other sizes
    nest_for(nest, hardware, replayed := NearestDecisions(decisions))
    assert decisions.keys() <= replayed.options.keys()
    if hardware is CPU:
        found = tc.build(nest.apply(stored), schedule=tc.Schedule())(*inputs)
        np.testing.assert_allclose(found, truth(*inputs), rtol=1e-4, atol=1e-6)


def test_a_run_from_first_steps_finds_its_record(database):
    begun = PROGRAMS["product"][0]().split("C.m", 8)
    with opened(database.path) as store:
        best = store.best(
            problem_of(state_of(begun).program, CPU, {}, begun.schedule, simulated=False)
        )
    assert best.schedule.steps[:1] == begun.schedule.steps


def test_stored_records_serve_other_sizes(database):
    nest, (a, b) = product(44, 52, 64), random((44, 52), (52, 64))
    moved = nest_of(apply_given(state_of(nest), database.entries()[0].schedule, CPU))
    assert "cache_read('A'" in str(moved.schedule)
    assert "cache_read('A'" in str(best_nest(nest, CPU, database.path).schedule)
    np.testing.assert_allclose(tc.build(moved)(a, b), a @ b, atol=1e-4)


def test_params_are_read_by_a_later_release(monkeypatch):
    monkeypatch.setattr("tcsched.cli.params.version", lambda _: "later")
    make, inputs, truth = PROGRAMS["product"]
    params = _read(str(FORMATS / "params.json"))
    assert f"{params}\n" == (FORMATS / "params.json").read_text()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a value may have moved
        state, decisions = params.applied(state_of(make()), CPU)
    assert params.family == params.printed({}, state, CPU).family
    assert params.decisions.keys() <= decisions.taken.keys() and decisions.taken["C.pack.A"]
    np.testing.assert_allclose(tc.build(nest_of(state))(*inputs), truth(*inputs), rtol=1e-4)

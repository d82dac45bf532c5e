import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tcsched as tc
from tcsched.hardware.host import host
from tcsched.loopnest.nest import state_of
from tcsched.tune.db.identity import family_key, problem_of, program_key
from tcsched.tune.db.location import backward_cache
from tcsched.tune.db.records import Best
from tcsched.tune.db.store import opened
from tests.tune.tuning import MATMUL, QUICK, best_nest, product, random, store, stored_trials


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def test_a_plain_call_in_another_process_uses_the_default_database(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    best = store(True, product(40, 50, 60), {"C.unroll": 4, "C.cut": 32})
    code = (
        f"import tcsched as tc; print(tc.define({MATMUL!r}).compile((40, 50), (50, 60)).schedule)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{best}\n"
    assert tc.define(MATMUL).compile((40, 50), (50, 60), cache=False).schedule != best


def test_with_no_database_a_call_imports_none_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    code = f"""import sys, tcsched as tc; tc.define({MATMUL!r}).compile((4, 5), (5, 6))
print(*{{'sqlite3', 'sklearn', 'rich', 'distributed'}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_a_path_gains_the_suffix(tmp_path):
    store(tmp_path / "a.b", product(4, 5, 6), {})
    store(backward_cache(str(tmp_path / "a.b")), product(4, 5, 6), {})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.b.cuda", "a.b_backward.cuda"]
    assert len(tc.Database(tmp_path / "a.b.cuda").entries()) == 1
    assert (backward_cache(True), backward_cache(False)) == (True, False)


def test_hazard_19_the_key_covers_meaning_sizes_strides_and_types():
    def key(source, *inputs):
        return program_key(state_of(tc.define(source).loop_nest(*inputs)).program)

    source, x = "def f(float(M,N) X) -> (Y) { Y(i,j) = X(i,j) + 1 }", np.ones((4, 4), np.float32)
    changes = [("+ 1", "+ 2"), ("+ 1", "- 1"), ("X(i,j) +", "X(j,i) +"), ("float", "double")]
    keys = [key(source, x), key(source, x.T), key(source, x[:, ::-1]), key(source, (4, 5))]
    keys += [key(source.replace(*change), (4, 4)) for change in changes]
    assert len(set(keys)) == len(keys)
    assert key(source.replace("def f", "# a comment\ndef g"), (4, 4)) == keys[0]


def test_a_family_is_a_program_at_any_size():
    def family(body, *shape):
        op = tc.define(f"def f(float(M,N) X) -> (Y) {{ {body} }}")
        return family_key(state_of(op.loop_nest(shape)).program, host())

    mean = "Y(i) +=! X(i,j) / N"
    assert len({family(mean, *shape) for shape in [(3, 5), (64, 64), (1, 7), (7, 1)]}) == 1
    assert len({family(body, 5, 5) for body in (mean, "Y(i) max=! X(i,j)", "Y(j) +=! X(i,j)")}) == 3


def test_an_entry_serves_only_its_own_hardware(tmp_path):
    nest, cache = product(40, 50, 60), tmp_path / "db"
    best = store(cache, nest, {"C.unroll": 4})
    assert best_nest(nest, host(), cache).schedule == best
    assert best_nest(nest, replace(host(), threads=host().threads + 1), cache) is None
    assert best_nest(nest, host(), tmp_path / "missing") is None
    assert [path.name for path in tmp_path.iterdir()] == ["db.cuda"]


def test_merging_keeps_the_faster_schedule_and_all_trials(tmp_path):
    ours, theirs, small, large = tmp_path / "a", tmp_path / "b", (40, 50, 60), (80, 50, 60)
    store(ours, product(*small), {"C.unroll": 4}, 0.8)
    faster = store(theirs, product(*small), {"C.cut": 32}, 0.5)
    kept = store(ours, product(*large), {"C.unroll": 4}, 0.25)
    store(theirs, product(*large), {"C.cut": 32}, 0.9)
    database = tc.Database(ours)
    database.merge(theirs, tc.Database(theirs), ours)
    found = [(entry.schedule, entry.speedup, entry.trials) for entry in database.entries()]
    assert found == [(kept, 4, 2), (faster, 2, 2)]
    assert "(float(40,50) A, float(50,60) B) -> (float(40,60) C)" in str(database)
    with pytest.raises(tc.ArgumentError, match="there is no tuning database"):
        database.merge(tmp_path / "c")


def test_an_export_merges_back_and_overwrites_nothing(tmp_path):
    store(tmp_path / "a", product(40, 50, 60), {"C.unroll": 4})
    first, second = tc.Database(tmp_path / "a"), tc.Database(tmp_path / "b")
    first.export(path := tmp_path / "all.json")
    second.merge(path)
    assert second.entries() == first.entries() != []
    assert stored_trials(second.path, tmp_path) == stored_trials(first.path, tmp_path)
    text = path.read_text()
    with pytest.raises(tc.ArgumentError, match="it exists"):
        tc.Database(tmp_path / "c").export(path)
    assert path.read_text() == text


def test_an_export_is_not_taken_for_a_database(tmp_path):
    store(tmp_path / "a", nest := product(40, 50, 60), {"C.unroll": 4})
    tc.Database(tmp_path / "a").export(path := tmp_path / "all.json")
    for use in (tc.Database, lambda path: tc.build(nest, cache=path)):
        with pytest.raises(tc.ArgumentError, match=r"is JSON, not a tuning database.*merge"):
            use(path)
    with pytest.raises(tc.ArgumentError, match=r"no tuning database '.*none\.json'"):
        tc.Database(tmp_path / "b").merge(tmp_path / "none.json")


def test_a_copy_of_the_default_database_opens_by_its_name(tmp_path):
    stored = store(tmp_path / "a", product(40, 50, 60), {"C.unroll": 4})
    path = (tmp_path / "a.cuda").rename(tmp_path / "tuning.sqlite")
    assert [entry.schedule for entry in tc.Database(path).entries()] == [stored]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data.update(version=2),
        lambda data: data.update(version=True),
        lambda data: data.update(format="other"),
        lambda data: data["problems"].append(3),
        lambda data: data["problems"][0].update(extents=["x"]),
        lambda data: data["problems"][0].update(ratio=0),
        lambda data: data["problems"][0].update(schedule="__import__('os')"),
        lambda data: data["problems"][0]["trials"][0].update(changed={"a": {}}),
        lambda data: data["problems"][0]["trials"][0].update(taken=None),
    ],
)
def test_a_bad_export_changes_nothing(spoil, tmp_path):
    data = json.loads((Path(__file__).parent / "formats/tuning.json").read_text())
    spoil(data)
    (path := tmp_path / "bad.json").write_text(json.dumps(data))
    with pytest.raises(tc.ArgumentError, match="cannot read the export"):
        tc.Database(tmp_path / "db").merge(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("x"), "not a database"),
        (lambda path: path.write_text("__global__ void kernel() {}\n" * 50), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "malformed"),
        (lambda path: sql(path, "PRAGMA user_version = 2"), "has version 2, and this release"),
        (lambda path: sql(path, "PRAGMA user_version = 0"), "has version 0, and this release"),
        (lambda path: sql(path, "PRAGMA application_id = 0"), "another program's database"),
    ],
)
def test_a_bad_database_is_refused_and_left_alone(spoil, message, tmp_path):
    nest, path = product(4, 5, 6), tmp_path / "db.cuda"
    store(path, nest, {})
    spoil(path)
    before = path.read_bytes()
    for use in (
        lambda: tc.autotune(nest, **QUICK | {"cache": path}),
        lambda: tc.define(MATMUL)(*random((4, 5), (5, 6)), cache=tmp_path / "db"),
        tc.Database(path).entries,
    ):
        with pytest.raises(tc.ArgumentError, match=message):
            use()
    assert path.read_bytes() == before


def test_a_bad_default_database_does_not_stop_a_call(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    tc.Database().path.write_text("x" * 500)
    a, b = random((4, 5), (5, 6))
    with pytest.warns(RuntimeWarning, match="tuning.sqlite"):
        np.testing.assert_allclose(tc.define(MATMUL)(a, b), a @ b, atol=1e-5)


def test_a_stored_schedule_that_is_refused_is_a_miss(tmp_path):
    nest, path = product(40, 50, 60), tmp_path / "db.cuda"
    store(path, nest, {})
    sql(path, "UPDATE problems SET schedule = replace(schedule, 'C.n', 'C.gone')")
    with pytest.warns(RuntimeWarning, match="the stored schedule is not used.*C.gone"):
        assert best_nest(nest, host(), path) is None


@pytest.mark.parametrize(
    "change",
    ["schedule = replace(schedule, 'split', 'new_primitive')", "ratio = 'x'", "schedule = x'ff'"],
)
def test_a_row_that_cannot_be_read_hides_no_other_and_is_kept(change, tmp_path):
    path, nest, (a, b) = tmp_path / "db.cuda", product(40, 50, 60), random((40, 50), (50, 60))
    store(path, nest, {})
    other = store(path, product(44, 52, 64), {"C.unroll": 4})
    sql(path, f"UPDATE problems SET {change} WHERE id = 1")
    before, rescued = path.read_bytes(), tc.Database(tmp_path / "new")
    assert best_nest(product(44, 52, 64), host(), path).schedule == other
    with pytest.warns(RuntimeWarning, match="damaged or from a later release"):
        np.testing.assert_allclose(tc.define(MATMUL)(a, b, cache=path), a @ b, atol=1e-4)
    with pytest.warns(RuntimeWarning, match="passed over"):
        rescued.merge(path)
    assert [entry.schedule for entry in rescued.entries()] == [other]
    with pytest.raises(tc.ArgumentError, match="left as it is"):
        store(path, nest, {"C.unroll": 4}, 0.1)
    assert path.read_bytes() == before


def test_a_merge_keeps_which_sizes_were_tuned_last(tmp_path):
    nest = tc.define(MATMUL, dynamic=["M"]).loop_nest((8, 8), (8, 8))
    first, last = (nest.copy().split("C.n", factor).schedule for factor in (2, 4))
    with opened(tmp_path / "a.cuda", write=True) as tables:
        for size, schedule, ratio in (5, first, 0.9), (9, first, 0.9), (5, last, 0.5):
            key = problem_of(
                state_of(nest).program, host(), {tc.Var("M").node: size}, tc.Schedule(), False
            )
            tables.conclude(key, Best(schedule, 1.0, ratio))
    tc.Database(tmp_path / "b").merge(tmp_path / "a")
    assert [best_nest(nest, host(), tmp_path / name).schedule for name in "ab"] == [last, last]


def test_merge_reads_the_file_that_cache_would(tmp_path):
    best = store(tmp_path / "train", product(4, 5, 6), {})
    (tmp_path / "train").write_text("#!/bin/sh\n")
    database = tc.Database(tmp_path / "db")
    database.merge(tmp_path / "train")
    assert [entry.schedule for entry in database.entries()] == [best]


def test_an_export_is_read_under_any_name(tmp_path):
    best = store(tmp_path / "a", product(40, 50, 60), {"C.unroll": 4})
    tc.Database(tmp_path / "a").export(path := tmp_path / "ALL.JSON")
    with pytest.raises(tc.ArgumentError, match="is JSON, not a tuning database"):
        tc.Database(path)
    for number, name in enumerate(["ALL.JSON", "all.json.1", "all"]):
        path = path.rename(tmp_path / name)
        (database := tc.Database(tmp_path / f"b{number}")).merge(path)
        assert [entry.schedule for entry in database.entries()] == [best]

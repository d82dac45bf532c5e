"""The tuning database when its disk, its file or another process fails. Faults run in children."""

import resource
import signal
import sqlite3
import threading
import warnings
from contextlib import closing, contextmanager, suppress
from multiprocessing import get_context

import numpy as np
import pytest

import tcsched as tc
from tcsched.hardware.host import host
from tcsched.tune.db import store as tables
from tcsched.tune.db.lookup import database_digest
from tcsched.tune.db.records import Trial
from tcsched.tune.db.store import opened
from tests.tune.tuning import MATMUL, QUICK, best_nest, plant, problem, product, random, store

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def started(work, *arguments):
    child = get_context("fork").Process(target=work, args=arguments, daemon=True)
    child.start()
    return child


def status(child):
    child.join(120)
    return child.exitcode


def trials(numbers):
    return [Trial(str(n), {"long": "x" * 200}, {}, 2.0 + n) for n in numbers]


def filled(path, size=40):
    """A database of many pages."""
    store(path, nest := product(size, 50, 60), {"C.unroll": 4})
    with opened(path, write=True) as file:
        file.add(problem(nest), trials(range(100)))
    return tc.Database(path)


@contextmanager
def connected(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        yield connection


def clear(database):
    with opened(database.path, write=True) as file:
        file.clear()


@pytest.mark.parametrize("action", ["merge", "clear", "create"])
def test_a_process_killed_before_its_commit_changes_nothing(action, tmp_path):
    source = filled(tmp_path / "source.cuda", 44)
    database = tc.Database(tmp_path / "db") if action == "create" else filled(tmp_path / "db.cuda")
    before = database.entries()
    content = database.path.read_bytes() if before else b""

    def dying():
        def connect(*arguments, connect=tables._connect):
            connection = connect(*arguments)
            connection.execute("PRAGMA cache_size = 1")  # so that pages reach the file early
            connection.set_trace_callback(
                lambda line: (
                    line == "COMMIT" and connection.total_changes and signal.raise_signal(9)
                )
            )
            return connection

        tables._connect = connect
        clear(database) if action == "clear" else database.merge(source)

    assert status(started(dying)) == -signal.SIGKILL
    assert database.path.read_bytes() != content and (tmp_path / "db.cuda-journal").exists()
    assert database.entries() == before
    database.merge(source)
    assert database.entries() == before + source.entries()


@pytest.mark.parametrize("room", [0, 50, 5000, 30_000, 70_000])
def test_a_full_disk_loses_no_record_and_leaves_no_part_of_a_file(room, tmp_path):
    database, source = filled(tmp_path / "db.cuda"), filled(tmp_path / "source.cuda", 44)
    source.merge(filled(tmp_path / "more.cuda", 48), filled(tmp_path / "most.cuda", 52))
    before, new = database.entries(), tc.Database(tmp_path / "new")

    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        for write in database.merge, new.merge, lambda x: x.export(tmp_path / "all.json"):
            with pytest.raises(tc.ArgumentError, match=r"disk|too large"):
                write(source)

    assert status(started(cramped)) == 0
    assert database.entries() == before and new.entries() == []
    assert [path for path in tmp_path.iterdir() if path.suffix != ".cuda"] == []


def test_a_killed_export_leaves_no_export(tmp_path):
    database = filled(tmp_path / "db.cuda")

    def dying():
        signal.signal(signal.SIGXFSZ, lambda *_: signal.raise_signal(signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        database.export(tmp_path / "all.json")

    assert status(started(dying)) == -signal.SIGKILL and not (tmp_path / "all.json").exists()


def test_a_damaged_file_gives_no_wrong_result_and_is_never_written(tmp_path):
    database, source = filled(tmp_path / "db.cuda"), filled(tmp_path / "source.cuda", 44)
    path, nest, rng = database.path, product(40, 50, 60), np.random.default_rng(0)
    whole, (a, b), schedules = path.read_bytes(), random((40, 50), (50, 60)), set()
    cut = [whole[:size] for size in (1, 99, 100, 4096, len(whole) - 4096, len(whole) - 1)]
    wiped = [whole[:at] + bytes(4096) + whole[at + 4096 :] for at in range(0, len(whole), 4096)]
    places = rng.choice([n for n, byte in enumerate(whole[:16384]) if byte], 60)
    garbled = [whole[:at] + rng.bytes(1) + whole[at + 1 :] for at in places]
    for content in cut + wiped + garbled:
        path.write_bytes(content)
        database_digest(path, problem(nest).family)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            with suppress(tc.ArgumentError):
                schedules.add((best_nest(nest, host(), path) or nest).schedule)
            with suppress(tc.ArgumentError):
                str(database)
        if content in wiped:
            with pytest.raises(tc.ArgumentError, match="left as it is; move it away"):
                database.merge(source)
        assert path.read_bytes() == content
    for schedule in schedules:
        np.testing.assert_allclose(tc.build(nest, schedule=schedule)(a, b), a @ b, atol=1e-4)


def test_a_locked_default_database_stops_no_call_and_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tables, "_READER_PATIENCE", 0.01)
    stored, (a, b) = store(True, product(4, 5, 6), {"C.pack.A": True}), random((4, 5), (5, 6))
    with connected(tc.Database().path) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.warns(RuntimeWarning, match="is locked. It was left as it is. Using the"):
            np.testing.assert_allclose(tc.define(MATMUL)(a, b), a @ b, atol=1e-5)
    assert tc.define(MATMUL).compile(a, b).schedule == stored


def test_writers_that_start_together_lose_nothing(tmp_path):
    key, path = problem(product(4, 5, 6)), tmp_path / "db.cuda"

    def write(first):
        for trial in trials(range(first, 24, 6)):
            with opened(path, write=True) as file:
                file.add(key, [trial])

    assert [*map(status, [started(write, first) for first in range(6)])] == [0] * 6
    with opened(path) as file:
        assert file.trials(key) == trials(range(24))


def test_a_fork_carries_no_connection_of_another_thread(tmp_path):
    key, path, inside = problem(product(4, 5, 6)), tmp_path / "db.cuda", threading.Event()

    def write(number):
        with opened(path, write=True, hurried=bool(number)) as file:
            file.add(key, trials([number]))
            inside.set()
            threading.Event().wait(0.2 * (number == 0))

    (thread := threading.Thread(target=write, args=[0])).start()
    inside.wait()
    assert status(started(write, 1)) == 0  # it would find the file locked for ever
    thread.join()
    with opened(path) as file:
        assert file.trials(key) == trials([0, 1])


def test_a_read_only_database_serves_calls(tmp_path, monkeypatch):
    stored = store(tmp_path / "db", nest := product(40, 50, 60), {"C.unroll": 4})

    def read_only(path, connect=sqlite3.connect, **options):
        """As SQLite opens a file that it may not write. Modes do not stop root."""
        return connect(f"{path}?mode=ro", **options)

    monkeypatch.setattr(sqlite3, "connect", read_only)
    assert best_nest(nest, host(), tmp_path / "db").schedule == stored
    with pytest.raises(tc.ArgumentError, match=r"readonly database\. It was left as it is$"):
        tc.autotune(nest, **QUICK | {"cache": tmp_path / "db"})


@pytest.mark.parametrize("fault", ["no home", "damaged"])
def test_without_a_default_database_a_search_still_gives_its_winner(fault, tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path, slow_default=True)
    op, (a, b) = tc.define(MATMUL), random((40, 50), (50, 60))
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    (path := tc.Database().path).write_bytes(b"x" * 500)
    if fault == "no home":
        for name in "HOME", "XDG_CACHE_HOME", "TCSCHED_CACHE_DIR":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
        with pytest.raises(tc.ArgumentError, match="no home folder"):
            tc.Database()
    with pytest.warns(RuntimeWarning, match="unsaved|not stored"):
        best = op.autotune(a, b, threads=1, **QUICK | {"cache": True})
    assert best != op.compile(a, b, cache=False).schedule and op.compile(a, b).schedule == best
    np.testing.assert_allclose(op(a, b), a @ b, atol=1e-4)
    assert path.read_bytes() == b"x" * 500

"""A folder in which the system refuses every file lock."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tcsched as tc
from tests.tune.tuning import MATMUL, product, store

PRELUDE = f"""
import sys, warnings, numpy as np, tcsched as tc
warnings.simplefilter("always")
warnings.showwarning = lambda message, _, file, *rest: print("warning:", message, "at", file)
op, a, b = tc.define({MATMUL!r}), np.ones((12, 20), "f"), np.ones((20, 16), "f")
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs Linux and gcc")
    library, source = tmp_path_factory.mktemp("shim") / "shim.so", Path(__file__).parent
    command = ["gcc", "-shared", "-fPIC", "-o", library, source / "no_locks.c", "-ldl"]
    subprocess.run(command, check=True)
    return library


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path.resolve() / "home #1?").mkdir()
    return folder


@pytest.fixture
def run(shim, home, tmp_path):
    """Gives the lines printed. SQLite waits by trying a lock again, so the tries are counted."""

    def run(script, tries, **variables):
        (log := tmp_path / "log").write_text("")
        variables |= {"LD_PRELOAD": shim, "NO_LOCKS": home, "NO_LOCKS_LOG": log}
        environment = os.environ | {"TCSCHED_CACHE_DIR": home} | variables
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), home]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        assert 0 < len(log.read_text()) <= tries
        assert all(path.stat().st_size for path in home.rglob("*") if path.is_file())
        return done.stdout.splitlines()

    return run


def test_hazard_44_tuning_costs_one_warning_and_calls_cost_nothing(run, home):
    """The database, the tuner's lock file and the kernel cache are all in that folder."""
    script = "print(op.autotune(a, b, generations=1, pop_size=1, threads=1, progress=False))"
    warning, *best = run(script, 8, TMPDIR=home)
    assert warning.startswith(f"warning: the folder {str(home)!r} has no file locks")
    (entry,) = tc.Database(home / "tuning.sqlite").entries()
    assert str(entry.schedule).splitlines() == best and entry.trials == 2
    assert {path.name.partition("-")[0] for path in home.iterdir()} == {"kernels", "tuning.sqlite"}
    assert run("print(op(a, b).min(), op.compile(a, b).schedule, sep='\\n')", 1) == ["20.0", *best]


def test_hazard_44_a_named_database_keeps_its_records(run, home, tmp_path):
    ours = store(home / "db", product(12, 20, 16), {"C.unroll": 4})
    theirs = store(tmp_path / "other", product(40, 50, 60), {"C.unroll": 4})
    script = f"""
    from tcsched.tune.db.store import opened
    print(op.compile(a, b, cache=sys.argv[1] + "/db").schedule)
    database = tc.Database(sys.argv[1] + "/db")
    try:
        with opened(database.path, write=True) as slower:
            slower.clear()
            database.merge({str(tmp_path / "other")!r})
    except tc.ArgumentError as error:
        print(error)
    """
    *steps, warning, refusal = run(script, 1)
    assert steps == str(ours).splitlines() and "no file locks" in warning
    assert warning.endswith(" at <string>")
    assert "another process has just written it" in refusal
    assert [entry.schedule for entry in tc.Database(home / "db").entries()] == [ours, theirs]
    assert [path.name for path in home.iterdir() if path.is_file()] == ["db.cuda"]

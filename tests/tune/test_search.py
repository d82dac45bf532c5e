"""The tuner from end to end, with real worker processes."""

import os
import pty
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tcsched as tc
from tcsched.tune.measure.jobs import Result, Timing
from tcsched.tune.measure.local import LocalMeasurer
from tcsched.tune.measure.process import DeadlinePassed, Worker, WorkerLost
from tests.tune.planted import Planted
from tests.tune.tuning import MATMUL, QUICK, plant, product, random, store, stored_trials


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def script(folder, text, *arguments, **options):
    """Starts a script that has no `__main__` guard."""
    path = folder / "script.py"
    if not path.exists():
        header = f"import sys, numpy as np, tcsched as tc\nop = tc.define({MATMUL!r})\n"
        path.write_text(header + text)
    environment = os.environ | {"TCSCHED_CACHE_DIR": str(folder / "cache"), "TERM": "xterm"}
    command = [sys.executable, "-W", "error", path, *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def test_a_run_reports_draws_stores_and_resumes(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    plant(monkeypatch, tmp_path, slow_default=True)
    op, cache, (a, b) = tc.define(MATMUL), tmp_path / "db", random((40, 50), (50, 60))
    before, default = a.copy(), op.compile(a, b).schedule
    best = op.autotune(a, b, generations=2, pop_size=2, cache=cache, plot=tmp_path / "run.png")
    out, err = capsys.readouterr()
    line = r"generation 2: \d compiled, \d run, 0 failed; best/median/worst 1 ms/1 ms/2 ms"
    assert not out and re.search(line, err) and "2.00 times the default's speed" in err
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert best != default and np.array_equal(a, before)
    np.testing.assert_allclose(op(a, b, schedule=best), a @ b, atol=1e-4)
    assert tc.define(MATMUL).compile(a, b, cache=cache).schedule == best

    nest = op.loop_nest(a, b)
    exec(str(best), {"nest": nest})
    assert nest.schedule == best

    first = {trial["steps"] for trial in stored_trials(cache, tmp_path)}
    op.autotune(a.shape, b.shape, generations=1, pop_size=3, cache=cache)
    assert f"resuming after {len(first)} trials" in capsys.readouterr().err
    assert first < {trial["steps"] for trial in stored_trials(cache, tmp_path)}
    assert len(tc.Database(cache).entries()) == 1


def test_with_no_gain_the_default_is_returned_and_nothing_is_stored(tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path)
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path / "cache"))
    best = tc.autotune(product(40, 50, 60), strategy="random", **QUICK)
    assert not (tmp_path / "cache" / "tuning.sqlite").exists()
    assert best == tc.build(product(40, 50, 60)).schedule


def test_hazard_21_bad_candidates_cost_only_themselves(tmp_path, monkeypatch, capsys):
    faults = ["hang", "crash", "crash in the compiler"] + ["blow up"] * (sys.platform == "linux")
    target = plant(monkeypatch, tmp_path, *faults, slow_default=True)
    op, (a, b) = tc.define(MATMUL), random((96, 96), (96, 96))
    best = op.autotune(a, b, generations=1, pop_size=8, cache=False)
    assert target.struck() == set(faults) and not target.living()
    err = capsys.readouterr().err
    assert f"{len(faults)} failed" in err and "2.00 times" in err
    assert str(best) not in map(target.schedule_of, faults)
    np.testing.assert_allclose(op(a, b, schedule=best), a @ b, atol=1e-4)


def test_hazard_21_a_hang_does_not_break_the_budget(tmp_path, monkeypatch):
    target = plant(monkeypatch, tmp_path, "hang", "crash")
    object.__setattr__(target, "patience", 60.0)
    op, (a, b) = tc.define(MATMUL), random((96, 96), (96, 96))
    start = time.monotonic()
    best = op.autotune(a, b, budget=3, pop_size=2, cache=False, progress=False)
    assert time.monotonic() - start < 10
    np.testing.assert_allclose(op(a, b, schedule=best), a @ b, atol=1e-4)


def test_hazard_21_ctrl_c_gives_the_best_so_far(tmp_path, monkeypatch):
    target = plant(monkeypatch, tmp_path, slow_default=True)
    cache, sent = tmp_path / "db", []

    def interrupt():
        while not stored_trials(cache, spare):
            time.sleep(0.05)
        sent.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (spare := tmp_path / "exports").mkdir()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        best = tc.autotune(
            product(96, 96, 96), generations=99, pop_size=3, cache=cache, progress=False
        )
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - sent[0] < 2 and not target.living()
    (entry,) = tc.Database(cache).entries()
    assert entry.schedule == best and entry.speedup == 2 and entry.trials > 1


def test_hazard_21_ctrl_c_ends_a_hang_and_leaves_no_process(tmp_path, monkeypatch):
    target, sent = plant(monkeypatch, tmp_path, "hang"), []
    object.__setattr__(target, "patience", 600.0)

    def interrupt():
        until(target.struck)
        sent.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        best = tc.autotune(product(96, 96, 96), **QUICK)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - sent[0] < 2 and not target.living()
    assert best == tc.build(product(96, 96, 96), cache=False).schedule


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_killed_leaves_no_folder_and_no_process(number, tmp_path, monkeypatch):
    """One worker is in a kernel that never ends, and a fork of the run keeps the channels open."""
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), os.pathsep)
    text = """import os, pathlib, signal, warnings, tcsched.tune.search, tests.tune.planted
target = tests.tune.planted.Planted(folder=pathlib.Path(sys.argv[1]), faults=("spin",))
object.__setattr__(target, "patience", 600.0)
tcsched.tune.search.tuning_target = lambda *_: target
def fork(*_):
    warnings.simplefilter("ignore")
    if not os.fork():
        os._exit(len(os.read(0, 1)))
    print(flush=True)
signal.signal(signal.SIGUSR1, fork)
op.autotune((8, 8), (8, 8), generations=1, pop_size=1, threads=1, cache=False)"""
    target = Planted(folder=tmp_path)
    with script(tmp_path, text, tmp_path, stdin=subprocess.PIPE) as tuner:
        try:
            until(target.struck)
            tuner.send_signal(signal.SIGUSR1)
            tuner.stdout.readline()
            (folder,) = [path for path in temporary.iterdir() if path.is_dir()]
        finally:
            tuner.send_signal(number)
        assert tuner.wait() == -number
        until(lambda: not folder.exists() and not target.living())


def test_hazard_22_a_fast_wrong_candidate_never_wins(tmp_path, monkeypatch, capsys):
    target = plant(monkeypatch, tmp_path, "write half")
    op = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) + 1 }")
    best = op.autotune(np.zeros(1000, np.float32), generations=1, pop_size=3, cache=False)
    assert target.struck() == {"write half"} and "1 failed" in capsys.readouterr().err
    assert best == op.compile((1000,)).schedule


def test_hazard_20_processes_share_a_database(tmp_path):
    text = """ones = np.ones((32, 32), np.float32)
if sys.argv[1:]:
    op.autotune(ones, ones, generations=1, pop_size=1, threads=1, seed=int(sys.argv[1]))
print((op(ones, ones) == 32).all())
print(op.compile(ones, ones).schedule)
"""
    tuners = [script(tmp_path, text, str(seed)) for seed in range(4)]
    assert [tuner.communicate(timeout=120)[0].split()[0] for tuner in tuners] == ["True"] * 4
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCSCHED_CACHE_DIR", str(tmp_path / "cache"))
        (entry,) = tc.Database().entries()
    assert entry.trials > 2
    assert script(tmp_path, text).communicate(timeout=60)[0] == f"True\n{entry.schedule}\n"


def test_a_terminal_gets_a_live_bar(tmp_path):
    text = "op.autotune((8, 8), (8, 8), generations=1, pop_size=1, threads=1, cache=False)"
    screen, terminal = pty.openpty()
    child = script(tmp_path, text, stderr=terminal, stdin=subprocess.DEVNULL)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, pytest.raises((OSError, EOFError)):
        while chunk := file.read(4096):
            shown += chunk
        raise EOFError
    assert child.communicate(timeout=60) == ("", None) and child.returncode == 0
    assert b"\x1b[2K" in shown and b"generation 1" in shown and b"best: " in shown


def test_a_users_schedule_can_win(tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path, slow_default=True)
    seed = product(40, 50, 60).copy().split("C.n", 8).vectorize("C.n_inner").schedule
    assert tc.autotune(product(40, 50, 60), schedule=seed, **QUICK | {"pop_size": 1}) == seed


def test_a_begun_schedule_is_completed_at_symbolic_sizes():
    h, w = tc.Var("H"), tc.Var("W")
    image = tc.Buffer("image", "float32", (h + 1, w))
    level = tc.Compute("level", (h + 1, w), lambda y, x: abs(image[y, x]))
    out = tc.Compute("out", (h, w), lambda y, x: tc.maximum(level[y + 1, x], level[y, x]))
    nest = tc.LoopNest([out]).split("out.y", 6).compute_at("level", "out.y_outer")
    begun = nest.schedule
    best = tc.autotune(nest, arrays={"H": 300, "W": 400}, **QUICK)
    assert nest.schedule == begun and best.steps[:2] == begun.steps and "vectorize" in str(best)
    (x,) = random((38, 21))
    for start in (nest, tc.LoopNest([out])):
        found = tc.build(start, schedule=best)(image=x)
        np.testing.assert_array_equal(found, np.maximum(abs(x[1:]), abs(x[:-1])))


def test_shapes_stand_for_subscripts_but_bad_subscripts_are_refused():
    op = tc.define("def f(float(R,D) T, int(N) I) -> (Y) { Y(n,d) = log(T(2 * I(n) - 1, d)) }")
    table, rows = np.abs(random((50, 16))[0]), np.arange(1, 21, dtype=np.int32)
    best = op.autotune(table.shape, rows.shape, **QUICK)
    np.testing.assert_allclose(
        op(table, rows, schedule=best), np.log(table[2 * rows - 1]), atol=1e-6
    )
    with pytest.raises(tc.ArgumentError, match="subscript of 'T' is out of range"):
        op.autotune(table, rows + 50, **QUICK)


def test_a_gpu_kernel_is_tuned(gpu_target, tmp_path):
    op = tc.define("def dot(float(M,K) A, float(M,K) B) -> (C) { C(m) +=! A(m,k) * B(m,k) }")
    a, b = random((24, 100), (24, 100))
    best = op.autotune(a, b, target=gpu_target, **QUICK | {"cache": tmp_path / "db"})
    (entry,) = tc.Database(tmp_path / "db").entries()
    assert entry.schedule == best and entry.trials > 1 and "bind" in str(best)
    assert entry.hardware.startswith("simulated") == (gpu_target == "cuda-sim")
    found = op(a, b, schedule=best, target=gpu_target)
    np.testing.assert_allclose(found, (a * b).sum(1), atol=1e-4)


def test_a_budget_too_short_to_measure_gives_what_is_known(tmp_path):
    nest, cache = product(40, 50, 60), tmp_path / "db"
    assert tc.autotune(nest, budget=1e-6, cache=cache, progress=False) == tc.build(nest).schedule
    assert tc.Database(cache).entries() == []
    known = store(cache, nest, {"C.unroll": 4})
    assert tc.autotune(nest, budget=1e-6, cache=cache, progress=False) == known


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": 0}, "budget= takes a number of seconds above 0, not 0"),
        ({"budget": float("nan")}, "budget= takes"),
        ({"budget": "3"}, "budget= takes"),
        ({"budgit": 3}, "no setting 'budgit'; did you mean 'budget'"),
        ({"generations": 0}, "generations= takes a whole number from 1 up"),
        ({"pop_size": 2.5}, "pop_size= takes a whole number from 1 to 4096"),
        ({"seed": -1}, "seed= takes"),
        ({"strategy": "evolutionary"}, "did you mean 'evolution'"),
        ({"progress": "yes"}, "progress= takes True or False"),
        ({"cache": 3}, "cache= takes True, False or a path, not int"),
        ({"cache": ""}, "cache= takes"),
        ({"plot": "run.txt"}, "plot= must end in"),
        ({"plot": "no/such/folder/run.png"}, "plot= cannot be written"),
        ({"gpus": "0,x"}, "gpus= takes"),
        ({"target": "reference"}, "its targets are 'cpu', 'cuda', 'cuda-sim'"),
        ({"target": "cuda:sm_90"}, "tuning runs kernels"),
        ({"schedule": "split"}, "schedule= takes a Schedule"),
        ({"arrays": 3}, "arrays= takes a list or a dict"),
        ({"arrays": [(4, 5), (6, 6)]}, "'B'"),
        ({"arrays": {"D": (4, 5)}}, "'D' is not an input"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(tc.ArgumentError, match=message):
        tc.autotune(product(4, 5, 6), **settings)


def test_a_schedule_for_another_program_is_refused(tmp_path):
    other = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) + 1 }")
    schedule = store(tmp_path / "db", product(40, 50, 60), {})
    with pytest.raises(tc.ScheduleError, match="tuned for another program"):
        other.autotune((9,), schedule=schedule, cache=tmp_path / "new")
    assert not (tmp_path / "new.cuda").exists()
    with pytest.raises(tc.ScheduleError, match="tuned for another program"):
        other(np.ones(9, np.float32), schedule=schedule)


def test_a_plot_that_cannot_be_written_does_not_cost_the_result(tmp_path):
    pytest.importorskip("matplotlib")
    nest, path = product(4, 5, 6), tmp_path / f"{'x' * 300}.png"
    with pytest.warns(RuntimeWarning, match="the plot was not written"):
        best = tc.autotune(nest, budget=1e-6, plot=path, **QUICK)
    assert best == tc.build(nest, cache=False).schedule


def test_a_database_that_fails_during_a_run_does_not_cost_the_result(tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path, slow_default=True)
    nest, path, baseline = product(40, 50, 60), tmp_path / "db.cuda", LocalMeasurer.baseline

    def spoiling(measurer, deadline):
        path.write_bytes(b"spoilt")
        return baseline(measurer, deadline)

    monkeypatch.setattr(LocalMeasurer, "baseline", spoiling)
    with pytest.warns(RuntimeWarning, match="goes on unsaved|returned, but not stored") as said:
        best = tc.autotune(nest, generations=2, pop_size=2, cache=path, progress=False)
    assert best != tc.build(nest, cache=False).schedule and path.read_bytes() == b"spoilt"
    assert len(said) == 2


def test_training_passes_share_the_budget_and_not_the_plot(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    now, budgets = [0.0], []

    def search(run, measurer, seeds):
        budgets.append(run._settings.budget)
        now[0] += 8

    monkeypatch.setattr("tcsched.driver.tuning.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr("tcsched.tune.run.TuningRun.search", search)
    op = tc.define(MATMUL, training=True)
    op.autotune((4, 5), (5, 6), budget=20, plot=tmp_path / "run.svg", **QUICK)
    assert budgets == [10, 12]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.svg", "run_backward.svg"]


def test_ctrl_c_in_the_forward_pass_ends_the_backward_one(monkeypatch, capsys):
    baseline, calls = LocalMeasurer.baseline, []

    def interrupted_once(measurer, deadline):
        calls.append(deadline)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return baseline(measurer, deadline)

    monkeypatch.setattr(LocalMeasurer, "baseline", interrupted_once)
    op = tc.define(MATMUL, training=True)
    forward, backward = op.autotune((4, 5), (5, 6), generations=1, pop_size=1, cache=False)
    assert forward.steps and backward.steps
    assert capsys.readouterr().err.count("nothing was measured") == 2


@pytest.mark.parametrize(("ratio", "is_kept"), [(0.99, True), (1.1, False)])
def test_a_stored_schedule_goes_only_if_it_loses_the_race(ratio, is_kept, tmp_path, monkeypatch):
    nest, cache = product(40, 50, 60), tmp_path / "db"
    stored, default = store(cache, nest, {"C.unroll": 4}), tc.build(nest, cache=False).schedule
    timed = Result("default", default, timing=Timing(1.0, 1.0, checked=True))
    monkeypatch.setattr(LocalMeasurer, "baseline", lambda *_: timed)
    monkeypatch.setattr(LocalMeasurer, "measure", lambda *_: [])
    monkeypatch.setattr(LocalMeasurer, "race", lambda *_: [Timing(ratio, ratio)])
    best = tc.autotune(nest, **QUICK | {"cache": cache})
    assert [x.schedule for x in tc.Database(cache).entries()] == [best]
    assert best == (stored if is_kept else default)


def test_a_bad_read_that_only_the_unscheduled_loops_make_does_not_stop_tuning():
    op = tc.define("""def f(float(N,D) X, int(M) I) -> Y {
        T(m,d) = X(I(m),d)
        Y(m,d) = I(m) >= 0 ? T(m,d) : 0
    }""")
    (x,), ids = random((20, 8)), np.arange(-1, 19, dtype=np.int32)
    with pytest.raises(IndexError):
        op(x, ids, target="reference")
    best = op.autotune(x, ids, threads=1, **QUICK)
    np.testing.assert_array_equal(op(x, ids, schedule=best), x[ids] * (ids >= 0)[:, None])


@pytest.mark.parametrize(
    "failure", [DeadlinePassed(), WorkerLost("no room", "MemoryError")], ids=repr
)
def test_a_worker_that_is_lost_in_the_audit_is_replaced(failure, monkeypatch):
    ask, answered = Worker.ask, []

    def failing(worker, action, *arguments, deadline):
        if action == "audit":
            worker.stop()
            raise failure
        answer = ask(worker, action, *arguments, deadline=deadline)
        answered.append(action)
        return answer

    monkeypatch.setattr(Worker, "ask", failing)
    tc.autotune(product(8, 8, 8), threads=1, **QUICK)
    assert "time" in answered


def test_hazard_13_a_users_long_sum_cannot_win(tmp_path, monkeypatch, caplog):
    plant(monkeypatch, tmp_path, slow_default=True)
    op, x = tc.define("def f(float(N) X) -> s { s +=! X(i) }"), np.full(20_000_000, 0.1, np.float32)
    stalling, cache = op.loop_nest(x).vectorize("s.i").schedule, tmp_path / "db"
    assert abs(op(x, schedule=stalling) - 2e6) > 200
    with caplog.at_level("DEBUG", "tcsched.tune"):
        op.autotune(x, schedule=stalling, **QUICK | {"cache": cache})
    assert "floats in a row" in caplog.text and tc.Database(cache).entries()[0].speedup == 2
    assert abs(op(x, cache=cache) - 2e6) <= 200
    assert op(np.ones(2**25, np.float32), cache=cache) == 2**25


def test_a_compiler_lost_in_the_race_does_not_cost_the_stored_schedule(tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path, slow_default=True)
    nest, cache, ask, lost = product(40, 50, 60), tmp_path / "db", Worker.ask, []
    stored = store(cache, nest, {"C.unroll": 4})

    def lose_once(worker, action, *arguments, deadline):
        if action == "compile" and arguments[0] == stored and not lost:
            lost.append(worker)
            raise WorkerLost("ended its process (Killed)")
        return ask(worker, action, *arguments, deadline=deadline)

    monkeypatch.setattr(Worker, "ask", lose_once)
    monkeypatch.setattr("tcsched.tune.run.TuningRun._measure", lambda *_: None)  # no other finalist
    assert tc.autotune(nest, **QUICK | {"cache": cache}) == stored and lost
    assert [entry.schedule for entry in tc.Database(cache).entries()] == [stored]

"""`search` and `cache`."""

import math
import os
import signal
from pathlib import Path

import pytest

import tcsched as tc
from tcsched.cli import search
from tcsched.runtime import cache as kernels
from tests.tune.tuning import plant, product, store

MM = "mm.tc --shape M=40,K=50,N=60"


def test_a_search_prints_rates_and_stores_its_winner(
    command, short_search, own_cache, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, slow_default=True)  # 2 ms, and 1 ms for any other
    _, _, default, *rows, best, place = command.output(f"search {MM} --exhaustive").splitlines()
    assert (short_search["strategy"], short_search["budget"]) == ("exhaustive", math.inf)
    rate = 2 * 40 * 50 * 60 / 1e-3 / 1e12
    assert [*map(float, default.split()[:3])] == pytest.approx([1, rate / 2, rate / 2])
    assert [*map(float, rows[0].split()[:3])] == pytest.approx([2, rate, rate]) and "C." in rows[0]
    assert best == "best: 0.0002400 TFLOP/s, 2.00 times the default's speed"
    assert place == f"stored in {tc.Database().path}"
    (entry,) = tc.Database().entries()
    assert tc.Schedule.from_json(command.output(f"dump {MM} --format schedule")) == entry.schedule


@pytest.mark.parametrize(("end", "status"), [("SIGTERM", 143), ("pipe", 141)])
def test_a_search_that_is_ended_keeps_what_it_found(
    command, short_search, monkeypatch, tmp_path, end, status
):
    target, ended = plant(monkeypatch, tmp_path, slow_default=True), []

    def show(line, flush):
        if line.startswith("    2") and not ended:
            ended.append(line)
            if end == "pipe":
                raise BrokenPipeError
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(search, "print", show, raising=False)
    assert command(f"search {MM} --cache db") == (status, "", "")
    assert [entry.speedup for entry in tc.Database("db").entries()] == [2]
    assert not target.living()


def test_a_search_that_cannot_store_its_winner_prints_it(
    command, short_search, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, slow_default=True)
    monkeypatch.setenv("TCSCHED_CACHE_DIR", "mm.tc/cache")  # not even root can make this folder
    status, out, err = command(f"search {MM}")
    assert status == 0 and "warning: the tuned schedule is returned, but not stored" in err
    text = out.partition("not stored; save this for --kernel:\n")[2]
    assert command.output(f"dump {MM} --kernel", text) != command.output(f"dump {MM}")


@pytest.mark.parametrize("line", ["search", "bench"])
def test_a_kernel_runs_on_the_scalars_that_are_given(command, line):
    Path("f.tc").write_text("def f(float(N) X, float at) -> (Y) { Y(i) = X(i) + X(int32(at)) }")
    status, _, err = command(line, "f.tc", "--shape=N=4,at=9", "--no-cache")
    assert status == 1 and "out of range" in err


def test_a_budget_in_which_nothing_is_timed_is_an_error(command):
    status, _, err = command(f"search {MM} --budget 0.001 --no-cache")
    assert status == 1 and "raise --budget" in err


def test_clear_keeps_tuning_records_unless_it_is_told(command, own_cache):
    store(True, product(40, 50, 60), {"C.pack.A": True})
    kernels.write(key := kernels.key("a kernel"), b"code")
    (own_cache / "notes.txt").touch()
    assert "kept the tuning records" in command.output("cache clear")
    assert kernels.read(key) is None and (own_cache / "notes.txt").exists()
    assert "float(40,50) A" in command.output("cache list")
    assert "deleted 1 tuned schedule " in command.output("cache clear --tuning")
    assert command.output("cache list").startswith("0 tuned schedules")


def test_merge_adds_all_sources_or_none(command, own_cache):
    store("a", product(40, 50, 60), {"C.pack.A": True})
    store("b", product(44, 52, 64), {"C.pack.A": True})
    assert "no tuning database 'c.cuda'" in command.error("cache merge a c")
    assert tc.Database().entries() == []
    assert "2 of them new" in command.output("cache merge a --cache both b.cuda")
    assert command.output("cache list --cache both").count("2.00 times") == 2


def test_export_writes_what_merge_reads(command):
    stored = store("a", product(40, 50, 60), {"C.pack.A": True})
    assert command.output("cache export a.json --cache a") == "1 tuned schedule in a.json\n"
    assert "it exists" in command.error("cache export a.json --cache a")
    assert "must end in .json" in command.error("cache export a.cuda --cache a")
    command.output("cache merge a.json --cache b")
    assert [entry.schedule for entry in tc.Database("b").entries()] == [stored]


def test_a_file_that_is_no_database_is_left_alone(command):
    Path("kernel.cuda").write_text(text := "__global__ void f() {}\n" * 20)
    assert "not a database" in command.error("cache clear --tuning --cache kernel")
    assert "add --tuning" in command.error("cache clear --cache kernel", status=2)
    assert Path("kernel.cuda").read_text() == text

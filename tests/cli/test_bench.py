"""`bench`, with given times in place of measured ones."""

import json
from types import SimpleNamespace

import pytest

import tcsched as tc
from tcsched.cli import bench as module
from tcsched.cli import bench_timing
from tcsched.cli.parser import parse
from tcsched.cli.problems import load
from tcsched.cli.schedules import Chooser
from tcsched.cli.suites import DEEPBENCH
from tcsched.support import timing

CONV = "1,1,5,2,1,2,1,1,3,0,0,0,1,1,1"


def evaluated(problem):
    return problem.op.compile(*problem.shapes, target="reference")


def parsed(what, **flags):
    return parse(
        ["bench", what, *[f"--{k}" if v is True else f"--{k}={v}" for k, v in flags.items()]]
    )


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command as if tcsched took 1 us, and the vendor each of `theirs` in turn."""

    def run(what, *theirs, compile=evaluated, **flags):
        times = iter(theirs)

        def race(calls, wait=None):
            assert len({tuple(call().shape) for call in calls.values()}) == 1
            return {name: 1e-6 * (1 if name == "tcsched" else next(times)) for name in calls}

        monkeypatch.setattr(module, "race", race)
        monkeypatch.setattr(Chooser, "kernel", lambda _, problem: compile(problem))
        status = module.bench(parsed(what, **flags))
        return status, capsys.readouterr().out

    return run


def test_only_a_lead_of_over_five_percent_is_marked(bench, monkeypatch):
    monkeypatch.setitem(DEEPBENCH, "gemm", [("NT", "2,3,4"), ("NN", "2,3,4"), ("TN", "2,3,4")])
    status, text = bench("gemm", 1.06, 1.04, 0.5, suite="deepbench", metric="us")
    assert status == 0
    assert [" ".join(line.split()) for line in text.splitlines() if "2,3,4" in line] == [
        "NT 2,3,4 * 1.00 1.06 1.06 ok",
        "NN 2,3,4 1.00 1.04 1.04 ok",
        "TN 2,3,4 1.00 * 0.500 0.50 ok",
    ]
    assert "geometric mean of the speedups is 0.82" in text


def test_markdown(bench):
    _, text = bench("gemm", 2, shape="2,3,4", metric="ms", markdown=True)
    assert "| layout M,N,K | tcsched | NumPy | speedup | result |\n| --- |" in text
    assert "| NT 2,3,4 | **0.00100** | 0.00200 | 2.00 | ok |" in text


def test_a_name_is_no_emphasis_in_markdown(bench, tmp_path):
    (path := tmp_path / "f.tc").write_text("def _my_f_(float(N) X) -> Y { Y(i) = 2 * X(i) }")
    assert r"| \_my_f\_ N=5 |" in bench(str(path), shape="N=5", markdown=True)[1]


def test_the_json_keeps_the_fields_of_the_first_release(bench):
    found = json.loads(bench("gemm", 2, shape="2,3,4", metric="us", json=True)[1])
    head = {"format": "tcsched.bench", "version": 1, "metric": "us", "limits": None}
    assert found.items() >= head.items() and "gemm" in found["title"]
    row = {"case": "NT 2,3,4", "operations": 48, "bytes": 104, "dtype": "float32", "note": ""}
    row |= {"seconds": {"tcsched": 1e-6, "NumPy": 2e-6}, "values": {"tcsched": 1, "NumPy": 2}}
    row |= {"speedup": 2, "winner": "tcsched", "correct": True}
    assert found["rows"][0].items() >= row.items()


def test_json_beside_pytorch(bench):
    pytest.importorskip("torch")
    (row,) = json.loads(bench("conv", 0.5, shape=CONV, json=True)[1])["rows"]
    assert (row["operations"], row["winner"], row["correct"]) == (72, "PyTorch", True)
    assert row["values"] == pytest.approx({"tcsched": 72e-6, "PyTorch": 144e-6})


def test_a_wrong_result_fails_and_wins_nothing(bench):
    def broken(problem):
        return lambda *inputs: evaluated(problem)(*inputs) + 1

    status, text = bench("gemm", 2, shape="2,3,4", compile=broken)
    assert status == 1 and "WRONG" in text and "* 0" not in text


def test_a_missing_library_is_explained(bench, monkeypatch, tmp_path):
    (path := tmp_path / "f.tc").write_text("def f(float(N) X) -> Y { Y(i) = 2 * X(i) }")
    assert "none is known" in bench(str(path), shape="N=5")[1]
    monkeypatch.setattr(module, "find_spec", lambda name: None)
    status, text = bench("conv", shape=CONV)
    assert status == 0 and "pip install torch" in text and "speedup" not in text


def test_a_gpu(gpu_target, bench):
    def compile(problem):
        return problem.op.compile(*problem.shapes, target=gpu_target)

    _, text = bench("gemm", 1, shape="2,3,4", device=gpu_target, compile=compile, json=True)
    (row,) = json.loads(text)["rows"]
    assert row["correct"] and ("simulator" in row["note"]) == (gpu_target == "cuda-sim")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"suite": "deepbench", "shape": "1,1,1"}, "has its own shapes"),
        ({"shape": "1000000,1000000,1000000"}, "too large"),
        ({"plot": "chart.bmp"}, ".svg or .png"),
    ],
)
def test_refusals_come_before_any_compilation(flags, message, monkeypatch):
    monkeypatch.delattr(Chooser, "kernel")
    with pytest.raises(tc.ArgumentError, match=message):
        module.bench(parsed("gemm", **flags))


def test_every_case_of_the_suites_loads():
    for what, count in ("gemm", 17), ("conv", 18), ("pool", 18):
        assert len({load(what, layout=x, shape=y).label for x, y in DEEPBENCH[what]}) == count


def test_contenders_take_turns_and_wait_for_spinning_threads(monkeypatch):
    clock, order = SimpleNamespace(now=0.0, cpu=0.0, spins_until=0.0), []

    def sleep(seconds):
        clock.cpu += min(max(clock.spins_until - clock.now, 0), seconds)
        clock.now += seconds

    def call(name, seconds):
        assert order[-1:] == [name] or clock.now > clock.spins_until
        order.extend([name] * (order[-1:] != [name]))
        clock.now += seconds * (2 if len(order) < 3 else 1)
        clock.spins_until = clock.now + 0.1

    fake = SimpleNamespace(
        perf_counter=lambda: clock.now, process_time=lambda: clock.cpu, sleep=sleep
    )
    for timer in bench_timing, timing:
        monkeypatch.setattr(timer, "time", fake)
    best = bench_timing.race({"a": lambda: call("a", 1e-4), "b": lambda: call("b", 3)})
    assert best == pytest.approx({"a": 1e-4, "b": 3}) and order == ["a", "b", "a", "b"]

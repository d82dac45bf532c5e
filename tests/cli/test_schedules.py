"""The choice of schedule and --kernel, seen through `dump`."""

import json
from pathlib import Path

import pytest

import tcsched as tc
from tests.tune.tuning import product, store

DUMP = "dump mm.tc --shape M=40,K=50,N=60"
LARGER = "dump mm.tc --shape M=44,K=52,N=64"


def params(decisions=None, **parts):
    return json.dumps({"format": "tcsched.params", "version": 1, "decisions": decisions} | parts)


def schedule(command, line, *words):
    return tc.Schedule.from_json(command.output(line, *words, "--format", "schedule"))


@pytest.mark.parametrize("place", ["", "--target sm_80", "--target apple-m1"])
@pytest.mark.parametrize("form", ["params", "schedule"])
def test_what_was_dumped_gives_the_same_kernel(command, place, form):
    text = command.output(f"{DUMP} {place} --format {form}")
    Path("saved").write_text(text)
    loops = command.output(f"{DUMP} {place}")
    assert command.output(f"{DUMP} {place} --kernel saved") == loops
    assert command.output(f"{DUMP} {place} --format {form} --kernel", text) == text


def test_the_database_comes_first_unless_it_is_bypassed(command, own_cache):
    default, plain = schedule(command, DUMP), command.output(f"{DUMP} --format params")
    stored = store(True, product(40, 50, 60), {"C.pack.A": True})
    assert schedule(command, DUMP) == stored != default
    assert schedule(command, f"{DUMP} --no-cache") == default
    assert schedule(command, f"{DUMP} --kernel", plain) == default
    tuned = command.output(f"{DUMP} --format params")
    assert schedule(command, f"{DUMP} --no-cache --kernel", tuned) == stored


def test_another_size_gets_the_prediction(command, own_cache):
    store("db", product(40, 50, 60), {"C.pack.A": True})
    for flag, packs in ("--cache db", True), ("", False):
        decisions = json.loads(command.output(f"{LARGER} {flag} --format params"))["decisions"]
        assert decisions["C.pack.A"] is packs


def test_params_from_another_shape_move_with_a_warning(command):
    text = command.output(f"{DUMP} --format params --kernel", params({"C.pack.A": True}))
    status, out, err = command(f"{LARGER} --format params --kernel", text)
    assert status == 0 and json.loads(out)["decisions"]["C.pack.A"] is True
    assert err.startswith("tcsched: warning: the params are for another") and "C.cut is 52" in err
    assert "takes no decision" in command.error(f"{DUMP} --target sm_80 --kernel", text)


def test_a_later_release_passes_over_a_decision_that_it_has_dropped(command, monkeypatch):
    text = command.output(f"{DUMP} --format params")
    older = text.replace('"decisions": {', '"decisions": {"C.gone": 1,')
    assert "takes no decision 'C.gone'" in command.error(f"{DUMP} --kernel", older)
    monkeypatch.setattr("tcsched.cli.params.version", lambda _: "99")
    status, out, err = command(f"{DUMP} --kernel", older)
    assert (status, out) == (0, command.output(DUMP)) and "'C.gone' is not decided" in err


def test_steps_by_hand_are_taken_as_they_are_and_have_no_params(command):
    for nest in (product(40, 50, 60), product(40, 50, 60).copy().split("C.n", 7)):
        text = nest.schedule.to_json()
        assert command.output(f"{DUMP} --kernel", text).strip() == str(nest).strip()
        source = command.output(f"{DUMP} --format llvm --kernel", text)
        assert source.strip() == tc.build(nest, schedule=tc.Schedule()).source.strip()
    assert "has no params" in command.error(f"{DUMP} --format params --kernel", text)


def test_the_program_is_printed_after_each_pass(command):
    def passes(*flags):
        text = command.output(f"{DUMP} --format passes", *flags)
        return dict(part.split("\n", 1) for part in text.split("// after ")[1:])

    on_cpu = passes("--kernel", tc.Schedule().to_json())
    assert "C[m, n] += A[m, k] * B[k, n]" in on_cpu["statements"]
    assert "C[m * 60 + n] += A[m * 50 + k] * B[k * 60 + n]" in on_cpu["flatten"]
    on_gpu = passes("--target", "sm_80")
    assert "insert_barriers" in on_gpu.keys() - on_cpu.keys()
    assert "threadIdx" in on_gpu["lower_threads"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["params", "schedule"])
def test_a_file_that_windows_saved(command, encoding, form):
    text = command.output(f"{DUMP} --format {form} --kernel", params({"C.pack.A": True}))
    Path("saved").write_text(text, encoding, newline="\r\n")
    assert command.output(f"{DUMP} --format {form} --kernel saved") == text


RACE = {"primitive": "parallel", "args": ["C.k"], "options": {}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (params({"C.unrol": 2}), "did you mean 'C.unroll'"),
        (params({"D.tile": 2}), "takes no decision 'D.tile'"),
        (params({"C.unroll": 3}), "'C.unroll' cannot be 3"),
        (params({"C.order": ["m", "x"]}), 'cannot be ["m", "x"]'),
        (params({"C.unroll": 2.5}), "2.5 is not the value"),
        (params({}, version=2), "version 2"),
        (params({}, version="1"), "must be a whole number, not '1'"),
        (params({}, decision={}), "did you mean 'decisions'"),
        (params(), "not a table"),
        (params({"C.unroll": 2}).replace("2}", '2, "C.unroll": 4}'), "given twice"),
        ('{"C.unroll": 2}', 'no known "format"'),
        pytest.param('{"a":' * 100_000, "not JSON", id="deep"),
        ("nest.split('C.m', open('ran', 'w'))", "not JSON"),
        ("none.json", "cannot read 'none.json'"),
        (json.dumps({"format": "tcsched.schedule", "version": 1, "steps": [RACE]}), "step 1"),
    ],
)
def test_a_bad_kernel_is_refused(command, text, message):
    assert message in command.error(f"{DUMP} --kernel", text)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("flags", "sign"),
    [
        ("--format asm --target x86-64-v3", "%ymm"),
        ("--format asm --target neoverse-n1", "fmla"),
        ("--format cuda --target sm_90", "__global__"),
    ],
)
def test_code_for_hardware_that_is_not_here(command, flags, sign):
    assert sign in command.output(f"{DUMP} {flags}")


def test_ptx_needs_no_gpu_but_an_architecture_that_the_compiler_has(command):
    pytest.importorskip("cuda.bindings")
    line = "dump mm.tc --shape M=4,K=4,N=4 --format ptx --target"
    assert ".target sm_75" in command.output(line, "sm_75")
    for form in ("ptx", "loops"):
        assert "has dropped sm_35" in command.error(line, "sm_35", "--format", form)


@pytest.mark.parametrize(
    ("flags", "sign"),
    [
        ("--format llvm", "define i32 @mine("),
        ("--format asm --target x86-64-v3", "\nmine:"),
        ("--format asm --target apple-m1", "\n_mine:"),
        ("--format cuda --target sm_80", " mine("),
        ("--format ptx --target sm_80", ".entry mine("),
    ],
)
def test_the_code_has_the_name_that_is_given(command, flags, sign):
    if "ptx" in flags:
        pytest.importorskip("cuda.bindings")
    code = command.output(f"dump gemm --shape 4,4,4 --name mine {flags}")
    assert sign in code and "kernel" not in code


def test_several_launches_are_numbered(command):
    Path("f.tc").write_text("def f(float(N) X) -> (S, Y) { S +=! X(i)\n Y(i) = X(i) / S }")
    code = command.output("dump f.tc --shape N=1000000 --format cuda --target sm_80 --name mine")
    assert " mine_0(" in code and " mine_1(" in code


@pytest.mark.parametrize("name", ["a b", "malloc", "tc"])
def test_a_name_that_would_spoil_the_code_is_refused(command, name):
    assert "another name" in command.error(f"{DUMP} --format cuda --target sm_80 --name", name)


def test_a_device_is_no_target(command):
    assert "did you mean --device cuda?" in command.error(f"{DUMP} --target cuda", status=2)

"""The parser, the error lines, and what needs a process of its own."""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from tcsched.cli.parser import _parser
from tests.test_docs import text_of

MM = "mm.tc --shape M=8,N=8,K=8"


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tcsched", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "argparse" in imported and not imported & {"numpy", "llvmlite", "islpy", "rich", "lark"}
    assert done.stdout.startswith("usage: tcsched")


def test_version(command):
    assert command.output("--version") == f"tcsched {version('tcsched')}\n"


PROBLEM = (
    "--shape --dtype=float32|float64|int8x4|int8 --layout --name --device --kernel --cache "
    "--no-cache"
)
METRIC = "--metric=tflops|ms|us:tflops"
# Released, and so never to change: each flag, with its choices and its default.
FROZEN = {
    "": "--version",
    "bench": f"{PROBLEM} {METRIC} --suite=custom|deepbench:custom --json --markdown --plot",
    "search": f"{PROBLEM} {METRIC} --budget --exhaustive --seed",
    "dump": f"{PROBLEM} --target --format=loops|schedule|params|passes|llvm|asm|cuda|ptx:loops",
    "run": f"{PROBLEM} -o --output --force",
    "export": f"{PROBLEM} --target -o --output --dynamic --force",
    "cache": "",
    "cache list": "--cache",
    "cache merge": "--cache",
    "cache export": "--cache",
    "cache clear": "--cache --tuning",
    "doctor": "",
}


def surface(parser, name=""):
    flags = set()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from surface(inner, f"{name} {word}".strip())
            continue
        tail = f"={'|'.join(action.choices)}" if action.choices else ""
        tail += f":{action.default}" if action.choices and action.default else ""
        flags |= {flag + tail for flag in action.option_strings}
    yield name, flags - {"-h", "--help"}


def test_commands_and_flags_are_frozen():
    assert dict(surface(_parser())) == {name: set(text.split()) for name, text in FROZEN.items()}


def test_sigterm_in_the_middle_of_a_write_leaves_nothing(command, monkeypatch):
    np.save("a.npy", np.ones((2, 2), np.float32))
    monkeypatch.setattr("tcsched.cli.run.write_array", lambda *_, **__: signal.raise_signal(15))
    assert command("run mm.tc a.npy a.npy") == (143, "", "")
    assert sorted(os.listdir()) == ["a.npy", "mm.tc"]


@pytest.mark.parametrize("name", ["bench", "search", "dump", "run", "export", "cache clear"])
def test_every_flag_is_in_the_manual(command, name):
    usage = command.output(f"{name} --help").partition("\n\n")[0]
    flags = set(re.findall(r"\[(-[\w-]+)|\| (-[\w-]+)", usage)) - {("-h", "")}
    assert flags and [x for x in map("".join, flags) if x not in text_of("docs/cli.md")] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give a command: bench"),
        ("cache", "give a command: list"),
        ("tune gemm", "invalid choice: 'tune'"),
        ("dump", "required: OPERATOR"),
        ("dump gemm --shpae=1", "did you mean '--shape'"),
        ("dump gemm --form ptx", "unknown argument '--form'"),
        ("dump gemm extra", "unknown argument 'extra'"),
        ("run mm.tc a.npy -x", "unknown argument '-x'"),
        ("dump gemm --device tpu", "'tpu' is not cpu, cuda"),
        ("dump gemm --device cpu --target sm_80", "not allowed with"),
        ("dump gemm --cache a --no-cache", "not allowed with"),
        ("dump gemm --device cpu --format ptx", "is for a GPU"),
        ("dump gemm --target sm_80 --format asm", "is for a CPU"),
        ("dump gemm --cache folder/", "not the name of a file"),
        ("export gemm --dynamic M", "is for a .tc file"),
        ("search gemm --budget nan", "seconds above 0"),
        ("search gemm --seed 1.5", "whole number"),
    ],
)
def test_a_wrong_command_line(command, line, message):
    assert message in command.error(line, status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench gemm --shape 1,2", "takes 3 numbers"),
        ("bench conv --shape 1,4,4,1,1,1,1,7,7,0,0,0,1,1,1", "larger"),
        ("bench gemm --shape 9000000,9000000,9000000", "too large"),
        ("search gemm --shape 9000000,9000000,9000000", "too large"),
        ("dump none.tc", "cannot read 'none.tc': No such file"),
        ("dump /dev/null", "expected 'def'"),
        ("run mm.tc mm.tc mm.tc", "numpy.save did not write it"),
        ("dump /dev/zero", "over 16 MiB"),
        (f"dump {MM} --target sm_7x", "not a GPU architecture"),
        (f"dump {MM} --target pentium", "x86-64-v3"),
        (f"dump {MM} --cache typo", "no tuning database 'typo.cuda'"),
        (f"dump {MM} --device 3", "there is no GPU 3"),
    ],
)
def test_bad_input(command, monkeypatch, line, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert message in command.error(line)


def test_a_source_error_shows_its_place(command):
    Path("bad.tc").write_text("def f(float(N) X) -> (Y) {\n  Y(i) = Z(i)\n}")
    status, out, err = command("dump bad.tc --shape N=4")
    first, source, caret = err.splitlines()
    assert (status, out) == (1, "") and "bad.tc: line 2" in first
    assert source[caret.index("^")] == "Z"


def test_ctrl_c_is_quiet(command, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("tcsched.cli.problems.load", interrupt)
    assert command(f"dump {MM}") == (130, "", "")


def test_a_closed_pipe_is_quiet(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "tcsched", "--version"]
    done = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_doctor_says_why_a_back_end_cannot_be_used(command, monkeypatch, own_cache):
    monkeypatch.setenv("PATH", "")
    own_cache.mkdir()
    (own_cache / "tuning.sqlite").write_text("rubbish")
    report = command.output("doctor")
    assert re.search(r"cpu +usable", report)
    assert re.search(r"cuda-sim +not usable: .*no g\+\+", report)
    assert re.search(r"tuning +not usable: .*not a database", report)


def test_the_examples_of_the_manual_run(command, own_cache, short_search, monkeypatch):
    monkeypatch.setattr("tcsched.cli.doctor._runs", lambda target: "usable")  # g++ takes seconds
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", text_of("docs/cli.md"), re.M | re.S)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        for line in code.replace("\\\n", "").splitlines():
            program, *words = shlex.split(line)
            if program != "tcsched":
                subprocess.run(line, shell=True, check=True)
            elif words[-2:-1] == [">"]:
                Path(words[-1]).write_text(command.output("", *words[:-2]))
            else:
                command.output("", *words)
    assert (np.load("total.npy"), list(np.load("result.npy"))) == (7, [1, -1, -3, -5])
    assert all(map(os.path.exists, ["mm.h", "mm.o", "saxpy.h", "saxpy.o"]))
    assert command.output("cache list").startswith("2 tuned schedules")

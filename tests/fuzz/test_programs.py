"""A slice of the fuzzer, and proof that it notices faults."""

import ast
import signal
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tcsched as tc
from tests.fuzz import interpreter, programs
from tests.fuzz.expressions import Scope
from tests.fuzz.generator import draw
from tests.fuzz.tree import Name, Number, Read, Statement
from tests.fuzz.workers import outcomes


def test_random_programs_agree_with_the_interpreter():
    counts = Counter()
    for seed in range(40):
        programs.check_program(seed, counts, gpu_share=0.1)
    runs = " ".join(name for section, name in counts if section == "runs")
    assert all(x in runs for x in ("reference", "cpu default", "cpu sampled", "cpu steps", "sim"))
    exact, tight, loose, unchecked = (counts["elements compared", x] for x in programs.LEVELS)
    assert exact + tight > 3 * (loose + unchecked)


def test_a_bare_size_on_the_left_is_a_scatter():
    scope = Scope({}, {"p0": 2}, {"p0": "int32"})
    tensor, _ = interpreter.run(scope, Statement(Read("T", (Name("p0"),)), "+=!", Number(5)))
    assert tensor.value.data.tolist() == [0, 0, 5]


@pytest.mark.gpu
def test_random_programs_on_a_gpu(real_gpu):
    for seed in range(20):
        programs.check_program(seed, Counter(), "cuda", gpu_share=1)


def test_the_interpreter_does_not_use_the_compiler():
    seen, todo = set(), {"tests.fuzz.generator"}
    while todo:
        seen.add(module := todo.pop())
        path = Path(__file__).with_name(module.rpartition(".")[2] + ".py")
        assert "import tcsched" not in path.read_text() and "from tcsched" not in path.read_text()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tests.fuzz"):
                is_package = node.module == "tests.fuzz"
                todo |= {f"tests.fuzz.{x.name}" if is_package else node.module for x in node.names}
        todo -= seen
    assert "tests.fuzz.interpreter" in seen


def caught(monkeypatch, spoil, cases):
    """The messages of the checks that fail once `spoil` has had the first result of each call."""
    call, messages = tc.Op.__call__, []

    def faulty(op, *inputs, **options):
        results = call(op, *inputs, **options)
        spoil(results[0] if isinstance(results, tuple) else results, inputs)
        return results

    monkeypatch.setattr(tc.Op, "__call__", faulty)
    for case in cases:
        try:
            programs.Run(case, "reference", "default", "seed", Counter()).check()
        except AssertionError as error:
            messages.append(str(error))
    return messages


def small_cases(dtype, count):
    """Cases whose first result is a `dtype`, and ends in a number that rounding hardly moves."""

    def suits(case):
        first = next(iter(case.expected.values()), None)
        if case.error or not (
            first and first.dtype == dtype and case.points < 500 and first.value.data.size
        ):
            return False
        return first.value.slack.flat[-1] < 1e-5 * abs(first.value.data.flat[-1]) < 1e4

    return islice(filter(suits, (draw(seed, small=True) for seed in range(1000))), count)


@pytest.mark.parametrize("dtype", ["int32", "float"])
def test_one_slightly_wrong_element_is_noticed(monkeypatch, dtype):
    def spoil(result, inputs):
        result.flat[-1] += 1 if dtype == "int32" else 1e-4 * result.flat[-1]

    messages = caught(monkeypatch, spoil, small_cases(dtype, 10))
    assert sum(x.startswith("1 of") for x in messages) == 10


def test_a_write_to_an_input_is_noticed(monkeypatch):
    def spoil(result, inputs):
        for array in inputs:
            if type(array) is not int and not np.shares_memory(array, result):
                array[...] = array == 0

    (message,) = caught(monkeypatch, spoil, small_cases("float", 1))
    assert "a write to an input" in message


def read_one_past_the_end(seed, counts):
    """Only seed 1 does so, after each call, with a kernel and an input that it takes for longer."""
    last = tc.define("def f(byte(N) X) -> y { y = X(N - 1) }").compile((2,))

    def spoil(result, inputs):
        for array in inputs:
            if type(array) is not int and array.flags.c_contiguous and array.size:
                last(as_strided(array.reshape(-1).view("u1")[-1:], (2,), (seed % 2,)))

    with pytest.MonkeyPatch.context() as patch:
        counts["failures"] = len(caught(patch, spoil, small_cases("float", 4)))


def test_a_read_past_the_end_is_a_crash_that_names_its_seed():
    found = list(outcomes(read_one_past_the_end, [0, 1], workers=1, patience=600))
    assert found[0] == (0, {"failures": 0}, None)
    assert found[1][0] == 1 and found[1][2].endswith((str(-signal.SIGSEGV), str(-signal.SIGBUS)))


def hang(seed, counts):
    time.sleep(600)


def test_a_hang_names_its_seed():
    ((seed, _, failure),) = outcomes(hang, [5], workers=1, patience=0.1)
    assert seed == 5 and "hang" in failure

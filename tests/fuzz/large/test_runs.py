"""A slice of the fuzzer at real sizes, and proof that its checks can fail."""

from collections import Counter

import pytest

import tcsched as tc
from tcsched.autoschedule.cpu import space
from tcsched.codegen.llvm import scalars
from tests.fuzz.large import cases, runs


@pytest.mark.parametrize("seed", range(24))
def test_large_cases(seed):
    runs.check_case(seed, Counter())


def test_a_wrong_element_is_found(monkeypatch):
    case = cases.draw_case(3)
    case.expected.flat[-1] += 1
    monkeypatch.setattr(runs, "draw_case", lambda seed: case)
    with pytest.raises(AssertionError, match=r"^1 of \d+ elements are wrong"):
        runs.check_case(3, Counter(), target="cpu")


def test_a_slow_compilation_is_found():
    with pytest.raises(AssertionError, match="it compiled in"):
        runs.check_case(3, Counter(), slow=0)


def test_a_refused_default_schedule_is_found(monkeypatch):
    monkeypatch.setattr(space, "inline", lambda draft: draft.do("unroll", "nothing"))
    with pytest.raises(RuntimeWarning, match="the default schedule was refused"):
        runs.check_case(3, Counter())


def test_a_dot_instruction_of_llvms_own_is_found(monkeypatch):
    monkeypatch.setattr(scalars, "_opaque", lambda vector, target: vector)
    op = tc.define("def f(uint8(M,K) A, int8(K) x) -> (y) { y(m) +=! A(m,k) * x(k) }")
    kernel = op.compile((768, 768), (768,), target="cpu:cascadelake")
    assert runs.unasked(kernel.assembly, kernel.source) == {"vpdpbusd"}

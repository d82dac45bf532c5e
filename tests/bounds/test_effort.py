"""The work of a proof depends on its question alone, so a schedule loads everywhere or nowhere."""

import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import islpy
import pytest

import tcsched as tc
from tcsched.bounds import effort, solver
from tcsched.bounds.linear import Row
from tcsched.loopnest import state
from tcsched.loopnest.nest import state_of
from tcsched.support.memo import clear_tables
from tcsched.verify.verifier import verify
from tests.loopnest.programs import BLUR, MATMUL

CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
STENCIL = "def f(float(M,N) X) -> Y { R(r,c) = X(r,c) + X(r,c + 1)  Y(y,x) = R(y,x) + R(y + 1,x) }"


def shuffle(nest, factors):
    """Each round makes the indices harder."""
    for factor in factors:
        nest.split(nest.loops[0], factor)
        nest.reorder(*nest.loops[::-1]).fuse(*nest.loops)
    return nest


def doubling():
    return tc.define("def f(float(N) X) -> Y { Y(i) = 2 * X(i) }").loop_nest((1000,))


def take_steps():
    """Rewrites, a replay, symbolic sizes, hard questions, and a refusal with its advice."""
    MATMUL.nest('split("C.k", 3).rfactor("C.k_inner").cache_read("A", "C.m")')
    MATMUL.nest('split_with_tail("C.n", 2).cache_write("C", "C.m")')
    BLUR.nest('compute_at("R", "Y.y").reorder("Y.x", "Y.y")')
    BLUR.nest('compute_inline("R")')
    nest = tc.define(STENCIL, dynamic=("M", "N")).loop_nest((9, 9)).tile("Y.y", "Y.x", 3, 5)
    nest.compute_at("R", "Y.y_inner").store_at("R", "Y.x_outer").parallel("Y.y_outer")
    shuffle(doubling(), (3, 5, 7))
    with suppress(tc.ScheduleError):
        MATMUL.nest().parallel("C.k")


def work_of_steps():
    spent = []

    @contextmanager
    def allowance(work):
        with effort.allowance(work) as meter:
            try:
                yield meter
            finally:
                spent.append(work - meter.left)

    with mock.patch.object(state, "allowance", allowance):
        take_steps()
    return spent


@pytest.fixture(scope="module")
def cold():
    clear_tables()
    spent = work_of_steps()
    assert len(spent) > 20 and min(spent) > 0
    return spent


def test_memo_tables_change_nothing(cold):
    assert work_of_steps() == cold
    effort._remembered.cache_clear()  # any table in front of this one is still full
    assert work_of_steps() == cold


def test_tables_that_are_emptied_in_mid_proof_change_nothing(cold, monkeypatch):
    calls, ask = itertools.count(), solver._ask

    def forgetful(*question):
        if next(calls) % 3 == 0:
            effort._remembered.cache_clear()
        return ask(*question)

    clear_tables()
    monkeypatch.setattr(solver, "_ask", forgetful)
    assert work_of_steps() == cold
    assert next(calls) > 50


def test_earlier_questions_and_other_threads_change_nothing(cold):
    clear_tables()
    with ThreadPoolExecutor(1) as pool:
        tc.infer_bounds(shuffle(doubling(), (11, 3)).root_stmt)
        assert pool.submit(work_of_steps).result() == cold


def test_a_new_process_with_another_hash_seed_counts_the_same(cold):
    code = f"from {__name__} import work_of_steps; print(work_of_steps())"
    root, environment = Path(__file__).parents[2], os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, env=environment)
    assert json.loads(printed) == cold


@pytest.mark.parametrize("tick", [0, 1000], ids=["frozen", "racing"])
def test_the_clock_neither_refuses_a_step_nor_lets_a_proof_go_on(cold, monkeypatch, tick):
    readings = itertools.count(0, tick)
    clear_tables()
    with monkeypatch.context() as patch:
        for name in CLOCKS:
            patch.setattr(time, name, lambda: next(readings))
        assert work_of_steps() == cold
        patch.setattr(state, "STEP_WORK", max(cold))
        patch.setattr(state, "WORK_PER_STATEMENT", 0)
        take_steps()
        with pytest.raises(tc.ScheduleError, match="takes too long"):
            shuffle(doubling(), (3, 5, 7, 11) * 2)


def test_an_answer_is_paid_for_once_in_each_allowance():
    @effort.metered
    def fibonacci(n):
        effort.spend(1000)
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    for _ in ("found", "remembered"):
        with pytest.raises(effort.TooHard), effort.allowance(30_999):
            fibonacci(30)
        with effort.allowance(32_000):
            assert fibonacci(30) == fibonacci(30) == 832040


def questions_of(job):
    """The arguments of each hard question that a job puts to isl, with the work that it cost."""
    found, ask = [], solver._ask

    def recorded(*question):
        before = effort.spend(0)
        answer = ask(*question)
        found.append((question, before - effort.spend(0)))
        return answer

    clear_tables()
    with mock.patch.object(solver, "_ask", recorded):
        job()
    return [pair for pair in found if pair[1] > 5000]


def test_a_used_context_counts_as_a_new_one_does(monkeypatch):
    questions = questions_of(lambda: shuffle(doubling(), (3, 5, 7)))
    assert len(questions) > 1
    attempt = solver._attempt
    monkeypatch.setattr(solver, "_SPARE_BLOCKS", 0)
    monkeypatch.setattr(  # the first attempt would leave blocks behind
        solver, "_attempt", lambda *args: attempt(*args) if args[-1] >= solver._EASY else None
    )
    for question, work in questions:
        solver._idle.context = islpy.Context()
        with effort.allowance() as meter:
            solver._ask(*question)
        assert effort.DEFAULT_WORK - meter.left == work


def test_a_step_pays_only_for_what_it_adds_to_the_proof(monkeypatch):
    """The last step would be refused if the hard indices of Y were charged again."""
    source = "def f(float(N) X) -> (Y, Z) { Y(i) = 2 * X(i)  Z(j) = X(j) }"
    nest = tc.define(source).loop_nest((1000,))
    for factor in (3, 5, 7):
        nest.split(nest.loops[0], factor).reorder(*nest.loops[1::-1]).fuse(*nest.loops[:2])
    with effort.allowance() as meter:
        assert verify(state_of(nest).tree) is None
    monkeypatch.setattr(state, "WORK_PER_STATEMENT", 0)
    monkeypatch.setattr(state, "STEP_WORK", (effort.DEFAULT_WORK - meter.left) // 2)
    assert nest.copy().split("Z.j", 8).loops[1:] == ["Z.j_outer", "Z.j_inner"]
    clear_tables()
    assert nest.copy().split("Z.j", 8).undo().unroll("Z.j").loops[1:] == ["Z.j"]


@pytest.mark.parametrize(("factor", "least", "most"), [(5, 10**6, 10**7), (2**23, 4000, 12_000)])
def test_a_projection_gets_fewer_operations_the_larger_its_numbers(factor, least, most):
    """With large ones, 12,000 operations can take a second, and 30,000 a quarter of a minute."""
    rows = [Row((("x", 1), ("y", -factor)), 0, True), Row((("y", 1),), 0, False)]
    with (
        mock.patch.object(solver, "_attempt", return_value=None) as attempt,
        pytest.raises(effort.TooHard),
    ):
        solver.project_out(rows, {"y"})
    assert least < attempt.call_args.args[-1] < most


def test_an_interrupted_proof_changes_nothing(cold):
    for stop in (1, 45):
        clear_tables()
        calls, has_done = itertools.count(), solver._has_done

        def interrupted(*question, stop=stop, calls=calls, has_done=has_done):
            if next(calls) == stop:
                raise KeyboardInterrupt  # while the context still has its cap
            return has_done(*question)

        with mock.patch.object(solver, "_has_done", interrupted), pytest.raises(KeyboardInterrupt):
            take_steps()
        assert work_of_steps() == cold


def test_steps_within_the_limits_leave_no_contexts_behind(monkeypatch):
    """islpy never frees one."""
    take_steps()
    clear_tables()
    monkeypatch.setattr(islpy, "Context", None)
    take_steps()
    assert effort._remembered.cache_info().misses > 100

"""A new `Op` remembers nothing, so it stands for a new process unless the test starts one."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tcsched as tc
from tcsched.autoschedule import default
from tcsched.driver import cache as entries
from tcsched.driver.dispatch import CallOptions
from tcsched.driver.kernel import executable_of
from tcsched.errors import ScheduleError
from tcsched.frontend.tc import programs
from tcsched.hardware.host import host
from tcsched.loopnest import history, state
from tcsched.loopnest.nest import state_of
from tcsched.loopnest.state import ScheduledProgram
from tcsched.op import operator_of
from tcsched.runtime import cache
from tcsched.runtime.cpu import jit
from tcsched.targets import cpu, target_named
from tests.helpers import is_stored, numbers
from tests.tune.tuning import MATMUL, product, store

ADD = "def f(float(M,N) X) -> (Y) { Y(i,j) = X(i,j) + 1 }"
BLUR = "def f(float(M,N) X) -> (Y) { Y(i,j) = X(2 * i, j) + X(2 * i + 1, j) }"
X = numbers(6, 8)
CODE = entries._code.__wrapped__  # a fixture replaces it


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))


def without_parser(monkeypatch):
    monkeypatch.setattr(programs, "parse_text", lambda text: pytest.fail("it parsed"))


def test_a_new_process_loads_no_compiler_until_the_package_is_edited(tmp_path):
    package = tmp_path / "copy" / "tcsched"
    shutil.copytree(Path(tc.__file__).parent, package)
    script = f"""import sys, tcsched as tc
y = tc.define({ADD!r})([[1, 2]])
print(y, *sorted({{"lark", "tcsched.loopnest.state"}} & {{*sys.modules}}))"""

    def run():
        environment = os.environ | {"PYTHONPATH": str(package.parent)}
        return subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)

    compiled = "[[2. 3.]] lark tcsched.loopnest.state\n"
    assert [run(), run()] == [compiled, "[[2. 3.]]\n"]
    with open(package / "codegen" / "llvm" / "emit.py", "a") as file:
        file.write("\n")
    assert run() == compiled


def test_a_stored_kernel_does_all_that_a_new_one_does():
    new, stored = (tc.define(ADD).compile(X) for _ in range(2))
    assert (is_stored(new), is_stored(stored)) == (False, True)
    np.testing.assert_array_equal(stored(X), X + 1)
    assert (stored.schedule, stored.source, repr(stored)) == (new.schedule, new.source, repr(new))
    np.testing.assert_array_equal(stored(X=X[::-1, ::-1]), X[::-1, ::-1] + 1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(stored))(X), X + 1)
    assert stored.prepare_outputs().shape == X.shape
    with pytest.raises(tc.ArgumentError, match="dimension 0 of 'X' must be 6"):
        stored(X[:2])


def test_the_loops_of_a_stored_kernel_are_proved_once_and_with_no_limit(monkeypatch):
    new, stored = (tc.define(MATMUL).compile((40, 50), (50, 60)) for _ in range(2))
    proved, prove = [], state.prove
    for module in state, history:
        monkeypatch.setattr(module, "prove", lambda tree: proved.append(prove(tree)))
    monkeypatch.setattr(state, "_work_for", lambda tree: 0)
    assert is_stored(stored) and stored.source == new.source
    assert len(stored.schedule) > len(proved) == 1


@pytest.mark.parametrize("taken", [0, 1, 2])
def test_a_stored_kernel_has_its_steps_in_the_order_of_their_effect(taken):
    source = "def f(float(M,N) X) -> (Y) { T(i,j) = 2 * X(i,j)  Y(i,j) = T(i,j) + T(i + 1, j) }"
    nest = tc.define(source).loop_nest(X).compute_at("T", "Y.i").reorder("Y.j", "Y.i")
    assert [step.name for step in state_of(nest).history] == ["reorder", "compute_at"]
    start = tc.define(source).loop_nest(X).apply(tc.Schedule(nest.schedule.steps[:taken]))
    new, stored = (tc.build(start, schedule=nest.schedule) for _ in range(2))
    assert is_stored(stored) and (stored.source, stored.schedule) == (new.source, nest.schedule)
    np.testing.assert_array_equal(stored(X[::-1]), 2 * (X[:-1] + X[1:])[::-1])


def test_a_dropped_kernel_is_freed_at_once():
    tc.define(ADD)(X)
    op = tc.define(ADD)
    gc.disable()
    try:
        executable = weakref.ref(executable_of(op.compile(X)))
        del op
        assert executable() is None
    finally:
        gc.enable()


def test_checks_starting_values_and_warnings_are_stored_too(monkeypatch):
    source = "def f(float(N) T, int32(M) I, int32 K) -> (Y) { Y(k) max= T(I(i)) where k in 0:K }"
    table, rows = np.float32([-3, -2, -1]), np.int32([0, 1])
    tc.define(source).compile(table, rows, 2)
    without_parser(monkeypatch)
    op = tc.define(source)
    with pytest.warns(UserWarning, match="'Y' has no value before its first 'max='"):
        assert op(table, rows, 2).tolist() == [-2, -2]
    into = np.float32([5, -5])
    assert op(table, rows, 2, outputs=into).tolist() == [5, -2]
    with pytest.raises(IndexError, match="a subscript of 'T'"):
        op(table, rows + 2, 2, outputs=into)
    with pytest.raises(tc.ArgumentError, match="compiled for K=2, not 3"):
        op.compile(table, rows, 2)(table, rows, 3)


def test_hazard_19_whatever_shapes_the_code_is_in_the_key(monkeypatch):
    def split(factor):
        return tc.define(ADD).loop_nest(X).split("Y.j", factor).schedule

    both = ADD + ADD.replace("def f", "def g").replace("+ 1", "+ 3")
    calls = [
        lambda: tc.define(ADD).compile(X),
        lambda: tc.define(ADD.replace("+ 1", "+ 2")).compile(X),
        lambda: tc.define(both, "f").compile(X),
        lambda: tc.define(both, "g").compile(X),
        lambda: tc.define(ADD, dynamic=("M",)).compile(X),
        lambda: tc.define(ADD).compile(X[:5]),
        lambda: tc.define(ADD).compile(np.asfortranarray(X)),
        lambda: tc.define(ADD).compile(X, outputs=np.asfortranarray(X)),
        lambda: tc.define(ADD).compile(X, options="single_thread"),
        lambda: tc.define(ADD).compile(X, schedule=split(2)),
        lambda: tc.define(ADD).compile(X, schedule=split(4)),
    ]
    assert not any(is_stored(call()) for call in calls)
    assert all(is_stored(call()) for call in calls)
    others = [
        (cpu, "host", lambda: replace(host(), threads=host().threads + 1)),
        (cpu, "host", lambda: replace(host(), target=replace(host().target, cpu="other"))),
        (jit, "version", lambda: "99"),
    ]
    for other in others:
        with monkeypatch.context() as patch:
            patch.setattr(*other)
            assert not is_stored(calls[0]())


def test_another_release_of_a_library_gives_other_keys(monkeypatch, tmp_path):
    codes = [CODE()]
    monkeypatch.setattr(np, "__version__", "99")
    codes.append(CODE())
    (tmp_path / "islpy.py").touch()
    monkeypatch.delitem(sys.modules, "islpy", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert len({*codes, CODE()}) == 3


def test_a_newly_tuned_schedule_takes_effect_and_spares_other_programs():
    def kernel(**how):
        return tc.define(MATMUL).compile((40, 50), (50, 60), **how)

    untuned = kernel().schedule
    first = store(True, product(40, 50, 60), {"C.unroll": 4, "C.cut": 32})
    assert untuned != first == kernel().schedule == kernel().schedule
    assert is_stored(kernel()) and kernel(cache=False).schedule == untuned
    tc.define(ADD).compile(X)
    store(True, product(48, 50, 60), {"C.unroll": 2})
    assert is_stored(tc.define(ADD).compile(X)) and not is_stored(kernel())
    tc.Database().path.unlink()
    assert kernel().schedule == untuned


def test_a_database_that_goes_bad_is_reported_in_spite_of_an_entry(tmp_path):
    tc.define(ADD)(X, cache=tmp_path / "a")
    (tmp_path / "a.cuda").write_text("no database" * 20)
    with pytest.raises(tc.ArgumentError, match="cannot use the tuning database"):
        tc.define(ADD)(X, cache=tmp_path / "a")


def test_dynamic_sizes_need_the_parser_only_when_they_are_new(monkeypatch):
    tc.define(BLUR, dynamic=("M", "N"))(X)
    op = tc.define(BLUR, dynamic=("M", "N"))
    with monkeypatch.context() as patch:
        without_parser(patch)
        np.testing.assert_array_equal(op(X), X[::2] + X[1::2])
    more = numbers(11, 3)
    np.testing.assert_array_equal(op(more), more[:10:2] + more[1::2])
    assert op.compile(more) is op.compile(X) and is_stored(op.compile(X))
    with pytest.raises(tc.ArgumentError, match="these loops do not cover M=2147483648"):
        op.compile(X).prepare_outputs((2**31, 1))


def test_a_proof_that_waits_for_the_sizes_is_still_made(monkeypatch):
    fused = tc.define(ADD, dynamic=("N",)).loop_nest(X).fuse("Y.i", "Y.j").schedule
    tc.define(ADD, dynamic=("N",))(X, schedule=fused)
    op, proved = tc.define(ADD, dynamic=("N",)), []
    monkeypatch.setattr(ScheduledProgram, "check_sizes", lambda _, sizes: proved.append(sizes))
    np.testing.assert_array_equal(op(X[:, :3].copy(), schedule=fused), X[:, :3] + 1)
    assert is_stored(op.compile(X, schedule=fused)) and proved == [{tc.Var("N").node: 3}]


def test_damaged_entries_are_misses():
    tc.define(ADD)(X)
    for path in cache.files():
        path.write_bytes(path.read_bytes()[:-1])
    kernel = tc.define(ADD).compile(X)
    np.testing.assert_array_equal(kernel(X), X + 1)
    assert not is_stored(kernel) and is_stored(tc.define(ADD).compile(X))


def test_a_compilation_that_warned_warns_again(monkeypatch):
    def refuse(*_, **__):
        raise ScheduleError("no")

    monkeypatch.setattr(default, "apply_decisions", refuse)
    for was_stored in False, True:
        with pytest.warns(RuntimeWarning, match="the default schedule was refused") as given:
            kernel = tc.define(ADD).compile(X)
        assert is_stored(kernel) == was_stored and [x.filename for x in given] == [__file__] * 2


def test_a_compilation_that_fails_still_gives_its_warnings(monkeypatch):
    def refuse(*_, **__):
        raise ScheduleError("no")

    monkeypatch.setattr(default, "apply_decisions", refuse)
    monkeypatch.setattr(cpu.Cpu, "compile", refuse)
    with pytest.warns(RuntimeWarning, match="schedule was refused"), pytest.raises(ScheduleError):
        tc.define(ADD).compile(X)


def test_a_database_that_was_busy_is_asked_again(monkeypatch):
    def busy(path):
        raise tc.ArgumentError("it is locked")

    tuned = store(True, product(40, 50, 60), {"C.unroll": 4, "C.cut": 32})
    with monkeypatch.context() as patch:
        patch.setattr("tcsched.tune.db.store.opened", busy)
        with pytest.warns(RuntimeWarning, match="it is locked. Using the default schedule"):
            assert tc.define(MATMUL).compile((40, 50), (50, 60)).schedule != tuned
    assert tc.define(MATMUL).compile((40, 50), (50, 60)).schedule == tuned


def test_hazard_19_a_build_is_known_by_its_program_steps_and_target():
    def nest(term=1.0, rows=6, dtype="float32", strides=None, name="Y"):
        x = tc.Buffer("X", dtype, (rows, 8), strides)
        return tc.LoopNest([tc.Compute(name, (rows, 8), lambda i, j: x[i, j] * term)])

    changes = [{}, {"term": 0.0}, {"term": -0.0}, {"rows": 5}, {"dtype": "float64"}]
    changes += [{"strides": (1, 6)}, {"name": "Z"}]
    builds = [lambda change=change: tc.build(nest(**change)) for change in changes]
    builds += [lambda n=n: tc.build(nest().split("Y.j", n)) for n in (2, 4)]
    builds += [lambda x=x: tc.build(nest(), x) for x in ("cpu:znver3", "cuda:sm_80", "cuda:sm_90")]
    builds += [lambda: tc.build(nest(), schedule=tc.Schedule())]
    new, stored = ([build() for build in builds] for _ in range(2))
    assert not any(map(is_stored, new)) and all(map(is_stored, stored))
    assert [(x.schedule, x.source) for x in new] == [(x.schedule, x.source) for x in stored]
    np.testing.assert_array_equal(np.signbit(stored[2](X)), np.signbit(X * np.float32(-0.0)))


def test_hazard_19_gradients_and_injected_kernels_have_keys_of_their_own():
    source = "def f(float(N) A, float(N) B) -> (P, Q) { P(i) = A(i) * B(i)  Q(i) = 3 * A(i) }"
    a, b, g, h = X[:4]
    offered = a, b, a * b, 3 * a, g, h
    cases = [((0,), None, g * b + 3 * h), ((1,), None, g * a), ((0,), (1,), 3 * h)]
    for was_stored in False, True:
        operator = operator_of(tc.define(source))
        forward, sizes = operator.forward(((8,), (8,)))
        for wanted, seeded, expected in cases:
            gradient = operator.gradient(forward, wanted, seeded)
            values = tuple(offered[n] for n in gradient.sources)
            np.testing.assert_array_equal(gradient.call(values, sizes, CallOptions())[0], expected)
            assert [*map(is_stored, gradient.kernels.values())] == [was_stored]
        for code, threads in ("// a", 1), ("// a", 2), ("// b", 1):
            op = tc.define(ADD, inject_kernel="k", cuda_code=code)
            kernel = op.compile(X, target="cuda:sm_90", grid=[1], block=[threads])
            assert (is_stored(kernel), kernel.source) == (was_stored, code)


def test_a_stored_backward_pass_gives_way_to_a_tuned_one():
    def kernel():
        operator = operator_of(tc.define(MATMUL))
        gradient = operator.gradient(operator.forward(((40, 50), (50, 60)))[0], (0, 1))
        shapes = tuple(tuple(map(int, buffer.shape)) for buffer in gradient.signature.inputs)
        return gradient.kernel(shapes, None, CallOptions(), target_named("cpu"))

    untuned = kernel().schedule
    assert is_stored(kernel())
    nest = tc.define(MATMUL).backward_nest((40, 50), (50, 60))
    assert untuned != store(True, nest, {"A_grad.unroll": 4, "A_grad.cut": 32}) == kernel().schedule


@pytest.mark.parametrize("content", [b"junk", b'[{"system":["true"]}]', b"[7]", b"[[1,2,3]]"])
def test_an_entry_with_a_right_checksum_and_the_wrong_form_is_a_miss(monkeypatch, content):
    monkeypatch.setattr(entries, "disk", SimpleNamespace(read=lambda _: content, write=cache.write))
    np.testing.assert_array_equal(tc.define(ADD)(X), X + 1)


def test_a_process_that_outlives_an_edit_stores_nothing(monkeypatch):
    monkeypatch.setattr(entries, "is_unedited", lambda: False)
    assert not any(is_stored(tc.define(ADD).compile(X)) for _ in range(2))

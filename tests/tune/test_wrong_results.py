"""What the tuner does when the default schedule, or a stored one, is miscompiled."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.loopnest.nest import state_of
from tcsched.tune.measure.local import LocalMeasurer
from tests.tune.planted import Miscompiling
from tests.tune.tuning import MATMUL, QUICK, product, random, store

SIZES = 12, 20, 16
ONE = QUICK | {"threads": 1}


@pytest.fixture
def default():
    return tc.build(product(*SIZES), cache=False).schedule


@pytest.fixture
def miscompile(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path / "cache"))

    def plant(*schedules, invert=False):
        target = Miscompiling(folder=tmp_path, wrong=tuple(map(str, schedules)), invert=invert)
        monkeypatch.setattr("tcsched.tune.search.tuning_target", lambda *_: target)

    return plant


def reported():
    return pytest.warns(RuntimeWarning, match="default schedule gave a wrong result for 'C'")


def later_call():
    return tc.define(MATMUL).compile(SIZES[:2], SIZES[1:]).schedule


def test_hazard_29_a_wrong_default_is_neither_returned_nor_run_later(default, miscompile, capsys):
    miscompile(default)
    op, (a, b) = tc.define(MATMUL), random(SIZES[:2], SIZES[1:])
    assert op.compile(a, b).schedule == store(True, product(*SIZES), {}, 1.0) == default
    with reported():
        best = op.autotune(a, b, **ONE | {"cache": True, "progress": True})
    assert best.steps and best != default
    said = capsys.readouterr().err
    assert "stand-in" in said and "0 failed" in said  # right candidates are not judged by it
    assert op.compile(a, b).schedule == later_call() == best
    np.testing.assert_allclose(op(a, b), a @ b, atol=1e-4)


def test_hazard_29_the_unscheduled_loops_are_the_last_resort(miscompile):
    """The stored schedule has the default's fault, so the two agree."""
    store(True, product(*SIZES), {"C.unroll": 4}, 0.1)
    miscompile(tc.Schedule(), invert=True)
    with reported():
        best = tc.autotune(product(*SIZES), **ONE | {"cache": True})
    assert best == later_call() == tc.Schedule()


def test_hazard_29_with_no_right_schedule_none_is_returned(miscompile, monkeypatch):
    """The unscheduled loops pass the check, but would add a user's 5,000 floats in a row."""
    monkeypatch.setattr("tcsched.tune.measure.local._STAND_INS", 1, raising=False)
    miscompile(tc.Schedule(), invert=True)
    with pytest.raises(tc.BackendError, match=r"gave a wrong result for 'C'.*found no right one"):
        tc.autotune(product(4, 5000, 4), **ONE | {"cache": True})
    assert tc.Database().entries() == []


def test_hazard_29_a_wrong_stored_schedule_goes_even_with_no_race(default, miscompile, monkeypatch):
    miscompile(store(True, product(*SIZES), {"C.unroll": 4}))
    monkeypatch.setattr(LocalMeasurer, "race", lambda *_: [])
    assert tc.autotune(product(*SIZES), **ONE | {"cache": True}) == default == later_call()


def test_hazard_29_a_default_too_large_to_audit_is_audited_once_another_disagrees(
    default, miscompile, monkeypatch
):
    monkeypatch.setattr("tcsched.tune.measure.local._AUDIT_SECONDS", 0.0, raising=False)
    miscompile(default)
    with reported():
        best = tc.autotune(product(*SIZES), **ONE | {"cache": True})
    assert best == later_call() != default

    # A later run that cannot finish the audit does not put the default back.
    from tcsched.tune.measure.jobs import Verdict

    monkeypatch.setattr(LocalMeasurer, "_audit", lambda *_: (Verdict.UNKNOWN, ""))
    assert tc.autotune(product(*SIZES), **ONE | {"cache": True}) == best == later_call()


def audit_of(source, *shapes):
    from tcsched.tune.measure.audit import Audit
    from tcsched.tune.measure.inputs import input_sets

    op = tc.define(source)
    program = state_of(op.loop_nest(*shapes)).program
    inputs = next(input_sets(program, {}, {}, signed=True))
    return Audit(program, inputs, {}), np.array(op(*inputs)), inputs


def test_hazard_29_a_long_sum_is_audited_in_doubles():
    audit, y, (x,) = audit_of("def f(float(N) X) -> y { y +=! 1 + X(i) * X(i) }", (4_000_000,))
    assert abs(np.cumsum(1 + x * x)[-1] / y - 1) > 1e-3  # which the loops as written would give
    assert audit.verdict([y])[0].name == "RIGHT"
    assert audit.verdict([y * np.float32(1.002)])[0].name == "WRONG"


@pytest.mark.parametrize(("dtype", "offset"), [("float", "3e3"), ("double", "1e7")])
def test_hazard_29_magnified_rounding_is_told_from_a_fault(dtype, offset):
    source = f"""def f({dtype}(M,N) X) -> (Y) {{
        S(m) +=! exp(X(m,n)) + {offset}
        Y(m) = S(m) - N * {dtype}({offset})
    }}"""
    audit, _, inputs = audit_of(source, (50, 1000))
    # Whether the default schedule adds in another order than the loops depends on the processor.
    nest = tc.define(source).loop_nest(*inputs).split("S.n", 8).rfactor("S.n_inner")
    y = tc.build(nest)(*inputs)
    assert audit.verdict([y])[0].name == "UNSTABLE"
    y[7] = 0
    assert audit.verdict([y])[0].name == "WRONG"


def test_hazard_29_integers_have_no_margin():
    audit, y, _ = audit_of("def f(int64(N) X) -> (Y) { Y(i) = X(i) + 4611686018427387904 }", (9,))
    assert audit.verdict([y])[0].name == "RIGHT"
    y[3] += 1
    assert audit.verdict([y])[0].name == "WRONG"

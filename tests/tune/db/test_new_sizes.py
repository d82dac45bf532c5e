"""What was tuned at one size, at another."""

import json
import math

import numpy as np
import pytest

import tcsched as tc
from tcsched.autoschedule.nearest import NearestDecisions
from tcsched.hardware.gpu import named_gpu
from tcsched.hardware.host import host
from tcsched.loopnest.nest import state_of
from tcsched.tune.db.identity import ProblemKey
from tcsched.tune.db.predict import predictions
from tcsched.tune.db.records import Best, Trial
from tcsched.tune.db.store import opened
from tcsched.tune.replay import apply_given
from tests.helpers import default_nest, nest_for
from tests.tune.tuning import MATMUL, best_nest, product, random, store, tuned

TENSORDOT = """def dot(float(N,P,Q,H,W) A, float(N,Q,R,H,W) B) -> (C) {
    C(n, p, r, y, x) +=! A(n, p, q, y, x) * B(n, q, r, y, x)
}"""


def last_options(nest):
    """The answers that are furthest down each list, as a stand-in for what tuning finds."""
    nest_for(nest, host(), decisions := NearestDecisions({}))
    return {name: options[-1] for name, options in decisions.options.items()}


@pytest.mark.parametrize(
    "shapes", [((4, 9, 7, 16, 14), (4, 7, 3, 16, 14)), ((8, 5, 11, 10, 10), (8, 11, 16, 10, 10))]
)
def test_a_tuned_schedule_runs_at_other_sizes(shapes):
    op = tc.define(TENSORDOT)
    nest = op.loop_nest((32, 8, 16, 17, 25), (32, 16, 2, 17, 25))
    best = tc.Schedule.from_json(tuned(nest, last_options(nest))[1].schedule.to_json())
    a, b = random(*shapes)
    expected = np.einsum("npqyx,nqryx->npryx", a, b)
    np.testing.assert_allclose(op(a, b, schedule=best), expected, atol=1e-4)
    assert op.compile(a, b, schedule=best).schedule != op.compile(a, b).schedule


def test_decisions_move_but_steps_are_worked_out_again():
    op, best = tc.define(MATMUL), tuned(product(16, 512, 16), {"C.cut": 32})[1].schedule
    assert op.compile((16, 512), (512, 16), schedule=best).schedule == best
    moved = str(op.compile((600, 512), (512, 600), schedule=best).schedule)
    assert "split('C.k', 32)" in moved
    assert ("parallel" in moved) == (host().threads > 1)


def test_edited_steps_are_taken_as_they_are():
    data = json.loads(tuned(product(64, 512, 64), {"C.cut": 32})[1].schedule.to_json())
    del data["steps"][1:]
    edited = tc.Schedule.from_json(json.dumps(data))
    assert tc.define(MATMUL).compile((70, 70), (70, 70), schedule=edited).schedule == edited


@pytest.mark.parametrize("change", [{"decisions": {"a": 0.5}}, {"decisions": []}, {"family": 1}])
def test_bad_decisions_are_refused(change):
    data = json.loads(tuned(product(4, 5, 6), {})[1].schedule.to_json())
    data["tuned"] |= change
    with pytest.raises(tc.ScheduleError, match="'tuned' part"):
        tc.Schedule.from_json(json.dumps(data))


@pytest.mark.parametrize(
    ("options", "wanted", "chosen"),
    [
        ([8, 24, 64, 1024], 40, 64),
        ([8, 24], 10**6, 24),
        ([(("m", 4), ("n", 24)), (("m", 6), ("n", 16))], (("m", 7), ("n", 16)), 1),
        ([(("m", 4), ("n", 24)), (("m", 6), ("n", 16))], (("k", 6), ("j", 16)), 0),
        ([False, True], "x", False),
    ],
)
def test_the_nearest_option_is_taken(options, wanted, chosen):
    expected = options[chosen] if isinstance(wanted, tuple) else chosen
    decisions = NearestDecisions({"x": wanted})
    assert decisions.pick("x", options, options[0]) == expected
    assert decisions.changed == ({} if expected == options[0] else {"x": expected})


def test_a_near_size_gets_a_prediction_and_a_far_one_the_default(tmp_path):
    for k in (384, 512):
        store(tmp_path / "db", product(64, k, 64), {"C.cut": 32}, 0.8)
    near = best_nest(product(80, 448, 64), host(), tmp_path / "db")
    assert "split('C.k', 32)" in str(near.schedule)
    a, b = random((80, 448), (448, 64))
    np.testing.assert_allclose(tc.build(near)(a, b), a @ b, atol=1e-3)
    assert best_nest(product(4096, 8, 4096), host(), tmp_path / "db") is None


def test_the_model_learns_what_depends_on_the_size(tmp_path):
    """Packing pays above 256 and costs below; `noise` does nothing; `bad` always costs."""
    rng = np.random.default_rng(0)
    with opened(tmp_path / "db", write=True) as tables:
        for size in (32, 64, 128, 512, 1024, 2048):
            key, trials = ProblemKey(str(size), "cpu", "", "family", "", (size, 64)), []
            for number in range(30):
                changed = {name: True for name in ("pack", "noise", "bad") if rng.random() < 0.5}
                cost = ("pack" in changed) * (-0.2 if size > 256 else 0.2) + (
                    "bad" in changed
                ) * 0.1
                trials.append(Trial(str(number), changed, {}, math.exp(rng.normal(cost, 0.02))))
            tables.add(key, trials)
            tables.conclude(key, Best(tc.Schedule(), 1.0, 1.0))
        large, small = (predictions(tables, "family", "cpu", (n, 64))[0] for n in (1500, 48))
        assert predictions(tables, "family", "other hardware", (1500, 64)) == []
    assert (large.keys() - {"noise"}, small.keys() - {"noise"}) == ({"pack"}, set())


def test_moved_tiles_that_do_not_fit_a_gpu_give_way_to_the_default(monkeypatch):
    gpu, nest = named_gpu("sm_90"), product(600, 512, 600)
    best = tuned(product(512, 512, 512), {"C.kind": "direct"}, hardware=gpu)[1].schedule
    default = default_nest(nest, gpu).schedule
    assert apply_given(state_of(nest), best, gpu).schedule != default
    monkeypatch.setattr("tcsched.codegen.cuda.passes.MAX_THREAD_BYTES", -1)
    assert apply_given(state_of(nest), best, gpu).schedule == default

import ast
import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import tcsched as tc
from tcsched.loopnest.limits import MAX_JSON_CHARACTERS, MAX_NAME, MAX_STEPS
from tcsched.loopnest.steps import PRIMITIVES
from tests.helpers import assert_gives, numbers, replay
from tests.loopnest.programs import MATMUL, Example

# Written by release 0.1. Every later release must read it, so never write it again.
VERSION_1 = Path(__file__).with_name("schedule_v1.json")
VERSION_1_GPU = VERSION_1.with_name("schedule_v1_gpu.json")
VERSION_1_OPTIONS = VERSION_1.with_name("schedule_v1_options.json")
VERSION_1_WIDEN = VERSION_1.with_name("schedule_v1_widen.json")  # by the release after 0.1


def pipeline_reference(a, b):
    layer = np.maximum((2 * a) @ b, 0)
    smooth = layer[:-1] + 1 + layer[1:] + 1
    return smooth.sum(1)


PIPELINE = Example(
    """(float(M,K) A, float(K,N) B) -> Z {
        D(m,k) = 2 * A(m,k)
        C(m,n) +=! D(m,k) * B(k,n)
        R(m,n) = fmax(C(m,n), 0)
        T(t,u) = R(t,u) + 1
        Y(y,x) = T(y,x) + T(y + 1,x)
        Z(y) +=! Y(y,x)
    }""",
    [numbers(9, 7), numbers(7, 13)],
    pipeline_reference,
)


def mixed_reference(q, x):
    total = (q.astype(np.int32) @ q.T.astype(np.int32)).sum()
    smooth = np.convolve(x, np.ones(3), "same")
    return 4 * smooth[:-1] * smooth[1:] + smooth[:-1] + total


MIXED = Example(
    """(int8(M,K) Q, float(N) X) -> Y {
        G(m,n) +=! int32(Q(m,k)) * int32(Q(n,k))
        S +=! float(G(m,n))
        P(i) +=! i + r >= 1 && i + r <= N ? X(i + r - 1) : 0 where i in 0:N, r in 0:3
        U(i) = 2 * P(i)
        V(j) = U(j) * U(j + 1)
        Y(j) = V(j) + P(j) + S
    }""",
    [numbers(5, 6, dtype="int8"), numbers(13)],
    mixed_reference,
)
STEPS = 'split("C.n", factor=4).reorder("C.k", "C.n_inner").cache_read("B", layout=[(1, 4), 0, 1])'


def document(*steps, **changes):
    return json.dumps({"format": "tcsched.schedule", "version": 1, "steps": steps} | changes)


def step(name, *args, **options):
    return {"primitive": name, "args": args, "options": options}


def test_a_schedule_prints_as_the_calls_that_rebuild_it():
    nest = MATMUL.nest(STEPS)
    assert str(nest.schedule).splitlines() == [
        "nest.split('C.n', 4)",
        "nest.reorder('C.k', 'C.n_inner')",
        "nest.cache_read('B', layout=((1, 4), 0, 1))",
    ]
    assert str(replay(MATMUL.nest(), str(nest.schedule))) == str(nest)


def test_schedules_are_values():
    first, second = MATMUL.nest(STEPS).schedule, MATMUL.nest(STEPS).schedule
    assert len({first, second, MATMUL.nest(STEPS).undo().schedule, tc.Schedule()}) == 3
    assert MATMUL.nest().schedule == tc.Schedule() == tc.Schedule.from_json(document())


def test_a_schedule_moves_to_other_sizes():
    op, a, b = tc.define(f"def f{MATMUL.source}"), numbers(2, 9), numbers(9, 3)
    np.testing.assert_array_equal(op(a, b, schedule=MATMUL.nest(STEPS).schedule), a @ b)


@pytest.mark.parametrize(
    "saved",
    [
        str,
        str.encode,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_json_round_trip(saved):
    schedule = MATMUL.nest(STEPS).schedule
    assert tc.Schedule.from_json(saved(schedule.to_json())) == schedule


def test_a_pickle_holds_only_the_json():
    schedule = tc.Schedule.from_json(VERSION_1_OPTIONS.read_bytes())
    data = pickle.dumps(schedule)
    assert pickle.loads(data).to_json() == schedule.to_json()
    assert b"Step" not in data


def test_the_saved_schedules_use_every_primitive_and_option():
    used = set()
    for file in (VERSION_1, VERSION_1_GPU, VERSION_1_OPTIONS, VERSION_1_WIDEN):
        for saved in tc.Schedule.from_json(file.read_bytes()):
            signature = inspect.signature(getattr(tc.LoopNest, saved.name))
            given = signature.bind(None, *saved.args, **dict(saved.options)).arguments
            used |= {
                (saved.name, k) for k, v in given.items() if v != signature.parameters[k].default
            }
    assert used == {
        (name, parameter)
        for name in PRIMITIVES
        for parameter in inspect.signature(getattr(tc.LoopNest, name)).parameters
    }


THIRDS = Example(
    "(float(N) X) -> (float(3) S) { S(i % 3) +=! X(i) }",
    [numbers(6300)],
    lambda x: x.reshape(-1, 3).sum(0),
)


@pytest.mark.parametrize(
    ("file", "example"),
    [(VERSION_1, PIPELINE), (VERSION_1_OPTIONS, MIXED), (VERSION_1_WIDEN, THIRDS)],
)
def test_version_1_is_still_read_and_written(file, example):
    schedule = tc.Schedule.from_json(file.read_bytes())
    assert json.loads(schedule.to_json()) == json.loads(file.read_bytes())
    nest = example.nest().apply(schedule)
    assert_gives(nest, example.inputs, example.reference(*example.inputs))
    assert replay(example.nest(), str(schedule)).schedule == schedule


def test_version_1_for_a_gpu_is_still_read_and_written(gpu_target):
    schedule = tc.Schedule.from_json(VERSION_1_GPU.read_bytes())
    assert json.loads(schedule.to_json()) == json.loads(VERSION_1_GPU.read_bytes())
    op = tc.define("def f(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }")
    a, b = np.arange(320, dtype=np.float32).reshape(16, 20), np.eye(20, 8, dtype=np.float32)
    assert np.array_equal(op(a, b, schedule=schedule, target=gpu_target), a @ b)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "takes text, not NoneType"),
        ("", "not valid JSON"),
        (b"\xff\x00{", "not valid JSON"),
        (document(step("unroll", "C.k"))[:-5], "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        pytest.param(" " * (MAX_JSON_CHARACTERS + 1), "limited to", id="long"),
        ("[]", "not a schedule"),
        (document(format="other"), "not a schedule"),
        (document(version="1"), "a whole number"),
        (document(version=True), "a whole number"),
        ('{"format": "tcsched.schedule", "version": 2, "plan": {}}', "has format version 2"),
        pytest.param(document(*[{}] * (MAX_STEPS + 1)), "limited to 20000 steps", id="steps"),
        pytest.param(document(step("unroll", "k" * (MAX_NAME + 1))), "a name of more", id="name"),
        pytest.param(document(step("reorder", *"k" * 257)), "more than 256 arg", id="arguments"),
        (document(step("split", "C.k", 2**64)), "more than 64 bits"),
        (document(step("unroll", [[["C.k"]]])), "an argument that no primitive takes"),
        (document(step("unroll", **{"lambda": 1})), "an option that no primitive takes"),
        (document(version=2), "has format version 2, and this release of tcsched reads version 1"),
        (document({"primitive": "unroll"}), "step 1 needs a primitive, args and options"),
        (document(step("unroll", "C.k"), step("undo")), "step 2 names the unknown primitive"),
        (document(step("split", "C.k", 2.5)), "an argument that no primitive takes"),
        (document(step("split", "C.k", **{"x=print()": 1})), "an option that no primitive takes"),
    ],
)
def test_bad_json(text, message):
    with pytest.raises(tc.ScheduleError, match=message):
        tc.Schedule.from_json(text)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (step("split", "C.k"), "missing a required argument: 'factor'"),
        (step("unroll", "C.k", twice=1), "unexpected keyword argument 'twice'"),
        (step("unroll", ["C.k"]), "must be given by name"),
        (step("parallel", "C.k"), "threads would race"),
    ],
)
def test_loaded_steps_are_checked_like_any_others(bad, words):
    with pytest.raises(tc.ScheduleError, match=words):
        MATMUL.nest().apply(tc.Schedule.from_json(document(bad)))


def test_arguments_may_be_stored_by_name():
    by_name = [step("compute_at", producer="T", loop="Y.y"), step("reorder", "Y.x", "Y.y")]
    nest = PIPELINE.nest().apply(tc.Schedule.from_json(document(*by_name)))
    for steps in ('compute_at("T", "Y.y")', 'compute_at("T", "Y.y", keep=False)'):
        assert str(PIPELINE.nest(f'{steps}.reorder("Y.x", "Y.y")')) == str(nest)


def test_numpy_arguments_print_as_python():
    nest = MATMUL.nest().split(np.str_("C.k"), np.int8(2)).rfactor("C.k_outer", separate=np.True_)
    assert str(nest.schedule) == "nest.split('C.k', 2)\nnest.rfactor('C.k_outer', separate=True)"


@pytest.mark.parametrize("text", ["');exit()#", '"\nexit()\n"', "\\", "\r\u2028\ud800\0*/ }"])
def test_stored_names_stay_data(text):
    saved = step("cache_read", text, layout=[text], consumer=text)
    schedule = tc.Schedule.from_json(document(saved))
    (line,) = ast.parse(str(schedule).encode()).body
    values = [*line.value.args, *(keyword.value for keyword in line.value.keywords)]
    assert list(map(ast.literal_eval, values)) == [text, (text,), text]
    # A stored name can only pick something that the nest already has.
    for name in PRIMITIVES:
        for args in ([text], [text, 2], ["C.m", text], ["A", text], ["C", text]):
            with pytest.raises(tc.ScheduleError):
                MATMUL.nest().apply(tc.Schedule.from_json(document(step(name, *args))))

"""Mutated sources and schedules: each one works, or is refused promptly with a `tc.Error`.

`check_source(seed)` and `check_schedule(seed)` say how far their mutant got, and raise at a fault.
"""

import json
import math
import random
import re
import signal
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import scipy.special  # noqa: F401 (so that the evaluator's import of it is not timed)

import tcsched as tc
from benchmarks.operators import OPERATORS
from tcsched.expr.stmt import GPU_AXES
from tcsched.expr.traverse import walk
from tcsched.loopnest.nest import state_of
from tcsched.loopnest.schedule import Origin, origin_of, with_origin
from tcsched.loopnest.steps import PRIMITIVES
from tcsched.op import operator_of
from tests.fuzz import generator, mutations
from tests.helpers import numbers, replay

SECONDS = 2  # of CPU time for one mutant
GENERATED = 500  # random programs in the corpus
MAX_WORK = 3000  # operations that the evaluator is given

SOURCES = [
    """def f(byte(N) X, int32 s, uint64 w) -> Y {
        Y(i) max=! X(s * i + k) where k in 0:w
    }""",
    """def f(int32(N) I, int32 B) -> (int32(B) H, D) {
        H(I(n) % B) +=! 1
        D(i, i / 2) *= H(i) % 3
    }""",
    """def f(float(N,H) X, bool(3) K) -> (Y) {  # a padded convolution
        Y(n, h) = 0 where exists X(n, h)
        Y(n, h) += K(r) * (t >= 0 && t < X.1 ? X(n, t) : -1) where t = h + r - 1
        Y(n, h) = fmax(Y(n, h), sqrt(N)) / int8(abs(h - 2))
    }""",
    """def f(half(N,D) X, float a) -> (P, bfloat16(N) L) {
        P(n) argmin=! X(n, d + 1) * a
        L(n) logsumexp=! min(X(n, d), P(n))
    }""",
    """def f(int64(N) A, uint32(M) B) -> (Y, Z) {
        Y(i) = i < N ? A(i) : B(i - N) where i in 0:N + M
        Z(i + 2 * j) min=! Y((3 * i + 1) / 2) - B(M - 1 - j)
    }""",
]
MATMUL = "(float(M,K) A, float(K,N) B) -> C { C(m,n) +=! A(m,k) * B(k,n) }"
BLUR = "(int(H,W) X) -> Y { R(r,c) = X(r,c) + X(r,c + 1)  Y(y,x) = R(y,x) * R(y + 1,x) }"
LAYER = """(float(M,K) A, float(K,N) B) -> R {
    D(m,k) = 2 * A(m,k)  C(m,n) +=! D(m,k) * B(k,n)  R(m,n) = fmax(C(m,n), 0) }"""
PADDED = """(int8(N) X, int8(K) W) -> Y {
    Y(i) +=! W(k) * (i + k >= 1 && i + k <= N ? X(i + k - 1) : 0) where i in 0:N }"""
SCRIPTS = [
    (
        LAYER,
        [(3, 2), (2, 5)],
        """compute_inline("D").tile("C.m", "C.n", 2, 4).reorder("C.k", "C.m_inner", "C.n_inner")
        .fuse("C.m_outer", "C.n_outer").fuse_consumer("R", "C.m_outer_n_outer")
        .parallel("C.m_outer_n_outer")""",
    ),
    (
        MATMUL,
        [(2, 3), (3, 5)],
        """cache_read("B", layout=[(1, 2), 0, 1], consumer="C").prefetch("A", "C.k", 2)
        .cache_write("C", "C.m").unroll("C.n").stream("C")""",
    ),
    (
        BLUR,
        [(6, 4)],
        """split("Y.y", 3).compute_at("R", "Y.y_inner").store_at("R", "Y.y_outer")
        .split_with_tail("Y.x", 2).vectorize("Y.x_inner")""",
    ),
    (
        "(int(M,K) X) -> Y { S(m) max=! X(m,k)  Y +=! S(m) }",
        [(3, 7)],
        """split_with_mask("S.k", 4).rfactor("S.k_inner").split("Y.m", 2)
        .rfactor("Y.m_outer", separate=True)""",
    ),
    (
        PADDED,
        [(7,), (3,)],
        """cache_read("X", padded=True, dtype="int32").split("Y.i", 4)
        .prefetch("W", "Y.i_outer", 1, within="Y.k").cache_read("W", "Y.i_outer", read=0)""",
    ),
    (
        MATMUL,
        [(2, 4), (4, 2)],
        """bind("C.m", "blockIdx.x").split("C.k", 2).reorder("C.k_outer", "C.n")
        .bind("C.n", "threadIdx.x").cache_read("A", "C.k_outer")
        .bind("A_cache.k", "threadIdx.x").double_buffer("A_cache")""",
    ),
    (
        "(int8(M,K) A, int8(K) B) -> C { C(m) +=! A(m,k) * B(k) }",
        [(2, 8), (8,)],
        """bind("C.m", "threadIdx.x").split("C.k", 4).tensorize("C.k_inner")""",
    ),
    (
        "(float(N) X) -> (float(3) S) { S(i % 3) +=! X(i) }",
        [(8,)],
        """widen("S", exact=True).split("S.i", 4)""",
    ),
]


@contextmanager
def _watched(text, seconds):
    """Shows the mutant with any fault, and interrupts it after `seconds` of CPU time, if not 0."""

    def interrupt(*_):
        raise AssertionError(f"it took more than {seconds} s")

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", UserWarning)
            yield
    except Exception as error:
        error.add_note(f"the mutant: {text!a:.4000}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@cache
def sources():
    """Valid sources: those above, the benchmarks' and the manual's."""
    found = SOURCES * 6 + [operator.source for operator in OPERATORS]
    for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md")):
        found += re.findall(r'tc\.define\(\s*"+\s*(def [^"]*\})\s*"', page.read_text("utf-8"))
    return [text.strip() for text in found]


@cache
def _generated(number):
    return generator.draw(number, small=True).text


def _arguments(rng, op):
    """Small arrays that mostly fit the signature."""
    definition = operator_of(op).definition
    sizes = {name: rng.choice([0, 1, 2, 2, 3, 3, 3, 4, 5]) for name in definition.size_names}
    arrays = []
    for tensor in definition.template.body.inputs:
        shape = [sizes[x.text] if hasattr(x, "text") else min(x.value, 9) for x in tensor.declared]
        shape = shape if math.prod(shape) < 10_000 else [1] * len(shape)
        pool = np.array([rng.choice([0, 1, 1, 2, 2, 3, -1]) for _ in range(5)])
        arrays.append(np.resize(pool, shape).astype(tensor.dtype.numpy))
    return arrays


def _is_small(program):
    work = 0
    for stage in program.stages:
        points = math.prod(max(int(axis.extent), 1) for axis in stage.axes)
        work += points * sum(1 for _ in walk(stage.value))
    buffers = (*program.outputs, *(stage.target for stage in program.stages))
    return max(work, *(math.prod(max(int(x), 1) for x in b.shape) for b in buffers)) <= MAX_WORK


def _results(nest, inputs):
    """The evaluator's results, or None if a subscript is out of range. Any other error is a bug."""
    try:
        results = tc.SimpleIREvaluator(nest)(*inputs)
    except IndexError as error:
        assert "is out of range for extent" in str(error), error
        return None
    return results if isinstance(results, tuple) else (results,)


def check_source(seed, seconds=SECONDS):
    """Returns "refused", "defined", "nest" or "evaluated"."""
    rng, corpus = random.Random(f"source {seed}"), sources()
    text = _generated(rng.randrange(GENERATED)) if rng.random() < 0.25 else rng.choice(corpus)
    constants = None
    if rng.random() < 0.05:
        text = text.replace("{", "{{").replace("}", "}}").replace("float(", "{kind}(")
        text, constants = text.replace(" 1", " {one:d}"), {"kind": "double", "one": 1}
    text = mutations.mutated_source(rng, text, rng.choice(corpus))
    with _watched(text, seconds):
        try:
            op = tc.define(text, constants=constants)
        except tc.SourceError as error:
            assert len(str(error).encode()) < 4000  # it can be printed, and read
            return "refused"
        inputs = _arguments(rng, op)
        try:
            nest = op.loop_nest(*inputs)
        except tc.ArgumentError:
            return "defined"
        if rng.random() < 0.6 or not _is_small(state_of(nest).program):
            return "nest"
        str(nest).encode()
        expected, names = _results(nest, inputs), operator_of(op).definition.size_names
    if names and rng.random() < 0.4:
        with _watched(text, seconds):
            _check_dynamic(op, rng.sample(names, rng.randint(1, len(names))), inputs, expected)
    return "evaluated"


def _check_dynamic(op, names, inputs, expected):
    nest = tc.define(operator_of(op).definition.text, dynamic=names).loop_nest(*inputs)
    found = _results(nest, inputs)
    assert (found is None) == (expected is None), f"only one raises, with dynamic={names}"
    for a, b in zip(found or (), expected or (), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a.astype("f8"), b.astype("f8"), 1e-2, 1e-5, err_msg=f"{names}")


@dataclass
class Scheduled:
    """A valid schedule: the nest after each number of its steps, and what all of them compute."""

    nests: list
    inputs: list
    expected: tuple
    words: list


@cache
def schedules():
    found = []
    for source, shapes, script in SCRIPTS:
        nests = [tc.define(f"def f{source}").loop_nest(*shapes)]
        for step in replay(nests[0].copy(), "nest." + re.sub(r"\n\s*", "", script)).schedule:
            nests.append(nests[-1].copy().apply(tc.Schedule([step])))
        program = state_of(nests[0]).program
        inputs = [numbers(*map(int, x.shape), dtype=x.dtype.numpy) for x in program.inputs]
        words = {loop for nest in nests for loop in nest.loops}
        words |= {word.partition(".")[0] for word in words} | {x.name for x in program.inputs}
        words = sorted(words) * 3 + [*GPU_AXES, "packed", "tf32", "double", "half", "int8", "bool"]
        found.append(Scheduled(nests, inputs, _results(nests[0], inputs), words))
    return found


@cache
def _keywords():
    return sorted({name for f in PRIMITIVES.values() for name in f.constraints})


def _mutated_schedule(rng, case):
    schedule = rng.choice(case.nests[1:]).schedule
    if rng.random() < 0.1:
        schedule = with_origin(schedule, Origin("a1", "b2", (("C.tile", (4, 8)), ("C.pack", True))))
    text, kind = schedule.to_json(), rng.random()
    if kind < 0.35:
        change = rng.choice([mutations.characters, mutations.characters, mutations.tokens])
        text = change(rng, text, rng.choice(schedules()).nests[-1].schedule.to_json())
        if rng.random() < 0.03:
            text = text.replace("[", rng.choice(["[", '{"a":']) * 10 ** rng.randint(1, 5), 1)
        return text.encode("utf-8", "surrogatepass") if rng.random() < 0.2 else text
    data = json.loads(text)
    steps = data["steps"]
    step = rng.choice(steps[-2:] * 4 + steps)
    if kind < 0.5:
        mutations.values(rng, data, case.words, _keywords())
    elif kind < 0.55:
        step["primitive"] = rng.choice(sorted(PRIMITIVES))
    elif kind < 0.65:
        if rng.random() < 0.5:
            steps.remove(step)
        steps.insert(max(len(steps) - rng.choice([0, 0, 1, 2]), 0), step)
    elif kind < 0.7:
        step["options"][rng.choice(_keywords())] = rng.choice([*mutations.ODD_VALUES, 1, "packed"])
    else:
        part = step["options"] if step["options"] and rng.random() < 0.6 else step["args"]
        mutations.values(rng, part, case.words, _keywords())
    return json.dumps(data, ensure_ascii=rng.random() < 0.5)


def check_schedule(seed, seconds=SECONDS):
    """Returns "refused", "loaded" or "applied"."""
    rng = random.Random(f"schedule {seed}")
    case = rng.choice(schedules())
    text = _mutated_schedule(rng, case)
    with _watched(text, seconds):
        try:
            schedule = tc.Schedule.from_json(text)
        except tc.ScheduleError as error:
            str(error).encode()
            return "refused"
        f"{schedule} {schedule!r}".encode()
        again = tc.Schedule.from_json(schedule.to_json().encode())
        assert (again, hash(again), origin_of(again)) == (
            schedule,
            hash(schedule),
            origin_of(schedule),
        )
        # The steps before the damage were taken when the case was made.
        nest = next(
            nest.copy()
            for count, nest in reversed(list(enumerate(case.nests)))
            if repr(nest.schedule) == repr(tc.Schedule(schedule.steps[:count]))
        )
        if not (rest := schedule.steps[len(nest.schedule) :]):
            return "loaded"
        try:
            nest.apply(tc.Schedule(rest))
        except tc.ScheduleError as error:
            str(error).encode()
            return "loaded"
        str(nest).encode()
        for a, b in zip(_results(nest, case.inputs), case.expected, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
        return "applied"

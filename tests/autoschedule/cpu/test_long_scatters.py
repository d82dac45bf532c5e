"""A scatter's float sums stay within 1e-4, however its subscripts fall."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tcsched as tc
from tcsched.autoschedule.builder import Decisions
from tcsched.hardware.host import host
from tcsched.loopnest.nest import state_of
from tcsched.lower.traverse import buffers_allocated
from tcsched.tune.db.identity import problem_of
from tcsched.tune.db.location import database_path
from tcsched.tune.db.records import Best
from tcsched.tune.db.store import opened
from tcsched.tune.measure.summation import check_blocked_summation
from tests.autoschedule.machines import MACHINES, RandomDecisions
from tests.helpers import nest_for

BOUND, TERM = 1e-4, np.float32(0.1)
SUM = "def f(float(N) X, int(N) G) -> (float({size}) S) {{ S(G(n)) {add} X(n) }}"
ROWS = "def f(float(N,D) X, int(N) G) -> (float({size},D) S) {{ S(G(n),d) {add} X(n,d) }}"


def terms(*shape):
    return np.broadcast_to(TERM, shape)


def skewed(count, size):
    """Nine in ten fall on element 0."""
    groups = np.zeros(count, np.int32)
    groups[9::10] = np.random.default_rng(0).integers(0, size, count // 10)
    return groups


def sums(groups, size):
    return np.bincount(groups.ravel(), minlength=size) * float(TERM)


def assert_close(found, expected):
    found = np.asarray(found, float)
    expected = expected.reshape(expected.shape + (1,) * (found.ndim - expected.ndim))
    assert (abs(found - expected) <= BOUND * expected).all()


@pytest.mark.parametrize(("count", "size"), [(20_000_000, 3_000_000), (2_000_000, 10_000)])
def test_hazard_30_most_terms_fall_on_one_group(count, size):
    groups = skewed(count, size)
    op = tc.define(SUM.format(size=size, add="+=!"))
    assert_close(op(terms(count), groups), sums(groups, size))


def test_hazard_30_any_pattern_of_subscripts():
    n, size = np.arange(2**20, dtype=np.int32), 2**20
    random = np.random.default_rng(0).random(len(n))
    patterns = [n % period * 1001 for period in (1, 2, 3, 16, 127, 128, 129)]
    patterns += [np.where(n % 128 == phase, 5, n) for phase in (0, 1, 63, 127)]
    patterns += [n // 50_000, size - 1 - n % 2, (size**random - 1).astype(np.int32)]
    op = tc.define(SUM.format(size=size, add="+=!"))
    for groups in patterns:
        assert_close(op(terms(len(n)), groups), sums(groups, size))


@pytest.mark.parametrize("dynamic", [(), ("N", "V", "D")])
def test_hazard_30_the_gradient_of_an_embedding(dynamic):
    op = tc.define("def f(float(V,D) T, int(N) G) -> Y { Y(n,d) = T(G(n),d) }", dynamic=dynamic)
    groups = skewed(100_000, 5000)
    nest = op.backward_nest(np.zeros((5000, 70), np.float32), groups)
    gradient = np.full((len(groups), 70), TERM)
    found = tc.build(nest)(groups, gradient, **{"V": 5000} if dynamic else {})
    assert_close(found, sums(groups, 5000))


@pytest.mark.parametrize("row", [(), (5,)])
def test_hazard_30_a_sparse_scatter_onto_the_callers_array(row):
    op = tc.define((ROWS if row else SUM).format(size=10**6, add="+="), dynamic=["N"])
    for count in (0, 10, 40_000):
        groups, totals = 10**6 - 1 - skewed(count, 10**6), np.full((10**6, *row), 2, np.float32)
        op(np.full((count, *row), TERM), groups, outputs=totals)
        assert_close(totals, sums(groups, 10**6) + 2)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_hazard_30_a_16_bit_target_is_rounded_once(dtype):
    name = "half" if dtype is np.float16 else "bfloat16"
    op = tc.define(SUM.format(size=10**6, add="+=!").replace("(float(1", f"({name}(1"))
    term, groups = np.float32(0.003), np.zeros(4_000_000, np.int32)
    assert op(np.broadcast_to(term, len(groups)), groups)[0] == dtype(len(groups) * float(term))


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize("subscript", ["min(n, 9)", "n / 100000", "n % 2 * 99999", "n * n % 4"])
def test_hazard_30_subscripts_without_data(subscript, dynamic):
    source = f"def f(float(N) X) -> (float(100000) S) {{ S({subscript}) +=! X(n) }}"
    groups = eval(subscript.replace("/", "//"), {"n": np.arange(200_000), "min": np.minimum})
    assert_close(tc.define(source, dynamic=dynamic)(terms(len(groups))), sums(groups, 100_000))


@pytest.mark.parametrize("seed", range(1, 6))
def test_hazard_30_other_points_of_the_space(seed):
    op = tc.define("""def f(float(B,N,D) X, int(B,N) G) -> (float(B,3000,D) S) {
        S(b,G(b,n),d) +=! X(b,n,d) }""")
    groups, x = skewed(120_000, 3000).reshape(2, -1), np.full((2, 60_000, 1 + seed**2), TERM)
    machine = MACHINES["tiny" if seed % 2 else "avx512"]
    nest = nest_for(op.loop_nest(x, groups), machine, RandomDecisions(seed))
    kernel = tc.build(nest)
    assert_close(first := kernel(x, groups), np.stack([sums(row, 3000) for row in groups]))
    assert np.array_equal(kernel(x, groups), first)


@pytest.mark.parametrize(
    ("size", "row", "dynamic"), [(7, (), ()), (90_000, (), ()), (5000, (3,), ("N", "D"))]
)
def test_hazard_30_on_a_gpu(gpu_target, size, row, dynamic):
    op = tc.define((ROWS if row else SUM).format(size=size, add="+=!"), dynamic=dynamic)
    groups = skewed(40_000, size)
    assert_close(op(np.full((40_000, *row), TERM), groups, target=gpu_target), sums(groups, size))


def test_a_gpu_scatter_keeps_subnormals(gpu_target):
    x = np.array([1e-40, 2e-40, 1e-40, 0, 1.5e-38, -1.4e-38, 1, 1e-40], np.float32)
    groups = np.arange(8, dtype=np.int32) // 2
    found = tc.define(SUM.format(size=4, add="+=!"))(x, groups, target=gpu_target)
    assert np.array_equal(found, x[::2] + x[1::2])


def test_hazard_30_a_stored_schedule_that_adds_in_a_row(tmp_path):
    op, groups = tc.define(SUM.format(size=50_000, add="+=!")), skewed(100_000, 50_000)
    x = np.full(len(groups), TERM)
    nest = op.loop_nest(x, groups)
    plain = nest.copy().vectorize("S#init.d0")
    problem = problem_of(state_of(nest).program, host(), {}, nest.schedule, False)
    with opened(database_path(tmp_path / "db"), write=True) as store:
        store.conclude(problem, Best(plain.schedule, 1e-4, 0.1))
    kernel = tc.build(nest, cache=tmp_path / "db")
    assert kernel.schedule.steps[0] == plain.schedule.steps[0]
    assert_close(kernel(x, groups), sums(groups, 50_000))
    tuned = op.autotune(x, groups, budget=0.01, cache=tmp_path / "db", progress=False)
    assert_close(op(x, groups, schedule=tuned), sums(groups, 50_000))


def test_hazard_30_the_tuner_refuses_a_seed_that_adds_in_a_row():
    nest = tc.define(SUM.format(size=9, add="+=!")).loop_nest((10_000,), (10_000,))
    with pytest.raises(tc.ScheduleError, match="10000 floats in a row"):
        check_blocked_summation(state_of(nest).tree, {})
    check_blocked_summation(state_of(nest.widen("S")).tree, {})


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        (SUM.format(size=10**8, add="+="), (10**5,)),
        (ROWS.format(size=50_000, add="+="), (4096, 768)),
    ],
)
def test_a_sparse_scatter_takes_little_memory(source, shape):
    plain = tc.define(source).loop_nest(shape, shape[:1])
    nest = nest_for(plain, replace(MACHINES["avx2"], threads=1), Decisions())
    buffers = buffers_allocated(nest.prepare_for_codegen().body)
    target, *sizes = (
        np.prod([*map(int, x.shape)]) * x.dtype.size
        for x in (*state_of(nest).program.outputs, *buffers)
    )
    assert sum(sizes) < target / 100


@pytest.mark.parametrize("left", ["n + k", "n / 500,k", "n % 3000,k"])
def test_a_scatter_with_few_terms_for_each_element_is_left_alone(left):
    shape = "20000,3" if "," in left else "20000"
    op = tc.define(f"def f(float(N,K) X) -> (float({shape}) S) {{ S({left}) +=! X(n,k) }}")
    nest = nest_for(op.loop_nest((9000, 3)), MACHINES["neon"], Decisions())
    assert "widen" not in str(nest.schedule)

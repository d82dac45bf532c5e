import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tests.helpers import TARGETS, assert_prints, numbers, replay, run
from tests.loopnest.programs import LAYER, MATMUL, OUTER, TWICE


def test_a_primitive_returns_the_nest_and_a_copy_goes_its_own_way():
    nest = MATMUL.nest()
    assert nest.split("C.n", 4) is nest
    twin = nest.copy().vectorize("C.n_inner")
    assert "vector for" in str(twin) and "vector for" not in str(nest)
    assert (len(nest.schedule), len(twin.schedule)) == (1, 2)


def test_undo():
    nest = MATMUL.nest()
    texts = [str(nest), str(nest.tile("C.m", "C.n", 2, 4)), str(nest.parallel("C.m_outer"))]
    assert [str(nest.undo()), str(nest.undo())] == texts[1::-1]
    with pytest.raises(tc.ScheduleError, match="no step to undo"):
        nest.undo()


def test_apply_takes_all_the_steps_or_none():
    schedule = MATMUL.nest('split("C.m", 2).parallel("C.n")').schedule
    nest = MATMUL.nest('vectorize("C.n")')
    with pytest.raises(tc.ScheduleError, match=r"step 3, parallel\('C.n'\)"):
        nest.apply(schedule)
    assert nest.loops == ["C.m", "C.n", "C.k"]
    with pytest.raises(tc.ScheduleError, match="takes a Schedule, not LoopNest"):
        nest.apply(nest)


def test_objects_stand_for_names():
    nest = LAYER.nest()
    m, n, k = nest.get_loop_stmts_for("C")
    nest.reorder(k, n).split(m, np.int64(2)).cache_write(nest.get_loop_body_for("C"), k)
    by_name = LAYER.nest('reorder("C.k", "C.n").split("C.m", 2).cache_write("C", "C.k")')
    assert nest.schedule == by_name.schedule


def test_finding_statements():
    nest = LAYER.nest()
    assert str(nest.get_loop_body_for("C")) == "C[m, n] += A[m, k] * B[k, n];"
    assert str(nest.get_loop_body_for("C#2")) == "C[m, n] = fmax(C[m, n], 0.0f);"
    assert [loop.name for loop in nest.get_loop_stmts_for("C#2")] == ["C#2.m", "C#2.n"]
    with pytest.raises(tc.ScheduleError, match="nothing in this nest computes 'A'"):
        nest.get_loop_stmts_for("A")


def test_prepare_for_codegen_gives_full_tiles_no_guard():
    nest = TWICE.nest('split("Y.i", 4).vectorize("Y.i_inner")')
    function = nest.prepare_for_codegen()
    assert "if (" in str(nest) and "if (" not in str(function)
    assert_array_equal(tc.SimpleIREvaluator(function)(numbers(10)), 2 * numbers(10))


def test_flatten_indexes():
    flat = tc.flatten_indexes(OUTER.nest().root_stmt)
    text = """
        for (int i = 0; i < 5; i++) {
          for (int j = 0; j < 5; j++) {
            Y[i * 5 + j] = X[i] * X[j];
          }
        }
    """
    assert_prints(flat, text)
    x = numbers(5)
    assert_array_equal(tc.SimpleIREvaluator(flat)(x), np.outer(x, x).ravel())


def test_help_shows_a_primitives_arguments():
    assert list(inspect.signature(MATMUL.nest().split).parameters) == ["loop", "factor"]


def test_a_nest_can_be_pickled():
    nest = MATMUL.nest('split("C.n", 4)')
    copy = pickle.loads(pickle.dumps(nest))
    assert str(copy.unroll("C.n_inner")) == str(nest.unroll("C.n_inner"))


@pytest.mark.parametrize(
    "steps",
    [
        'tile("C.m", "C.n", 3, 8).reorder("C.k", "C.m_inner", "C.n_inner").unroll("C.m_inner")'
        '.vectorize("C.n_inner").cache_write("C", "C.n_outer").cache_read("B", layout="packed")',
        'split_with_tail("C.k", 4).rfactor("C.k_outer").parallel("C.k_outer")',
        'fuse("C.m", "C.n").parallel("C.m_n").prefetch("A", "C.k")',
        'fuse_consumer("Y", "C.n").vectorize("C.k")',
        'split("Y.m", 2).compute_at("C", "Y.m_outer").parallel("Y.m_outer")',
        'compute_at("C", "Y.n").store_at("C", "Y.m")',
    ],
)
def test_primitives_on_symbolic_sizes(steps):
    rows, columns, depth = map(tc.Var, "MNK")
    a, b = tc.Buffer("A", "float32", (rows, depth)), tc.Buffer("B", "float32", (depth, columns))
    c = tc.Reduce("C", (rows, columns), tc.Sum, lambda m, n, k: a[m, k] * b[k, n], over=(depth,))
    y = tc.Compute("Y", (rows, columns), lambda m, n: c[m, n] + 1)
    nest = replay(tc.LoopNest([y]), f"nest.{steps}")
    for target in TARGETS:
        for m, n, k in (0, 3, 2), (2, 0, 1), (2, 3, 0), (1, 1, 1), (6, 8, 4), (7, 19, 11):
            x, w = numbers(m, k), numbers(k, n)
            assert_array_equal(run(nest, target, x, w), x @ w + 1)

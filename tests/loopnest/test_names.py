"""Stored schedules name loops and tensors, so no release may change these names."""

import pytest

import tcsched as tc
from tests.loopnest.programs import COUNTS, GATHER, LAYER, MATMUL, ROWS, TWICE, Example
from tests.loopnest.test_schedule import PIPELINE, VERSION_1, VERSION_1_GPU

TAKEN = Example("(float(N) X) -> Y { Y(i,i_inner) = X(i) * X(i_inner) }", TWICE.inputs, None)
SHARED = Example(
    "(float(N) X) -> Y { T(i) = X(i)  U(i) = T(i)  Y(j) = U(j) + T(j) }", TWICE.inputs, None
)

# fmt: off
NAMES = [
    (LAYER, "", "C.m C.n C.k C#2.m C#2.n"),
    (COUNTS, "", "H.b H#2.n Y.b"),
    (TWICE, 'split_with_tail("Y.i", 4)', "Y.i_outer Y.i_inner Y.i_tail"),
    (TAKEN, 'split("Y.i", 2)', "Y.i_outer Y.i_inner_ Y.i_inner"),
    (MATMUL, 'fuse("C.m", "C.n", "C.k")', "C.m C.n C.m_n_k"),
    (MATMUL, 'tile("C.m", "C.n", 2, 2)', "C.m_outer C.n_outer C.m_inner C.n_inner C.k"),
    (GATHER, 'cache_read("T")', "T_cache.n T_cache.d Y.n Y.d"),
    (TWICE, 'cache_read("X").cache_read("X")', "X_cache_.i X_cache.i Y.i"),
    (MATMUL, 'cache_read("B", layout=[(1, 8), (1, 2), 0, 1])',
     "B_cache.n_outer B_cache.n_outer_ B_cache.k B_cache.n_inner C.m C.n C.k"),
    (MATMUL, 'cache_write("C", "C.m").cache_read("C_acc", "C.m")',
     "C.m C.n C.k C_acc_cache.m C_acc_cache.n C#2.n"),
    (ROWS, 'split("Y.k", 4).rfactor("Y.k_inner")', "Y.m Y.k_inner Y.k_outer Y#2.k_inner"),
    (ROWS, 'split_with_tail("Y.k", 4).rfactor("Y.k_outer")',
     "Y.m Y.k_outer Y.k_inner Y#3.k_outer Y.k_tail"),
    (ROWS, 'rfactor("Y.k", separate=True)', "Y_partial.k Y_partial.m Y.m Y.k"),
    (COUNTS, 'rfactor("H#2.n", separate=True)',
     "H.b H_partial#init.d0 H_partial#init.d1 H_partial.n H#2.d0 H#2.n Y.b"),
    (LAYER, 'fuse_consumer("C#2", "C.m")', "C.m C.n C.k C#2.n"),
    (SHARED, 'compute_at("T", "Y.j")', "T.i U.i Y.j T_local.i"),
]
# fmt: on


@pytest.mark.parametrize(("example", "steps", "names"), NAMES)
def test_the_names_that_steps_give(example, steps, names):
    assert " ".join(example.nest(steps).loops) == names


def test_the_names_after_the_saved_schedules():
    nest = PIPELINE.nest().apply(tc.Schedule.from_json(VERSION_1.read_bytes()))
    assert " ".join(nest.loops) == (
        "B_cache.n_outer B_cache.k B_cache.n_inner C.m_outer_n_outer C.m_inner C.n_inner C.k "
        "R.m_inner R.n_inner Y.y_outer Y.y_inner T.t T.u Y.x_outer Y.x_inner Y.x_tail "
        "Y#2.x_outer Y#2.x_inner Y#2.x_tail Z.y Z.x_inner Z.x_outer Z#2.x_inner"
    )
    nest = tc.define(f"def f{MATMUL.source}").loop_nest((16, 20), (20, 8))
    nest.apply(tc.Schedule.from_json(VERSION_1_GPU.read_bytes()))
    assert (
        " ".join(nest.loops) == "C.lane C.m_outer C.n_inner C.k_outer A_cache.m A_cache.k C.k_inner"
    )

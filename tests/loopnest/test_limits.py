"""Just past each limit a step is refused and changes nothing. Just inside, the nest runs."""

import pickle

import numpy as np
import pytest

import tcsched as tc
from tcsched.loopnest import limits, state
from tcsched.loopnest.nest import state_of
from tests.helpers import assert_gives, numbers, refusal, run
from tests.loopnest.programs import BLUR, MATMUL, ROWS, TWICE


def doubling(*shape, formula="2 * {}"):
    indices = ",".join(f"i{n}" for n in range(len(shape)))
    value = formula.format(f"X({indices})")
    op = tc.define(f"def f(float({indices.upper()}) X) -> Y {{ Y({indices}) = {value} }}")
    return op.loop_nest(shape)


def test_nested_unrolling_multiplies():
    assert "4160 statements" in refusal(doubling(64, 65).unroll("Y.i0"), 'unroll("Y.i1")')
    assert "4160 statements" in refusal(doubling(64, 65).unroll("Y.i1"), 'unroll("Y.i0")')
    assert "4104 statements" in refusal(doubling(513, 99).vectorize("Y.i1"), 'unroll("Y.i0")')
    doubling(64, 64).unroll("Y.i0").unroll("Y.i1")


def test_unrolling_counts_operations():
    nest = doubling(1000, formula="exp(" * 14 + "{}" + ")" * 14)
    assert "operations; the limit is 262144" in refusal(nest, 'unroll("Y.i0")')


def test_the_cpu_unrolls_less_than_a_gpu():
    nest = doubling(2, 1025).unroll("Y.i1")
    with pytest.raises(tc.ScheduleError, match="1025 statements; the CPU's limit is 1024"):
        tc.build(nest)
    x = numbers(2, 1025)
    np.testing.assert_array_equal(tc.build(nest, "reference")(x), 2 * x)
    np.testing.assert_array_equal(tc.SimpleIREvaluator(nest)(x), 2 * x)
    np.testing.assert_array_equal(run(nest.bind("Y.i0", "blockIdx.x"), "reference", x), 2 * x)
    state_of(doubling(1024).unroll("Y.i0")).lower_for_cpu()


def test_a_vector_loop_may_be_as_long_as_any_factor():
    TWICE.check(f'split("Y.i", {limits.MAX_FACTOR}).vectorize("Y.i_inner")')
    assert "from 1 to" in refusal(TWICE.nest(), f'split("Y.i", {limits.MAX_FACTOR + 1})')


def test_the_size_of_a_copy():
    step = 'cache_read("X", layout=[(0, 2**21), (1, 2**20), 0, 1])'
    assert f"elements; the limit is {limits.MAX_LOCAL}" in refusal(doubling(2**21, 2**20), step)
    doubling(2**20, 2**20).cache_read("X", layout=[(0, 2**21), (1, 2**20), 0, 1])


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ('split("C.m", 10**5000)', "more than 64 bits"),
        ('unroll("m" * 10**6)', "a name of more than"),
        ('reorder(*["C.m"] * 10**5)', "more than 256 arguments"),
        ('cache_read("A", layout=[0] * 10**5)', "entries in a list"),
    ],
)
def test_huge_arguments(step, words):
    message = refusal(MATMUL.nest(), step)
    assert words in message
    assert len(message) < 300


@pytest.mark.parametrize("separate", [False, True])
def test_partial_results_are_limited(separate):
    nest = tc.define(f"def f{ROWS.source}").loop_nest((1, 2**41))
    assert "elements; the limit is" in refusal(nest, f'rfactor("Y.k", separate={separate})')


@pytest.mark.parametrize("separate", [False, True])
def test_only_the_iterations_that_run_get_partial_results(separate):
    nest = ROWS.nest(f'split("Y.k", 2**31 - 1).rfactor("Y.k_inner", separate={separate})')
    assert "float Y_partial[10" in str(nest)
    assert_gives(nest, ROWS.inputs, ROWS.reference(*ROWS.inputs))


def test_symbolic_extents_count_their_factors():
    n = tc.Var("N")
    x = tc.Buffer("x", "float32", (n,))
    nest = tc.LoopNest(tc.Compute("y", (n, 2), lambda i, j: x[i]))
    nest.split("y.j", 2**31).split("y.j_outer", 2**31)
    nest.fuse("y.i", "y.j_outer_outer", "y.j_outer_inner")
    assert "iterations in all" in refusal(nest, 'split("y.j_inner", 3)')


def test_the_deepest_nest_holds_a_deep_formula():
    """The extents are symbolic, so that lowering keeps every loop, but each runs once."""
    ranges = ", ".join(f"k{n} in 0:N" for n in range(32))
    used = " + ".join(f"k{n}" for n in range(32))
    formula = "(" * 20 + f"X(k0) + ({used})" + ") * -1 + 3" * 20 + " - 1" * 60
    source = f"def f(float(N) X) -> Y {{ Y +=! {formula} where {ranges} }}"
    x = np.ones(2, np.float32)
    nest = tc.define(source, dynamic="N").loop_nest(x)
    for loop in nest.loops:
        nest.split(loop, 2)
    assert "64 loops deep" in refusal(nest, 'split("Y.k0_inner", 1)')
    assert [run(nest, target, x[:1]) for target in ("reference", "cpu")] == [-59, -59]


def test_products_of_many_symbolic_extents():
    sizes, indices = (",".join(f"{letter}{n}" for n in range(8)) for letter in "Ni")
    body = f"T({indices}) = X({indices.replace(',', ' + 1,')})  Y({indices}) = T({indices})"
    x = numbers(3, *[2] * 6, 3)
    op = tc.define(f"def f(float({sizes}) X) -> Y {{ {body} }}", dynamic=sizes.split(","))
    nest = op.loop_nest(x)
    assert "more than 64 terms" in refusal(nest, f"fuse(*{nest.loops[:7]})")
    nest.fuse(*nest.loops[:6])
    np.testing.assert_array_equal(run(nest, "cpu", x), x[(slice(1, None),) * 7])


@pytest.mark.parametrize("rank", [9, 14])
def test_the_strides_of_many_symbolic_extents_are_not_multiplied_out(rank):
    sizes, indices = (",".join(f"{letter}{n}" for n in range(rank)) for letter in "Ni")
    body = f"Y({indices}) = X({indices.replace(',', ' + 1,')})"
    x = numbers(3, *[2] * (rank - 3), 3, 3)
    op = tc.define(f"def f(float({sizes}) X) -> Y {{ {body} }}", dynamic=sizes.split(","))
    assert len(str(tc.flatten_indexes(op.loop_nest(x).root_stmt))) < 30 * rank**2
    np.testing.assert_array_equal(op(x), x[(slice(1, None),) * (rank - 1)])


def test_hundreds_of_stored_temporaries():
    lines = " ".join(f"T{n + 1}(i) = T{n}(i) + 1" for n in range(600))
    nest = tc.define(f"def f(float(N) T0) -> T600 {{ {lines} }}").loop_nest((3,))
    assert str(nest.prepare_for_codegen()).count("for (") == 600
    assert [loop.name for loop in nest.get_loop_stmts_for("T7")] == ["T7.i"]
    assert len(tc.infer_bounds(nest.root_stmt)) == 1200


def test_masks():
    nest = doubling(1000)
    for number in range(limits.MAX_MASKS):
        nest.split(nest.loops[-1], 900 - 13 * number)
    with pytest.raises(tc.ScheduleError, match="more than 8 masks"):
        nest.split(nest.loops[-1], 7)


def test_a_fused_chain_of_stencils_is_not_held_to_the_masks():
    lines = " ".join(f"T{n + 1}(i) = T{n}(i) + T{n}(i + 1)" for n in range(12))
    nest = tc.define(f"def f(float(N) T0) -> T12 {{ {lines} }}").loop_nest((23,)).split("T12.i", 4)
    for n in range(11, 0, -1):
        nest.compute_at(f"T{n}", "T12.i_inner")
    np.testing.assert_array_equal(run(nest, "cpu", np.ones(23, np.float32)), np.full(11, 4096))


def test_names_cannot_double_for_ever():
    nest = doubling(8)
    while len(nest.split(nest.loops[0], 2).loops[0]) < limits.MAX_NAME / 2:
        nest.fuse(*nest.loops)
    with pytest.raises(tc.ScheduleError, match="name would have more than"):
        nest.fuse(*nest.loops)
    assert_gives(nest, [numbers(8)], 2 * numbers(8))


@pytest.mark.parametrize(
    ("limit", "value", "before", "step", "words"),
    [
        ("MAX_COPIES", 2, 'split_with_tail("C.m", 2)', 'split_with_tail("C.n", 2)', "4 copies"),
        ("MAX_STATEMENTS", 3, 'cache_read("A")', 'cache_read("B")', "more than 3 statements"),
        ("MAX_HINTS", 1, 'prefetch("A", "C.m")', 'prefetch("B", "C.m")', "1 prefetches"),
        ("MAX_INDEX", 6, 'split("C.k", 5)', 'fuse("C.m", "C.n", "C.k_outer")', "6 operations"),
    ],
)
def test_limits_that_take_long_to_reach(monkeypatch, limit, value, before, step, words):
    monkeypatch.setattr(limits, limit, value)
    assert words in refusal(MATMUL.nest(before), step)


def test_steps(monkeypatch):
    monkeypatch.setattr(state, "MAX_STEPS", 500)
    nest = TWICE.nest('unroll("Y.i")')
    nest.apply(tc.Schedule([*nest.schedule] * 499))
    assert "limited to 500 steps" in refusal(nest, 'unroll("Y.i")')
    assert len(pickle.loads(pickle.dumps(nest)).undo().schedule) == 499


def test_a_step_that_runs_out_of_work_is_refused(monkeypatch):
    """Wherever the allowance ends, the step is refused or gives the loops that it always gives."""
    start, step = BLUR.nest('compute_at("R", "Y.y")'), ("Y.x", "Y.y")
    expected, outcomes = str(start.copy().reorder(*step)), []
    monkeypatch.setattr(state, "WORK_PER_STATEMENT", 0)
    for work in range(0, 10**5, 50):
        monkeypatch.setattr(state, "STEP_WORK", work)
        try:
            outcomes.append(str(start.copy().reorder(*step)))
            break
        except tc.ScheduleError as error:
            outcomes.append("takes too long" in str(error))
    assert len(outcomes) > 10
    assert outcomes == [True] * (len(outcomes) - 1) + [expected]


def test_undo_returns_past_a_step_that_moved_others():
    nest = BLUR.nest('compute_at("R", "Y.y")')
    before = str(nest)
    assert str(nest.reorder("Y.x", "Y.y").vectorize("R.c").undo().undo()) == before
    assert str(nest.undo()) == str(BLUR.nest())

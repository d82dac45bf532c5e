import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.loopnest.nest import state_of
from tcsched.support import table
from tests.runtime.cpu.modules import run_script

ROWS = "def rows(float(M,K) X) -> (Y) { Y(m) +=! X(m,k) }"
DOUBLE = "def twice(float(N) X) -> (Y) { Y(i) = 2 * X(i) }"
AXPY = "def axpy(float a, float(N) X, float(N) Y) -> (Z) { Z(i) = a * X(i) + Y(i) }"
POOL = "def pool(float(N) X, int32 w) -> (Y) { Y(i) max=! X(w * i + k) where k in 0:w }"
targets = pytest.mark.parametrize("target", ["cpu", "reference"])


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_choosing_a_def():
    assert tc.define(ROWS).name == "rows"
    assert tc.define(ROWS + DOUBLE, name="twice")(numbers(2)).tolist() == [0, 2]
    for name in None, "thrice":
        with pytest.raises(tc.Error, match="'rows', 'twice'"):
            tc.define(ROWS + DOUBLE, name)


@targets
def test_inputs_by_position_and_by_name(target):
    op, x, y = tc.define(AXPY), numbers(5), numbers(5)[::-1]
    for a in 2, 0.5, np.float32(3), np.array(4, np.float32), np.array(5, np.float32):
        assert_array_equal(op(a, x, y, target=target), a * x + y, strict=True)
        assert_array_equal(op(a, Y=y, X=x, target=target), a * x + y)


@targets
def test_several_results_and_scalar_results(target):
    op = tc.define("def f(int32(N) X) -> (s, Y) { s +=! X(i) Y(i) = X(i) - s }")
    s, y = results = op([1, 2, 3], target=target)
    assert type(results) is tuple and type(s) is np.ndarray
    assert (s.shape, s, y.tolist()) == ((), 6, [-5, -4, -3])


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((1, numbers(2)), {}, "'axpy' takes 3 inputs, got 2"),
        ((1, numbers(2), numbers(3)), {}, "size 'N' is 2 in 'X' but 3 in 'Y'"),
        ((1, numbers(2, 2), numbers(2)), {}, "'X' needs 1 dimension"),
        ((1, numbers(2), "text"), {}, "'Y' must be an array"),
        ((1, numbers(2)), {"X": numbers(2)}, "'X' is given twice"),
        ((1, numbers(2), numbers(2)), {"output": None}, "did you mean 'outputs'"),
        ((1, numbers(2), numbers(2)), {"outputs": numbers(3)}, "shape"),
        ((1, numbers(2), numbers(2)), {"outputs": np.zeros(2)}, "dtype"),
        ((1, numbers(2), numbers(2)), {"outputs": [1.0]}, "NumPy array"),
        ((1, numbers(2), numbers(2)), {"schedule": []}, "takes a Schedule, not list"),
        ((1, numbers(2), numbers(2)), {"target": {}}, "must be a string"),
    ],
)
def test_bad_calls(inputs, named, message):
    with pytest.raises(tc.ArgumentError, match=message):
        tc.define(AXPY)(*inputs, **named)


def test_conversions_warn_on_every_call_if_they_can_lose_information():
    op = tc.define(DOUBLE)
    for dtype in "float32", "int16", ">f4":
        assert op(np.arange(3).astype(dtype)).tolist() == [0, 2, 4]
    for dtype in "int32", "float64", "int32":
        with pytest.warns(UserWarning, match="'X' is converted") as caught:
            assert op(np.arange(3, dtype=dtype)).tolist() == [0, 2, 4]
        assert caught[0].filename == __file__


def test_python_numbers_warn_only_if_an_integer_cannot_hold_them():
    op = tc.define("def f(uint8 n, float x) -> (s) { s = n + x }")
    assert (op(255, 1), op(2.0, 0.5), op(True, 1e300)) == (256, 2.5, np.inf)
    for n in 256, -1, 1.5:
        with pytest.warns(UserWarning, match="'n'"):
            op(n, 0)


def test_a_python_number_overflows_a_half_quietly():
    op = tc.define("def f(half a) -> (Y) { Y = a }")
    assert [op(a, target="reference") for a in (65504, 1e10, -(10**6))] == [65504, np.inf, -np.inf]


def test_what_only_some_kernels_have():
    kernel = tc.define(DOUBLE).compile((3,), target="reference")
    assert kernel.target == "reference"
    for name in "assembly", "ptx", "report":
        with pytest.raises(tc.ArgumentError, match="this is for 'reference'"):
            getattr(kernel, name)


def test_a_dynamic_size_cannot_be_called_outputs():
    with pytest.raises(tc.SourceError, match="cannot be called 'outputs'"):
        tc.define(DOUBLE.replace("N", "outputs"), dynamic="outputs")


def test_shapes_follow_integer_parameters():
    op, x = tc.define(POOL), numbers(12)
    for w in 2, 3, np.array(4, np.int32), np.array(6, np.int32):
        assert_array_equal(op(x, w), x.reshape(-1, w).max(1))
    kernel = op.compile((12,), 3)
    assert kernel(x, np.array(3, np.int32)).tolist() == [2, 5, 8, 11]
    with pytest.raises(tc.ArgumentError, match="compiled for w=3, not 4"):
        kernel(x, np.array(4, np.int32))
    with pytest.raises(tc.ArgumentError, match="give its value"):
        op.compile((12,), ())


@targets
@pytest.mark.parametrize("compiled", [False, True])
def test_a_reduction_without_a_reset(target, compiled):
    op, x = tc.define("def f(float(M,K) X) -> (Y) { Y(m) max= X(m,k) }"), -1 - numbers(2, 3)
    call, how = (op.compile(x, target=target), {}) if compiled else (op, {"target": target})
    for _ in range(2):
        with pytest.warns(UserWarning, match="'Y'.*'max=!'") as caught:
            assert call(x, **how).tolist() == [-1, -4]
        assert caught[0].filename == __file__
        assert call(x, outputs=np.float32([-2, -2]), **how).tolist() == [-1, -2]


def test_a_temporary_without_a_reset_warns_with_outputs_too():
    op = tc.define("def f(float(N) X) -> (Y) { T += X(i) Y(i) = X(i) - T }")
    with pytest.warns(UserWarning, match=r"'T'.*'\+=!'"):
        assert op(numbers(3), outputs=numbers(3)).tolist() == [-3, -2, -1]


@targets
def test_a_bad_gather_names_the_tensor(target):
    op = tc.define("def f(float(N) Table, int32(M) I) -> (Y) { Y(i) = Table(I(i)) }")
    with pytest.raises(IndexError, match="'Table'"):
        op(numbers(3), [0, 3], target=target)
    assert op(numbers(3), [2, 1], target=target).tolist() == [2, 1]


def test_a_result_too_large_for_memory():
    op = tc.define(f"def f() -> (Y) {{ Y(i,j) = 1.0 where i in 0:{10**8}, j in 0:{10**8} }}")
    with pytest.raises(MemoryError, match="'Y'"):
        op()


@targets
def test_hazard_15_views_of_one_shape_in_turn(target):
    op, x = tc.define(ROWS), numbers(3, 3)
    kernel = op.compile((3, 3), target=target)
    broadcast, windows = np.broadcast_to(x[0] + 1, (3, 3)), sliding_window_view(numbers(5), 3)
    views = [x, x.T, x[::-1, ::-1], broadcast, windows]
    sums = [[3, 12, 21], [9, 12, 15], [21, 12, 3], [6, 6, 6], [3, 6, 9]]
    assert [op(view, target=target).tolist() for view in views] == sums
    assert [kernel(view).tolist() for view in views] == sums
    assert op.compile(x.T, target=target)(x).tolist() == sums[0]


def test_the_schedule_sees_strides_only_where_they_matter():
    def strides(x):
        found = state_of(tc.define(ROWS).loop_nest(x)).program.inputs[0].strides
        return found and tuple(map(int, found))

    x = numbers(3, 4)
    assert [strides(v) for v in (x, (3, 4), x[::5], x[:0, ::2])] == [None] * 4
    assert (strides(x.T), strides(x[::-1])) == ((1, 4), (-4, 1))


def test_hazard_16_unaligned_arrays_and_fields_of_records():
    def placed(offset):
        block = np.zeros(512, np.uint8)
        return np.ndarray(40, np.float32, block, -block.ctypes.data % 64 + offset)

    op = tc.define(DOUBLE)
    schedule = op.loop_nest((40,)).split("Y.i", 8).vectorize("Y.i_inner").schedule
    for x, y in (placed(4), placed(4)), (placed(1), placed(1)), np.zeros((2, 40), "u1,f4")["f1"]:
        x[:] = range(40)
        assert op(x, outputs=y, schedule=schedule).tolist() == list(range(0, 80, 2))


@pytest.mark.parametrize("n", [3, 3000])
def test_hazard_17_an_output_may_overlap_an_input(n):
    op, x = tc.define("def f(float(N,N) X) -> (Y) { Y(i,j) = X(i,j) - X(j,i) }"), numbers(n, n)
    expected = x - x.T
    assert_array_equal(op(x, outputs=np.empty_like(x)), expected)
    assert op(x, outputs=x) is x
    assert_array_equal(x, expected)
    assert n != 3 or x.tolist() == [[0, -2, -4], [2, 0, -2], [4, 2, 0]]
    with pytest.raises(tc.ArgumentError, match="overlaps itself"):
        op(x, outputs=np.ndarray((n, n), np.float32, numbers(n), strides=(0, 4)))


def test_hazard_19_ops_of_one_name_stay_apart_in_and_across_processes():
    source = "def f(float(N) X) -> (Y) {{ Y(i) = X(i) + {c} }}"
    assert [tc.define(source, constants={"c": c})([0])[0] for c in (1, 2)] == [1, 2]
    script = f"""
        import tcsched as tc
        print(*[tc.define({source!r}, constants=dict(c=c))([0])[0] for c in (2, 1)])
    """
    assert run_script(script) == "2.0 1.0"


def test_hazard_19_kernels_are_kept_by_schedule_in_a_bounded_table(monkeypatch):
    monkeypatch.setattr(table, "LIMIT", 2)
    op = tc.define(DOUBLE)

    def kernel(factor):
        return op.compile((16,), schedule=op.loop_nest((16,)).split("Y.i", factor).schedule)

    first = kernel(2)
    assert kernel(4).source != first.source and kernel(2) is first
    assert kernel(8)(numbers(16))[-1] == 30 and kernel(2) is not first


def test_a_repeated_call_checks_nothing_again(monkeypatch):
    op, x, y = tc.define(DOUBLE), numbers(8), numbers(8)
    schedule = op.loop_nest(x).split("Y.i", 4).schedule
    calls = [{}, {"schedule": schedule}, {"outputs": y}, {"target": "cpu"}]
    for how in calls:
        op(x, **how)
    monkeypatch.delattr("tcsched.driver.dispatch.Dispatcher.first_call")
    monkeypatch.delattr("tcsched.runtime.arrays.signature.Signature.check_outputs")
    for how in calls:
        assert_array_equal(op(x + 1, **how), 2 * x + 2)


def test_an_op_can_be_pickled_after_use():
    op = tc.define("def f(float(N) X) -> (Y) {{ Y(i) = {c} * X(i) }}", constants={"c": 3})
    op(numbers(2))
    copy, x = pickle.loads(pickle.dumps((op, numbers(2))))
    assert copy(x).tolist() == op(x).tolist() == [0, 3]


def test_a_kernel_can_be_pickled_with_its_schedule():
    x = numbers(64, 64)
    kernel = tc.define(ROWS).compile(x)
    copy = pickle.loads(pickle.dumps(kernel))
    assert len(copy.schedule) and copy.schedule == kernel.schedule
    assert_array_equal(copy(x), kernel(x))


def test_which_schedule_a_kernel_gets():
    op, x = tc.define(ROWS), numbers(64, 64)
    plain, split = op.loop_nest(x), op.loop_nest(x).split("Y.m", 4)
    kernels = {
        op.compile(x).schedule: [tc.build(plain)],
        split.schedule: [tc.build(split), tc.build(plain, schedule=split.schedule)],
        plain.schedule: [op.compile(x, target="reference"), op.compile(x, schedule=plain.schedule)],
    }
    assert len(kernels) == 3
    for schedule, built in kernels.items():
        for kernel in built:
            assert kernel.schedule == schedule
            assert_array_equal(kernel(x, outputs=kernel.prepare_outputs()), x.sum(1))
    with pytest.raises(tc.ArgumentError, match="takes a LoopNest, not Op"):
        tc.build(op)
    with pytest.raises(tc.ArgumentError, match="'X' is not a shape"):
        op.loop_nest((3, -1))


@targets
def test_a_nest_refuses_another_value_of_a_compiled_in_size(target):
    nest = tc.define(POOL).loop_nest((12,), 3)
    for run in tc.build(nest, target), tc.SimpleIREvaluator(nest):
        assert run(numbers(12), 3).tolist() == [2, 5, 8, 11]
        with pytest.raises(tc.ArgumentError, match="compiled for w=3, not 4"):
            run(numbers(12), w=4)


def test_the_evaluator_starts_a_new_output_from_the_neutral_element():
    nest = tc.define("def f(float(M,K) X) -> (Y) { Y(m) max= X(m,k) }").loop_nest((2, 3))
    assert tc.SimpleIREvaluator(nest)(-1 - numbers(2, 3)).tolist() == [-1, -4]


@pytest.mark.parametrize("result", ["T", "Y"])
def test_no_memory_is_a_memory_error_everywhere(result):
    nest = tc.define(f"""def f(int32(2) I) -> ({result}) {{
        T(i,j) = 1.0 where i in 0:{10**8}, j in 0:{10**8}
        Y = T(I(0), I(1))
    }}""").loop_nest((2,))
    kernels = [tc.build(nest, target, tc.Schedule()) for target in ("reference", "cpu")]
    for run in tc.SimpleIREvaluator(nest), *kernels:
        with pytest.raises(MemoryError):
            run([0, 0])

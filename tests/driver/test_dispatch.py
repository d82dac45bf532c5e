"""An operator's way to the tuner and to GPUs."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.loopnest.nest import nest_of
from tests.devices import to_device
from tests.helpers import numbers

ROWS = "def rows(float(M,K) X) -> (Y) { Y(m) +=! X(m,k) }"
AXPY = "def axpy(float a, float(M,N) X, float(M,N) Y) -> (Z) { Z(i,j) = a * X(i,j) + Y(i,j) }"
POOL = "def pool(float(N) X, int32 w) -> (Y) { Y(i) max=! X(w * i + k) where k in 0:w }"
NEGATE = 'extern "C" __global__ void negate(float *y, const float *x) { y[threadIdx.x] = -x[0]; }'


@pytest.fixture
def tuner(monkeypatch):
    """Stands in for the search: it records its arguments, and splits the first loop."""
    calls = []

    def tune(state, target, arrays, schedule, settings, start):
        calls.append({"arrays": arrays, "schedule": schedule, **vars(settings)})
        nest = nest_of(state)
        return nest.split(nest.loops[0], 2 + len(calls)).schedule, False

    monkeypatch.setattr("tcsched.driver.tuning.tune", tune)
    return calls


def test_plain_calls_use_what_was_tuned(tuner):
    op, x = tc.define(ROWS, dynamic=("M",)), numbers(9, 5)
    default = op.compile(x).schedule
    op(x)
    best = op.autotune(X=(20, 5), cache=False, options=tc.Options("mlp"), budget=3)
    (arguments,) = tuner
    assert arguments["arrays"] == {"X": (20, 5), "M": 20} and arguments["budget"] == 3
    assert isinstance(arguments["schedule"], tc.Schedule)
    assert not op._runners
    assert_array_equal(op(x), x.sum(1))
    assert op.compile(x).schedule == best != default == op.compile(x, cache=False).schedule


def test_tuning_a_nest_drops_the_kernels_of_that_program_alone(tuner):
    op = tc.define(ROWS)
    tuned, other = (op.compile(shape) for shape in [(9, 5), (8, 5)])
    tc.autotune(op.loop_nest((9, 5)))
    assert op.compile((9, 5)) is not tuned and op.compile((8, 5)) is other


def test_training_tunes_both_passes(tuner, tmp_path):
    op = tc.define(ROWS, training=True)
    forward, backward = op.autotune(numbers(9, 5), cache=tmp_path / "p")
    assert [call["cache"].name for call in tuner] == ["p.cuda", "p_backward.cuda"]
    assert op.compile((9, 5), options=[forward, backward]).schedule == forward != backward


def test_a_saved_schedule_serves_another_operator(tmp_path):
    x, path = numbers(40, 30), str(tmp_path / "rows")
    best = tc.define(ROWS).autotune(
        x, cache=path, progress=False, **tc.small_size_autotuner_options
    )
    other = tc.define(ROWS)
    assert (tmp_path / "rows.cuda").exists()
    assert other.compile(x, cache=path).schedule == best
    for view in x, x[:7]:
        assert_array_equal(other(view, cache=path), view.sum(1))
        assert_array_equal(other(view, options=best), view.sum(1))


def test_a_bound_loop_runs_everywhere_but_on_the_cpu():
    op, x = tc.define(ROWS), numbers(9, 5)
    nest = op.loop_nest(x).bind("Y.m", "threadIdx.x")
    with pytest.raises(tc.ScheduleError, match=r"'Y\.m' is bound to a GPU axis.*parallel"):
        op(x, schedule=nest.schedule)
    assert_array_equal(op(x, schedule=nest.schedule, target="reference"), x.sum(1))
    assert isinstance(tc.build(nest, "cuda:sm_90"), tc.Kernel)
    tc.testing.check(nest)


def test_the_target_is_where_the_arrays_live(gpu_target):
    op, x, y = tc.define(AXPY, dynamic=("M",)), numbers(40, 9), numbers(9, 40).T
    on_device = to_device(x, gpu_target), to_device(y, gpu_target)
    out = to_device(np.zeros_like(x), gpu_target)
    for a in 2.0, 3.0, 4.0:
        assert_array_equal(op(a, *on_device).get(), a * x + y)
        assert op(a, *on_device, outputs=out) is out
        assert_array_equal(out.get(), a * x + y)
        assert_array_equal(op(a, x, y, target=gpu_target), a * x + y, strict=True)
        assert_array_equal(op(a, x, y), a * x + y, strict=True)
    assert len(op._on_gpu) == 3
    with pytest.raises(tc.ArgumentError, match=r"'X' is on cuda.* but 'Y' is on cpu"):
        op(1.0, on_device[0], y)
    with pytest.raises(tc.ArgumentError, match="but output 'Z' is on cpu"):
        op(1.0, *on_device, outputs=x)
    with pytest.raises(tc.ArgumentError, match="target='cpu' runs on the CPU"):
        op(1.0, *on_device, target="cpu")


def test_sizes_and_presets_on_a_gpu(gpu_target):
    op, x = tc.define(POOL), numbers(12)
    on_device = to_device(x, gpu_target)
    for w in 2, 3, 2, to_device(np.int32(3), gpu_target):
        width = w if isinstance(w, int) else 3
        assert_array_equal(op(on_device, w).get(), x.reshape(-1, width).max(1))
    single = op.compile(on_device, 2, options=tc.Options("single_thread"))
    assert "threadIdx" not in str(single.schedule)
    assert_array_equal(single(x, 2), x.reshape(-1, 2).max(1))
    assert tc.einsum("i,i", on_device, on_device).get() == x @ x


def test_an_injected_kernel(gpu_target):
    source = "def f(float(N) X) -> (Y) { Y(i) = X(i) }"
    op = pickle.loads(pickle.dumps(tc.define(source, inject_kernel="negate", cuda_code=NEGATE)))
    x, out = np.float32([5, 6, 7]), to_device(np.zeros(3, np.float32), gpu_target)
    for threads in 1, 3:
        op(to_device(x, gpu_target), outputs=out, grid=[1, 1, 1], block=[threads, 1, 1])
        assert out.get().tolist() == [-5] * threads + [0] * (3 - threads)
    with pytest.raises(tc.ArgumentError, match="needs grid= and block="):
        op(x, target=gpu_target)
    with pytest.raises(tc.ArgumentError, match="cannot run on 'cpu'"):
        op(x, target="cpu", grid=[1], block=[1])
    with pytest.raises(tc.SourceError, match="go together"):
        tc.define(source, inject_kernel="negate")


@pytest.mark.gpu
def test_tensors_on_a_gpu(real_gpu):
    torch = pytest.importorskip("torch")
    op, x = tc.define(AXPY), torch.tensor(numbers(40, 40), device="cuda")
    for _ in range(3):
        out = torch.empty_like(x).T
        torch.testing.assert_close(op(2.0, x, x.T), 2 * x + x.T)
        torch.testing.assert_close(op(2.0, x, x.T, outputs=out), 2 * x + x.T)
        assert out._version > 0
    torch.testing.assert_close(tc.einsum("ij,kj", x, x), (x.cpu() @ x.cpu().T).cuda())
    with pytest.raises(tc.ArgumentError, match="'X' is on cuda:0 but 'Y' is on cpu"):
        op(2.0, x, x.cpu())


@pytest.mark.parametrize(
    ("a", "how", "message"),
    [
        (1.0, {"outputs": np.zeros((2, 2), np.float32)}, "'X' is on cuda-sim but output 'Z' is on"),
        (1.0, {"target": "cpu"}, "'X' is on cuda-sim, but target='cpu'"),
        (1.0, {"outputs": "x"}, "output 'Z' must be .*, not str"),
        ("x", {}, "'a' must be an array of real numbers, not str"),
    ],
)
def test_errors_beside_a_simulated_array(a, how, message):
    x = to_device(np.ones((2, 2), np.float32), "cuda-sim")
    with pytest.raises(tc.ArgumentError, match=message):
        tc.define(AXPY)(a, x, x, **how)

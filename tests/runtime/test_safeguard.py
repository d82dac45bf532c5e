"""A call that is refused changes none of the caller's arrays."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.runtime.cuda.devices import driver_for
from tests.devices import default_device, to_device
from tests.runtime.cpu.modules import run_script
from tests.targets.export.programs import needs_gcc

TALLY = "def f(float(N) X, int32(N) G) -> (float(ROWS) S) { S(G(n)) += X(n) }"
BIG = 40_000  # floats, which are past the size at which an output is simply copied


def tally(rows):
    return tc.define(TALLY.replace("ROWS", str(rows)))


class Place:
    """Makes arrays of one kind, and calls an operator where they live."""

    def __init__(self, kind):
        self.target = {"reference": kind, "device": "cuda-sim", "staged": "cuda-sim"}.get(kind)
        self.put, self.get = np.copy, np.asarray
        if kind == "torch":
            self.put = pytest.importorskip("torch").tensor
        if kind == "device":
            self.put, self.get = lambda x: to_device(x, "cuda-sim"), lambda x: x.get()

    def call(self, op, inputs, outputs):
        return op(*map(self.put, inputs), outputs=outputs, target=self.target)

    def assert_refuses(self, op, inputs, outputs, error=IndexError):
        before = [self.get(output).copy() for output in outputs]
        with pytest.raises(error):
            self.call(op, inputs, outputs)
        for output, old in zip(outputs, before, strict=True):
            assert_array_equal(self.get(output), old)


@pytest.fixture(params=["numpy", "torch", "reference", pytest.param("device", marks=needs_gcc)])
def place(request):
    return Place(request.param)


@pytest.mark.parametrize("rows", [4, BIG])
def test_hazard_38_an_accumulated_output_is_kept(place, rows):
    op, x, s = tally(rows), np.ones(5, np.float32), place.put(np.full(rows, 100, np.float32))
    for calls in (1, 2):  # the second takes the quick path
        place.assert_refuses(op, [x, np.int32([0, 1, rows + 5, 2, 3])], [s])
        place.call(op, [x, np.int32([0, 1, 3, 2, 3])], s)
        assert place.get(s)[:4].tolist() == [100 + calls] * 3 + [100 + 2 * calls]


def test_hazard_38_an_in_place_gather_keeps_its_input(place):
    op = tc.define("def f(float(N) X, int32(N) I) -> (Y) { Y(i) = X(I(i)) }")
    x = place.put(np.arange(99, dtype=np.float32))
    ids = np.arange(99, dtype=np.int32)[::-1].copy()
    ids[-1] = 99
    with pytest.raises(IndexError):
        op(x, place.put(ids), outputs=x, target=place.target)
    assert_array_equal(place.get(x), np.arange(99))


@pytest.mark.parametrize("width", [3, BIG // 8])
def test_hazard_38_every_output_is_kept(place, width):
    op = tc.define("""def f(float(M, D) T, int32(N) I) -> (A, B) {
        A(m, d) = T(m, d) + 1
        B(n, d) = I(n) >= 0 ? T(I(n), d) : 0
    }""")
    table = np.ones((4, width), np.float32)
    outputs = [place.put(np.full((n, width), 7, np.float32)) for n in (4, 5)]
    place.assert_refuses(op, [table, np.int32([0, -1, 2, 3, 4])], outputs)
    place.call(op, [table, np.int32([0, -1, 2, 3, 3])], outputs)
    assert place.get(outputs[1])[:, -1].tolist() == [1, 0, 1, 1, 1]


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_hazard_38_a_strided_output_is_kept(kind):
    place, op = Place(kind), tally(4)
    block, x = place.put(np.full(12, 100, np.float32)), np.ones(3, np.float32)
    place.call(op, [x, np.int32([1, 1, 1])], block[1::3])
    place.assert_refuses(op, [x, np.int32([0, 3, 4])], [block[1::3]])
    assert place.get(block).tolist() == [100] * 4 + [103] + [100] * 7


# Each has a subscript of the large S, or of a table, that is bad only if G holds a 9.
BODIES = {
    "computed": "H(n) = G(n) == 9 ? -1 : G(n)   S(H(n)) += X(n)",
    "nested": "S(G(G(n))) += X(n)",
    "after &&": "S(n * n) += G(n) > 1 && X(G(n)) > 0 ? 1 : 0",
    "after ||": "S(n * n) += G(n) < 0 || X(G(n)) > 0 ? 1 : 0",
    "two sets of axes": "S(G(n)) += X(G(k)) * X(n)",
    "in a temporary": "S(n * n) += X(n)   H(n) = X(G(n))   S(n * n) += H(n)",
    "rounded": "S(int32(G(n) * G(n) * 999.5 + 0.25)) += X(n)",
    "from an output": "S(n*n) max= G(n)  Z(n) = X(int32(S(n*n))) where n in 0:N  S(n*n) += Z(n)",
}


@pytest.mark.parametrize(
    ("kind", "body"),
    [("numpy", body) for body in BODIES]
    + [pytest.param("device", x, marks=needs_gcc) for x in ("two sets of axes", "in a temporary")],
)
def test_hazard_38_checks_of_any_form(kind, body):
    op = tc.define(f"def f(float(N) X, int32(N) G) -> (float({BIG}) S) {{ {BODIES[body]} }}")
    place, x, good = Place(kind), np.float32([1, 2, 3, 4, 5]), np.int32([1, 0, 4, 2, 2])
    s, expected = place.put(np.zeros(BIG, np.float32)), np.zeros(BIG, np.float32)
    place.assert_refuses(op, [x, np.int32([1, 0, 4, 2, 9])], [s])
    place.call(op, [x, good], s)
    assert_array_equal(place.get(s), op(x, good, outputs=expected, target="reference"))


def test_a_check_that_the_schedule_skips_refuses_nothing():
    op = tc.define("""def f(float(M) T, int32(N) I) -> (Y) {
        H(n) = T(I(n))
        Y(n) = I(n) >= 0 ? H(n) : 0
    }""")
    table, ids = np.float32([5, 6]), np.resize(np.int32([1, -1, 0]), BIG)
    kernel, y = tc.build(op.loop_nest(table, ids).compute_inline("H")), np.ones(BIG, np.float32)
    assert_array_equal(kernel(table, ids, outputs=y), np.resize([6, 0, 5], BIG))


def test_a_loop_that_is_empty_checks_nothing():
    text = f"def f(float(N, K) X, int32(N) G) -> (float({BIG}) S) {{ S(G(n)) += X(n, k) }}"
    op, s, ids = tc.define(text, dynamic=["K"]), np.zeros(BIG, np.float32), np.int32([-1])
    kernel = op.compile((1, 2), ids)
    assert not kernel(np.ones((1, 0), np.float32), ids, outputs=s).any()


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_hazard_38_a_sparse_update_copies_no_table(target):
    op, s, x = tally(1 << 22), np.zeros(1 << 22, np.float32), np.ones(3, np.float32)
    op(x, np.int32([1, 2, 3]), outputs=s, target=target)
    tracemalloc.start()
    try:
        op(x, np.int32([1, 2, 3]), outputs=s, target=target)
        with pytest.raises(IndexError):
            op(x, np.int32([1, 2, -3]), outputs=s, target=target)
        assert tracemalloc.get_traced_memory()[1] < s.nbytes // 16
    finally:
        tracemalloc.stop()
    assert s[:4].tolist() == [0, 2, 2, 2]


@needs_gcc
@pytest.mark.parametrize(("kind", "rows"), [("device", BIG), ("staged", 4)])
def test_a_gpu_copies_no_output_that_it_need_not(monkeypatch, kind, rows):
    place, op, x = Place(kind), tally(rows), np.ones(3, np.float32)
    monkeypatch.setattr(type(driver_for(default_device("cuda-sim"))), "copy", None)
    s = place.put(np.zeros(rows, np.float32))
    place.assert_refuses(op, [x, np.int32([1, 2, -3])], [s])
    assert place.get(place.call(op, [x, np.int32([1, 2, 2])], s))[:4].tolist() == [0, 1, 2, 0]


def test_hazard_38_a_refused_call_spoils_no_graph():
    torch = pytest.importorskip("torch")
    op, x, s, w = tally(4), torch.ones(2), torch.ones(4), torch.ones(4, requires_grad=True)
    good, bad = torch.tensor([[0, 1], [0, 9]], dtype=torch.int32)
    for _ in range(2):
        loss = (w * s).sum()
        with pytest.raises(IndexError):
            op(x, bad, outputs=s)
        loss.backward(retain_graph=True)
        op(x, good, outputs=s)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_hazard_38_the_evaluator_keeps_the_outputs():
    x, ids, s = np.ones(3, np.float32), np.int32([0, 0, 9]), np.full(4, 100, np.float32)
    with pytest.raises(IndexError):
        tc.SimpleIREvaluator(tally(4).loop_nest(x, ids))(x, ids, outputs=s)
    assert s.tolist() == [100] * 4


def test_hazard_38_a_later_process_loads_no_compiler_to_check(tmp_path):
    script = f"""
    import sys, numpy as np, tcsched as tc
    s = np.zeros({BIG}, np.float32)
    try:
        tc.define({TALLY.replace("ROWS", str(BIG))!r})(s[:2] + 1, np.int32([0, -1]), outputs=s)
    except IndexError:
        print(s.any(), "tcsched.verify.verifier" in sys.modules)
    """
    printed = [run_script(script, TCSCHED_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [text.split() for text in printed] == [["False", "True"], ["False", "False"]]


def test_hazard_38_an_overflow_keeps_the_outputs(place):
    op = tc.define("def f(uint8(M, N) X) -> (int32(M) S) { S(m) += X(m, n) }")
    s = place.put(np.int32([1, 2, 2**31 - 5]))
    place.assert_refuses(op, [np.ones((3, 9), np.uint8)], [s], OverflowError)


def test_hazard_38_memory_runs_out_before_anything_is_written():
    n = tc.Var("N")
    first = tc.Compute("first", (2,), lambda i: i + 1)
    square = tc.Compute("square", (2, n, n), lambda t, i, j: t + i + j)
    total = tc.Reduce("total", (2,), tc.Sum, lambda t, i, j: square[t, i, j], (n, n))
    nest = tc.LoopNest([first, total]).compute_at("square", "total.t").parallel("total.t")
    kernel = tc.build(nest)
    outputs = [np.full_like(output, 7) for output in kernel(N=1)]
    with pytest.raises(MemoryError):
        kernel(N=2**26, outputs=outputs)
    assert_array_equal(outputs, [[7, 7], [7, 7]])
    assert_array_equal(kernel(N=50, outputs=outputs), [[1, 2], [122_500, 125_000]])

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tcsched as tc
from tcsched.runtime.cpu.variants import NativeVariants
from tests.helpers import numbers
from tests.loopnest.programs import GATHER, MATMUL, ROWS, TWICE

check = tc.testing.check
N, K = tc.Var("N"), tc.Var("K")


def define(text):
    return tc.define(f"def f{text}")


@pytest.fixture
def after_the_kernel(monkeypatch):
    """Plants a function of (inputs, outputs) that runs after each piece of machine code."""
    bind = NativeVariants._bound

    def plant(action):
        def planted(*args):
            run = bind(*args)
            return lambda inputs, outputs, *_: (run(inputs, outputs), action(inputs, outputs))

        monkeypatch.setattr(NativeVariants, "_bound", planted)

    return plant


def beside(array, offset):
    """The element that lies `offset` after the array's first."""
    return as_strided(array, (2,), (offset * array.itemsize,))[1:]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x, y: y[0][3:5].fill(9), r"^Y\[3\] is 9.0 but should be .*2 of 10 elements differ"),
        (lambda x, y: y[0][9:].fill(np.nan), r"^Y\[9\] is nan"),
        (lambda x, y: np.multiply(y[0], 1.001, out=y[0]), r"^Y\[0\] is"),
        (lambda x, y: np.add(y[0], 0 * beside(x[0], 10), out=y[0]), r"^Y\[0\] is nan"),
        (lambda x, y: beside(y[0], 10).fill(0), "'Y' was written outside its bounds, at offset 10"),
        (lambda x, y: beside(y[0], -1).fill(0), "'Y' was written outside its bounds, at offset -1"),
        (lambda x, y: x[0][:1].fill(0), "the input 'X'"),
    ],
)
def test_wrong_machine_code_is_caught(after_the_kernel, fault, message):
    after_the_kernel(fault)
    with pytest.raises(AssertionError, match=message + r".*\(target='cpu', seed=0\)"):
        check(TWICE.nest('split("Y.i", 4)'))


def test_an_element_that_is_left_unwritten_is_caught(monkeypatch):
    monkeypatch.setattr(NativeVariants, "_bound", lambda *_: lambda inputs, outputs: None)
    with pytest.raises(AssertionError, match=r"Y\[0\] is \d+ but should be 0"):
        check(define("(int32(N) X) -> Y { Y(i) = 0 * X(i) }"), (4,), schedule=tc.Schedule())


def test_a_wrong_schedule_is_caught(monkeypatch):
    monkeypatch.setattr("tcsched.loopnest.proof.verify", lambda *_: None)
    stencil = define("(float(N) X) -> (T, Y) { T(i) = X(i)  Y(i) = T(N - 1 - i) + T(i) }")
    with pytest.raises(AssertionError, match=r"T\[4\] is read before it is written.*'reference'"):
        check(stencil.loop_nest((5,)).fuse_consumer("Y", "T.i"))


def test_tolerances_can_be_set(after_the_kernel):
    after_the_kernel(lambda x, y: np.multiply(y[0], 1 + 1e-6, out=y[0]))
    nest = TWICE.nest('unroll("Y.i")')
    check(nest)
    check(nest, rtol=0, atol=1e-4)
    with pytest.raises(AssertionError):
        check(nest, rtol=0)
    with pytest.raises(AssertionError):
        check(define("(double(N) X) -> Y { Y(i) = X(i) }"), (4,), schedule=tc.Schedule())


def test_a_reordered_sum_whose_terms_cancel_passes():
    half = np.random.default_rng(0).standard_normal((3, 500), np.float32)
    x = np.hstack([half, -half])
    op = define(ROWS.source)
    schedule = op.loop_nest(x).split("Y.k", 8).rfactor("Y.k_inner").schedule
    assert not np.allclose(op(x, schedule=schedule), op(x, target="reference"), 0.01, 0)
    check(op, x, schedule=schedule)


def test_inputs_are_drawn_from_the_seed_or_taken_with_their_strides(after_the_kernel):
    seen = []
    after_the_kernel(lambda inputs, _: seen.append(inputs))
    nest, a = MATMUL.nest('vectorize("C.n")'), numbers(5, 7).T[::-1]
    for seed in 0, 0, 1:
        check(nest, a, seed=seed)
    assert all(x.strides == a.strides and (x == a).all() for x, _ in seen)
    assert [(b == seen[0][1]).all() for _, b in seen] == [True, True, False]


@pytest.mark.parametrize(
    ("subscript", "least", "greatest"),
    [("I(i)", 0, 19), ("P(i)", 0, 19), ("I(i) - 1", 1, 20), ("2 * I(i)", 0, 9), ("I(I(i))", 0, 19)],
)
def test_subscripts_are_drawn_in_range(after_the_kernel, subscript, least, greatest):
    seen = []
    after_the_kernel(lambda inputs, _: seen.append(inputs[1]))
    op = define(f"(float(V) T, int32(N) I) -> Y {{ P(i) = I(i)  Y(i) = T({subscript}) }}")
    check(op, (20,), I=(300,), schedule=tc.Schedule())
    assert (seen[0].min(), seen[0].max()) == (least, greatest)


def test_symbolic_sizes_go_by_name_or_follow_from_shapes(after_the_kernel):
    seen = []
    after_the_kernel(lambda inputs, _: seen.append(inputs[0].shape))
    x = tc.Buffer("x", "uint8", (N + 1, K))
    nest = tc.LoopNest(tc.Reduce("y", (N,), tc.Max, lambda i, k: x[i + 1, k], (K,))).split("y.k", 4)
    check(nest, N=2, K=7)
    check(nest, (4, 0))
    check(nest, x=(1, 5), K=5)
    assert seen == [(3, 7), (4, 0), (1, 5)]
    with pytest.raises(tc.ArgumentError, match="pass it as K="):
        check(nest, N=2)


def test_scalars_accumulation_and_the_default_schedule(after_the_kernel):
    seen = []
    after_the_kernel(lambda _, outputs: seen.append([y.shape for y in outputs]))
    op = define("""(float(N) X, int32 w, double a, bool(N) Keep) -> (Y, s) {
        Y(i) += a * log(X(w * i + k)) where k in 0:w
        s max=! Keep(i)
    }""")
    check(op, (12,), 3, (), (12,))
    check(op.loop_nest((12,), 4, 0.5, (12,)))
    assert seen == [[(4,), ()], [(3,), ()]]


def test_bad_arguments():
    with pytest.raises(tc.ArgumentError, match="takes a LoopNest or an Op, not Schedule"):
        check(tc.Schedule())
    for name, value in [("seed", -1), ("seed", "a"), ("rtol", np.nan), ("atol", None)]:
        with pytest.raises(tc.ArgumentError, match=f"{name}= takes"):
            check(TWICE.nest(), **{name: value})
    with pytest.raises(tc.ArgumentError, match="dimension 0 of 'X' must be 10, got 3"):
        check(TWICE.nest(), (3,))
    with pytest.raises(IndexError, match="'T'"):
        check(GATHER.nest(), I=[0, 1, 2, 3, 4, 99])
    with pytest.raises(tc.ArgumentError, match="no random values of 'I'"):
        check(define("(float(V) T, int32(N) I) -> Y { Y(i) = T(I(i) - 50) }"), (9,), (4,))


@pytest.mark.parametrize("name", ["half", "bfloat16"])
def test_a_16_bit_result_may_be_one_step_off(name, monkeypatch):
    op = tc.define(f"def f({name}(M,K) X) -> ({name}(M) Y) {{ Y(m) +=! X(m,k) * X(m,k) }}")
    real = tc.Kernel.__call__

    def off_by(steps):
        def call(kernel, *inputs, outputs, **named):
            real(kernel, *inputs, outputs=outputs, **named).view(np.uint16)[0] += steps

        return call

    monkeypatch.setattr(tc.Kernel, "__call__", off_by(1))
    tc.testing.check(op, (3, 19))
    monkeypatch.setattr(tc.Kernel, "__call__", off_by(4))
    with pytest.raises(AssertionError, match=r"Y\[0\] is"):
        tc.testing.check(op, (3, 19))

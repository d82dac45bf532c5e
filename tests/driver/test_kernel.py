import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.expr.nodes import Var
from tcsched.loopnest.state import ScheduledProgram
from tcsched.runtime.cpu import variants
from tcsched.support import table

M, N = tc.Var("M"), tc.Var("N")
A, B = tc.Buffer("A", "float32", (M, N)), tc.Buffer("B", "float32", (N,))
TARGETS = ["cpu", "reference"]


def as_written(nest, target="cpu"):
    return tc.build(nest, target, tc.Schedule())


def scaling():
    return tc.LoopNest([tc.Compute("Y", (M, N), lambda i, j: A[i, j] * B[j])])


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture
def compiled(monkeypatch):
    """A weak reference to each piece of machine code that is made during the test."""
    made, original = [], variants.NativeCode

    def recording(module):
        code = original(module)
        made.append(weakref.ref(code))
        return code

    monkeypatch.setattr(variants, "NativeCode", recording)
    return made


def test_one_compilation_serves_every_size(compiled):
    kernel = as_written(scaling().split("Y.j", 8).vectorize("Y.j_inner").parallel("Y.i"))
    for m, n in [(3, 4), (0, 5), (5, 0), (1, 1), (17, 33), (3, 4)]:
        a, b = numbers(m, n), numbers(n)
        assert_array_equal(kernel(a, b), a * b, strict=True)
    assert len(compiled) == 1


def test_sizes_are_checked_once_and_the_memo_is_bounded(monkeypatch):
    seen = []
    monkeypatch.setattr(table, "LIMIT", 3)
    monkeypatch.setattr(
        ScheduledProgram, "check_sizes", lambda _, sizes: seen.append(sizes[Var("N")])
    )
    monkeypatch.setattr("tcsched.driver.compile.SIZES_KEPT", 0)
    kernel = as_written(scaling().fuse("Y.i", "Y.j"))
    for n in [2, 2, 3, 2, 4, 5, 6, 2]:
        kernel(numbers(2, n), numbers(n))
        kernel(numbers(2, n), B=numbers(n))
    assert seen == [2, 3, 4, 5, 6, 2]


def test_one_variant_serves_each_pattern_of_strides(compiled):
    kernel, big = as_written(scaling()), numbers(12, 12)
    odd_but_dense = as_strided(big, (1, 4), (404, 4)), big[:0, ::2], big[:1, :1].T
    patterns = [odd_but_dense, (big[::2], big[::-3, :5]), (big.T, big[:4].T), (big[::2, ::-3],)]
    for count, views in enumerate(patterns, 1):
        for a in views:
            b = numbers(a.shape[1])
            assert_array_equal(kernel(a, b), a * b)
        assert len(compiled) == count


def test_declared_strides_do_not_bind_the_caller():
    column_major = tc.Buffer("X", "float32", (M, N), strides=(1, M))
    kernel = as_written(tc.LoopNest([tc.Compute("Y", (M, N), lambda i, j: column_major[i, j] + 1)]))
    for x in numbers(3, 4), numbers(4, 3).T:
        assert_array_equal(kernel(x), x + 1)


def test_dropping_a_kernel_drops_its_code(compiled):
    kernel, a = as_written(scaling()), numbers(3, 3)
    kernel(a.T, a[0], outputs=numbers(3, 3))
    assert all(code() for code in compiled)
    del kernel
    assert [code() for code in compiled] == [None] * len(compiled) != []


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_of_any_layout_are_written_in_place(target):
    kernel, a, b = as_written(scaling(), target), numbers(3, 4), numbers(4)
    for _ in range(2):
        block, records = np.full((6, 8), -1, np.float32), np.zeros((3, 4), "u1,f4")
        for y in numbers(3, 4), numbers(4, 3).T, block[::-2, ::2], records["f1"]:
            assert kernel(a, b, outputs=y) is y
            assert_array_equal(y, a * b)
        assert (block == -1).sum() == 36 and not records["f0"].any()


def test_a_known_layout_of_outputs_is_still_checked():
    pair = [tc.Compute("P", (N,), lambda i: B[N - 1 - i]), tc.Compute("Q", (N,), lambda i: -B[i])]
    kernel, (b, p, q) = as_written(tc.LoopNest(pair)), numbers(3, 4)
    results = kernel(b, outputs=[p, q])
    assert type(results) is tuple and results[0] is p and results[1] is q
    with pytest.raises(tc.ArgumentError, match="overlap"):
        kernel(b, outputs=[p, p])
    kernel(b, outputs=[b, q])
    assert (b.tolist(), q.tolist()) == ([3, 2, 1, 0], [0, -1, -2, -3])
    p.flags.writeable = False
    with pytest.raises(tc.ArgumentError, match="read-only"):
        kernel(b, outputs=[p, q])


def test_sizes_by_name_and_prepared_outputs():
    kernel = as_written(tc.LoopNest([tc.Compute("Y", (M, N), lambda i, j: B[j] + i)]))
    for m in 2, 3:
        assert_array_equal(kernel(numbers(4), M=m), numbers(m, 1) + numbers(4))
    assert kernel.prepare_outputs(numbers(4), M=2).shape == (2, 4)
    assert kernel.prepare_outputs(B=(5,), M=2).shape == (2, 5)
    assert kernel.prepare_outputs(M=1, N=7).shape == (1, 7)
    with pytest.raises(tc.ArgumentError, match="'M'"):
        kernel(numbers(4))
    with pytest.raises(tc.ArgumentError, match="'B'"):
        kernel.prepare_outputs()
    with pytest.raises(MemoryError, match="'Y'"):
        kernel(numbers(4), M=2**56)


def test_a_kernel_is_a_snapshot():
    nest = scaling().split("Y.j", 4)
    kernel, before = as_written(nest), nest.schedule
    nest.parallel("Y.i")
    assert kernel.schedule == before != nest.schedule
    assert "define" in kernel.source and "call void @tcsched_parallel" not in kernel.source


def test_profile_gives_the_median(monkeypatch):
    kernel, clock = as_written(scaling()), iter([0, 0, 9, 10, 11, 20, 22, 30])
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: float(next(clock)))
        assert kernel.profile(numbers(2, 2), numbers(2)) == 2.0


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("reference:x", tc.ArgumentError, "is not a target"),
        ("cuda:hopper", tc.ArgumentError, "not a GPU architecture"),
        ("gpu", tc.ArgumentError, "'cpu', 'reference', 'cuda'"),
        (["cpu"], tc.ArgumentError, "must be a string"),
    ],
)
def test_other_targets_are_refused(target, error, message):
    with pytest.raises(error, match=message):
        as_written(scaling(), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("strides", [("S", "T"), ("S", "S"), ("S", "double")])
def test_variables_in_strides_are_not_sizes(target, strides):
    steps = [2 * tc.Var("U") if name == "double" else tc.Var(name) for name in strides]
    strided = tc.Buffer("X", "float32", (M, N), steps)
    nest = tc.LoopNest([tc.Compute("Y", (M, N), lambda i, j: strided[i, j] + 1)])
    kernel, big = tc.build(nest, target), numbers(6, 8)
    for x in big, big.T, big[::-2, ::2], big[:0], as_strided(big, (3, 3), (4, 4)):
        assert_array_equal(kernel(x), x + 1)
        assert_array_equal(tc.SimpleIREvaluator(nest)(x), x + 1)

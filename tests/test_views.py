"""Inputs and outputs with any strides, and outputs that overlap inputs."""

import array
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.op import operator_of
from tests.helpers import numbers
from tests.runtime.cpu.modules import run_script

COPY = tc.define("def copy(float(M,N) X) -> (Y) { Y(i,j) = X(i,j) }")
SQUARE = [
    (
        tc.define("def f(float(M,N) A, float(M,N) B) -> (Y) { Y(i,j) = 2 * A(i,j) - B(i,j) }"),
        lambda a, b: 2 * a - b,
    ),
    (
        tc.define("def f(float(M,K) A, float(N,K) B) -> (Y) { Y(i,j) +=! A(i,k) * B(j,k) }"),
        lambda a, b: a @ b.T,
    ),
    (
        tc.define("def f(float(M,N) A, float(M,N) B) -> (Y) { Y(j) max=! A(i,j) + B(i,j) }"),
        lambda a, b: (a + b).max(0),
    ),
]


@st.composite
def views(draw, shape, *, writable=False):
    """Small whole numbers: permuted, stepped, reversed, offset, unaligned, or part of records."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, -1, 2, -3] + [0] * (not writable))) for _ in shape]
    strides, stride = [0] * len(shape), draw(st.sampled_from([4, 4, 4, 5, 6]))
    for dim in order:
        strides[dim] = stride * steps[dim]
        stride *= abs(steps[dim]) * shape[dim] + draw(st.integers(0, 1)) or 1
    reach = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
    offset = draw(st.integers(0, 9)) - sum(min(0, distance) for distance in reach)
    block = np.full(offset + sum(map(abs, reach)) + 16, 0xFF, np.uint8)  # NaN, if it is read
    view = np.ndarray(shape, np.float32, block, offset, strides)
    view[...] = numbers(*shape) + draw(st.integers(0, 5))
    view.flags.writeable = writable or draw(st.booleans())
    return view


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.data(), st.sampled_from(SQUARE), st.sampled_from([(1, 5), (9, 1), (3, 19), (17, 10)]))
def test_random_views_match_numpy(data, case, shape):
    op, truth = case
    a, b = data.draw(views(shape)), data.draw(views(shape))
    expected = truth(a.copy(), b.copy())
    out = data.draw(views(expected.shape, writable=True))
    wanted = out.base.copy()
    offset = out.ctypes.data - out.base.ctypes.data
    np.ndarray(out.shape, out.dtype, wanted, offset, out.strides)[...] = expected
    for _ in range(2):
        assert op(a, b, outputs=out) is out
        assert_array_equal(out, expected)
        np.copyto(out, expected)  # the sign of a zero may differ
        assert_array_equal(out.base, wanted)  # nothing between the elements has changed
        out[...] = 7


def test_an_offset_and_two_strides():
    view = as_strided(np.arange(20, dtype=np.float32)[3:], (2, 2), (12, 28))
    assert COPY(view).ravel().tolist() == [3, 10, 6, 13]


def test_a_memory_mapped_file(tmp_path):
    source = np.memmap(tmp_path / "x", np.float32, "w+", shape=(5, 7))
    source[:] = numbers(5, 7)
    target = np.memmap(tmp_path / "y", np.float32, "w+", shape=(7, 5))
    assert (
        COPY(np.memmap(tmp_path / "x", np.float32, "r", shape=(5, 7)).T, outputs=target) is target
    )
    assert_array_equal(np.fromfile(tmp_path / "y", np.float32), numbers(5, 7).T.ravel())


def test_a_gibibyte_view_is_not_copied():
    script = """
        import resource, sys, numpy as np, tcsched as tc
        op = tc.define("def f(float(M,K) X) -> (Y) { Y(m) +=! X(m,k) }")
        op(np.ones((300, 300), np.float32))
        block = np.ones((1 << 14, (1 << 14) + 3), np.float32)
        def peak():
            unit = 1 if sys.platform == "darwin" else 1024
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        before = peak()
        result = op(block[::-1, 3:].T)
        print((result == 1 << 14).all(), (peak() - before - result.nbytes) >> 20)
    """
    right, extra_mebibytes = run_script(script).split()
    assert right == "True" and int(extra_mebibytes) < 64


def allocated_by(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_fields_of_records_are_not_copied():
    records = np.zeros((300, 400), "u1,f4,u2,f4")
    records["f1"] = numbers(300, 400)
    assert allocated_by(lambda: COPY(records["f1"], outputs=records["f3"])) < 50_000
    assert_array_equal(records["f3"], numbers(300, 400))
    assert not records["f0"].any() and not records["f2"].any()


def test_the_smaller_side_of_an_overlap_is_copied():
    sums = tc.define("def f(float(M,K) X) -> (Y) { Y(m) += X(m,k) }")
    spread = tc.define("def f(float(N) X) -> (Y) { Y(i,j) = X(i) - X(j) }")
    x = numbers(400, 400)
    expected = x[:, 0] + x.sum(1)
    assert_array_equal(sums(x, outputs=x[:, 0]), expected)
    expected = np.subtract.outer(x[5], x[5])
    assert_array_equal(spread(x[5], outputs=x), expected)
    assert allocated_by(lambda: sums(x, outputs=x[:, 0])) < x.nbytes / 10
    assert allocated_by(lambda: spread(x[5], outputs=x)) < x.nbytes / 10


def test_overlap_is_checked_on_every_call():
    x = numbers(9, 40)
    COPY(x[:-1], outputs=np.empty((8, 40), np.float32))
    assert_array_equal(COPY(x[:-1], outputs=x[1:]), numbers(9, 40)[:-1])


def test_bad_outputs_are_refused_before_anything_is_written():
    op = tc.define("def f(float(N) X) -> (Y, Z) { Y(i) = X(i) + 1 Z(i) = X(i) + 2 }")
    x, block, frozen = numbers(4), np.zeros(8, np.float32), np.zeros(4, np.float32)
    op(x, outputs=[np.zeros(4, np.float32), frozen])
    frozen.flags.writeable = False
    for second, message in [
        (block[3:7], "'Y' and 'Z' overlap"),
        (frozen, "'Z' is read-only"),
        (as_strided(block[4:], (4,), (2,)), "'Z' overlaps itself"),
        (np.zeros((4, 2), np.float32)[::-1], r"'Z' must have shape \(4,\)"),
        (np.zeros(8, np.complex64)[::2], "'Z' must have dtype float32"),
        (bytes(16), "'Z' must have dtype float32"),
    ]:
        with pytest.raises(tc.ArgumentError, match=message):
            op(x, outputs=[block[:4], second])
        assert not block.any()


def test_a_transposed_view_gets_the_loops_of_transposed_data():
    rows = tc.define("def f(float(M,K) X) -> (Y) { Y(m) +=! X(m,k) }")
    columns = tc.define("def f(float(K,M) X) -> (Y) { Y(m) +=! X(k,m) }")
    x = numbers(256, 512)
    assert rows.compile(x.T).schedule == columns.compile(x).schedule != rows.compile(x).schedule


def test_the_default_schedule_follows_the_outputs():
    op = tc.define("def f(float(M) A, float(N) B) -> (Y) { Y(i,j) = A(i) * B(j) }")
    a, b, out = numbers(64), numbers(64) + 1, np.empty((64, 64), np.float32)

    def vector_loops(outputs):
        steps = op.compile(a, b, outputs=outputs).schedule
        return {step.args[0][:3] for step in steps if step.name == "vectorize"}

    assert (vector_loops(out), vector_loops(out.T)) == ({"Y.j"}, {"Y.i"})
    assert_array_equal(op(a, b, outputs=out.T), np.outer(a, b))
    assert len(operator_of(op).kernels) == 2


class Exporter:
    """An array that speaks only DLPack."""

    def __init__(self, data, device=(1, 0)):
        self.data, self.device = data, device

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


class Standard(Exporter):
    """An array of a library that follows the array API standard."""

    def __array_namespace__(self):
        return Standard

    @staticmethod
    def from_dlpack(data):
        return Standard(np.from_dlpack(data))


def test_dlpack_in_and_out():
    x, y = numbers(3, 5), np.zeros((3, 5), np.float32)
    out = Exporter(y.T)
    for _ in range(2):
        assert COPY(Exporter(x.T), outputs=out) is out
        assert_array_equal(y, x)
        assert_array_equal(COPY(Exporter(x[::-1])), x[::-1], strict=True)
        result = COPY(Standard(x))
        assert type(result) is Standard and (result.data == x).all()


def test_the_buffer_protocol_in_and_out():
    op = tc.define("def f(uint8(N) X) -> (Y) { Y(i) = 0.5 * X(i) }")
    out = array.array("f", [0, 0, 0])
    for data in b"\2\4\6", bytearray(b"\2\4\6"), memoryview(b"\6?\4?\2")[::-2]:
        assert op(data).tolist() == [1, 2, 3]
    assert op(array.array("B", [1, 2, 3]), outputs=out) is out
    assert list(out) == [0.5, 1, 1.5]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones((2, 2), complex), "'X' must be an array of real numbers, not dtype complex128"),
        (np.ones((2, 2), object), "'X' must be an array of real numbers, not dtype object"),
        (np.zeros((2, 2), "f4,f4"), "'X' must be an array of real numbers"),
        (Exporter(np.ones((2, 2), np.complex64)), "'X' must be an array of real numbers"),
        (Exporter(np.ones((2, 2), ">f4")), "'X' cannot be read through DLPack"),
        (Exporter(np.ones((2, 2)), (8, 0)), "'X' is on DLPack device type 8"),
        (None, "'X' must be an array of real numbers, not NoneType"),
    ],
)
def test_inputs_that_are_refused(value, message):
    for use in COPY, COPY.compile, COPY.compile((2, 2)):
        with pytest.raises(tc.ArgumentError, match=message):
            use(value)


def test_bfloat16_warns_only_where_it_can_lose_information():
    narrow = tc.define("def f(bfloat16(N) X) -> (Y) { Y(i) = X(i) }")
    x = numbers(2, 3)
    assert_array_equal(COPY(x.astype(ml_dtypes.bfloat16)), x)
    assert_array_equal(narrow(x[0].astype(np.int8)), x[0])
    for dtype in np.float32, np.float16, np.int16:
        with pytest.warns(UserWarning, match="to bfloat16"):
            narrow(x[0].astype(dtype))

import itertools
import operator

import numpy as np
import pytest

from benchmarks.accuracy import exact_values, sample, ulp_errors
from tcsched import Block, Buffer, For, Store, Var
from tcsched.codegen.reference.evaluator import evaluate
from tcsched.driver.evaluator import SimpleIREvaluator
from tcsched.errors import ArgumentError, BackendError
from tcsched.expr import nodes, stage, stmt
from tcsched.expr.types import as_dtype
from tcsched.loopnest.nest import LoopNest
from tests.builtin_truths import ARITY
from tests.ir import arith, lifted

Binary, Call, Cast, Checked = map(lifted, (nodes.Binary, nodes.Call, nodes.Cast, nodes.Checked))
Allocate, Function, If, Prefetch = map(
    lifted, (stmt.Allocate, stmt.Function, stmt.If, stmt.Prefetch)
)
Axis, Program, Stage = map(lifted, (stage.Axis, stage.Program, stage.Stage))

N, i, k = Var("N"), Var("i"), Var("k")
X, Y, T = (Buffer(name, "float", (N,)) for name in "XYT")
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def floats(*values):
    return np.array(values, np.float32)


def pointwise(make, *arrays):
    """Evaluates the expression that `make` builds from one element of each array."""
    inputs = tuple(Buffer(f"in{n}", array.dtype, (N,)) for n, array in enumerate(arrays))
    value = make(*[buffer[i] for buffer in inputs])
    out = Buffer("out", value.dtype, (N,))
    return SimpleIREvaluator(Function(inputs, (out,), For(i, 0, N, Store(out, i, value))))(*arrays)


def run(body, x=(1, 2, 3), **options):
    y = np.full(len(x), 7, np.float32)
    lifted(evaluate)(Function((X,), (Y,), body), [floats(*x)], [y], {N: len(x)}, **options)
    return y.tolist()


@pytest.mark.parametrize("dtype", [*INTEGERS, "float32", "float64"])
def test_arithmetic_agrees_with_numpy(dtype):
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [v for v in (info.min, info.max, -9, -4, -1, 0, 1, 4, 9) if v >= info.min]
    else:
        info = np.finfo(dtype)
        values = [np.nan, np.inf, -np.inf, info.max, info.tiny, 0.0, -0.0, 0.1, -7, 3, 1e-9]
    a, b = np.array(list(itertools.product(values, repeat=2)), dtype).T
    divide = np.floor_divide if dtype in INTEGERS else np.divide
    truths = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": divide, "%": np.mod}
    for op, truth in (truths | {"min": np.minimum, "max": np.maximum}).items():
        with np.errstate(all="ignore"):
            expected = truth(a, b)
        result = pointwise(lambda x, y, op=op: Binary(op, x, y), a, b)
        np.testing.assert_array_equal(result, expected, op, strict=True)
    np.testing.assert_array_equal(pointwise(operator.le, a, b), a <= b, strict=True)
    np.testing.assert_array_equal(pointwise(abs, a), abs(a), strict=True)
    np.testing.assert_array_equal(pointwise(lambda x: arith.unary("-", x), a), -a, strict=True)


def test_float32_is_rounded_after_every_operation():
    assert pointwise(lambda x: (x + 1) - x, floats(2**24, 5)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (floats(-2.9, 2.9, np.nan, np.inf, -1e30), "int32", [-2, 2, 0, 2**31 - 1, -(2**31)]),
        (floats(-5, 300), "uint8", [0, 255]),
        (floats(2**63, np.inf), "int64", [2**63 - 1] * 2),
        (floats(0, -0.0, np.nan, 0.5), "bool", [False, False, True, True]),
        (np.array([-1, 256, 130]), "int8", [-1, 0, -126]),
        (np.array([2**60 + 2**36 + 1, 2**60 + 2**36]), "float", [2**60 + 2**37, 2**60]),
        (np.array([1e300, 1e-300]), "float", [np.inf, 0]),
    ],
)
def test_casts(values, dtype, expected):
    assert pointwise(lambda x: Cast(as_dtype(dtype), x), values).tolist() == expected


@pytest.mark.parametrize("name", sorted(ARITY))
def test_builtins_are_rounded_from_float64(name):
    args = sample(name, np.float32, 60)
    if name in ("j0", "j1", "y0", "y1"):
        args = [args[0][abs(args[0]) < 1e4]]
    values = pointwise(lambda *loads: Call(name, loads), *args)
    assert ulp_errors(values, exact_values(name, np.float32, args)).max() < 0.51


def test_fma_is_rounded_once():
    a = floats(1 + 2**-12)  # its square lies halfway between two floats
    result = pointwise(lambda x, c: Call("fma", (x, x, c)), a, floats(2**-80))
    assert result.tolist() == [1 + 2**-11 + 2**-23]


def test_indices_are_exact():
    huge = i * 2**62 * 8
    assert run(For(i, 0, N, Store(Y, i, X[(huge + 1) % (N * 2**62 * 8) // 2**62 // 8]))) == [
        1,
        2,
        3,
    ]


def test_the_operand_not_chosen_is_not_read():
    padded = arith.select((i > 0) & (X[i - 1] > 1), X[i - 1], arith.const(-1, X.dtype))
    assert run(For(i, 0, N, Store(Y, i, padded))) == [-1, -1, 2]
    either = If((i < 1) | (X[i - 1] > 1), Store(Y, i, 1), Store(Y, i, 0))
    assert run(For(i, 0, N, [Prefetch(X, (i + 99,)), either])) == [1, 0, 1]


def test_a_shared_operation_runs_once_for_each_point():
    value = X[i]
    for _ in range(60):
        value = Binary("+", value, value)
    assert run(For(i, 0, N, lifted(stmt.Store)(Y, [i], value))) == [2**60, 2**61, 3 * 2**60]


def test_a_gather_out_of_range_is_an_index_error():
    ids = Buffer("ids", "int32", (2,))
    gather = SimpleIREvaluator(
        For(i, 0, N, Store(Y, i, X[Checked(arith.cast(N.dtype, ids[i]), N, "X")]))
    )
    assert gather(X=floats(5, 6), ids=[1, 0]).tolist() == [6, 5]
    for bad in (-1, 2):
        with pytest.raises(IndexError, match=f"'X' .* extent 2: it is {bad}"):
            gather(X=floats(5, 6), ids=[0, bad])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (For(i, 0, N, Store(Y, i, X[i - 1])), r"X\[-1\] is read, but dimension 0 has extent 3"),
        (For(i, 0, N, Store(Y, i + 1, 0)), r"Y\[3\] is written, but dimension 0 has extent 3"),
        (For(i, 0, N, Store(Y, i, X[i], "+")), r"Y\[0\] is read before it is written"),
        (For(i, 0, N - 1, Store(Y, i, 0)), r"Y\[2\] is never written"),
        (
            For(i, 0, N, Allocate((T,), Block([If(i < 1, Store(T, 0, 1)), Store(Y, i, T[0])]))),
            r"T\[0\] is read before it is written",
        ),
        (Store(Y, 0, T[0]), "'T' is read where it has no storage"),
        (Store(X, 0, 0), "'X' is an input"),
        (Store(Y, k, 0), "'k' is used where it has no value"),
    ],
)
def test_faulty_statements(body, message):
    with pytest.raises(BackendError, match=message):
        run(body)


def test_each_dimension_is_checked_by_itself():
    with pytest.raises(BackendError, match="dimension 1 has extent 2"):
        SimpleIREvaluator(Store(Buffer("A", "float", (2, 2)), (0, 2), 1))()


def test_accumulating_and_tracing():
    seen = []
    body = Store(Y, 0, X[2], "*")
    assert run(body, accumulated=[Y], trace=lambda *access: seen.append(access)) == [21, 7, 7]
    assert seen == [("load", X.node, (2,)), ("load", Y.node, (0,)), ("store", Y.node, (0,))]


def test_an_output_may_overlap_an_input():
    x = floats(1, 2, 3)
    assert SimpleIREvaluator(For(i, 0, N, Store(Y, i, X[N - 1 - i])))(x, outputs=x) is x
    assert x.tolist() == [3, 2, 1]


def test_a_statement_has_its_buffers_and_free_variables_as_arguments():
    total = Buffer("total", "float", ())
    steps = [Store(T, i, X[i] * 2), Store(Y, i, T[i]), Store(total, (), T[i], "+")]
    evaluator = SimpleIREvaluator(Allocate((T,), For(i, k, N, steps)))
    y, result = evaluator(floats(1, 2, 3), k=1)
    assert (y.tolist(), result.shape, result) == ([0, 4, 6], (), 10)
    y, result = evaluator(X=floats(1, 2, 3), k=2, outputs=[y, result])
    assert (y.tolist(), result) == ([0, 4, 6], 16)
    with pytest.raises(ArgumentError, match="pass it as k="):
        evaluator(floats(1, 2, 3))


def test_strides_need_no_values():
    strided = Buffer("S", "float", (N,), strides=(Var("step"),))
    copy = SimpleIREvaluator(For(i, 0, N, Store(Y, i, strided[i])))
    assert copy(floats(1, 2, 3, 4)[::-2]).tolist() == [4, 2]


def test_a_nest_runs_for_each_size():
    axis = Var("Y.i")
    stage = Stage("Y", Y, (Axis(axis, arith.ZERO, N),), (axis,), X[axis] * X[axis])
    evaluator = SimpleIREvaluator(LoopNest(Program((X,), (Y,), (stage,))).split("Y.i", 4))
    for size in (0, 3, 9):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(evaluator(X=x), x * x, strict=True)


def test_what_cannot_be_evaluated():
    with pytest.raises(ArgumentError, match="takes a LoopNest or a statement, not Buffer"):
        SimpleIREvaluator(X)
    with pytest.raises(ArgumentError, match="2 different buffers named 'X'"):
        SimpleIREvaluator(Store(Buffer("X", "float", (1,)), 0, X[0]))
    deep = X[0]
    for _ in range(5000):
        deep = Binary("+", deep, X[0])
    with pytest.raises(ArgumentError, match="nested more than"):
        SimpleIREvaluator(lifted(stmt.Store)(Y, [0], deep))

import functools
import math
import operator
import os
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.loopnest.nest import state_of
from tests.helpers import numbers, on_each_target, run

N, M = tc.Var("N"), tc.Var("M")
X, J = tc.Buffer("X", "float32", (N,)), tc.Buffer("J", "int32", (N,))
OUTSIDE = N == M  # a Python bool


def nest_of(shape, body):
    return tc.LoopNest(tc.Compute("Y", shape, body))


def repeated(step, value):
    for _ in range(2000):
        value = step(value)


def evaluated(tensor, **arguments):
    return tc.SimpleIREvaluator(tc.LoopNest(tensor))(**arguments)


@on_each_target
@pytest.mark.parametrize(
    ("formula", "truth"),
    [
        (lambda x, j: (2 - x) * j / 4 + 0.5, None),
        (lambda x, j: x // 2 + x % 4 + abs(-x) + x**2, None),
        (lambda x, j: np.float32(3) * x + np.int32(2) * j, None),
        (lambda x, j: (x > 0) & ~(j <= 2) | (x == j), None),
        (lambda x, j: (x != 3) * j, None),
        (lambda x, j: j / 4 + j % 4, lambda x, j: j // 4 + j % 4),
        (lambda x, j: tc.where(x < j, x, 1), lambda x, j: np.where(x < j, x, 1)),
        (lambda x, j: tc.minimum(x, tc.maximum(j, 0)), lambda x, j: np.minimum(x, j.clip(0))),
        (lambda x, j: tc.equal(x, 3) | tc.not_equal(j, 3), lambda x, j: (x == 3) | (j != 3)),
        (lambda x, j: tc.cast(np.int8, x / 2), lambda x, j: np.trunc(x / 2)),
        (lambda x, j: tc.math.sqrt(x * x) + tc.math.fmax(j, 0), lambda x, j: abs(x) + j.clip(0)),
    ],
)
def test_formulas(target, formula, truth):
    x, j = np.arange(-9, 10, dtype="float32"), numbers(19, dtype="int32")
    nest = tc.LoopNest(tc.Compute("Y", (N,), lambda i: formula(X[i], J[i])))
    inputs = [{"X": x, "J": j}[buffer.name] for buffer in state_of(nest).program.inputs]
    assert_array_equal(run(nest, target, *inputs), (truth or formula)(x, j))


@pytest.mark.parametrize(
    ("dtype", "formula", "expected"),
    [
        ("uint8", lambda x: x, "uint8"),
        ("uint8", lambda x: x + x, "int32"),
        ("uint64", lambda x: x + 1, "uint64"),
        ("int32", lambda x: x * 0.5, "float32"),
        ("int32", lambda x: x + 2**40, "int64"),
        ("float64", lambda x: x * 0.1, "float64"),
        ("float32", lambda x: x * np.float64(2), "float64"),
        ("float32", lambda x: N, "int32"),
        ("float32", lambda x: np.True_, "bool"),
    ],
)
def test_result_types(dtype, formula, expected):
    buffer = tc.Buffer("X", dtype, (N,))
    assert tc.Compute("Y", (N,), lambda i: formula(buffer[i])).dtype.numpy == expected


@on_each_target
@pytest.mark.parametrize(
    ("reducer", "truth"),
    [(tc.Sum, np.sum), (tc.Product, np.prod), (tc.Max, np.max), (tc.Min, np.min)],
)
def test_reducers(target, reducer, truth):
    cube, x = tc.Buffer("cube", "int8", (N, 2, M)), numbers(4, 2, 3, dtype="int8") | 1
    nest = tc.LoopNest(tc.Reduce("Y", (N,), reducer, lambda *at: cube[at], over=(2, M)))
    assert nest.loops[:3] == ["Y.at0", "Y.at1", "Y.at2"]
    assert_array_equal(tc.build(nest, target)(x), truth(x, (1, 2)))


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
def test_equality_in_a_formula_is_a_comparison(compare):
    expected = compare(*np.indices((3, 4)))
    for formula in [
        lambda i, j: compare(i, j),
        lambda i, j: compare(i, j) * 1.0,
        lambda i, j: tc.cast("float32", compare(0, i - j)),
        lambda i, j: tc.where(compare(i, j), 1, 0),
    ]:
        assert_array_equal(evaluated(tc.Compute("Y", (3, 4), formula)), expected)


def test_equality_elsewhere_compares_structure():
    seen = []

    def body(i):
        thread = threading.Thread(target=lambda: seen.append((N + 1 == 1 + N, N != M)))
        thread.start()
        thread.join()
        return tc.Compute("inner", (2,), lambda j: j == 1)[i] & (i != 0)

    assert evaluated(tc.Compute("Y", (2,), body)).tolist() == [False, True]
    with pytest.raises(ZeroDivisionError):
        tc.Compute("Y", (2,), lambda i: 1 / 0)
    assert seen == [(N + 1 == 1 + N, N != M)] == [(True, True)]


@pytest.mark.parametrize("module", ["__main__", "tcsched.ops.mine"])
def test_equality_does_not_depend_on_the_module_that_asks(module):
    def body(text):
        return eval(f"lambda i, j: {text}", {"__name__": module})

    assert_array_equal(evaluated(tc.Compute("Y", (3, 3), body("(i == j) * 1.0"))), np.eye(3))
    with pytest.raises(tc.SourceError, match="no truth value"):
        tc.Compute("Y", (3, 3), body("1.0 if i == j else 0.0"))


def test_a_body_compares_whatever_the_api_gives():
    nest = nest_of((N,), lambda i: X[i])
    (loop,), store = nest.get_loop_stmts_for("Y"), nest.get_loop_body_for("Y")
    last = tc.infer_bounds(nest.root_stmt)[0].stop[0]
    assert (loop.stop, last, store.indices) == (N, N - 1, (loop.var,))
    for size in (N, X.shape[0], loop.stop, last + 1, store.buffer.shape[0]):
        marks = tc.Compute("Z", (M,), lambda i, size=size: (size == 3) & (i == size - 1))
        assert evaluated(marks, M=4, N=3).tolist() == [False, False, True, False]


def test_operands_keep_the_order_in_which_they_are_written():
    """A formula's structure is its key in the tuning database."""
    assert [str(J[0] < x) for x in (N, X.shape[0] * 0)] == ["J[0] < int32(N)", "J[0] < 0"]


def test_handles_pickle_and_key_dicts():
    loop = tc.For(M, 0, N, tc.Store(X, M, tc.cast("int8", J[M]) + M * 0.1))
    things = [N, N + 1, X, X[N] * 2, loop, loop.body, tc.Block([loop, loop])]
    places = {thing: place for place, thing in enumerate(things)}
    assert [places[x] for x in pickle.loads(pickle.dumps(things))] == [*range(len(things))]
    assert pickle.loads(pickle.dumps(N)) is N
    tenth = pickle.loads(pickle.dumps(N * 0.1))
    assert evaluated(tc.Compute("Y", (), lambda: tenth, dtype="double"), N=3) == 3 * 0.1
    twice = pickle.loads(pickle.dumps(tc.Compute("T", (N,), lambda i: X[i] * 2)))
    assert evaluated(tc.Compute("Y", (N,), lambda i: twice[i] + 1), X=[1, 2]).tolist() == [3, 5]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda i: 1.0 if i == 0 else 0.0, "no truth value"),
        (lambda i: 1.0 if X[i] != 0 else 0.0, "no truth value"),
        (lambda i: 1.0 if i in (0, 2) else 0.0, "no truth value"),
        (lambda i: max(X[i], 0), "use tc.where, tc.minimum, tc.maximum"),
        (lambda i: 0 < i < 3, "no truth value"),
        (lambda i: OUTSIDE, "use tc.equal"),
        (lambda i: OUTSIDE * X[i], "use tc.equal"),
        (lambda i: tc.where(OUTSIDE, 1, 0), "use tc.equal"),
        (lambda i: tc.cast("float32", OUTSIDE), "use tc.equal"),
        (lambda i: X[OUTSIDE], "must be an integer, not bool"),
        (lambda i: None, "not NoneType"),
        (lambda i: X, "give it subscripts"),
        (lambda i: tc.Compute("T", (), lambda: 1), "give it subscripts"),
        (lambda i: X[i, i], "has 1 dimension but is given 2 subscripts"),
        (lambda i: X[X[i]], "subscript of 'X' must be an integer, not float"),
        (lambda i: tc.where(X[i], 1, 0), "condition must be bool, not float"),
        (lambda i: tc.cast("uint64", i) + J[i], "no common type"),
        (lambda i: tc.cast("flaot", i), "did you mean 'float'"),
        (lambda i: tc.math.pow(X[i]), "takes 2 arguments, not 1"),
        (lambda i: sum(X[i] for _ in range(5000)), "nested more than"),
        (lambda i, j: X[i], "has 1 axes but its function takes"),
        (3, "must be a function"),
        (int, "wrap it in a lambda"),
        (lambda i: math.exp(X[i]), "use tc.math"),
        (lambda i: np.exp(X[i]), "use tc.math"),
        (lambda i: X[i] * 10**400, "does not fit in any type"),
        (lambda i: X[i] == np.zeros(()), "not ndarray"),
        (lambda i: 1.0 if X[i] == X[i] else 0.0, "no truth value"),
        (lambda i: tc.Var(3) + i, "must be a str, not int"),
        (lambda i: tc.Compute("X", (N,), lambda j: X[j])[i], "'X' is already defined"),
        (lambda i: tc.Compute("T", (N,), lambda j: X[i])[i], "outside its own tensor"),
    ],
)
def test_mistakes_in_a_formula(body, message):
    with pytest.raises(tc.SourceError, match=message):
        tc.LoopNest(tc.Compute("Y", (N,), body))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tc.Compute("a b", (), lambda: 1), "cannot be a name"),
        (lambda: tc.Compute("Y", 3, lambda i: 1), "must be a tuple"),
        (lambda: tc.Compute("Y", (-1,), lambda i: 1), "negative extent"),
        (lambda: tc.Compute("Y", (1,) * 33, lambda *i: 1), "the limit is 32"),
        (lambda: tc.Reduce("Y", (), sum, lambda i: 1, (3,)), "tc.Sum"),
        (lambda: tc.Compute("Y", (2, 3), lambda i1, *i: 1), "one name: i1, i1"),
        (lambda: tc.Buffer("A", "float", (3,), strides=1), "strides of 'A' must be a tuple"),
        (lambda: tc.Buffer(3, "float", (3,)), "must be a str"),
        (lambda: tc.cast(np.floating, 1), "'floating' is not an element type"),
        (lambda: repeated(lambda x: 1 + X[0] * x, X[0]), "more than 200 deep"),
        (lambda: repeated(lambda x: J[x], N), "more than 200 deep"),
        (lambda: repeated(lambda x: tc.cast("half", tc.cast("int8", x)), N), "more than 200 deep"),
        (lambda: repeated(lambda x: x % 7 + N, N), "more than 200 deep"),
        (lambda: repeated(lambda x: x * x, N), "200 factors"),
        (lambda: repeated(lambda x: x * x, N + M + 1), "2000 terms"),
        (lambda: repeated(lambda x: abs(M - x), N), "50000 operations"),
        (lambda: nest_of((2**30, 2**30), lambda i, j: 1), "too many elements in 'Y'"),
        (lambda: nest_of((), lambda: tc.Buffer("A", "int", [1] * 33)[[0] * 33]), "33 dimensions"),
        (lambda: nest_of((4,), lambda i: i * 2**62 // 7), "can overflow 64 bits"),
        (lambda: nest_of((N,), lambda i: i * 2**62 * 8), "can overflow 64 bits"),
        (lambda: tc.LoopNest([]), "one or more"),
        (lambda: tc.LoopNest([X]), "results of Compute or Reduce"),
        (lambda: tc.LoopNest([tc.Compute("Y", (), lambda: 1)] * 2), "listed twice"),
        (lambda: tc.LoopNest(tc.Compute("Y", (J[0],), lambda i: 1)), "may not read a tensor"),
    ],
)
def test_other_mistakes(make, message):
    with pytest.raises(tc.SourceError, match=message):
        make()


@on_each_target
def test_reads_out_of_bounds_are_refused_as_early_as_they_can_be(target):
    four, table = tc.Buffer("four", "float32", (4,)), tc.Buffer("table", "float32", (M,))
    with pytest.raises(tc.SourceError, match="'four' is read at 4"):
        tc.LoopNest(tc.Compute("Y", (4,), lambda i: four[i + 1]))
    prefix = tc.build(tc.LoopNest(tc.Compute("Y", (N,), lambda i: four[i])), target)
    assert_array_equal(prefix(numbers(4), N=3), numbers(4)[:3])
    with pytest.raises(tc.ArgumentError, match="'four' is read at 4"):
        prefix(numbers(4), N=5)
    gather = tc.build(tc.LoopNest(tc.Compute("Y", (N,), lambda i: table[J[i]])), target)
    with pytest.raises(IndexError, match="'table'"):
        gather(table=numbers(3), J=[0, 3])


@on_each_target
def test_where_reads_only_the_chosen_branch(target):
    delayed = tc.Compute("Y", (N,), lambda i: tc.where(i >= 2, X[i - 2], -1))
    assert tc.build(tc.LoopNest(delayed), target)([5, 6, 7]).tolist() == [-1, -1, 5]


def test_a_long_chain_of_tensors():
    tensor = X
    for count in range(1200):
        tensor = tc.Compute(f"T{count}", (N,), lambda i, before=tensor: before[i] + 1)
    assert len(tc.LoopNest(tensor).loops) == 1200


@pytest.mark.parametrize(
    ("formula", "truth"),
    [
        (lambda i: i * 0.1, 2 * 0.1),
        (lambda i: -abs(+(i + 0.1)) / 3, -2.1 / 3),
        (lambda i: (i * 0.1) ** 2, 0.2 * 0.2),
        (lambda i: tc.math.sqrt(i), math.sqrt(2)),
        (lambda i: tc.where(X[i] > 0, 0.1, tc.minimum(i, 0.7)), 0.7),
        (lambda i: tc.cast("float32", i * 0.1), float(np.float32(0.2))),
        (lambda i: i * np.float32(0.1), float(np.float32(0.2))),
    ],
)
def test_python_floats_keep_their_precision_beside_a_double(formula, truth):
    zeros = np.zeros(3, "float32")
    for widen in (lambda value: value * np.float64(1), lambda value: tc.cast("double", value)):
        wide = tc.Compute("Y", (N,), lambda i, widen=widen: widen(formula(i)) + X[i])
        assert evaluated(wide, X=zeros)[2] == truth
    assert evaluated(tc.Compute("Y", (N,), lambda i: formula(i) + X[i]), X=zeros).dtype == "float32"


def test_a_formula_can_branch_on_constant_extents_and_cache_by_index():
    taps = tc.Buffer("taps", "float32", (3,))
    read = functools.cache(lambda index: X[index])

    def body(i):
        assert taps.shape == (3,) and taps.shape[0] > 2
        return sum(taps[k] * read(i + 2 - k) * read(2 - k + i) for k in range(taps.shape[0]))

    x, weights = np.arange(6, dtype="f4"), np.array([1, 2, 3], "f4")
    found = evaluated(tc.Compute("Y", (N - 2,), body), X=x, taps=weights)
    assert_array_equal(found, np.convolve(x * x, weights, "valid"))


def test_an_index_cast_to_int64_wraps():
    nest = nest_of((4,), lambda i: tc.cast("int64", i) * 2**62 // 7)
    assert_array_equal(tc.build(nest)(), np.arange(4) * 2**62 // 7)


def test_repr_is_readable():
    tensor = tc.Compute("Y", (3, N + 1), lambda i, j: X[j - i])
    assert repr(tensor.shape) == "(3, N + 1)"
    assert repr([X, X[N - 1] * 2]) == "[<Buffer float X[N]>, X[N - 1] * 2.0f]"
    assert repr(tc.Store(X, 0, 1)) == "X[0] = 1.0f;"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forgets_a_formula_that_another_thread_was_in():
    inside, leave = threading.Event(), threading.Event()
    body = lambda: inside.set() or leave.wait() * 1  # noqa: E731
    thread = threading.Thread(target=tc.Compute, args=("Y", (), body))
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        seen = []
        heir = threading.Thread(target=lambda: seen.append(N == M))  # it gets that thread's ident
        heir.start()
        heir.join()
        os._exit(seen[0] is not False)
    leave.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0

import pickle

import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.stmt import allocated
from tcsched.expr.traverse import specialize, substitute
from tests.helpers import numbers
from tests.ir import plain

N, i = tc.Var("N"), tc.Var("i")
X, J = tc.Buffer("X", "float32", (N,)), tc.Buffer("J", "int32", (N,))
SQUARE = tc.Compute("square", (N,), lambda n: X[n] * X[n])
TOTAL = tc.Reduce("total", (), tc.Sum, lambda n: SQUARE[n], over=(N,))


def test_statements_may_write_and_read_tensors():
    fill = tc.For(i, 0, N, tc.Store(SQUARE, i, X[i] * X[i]))
    add = tc.Block([tc.Store(TOTAL, (), 0), tc.For(i, 0, N, tc.Store(TOTAL, (), SQUARE[i], "+"))])
    x = numbers(5)
    squares, total = tc.SimpleIREvaluator(tc.Block([fill, add]))(x)
    assert_array_equal(squares, x * x)
    assert total == x @ x
    assert tc.SimpleIREvaluator(add)(square=x) == x.sum()  # what nothing writes is an input
    assert "<load square[0..N - 1]>" in map(repr, tc.infer_bounds(add))
    assert str(tc.flatten_indexes(add)).splitlines()[2] == "  total[0] += square[i];"


def test_the_parts_of_a_nest_make_new_statements():
    nest = tc.LoopNest(SQUARE)
    match nest.root_stmt:
        case tc.For(var, start, stop, tc.Store(target, (index,), value)):
            store = tc.Store(target, index, tc.where(var % 2 > 0, -value, 7))
    odd = tc.For(var, start + 1, stop, store)
    assert isinstance(var, tc.Var) and isinstance(target, tc.Buffer)
    assert (odd.name, odd.kind, odd.body.reducer) == ("square.n", "serial", None)
    assert tc.SimpleIREvaluator(odd)([1, 2, 3, 4]).tolist() == [0, -4, 7, -16]
    with pytest.raises(AttributeError, match="cannot change"):
        odd.kind = "vector"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tc.Store("X", i, 1), "needs a Buffer or a tensor, not str"),
        (lambda: tc.Store(J, i, X[i]), "cannot store float in int32 tensor 'J' without a cast"),
        (lambda: tc.Store(J, i, i == N), "use tc.equal"),
        (lambda: tc.Store(X, (i, i), 1), "is given 2 subscripts"),
        (lambda: tc.Store(X, i, 1, "-"), "not a reducer"),
        (lambda: tc.For("i", 0, N, []), "must be a Var"),
        (lambda: tc.For(i, 0, 2.5, []), "must be an integer, not float"),
        (lambda: tc.For(i, 0, N, [], "fast"), "not a kind of loop"),
        (lambda: tc.For(i, 0, N, X[i]), "expected a list of statements"),
        (lambda: tc.Block([X[i]]), "holds statements"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(tc.SourceError, match=message):
        make()


def test_a_long_chain_of_allocations_needs_no_deep_recursion():
    def chain(size, place):
        buffers = [tc.Buffer(f"T{n}", "float", (size,)) for n in range(2000)]
        return allocated(plain(buffers), tc.Store(buffers[0], place, 1).node)

    n = tc.Var("N")
    general = chain(n, n - 1)
    assert [buffer.name for buffer in general.buffers[:2]] == ["T0", "T1"]
    assert specialize(general, {n.node: 3}) == chain(3, 2) != chain(3, 1)
    assert substitute(general, {n.node: arith.ONE}) == chain(n, 0)
    assert pickle.loads(pickle.dumps(general)) == general

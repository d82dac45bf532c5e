"""Loop partitioning by itself: its forms, its limits, and that each iteration still runs once."""

import random

import numpy as np
import pytest

from tcsched.codegen.reference.evaluator import evaluate
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stmt import Block, For, Function, If, Store
from tcsched.expr.types import INT32
from tcsched.lower.guards import Guard, hoist_guards, partition_loops
from tcsched.lower.likely import throughout
from tcsched.lower.partition import Growth, partition
from tcsched.lower.simplify import simplify
from tcsched.lower.traverse import stores_in

I, J, N = Var("Y.i"), Var("Y.j"), Var("N")  # noqa: E741
Y = Buffer("Y", INT32, [40])


def marking(conditions, stop=20):
    """A loop that sets one bit of an element for each condition that holds."""
    bits = [If(c, Store(Y, [I], 1 << n, "+")) for n, c in enumerate(conditions)]
    return For(I, 0, stop, bits)


def run(stmt, n):
    result, order = np.zeros(40, np.int32), []
    function = Function((), (Y,), stmt)
    evaluate(function, [], [result], {N: n}, accumulated=[Y], trace=lambda *x: order.append(x[2]))
    return result.tolist(), order


def partitioned(loop, conditions, growth):
    stmt, count = partition(loop, Facts(), lambda _: conditions, growth)
    return simplify(stmt, Facts()), count


def ranges(stmt):
    return [(str(loops[0].start), str(loops[0].stop)) for loops, _ in stores_in(stmt)]


def test_a_linear_condition_splits_the_range():
    condition = arith.less(I, N)
    loop = For(I, 0, 20, If(condition, Store(Y, [I], 1), Store(Y, [I], 2)))
    stmt, count = partitioned(loop, [condition], Growth(2, splits=True))
    assert (count, ranges(stmt)) == (2, [("0", "min(N, 20)"), ("max(N, 0)", "20")])
    assert "if" not in str(stmt)


def test_an_invariant_condition_is_unswitched():
    condition = arith.less(3, N)
    stmt, _ = partitioned(marking([condition]), [condition], Growth(2))
    assert stmt == If(condition, For(I, 0, 20, Store(Y, [I], 1, "+")))


@pytest.mark.parametrize(("border", "is_peeled"), [(2, True), (3, False)])
def test_only_short_ends_are_peeled(border, is_peeled):
    inside = arith.all_of([arith.at_least(I, border), arith.less(I, 19)])
    stmt, _ = partition(marking([inside]), Facts(), lambda _: [inside], Growth(2, peeled=2))
    expected = [("0", "2"), ("2", "19"), ("19", "20")] if is_peeled else [("0", "20")] * 2
    assert ranges(stmt) == expected


@pytest.mark.parametrize(("stop", "is_peeled"), [(2, True), (4, True), (5, False)])
def test_a_short_loop_with_no_interior_is_peeled_whole(stop, is_peeled):
    inside = arith.all_of([arith.less(I, 1), arith.at_least(I, 1)])
    loop = marking([arith.less(I, 1), arith.at_least(I, 1)], stop)
    stmt, _ = partition(loop, Facts(), lambda _: [inside], Growth(2, peeled=2))
    kinds = {loops[0].kind for loops, _ in stores_in(stmt) if loops[0].start != loops[0].stop}
    assert kinds == {"unrolled" if is_peeled else "serial"}
    assert run(stmt, 0) == run(loop, 0)


def test_the_peeled_middle_is_exactly_where_the_condition_holds():
    rng, peeled = random.Random(0), 0
    for _ in range(200):
        bounds = [(rng.choice([-3, -1, 1, 2]), rng.randint(-6, 18)) for _ in range(2)]
        inside = arith.all_of(arith.nonnegative(arith.add(arith.mul(I, a), b)) for a, b in bounds)
        loop = marking([], stop := rng.randint(2, 7))
        stmt, count = partition(loop, Facts(), lambda _, x=inside: [x], Growth(2, peeled=2))
        if count == 3:
            peeled += 1
            before, middle, after = (range(int(x.start), int(x.stop)) for x in stmt.stmts)
            assert [*before, *middle, *after] == [*range(stop)]
            assert [*middle] == [i for i in range(stop) if all(a * i + b >= 0 for a, b in bounds)]
    assert peeled > 30


def test_random_conditions_keep_each_iteration_and_its_order():
    rng, most = random.Random(0), 0
    for _ in range(60):
        conditions = []
        for _ in range(rng.randint(1, 4)):
            moving = rng.choice([I, I, arith.mod(I, 3)])
            terms = [(moving, rng.randint(-3, 3)), (N, rng.choice([0, 0, 1, -1]))]
            conditions.append(arith.nonnegative(arith.combination(terms, rng.randint(-20, 20))))
        loop = marking(conditions, rng.choice([20, N]))
        growth = Growth(rng.randint(1, 6), splits=rng.random() < 0.7)
        stmt, count = partitioned(loop, conditions, growth)
        assert count <= growth.versions
        most = max(most, count)
        for n in (0, 7, 23):
            assert run(stmt, n) == run(loop, n), stmt
    assert most >= 4


def test_a_condition_throughout_a_triangle():
    rows, columns = For(I, 0, 8, Block()), For(J, 0, arith.add(I, 1), Block())
    assert throughout(arith.less(arith.add(I, J), N), [rows, columns]) == arith.less(14, N)
    assert throughout(arith.less(arith.mod(J, 2), N), [rows, columns]) is None


def test_the_guard_of_a_triangle_becomes_a_bound():
    guarded = Guard((arith.at_least(I, J),), Store(Y, [I], 1, "+"))
    loops = For(I, 0, 6, For(J, 0, 6, guarded))
    stmt = simplify(partition_loops(loops, Facts()), Facts())
    assert stmt == For(I, 0, 6, For(J, 0, arith.add(I, 1), guarded.body))
    assert run(stmt, 0) == run(hoist_guards(loops), 0)
    assert run(stmt, 0)[0][:7] == [1, 2, 3, 4, 5, 6, 0]

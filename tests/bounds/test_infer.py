"""Bounds inference, on known cases and against the indices that the evaluator touches."""

import random
from collections import defaultdict
from itertools import product

import numpy as np
import pytest

from tcsched import Block, Buffer, For, Store, Var, infer_bounds, maximum, minimum, where
from tcsched.codegen.reference.evaluator import evaluate
from tcsched.errors import ArgumentError
from tcsched.expr import stmt as statements
from tcsched.expr.nodes import Select
from tcsched.expr.traverse import walk
from tests.ir import arith, handle_of, lifted, plain
from tests.verify import brute
from tests.verify.trees import buffer

Allocate, If, Prefetch = map(lifted, (statements.Allocate, statements.If, statements.Prefetch))
value = lifted(brute.value)

i, j, k, m, n, x, y = map(Var, "ijkmnxy")
a, b = buffer("a", 200), buffer("b", 200)


def spans(stmt):
    return {
        (access.buffer.name, access.kind): list(zip(access.start, access.stop, strict=True))
        for access in infer_bounds(stmt)
    }


def box(*ends):
    return [(arith.add(start), arith.add(stop)) for start, stop in ends]


def test_two_reads_of_one_buffer_merge():
    store, load = infer_bounds(For(i, 0, 100, Store(b, i, a[i] * a[i + 10])))
    assert (store.buffer, store.kind, int(store.start[0]), int(store.stop[0])) == (
        b,
        "store",
        0,
        99,
    )
    assert (load.buffer, load.kind, int(load.start[0]), int(load.stop[0])) == (a, "load", 0, 109)


def test_a_symbolic_extent():
    found = spans(For(i, 0, n, Store(b, i, a[i] * a[i + 10])))
    assert found == {("b", "store"): box((0, n - 1)), ("a", "load"): box((0, n + 9))}


def with_tail(extent, factor, target):
    main = For(i, 0, extent // factor, For(j, 0, factor, Store(target, factor * i + j, 0.0)))
    return main, For(k, 0, extent % factor, Store(target, extent // factor * factor + k, 0.0))


def test_a_split_with_a_tail():
    main, tail = with_tail(100, 16, b)
    assert spans(main)["b", "store"] == box((0, 95))
    assert spans(tail)["b", "store"] == box((96, 99))
    assert spans(main.body)["b", "store"] == box((16 * i, 16 * i + 15))
    main, tail = with_tail(n, 16, buffer("b", n))
    assert spans(main)["b", "store"] == box((0, n // 16 * 16 - 1))
    assert spans(tail)["b", "store"] == box((n // 16 * 16, n - 1))
    assert spans(Block([main, tail]))["b", "store"] == box((0, n - 1))


def test_each_depth_of_a_nest():
    a, b, c = buffer("a", 200, 200), buffer("b", 200, 200), buffer("c", 20, 32)
    nest = For(y, 0, 20, For(x, 0, 32, Store(c, (y, x), a[y + 100, x + 100] * b[2 * y, 5 * x])))
    assert list(spans(nest).values()) == [
        box((0, 19), (0, 31)),
        box((100, 119), (100, 131)),
        box((0, 38), (0, 155)),
    ]
    assert spans(nest.body)["a", "load"] == box((y + 100, y + 100), (100, 131))
    assert spans(nest.body.body)["b", "load"] == box((2 * y, 2 * y), (5 * x, 5 * x))


@pytest.mark.parametrize(
    ("extent", "guard", "index", "start", "stop"),
    [
        (4, 4 * x + i < 26, 4 * x + i, 4 * x, minimum(25, 4 * x + 3)),
        (4, 4 * x + i < n, 4 * x + i, 4 * x, minimum(n - 1, 4 * x + 3)),
        (
            4,
            (4 * x + i >= 1) & (4 * x + i < 7),
            4 * x + i,
            maximum(4 * x, 1),
            minimum(4 * x + 3, 6),
        ),
        (n, arith.TRUE, 50 - 3 * i, 53 - 3 * n, 50),
        (n, arith.TRUE, i // 2, 0, (n - 1) // 2),
        (n, arith.TRUE, i % 4, 0, minimum(n - 1, 3)),
        (3, arith.TRUE, (8 * x + i) % 4, 0, 2),
        (1, arith.TRUE, x % 4, x % 4, x % 4),
        (10, arith.TRUE, minimum(2 * i + 1, 7), 1, 7),
        (3, arith.TRUE, maximum(y + i - 1, 0), maximum(y - 1, 0), maximum(y + 1, 0)),
        (10, arith.compare("==", i % 3, arith.ONE), i, 1, 7),
        (10, (i > 2) & (i < 4) | (i > 7), i, 3, 9),
        (n * m, arith.TRUE, i, 0, n * m - 1),
        (n, arith.TRUE, y * n + i, y * n, y * n + n - 1),
    ],
)
def test_bounds_are_tight_and_plain(extent, guard, index, start, stop):
    stmt = For(i, 0, extent, If(guard, Store(b, index, 0.0)))
    assert spans(stmt)["b", "store"] == box((start, stop))


def test_only_the_chosen_branch_reads():
    joined = For(i, 0, n + m, Store(buffer("c", n + m), i, arith.select(i < n, a[i], b[i - n])))
    assert spans(joined)["a", "load"] == box((0, n - 1))
    assert spans(joined)["b", "load"] == box((0, m - 1))
    lazy = For(i, 0, 9, If((i < 5) & (a[i] > 0), Store(b, i, 1.0), Store(a, i + 20, 1.0)))
    assert list(spans(lazy).values()) == [box((0, 4)), box((0, 4)), box((20, 28))]


def test_a_jump_needs_a_selection():
    (access,) = infer_bounds(If(x < 3, Store(b, 10, 0.0), Store(b, 2, 0.0)))
    assert isinstance(access.stop[0].node, Select)
    assert [value(access.stop[0], {x: at}) for at in (0, 2, 3, 9)] == [10, 10, 2, 2]


def test_a_fold_is_a_load_and_a_store():
    total = buffer("total")
    stmt = Allocate((total,), For(i, 0, 5, [Prefetch(b, (i,)), Store(total, (), a[i], "+")]))
    assert list(spans(stmt).items()) == [
        (("total", "load"), []),
        (("total", "store"), []),
        (("a", "load"), box((0, 4))),
    ]


def test_what_never_runs_is_left_out():
    never = For(i, 0, n, If(i >= n, Store(b, i, a[i])))
    assert infer_bounds(Block([never, For(i, 3, 3, Store(b, i, 0.0))])) == []


def test_what_is_not_affine_spans_its_dimension():
    ids, table = Buffer("ids", "int32", (9,)), buffer("table", n, m)
    gather = For(i, 0, 4, Store(b, i, table[ids[i + 1], 2]))
    assert spans(gather)["table", "load"] == box((0, n - 1), (2, 2))
    assert spans(gather)["ids", "load"] == box((1, 4))
    fused = For(i, 0, n * m, Store(table, (i // m, i % m), 0.0))
    assert spans(fused)["table", "store"] == box((0, n - 1), (0, m - 1))
    ragged = For(i, 3, ids[0], Store(b, i, 0.0))
    assert spans(ragged) == {("ids", "load"): box((0, 0)), ("b", "store"): box((3, 199))}


def test_a_checked_subscript_stays_in_its_dimension():
    stmt = For(i, 0, 300, Store(b, arith.checked(i - 5, b.shape[0], "b"), 0.0))
    assert spans(stmt)["b", "store"] == box((0, 199))


def test_an_inner_loop_hides_a_variable_of_its_name():
    assert spans(For(i, 0, i + 1, Store(b, i, 0.0)))["b", "store"] == box((0, i))


def test_only_statements_are_taken():
    with pytest.raises(ArgumentError, match="takes a statement, not FormulaHandle"):
        infer_bounds(a[i])


WIDE, CENTRE = buffer("wide", 800), 400


def random_index(rng, names, depth=1):
    total = arith.add(rng.randint(-2, 3))
    for name in rng.sample(names, rng.randint(1, 2)):
        total += name * rng.choice([1, 1, 1, 2, 3, -1, -2])
    if depth and rng.random() < 0.5:
        other = random_index(rng, names, 0)
        step = rng.randint(2, 4)
        return rng.choice(
            [total // step, total % step, minimum(total, other), maximum(total, other)]
        )
    return total


def random_statement(rng, names, spare, target):
    def index():
        return random_index(rng, names)

    def inner():
        return random_statement(rng, names, spare, target)

    match rng.choice("fffffisb" if spare else "ssssi"):
        case "f":
            start, stop = rng.choice([(0, 4), (0, n), (-1, 2), (names[-1], 5), (0, minimum(n, 3))])
            body = random_statement(rng, [*names, spare[0]], spare[1:], target)
            return For(spare[0], start, stop, body)
        case "i":
            return If(index() >= 0, inner())
        case "b":
            return Block([inner(), inner()])
    read = WIDE[index() + CENTRE]
    if rng.random() < 0.3:
        read = where(index() < 2, read, 0.0)
    return Store(target, index() + CENTRE, read, rng.choice([None, "+"]))


def touched(stmt, target, free):
    seen = defaultdict(list)
    evaluate(
        statements.Function(*plain(((WIDE,), (target,), stmt))),
        [np.zeros(800, np.float32)],
        [np.zeros(800, np.float32)],
        plain(free),
        accumulated=[target.node],
        trace=lambda kind, buffer, index: seen[handle_of(buffer), kind].append(index[0]),
    )
    return {key: (min(indices), max(indices)) for key, indices in seen.items()}


def test_bounds_equal_what_the_evaluator_touches(seeds=range(60)):
    target, compared, selections = buffer("target", 800), 0, 0
    for seed in seeds:
        stmt = random_statement(random.Random(seed), [n, x], [i, j], target)
        found = {(access.buffer, access.kind): access for access in infer_bounds(stmt)}
        for free in ({n: size, x: at} for size, at in product((0, 1, 2, 5), (-3, 0, 1, 2, 4))):
            for key, ends in touched(stmt, target, free).items():
                (start,), (stop,) = found[key].start, found[key].stop
                assert (value(start, free), value(stop, free)) == ends, (seed, free, key)
                compared += 1
        ends = [end for access in found.values() for end in access.start + access.stop]
        selections += any(isinstance(item, Select) for end in ends for item in walk(end.node))
    assert compared > 20 * len(seeds)
    assert 0 < selections < len(seeds) / 2

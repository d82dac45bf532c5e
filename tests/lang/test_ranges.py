import itertools
import random

import pytest

from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Checked
from tcsched.expr.traverse import walk
from tests.lang.support import definition, program, ranges_of, shape_of


def solved(body, result="Y", x=11):
    return program(f"def f(float(N) X, float(R) K) -> ({result}) {{ {body} }}", (x,), (3,))


@pytest.mark.parametrize(
    ("body", "ranges"),
    [
        ("Y(i) +=! X(2 * i + k) * K(k)", {"i": (0, 5), "k": (0, 3)}),
        ("Y(i) = X(i + 2) - X(i + 1)", {"i": (0, 9)}),
        ("Y(i) = X(i - 1) + X(i + 1)", {"i": (1, 10)}),
        ("Y(i) = X(i / 2)", {"i": (0, 22)}),
        ("Y(i) max=! X(2 * i + k) where k in 0:2", {"i": (0, 5), "k": (0, 2)}),
        ("Y(i) = X(i) + X(2 * i + 3)", {"i": (0, 4)}),
        ("Y(i) = X(N - 1 - i)", {"i": (0, 11)}),
        ("Y(i) = X(i * R)", {"i": (0, 4)}),
        ("Y(i) = X(i / (1000000 * R))", {"i": (0, 33_000_000)}),
        ("Y(i) = X(i + int(0.5 * N))", {"i": (0, 6)}),
        ("Y(i) +=! X(i + k) where k in -1:2", {"i": (1, 10), "k": (-1, 2)}),
        ("Y(i) +=! X(i + k % 2 * 3) * K(k)", {"i": (0, 8), "k": (0, 3)}),
        ("Y(i) +=! X(i + k * k) * K(k)", {"i": (0, 7), "k": (0, 3)}),
        ("Y(i) +=! X(i + (3 * k + 1) % 7) where k in 1:4", {"i": (0, 7), "k": (1, 4)}),
        ("Y(i) +=! X(i + 4 * k % 6) where k in 0:99999", {"i": (0, 7), "k": (0, 99999)}),
        ("Y(i) +=! X(i + (k > 5 ? 3 : 0)) * K(k)", {"i": (0, 11), "k": (0, 3)}),
        ("Y(i) +=! X(i + (k == 1 || k > 2 ? k : 0)) * K(k)", {"i": (0, 10), "k": (0, 3)}),
        ("Y(i) = 1 where exists K(i)", {"i": (0, 3)}),
        ("Y(i) = X(int(K(i)))", {"i": (0, 3)}),
        ("Y(i) = X(t) where h = 2 * i, t = h + 1, unused = K(i)", {"i": (0, 5)}),
        ("T(i) = X(2 * i) Y(i) = 1 where i in 0:T.0 + K.0", {"i": (0, 9)}),
        ("Y(i) = 1 where i in 0:int(ceil(N / 2.0))", {"i": (0, 6)}),
        ("Y(i) = 1 where i in 0:N > R ? min(N, 7) : R", {"i": (0, 7)}),
        ("Y(i) = K(i) Y(i) = X(i)", {"i": (0, 3)}),
        ("Y(i) = N > 20 ? X(i + 1) : 0 where i in 0:N", {"i": (0, 11)}),
        ("Y(i) = 1.0 / N < 0.5 || X(i + 1) > 0 where i in 0:N", {"i": (0, 11)}),
        ("Y(m, i) = i == 0 ? X(m) : X(m + 1) where i in 0:2", {"m": (0, 10), "i": (0, 2)}),
        ("Y(i) = K(i) > 0 ? X(i + 9) : 0", {"i": (0, 2)}),
        ("Y(i, j) = i >= j ? X(i) * K(j) : 0", {"i": (0, 11), "j": (0, 3)}),
        ("Y(i) = X(i) > 0 && i < R && K(i) > 0", {"i": (0, 11)}),
    ],
)
def test_inferred_ranges(body, ranges):
    made = solved(body)
    assert ranges_of(made.stages[-1]) == ranges
    assert shape_of(made.outputs[0]) == tuple(v[1] for name, v in ranges.items() if name != "k")


@pytest.mark.parametrize(
    ("result", "body", "shape"),
    [
        ("float(R,2) Y", "Y(i, j) = X(i + j)", (3, 2)),
        ("float(Any) Y", "Y(i) = X(2 * i)", (6,)),
        ("float(20) Y", "Y(i + 1) +=! X(i)", (20,)),
        ("Y", "Y(i + k) +=! X(i) * K(k)", (13,)),
        ("Y", "Y(i, i) +=! K(i)", (3, 3)),
        ("Y", "Y(i / 4, 2) +=! X(i)", (3, 3)),
        ("Y", "Y(i + i / 50000) +=! 1 where i in 0:200000", (200003,)),
        ("Y", "Y(i) = X(i + 11) + K(7)", (0,)),
        ("Y", "Y(i) +=! X(i + k) where k in 2:2", (9,)),
    ],
)
def test_shapes(result, body, shape):
    assert shape_of(solved(body, result).outputs[0]) == shape


def test_a_shape_that_is_too_hard_to_find_is_not_guessed():
    with pytest.raises(ArgumentError, match="cannot infer the size of 'Y'; declare it"):
        solved("Y(i - i / 50000) +=! X(i)", x=200_000)


def test_sizes_beyond_int32_are_exact():
    made = solved("Y(i) = X(i / R) where i in 0:N * R", x=2**40)
    assert shape_of(made.outputs[0]) == (3 * 2**40,)
    assert not any(isinstance(item, Checked) for item in walk(made))


def random_subscript(rng, depth):
    """Text that is affine in i and k, and means the same in Python once / is //."""
    if depth == 0:
        return rng.choice(["i", "i", "k", str(rng.randint(0, 9))])
    inner = random_subscript(rng, depth - 1)
    match rng.randrange(4):
        case 0:
            return f"({inner} * {rng.choice([-2, -1, 2, 3])})"
        case 1:
            return f"({inner} / {rng.randint(2, 4)})"
    return f"({inner} {rng.choice('+-')} {random_subscript(rng, depth - 1)})"


def test_inference_agrees_with_brute_force():
    rng, compared = random.Random(0), 0
    for _ in range(500):
        text, extent = random_subscript(rng, 3), rng.randint(1, 12)
        if "i" not in text:
            continue
        subscript = eval(f"lambda i, k: {text.replace('/', '//')}")
        valid = [i for i in range(-99, 900) if all(0 <= subscript(i, k) < extent for k in range(3))]
        if not valid or not 0 <= valid[-1] < 800 or len(valid) != valid[-1] - valid[0] + 1:
            continue
        made = solved(f"Y(i) +=! K(k) * X({text})", x=extent)
        assert ranges_of(made.stages[-1])["i"] == (max(valid[0], 0), valid[-1] + 1), text
        compared += 1
    assert compared > 150


def test_the_bounds_check_agrees_with_brute_force():
    rng = random.Random(1)
    for _ in range(150):
        text, stop = random_subscript(rng, 3), rng.randint(1, 40)
        subscript = eval(f"lambda i, k: {text.replace('/', '//')}")
        values = [subscript(*point) for point in itertools.product(range(stop), range(-1, 3))]
        shift, extent = -min(values), max(values) - min(values) + 1
        parsed = definition(
            f"""def f(float(N) X, int s) -> Y {{
                Y(i) +=! k * X({text} + s) where i in 0:{stop}, k in -1:3
            }}"""
        )
        made = parsed.instantiate([(extent,), ()], values={"s": shift})
        assert not any(isinstance(item, Checked) for item in walk(made)), text
        for size, s, at in ((extent - 1, shift, extent - 1), (extent, shift - 1, -1)):
            with pytest.raises(ArgumentError, match=f"'X' is read at {at} but"):
                parsed.instantiate([(size,), ()], values={"s": s})

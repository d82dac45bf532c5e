import itertools
import random

import numpy as np
import pytest

from tcsched.errors import ArgumentError, Error
from tcsched.expr import arith
from tcsched.expr.nodes import Checked, Var
from tcsched.expr.traverse import walk
from tcsched.frontend.tc import limits
from tcsched.frontend.tc.affine import Effort, extremes
from tests.frontend.tc.support import assert_same, definition, program, ranges_of, run, shape_of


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


@pytest.mark.parametrize("left", ["i * (i + 1) / 2", "X(i)", "i - i / 50000"])
def test_a_scatter_into_a_size_that_nothing_binds_names_it(left):
    source = f"def f(int(N) X) -> (int(2,P) Y) {{ Y(1, {left}) +=! X(i) }}"
    with pytest.raises(Error, match="no input gives 'P' a value; add the parameter 'int P'"):
        program(source, (200_000,))
    mended = program(source.replace("X)", "X, int P)"), (200_000,), (), values={"P": 2**30})
    assert shape_of(mended.outputs[0]) == (2, 2**30)


def test_sizes_beyond_int32_are_exact():
    made = solved("Y(i) = X(i / R) where i in 0:N * R", x=2**40)
    assert shape_of(made.outputs[0]) == (3 * 2**40,)
    assert not is_checked(made)


def is_checked(made):
    return any(isinstance(item, Checked) for item in walk(made))


@pytest.mark.parametrize("side", [512, 100_000])
def test_a_remainder_that_is_spelt_out_is_proved_at_any_size(side):
    taps = [f"X(p / V + {a}, p - p / V * V + {b})" for a in range(5) for b in range(5)]
    source = f"def f(int(H,W) X, int V) -> Y {{ Y(p) = {'+'.join(taps)} where p in 0:V * V }}"
    assert not is_checked(program(source, (side + 4, side + 4), (), values={"V": side}))
    with pytest.raises(ArgumentError, match=f"'X' is read at {side + 3} but dimension 1"):
        program(source, (side + 4, side + 3), (), values={"V": side})
    assert shape_of(solved(f"Y(i - i / {side} * {side}) +=! X(i)", x=10**6).outputs[0]) == (side,)


@pytest.mark.parametrize("clause", ["", "where i in 0:N"])
def test_a_butterfly_of_twelve_stages(clause):
    lines, x = [], np.random.default_rng(0).integers(-9, 9, 4096)
    expected = x
    for k in range(12):
        at = f"i - i / {2**k} * {2**k} + i / {2 * 2**k} * {2 * 2**k}"
        sign = f"(1 - i / {2**k} % 2 * 2)"
        lines.append(f"T{k + 1}(i) = T{k}({at}) + {sign} * T{k}({at} + {2**k}) {clause}")
        a, b = expected.reshape(-1, 2, 2**k).swapaxes(0, 1)
        expected = np.stack([a + b, a - b], 1).ravel()
    source = f"def f(int64(N) T0) -> T12 {{ {' '.join(lines)} }}"
    assert not is_checked(program(source, x.shape))
    assert_same(run(source, x), expected, "i8")


def test_taps_that_differ_in_their_offsets_share_one_proof():
    taps = " + ".join(f"X(i - i / 2000 + {k})" for k in range(50))
    assert not is_checked(solved(f"Y(i) = {taps} where i in 0:8000", x=7999 - 3 + 50))


def test_past_the_effort_a_where_range_is_the_way_out_and_the_kernel_checks(monkeypatch):
    monkeypatch.setattr(limits, "EFFORT", 10)
    source = "def f(int(N) X) -> Y {{ Y(i) = X(i - i / 7) {} }}".format
    x, i = np.arange(19), np.arange(22)
    with pytest.raises(ArgumentError, match="the limit is 10; give each index a where range"):
        run(source(""), x)
    assert_same(run(source("where i in 0:22"), x), x[i - i // 7], "i4")
    with pytest.raises(IndexError):
        run(source("where i in 0:23"), x)


def test_bounds_with_remainders_agree_with_brute_force():
    rng, (i, k) = random.Random(2), map(Var, "ik")
    for _ in range(300):
        a, b, c, d, e, f = (rng.randint(-3, 3) for _ in range(6))
        n, start, count = rng.randint(2, 9), rng.randint(-9, 9), rng.randint(1, 30)
        x = arith.combination([(i, a), (k, b)], c)
        index = arith.combination([(x, d), (arith.div(x, n), e - d * n), (i, f % 2)])
        points = itertools.product(range(start, start + count), range(3))
        values = [d * ((y := a * p + b * q + c) % n) + y // n * e + f % 2 * p for p, q in points]
        box = {i: (start, start + count - 1), k: (0, 2)}
        assert extremes(index, box, Effort()) == (min(values), max(values), True)
        least, greatest, _ = extremes(index, box, Effort(), budget=0)
        assert least <= min(values) and max(values) <= greatest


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
        made = parsed.template.instantiate([(extent,), ()], values={"s": shift})
        assert not is_checked(made), text
        for size, s, at in ((extent - 1, shift, extent - 1), (extent, shift - 1, -1)):
            with pytest.raises(ArgumentError, match=f"'X' is read at {at} but"):
                parsed.template.instantiate([(size,), ()], values={"s": s})

"""Exact integer arithmetic near the ends of 64 bits, against Python's integers."""

import itertools

import pytest

import tcsched as tc
from tests.helpers import on_each_target

LEAST, GREATEST = -(2**63), 2**63 - 1

# Each is Python too, once / is //. No part of one leaves int64, but its canonical form may.
SIGNED = [
    "s > 0",
    "s <= 0",
    "s / 1000 >= 5",
    "s / 4611686018427387904 >= i",
    "max(s, 0) - i > 3",
    "s / -2",
    "s % -3",
    "s % min(i, -3)",
    "s % min(i, -9223372036854775808)",
    "s / 4294967296 / 4294967296",
    "(max(s, 0) - 1) / 4",
    "(max(s, 0) - i) % 1000",
    "(min(s, 0) + 1) / -7",
    "abs(s / 2) + i",
]
UNSIGNED = ["min(i, s)", "i % s", "i / s", "s % (i + 5)", "i < s", "i - 2 < s", "max(i, s) % 10"]


def results(kind, formulas, target):
    """A function from s to the values of the formulas at i = 0, 1, 2, 3."""
    names = [f"Y{n}" for n in range(len(formulas))]
    lines = [f"{y}(i) = {x} where i in 0:4" for y, x in zip(names, formulas, strict=True)]
    op = tc.define(f"def f({kind} s) -> ({', '.join(names)}) {{ {' '.join(lines)} }}")
    return lambda s: dict(zip(formulas, [y.tolist() for y in op(s, target=target)], strict=True))


@on_each_target
@pytest.mark.parametrize(
    ("kind", "formulas", "values"),
    [
        ("int64", SIGNED, [LEAST, LEAST + 1, -5, 0, 5000, GREATEST - 1, GREATEST]),
        ("uint64", UNSIGNED, [1, 3, GREATEST, GREATEST + 1, 2**64 - 1]),
    ],
)
def test_what_fits_is_exact(kind, formulas, values, target):
    found = results(kind, formulas, target)
    for s, text in itertools.product(values, formulas):
        truth = [eval(text.replace("/", "//"), {"s": s, "i": i}) for i in range(4)]
        assert found(s)[text] == truth, (s, text)


@on_each_target
def test_what_does_not_fit_wraps(target):
    truths = {"-s": LEAST, "abs(s)": LEAST, "s / -1": LEAST, "s - 1": GREATEST, "-s * 1.0": LEAST}
    truths |= {"abs(s) > 0": False, "s * 2 / 3": 0}
    assert results("int64", truths, target)(LEAST) == {k: [v] * 4 for k, v in truths.items()}

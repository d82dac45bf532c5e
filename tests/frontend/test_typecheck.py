"""TC text and the builder give a formula the same type, or both refuse it for the same reason."""

import random
import re
from collections import Counter

import numpy as np
import pytest

import tcsched as tc
from tcsched.loopnest.nest import state_of

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = ["bool", *INTEGERS, "half", "bfloat16", "float", "double"]
N = tc.Var("N")
ARRAYS = {f"x_{name}": tc.Buffer(f"x_{name}", name, (N,)) for name in TYPES}
SIGNATURE = ", ".join(f"{name}(N) x_{name}" for name in TYPES) + ", int16 p"
NAMES = {"tc": tc, "N": N, "p": tc.Buffer("p", "int16", ())[()], **ARRAYS}
LITERALS = ["0", "1", "2", "7", "-3", "300", "3000000000", "0.5"]
ARITHMETIC = ["+", "-", "*", "/", "/", "//", "%"]
REASONS = "no common type|must be bool|must be an integer|cannot store|divides integers"

# Each form as TC, as Python, and its operands: a value, a condition, or a value or a literal.
FORMS = [
    *[(f"({{}} {op} {{}})",) * 2 + (order,) for op in ARITHMETIC for order in ("vl", "lv")],
    ("min({}, {})", "tc.minimum({}, {})", "vl"),
    ("max({}, {})", "tc.maximum({}, {})", "lv"),
    ("({} ? {} : {})", "tc.where({}, {}, {})", "cll"),
    ("(-{})", "(-{})", "v"),
    ("abs({})", "abs({})", "v"),
    ("exp({})", "tc.math.exp({})", "l"),
    ("pow({}, {})", "tc.math.pow({}, {})", "ll"),
    ("x_int8({})", "x_int8[{}]", "v"),
]
CONDITIONS = [
    *[(f"({{}} {op} {{}})",) * 2 + ("vl",) for op in ("<", ">=", "==")],
    ("({} && {})", "({} & {})", "cc"),
    ("(!{})", "(~{})", "c"),
]


def formula(rng, depth, kind="v"):
    """One random formula in both spellings."""
    if kind == "l" and rng.random() < 0.4:
        return (rng.choice(LITERALS),) * 2
    if depth == 0 or rng.random() < 0.15:
        name = "x_bool" if kind == "c" else rng.choice([*ARRAYS, *"iiiiNNpp"])
        return (f"{name}(i)", f"{name}[i]") if name in ARRAYS else (name, name)
    if rng.random() < (0.95 if kind == "c" else 0.1):
        text, code, kinds = rng.choice(CONDITIONS)
    elif rng.random() < 0.15:
        name = rng.choice(TYPES)
        text, code, kinds = f"{name}({{}})", f"tc.cast('{name}', {{}})", "v"
    else:
        text, code, kinds = rng.choice(FORMS)
    texts, codes = zip(*[formula(rng, depth - 1, kind) for kind in kinds], strict=True)
    if text == "uint64({})" and "x_" not in texts[0]:
        return texts[0], codes[0]  # only TC takes an unsigned size for an index, which may wrap
    return text.format(*texts), code.format(*codes)


def in_text(text, declared):
    result = f"{declared}(N) Y" if declared else "Y"
    op = tc.define(f"def f({SIGNATURE}) -> ({result}) {{ Y(i) = {text} where i in 0:N }}")
    return str(state_of(op.loop_nest(*[(0,)] * len(TYPES), 1)).program.outputs[0].dtype)


def in_builder(code, declared):
    return str(tc.Compute("Y", (N,), eval(f"lambda i: {code}", NAMES), dtype=declared).dtype)


def outcome(front_end, *args):
    try:
        return front_end(*args)
    except tc.SourceError as error:
        return re.search(REASONS, str(error))[0]


def test_the_front_ends_agree(seeds=range(600)):
    seen = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        text, code = formula(rng, rng.randint(1, 3))
        # The builder also stores a constant index, such as `i - i`, in any type that holds it.
        choices = TYPES if "x_" in text else ["int32", "int64", "half", "double"]
        declared = rng.choice(choices) if rng.random() < 0.3 else None
        found = outcome(in_text, text, declared)
        assert outcome(in_builder, code, declared) == found, (seed, text, declared)
        seen[found] += 1
    assert seen.keys() == {*TYPES, *REASONS.split("|")}


def test_an_index_with_a_literal_that_needs_64_bits_is_an_int64():
    far = tc.Compute("far", (3,), lambda i: i + 2**40)
    found = tc.SimpleIREvaluator(tc.LoopNest(far))()
    np.testing.assert_array_equal(found, np.arange(3) + 2**40, strict=True)
    with pytest.raises(tc.SourceError, match="cannot store int64 in int32"):
        tc.Compute("far", (3,), lambda i: i + 2**40, dtype="int32")

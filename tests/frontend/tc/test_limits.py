import pickle
import re
from bisect import bisect
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import pytest

import tcsched as tc
from tcsched.errors import Error
from tcsched.expr import arith
from tcsched.expr.traverse import substitute
from tcsched.frontend.tc import limits, parse
from tests.frontend.tc.support import assert_same, program, run, source_error


def wrapped(right):
    return f"def f(int(N) X) -> Y {{ Y(i) = {right} }}"


def lets(first, step, count):
    """A right side in which each let name is `step` of the one before."""
    steps = "".join(f", a{n + 1} = {step.replace('a', f'a{n}', 9)}" for n in range(count))
    return f"a{count} where i in 0:N, a0 = {first}{steps}"


def listed(pattern, count, joint=", "):
    return joint.join(pattern.format(n) for n in range(count))


def depth(node):
    return 1 + max(map(depth, node.children()), default=0)


TOO_MUCH = {
    "characters in the source": " " * 10**7,
    "levels of nesting": wrapped("-" * 5000 + "X(i)"),
    "nesting": wrapped("X(" * 5000 + "i" + ")" * 5000),
    "of nesting": wrapped("(" * 5000 + "X(i) ;"),
    "operands in a row": wrapped("i" + "+i" * limits.CHAIN),
    "levels of operations": wrapped("X(i)" + "/2" * 1000),
    "levels of operations in": wrapped(lets("X(i)", "exp(a)", 1000)),
    "levels of operations in one": wrapped(lets("i", "a * a", 40)),
    "operations in one expression": wrapped(lets("X(i)", "a + a", 60)),
    "operations in one": wrapped(listed("(i / 2 + i / 3 + {})", 60, " * ")),
    "operations in": wrapped("abs(1 - " * 40 + "i" + ")" * 40),
    "operations in the source": "def f(int(N) X) -> Y {"
    + f" Y(i) = {lets('X(i)', 'a + a', 12)}" * 20
    + "}",
    "operations in the": "def f() -> Y { Y = 1 where unused = "
    + listed("1 * 1 * 1 * 1", 500, " + ")
    + listed(" T{0} = 0  U{0} = T{0}  T{0} = U{0} + 0.5", 300, "")
    + "}",
    "steps of range inference": "def f(int(9) X) -> Y { Y(i) = "
    + listed("X(i - i / 90{:02})", 99, " + ")
    + "}",
    "dimensions in 'X'": f"def f(int({listed('N{}', 33)}) X) -> Y {{ Y = 1 }}",
    "indices in one statement": f"def f(int(N) X) -> Y {{ Y +=! {listed('X(i{})', 33, '*')} }}",
    "statements": f"def f() -> Y {{ {'Y = 1 ' * 1001} }}",
    "parameters and results": f"def f({listed('int a{}', 256)}) -> Y {{ Y = 1 }}",
    "characters in a name or a number": wrapped("9" * 10_000),
}


@pytest.mark.parametrize("what", TOO_MUCH)
def test_a_source_past_a_limit_is_refused(what):
    assert re.search(f"too many .*{what}.*: the limit is", source_error(TOO_MUCH[what]))


@pytest.mark.parametrize("literal", [2**64, -(2**63) - 1])
def test_an_integer_has_64_bits(literal):
    assert "does not fit in 64 bits" in source_error(wrapped(f"X(i) + {literal}"))


def test_a_long_stencil_is_shallow_and_right():
    rng = np.random.default_rng(0)
    signs, x = rng.choice([-1, 1], 1000), rng.integers(-99, 99, 1003)
    source = wrapped("0" + "".join(f" {'+-'[int(s < 0)]} X(i + {k})" for k, s in enumerate(signs)))
    assert depth(program(source, x.shape).stages[0].value) < 30
    assert_same(run(source, x), np.correlate(x, signs), "i4")


def test_a_long_condition_stays_lazy():
    source = wrapped(listed("i != {}", 200, " && ") + " && X(i - 200) > 0 where i in 0:202")
    assert_same(run(source, [1, 0]), [False] * 200 + [True, False], "?")


def fill(inner, step):
    return step.format(inner)


def is_refused(source):
    try:
        return not parse(source)
    except Error:
        return True


def from_depth(frames, function):
    return from_depth(frames - 1, function) if frames else function()


@pytest.mark.parametrize(
    "step",
    [
        "1 - ({})",
        "X({})",
        "fmax({}, X(i))",
        "X(i) > 0 ? {} : i",
        "byte({}) + 1",
        "({}) % 7 + i",
        "min({}, i)",
    ],
)
def test_the_deepest_accepted_expression_runs_from_a_deep_stack(step):
    sources = [
        wrapped(f"{right} where i in 0:N") for right in accumulate([step] * 200, fill, initial="i")
    ]
    count = bisect(sources, False, key=is_refused)
    assert 25 < count < 200

    def use():
        op, x = tc.define(sources[count - 1]), np.zeros(1, "i4")
        nest = pickle.loads(pickle.dumps(op.loop_nest(x)))
        return str(nest), op(x), tc.SimpleIREvaluator(nest)(x)

    with ThreadPoolExecutor(1) as pool:
        text, found, expected = pool.submit(from_depth, 350, use).result()
    assert "Y[i] =" in text
    assert_same(found, expected, expected.dtype)


def test_a_long_row_of_conditions_or_of_minima_is_shallow():
    names = [tc.Var(f"N{n}").node for n in range(2000)]
    values = {var: arith.add(n + 5) for n, var in enumerate(names)}
    least, test = arith.minimum(*names), arith.all_of(map(arith.nonnegative, names))
    assert max(depth(least), depth(test)) < 30
    assert substitute(least, values) == arith.add(5) and substitute(test, values) == arith.TRUE


def test_a_nest_with_a_thousand_temporaries_prints():
    chain = "".join(f" T{n + 1} = T{n} + 1" for n in range(1000))
    nest = tc.define(f"def f(float T0) -> T1000 {{ {chain} }}").loop_nest(1.0)
    assert str(nest).count(" + 1.0f;") == 1000

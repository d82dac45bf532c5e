import random
import re
from collections import Counter

import numpy as np
import pytest

from tcsched.errors import Error
from tcsched.lang import limits, parse
from tests.lang.support import assert_same, program, run, source_error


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


@pytest.mark.parametrize(
    "step", ["1 - ({})", "X({})", "X(i) > 0 ? {} : i", "byte({}) + 1", "({}) % 7 + i", "min({}, i)"]
)
def test_the_deepest_accepted_expression_runs(step):
    right = "i"
    for _ in range(200):
        try:
            parse(wrapped(f"{step.format(right)} where i in 0:N"))
        except Error:
            break
        right = step.format(right)
    source = wrapped(f"{right} where i in 0:N")
    assert len(right) > 25 * (len(step) - 2)
    assert depth(program(source, (1,)).stages[0].value) <= 150
    assert run(source, [0]).shape == (1,)


VALID = [
    "def f(float(M,K) A, double(K,N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) * 0.5 }",
    "def f(byte(N) X, int32 s, uint64 w) -> Y { Y(i) max=! X(s * i + k) where k in 0:w }",
    "def f(int32(N) I, int32 B) -> (int32(B) H, D) { H(I(n)) +=! 1 D(i, i / 2) *= H(i) % 3 }",
    """def f(float(N,H) X, bool(3) K) -> (Y) {
        Y(n, h) = 0 where exists X(n, h)
        Y(n, h) += K(r) * (t >= 0 && t < X.1 ? X(n, t) : -1) where t = h + r - 1
        Y(n, h) = fmax(Y(n, h), sqrt(N)) / int8(abs(h - 2))
    }""",
    """def f(float(N,D) X, float a) -> (P, double(N) L) {
        P(n) argmin=! X(n, d + 1) * a  L(n) logsumexp=! min(X(n, d), P(n)) }""",
]
TOKEN = re.compile(r"\w*[+*]?=!|[<>=!+*]=|->|&&|\d+\.\d+|\w+|\S")
ODD = ["0", "-1", "9223372036854775807", "1e999", "\0", "é", "min=", "||", "!", "i", "N", "uint64"]


def test_mutated_sources_succeed_or_raise_an_error_of_ours():
    rng, outcomes = random.Random(0), Counter()
    pool = ODD + [token for source in VALID for token in TOKEN.findall(source)]
    for _ in range(2000):
        tokens = TOKEN.findall(rng.choice(VALID))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(tokens))
            alike = [t for t in tokens + ODD if t[0].isalnum() == tokens[at][0].isalnum()]
            change = [[], [rng.choice(pool), tokens[at]], *[[rng.choice(alike)]] * 4]
            tokens[at : at + 1] = rng.choice(change)
        try:
            for parsed in parse(" ".join(tokens)).values():
                size = rng.choice([0, 1, 3, 3])
                values = {p.name: rng.randint(-1, 3) for p in parsed.parameters}
                parsed.instantiate([(size,) * p.rank for p in parsed.parameters], values=values)
            outcomes["accepted"] += 1
        except Error as error:
            outcomes[type(error).__name__] += 1
    assert min(outcomes[key] for key in ("accepted", "SourceError", "ArgumentError")) > 20

"""Compiling a chain of statements takes work in proportion to its length."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.autodiff import differentiate
from tcsched.driver.compile import scheduled
from tcsched.driver.kernel import kernel_for
from tcsched.expr.traverse import walk
from tcsched.loopnest.nest import state_of
from tcsched.targets import target_named

TARGETS = ["cpu:skylake", "cuda:sm_90"]
# `a` is the last link, and `b` the one before it.
LINKS = {
    "chebyshev": "2 * x * a - b",
    "newton": "0.5 * (a + x / a)",
    "branches": "x > 0.{n} ? 0.5 * a : 1 - a",
}


def statements(link, length):
    lines = [
        f"T{n}(i) = {link.format(n=n)} where x = X(i), a = T{n - 1}(i), b = T{n - 2}(i)"
        for n in range(2, length + 1)
    ]
    body = f"T0(i) = 1 + 0 * X(i)  T1(i) = X(i)  {'  '.join(lines)}"
    return tc.define(f"def f(double(N) X) -> (T{length}) {{ {body} }}").loop_nest((64,))


def names(length):
    lets = [f"t{n} = 2 * t1 * t{n - 1} - t{n - 2}" for n in range(2, length + 1)]
    body = f"Y(i) = t{length} where t0 = 1, t1 = X(i), {', '.join(lets)}"
    return tc.define(f"def f(double(N) X) -> (Y) {{ {body} }}").loop_nest((64,))


def built(length):
    x = tc.Buffer("X", "float64", (64,))
    links = [tc.Compute("T0", (64,), lambda i: 1 + 0 * x[i]), x]
    for n in range(2, length + 1):
        links.append(tc.Compute(f"T{n}", (64,), lambda i: 2 * x[i] * links[-1][i] - links[-2][i]))
    return tc.LoopNest(links[-1])


def gradient(nest):
    return tc.LoopNest(differentiate(state_of(nest).program, [0]).program)


CHAINS = {name: lambda n, link=link: statements(link, n) for name, link in LINKS.items()}
CHAINS |= {"builder": built, "gradient": lambda n: gradient(statements(LINKS["newton"], n))}


def sizes(nest, target):
    """The objects that each pass visits, and the text that LLVM or NVRTC is given."""
    state = scheduled(state_of(nest), target_named(target), None, cache=False)
    objects = sum(1 for _ in walk(state.tree))
    return np.array([objects, len(kernel_for(state, target_named(target)).source)])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("chain", CHAINS)
def test_hazard_42_three_times_the_links_take_a_few_times_the_work(chain, target):
    short, long = (sizes(CHAINS[chain](length), target) for length in (4, 12))
    assert (long < 8 * short).all(), (short, long)


def test_hazard_42_where_names():
    short, long = (sizes(names(length), "cuda:sm_90") for length in (5, 15))
    assert (long < 8 * short).all(), (short, long)


def test_hazard_42_inlining_by_hand_from_the_first_link():
    nest = statements(LINKS["chebyshev"], 16)
    for n in range(16):
        nest.compute_inline(f"T{n}")
    assert sum(1 for _ in walk(state_of(nest).tree)) < 200


def check_chebyshev(degree, target):
    nest, x = statements(LINKS["chebyshev"], degree), np.linspace(-1, 1, 64)
    assert sizes(nest, TARGETS[target != "cpu"])[0] < 100 * degree
    truth = np.polynomial.Chebyshev.basis(degree)
    np.testing.assert_allclose(tc.build(nest, target)(x), truth(x), atol=1e-10)


def test_hazard_42_degree_100():
    check_chebyshev(100, "cpu")


def test_hazard_42_on_a_gpu(gpu_target):
    check_chebyshev(30, gpu_target)
    source = """def f(int32(N) Ids, float(M) X) -> (Y) {
        Y(i) = Ids(i) >= 0 ? d * d : 0
            where a = X(Ids(i)) + 1, b = a * a + a, c = b * b + b, d = c * c + c
    }"""
    ids = np.int32([0, -(2**30), 1])  # a shared part is read only where its branch is chosen
    assert tc.define(source)(ids, np.float32([-1, 0]), target=gpu_target).tolist() == [0, 0, 1764]

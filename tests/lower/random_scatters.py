"""Random scatters under random steps, widened with limits so low that tiny sizes reach them."""

import random
from contextlib import contextmanager
from unittest import mock

import numpy as np

import tcsched as tc
from tcsched.expr import arith
from tcsched.loopnest.nest import state_of
from tcsched.lower import long_sums, wide
from tcsched.lower.passes import lower
from tests.autoschedule.machines import MACHINES, RandomDecisions
from tests.codegen.cuda import random_kernels
from tests.devices import gpu_for
from tests.helpers import nest_for
from tests.loopnest import random_steps as steps

# With the extents of the target, for subscripts from data below 9.
TARGETS = {
    "G(b,n)": "9",
    "G(b,n) * 7 + 3": "64",
    "G(b,n),d": "30,D",
    "d,G(b,n)": "D,9",
    "b,G(b,n),d": "B,9,D",
    "G(b,n),2 * d + 1": "9,37",
    "G(b,n),d + b": "9,20",
    "H(n,d),d": "40,D",
    "G(b,n),H(n,d)": "9,11",
    "b,n + d": "B,36",
    "n / 3,d": "N,D",
    "n % 2": "2",
    "2 * b + 1": "7",
    "b,d": "B,D",
}
CHOICES = ["split", "split", "split_with_tail", "reorder", "reorder", "fuse", "vectorize"]
CHOICES += ["parallel", "parallel", "unroll", "prefetch", "cache_read", "rfactor", "cache_write"]


def _bucket_size(keys, terms):
    return arith.select(arith.less(terms, arith.mul(keys, 2)), arith.add(4), arith.ONE)


@contextmanager
def low_limits():
    lower.cache_clear()
    with (
        mock.patch.multiple(
            long_sums, FEW=2, FEW_SUMS=2, HOT=4, SAMPLE=2, bucket_size=_bucket_size
        ),
        mock.patch.multiple(wide, _STRIP=4, _DENSE=3),
    ):
        try:
            yield
        finally:
            lower.cache_clear()


def _draw(rng):
    left, shape = rng.choice(sorted(TARGETS.items()))
    dynamic = [name for name in "BND" if rng.random() < 0.25]
    source = f"""def f(float(B,N,D) X, int(B,N) G, uint8(N,D) H) -> (float({shape}) S) {{
        S({left}) {rng.choice(["+=", "+=!"])} X(b,n,d) }}"""
    b, n, d = (rng.choice(x) for x in ([1, 2, 3], [1, 5, 12, 19], [1, 2, 5, 18]))
    data = np.random.default_rng(rng.getrandbits(32))
    x = data.integers(-9, 10, (b, n, d)).astype(np.float32)
    g, h = (data.choice([0, 0, 0, 1, 5, 8, 8], shape) for shape in ((b, n), (n, d)))
    inputs = [x, g.astype(np.int32), h.astype(np.uint8)]
    nest = tc.define(source, dynamic=dynamic).loop_nest(*inputs)
    sizes = {var: {"B": b, "N": n, "D": d}[var.name] for var in state_of(nest).program.sizes}
    start = data.integers(-9, 10, eval(f"[{shape}]", {"B": b, "N": n, "D": d}))
    return source, nest, (sizes, inputs, [start.astype(np.float32)])


def check_point(seed, tally, gpu=None):
    """A random point of the tuner's space, which may refuse nothing."""
    rng = random.Random(seed)
    source, nest, call = _draw(rng)
    expected = steps.evaluated(
        state_of(nest).program, steps.definition(state_of(nest).program), call
    )
    hardware = gpu_for(gpu) if gpu else rng.choice(list(MACHINES.values()))
    with low_limits():
        nest = nest_for(nest, hardware, RandomDecisions(seed))
        found = steps.compiled(tc.build(nest, gpu or "cpu", tc.Schedule()), call, device=gpu)
    steps.assert_same(found, expected, f"seed {seed}\n{source}\n{nest.schedule}")
    tally.accepted.update(step.name for step in nest.schedule)


def check_scatter(seed, tally, gpu=None):
    """Gives the statements that the CPU ran, or None if it is for a GPU."""
    rng = random.Random(seed)
    source, nest, call = _draw(rng)
    program = state_of(nest).program
    expected = steps.evaluated(program, steps.definition(program), call)
    choices = [name for name in CHOICES if not gpu or name != "parallel"]
    try:
        with low_limits():
            nest.widen("S", exact=rng.random() < 0.3)
            random_kernels.random_steps(rng, nest, tally, rng.choice([0, 2, 4, 6]), choices)
            if gpu:
                random_kernels._bind_freely(rng, nest, tally)
                random_kernels.check_nest(rng, nest, [call], [expected], {"G"}, tally, gpu)
                return None
            steps._check_statements(nest, [call], [expected], tally)
            steps._check_machine_code(nest, [call], [expected], tally)
            return str(nest.prepare_for_codegen().body)
    except Exception as error:
        error.add_note(f"seed {seed}, {call[1][0].shape}, {call[0]}\n{source}\n{nest.schedule}")
        raise

"""Layers that are large enough for vectors, warps and register tiles, in random GPU schedules."""

import random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows

import tcsched as tc
from tcsched.expr import arith
from tcsched.expr.stmt import BLOCK_AXES, THREAD_AXES
from tcsched.expr.tree import leaves, loops
from tcsched.loopnest.nest import state_of
from tests.codegen.cuda.random_kernels import attempt, check_nest, double_freely, random_steps

SIZES = [3, 4, 7, 8, 12, 16, 24, 30, 32, 33, 40, 64]
TYPES = ["float32", "float32", "int32", "int8", "int16", "float64", "float16"]
MOVES = ["cache_read", "cache_read", "cache_write", "compute_at", "compute_at", "fuse_consumer"]
MOVES += ["rfactor", "store_at", "prefetch"]


def _scattered(x, v, i):
    return (np.arange(len(x))[:, None] == i) @ x


# Each reads some of X(M,N), V(N) and the subscripts I(M), which lie below M.
LAYERS = {
    "Y(i,j) = X(i,j) * V(j) + X(i,N-1-j)": lambda x, v, i: x * v + x[:, ::-1],
    "Y(j,i) = X(i,j) + V(j)": lambda x, v, i: (x + v).T,
    "Y(i) +=! X(i,j) * V(j)": lambda x, v, i: x @ v,
    "Y(j) max=! X(i,j)": lambda x, v, i: x.max(0),
    "Y() +=! X(i,j) * X(i,j)": lambda x, v, i: (x * x).sum(),
    "Y(i,k) +=! X(i,j) * X(k,j)": lambda x, v, i: x @ x.T,
    "T(i) max=! X(i,j)  Y(i,j) = X(i,j) - T(i)": lambda x, v, i: x - x.max(1)[:, None],
    "T(i,j) = X(i,j) * V(j)  Y(i) +=! T(i,j) * T(i,j)": lambda x, v, i: ((x * v) ** 2).sum(1),
    "T(i,j) = X(i,j) + X(i,j+2)  Y(i,j) = T(i,j) - T(i+2,j)": (
        lambda x, v, i: (x[:, :-2] + x[:, 2:])[:-2] - (x[:, :-2] + x[:, 2:])[2:]
    ),
    "Y(i,j) +=! X(i+a,j+b) * V(b) where a in 0:2, b in 0:3": (
        lambda x, v, i: (windows(x, (2, 3)) * v[:3]).sum((2, 3))
    ),
    "Y(i,j) max=! X(2*i+a,2*j+b) where a in 0:2, b in 0:2": (
        lambda x, v, i: windows(x, (2, 2))[::2, ::2].max((2, 3))
    ),
    "Y(i,j) = X(i,j) + (i > 0 ? X(i-1,j) : V(j)) + (j + 1 < N ? X(i,j+1) : V(0))": (
        lambda x, v, i: x + np.vstack([v, x[:-1]]) + np.c_[x[:, 1:], np.full(len(x), v[0])]
    ),
    "Y(i,j) = X(I(i),j) + V(j)": lambda x, v, i: x[i] + v,
    "T(i,j) = X(i,j) + V(j)  Y(j) +=! T(I(k),j)": lambda x, v, i: (x + v)[i].sum(0),
    "Y(i,j) = 0 * X(i,j)  Y(I(k),j) += X(k,j)": _scattered,
}


def _path(nest, name):
    return next(
        (path for path, leaf in leaves(state_of(nest).tree.body) if leaf.stage.name == name), ()
    )


def _own(nest, name):
    """A stage's own serial loops, outermost first."""
    path = _path(nest, name)
    return [x.name for x in path if x.name.rpartition(".")[0] == name and x.kind == "serial"]


def _extent(nest, name):
    extents = (
        arith.constant(x.extent) for _, x in loops(state_of(nest).tree.body) if x.name == name
    )
    return next(extents) or 32


def _stages(nest):
    names = (leaf.stage.name for _, leaf in leaves(state_of(nest).tree.body))
    return [name for name in dict.fromkeys(names) if "#init" not in name]


def _tile(rng, nest, tally, name):
    """Cuts a stage's loops into blocks, threads and tiles. Returns the steps that say so."""
    own = _own(nest, name)
    if len(own) > 1 and rng.random() < 0.25:
        attempt(nest, tally, "fuse", *own[(first := rng.randrange(len(own) - 1)) : first + 2])
    levels = [], [], []
    for loop in _own(nest, name):
        tile, threads = rng.choice([1, 1, 2, 4, 4, 8]), rng.choice([1, 2, 3, 4, 8, 16, 32])
        while tile * threads > 2 * _extent(nest, loop):
            tile, threads = (tile, threads // 2) if threads > tile else (tile // 2, threads)
        split = rng.choice(["split"] * 5 + ["split_with_tail"])
        if tile * threads == 1 or rng.random() < 0.2:
            rng.choice(levels).append(loop)
        elif attempt(nest, tally, split, loop, tile * threads):
            levels[0].append(f"{loop}_outer")
            inner = f"{loop}_inner"
            if min(tile, threads) > 1 and attempt(nest, tally, "split", inner, tile):
                near = rng.random() < 0.8
                levels[2 - near].append(f"{inner}_outer")
                levels[1 + near].append(f"{inner}_inner")
            else:
                levels[1 + (tile > 1)].append(inner)
    blocks, threads, tile = levels
    attempt(nest, tally, "reorder", *blocks, *threads, *tile)
    if len(threads) > 1 and rng.random() < 0.5:
        before = set(nest.loops)
        if attempt(nest, tally, "fuse", *threads[-2:]):
            threads[-2:] = sorted(set(nest.loops) - before)[:1]
    marks = [("bind", *pair) for pair in zip(blocks, BLOCK_AXES, strict=False)]
    # Inside other loops, block loops would mean thousands of launches.
    is_outermost = len(_own(nest, name)) == len(_path(nest, name))
    marks = marks[: rng.choice([0, 1, 1, 2, 3]) * is_outermost]
    marks += [("bind", *pair) for pair in zip(reversed(threads), THREAD_AXES, strict=False)]
    marks += [("unroll", loop) for loop in tile[:-1]]
    return marks + [(rng.choice(["vectorize", "vectorize", "unroll"]), loop) for loop in tile[-1:]]


def check_layer(seed, tally, target):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    body, kind = rng.choice(sorted(LAYERS)), rng.choice(TYPES)
    dynamic = rng.choice([(), (), (), ("M",), ("M", "N")])
    text = f"def f({kind}(M,N) X, {kind}(N) V, int32(M) I) -> (Y) {{ {body} }}"
    m, n = rng.choice(SIZES), rng.choice(SIZES)
    x, v, i = data.integers(-3, 4, (m, n)), data.integers(-3, 4, n), data.integers(0, m, m)
    inputs = [x.astype(kind), v.astype(kind), i.astype(np.int32)]
    nest = tc.define(text, dynamic=dynamic).loop_nest(*inputs)
    (output,) = state_of(nest).program.outputs
    wanted = np.asarray(LAYERS[body](x, v, i)).astype(output.dtype.numpy)
    try:
        last = _stages(nest)[-1]
        marks, done = _tile(rng, nest, tally, last), {last}
        if (outer := [x for x in _own(nest, last) if x.endswith("_outer")]) and rng.random() < 0.5:
            step = ("compute_at", "T") if "T(" in body else ("cache_read", "X")
            attempt(nest, tally, *step, rng.choice(outer[:3]))
        random_steps(rng, nest, tally, rng.choice([0, 1, 2, 4]), MOVES)
        for mark in marks:
            attempt(nest, tally, *mark)
        for name in reversed(_stages(nest)):
            for mark in [] if name in done else _tile(rng, nest, tally, name):
                attempt(nest, tally, *mark)
        double_freely(nest, tally)
        calls = [({}, inputs, [np.full_like(wanted, 7)])]
        check_nest(rng, nest, calls, [[wanted]], {"I"} if "I(" in body else (), tally, target)
    except Exception as error:
        error.add_note(f"seed {seed}, {m} x {n}, dynamic {dynamic}\n{text}\n{nest.schedule}")
        raise

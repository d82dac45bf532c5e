"""The verifier accepts exactly the trees that brute force finds legal."""

import dataclasses
import random
from collections import Counter

from tcsched import Buffer, Var, equal, where
from tcsched.expr.stage import initializer
from tcsched.expr.tree import Leaf, leaves, loops
from tcsched.verify import verifier
from tests.ir import arith, handle_of, lifted
from tests.verify import brute
from tests.verify.trees import (
    bound,
    buffer,
    edit,
    fuse,
    leaf,
    loop,
    mark,
    split,
    stage,
    storage,
    swap,
    tree,
)

replace, verify, faults = map(lifted, (dataclasses.replace, verifier.verify, brute.faults))

N = Var("N")


def program(rng, n):
    """A producer T and a consumer Y, at times with a later update of either."""
    m = rng.randint(1, 3)
    x, ids = buffer("X", n + 2, m), Buffer("I", "int32", (n + 2,))
    t, y = buffer("T", n + 2, m), buffer("Y", n, m)

    def picked(i):
        return arith.checked(arith.cast(N.dtype, ids[i]), arith.add(n + 2), "T")

    def summed(name, target, ranges, value, left=None):
        fold = stage(name, target, ranges, value, "+", left)
        return [initializer(fold), fold]

    rows = {"i": n + 2, "j": m}
    stages = rng.choice(
        [
            [stage("T", t, rows, lambda i, j: x[i, j])],
            [stage("T", t, rows, lambda i, j: x[i, j])],
            summed("T", t, rows | {"k": 2}, lambda i, j, k: x[i, j]),
            summed("T", t, rows, lambda i, j: x[i, j], lambda i, j: (i // 2, j)),
            summed("T", t, rows, lambda i, j: x[i, j], lambda i, j: (picked(i), j)),
        ]
    )
    value = rng.choice(
        [
            lambda i, j: t[i, j],
            lambda i, j: t[i, j] + t[i + 1, j],
            lambda i, j: t[i, j] + t[i + 2, j],
            lambda i, j: t[n - i, j] + t[n + 1 - i, j],
            lambda i, j: t[i // 2, (j + 1) % m],
            lambda i, j: t[arith.minimum(i + 1, 1), j],
            lambda i, j: t[picked(i), j],
            lambda i, j: where(i >= 1, t[i - 1, j], 0.0) + t[i, j],
        ]
    )
    if rng.random() < 0.3:
        stages += summed("Y", y, {"i": n, "j": m, "k": 2}, lambda i, j, k: t[i + k, j])
    else:
        stages.append(stage("Y", y, {"i": n, "j": m}, value))
    if rng.random() < 0.2:
        stages.append(stage("T#2", t, rows, lambda i, j: t[i, j] * 2))
    if rng.random() < 0.2:
        stages.append(stage("Y#2", y, {"i": n, "j": m}, lambda i, j: y[i, j] + t[i, j]))
    return stages, tree(stages, inputs=[x, ids], outputs=[y])


def localize(rng, stages, root):
    """Computes some rows of T in each iteration of Y.i, perhaps in a window or a ring."""
    t, row = handle_of(stages[0].target), Var("Y.i")
    makers = [s for s in stages if s.name in ("T", "T#init")]
    backwards = rng.random() < 0.15
    start = t.shape[0] - 2 - row if backwards else row + rng.choice([0, 0, 0, 0, -1])
    count, style = rng.choice([1, 2, 2, 3, 3]), rng.choice(["window", "window", "ring", "shared"])
    nests = []
    for maker in makers:
        i, *others = [handle_of(axis.var) for axis in maker.axes]
        guard = [start + i >= 0, start + i < t.shape[0]]
        if style != "window":
            guard.append(equal(i, 0 if backwards else count - 1) | (row < 1))
        item = leaf(maker, start + i, *others, guard=guard)
        for axis in reversed(maker.axes[1:]):
            item = loop(axis.var, axis.stop, item)
        nests.append(loop(i, count, item))
    extent = (count + rng.choice([0, 0, 0, 1, -1]), t.shape[1])
    local = [storage(t, (start, 0), extent)] if style == "window" else []
    if style == "ring":
        root = replace(root, storages=(storage(t, (0, 0), extent, (0, -1 if backwards else 1)),))
    if style != "window" or rng.random() < 0.7:
        root = replace(root, body=root.body[len(makers) :])
    return edit(root, "Y.i", lambda old: [loop(row, old.extent, *nests, *old.body, storages=local)])


def merge(rng, parent):
    """Runs two neighbouring loops as one, or swaps two neighbours."""
    body = list(parent.body)
    at = rng.randrange(len(body))
    if at + 1 == len(body) or rng.random() < 0.2:
        if not isinstance(body[at], Leaf):
            body[at] = merge(rng, body[at])
        return replace(parent, body=tuple(body))
    a, b = body[at : at + 2]
    inside = {item.var for _, item in loops([b])}
    if isinstance(a, Leaf) or isinstance(b, Leaf) or b.storages or a.var in inside:
        body[at : at + 2] = b, a
    else:
        var, first_extent, second_extent = handle_of((a.var, a.extent, b.extent))
        late = var - rng.choice([0, 0, 1, 2])
        first = bound(a.body, {}, [var < first_extent])
        second = bound(b.body, {b.var: late}, [late >= 0, late < second_extent])
        extent = arith.maximum(a.extent, second_extent + var - late)
        body[at : at + 2] = [replace(a, extent=extent, body=(*first, *second))]
    return replace(parent, body=tuple(body))


def mutate(rng, root, count):
    path, old = rng.choice(loops(root.body))
    name, var, extent, outer = handle_of(
        (old.name, old.var, old.extent, rng.choice([*path, old]).var)
    )

    def rebuilt(values, guard=(), extent=extent):
        return replace(old, extent=extent, body=tuple(bound(old.body, values, guard)))

    def into(*items):
        return edit(root, name, lambda found: items if found == old else [found])

    match rng.choice("sssttwwwffppvvmmmrrgehk"):
        case "s" | "t" as how if not any(f"{name}_" in other.name for _, other in loops(root.body)):
            return split(root, name, rng.randint(1, 3), tail=how == "t")
        case "w":
            return swap(root, name)
        case "f" if not any(f"{name}_fused" in other.name for _, other in loops(root.body)):
            return fuse(root, name)
        case "p" | "v" as how:
            return mark(root, name, "parallel" if how == "p" else "vector")
        case "m":
            return merge(rng, root)
        case "r":
            return into(rebuilt({var: extent - 1 - var}))
        case "e":
            return into(rebuilt({}, extent=extent + rng.choice([1, -1])))
        case "k" if outer != var:
            skewed = var - outer
            return into(rebuilt({var: skewed}, [skewed >= 0], extent + outer))
        case "g" | "h" as how:
            test = rng.choice(
                [
                    arith.compare("==", (var + outer * count) % 2, arith.ZERO),
                    (var < 1) | (outer > 1),
                    arith.select(outer > 0, var, 2 - var) >= 1,
                    arith.minimum(var, outer + 1) < arith.maximum(outer // 2, 1),
                ]
            )
            other = ~test if how == "h" else var >= 1
            return into(rebuilt({}, [test]), rebuilt({}, [other]))
    return root


def scheduled(seed, n=None):
    rng = random.Random(seed)
    stages, root = program(rng, rng.randint(1, 5) if n is None else n)
    if rng.random() < 0.5:
        root = localize(rng, stages, root)
    for count in range(rng.randint(0, 5)):
        if len(leaves(root.body)) < 12:
            root = mutate(rng, root, count)
    return root


def test_constant_sizes(seeds=range(250)):
    verdicts = Counter()
    for seed in seeds:
        root = scheduled(seed)
        found, broken = verify(root), faults(root)
        if found and found.kind == "unsupported":  # fused with a loop of varying extent
            continue
        assert found.kind in broken if found else not broken, (seed, found, broken)
        verdicts[found and found.kind] += 1
    kinds = {None, "domain", "once", "storage", "coverage", "order", "race", "vector", "ring"}
    assert verdicts.keys() == kinds
    assert verdicts[None] > len(seeds) / 4


def test_symbolic_sizes(seeds=range(1000, 1100)):
    accepted = 0
    for seed in seeds:
        root = scheduled(seed, N)
        found = verify(root)
        if found is not None:
            size = found.example.partition("N=")[2].partition(",")[0]
            assert found.kind in faults(root, {N: int(size or 3)}), (seed, found)
            continue
        accepted += 1
        for size in (0, 1, 2, 5):
            later = verify(root, {N: size}) if verifier.nonlinear_sizes(root) else None
            assert bool(later) == bool(faults(root, {N: size})), (seed, size, later)
    assert accepted > len(seeds) / 5

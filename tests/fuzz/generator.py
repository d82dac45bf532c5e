"""Random defs, each with its inputs and with the results that the documents demand."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np

from tests.fuzz import dtypes, widths
from tests.fuzz.axes import Axes
from tests.fuzz.draft import TYPES, Draft
from tests.fuzz.formulas import Formula
from tests.fuzz.text import text_of
from tests.fuzz.tree import (
    Declaration,
    Def,
    Name,
    Number,
    Read,
    Statement,
    apply,
    chain,
    names,
    swap,
    walk,
)

PLAIN = ["same"] * 5 + ["reduce"] * 2
ODD = ["fixed", "reverse", "stride", "repeat", "stencil", "wrap", "clamp", "fold", "gather"]
ODD += ["gather", "computed", "window", "padded", "shifted", "masked", "tangled", "tangled"]
FOLDS = ["+"] * 5 + ["*", "min", "max", "max"]


@dataclass
class Case:
    """`error` is None, "refused", "index" or "overflow". If it is None, `expected` has the results.

    `given` is None, or has what `outputs=` must hold for each result that continues from that.
    `unset` names the tensors that the call must warn about.
    """

    definition: Def
    text: str
    inputs: list
    expected: dict
    error: str | None
    given: dict | None
    unset: list
    points: int
    dynamic: list


def _source(draft, ranks=(1, 1, 2, 2, 2, 2, 3, 3, 4, 5)):
    """Mostly a recent tensor, or else a new input."""
    rng, made = draft.rng, [x for x in draft.readable() if x not in draft.inputs]
    if made and rng.random() < 0.85:
        return rng.choice(made + made[-1:] * 6)
    axes, rank, most = Axes(draft), rng.choice(ranks), draft.most
    draft.most = most // rng.choice([1, 4, 16] if most > 1000 else [1, 3])
    shape = [axes.planned[axes.new().name] for _ in range(rank)]
    draft.most = most
    return draft.new_input(rng.sample(shape, rank))


def _new_name(draft):
    return f"T{len(draft.statements)}"


def _dressed(draft, axes, statement):
    """Adds `where` clauses: some ranges that inference would not need, a let and an `exists`."""
    rng, ranges = draft.rng, list(axes.ranges)
    for index, stop in axes.pairs():
        if rng.random() < 0.12 and index not in [x[0] for x in ranges]:
            start = min(rng.choice([0, 0, 0, 1, 2]), stop)
            stop = max(stop - rng.choice([0, 0, 0, 1]), start)
            ranges.append((index, Number(start), draft.size(stop)))
    statement = replace(statement, ranges=tuple(ranges))
    if rng.random() < 0.05:
        statement = replace(statement, exists=(draft.read(axes.pairs(), statement.left.tensor),))
    while rng.random() < 0.15:
        name, part = f"t{len(statement.lets)}", rng.choice(list(walk(statement.value)))
        left = swap(statement.left, part, Name(name)) if statement.is_scatter else statement.left
        if not any(x.startswith("t") for x in names(part)) and part != statement.left:
            value, lets = swap(statement.value, part, Name(name)), (*statement.lets, (name, part))
            statement = replace(statement, left=left, value=value, lets=lets)
    return statement


def _stored(draft, value, dtype):
    """The value, with a cast if it needs one."""
    return value if dtypes.can_store(draft.scope.type(value), dtype) else apply(dtype, value)


def _define(draft, axes, value, reducer=None):
    """The first statement of a new tensor, which may be a result, and a declared one."""
    rng, name, spatial = draft.rng, _new_name(draft), axes.pairs("i")
    spatial = rng.sample(spatial, len(spatial)) if rng.random() < 0.2 else spatial
    count = len([x for x, _ in axes.pairs("k") if x in names(value)])
    if reducer is None and (count or rng.random() < 0.04):
        reducer = rng.choice(FOLDS + ["logsumexp"] + ["argmin", "argmax"] * (count == 1))
    resets = reducer not in FOLDS or rng.random() < 0.85
    assign = f"{reducer}={'!' * resets}" if reducer else "="
    result = Declaration(name) if rng.random() < 0.2 else None
    if rng.random() < 0.15:
        dtype = rng.choice([draft.theme, "half", "bfloat16", rng.choice(TYPES)])
        dtype = "int64" if assign.startswith("arg") else draft.declarable(dtype)
        dims = tuple(_declared_dim(draft, extent, n) for n, (_, extent) in enumerate(spatial))
        result, value = Declaration(name, dtype, dims), _stored(draft, value, dtype)
    left = Read(name, tuple(Name(index) for index, _ in spatial))
    draft.add(_dressed(draft, axes, Statement(left, assign, value)), axes.planned, result)
    return name


def _declared_dim(draft, extent, free=None):
    size = draft.size(extent)
    if free is not None and draft.rng.random() < 0.3:
        return f"Free{len(draft.statements)}_{free}"
    return size.name if isinstance(size, Name) else extent


def general(draft):
    rng, axes = draft.rng, Axes(draft)
    reads = axes.read(_source(draft), rng.choice([PLAIN, PLAIN + ODD, PLAIN * 3 + ODD]))
    if rng.random() < 0.5 - 0.15 * len(axes.planned):
        axes.new(None, rng.choice("iik"))
    _define(draft, axes, Formula(axes).over(reads, rng.choice([0, 1, 1, 2, 3, 5, 8])))


def pointwise(draft):
    axes = Axes(draft)
    reads = axes.read(_source(draft), ["same"])
    _define(draft, axes, Formula(axes).over(reads, draft.rng.choice([1, 2, 3, 6])))


def stencil(draft):
    rng = draft.rng
    for _ in range(rng.choice([1, 2, 2, 3])):
        axes = Axes(draft)
        kinds = ["same", "same", rng.choice(["stencil", "stencil", "window", "shifted", "clamp"])]
        reads = axes.read(_source(draft, (1, 2, 2, 2, 3)), kinds)
        _define(draft, axes, Formula(axes).over([chain("+", reads)], rng.choice([0, 0, 1])))
        if draft.error:
            return


def contraction(draft):
    """Products of matrices and vectors, convolutions, and their like in other semirings."""
    rng, axes = draft.rng, Axes(draft)
    kinds = PLAIN + rng.choice([[], [], [], ["window"] * 5, ["padded"] * 5, ["gather"]])
    source = _source(draft, (1, 2, 2, 2, 2, 3, 3, 4))
    for _ in range(4):
        axes = Axes(draft)
        reads = axes.read(source, kinds)
        if axes.pairs("k"):
            break
    shared = axes.pairs("k") + [pair for pair in axes.pairs("i") if rng.random() < 0.12]
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
        axes.new()
        shared.append(axes.pairs()[-1])
    reads.append(draft.fresh(rng.sample(shared, len(shared))))
    reducer, op = rng.choice([("+", "*")] * 8 + [("min", "+"), ("max", "*"), (None, "-")])
    value = Formula(axes).over([chain(op, reads)], rng.choice([0, 0, 0, 0, 1]))
    _define(draft, axes, value, reducer)


def normalisation(draft):
    """One or two reductions of a tensor, which is then scaled by them, as in a softmax."""
    rng, source = draft.rng, _source(draft)
    shape = draft.scope.tensors[source].shape
    kinds = [rng.choice("iik") for _ in shape[1:]] + ["k"] * bool(shape)
    kinds = rng.sample(kinds, len(kinds)) if rng.random() < 0.4 else kinds
    steps = rng.choice([[("max", "-"), ("+", "/")], [("+", "-"), ("+", "*")], [(None, "-")]])
    inner, done = rng.choice(["exp", "abs", "tanh", "float"]), []
    for reducer, op in [*steps, (None, None)]:
        axes = Axes(draft)
        indices = [axes.new(n, x if op else "i") for n, x in zip(shape, kinds, strict=True)]
        kept = tuple(x for x, kind in zip(indices, kinds, strict=True) if kind == "i")
        value = Read(source, tuple(indices))
        for n, (name, how) in enumerate(done):
            value = apply(how, value, Read(name, kept))
            value = apply(inner, value) if n == 0 and len(steps) > 1 else value
        if op is None:
            return _define(draft, axes, Formula(axes).over([value], rng.choice([0, 0, 2])))
        name = _new_name(draft)
        assign = f"{reducer or rng.choice([*FOLDS, 'logsumexp', 'argmax'])}=!"
        draft.add(Statement(Read(name, kept), assign, value), axes.planned)
        done.append((name, op))
        if draft.error:
            return


def update(draft, name=None):
    """A later statement on a tensor: in place, over a part of it, a fold, or a scatter."""
    rng, axes = draft.rng, Axes(draft)
    made = [x for x in draft.scope.tensors if x not in draft.inputs]
    if not made:
        return general(draft)
    name = name or rng.choice(made + made[-1:] * 3)
    target = draft.scope.tensors[name]
    kind = rng.choice(
        ["in place"] * 3 * (not target.is_open) + ["store", "fold", "fold", "scatter"]
    )
    if kind == "scatter":
        left = Read(name, _scattered(axes, target.shape))
    else:
        left = Read(name, tuple(axes.new(extent) for extent in target.shape))
    terms, assign = [left] * (kind == "in place"), "="
    if kind in ("fold", "scatter") or rng.random() < 0.1:
        assign = f"{rng.choice(FOLDS)}={'!' * (rng.random() < 0.15)}"
    if kind == "fold" and rng.random() < 0.8:
        axes.new(None, "k")
        terms.append(draft.fresh(rng.sample(axes.pairs(), len(axes.planned))[:3]))
    value = Formula(axes, name).over(terms, rng.choice([0, 1, 1, 2, 3]))
    value = value if target.is_open else _stored(draft, value, target.dtype)
    draft.add(_dressed(draft, axes, Statement(left, assign, value)), axes.planned)


def _scattered(axes, shape):
    kinds = ["same", "same", "gather", "gather", "wrap", "window", "stride", "reverse", "fixed"]
    kinds += ["repeat", "computed"]
    subscripts = [axes.walk(n, axes.draft.rng.choice(kinds) if n else "same")[0][0] for n in shape]
    if len(shape) > 1 and axes.draft.rng.random() < 0.1:
        subscripts[1] = subscripts[0]
    return tuple(subscripts)


def scatter(draft):
    rng, axes, name = draft.rng, Axes(draft), _new_name(draft)
    shape = [rng.choice(draft.extents[:16]) for _ in range(rng.choice([1, 1, 2, 2, 3]))]
    left = Read(name, _scattered(axes, shape))
    value = Formula(axes).over([draft.read(axes.pairs())], rng.choice([0, 0, 1, 2]))
    value, result = Number(1) if rng.random() < 0.1 else value, None
    if rng.random() < 0.65:
        dtype = draft.declarable(draft.dtype())
        result = Declaration(name, dtype, tuple(_declared_dim(draft, n) for n in shape))
        value = _stored(draft, value, dtype)
    assign = f"{rng.choice(FOLDS)}={'!' * (rng.random() < 0.8)}"
    draft.add(_dressed(draft, axes, Statement(left, assign, value)), axes.planned, result)


def initialised(draft):
    """A literal, and then a statement that gives the tensor its type."""
    rng, axes, name = draft.rng, Axes(draft), _new_name(draft)
    left = Read(name, tuple(axes.new() for _ in range(rng.choice([0, 1, 1, 2, 2]))))
    draft.add(Statement(left, "=", Number(rng.choice([0, 0, 1]))), axes.planned)
    update(draft, name)


def small_sum(draft):
    """A sum of small integers, scaled so that it may leave int32, and a statement that uses it."""
    rng, axes = draft.rng, Axes(draft)
    for kind in rng.choice(["k", "ik", "ik", "kk", "iik"]):
        axes.new(None, kind)
    value = draft.fresh(axes.pairs())
    dtype = rng.choice(["bool", "int8", "uint8", "int16", "uint16"])
    if draft.scope.type(value).dtype != dtype:
        value = apply(dtype, value)
    value = apply("*", value, rng.choice([value, 255, 2**20, 2**28, 2**31 - 1]))
    name, axes = _define(draft, axes, value, "+"), Axes(draft)
    if not draft.error and rng.random() < 0.8:
        (total,) = axes.read(name, PLAIN)
        value = apply(
            rng.choice(["//", "//", "%", "*", "-", "min", ">"]), total, Formula(axes).leaf()
        )
        _define(draft, axes, Formula(axes).over([value], rng.choice([0, 0, 1, 2])))


FORMS = [general] * 8 + [contraction] * 4 + [update] * 3 + [pointwise] * 2 + [stencil] * 2
FORMS += [normalisation, normalisation, scatter, initialised, small_sum]


def draw(seed, small=False):
    rng = random.Random(seed)
    draft = Draft(rng, is_large=rng.random() < 0.35 and not small)
    count = rng.choice([1, 1, 1, 2, 2, 2, 3, 3, 4, 6])
    with np.errstate(all="ignore"):
        while len(draft.statements) < count and not draft.error:
            with draft.attempt():
                rng.choice(FORMS)(draft)
    return _finished(draft)


def _finished(draft):
    """The last tensor is a result, and so are most of those that nothing reads."""
    rng, statements = draft.rng, [x.expanded() for x in draft.statements]
    read = {y.tensor for x in statements for y in walk(x.value) if isinstance(y, Read)}
    targets = list(dict.fromkeys(x.left.tensor for x in statements))
    # As a result, a tensor in `unset` would have continued from `outputs=`.
    late = [x for x in targets if x not in read and rng.random() < 0.9] + targets[-1:]
    results = {name: Declaration(name) for name in late} | draft.results
    has_outputs = draft.has_outputs and not draft.error and not results.keys() & draft.unset
    if draft.given and not has_outputs and not draft.error:
        results, has_outputs = {x: y for x, y in results.items() if x not in draft.unset}, True
    draft.settle_floats()
    tensors = [draft.scope.tensors[x] for x in results if x in draft.scope.tensors]
    overflows = any(x.marks and not widths.all_fit(x.value.data, x.dtype) for x in tensors)
    order, given = rng.sample(list(results), len(results)), list(draft.inputs.values())
    given = rng.sample(given, len(given)) if rng.random() < 0.3 else given
    parameters = tuple(declaration for declaration, _ in given)
    definition = Def(parameters, tuple(results[x] for x in order), tuple(draft.statements))
    sizes = [x for x in draft.scope.numbers if x[0] == "N"]
    return Case(
        definition,
        text_of(definition, rng),
        inputs=[value for _, value in given],
        expected={} if draft.error else {name: draft.scope.tensors[name] for name in order},
        error=draft.error or ("overflow" if overflows else None),
        given=draft.given if has_outputs else None,
        unset=draft.unset,
        points=draft.points + sum(math.prod(x.shape) for x in draft.scope.tensors.values()),
        dynamic=[x for x in sizes if rng.random() < 0.6] if rng.random() < 0.2 else [],
    )

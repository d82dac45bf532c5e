"""Judges a tree of constant sizes by listing all that it does. It uses nothing in bounds/."""

import operator
from collections import defaultdict, namedtuple
from itertools import combinations, product

from tcsched.expr.nodes import Affine, Binary, Checked, Compare, Const, Load, Select, Unary, Var
from tcsched.expr.traverse import loads
from tcsched.expr.tree import Leaf, leaves

OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "&&": operator.and_,
    "||": operator.or_,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}

# `trail` holds (position in the text, iteration, kind) for each loop; `time` counts leaves run.
Event = namedtuple("Event", "time trail rank verb element")


def value(expr, env):
    match expr:
        case Const(number):
            return number
        case Var():
            return env[expr]
        case Affine(atoms, coefs, offset):
            return offset + sum(c * value(a, env) for a, c in zip(atoms, coefs, strict=True))
        case Binary(op, left, right) | Compare(op, left, right):
            return OPERATORS[op](value(left, env), value(right, env))
        case Unary(op, inner):
            return {"!": operator.not_, "-": operator.neg, "abs": abs}[op](value(inner, env))
        case Select(test, then, otherwise):
            return value(then if value(test, env) else otherwise, env)
        case Checked(index):
            return value(index, env)
    raise AssertionError(expr)


def named(buffer, indices, env):
    """The elements that subscripts may name."""
    spans = [range(value(extent, env)) for extent in buffer.shape]
    return list(
        product(
            *[
                span if loads(index) else [at for at in [value(index, env)] if at in span]
                for index, span in zip(indices, spans, strict=True)
            ]
        )
    )


def reads(expr, env):
    if isinstance(expr, Select) and not loads(expr.condition):
        return reads(expr.then if value(expr.condition, env) else expr.otherwise, env)
    if isinstance(expr, Load):
        found = [(expr.buffer, element) for element in named(expr.buffer, expr.indices, env)]
        return found + [read for index in expr.indices for read in reads(index, env)]
    return [read for child in expr.children() for read in reads(child, env)]


def domain(stage, sizes):
    spans = [range(value(a.start, sizes), value(a.stop, sizes)) for a in stage.axes]
    envs = {point: at_point(stage, point, sizes) for point in product(*spans)}
    return {p: env for p, env in envs.items() if all(value(c, env) for c in stage.condition)}


def at_point(stage, point, sizes):
    return sizes | dict(zip([axis.var for axis in stage.axes], point, strict=True))


def carrier(a, b):
    """The kind of the outermost loop whose iterations tell two events apart."""
    for x, y in zip(a.trail, b.trail, strict=False):
        if x != y:
            return x[2] if x[0] == y[0] else None
    return None


def faults(tree, sizes=None):
    """The kinds of all the rules that the tree breaks."""
    sizes = dict(sizes or {})
    stages = {tree.order.index(leaf.stage.name): leaf.stage for _, leaf in leaves(tree.body)}
    if len(stages) != len(tree.order):
        return {"coverage"}
    domains = {rank: domain(stage, sizes) for rank, stage in stages.items()}
    found, events, ran, boxes, clock = set(), defaultdict(list), defaultdict(set), {}, [0]

    def run(parent, env, trail, homes):
        for storage in parent.storages:
            homes = homes | {storage.buffer: (storage.buffer, trail)}
            ends = [[value(e, env) for e in part] for part in (storage.origin, storage.extent)]
            boxes[storage.buffer, trail] = (*ends, storage.ring)
        for place, item in enumerate(parent.body):
            if not isinstance(item, Leaf):
                for step in range(value(item.extent, env)):
                    run(item, env | {item.var: step}, (*trail, (place, step, item.kind)), homes)
            elif all(value(test, env) for test in item.guard):
                execute(item, env, (*trail, (place, 0, None)), homes)

    def execute(leaf, env, trail, homes):
        stage, rank = leaf.stage, tree.order.index(leaf.stage.name)
        point = tuple(value(index, env) for index in leaf.point)
        if point not in domains[rank]:
            found.add("domain")
            return
        env, clock[0] = domains[rank][point], clock[0] + 1
        home = homes.get(stage.target, (stage.target, None))
        if (rank, point) in ran[home]:
            found.add("once")
        ran[home].add((rank, point))
        verb = "fold" if stage.reducer else "write"
        touched = [(verb, stage.target, e) for e in named(stage.target, stage.indices, env)]
        touched += [
            ("read", *r) for expr in (stage.value, *stage.indices) for r in reads(expr, env)
        ]
        for verb, buffer, element in dict.fromkeys(touched):
            event = Event(clock[0], trail, rank, verb, element)
            events[homes.get(buffer, (buffer, None))].append(event)

    run(tree, sizes, (), {})
    makers = defaultdict(set)
    for rank, stage in stages.items():
        for point, env in domains[rank].items():
            if stage.target in tree.outputs and (rank, point) not in ran[stage.target, None]:
                found.add("coverage")
            for element in named(stage.target, stage.indices, env):
                makers[stage.target, element].add((rank, point))
    for home, history in events.items():
        by_element = defaultdict(list)
        for event in history:
            by_element[event.element].append(event)
            missing = makers[home[0], event.element] - ran[home]
            if event.verb != "write" and any(rank < event.rank for rank, _ in missing):
                found.add("coverage")
        for a, b in (pair for group in by_element.values() for pair in combinations(group, 2)):
            found |= conflicts(a, b)
        if home in boxes:
            found |= outside(history, *boxes[home])
    return found


def conflicts(a, b):
    if a.verb == b.verb == "read":
        return set()
    folds = a.rank == b.rank and a.verb == b.verb == "fold"
    broken = {
        "order": a.rank > b.rank,
        "race": carrier(a, b) == "parallel",
        "vector": carrier(a, b) == "vector" and not folds,
    }
    return {kind for kind, holds in broken.items() if holds}


def outside(history, origin, extent, ring):
    dim, direction = ring or (None, 0)
    fixed = [d for d in range(len(origin)) if d != dim]
    found = set()
    if any(not 0 <= e.element[d] - origin[d] < extent[d] for e in history for d in fixed):
        found.add("storage")
    for use, write in product(history, history) if ring else ():
        if (
            write.verb != "read"
            and all(use.element[d] == write.element[d] for d in fixed)
            and direction * (write.element[dim] - use.element[dim]) >= extent[dim]
            and (write.time <= use.time or carrier(use, write) in ("parallel", "vector"))
        ):
            found.add("ring")
    return found

"""Program slicing: the program that makes another's checks and nothing else, so it can run first.

Y(i,d) = T(checked(I(i)), d)   ->   check0 +=! int32(checked(I(i)))
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import count

from tcsched.expr import arith
from tcsched.expr.builtins import Trait, has_trait
from tcsched.expr.nodes import Binary, Buffer, Call, Checked, Expr, Load, Node, Select, Unary, Var
from tcsched.expr.reducers import ARITHMETIC
from tcsched.expr.stage import Axis, Program, Stage, initializer, short_name
from tcsched.expr.traverse import loads, replace_buffers, substitute, walk
from tcsched.expr.types import INT32

_NOTHING = arith.const(0, INT32)


def has_checks(item: Node) -> bool:
    return any(isinstance(part, Checked) for part in walk(item))


def precheck_of(program: Program) -> Program | None:
    """A program of the same inputs, which fails if `program` does under any schedule.

    Its one output is an int32 of no meaning. There is none if a check depends on what an output
    held before the call, or on how a float is rounded.
    """
    taken = {item.name for item in walk(program) if isinstance(item, Buffer)}
    names = (name for number in count() if (name := f"check{number}") not in taken)
    stages: list[Stage] = []
    totals: list[Expr] = []
    needed: set[Buffer] = set()
    for stage in reversed(program.stages):
        made = [stage] if stage.target in needed else []
        for check in _checking(stage, names):
            if stage.reducer and any(load.buffer == stage.target for load in loads(check)):
                return None
            made = [initializer(check), check, *made]
            totals.append(Load(check.target, ()))
        needed.update(load.buffer for item in made for load in loads(item))
        stages[:0] = made
    is_exact = all(_is_exact(stage, program) for stage in stages)
    if not totals or not is_exact or not needed.isdisjoint(program.accumulated):
        return None
    if len(totals) > 1:
        name = next(names)
        stages.append(Stage(name, Buffer(name, INT32, ()), (), (), _sum(totals)))
    dense = {b: Buffer(b.name, b.dtype, b.shape) for b in program.outputs}
    return replace_buffers(Program(program.inputs, (stages[-1].target,), tuple(stages)), dense)


def _sum(terms: list[Expr]) -> Expr:
    return reduce(lambda a, b: arith.binary("+", a, b), terms) if terms else _NOTHING


def _checking(stage: Stage, names: Iterator[str]) -> Iterator[Stage]:
    """Sums of the stage's checked values, each over only the axes that those depend on."""
    seen: dict[int, list[Expr]] = {}
    terms = [term for part in (*stage.indices, stage.value) for term in _terms(part, seen)]
    for condition in reversed(stage.condition):
        terms = _branches(condition, terms, [], seen)
    groups: dict[tuple[Axis, ...], list[Expr]] = {}
    for term in dict.fromkeys(terms):
        axes = tuple([axis for axis in stage.axes if axis.var in term.variables])
        groups.setdefault(axes, []).append(term)
    for axes, group in groups.items():
        name = next(names)
        own = {axis.var: Var(f"{name}.{short_name(axis.var)}") for axis in axes}
        runs = arith.all_of(arith.less(x.start, x.stop) for x in stage.axes if x not in axes)
        value = substitute(arith.select(runs, _sum(group), _NOTHING), own)
        if has_checks(value):
            renamed = tuple([replace(axis, var=own[axis.var]) for axis in axes])
            yield Stage(name, Buffer(name, INT32, ()), renamed, (), value, "+")


def _terms(expr: Expr, seen: dict[int, list[Expr]]) -> list[Expr]:
    """Values that together make the checks of `expr`, under the same conditions."""
    if id(expr) in seen:
        return seen[id(expr)]
    match expr:
        case Checked():
            terms = [arith.cast(INT32, expr)]
        case Select(condition, then, otherwise):
            terms = _branches(condition, _terms(then, seen), _terms(otherwise, seen), seen)
        case Binary("&&", left, right):
            terms = _branches(left, _terms(right, seen), [], seen)
        case Binary("||", left, right):
            terms = _branches(left, [], _terms(right, seen), seen)
        case _:
            parts = [child for child in expr.children() if isinstance(child, Expr)]
            terms = [term for part in parts for term in _terms(part, seen)]
    return seen.setdefault(id(expr), list(dict.fromkeys(terms)))


def _branches(
    condition: Expr, then: list[Expr], otherwise: list[Expr], seen: dict[int, list[Expr]]
) -> list[Expr]:
    if not (then or otherwise):
        return _terms(condition, seen)
    return [arith.select(condition, _sum(then), _sum(otherwise))]


def _is_exact(stage: Stage, program: Program) -> bool:
    """Whether all schedules give the same bits: none can reorder a sum or fuse a product."""

    def may_be_product(expr: Expr) -> bool:
        match expr:
            case Unary(_, value):
                return may_be_product(value)
            case Select(_, then, otherwise):
                return may_be_product(then) or may_be_product(otherwise)
            case Load(buffer):
                return buffer not in program.inputs
        return isinstance(expr, Binary) and expr.op in ("*", "/")

    for item in walk(stage):
        if isinstance(item, Call) and not has_trait(item, Trait.EXACT):
            return False
        is_sum = isinstance(item, Binary) and item.op in ("+", "-") and item.dtype.is_float
        if is_sum and any(isinstance(x, Expr) and may_be_product(x) for x in item.children()):
            return False
    return not (stage.reducer in ARITHMETIC and stage.target.dtype.is_float)

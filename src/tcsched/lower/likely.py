"""Finds where the conditions of `?:` change along a loop, so that most iterations need none."""

from __future__ import annotations

from collections.abc import Iterator

from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Checked, Compare, Expr, Load, Node, Select, Unary, Var
from tcsched.expr.stmt import For, Stmt, Store
from tcsched.expr.traverse import substitute, walk
from tcsched.expr.types import INDEX


def select_conditions(root: Node) -> list[Expr]:
    """The comparisons of indices that decide which reads a `?:` makes."""
    found = [
        test
        for item in walk(root)
        if isinstance(item, Select) and any(isinstance(x, Load) for x in walk(item))
        for test in _comparisons(item.condition)
        if not any(isinstance(x, Load | Checked) for x in walk(test))
    ]
    return list(dict.fromkeys(found))


def _comparisons(condition: Expr) -> Iterator[Expr]:
    match condition:
        case Binary("&&" | "||", left, right):
            yield from _comparisons(left)
            yield from _comparisons(right)
        case Unary("!", inner):
            yield from _comparisons(inner)
        case Compare(_, left, _) if left.dtype is INDEX:
            yield condition


def step_of(test: Expr, var: Var) -> int | None:
    """How an inequality's slack moves with `var`, if it is linear in it."""
    slack = arith.slack(test)
    return None if slack is None else coefficient(slack, var)


def _stores(stmt: Node, path: tuple[For, ...]) -> Iterator[tuple[tuple[For, ...], Store]]:
    if isinstance(stmt, Store):
        yield path, stmt
    elif isinstance(stmt, Stmt):
        for child in stmt.children():
            yield from _stores(child, (*path, stmt) if isinstance(stmt, For) else path)


def interior(loop: For, values: dict[Var, Expr], facts: Facts, longest: int) -> list[Expr]:
    """What spares an iteration's vectors their masks, if `loop` steps from one tile to the next.

    `facts` hold in its body. Vector loops of more than `longest` elements are cut by themselves.
    """
    wishes: list[Expr] = []
    for path, store in _stores(loop.body, ()):
        moving = store.indices[0].variables
        for test in select_conditions(store.value) if loop.var in moving else ():
            inner = [x for x in path if x.var in test.variables]
            short = [
                x.kind == "vector" and facts.upper(arith.sub(x.stop, x.start)) <= longest
                for x in inner
            ]
            if not any(short) or any(x.kind == "serial" and x.var in moving for x in inner):
                continue
            if (wish := _throughout(test, path)) is not None and step_of(wish, loop.var):
                wishes.append(facts.simplify(substitute(wish, values)))
    return [wish for wish in dict.fromkeys(wishes) if wish not in (arith.TRUE, arith.FALSE)]


def _throughout(test: Expr, path: tuple[For, ...]) -> Expr | None:
    for loop in reversed(path):
        if (step := step_of(test, loop.var)) is None:
            return None if loop.var in test.variables else test
        test = substitute(test, {loop.var: loop.start if step > 0 else arith.sub(loop.stop, 1)})
    return test

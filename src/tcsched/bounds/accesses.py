"""The reads of an expression, each with the conditions under which it is evaluated."""

from __future__ import annotations

from collections.abc import Iterable

from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Buffer, Expr, Load, Node, Select
from tcsched.expr.stage import Stage
from tcsched.support.memo import bounded_cache

Cases = tuple[tuple[Expr, ...], ...]  # all the conditions of at least one case hold
ALWAYS: Cases = ((),)
MAX_CASES = 32


def _union(a: Cases, b: Cases) -> Cases:
    cases = tuple(dict.fromkeys(a + b))
    if () in cases or len(cases) > MAX_CASES:
        return (tuple(test for test in cases[0] if all(test in case for case in cases)),)
    return cases


def in_bounds(read: Load) -> tuple[Expr, ...]:
    """The conditions under which a read names an element of its buffer."""
    pairs = zip(read.indices, read.buffer.shape, strict=True)
    return tuple(test for index, extent in pairs for test in arith.within(index, 0, extent))


def guarded_loads(roots: Iterable[Expr]) -> dict[Load, Cases]:
    """Each distinct read, from left to right. Too many cases are cut to what they share."""
    done: dict[int, dict[Load, Cases]] = {}

    def gather(parts: Iterable[tuple[Node, tuple[Expr, ...]]]) -> dict[Load, Cases]:
        found: dict[Load, Cases] = {}
        for part, tests in parts:
            if id(part) not in done:
                own = {part: ALWAYS} if isinstance(part, Load) else {}
                done[id(part)] = own | gather(_operands(part))
            for load, cases in done[id(part)].items():
                cases = tuple(tests + case for case in cases) if tests else cases
                found[load] = _union(found[load], cases) if load in found else cases
        return found

    return gather([(root, ()) for root in roots])


def _operands(parent: Node) -> list[tuple[Node, tuple[Expr, ...]]]:
    match parent:
        case Select(test, then, otherwise):
            return [(test, ()), (then, (test,)), (otherwise, (arith.unary("!", test),))]
        case Binary("&&" | "||" as op, left, right):
            return [(left, ()), (right, (left if op == "&&" else arith.unary("!", left),))]
    return [(child, ()) for child in parent.children() if type(child) is not Buffer]


@bounded_cache(1024)
def stage_reads(stage: Stage) -> dict[Buffer, dict[Load, Cases]]:
    """What a stage's value and left subscripts read, by buffer."""
    reads: dict[Buffer, dict[Load, Cases]] = {}
    for load, cases in guarded_loads([stage.value, *stage.indices]).items():
        reads.setdefault(load.buffer, {})[load] = cases
    return reads

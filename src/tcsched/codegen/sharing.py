"""Finds the parts of an expression that an emitter should compute first, and only once.

Written out as a tree, a chain of formulas that each use the last one twice doubles at every link.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from tcsched.expr.nodes import Binary, Expr, Load, Select, memo
from tcsched.expr.types import INDEX

_SHORT = 24  # operations that are written out again, which reads better


def shared_parts(root: Expr, named: Container[Expr] = ()) -> list[Expr]:
    """The long parts that `root` uses more than once and always evaluates, operands first."""
    if _length(root) <= 2 * _SHORT:
        return []
    uses = Counter[Expr]()
    always: dict[Expr, frozenset[Expr]] = {}

    def visit(expr: Expr) -> frozenset[Expr]:
        if expr in named or _length(expr) <= _SHORT:
            return frozenset()
        uses[expr] += 1
        if expr not in always:
            below = list(map(visit, _operands(expr)))
            match expr:
                case Select():
                    below = [below[0], below[1] & below[2]]
                case Binary("&&" | "||"):
                    below = below[:1]
            always[expr] = frozenset([expr]).union(*below)
        return always[expr]

    evaluated = visit(root)
    return [expr for expr in always if uses[expr] > 1 and expr in evaluated]


def _operands(expr: Expr) -> list[Expr]:
    if isinstance(expr, Load) or expr.dtype is INDEX:
        return []
    return [child for child in expr.children() if isinstance(child, Expr)]


@memo
def _length(expr: Expr) -> int:
    return 1 + sum(map(_length, _operands(expr)))

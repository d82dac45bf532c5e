"""The limits on expressions and tensors, and the checks that the builder makes as it goes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tcsched.errors import SourceError
from tcsched.expr.arith import terms_of
from tcsched.expr.nodes import Expr, assign
from tcsched.expr.types import INDEX

MAX_DEPTH, MAX_OPERATIONS = 200, 50_000
MAX_AXES = 32
MAX_ELEMENTS = 2**56  # so that byte offsets and trip counts stay well inside int64
MAX_PRODUCT = 2000  # terms of a product of indices, which is multiplied out


def _bulk(root: Expr) -> tuple[int, int]:
    """The depth, and the operations if nothing is shared. It is kept on each node."""
    pending = [root]
    while not hasattr(root, "_bulk"):
        parts = [part for part in pending[-1].children() if isinstance(part, Expr)]
        if waiting := [part for part in parts if not hasattr(part, "_bulk")]:
            pending += waiting
        else:
            depths, counts = zip((0, 0), *[_bulk(part) for part in parts], strict=True)
            assign(pending.pop(), _bulk=(1 + max(depths), 1 + sum(counts)))
    return root._bulk  # type: ignore[no-any-return]


def operations_in(root: Expr) -> int:
    """With a shared part counted at each use."""
    return _bulk(root)[1]


def require_operands(values: Iterable[Any]) -> None:
    """Refuses operands that the constructors, which recurse, could not work through."""
    for value in values:
        if isinstance(value, Expr):
            depth, operations = _bulk(value)
            if depth > MAX_DEPTH:
                raise SourceError(f"the expression is nested more than {MAX_DEPTH} deep")
            if operations > MAX_OPERATIONS and value.dtype is INDEX:
                raise SourceError(f"the index has more than {MAX_OPERATIONS} operations")


def require_product(a: Expr, b: Expr) -> None:
    (left, _), (right, _) = terms_of(a), terms_of(b)
    if len(left) * len(right) > MAX_PRODUCT or (
        left and right and _bulk(a)[0] + _bulk(b)[0] > MAX_DEPTH
    ):
        raise SourceError(
            f"the product of indices has more than {MAX_PRODUCT} terms or {MAX_DEPTH} factors; "
            "cast one of them to int64"
        )

"""What keeps a failed subscript check inside memory. A check that fails gives 0, and goes on."""

from __future__ import annotations

from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Checked, Expr, Load
from tcsched.expr.traverse import walk


def check_in(index: Expr) -> Checked | None:
    return next((item for item in walk(index) if isinstance(item, Checked)), None)


def may_leave_storage(index: Expr, extent: Expr) -> bool:
    """Whether a failed check can put the subscript outside storage that does not start at 0."""
    is_own = isinstance(index, Checked) and index.extent == extent
    return not is_own and check_in(index) is not None


def may_be_empty(index: Expr, extent: Expr, facts: Facts) -> bool:
    """Whether a checked dimension may not even have an element 0."""
    return check_in(index) is not None and facts.lower(extent) < 1


def needs_fallback(element: Load, facts: Facts) -> bool:
    dims = zip(element.indices, element.buffer.shape, strict=True)
    return any(may_leave_storage(*dim) or may_be_empty(*dim, facts) for dim in dims)

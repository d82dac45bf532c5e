"""Whether some conditions on indices and sizes can hold together."""

from __future__ import annotations

from collections.abc import Iterable

from tcsched.bounds.effort import TooHard
from tcsched.bounds.linear import POINT, NotAffine, all_hold, named
from tcsched.bounds.system import System
from tcsched.expr.nodes import Expr, Var


def can_hold(conditions: Iterable[Expr], indices: Iterable[Var]) -> bool | None:
    """None if they are not affine, or too hard. Variables other than `indices` are sizes."""
    scope = {var: named(POINT, var) for var in indices}
    try:
        return System().given(all_hold(conditions, scope)).possible
    except (NotAffine, TooHard):
        return None

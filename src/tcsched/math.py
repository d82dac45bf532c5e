"""TC's builtins for the builder: `tc.math.exp(x)`, `tc.math.pow(x, y)` and the rest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tcsched.errors import suggestion
from tcsched.expr import sugar
from tcsched.expr.builtins import ARITY
from tcsched.expr.nodes import Expr

__all__ = sorted(ARITY)


def __getattr__(name: str) -> Callable[..., Expr]:
    if name not in ARITY:
        raise AttributeError(f"{name!r} is not a builtin{suggestion(name, ARITY)}")
    return partial(sugar.call, name)


def __dir__() -> list[str]:
    return __all__

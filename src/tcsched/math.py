"""TC's builtins for the builder: `tc.math.exp(x)`, `tc.math.pow(x, y)` and the rest."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from tcsched.errors import suggestion
from tcsched.expr import sugar
from tcsched.expr.builtins import ARITY
from tcsched.expr.nodes import Expr

__all__ = sorted(ARITY)


def _builtin(name: str) -> Callable[..., Expr]:
    def function(*operands: Any) -> Expr:
        return sugar.call(name, *operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"The expression for `{name}` of CUDA's math library, in the body of a Compute or a Reduce."
    )
    parameters = [Parameter(letter, Parameter.POSITIONAL_ONLY) for letter in "xyzw"[: ARITY[name]]]
    vars(function)["__signature__"] = Signature(parameters)
    return function


globals().update({name: _builtin(name) for name in ARITY})


def __getattr__(name: str) -> Callable[..., Expr]:
    """It also tells a type checker what the names above are."""
    raise AttributeError(f"{name!r} is not a builtin{suggestion(name, ARITY)}")


def __dir__() -> list[str]:
    return __all__

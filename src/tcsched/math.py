"""TC's builtins for the builder: `tc.math.exp(x)`, `tc.math.pow(x, y)` and the rest."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from tcsched.errors import suggestion
from tcsched.expr.builtins import BUILTINS
from tcsched.frontend.builder.expressions import ExprHandle, call

__all__ = sorted(BUILTINS)


def __getattr__(name: str) -> Callable[..., ExprHandle]:
    if name not in BUILTINS:
        raise AttributeError(f"{name!r} is not a builtin{suggestion(name, BUILTINS)}")

    def function(*operands: Any) -> ExprHandle:
        return call(name, *operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The expression for TC's `{name}`, in the body of a Compute or a Reduce."
    letters = "xyzw"[: BUILTINS[name].arity]
    parameters = [Parameter(letter, Parameter.POSITIONAL_ONLY) for letter in letters]
    vars(function)["__signature__"] = Signature(parameters)
    globals()[name] = function
    return function


def __dir__() -> list[str]:
    return __all__

"""tcsched: a tensor compiler. Write an operator in TC notation, and call it on arrays.

    import tcsched as tc

    mm = tc.define("def mm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }")
    c = mm(a, b)

`dir(tc)` has the public names. Any other module of the package is internal.
"""

import ast as _ast
from importlib import import_module as _import_module

from tcsched.support import fingerprint as _fingerprint  # noqa: F401 (before any other code)
from tcsched.support.lock import COMPILING as _COMPILING

# The stub lists the public names. Each is imported at its first use, so that a program loads only
# the parts that it needs, and `tcsched --help` loads none.
_MODULE_OF = {
    alias.name: statement.module
    for statement in _ast.parse(__spec__.loader.get_data(f"{__path__[0]}/__init__.pyi")).body
    if isinstance(statement, _ast.ImportFrom)
    for alias in statement.names
}

__all__ = sorted(_MODULE_OF.keys() - {"math"})  # `import *` must not hide the standard module


def __dir__() -> list[str]:
    return sorted([*_MODULE_OF, "__version__"])


def __getattr__(name: str) -> object:
    if name not in __dir__():
        raise AttributeError(f"module 'tcsched' has no attribute {name!r}")
    with _COMPILING:  # so that fork() waits, and the child gets no half-imported module
        if name == "__version__":
            value = _import_module("importlib.metadata").version("tcsched")
        elif _MODULE_OF[name] == __name__:
            value = _import_module(f"{__name__}.{name}")
        else:
            value = getattr(_import_module(_MODULE_OF[name]), name)
    globals()[name] = value
    return value

"""tcsched: a tensor compiler. Write an operator in TC notation, and call it on arrays.

    import tcsched as tc

    mm = tc.define("def mm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }")
    c = mm(a, b)

`dir(tc)` has the public names. Any other module of the package is internal.
"""

import os as _os
import sys as _sys
import typing as _typing
from importlib import import_module as _import_module

from tcsched.support import fingerprint as _fingerprint  # noqa: F401 (before any other code)
from tcsched.support.lock import COMPILING as _COMPILING

if _typing.TYPE_CHECKING:
    from tcsched import mapping_options, ops, testing
    from tcsched import math as math
    from tcsched.bounds.infer import infer_bounds
    from tcsched.codegen.reference.evaluator import SimpleIREvaluator
    from tcsched.compat import (
        GlobalDebugInit,
        Options,
        autotuner_default_options,
        small_size_autotuner_options,
    )
    from tcsched.driver.compile import build
    from tcsched.driver.kernel import Kernel
    from tcsched.driver.tuning import autotune
    from tcsched.errors import ArgumentError, BackendError, Error, ScheduleError, SourceError
    from tcsched.expr.nodes import Buffer, Var
    from tcsched.expr.stmt import Block, For, Store
    from tcsched.frontend.builder.compute import Compute, Max, Min, Product, Reduce, Sum
    from tcsched.frontend.builder.functions import cast, equal, maximum, minimum, not_equal, where
    from tcsched.loopnest.nest import LoopNest
    from tcsched.loopnest.schedule import Schedule
    from tcsched.lower.flatten import flatten_indexes
    from tcsched.op import Op, define
    from tcsched.ops.contraction import einsum
    from tcsched.tune.db.database import Database

    __version__: str

# Without `math`, with which `import *` would hide the standard module.
__all__ = [
    "ArgumentError",
    "BackendError",
    "Block",
    "Buffer",
    "Compute",
    "Database",
    "Error",
    "For",
    "GlobalDebugInit",
    "Kernel",
    "LoopNest",
    "Max",
    "Min",
    "Op",
    "Options",
    "Product",
    "Reduce",
    "Schedule",
    "ScheduleError",
    "SimpleIREvaluator",
    "SourceError",
    "Store",
    "Sum",
    "Var",
    "autotune",
    "autotuner_default_options",
    "build",
    "cast",
    "define",
    "einsum",
    "equal",
    "flatten_indexes",
    "infer_bounds",
    "mapping_options",
    "maximum",
    "minimum",
    "not_equal",
    "ops",
    "small_size_autotuner_options",
    "testing",
    "where",
]

# A name is imported at its first use, so that a program loads only the parts that it needs.
_EXPORTS = {
    "bounds.infer": "infer_bounds",
    "driver.compile": "build",
    "codegen.reference.evaluator": "SimpleIREvaluator",
    "compat": "GlobalDebugInit Options autotuner_default_options small_size_autotuner_options",
    "ops.contraction": "einsum",
    "errors": "ArgumentError BackendError Error ScheduleError SourceError",
    "frontend.builder.compute": "Compute Max Min Product Reduce Sum",
    "frontend.builder.functions": "cast equal maximum minimum not_equal where",
    "expr.nodes": "Buffer Var",
    "expr.stmt": "Block For Store",
    "lower.flatten": "flatten_indexes",
    "loopnest.nest": "LoopNest Schedule",
    "op": "Op define",
    "driver.kernel": "Kernel",
    "tune.db.database": "Database",
    "driver.tuning": "autotune",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}


def __dir__() -> list[str]:
    return sorted([*__all__, "math", "__version__"])


def _load(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("tcsched")
    module = _import_module(f"tcsched.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in __dir__():
            raise AttributeError(f"module 'tcsched' has no attribute {name!r}")
        with _COMPILING:  # so that fork() waits, and the child gets no half-imported module
            value = globals()[name] = _load(name)
        return value


def _is_the_command() -> bool:
    """Whether this process is `tcsched ...` or `python -m tcsched ...`.

    Python imports this file before any code of the command's, so the command cannot say so itself.
    """
    program = _sys.orig_argv[-len(_sys.argv) :][:1]  # under -m, `sys.argv[0]` is still "-m"
    return "tcsched" in map(_os.path.basename, program)


# What a call needs when its kernel is on disk loads now, so that the first call is quick. The
# command does without it, so that its help is. Only the time depends on this.
if not _is_the_command():
    with _COMPILING:
        _import_module("tcsched.op")

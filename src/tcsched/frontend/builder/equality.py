"""Makes `==` and `!=` build comparisons inside the function of a `Compute` or `Reduce`.

Everywhere else they compare structure, which every pass relies on. In a user's formula that would
be silently wrong: `1.0 if i == j else 0.0` would be 0.0 for every element. The methods are swapped
in only while such a function runs, so that the compiler's own comparisons pay nothing.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tcsched.expr import sugar
from tcsched.expr.nodes import Expr, Node, Var

_LOCK = threading.RLock()
_threads: list[int] = []  # one entry for each function that is running


def _comparison(op: str) -> Callable[[Expr, Any], Any]:
    def method(left: Expr, right: Any) -> Any:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("tcsched.")
        is_value = isinstance(right, Expr | int | float | np.generic | np.ndarray)
        if is_ours or not is_value or threading.get_ident() not in _threads:
            return Node.__eq__(left, right) == (op == "==")
        return sugar.operate(op, left, right)

    return method


_METHODS = {"__eq__": _comparison("=="), "__ne__": _comparison("!=")}


@contextmanager
def symbolic_equality() -> Iterator[None]:
    """Within this, on this thread, code outside the package gets expressions from `==` and `!=`."""
    with _LOCK:
        for name, method in () if _threads else _METHODS.items():
            setattr(Expr, name, method)
            setattr(Var, name, method)
        _threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _LOCK:
            _leave(threading.get_ident())


def _leave(thread: int) -> None:
    _threads.remove(thread)
    for name in () if _threads else _METHODS:
        delattr(Expr, name)
        setattr(Var, name, getattr(object, name))


def _in_child() -> None:
    """The other threads are gone, and new ones may get their numbers."""
    for thread in [thread for thread in _threads if thread != threading.get_ident()]:
        _leave(thread)
    _LOCK.release()


os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_in_child)

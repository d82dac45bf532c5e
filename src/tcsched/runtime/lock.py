"""The lock under which tcsched compiles, and its safety across fork()."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager
from typing import Any

# One lock loses no speed: the GIL serialises scheduling, and llvmlite serialises LLVM.
COMPILING = threading.RLock()

_held_at_fork: list[AbstractContextManager[Any]] = [COMPILING]


def hold_at_fork(lock: AbstractContextManager[Any]) -> None:
    """Makes fork() wait for a reentrant lock that is only ever taken after COMPILING."""
    with COMPILING:
        _held_at_fork.append(lock)


def _acquire() -> None:
    for lock in _held_at_fork:
        lock.__enter__()


def _release() -> None:
    for lock in _held_at_fork[::-1]:
        lock.__exit__(None, None, None)


# A child inherits no half-finished compilation, and no lock whose owner it lacks.
os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)

"""The lock under which tcsched compiles, and the safety of locks across fork() and exit()."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Lock = AbstractContextManager[Any]

# One lock loses no speed: the GIL serialises scheduling, and llvmlite serialises LLVM.
COMPILING = threading.RLock()

_held_at_fork: list[Lock] = [COMPILING]


class compiled_property(Generic[T]):
    """A `cached_property` that is computed under COMPILING.

    Python 3.11's own has a lock that all instances share, and that a forked child may find taken.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        known: dict[str, T] = vars(instance)
        with COMPILING:
            if self._name not in known:
                known[self._name] = self._compute(instance)
        return known[self._name]


def hold_at_fork(lock: Lock) -> None:
    """Makes fork() wait for a reentrant lock that is only ever taken after COMPILING."""
    with COMPILING:
        _held_at_fork.append(lock)


def hold_at_exit(lock: Lock) -> None:
    """Makes the interpreter take a reentrant lock for good, once all atexit functions have run."""
    atexit.register(_Exit(lock).begin)


class _Exit:
    """Takes the lock when atexit drops its functions: after they all ran, before threads stop.

    Taking it in one of them could deadlock, as a later one may wait for a thread that needs it.
    """

    def __init__(self, lock: Lock) -> None:
        self._lock, self._has_begun = lock, False

    def begin(self) -> None:
        self._has_begun = True

    def __del__(self) -> None:
        if self._has_begun:  # a child of multiprocessing drops them without running them
            self._lock.__enter__()


def _acquire() -> None:
    for lock in _held_at_fork:
        lock.__enter__()


def _release() -> None:
    for lock in _held_at_fork[::-1]:
        lock.__exit__(None, None, None)


# A child inherits no half-finished compilation, and no lock whose owner it lacks.
os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)

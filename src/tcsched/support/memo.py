"""The compiler's memo tables, which are emptied now and then.

Each has a size that suits a search over one large program. Filled by ever new programs, whose
entries are of no use to each other, they would grow for thousands of compilations.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_PROGRAMS = 32  # between two emptyings
_programs = itertools.count(1)
_tables: list[Any] = []


def bounded_cache(size: int, *, typed: bool = False) -> Callable[[F], F]:
    """An `lru_cache` that `clear_tables` empties. It lives for ever, so it is not for closures."""

    def decorate(function: F) -> F:
        _tables.append(table := lru_cache(size, typed)(function))
        return cast(F, table)

    return decorate


def clear_tables() -> None:
    for table in _tables:
        table.cache_clear()


def count_program() -> None:
    if next(_programs) % _PROGRAMS == 0:
        clear_tables()

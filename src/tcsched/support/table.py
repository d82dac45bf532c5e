"""A bounded memo whose look-up is a plain dict's."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from tcsched.support.lock import COMPILING

V = TypeVar("V")

LIMIT = 256


def remember(table: dict[Hashable, V], key: Hashable, make: Callable[[], V]) -> V:
    """`table[key]`, made once however many threads ask. The oldest entry gives way to it."""
    try:
        return table[key]
    except KeyError:
        pass
    with COMPILING:
        if key not in table:
            table[key] = make()
            if len(table) > LIMIT:
                del table[next(iter(table))]
        return table[key]

"""Empties the compiler's memo tables now and then.

Each has a size that suits a search over one large program. Filled by ever new programs, whose
entries are of no use to each other, they would grow for thousands of compilations.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

PROGRAMS = 32  # between two emptyings
_PACKAGES = tuple(
    f"tcsched.{x}."
    for x in (
        *("expr", "bounds", "frontend", "autodiff", "verify", "lower", "loopnest"),
        *("codegen", "autoschedule", "tune"),
    )
)
_Table = type(cache(abs))
_programs = itertools.count(1)


def tables() -> Iterator[Any]:
    """Every `lru_cache` with a size. They are found, not listed, so that none is forgotten."""
    for name, module in sys.modules.copy().items():
        if name.startswith(_PACKAGES):
            values = list(vars(module).values())
            classes = [x for x in values if isinstance(x, type) and x.__module__ == name]
            for value in itertools.chain(values, *[list(vars(x).values()) for x in classes]):
                if type(value) is _Table and value.cache_info().maxsize:
                    yield value


def count_program() -> None:
    if next(_programs) % PROGRAMS == 0:
        for table in tables():
            table.cache_clear()

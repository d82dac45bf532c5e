"""The kernel cache: what earlier processes worked out, from a text's defs to their artifacts.

An entry's key spells out all that its value depends on, so no entry ever goes stale. With them, a
first call parses, differentiates, schedules, proves and emits nothing.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from tcsched.errors import recorded_warnings, warn_user
from tcsched.expr import nodes
from tcsched.expr.types import DType
from tcsched.runtime import cache as disk
from tcsched.runtime.arrays.signature import Signature
from tcsched.runtime.artifact import Artifact
from tcsched.runtime.safeguard import Precheck
from tcsched.support.codec import decode, encode
from tcsched.support.fingerprint import FINGERPRINT, file_state, is_unedited

T = TypeVar("T")

# A dynamic size may take thousands of values, and only a process's first few have entries.
SIZES_KEPT = 8

_RECORDS = (
    *(Artifact, Signature, Precheck, DType, nodes.Buffer, nodes.Cast),
    *(nodes.Const, nodes.Var, nodes.Affine, nodes.Binary, nodes.Compare, nodes.Unary, nodes.Select),
)
_WARNINGS = {kind.__name__: kind for kind in (UserWarning, RuntimeWarning)}
# Known by their files, as it would take too long to import them for their versions.
_LIBRARIES = ("islpy", "lark", "ml_dtypes")


@cache
def _code() -> str:
    """Stands for all the code that had a part in an entry, but what a target names itself."""
    files = [spec.origin for spec in map(find_spec, _LIBRARIES) if spec and spec.origin]
    return disk.key(FINGERPRINT, sys.version, np.__version__, *map(file_state, files))


def digest(*parts: Any) -> str:
    """A name for plain data that is the same in every process."""
    return hashlib.sha256(encode(parts)).hexdigest()


class CacheEntry:
    """The place of one value, which is read at once. With no `key` nothing is read or kept.

    `records` are the types that it may hold, besides those of any artifact.
    """

    def __init__(self, key: tuple[Any, ...] | None, records: Sequence[type] = ()) -> None:
        self._name = key and digest(_code(), key)
        self._content: Any = None
        if self._name and (data := disk.read(self._name)):
            with suppress(ValueError, TypeError):
                value, warnings = decode(data, (*_RECORDS, *records))
                self._content = value, warnings

    @property
    def is_stored(self) -> bool:
        return self._content is not None

    def get(self, make: Callable[[], T]) -> T:
        """The stored value, or else `make()`. Either way, it gives the warnings of `make`."""
        value: T
        if self._content is not None:
            value, warnings = self._content
            for message, category in warnings:
                warn_user(message, _WARNINGS[category])
            return value
        with recorded_warnings() as given:
            value = make()
        # After an edit of the package, this process may run a mixture of old and new code.
        if self._name and is_unedited():
            warnings = [(message, category.__name__) for message, category in given]
            disk.write(self._name, encode((value, warnings)))
        return value

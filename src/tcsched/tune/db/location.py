"""Which file `cache=` names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tcsched.errors import ArgumentError
from tcsched.runtime.cache import root

_SUFFIX = ".cuda"  # whatever the target, as in Tensor Comprehensions
NO_HOME = "there is no home folder for the default tuning database; set TCSCHED_CACHE_DIR"


def database_path(cache: Any) -> Path | None:
    """None for no database, and for the default one of a user who has no home."""
    if cache is False or cache is None:
        return None
    if cache is True:
        return None if (folder := root()) is None else folder / "tuning.sqlite"
    name = file_name(cache, "cache= takes True, False or a path")
    if name.endswith(os.sep):
        raise ArgumentError(f"cache= names a file, and {name!r} is a folder")
    path = Path(name if name.endswith((_SUFFIX, ".sqlite")) else name + _SUFFIX)
    if name.lower().endswith(".json") and os.path.isfile(name) and not os.path.exists(path):
        raise ArgumentError(
            f"{name!r} is JSON, not a tuning database; if it is an export, merge it into one, "
            f"with tc.Database().merge({name!r}) or 'tcsched cache merge'"
        )
    return path


def backward_cache(cache: Any) -> Any:
    """What `cache=` becomes for a backward def."""
    if (path := database_path(cache)) is None or path.suffix != _SUFFIX:
        return cache
    return path.with_name(f"{path.stem}_backward{_SUFFIX}")


def file_name(path: Any, expectation: str) -> str:
    name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not name or "\0" in name:
        shown = repr(path) if isinstance(path, str) else type(path).__name__
        raise ArgumentError(f"{expectation}, not {shown}")
    return os.path.expanduser(name)

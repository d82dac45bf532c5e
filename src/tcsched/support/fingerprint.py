"""Tells one state of tcsched's own files from another, so that no cache outlives an edit."""

from __future__ import annotations

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def file_state(path: str) -> str:
    """Text that changes when a file is replaced, even by one of the same size and date.

    An installer can set the time of modification, but not that of the last change of status. If
    that is a whole second, times are coarse or fixed, so the content is hashed too.
    """
    try:
        status = os.stat(path)
        state = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if status.st_ctime_ns % 10**9:
            return state
        with open(path, "rb") as file:
            return f"{state} {hashlib.sha256(file.read()).hexdigest()}"
    except OSError:
        return f"{path} cannot be read"


def _states(folder: str) -> dict[str, str]:
    """The `file_state` of each file under a folder, by path."""
    found = {}
    with suppress(OSError), os.scandir(folder) as entries:  # it is being edited
        for entry in entries:
            if entry.is_file():
                found[entry.path] = file_state(entry.path)
            elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                found |= _states(entry.path)
    return found


# The package imports this module first, so no code in this process is older than this.
_AT_IMPORT = _states(_PACKAGE)
FINGERPRINT = "\n".join(sorted(_AT_IMPORT.values()))


@cache
def _unsettled() -> dict[str, str | None]:
    """The files that this process may yet read, each with the name of its module if it has one."""

    def module(path: str) -> str:
        inner = path.removeprefix(_PACKAGE).removesuffix(".py").replace(os.sep, ".")
        return "tcsched" + inner.removesuffix(".__init__")

    return {path: module(path) if path.endswith(".py") else None for path in _AT_IMPORT}


def is_unedited() -> bool:
    """Whether all that this process has read of the package is what `FINGERPRINT` stands for.

    A module is read once, so it is looked at once, after its import. Other files are read at will.
    """
    for path, module in list(_unsettled().items()):
        if module is None or module in sys.modules:
            if file_state(path) != _AT_IMPORT[path]:
                return False
            if module:
                _unsettled().pop(path, None)
    return True
